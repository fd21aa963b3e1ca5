"""The further kernels, their algebra, `matvec` and `diag`, against the reference."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import diag, gram, matvec
from jaxsvm.kernels import (
    RBF,
    Chi2,
    Columns,
    Constant,
    Cosine,
    Kernel,
    Linear,
    Mapped,
    Periodic,
    RationalQuadratic,
    Sum,
    Tanimoto,
    static,
)
from jaxsvm.testing import check_kernel, check_kkt, overlapping_data
from reference import kernels as of
from tests.problems import KERNELS, SMALL, clouds, solve
from tests.routes import fit_svc

EACH = np.array([0.5, 1.0, 2.0])
W = np.random.default_rng(0).normal(size=(3, 4))


def layer(x, weights):
    return jnp.tanh(x @ weights)


# From a positive parameter to a kernel and its twin.
NEW = {
    "constant": lambda p: (Linear() + p, lambda X, Z: X @ Z.T + of.constant(X, Z, p)),
    "rational": lambda p: (
        RationalQuadratic(EACH, p),
        functools.partial(of.rational_quadratic, gamma=EACH, alpha=p),
    ),
    "periodic": lambda p: (
        Periodic(p * EACH, 1 / EACH),
        functools.partial(of.periodic, period=p * EACH, gamma=1 / EACH),
    ),
    "cosine": lambda p: (Cosine() / p, lambda X, Z: of.cosine(X, Z) / p),
    "chi2": lambda p: (Chi2(p), functools.partial(of.chi2, gamma=p)),
    "tanimoto": lambda p: ((p * Tanimoto()) ** 3, lambda X, Z: (p * of.tanimoto(X, Z)) ** 3),
    "columns": lambda p: (
        sum([Columns(RBF(p), [2, 0]), Columns(Cosine(), [-2, -1])]),
        lambda X, Z: of.rbf(X[:, ::2], Z[:, ::2], p) + of.cosine(X[:, 1:], Z[:, 1:]),
    ),
    "mapped": lambda p: (
        Mapped(RBF(0.5), layer, p * W) * Columns(Chi2(EACH[:2]), range(2)),
        lambda X, Z: (
            of.rbf(np.tanh(p * X @ W), np.tanh(p * Z @ W), 0.5)
            * of.chi2(X[:, :2], Z[:, :2], EACH[:2])
        ),
    ),
}
ALL = KERNELS | NEW
DENSE_ONLY = ("custom", "periodic", "chi2", "mapped")


def histograms(X):
    """Rows that suit every kernel: two are zero, two are equal, and some entries are zero."""
    X = np.maximum(X + 0.7 * X.std(), 0)
    X[:2], X[2] = 0, X[3]
    return X


X, Y = histograms(clouds()[0]), clouds()[1]


@pytest.mark.parametrize("name", NEW)
@given(overlapping_data(SMALL, scale=(1e-2, 1e2)), st.floats(0.1, 10))
def test_gram_matrices_match_the_reference_and_are_valid(name, data, parameter):
    X, (kernel, expected) = histograms(data[0]), NEW[name](parameter)
    K = expected(X[:7], X)
    assert_allclose(gram(kernel, X[:7], X), K, rtol=0, atol=1e-9 * abs(K).max())
    check_kernel(kernel, X)


@pytest.mark.parametrize("name", ALL)
@given(overlapping_data(SMALL), st.floats(0.1, 3))
def test_matvec_and_diag_match_the_matrix(name, data, parameter):
    X, (kernel, expected) = histograms(data[0]), ALL[name](parameter)
    K, V = expected(X, X), data[0][:, :2]
    close = functools.partial(assert_allclose, rtol=0, atol=1e-8 * abs(K).max() * abs(V).max())
    for rows in (X, scipy.sparse.csr_array(X))[: 1 if name in DENSE_ONLY else 2]:
        close(diag(kernel, rows), np.diag(K))
        close(matvec(kernel, rows[:9], rows, V), K[:9] @ V)
        close(matvec(kernel, X[:9], rows, V[:, 0]), K[:9] @ V[:, 0])
        close(gram(kernel, X[:9], rows), K[:9])


@pytest.mark.parametrize("name", NEW)
def test_derivatives_are_finite_at_equal_and_zero_rows_and_right(name, x64, quick_compilation):
    def total(parameter, X):
        kernel = NEW[name](parameter)[0]
        return Y @ matvec(kernel, X, X, Y) + diag(kernel, X).sum() + gram(kernel, X[:5]).sum()

    def expected(parameter, X):
        K = NEW[name](parameter)[1](X, X)
        return Y @ K @ Y + np.trace(K) + K[:5, :5].sum()

    move = X * np.random.default_rng(1).normal(size=X.shape)
    difference = (
        expected(0.7 + 1e-6, X + 1e-6 * move) - expected(0.7 - 1e-6, X - 1e-6 * move)
    ) / 2e-6
    by_parameter, by_rows = jax.jit(jax.grad(total, (0, 1)))(0.7, X)
    assert by_parameter + (by_rows * move).sum() == pytest.approx(difference, rel=1e-5)
    forward = jax.jit(lambda: jax.jvp(total, (0.7, X), (1.0, move))[1])()
    assert forward == pytest.approx(difference, rel=1e-5)
    with jax.enable_x64(False):
        assert np.isfinite(jax.jit(jax.grad(total, 1))(0.7, X)).all()


def test_matvec_and_its_derivatives_take_linear_memory():
    def scratch(rows):
        X, V = (jax.ShapeDtypeStruct((rows, k), np.float32) for k in (20, 2))
        gradient = jax.grad(lambda k, X, V: (matvec(k, X, X, V) ** 2).sum(), (0, 1, 2))
        return (
            jax.jit(gradient).lower(RBF(0.5), X, V).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch(100_000) < 10 * scratch(10_000) < 4 * 10_000**2


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("route", ["default", "batched", "decomposition", "cached"], indirect=True)
def test_fits_match_the_reference_and_survive_a_file(name, route, tmp_path):
    X, y = clouds(150)
    X, (kernel, twin) = histograms(X), NEW[name](0.7)
    model, expected = fit_svc(kernel, X, y, C=2.0), solve("svc", twin(X, X), y, C=2.0)
    check_kkt(model, X, y, C=2.0, gram_function=twin)
    assert model.info.objective == pytest.approx(expected.objective, rel=1e-5)
    scores = twin(X, model.support_vectors) @ model.dual_coef + model.intercept
    jaxsvm.save(model, tmp_path / "model")
    loaded = jaxsvm.load(tmp_path / "model", kernel if name == "mapped" else None)
    for copy in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert_allclose(jaxsvm.decision_function(copy, X), scores, atol=1e-8)
    assert_allclose(jaxsvm.decision_function(model, scipy.sparse.csr_array(X)), scores, atol=1e-8)


@pytest.mark.parametrize("name", [name for name in NEW if name not in DENSE_ONLY])
def test_many_classes_on_rows_that_stay_sparse(name):
    wide = scipy.sparse.hstack([X, scipy.sparse.csr_array((SMALL, 30_000))]).tocsr()
    kernel, labels = Columns(NEW[name](0.7)[0], range(3)), np.arange(SMALL) % 6
    models = [jaxsvm.fit_svc(kernel + 1.0, rows, labels) for rows in (wide, X)]
    assert_allclose(*map(jaxsvm.binary_scores, models, (wide, X)), atol=1e-5)


def test_heavy_tails_and_periods_keep_their_digits_far_from_the_origin(either_precision):
    far = np.vstack([100 * X, 100 * X + 1.7e9])
    for kernel, expected in [
        (RationalQuadratic(1.0, 0.1), of.rational_quadratic(far, far, 1.0, 0.1)),
        (Periodic(64.0), of.periodic(far % 64, far % 64, 64.0)),
    ]:
        assert_allclose(gram(kernel, far), expected, atol=1e-7)
        assert_allclose(jax.jit(lambda kernel: gram(kernel, far))(kernel), expected, atol=1e-4)


def test_the_weights_of_a_mixture_can_be_read_back():
    a, b = RBF(0.5), Linear()
    mixture = (sum([3 * a, b]) + 2.0) / 2
    assert mixture.terms == [a, b, Constant(2.0)]
    assert_array_equal(mixture.weights, [1.5, 0.5, 0.5])
    assert sum([a]) is a and 1.0 + a == a + 1.0
    assert jax.grad(lambda k: k(X[4], X[5]))(2.0 * a + 3.0 * b).weights[1] == pytest.approx(
        X[4] @ X[5]
    )


def test_a_static_field_is_not_traced():
    class Repeated(Kernel):
        gamma: float
        times: int = static(2)

        def __call__(self, x, z):
            return sum(RBF(self.gamma * k)(x, z) for k in range(self.times))

    assert jax.tree.leaves(Repeated(0.5, 3)) == [0.5]
    assert_allclose(jax.jit(gram)(Repeated(0.5), X), 1 + of.rbf(X, X, 0.5), atol=1e-6)


def test_tune_keeps_each_parameter_in_its_range(quick_compilation):
    start = RationalQuadratic(1.0, 0.01) + 0.0 + Periodic(3.0, [0.0, 1e-3, 1.0]) / 10
    tuned = jaxsvm.tune(start, X, Y, folds=2, steps=5, spread=np.inf)
    assert tuned.losses[-1] < tuned.losses[0]
    for before, after in zip(*map(jax.tree.leaves, (start, tuned.kernel)), strict=True):
        assert_array_equal(np.sign(before), np.sign(after))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gram(Chi2(), -X), "Chi2's input must not be negative"),
        (lambda: jaxsvm.predict(jaxsvm.fit_svc(Chi2(), X, Y), -X), "must not be negative"),
        (lambda: gram(Periodic(), scipy.sparse.csr_array(X)), "Periodic needs dense rows"),
        (lambda: gram(Periodic(0.0), X), "period must be positive"),
        (lambda: gram(RationalQuadratic(1.0, 0.0), X), "alpha must be positive"),
        (lambda: gram(RBF(1.0) + -1.0, X), "value must not be negative"),
        (lambda: gram(Sum(RBF(1.0), 2.0), X), "must be a kernel .* but is 2.0"),
        (lambda: gram(Mapped(layer, RBF(1.0)), X), "must be a kernel .* but is <function layer"),
        (lambda: RBF(1.0) ** 0.5, "whole number"),
        (lambda: gram(Columns(RBF(1.0), [3]), X), "index 3, but there are 3 features"),
        (lambda: jaxsvm.fit_svc(Columns(RBF(), [2, -1]), X, Y), "must be distinct"),
        (lambda: Columns(RBF(1.0), ["age"]), "must be one or more indices"),
        (lambda: gram(Columns(RBF(EACH), [0, 1]), X), "each of the 2 features"),
        (lambda: gram(Mapped(RBF(EACH), layer, W), X), "each of the 4 features"),
        (lambda: gram(Mapped(RBF(1.0), jnp.log), X), "mapped X contains infinity in row 0"),
        (lambda: matvec(RBF(1.0), X, X, Y[1:]), "V must have a row for each of the 60"),
        (lambda: matvec(RBF(1.0), X, X, Y * np.nan), "V contains NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_traced_negative_histogram_gives_nan():
    assert np.isnan(jax.jit(gram)(Chi2(), -X[5:], X)).any()
