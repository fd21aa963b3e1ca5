"""Products with sparse rows: by SciPy on concrete ones, and by loops over segments when traced."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.engine import fori_loop, is_traced
from jaxsvm.backend.sharding import varying_like
from jaxsvm.backend.sparse_rows import SEGMENT, SparseRows, ranges
from jaxsvm.backend.types import Array

_Total = TypeVar("_Total", bound=Array)
_CHUNK = 4096  # segments in one turn of a loop
_TABLE_ROWS, _TABLE_COLUMNS = 256, 16384  # the most that `inner` makes dense at a time


def inner(X: Array | SparseRows, Z: SparseRows, weights: Array | None) -> Array:
    """X @ diag(weights) @ Z.T as a dense matrix. X, the shorter side, is made dense in pieces."""
    if weights is not None and not isinstance(X, SparseRows):
        X = X * weights[None]
    if not is_traced(X, Z, weights):
        if not isinstance(X, SparseRows):
            return (Z.csr @ X.T).T
        left = X.csr if weights is None else X.csr.multiply(weights[None])
        return (Z.csr @ left.T).toarray().T
    if len(X) == 1 and not isinstance(X, SparseRows):
        return matvec(Z, X[0])[None]
    dtype = jnp.result_type(X.dtype, Z.dtype)
    if len(X) == 0 or len(Z) == 0:
        return jnp.zeros((len(X), len(Z)), dtype)
    X = jax.tree.map(jnp.asarray, X)

    def products(rows: Array) -> Array:
        block, zero = X[rows], jnp.zeros((len(Z), len(rows)), dtype)
        if isinstance(block, SparseRows):
            return _add_sparse_products(zero, Z, block, weights).T
        return _add_products(zero, Z, block.T, lambda columns: columns).T

    blocks = -(-len(X) // _TABLE_ROWS)
    rows = jnp.minimum(jnp.arange(blocks * -(-len(X) // blocks)), len(X) - 1).reshape(blocks, -1)
    return lax.map(products, rows).reshape(-1, len(Z))[: len(X)]


def matvec(X: SparseRows, w: Array) -> Array:
    """X @ w. Traced, it passes over the rows' whole storage, and has every derivative."""
    if not is_traced(X, w):
        return X.csr @ w
    sums = sum(X.values[:, k] * _take(w, X.columns[:, k]) for k in range(SEGMENT))
    return jax.ops.segment_sum(sums, X.owner, len(X.owner), indices_are_sorted=True)[X.start]


def rmatvec(X: SparseRows, c: Array) -> Array:
    """X.T @ c. Traced, it passes over the rows' whole storage, and has every derivative."""
    if not is_traced(X, c):
        return c @ X.csr
    terms = X.values * jax.ops.segment_sum(c, X.start, len(X.owner))[X.owner][:, None]
    return _add_at(jnp.zeros(X.width, terms.dtype), X.columns, terms)


def scatter(operation: str, array: Array, index: Array | tuple[Array, ...], values: Array) -> Array:
    """Combine `values` into `array` by "add", "max" or "min". It takes over the array's memory."""
    if is_traced(array, index, values):
        return getattr(jnp.asarray(array).at[index], operation)(values)
    {"add": np.add, "max": np.maximum, "min": np.minimum}[operation].at(array, index, values)  # type: ignore[arg-type]
    return array


def normal_matrix(X: SparseRows, weight: Array) -> Array:
    """X.T @ diag(weight) @ X as a dense matrix, from the pairs of entries in each row."""
    if not is_traced(X, weight):
        return (X.csr.T @ X.csr.multiply(weight[:, None])).toarray()
    X = jax.tree.map(jnp.asarray, X)

    def add(normal: jax.Array, rows: Array, columns: Array, values: Array) -> jax.Array:
        start, count = X.start[rows], X.count[rows]

        def add_pairs(k: Array, normal: jax.Array) -> jax.Array:
            others = jnp.where(k < count, weight[rows], 0)[:, None] * X.values[start + k]
            places = columns[:, :, None] * X.width + X.columns[start + k][:, None, :]
            return _add_at(normal, places, values[:, :, None] * others[:, None, :])

        return fori_loop(jnp.int32(0), count.max(), add_pairs, normal)

    # Small chunks, because each takes as many turns as its longest row has segments.
    return fold(X, add, jnp.zeros(X.width**2, weight.dtype), 16).reshape(X.width, X.width)


