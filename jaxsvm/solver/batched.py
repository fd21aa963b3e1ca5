"""Batches of problems of middling size that step together, on whole matrices or working sets.

No row is set aside. Kernel entries may be float32. Each score has a worst-case bound on its error,
and those that could decide convergence are computed again in float64.
"""

import functools
from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.arrays import (
    absolute,
    marked_indices,
    row_sums,
    set_entries,
    take,
    take_entries,
)
from jaxsvm.backend.engine import cond, is_traced, member, namespace, update_members
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.tiling import Tiling, map_batch, sum_over
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import RBF
from jaxsvm.kernels.distances import Method
from jaxsvm.solver import pivoting, smo
from jaxsvm.solver.dataset import TABLE_ERROR, Dataset
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.matrices import Matrices
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, bias_and_violation, bias_interval, net, snap, violations
from jaxsvm.solver.result import (
    ALLOWANCE,
    Goal,
    Solution,
    entry_tolerance,
    harmless_move,
    summarise,
)
from jaxsvm.solver.small import gram_matrices
from jaxsvm.solver.working_set import Point, flat, rows_of, solve_round, with_values
from jaxsvm.status import Status

_LEAST_SHRINK = 1e-4  # of the violation in one round, which float32 gradients can still resolve
_EXP_ROUNDINGS = 4  # that a stored RBF entry can be off by, since its exp is taken in float32
_UNDERFLOW = 1e-15  # added to each size, to cover float32 entries that underflow
_READ_ENTRIES = 1 << 16  # of stored rows that become float64 at a time, and stay in cache
_ROUND_ENTRIES = 3e8  # steps times variables in one round, which takes up to a second
_CHECKS = 4  # after this many failed checks, float32 is too coarse


class Data(NamedTuple):
    """Geometries of all rows, for the rounds and for the check, and each set's indices into them.

    If the Gram matrices are stored, the rounds read those, and `sizes` has the roots of their
    diagonals. Entry (i, j) of a semidefinite matrix is at most sizes[i] * sizes[j].
    """

    working: Geometry
    exact: Geometry
    index: Array  # type: ignore[assignment]
    matrices: Matrices | None
    sizes: Array


class State(NamedTuple):
    point: Point
    kept: Array
    steps: Array
    moves: Array  # for each row, the sum of the sizes of the changes since its score was exact
    first_error: Array  # for each row, the bound that its score came with, until it is exact
    curvature: Array  # the largest diagonal entry seen
    checks: Array
    crawls: Array  # whether the active-set method should come before more SMO
    rests: Array  # whether the rounds have ended, so that a check is due
    done: Array


_Own = tuple[QP, Goal, Array]  # with the set of rows of each problem


def prepare(dataset: Dataset, plan: Plan) -> tuple[Data, None]:
    in_float32, index = plan.precision == "float32", dataset.batch_index()
    exact = dataset.geometry(dataset.tolerance, stored=not plan.shares_gram)
    if plan.working_set:
        working = dataset.geometry(Method.FLOAT32, stored=True) if in_float32 else exact
        return Data(working, exact, index, None, namespace(index).ones(index.shape)), None
    if plan.shares_gram:
        matrices = dataset.shared_matrices(in_float32)
    else:
        matrices = dataset.place.run(_stored, exact.replace(rounds=in_float32), index)
    return Data(exact, exact, index, matrices, dataset.place.run(_sizes, matrices)), None


def _stored(geometry: Geometry, index: Array) -> Matrices:
    return Matrices.of(gram_matrices(geometry, index))


def _sizes(matrices: Matrices) -> Array:
    return absolute(matrices.diagonal()).astype(float) ** 0.5 + _UNDERFLOW


def _own(problem: Problem) -> _Own:
    xp, count = namespace(problem.qp), len(problem.qp.total)
    goal = problem.goal
    goal = goal._replace(inner_tol=xp.minimum(goal.inner_tol, problem.plan.accuracy * goal.tol))
    return problem.qp, goal, xp.arange(count) // (count // len(problem.data.index))


