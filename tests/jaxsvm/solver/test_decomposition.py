"""The solver for large problems: each of its phases, seen at work and checked in float64."""

import numpy as np
import pytest

import jaxsvm
from jaxsvm.backend import placement
from jaxsvm.kernels import RBF
from jaxsvm.solver import drivers as host
from jaxsvm.solver.decomposition.state import Counters, Phase, State
from jaxsvm.testing import check_kkt
from tests.problems import clouds

ROWS = 5000  # enough for rows to be admitted gradually and set aside
X, y = clouds(ROWS)


@pytest.fixture
def states(monkeypatch):
    """Every state that the driver sees. Tiny budgets make it see each step."""
    seen = []

    def spied(run):
        def spy(*args, **settings):
            result = run(*args, **settings)
            first = result[0] if type(result) is tuple else result
            if isinstance(first, State):
                seen.append(first)
            return result

        return spy

    for name in ("run", "run_light"):
        monkeypatch.setattr(placement.OneDevice, name, spied(getattr(placement.OneDevice, name)))
    monkeypatch.setattr(host.Pace, "begin", lambda _: 1.0)
    return seen


def tallies(states):
    return [Counters(*np.asarray(state.scalars)) for state in states]


def test_rows_are_set_aside_and_pauses_change_nothing(states, monkeypatch):
    paused = jaxsvm.fit_svc(RBF(0.5), X, y)
    assert min(int(state.n_active) for state in states if state.n_active) < ROWS / 5
    check_kkt(paused, X, y)
    monkeypatch.undo()
    np.testing.assert_array_equal(jaxsvm.fit_svc(RBF(0.5), X, y).dual_coef, paused.dual_coef)


def test_compiled_bookkeeping_reaches_the_optimum_that_numpys_does(monkeypatch):
    by_numpy = jaxsvm.fit_svc(RBF(0.5), X, y)
    monkeypatch.setattr(host, "_MANY_PROBLEMS", 0)
    compiled = jaxsvm.fit_svc(RBF(0.5), X, y)
    check_kkt(compiled, X, y)
    assert compiled.info.objective == pytest.approx(by_numpy.info.objective, rel=1e-6)
    assert compiled.info.iterations == pytest.approx(by_numpy.info.iterations, rel=0.3)


def test_a_fit_compiles_each_of_its_two_programs_once(compilations):
    jaxsvm.fit_svc(RBF(0.5), *clouds(2100, features=7))
    assert sorted(compilations) == ["jit(_advance)", "jit(exact_scores)"]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_steps_hold_targets_of_any_size(scale):
    settings = {"C": scale, "epsilon": 0.1 * scale, "tol": 1e-3 * scale}
    scaled = jaxsvm.fit_svr(RBF(0.5), X[:1000], scale * X[:1000, 0], **settings)
    plain = jaxsvm.fit_svr(RBF(0.5), X[:1000], X[:1000, 0])
    assert scaled.info.converged
    expected = jaxsvm.predict(plain, X[:9])
    np.testing.assert_allclose(jaxsvm.predict(scaled, X[:9]) / scale, expected, atol=5e-3)


def test_admm_takes_over_when_smo_crawls(states):
    model = jaxsvm.fit_svc(RBF(0.5), X, y, C=300.0)
    assert Phase.ADMM in {counters.phase for counters in tallies(states)}
    check_kkt(model, X, y, C=300.0)


def test_refinement_reaches_a_tolerance_far_below_float32(states):
    model = jaxsvm.fit_svc(RBF(0.5), X, y, tol=1e-9)
    assert tallies(states)[-1].refinements > 0
    check_kkt(model, X, y, tol=1e-9)


def test_a_distant_row_makes_the_solver_give_up_float32(states):
    far = np.vstack([X[:-1], [3000.0, 0, 0]])
    model = jaxsvm.fit_svc(RBF(0.5), far, y)
    assert Phase.RESTART in {counters.phase for counters in tallies(states)}
    check_kkt(model, far, y)


@pytest.mark.parametrize("seed", range(3))
def test_a_hard_margin_between_rows_that_float32_cannot_tell_apart(seed):
    near, labels = clouds(ROWS, seed, distance=5)
    near[1] = near[0] + 1e-4
    check_kkt(jaxsvm.fit_svc(RBF(0.5), near, labels, C=np.inf), near, labels, C=np.inf)
    near[1] = near[0]
    with pytest.raises(ValueError, match="cannot separate"):
        jaxsvm.fit_svc(RBF(0.5), near, labels, C=np.inf)


def test_repeated_rows_whose_rounding_errors_add_up():
    levels = np.round(X)
    check_kkt(jaxsvm.fit_svc(RBF(0.5), levels, y, C=30.0), levels, y, C=30.0)


def test_certification_sees_errors_that_no_bound_foretold(monkeypatch):
    init, noise = host.planning.init, np.random.default_rng(0).normal(size=5120)

    def spoiled(*given):
        state = init(*given)
        return state._replace(scores=state.scores + 0.05 * noise)

    monkeypatch.setattr(host.planning, "init", spoiled)
    check_kkt(jaxsvm.fit_svc(RBF(0.5), X, y), X, y)


def test_class_pairs_do_not_see_each_others_cached_rows(states):
    wide, _ = clouds(900, features=200)
    labels = np.digitize(wide[:, 0], [-0.5, 0.5])
    model = jaxsvm.fit_svc(RBF(), wide, labels, memory_budget=2**23)
    assert any(state.cache is not None for state in states)
    check_kkt(model, wide, labels)
