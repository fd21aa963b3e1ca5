"""Sparse rows agree with SciPy, whatever the layout of the input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import sparse
from jaxsvm.backend.sparse_products import normal_matrix
from jaxsvm.sparse import SparseRows


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def uneven(rows=300, width=40_000):
    """Short rows, an empty one, and one that uses more columns than a table holds."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 40, rows)
    lengths[[0, 5]] = 0, width
    row = np.repeat(np.arange(rows), lengths)
    column = (rng.random(len(row)) ** 2 * width).astype(int)
    return sp.csr_array((rng.normal(size=len(row)), (row, column)), shape=(rows, width))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_round_trip(layout):
    matrix = uneven(20, 50)
    X = SparseRows.from_scipy(matrix.asformat(layout))
    assert (X.shape, len(X), X.dtype) == ((20, 50), 20, np.float64)
    assert_array_equal(X.to_scipy().toarray(), matrix.toarray())
    for rows in (np.array([5, 0, 5, -1]), slice(3, 9), np.arange(20) > 11, slice(0)):
        assert_array_equal(X[rows].to_scipy().toarray(), matrix.toarray()[rows])


def test_unsorted_duplicate_64_bit_indices_are_summed_and_left_alone():
    matrix = sp.csr_array(([1, 2, 4], np.array([2, 0, 2]), np.array([0, 3])), shape=(1, 3))
    X = SparseRows.from_scipy(matrix)
    assert_allclose(sparse.squared_norms(X), [29])
    assert_array_equal(matrix.indices, [2, 0, 2])
    assert_array_equal(matrix.data, [1, 2, 4])


def test_storage_follows_the_entries_and_is_shared_between_folds():
    matrix = uneven()
    first, second = (SparseRows.from_scipy(matrix[a : a + 295]) for a in (0, 5))
    assert first.values.size < 1.5 * matrix.nnz
    assert first.values.shape == second.values.shape


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="complex"):
        SparseRows.from_scipy(sp.eye_array(2) * 1j)
    with pytest.raises(ValueError, match="columns"):
        SparseRows.from_scipy(sp.csr_array((1, 2**31)))
    with pytest.raises(ValueError, match="3 and 2 features"):
        sparse.inner(jnp.ones((1, 3)), SparseRows.from_scipy(sp.eye_array(2)))


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_inner_of_traced_rows(dtype, tol):
    matrix = uneven()
    rows = np.arange(261) % 7 + np.arange(261) // 2  # two uneven blocks, with repeats
    X = SparseRows.from_scipy(matrix).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        products = jax.jit(lambda X, rows: sparse.inner(X, X[rows]))(X, rows)
    assert products.dtype == dtype
    assert_allclose(products, (matrix @ matrix[rows].T).toarray(), rtol=tol, atol=tol)


def test_dense_and_sparse_rows_give_the_same_results():
    matrix = uneven(20, 50)
    rng = np.random.default_rng(1)
    Z, w, c = rng.normal(size=(3, 50)), rng.normal(size=50), rng.normal(size=(2, 4))
    rows = np.array([[5, 0, 5, 19], [1, 2, 3, 4]])

    def results(X, rows, c, w):
        X = X[rows]
        return (
            sparse.inner(X, Z, w),
            sparse.squared_norms(X, w),
            sparse.matvec(X, w),
            sparse.rmatvec(X, c),
        )

    dense = matrix.toarray()[rows]
    expected = dense * w @ Z.T, dense**2 @ w, dense @ w, np.einsum("br,brd->bd", c, dense)
    for X in (SparseRows.from_scipy(matrix), matrix.toarray()):
        actual = jax.jit(jax.vmap(results, (None, 0, 0, None)))(X, rows, c, w)
        for a, b in zip(actual, expected, strict=True):
            assert_allclose(a, b, atol=1e-10)


def test_gradients_pass_by_and_through_sparse_products():
    matrix = uneven(20, 50)

    def loss(gamma, x, X):
        return jnp.tanh(gamma * sparse.inner(X, X)).sum() + jnp.sin(sparse.inner(x[None], X)).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    actual = gradient(0.1, jnp.ones(50), SparseRows.from_scipy(matrix))
    for a, b in zip(actual, gradient(0.1, jnp.ones(50), matrix.toarray()), strict=True):
        assert_allclose(a, b, atol=1e-10)


def test_normal_matrix_and_columns_of_taken_rows():
    matrix, rows = uneven(20, 200), np.array([5, 0, 19, 5, 7])
    X, dense = SparseRows.from_scipy(matrix)[rows], matrix.toarray()[rows]
    weight, columns = jnp.arange(1.0, 6), np.array([199, 0, 3])
    assert_allclose(normal_matrix(X, weight), dense.T @ np.diag(weight) @ dense, atol=1e-10)
    assert_array_equal(sparse.take_columns(X, columns), dense[:, columns])