def _times(data: Data, c: Array) -> Array:
    """Kc for each problem, with the entries that the rounds use."""
    xp, index, matrices = namespace(c), data.index, data.matrices
    if matrices is None:
        return _computed(data.working, index, index, c)
    size = index.shape[-1]

    def of_sets(item: tuple[Array, Array, Array]) -> Array:
        own, (rows, c) = matrices.select(item[0]), _nonzero(*item[1:])

        def term(places: Array | slice) -> Array:
            block = own.rows(rows[..., places]).astype(float, copy=False)
            return matmul(block.mT, c[..., places].mT)

        if c.ndim > 2 or is_traced(c):
            return term(slice(None)).mT
        tiles = Tiling(size, max(4 * len(c), _READ_ENTRIES // size), threads=True)
        return sum_over(term, c.shape[-1], tiles, np.zeros((size, len(c)))).T

    rows, c = _nonzero(
        xp.broadcast_to(xp.arange(size), index.shape), c.reshape(len(index), -1, size)
    )
    return map_batch(of_sets, (xp.arange(len(index)), rows, c), size * c.shape[-1]).reshape(
        -1, size
    )


def _computed(geometry: Geometry, rows: Array, columns: Array, c: Array) -> Array:
    """K[rows, columns] @ c for each problem. Those that share their rows share the block too."""
    size = rows.shape[-1]

    def of_sets(item: tuple[Array, Array, Array]) -> Array:
        (columns, c), left = _nonzero(*item[1:]), geometry.features(item[0])
        return geometry.times(left, size, columns, c.mT).mT.astype(float)

    columns, c = _nonzero(columns, c.reshape(len(rows), -1, c.shape[-1]))
    return map_batch(of_sets, (rows, columns, c), size * c.shape[-1], geometry.X).reshape(-1, size)


def _nonzero(columns: Array, c: Array) -> tuple[Array, Array]:
    """Leave out as many of the columns where c is 0 for all its problems as the engine can."""
    moved = marked_indices((c != 0).any(-2), c.shape[-1])
    each = namespace(moved).broadcast_to(moved[..., None, :], (*c.shape[:-1], moved.shape[-1]))
    return take_entries(columns, moved), take_entries(c, each) * (each < c.shape[-1])


def _point(qp: QP, coef: Array, scores: Array) -> Point:
    return Point(coef, scores, *bias_and_violation(qp, coef, qp.neg_gradient(scores)))


def _is_within(factor: float, goal: Goal, point: Point) -> Array:
    return ~(point.violation > factor * goal.inner_tol * goal.unit(point.bias))


def init(problem: Problem, start: Start) -> State:
    xp, data, (qp, goal, sets), coef = namespace(start), problem.data, _own(problem), start.coef
    zero, no_scores = xp.zeros(len(coef)), xp.zeros(net(coef).shape)
    error, known, scores = (
        xp.where(start.error[:, None] < np.inf, part, 0)
        for part in (no_scores + start.error[:, None], start.known, start.scores)
    )
    change = net(coef) - known
    scores += cond(change.any(), functools.partial(_times, data, change), lambda: no_scores)
    point = _point(qp, coef, scores)
    kept = xp.full((len(coef), problem.plan.working_set // 4), flat(coef).shape[-1], np.int32)
    moves = no_scores + _moves(data, sets, change[:, None])
    rests = _is_within(1, goal, point) | ~(goal.max_steps > 0)
    crawls = xp.asarray(start.warm > 0) & problem.plan.is_path
    return State(point, kept, zero, moves, error, zero, zero, crawls, rests, zero > 0)


def _moves(data: Data, sets: Array, change: Array) -> Array:
    return (absolute(change) * data.sizes[sets][:, None]).sum((-2, -1))[:, None]


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """A round of each problem that needs one or, if none does, a check of each."""
    own = _own(problem)

    def rounds() -> State:
        if not problem.plan.working_set:
            return _whole_round(problem, state, own)
        return update_members(functools.partial(_round, problem), ~state.rests, state, own)

    def checks() -> State:
        xp, count = namespace(state), len(problem.data.index)
        sure = state._replace(done=state.done | _is_certain(problem, state, own))
        due = xp.repeat(~sure.done.reshape(count, -1).all(1), len(sure.done) // count)
        check = functools.partial(_check, problem, len(due) // count)
        return cond(due.any(), lambda: update_members(check, due, sure, own), lambda: sure)

    return cond(state.rests.all(), checks, rounds)


def _pivoted(problem: Problem, state: State, own: _Own) -> State:
    """The state after the active-set method, on the one table that all problems share."""
    data, (qp, goal, _), (coef, scores, bias, _) = problem.data, own, state.point
    K, new = cast(Matrices, data.matrices).select(0).with_sides(coef.shape[-2]), np.array(coef)
    given = qp, new, qp.neg_gradient(scores), goal.inner_tol * goal.unit(bias)
    for k in np.flatnonzero(state.crawls & ~state.rests):
        new[k] = pivoting.improve(K, *member(given, k), problem.plan.newton_rows)
    if (new == coef).all():
        return state
    after = _after_round(problem, state, own, new, _times(data, net(new - coef)), 0 * state.steps)
    return after._replace(rests=state.rests | _is_within(1, goal, after.point))


def _whole_round(problem: Problem, state: State, own: _Own) -> State:
    xp, data, (qp, goal, _) = namespace(state), problem.data, own
    state = _pivoted(problem, state, own) if problem.plan.newton_rows else state
    coef, scores, bias, violation = state.point
    size = flat(coef).shape[-1]
    most = xp.ceil(_ROUND_ENTRIES / size / xp.maximum((~state.rests).sum(), 1))
    if problem.plan.newton_rows:  # rounds grow fourfold between tries of the active-set method
        most = xp.minimum(most, xp.maximum(size // 2, 3 * state.steps))
    allowed = xp.minimum(xp.minimum(_patience(problem), goal.max_steps) - state.steps, most)
    allowed = xp.where(state.rests, 0, allowed)
    excess, tol = qp.neg_gradient(scores) - qp.spread(bias), 0.9 * goal.inner_tol * goal.unit(bias)
    K, unit = cast(Matrices, data.matrices), xp.where(state.rests, 1, violation)
    given = qp, coef, excess, unit, tol, _LEAST_SHRINK, allowed
    if problem.plan.compiles_steps:
        new, steps = smo.improve_in_xla(K.table, *given)
    else:
        new, steps = smo.improve(K.with_sides(coef.shape[-2]), *given)
    after = _after_round(problem, state, own, new, _times(data, net(new - coef)), steps)
    return after._replace(crawls=steps >= allowed)


def _round(problem: Problem, state: State, own: _Own) -> State:
    (qp, goal, sets), geometry, point = own, problem.data.working, state.point
    index, first = problem.data.index[sets], state.steps.max() == 0

    def gram(rows: Array) -> Array:
        return map_batch(geometry.block, take_entries(index, rows), rows.shape[-1] ** 2, geometry.X)

    found = solve_round(
        qp, goal, point, np.True_, state.kept, gram, steps=state.steps, explore=first
    )
    moved = take_entries(index, rows_of(point.coef, found.chosen))
    added = _computed(geometry, index, moved, flat(found.new - found.old))
    coef = with_values(point.coef, found.chosen, flat(found.new))
    curvature = namespace(state).maximum(state.curvature, absolute(found.curvature).max(-1))
    after = _after_round(problem, state, own, coef, added, found.steps)
    return after._replace(kept=found.kept.astype(np.int32), curvature=curvature)


def _after_round(
    problem: Problem, state: State, own: _Own, coef: Array, added: Array, steps: Array
) -> State:
    """The state at new coefficients, whose scores have gained `added`."""
    (qp, goal, sets), steps = own, state.steps + steps
    moves = _moves(problem.data, sets, coef - state.point.coef)
    point = _point(qp, coef, state.point.scores + added)
    rests = _is_within(1, goal, point) | ~(moves[:, 0] > 0) | _is_spent(problem, goal, steps)
    return state._replace(point=point, steps=steps, moves=state.moves + moves, rests=rests)


def _patience(problem: Problem) -> int:
    return problem.plan.patience * flat(problem.qp.lower).shape[-1] + problem.plan.least_patience


def _is_spent(problem: Problem, goal: Goal, steps: Array) -> Array:
    return (steps >= _patience(problem)) | (steps >= goal.max_steps)


def _is_certain(problem: Problem, state: State, own: _Own) -> Array:
    """Whether stored entries are so exact that a problem has converged without a check."""
    if problem.data.matrices is None or not problem.plan.is_semidefinite:
        return state.done
    (qp, goal, _), (coef, scores, bias, _) = own, state.point
    error_bound = _error_bound(problem, state, own)
    least, greatest = bias_interval(qp, coef, qp.neg_gradient(scores), error_bound=error_bound)
    return (least - greatest).max(-1) <= 0.98 * ALLOWANCE * goal.inner_tol * goal.unit(bias)


def _check(problem: Problem, sharing: int, state: State, own: _Own) -> State:
    """Recompute the scores of the support vectors, and of the rows that could be violators."""
    xp, (qp, goal, sets), (coef, scores, bias, _) = namespace(state), own, state.point
    index, excess = problem.data.index[sets[::sharing]], qp.neg_gradient(scores) - qp.spread(bias)
    is_safe = violations(qp, coef, excess) < -2 * _error_bound(problem, state, own)
    at_risk = row_sums(~is_safe | (coef != 0), -2) & ~state.done[:, None]
    rows = marked_indices(xp.any(at_risk.reshape(len(index), sharing, -1), 1), index.shape[-1])
    exact = _computed(problem.data.exact, take_entries(index, rows), index, net(coef))
    rows = xp.where(state.done[:, None], index.shape[-1], xp.repeat(rows, sharing, 0))
    point = _point(qp, coef, set_entries(scores, rows, exact))
    done = _is_within(0.9 * ALLOWANCE, goal, point) | (state.checks + 1 >= _CHECKS)
    done |= _is_spent(problem, goal, state.steps) | state.done
    moves, error = (set_entries(part, rows, 0.0) for part in (state.moves, state.first_error))
    state = state._replace(moves=moves, first_error=error)
    return state._replace(point=point, checks=state.checks + 1, crawls=done, rests=done, done=done)


def _error_bound(problem: Problem, state: State, own: _Own) -> Array:
    """The worst case: a sum of n terms is within n roundings of their size (Higham 2002, 3.1)."""
    (qp, goal, sets), data, geometry = own, problem.data, problem.data.working
    curvature, index = _curvature(problem, state, sets)[:, None], data.index[sets]
    # Each entry is a sum over the features, and each change of a score a sum over the columns.
    terms = 8 * (geometry.X.shape[1] + 2) * take(geometry.magnification(), index)
    bound = geometry.epsilon * (index.shape[-1] + terms) * curvature
    bound += entry_tolerance(qp, goal)[:, None]
    if data.matrices is not None:  # whose moves count each change times its row's size
        roundings = _EXP_ROUNDINGS if isinstance(geometry.kernel, RBF) else 1
        rounding = roundings * np.finfo(data.matrices.table.dtype).eps / 2 + TABLE_ERROR
        bound = (rounding + geometry.epsilon * (index.shape[-1] + terms)) * data.sizes[sets]
    size = absolute(state.point.coef).sum((-2, -1))[:, None]
    return (state.first_error + bound * state.moves + 2.0**-52 * curvature * size)[:, None]


def _curvature(problem: Problem, state: State, sets: Array) -> Array:
    """The largest diagonal entry. The kernels that have a float32 form are 1 on the diagonal."""
    if problem.data.matrices is None and not problem.data.working.in_float32:
        return state.curvature
    return problem.data.sizes.max(-1)[sets] ** 2


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.done.all(), state.point.violation.max())


def finish(problem: Problem, state: State) -> Solution:
    xp, (qp, goal, sets) = namespace(state), _own(problem)
    has_steps, curvature = state.steps < goal.max_steps, _curvature(problem, state, sets)
    error_bound = _error_bound(problem, state, (qp, goal, sets))
    solution = summarise(
        qp,
        goal,
        snap(qp, state.point.coef, harmless_move(goal, state.point.bias, curvature)),
        state.point.scores,
        error_bound=error_bound,
        curvature=curvature,
        steps=state.steps,
        failure=xp.where(has_steps, Status.STALLED.value, Status.ITERATION_LIMIT.value),
    )
    short = (solution.info.code != 0) | (solution.info.kkt_violation > ALLOWANCE * goal.inner_tol)
    # Where the solution has just been checked, a bound for the other rows would only add checks.
    error = xp.where(state.checks > 0, np.inf, error_bound.max((-2, -1)))
    return solution._replace(needs_fallback=state.done & short & has_steps, error=error)
