"""Steps on all the free variables at once, for ill-conditioned problems on which SMO crawls."""

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jaxsvm.arrays import top
from jaxsvm.solver import interior
from jaxsvm.solver.qp import QP, restore_sums, violations
from jaxsvm.solver.state import Phase, Problem, State, move, working_set
from jaxsvm.status import Status
from jaxsvm.tiles import weighted_sum

SIZES = (512, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
_ADMM_STEPS = 150
_RELAXATION = 1.7


def admm_step(problem: Problem, state: State, size: int) -> State:
    """ADMM (Boyd and others 2011): one factorisation, then cheap steps that sort out the bounds.

    It starts from the current point and stops early. SMO quickly removes the error that it leaves.
    """
    chosen = _nearest_to_free(problem, state, size)
    K = problem.geometry.block(chosen % problem.geometry.size)
    block, old, residual = working_set(problem, state, chosen)
    excess = jnp.where(block.lower < block.upper, residual - block.spread(state.offset), 0)
    free = block.free(old)
    held = ~free & (violations(block, old, excess) < 0) & (block.lower < block.upper)

    # The penalty balances the multipliers of the bounds against the free coefficients.
    multiplier = jnp.where(held, jnp.abs(excess), 0).sum() / jnp.maximum(held.sum(), 1)
    typical = jnp.where(free, jnp.abs(old), 0).sum() / jnp.maximum(free.sum(), 1)
    floor = 80 * problem.geometry.epsilon * jnp.abs(K).sum(1).max()
    penalty = jnp.maximum(jnp.maximum(multiplier, state.tally.gap / 8) / typical, floor)

    moves = (block.lower < block.upper)[0]
    identity = jnp.eye(len(K), dtype=K.dtype)
    matrix = jnp.where(moves[:, None] & moves[None], K, 0) + penalty.astype(K.dtype) * identity
    root = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    inverse_root = jax.scipy.linalg.solve_triangular(root, identity, lower=True)

    def solve(right: Array) -> Array:
        half = jnp.matmul(right.astype(K.dtype), inverse_root.T, precision=lax.Precision.HIGHEST)
        return jnp.matmul(half, inverse_root, precision=lax.Precision.HIGHEST).astype(float)

    members = (block.members[:, 0] & moves[None]).astype(float)
    responses = solve(members)
    coupling = (members[:, None] * responses[None]).sum(2)
    coupling += jnp.diag(jnp.diagonal(coupling) == 0)
    correction = jnp.linalg.solve(coupling, responses)

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        change, dual = carry
        trial = solve(excess + penalty * (change - dual))
        trial -= ((members * trial).sum(1)[:, None] * correction).sum(0)[None]
        unclipped = _RELAXATION * trial + (1 - _RELAXATION) * change + dual
        change = jnp.clip(unclipped, block.lower - old, block.upper - old)
        return change, unclipped - change

    start = jnp.zeros_like(old), jnp.where(held, excess / penalty, 0)
    change, _ = lax.fori_loop(0, _ADMM_STEPS, step, start)
    new = jnp.where(change >= block.upper - old, block.upper, old + change)
    new = jnp.where(change <= block.lower - old, block.lower, new)
    new = restore_sums(block._replace(total=block.sums(old)), new)
    return _accept(problem, state, chosen, K, old, new, residual)


def interior_step(problem: Problem, state: State, size: int) -> State:
    """Solve the block outright. This is also what proves that a hard margin does not exist."""
    chosen = _nearest_to_free(problem, state, size)
    K = problem.geometry.block(chosen % problem.geometry.size)
    block, old, residual = working_set(problem, state, chosen)
    target = residual + weighted_sum(K, old[0])[None]
    block = QP(target, block.lower, block.upper, block.group, block.sums(old))
    aim = 0.1 * problem.goal.aim * problem.goal.unit(state.offset)
    new, iterations, unbounded = interior.solve_dense(K, block, aim)
    return _accept(problem, state, chosen, K, old, new, residual).update(
        steps=state.tally.steps + iterations,
        failure=jnp.where(unbounded, Status.NOT_SEPARABLE.value, 0),
    )


def _nearest_to_free(problem: Problem, state: State, size: int) -> Array:
    qp = problem.qp
    urge = violations(qp, state.coef, qp.target - state.scores[None] - qp.spread(state.offset))
    urge = jnp.where(qp.free(state.coef), 2, urge / state.tally.gap)
    urge, chosen = top(urge.ravel(), min(size // problem.geometry.team.size, urge.size))
    return jnp.where(urge > -jnp.inf, chosen, state.coef.size)


def _accept(
    problem: Problem, state: State, chosen: Array, K: Array, old: Array, new: Array, residual: Array
) -> State:
    """Move to `new` if it is better: it may not be, or may be NaN, when K is indefinite."""
    change = (new - old)[0]
    gain = (change * (residual[0] - weighted_sum(K, change) / 2)).sum()
    return move(problem, state, chosen, old, jnp.where(gain > 0, new, old)).update(
        n_active=jnp.zeros_like(state.n_active),
        phase=Phase.WORK.value,
        epoch_gap=jnp.inf,
        travel=state.tally.travel + jnp.where(gain > 0, change * change, 0).sum(),
        newtons=state.tally.newtons + 1,
        tries=state.tally.tries + 1,
    )
