"""Two-level SMO with shrinking: the everyday phases of the solver for large problems.

An epoch sets aside the variables that are firmly at a bound, and improves the rest in rounds. A
round solves a working set on its Gram block, and updates the active scores for the variables that
moved. The rows set aside then catch up once, with the net change of the whole epoch.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.arrays import marked_first, take
from jaxsvm.solver import smo
from jaxsvm.solver.qp import QP, midpoint, offset_interval, offsets, violations
from jaxsvm.solver.state import Phase, Problem, State, Tally, move, working_set
from jaxsvm.status import Status

_RAMP = 3  # a cold start admits 1/8, 1/4 and 1/2 of the rows before all of them
_RAMP_ROWS = 4096
_ROUND_SHRINK, _EARLY_SHRINK, _EPOCH_SHRINK = 0.2, 0.3, 0.15
_ADMM_TRIES, _NEWTON_TRIES = 10, 24
_FLOAT32_REFINEMENTS, _REFINEMENTS = 4, 10
_FLOAT32_MAGNIFICATION = 4e4
_STEP_WORK = 4000  # kernel entries that take as long as one SMO step


def init(
    problem: Problem, coef: Array, known: Array, scores: Array, warm: Any, cached: bool
) -> State:
    """The state at the feasible point `coef`, given `scores` = K @ `known`, which may both be 0."""
    geometry = problem.geometry
    size, team = geometry.size, geometry.team
    rows = size * team.size
    quarter_set = max(2, (32 if rows <= 2048 else 64 if rows < 8192 else 128) // team.size)
    pending = coef.sum(0) - known
    zero = jnp.zeros(())
    state = State(
        coef=coef,
        scores=scores,
        pending=pending,
        planned_scores=jnp.zeros(size),
        active=jnp.ones(coef.shape, bool),
        order=lax.iota(jnp.int32, size),
        n_active=jnp.int32(0),
        kept=jnp.full(quarter_set, coef.size, jnp.int32),
        offset=jnp.zeros(len(problem.qp.total)),
        tally=Tally(*[zero] * len(Tally._fields)),
        cache=None,
    )
    return state.update(
        epoch=jnp.where(warm, 1, -_RAMP if not cached and rows >= _RAMP_ROWS else 0),
        travel=team.sum((4 * known * known + pending * pending).sum()),
    )


def price(problem: Problem, state: State) -> State:
    """Show one batch of the pending changes to the rows that were set aside."""
    geometry = problem.geometry
    batch = min(geometry.size, 4 * len(state.kept))
    index = lax.top_k((state.pending != 0).astype(jnp.float32), batch)[1]
    span = state.order, state.n_active, geometry.count
    scores, cache = geometry.add_columns(
        state.scores, state.cache, span, index, take(state.pending, index)
    )
    pending = state.pending.at[index].set(0)
    more = geometry.team.max((pending != 0).any().astype(float)) > 0
    return state.update(
        scores=scores,
        cache=cache,
        pending=pending,
        phase=jnp.where(more, Phase.PRICE.value, Phase.PLAN.value),
        work=state.tally.work + batch * geometry.size,
    )


def plan(problem: Problem, state: State) -> State:
    """With all scores up to date, choose the next phase and the variables that it works on."""
    geometry, qp, goal, _ = problem
    team, tally = geometry.team, state.tally
    residual = qp.target - state.scores[None]
    offset, gap = offsets(qp, state.coef, residual, team)
    unit = goal.unit(offset)

    was_active = state.active.any(0)
    drift = jnp.where(was_active, state.scores - state.planned_scores, 0)
    terms = [was_active, drift, drift * drift, qp.free(state.coef).sum(0)]
    count, total, squares, n_free = team.sum(jnp.stack(terms).sum(1))
    drift = jnp.sqrt(jnp.maximum(squares / count - (total / count) ** 2, 0))

    # A variable stays in play if scores that move as they did last time could free it.
    reach = 0.5 * jnp.fmin(gap, drift)
    admitted = _uniform(geometry.size, jnp.zeros(())) < 2.0**tally.epoch
    active = admitted[None] & (violations(qp, state.coef, residual - qp.spread(offset)) >= -reach)
    cached = state.cache is not None and not geometry.precise
    if cached:
        active = jnp.ones_like(active)

    # ADMM pays once SMO spends many steps on each free variable, and enough to cover a factorisation.
    size = 1.25 * n_free + 64
    patience = jnp.maximum(12 * n_free, 6000 + size**3 / 4e5)
    crawls = (tally.repeats > patience) | ((tally.newtons > 0) & (gap > 4 * goal.aim * unit))
    newton = crawls & (tally.repeats > 0) & (tally.epoch > 0) & (size <= problem.newton_limit)
    interior = newton & (tally.newtons >= _ADMM_TRIES)

    stalled = (tally.newtons >= _NEWTON_TRIES) | (tally.refinements >= _REFINEMENTS)
    failure = jnp.where(stalled, Status.STALLED.value, 0)
    failure = jnp.where(tally.steps >= goal.max_steps, Status.ITERATION_LIMIT.value, failure)
    failure = jnp.where(jnp.isfinite(squares), failure, Status.OVERFLOW.value)
    failure = jnp.where(tally.failure > 0, tally.failure, failure)
    finished = (failure > 0) | (gap <= goal.aim * unit)
    phase = jnp.where(newton, Phase.ADMM.value, Phase.ROUNDS.value)
    phase = jnp.where(interior, Phase.INTERIOR.value, phase)
    phase = jnp.where(finished, Phase.CERTIFY.value, phase)
    order, n_active = marked_first(jnp.where(finished, state.coef.sum(0) != 0, active.any(0)))
    shrink = jnp.where(tally.epoch <= 0, _EARLY_SHRINK, _EPOCH_SHRINK)
    planned = state.update(
        planned_scores=state.scores,
        active=active | finished,
        order=order,
        n_active=n_active,
        offset=offset,
        phase=phase,
        failure=failure,
        epoch=tally.epoch + 1,
        gap=gap,
        epoch_gap=jnp.maximum(0.9 * goal.aim * unit, shrink * gap),
        repeats=0,
        patience=patience,
        newton_size=jnp.where(interior, jnp.maximum(2 * n_free, 1024), size),
        noise=jnp.maximum(
            tally.noise,
            4
            * geometry.epsilon
            * jnp.maximum(tally.curvature, geometry.in_float32)
            * tally.travel**0.5,
        ),
    )
    if not geometry.in_float32:
        return planned
    too_coarse = (
        interior
        | (failure == Status.OVERFLOW.value)
        | (~finished & (planned.tally.noise > 0.05 * jnp.maximum(unit, gap)))
        | (tally.refinements >= _FLOAT32_REFINEMENTS)
        | (team.max(geometry.magnification().max()) > _FLOAT32_MAGNIFICATION)
    )
    return _restart_in_float64(planned, too_coarse)


def _restart_in_float64(state: State, wanted: Array) -> State:
    """If `wanted`, forget the scores, so that pricing computes them again."""
    c, tally = state.coef.sum(0), state.tally
    return state.update(
        scores=jnp.where(wanted, 0, state.scores),
        pending=jnp.where(wanted, c, 0),
        n_active=jnp.where(wanted, 0, state.n_active),
        precise=wanted,
        phase=jnp.where(wanted, Phase.PRICE.value, tally.phase),
        failure=jnp.where(wanted, 0, tally.failure),
        noise=jnp.where(wanted, 0, tally.noise),
    )


def one_round(problem: Problem, state: State) -> State:
    """Solve one working set, and update the active scores."""
    geometry, qp, goal, _ = problem
    team, tally = geometry.team, state.tally
    chosen = _choose(problem, state)
    K, block, old, residual = working_set(problem, state, chosen)
    limit = jnp.minimum(4 * old.size, goal.max_steps - tally.steps)
    aim = 0.5 * goal.aim * goal.unit(state.offset)
    new, steps = smo.improve(K, block, old, residual, aim, _ROUND_SHRINK, limit)

    moved = move(problem, state, chosen, old, new)
    span = state.order, 0, state.n_active
    scores, cache = geometry.add_columns(
        state.scores, state.cache, span, chosen % geometry.size, team.own((new - old)[0])
    )
    if cache is not None and not geometry.precise:
        moved = moved._replace(pending=state.pending)  # cached rows reach every score at once

    residual = qp.target - scores[None]
    least, greatest = offset_interval(_only(qp, moved), moved.coef, residual, team)
    gap = (least - greatest).max()
    repeats = tally.repeats + jnp.maximum(steps - ((new != old) & ~block.free(old)).sum(), 1)
    curvature = jnp.maximum(tally.curvature, jnp.abs(jnp.diagonal(K)).max())
    failure = jnp.where(jnp.isfinite(curvature) | geometry.in_float32, 0, Status.OVERFLOW.value)
    goes_on = (gap > tally.epoch_gap) & (repeats <= tally.patience) & (failure == 0)
    goes_on &= tally.steps + steps < goal.max_steps

    # Free variables that have just moved are the likeliest to move again.
    priority = team.own((2 * block.free(new) + (new != old))[0]).astype(jnp.float32)
    return moved.update(
        scores=scores,
        cache=cache,
        kept=chosen[lax.top_k(priority, len(state.kept))[1]],
        offset=midpoint(least, greatest),
        phase=jnp.where(goes_on, Phase.ROUNDS.value, Phase.PRICE.value),
        failure=failure,
        gap=gap,
        steps=tally.steps + steps,
        repeats=repeats,
        curvature=curvature,
        work=tally.work + _STEP_WORK * steps + old.size * team.max(state.n_active),
    )


def _only(qp: QP, state: State) -> QP:
    """The QP with every variable that is set aside held where it is."""
    lower, upper = (jnp.where(state.active, bound, state.coef) for bound in (qp.lower, qp.upper))
    return qp._replace(lower=lower, upper=upper)


def _choose(problem: Problem, state: State) -> Array:
    """The next working set: those kept, and as many that want to rise as want to fall."""
    qp, tally, none = problem.qp, state.tally, state.coef.size
    excess = qp.target - state.scores[None] - qp.spread(state.offset)
    rises = (state.coef < qp.upper) & ((excess > 0) | (state.coef <= qp.lower))
    urge = jnp.where(state.active, violations(qp, state.coef, excess), -jnp.inf) / tally.gap

    # The worst violators cluster, and fixing only them makes the scores swing. At first, a random
    # sample of all violators moves far fewer variables in vain.
    lots = 2 + _uniform(none, tally.steps).reshape(urge.shape)
    urge = jnp.where((tally.epoch <= 1) & (urge > 0.005), lots, urge).astype(jnp.float32)
    urge = urge.ravel().at[state.kept].set(-jnp.inf, mode="drop")
    sides = jnp.where(jnp.stack([rises.ravel(), ~rises.ravel()]), urge[None], -jnp.inf)
    urge, fresh = lax.top_k(sides, 3 * len(state.kept) // 2)
    kept = jnp.where(take(state.active.ravel(), state.kept), state.kept, none)
    return jnp.concatenate([jnp.where(urge > -jnp.inf, fresh, none).ravel(), kept])


def _uniform(count: int, seed: Array) -> Array:
    """Repeatable numbers in [0, 1), by a multiplicative hash: `jax.random` is slow to compile."""
    bits = (lax.iota(jnp.uint32, count) + seed.astype(jnp.uint32) * 7919) * np.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
    return (bits >> 8).astype(jnp.float32) / 2**24
