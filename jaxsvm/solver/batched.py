"""Batches of problems of middling size, whose working sets are solved together, round by round.

No row is set aside or cached. Kernel entries may be float32. Each score has a worst-case bound on
its error, and those that could decide convergence are computed again in float64.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import (
    absolute,
    diagonal_of,
    marked_indices,
    row_sums,
    set_entries,
    take_entries,
)
from jaxsvm.backend.engine import cond, namespace, update_members
from jaxsvm.backend.tiling import map_batch
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.distances import Method
from jaxsvm.kernels.tiles import weighted_sum
from jaxsvm.solver import smo
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, bias_and_violation, net, snap, violations
from jaxsvm.solver.result import (
    ALLOWANCE,
    Goal,
    Solution,
    entry_tolerance,
    harmless_move,
    summarise,
)
from jaxsvm.solver.small import gram_matrices, scores_from, with_sides
from jaxsvm.solver.working_set import Point, flat, rows_of, solve_round, with_values
from jaxsvm.status import Status

_LEAST_PATIENCE = 10_000  # steps, which take about as long as the fallback does
_LEAST_SHRINK = 1e-4  # of the violation in one round, which float32 gradients can still resolve
_CHECKS = 4  # after as many failures, float32 is too coarse


class Data(NamedTuple):
    """Geometries of all rows, for the rounds and for the check, and each set's indices into them.

    If the plan has no working set, `matrices` has the Gram matrix of each set.
    """

    working: Geometry
    exact: Geometry
    index: Array  # type: ignore[assignment]
    matrices: Array | None


class State(NamedTuple):
    point: Point
    kept: Array
    steps: Array
    moves: Array  # for each row, the sum of the sizes of the changes since its score was exact
    curvature: Array  # the largest diagonal entry seen
    checks: Array
    rests: Array  # whether the rounds have ended, so that a check is due
    done: Array


_Own = tuple[QP, Goal, Array]  # with the rows of each problem


def prepare(dataset: Dataset, plan: Plan) -> tuple[Data, None]:
    exact = dataset.geometry(dataset.tolerance, stored=True)
    working = (
        dataset.geometry(Method.FLOAT32, stored=True) if plan.precision == "float32" else exact
    )
    index = dataset.batch_index()
    matrices = None if plan.working_set else dataset.place.run(gram_matrices, working, index)
    return Data(working, exact, index, matrices), None


def _own(problem: Problem) -> _Own:
    qp, index = problem.qp, problem.data.index
    return qp, problem.goal, namespace(qp).repeat(index, len(qp.total) // len(index), 0)


def _product(geometry: Geometry, rows: Array, columns: Array, c: Array) -> Array:
    """K[rows, columns] @ c for each problem."""

    def of_members(item: tuple[Array, Array, Array]) -> Array:
        (columns, c), left = _nonzero(*item[1:]), geometry.features(item[0])
        block = geometry.between(left, geometry.features(columns), (rows.shape[-1], c.shape[-1]))
        return weighted_sum(block, c[..., None])[..., 0].astype(float)

    columns, c = _nonzero(columns, c)
    return map_batch(of_members, (rows, columns, c), rows.shape[-1] * c.shape[-1], geometry.X)


def _nonzero(columns: Array, c: Array) -> tuple[Array, Array]:
    """Leave out as many of the columns where c is 0 as the engine can."""
    moved = marked_indices(c != 0, c.shape[-1])
    return take_entries(columns, moved), take_entries(c, moved) * (moved < c.shape[-1])


def _point(qp: QP, coef: Array, scores: Array) -> Point:
    return Point(coef, scores, *bias_and_violation(qp, coef, qp.neg_gradient(scores)))


def _is_within(factor: float, goal: Goal, point: Point) -> Array:
    return ~(point.violation > factor * goal.inner_tol * goal.unit(point.bias))


def init(problem: Problem, start: Start) -> State:
    xp, (qp, goal, index), coef = namespace(start), _own(problem), start.coef
    zero, no_scores = xp.zeros(len(coef)), xp.zeros(index.shape)

    def first_scores() -> Array:
        if problem.data.matrices is None:
            return _product(problem.data.working, index, index, net(coef))
        return scores_from(problem.data.matrices, net(coef))

    scores = cond(coef.any(), first_scores, lambda: no_scores)
    point = _point(qp, coef, scores)
    kept = xp.full((len(coef), problem.plan.working_set // 4), flat(coef).shape[-1], np.int32)
    moves = no_scores + absolute(coef).sum((-2, -1))[:, None]
    rests = _is_within(1, goal, point) | ~(goal.max_steps > 0)
    return State(point, kept, zero, moves, zero, zero, rests, zero > 0)


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """A round of each problem that needs one or, if none does, a check of each."""
    own = _own(problem)

    def rounds() -> State:
        if problem.data.matrices is not None:
            return _whole_round(problem, state, problem.data.matrices)
        return update_members(functools.partial(_round, problem), ~state.rests, state, own)

    def checks() -> State:
        return update_members(functools.partial(_check, problem), ~state.done, state, own)

    return cond(state.rests.all(), checks, rounds)


def _whole_round(problem: Problem, state: State, K: Array) -> State:
    xp, qp, goal, (coef, scores, bias, violation) = (
        namespace(state),
        problem.qp,
        problem.goal,
        state.point,
    )
    allowed = xp.where(state.rests, 0, xp.minimum(_patience(problem), goal.max_steps) - state.steps)
    excess, tol = qp.neg_gradient(scores) - qp.spread(bias), 0.5 * goal.inner_tol * goal.unit(bias)
    unit = xp.where(state.rests, 1, violation)
    new, steps = smo.improve(
        with_sides(K, coef), qp, coef, excess, unit, tol, _LEAST_SHRINK, allowed
    )
    curvature = xp.repeat(absolute(diagonal_of(K)).max(-1), len(coef) // len(K))
    return _after_round(
        problem, state, (qp, goal), new, scores_from(K, net(new - coef)), steps, curvature
    )


def _round(problem: Problem, state: State, own: _Own) -> State:
    (qp, goal, index), geometry, point = (
        own,
        problem.data.working,
        state.point,
    )

    def gram(rows: Array) -> Array:
        return map_batch(geometry.block, take_entries(index, rows), rows.shape[-1] ** 2, geometry.X)

    found = solve_round(
        qp,
        goal,
        point,
        np.True_,
        state.kept,
        gram,
        steps=state.steps,
        explore=state.steps.max() == 0,
    )
    change, rows = flat(found.new - found.old), rows_of(point.coef, found.chosen)
    added = _product(geometry, index, take_entries(index, rows), change)
    coef, curvature = (
        with_values(point.coef, found.chosen, flat(found.new)),
        absolute(found.curvature).max(-1),
    )
    after = _after_round(problem, state, (qp, goal), coef, added, found.steps, curvature)
    return after._replace(kept=found.kept.astype(np.int32))


def _after_round(
    problem: Problem,
    state: State,
    own: tuple[QP, Goal],
    coef: Array,
    added: Array,
    steps: Array,
    curvature: Array,
) -> State:
    """The state at new coefficients, whose scores have gained `added`."""
    (qp, goal), moves, steps = (
        own,
        absolute(coef - state.point.coef).sum((-2, -1)),
        state.steps + steps,
    )
    point = _point(qp, coef, state.point.scores + added)
    return state._replace(
        point=point,
        steps=steps,
        moves=state.moves + moves[:, None],
        curvature=namespace(state).maximum(state.curvature, curvature),
        rests=_is_within(1, goal, point) | ~(moves > 0) | _is_spent(problem, goal, steps),
    )


def _patience(problem: Problem) -> int:
    return problem.plan.patience * flat(problem.qp.lower).shape[-1] + _LEAST_PATIENCE


def _is_spent(problem: Problem, goal: Goal, steps: Array) -> Array:
    return (steps >= _patience(problem)) | (steps >= goal.max_steps)


def _check(problem: Problem, state: State, own: _Own) -> State:
    """Recompute the scores of the support vectors, and of the rows that could be violators."""
    (qp, goal, index), (coef, scores, bias, _) = own, state.point
    excess = qp.neg_gradient(scores) - qp.spread(bias)
    is_safe = violations(qp, coef, excess) < -2 * _error_bound(problem, state, own)
    rows = marked_indices(row_sums(~is_safe | (coef != 0), -2), index.shape[-1])
    exact = _product(problem.data.exact, take_entries(index, rows), index, net(coef))
    point = _point(qp, coef, set_entries(scores, rows, exact))
    done = _is_within(0.9 * ALLOWANCE, goal, point) | (state.checks + 1 >= _CHECKS)
    done |= _is_spent(problem, goal, state.steps)
    moves = set_entries(state.moves, rows, 0.0)
    return state._replace(point=point, moves=moves, checks=state.checks + 1, rests=done, done=done)


def _error_bound(problem: Problem, state: State, own: _Own) -> Array:
    """The worst case: a sum of n terms is within n roundings of their size (Higham 2002, 3.1)."""
    (qp, goal, index), geometry = own, problem.data.working
    curvature, size = (
        _curvature(problem, state)[:, None],
        absolute(state.point.coef).sum((-2, -1))[:, None],
    )
    # Each entry is a sum over the features, and each change of a score a sum over the columns.
    terms = index.shape[-1] + 8 * (geometry.X.shape[1] + 2) * take_entries(
        geometry.magnification(), index
    )
    entry_error = entry_tolerance(qp, goal)[:, None]
    bound = (geometry.epsilon * terms * curvature + entry_error) * state.moves
    return (bound + 2.0**-52 * curvature * size)[:, None]


def _curvature(problem: Problem, state: State) -> Array:
    """The kernels that have a float32 form are 1 on the diagonal."""
    return state.curvature * 0 + 1 if problem.data.working.in_float32 else state.curvature


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.done.all(), state.point.violation.max())


def finish(problem: Problem, state: State) -> Solution:
    xp, qp, goal = namespace(state), problem.qp, problem.goal
    has_steps, curvature = state.steps < goal.max_steps, _curvature(problem, state)
    solution = summarise(
        qp,
        goal,
        snap(qp, state.point.coef, harmless_move(goal, state.point.bias, curvature)),
        state.point.scores,
        error_bound=_error_bound(problem, state, _own(problem)),
        curvature=curvature,
        steps=state.steps,
        failure=xp.where(has_steps, Status.STALLED.value, Status.ITERATION_LIMIT.value),
    )
    short = (solution.info.code != 0) | (solution.info.kkt_violation > ALLOWANCE * goal.inner_tol)
    return solution._replace(needs_fallback=state.done & short & has_steps)
