"""The base class of all kernels, and the kernels that its arithmetic makes."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import numpy as np

from jaxsvm.backend.arrays import integer_power
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.pytree import PyTree, brief, with_static_code
from jaxsvm.backend.types import Array, Scalar

Point: TypeAlias = Scalar | Sequence[float]
# One number, one for each feature, or for gamma the name of a rule.
Parameter: TypeAlias = Scalar | Sequence[float] | str

Sign: TypeAlias = Literal["positive", "not negative", "any"]

_Kernel = TypeVar("_Kernel", bound="Kernel")
_BUILT_IN: set[type] = set()
_SHOWN_LEAVES = 4  # more would not fit on a line


@dataclass_transform(frozen_default=True)
class Kernel(PyTree):
    """A function of two points. Kernels and numbers add and multiply, and `k ** 2` is a kernel.

    A subclass declares its parameters as annotated fields, and defines `__call__(x, z)` in JAX. A
    field whose default is `static()` is a setting, which is never traced.
    """

    __array_ufunc__ = None  # so that `numpy_scalar * kernel` reaches `__rmul__`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls.__call__, "accepts_matrices"):
            cls.__call__ = _accepting_matrices(cls.__call__)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, value in own_parameters(self):
            # One array, not a tree of numbers; and a copy, which the caller cannot change.
            if isinstance(value, list | tuple | np.ndarray):
                object.__setattr__(self, name, namespace(value).array(value, float))
        for field in dataclasses.fields(self):
            if field.init and not field.metadata:  # it may hold a network, with its functions
                object.__setattr__(self, field.name, with_static_code(getattr(self, field.name)))

    def __call__(self, x: Point, z: Point) -> Array:
        """The kernel's value at two points. Given matrices, it is `jaxsvm.gram` of their rows."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, z).")

    def parts(self) -> dict[str, "Kernel"]:
        """The kernels that this one is made of, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Kernel)}

    def parameters(self) -> list[tuple[str, Parameter]]:
        """The names and values of the built-in parameters, those of its parts included."""
        inner = [item for part in self.parts().values() for item in part.parameters()]
        return own_parameters(self) + inner

    def map_parts(self, function: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Apply `function` to each kernel that this one is made of, and then to the whole."""
        parts = {name: part.map_parts(function) for name, part in self.parts().items()}
        return function(self.replace(**parts) if parts else self)

    def __repr__(self) -> str:
        fields = (field.name for field in dataclasses.fields(self) if field.repr)
        shown = ", ".join(f"{name}={_shown(getattr(self, name))}" for name in fields)
        return f"{type(self).__name__}({shown})"

    def __add__(self, other: "Kernel | Scalar") -> "Kernel":
        if isinstance(other, Kernel):
            return Sum(self, other)
        return Sum(self, Constant(other)) if _is_number(other) else NotImplemented

    def __radd__(self, other: Scalar) -> "Kernel":
        return self if type(other) is int and other == 0 else self + other  # `sum` starts from 0

    def __mul__(self, other: "Kernel | Scalar") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Scalar) -> "Kernel":
        return Scaled(self, 1 / other) if _is_number(other) else NotImplemented

    def __pow__(self, degree: int) -> "Kernel":
        if not isinstance(degree, numbers.Integral) or degree < 0:
            raise ValueError(f"A kernel's power must be a whole number from 0, but is {degree!r}.")
        return Power(self, int(degree))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.ndarray | jax.Array)


def _shown(value: object) -> str:
    """`brief`, inside the containers of a `Custom` kernel's parameters too."""
    leaves = jax.tree.leaves(value)
    if isinstance(value, Kernel) or not leaves or leaves[0] is value:
        return brief(value)
    if type(value) is dict and len(leaves) <= _SHOWN_LEAVES:
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    return f"<{type(value).__name__} of {len(leaves)}>"


def _accepting_matrices(definition: Callable[..., Array]) -> Callable[..., Array]:
    """Extend a function of two points to rows of points, on either side."""

    @functools.wraps(definition)
    def call(kernel: Kernel, x: Point, z: Point, *args: object, **keywords: object) -> Array:
        x, z = (as_number(rows) for rows in (x, z))
        if np.ndim(x) < 2 and np.ndim(z) < 2:
            return definition(kernel, x, z, *args, **keywords)
        from jaxsvm.kernels.gram_matrix import gram  # these build on this module
        from jaxsvm.kernels.wrappers import Custom

        if args or keywords or type(kernel).__call__ is not call:  # as through super()
            kernel = Custom(lambda x, z, k: definition(k, x, z, *args, **keywords), kernel)
        K = gram(kernel, *(rows if np.ndim(rows) > 1 else [rows] for rows in (x, z)))
        return K.reshape(np.shape(x)[:-1] + np.shape(z)[:-1])

    call.accepts_matrices = True  # type: ignore[attr-defined]
    return call


def built_in_type(kernel: Kernel) -> type[Kernel] | None:
    """The built-in class that defines the kernel's values, or None if the user's code does.

    Ask this instead of `isinstance`, which is also true of a subclass with another definition.
    """
    for kind in type(kernel).__mro__:
        if kind in _BUILT_IN:
            return kind
        if "__call__" in vars(kind) or "profile" in vars(kind):
            break
    return None


def is_built_in(kernel: Kernel) -> bool:
    """Whether the kernel and all its parts are built in, so that NumPy can compute it."""
    return built_in_type(kernel) is not None and all(map(is_built_in, kernel.parts().values()))


