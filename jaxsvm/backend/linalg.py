"""Matrix products and factorisations. A factorisation that breaks down gives NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.engine import fori_loop, is_traced, namespace
from jaxsvm.backend.types import Array, Scalar

# OpenBLAS wakes its own threads from this many multiplications, and they then spin for a tenth of
# a second on the cores that our threads need.
_BLAS_THREADS_FROM = 1 << 19
# Up to this inner dimension, a product in pieces below that size is nearly as fast as a whole one.
NARROW = 256
_LEAST_PIECE = 8  # rows
# Panels this wide are mostly products, and each stage is a loop that must be compiled.
_PANEL, _STAGES = 64, 3


def matmul(A: Array, B: Array) -> Array:
    """A @ B at full precision. NumPy keeps it on this thread, unless it is large in two ways."""
    if not (type(A) is type(B) is np.ndarray) and is_traced(A, B):
        return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)
    if A.ndim < 2 or B.ndim != A.ndim:
        return A @ B
    (rows, inner), columns = A.shape[-2:], B.shape[-1]
    if rows * inner * columns < _BLAS_THREADS_FROM:
        return A @ B
    if inner <= NARROW and (height := _piece(inner * columns)) >= _LEAST_PIECE:
        return _by_rows(A, B, height)
    is_matrix = A.ndim == 2 and min(rows, columns) >= _LEAST_PIECE  # a vector gains from threads
    if is_matrix and (depth := _piece(rows * columns)) >= 4 * _LEAST_PIECE:
        whole = inner // depth * depth
        pieces = A[:, :whole].reshape(rows, -1, depth).swapaxes(0, 1)
        return (pieces @ B[:whole].reshape(-1, depth, columns)).sum(0) + A[:, whole:] @ B[whole:]
    return A @ B


def _piece(others: int) -> int:
    """The largest power of two that keeps a product with these other sizes from BLAS's threads."""
    return 1 << ((_BLAS_THREADS_FROM - 1) // others).bit_length() >> 1


def _by_rows(A: Array, B: Array, height: int) -> np.ndarray:
    (*batch, rows, inner), columns = A.shape, B.shape[-1]
    product, whole = (
        np.empty((*batch, rows, columns), np.result_type(A, B)),
        rows // height * height,
    )
    pieces = A[..., :whole, :].reshape(*batch, -1, height, inner)
    np.matmul(
        pieces, B[..., None, :, :], product[..., :whole, :].reshape(*batch, -1, height, columns)
    )
    if whole < rows:
        np.matmul(A[..., whole:, :], B, product[..., whole:, :])
    return product


def plain_product(X: Array) -> Callable[[Array, Array], Array]:
    """The engine's own product with a vector, for a loop where `matmul`'s checks would show."""
    return matmul if is_traced(X) else np.dot


def marked_gram(X: Array, marked: Array, enough: int) -> Array:
    """XᵀX over the marked rows. NumPy estimates it from an even sample of at least `enough`."""
    if is_traced(X, marked):
        return matmul(X.T * marked[None], X)
    index = marked.nonzero()[0]
    rows = X.take(index[:: len(index) // enough or 1], 0)
    if X.size >= _BLAS_THREADS_FROM and X.shape[1] >= _PANEL:  # products with X wake them anyway
        return rows.T @ rows * (len(index) / max(len(rows), 1))
    # With two arrays NumPy avoids BLAS's symmetric product, which wakes its threads at any size.
    return matmul(rows.T, rows * (len(index) / max(len(rows), 1)))


def squared_lengths(X: Array) -> Array:
    """The sum of squares along the last axis."""
    return (X * X).sum(-1) if is_traced(X) else np.einsum("...i,...i->...", X, X)


def cholesky(matrix: Array) -> Array:
    """The lower factor of a symmetric matrix."""
    if is_traced(matrix):
        # The transpose spares a copy, because LAPACK stores by column.
        return lax.linalg.cholesky(matrix.T, symmetrize_input=False)  # type: ignore[arg-type]
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def solve_lower(lower: Array, right: Array, transposed: bool = False) -> Array:
    """Solve with a lower triangle, or with its transpose."""
    if is_traced(lower, right):
        return jax.scipy.linalg.solve_triangular(lower, right, int(transposed), lower=True)
    if not right.size:
        return right
    from scipy.linalg.lapack import dtrtrs  # slow to import, and most fits never need it

    solution, singular = dtrtrs(lower.T, right, trans=not transposed)
    return solution * np.nan if singular else solution


def cholesky_solve(lower: Array, right: Array) -> Array:
    return solve_lower(lower, solve_lower(lower, right), transposed=True)


def solve(matrix: Array, right: Array) -> Array:
    try:
        return namespace(matrix, right).linalg.solve(matrix, right)
    except np.linalg.LinAlgError:
        return np.full_like(right, np.nan)


def inverse(matrix: Array) -> Array:
    try:
        return namespace(matrix).linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def inverse_cholesky(K: Array, ridge: Scalar) -> Array:
    """The lower triangular W for which Wᵀ W is the inverse of K + ridge I."""
    if is_traced(K):
        return lax.platform_dependent(
            K, ridge, cpu=_inverse_cholesky_by_panels, default=_by_library
        )
    size = len(K)
    if size <= _PANEL:
        return np.tril(inverse(cholesky(K + ridge * np.eye(size, dtype=K.dtype))))
    # By halves, since NumPy has no triangular inverse, and SciPy's would wake a second BLAS.
    half, W = size // 2, np.zeros_like(K)
    first = W[:half, :half] = inverse_cholesky(K[:half, :half], ridge)
    factor = K[half:, :half] @ first.T
    second = W[half:, half:] = inverse_cholesky(K[half:, half:] - factor @ factor.T, ridge)
    W[half:, :half] = -second @ (factor @ first)
    return W


def _by_library(K: Array, ridge: Scalar) -> Array:
    identity = jnp.eye(len(K), dtype=K.dtype)
    return solve_lower(cholesky(K + ridge * identity), identity)


def _inverse_cholesky_by_panels(K: Array, ridge: Scalar) -> Array:
    """By XLA's own products: after a LAPACK call, spinning BLAS threads would halve its speed."""
    size, panels = len(K), -(-len(K) // _PANEL)
    K = jnp.pad(K, (0, panels * _PANEL - size))
    W: Array = jnp.zeros_like(K, shape=(0, 0))
    index = jnp.arange(_PANEL)

    def eliminate(j: Array, both: Array) -> Array:
        pivot = both[j] * lax.rsqrt(both[j, j])
        below = jnp.where(index > j, pivot[:_PANEL], 0)
        return jnp.where((index == j)[:, None], pivot[None], both - below[:, None] * pivot[None])

    def add_panel(panel: Array, W: Array) -> Array:
        start = panel * _PANEL
        rows = lax.dynamic_slice(K, (start, 0), (_PANEL, len(W)))
        factor = matmul(rows, W.T)
        schur = lax.dynamic_slice_in_dim(rows, start, _PANEL, 1) - matmul(factor, factor.T)
        identity = jnp.eye(_PANEL, dtype=K.dtype)
        both = fori_loop(0, _PANEL, eliminate, jnp.hstack([schur + ridge * identity, identity]))
        own = (start + index)[:, None] == jnp.arange(len(W))[None]
        return lax.dynamic_update_slice(
            W, matmul(both[:, _PANEL:], own - matmul(factor, W)), (start, 0)
        )

    # W grows in stages, so that early panels do not multiply by its zeros.
    for stage in range(1, _STAGES + 1):
        done, end = len(W) // _PANEL, panels * stage // _STAGES
        if end > done:
            W = fori_loop(done, end, add_panel, jnp.pad(W, (0, (end - done) * _PANEL)))
    return W[:size, :size]


def add_matrix_rows(
    total: Array, matrix: Array, rows: Array, weights: Array, count: Scalar
) -> Array:
    """total + weights @ matrix[rows], where all weights past `count` are 0."""
    weights, reads = weights.astype(matrix.dtype), 16  # rows that are added in one pass
    if not is_traced(total):
        starts = range(0, count, reads)  # type: ignore[arg-type]
        return total + sum(weights[k : k + reads] @ matrix[rows[k : k + reads]] for k in starts)
    rows, weights = (jnp.pad(v, (0, -len(v) % reads)).reshape(-1, reads) for v in (rows, weights))

    def add(tile: Array, total: Array) -> Array:
        return total + sum(matrix[rows[tile, k]] * weights[tile, k] for k in range(reads))

    return fori_loop(jnp.int32(0), -(-count // reads), add, total)


def submatrix(matrix: Array, rows: Array, columns: Array) -> Array:
    """matrix[rows][:, columns], with any batch axes of the indices."""
    if is_traced(matrix, rows, columns):
        entries = jnp.asarray(matrix).at[rows[..., :, None], columns[..., None, :]]
        return entries.get(mode="clip", wrap_negative_indices=False)
    rows, columns = np.minimum(rows, len(matrix) - 1), np.minimum(columns, matrix.shape[1] - 1)
    if not matrix.flags.c_contiguous:  # type: ignore[union-attr]
        return matrix[rows[..., :, None], columns[..., None, :]]
    return matrix.take(rows[..., :, None].astype(np.intp) * matrix.shape[1] + columns[..., None, :])
