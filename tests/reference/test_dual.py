import cvxopt
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.svm import SVC

import reference
from reference import kernels

X, labels = make_classification(100, 2, n_redundant=0, flip_y=0, random_state=5)
y = 2.0 * labels - 1
LINEAR, RBF = kernels.linear(X, X), kernels.rbf(X, X, 0.5)


def scores(K, y, dual):
    return K @ (y * dual.alpha) + dual.intercept


@pytest.mark.parametrize(
    ("K", "C", "objective", "support", "free", "intercept"),
    [
        (LINEAR, 100, 907.7080, 10, 3, -0.55276),
        (kernels.polynomial(X, X, 5), 0.01, 0.104517, 18, 6, 0.89964),
        (kernels.rbf(X, X, 1 / 50), 0.01, 0.979127, 100, 0, -0.00636),
    ],
)
def test_textbook_results(K, C, objective, support, free, intercept):
    dual = reference.solve_dual(K, y, C)
    assert dual.objective == pytest.approx(objective, rel=5e-6)
    assert (len(dual.support), len(dual.free)) == (support, free)
    assert dual.intercept == pytest.approx(intercept, abs=5e-6)


@pytest.mark.parametrize("K", [LINEAR, RBF], ids=["singular", "rbf"])
@pytest.mark.parametrize("C", 10.0 ** np.arange(-8, 9, 2))
def test_support_sets_meet_the_kkt_conditions_at_any_c(K, C):
    dual = reference.solve_dual(K, y, C)
    margins = y * scores(K, y, dual)
    rounding = 1e-13 * (1 + (np.abs(K) @ dual.alpha).max())
    at_bound = np.setdiff1d(dual.support, dual.free)
    assert len(dual.support) >= 2
    assert_array_equal(dual.alpha[at_bound], C)
    assert_array_equal(np.delete(dual.alpha, dual.support), 0)
    assert abs(y @ dual.alpha) <= 1e-14 * dual.alpha.sum()
    assert (margins[at_bound] <= 1 + rounding).all()
    assert (np.delete(margins, dual.support) >= 1 - rounding).all()
    assert_allclose(margins[dual.free], 1, atol=rounding, rtol=0)


def test_agrees_with_scikit_learn():
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    dual = reference.solve_dual(RBF, y, 3.0, weights)
    peer = SVC(kernel="precomputed", C=3.0, tol=1e-9).fit(RBF, y, weights)
    assert_allclose(scores(RBF, y, dual), peer.decision_function(RBF), atol=1e-5)
    assert_array_equal(dual.support, np.sort(peer.support_))


def test_finite_difference_of_the_objective_in_c_is_the_hinge_loss():
    step = 1e-6
    low, middle, high = (reference.solve_dual(RBF, y, 1 + h) for h in (-step, 0, step))
    hinge = np.maximum(0, 1 - y * scores(RBF, y, middle)).sum()
    assert (high.objective - low.objective) / (2 * step) == pytest.approx(hinge, rel=1e-7)
    assert_allclose(low.alpha + high.alpha, 2 * middle.alpha, atol=1e-11, rtol=0)


def test_unscaled_breast_cancer():
    X, labels = load_breast_cancer(return_X_y=True)
    K, y = kernels.linear(X, X), 2.0 * labels - 1
    dual = reference.solve_dual(K, y, 100)
    assert dual.objective == pytest.approx(2892.09, abs=0.01)
    assert (y * scores(K, y, dual) > 0).sum() == 560


def test_equal_rows_with_opposite_labels():
    dual = reference.solve_dual(np.ones((4, 4)), [1, -1, 1, -1], C=2)
    assert_array_equal(dual.alpha, 2)
    assert (dual.objective, dual.intercept) == (8, 0)


def test_hard_margin_ignores_a_row_of_weight_zero():
    points = [[0.0], [2.0], [-5.0]]
    dual = reference.solve_dual(kernels.linear(points, points), [-1, 1, 1], np.inf, [1, 1, 0])
    assert_allclose([*dual.alpha, dual.intercept], [0.5, 0.5, 0, -1], atol=1e-14)


def test_hard_margin_on_overlapping_classes_suggests_a_finite_c():
    with pytest.raises(reference.NotSeparableError, match="finite C"):
        reference.solve_dual(LINEAR, y, np.inf)


def test_accepts_a_float32_jax_matrix():
    dual = reference.solve_dual(jnp.asarray(LINEAR, jnp.float32), jnp.asarray(y), jnp.float32(1))
    assert dual.objective == pytest.approx(reference.solve_dual(LINEAR, y).objective, rel=1e-5)


@pytest.mark.parametrize(("C", "inequalities"), [(1.0, 200), (np.inf, 100)])
def test_the_public_matrices_are_the_problem_that_is_solved(C, inequalities):
    K = kernels.laplacian(X, X, 1.0)
    matrices = reference.dual_qp(K, y, C)
    assert matrices[2].shape == (inequalities, 100)
    result = cvxopt.solvers.qp(*map(cvxopt.matrix, matrices), options={"show_progress": False})
    assert -result["primal objective"] == pytest.approx(reference.solve_dual(K, y, C).objective)


def test_an_early_stop_of_cvxopt_is_not_passed_off_as_the_solution(monkeypatch):
    exact = reference.solve_dual(RBF, y)
    monkeypatch.setitem(reference.program.CVXOPT_OPTIONS, "maxiters", 1)
    assert_allclose(reference.solve_dual(RBF, y).alpha, exact.alpha, atol=1e-10)
    assert cvxopt.solvers.options == {}


def test_a_problem_beyond_float64_is_an_error():
    with pytest.raises(reference.NotSolvedError, match="scale the features"):
        reference.solve_dual(1e10 * LINEAR, y, 1e8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": np.diag([1, np.nan])}, "K is not finite in row 1"),
        ({"K": np.ones((2, 3))}, "square"),
        ({"K": [[1, 1], [0, 1]]}, "symmetric"),
        ({"K": [[0, 1], [1, 0]]}, "not positive semidefinite"),
        ({"K": np.empty((0, 0))}, "non-empty"),
        ({"y": [1, 0]}, "row 1 is 0"),
        ({"y": [1, 1]}, "both classes"),
        ({"y": [1, -1, 1]}, "3 entries for 2 rows"),
        ({"C": 0}, "C must be positive"),
        ({"sample_weight": [1, -1]}, "negative in row 1"),
        ({"sample_weight": [0, 0]}, "zero in every row"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        reference.solve_dual(**{"K": np.eye(2), "y": [1, -1]} | change)
