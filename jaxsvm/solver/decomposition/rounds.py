"""The work of an epoch.

An epoch improves the active variables in rounds. A round solves a working set on its Gram block,
and updates the active scores for the variables that moved. The rows that were set aside then catch
up once, with the net change of the whole epoch.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxsvm.backend.arrays import absolute, marked_indices, reduce_all, set_entries, take
from jaxsvm.backend.engine import cond, namespace, while_loop
from jaxsvm.backend.types import Array
from jaxsvm.solver.decomposition.cache import Cache, kernel_rows
from jaxsvm.solver.decomposition.state import Phase, State, move
from jaxsvm.solver.problem import Problem
from jaxsvm.solver.qp import bias_and_violation
from jaxsvm.solver.working_set import Point, rows_of, solve_round, worst_violators
from jaxsvm.status import Status

_FETCH_AT = 0.7  # rows are fetched once those stored have less than this share of the violation
_STEP_WORK = 4000  # kernel entries that take as long as one SMO step


def work(problem: Problem, state: State) -> State:
    """One round or, once the epoch has reached its goal, one batch of the catching up."""
    xp, geometry = namespace(state.coef), problem.data
    point = _point(problem, state, state.active)
    if state.cache is not None:
        return _work_from_cache(problem, state, state.cache, point)
    improves = _improves(problem, state, point)
    state, index, change = cond(
        improves,
        lambda state: _round(problem, state, state.active, point, geometry.block),
        lambda state: _catch_up(problem, state),
        state,
    )
    span = xp.where(improves, 0, state.n_active), xp.where(improves, state.n_active, geometry.count)
    return state._replace(
        scores=geometry.add_columns(state.scores, state.order, span, index, change)
    )


def _work_from_cache(problem: Problem, state: State, cache: Cache, point: Point) -> State:
    """No row is set aside, and a variable moves only once its kernel row is stored.

    Rows are fetched late, when those at hand have little left to give. By then the worst violators
    are nearly all future support vectors, so few rows are computed in vain.
    """
    xp, geometry, batch = namespace(state.coef), problem.data, problem.plan.cache_batch
    own_batch = batch // geometry.devices.size

    def compute() -> tuple[Array, Array]:
        chosen, _ = worst_violators(problem.qp, point, ~cache.stored[None], own_batch // 2)
        rows = rows_of(state.coef, chosen).astype(np.int32)
        return rows, kernel_rows(geometry, rows)

    def nothing() -> tuple[Array, Array]:
        return xp.zeros(own_batch, np.int32), xp.zeros((batch, geometry.size), cache.rows.dtype)

    def fetch(carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        # The branch keeps XLA from hoisting the work, or fusing it into a one-core update.
        return xp.asarray(False), carry[1].store(geometry, *cond(carry[0], compute, nothing))

    def improve(state: State) -> State:
        block = functools.partial(fetched.block, geometry)
        after, index, change = _round(problem, state, fetched.stored[None], point, block)
        return after._replace(scores=fetched.add_columns(geometry, state.scores, index, change))

    def catch_up(state: State) -> State:
        state, index, change = _catch_up(problem, state)
        span = 0, geometry.count
        return state._replace(
            scores=geometry.add_columns(state.scores, state.order, span, index, change)
        )

    improves, at_hand = _improves(problem, state, point), _point(problem, state, cache.stored[None])
    runs_low = improves & ~(at_hand.violation > _FETCH_AT * point.violation)
    # A loop of at most one turn: a `cond` would copy the cache.
    fetched = while_loop(lambda carry: carry[0], fetch, (runs_low, cache))[1]
    return cond(improves, improve, catch_up, state._replace(cache=None))._replace(cache=fetched)


def _point(problem: Problem, state: State, among: Array) -> Point:
    qp, devices = problem.qp, problem.data.devices
    found = bias_and_violation(qp, state.coef, qp.neg_gradient(state.scores), devices, among)
    return Point(state.coef, state.scores, *found)


def _improves(problem: Problem, state: State, point: Point) -> Array:
    counters = state.counters
    in_limits = (counters.repeats <= counters.patience) & (counters.steps < problem.goal.max_steps)
    return (point.violation > counters.epoch_goal) & in_limits & (counters.failure == 0)


def _round(
    problem: Problem, state: State, among: Array, point: Point, gram: Callable[[Array], Array]
) -> tuple[State, Array, Array]:
    """The state after a round, whose scores have yet to see the rows and changes returned."""
    xp, plan, devices, counters = (
        namespace(state.coef),
        problem.plan,
        problem.data.devices,
        state.counters,
    )
    chosen, block, old, new, steps, diagonal, kept = solve_round(
        problem.qp,
        problem.goal,
        point,
        among,
        state.kept,
        gram,
        steps=counters.steps,
        explore=not plan.cache_rows and counters.epoch <= 1,
        in_order=plan.cache_rows > 0,  # stored rows are then read faster
        devices=devices,
    )
    (released, squares), (curvature,) = reduce_all(
        [(new != old) & ~block.free(old), (new - old) ** 2],
        [absolute(diagonal)[None].astype(float)],
    )
    after = move(problem, state, chosen, old, new).update(
        kept=kept,
        failure=xp.where(xp.isfinite(curvature), 0, Status.OVERFLOW.value),
        violation=point.violation,
        steps=counters.steps + steps,
        repeats=counters.repeats + xp.maximum(xp.where(squares > 0, steps - released, np.inf), 1),
        squared_moves=counters.squared_moves + squares,
        curvature=xp.maximum(counters.curvature, curvature),
        work=counters.work
        + _STEP_WORK * steps
        + old.size * devices.max(state.n_active).astype(float),
    )
    if not plan.shrinks:
        after = after._replace(pending=state.pending)
    return after, rows_of(state.coef, chosen), devices.own((new - old)[0])


def _catch_up(problem: Problem, state: State) -> tuple[State, Array, Array]:
    xp, geometry, batch = namespace(state.coef), problem.data, 4 * len(state.kept)
    waiting = xp.concatenate([state.pending != 0, xp.zeros(max(0, batch - geometry.size), bool)])
    index = marked_indices(waiting, batch)
    more = geometry.devices.max(waiting.sum()) > batch
    after = state.update(
        pending=set_entries(state.pending, index, 0),
        phase=xp.where(more, Phase.WORK.value, Phase.PLAN.value),
        epoch_goal=np.inf,
        work=state.counters.work + batch * geometry.size,
    )
    return after, index, xp.where(index < geometry.size, take(state.pending, index), 0)