def built_in(kind: type[_Kernel]) -> type[_Kernel]:
    """Mark a class whose definition has a fast form in `blocks`."""
    _BUILT_IN.add(kind)
    return kind


def checked_fields(kernel: Kernel) -> list[dataclasses.Field]:
    """The fields that `parameter` or `degree_field` declared."""
    return [field for field in dataclasses.fields(kernel) if "sign" in field.metadata]


def own_parameters(kernel: Kernel) -> list[tuple[str, Parameter]]:
    """The names and values of a kernel's built-in parameters, without those of its parts."""
    return [(field.name, getattr(kernel, field.name)) for field in checked_fields(kernel)]


def require_number(name: str, value: Parameter) -> None:
    """Refuse a parameter that is still the name of a rule, such as "scale"."""
    if isinstance(value, str):
        raise ValueError(
            f"{name}={value!r} is not a number. Only a fit can work out gamma='scale' or 'auto'; "
            "the model that it returns holds the number in model.kernel."
        )


def parameter(default: Parameter, sign: Sign = "not negative", per_feature: bool = False) -> Any:
    """A field that is checked, and that `Kernel.parameters` lists. It suits any annotation."""
    return dataclasses.field(default=default, metadata={"sign": sign, "per_feature": per_feature})


def degree_field(default: int) -> Any:
    """A `parameter` that is a whole number, and static."""
    return dataclasses.field(default=default, metadata={"static": True, "sign": "not negative"})


def as_number(value: Parameter | Point) -> Array:
    """A list or tuple as an array. Arrays and scalars pass as they are."""
    if isinstance(value, list | tuple):
        return namespace(value).array(value, float)
    return cast(Array, value)


def not_negative(name: str, value: Parameter) -> Array:
    """The value. A negative one is an error or, where a transform allows no error, NaN."""
    return _signed(name, value, operator.lt, "must not be negative")


def positive(name: str, value: Parameter) -> Array:
    """`not_negative`, for a value that must not be 0 either."""
    return _signed(name, value, operator.le, "must be positive")


def _signed(name: str, value: Parameter, is_wrong: Callable, rule: str) -> Array:
    require_number(name, value)
    if is_traced(value):
        traced = cast(jax.Array, value)
        return traced * jax.numpy.where(is_wrong(traced, 0), np.nan, 1)
    if is_wrong(np.asarray(value), 0).any():
        raise ValueError(f"{name} {rule}, but is {value}.")
    return np.asarray(value).tolist() if np.ndim(value) == 0 else np.asarray(value)


def coordinates(x: Point, z: Point) -> tuple[Array, Array]:
    """Two points as floats. Concrete ones are NumPy's float64, whatever JAX's precision."""
    x, z = (
        cast(Array, point) * 1.0 if is_traced(point) else np.asarray(point, float)
        for point in (x, z)
    )
    if np.size(x) != np.size(z):
        raise ValueError(f"x has {np.size(x)} features, but z has {np.size(z)}.")
    return x, z


@built_in
class Constant(Kernel):
    """k(x, z) = value, which `kernel + value` adds.

    Args:
        value: A number that is not negative.
    """

    value: Parameter = parameter(1.0)

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        return not_negative("value", self.value) * namespace(x, z).ones((), (x + z).dtype)


class _Mixture(Kernel):
    @property
    def terms(self) -> list[Kernel]:
        """The kernels of which this is a weighted sum, in the order in which they were added."""
        return [term for _, term in _weighted_terms(self, 1.0)]

    @property
    def weights(self) -> Array:
        """The weight of each of the `terms`."""
        weights = [weight for weight, _ in _weighted_terms(self, 1.0)]
        return namespace(weights).array(weights, float)


def _weighted_terms(kernel: Kernel, weight: Scalar) -> list[tuple[Scalar, Kernel]]:
    if isinstance(kernel, Scaled):
        return _weighted_terms(kernel.kernel, weight * as_number(kernel.scale))
    if isinstance(kernel, Sum):
        return _weighted_terms(kernel.left, weight) + _weighted_terms(kernel.right, weight)
    return [(weight, kernel)]


@built_in
class Sum(_Mixture):
    """k(x, z) = left(x, z) + right(x, z), which `left + right` makes.

    Args:
        left: One kernel.
        right: The other.
    """

    left: Kernel
    right: Kernel

    def __call__(self, x: Point, z: Point) -> Array:
        return self.left(x, z) + self.right(x, z)


@built_in
class Product(Kernel):
    """k(x, z) = left(x, z) * right(x, z), which `left * right` makes.

    Args:
        left: One kernel.
        right: The other.
    """

    left: Kernel
    right: Kernel

    def __call__(self, x: Point, z: Point) -> Array:
        return self.left(x, z) * self.right(x, z)


@built_in
class Scaled(_Mixture):
    """k(x, z) = scale * kernel(x, z), which `scale * kernel` makes.

    Args:
        kernel: The kernel to scale.
        scale: A number that is not negative.
    """

    kernel: Kernel
    scale: Parameter = parameter(1.0)

    def __call__(self, x: Point, z: Point) -> Array:
        return not_negative("scale", self.scale) * self.kernel(x, z)


@built_in
class Power(Kernel):
    """k(x, z) = kernel(x, z) ** degree, which `kernel ** degree` makes.

    Args:
        kernel: The kernel to raise.
        degree: A whole number. It is static, so it cannot be traced.
    """

    kernel: Kernel
    degree: int = degree_field(2)

    def __call__(self, x: Point, z: Point) -> Array:
        return integer_power(self.kernel(x, z), int(self.degree))
