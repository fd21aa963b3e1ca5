"""Steps on all the free variables at once, for ill-conditioned problems on which SMO crawls."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import top
from jaxsvm.solver import interior
from jaxsvm.solver.qp import QP, restore_sums, violations
from jaxsvm.solver.state import Phase, Problem, State, move, rows_of, working_set
from jaxsvm.status import Status
from jaxsvm.tiles import weighted_sum

SIZES = (512, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
_ADMM_STEPS = 150
_RELAXATION = 1.7
_PANEL, _STAGES = 64, 3
_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def block_size(wanted: float, last: int) -> int:
    """A new size takes a second to compile, so the last one stays unless it is far too large."""
    if wanted <= last <= max(1.6 * wanted, 1024):
        return last
    return min(size for size in SIZES if size >= wanted)


def admm_step(problem: Problem, state: State, size: int) -> State:
    """ADMM (Boyd and others 2011): one factorisation, then cheap steps that sort out the bounds.

    It starts from the current point and stops early. SMO quickly removes the error that it leaves.
    """
    chosen = _nearest_to_free(problem, state, size)
    K = problem.geometry.block(rows_of(state, chosen))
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
    matrix = jnp.where(moves[:, None] & moves[None], K, 0)
    inverse_root = _inverse_cholesky(matrix, penalty.astype(K.dtype))

    def solve(right: Array) -> Array:
        return _dot(_dot(right.astype(K.dtype), inverse_root.T), inverse_root).astype(float)

    members = (block.members[:, 0] & moves[None]).astype(float)
    responses = solve(members)
    coupling = (members[:, None] * responses[None]).sum(2)
    coupling += jnp.diag(jnp.diagonal(coupling) == 0)
    if len(coupling) == 2:  # by elimination
        responses -= (coupling[::-1].diagonal() / coupling.diagonal()[::-1])[:, None] * responses[
            ::-1
        ]
        coupling = (members[:, None] * responses[None]).sum(2)
    correction = responses / jnp.where(coupling == 0, 1, coupling).diagonal()[:, None]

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
    K = problem.geometry.block(rows_of(state, chosen))
    block, old, residual = working_set(problem, state, chosen)
    target = residual + weighted_sum(K, old[0])[None]
    block = QP(target, block.lower, block.upper, block.group, block.sums(old))
    aim = 0.1 * problem.goal.aim * problem.goal.unit(state.offset)
    new, iterations, unbounded = interior.solve_dense(K, block, aim)
    return _accept(problem, state, chosen, K, old, new, residual).update(
        steps=state.tally.steps + iterations,
        failure=jnp.where(unbounded, Status.NOT_SEPARABLE.value, 0),
    )


def _inverse_cholesky(K: Array, ridge: Array) -> Array:
    """The lower triangular W for which Wᵀ W is the inverse of K + ridge I.

    It is made of XLA's own products, panel by panel. After a LAPACK call, the BLAS threads spin for
    a tenth of a second, and halve the speed of everything else.
    """
    size, panels = len(K), -(-len(K) // _PANEL)
    K, W = jnp.pad(K, (0, panels * _PANEL - size)), jnp.zeros((0, 0), K.dtype)
    index = jnp.arange(_PANEL)

    def eliminate(j: Array, both: Array) -> Array:
        pivot = both[j] * lax.rsqrt(both[j, j])
        below = jnp.where(index > j, pivot[:_PANEL], 0)
        return jnp.where((index == j)[:, None], pivot[None], both - below[:, None] * pivot[None])

    def add_panel(panel: Array, W: Array) -> Array:
        start = panel * _PANEL
        rows = lax.dynamic_slice(K, (start, 0), (_PANEL, len(W)))
        factor = _dot(rows, W.T)
        schur = lax.dynamic_slice_in_dim(rows, start, _PANEL, 1) - _dot(factor, factor.T)
        identity = jnp.eye(_PANEL, dtype=K.dtype)
        both = lax.fori_loop(0, _PANEL, eliminate, jnp.hstack([schur + ridge * identity, identity]))
        own = (start + index)[:, None] == jnp.arange(len(W))[None]
        return lax.dynamic_update_slice(
            W, _dot(both[:, _PANEL:], own - _dot(factor, W)), (start, 0)
        )

    # W grows in stages, so that early panels do not multiply by its zeros.
    for stage in range(1, _STAGES + 1):
        done, end = len(W) // _PANEL, panels * stage // _STAGES
        if end > done:
            W = lax.fori_loop(done, end, add_panel, jnp.pad(W, (0, (end - done) * _PANEL)))
    return W[:size, :size]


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
