"""The linear kernel on tall data, judged from the coefficients with the reference's kernel."""

import functools
import warnings

import numpy as np
import pytest

import jaxsvm
import reference
from jaxsvm.kernels import Linear
from jaxsvm.solver.interior import linear, tall
from jaxsvm.solver.monitor import Monitor
from jaxsvm.testing import check_kkt, kkt_violation
from tests import problems
from tests.problems import PARAMETERS, clouds

ROWS = 3000
X, Y = clouds(ROWS)
PLAN = jaxsvm.Plan("tall")
fit, fit_svc = (functools.partial(f, plan=PLAN) for f in (problems.fit, jaxsvm.fit_svc))
NOISE = np.random.default_rng(1).normal(size=ROWS)


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """The number of rows of each QP that is solved."""
    seen, init = [], linear.init

    def record(problem, start):
        seen.append(len(problem.data.X))
        return init(problem, start)

    monkeypatch.setattr(linear, "init", record)
    return seen


def check(model, X, y, **settings):
    check_kkt(model, X, y, **settings)
    check_kkt(model, X, y, gram_function=reference.kernels.linear, **settings)


@pytest.mark.parametrize("task", ["svc", "nu_svr", "one_class"])
def test_parts_give_the_optimum_of_the_whole(task, sizes):
    y = X @ [1, 2, 3] + NOISE if task == "nu_svr" else Y
    settings = PARAMETERS[task] | {"sample_weight": np.arange(ROWS) % 3}
    check(fit(task, Linear(), X + 3, y, **settings), X + 3, y, **settings)
    assert 2 <= len(sizes) <= 4 and max(sizes) < ROWS / 3


@pytest.mark.parametrize(
    ("rows", "y", "C"),
    [
        (X, X[:, 0] > 0, np.inf),
        (X, X[:, 0] + 0.2 * NOISE > 2.8, 1.0),
        (np.exp(X), Y, 1.0),
        (X.astype("f4") * [1e-3, 1, 0], X[:, 1] + NOISE > 0, 1e3),
    ],
    ids=["hard margin", "rare class", "heavy tails", "uneven scales"],
)
def test_awkward_data_needs_only_parts(rows, y, C, sizes):
    check(fit_svc(Linear(), rows, y, C=C), rows, y, C=C)
    assert max(sizes) < ROWS / 3


@pytest.mark.parametrize("quantile", [0.2, 0.5])
def test_a_quantile_needs_only_parts(quantile, sizes):
    y = X @ [1, 2, 3] + NOISE
    check(
        jaxsvm.fit_quantile(Linear(), X, y, quantile=quantile, plan=PLAN), X, y, quantile=quantile
    )
    assert max(sizes) < ROWS / 3


@pytest.mark.parametrize("task", ["svc", "svr"])
def test_a_fit_without_an_intercept_needs_only_parts(task, sizes):
    y = X @ [1, 2, 3] + NOISE + 1 if task == "svr" else Y
    check(fit(task, Linear(), X + 1, y, fit_intercept=False), X + 1, y, fit_intercept=False)
    assert max(sizes) < ROWS / 3


def test_an_offset_changes_only_the_intercept():
    near, far = (fit_svc(Linear(), X + offset, Y, tol=1e-5) for offset in (0, 1e8))
    np.testing.assert_allclose(far.weights, near.weights, atol=1e-4)
    check_kkt(far, X + 1e8, Y, tol=1e-5)


def test_the_whole_is_solved_if_most_rows_lie_on_the_margin(sizes):
    check(fit_svc(Linear(), X, NOISE > 1), X, NOISE > 1)  # rounding decides its route
    check(fit_svc(Linear(), X, NOISE > 0.5), X, NOISE > 0.5)
    assert sizes[-1] >= ROWS


def test_a_part_proves_that_there_is_no_hard_margin(sizes):
    with pytest.raises(ValueError, match="cannot separate"):
        fit_svc(Linear(), X, Y, C=np.inf)
    assert max(sizes) < ROWS / 3


def check_rough(model, X):
    """A hyperplane near the best, which feasible coefficients describe too."""
    assert kkt_violation(model, X, Y) < np.inf
    best = fit_svc(Linear(), X, Y)
    assert np.linalg.norm(model.weights - best.weights) < np.linalg.norm(best.weights) / 2
    assert (jaxsvm.predict(model, X) == jaxsvm.predict(best, X)).mean() > 0.9
    np.testing.assert_allclose(model.dual_coef @ model.support_vectors, model.weights, atol=1e-2)


def test_a_time_limit_keeps_the_last_finished_part(sizes, monkeypatch):
    def passed(_):
        return jaxsvm.Status.TIME_LIMIT if len(sizes) >= 3 else None

    plan = jaxsvm.Plan("tall", working_set=256)  # too few to finish in one round
    monkeypatch.setattr(Monitor, "reason_to_stop", passed)
    with pytest.warns(jaxsvm.ConvergenceWarning, match="time limit"):
        model = fit_svc(Linear(), X + 5, Y, plan=plan)
    monkeypatch.undo()
    check_rough(model, X + 5)


@pytest.mark.parametrize("task", ["svc", "nu_svr", "one_class"])
def test_a_fit_stopped_after_its_sample_is_feasible(task, monkeypatch):
    def expire(monitor):
        return jaxsvm.Status.TIME_LIMIT if monitor in expired else None

    def solve_then_expire(*arguments):
        solution = solve(*arguments)
        expired.append(arguments[1])
        return solution

    expired, solve = [], tall._solve_part
    monkeypatch.setattr(Monitor, "reason_to_stop", expire)
    monkeypatch.setattr(tall, "_solve_part", solve_then_expire)
    y = X @ [1, 2, 3] + NOISE if task == "nu_svr" else Y
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxsvm.ConvergenceWarning)
        model = fit(task, Linear(), X + 3, y, **PARAMETERS[task])
    assert kkt_violation(model, X + 3, y, **PARAMETERS[task]) < np.inf
    assert model.info.iterations > 0


def test_no_time_at_all_leaves_a_model(sizes):
    with pytest.warns(jaxsvm.ConvergenceWarning, match="time limit"):
        model = fit_svc(Linear(), X, Y, time_limit=0)
    assert len(sizes) == 1
    np.testing.assert_allclose(model.dual_coef @ model.support_vectors, model.weights, atol=1e-8)


def test_ctrl_c_between_parts_leaves_a_model(monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(tall, "_merge", merge)
        raise KeyboardInterrupt

    merge = tall._merge
    monkeypatch.setattr(tall, "_merge", interrupt)
    with pytest.raises(jaxsvm.FitInterrupted) as caught:
        fit_svc(Linear(), X, Y)
    monkeypatch.undo()
    assert caught.value.model.info.status == jaxsvm.Status.INTERRUPTED
    check_rough(caught.value.model, X)
