"""Many problems in a batch, against the same problems solved one by one."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import Plan
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.testing import check_kkt
from tests.problems import PARAMETERS, fit

RANDOM = np.random.default_rng(0)
Y = RANDOM.permutation(np.repeat(np.arange(8), np.arange(12, 28, 2)))  # 28 pairs of uneven sizes
X = RANDOM.normal(size=(len(Y), 3)) + RANDOM.normal(size=(8, 3))[Y]


PLANS = {
    "small": Plan("small", "numpy"),
    "compiled": Plan("small", "xla"),
    "whole": Plan("batched", "numpy", working_set=0),
    "rounds": Plan("batched", "numpy", working_set=16),
}


@pytest.fixture(params=PLANS)
def plan(request):
    return PLANS[request.param]


@pytest.mark.parametrize(
    ("task", "kernel"), [("svc", RBF(0.5)), ("svc", Linear()), ("nu_svc", RBF(0.5))]
)
def test_pairs_solved_together_match_those_solved_alone(task, kernel, plan):
    weight = np.where(Y == 2, 0, 1 + np.arange(len(Y)) % 3)
    settings = PARAMETERS[task] | {"sample_weight": weight, "tol": 1e-8}
    model = fit(task, kernel, X, Y, plan=plan, **settings)
    alone = fit(task, kernel, X, Y, plan=Plan("small", batch=1), **settings)
    assert jaxsvm.plan_fit(kernel, X, Y, plan=plan).batch > 8
    assert_allclose(jaxsvm.binary_scores(model, X), jaxsvm.binary_scores(alone, X), atol=1e-6)
    assert_allclose(model.info.objective, alone.info.objective, atol=1e-6)


def test_pairs_that_stall_go_to_the_fallback(plan):
    stretched = X * np.where(Y[:, None] < 2, [1e3, 1, 1], 1)
    check_kkt(jaxsvm.fit_svc(Linear(), stretched, Y, plan=plan), stretched, Y)


def test_an_offset_like_that_of_timestamps(plan):
    far = X + np.array([1e9, 0, 0])
    models = [jaxsvm.fit_svc(RBF(0.5), Z, Y, tol=1e-7, plan=plan) for Z in (X, far)]
    assert_allclose(*map(jaxsvm.binary_scores, models, (X, far)), atol=1e-5)


@pytest.mark.parametrize("distance", [30, 3000, 1e7])
def test_distant_groups_whose_float32_entries_are_wrong(distance, plan):
    far = X + np.where(np.arange(len(X)) % 3, 0, distance)[:, None]
    check_kkt(jaxsvm.fit_svc(RBF(0.5), far, Y, C=10, plan=plan), far, Y, C=10)


@pytest.mark.parametrize("rows", [X.round(), np.ones_like(X)], ids=["repeated", "all equal"])
def test_repeated_rows(rows, plan):
    check_kkt(jaxsvm.fit_svc(RBF(0.5), rows, Y, plan=plan), rows, Y)


@pytest.mark.parametrize("sparse", [False, True])
def test_wide_pairs_share_one_gram_matrix(sparse):
    rows = np.pad(X, ((0, 0), (0, 9000 if sparse else 200)))
    rows = scipy.sparse.csr_array(rows) if sparse else rows
    assert jaxsvm.plan_fit(RBF(0.5), rows, Y, plan=Plan("batched")).shares_gram
    wide, narrow = (
        jaxsvm.fit_svc(RBF(0.5), rows, Y, tol=1e-7, plan=Plan("batched")),
        jaxsvm.fit_svc(RBF(0.5), X, Y),
    )
    assert_allclose(jaxsvm.binary_scores(wide, rows), jaxsvm.binary_scores(narrow, X), atol=1e-6)


def test_pairs_of_very_different_sizes():
    labels = np.append(Y, np.full(3000, 8))
    rows = np.vstack([X, RANDOM.normal(size=(3000, 3)) + 6])
    uneven, small = (jaxsvm.fit_svc(RBF(0.5), *data, tol=1e-7) for data in ((rows, labels), (X, Y)))
    among_small = np.triu_indices(9, 1)[1] < 8
    assert_allclose(uneven.intercept[among_small], small.intercept, atol=1e-5)
    assert_array_equal(uneven.info.converged, True)


@pytest.mark.parametrize(
    ("kernel", "C", "message"),
    [(Linear(), np.inf, "cannot separate"), (Polynomial(degree=30, gamma=1e20), 1, "overflowed")],
)
def test_a_problem_without_a_solution_is_an_error(kernel, C, message, plan):
    with pytest.raises(ValueError, match=message):
        jaxsvm.fit_svc(kernel, X, Y, C=C, plan=plan)


@pytest.mark.parametrize(
    ("limit", "status"), [({"time_limit": 0}, "TIME_LIMIT"), ({"max_iter": 2}, "ITERATION_LIMIT")]
)
def test_limits_hold_for_every_pair(limit, status, plan):
    with pytest.warns(jaxsvm.ConvergenceWarning):
        model = jaxsvm.fit_svc(RBF(0.5), X, Y, plan=plan, **limit)
    assert (model.info.code == jaxsvm.Status[status]).all()
    check_kkt(jaxsvm.fit_svc(RBF(0.5), X, Y, warm_start=model, plan=plan), X, Y)
