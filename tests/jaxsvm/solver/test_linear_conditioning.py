"""Linear fits whose weights are a sum that nearly cancels, judged in extended precision."""

import warnings

import jax
import numpy as np
import pytest
import scipy.sparse as sp

import jaxsvm
from jaxsvm.kernels import Linear
from jaxsvm.testing import check_kkt, kkt_violation


def weak_signal(rows=900, width=8, seed=1):
    """Rows, a noisy target, and labels that no hyperplane predicts much better than a constant."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, width))
    target = X[:, 1] + 3 * rng.normal(size=rows)
    return X, target, np.where(target > np.quantile(target, 0.8), 1.0, -1.0)


def spoil(X, kind):
    rng, X, rows = np.random.default_rng(2), X.copy(), len(X)
    match kind:
        case "large column":
            X[:, 0] *= 1e6
        case "collinear columns":
            X[:, 0] *= 1e5
            X[:, 2] = 3 * X[:, 0]
        case "missing values":
            X[rng.random(rows) < 0.2, :3] = -9999
        case "timestamps":
            X[:, 0] = np.where(rng.random(rows) < 0.1, -9999, 1.7e9 + 1e3 * X[:, 0])
        case "one-hot":
            X[:, 2:7] = 1e3 * np.eye(5)[rng.integers(5, size=rows)]
        case "heavy tails":
            X[:, 0] = np.exp(4 * X[:, 0])
        case "near duplicates":
            X = X[rng.integers(rows // 10, size=rows)] + 1e-6 * rng.normal(size=X.shape)
    return X


def check_weights(model, X):
    """The weights are the sum that the coefficients describe, to within its rounding error."""
    vectors, coef = X[model.support].astype(np.longdouble), np.asarray(model.dual_coef)
    assert (abs(coef @ vectors - model.weights) <= 2.0**-47 * abs(coef) @ abs(vectors)).all()


def objectives(model, X, y, bounds):
    """The primal and dual objectives of a classifier."""
    w = np.asarray(model.weights, np.longdouble)
    loss = np.maximum(1 - y * (X @ w + float(model.intercept)), 0)
    return w @ w / 2 + (bounds * loss).sum(), abs(model.dual_coef).sum() - w @ w / 2


def check_classifier(model, X, y, C, weight=None):
    assert model.info.converged
    check_kkt(model, X, y, C=C, sample_weight=weight)
    check_weights(model, X)
    primal, dual = objectives(model, X, y, C if weight is None else C * weight)
    assert primal == pytest.approx(dual, rel=1e-3)


KINDS = [
    "large column",
    "collinear columns",
    "missing values",
    "timestamps",
    "one-hot",
    "heavy tails",
    "near duplicates",
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("C", "decades"), [(1e-3, 0), (1.0, 3), (100.0, 0), (1e3, 0)])
def test_a_weak_signal(kind, C, decades):
    X, _, y = weak_signal()
    X, weight = spoil(X, kind), np.logspace(-decades, decades, len(y))
    check_classifier(jaxsvm.fit_svc(Linear(), X, y, C=C, sample_weight=weight), X, y, C, weight)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fit", [jaxsvm.fit_svr, jaxsvm.fit_nu_svr])
def test_regression(fit, kind):
    X, y, _ = weak_signal()
    X = spoil(X, kind)
    model = fit(Linear(), X, y, C=100.0)
    assert model.info.converged
    check_kkt(model, X, y, C=100.0)
    check_weights(model, X)


def test_a_tube_of_no_width_beside_an_offset():
    X = weak_signal()[0]
    y, X[:, 0] = X[:, 1], 1.7e9 + X[:, 0]
    model = jaxsvm.fit_nu_svr(Linear(), X, y, C=10.0)
    assert model.info.converged
    np.testing.assert_allclose(jaxsvm.predict(model, X), y, atol=2e-3)


def test_nu_classifier_with_a_huge_margin():
    X = weak_signal()[0]
    X, y = 1e6 * X, np.sign(X[:, 1])
    model = jaxsvm.fit_nu_svc(Linear(), X, y, nu=0.8)
    assert model.info.converged
    check_kkt(model, X, y, nu=0.8)


def test_one_class_around_the_origin():
    X = spoil(weak_signal()[0], "large column")
    model = jaxsvm.fit_one_class(Linear(), X)
    assert model.info.converged
    check_kkt(model, X)
    check_weights(model, X)


@pytest.mark.parametrize(
    ("rows", "width", "form"),
    [(100, 8, np.array), (50_000, 8, np.array), (300, 600, np.array), (600, 3000, sp.csr_array)],
    ids=["small", "tall", "wide", "sparse"],
)
def test_every_shape(rows, width, form):
    X, _, y = weak_signal(rows, width)
    X[:, 8:] *= np.random.default_rng(3).random((rows, width - 8)) < 2 / width
    X = spoil(X, "large column")
    check_classifier(jaxsvm.fit_svc(Linear(), form(X), y, C=100.0), X, y, 100.0)


def test_under_jit(x64):
    X, _, y = weak_signal()
    X = spoil(X, "large column")
    model = jax.jit(lambda X: jaxsvm.fit_svc(Linear(), X, y, C=100.0))(X)
    check_classifier(jax.device_get(model), X, y, 100.0)


@pytest.mark.parametrize("kind", ["plain", "large column", "missing values"])
def test_a_stopped_fit_keeps_its_best_point(kind):
    X, _, y = weak_signal()
    X, gaps = spoil(X, kind), []
    for steps in range(8):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jaxsvm.ConvergenceWarning)
            model = jaxsvm.fit_svc(Linear(), X, y, max_iter=steps)
        assert kkt_violation(model, X, y) < np.inf
        check_weights(model, X)
        primal, dual = objectives(model, X, y, 1.0)
        assert primal < len(y)  # the loss of a model that scores every row 0
        gaps.append(primal - dual)
    assert (np.diff(gaps) <= 1e-6).all()
