"""Derivatives where the free vectors are hard to tell: at degenerate optima, and next to kinks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import RBF, Linear
from tests.problems import LARGE, SMALL, TASKS, clouds, fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

POINT = np.array([0.3, 1.2, -0.4])


def repeated_rows(task, seed, rows=SMALL):
    """Rows from the corners of a cube, and targets that repeat too."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (rows, 3)) * 1.0
    y = X[:, 0] + X[:, 1] + rng.normal(size=rows)
    return X, np.round(y) if task.endswith("svr") else np.where(y > 0.9, 1.0, -1.0)


def slopes(function, point, step):
    """The differences to the left and to the right."""
    below, middle, above = (float(function(point + h)) for h in (-step, 0, step))
    return (middle - below) / step, (above - middle) / step


@pytest.mark.parametrize("task", TASKS)
def test_repeated_rows_have_the_derivative_on_which_both_sides_agree(task, x64):
    settings = {"C": 0.125, "nu": 0.6, "epsilon": 0.25}
    names = {"svc": ["C"], "svr": ["C", "epsilon"], "nu_svr": ["C", "nu"]}.get(task, ["nu"])

    @jax.jit
    @jax.value_and_grad
    def score(factor, X, y):
        weight = jnp.where(X[:, 0] > 0, factor, 1)
        own = {name: settings[name] for name in names}
        return jaxsvm.decision_function(
            fit(task, RBF(0.25), X, y, sample_weight=weight, **own), POINT
        )

    checked = 0
    for seed in range(40):
        X, y = repeated_rows(task, seed)
        left, right = slopes(lambda factor, X=X, y=y: score(factor, X, y)[0], 1.0, 1e-5)
        if abs(left - right) < 1e-3 and abs(right) < 100:  # neither a kink nor a jump
            assert score(1.0, X, y)[1] == pytest.approx(right, rel=1e-3, abs=1e-3), seed
            checked += 1
    assert checked >= 10


def test_copies_of_a_row_on_both_edges_of_the_tube(x64):
    @jax.jit
    @jax.value_and_grad
    def score(epsilon, X, y):
        return jaxsvm.decision_function(jaxsvm.fit_svr(RBF(0.5), X, y, 2**-6, epsilon), POINT)

    checked = 0
    for seed in range(40):
        X, y = repeated_rows("svr", seed)
        left, right = slopes(lambda epsilon, X=X, y=y: score(epsilon, X, y)[0], 0.5, 1e-5)
        if abs(left - right) < 1e-3:
            assert score(0.5, X, y)[1] == pytest.approx(right, abs=1e-3), seed
            checked += 1
    assert checked >= 10


def test_hundreds_of_copies_on_the_margin(x64):
    @jax.jit
    @jax.value_and_grad
    def score(gamma, X, y):
        return jaxsvm.decision_function(jaxsvm.fit_svc(RBF(gamma), X, y), POINT)

    for seed in range(12):
        X, y = repeated_rows("svc", seed, LARGE)
        X[:, 2] = 0
        sides = slopes(lambda gamma, X=X, y=y: score(gamma, X, y)[0], 0.1, 1e-5)
        assert_allclose(sides, score(0.1, X, y)[1], rtol=1e-2, atol=1e-3)


def test_influence_with_repeated_rows():
    # Four of the six rows of the larger class carry all its weight: each copy is at a bound.
    X = np.repeat([[0.0, 0, 0], [1, 0, 0]], [4, 6], axis=0)
    y = np.repeat([1, -1], [4, 6])
    pull = jaxsvm.influence(jaxsvm.fit_svc, RBF(0.5), X, y, at=POINT, C=0.125)
    for row in range(len(X)):

        def score(weight, row=row):
            weights = np.where(np.arange(len(X)) == row, weight, 1)
            return jaxsvm.decision_function(jaxsvm.fit_svc(RBF(0.5), X, y, 0.125, weights), POINT)

        assert_allclose(slopes(score, 1.0, 1e-4), pull[row], atol=1e-5)


def test_weights_that_balance_only_in_exact_arithmetic():
    X, y = clouds()
    y[:14] = 1

    def score(C):
        model = jaxsvm.fit_svc(RBF(0.5), X, y, C, class_weight="balanced")
        return jaxsvm.decision_function(model, POINT)

    traced = jax.jit(jax.value_and_grad(score))
    for C in (0.01, 0.013, 0.02):
        assert_allclose(traced(C), (score(C), slopes(score, C, 1e-6)[1]), rtol=1e-3)


@pytest.mark.parametrize("algorithm", ["small", "decomposition", "linear"])
def test_either_side_of_a_kink_at_the_default_tolerance(algorithm):
    X, y = clouds(LARGE)
    X = X.astype(np.float32).astype(float)

    def model(C, tol):
        kernel = Linear() if algorithm == "linear" else RBF(0.25)
        return jaxsvm.fit_svc(kernel, X, y, C, tol=tol, plan=jaxsvm.Plan(algorithm))

    exact = functools.partial(model, tol=1e-11)

    def free(C):
        fitted = exact(C)
        return set(fitted.support[abs(fitted.dual_coef) < C])

    slope = jax.jit(jax.grad(lambda C: jaxsvm.decision_function(model(C, 1e-3), POINT)))
    for low in (0.5, 1.0, 2.0):
        high, first = 2 * low, free(low)
        for _ in range(22):
            middle = (low + high) / 2
            low, high = (middle, high) if free(middle) == first else (low, middle)
        for C in np.float32([low * (1 - 2e-5), high * (1 + 2e-5)]).tolist():
            sides = slopes(lambda C: jaxsvm.decision_function(exact(C), POINT), C, 1e-5 * C)
            assert_allclose(sides, slope(C), rtol=2e-3, atol=1e-4)