def _add_sparse_products(
    total: jax.Array, Z: SparseRows, block: SparseRows, weights: Array | None
) -> Array:
    """Add Z @ block.T to `total`, making the block dense in only the columns that it uses."""
    used = fold(
        block, lambda used, _, columns, __: used.at[columns].set(True), jnp.zeros(Z.width, bool)
    )
    rank = jnp.cumsum(used, dtype=jnp.int32)
    capacity = min(Z.width, _TABLE_COLUMNS, block.values.size)

    def add_part(part: Array, total: Array) -> Array:
        slot = rank - part * capacity
        slot = jnp.where(used & (slot > 0) & (slot <= capacity), slot, 0)

        def fill(table: jax.Array, rows: Array, columns: Array, values: Array) -> jax.Array:
            slots, values = slot[columns], values if weights is None else values * weights[columns]
            return table.at[slots, rows[:, None]].add(jnp.where(slots > 0, values, 0))

        table = fold(block, fill, jnp.zeros((capacity + 1, len(block)), block.dtype))
        return _add_products(total, Z, table, lambda columns: _take(slot, columns))

    return fori_loop(jnp.int32(0), -(-rank[-1] // capacity), add_part, total)


def _add_products(
    total: Array, Z: SparseRows, table: Array, slots_of: Callable[[Array], Array]
) -> Array:
    """Add Z @ matrix to `total`, where row j of the matrix is `table[slots_of(j)]`."""

    def add(total: Array, rows: Array, columns: Array, values: Array) -> Array:
        slots, values = lax.optimization_barrier((slots_of(columns), values))
        # Written out, the sum compiles to one vectorised loop with no temporary.
        terms = (values[:, k, None] * _take(table, slots[:, k]) for k in range(SEGMENT))
        return jnp.asarray(total).at[rows].add(sum(terms))

    return fold(Z, add, total)


def fold(
    X: SparseRows,
    add: Callable[[_Total, Array, Array, Array], _Total],
    total: _Total,
    size: int = _CHUNK,
) -> _Total:
    """Apply `add(total, rows, columns, values)` to each chunk of X's segments."""
    if len(X) == 0:
        return total
    if not is_traced(X, total):
        rows, segments = np.repeat(np.arange(len(X)), X.count), ranges(X.start, X.count)  # type: ignore[arg-type]
        return add(total, rows, X.columns[segments], X.values[segments])
    X = jax.tree.map(jnp.asarray, X)
    ends = jnp.cumsum(X.count)
    shift = X.start + X.count - ends
    size = min(size, len(X.values), 8 * len(X))

    inner_ends = jnp.pad(ends[:-1], (0, size), constant_values=np.iinfo(np.int32).max)

    def add_chunk(chunk: Array, total: _Total) -> _Total:
        places = chunk * size + jnp.arange(size, dtype=ends.dtype)
        # Each row has a segment, so at most `size` rows end in a chunk.
        first = jnp.searchsorted(ends, places[0], side="right").astype(ends.dtype)
        last_places = lax.dynamic_slice_in_dim(inner_ends, first, size) - places[0]
        rows = first + jnp.cumsum(jnp.zeros_like(places).at[last_places].set(1, mode="drop"))
        segments = jnp.minimum(places, ends[-1] - 1) + shift[rows]
        values = jnp.where((places < ends[-1])[:, None], X.values[segments], 0)
        return add(total, rows, X.columns[segments], values)

    return fori_loop(
        jnp.zeros_like(ends[0]), -(-ends[-1] // size), add_chunk, varying_like(total, X)
    )


def _take(array: Array, indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_at(array: jax.Array, indices: Array, terms: Array) -> jax.Array:
    return array.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
