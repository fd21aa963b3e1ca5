"""Sparse rows in a form that compiled code can index."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsvm.backend import export
from jaxsvm.backend.types import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray

SEGMENT = 16  # entries of one row that are stored and processed together


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse matrix whose rows can be taken by traced indices, with static shapes.

    Each row is stored as one or more consecutive segments of equal length, padded with zeros.
    `values` and `columns` hold all segments, and `owner` gives the first segment of the row that
    each belongs to. Row i has `count[i]` segments from `start[i]`. Taking rows shares the storage.
    """

    __module__ = "jaxsvm.sparse"  # the name that pickles hold

    values: Array
    columns: Array
    owner: Array
    start: Array
    count: Array
    width: int = field(metadata={"static": True})

    @classmethod
    def from_scipy(cls, matrix: "sparray") -> "SparseRows":
        """Copy a SciPy sparse matrix of any format. Values other than float32 become float64."""
        from scipy.sparse import csr_array

        if matrix.ndim != 2 or not 0 < matrix.shape[1] < 2**31:
            raise ValueError(
                f"a sparse matrix needs rows, and 1 to 2**31 - 1 columns, not shape {matrix.shape}"
            )
        if matrix.dtype.kind == "c":
            raise ValueError("a sparse matrix must be real, not complex")
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        csr = matrix.tocsr(copy=True).astype(dtype, copy=False)
        csr.sum_duplicates()
        csr.eliminate_zeros()
        lengths = np.diff(csr.indptr)
        count = np.maximum(-(-lengths // SEGMENT), 1).astype(np.int32)
        start = np.cumsum(count, dtype=np.int32) - count

        # Four sizes to each doubling, so that matrices of about the same size share compiled code.
        used = int(count.sum())
        bucket = max(2 ** (used.bit_length() - 3), 64)
        segments = (used // bucket + 1) * bucket
        values = np.zeros((segments, SEGMENT), dtype)
        columns = np.zeros((segments, SEGMENT), np.int32)
        gaps = count.astype(np.int64) * SEGMENT - lengths
        is_stored = np.tile([True, False], len(count)).repeat(np.c_[lengths, gaps].ravel())
        values[:used].reshape(-1)[is_stored] = csr.data
        columns[:used].reshape(-1)[is_stored] = csr.indices
        owner = np.pad(np.repeat(start, count), (0, segments - used), constant_values=used)
        rows = cls(values, columns, owner, start, count, int(matrix.shape[1]))
        vars(rows)["csr"] = csr_array(csr)  # which would take as long to make again
        return rows

    def to_scipy(self) -> "csr_array":
        """These rows as a `scipy.sparse.csr_array`."""
        from scipy.sparse import csr_array  # slow to import, and dense data never needs it

        count = np.asarray(self.count, np.int64)
        segments = ranges(np.asarray(self.start), count)
        values, columns = (np.asarray(a)[segments].ravel() for a in (self.values, self.columns))
        offsets = np.append(0, np.cumsum(count))[: len(self) + 1] * SEGMENT
        stored = values != 0
        indptr = np.append(0, np.cumsum(stored))[offsets]
        if indptr[-1] < 2**31:  # scikit-learn takes only 32-bit indices
            indptr = indptr.astype(np.int32)
        return csr_array((values[stored], columns[stored], indptr), shape=self.shape)

    @functools.cached_property
    def csr(self) -> "csr_array":
        """`to_scipy()`, kept for the next product. It must not be changed."""
        return self.to_scipy()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "csr"}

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

    def __getitem__(self, rows: Array | slice) -> "SparseRows":
        """Take rows by a slice, a mask or a vector of indices, which may be traced."""
        start, count = self.start, self.count
        if isinstance(rows, jax.Array):
            start, count = jnp.asarray(start), jnp.asarray(count)
        start, count = start[rows], count[rows]
        if start.ndim != 1:
            raise IndexError("sparse rows are taken by a slice, a mask or a vector of indices")
        return replace(self, start=start, count=count)

    def astype(self, dtype: DTypeLike) -> "SparseRows":
        return replace(self, values=self.values.astype(dtype))


export.register(SparseRows)


def is_sparse(X: object) -> TypeGuard[SparseRows]:
    return isinstance(X, SparseRows)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, end to end."""
    return np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
