"""Batches of small problems: SMO on the whole Gram matrix in float64, with nothing left out.

Several problems may share a matrix, as folds do. Between rounds of SMO, a Newton step can solve for
the free variables at once, which is what SMO is slowest at.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import absolute, diagonal_of, largest, marked_indices, take_entries
from jaxsvm.backend.engine import (
    cond,
    namespace,
    select,
    update_members,
    while_loop,
)
from jaxsvm.backend.linalg import inverse, matmul, submatrix
from jaxsvm.backend.tiling import map_batch
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.tiles import unless_small
from jaxsvm.solver import smo
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.plan import FINEST_ACCURACY, Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, SUM_ROUNDING, bias_and_violation, net, restore_sums, snap
from jaxsvm.solver.result import Solution, summarise
from jaxsvm.solver.working_set import flat, rows_of, subproblem, with_values
from jaxsvm.status import Status

_EPS = 2.0**-52
# Relative to the diagonal. The inverse of a singular block then keeps half of float64's digits.
_RIDGE = 1e-9
_BATCH_COST = 16  # of a Newton step's entry against a kernel's, which keeps large ones apart


class State(NamedTuple):
    coef: Array
    scores: Array
    steps: Array
    violation: Array
    done: Array


def prepare(dataset: Dataset, _: Plan) -> tuple[Array, None]:
    """The Gram matrix of each set of rows. Apart from this, one program serves every kernel."""
    geometry = dataset.geometry(dataset.tolerance, stored=False)
    return dataset.place.run(gram_matrices, geometry, dataset.batch_index()), None


def gram_matrices(geometry: Geometry, index: Array) -> Array:
    size = index.shape[-1]
    method = unless_small(geometry.method, geometry.X, size, size, geometry.origin)
    return map_batch(geometry.replace(method=method).block, index, size * size, geometry.X)


def scores_from(K: Array, c: Array) -> Array:
    """Kc for each problem."""
    by_matrix = c.reshape(len(K), -1, c.shape[-1]).astype(K.dtype, copy=False)
    return matmul(by_matrix, K).reshape(c.shape).astype(float, copy=False)


def with_sides(K: Array, coef: Array) -> Array:
    """The matrices with a row and a column for each variable."""
    sides = coef.shape[-2]
    return K if sides == 1 else namespace(K).tile(K, (1, sides, sides))


def init(problem: Problem, start: Start) -> State:
    xp, count = namespace(start), len(start.coef)
    c = net(start.coef)
    scores = select(c.any(), lambda: scores_from(problem.data, c), xp.zeros(c.shape))
    return State(start.coef, scores, xp.zeros(count), xp.full(count, np.inf), xp.zeros(count, bool))


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """One round: a Newton step unless it is the first, and then SMO."""
    xp, plan, K, qp, goal = namespace(state), problem.plan, problem.data, problem.qp, problem.goal
    coef, scores = state.coef, state.scores
    patience = plan.patience * (qp.lower < qp.upper).sum((-2, -1)) + plan.least_patience
    limit = last = xp.minimum(patience, goal.max_steps)
    is_first = state.violation == np.inf
    if plan.newton_rows:
        due = ~state.done & ~is_first
        coef, scores = cond(
            due.any(), lambda: _newton_steps(problem, state, due), lambda: (coef, scores)
        )
        last = xp.minimum(state.steps + xp.maximum(plan.round_steps, state.steps // 2), limit)
    allowed = xp.where(state.done, 0, last - state.steps)
    wanted = xp.minimum(goal.inner_tol, plan.accuracy * goal.tol)
    # The margin of a nu-SVC is not known yet.
    exact = xp.where(goal.per_margin > 0, xp.minimum(wanted, FINEST_ACCURACY * goal.tol), wanted)
    is_exact = exact < goal.inner_tol
    is_early = is_exact & is_first & (plan.newton_rows > 0)  # a Newton step gains digits sooner
    tol = xp.where(is_exact & ~is_early, exact, goal.inner_tol)
    whole = with_sides(K, coef)
    coef, steps = smo.improve(whole, qp, coef, qp.neg_gradient(scores), 1.0, tol, 0.0, allowed)

    scores = scores_from(K, net(coef))
    bias, violation = bias_and_violation(qp, coef, qp.neg_gradient(scores))
    solved = violation <= wanted * goal.unit(bias)
    done = (
        state.done
        | solved
        | ((steps < allowed) & ~is_early)
        | ~(violation < np.inf)
        | (state.steps + steps >= limit)
    )
    return State(coef, scores, state.steps + steps, violation, done)


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.done.all(), state.violation.max())


def finish(problem: Problem, state: State) -> Solution:
    xp, goal = namespace(state), problem.goal
    failure = xp.where(
        state.steps >= goal.max_steps, Status.ITERATION_LIMIT.value, Status.STALLED.value
    )
    solution = judge(problem, state.coef, state.steps, failure)
    info = solution.info
    short = (info.kkt_violation > goal.inner_tol) & (info.steps < goal.max_steps)
    short = ((info.code == 0) & short) | (info.code == Status.STALLED.value)
    return solution._replace(needs_fallback=state.done & short)


def judge(problem: Problem, coef: Array, steps: Array, failure: Array) -> Solution:
    """The solution at `coef`, with its scores computed afresh from the matrices."""
    K, coef = problem.data, snap(problem.qp, coef)
    xp, c = namespace(coef), net(coef)
    curvature = xp.repeat(abs(diagonal_of(K)), c.size // diagonal_of(K).size, 0).reshape(c.shape)
    # No entry of a semidefinite K exceeds the geometric mean of its two diagonal entries.
    sizes = xp.sqrt(curvature)
    sizes = sizes * (sizes * abs(c)).sum(-1, keepdims=True)
    return summarise(
        problem.qp,
        problem.goal,
        coef,
        scores_from(K, c),
        error_bound=_EPS * sizes[..., None, :],
        curvature=curvature.max(-1),
        steps=steps,
        failure=failure,
    )


def _newton_steps(problem: Problem, state: State, due: Array) -> tuple[Array, Array]:
    xp, K, most = namespace(due), problem.data, problem.plan.newton_rows
    n_free = problem.qp.free(state.coef).sum((-2, -1))
    due &= (n_free > 1) & (n_free <= most)

    def steps(coef: Array, own: tuple[Array, QP, Array]) -> Array:
        step = functools.partial(_newton_step, K, most)
        size = most if xp is not np else int(n_free[due].max())
        return map_batch(lambda item: step(*item), (*own, coef), _BATCH_COST * size**2)

    own = xp.arange(len(due)) // (len(due) // len(K)), problem.qp, state.scores
    coef = cond(due.any(), lambda: update_members(steps, due, state.coef, own), lambda: state.coef)
    return coef, scores_from(K, net(coef))


def _newton_step(K: Array, most: int, matrix: Array, qp: QP, scores: Array, coef: Array) -> Array:
    """Minimise over the free variables. Each that meets a bound on the way stays there.

    This is the inner loop of an active-set method (Nocedal and Wright 2006, section 16.5). The
    problem may be a batch, and `matrix` says which of K is its own.
    """
    xp, chosen = namespace(coef), marked_indices(flat(qp.free(coef)), most)
    block, old, neg_gradient = subproblem(qp, coef, scores, chosen)
    lower, upper, size, rows = flat(block.lower), flat(block.upper), chosen.shape[-1], K.shape[-1]
    used, own = lower < upper, xp.minimum(rows_of(coef, chosen), rows - 1)
    hessian = submatrix(K.reshape(-1, rows), matrix[..., None] * rows + own, own)
    hessian = xp.where(used[..., None] & used[..., None, :], hessian, 0)
    scale = absolute(diagonal_of(hessian)).max(-1)[..., None, None]
    # Adding the groups' sums changes no feasible step, and gives their directions a curvature.
    groups = [mask.astype(float) for mask in block.by_group(used[..., None, :])]
    added = sum(group.mT * group for group in groups) / size + _RIDGE * xp.eye(size)
    inverted = inverse(hessian + (scale + (scale == 0)) * added) * used[..., None, :]
    for group in groups:  # keep to the directions that leave its sum alone
        response = matmul(inverted, group.mT)
        pivot = matmul(group, response)
        inverted = inverted - response * (response.mT / (pivot + (pivot == 0)))

    def move(carry: tuple) -> tuple:
        values, direction, inverted, moving, _ = carry
        bound = xp.where(direction > 0, upper, lower)
        speed, j = largest(xp.where(moving, direction / (bound - values), 0))
        speed, j = speed[..., None], j[..., None]
        blocked, is_j, length = speed > 1, xp.arange(size) == j, 1 / xp.maximum(speed, 1)
        values = xp.where(is_j & blocked, bound, values + length * direction)
        moving, column = moving & ~is_j & blocked, matmul(is_j[..., None, :] * 1.0, inverted)
        ratios = xp.where(moving, flat(column) / take_entries(flat(column), j), 0)
        direction = (1 - length) * (direction * moving - take_entries(direction, j) * ratios)
        return values, direction, inverted - ratios[..., None] * column, moving, blocked.any()

    direction = flat(matmul(inverted, neg_gradient.mT)) * used
    first = flat(old), direction, inverted, used, xp.asarray(True)
    new = while_loop(lambda carry: carry[-1], move, first)[0][..., None, :]
    block = block._replace(total=block.sums(old))
    new = restore_sums(block, xp.minimum(xp.maximum(new, block.lower), block.upper))
    # The step may be worse, or NaN, if K is indefinite or the block too ill-conditioned.
    change = new - old
    gain = (change * (neg_gradient - matmul(change, hessian) / 2)).sum(-1)
    error, size = absolute(block.sums(new) - block.total), absolute(old).sum(-1)
    is_better = (gain > 0) & (error <= SUM_ROUNDING * size).all(-1, keepdims=True)
    return with_values(coef, chosen, xp.where(is_better, flat(new), flat(old)))
