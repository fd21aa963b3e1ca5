"""Which engine some values belong to, and the loops and branches that work on both.

Each function does what its namesake in `jax.lax` does. On concrete values it is plain Python.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jax.tree_util import tree_leaves

from jaxsvm.backend.sharding import varying_like
from jaxsvm.backend.types import Array, Condition, Scalar, Tree

_T = TypeVar("_T")
# A small fit asks about thousands of values, so the usual types skip the walk through a tree.
_CONCRETE = {
    np.ndarray,
    np.float64,
    np.float32,
    np.int64,
    np.int32,
    np.bool_,
    float,
    int,
    bool,
    type(None),
}


def is_traced(*trees: Tree) -> bool:
    """Whether any leaf belongs to a JAX transform, or to a program that is being compiled."""
    for tree in trees:
        if type(tree) not in _CONCRETE:
            for leaf in tree_leaves(tree):
                if type(leaf) not in _CONCRETE and isinstance(leaf, Tracer):
                    return True
    return False


def under_transform(*trees: Tree) -> bool:
    """Whether JAX operations on these values would be traced: inside `jit`, constants are too."""
    return is_traced(*trees, lax.stop_gradient(0.0))


def namespace(*trees: Tree) -> ModuleType:
    """NumPy for concrete values, which keeps float64 and compiles nothing; otherwise jax.numpy."""
    for tree in trees:
        if type(tree) not in _CONCRETE:
            return jnp if is_traced(*trees) else np
    return np


def while_loop(goes_on: Callable[[_T], Condition], body: Callable[[_T], _T], carry: _T) -> _T:
    if is_traced(*carry) if isinstance(carry, tuple) else is_traced(carry):
        return lax.while_loop(goes_on, _typed_like(carry, body), varying_like(carry))
    while goes_on(carry):
        carry = body(carry)
    return carry


def fori_loop(
    start: Scalar | np.integer, stop: Scalar, body: Callable[[Array, _T], _T], carry: Tree
) -> _T:
    if is_traced(stop, carry):
        return lax.fori_loop(
            start, stop, _typed_like((carry, stop), body), varying_like(carry, stop)
        )
    for index in np.arange(int(start), int(stop)):
        carry = body(index, carry)  # type: ignore[arg-type]
    return carry


def fold(body: Callable[[_T, Tree], _T], carry: _T, items: Tree) -> _T:
    """Apply `body` along the first axis of `items`. Reverse mode recomputes each turn."""
    if is_traced(carry, items):
        step = jax.checkpoint(lambda carry, item: (body(carry, item), None), prevent_cse=False)
        return lax.scan(step, varying_like(carry, items), items)[0]
    for item in unstack(items):
        carry = body(carry, item)
    return carry


def map_members(function: Callable[[Tree], _T], batch: Tree) -> _T:
    """Apply `function` to each member of a batch in turn, and stack the results."""
    if len(jax.tree.leaves(batch)[0]) == 1:
        return add_axis(function(member(batch, 0)))
    if is_traced(batch):
        return lax.map(function, batch)
    return stack([function(item) for item in unstack(batch)])


def update_members(function: Callable[[_T, Tree], _T], marked: Array, batch: _T, extra: Tree) -> _T:
    """The batch, with `function(batch, extra)` in place of the marked members.

    NumPy leaves the others out of the call. `extra` has the batch axis too.
    """
    if is_traced(marked):
        return jax.vmap(choose)(marked, function(batch, extra), batch)
    if marked.all():
        return function(batch, extra)
    index = marked.nonzero()[0]
    return with_members(batch, index, function(*member((batch, extra), index)))


def with_members(batch: _T, index: int | np.integer | Array, members: _T) -> _T:
    """A copy of a concrete batch with some members replaced."""

    def replace(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        old = np.array(old)
        old[index] = new
        return old

    return jax.tree.map(replace, batch, members)


def cond(
    condition: Condition, if_true: Callable[..., _T], if_false: Callable[..., _T], *args: Tree
) -> _T:
    if isinstance(condition, Tracer):
        branches = (_typed_like(condition, branch) for branch in (if_true, if_false))
        return lax.cond(condition, *branches, *args)
    return if_true(*args) if condition else if_false(*args)


def switch(index: Scalar, branches: Sequence[Callable[..., _T]], *args: Tree) -> _T:
    if not is_traced(index):
        return branches[int(index)](*args)
    return lax.switch(index, [_typed_like(index, branch) for branch in branches], *args)


def _typed_like(other: Tree, function: Callable[..., _T]) -> Callable[..., _T]:
    """Inside `shard_map`, all turns of a loop and all branches must vary alike."""
    return lambda *args: varying_like(function(*args), other)


def choose(condition: Condition, chosen: _T, other: _T) -> _T:
    """One of two trees that have both been computed."""
    if isinstance(condition, Tracer):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
    return chosen if condition else other


def select(condition: Condition, chosen: Callable[[], Array], other: Array) -> Array:
    """`chosen()` or `other`. Compiled code computes it either way, which lets it fuse."""
    if is_traced(condition):
        return jnp.where(condition, chosen(), other)
    return chosen() if condition else other


def override(
    condition: Condition, values: Array, compute: Callable[[], Array], scale: Scalar
) -> Array:
    """`scale * compute()` if the condition holds, and otherwise `values`.

    Unlike `cond`, it keeps `values` and `scale` out of the branches, which halves the time of
    their derivatives.
    """
    if not is_traced(condition):
        return scale * compute() if condition else values
    computed = lax.cond(condition, compute, lambda: jnp.zeros_like(values))
    return jnp.where(condition, scale * computed, values)


def any_in_batch(marked: Array) -> Condition:
    """`any`, over a whole `vmap` too. A condition that differed would run both its branches."""
    return _any_in_batch(marked) if is_traced(marked) else marked.any()


@custom_vmap
def _any_in_batch(marked: jax.Array) -> jax.Array:
    return marked.any()


@_any_in_batch.def_vmap
def _(_size: int, _batched: list[bool], marked: jax.Array) -> tuple[jax.Array, bool]:
    return _any_in_batch(marked), False


def stop_gradient(tree: _T) -> _T:
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def computed_once(tree: _T) -> _T:
    """Keep XLA from repeating a computation inside each use of its result."""
    return lax.optimization_barrier(tree) if is_traced(tree) else tree


def recomputed(function: Callable[..., _T], *args: Tree) -> _T:
    """`function(*args)`, which reverse mode computes again instead of storing its temporaries."""
    return (jax.checkpoint(function, prevent_cse=False) if is_traced(args) else function)(*args)


def member(batch: _T, index: int | np.integer | slice | Array) -> _T:
    """One member of a batch, or several. Each leaf has the batch on its first axis."""
    return jax.tree.map(lambda leaf: leaf[index], batch)


def add_axis(tree: _T) -> _T:
    """A batch of one."""
    return jax.tree.map(lambda leaf: namespace(leaf).asarray(leaf)[None], tree)


def stack(members: Sequence[_T]) -> _T:
    """A batch from concrete members."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *members)


def unstack(batch: _T) -> list[_T]:
    leaves, structure = jax.tree.flatten(batch)
    return [structure.unflatten(item) for item in zip(*leaves, strict=True)]  # type: ignore[attr-defined]
