"""A primal-dual interior-point method for the QP, with the linear algebra left to the caller.

It is Mehrotra's predictor-corrector method (1992) with Gondzio's centrality correctors (1996).
Its iterates never touch a bound, so each of the last steps also rounds its prediction onto the
bounds that it is heading for. The point with the least KKT violation is the answer. All of it
needs float64.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import row_sums
from jaxsvm.solver.qp import QP, masked_sums, offset_interval, restore_sums

MAX_ITERATIONS = 200
_EPS = 2.0**-52
_PATIENCE = 6  # steps without a better answer, once the gap is negligible
# The Newton systems get a ridge, relative to K's diagonal. It moves no solution, but below about
# 1e-14 their rounding errors grow from step to step. It is raised when a factorisation fails.
_FIRST_RIDGE, _LAST_RIDGE = 3e-13, 1e-4
_TO_BOUNDARY = 0.995
_NEAR = 1e-6  # the fraction of the first duality gap below which rounding starts
_Tree = TypeVar("_Tree")


class Algebra(NamedTuple):
    """All that the method asks of K.

    `product(c)` is Kc. `factor(weight)` returns a function that solves (K + diag(1 / weight)) c = r
    for c, with c = 0 where the weight is 0. It may be inexact, and gives NaN if it breaks down.
    `correctors` is the number of extra solves that are worth trying with each factorisation.
    """

    diagonal: Array
    product: Callable[[Array], Array]
    factor: Callable[[Array], Callable[[Array], Array]]
    correctors: int


class Iterate(NamedTuple):
    """A point strictly inside the bounds.

    `slack` and `dual` have a first axis for the lower and the upper bound. The slacks are kept
    apart from `coef` so that they can fall below its rounding error. A bound that plays no part has
    slack 1 and dual 0.
    """

    coef: Array
    offset: Array
    slack: Array
    dual: Array


class State(NamedTuple):
    """The iterate, and the best point so far with its KKT violation."""

    iterate: Iterate
    best: Array
    violation: Array
    first_gap: Array
    target_size: Array
    curvature: Array  # K's diagonal, made positive
    ridge: Array
    stalled: Array
    iterations: Array
    diverged: Array
    done: Array


class _Direction(NamedTuple):
    """A Newton direction towards slack * dual = aim. Slacks and duals change by relative rates."""

    aim: Array
    coef: Array
    offset: Array
    slack_rate: Array
    dual_rate: Array
    reach: Array  # the step length at which a slack or a dual becomes zero


def init(algebra: Algebra, qp: QP) -> State:
    """Start from a feasible point, with every variable of a group equally far across its box."""
    takes_part = qp.lower < qp.upper
    anchor = jnp.where(jnp.isfinite(qp.lower), qp.lower, qp.upper)
    count, *sums = masked_sums(takes_part, 1.0, jnp.abs(qp.target), jnp.abs(algebra.diagonal))
    target_size, diagonal_size = (total / jnp.maximum(count, 1) for total in sums)
    diagonal_size = jnp.where(diagonal_size > 0, diagonal_size, 1)

    # An infinite bound is replaced by one that leaves room for the group's total.
    span = 2 * jnp.abs(qp.total - masked_sums(qp.members, anchor)[0])
    span = qp.spread(span + jnp.where(target_size > 0, target_size, 1) / diagonal_size)
    lower = jnp.where(jnp.isfinite(qp.lower), qp.lower, anchor - span)
    upper = jnp.where(jnp.isfinite(qp.upper), qp.upper, anchor + span)

    ends = jnp.stack([lower, upper])
    sums = qp.sums(jnp.concatenate([ends, jnp.abs(ends)]))
    room = jnp.stack([qp.total - sums[0], sums[1] - qp.total])
    room = jnp.where(room > 64 * _EPS * sums[2:], room, 0)  # a group may have no interior
    slack = qp.spread(room / jnp.where(row_sums(room) > 0, row_sums(room), 1)) * (upper - lower)
    coef = jnp.where(slack[0] <= slack[1], lower + slack[0], upper - slack[1])
    bounded = (slack[0] > 0) & (slack[1] > 0) & jnp.isfinite(jnp.stack([qp.lower, qp.upper]))

    residual = qp.target - algebra.product(row_sums(coef))
    violation = _violation(qp, coef, residual)
    dual_size = jnp.where(target_size > 0, 2 * target_size, violation)
    centre = (
        dual_size * masked_sums(bounded[0] | bounded[1], jnp.minimum(slack[0], slack[1]))[0] / count
    )
    slack = jnp.where(bounded, slack, 1)
    return State(
        iterate=Iterate(
            coef, jnp.zeros_like(qp.total), slack, jnp.where(bounded, centre / slack, 0)
        ),
        best=coef,
        violation=violation,
        first_gap=centre * count,
        target_size=target_size,
        curvature=jnp.where(algebra.diagonal > 0, algebra.diagonal, diagonal_size),
        ridge=jnp.asarray(_FIRST_RIDGE, float),
        stalled=jnp.asarray(0, int),
        iterations=jnp.asarray(0, int),
        diverged=jnp.asarray(False),
        done=~(violation > 0),
    )


def step(algebra: Algebra, qp: QP, state: State, tol: float | Array) -> State:
    """Factorise once and take one step."""
    old = state.iterate
    residual = qp.target - algebra.product(row_sums(old.coef))
    direction = _direction(algebra, qp, old, residual, state.ridge * state.curvature)

    length = jnp.minimum(1, _TO_BOUNDARY * direction.reach)
    new = Iterate(
        old.coef + length * direction.coef,
        old.offset + length * direction.offset,
        old.slack * (1 + length * direction.slack_rate),
        old.dual * (1 + length * direction.dual_rate),
    )
    gap, size, noise, descent = masked_sums(
        qp.lower < qp.upper,
        row_sums(new.slack * new.dual),
        jnp.abs(new.coef),
        jnp.where(jnp.isinf(qp.upper - qp.lower), _EPS * jnp.abs(old.coef) * state.curvature, 0),
        old.coef * (residual - qp.target / 2),
    )
    sound = jnp.isfinite(gap + size)
    small_gap = jnp.maximum(1e-3 * tol, _EPS) * size
    closed = gap <= small_gap

    def rounded() -> tuple[Array, Array]:
        coef = _round_to_bounds(qp, old, direction)
        return coef, qp.target - algebra.product(row_sums(coef))

    # Far from the optimum, rounding would cost time and spoil the answer of an interrupted solve.
    near = closed | (gap <= _NEAR * state.first_gap)
    candidate, its_residual = lax.cond(
        near, rounded, lambda: (jnp.clip(old.coef, qp.lower, qp.upper), residual)
    )
    violation = _violation(qp, candidate, its_residual)
    # Within tol, a later point is better: it has more of its variables at their bounds.
    improved = sound & (~near | (violation < jnp.maximum(state.violation, tol)))
    violation = jnp.where(improved, violation, state.violation)
    solved = violation <= jnp.where(closed, tol, 0)

    # On an unbounded problem the coefficients grow until their rounding error rivals the targets.
    diverged = (noise > 0.01 * state.target_size) & (descent > 0)
    idle = (gap <= 1e-6 * small_gap) & (violation >= 0.9 * state.violation)
    stalled = jnp.where(idle, state.stalled + 1, 0)
    ridge = jnp.where(sound, state.ridge, 100 * state.ridge)
    iterations = state.iterations + 1
    stuck = (stalled >= _PATIENCE) | (ridge > _LAST_RIDGE) | (iterations >= MAX_ITERATIONS)
    return state._replace(
        iterate=_choose(sound, new, old),
        best=jnp.where(improved, candidate, state.best),
        violation=violation,
        ridge=ridge,
        stalled=stalled,
        iterations=iterations,
        diverged=diverged,
        done=solved | stuck | diverged,
    )


def finish(state: State, tol: float | Array) -> tuple[Array, Array]:
    """The best coefficients so far, and whether the QP is unbounded as far as float64 can tell."""
    return state.best, state.diverged & (state.violation > tol)


def solve_dense(K: Array, qp: QP, tol: float | Array) -> tuple[Array, Array, Array]:
    """Solve the QP for an explicit symmetric K, by Cholesky factorisations.

    Returns the coefficients, the number of factorisations, and whether the QP is unbounded. The
    coefficients are always feasible; they may miss `tol` if K is indefinite or float64 too coarse.
    """
    algebra = dense_algebra(K)
    state = lax.while_loop(
        lambda state: ~state.done, lambda state: step(algebra, qp, state, tol), init(algebra, qp)
    )
    coef, unbounded = finish(state, tol)
    return coef, state.iterations, unbounded


def dense_algebra(K: Array) -> Algebra:
    """The algebra of an explicit symmetric K."""

    def product(c: Array) -> Array:
        return jnp.matmul(K, c, precision=lax.Precision.HIGHEST)

    def factor(weight: Array) -> Callable[[Array], Array]:
        root = jnp.sqrt(weight)
        solve = cholesky_solver(root[:, None] * K * root[None, :])
        return lambda right: root * solve(root * right)

    return Algebra(jnp.diagonal(K), product, factor, correctors=2)


def cholesky_solver(matrix: Array) -> Callable[[Array], Array]:
    """Factorise I + matrix, which is symmetric, and return the function that solves with it."""
    # The transpose spares a copy, because LAPACK stores by column.
    shifted = (matrix + jnp.eye(len(matrix), dtype=matrix.dtype)).T
    lower = lax.linalg.cholesky(shifted, symmetrize_input=False)
    return lambda right: jax.scipy.linalg.cho_solve((lower, True), right)


def _direction(
    algebra: Algebra, qp: QP, point: Iterate, residual: Array, ridge: Array
) -> _Direction:
    """Aim straight at the optimum, then correct for curvature and to keep clear of the bounds."""
    bounded = point.dual > 0
    products = point.slack * point.dual
    inverse_slack = jnp.where(bounded, jnp.array([1.0, -1.0])[:, None, None] / point.slack, 0)
    stiffness = row_sums(point.dual / point.slack)
    weight = jnp.where(stiffness > 0, 1 / (stiffness + ridge), 0)
    solve = _newton_solver(algebra, qp, weight)
    right = residual - qp.spread(point.offset)
    deficit = qp.total - qp.sums(point.coef)

    def towards(aim: Array) -> _Direction:
        pull = aim * inverse_slack
        coef, offset = solve(right + pull[0] + pull[1], deficit)
        slack_rate = coef * inverse_slack
        dual_rate = jnp.where(bounded, aim / products - 1 - slack_rate, 0)
        reach = -1 / jnp.minimum(slack_rate, dual_rate).min(initial=-0.5)
        return _Direction(aim, coef, offset, slack_rate, dual_rate, reach)

    def products_after(direction: _Direction, length: Array) -> Array:
        return products * (1 + length * direction.slack_rate) * (1 + length * direction.dual_rate)

    # One loop serves the predictor and all correctors, so that the solve is compiled once.
    def correct(count: Array, carry: tuple) -> tuple:
        best, aim, centre = carry
        trial = towards(aim)
        best = _choose((count < 2) | (trial.reach > best.reach), trial, best)
        length = jnp.minimum(1, best.reach)
        pairs, gap, gap_after = masked_sums(
            weight > 0,
            *(row_sums(v) for v in (bounded.astype(float), products, products_after(best, length))),
        )
        centre = jnp.where(count == 0, gap / pairs * jnp.minimum(gap_after / gap, 1) ** 4, centre)
        mehrotra = centre - products * best.slack_rate * best.dual_rate
        ahead = products_after(best, jnp.minimum(1, 1.5 * length + 0.1))
        nudge = jnp.maximum(jnp.clip(ahead, 0.1 * centre, 10 * centre) - ahead, -10 * centre)
        return best, jnp.where(count == 0, mehrotra, best.aim + nudge), centre

    zero = jnp.zeros_like(products)
    blank = _Direction(zero, point.coef, point.offset, zero, zero, jnp.zeros(()))
    return lax.fori_loop(0, 2 + algebra.correctors, correct, (blank, zero, blank.reach))[0]


def _newton_solver(
    algebra: Algebra, qp: QP, weight: Array
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """Solve Kc + coef / weight + offset = right for coef and offset, given coef's group sums."""
    row_weight = row_sums(weight)
    share = weight / jnp.where(row_weight > 0, row_weight, 1)
    solve_rows = algebra.factor(row_weight)

    def solve_sides(right: Array) -> Array:
        coef = share * solve_rows(row_sums(share * right))
        if len(weight) == 2:  # the two sides of a row can also move against each other
            coef += weight * share[::-1] * (right - right[::-1])
        return coef

    responses = lax.map(solve_sides, qp.members.astype(weight.dtype))
    schur = jnp.stack(masked_sums(qp.members, *responses), axis=1)
    schur += jnp.diag(jnp.diagonal(schur) == 0)  # a group in which nothing can move

    def solve(right: Array, sums: Array) -> tuple[Array, Array]:
        coef = solve_sides(right)
        excess = masked_sums(qp.members, coef)[0] - sums
        offset = excess / schur[0] if len(sums) == 1 else jnp.linalg.solve(schur, excess)
        return coef - row_sums(offset[:, None, None] * responses), offset

    return solve


def _round_to_bounds(qp: QP, point: Iterate, direction: _Direction) -> Array:
    """The predicted optimum, feasible and with its non-free variables exactly at their bounds."""
    # A bound is active if its slack falls faster than its dual: Tapia's test, which has no scale.
    active = direction.slack_rate < direction.dual_rate
    coef = jnp.clip(point.coef + direction.coef, qp.lower, qp.upper)
    coef = jnp.where(active[0], qp.lower, jnp.where(active[1], qp.upper, coef))

    return restore_sums(qp, coef)


def _violation(qp: QP, coef: Array, residual: Array) -> Array:
    least, greatest = offset_interval(qp, coef, residual)
    return (least - greatest).max()


def _choose(condition: Array, chosen: _Tree, other: _Tree) -> _Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
