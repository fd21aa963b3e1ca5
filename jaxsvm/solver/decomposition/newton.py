"""Steps on all the free variables at once, for ill-conditioned problems on which SMO crawls."""

import numpy as np

from jaxsvm.backend.arrays import top
from jaxsvm.backend.engine import fori_loop, namespace
from jaxsvm.backend.linalg import inverse_cholesky, matmul
from jaxsvm.backend.types import Array
from jaxsvm.kernels.tiles import weighted_sum
from jaxsvm.solver.decomposition.state import Phase, State, move
from jaxsvm.solver.interior.gram import solve_gram
from jaxsvm.solver.problem import Problem
from jaxsvm.solver.qp import QP, restore_sums, violations
from jaxsvm.solver.working_set import rows_of, subproblem
from jaxsvm.status import Status

_ADMM_STEPS = 150  # they take about as long as the factorisation
_RELAXATION = 1.7  # within the range that Boyd and others advise


def admm_step(problem: Problem, state: State, size: int) -> State:
    """ADMM (Boyd and others 2011): one factorisation, then cheap steps that sort out the bounds.

    It starts from the current point and stops early. SMO quickly removes the error that it leaves.
    """
    xp, chosen = namespace(state.coef), _nearest_to_free(problem, state, size)
    K = problem.data.block(rows_of(state.coef, chosen))
    block, old, neg_gradient = subproblem(
        problem.qp, state.coef, state.scores, chosen, problem.data.devices
    )
    excess = xp.where(block.lower < block.upper, neg_gradient - block.spread(state.bias), 0)
    free = block.free(old)
    held = ~free & (violations(block, old, excess) < 0) & (block.lower < block.upper)

    # The penalty balances the multipliers of the bounds against the free coefficients.
    multiplier = xp.where(held, abs(excess), 0).sum() / xp.maximum(held.sum(), 1)
    typical = xp.where(free, abs(old), 0).sum() / xp.maximum(free.sum(), 1)
    floor = 80 * problem.data.epsilon * abs(K).sum(1).max()
    penalty = xp.maximum(xp.maximum(multiplier, state.counters.violation / 8) / typical, floor)

    moves = (block.lower < block.upper)[0]
    matrix = xp.where(moves[:, None] & moves[None], K, 0)
    inverse_root = inverse_cholesky(matrix, penalty.astype(K.dtype))

    def solve(right: Array) -> Array:
        return matmul(matmul(right.astype(K.dtype), inverse_root.T), inverse_root).astype(float)

    members = (block.members[:, 0] & moves[None]).astype(float)
    responses = solve(members)
    coupling = (members[:, None] * responses[None]).sum(2)
    coupling += xp.diag(xp.diagonal(coupling) == 0)
    if len(coupling) == 2:  # by elimination
        responses -= (coupling[::-1].diagonal() / coupling.diagonal()[::-1])[:, None] * responses[
            ::-1
        ]
        coupling = (members[:, None] * responses[None]).sum(2)
    correction = responses / xp.where(coupling == 0, 1, coupling).diagonal()[:, None]

    least, most = block.lower - old, block.upper - old

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        change, dual = carry
        trial = solve(excess + penalty * (change - dual))
        trial -= ((members * trial).sum(1)[:, None] * correction).sum(0)[None]
        unclipped = _RELAXATION * trial + (1 - _RELAXATION) * change + dual
        change = xp.minimum(xp.maximum(unclipped, least), most)
        return change, unclipped - change

    start = xp.zeros_like(old), xp.where(held, excess / penalty, 0)
    change, _ = fori_loop(0, _ADMM_STEPS, step, start)
    new = xp.where(change >= block.upper - old, block.upper, old + change)
    new = xp.where(change <= block.lower - old, block.lower, new)
    new = restore_sums(block._replace(total=block.sums(old)), new)
    return _accept(problem, state, chosen, K, old, new, neg_gradient)


def interior_step(problem: Problem, state: State, size: int) -> State:
    """Solve the block outright. This is also what proves that a hard margin does not exist."""
    xp, chosen = namespace(state.coef), _nearest_to_free(problem, state, size)
    K = problem.data.block(rows_of(state.coef, chosen))
    block, old, neg_gradient = subproblem(
        problem.qp, state.coef, state.scores, chosen, problem.data.devices
    )
    linear_term = neg_gradient + weighted_sum(K, old[0])[None]
    block = QP(linear_term, block.lower, block.upper, block.group, block.sums(old))
    inner_tol = 0.1 * problem.goal.inner_tol * problem.goal.unit(state.bias)
    new, iterations, unbounded = solve_gram(K, block, inner_tol)
    return _accept(problem, state, chosen, K, old, new, neg_gradient).update(
        steps=state.counters.steps + iterations,
        failure=xp.where(unbounded, Status.NOT_SEPARABLE.value, 0),
    )


def _nearest_to_free(problem: Problem, state: State, size: int) -> Array:
    xp, qp = namespace(state.coef), problem.qp
    priority = violations(qp, state.coef, qp.neg_gradient(state.scores) - qp.spread(state.bias))
    priority = xp.where(qp.free(state.coef), 2, priority / state.counters.violation)
    priority, chosen = top(priority.ravel(), min(size // problem.data.devices.size, priority.size))
    return xp.where(priority > -np.inf, chosen, state.coef.size)


def _accept(
    problem: Problem,
    state: State,
    chosen: Array,
    K: Array,
    old: Array,
    new: Array,
    neg_gradient: Array,
) -> State:
    """Move to `new` if it is better: it may not be, or may be NaN, when K is indefinite."""
    xp, change = namespace(new), (new - old)[0]
    gain = (change * (neg_gradient[0] - weighted_sum(K, change) / 2)).sum()
    return move(problem, state, chosen, old, xp.where(gain > 0, new, old)).update(
        n_active=xp.zeros_like(state.n_active),
        phase=Phase.WORK.value,
        epoch_goal=np.inf,
        squared_moves=state.counters.squared_moves + xp.where(gain > 0, change * change, 0).sum(),
        newtons=state.counters.newtons + 1,
        tries=state.counters.tries + 1,
    )
