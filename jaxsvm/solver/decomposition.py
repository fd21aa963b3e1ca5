"""Two-level SMO with shrinking: the work of an epoch.

An epoch improves the active variables in rounds. A round solves a working set on its Gram block,
and updates the active scores for the variables that moved. The rows that were set aside then catch
up once, with the net change of the whole epoch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import diagonal_of, lots, reduce_all, set_at, take, top
from jaxsvm.solver import smo
from jaxsvm.solver.cache import Cache, batch_size, kernel_rows
from jaxsvm.solver.qp import QP, midpoint, offset_interval, violations
from jaxsvm.solver.state import Phase, Problem, State, move, rows_of, working_set
from jaxsvm.status import Status

_ROUND_SHRINK = 0.01, 0.3  # the least and the most that a round leaves of its gap
_FETCH_AT = 0.7  # of the whole gap
_STEP_WORK = 4000  # kernel entries that take as long as one SMO step


def work(problem: Problem, state: State) -> State:
    """One round or, once the epoch has reached its goal, one batch of the catching up."""
    geometry, cache = problem.geometry, state.cache
    offset, gap = _gap(problem, state, state.active)
    if cache is not None:
        return _work_from_cache(problem, state, cache, offset, gap)
    improves = _improves(problem, state, gap)
    state, index, change = lax.cond(
        improves,
        lambda state: _round(problem, state, state.active, offset, gap, geometry.block),
        lambda state: _catch_up(problem, state),
        state,
    )
    start, stop = jnp.where(improves, 0, state.n_active), state.n_active
    span = state.order, start, jnp.where(improves, stop, geometry.count)
    return state._replace(scores=geometry.add_columns(state.scores, span, index, change))


def _work_from_cache(
    problem: Problem, state: State, cache: Cache, offset: Array, gap: Array
) -> State:
    """No row is set aside, and a variable moves only once its kernel row is stored.

    Rows are fetched late, when those at hand have little left to give. By then the worst violators
    are nearly all future support vectors, so few rows are computed in vain.
    """
    geometry, qp = problem.geometry, problem.qp
    devices = geometry.team.size
    batch = batch_size(geometry.X, geometry.size * devices, devices) // (2 * devices)

    def compute() -> tuple[Array, Array]:
        chosen, _ = _worst_violators(qp, state, ~cache.stored[None], offset, gap, batch, False)
        rows = rows_of(state, chosen)
        return rows, kernel_rows(geometry, rows)

    def fetch(carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        # The branch keeps XLA from hoisting the work, or fusing it into a one-core update.
        rows = jnp.zeros(2 * batch, jnp.int32)
        shape = len(rows) * devices, geometry.size
        computed = lax.cond(carry[0], compute, lambda: (rows, jnp.zeros(shape, cache.rows.dtype)))
        return jnp.asarray(False), carry[1].store(geometry, *computed)

    def improve(state: State) -> State:
        block = functools.partial(fetched.block, geometry)
        after, index, change = _round(problem, state, fetched.stored[None], offset, gap, block)
        scores = fetched.add_columns(geometry, state.scores, index, change)
        return after._replace(scores=scores)

    def catch_up(state: State) -> State:
        state, index, change = _catch_up(problem, state)
        span = state.order, 0, geometry.count
        return state._replace(scores=geometry.add_columns(state.scores, span, index, change))

    improves = _improves(problem, state, gap)
    runs_low = improves & ~(_gap(problem, state, cache.stored[None])[1] > _FETCH_AT * gap)
    # A loop of at most one turn: a `cond` would copy the cache.
    fetched = lax.while_loop(lambda carry: carry[0], fetch, (runs_low, cache))[1]
    return lax.cond(improves, improve, catch_up, state._replace(cache=None))._replace(cache=fetched)


def _gap(problem: Problem, state: State, among: Array) -> tuple[Array, Array]:
    """The offsets and the KKT violation of some of the variables."""
    qp = problem.qp
    residual = qp.target - state.scores[None]
    least, greatest = offset_interval(qp, state.coef, residual, problem.geometry.team, among=among)
    return midpoint(least, greatest), (least - greatest).max()


def _improves(problem: Problem, state: State, gap: Array) -> Array:
    tally = state.tally
    within_limits = (tally.repeats <= tally.patience) & (tally.steps < problem.goal.max_steps)
    return (gap > tally.epoch_gap) & within_limits & (tally.failure == 0)


def _round(
    problem: Problem, state: State, among: Array, offset: Array, gap: Array, gram: Callable
) -> tuple[State, Array, Array]:
    """Solve a working set: those kept from the last, and the worst violators. Scores stay put."""
    geometry, qp, goal, _ = problem
    team, tally, none = geometry.team, state.tally, state.coef.size
    among = jnp.broadcast_to(among, state.coef.shape).ravel()
    others = set_at(among, state.kept, False).reshape(state.coef.shape)
    explore = (tally.epoch <= 1) & (not geometry.cached)
    fresh, left_out = _worst_violators(
        qp, state, others, offset, gap, 3 * len(state.kept) // 2, explore
    )
    chosen = jnp.concatenate([fresh, jnp.where(take(among, state.kept), state.kept, none)])
    if geometry.cached:  # stored rows are then read in order
        chosen = lax.sort(chosen)
    rows = rows_of(state, chosen)
    K = gram(rows)
    block, old, residual = working_set(problem, state, chosen)
    limit = jnp.minimum(4 * old.size, goal.max_steps - tally.steps)
    aim = 0.5 * goal.aim * goal.unit(offset)
    excess = residual - block.spread(offset)
    # There is no use in going far below the violations that were left out.
    shrink = jnp.clip(team.max(left_out), *_ROUND_SHRINK)
    new, steps = smo.improve(K, block, old, excess, gap, aim, shrink, limit)

    moved = new != old
    (released, squares), (curvature,) = reduce_all(
        [moved & ~block.free(old), (new - old) ** 2], [jnp.abs(diagonal_of(K))[None].astype(float)]
    )
    # Free variables that have just moved are the likeliest to move again.
    priority = team.own((4 * block.free(new) + 2 * moved)[0]) + take(others.ravel(), chosen)
    after = move(problem, state, chosen, old, new).update(
        kept=take(chosen, top(priority, len(state.kept))[1]),
        failure=jnp.where(jnp.isfinite(curvature), 0, Status.OVERFLOW.value),
        gap=gap,
        steps=tally.steps + steps,
        repeats=tally.repeats + jnp.where(squares > 0, steps - released, jnp.inf).clip(1),
        travel=tally.travel + squares,
        curvature=jnp.maximum(tally.curvature, curvature),
        work=tally.work + _STEP_WORK * steps + old.size * team.max(state.n_active),
    )
    if not geometry.shrinks:
        after = after._replace(pending=state.pending)
    return after, rows, team.own((new - old)[0])


def _worst_violators(
    qp: QP, state: State, among: Array, offset: Array, gap: Array, count: int, explore: Any
) -> tuple[Array, Array]:
    """`count` that want to rise, as many that want to fall, and the others' share of `gap`."""
    excess = qp.target - state.scores[None] - qp.spread(offset)
    rises = ((state.coef < qp.upper) & ((excess > 0) | (state.coef <= qp.lower))).ravel()
    urge = (jnp.where(among, violations(qp, state.coef, excess), -jnp.inf) / gap).ravel()
    # The worst violators cluster, and fixing only them makes the scores swing. At first, a random
    # sample of all violators takes far fewer moves.
    urge = jnp.where(explore & (urge > 0.005), 2 + lots(len(urge), state.tally.steps), urge)
    sides = jnp.where(jnp.stack([rises, ~rises]), urge[None], -jnp.inf)
    urge, chosen = top(sides, count)
    left_out = jnp.maximum(urge[0, -1], 0) + jnp.maximum(urge[1, -1], 0)
    return jnp.where(urge > -jnp.inf, chosen, state.coef.size).ravel(), left_out


def _catch_up(problem: Problem, state: State) -> tuple[State, Array, Array]:
    geometry, batch = problem.geometry, 4 * len(state.kept)
    waiting = jnp.pad(state.pending != 0, (0, max(0, batch - geometry.size)))
    waiting, index = top(waiting, batch)
    more = geometry.team.max(waiting[-1]) > 0
    after = state.update(
        pending=set_at(state.pending, index, 0),
        phase=jnp.where(more, Phase.WORK.value, Phase.PLAN.value),
        epoch_gap=jnp.inf,
        work=state.tally.work + batch * geometry.size,
    )
    return after, index, jnp.where(waiting > 0, take(state.pending, index), 0)
