"""Traced values that a user's function closes over, turned into leaves of its kernel.

JAX can follow a value through the solver's loops and derivative rules only if it is an argument.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxsvm.backend.arrays import ambient_float
from jaxsvm.backend.engine import is_traced
from jaxsvm.backend.precision import float64
from jaxsvm.backend.types import Array, Tree
from jaxsvm.kernels.base import Kernel, built_in_type, is_built_in
from jaxsvm.kernels.wrappers import Columns, Custom, Mapped, is_mapped

_ADVICE = (
    "JAX traces a kernel's points and its parameters. Use jax.numpy in place of NumPy, and "
    "jnp.where in place of `if`. A setting such as a size or a name belongs in the function's "
    "closure, or in a field that is declared with jaxsvm.kernels.static()."
)


def without_closures(kernel: Kernel, width: int) -> Kernel:
    """An equal kernel for points of this width, whose code closes over no traced value."""
    if is_built_in(kernel):
        return kernel
    if is_mapped(kernel):
        assert isinstance(kernel, Mapped)
        shape, lifted = _lift(lambda x, own: own.map(x), kernel.replace(kernel=None), [width])
        inner = without_closures(kernel.kernel, shape[0])
        return kernel.replace(kernel=inner) if lifted is None else Mapped(inner, *lifted)
    if built_in_type(kernel) is None:
        lifted = _lift(lambda x, z, own: own(x, z), kernel, [width, width])[1]
        return kernel if lifted is None else Custom(*lifted)
    width = len(kernel.columns) if isinstance(kernel, Columns) else width
    parts = kernel.parts().items()
    return kernel.replace(**{name: without_closures(part, width) for name, part in parts})


@dataclasses.dataclass(frozen=True, eq=False)
class _Recording:
    """A traced function of points, and then of the leaves of its parameters and its closure.

    A jaxpr has fixed types, so there is one for float64 and one for the caller's precision.
    """

    jaxprs: tuple[Jaxpr, Jaxpr]
    __name__ = "<closure>"

    def __call__(self, *arguments: Tree) -> Array:
        *points, (leaves, closures) = arguments
        is_narrow = bool(points[0].dtype != jnp.float64)
        jaxpr, closure = self.jaxprs[is_narrow], closures[is_narrow]

        def cast(values: list, variables: list) -> list:
            pairs = zip(values, variables, strict=True)
            return [jnp.asarray(value, variable.aval.dtype) for value, variable in pairs]

        function = jaxpr_as_fun(ClosedJaxpr(jaxpr, cast(closure, jaxpr.constvars)))
        return function(*cast([*points, *leaves], jaxpr.invars))[0]


def _lift(
    function: Callable[..., Array], params: Tree, widths: list[int]
) -> tuple[tuple[int, ...], tuple[_Recording, Tree] | None]:
    """The shape of `function(*points, params)`, for points of these widths, and a replacement.

    That is None unless the function closes over tracers. It is then a new function and new params,
    which hold the tracers too.
    """
    leaves, structure = jax.tree.flatten(params)

    def record() -> ClosedJaxpr:
        points = [jax.ShapeDtypeStruct((width,), ambient_float()) for width in widths]
        try:
            with jax.default_matmul_precision("highest"):
                # JAX's caches would keep the structure, and with it the tracers of the closure.
                return jax.make_jaxpr(
                    lambda points, leaves: function(*points, jax.tree.unflatten(structure, leaves))
                )(points, list(map(_abstract, leaves)))
        except TypeError as error:  # JAX's errors about tracers are of this kind
            error.add_note(_ADVICE)
            raise

    with float64():
        wide = record()
    shape = wide.out_avals[0].shape
    if not is_traced(wide.consts):
        return shape, None
    narrow = record()
    recording = _Recording((_without_values(wide), _without_values(narrow)))
    return shape, (recording, (leaves, (wide.consts, narrow.consts)))


def _without_values(closed: ClosedJaxpr) -> Jaxpr:
    """Newer JAX keeps the constants in the jaxpr itself, where they would outlive their trace."""
    return ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr


def _abstract(leaf: Array) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    is_float = jnp.issubdtype(aval.dtype, jnp.floating)
    return jax.ShapeDtypeStruct(aval.shape, ambient_float() if is_float else aval.dtype)
