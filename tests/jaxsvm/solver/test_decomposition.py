"""The solver for large problems: each of its phases, seen at work and checked in float64."""

import functools

import numpy as np
import pytest

import jaxsvm
from jaxsvm import Plan
from jaxsvm.backend import placement
from jaxsvm.kernels import RBF
from jaxsvm.solver import decomposition, drivers
from jaxsvm.solver.decomposition.state import Counters, Phase
from jaxsvm.testing import check_kkt
from tests.problems import clouds

ROWS = 5000  # enough for rows to be set aside
X, y = clouds(ROWS)


@pytest.fixture(params=["numpy", "xla"])
def fit_svc(request):
    return functools.partial(jaxsvm.fit_svc, plan=Plan("decomposition", request.param))


@pytest.fixture
def states(monkeypatch):
    """Every state that the driver sees. Tiny budgets make it see each step."""
    seen = []

    def spied(run):
        def spy(*args, **settings):
            result = run(*args, **settings)
            if args[1] is drivers._advance:
                seen.append(result[0]._replace(cache=result[1]))
            return result

        return spy

    for kind in (placement.InPlace, placement.OneDevice):
        monkeypatch.setattr(kind, "run", spied(kind.run))
    monkeypatch.setattr(drivers.Pace, "begin", lambda _: 1.0)
    return seen


def counters_of(states):
    return [Counters(*np.asarray(state.scalars)) for state in states]


def test_rows_are_set_aside_and_pauses_change_nothing(states, monkeypatch, fit_svc):
    paused = fit_svc(RBF(0.5), X, y)
    assert min(int(state.n_active) for state in states if state.n_active) < ROWS / 5
    check_kkt(paused, X, y)
    monkeypatch.undo()
    np.testing.assert_array_equal(fit_svc(RBF(0.5), X, y).dual_coef, paused.dual_coef)


def test_both_engines_take_about_the_same_steps_to_the_optimum():
    by_numpy, compiled = (jaxsvm.fit_svc(RBF(0.5), X, y, compile=flag) for flag in (False, True))
    assert compiled.info.objective == pytest.approx(by_numpy.info.objective, rel=1e-6)
    assert compiled.info.iterations == pytest.approx(by_numpy.info.iterations, rel=0.4)


def test_other_numbers_of_rows_and_other_parameters_share_a_fits_programs(compilations):
    jaxsvm.fit_svc(RBF(0.5), X, y, compile=True)
    compilations.clear()
    jaxsvm.fit_svc(RBF(0.4), X[:4700], y[:4700], C=2, tol=2e-3, compile=True)
    assert compilations == []


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("algorithm", ["batched", "decomposition"])
def test_float32_steps_hold_targets_of_any_size(scale, algorithm):
    settings = {"C": scale, "epsilon": 0.1 * scale, "tol": 1e-3 * scale, "plan": Plan(algorithm)}
    scaled = jaxsvm.fit_svr(RBF(0.5), X[:1000], scale * X[:1000, 0], **settings)
    plain = jaxsvm.fit_svr(RBF(0.5), X[:1000], X[:1000, 0])
    assert scaled.info.converged
    expected = jaxsvm.predict(plain, X[:9])
    np.testing.assert_allclose(jaxsvm.predict(scaled, X[:9]) / scale, expected, atol=5e-3)


def test_admm_takes_over_when_smo_crawls(states, fit_svc):
    model = fit_svc(RBF(0.5), X, y, C=300.0)
    assert Phase.ADMM in {counters.phase for counters in counters_of(states)}
    check_kkt(model, X, y, C=300.0)


def test_refinement_reaches_a_tolerance_far_below_float32(states, fit_svc):
    model = fit_svc(RBF(0.5), X, y, tol=1e-9)
    assert max(counters.refinements for counters in counters_of(states)) > 0
    check_kkt(model, X, y, tol=1e-9)


def test_a_distant_row_makes_the_solver_give_up_float32(states, fit_svc):
    far = np.vstack([X[:-1], [3000.0, 0, 0]])
    model = fit_svc(RBF(0.5), far, y)
    assert Phase.NEEDS_FLOAT64 in {counters.phase for counters in counters_of(states)}
    check_kkt(model, far, y)


@pytest.mark.parametrize("seed", range(3))
def test_a_hard_margin_between_rows_that_float32_cannot_tell_apart(seed, fit_svc):
    near, labels = clouds(ROWS, seed, distance=5)
    near[1] = near[0] + 1e-4
    check_kkt(fit_svc(RBF(0.5), near, labels, C=np.inf), near, labels, C=np.inf)
    near[1] = near[0]
    with pytest.raises(ValueError, match="cannot separate"):
        fit_svc(RBF(0.5), near, labels, C=np.inf)


def test_repeated_rows_whose_rounding_errors_add_up(fit_svc):
    levels = np.round(X)
    check_kkt(fit_svc(RBF(0.5), levels, y, C=30.0), levels, y, C=30.0)


def test_certification_sees_errors_that_no_bound_foretold(monkeypatch):
    init, noise = decomposition.init, np.random.default_rng(0).normal(size=ROWS)

    def spoiled(*given):
        state = init(*given)
        return state._replace(scores=state.scores + 0.05 * noise)

    monkeypatch.setattr(decomposition, "init", spoiled)
    check_kkt(jaxsvm.fit_svc(RBF(0.5), X, y), X, y)


def test_class_pairs_do_not_see_each_others_cached_rows(states, fit_svc):
    wide, _ = clouds(900, features=200)
    labels = np.digitize(wide[:, 0], [-0.5, 0.5])
    model = fit_svc(RBF(), wide, labels, memory_budget=2**23)
    assert any(state.cache is not None for state in states)
    check_kkt(model, wide, labels)
