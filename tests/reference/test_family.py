import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm

import reference
from reference import kernels

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
TARGETS = np.sin(X[:, 0]) + 0.3 * rng.normal(size=40)
LABELS = np.sign(TARGETS)
K = kernels.rbf(X, X, 0.4)

FORMULATIONS = pytest.mark.parametrize(
    ("solve", "estimator", "y", "options"),
    [
        (reference.solve_svr, svm.SVR, [TARGETS], {"C": 2.0, "epsilon": 0.2}),
        (reference.solve_svr, svm.SVR, [TARGETS], {"C": 2.0, "epsilon": 0.0}),
        (reference.solve_nu_svr, svm.NuSVR, [TARGETS], {"C": 2.0, "nu": 0.4}),
        (reference.solve_nu_svc, svm.NuSVC, [LABELS], {"nu": 0.4}),
        (reference.solve_one_class, svm.OneClassSVM, [], {"nu": 0.3}),
    ],
    ids=["svr", "svr without a tube", "nu-svr", "nu-svc", "one-class"],
)


@FORMULATIONS
def test_agrees_with_scikit_learn(solve, estimator, y, options):
    solution = solve(K, *y, **options)
    peer = estimator(kernel="precomputed", tol=1e-9, **options).fit(K, *y)
    order, sizes = np.argsort(peer.support_), np.abs(peer.dual_coef_[0])
    assert_array_equal(solution.support, peer.support_[order])
    assert_array_equal(solution.free, np.sort(peer.support_[sizes < sizes.max()]))
    assert_allclose(solution.coef[solution.support], peer.dual_coef_[0, order], atol=1e-4)
    assert solution.intercept == pytest.approx(peer.intercept_[0], abs=1e-5)


@FORMULATIONS
def test_weight_k_equals_k_copies(solve, estimator, y, options):
    weights = np.arange(40) % 4
    rows = np.repeat(np.arange(40), weights)
    weighted = solve(K, *y, **options, sample_weight=weights)
    copied = solve(K[np.ix_(rows, rows)], *(values[rows] for values in y), **options)
    assert_allclose(weighted.coef, np.bincount(rows, copied.coef), atol=1e-10)
    assert weighted.intercept == pytest.approx(copied.intercept, abs=1e-10)
    assert weighted.objective == pytest.approx(copied.objective, rel=1e-10)


def test_svr_objective_equals_the_primal():
    solution = reference.solve_svr(K, TARGETS, C=2.0, epsilon=0.2)
    errors = np.abs(K @ solution.coef + solution.intercept - TARGETS)
    primal = solution.coef @ K @ solution.coef / 2 + 2.0 * np.maximum(0, errors - 0.2).sum()
    assert solution.objective == pytest.approx(primal, rel=1e-12)


def test_nu_svc_objective_is_taken_before_dividing_by_the_margin():
    solution = reference.solve_nu_svc(K, LABELS, nu=0.4)
    undivided = solution.coef * (0.4 * 40) / np.abs(solution.coef).sum()
    assert solution.objective == pytest.approx(-undivided @ K @ undivided / 2, rel=1e-12)


def test_svr_with_every_target_inside_the_tube_is_constant():
    solution = reference.solve_svr(K, TARGETS, epsilon=10)
    assert solution.support.size == 0
    assert solution.intercept == pytest.approx((TARGETS.min() + TARGETS.max()) / 2)


@pytest.mark.parametrize("nu", [1e-6, 0.5, 1.0])
def test_one_class_leaves_at_most_a_fraction_nu_outside(nu):
    solution = reference.solve_one_class(K, nu)
    outside = K @ solution.coef + solution.intercept < -1e-12 * nu
    assert np.isfinite(solution.intercept)
    assert outside.mean() <= nu <= len(solution.support) / 40
    assert solution.coef.sum() == pytest.approx(40 * nu, rel=1e-13)


def test_an_infeasible_nu_gives_the_largest_feasible_one():
    y = np.repeat([1, -1], [10, 30])
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.5"):
        reference.solve_nu_svc(K, y, 0.51)
    assert_array_equal(reference.solve_nu_svc(K, y, 0.5).support[:10], np.arange(10))


def test_a_nu_that_leaves_no_margin_is_an_error():
    with pytest.raises(ValueError, match="raise nu"):
        reference.solve_nu_svc(kernels.linear(X, X), LABELS, 0.01)
