"""Many small pairs of classes in one call, against the same pairs solved one by one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.fit import fitting, pairs
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.testing import check_kkt
from tests.problems import PARAMETERS, fit

RANDOM = np.random.default_rng(0)
Y = RANDOM.permutation(np.repeat(np.arange(8), np.arange(12, 28, 2)))  # 28 pairs of uneven sizes
X = RANDOM.normal(size=(len(Y), 3)) + RANDOM.normal(size=(8, 3))[Y]


@pytest.fixture
def together(monkeypatch):
    """How many pairs each fit solved together."""
    counts = []

    def count(*args):
        results = pairs.solve_small_pairs(*args)
        counts.append(len(results))
        return results

    monkeypatch.setattr(fitting, "solve_small_pairs", count)
    return counts


@pytest.mark.parametrize(
    ("task", "kernel"), [("svc", RBF(0.5)), ("svc", Linear()), ("nu_svc", RBF(0.5))]
)
def test_pairs_solved_together_match_those_solved_alone(task, kernel, together, monkeypatch):
    weight = np.where(Y == 2, 0, 1 + np.arange(len(Y)) % 3)
    settings = PARAMETERS[task] | {"sample_weight": weight}
    model = fit(task, kernel, X, Y, **settings)
    monkeypatch.setattr(pairs, "_LEAST_PAIRS", np.inf)
    alone = fit(task, kernel, X, Y, **settings)
    assert together[0] > 20 and together[1] == 0
    assert_allclose(jaxsvm.binary_scores(model, X), jaxsvm.binary_scores(alone, X), atol=1e-6)
    assert_allclose(model.info.objective, alone.info.objective, atol=1e-6)


def test_pairs_that_smo_cannot_finish_are_solved_alone(together):
    stretched = X * np.where(Y[:, None] < 2, [1e3, 1, 1], 1)
    model = jaxsvm.fit_svc(Linear(), stretched, Y)
    assert 0 < together[0] < 28
    check_kkt(model, stretched, Y)


def test_an_offset_like_that_of_timestamps(together, either_precision):
    far = X + np.array([1e9, 0, 0])
    scores = [jaxsvm.binary_scores(jaxsvm.fit_svc(RBF(0.5), Z, Y), Z) for Z in (X, far)]
    assert together == [28, 28]
    assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize("rows", [X.round(), np.ones_like(X)], ids=["repeated", "all equal"])
def test_repeated_rows(rows, together, either_precision):
    check_kkt(jaxsvm.fit_svc(RBF(0.5), rows, Y), rows, Y)
    assert together[0] > 20


@pytest.mark.parametrize(
    ("kernel", "C", "message"),
    [(Linear(), np.inf, "cannot separate"), (Polynomial(degree=30, gamma=1e20), 1, "overflowed")],
)
def test_a_problem_without_a_solution_is_an_error(kernel, C, message, either_precision):
    with pytest.raises(ValueError, match=message):
        jaxsvm.fit_svc(kernel, X, Y, C=C)


@pytest.mark.parametrize(
    ("limit", "status"), [({"time_limit": 0}, "TIME_LIMIT"), ({"max_iter": 2}, "ITERATION_LIMIT")]
)
def test_limits_hold_for_every_pair(limit, status):
    with pytest.warns(jaxsvm.ConvergenceWarning):
        model = jaxsvm.fit_svc(RBF(0.5), X, Y, **limit)
    assert (model.info.code == jaxsvm.Status[status]).all()
    check_kkt(jaxsvm.fit_svc(RBF(0.5), X, Y, warm_start=model), X, Y)
