"""Many problems in a batch, against the same problems solved one by one."""

import functools
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import Plan
from jaxsvm.kernels import RBF, Linear, Polynomial
from jaxsvm.solver import pivoting
from jaxsvm.testing import check_kkt
from tests.problems import PARAMETERS, fit

RANDOM = np.random.default_rng(0)
Y = RANDOM.permutation(np.repeat(np.arange(8), np.arange(12, 28, 2)))  # 28 pairs of uneven sizes
X = RANDOM.normal(size=(len(Y), 3)) + RANDOM.normal(size=(8, 3))[Y]


PLANS = {
    "small": Plan("small", "numpy"),
    "compiled": Plan("small", "xla"),
    "table": Plan("batched", "numpy", working_set=0),
    "float64 table": Plan("batched", "numpy", "float64", working_set=0),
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


@pytest.mark.parametrize("kernel", [RBF(0.5), Polynomial(2, 0.5), Linear()], ids=repr)
@pytest.mark.parametrize("budget", [2**30, 400_000], ids=["one table", "a matrix each"])
def test_classes_of_any_size_are_padded_to_runs(kernel, budget):
    labels = RANDOM.permutation(
        np.repeat(np.arange(12), [1, 2, 3, 7, 16, 17, 31, 32, 33, 40, 64, 90])
    )
    rows = RANDOM.normal(size=(len(labels), 4)) + RANDOM.normal(size=(12, 4))[labels]
    weight = RANDOM.integers(0, 3, len(labels)) * (labels != 4)
    plan = jaxsvm.plan_fit(kernel, rows, labels, memory_budget=budget)
    assert (plan.algorithm, plan.shares_gram) == ("batched", budget == 2**30)
    model = jaxsvm.fit_svc(kernel, rows, labels, sample_weight=weight, memory_budget=budget)
    check_kkt(model, rows, labels, sample_weight=weight)


@pytest.mark.parametrize("C", [1e2, 1e4, 1e6])
def test_a_float32_table_is_not_trusted_with_large_coefficients(C):
    rows = np.round(X, 1)  # some rows of different classes nearly coincide
    model = jaxsvm.fit_svc(RBF(0.1), rows, Y, C=C, plan=PLANS["table"])
    check_kkt(model, rows, Y, C=C)


def test_a_slow_pair_changes_no_other(plan):
    crowded = np.where(Y[:, None] < 2, X / 100, X)
    slow, usual = (jaxsvm.fit_svc(RBF(0.5), Z, Y, C=1e4, tol=1e-7, plan=plan) for Z in (crowded, X))
    others = np.triu_indices(8, 1)[0] >= 2
    assert_allclose(slow.problem_coef[:, others].sum(0), 0, atol=1e-6)
    assert_allclose(*(jaxsvm.binary_scores(m, X)[:, others] for m in (slow, usual)), atol=1e-5)


def test_hundreds_of_classes_stay_within_the_budget():
    labels, budget = np.arange(1500) % 300, 2**25
    rows = RANDOM.normal(size=(1500, 8)) + 3 * RANDOM.normal(size=(300, 8))[labels]
    tracemalloc.start()
    model = jaxsvm.fit_svc(RBF(), rows, labels, C=10, memory_budget=budget)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < budget + 3 * model.dual_coef.nbytes
    assert (jaxsvm.predict(model, rows[:100]) == labels[:100]).mean() > 0.95


@pytest.fixture
def pivots(monkeypatch):
    """For each try of the active-set method, whether it moved."""
    moved, improve = [], pivoting.improve

    def spy(K, qp, coef, *rest):
        new = improve(K, qp, coef, *rest)
        moved.append(new is not coef)
        return new

    monkeypatch.setattr(pivoting, "improve", spy)
    return moved


@pytest.mark.parametrize(
    ("task", "compile"), [("svc", None), ("svc", False), ("svr", None), ("nu_svr", None)]
)
def test_every_point_of_a_long_path_is_optimal(task, compile, pivots):
    rows, noise = RANDOM.normal(size=(1000, 8)), RANDOM.normal(size=1000)
    y = rows[:, 0] + noise > 0 if task == "svc" else rows[:, 0] + noise / 3
    weight, Cs, seen = 1 + np.arange(1000) % 2, np.logspace(-0.5, 1.2, 16), []
    folds = [(np.flatnonzero(np.arange(1000) % 10 != k), np.arange(k, 1000, 10)) for k in range(6)]

    def keep(model, X, y, weight):
        seen.append(model)
        return 0.0

    settings = {"task": task, "sample_weight": weight, "compile": compile, "score": keep}
    jaxsvm.grid_search(RBF(0.2), rows, y, Cs, folds, **settings)
    assert sum(pivots) > 5
    kept = weight * (np.arange(1000) % 10 != 0)
    for C, model in zip(Cs, seen[: len(Cs)], strict=True):
        check_kkt(model, rows, y, C=C, sample_weight=kept)


@pytest.mark.parametrize("kernel", [RBF(0.5), Linear()], ids=repr)
@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_a_path_scored_in_one_pass_has_the_scores_of_its_models(kernel, multiclass):
    def accuracy(model, rows, labels, _):
        return (jaxsvm.predict(model, rows) == labels).mean()

    for labels in (Y, Y > 3):
        search = functools.partial(jaxsvm.grid_search, kernel, X, labels, multiclass=multiclass)
        assert_array_equal(search().scores, search(score=accuracy).scores)


def test_members_of_a_vmap_that_step_together_match_those_in_turn(x64):
    rows, signs = RANDOM.normal(size=(7, 30, 2)), np.sign(RANDOM.normal(size=(7, 30)))
    rows[2, 0, 0] = np.nan
    Cs = np.array([1, 0.1, 1, 1e7, 10, 1, 3])  # SMO stalls on the fourth

    def fits(plan, rows):
        return jax.vmap(lambda *one: jaxsvm.fit_svc(RBF(0.1), *one, plan=plan))(rows, signs, Cs)

    together, in_turn = fits(Plan(batch=3), rows), fits(Plan(batch=1), rows)
    assert together.info.converged.tolist() == [True, True, False, True, True, True, True]
    assert together.info.steps[3] > 5000
    assert_allclose(together.info.objective, in_turn.info.objective, rtol=1e-7)
    assert_allclose(together.intercept, in_turn.intercept, rtol=1e-4, atol=1e-6)

    others = np.arange(7) != 2
    mended = fits(Plan(batch=3), np.nan_to_num(rows))
    assert_array_equal(mended.dual_coef[others], together.dual_coef[others])
