"""Known optima, by the native solver and by cvxopt on a JAX Gram matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, make_classification

import jaxsvm
import reference
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.testing import check_kkt

pytestmark = pytest.mark.usefixtures("either_precision")

X, Y = make_classification(100, 2, n_redundant=0, flip_y=0, random_state=5)
Y = 2 * Y - 1


def native(kernel, X, y, C):
    model = jaxsvm.fit_svc(kernel, X, y, C=C)
    assert model.info.converged
    return model, model.info.objective


def cvxopt(kernel, X, y, C):
    dual = reference.solve_dual(jaxsvm.gram(kernel, X), y, C=C)
    return jaxsvm.Model.from_dual(kernel, X, y * dual.alpha, dual.intercept), dual.objective


@pytest.mark.parametrize("path", [native, cvxopt])
def test_iris_with_a_hard_margin(path):
    X, y = load_iris().data[:100, [0, 2]], np.repeat([-1, 1], 50)
    model, objective = path(Linear(), X, y, np.inf)
    assert_allclose(model.weights, [0, 20 / 11], atol=1e-7)
    assert model.intercept == pytest.approx(-49 / 11, abs=1e-6)
    assert objective == pytest.approx(1.652893, abs=5e-7)
    assert_array_equal(jaxsvm.predict(model, X), y)


@pytest.mark.parametrize("path", [native, cvxopt])
@pytest.mark.parametrize(
    ("kernel", "C", "objective", "vectors", "free", "intercept"),
    [
        (Linear(), 100, pytest.approx(907.7080, abs=5e-5), 10, 3, -0.55276),
        (Polynomial(degree=5), 0.01, pytest.approx(0.104517, abs=5e-7), 18, 6, 0.89964),
        (RBF.from_sigma(5.0), 0.01, pytest.approx(0.979127, abs=5e-7), 100, 0, -0.00636),
    ],
    ids=["linear", "polynomial", "gaussian"],
)
def test_soft_margins(path, kernel, C, objective, vectors, free, intercept):
    model, found = path(kernel, X, Y, C)
    assert found == objective
    assert (len(model.support), (abs(model.dual_coef) < C).sum()) == (vectors, free)
    assert model.intercept == pytest.approx(intercept, abs=5e-6)
    check_kkt(model, X, Y, C=C, tol=1e-7)


def test_the_intercept_averaged_over_all_support_vectors_is_caught():
    model, _ = native(Linear(), X, Y, 100)
    averaged = (Y - X @ model.weights)[model.support].mean()
    assert averaged == pytest.approx(-0.688, abs=5e-4)
    with pytest.raises(AssertionError, match="KKT violation"):
        check_kkt(model.replace(intercept=averaged), X, Y, C=100)
