"""Make sure of convergence in float64, without recomputing every score.

Each score has a bound on its rounding error: a statistical one from the changes that went into it,
raised to twice any error that is actually seen. Only scores that could break the tolerance
within their bound are recomputed, and always at least one batch. If the corrected scores fail, the
solver goes on from them, which is iterative refinement.
"""

import functools

import numpy as np

from jaxsvm.backend.arrays import row_sums, set_entries, take, top
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array
from jaxsvm.kernels.distances import Method
from jaxsvm.solver.decomposition.state import Phase, State
from jaxsvm.solver.problem import Problem
from jaxsvm.solver.qp import halves, interval_ends, snap, violations
from jaxsvm.solver.result import ALLOWANCE, Solution, harmless_move, summarise
from jaxsvm.status import Status

_BATCH = 128  # scores that are recomputed at a time, and enough to sample their errors
_OBJECTIVE_SHARE = 0.04  # of a support vector's error bound, that counts against the tolerance
_RUNAWAY = 2.0**42  # coefficients this many times the tolerance have lost it to rounding


def exact_scores(problem: Problem, state: State, rows: Array) -> Array:
    """The scores of some rows, from the data in float64.

    Distances come from differences, which share no error with the product form. Where those would
    take too long, that form stays wherever its worst case is within `geometry.tolerance`.
    """
    geometry = problem.data
    method = Method.DIFFERENCES if problem.plan.certify_by_differences else geometry.tolerance
    geometry = geometry.replace(stored=None, method=method)
    return geometry.scores_of(rows, state.order, state.n_active, row_sums(state.coef))


def certify(problem: Problem, state: State) -> State:
    """Recompute the batch of scores that is most at risk, and give a verdict if it is the last."""
    xp, geometry, qp, goal = namespace(state.coef), problem.data, problem.qp, problem.goal
    devices, counters = geometry.devices, state.counters
    inner_tol = goal.inner_tol * goal.unit(state.bias)
    risk = functools.reduce(xp.maximum, _risk(problem, state))
    rows = top(risk / inner_tol, min(_BATCH, geometry.size))[1]
    exact = exact_scores(problem, state, rows)
    error = abs(exact - take(state.scores, rows)) / take(geometry.magnification(), rows)
    state = state.update(
        scores=set_entries(state.scores, rows, exact),
        active=state.active & set_entries(xp.ones(geometry.size, bool), rows, False)[None],
        error_scale=xp.maximum(counters.error_scale, 2 * devices.reduce(maxima=[error])[1][0]),
    )

    ends = interval_ends(
        qp, state.coef, qp.neg_gradient(state.scores), _error_bound(problem, state)
    )
    risk, *ends = devices.reduce(maxima=[_risk(problem, state), *ends])[1]
    more = (risk > ALLOWANCE / 2 * inner_tol) & (counters.failure == 0)
    done = (xp.add(*halves(ends)).max() <= ALLOWANCE * inner_tol) | (counters.failure > 0)
    verdict = xp.where(done, Phase.DONE.value, Phase.PLAN.value)
    return state.update(
        phase=xp.where(more, Phase.CERTIFY.value, verdict),
        repeats=1,
        refinements=counters.refinements + ~(more | done),
        work=counters.work + 4.0 * _BATCH * devices.sum(state.n_active),
    )


def finish(problem: Problem, state: State) -> Solution:
    """The solution so far. It counts as converged only if it has been certified."""
    xp, qp, goal, counters = namespace(state.coef), problem.qp, problem.goal, state.counters
    coef = snap(qp, state.coef, harmless_move(goal, state.bias, counters.curvature))
    solution = summarise(
        qp,
        goal._replace(tol=xp.where(counters.phase == Phase.DONE.value, goal.tol, np.nan)),
        coef,
        state.scores,
        error_bound=_error_bound(problem, state),
        curvature=counters.curvature,
        steps=counters.steps,
        failure=xp.where(counters.failure > 0, counters.failure, Status.STALLED.value),
        devices=problem.data.devices,
    )
    if not problem.data.in_float32:
        return solution
    # Coefficients that ran away, along a direction that only float32 sees as flat, go back to 0.
    gives_up = counters.phase == Phase.NEEDS_FLOAT64.value
    size = problem.data.devices.reduce(maxima=[abs(state.coef)])[1][0]
    ran_away = gives_up & ~(size < _RUNAWAY * goal.inner_tol) & ~qp.total.any()
    info = solution.info.replace(duality_gap=xp.where(gives_up, np.inf, solution.info.duality_gap))
    return solution._replace(coef=xp.where(ran_away, 0, coef), info=info, needs_fallback=gives_up)


def _error_bound(problem: Problem, state: State) -> Array:
    bound = state.counters.error_scale * problem.data.magnification()[None]
    return namespace(bound).where(state.active, bound, 0)


def _risk(problem: Problem, state: State) -> Array:
    """The worst violation that each variable with an uncertain score could have."""
    xp, qp, error_bound = namespace(state.coef), problem.qp, _error_bound(problem, state)
    excess = qp.neg_gradient(state.scores) - qp.spread(state.bias)
    risk = violations(qp, state.coef, excess) + error_bound
    # The objective rests on every support vector's score, and a tight tol asks for its digits too.
    for_objective = _OBJECTIVE_SHARE * error_bound * problem.goal.inner_tol / problem.goal.tol
    risk = xp.where(state.coef != 0, xp.fmax(risk, for_objective), risk)
    return xp.where(state.active, risk, -np.inf)
