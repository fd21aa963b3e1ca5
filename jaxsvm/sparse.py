"""Operations that treat dense and sparse rows alike. Dense rows may have batch axes."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jax.typing import DTypeLike

from jaxsvm.backend import sparse_products
from jaxsvm.backend.arrays import set_entries, take
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.linalg import matmul, squared_lengths
from jaxsvm.backend.sparse_products import fold, scatter
from jaxsvm.backend.sparse_rows import SEGMENT
from jaxsvm.backend.sparse_rows import SparseRows as SparseRows
from jaxsvm.backend.types import Array, Scalar

Rows: TypeAlias = Array | SparseRows


def inner(X: Rows, Z: Rows, weights: Array | None = None) -> Array:
    """X @ Z.T as a dense matrix, or with `weights` for the columns, X @ diag(weights) @ Z.T.

    With a sparse argument it has forward-mode derivatives only, unless the other is one dense row.
    Each call makes the shorter side dense, piece by piece: the longer side should be long.
    """
    if X.shape[-1] != Z.shape[-1]:
        raise ValueError(
            f"rows with {X.shape[-1]} and {Z.shape[-1]} features have no inner product"
        )
    if isinstance(X, SparseRows) and (not isinstance(Z, SparseRows) or len(X) > len(Z)):
        return sparse_products.inner(Z, X, weights).T
    if isinstance(Z, SparseRows):
        return sparse_products.inner(X, Z, weights)
    return matmul(X, (Z if weights is None else scale_columns(Z, weights)).mT)  # type: ignore[arg-type]


def scale_columns(X: Array, factors: Scalar) -> Array:
    """X times one number, or one for each column."""
    if isinstance(factors, float | int) or factors.ndim == 0:
        return X * factors
    return X * factors.reshape((1,) * (X.ndim - 1) + (-1,))


def weighted_inner(X: Rows, Z: Rows, gamma: Scalar) -> Array:
    """Σ gamma x z for all pairs. A scalar stays outside, so sparse rows can differentiate it."""
    gamma = namespace(X, Z, gamma).asarray(gamma, X.dtype)
    return gamma * inner(X, Z) if gamma.ndim == 0 else inner(X, Z, gamma)


def squared_norms(X: Rows, gamma: Scalar = 1.0) -> Array:
    """Σ gamma x² for each row, with one gamma or one for each column."""
    if not isinstance(X, SparseRows):
        return (
            (scale_columns(X, gamma) * X).sum(-1) if np.ndim(gamma) else gamma * squared_lengths(X)
        )
    if np.ndim(gamma) == 0:
        return gamma * sum_rows(lambda values, _: values * values, X, X.dtype)
    return sum_rows(lambda values, columns: take(gamma, columns) * values * values, X, X.dtype)


def sum_rows(term: Callable[[Array, Array], Array], X: Rows, dtype: DTypeLike) -> Array:
    """For each row, the sum of `term(values, columns)`, which must be 0 for a value of 0."""
    xp = namespace(X)
    if not isinstance(X, SparseRows):
        columns = xp.arange(X.shape[-1], dtype=np.int32).reshape((1,) * (X.ndim - 1) + (-1,))
        return term(X, columns).sum(-1, dtype)

    def add(sums: Array, rows: Array, columns: Array, values: Array) -> Array:
        return scatter("add", sums, rows, term(values, columns).sum(1, dtype))

    return fold(X, add, xp.zeros(len(X), dtype))


def row_lengths(X: Rows) -> Array | int:
    """How many entries are stored for each row. Dense rows have one number for all."""
    return X.count * SEGMENT if isinstance(X, SparseRows) else X.shape[-1]


def columns_reaching(X: SparseRows, weights: Array, least: Array) -> Array:
    """A mask of the columns where some weights * x² is positive and at least its row's `least`."""

    def mark(marked: Array, rows: Array, columns: Array, values: Array) -> Array:
        squares = weights[columns] * values * values
        return scatter("max", marked, columns, (squares > 0) & (squares >= least[rows][:, None]))

    return fold(X, mark, namespace(X, weights).zeros(X.width, bool))


def take_columns(X: Rows, columns: Array) -> Array:
    """A few distinct columns of X, as a dense matrix. An index past the end gives any values."""
    xp, count = namespace(X, columns), len(columns)
    if not isinstance(X, SparseRows):
        return xp.take(X, columns, axis=1, mode="clip")
    slot = set_entries(xp.full(X.width, count, np.int32), columns, xp.arange(count, dtype=np.int32))

    def fill(dense: Array, rows: Array, columns: Array, values: Array) -> Array:
        return scatter("add", dense, (rows[:, None], slot[columns]), values)

    return fold(X, fill, xp.zeros((len(X), count + 1), X.dtype))[:, :count]


def select_columns(X: Rows, columns: np.ndarray) -> Rows:
    """X[..., columns] for distinct, concrete indices. Sparse rows stay sparse."""
    if not isinstance(X, SparseRows):
        is_run = (np.diff(columns) == 1).all()
        return X[..., columns[0] : columns[-1] + 1] if is_run else X[..., columns]
    slot = np.full(X.width, -1, np.int32)
    slot[columns] = np.arange(len(columns))
    xp, new = namespace(X), take(slot, X.columns)
    values, new = xp.where(new < 0, 0, X.values), xp.maximum(new, 0)
    return dataclasses.replace(X, values=values, columns=new, width=len(columns))


def matvec(X: Rows, w: Array) -> Array:
    """X @ w."""
    return sparse_products.matvec(X, w) if isinstance(X, SparseRows) else matmul(X, w)


def rmatvec(X: Rows, c: Array) -> Array:
    """X.T @ c."""
    return sparse_products.rmatvec(X, c) if isinstance(X, SparseRows) else matmul(c, X)
