"""Properties of fits on random data: they match the reference, and respect its symmetries."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
import reference
from jaxsvm.kernels import RBF, Linear
from jaxsvm.testing import check_kkt, overlapping_data, regression_data, separable_data
from tests.problems import (
    KERNELS,
    LARGE,
    PARAMETERS,
    SEMIDEFINITE,
    TASKS,
    clouds,
    fit,
    solve,
)
from tests.routes import COMPILED_ROUTES, fit_svc, one_route

pytestmark = [
    pytest.mark.usefixtures("route"),
    pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning"),
]

TOL = 1e-6
FEW, MANY = (4, 64), (257, 320)  # rows: each range shares its compiled code
seeds = st.integers(0, 1000)


def powers_of_ten(least, most):
    return st.floats(least, most).map(lambda exponent: 10**exponent)


def classes(rows):
    return st.one_of(overlapping_data(rows), separable_data(rows))


@st.composite
def problems(draw, task, rows):
    """X, y, a gamma that suits X, and the other arguments of the fit."""
    X, y = draw(regression_data(rows) if task.endswith("svr") else classes(rows))
    rng = np.random.default_rng(draw(seeds))
    weight = rng.uniform(0.2, 3, len(X)) if draw(st.booleans()) else np.ones(len(X))
    values = {"C": powers_of_ten(-2, 2), "nu": st.floats(0.05, 0.95), "epsilon": st.floats(0, 0.5)}
    arguments = {name: draw(values[name]) for name in PARAMETERS[task]}
    if task == "nu_svc":
        smaller = min(weight[y > 0].sum(), weight[y < 0].sum())
        arguments["nu"] = draw(st.floats(0.5, 0.99)) * 2 * smaller / weight.sum()
    return X, y, draw(powers_of_ten(-1, 0.5)) / X.var(), {**arguments, "sample_weight": weight}


def assert_agrees(model, gram, X, y, **arguments):
    expected = solve(model.task, gram(X, X), y, **arguments)
    assert model.info.objective == pytest.approx(expected.objective, rel=1e-5, abs=1e-9)
    assert -1e-9 <= model.info.duality_gap <= 1e-3 * abs(expected.objective) + 1e-6
    check_kkt(model, X, y, tol=TOL, gram_function=gram, **arguments)

    points = np.vstack([X, (X[1:] + X[:-1]) / 2])
    scores = gram(points, X) @ expected.coef + expected.intercept
    assert_allclose(jaxsvm.decision_function(model, points), scores, atol=1e-3)
    if not model.task.endswith("svr"):
        clear = abs(scores) > 1e-3
        assert_array_equal(jaxsvm.predict(model, points)[clear], np.sign(scores[clear]))


def fit_and_compare(task, name, problem):
    X, y, gamma, arguments = problem
    kernel, gram = KERNELS[name](gamma)
    if task == "nu_svc" and name == "linear":  # overlapping classes may leave no margin
        assume(_has_margin(gram(X, X), y, arguments))
    assert_agrees(fit(task, kernel, X, y, tol=TOL, **arguments), gram, X, y, **arguments)


def _has_margin(K, y, arguments):
    try:
        return abs(solve("nu_svc", K, y, **arguments).coef).max() < 1e4
    except ValueError:
        return False


@pytest.mark.parametrize("name", [name for name in SEMIDEFINITE if name != "custom"])
@given(problem=problems("svc", FEW))
def test_each_kernel_agrees_with_the_reference(name, problem):
    fit_and_compare("svc", name, problem)


@pytest.mark.parametrize("name", ["rbf", "linear"])
@pytest.mark.parametrize("task", TASKS[1:])
@given(data=st.data())
def test_each_formulation_agrees_with_the_reference(task, name, data):
    fit_and_compare(task, name, data.draw(problems(task, FEW)))


@pytest.mark.parametrize("route", ["compiled"], indirect=True)
@pytest.mark.parametrize("rows", [FEW, MANY], ids=["few", "many"])
@settings(max_examples=max(4, settings().max_examples // 10))
@given(data=st.data())
def test_a_kernel_of_the_users_own_agrees(rows, data):
    fit_and_compare("svc", "custom", data.draw(problems("svc", rows)))


@pytest.mark.parametrize(("task", "name"), [*((task, "rbf") for task in TASKS), ("svc", "linear")])
@settings(max_examples=max(4, settings().max_examples // 10))
@given(data=st.data())
def test_problems_larger_than_the_working_set_agree(task, name, data):
    fit_and_compare(task, name, data.draw(problems(task, MANY)))


@one_route
@pytest.mark.parametrize("engine", ["numpy", "xla"])
@settings(max_examples=3)
@given(separable_data(LARGE, features=192), powers_of_ten(0, 2))
def test_problems_larger_than_the_cache_agree(engine, data, C):
    X, y = data
    kernel, gram = KERNELS["rbf"](1 / X.var() / X.shape[1])
    options = {"memory_budget": 500_000, "plan": jaxsvm.Plan(engine=engine)}
    model = fit_svc(kernel, X, y, C=C, tol=TOL, **options)
    assert 0 < jaxsvm.plan_fit(kernel, X, y, **options).cache_rows < len(model.support)
    assert_agrees(model, gram, X, y, C=C)


@pytest.mark.parametrize("rows", [FEW, MANY], ids=["few", "many"])
@settings(max_examples=5)
@given(data=st.data())
def test_the_hard_margin_dual_agrees_with_the_primal(rows, data):
    X, y = data.draw(separable_data(rows))
    plane = reference.solve_hard_margin(X, y)
    model = fit_svc(Linear(), X, y, C=np.inf, tol=TOL)
    assert_allclose(model.weights, plane.weights, atol=1e-4 * abs(plane.weights).max())
    assert model.intercept == pytest.approx(plane.intercept, abs=1e-4)
    assert model.info.objective == pytest.approx(plane.objective, rel=1e-5)


@pytest.mark.parametrize("route", ["default", "compiled"], indirect=True)  # with extra accuracy
@given(classes(FEW), powers_of_ten(-2, 2))
def test_the_soft_margin_primal_is_the_dual_plus_the_gap(data, C):
    X, y = data
    model = fit_svc(Linear(), X, y, C=C)
    hinge = np.maximum(0, 1 - y * jaxsvm.decision_function(model, X)).sum()
    primal = model.weights @ model.weights / 2 + C * hinge
    assert primal == pytest.approx(model.info.objective + model.info.duality_gap, rel=1e-7)
    assert primal == pytest.approx(model.info.objective, rel=1e-4)


@pytest.mark.parametrize("rows", [FEW, MANY], ids=["few", "many"])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_scores_respect_permutation_label_flips_and_translation(rows, data):
    X, y, gamma, arguments = data.draw(problems("svc", rows))
    rng = np.random.default_rng(data.draw(seeds))
    order, shift = rng.permutation(len(X)), 1e3 * rng.normal(size=X.shape[1])

    def scores(rows=slice(None), sign=1, shift=0):
        given = (X + shift)[rows], sign * y[rows], arguments["C"], arguments["sample_weight"][rows]
        return sign * jaxsvm.decision_function(fit_svc(RBF(gamma), *given, TOL), X + shift)

    for changed in (scores(rows=order), scores(sign=-1), scores(shift=shift)):
        assert_allclose(changed, scores(), atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_the_default_tolerance_is_honest_on_large_problems(task, data):
    X, y, gamma, arguments = data.draw(problems(task, MANY))
    kernel, gram = KERNELS["rbf"](gamma)
    check_kkt(fit(task, kernel, X, y, **arguments), X, y, gram_function=gram, **arguments)


@one_route
def test_agreement_fails_with_a_broken_intercept_or_kernel():
    class Broken(RBF):
        def profile(self, squared):
            return super().profile(1.01 * squared)

    (X, y), (kernel, gram) = clouds(), KERNELS["rbf"](0.5)
    model = fit_svc(kernel, X, y, tol=TOL)
    assert_agrees(model, gram, X, y)
    for broken in (
        model.replace(intercept=model.intercept + 1e-4),
        fit_svc(Broken(0.5), X, y, tol=TOL),
    ):
        with pytest.raises(AssertionError):
            assert_agrees(broken, gram, X, y)


@pytest.mark.parametrize("route", COMPILED_ROUTES, indirect=True)
@pytest.mark.parametrize(("task", "name"), [("svc", "linear"), ("nu_svr", "rbf")])
@settings(max_examples=4)
@given(data=st.data())
def test_every_algorithm_agrees_when_it_is_compiled(task, name, data):
    fit_and_compare(task, name, data.draw(problems(task, MANY)))
