"""Projected gradient steps, against cvxopt."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import normalize

import jaxsvm
from jaxsvm import Plan
from jaxsvm.backend import row_blocks
from jaxsvm.kernels import Linear
from jaxsvm.solver import drivers
from jaxsvm.testing import check_kkt
from tests.problems import solve

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(20 / np.arange(5, 4005), (300, 4000)) * (np.arange(300) != 7)[:, None]
X = scipy.sparse.csr_array(normalize(COUNTS))
TARGET = 3 * (X @ RNG.normal(size=4000))
SIGNS, WEIGHT = np.sign(TARGET - np.quantile(TARGET, 0.4)), RNG.integers(0, 20, 300) / 10


def fit(task, rows=X, **settings):
    targets = {"svc": [SIGNS], "nu_svc": [SIGNS], "one_class": [], "svdd": []}.get(task, [TARGET])
    model = getattr(jaxsvm, f"fit_{task}")(Linear(), rows, *targets, **settings)
    given = {k: v for k, v in settings.items() if k not in ("plan", "warm_start")}
    assert model.info.converged
    check_kkt(model, rows, *targets, **given)
    return model


@pytest.fixture
def alone(monkeypatch):
    """A fit that needs a fallback fails."""
    monkeypatch.setattr(drivers, "ALGORITHMS", {"gradient": drivers.ALGORITHMS["gradient"]})


@pytest.mark.parametrize("task", ["svc", "svr", "nu_svc", "nu_svr"])
def test_text_reaches_the_optimum(task, alone):
    y = SIGNS if "svc" in task else TARGET
    exact = solve(task, (X @ X.T).toarray(), y)
    assert fit(task).info.objective == pytest.approx(exact.objective, rel=1e-5)


@pytest.mark.parametrize("task", ["one_class", "svdd", "quantile"])
def test_other_formulations_converge(task, alone):
    assert fit(task).info.steps < 300


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("task", "loss"),
    [("svc", "hinge"), ("svc", "squared_hinge"), ("svr", "squared_epsilon_insensitive")],
)
def test_each_loss_with_weights(task, loss, fit_intercept, alone):
    fit(task, C=3.0, loss=loss, fit_intercept=fit_intercept, sample_weight=WEIGHT)


def test_a_constant_column_costs_few_steps(alone):
    with_ones = scipy.sparse.hstack([X, np.full((300, 1), 10.0)], "csr")
    assert fit("svc", with_ones, fit_intercept=False).info.steps < 2 * fit("svc").info.steps


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_uneven_columns_go_to_the_fallback(loss):
    rows = scipy.sparse.hstack([X, 1e3 * np.random.default_rng(1).normal(size=(300, 5))], "csr")
    assert jaxsvm.plan_fit(Linear(), rows, SIGNS).algorithm == "gradient"
    fit("svc", rows, loss=loss)


def test_a_solution_resumes_with_few_steps(alone):
    first = fit("svc")
    assert fit("svc", warm_start=first).info.steps <= first.info.steps / 3


def test_blocks_of_rows_give_the_same_model_on_any_number_of_threads(monkeypatch):
    whole = fit("svc", C=0.3)
    monkeypatch.setattr(row_blocks, "_BLOCK_ENTRIES", 100)
    shared = fit("svc", C=0.3)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(fit("svc", C=0.3).dual_coef, shared.dual_coef)
    assert_allclose(shared.weights, whole.weights, atol=1e-3)


def test_it_cannot_be_compiled():
    with pytest.raises(ValueError, match="cannot be compiled"):
        fit("svc", plan=Plan("gradient", "xla"))
