"""Failed fits under a transform: NaN wherever their results are used, and nowhere else.

Reverse mode multiplies a zero cotangent by NaN, so a masked failure would reach every gradient that
its batch shares. `shield` keeps a failure's arithmetic out of all derivatives, and `spoil` puts NaN
back into those whose cotangent is not zero.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxsvm.backend.engine import is_traced
from jaxsvm.backend.types import Array, Condition, Scalar, Tree

_Tree = TypeVar("_Tree")


def shield(inputs: _Tree, failed: Array) -> _Tree:
    """`inputs`, through which no derivative passes if `failed`.

    Under `vmap`, an input that the batch shares stays shared, and is shielded only if all members
    fail. Its derivative is safe because failed members take the other inputs from a sound one.
    """

    def of_leaf(leaf: Tree) -> Tree:
        if not is_traced(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        replaced, substitute = _substitute(failed, lax.stop_gradient(leaf))
        return jnp.where(replaced, substitute, leaf)

    return jax.tree.map(of_leaf, inputs)


@custom_vmap
def _substitute(failed: Array, value: Array) -> tuple[Array, Array]:
    """Whether to replace `value`, and by what."""
    return failed, value


@_substitute.def_vmap
def _substitute_in_batch(size: int, batched: list[bool], failed: Array, value: Array) -> tuple:
    if not batched[0]:
        return _substitute(failed, value), (False, batched[1])
    if not batched[1]:
        return _substitute(failed.all(), value), (False, False)
    # A sum, since a batch that is spread over devices cannot be indexed.
    rank = lax.iota(jnp.int32, size) + size * failed.astype(jnp.int32)
    is_first = (rank == rank.min()).reshape(-1, *[1] * (value.ndim - 1))
    sound = (jnp.nan_to_num(value) * is_first.astype(value.dtype)).sum(0, value.dtype)
    return (failed, _substitute(failed.all(), sound)[1]), (True, False)


def spoil(results: _Tree, inputs: Tree, failed: Array) -> _Tree:
    """`results`, but NaN where `failed`, as are their derivatives in all `inputs` if used."""
    leaves = [leaf for leaf in jax.tree.leaves(inputs) if _is_traced_float(leaf)]

    @functools.cache
    def link(dtype: jnp.dtype) -> Array:  # only its derivative matters: it reaches every input
        return sum((leaf.sum().astype(dtype) for leaf in leaves), jnp.zeros((), dtype))

    return jax.tree.map(lambda result: _spoil(result, link(result.dtype), failed), results)


@jax.custom_jvp
def _spoil(result: Array, link: Array, failed: Array) -> Array:
    return jnp.where(failed, jnp.nan, result)


@_spoil.defjvp
def _spoil_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, failed = _spoil(*primals), primals[2]

    def unless_zero(replacement: Scalar, vector: Array) -> Array:
        return jnp.where(failed & (vector != 0), replacement, vector)

    # No linear map takes 0 to 0 and the rest to NaN, but a custom solve may have any transpose.
    # Its matrix holds the value, so that higher derivatives are NaN as well.
    return value, lax.custom_linear_solve(
        functools.partial(unless_zero, value),
        jnp.where(failed, tangents[1], tangents[0]),
        solve=lambda _, tangent: jnp.where(failed, jnp.nan, tangent),
        transpose_solve=lambda _, cotangent: unless_zero(jnp.nan, cotangent),
        symmetric=True,
    )


def contained(function: Callable[..., Array], failed: Array, *inputs: Tree) -> Array:
    """`function(*inputs)`, or NaN if `failed`."""
    return spoil(function(*shield(inputs, failed)), inputs, failed)


def stand_in(inputs: _Tree, valid: Condition) -> _Tree:
    """Ones in place of traced inputs that are not `valid`. They keep the inputs' derivatives.

    This serves the steps before a fit, which then fails as invalid whatever their results.
    """
    if not is_traced(valid):
        return inputs
    return jax.tree.map(lambda a: _stand_in(a, valid) if _is_traced_float(a) else a, inputs)


@jax.custom_jvp
def _stand_in(value: Array, valid: Array) -> Array:
    return jnp.where(valid, value, 1)


_stand_in.defjvp(lambda primals, tangents: (_stand_in(*primals), tangents[0]))


def _is_traced_float(leaf: Tree) -> bool:
    return is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
