"""Sparse rows as a pytree, and products that treat dense and sparse rows alike."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

_SEGMENT = 16  # entries of one row that are stored and processed together
_CHUNK = 4096  # segments in one turn of a loop
_TABLE_ROWS, _TABLE_COLUMNS = 256, 16384  # the most that `inner` makes dense at a time


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse matrix whose rows can be taken by traced indices, with static shapes.

    Each row is stored as one or more consecutive segments of equal length, padded with zeros.
    `values` and `columns` hold all segments, and `owner` gives the first segment of the row that
    each belongs to. Row i has `count[i]` segments from `start[i]`. Taking rows shares the storage.
    """

    values: Any
    columns: Any
    owner: Any
    start: Any
    count: Any
    width: int = field(metadata={"static": True})

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseRows":
        """Copy a SciPy sparse matrix of any format. Values other than float32 become float64."""
        if matrix.ndim != 2 or not 0 < matrix.shape[1] < 2**31:
            raise ValueError(
                f"a sparse matrix needs rows, and 1 to 2**31 - 1 columns, not shape {matrix.shape}"
            )
        if matrix.dtype.kind == "c":
            raise ValueError("a sparse matrix must be real, not complex")
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        csr = matrix.tocsr(copy=True).astype(dtype, copy=False)
        csr.sum_duplicates()
        lengths = np.diff(csr.indptr)
        count = np.maximum(-(-lengths // _SEGMENT), 1).astype(np.int32)
        start = np.cumsum(count, dtype=np.int32) - count

        # Four sizes to each doubling, so that matrices of about the same size share compiled code.
        used = int(count.sum())
        bucket = max(2 ** (used.bit_length() - 3), 64)
        segments = (used // bucket + 1) * bucket
        values = np.zeros((segments, _SEGMENT), dtype)
        columns = np.zeros((segments, _SEGMENT), np.int32)
        places = _ranges(start.astype(np.int64) * _SEGMENT, lengths)
        values.reshape(-1)[places] = csr.data
        columns.reshape(-1)[places] = csr.indices
        owner = np.pad(np.repeat(start, count), (0, segments - used), constant_values=used)
        return cls(values, columns, owner, start, count, int(matrix.shape[1]))

    def to_scipy(self) -> Any:
        """These rows as a `scipy.sparse.csr_array`."""
        from scipy.sparse import csr_array  # slow to import, and dense data never needs it

        count = np.asarray(self.count, np.int64)
        segments = _ranges(np.asarray(self.start), count)
        values, columns = (np.asarray(a)[segments].ravel() for a in (self.values, self.columns))
        offsets = np.append(0, np.cumsum(count))[: len(self) + 1] * _SEGMENT
        stored = values != 0
        indptr = np.append(0, np.cumsum(stored))[offsets]
        if indptr[-1] < 2**31:  # scikit-learn takes only 32-bit indices
            indptr = indptr.astype(np.int32)
        return csr_array((values[stored], columns[stored], indptr), shape=self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: ArrayLike | slice) -> "SparseRows":
        """Take rows by a slice, a mask or a vector of indices, which may be traced."""
        start, count = self.start, self.count
        if isinstance(rows, Array):
            start, count = jnp.asarray(start), jnp.asarray(count)
        start, count = start[rows], count[rows]
        if start.ndim != 1:
            raise IndexError("sparse rows are taken by a slice, a mask or a vector of indices")
        return replace(self, start=start, count=count)

    def astype(self, dtype: DTypeLike) -> "SparseRows":
        return replace(self, values=self.values.astype(dtype))


Rows = Array | SparseRows


def inner(X: Rows, Z: Rows, weights: Array | None = None) -> Array:
    """X @ Z.T as a dense matrix, or with `weights` for the columns, X @ diag(weights) @ Z.T.

    With a sparse argument it has forward-mode derivatives only, unless the other is one dense row.
    Each call makes the shorter side dense, piece by piece: the longer side should be long.
    """
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"rows with {X.shape[1]} and {Z.shape[1]} features have no inner product")
    if not isinstance(Z, SparseRows):
        if isinstance(X, SparseRows):
            return inner(Z, X, weights).T
        Z = Z if weights is None else Z * weights[None]
        return jnp.matmul(X, Z.T, precision=lax.Precision.HIGHEST)
    if isinstance(X, SparseRows) and len(X) > len(Z):
        return inner(Z, X, weights).T

    if weights is not None and not isinstance(X, SparseRows):
        X = X * weights[None]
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


def weighted_inner(X: Rows, Z: Rows, gamma: ArrayLike) -> Array:
    """Σ gamma x z for all pairs. A scalar stays outside, so sparse rows can differentiate it."""
    gamma = jnp.asarray(gamma, X.dtype)
    return gamma * inner(X, Z) if gamma.ndim == 0 else inner(X, Z, gamma)


def squared_norms(X: Rows, gamma: Any = 1.0) -> Any:
    """Σ gamma x² for each row, with one gamma or one for each column. NumPy stays in NumPy."""
    if not isinstance(X, SparseRows):
        return gamma * (X * X).sum(1) if np.ndim(gamma) == 0 else (gamma[None] * X * X).sum(1)
    if not any(isinstance(part, Array) for part in (X.values, X.start, gamma)):
        squares = np.broadcast_to(gamma, X.width)[X.columns] * X.values * X.values
        return np.bincount(X.owner, squares.sum(1))[X.start].astype(X.dtype)
    if np.ndim(gamma) == 0:
        return gamma * sum_rows(lambda values, _: values * values, X, X.dtype)
    return sum_rows(lambda values, columns: _take(gamma, columns) * values * values, X, X.dtype)


def sum_rows(term: Callable[[Array, Array], Array], X: Rows, dtype: DTypeLike) -> Array:
    """For each row, the sum of `term(values, columns)`, which must be 0 for a value of 0."""
    if not isinstance(X, SparseRows):
        return term(X, lax.broadcasted_iota(jnp.int32, X.shape, 1)).sum(1, dtype)

    def add(sums: Array, rows: Array, columns: Array, values: Array) -> Array:
        return sums.at[rows].add(term(values, columns).sum(1, dtype))

    return _fold(X, add, jnp.zeros(len(X), dtype))


def row_lengths(X: Rows) -> Any:
    """How many entries are stored for each row. Dense rows have one number for all."""
    return X.count * _SEGMENT if isinstance(X, SparseRows) else X.shape[1]


def columns_reaching(X: SparseRows, weights: Array, least: Array) -> Array:
    """A mask of the columns where some weights * x² is positive and at least its row's `least`."""

    def mark(marked: Array, rows: Array, columns: Array, values: Array) -> Array:
        squares = weights[columns] * values * values
        return marked.at[columns].max((squares > 0) & (squares >= least[rows][:, None]))

    return _fold(X, mark, jnp.zeros(X.width, bool))


def take_columns(X: Rows, columns: Array) -> Array:
    """A few distinct columns of X, as a dense matrix."""
    if not isinstance(X, SparseRows):
        return jnp.asarray(X)[:, columns]
    count = len(columns)
    slot = jnp.full(X.width, count, jnp.int32).at[columns].set(jnp.arange(count, dtype=jnp.int32))

    def fill(dense: Array, rows: Array, columns: Array, values: Array) -> Array:
        return dense.at[rows[:, None], slot[columns]].add(values, mode="drop")

    return _fold(X, fill, jnp.zeros((len(X), count), X.dtype))


def matvec(X: Rows, w: Array) -> Array:
    """X @ w. For sparse rows it passes over their whole storage, and has every derivative."""
    if not isinstance(X, SparseRows):
        return jnp.matmul(X, w, precision=lax.Precision.HIGHEST)
    sums = sum(X.values[:, k] * _take(w, X.columns[:, k]) for k in range(_SEGMENT))
    return jax.ops.segment_sum(sums, X.owner, len(X.owner), indices_are_sorted=True)[X.start]


def rmatvec(X: Rows, c: Array) -> Array:
    """X.T @ c. For sparse rows it passes over their whole storage, and has every derivative."""
    if not isinstance(X, SparseRows):
        return jnp.matmul(c, X, precision=lax.Precision.HIGHEST)
    terms = X.values * jax.ops.segment_sum(c, X.start, len(X.owner))[X.owner][:, None]
    return _add_at(jnp.zeros(X.width, terms.dtype), X.columns, terms)


def normal_matrix(X: SparseRows, weight: Array) -> Array:
    """X.T @ diag(weight) @ X as a dense matrix, from the pairs of entries in each row."""
    X = jax.tree.map(jnp.asarray, X)

    def add(normal: Array, rows: Array, columns: Array, values: Array) -> Array:
        start, count = X.start[rows], X.count[rows]

        def add_pairs(k: Array, normal: Array) -> Array:
            others = jnp.where(k < count, weight[rows], 0)[:, None] * X.values[start + k]
            places = columns[:, :, None] * X.width + X.columns[start + k][:, None, :]
            return _add_at(normal, places, values[:, :, None] * others[:, None, :])

        return lax.fori_loop(jnp.int32(0), count.max(), add_pairs, normal)

    # Small chunks, because each takes as many turns as its longest row has segments.
    return _fold(X, add, jnp.zeros(X.width**2, weight.dtype), 16).reshape(X.width, X.width)


def _add_sparse_products(
    total: Array, Z: SparseRows, block: SparseRows, weights: Array | None
) -> Array:
    """Add Z @ block.T to `total`, making the block dense in only the columns that it uses."""
    used = _fold(
        block, lambda used, _, columns, __: used.at[columns].set(True), jnp.zeros(Z.width, bool)
    )
    rank = jnp.cumsum(used, dtype=jnp.int32)
    capacity = min(Z.width, _TABLE_COLUMNS, block.values.size)

    def add_part(part: Array, total: Array) -> Array:
        slot = rank - part * capacity
        slot = jnp.where(used & (slot > 0) & (slot <= capacity), slot, 0)

        def fill(table: Array, rows: Array, columns: Array, values: Array) -> Array:
            slots, values = slot[columns], values if weights is None else values * weights[columns]
            return table.at[slots, rows[:, None]].add(jnp.where(slots > 0, values, 0))

        table = _fold(block, fill, jnp.zeros((capacity + 1, len(block)), block.dtype))
        return _add_products(total, Z, table, lambda columns: _take(slot, columns))

    return lax.fori_loop(jnp.int32(0), -(-rank[-1] // capacity), add_part, total)


def _add_products(
    total: Array, Z: SparseRows, table: Array, slots_of: Callable[[Array], Array]
) -> Array:
    """Add Z @ matrix to `total`, where row j of the matrix is `table[slots_of(j)]`."""

    def add(total: Array, rows: Array, columns: Array, values: Array) -> Array:
        slots, values = lax.optimization_barrier((slots_of(columns), values))
        # Written out, the sum compiles to one vectorised loop with no temporary.
        terms = (values[:, k, None] * _take(table, slots[:, k]) for k in range(_SEGMENT))
        return total.at[rows].add(sum(terms))

    return _fold(Z, add, total)


def _fold(
    X: SparseRows,
    add: Callable[[Array, Array, Array, Array], Array],
    total: Array,
    size: int = _CHUNK,
) -> Array:
    """Apply `add(total, rows, columns, values)` to each chunk of X's segments."""
    if len(X) == 0:
        return total
    X = jax.tree.map(jnp.asarray, X)
    ends = jnp.cumsum(X.count)
    shift = X.start + X.count - ends
    size = min(size, len(X.values), 8 * len(X))

    inner_ends = jnp.pad(ends[:-1], (0, size), constant_values=np.iinfo(np.int32).max)

    def add_chunk(chunk: Array, total: Array) -> Array:
        places = chunk * size + jnp.arange(size, dtype=ends.dtype)
        # Each row has a segment, so at most `size` rows end in a chunk.
        first = jnp.searchsorted(ends, places[0], side="right").astype(ends.dtype)
        last_places = lax.dynamic_slice_in_dim(inner_ends, first, size) - places[0]
        rows = first + jnp.cumsum(jnp.zeros_like(places).at[last_places].set(1, mode="drop"))
        segments = jnp.minimum(places, ends[-1] - 1) + shift[rows]
        values = jnp.where((places < ends[-1])[:, None], X.values[segments], 0)
        return add(total, rows, X.columns[segments], values)

    return lax.fori_loop(jnp.zeros_like(ends[0]), -(-ends[-1] // size), add_chunk, total)


def _take(array: Array, indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_at(array: Array, indices: Array, terms: Array) -> Array:
    return array.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, end to end."""
    return np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
