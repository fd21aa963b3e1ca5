"""Batches of problems of middling size, whose working sets are solved together, round by round.

No row is set aside or cached. The blocks that choose the steps may be float32, but every score is
updated in float64, so convergence needs no separate certificate.
"""

from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import marked_indices, take_entries
from jaxsvm.backend.engine import namespace, update_members
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.tiling import map_batch
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.distances import Method
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, bias_and_violation, net
from jaxsvm.solver.result import Goal, Solution, entry_tolerance, summarise
from jaxsvm.solver.working_set import Point, flat, rows_of, solve_round, with_values
from jaxsvm.status import Status

_LEAST_PATIENCE = 10_000  # steps, which take about as long as the fallback does
_EXPLORING_ROUNDS = 1  # those that choose among all violators at random


class Data(NamedTuple):
    """Geometries of all rows, for the blocks and for the scores, and each set's indices into them."""

    rough: Geometry
    exact: Geometry
    index: Array


class State(NamedTuple):
    point: Point
    kept: Array
    steps: Array
    rounds: Array
    moves: Array  # the sum of the sizes of all changes that went into the scores
    curvature: Array  # the largest diagonal entry seen
    done: Array


def prepare(dataset: Dataset, plan: Plan) -> tuple[Data, None]:
    exact = dataset.geometry(dataset.tolerance, stored=True)
    rough = dataset.geometry(Method.FLOAT32, stored=True) if plan.precision == "float32" else exact
    return Data(rough, exact, dataset.batch_index()), None


def _index(problem: Problem) -> Array:
    """The rows of each problem."""
    index = problem.data.index
    return namespace(problem.qp).repeat(index, len(problem.qp.total) // len(index), 0)


def _product(geometry: Geometry, index: Array, columns: Array, c: Array) -> Array:
    """K[index, columns] @ c for each problem, skipping the columns where c is 0."""
    xp, moved = namespace(c), marked_indices(c != 0, c.shape[-1])
    columns, c = (
        take_entries(columns, moved),
        xp.where(moved < c.shape[-1], take_entries(c, moved), 0),
    )
    shape = index.shape[-1], c.shape[-1]

    def of_members(item: tuple) -> Array:
        block = geometry.between(geometry.features(item[0]), geometry.features(item[1]), shape)
        return matmul(block, item[2][..., None])[..., 0]

    return map_batch(of_members, (index, columns, c), shape[0] * shape[1], geometry.X)


def init(problem: Problem, start: Start) -> State:
    xp, coef, index, count = namespace(start), start.coef, _index(problem), len(start.coef)
    scores = _product(problem.data.exact, index, index, net(coef))
    kept = xp.full((count, problem.plan.working_set // 4), flat(coef).shape[-1], np.int32)
    point, done = _assess(problem.qp, problem.goal, coef, scores)
    zero, moves = xp.zeros(count), abs(coef).sum((-2, -1))
    rounds = zero + _EXPLORING_ROUNDS * start.warm
    return State(point, kept, zero, rounds, moves, zero, done | ~(problem.goal.max_steps > 0))


def _assess(qp: QP, goal: Goal, coef: Array, scores: Array) -> tuple[Point, Array]:
    bias, violation = bias_and_violation(qp, coef, qp.neg_gradient(scores))
    return Point(coef, scores, bias, violation), ~(violation > goal.inner_tol * goal.unit(bias))


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """One round of each problem that is not done."""
    (rough, exact, _), plan = problem.data, problem.plan

    def one_round(state: State, own: tuple[QP, Goal, Array]) -> State:
        (qp, goal, index), xp, point = own, namespace(state), state.point

        def gram(rows: Array) -> Array:
            return map_batch(rough.block, take_entries(index, rows), plan.working_set**2, rough.X)

        explore = state.rounds.max() < _EXPLORING_ROUNDS
        found = solve_round(
            qp, goal, point, np.True_, state.kept, gram, steps=state.steps, explore=explore
        )
        change, rows = flat(found.new - found.old), rows_of(point.coef, found.chosen)
        added = _product(exact, index, take_entries(index, rows), change)
        coef = with_values(point.coef, found.chosen, flat(found.new))
        after, solved = _assess(qp, goal, coef, point.scores + added)

        # A round that gains nothing shows that the blocks are too coarse.
        gain = ((coef - point.coef) * qp.neg_gradient(point.scores + added / 2)).sum((-2, -1))
        steps, patience = state.steps + found.steps, plan.patience * flat(coef).shape[-1]
        done = (
            solved | ~(gain > 0) | (steps >= xp.minimum(patience + _LEAST_PATIENCE, goal.max_steps))
        )
        return State(
            after,
            found.kept.astype(np.int32),
            steps,
            state.rounds + 1,
            state.moves + abs(change).sum(-1),
            xp.maximum(state.curvature, abs(found.curvature).max(-1)),
            done,
        )

    return update_members(
        one_round, ~state.done, state, (problem.qp, problem.goal, _index(problem))
    )


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.done.all(), state.point.violation.max())


def finish(problem: Problem, state: State) -> Solution:
    xp, qp, goal = namespace(state), problem.qp, problem.goal
    curvature = xp.ones_like(state.moves) if problem.data.rough.in_float32 else state.curvature
    # Each change brought the rounding error of its kernel entries, and their cancellation.
    entry_error = 2.0**-51 * curvature + entry_tolerance(qp, goal)
    solution = summarise(
        qp,
        goal,
        state.point.coef,
        state.point.scores,
        error_bound=(entry_error * state.moves)[:, None, None],
        curvature=curvature,
        steps=state.steps,
        failure=xp.where(
            state.steps >= goal.max_steps, Status.ITERATION_LIMIT.value, Status.STALLED.value
        ),
    )
    short = (solution.info.code != 0) | (solution.info.kkt_violation > goal.inner_tol)
    return solution._replace(needs_fallback=state.done & short & (state.steps < goal.max_steps))
