"""The linear kernel's solver on each shape of data, judged by the optimality conditions."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_iris

import jaxsvm
from jaxsvm import Plan
from jaxsvm.backend.engine import add_axis, member
from jaxsvm.kernels import Linear
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.drivers import Solver, start_at
from jaxsvm.solver.interior import columns, linear
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.qp import QP, bias_interval
from jaxsvm.solver.result import Goal
from jaxsvm.sparse import SparseRows

CANCER, LABELS = load_breast_cancer(return_X_y=True)
LABELS = 2.0 * LABELS - 1


ENGINE = []


@pytest.fixture(autouse=True, params=["numpy", "xla"])
def engine(request):
    ENGINE[:] = [request.param]


def run(X, qp, tol):
    """The coefficients, the scores, whether the QP is unbounded, and the weights."""
    plan = jaxsvm.plan_fit(
        Linear(), np.zeros((X.shape[0], 1)), task="one_class", plan=Plan("linear", *ENGINE)
    )
    dataset = Dataset.placed(Linear(), X, (qp.lower < qp.upper).any(0), plan, None, Monitor())
    problem = add_axis((qp, Goal(tol, tol, np.inf, False), start_at(qp, None, False)))
    with np.errstate(all="ignore"):
        found = member(Solver(dataset, plan).solve(*problem), 0)
    return found.coef, found.scores, found.info.code == jaxsvm.Status.NOT_SEPARABLE, found.weights


def solve(X, qp, tol=1e-3):
    """The coefficients, weights and intercept, after checking that they are optimal."""
    rows = SparseRows.from_scipy(X) if sp.issparse(X) else X
    coef, scores, unbounded, weights = run(rows, qp, tol)
    assert not unbounded
    assert ((qp.lower <= coef) & (coef <= qp.upper)).all()
    assert_allclose((qp.members * coef[None]).sum((1, 2)), qp.total, atol=1e-14 * abs(coef).sum())
    exact = X.astype(np.longdouble)
    mean = exact[(qp.lower < qp.upper).any(0)].mean(0)
    centred = (exact.toarray() if sp.issparse(X) else exact) - mean
    expected = centred @ (centred.T @ coef.sum(0) + qp.total.sum() * mean)
    assert np.ptp(scores - expected) <= tol
    least, greatest = bias_interval(qp, coef, qp.linear_term - scores[None])
    assert (least - greatest).max() <= 2 * tol
    return coef, weights, float(least[0] + greatest[0]) / 2


def classification(y, C):
    lower, upper = np.where(y > 0, 0.0, -C), np.where(y > 0, C, 0.0)
    return QP(y[None], lower[None], upper[None], np.zeros((1, len(y)), int), np.zeros(1))


def one_class(rows, nu):
    qp = classification(np.ones(rows), 1.0)
    return qp._replace(linear_term=0 * qp.linear_term, total=np.array([nu * rows]))


def noisy_labels(X):
    rng = np.random.default_rng(1)
    scores = X @ rng.normal(size=X.shape[1])
    return np.sign(scores - np.median(scores) + 0.5 * scores.std() * rng.normal(size=len(scores)))


@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_unscaled_breast_cancer(offset):
    X = CANCER + offset * (np.arange(30) == 3)
    _, w, b = solve(X, classification(LABELS, 100.0), 1e-5)
    margins = LABELS * (X @ w + b)
    assert w @ w / 2 + 100 * np.maximum(1 - margins, 0).sum() == pytest.approx(2892.09, rel=1e-4)
    assert (margins > 0).sum() == 560


@pytest.mark.parametrize("C", [1e-8, 1e-2, 1e4])
def test_any_C_gives_few_free_vectors(C):
    coef = solve(CANCER, classification(LABELS, C))[0]
    assert ((coef != 0) & (np.abs(coef) != C)).sum() <= 31


def test_iris_hard_margin_among_rows_that_take_no_part():
    X, y, C = CANCER * 1e3, LABELS.copy(), np.zeros(len(CANCER))
    X[:100], y[:100], C[:100] = 0, np.repeat([-1, 1], 50), np.inf
    X[:100, :2] = load_iris().data[:100, [0, 2]]
    _, w, b = solve(X, classification(y, C), 1e-8)
    assert_allclose([*w[:2], b], [0, 20 / 11, -49 / 11], atol=1e-7)


def test_inseparable_hard_margin_is_unbounded():
    assert run(CANCER, classification(np.roll(LABELS, 99), np.inf), 1e-3)[2]


@pytest.mark.parametrize("nu", [1e-6, 0.3, 1.0])
def test_one_class_is_not_changed_by_centring(nu):
    solve(CANCER / CANCER.std(0), one_class(len(CANCER), nu), 1e-7)


def test_small_nu_with_a_tiny_margin():
    qp = classification(LABELS, 1.0)
    groups, total = (LABELS < 0)[None].astype(int), np.array([2.8, -2.8])
    solve(CANCER, qp._replace(linear_term=0 * qp.linear_term, group=groups, total=total))


def test_nu_regression():
    side = np.arange(2)[:, None] * np.ones(len(CANCER), int)
    targets = CANCER[:, 0] * CANCER[:, 1] * np.ones((2, 1))
    solve(CANCER, QP(targets, -1.0 * side, 1.0 - side, side, np.array([100.0, -100.0])))


def test_rank_deficient_float32_rows_in_tiles_without_a_copy(monkeypatch):
    monkeypatch.setattr(linear, "_LARGEST_COPY", 0)
    levels = np.random.default_rng(0).integers(4, size=(7001, 5))
    X = np.eye(4, dtype=np.float32)[levels].reshape(7001, 20)
    coef = solve(X, classification(noisy_labels(X), 10.0), 1e-8)[0]
    assert ((coef != 0) & (np.abs(coef) != 10)).sum() > 20


@pytest.mark.parametrize("scale", [1e-25, 1, 1e2])
def test_early_steps_in_float32_leave_collinear_columns_exact(scale):
    levels = np.random.default_rng(0).integers(4, size=(900, 10))
    X = np.eye(4)[levels].reshape(900, 40)
    assert X.shape[1] >= columns._FLOAT32_WIDTH
    solve(X * np.r_[np.full(8, scale), np.ones(32)], classification(noisy_labels(X), 1.0), 1e-8)


def test_few_wide_rows():
    X = np.random.default_rng(0).normal(size=(40, 5000)) + 1e3
    solve(X, classification(noisy_labels(X), np.inf), 1e-8)


def test_dense_rows_too_large_to_factorise(monkeypatch):
    monkeypatch.setattr(linear, "_LARGEST_FACTOR", 100)
    X = np.random.default_rng(0).normal(size=(150, 200)) * np.r_[1e3, np.ones(199)]
    solve(X, classification(noisy_labels(X), 1.0), 1e-6)


@pytest.mark.parametrize("width", [40, 300, 5000])
def test_sparse_rows_with_one_large_column(width):
    rng = np.random.default_rng(0)
    X = sp.random_array((600, width - 1), density=15 / width, random_state=rng)
    y = noisy_labels(X)
    X = sp.hstack([X, 100 * rng.normal(size=(600, 1))], format="csr")
    solve(X, classification(y, 100.0), 1e-5)
    solve(X, one_class(600, 0.2), 1e-5)
    X, y = X[np.r_[0, :599]], np.r_[-y[0], y[:599]]  # one row with both labels
    assert run(SparseRows.from_scipy(X), classification(y, np.inf), 1e-3)[2]
