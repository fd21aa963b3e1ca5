"""Between epochs: what the solver does next, and on which variables."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.arrays import lots, marked_first, namespace, row_sums
from jaxsvm.solver.qp import offsets, violations
from jaxsvm.solver.state import Phase, Problem, State, Tally
from jaxsvm.status import Status

_RAMP = 3  # a cold start admits 1/8, 1/4 and 1/2 of the rows before all of them
_RAMP_ROWS = 4096
_EARLY_SHRINK, _EPOCH_SHRINK = 0.3, 0.15
_ADMM_TRIES, _NEWTON_TRIES, _EPOCHS = 6, 16, 2000  # tries count until the gap halves
_FLOAT32_REFINEMENTS, _REFINEMENTS = 4, 10
_FLOAT32_MAGNIFICATION = 4e4
_PATIENCE, _PER_FREE = 24_000, 24  # SMO steps that ADMM waits for


def init(problem: Problem, coef: Array, known: Array, scores: Array, warm: Any) -> State:
    """The state at the feasible point `coef`, given `scores` = K @ `known`, which may both be 0."""
    geometry, xp = problem.geometry, namespace(coef, known, scores, warm)
    size, team = geometry.size, geometry.team
    rows, pending = size * team.size, row_sums(coef) - known
    # A cached block is gathered from all over memory, and costs more than a computed one.
    working_set = 256 if rows <= 2048 or geometry.cached else 512 if rows <= 5120 else 1024
    tally = Tally._make([0] * len(Tally._fields))._replace(
        phase=xp.where(team.max(abs(pending).max()) == 0, Phase.PLAN.value, Phase.WORK.value),
        epoch=xp.where(warm, 1, -_RAMP if geometry.shrinks and rows >= _RAMP_ROWS else 0),
        epoch_gap=np.inf,
        travel=team.sum((4 * known * known + pending * pending).sum()),
        curvature=geometry.in_float32,
    )
    return State(
        coef=coef,
        scores=scores,
        pending=pending,
        planned_scores=xp.zeros(size),
        active=xp.ones(coef.shape, bool),
        order=xp.arange(size, dtype=np.int32),
        n_active=xp.zeros((), np.int32),
        kept=xp.full(2 * max(1, working_set // 8 // team.size), coef.size, np.int32),
        offset=xp.zeros(len(problem.qp.total)),
        scalars=xp.array(tally, float),
        cache=None,
    )


def restart(problem: Problem, state: State) -> State:
    """Forget the float32 scores, so that they are computed again in float64.

    Coefficients that ran away, along a direction that only float32 sees as flat, go back to 0.
    """
    size = problem.geometry.team.reduce(maxima=[jnp.abs(state.coef)])[1][0]
    kept = (2.0**-42 * size < problem.goal.aim) | problem.qp.total.any()
    return state.update(
        coef=jnp.where(kept, state.coef, 0),
        scores=jnp.zeros_like(state.scores),
        planned_scores=jnp.zeros_like(state.scores),
        pending=jnp.where(kept, row_sums(state.coef), 0),
        travel=jnp.where(kept, state.tally.travel, 0),
        n_active=jnp.int32(0),
        phase=Phase.WORK.value,
        epoch_gap=jnp.inf,
        failure=0,
        noise=0,
        curvature=0,
    )


def plan(problem: Problem, state: State) -> State:
    """With all scores up to date, choose the next phase and the variables that it works on."""
    xp = namespace(state.coef)
    geometry, qp, goal, _ = problem
    tally, residual = state.tally, qp.target - state.scores[None]
    offset, gap = offsets(qp, state.coef, residual, geometry.team)
    unit = goal.unit(offset)
    drift = xp.where(state.active, (state.scores - state.planned_scores)[None], 0)
    magnification = xp.broadcast_to(geometry.magnification(), drift.shape)
    (count, total, squares, n_free), (magnification,) = geometry.team.reduce(
        [state.active, drift, drift * drift, qp.free(state.coef)], [magnification]
    )

    # ADMM pays once SMO spends many steps on each free variable, and as long as a factorisation.
    size = 1.15 * n_free + 64
    patience = xp.maximum(_PER_FREE * n_free, _PATIENCE + size**3 / 4e5)
    crawls = (tally.repeats > patience) | ((tally.newtons > 0) & (gap > 1.5 * goal.aim * unit))
    newton = crawls & (tally.repeats > 0) & (tally.epoch > 0) & (size <= problem.newton_limit)
    halved = (tally.newtons == 0) | (gap < tally.best_gap / 2)
    tries = xp.where(halved, 0, tally.tries)
    interior = newton & (tries >= _ADMM_TRIES)

    failure = _failure(problem, tally._replace(tries=tries), xp.isfinite(squares) & ~xp.isnan(gap))
    if not geometry.in_float32:
        failure = xp.where(_diverged(problem, state), Status.NOT_SEPARABLE.value, failure)
    noise = 4 * geometry.epsilon * tally.curvature * xp.sqrt(tally.travel)
    # Correct the scores before a costly step chases their rounding error.
    blurred = newton & (tally.refinements == 0) & (gap < 50 * noise)
    finished = (failure > 0) | (gap <= goal.aim * unit) | blurred
    phase = xp.where(newton, Phase.ADMM.value, Phase.WORK.value)
    phase = xp.where(interior, Phase.INTERIOR.value, phase)
    phase = xp.where(finished, Phase.CERTIFY.value, phase)
    if geometry.in_float32:
        too_coarse = (
            (~finished & (interior | (noise > 0.05 * xp.maximum(unit, gap))))
            | (failure == Status.OVERFLOW.value)
            | (tally.refinements >= _FLOAT32_REFINEMENTS)
            | ~(magnification < _FLOAT32_MAGNIFICATION)
        )
        phase = xp.where(too_coarse, Phase.RESTART.value, phase)

    # A variable stays in play if scores that move half as far as last time could free it.
    drift = xp.sqrt(xp.maximum(squares / count - (total / count) ** 2, 0))
    active = violations(qp, state.coef, residual - qp.spread(offset)) >= -xp.fmin(gap, drift) / 2
    active &= (lots(geometry.size, 0 * tally.epoch) < xp.exp2(tally.epoch))[None]
    active |= finished | (not geometry.shrinks)
    listed = xp.where(finished, row_sums(state.coef) != 0, row_sums(active))
    order, n_active = marked_first(listed)
    # The more rows are set aside, the more their catching up costs, so the longer the epoch.
    share = geometry.team.sum(n_active) / (geometry.size * geometry.team.size)
    shrink = xp.minimum(_EPOCH_SHRINK, share / 4) if geometry.shrinks else 0
    shrink = xp.where(tally.epoch <= 0, _EARLY_SHRINK, shrink)
    return state.update(
        planned_scores=state.scores,
        active=active,
        order=order,
        n_active=n_active,
        offset=offset,
        phase=phase,
        failure=failure,
        epoch=tally.epoch + 1,
        gap=gap,
        epoch_gap=xp.maximum(0.9 * goal.aim * unit, shrink * gap),
        repeats=0,
        patience=xp.where(tally.newtons > 0, 4 * size, patience),
        tries=tries,
        best_gap=xp.where(halved, gap, tally.best_gap),
        newton_size=size + 128 * tries,
        noise=xp.maximum(tally.noise, noise),
    )


def _diverged(problem: Problem, state: State) -> Array:
    """Whether unbounded coefficients would gain from growing, though their rounding error already
    rivals the targets. The interior-point method takes the same as proof that no margin exists.
    """
    xp, qp = namespace(state.coef), problem.qp
    (gain,), (size, target) = problem.geometry.team.reduce(
        [state.coef * (qp.target / 2 - state.scores[None])],
        [xp.where(xp.isinf(qp.upper - qp.lower), abs(state.coef), 0), abs(qp.target)],
    )
    return (gain > 0) & (2.0**-52 * size * state.tally.curvature > 0.01 * target)


def _failure(problem: Problem, tally: Tally, finite: Array) -> Array:
    xp = namespace(finite)
    stalled = (tally.tries >= _NEWTON_TRIES) | (tally.refinements >= _REFINEMENTS)
    stalled |= tally.epoch >= _EPOCHS
    failure = xp.where(stalled, Status.STALLED.value, 0)
    exhausted = tally.steps >= problem.goal.max_steps
    failure = xp.where(exhausted, Status.ITERATION_LIMIT.value, failure)
    failure = xp.where(finite, failure, Status.OVERFLOW.value)
    return xp.where(tally.failure > 0, tally.failure, failure)
