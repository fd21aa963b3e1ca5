"""The matrix of the augmented Lagrangian method, and its Newton systems.

Sparse rows, squared losses and conjugate gradients are for NumPy alone.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.linalg import marked_gram, plain_product, solve, squared_lengths
from jaxsvm.backend.row_blocks import RowBlocks
from jaxsvm.backend.types import Array
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.validation import Matrix, is_scipy

# At first most rows are free, and a sample gives a good enough Hessian. It has at least this many
# rows for each feature, and at least as many as this number of multiplications allows.
_SAMPLE_ROWS, _SAMPLE_PRODUCTS = 12, 1 << 28
_CG_TOLERANCE, _CG_STEPS = 0.1, 200  # the free rows change, so a finer solve is wasted
_TILE_ROWS = 2048  # that are copied at a time, and stay in cache


def design_matrix(X: Rows, origin: Array, groups: Array) -> Matrix:
    """A row for each variable: its features less the origin, then a 1 in its group's column."""
    sides = len(groups) // len(X)
    if isinstance(X, SparseRows):
        from scipy.sparse import csr_array, hstack, vstack  # slow to import

        rows = X.csr if sides == 1 else vstack([X.csr] * sides)
        return hstack([rows, csr_array(groups)], format="csr", dtype=float) if groups.size else rows
    if sides == 1 and not groups.size:  # with no bias, the origin is 0
        return X.astype(float, copy=False)
    xp = namespace(X, groups)
    matrix = xp.concatenate([X if sides == 1 else xp.concatenate([X, X]), groups], 1, dtype=float)
    matrix -= xp.pad(origin, (0, groups.shape[1]))[None]
    return matrix


def product_with(matrix: Matrix) -> Callable[[Matrix, Matrix], Array]:
    """The function that multiplies this matrix and a vector, in either order, or two vectors."""
    return operator.matmul if is_scipy(matrix) else plain_product(matrix)


def largest_sum(matrix: Matrix, weights: Array) -> Array:
    """A bound on Σ |x w| over the columns, for any row x. It scales the rounding of a score."""
    if is_scipy(matrix):
        return (abs(matrix) @ np.pad(np.abs(weights), (0, matrix.shape[1] - len(weights)))).max()
    lengths = squared_lengths(matrix[:, : len(weights)])
    return namespace(matrix).sqrt(lengths.max() * squared_lengths(weights))


class NewtonSystem:
    """(Σ gain x xᵀ + diagonal) direction = right, where the sum is over the free rows x.

    `gain` has a factor for each row of a squared loss, and None stands for factors of 1.
    """

    def __init__(self, matrix: Matrix, gain: Array | None, is_iterative: bool) -> None:
        self._matrix, self._gain, self._is_iterative = matrix, gain, is_iterative
        self._free, self._gram = np.zeros(matrix.shape[0], bool), np.zeros(())

    def solve(self, free: Array, diagonal: Array, right: Array) -> Array:
        if self._is_iterative:
            return self._by_conjugate_gradients(free, diagonal, right)
        if self._gain is None:
            enough = max(_SAMPLE_ROWS * len(right), _SAMPLE_PRODUCTS // len(right) ** 2)
            gram = marked_gram(self._matrix, free, enough)
        else:
            gram = self._updated_gram(np.asarray(free))
        return solve(gram + namespace(diagonal).diag(diagonal), right)

    def _updated_gram(self, free: np.ndarray) -> Array:
        """Most rows of a squared loss stay free, so only those that changed are multiplied."""
        assert self._gain is not None
        changed, gram = np.flatnonzero(free != self._free), self._gram
        if len(changed) >= free.sum():
            changed, gram = np.flatnonzero(free), np.zeros((self._matrix.shape[1],) * 2)
        for index in np.split(changed, range(_TILE_ROWS, len(changed), _TILE_ROWS)):
            for sign, own in (1, index[free[index]]), (-1, index[~free[index]]):
                rows = self._matrix[own]
                rows *= np.sqrt(self._gain[own])[:, None]
                gram = gram + sign * (rows.T @ rows)
        self._free, self._gram = free, gram
        return gram

    @functools.cached_property
    def _rows(self) -> RowBlocks:
        return RowBlocks.of(self._matrix, self._matrix.shape[0])

    def _by_conjugate_gradients(self, free: Array, diagonal: Array, right: Array) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg  # slow to import

        index = np.flatnonzero(free)
        rows, gain = self._rows.take(index), 1 if self._gain is None else self._gain[index]

        def times(v: np.ndarray) -> np.ndarray:
            return rows.combine(gain * rows.times(v)) + v * np.asarray(diagonal)

        hessian = LinearOperator((len(right),) * 2, times, dtype=float)
        return cg(hessian, right, rtol=_CG_TOLERANCE, maxiter=_CG_STEPS)[0]
