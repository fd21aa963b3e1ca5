"""Array operations whose best forms differ between the engines.

An index past the end is padding. Reading it gives the last entry, and writing it does nothing.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.sparse_rows import SparseRows, is_sparse
from jaxsvm.backend.types import Array, Scalar, Tree

_T = TypeVar("_T")
_SHARED_BYTES = 1 << 16  # below this, a copy costs less than aligning the memory
_ALIGNMENT = 64  # bytes; on the CPU, JAX shares an aligned array instead of copying it

# Type checkers take `abs` of either engine's array for an `object`, unless they are told otherwise.
absolute = cast(Callable[[Array], Array], abs)


def ambient_float() -> np.dtype:
    """The widest float that the caller's JAX configuration allows."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def to_ambient(tree: _T) -> _T:
    """Give every float leaf the ambient precision."""

    def convert(leaf: Scalar) -> jax.Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, ambient_float() if is_float else None)

    return jax.tree.map(convert, tree)


def bucket(count: int) -> int:
    """Round a number of rows up to one of a few sizes, so that problems share compiled code."""
    whole = max(64, 1 << (count - 1).bit_length())
    step = whole if whole <= 256 else max(128, whole // 8)
    return -(-count // step) * step


def take(tree: _T, rows: Array) -> _T:
    """Rows of each array in a pytree."""
    traced = is_traced(rows)

    def pick(array: Array | SparseRows) -> Array | SparseRows:
        if type(array) is np.ndarray and not traced:
            return array.take(rows, axis=0, mode="clip")
        if isinstance(array, SparseRows):
            return array[namespace(rows).minimum(rows, len(array) - 1)]
        return jnp.asarray(array).at[rows].get(mode="clip", wrap_negative_indices=False)

    return map_rows(pick, tree)


def map_rows(function: Callable[..., Tree], *trees: Tree) -> Tree:
    """`jax.tree.map` that keeps sparse rows whole. It is quick on the trees that tiles use."""
    first = trees[0]
    if type(first) is np.ndarray or is_sparse(first):
        return function(*trees)
    if hasattr(first, "_fields"):
        parts = zip(*trees, strict=True)
        return first._make(
            [None if part[0] is None else map_rows(function, *part) for part in parts]
        )
    return jax.tree.map(function, *trees, is_leaf=is_sparse)


def take_entries(values: Array, index: Array) -> Array:
    """Entries along the last axis. Any other axes are a batch, which both arguments have."""
    if values.ndim == 1:
        return take(values, index)
    if is_traced(values, index):
        return jnp.take_along_axis(values, index, -1, mode="clip")
    return values.take(_flat_index(values, np.minimum(index, values.shape[-1] - 1)))


def set_entries(array: Array, index: Array, values: Scalar) -> Array:
    """A copy with the entries that `take_entries` would give set to `values`."""
    if not is_traced(array, index, values):
        array, valid = np.array(array, order="C"), index < array.shape[-1]
        values = values[valid] if np.ndim(values) else values  # type: ignore[index]
        array.put(_flat_index(array, index)[valid], values)
        return array
    if array.ndim > 1:
        return jax.vmap(set_entries)(array, index, jnp.broadcast_to(values, index.shape))
    return jnp.asarray(array).at[index].set(values, mode="drop", wrap_negative_indices=False)


def _flat_index(array: Array, index: Array) -> Array:
    if array.ndim == 1:
        return index
    return index + np.arange(0, array.size, array.shape[-1]).reshape(*array.shape[:-1], 1)


def add_entries(vector: Array, index: Array, values: Array) -> Array:
    """A copy of a vector with `values` added at `index`, which may repeat."""
    if is_traced(vector, index, values):
        return jnp.asarray(vector).at[index].add(values, mode="drop", wrap_negative_indices=False)
    vector, valid = vector.copy(), index < len(vector)
    np.add.at(vector, index[valid], values[valid])  # type: ignore[arg-type]
    return vector


def with_scalars(vector: Array, changes: dict[int, Scalar]) -> Array:
    """A copy of a short vector with new values at fixed places."""
    if not is_traced(vector, *changes.values()):
        vector = vector.copy()
        for place, value in changes.items():
            vector[place] = value
        return vector
    for place, value in changes.items():  # XLA would not fuse a long concatenation
        vector = jnp.where(np.arange(len(vector)) == place, value, vector)
    return vector


def slice_at(array: Array, start: Scalar, size: int, axis: int = 0) -> Array:
    """`size` entries from `start`, which may be traced."""
    if is_traced(array, start):
        return lax.dynamic_slice_in_dim(array, start, size, axis)
    return array[(slice(None),) * axis + (slice(start, start + size),)]


def overwrite_slice(array: Array, values: Array, start: Scalar, axis: int = 0) -> Array:
    """The array with `values` from `start` on. It takes over the memory of the one given."""
    if is_traced(array, values, start):
        return lax.dynamic_update_slice_in_dim(array, values, start, axis)
    slice_at(array, start, values.shape[axis], axis)[...] = values
    return array


def by_rows(X: _T) -> _T:
    """Rows that each lie together in memory. NumPy's speed and rounding depend on the layout."""
    return np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X  # type: ignore[return-value]


@overload
def pad_rows(X: Array, count: int) -> np.ndarray: ...
@overload
def pad_rows(X: SparseRows, count: int) -> SparseRows: ...
def pad_rows(X: Array | SparseRows, count: int) -> Array | SparseRows:
    """Concrete rows, then copies of the last up to `count`: a real row suits any kernel."""
    if isinstance(X, SparseRows):
        return X[np.minimum(np.arange(count), len(X) - 1)]
    if count * math.prod(X.shape[1:]) * X.dtype.itemsize < _SHARED_BYTES and len(X):
        return X.take(np.arange(count), axis=0, mode="clip")
    padded = aligned_empty((count, *X.shape[1:]), X.dtype)
    padded[: len(X)] = X
    padded[len(X) :] = X[-1] if len(X) else 0
    return padded


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, in memory that compiled code can read without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def pad_zeros(values: Array, count: int) -> np.ndarray:
    """Concrete values with their last axis filled to `count` with zeros."""
    padded = np.zeros((*values.shape[:-1], count), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def stack_last(values: Sequence[Array]) -> Array:
    """Stack along a new last axis. For a single array, `stack` would take ten times as long."""
    return values[0][..., None] if len(values) == 1 else namespace(*values).stack(values, -1)


def diagonal_of(K: Array) -> Array:
    """The diagonal of a matrix, or of each in a batch."""
    if not is_traced(K):
        return K.diagonal(0, -2, -1)
    # A slice fuses, where the gather of `jnp.diagonal` does not.
    flat = K.reshape(*K.shape[:-2], -1)
    return lax.slice_in_dim(flat, 0, None, K.shape[-1] + 1, flat.ndim - 1)


def marked_first(marked: Array) -> tuple[Array, Array]:
    """Indices with the marked ones first, otherwise in order, and how many are marked."""
    if not is_traced(marked):
        first, rest = marked.nonzero()[0], (~marked).nonzero()[0]
        return np.concatenate([first, rest]), np.int32(len(first))  # type: ignore[return-value]
    before = jnp.cumsum(marked, dtype=jnp.int32)
    index = lax.iota(jnp.int32, len(marked))
    place = jnp.where(marked, before - 1, before[-1] + index - before)
    return set_entries(index, place, index), before[-1]


def marked_indices(marked: Array, most: int) -> Array:
    """The indices of up to `most` marked entries along the last axis, and perhaps padding.

    Compiled code always gives `most`. NumPy gives as few as it can, but at least one.
    """
    size = marked.shape[-1]
    if is_traced(marked):
        # One more than are taken, or XLA sorts them, which is several times slower.
        padded = jnp.pad(marked, [(0, 0)] * (marked.ndim - 1) + [(0, 1)])
        found, index = top(padded, min(most, size))
        return jnp.where(found > 0, index, size)
    if marked.ndim == 1:
        index = marked.nonzero()[0]
        return index[:most] if len(index) else np.array([size])
    counts = marked.sum(-1, keepdims=True)
    index = np.argsort(~marked, axis=-1, kind="stable")[..., : min(most, counts.max(initial=1))]
    return np.where(np.arange(index.shape[-1]) < counts, index, size)


def without_none(index: Array, size: int, least: int) -> Array:
    """The indices below `size`, padded to at least `least`. Fixed shapes keep all their padding."""
    if index.ndim > 1 or is_traced(index):
        return index
    real = index[index < size]
    return real if len(real) >= least else np.concatenate([real, np.full(least - len(real), size)])


def largest(values: Array) -> tuple[Array, Array]:
    """The maximum along the last axis, and its index."""
    if not is_traced(values):
        index = values.argmax(-1)
        return values[index] if values.ndim == 1 else values.max(-1), index

    # `argmax` cannot be lowered for float64 while x64 is off.
    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    index = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    worst = np.array(-np.inf, values.dtype), np.int32(values.shape[-1] - 1)
    return lax.reduce((values, index), worst, better, (values.ndim - 1,))


def reduce_all(
    sums: Sequence[Array] = (), maxima: Sequence[Array] = (), axes: Sequence[int] = ()
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Sum some arrays and maximise others, all of one shape, over `axes` or else the last two.

    On a CPU this compiles to one kernel, where each `sum` or `max` takes about four.
    """
    rank = (sums or maxima)[0].ndim
    axes = tuple(axes or range(max(rank - 2, 0), rank))
    if not is_traced(*sums, *maxima):
        totals = [np.add.reduce(values, axes, float) for values in sums]
        return totals, [np.maximum.reduce(values, axes) for values in maxima]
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
        axes,
    )
    return results[: len(sums)], results[len(sums) : len(sums) + len(maxima)]


def row_sums(sides: Array, axis: int = 0) -> Array:
    """Sum over a short axis, or `any` for a mask. Unlike `sum`, this fuses."""
    before = (slice(None),) * (axis % sides.ndim)
    return functools.reduce(operator.add, [sides[(*before, k)] for k in range(sides.shape[axis])])  # type: ignore[arg-type]


def random_keys(count: int, seed: Array) -> Array:
    """Repeatable numbers in [0, 1), by a multiplicative hash: `jax.random` is slow to compile."""
    index = namespace(seed).arange(count, dtype=np.uint32)
    bits = (index + seed.astype(np.uint32) * 7919) * np.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
    return (bits >> 8).astype(np.float32) / 2**24


def bits_of(values: Array) -> Array:
    """The 32-bit words of each number, on a new last axis."""
    shape = *values.shape, values.itemsize // 4
    if is_traced(values):
        return lax.bitcast_convert_type(lax.stop_gradient(values), jnp.uint32).reshape(shape)
    return np.ascontiguousarray(values).view(np.uint32).reshape(shape)


def top(priority: Array, count: int) -> tuple[Array, Array]:
    """The `count` highest priorities along the last axis, in float32, and their indices.

    The lowest of them comes last.
    """
    priority = priority.astype(np.float32)
    if not is_traced(priority):
        index = (-priority).argpartition(count - 1)[..., :count]
        return take_entries(priority, index), index
    # Without float32 and the barrier, XLA may sort the whole array instead.
    values, index = lax.top_k(priority, count)
    return lax.optimization_barrier(values), index


def integer_power(values: Array, degree: int) -> Array:
    """values ** degree. NumPy's own takes twenty times as long as multiplying."""
    if degree < 3 or is_traced(values):
        return values**degree
    square = integer_power(values * values, degree // 2) if degree > 3 else values * values
    return square * values if degree % 2 else square


def bincount(index: Array, weights: Array, length: int) -> Array:
    """The sum of the weights at each index below `length`."""
    if is_traced(index, weights):
        return jnp.bincount(index, weights, length=length)
    return np.bincount(index, weights, length)


def to_numpy(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)
