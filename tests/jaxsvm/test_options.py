"""Limits, Ctrl-C, warm starts and progress change how a fit ends, and never its optimum."""

import itertools
import signal
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm import ConvergenceWarning, Status, decision_function
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.solver import monitor
from jaxsvm.testing import check_kkt, kkt_violation
from tests.problems import LARGE, PARAMETERS, SMALL, TASKS, clouds, data_for, fit
from tests.routes import fit_svc, plan_for

pytestmark = [
    pytest.mark.usefixtures("early_decomposition"),
    pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning"),
]

KERNEL = RBF(0.5)
X, Y = clouds(LARGE)
each_kernel = pytest.mark.parametrize("kernel", [KERNEL, Linear()], ids=["rbf", "linear"])


@pytest.fixture
def short_calls(monkeypatch):
    """Return from the device after each step, as a long fit does several times a second."""
    monkeypatch.setattr(monitor.Pace, "begin", lambda _: 1.0)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Send SIGINT once a fit has reported some progress."""
    original, calls = monitor.Monitor.report, itertools.count()

    def report(self, *arguments):
        if next(calls) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            for _ in range(1000):  # a worker thread waits for the main one to notice
                if not self.interrupted:
                    time.sleep(0.01)
        return original(self, *arguments)

    monkeypatch.setattr(monitor.Monitor, "report", report)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    yield
    signal.signal(signal.SIGINT, previous)


@each_kernel
@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_max_iter_warns_and_the_fit_can_go_on(rows, kernel):
    X, y = clouds(rows)
    with pytest.warns(ConvergenceWarning, match="max_iter.*scale the features") as caught:
        model = jaxsvm.fit_svc(kernel, X, y, max_iter=3, plan=plan_for(kernel, X))
    assert caught[0].filename == __file__
    assert (model.info.status, model.info.iterations) == (Status.ITERATION_LIMIT, 3)
    assert not model.info.converged and kkt_violation(model, X, y) > 2e-3
    check_kkt(fit_svc(kernel, X, y, warm_start=model), X, y)


@each_kernel
def test_time_limit_warns_and_the_fit_can_go_on(kernel):
    with pytest.warns(ConvergenceWarning, match="time limit"):
        model = fit_svc(kernel, X, Y, time_limit=0)
    assert model.info.status == Status.TIME_LIMIT
    assert np.isfinite(decision_function(model, X)).all()
    check_kkt(fit_svc(kernel, X, Y, warm_start=model, time_limit=600), X, Y)


@pytest.mark.parametrize("strategy", ["ovo", "ovr"])
def test_time_limit_holds_across_many_small_problems(strategy):
    with pytest.warns(ConvergenceWarning, match="time limit"):
        fit_svc(KERNEL, X[:SMALL], np.arange(SMALL) % 6, multiclass=strategy, time_limit=0)


@each_kernel
@pytest.mark.parametrize("classes", [2, 3])
def test_ctrl_c_keeps_the_work_so_far(kernel, classes, short_calls, ctrl_c):
    y = np.arange(LARGE) % classes
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_svc(kernel, X, y)
    assert isinstance(caught.value, jaxsvm.FitInterrupted)
    model = caught.value.model
    assert model.info.status == Status.INTERRUPTED and len(model.support) > 0
    check_kkt(fit_svc(kernel, X, y, warm_start=model), X, y)


@pytest.mark.parametrize("rows", [SMALL, LARGE])
@pytest.mark.parametrize("task", TASKS)
def test_a_warm_start_saves_steps_and_reaches_the_same_optimum(task, rows):
    (X, y), arguments = data_for(task, rows), PARAMETERS[task]
    cold = fit(task, KERNEL, X, y, **arguments)
    again = fit(task, KERNEL, X, y, warm_start=cold, **arguments)
    assert again.info.iterations <= cold.info.iterations / 20

    for factor in (0.5, 1.5):
        changed = {name: factor * value for name, value in arguments.items()} | {"tol": 1e-6}
        warm = fit(task, RBF(0.4), X, y, warm_start=cold, **changed)
        check_kkt(warm, X, y, **changed)
        expected = decision_function(fit(task, RBF(0.4), X, y, **changed), X)
        assert_allclose(decision_function(warm, X), expected, atol=1e-3)


def test_a_warm_start_on_other_labels_is_only_a_guess():
    check_kkt(fit_svc(KERNEL, X, -Y, warm_start=fit_svc(KERNEL, X, Y, C=10)), X, -Y)


def test_a_warm_start_that_cannot_fit_is_refused():
    model = fit_svc(KERNEL, X, Y)
    with pytest.raises(ValueError, match="warm_start was fitted on more rows"):
        fit_svc(KERNEL, X[:SMALL], Y[:SMALL], warm_start=model)
    with pytest.raises(ValueError, match="warm_start was fitted with other classes"):
        fit_svc(KERNEL, X, np.arange(LARGE) % 3, warm_start=model)


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"),
    [(True, False, True), (None, True, True), (None, False, False), (False, True, False)],
)
def test_a_long_fit_shows_progress(progress, terminal, shown, short_calls, monkeypatch, capsys):
    monkeypatch.setattr(monitor, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    fit_svc(KERNEL, X, Y, progress=progress)
    output = capsys.readouterr()
    assert output.out == ""
    assert "Fitting" in output.err if shown else output.err == ""


def test_a_warning_quotes_no_violation_below_tol():
    """These kernel values are so large that a score's rounding error alone is above tol."""
    with pytest.warns(ConvergenceWarning, match="ill-conditioned") as caught:
        model = fit_svc(Polynomial(2), [[300.0], [301.0], [302.0]], [0, 1, 0], C=1e4)
    quotes = "violation is" in str(caught[0].message)
    assert quotes == (model.info.kkt_violation > 1e-3)
