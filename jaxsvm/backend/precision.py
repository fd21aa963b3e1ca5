"""Float64 inside a caller's transforms, whether or not `jax_enable_x64` is on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsvm.backend import forks
from jaxsvm.backend.engine import any_in_batch
from jaxsvm.backend.sharding import by_shards, varying_like
from jaxsvm.backend.types import Tree

_Arguments = ParamSpec("_Arguments")
_T = TypeVar("_T")


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """The JAX settings that the solvers are written for, in this thread only."""
    forks.require_jax()
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def standard_promotion(function: Callable[_Arguments, _T]) -> Callable[_Arguments, _T]:
    """Let a function mix types as NumPy does, even if its caller has made JAX strict."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _T:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **keywords)

    return call


def through_float64(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Wrap `function(floats, *rest)` so that it and its derivatives of any order use float64.

    `floats` is a list of float32 arrays, and the results are float32. Reverse mode would run after
    x64 has ended, so derivatives are whole Jacobians: the results must be few.
    """

    def widened(floats: list[Array], *rest: Tree) -> Tree:
        results = function([array.astype(float) for array in floats], *rest)
        return jax.tree.map(lambda result: result.astype(np.float32), results)

    wrapped = jax.custom_jvp(in_float64(widened, lambda _: sys.maxsize))

    @wrapped.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
        def tangent_of(result: Array, jacobian: list[Array]) -> Array:
            terms = (part * move for part, move in zip(jacobian, tangents[0], strict=True))
            return sum(term.reshape(*result.shape, -1).sum(-1) for term in terms)  # type: ignore[return-value]

        # Without the checkpoint, reverse mode through a scan would drop the rules of both.
        both = wrapped, through_float64(jax.jacrev(function))
        results, jacobians = (jax.checkpoint(part)(*primals) for part in both)
        with jax.numpy_rank_promotion("allow"):
            return results, jax.tree.map(tangent_of, results, jacobians)

    return wrapped


def in_float64(
    function: Callable[..., Tree], together: Callable[[list[bool]], int]
) -> Callable[..., Tree]:
    """Wrap a function, never differentiated, so that it is always traced with x64 on.

    The context manager alone is not enough: `vmap` of a `jit` traces the function again, after the
    context has ended. `together` is told which arguments are batched, and says how many members to
    vectorise at a time. 1 runs them in turn, which suits branches, and loops whose lengths differ.
    """

    @custom_vmap
    def wrapped(*args: Tree) -> Tree:
        with float64():
            return function(*varying_like(args))

    @wrapped.def_vmap
    def _(_size: int, batched: list[Tree], *args: Tree) -> tuple[Tree, Tree]:
        flags = jax.tree.leaves(batched)

        def mapped(*args: Tree) -> Tree:
            leaves, structure = jax.tree.flatten(args)

            def member(own: list[Tree], shared: list[Tree]) -> Tree:
                merged = [a if flag else b for a, b, flag in zip(own, shared, flags, strict=True)]
                return function(*jax.tree.unflatten(structure, merged))

            def on_device(own: list[Tree], shared: list[Tree]) -> Tree:
                return _in_groups(functools.partial(member, shared=shared), own, most)

            own = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
            shared = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
            most = together([any(jax.tree.leaves(argument)) for argument in batched])
            return by_shards(on_device, own, shared)

        result = in_float64(mapped, together)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def _in_groups(function: Callable[[Tree], Tree], batch: Tree, most: int) -> Tree:
    """`vmap` of up to `most` members at a time. `lax.map` would compile its remainder apart."""
    if most <= 1:
        return lax.map(function, batch)
    size = jax.tree.leaves(batch)[0].shape[0]
    if jax.export.is_symbolic_dim(size) or size <= most:
        return jax.vmap(function)(batch)
    groups = -(-size // most)
    index = np.minimum(np.arange(groups * -(-size // groups)), size - 1).reshape(groups, -1)
    results = lax.map(jax.vmap(function), jax.tree.map(lambda leaf: leaf[index], batch))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)


def rarely(condition: Array, function: Callable[..., Tree], first: Tree, *rest: Tree) -> Tree:
    """`function(first, *rest)` if the condition holds, and otherwise `first`.

    Under `vmap`, `cond` would call it for every member. This calls it in turn where it is needed.
    """

    def if_needed(condition: Array, *args: Tree) -> Tree:
        return lax.cond(condition, function, lambda first, *_: first, *args)

    in_turn = functools.partial(in_float64(if_needed, lambda _: 1), condition)
    return lax.cond(any_in_batch(condition), in_turn, lambda first, *_: first, first, *rest)
