"""Repeated products with a concrete matrix. Threads share those of a large sparse one."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Self

import numpy as np

from jaxsvm.backend.threads import MOST_WORKERS, map_in_threads
from jaxsvm.backend.types import Array, Tree

_BLOCK_ENTRIES = 1 << 18  # stored entries, from which a thread gains more than it costs


class RowBlocks:
    """A SciPy or NumPy matrix X, as consecutive blocks of rows."""

    def __init__(self, blocks: list[Tree]) -> None:
        self._blocks, self._transposed = blocks, [block.T for block in blocks]
        self._edges = np.cumsum([0, *(block.shape[0] for block in blocks)])

    @classmethod
    def of(cls, X: Tree, count: int) -> Self:
        """The rows of X, sharing its memory. A CSR array gains empty rows up to `count`."""
        if isinstance(X, np.ndarray):  # BLAS has threads of its own
            return cls([X])
        indptr = np.pad(X.indptr, (0, count - X.shape[0]), "edge")
        n_blocks, blocks = max(1, min(MOST_WORKERS, X.nnz // _BLOCK_ENTRIES)), []
        for start, stop in itertools.pairwise(np.linspace(0, count, n_blocks + 1, dtype=int)):
            own, rows = slice(indptr[start], indptr[stop]), indptr[start : stop + 1] - indptr[start]
            parts = X.data[own].astype(float, copy=False), X.indices[own], rows
            blocks.append(type(X)(parts, shape=(stop - start, X.shape[1])))
        return cls(blocks)

    def take(self, index: np.ndarray) -> Self:
        """A copy of the rows at some increasing indices."""
        parts = np.split(index, np.searchsorted(index, self._edges[1:-1]))
        return type(self)(self._map(lambda k, _: self._blocks[k][parts[k] - self._edges[k]]))

    def times(self, w: Array) -> np.ndarray:
        """X w."""
        return np.concatenate(self._map(lambda k, _: self._blocks[k] @ w))

    def combine(self, c: Array) -> np.ndarray:
        """Xᵀ c."""
        return functools.reduce(
            operator.iadd, self._map(lambda k, own: self._transposed[k] @ c[own])
        )

    def squared_lengths(self) -> np.ndarray:
        return np.concatenate(map_in_threads(squared_row_lengths, self._blocks))

    def _map(self, function: Callable[[int, slice], Tree]) -> list:
        edges = self._edges
        return map_in_threads(
            lambda k: function(k, slice(*edges[k : k + 2])), range(len(edges) - 1)
        )


def squared_row_lengths(X: Tree) -> np.ndarray:
    """Of a CSR array without duplicates. Its indices are neither read nor copied."""
    squares, is_filled = np.zeros(X.shape[0]), np.diff(X.indptr) > 0
    with np.errstate(over="ignore"):
        squares[is_filled] = np.add.reduceat(X.data[: X.nnz] ** 2, X.indptr[:-1][is_filled])
    return squares
