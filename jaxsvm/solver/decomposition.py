"""Two-level SMO with shrinking: the work of an epoch.

An epoch improves the active variables in rounds. A round solves a working set on its Gram block,
and updates the active scores for the variables that moved. The rows that were set aside then catch
up once, with the net change of the whole epoch.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import lots, reduce_all, take
from jaxsvm.solver import smo
from jaxsvm.solver.qp import interval_ends, midpoint, violations
from jaxsvm.solver.state import Phase, Problem, State, move, working_set
from jaxsvm.status import Status

_ROUND_SHRINK = 0.2
_STEP_WORK = 4000  # kernel entries that take as long as one SMO step


def work(problem: Problem, state: State) -> State:
    """One round or, once the epoch has reached its goal, one batch of the catching up."""
    geometry, qp, goal, _ = problem
    tally, cache = state.tally, state.cache
    ends = interval_ends(qp, state.coef, qp.target - state.scores[None], among=state.active)
    least, minus_greatest = geometry.team.reduce(maxima=ends)[1].reshape(2, -1)
    gap = (least + minus_greatest).max()
    improves = (gap > tally.epoch_gap) & (tally.repeats <= tally.patience) & (tally.failure == 0)
    improves &= tally.steps < goal.max_steps

    state, index, change = lax.cond(
        improves,
        lambda state: _round(problem, state, midpoint(least, -minus_greatest), gap),
        lambda state: _catch_up(problem, state),
        state._replace(cache=None),
    )
    start, stop = jnp.where(improves, 0, state.n_active), state.n_active
    span = state.order, start, jnp.where(improves, stop, geometry.count)
    scores, cache = geometry.add_columns(state.scores, cache, span, index, change)
    return state._replace(scores=scores, cache=cache)


def _round(problem: Problem, state: State, offset: Array, gap: Array) -> tuple[State, Array, Array]:
    geometry, qp, goal, _ = problem
    team, tally = geometry.team, state.tally
    chosen = _choose(problem, state, offset, gap)
    K, block, old, residual = working_set(problem, state, chosen)
    limit = jnp.minimum(4 * old.size, goal.max_steps - tally.steps)
    aim = 0.5 * goal.aim * goal.unit(offset)
    excess = residual - block.spread(offset)
    new, steps = smo.improve(K, block, old, excess, aim, _ROUND_SHRINK, limit)

    moved, index = new != old, jnp.arange(len(K))
    (released, squares), (curvature,) = reduce_all(
        [moved & ~block.free(old), (new - old) ** 2], [jnp.abs(K[index, index])[None].astype(float)]
    )
    # Free variables that have just moved are the likeliest to move again.
    priority = team.own((2 * block.free(new) + moved)[0]).astype(jnp.float32)
    after = move(problem, state, chosen, old, new).update(
        kept=take(chosen, lax.top_k(priority, len(state.kept))[1]),
        failure=jnp.where(jnp.isfinite(curvature), 0, Status.OVERFLOW.value),
        gap=gap,
        steps=tally.steps + steps,
        repeats=tally.repeats + jnp.maximum(steps - released, 1),
        travel=tally.travel + squares,
        curvature=jnp.maximum(tally.curvature, curvature),
        work=tally.work + _STEP_WORK * steps + old.size * team.max(state.n_active),
    )
    if geometry.cached:  # every row is active
        after = after._replace(pending=state.pending)
    return after, chosen % geometry.size, team.own((new - old)[0])


def _choose(problem: Problem, state: State, offset: Array, gap: Array) -> Array:
    """The next working set: those kept, and as many that want to rise as want to fall."""
    qp, tally, none = problem.qp, state.tally, state.coef.size
    excess = qp.target - state.scores[None] - qp.spread(offset)
    rises = (state.coef < qp.upper) & ((excess > 0) | (state.coef <= qp.lower))
    is_kept = jnp.zeros(none, bool).at[state.kept].set(True, mode="drop").reshape(excess.shape)
    urge = jnp.where(state.active & ~is_kept, violations(qp, state.coef, excess), -jnp.inf) / gap

    # The worst violators cluster, and fixing only them makes the scores swing. At first, a random
    # sample of all violators moves far fewer variables in vain.
    drawn = 2 + lots(none, tally.steps).reshape(urge.shape)
    urge = jnp.where((tally.epoch <= 1) & (urge > 0.005), drawn, urge).astype(jnp.float32).ravel()
    sides = jnp.where(jnp.stack([rises.ravel(), ~rises.ravel()]), urge[None], -jnp.inf)
    urge, fresh = lax.top_k(sides, 3 * len(state.kept) // 2)
    kept = jnp.where(take(state.active.ravel(), state.kept), state.kept, none)
    return jnp.concatenate([jnp.where(urge > -jnp.inf, fresh, none).ravel(), kept])


def _catch_up(problem: Problem, state: State) -> tuple[State, Array, Array]:
    geometry, batch = problem.geometry, 4 * len(state.kept)
    waiting = jnp.pad(state.pending != 0, (0, max(0, batch - geometry.size))).astype(jnp.float32)
    waiting, index = lax.top_k(waiting, batch)
    more = geometry.team.max(waiting[-1]) > 0
    after = state.update(
        pending=state.pending.at[index].set(0, mode="drop"),
        phase=jnp.where(more, Phase.WORK.value, Phase.PLAN.value),
        epoch_gap=jnp.inf,
        work=state.tally.work + batch * geometry.size,
    )
    return after, index, jnp.where(waiting > 0, take(state.pending, index), 0)
