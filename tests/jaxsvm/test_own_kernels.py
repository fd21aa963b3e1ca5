"""Whatever a user's kernel holds or inherits, its `__call__` alone says what it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxsvm
import reference
from jaxsvm import decision_function, fit_svc, gram
from jaxsvm.kernels import RBF, Custom, Kernel, Laplacian, Linear, Polynomial, Precomputed, Sum
from jaxsvm.testing import check_kernel, check_kkt
from tests.problems import KERNELS, SEMIDEFINITE, clouds

X, Y = clouds()
X = X + 2  # so that a shift of the rows would show
W = np.arange(6.0).reshape(3, 2) / 9


class Deep(Kernel):
    base: Kernel
    W: jax.Array

    def features(self, x):
        return jnp.tanh(x @ self.W)

    def __call__(self, x, z):
        return self.base(self.features(x), self.features(z))


class FirstTwo:
    def __call__(self, x, z):
        return super().__call__(x[:2], z[:2])


class NarrowRBF(FirstTwo, RBF): ...


class NarrowLinear(FirstTwo, Linear): ...


class NarrowSum(FirstTwo, Sum): ...


class Cauchy(RBF):
    def profile(self, squared):
        return 1 / (1 + squared)


class Default(RBF):
    gamma: float = 0.25


def rbf(X, gamma=0.5):
    return reference.kernels.rbf(X, X, gamma)


OWN = {
    "holds one": (Deep(RBF([0.5, 2.0]), W), rbf(np.tanh(X @ W), np.array([0.5, 2.0]))),
    "takes one": (Custom(lambda x, z, k: k(jnp.sin(x), jnp.sin(z)), RBF(0.5)), rbf(np.sin(X))),
    "is an RBF": (NarrowRBF(0.5), rbf(X[:, :2])),
    "is linear": (NarrowLinear(), X[:, :2] @ X[:, :2].T),
    "is a sum": (2 * NarrowSum(RBF(0.5), RBF(0.5)), 4 * rbf(X[:, :2])),
    "has a profile": (Cauchy(0.5), 1 / (1 - np.log(rbf(X)))),
}


@pytest.mark.parametrize(("kernel", "K"), OWN.values(), ids=OWN)
def test_every_use_follows_the_definition(kernel, K):
    check_kernel(kernel, X)
    assert_allclose(kernel(X, X), K, atol=1e-10)
    assert_allclose(jax.jit(lambda kernel: gram(kernel, X))(kernel), K, atol=1e-5)
    model = fit_svc(kernel, X, Y)
    expected = decision_function(fit_svc(Precomputed(), K, Y), K)
    assert_allclose(decision_function(model, X), expected, atol=1e-6)
    assert_allclose(jax.jit(lambda m: decision_function(m, X))(model), expected, atol=1e-4)
    assert not hasattr(model, "weights")


def test_a_subclass_with_the_same_definition_keeps_the_fast_form():
    assert_allclose(gram(Default(), scipy.sparse.csr_array(X)), rbf(X, 0.25), atol=1e-12)


def test_a_precomputed_kernel_has_no_definition_to_change():
    with pytest.raises(TypeError, match="Subclass Kernel"):
        type("Doubled", (Precomputed,), {})


@pytest.mark.parametrize("name", SEMIDEFINITE)
def test_a_kernel_called_on_matrices_gives_the_gram_matrix(name):
    kernel, expected = KERNELS[name](0.5)
    K = expected(X, X[:7])
    assert_allclose(kernel(X, X[:7]), K, atol=1e-9)
    assert_allclose(kernel(X[1], X[:7].tolist()), K[1], atol=1e-9)
    assert_allclose(kernel(X, X[2]), K[:, 2], atol=1e-9)
    assert np.shape(kernel(X[0], X[1])) == ()


@pytest.mark.parametrize("make", [RBF, lambda g: Polynomial(2, g), lambda s: s * Linear()])
def test_a_negative_parameter_is_an_error_or_nan(make):
    model = jaxsvm.Model.from_dual(RBF(1.0), X, Y, 0.0)
    uses = [
        lambda value: make(value)(X[0], X[1]),
        lambda value: gram(make(value), X).sum(),
        lambda value: decision_function(model.replace(kernel=make(value)), X[0]),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="must not be negative"):
            use(-0.1)
        assert np.isnan(jax.jit(jax.value_and_grad(use))(-0.1)).all()


@pytest.mark.parametrize("stored", [np.float32, np.float64])
def test_a_gram_matrix_with_float32_rounding(stored):
    rows = np.float32(clouds(features=64)[0] + 30)
    norms = (rows * rows).sum(1)
    K = np.exp(-(norms[:, None] - 2 * rows @ rows.T + norms) / 64).astype(stored)
    K[0, 1] += np.float32(5e-4)
    K = np.float32(K).astype(stored)
    model = fit_svc(Precomputed(), K, Y, C=10)
    assert model.info.converged
    check_kkt(model, K, Y, C=10)


def test_a_refused_gram_matrix_gives_the_size_and_the_cure():
    K = rbf(X)
    K[0, 5] += 0.25
    with pytest.raises(ValueError, match=r"X\[0, 5\] and X\[5, 0\] differ by 0.25.*X \+ X.T"):
        fit_svc(Precomputed(), K, Y)


def test_a_definition_may_take_more_arguments():
    class Power(Kernel):
        def __call__(self, a, b, power=1):
            return (a @ b) ** power

    assert Power()(X[0], X[1], power=2) == pytest.approx((X[0] @ X[1]) ** 2)
    assert_allclose(Power()(X, X[:3], 2), (X @ X[:3].T) ** 2)


def test_tables_and_their_rows_are_points_too():
    named, numbered = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(X)
    assert_allclose(RBF(0.5)(named.iloc[0], named), rbf(X)[0], atol=1e-12)
    assert_allclose(RBF(0.5)(named, numbered), rbf(X), atol=1e-12)


@pytest.mark.parametrize("kernel", [Laplacian(0.5), Custom(jnp.dot)], ids=repr)
def test_no_rows_on_one_side_under_a_transform(kernel):
    assert jax.jit(lambda X: kernel(X, X[:0]))(X).shape == (len(X), 0)
