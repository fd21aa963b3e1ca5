"""Inputs on which SVM libraries are known to fail, at default settings, on every route."""

import pickle
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris

import jaxsvm
import reference
from jaxsvm import decision_function, predict
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.testing import check_kkt
from tests.problems import KERNELS, LARGE, PARAMETERS, SMALL, TASKS, clouds, data_for, fit, solve
from tests.routes import fit_nu_svc, fit_one_class, fit_svc, fit_svr, one_route

pytestmark = [
    pytest.mark.usefixtures("either_precision", "route"),
    pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning"),
]
both_solvers = pytest.mark.parametrize("rows", [SMALL, LARGE])
KERNEL, GRAM = KERNELS["rbf"](0.5)


def solved_or_reported(kernel, X, y, **arguments):
    """The model if it converged, and None if a warning said that it did not and what to do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit_svc(kernel, X, y, **arguments)
    assert np.isfinite(decision_function(model, X)).all()
    if model.info.converged:
        assert not caught
        check_kkt(model, X, y, **arguments)
        return model
    assert [warning.category for warning in caught] == [jaxsvm.ConvergenceWarning]
    assert "scale the features" in str(caught[0].message).lower()
    return None


def assert_optimal(model, gram, X, y, **arguments):
    K = gram(X, X)
    expected = solve(model.task, K, y, **arguments)
    assert model.info.objective == pytest.approx(expected.objective, rel=1e-4)
    assert_allclose(decision_function(model, X), K @ expected.coef + expected.intercept, atol=5e-3)
    check_kkt(model, X, y, gram_function=gram, **arguments)


def test_unscaled_breast_cancer_with_a_large_C():
    X, y = load_breast_cancer(return_X_y=True)
    model = fit_svc(Linear(), X, y, C=100)
    hinge = np.maximum(0, 1 - (2 * y - 1) * decision_function(model, X)).sum()
    assert model.weights @ model.weights / 2 + 100 * hinge == pytest.approx(2892.09, rel=1e-3)
    assert (predict(model, X) == y).sum() == 560
    check_kkt(model, X, y, C=100, gram_function=reference.kernels.linear)


@both_solvers
def test_an_offset_like_that_of_timestamps(rows):
    X, y = clouds(rows)
    far = X + np.array([0, 1e9, 0])
    assert_allclose(jaxsvm.gram(KERNEL, far), GRAM(X, X), atol=1e-6)
    model, moved = fit_svc(KERNEL, X, y), fit_svc(KERNEL, far, y)
    assert_allclose(decision_function(moved, far), decision_function(model, X), atol=5e-3)

    # With x64 off, JAX rounds an argument to float32 before the library sees it, so the points are
    # ones that float32 can hold. The model's support vectors are not.
    near = X[:8] * np.array([1, 0, 1])

    def gradients(model, points):
        return jax.grad(lambda points: decision_function(model, points).sum())(points)

    expected = gradients(model, near)
    assert abs(expected[:, 1]).max() > 0.1
    assert_allclose(gradients(moved, near + np.array([0, 1e9, 0])), expected, atol=5e-3)


def test_two_distant_points_with_a_polynomial():
    solved_or_reported(Polynomial(2), [[3, 80000], [4, 80000]], [0, 1])


@pytest.mark.parametrize("copies", [1, 4])
def test_unscaled_iris_with_a_steep_polynomial(copies):
    X, y = load_iris(return_X_y=True)
    X, y = np.tile(X[50:], (copies, 1)), np.tile(y[50:], copies)
    model = solved_or_reported(Polynomial(7, 4000.0, 0.0), X, y)
    assert model is None or (predict(model, X) == y).all()


@both_solvers
def test_a_kernel_that_overflows(rows):
    X, y = clouds(rows)
    X = (10 * X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
    assert jaxsvm.gram(Polynomial(30), X).max() > float(np.finfo(np.float32).max)
    solved_or_reported(Polynomial(30), X, y)
    with pytest.raises(ValueError, match="overflow"):
        fit_svc(Polynomial(30), 1e6 * X, y)


@one_route
def test_scores_that_overflow_are_refused():
    X, y = clouds()
    with pytest.raises(ValueError, match="overflow"):
        decision_function(fit_svc(Polynomial(2), X, y), 1e160 * X)


@both_solvers
@pytest.mark.parametrize("gamma", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("C", [1e-8, 1.0, 1e8])
def test_extreme_C_and_gamma(rows, C, gamma):
    X, y = clouds(rows)
    model = solved_or_reported(RBF(gamma), X, y, C=C)
    assert model is not None or C == 1e8
    if model is not None:
        expected = reference.solve_dual(reference.kernels.rbf(X, X, gamma), y, C)
        assert model.info.objective == pytest.approx(expected.objective, rel=1e-4)


@both_solvers
@pytest.mark.parametrize("C", [1.0, 1000.0])
def test_an_indefinite_kernel_ends_at_a_kkt_point(rows, C, route):
    if route.plan and route.plan.algorithm == "interior":
        pytest.skip("an interior-point method needs a convex problem, so no fit starts with it")
    (X, y), (kernel, gram) = clouds(rows), KERNELS["sigmoid"](1.0)
    assert np.linalg.eigvalsh(gram(X, X))[0] < -1
    check_kkt(fit_svc(kernel, X, y, C=C), X, y, C=C, gram_function=gram)


@both_solvers
def test_a_tiny_C_leaves_no_free_vector_and_the_intercept_at_its_midpoint(rows):
    X, y = clouds(rows)
    for C in (1e-3, 1e-6):
        model = fit_svc(KERNEL, X, y, C=C)
        assert_array_equal(model.dual_coef, C * y)
        residual = y - GRAM(X, X) @ (C * y)
        middle = (residual[y > 0].min() + residual[y < 0].max()) / 2
        assert model.intercept == pytest.approx(middle, abs=1e-4 * C)


@both_solvers
def test_only_free_vectors_fix_the_intercept(rows):
    X, y = clouds(rows)
    model = fit_svc(KERNEL, X, y)
    residual = y[model.support] - GRAM(*[model.support_vectors] * 2) @ model.dual_coef
    free = abs(model.dual_coef) < 1
    assert 0 < free.sum() < len(free)
    assert model.intercept == pytest.approx(residual[free].mean(), abs=1e-4)
    assert model.intercept != pytest.approx(residual.mean(), abs=1e-3)


@both_solvers
@pytest.mark.parametrize("name", ["rbf", "linear"])
@pytest.mark.parametrize("kind", ["equal labels", "opposite labels", "constant", "all equal"])
def test_repeated_rows_and_constant_features(rows, name, kind):
    (X, y), (kernel, gram), half = clouds(rows), KERNELS[name](0.5), rows // 2
    if kind.endswith("labels"):
        X[half:], y[half:] = X[:half], y[:half] * (1 if kind == "equal labels" else -1)
    else:
        X[:, 1 if kind == "constant" else 0 :] = 7.0
    assert_optimal(fit_svc(kernel, X, y), gram, X, y)


@both_solvers
@pytest.mark.parametrize(
    "kernel", [Linear(), KERNEL, Polynomial(2)], ids=lambda k: type(k).__name__
)
def test_a_hard_margin_that_does_not_exist(rows, kernel):
    X, y = clouds(rows)
    if kernel is KERNEL:  # it separates any distinct points
        X[1] = X[0]
    with pytest.raises(ValueError, match=r"cannot separate.*finite C"):
        fit_svc(kernel, X, y, C=np.inf)


@both_solvers
@pytest.mark.parametrize("kernel", [Linear(), KERNEL], ids=["linear", "rbf"])
def test_regression_with_every_target_inside_the_tube(rows, kernel):
    X, y = clouds(rows)
    model = pickle.loads(pickle.dumps(fit_svr(kernel, X, 5 + 0.05 * y, epsilon=0.1)))
    assert model.support_vectors.shape == (0, 3)
    assert_allclose(predict(model, X), np.full(rows, 5.0))
    assert_allclose(jax.jit(predict)(model, X), np.full(rows, 5.0))


@pytest.mark.parametrize(("rows", "spread"), [(3, 1e-6), (3, 1e-2), (SMALL, 1), (LARGE, 1)])
@pytest.mark.parametrize("nu", [1e-6, 0.1, 0.5, 1.0])
def test_one_class_leaves_out_at_most_a_fraction_nu(rows, spread, nu):
    X = 1 + spread * clouds(rows)[0]
    model = fit_one_class(KERNEL, X, nu=nu)
    check_kkt(model, X, nu=nu)
    assert (predict(model, X) == -1).sum() <= nu * rows <= len(model.support)
    assert predict(model, [50, 50, 50]) == -1


@one_route
def test_one_class_with_huge_scores_keeps_its_intercept_within_tol():
    X = clouds()[0]
    far, weight = X + np.array([6e4, 0, 0]), np.full(SMALL, 50.0)
    check_kkt(fit_one_class(Linear(), far), far)
    in_float32 = jax.jit(lambda X: fit_one_class(RBF(0.01), X, sample_weight=weight))
    with jax.enable_x64(False):
        check_kkt(in_float32(X), X, sample_weight=weight)


@both_solvers
def test_an_infeasible_nu_is_refused_with_one_that_works(rows):
    X, y = clouds(rows)[0], np.arange(rows) < rows // 6 * 2
    weight = np.where(y, rows / 3 / y.sum(), rows * 2 / 3 / (~y).sum())
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.666666\."):
        fit_nu_svc(KERNEL, X, y, nu=0.7, sample_weight=weight)
    for nu in (0.666666, 2 / 3):
        model = fit_nu_svc(KERNEL, X, y, nu=nu, sample_weight=weight)
        check_kkt(model, X, y, nu=nu, sample_weight=weight)


@one_route
def test_a_score_of_exactly_zero_has_a_class():
    model = fit_svc(Linear(), [[-1, 0, 0], [1, 0, 0]], [-1, 1])
    assert decision_function(model, np.zeros(3)) == 0
    assert predict(model, np.zeros(3)) == jax.jit(predict)(model, np.zeros(3)) == -1


@both_solvers
@pytest.mark.parametrize("task", TASKS)
def test_a_weight_is_a_number_of_copies(rows, task):
    X, y = data_for(task, rows)
    weight = np.random.default_rng(0).permutation(np.resize([0, 0, 0, 1, 2, 3], rows))
    X[weight == 0] *= 100
    weighted = fit(task, RBF("scale"), X, y, sample_weight=weight, **PARAMETERS[task])
    copied = fit(task, RBF("scale"), X.repeat(weight, 0), y.repeat(weight), **PARAMETERS[task])
    assert weighted.kernel.gamma == pytest.approx(copied.kernel.gamma, rel=1e-12)
    assert_allclose(decision_function(weighted, X), decision_function(copied, X), atol=5e-3)
    assert_array_equal(X[weighted.support], weighted.support_vectors)
    assert weight[weighted.support].all()


@both_solvers
@pytest.mark.parametrize("kernel", [Linear(), RBF(), Polynomial(2)], ids=lambda k: type(k).__name__)
def test_rows_of_weight_zero_have_no_effect_however_large(rows, kernel):
    X, y = clouds(rows)
    weight = (np.arange(rows) >= rows // 4) * 1.0
    expected = decision_function(fit_svc(kernel, X, y, sample_weight=weight), X)
    model = fit_svc(kernel, np.where(weight[:, None], X, 1e9), y, sample_weight=weight)
    assert_allclose(decision_function(model, X), expected, atol=1e-2)


@one_route
def test_a_row_scores_the_same_alone_or_in_any_batch():
    model, X = fit_svc(KERNEL, *clouds(LARGE)), clouds(5000, seed=1)[0]
    X[0] = 1e7  # an outlier must not cost its neighbours their accuracy
    scores = decision_function(model, X)
    assert_array_equal(predict(model, X), np.where(scores > 0, 1, -1))
    for rows in (1, 4999, slice(0, 3), slice(1, 100), slice(None, None, -1)):
        assert_allclose(decision_function(model, X[rows]), scores[rows], rtol=0, atol=1e-12)


@one_route
def test_a_pickle_scores_identically_in_a_new_process():
    X, y = clouds()
    model = fit_svc(RBF(1 / 3), X, y)
    scores = decision_function(model, X)
    program = (
        "import pickle, sys, jaxsvm; model, X = pickle.load(sys.stdin.buffer);"
        "pickle.dump((model.kernel.gamma, jaxsvm.decision_function(model, X)), sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps((model, X))
    )
    gamma, loaded = pickle.loads(output)
    assert gamma == 1 / 3
    assert_array_equal(loaded, scores)
