"""Make sure of convergence in float64, without recomputing every score.

Each score has a bound on its rounding error: a statistical one from the changes that went into it,
raised to twice any error that is actually seen. Only scores that could break the tolerance
within their bound are recomputed, and always at least one batch. If the corrected scores fail, the
solver goes on from them, which is iterative refinement.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.arrays import namespace, row_sums, set_at, take, top
from jaxsvm.distances import Method
from jaxsvm.solver.qp import halves, interval_ends, violations
from jaxsvm.solver.result import ALLOWANCE, Solution, summarise
from jaxsvm.solver.state import Phase, Problem, State
from jaxsvm.sparse import SparseRows
from jaxsvm.status import Status
from jaxsvm.tiles import weighted_sum

BATCH, _COLUMNS = 128, 256
_BLUR = 0.04


def exact_scores(problem: Problem, state: State, rows: Array) -> Array:
    """The scores of some rows, from the data in float64.

    Distances come from differences, so they share no error with the solver's product form. Sparse
    rows keep that form in columns where its worst case is within `geometry.tolerance`.
    """
    geometry = problem.geometry.replace(precise=True)
    if not isinstance(geometry.X, SparseRows):
        geometry = geometry.replace(tolerance=Method.DIFFERENCES)
    team, left, c = geometry.team, geometry.features(rows), row_sums(state.coef)

    def add_tile(tile: Array, total: Array) -> Array:
        places = tile * _COLUMNS + lax.iota(jnp.int32, _COLUMNS)
        columns = take(state.order, places)
        weights = jnp.where(places < state.n_active, take(c, columns), 0)
        right, weights = team.gather((geometry.features(columns), weights))
        return total + weighted_sum(geometry.between(left, right), weights)

    n_tiles = -(-team.max(state.n_active) // _COLUMNS)
    return lax.fori_loop(jnp.int32(0), n_tiles, add_tile, jnp.zeros(len(rows)))


def certify(problem: Problem, state: State, exact_scores: Callable = exact_scores) -> State:
    """Recompute the batch of scores that is most at risk, and give a verdict if it is the last."""
    xp = namespace(state.coef)
    geometry, qp, goal, _ = problem
    team, tally = geometry.team, state.tally
    aim = goal.aim * goal.unit(state.offset)
    risk = functools.reduce(xp.maximum, _risk(problem, state))
    rows = top(risk / aim, min(BATCH, geometry.size))[1]
    exact = exact_scores(problem, state, rows)
    error = xp.abs(exact - take(state.scores, rows)) / take(geometry.magnification(), rows)
    state = state.update(
        scores=set_at(state.scores, rows, exact),
        active=set_at(state.active, np.s_[:, rows], False),
        noise=xp.maximum(tally.noise, 2 * team.reduce(maxima=[error])[1][0]),
    )

    residual = qp.target - state.scores[None]
    ends = interval_ends(qp, state.coef, residual, _doubt(problem, state))
    risk, *ends = team.reduce(maxima=[_risk(problem, state), *ends])[1]
    more = (risk > ALLOWANCE / 2 * aim) & (tally.failure == 0)
    done = (xp.add(*halves(ends)).max() <= ALLOWANCE * aim) | (tally.failure > 0)
    verdict = xp.where(done, Phase.DONE.value, Phase.PLAN.value)
    return state.update(
        phase=xp.where(more, Phase.CERTIFY.value, verdict),
        repeats=1,
        refinements=tally.refinements + ~(more | done),
        work=tally.work + 4 * BATCH * team.sum(state.n_active),
    )


def finish(problem: Problem, state: State) -> Solution:
    """The solution so far. It counts as converged only if it has been certified."""
    xp = namespace(state.coef)
    tally = state.tally
    return summarise(
        problem.qp,
        problem.goal._replace(
            tol=xp.where(tally.phase == Phase.DONE.value, problem.goal.tol, np.nan)
        ),
        state.coef,
        state.scores,
        doubt=_doubt(problem, state),
        curvature=tally.curvature,
        steps=tally.steps,
        failure=xp.where(tally.failure > 0, tally.failure, Status.STALLED.value),
        team=problem.geometry.team,
    )


def _doubt(problem: Problem, state: State) -> Array:
    xp = namespace(state.coef)
    return xp.where(state.active, state.tally.noise * problem.geometry.magnification()[None], 0)


def _risk(problem: Problem, state: State) -> Array:
    """The worst violation that each variable still in doubt could have."""
    xp = namespace(state.coef)
    qp = problem.qp
    excess = qp.target - state.scores[None] - qp.spread(state.offset)
    doubt = _doubt(problem, state)
    risk = violations(qp, state.coef, excess) + doubt
    # The objective rests on every support vector's score, and a tight tol asks for its digits too.
    blur = _BLUR * doubt * problem.goal.aim / problem.goal.tol
    risk = xp.where(state.coef != 0, xp.fmax(risk, blur), risk)
    return xp.where(state.active, risk, -np.inf)
