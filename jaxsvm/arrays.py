"""Small tools for code that serves concrete and traced arrays, dense and sparse."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.sparse import SparseRows

_SHARED_BYTES = 1 << 16
_ALIGNMENT = 64  # bytes; on the CPU, JAX shares an aligned array instead of copying it


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_transform(*trees: Any) -> bool:
    """Whether JAX operations on these values would be traced: inside `jit`, constants are too."""
    return is_traced(*trees, lax.stop_gradient(0.0))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, which keeps float64 and compiles nothing; otherwise jax.numpy."""
    return jnp if is_traced(*trees) else np


def ambient_float() -> np.dtype:
    """The widest float that the caller's JAX configuration allows."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def to_ambient(tree: Any) -> Any:
    """Give every float leaf the ambient precision."""

    def convert(leaf: Any) -> Any:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, ambient_float() if is_float else None)

    return jax.tree.map(convert, tree)


def bucket(count: int) -> int:
    """Round a number of rows up to one of a few sizes, so that problems share compiled code."""
    whole = max(64, 1 << (count - 1).bit_length())
    step = whole if whole <= 256 else max(128, whole // 8)
    return -(-count // step) * step


def take(tree: Any, rows: Array) -> Any:
    """Rows of each array in a pytree. An index past the end gives the last row."""

    def pick(array: Any) -> Any:
        if isinstance(array, SparseRows):
            return array[jnp.minimum(rows, len(array) - 1)]
        if isinstance(array, np.ndarray) and isinstance(rows, np.ndarray):
            return array.take(rows, axis=0, mode="clip")
        return jnp.asarray(array).at[rows].get(mode="clip", wrap_negative_indices=False)

    return jax.tree.map(pick, tree, is_leaf=lambda node: isinstance(node, SparseRows))


def pad_rows(X: Any, count: int) -> Any:
    """Concrete rows, then copies of the last up to `count`: a real row suits any kernel."""
    if isinstance(X, SparseRows):
        return X[np.minimum(np.arange(count), len(X) - 1)]
    size = count * math.prod(X.shape[1:]) * X.dtype.itemsize
    if size < _SHARED_BYTES and len(X):
        return X.take(np.arange(count), axis=0, mode="clip")
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    padded = raw[start : start + size].view(X.dtype).reshape(count, *X.shape[1:])
    padded[: len(X)] = X
    padded[len(X) :] = X[-1] if len(X) else 0
    return padded


def pad_zeros(values: np.ndarray, count: int) -> np.ndarray:
    """Concrete values with their last axis filled to `count` with zeros."""
    padded = np.zeros((*values.shape[:-1], count), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def set_at(array: Array, index: Any, values: Any) -> Array:
    """A copy with some entries set. In compiled code, an index past the end sets none."""
    if isinstance(array, np.ndarray):
        array = array.copy()
        array[index] = values
        return array
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def add_at(array: Array, index: Array, values: Any) -> Array:
    """Add to entries. An index past the end adds to none."""
    return array.at[index].add(values, mode="drop", wrap_negative_indices=False)


def diagonal_of(K: Array) -> Array:
    """A slice, which fuses where the gather of `jnp.diagonal` does not."""
    return lax.slice(K.ravel(), (0,), (K.size,), (len(K) + 1,))


def marked_first(marked: Array) -> tuple[Array, Array]:
    """Indices with the marked ones first, otherwise in order, and how many are marked."""
    if isinstance(marked, np.ndarray):
        first, rest = np.flatnonzero(marked), np.flatnonzero(~marked)
        return np.concatenate([first, rest], dtype=np.int32), np.int32(len(first))
    before = jnp.cumsum(marked, dtype=jnp.int32)
    index = lax.iota(jnp.int32, len(marked))
    place = jnp.where(marked, before - 1, before[-1] + index - before)
    return set_at(index, place, index), before[-1]


def largest(values: Array) -> tuple[Array, Array]:
    """The maximum and its index. `argmax` cannot be lowered for float64 while x64 is off."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    index = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    worst = np.array(-np.inf, values.dtype), np.int32(values.shape[-1] - 1)
    return lax.reduce((values, index), worst, better, (values.ndim - 1,))


def reduce_all(
    sums: Sequence[Array] = (), maxima: Sequence[Array] = (), axes: Sequence[int] = ()
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Sum some arrays and maximise others, all of one shape, in one pass over `axes` or all.

    On a CPU this compiles to one kernel, where each `sum` or `max` takes about four.
    """
    if isinstance([*sums, *maxima][0], np.ndarray):
        over = tuple(axes) or None
        return [values.sum(over, float) for values in sums], [values.max(over) for values in maxima]
    operands = (*(values.astype(float) for values in sums), *maxima)
    operands *= 2 if len(operands) == 1 else 1  # a single operand would be split up again
    lowest = [
        np.array(-np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).min, values.dtype)
        for values in maxima
    ]
    first = ([np.float64(0)] * len(sums) + lowest) * 2
    combine = ([lax.add] * len(sums) + [lax.max] * len(maxima)) * 2
    results = lax.reduce(
        operands,
        tuple(first[: len(operands)]),
        lambda a, b: tuple(op(x, y) for op, x, y in zip(combine, a, b, strict=False)),
        tuple(axes or range(operands[0].ndim)),
    )
    return results[: len(sums)], results[len(sums) : len(sums) + len(maxima)]


def row_sums(sides: Array) -> Array:
    """Sum over a short first axis, or `any` for a mask. Unlike `sum(0)`, this fuses."""
    return functools.reduce(operator.add, sides)


def lots(count: int, seed: Any) -> Array:
    """Repeatable numbers in [0, 1), by a multiplicative hash: `jax.random` is slow to compile."""
    index = namespace(seed).arange(count, dtype=np.uint32)
    bits = (index + seed.astype(np.uint32) * 7919) * np.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
    return (bits >> 8).astype(jnp.float32) / 2**24


def top(priority: Array, count: int) -> tuple[Array, Array]:
    """The `count` highest priorities along the last axis, and their indices.

    Compiled code compares them in float32, and gives them in falling order.
    """
    if isinstance(priority, np.ndarray):
        index = np.argpartition(-priority, count - 1)[..., :count].astype(np.int32)
        return np.take_along_axis(priority, index, -1), index
    # Without float32 and the barrier, XLA may sort the whole array instead.
    values, index = lax.top_k(priority.astype(jnp.float32), count)
    return lax.optimization_barrier(values), index


def first_in_tiles(values: Array, width: int) -> tuple[Array, Array, Array]:
    """Indices and values in rows of `width`, the non-zero first, and how many rows hold those."""
    padded = jnp.pad(values, (0, -len(values) % width))
    # One more than are taken, or XLA sorts them, which is several times slower.
    marked, order = top(jnp.pad(padded != 0, (0, 1)), len(padded))
    n_tiles = marked[::width].astype(jnp.int32).sum(dtype=jnp.int32)
    return order.reshape(-1, width), take(padded, order).reshape(-1, width), n_tiles
