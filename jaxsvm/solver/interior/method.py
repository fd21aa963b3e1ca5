"""A primal-dual interior-point method for the QP, with the linear algebra left to the caller.

It is Mehrotra's predictor-corrector method (1992) with Gondzio's centrality correctors (1996).
Its iterates never touch a bound, so each of the last steps also rounds its prediction onto the
bounds that it is heading for. The best point seen is the answer. All of it needs float64.

Where K = HHᵀ + L for known columns H, the weights w = Hᵀc are variables of their own. The sum Hᵀc
can cancel so far that its rounding error, times a large column, swamps the scores. A Newton step
gives w directly, and leaves that error in the mismatch Hᵀc - w, where it does no harm.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import absolute, reduce_all, row_sums
from jaxsvm.backend.engine import (
    choose,
    fori_loop,
    namespace,
    while_loop,
)
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.interior.kkt_system import Solve
from jaxsvm.solver.qp import QP, SUM_ROUNDING, biases, masked_sums, restore_net_sum, restore_sums
from jaxsvm.status import Status

# Ordinary problems take 10 to 30 steps, and one with a very rare class over 100.
MAX_ITERATIONS = 200
_EPS = 2.0**-52
_PATIENCE = 10  # steps without a better answer, once the duality gap is negligible
# The Newton systems get a ridge, relative to K's diagonal. It moves no solution, but below about
# 1e-14 their rounding errors grow from step to step. It is raised when a factorisation fails.
_FIRST_RIDGE, _LAST_RIDGE = 3e-13, 1e-4
# The usual share of the way to a bound, which keeps the next system well scaled.
_TO_BOUNDARY = 0.995
_NEAR = 1e-6  # the fraction of the first duality gap below which rounding starts
_MIRRORED = 1e-10  # relative: above the rounding error of a start, which comes from long sums
_SCORE_ROUNDING = 16 * _EPS  # a dual below this, relative to the scores, is rounding error
# Rows that lie almost on the margin can defeat every guess at their bounds. After this many guesses
# they stay free, which the tolerance allows.
_STRICT_ROUNDINGS = 4
_PROJECTIONS = 6  # each gains several digits, or the active set is wrong


class Algebra(NamedTuple):
    """All that the method asks of K = HHᵀ + L. Either part may be absent.

    `weights(c)` is Hᵀc, and w is that plus `base_weights`, which makes up for a shift of the rows.
    `rounding(c)` is how far rounding error may take w from that sum.
    `scores(c, w)` is Hw + Lc. `factor(qp, scaling)` prepares to solve the Newton system, and
    `correctors` is the number of extra solves that are worth trying with each factorisation.

    If `safeguarded`, the weights may keep their own value wherever rounding allows it. Otherwise an
    answer's weights are the plain sum, which takes less time to compile.
    """

    diagonal: Array
    light_diagonal: Array  # of L
    base_weights: Array
    weights: Callable[[Array], Array]
    rounding: Callable[[Array], Array]
    scores: Callable[[Array, Array], Array]
    factor: Callable[[QP, Array], Solve]
    correctors: int
    safeguarded: bool = False


class Iterate(NamedTuple):
    """A point strictly inside the bounds.

    `slack` and `dual` have a first axis for the lower and the upper bound. The slacks are kept
    apart from `coef` so that they can fall below its rounding error. A bound that plays no part has
    slack 1 and dual 0.
    """

    coef: Array
    weights: Array
    bias: Array
    slack: Array
    dual: Array


class Candidate(NamedTuple):
    """A feasible point, whose weights are those of its coefficients to within rounding."""

    coef: Array
    weights: Array
    violation: Array
    duality_gap: Array  # infinite if a bound is


class State(NamedTuple):
    """The iterate, and the best point so far."""

    iterate: Iterate
    best: Candidate
    first_gap: Array
    term_size: Array
    curvature: Array  # K's diagonal, made positive
    ridge: Array
    misses: Array  # steps that have closed the duality gap, but not met the tolerance
    stalled: Array
    iterations: Array
    work: Array  # the steps of the last call to `advance`
    struggles: Array  # a factorisation has broken down, or rounding error may explain a miss
    diverged: Array
    done: Array


class _Direction(NamedTuple):
    """A Newton direction towards slack * dual = aim. Slacks and duals change by relative rates."""

    goal: Array
    coef: Array
    weights: Array
    bias: Array
    slack_rate: Array
    dual_rate: Array
    reach: Array  # the step length at which a slack or a dual becomes zero


def init(algebra: Algebra, qp: QP) -> State:
    """Start from a feasible point, with every variable of a group equally far across its box."""
    xp = namespace(qp)
    takes_part = qp.lower < qp.upper
    anchor = xp.where(xp.isfinite(qp.lower), qp.lower, qp.upper)
    count, *totals = masked_sums(
        takes_part, 1.0, absolute(qp.linear_term), absolute(algebra.diagonal)
    )
    term_size, diagonal_size = (total / xp.maximum(count, 1) for total in totals)
    diagonal_size = xp.where(diagonal_size > 0, diagonal_size, 1)

    # An infinite bound is replaced by one that leaves room for the group's total.
    span: Array = 2 * absolute(qp.total - masked_sums(qp.members, anchor)[0])
    span = qp.spread(span + xp.where(term_size > 0, term_size, 1) / diagonal_size)
    lower = xp.where(xp.isfinite(qp.lower), qp.lower, anchor - span)
    upper = xp.where(xp.isfinite(qp.upper), qp.upper, anchor + span)

    ends = xp.stack([lower, upper])
    sums = qp.sums(xp.concatenate([ends, abs(ends)]))
    room = xp.stack([qp.total - sums[0], sums[1] - qp.total])
    room = xp.where(room > 64 * _EPS * sums[2:], room, 0)  # a group may have no interior
    slack = qp.spread(room / xp.where(row_sums(room) > 0, row_sums(room), 1)) * (upper - lower)
    coef = xp.where(slack[0] <= slack[1], lower + slack[0], upper - slack[1])
    bounded = (slack[0] > 0) & (slack[1] > 0) & xp.isfinite(xp.stack([qp.lower, qp.upper]))

    start = coef
    if (
        len(coef) == 2
    ):  # sides that mirror each other must cancel exactly, or c is only rounding error
        mirrored = abs(row_sums(coef)) <= _MIRRORED * abs(coef[0])
        start = xp.stack([coef[0], xp.where(mirrored, -coef[0], coef[1])])
        start = xp.clip(start, qp.lower, qp.upper)
    weights = algebra.weights(row_sums(start)) + algebra.base_weights
    scores = algebra.scores(row_sums(start), weights)
    # Large columns make these scores wild. If the sums allow, the first answer is near a constant.
    (total_slack,), (wildest, excludes_zero) = reduce_all(
        [xp.where(bounded[0] | bounded[1], xp.minimum(slack[0], slack[1]), 0)],
        [
            xp.where(takes_part, absolute(scores)[None], 0),
            xp.maximum(xp.maximum(qp.lower, -qp.upper), abs(qp.spread(qp.total))),
        ],
    )
    limit = xp.where(excludes_zero > 0, np.inf, 0.1 * term_size)
    shrink = xp.where(wildest > limit, limit / wildest, 1)
    best = _judge(qp, shrink * start, shrink * weights, shrink * scores)
    centre = xp.where(term_size > 0, 2 * term_size, best.violation) * total_slack / count
    slack = xp.where(bounded, slack, 1)
    return State(
        iterate=Iterate(
            coef,
            xp.zeros_like(weights),
            xp.zeros_like(qp.total),
            slack,
            xp.where(bounded, centre / slack, 0),
        ),
        best=best,
        first_gap=centre * count,
        term_size=term_size,
        curvature=xp.where(algebra.diagonal > 0, algebra.diagonal, diagonal_size),
        ridge=xp.asarray(_FIRST_RIDGE, float),
        misses=xp.asarray(0, int),
        stalled=xp.asarray(0, int),
        iterations=xp.asarray(0, int),
        work=xp.asarray(0, int),
        struggles=xp.asarray(False),
        diverged=xp.asarray(False),
        done=~(best.violation > 0),
    )


def step(algebra: Algebra, qp: QP, state: State, tol: Scalar) -> State:
    """Factorise once and take one step."""
    xp = namespace(state.ridge)
    old, c = state.iterate, row_sums(state.iterate.coef)
    neg_gradient = qp.linear_term - algebra.scores(c, old.weights)
    least_dual_size = _SCORE_ROUNDING * (state.term_size + absolute(old.bias).max())
    stiffness = row_sums(xp.where(old.dual > 0, (old.dual + least_dual_size) / old.slack, 0))
    scaling = xp.where(stiffness > 0, 1 / (stiffness + state.ridge * algebra.light_diagonal), 0)
    solve = algebra.factor(qp, scaling)
    mismatch = algebra.weights(c) + algebra.base_weights - old.weights
    direction = _direction(solve, qp, old, neg_gradient, mismatch, algebra.correctors)

    length = xp.minimum(1, _TO_BOUNDARY * direction.reach)
    slack = old.slack * (1 + length * direction.slack_rate)
    # Sums of steps would keep the rounding error of the first, largest coefficients.
    distance = xp.where(old.dual > 0, slack, np.inf)
    coef = xp.where(distance[0] <= distance[1], qp.lower + slack[0], qp.upper - slack[1])
    new = Iterate(
        xp.where(stiffness > 0, coef, old.coef),
        old.weights + length * direction.weights,
        old.bias + length * direction.bias,
        slack,
        old.dual * (1 + length * direction.dual_rate),
    )
    score_errors = _EPS * absolute(old.coef) * state.curvature
    gap, size, score_error, unbounded_error, descent = masked_sums(
        qp.lower < qp.upper,
        row_sums(new.slack * new.dual),
        absolute(new.coef),
        score_errors,
        xp.where(xp.isinf(qp.upper - qp.lower), score_errors, 0),
        old.coef * (neg_gradient - qp.linear_term / 2),
    )
    sound = xp.isfinite(gap + size)
    small_gap = xp.maximum(1e-3 * tol, _EPS) * size
    closed = gap <= small_gap

    # Far from the optimum, rounding would spoil the answer of an interrupted solve.
    near = closed | (gap <= _NEAR * state.first_gap)
    least_dual = xp.where(state.misses >= _STRICT_ROUNDINGS, tol / 4, 0)
    coef = xp.where(near, _round_to_bounds(qp, old, direction, least_dual), new.coef)
    weights = xp.where(near, old.weights + direction.weights, new.weights)
    found = _candidate(algebra, qp, solve, coef, weights, xp.where(closed, tol, np.inf))

    # The KKT violation says little about a point until the last steps. Within tol, a later point
    # is better: it has more of its variables at their bounds.
    improved = xp.where(
        closed,
        found.violation < xp.maximum(state.best.violation, tol),
        found.duality_gap <= state.best.duality_gap,
    )
    best = choose(sound & improved, found, state.best)
    solved = best.violation <= xp.where(closed, tol, 0)

    idle = (gap <= 1e-6 * small_gap) & (best.violation >= 0.9 * state.best.violation)
    stalled = xp.where(idle, state.stalled + 1, 0)
    ridge = xp.where(sound, state.ridge, 100 * state.ridge)
    magnified = score_error > 1e-3 * tol
    iterations = state.iterations + 1
    stuck = (stalled >= _PATIENCE) | (ridge > _LAST_RIDGE) | (iterations >= MAX_ITERATIONS)
    # On an unbounded problem the coefficients grow until their rounding error rivals the linear
    # term. Inexact solves can get stuck sooner, with coefficients that would still gain by growing.
    diverged = (unbounded_error > xp.where(stuck, 1e-6, 0.01) * state.term_size) & (descent > 0)
    return state._replace(
        iterate=choose(sound, new, old),
        best=best,
        ridge=ridge,
        misses=state.misses + closed,
        stalled=stalled,
        iterations=iterations,
        struggles=state.struggles
        | ~sound
        | (closed & (magnified | (state.misses >= _STRICT_ROUNDINGS - 1))),
        diverged=diverged,
        done=solved | stuck | diverged,
    )


def advance(
    algebra: Algebra,
    qp: QP,
    state: State,
    tol_for: Callable[[Array], Scalar],
    last: Scalar,
    until_struggle: bool = False,
) -> State:
    """Take steps up to number `last`. `tol_for` gives the tolerance that suits some biases."""

    def goes_on(state: State) -> Array:
        return ~state.done & (state.iterations < last) & ~(state.struggles & until_struggle)

    after = while_loop(
        goes_on, lambda state: step(algebra, qp, state, tol_for(state.iterate.bias)), state
    )
    return after._replace(work=after.iterations - state.iterations)


def finish(state: State, tol: Scalar) -> tuple[Array, Array]:
    """The best coefficients so far, and the status to report if they are not good enough."""
    xp, unbounded = namespace(state.done), state.diverged & (state.best.violation > tol)
    failure = xp.where(state.done, Status.STALLED.value, Status.ITERATION_LIMIT.value)
    return state.best.coef, xp.where(unbounded, Status.NOT_SEPARABLE.value, failure)


def _direction(
    solve: Solve, qp: QP, point: Iterate, neg_gradient: Array, mismatch: Array, correctors: int
) -> _Direction:
    """Aim straight at the optimum, then correct for curvature and to keep clear of the bounds."""
    xp = namespace(neg_gradient)
    bounded = point.dual > 0
    products = point.slack * point.dual
    inverse_slack = xp.where(bounded, xp.array([1.0, -1.0])[:, None, None] / point.slack, 0)
    right = neg_gradient - qp.spread(point.bias)
    deficit = qp.total - qp.sums(point.coef)

    def towards(goal: Array) -> _Direction:
        pull = goal * inverse_slack
        coef, weights, bias = solve(right + pull[0] + pull[1], mismatch, deficit)
        slack_rate = coef * inverse_slack
        dual_rate = xp.where(bounded, goal / products - 1 - slack_rate, 0)
        reach = -1 / xp.minimum(slack_rate, dual_rate).min(initial=-0.5)
        return _Direction(goal, coef, weights, bias, slack_rate, dual_rate, reach)

    def products_after(direction: _Direction, length: Array) -> Array:
        return products * (1 + length * direction.slack_rate) * (1 + length * direction.dual_rate)

    # One loop serves the predictor and all correctors, so that the solve is compiled once.
    def correct(count: Array, carry: tuple) -> tuple:
        best, goal, centre = carry
        trial = towards(goal)
        best = choose((count < 2) | (trial.reach > best.reach), trial, best)
        length = xp.minimum(1, best.reach)
        pairs, gap, gap_after = masked_sums(
            bounded[0] | bounded[1],
            *(row_sums(v) for v in (bounded.astype(float), products, products_after(best, length))),
        )
        centre = xp.where(count == 0, gap / pairs * xp.minimum(gap_after / gap, 1) ** 4, centre)
        mehrotra = centre - products * best.slack_rate * best.dual_rate
        ahead = products_after(best, xp.minimum(1, 1.5 * length + 0.1))
        nudge = xp.maximum(xp.clip(ahead, 0.1 * centre, 10 * centre) - ahead, -10 * centre)
        return best, xp.where(count == 0, mehrotra, best.goal + nudge), centre

    zero = xp.zeros_like(products)
    blank = _Direction(zero, point.coef, point.weights, point.bias, zero, zero, xp.zeros(()))
    return fori_loop(0, 2 + correctors, correct, (blank, zero, blank.reach))[0]


def _round_to_bounds(qp: QP, point: Iterate, direction: _Direction, least_dual: Array) -> Array:
    """The predicted optimum, with its non-free variables exactly at their bounds.

    A variable whose dual is below `least_dual` counts as free.
    """
    xp = namespace(point.coef)
    # A bound is active if its slack falls faster than its dual: Tapia's test, which has no scale.
    active = (direction.slack_rate < direction.dual_rate) & (point.dual > least_dual)
    coef = point.coef + direction.coef
    return xp.where(active[0], qp.lower, xp.where(active[1], qp.upper, coef))


def _candidate(
    algebra: Algebra, qp: QP, solve: Solve, coef: Array, weights: Array, tol: Array
) -> Candidate:
    """A feasible point near `coef`, with weights as near to `weights` as rounding error allows."""
    xp = namespace(coef)
    coef, rounding = restore_sums(qp, xp.clip(coef, qp.lower, qp.upper)), xp.zeros_like(weights)
    if algebra.safeguarded:
        rounding = algebra.rounding(row_sums(coef))
        coef, weights = _project(algebra, qp, solve, coef, weights, rounding, tol)
    if weights.size and len(coef) == 2:  # in the weights, an offset magnifies this sum
        coef = restore_net_sum(qp, coef)
    summed = algebra.weights(row_sums(coef)) + algebra.base_weights
    weights = xp.clip(weights, summed - rounding, summed + rounding)
    return _judge(qp, coef, weights, algebra.scores(row_sums(coef), weights))


def _project(
    algebra: Algebra, qp: QP, solve: Solve, coef: Array, weights: Array, rounding: Array, tol: Array
) -> tuple[Array, Array]:
    """Move the free variables until the mismatch beyond `rounding` can move no score by `tol`.

    Putting a variable on its bound changes Hᵀc, and a large column magnifies that change.
    """
    xp = namespace(coef)
    sum_rounding = SUM_ROUNDING * masked_sums(qp.members, absolute(coef))[0]
    longest_row = xp.sqrt(algebra.diagonal.max())

    def unfinished(carry: tuple) -> Array:
        count, _, _, mismatch, deficit = carry
        excess = xp.maximum(abs(mismatch) - rounding / 2, 0)
        due = (longest_row * excess.sum() > 0.1 * tol) | (abs(deficit) > sum_rounding).any()
        return due & (count < _PROJECTIONS)

    # The moves are summed apart from `coef`: measured anew, the mismatch would be rounded again.
    def move_once(carry: tuple) -> tuple:
        count, moved, change, mismatch, deficit = carry
        move, w_move, _ = solve(xp.zeros_like(coef), mismatch, deficit)
        move = xp.clip(move, qp.lower - coef - moved, qp.upper - coef - moved)
        move = xp.where(qp.free(coef), move, 0)
        mismatch += algebra.weights(row_sums(move)) - w_move
        deficit -= masked_sums(qp.members, move)[0]
        return count + 1, moved + move, change + w_move, mismatch, deficit

    mismatch = algebra.weights(row_sums(coef)) + algebra.base_weights - weights
    first = 0, xp.zeros_like(coef), xp.zeros_like(weights), mismatch, xp.zeros_like(qp.total)
    _, moved, change, _, deficit = while_loop(unfinished, move_once, first)
    feasible = (abs(deficit) <= sum_rounding).all()
    projected = xp.clip(coef + moved, qp.lower, qp.upper), weights + change
    return choose(feasible, projected, (coef, weights))


def _judge(qp: QP, coef: Array, weights: Array, scores: Array) -> Candidate:
    xp = namespace(coef)
    neg_gradient = qp.linear_term - scores[None]
    bias, violation = biases(qp, coef, neg_gradient)
    excess = neg_gradient - qp.spread(bias)
    terms = (xp.where(excess > 0, qp.upper, qp.lower) - coef) * excess
    terms = xp.where(xp.isinf(qp.upper - qp.lower), np.inf, terms)
    return Candidate(coef, weights, violation, masked_sums(qp.lower < qp.upper, terms)[0])
