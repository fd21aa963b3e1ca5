"""Rows that are near each other but far from the centre, where |x|² + |z|² - 2 x·z cancels."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxsvm
from jaxsvm import Model, decision_function, fit_svc, gram
from jaxsvm.kernels import RBF, Custom, Laplacian, Linear, Matern52
from jaxsvm.testing import check_kkt
from tests.problems import SMALL, clouds

WIDE = 24  # features: enough that ordinary rows use the product form


def with_code(code, rows=SMALL, features=WIDE):
    X, y = clouds(rows, features=features)
    X[np.arange(rows) % 3 == 0, 1] = code
    return np.float32(X).astype(float), y


def dense(X):
    return X.toarray() if scipy.sparse.issparse(X) else X


def rbf(gamma):
    return lambda X, Z: np.exp(
        -cdist(dense(X), dense(Z), "sqeuclidean", w=gamma * np.ones(Z.shape[1]))
    )


def laplacian(gamma):
    return lambda X, Z: np.exp(-np.sqrt(gamma) * cdist(dense(X), dense(Z)))


@pytest.mark.parametrize("code", [-99, -9999, 1e9, -3.4e38])
@pytest.mark.parametrize("gamma", [0.05, np.linspace(0, 0.1, WIDE)], ids=["one", "each"])
def test_scores_and_their_derivatives_with_a_missing_value_code(code, gamma):
    X, y = with_code(code)
    model, K = Model.from_dual(RBF(gamma), X, 10 * y, 0.5), rbf(gamma)(X, X)
    assert_allclose(decision_function(model, X), K @ (10 * y) + 0.5, atol=1e-7)
    assert_allclose(decision_function(model, X[3]), K[3] @ (10 * y) + 0.5, atol=1e-7)

    scores, (by_model, by_rows) = scores_and_gradients(model, X)
    terms, differences = (K * 10 * y)[:, :, None], X[:, None] - X[None]
    by_gamma = -(terms * differences**2).sum((0, 1) if np.ndim(gamma) else None)
    assert_allclose(scores, K @ (10 * y) + 0.5, atol=1e-4)
    assert_allclose(by_rows, -2 * gamma * (terms * differences).sum(1), atol=1e-4)
    assert_allclose(by_model.kernel.gamma, by_gamma, rtol=1e-4, atol=0.1)


@jax.jit
def scores_and_gradients(model, X):
    scores, pull_back = jax.vjp(decision_function, model, X)
    return scores, pull_back(np.ones(len(X), np.float32))


def test_each_member_of_a_batch_is_accurate():
    batch = np.stack([with_code(code)[0] for code in (0, -99999)])
    K = jax.jit(jax.vmap(lambda X: gram(Matern52(0.05), X)))(batch)
    for found, X in zip(K, batch, strict=True):
        assert_allclose(found, gram(Matern52(0.05), X), atol=1e-5)


@pytest.mark.parametrize("as_given", [np.asarray, scipy.sparse.csr_array])
def test_the_cusp_of_the_laplacian_at_equal_and_nearly_equal_rows(as_given):
    X = clouds(20, features=WIDE)[0]
    X = np.vstack([X, X, X + 1e-8])
    assert_allclose(gram(Laplacian(0.05), as_given(X)), laplacian(0.05)(X, X), atol=1e-10)


@pytest.mark.parametrize("rows", [200, 1100])
@pytest.mark.parametrize(("kind", "exact", "C"), [(Laplacian, laplacian, 100), (RBF, rbf, 3000)])
def test_a_distant_group_at_large_C(rows, kind, exact, C):
    X, y = with_code(99999, rows, features=2)
    model = fit_svc(kind(0.1), X, y, C=C)
    assert model.info.converged
    check_kkt(model, X, y, C=C, gram_function=exact(0.1))


def dates_among_categories(rows, width):
    rng, X = np.random.default_rng(0), np.zeros((rows, width))
    category = rng.integers(1, 12, rows)
    X[np.arange(rows), category] = X[np.arange(rows), rng.integers(12, width, rows)] = 1
    X[:, 0] = 20240101 + rng.integers(0, 9, rows)  # float32 has only the even ones
    return scipy.sparse.csr_array(X), np.where(category % 2, 1.0, -1.0)


def test_sparse_rows_with_a_date(tmp_path):
    X, y = dates_among_categories(1100, 1000)
    model = fit_svc(RBF(0.5), X, y, C=10)
    assert model.info.converged
    check_kkt(model, X, y, C=10, gram_function=rbf(0.5))
    jaxsvm.save(model, tmp_path / "model")
    expected = rbf(0.5)(X[:50], X[model.support]) @ model.dual_coef + model.intercept
    assert_allclose(decision_function(jaxsvm.load(tmp_path / "model"), X[:50]), expected, atol=1e-7)


def test_sparse_rows_with_large_values_in_many_columns():
    X = scipy.sparse.random_array((30, 500), density=0.1, random_state=0).toarray() * 1e9
    X = np.vstack([X, X + (X > 0) * np.random.default_rng(0).normal(size=X.shape)])
    assert_allclose(gram(RBF(0.02), scipy.sparse.csr_array(X)), rbf(0.02)(X, X), atol=1e-10)


@pytest.mark.parametrize("sparse", [False, True])
def test_concrete_rows_keep_their_digits_under_a_float32_transform(sparse):
    X, y = dates_among_categories(SMALL, 20_000 if sparse else WIDE)
    X = X if sparse else X.toarray() * np.where(np.arange(SMALL) % 3, 1.0, 3.0)[:, None]

    def scores(gamma):
        return decision_function(fit_svc(RBF(gamma), X, y, C=10), X)

    assert_allclose(jax.jit(scores)(0.5), scores(0.5), atol=1e-4)
    assert_allclose(jax.jit(lambda gamma: gram(RBF(gamma), X))(0.5), rbf(0.5)(X, X), atol=1e-6)


def test_a_row_that_is_not_finite_scores_nan_under_a_transform():
    X, y = with_code(0)
    points = X.copy()
    points[0, 0], points[1, 0] = np.inf, np.nan
    scores = scores_and_gradients(Model.from_dual(RBF(0.05), X, y, 0.5), points)[0]
    assert_array_equal(np.isnan(scores), np.arange(SMALL) < 2)


def timestamps():
    X, y = clouds()
    X[:, 0] += 1.7e9 + 1e7 * (np.arange(SMALL) % 3)
    return X, y


def test_a_model_that_leaves_a_float32_transform_keeps_its_rows(tmp_path):
    X, y = timestamps()
    model = jax.jit(lambda C: fit_svc(RBF(0.5), X, y, C=C))(1.0)
    assert model.info.converged
    check_kkt(model, X, y)
    jaxsvm.save(model, tmp_path / "model")
    expected = decision_function(fit_svc(RBF(0.5), X, y), X)
    assert_allclose(decision_function(model, X), expected, atol=1e-5)
    assert_allclose(decision_function(jaxsvm.load(tmp_path / "model"), X), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda model: decision_function(model, X))(model), expected, atol=1e-5)


def test_a_users_kernel_sees_every_digit_of_concrete_rows():
    X = timestamps()[0][:20]
    squared = cdist(X, X, "sqeuclidean")

    def total(gamma):
        return gram(Custom(lambda x, z, p: p[0](x, z) ** p[1], (RBF(gamma), 2)), X).sum()

    slope = jax.grad(total)
    found = jax.jit(lambda g: (total(g), slope(g), jax.jacfwd(slope)(g)))(0.25)
    expected = [((-2 * squared) ** order * np.exp(-squared / 2)).sum() for order in range(3)]
    assert_allclose(found, expected, rtol=1e-5)


def test_a_concrete_linear_model_of_dates_under_a_float32_transform():
    X, y = clouds()
    X[:, 0] += 20240101
    model = fit_svc(Linear(), X, y)
    found = jax.jit(lambda: decision_function(model, X))()
    assert_allclose(found, decision_function(model, X), atol=1e-5)


def test_the_derivative_in_a_gamma_of_zero():
    S = dates_among_categories(20, 50)[0]
    slope = jax.jit(jax.grad(lambda gamma: gram(RBF(gamma), S).sum()))(0.0)
    assert slope == pytest.approx(-cdist(S.toarray(), S.toarray(), "sqeuclidean").sum(), rel=1e-5)

    X, y = with_code(99)
    X[:, 0] += 1e5 * (X[:, 1] == 99)
    X, gamma = np.float32(X).astype(float), np.r_[0, np.full(WIDE - 1, 0.002)]
    gamma[1] = 0.01
    by_model = scores_and_gradients(Model.from_dual(RBF(gamma), X, y, 0.0), X)[1][0]
    expected = -(rbf(gamma)(X, X) * y * (X[:, :1] - X[:, 0]) ** 2).sum()
    assert by_model.kernel.gamma[0] == pytest.approx(expected, rel=1e-3)


def test_a_large_traced_fit_of_distant_groups_converges():
    X = clouds(1100)[0]
    X[:, 0] += 2e7 * (np.arange(len(X)) % 3)
    X = np.float32(X)
    model = jax.jit(lambda X: jaxsvm.fit_one_class(RBF(1.0), X))(X)
    assert model.info.converged
    check_kkt(model, X, gram_function=rbf(1.0))
