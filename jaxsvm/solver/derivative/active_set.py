"""Which variables are free at the optimum. The derivative depends on exactly that.

A solver that stops at a tolerance may have some on the wrong side of a kink. Newton steps on the
free variables, which drop those that cross a bound and add those that violate one, reach the exact
optimum from there (Nocedal and Wright 2006, section 16.5). All of this needs float64.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsvm.backend import compiled
from jaxsvm.backend.arrays import largest, marked_first, row_sums, take
from jaxsvm.backend.engine import cond, while_loop
from jaxsvm.backend.tiling import Tiling
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.split_rows import AnyRows
from jaxsvm.kernels.tiles import kernel_product, tolerance_for
from jaxsvm.solver.derivative import free_system
from jaxsvm.solver.qp import QP, biases, violations
from jaxsvm.solver.result import Solution
from jaxsvm.sparse import Rows

# A violation counts as none below this part of the scores' range, or their rounding error.
_EXACT, _ROUNDING = 1e-9, 1e-13
_FEASIBLE = 1e-12  # the error in a group's sum, relative to the coefficients
_STEPS = 8  # after as many, more work by the solver is the quicker way
_NEAR = 0.02  # scores this close to the margin are recomputed, since float32 may have made them


class ActiveSet(NamedTuple):
    """How each variable moves with the problem. The fields are floats, to pass through a JVP.

    `side` is 0 for a variable that stays on the margin, and otherwise the sign of the bound that it
    follows. `anchors` has, for each group, weights on the variables that end its bias's interval.
    """

    side: Array
    anchors: Array


def identify(qp: QP, solution: Solution, slack: Array) -> ActiveSet:
    """The active set of an exact solution.

    If rows repeat, or outnumber the kernel's dimension, the optimum is not unique, and a variable
    at its bound in this one may be free in another. So all within `slack` of the margin count
    as free: wherever the derivative exists, they stay on it.
    """
    coef, neg_gradient = solution.coef, qp.linear_term - solution.scores[None]
    excess = neg_gradient - qp.spread(solution.bias)
    accuracy = _resolution(qp, solution.scores, 0) + 2 * solution.info.kkt_violation
    movable = qp.lower < qp.upper
    free = qp.free(coef) | (movable & (jnp.abs(excess) <= accuracy + slack))
    # A variable with no room, such as one of zero weight, follows the bound that it presses on.
    at_upper = jnp.where(movable, coef >= qp.upper, excess > 0)
    return ActiveSet(
        jnp.where(free, 0.0, jnp.where(at_upper, 1.0, -1.0)), _anchors(qp, coef, neg_gradient)
    )


class _Iterate(NamedTuple):
    """The scores of `rows` have yet to see `pending`."""

    coef: Array
    scores: Array
    rows: Array
    pending: Array
    bias: Array
    violation: Array
    exact: Array
    steps: Array


def polish(
    kernel: Kernel, X: Rows, qp: QP, solution: Solution, memory: float
) -> tuple[Solution, Array]:
    """The exact optimum and True, or else `solution` as it is and False."""
    resolution = _resolution(qp, solution.scores, _EXACT)
    first_gradient = qp.linear_term - solution.scores[None]
    near = jnp.abs(first_gradient - qp.spread(solution.bias)) < _NEAR
    near = (near | qp.free(solution.coef)).any(0)

    def step(old: _Iterate) -> _Iterate:
        coef = old.coef
        added = product(kernel, X.astype(float), old.rows, old.pending != 0, old.pending)
        scores = old.scores + jnp.where(old.rows, added, 0)
        neg_gradient, deficit = qp.linear_term - scores[None], qp.total - qp.sums(coef)
        bias, violation = biases(qp, coef, neg_gradient)
        excess, free = neg_gradient - qp.spread(bias), qp.free(coef)
        feasible = jnp.abs(deficit).max() <= _FEASIBLE * jnp.abs(coef).sum()
        exact = feasible & (violation <= resolution)
        # Only at the optimum over the free variables do the others' multipliers tell the truth.
        violates = violations(qp, coef, excess) > resolution / 2
        moves = free | (violates & feasible & ~(free & violates).any())

        def newton() -> Array:
            right = jnp.where(moves, excess, 0), deficit
            change = free_system.solve_quickly(kernel, X, qp.group, moves, right, memory)
            return jnp.clip(coef + change, qp.lower, qp.upper)

        stops = exact | (old.steps == _STEPS) | (moves.sum() > free_system.quick_size(memory))
        new = cond(stops, lambda: coef, newton)
        rows, pending = jnp.ones_like(near), row_sums(new - coef)
        return _Iterate(new, scores, rows, pending, bias, violation, exact, old.steps + 1)

    def unfinished(last: _Iterate) -> Array:
        moved = (last.steps == 0) | (jnp.abs(last.pending).max() > 0)  # NaN ends it too
        return (solution.info.code == 0) & moved

    first = _Iterate(
        solution.coef,
        jnp.where(near, 0, solution.scores),
        near,
        row_sums(solution.coef),
        solution.bias,
        solution.info.kkt_violation,
        jnp.asarray(False),
        jnp.int32(0),
    )
    last = while_loop(unfinished, step, first)
    gain = (last.coef - solution.coef) * (first_gradient + qp.linear_term - last.scores[None]) / 2
    violation = jnp.maximum(last.violation, 0)
    polished = solution._replace(
        coef=last.coef,
        scores=last.scores,
        bias=last.bias,
        safe_bias=last.bias + violation,
        info=solution.info.replace(
            objective=solution.info.objective + gain.sum(), kkt_violation=violation
        ),
    )
    return jax.tree.map(functools.partial(jnp.where, last.exact), polished, solution), last.exact


def product(
    kernel: Kernel, X: AnyRows, rows: Array, columns: Array, c: Array, like: Array | None = None
) -> Array:
    """Kc on the marked rows, for a c that is zero, or does not matter, outside the marked columns.

    Its accuracy suits a vector `like` c. Give one if c is a tangent, in which it must be linear.
    """
    tolerance = tolerance_for(c if like is None else like)
    return compiled.trace(_product, kernel, X, rows, columns, c, tolerance)


def _product(
    kernel: Kernel, X: AnyRows, rows: Array, columns: Array, c: Array, tolerance: Scalar
) -> Array:
    tiles = Tiling(min(len(c), 128), min(len(c), 512))  # the marked rows are usually few
    if len(c) <= tiles.height:
        return kernel_product(kernel, X, X, c, tolerance, tiles)
    (row_order, n_rows), (column_order, n_columns) = marked_first(rows), marked_first(columns)
    left, right = take(X, row_order), take(X, column_order)
    sums = kernel_product(
        kernel, left, right, c[column_order], tolerance, tiles, (n_rows, n_columns)
    )
    return jnp.zeros_like(c).at[row_order].set(sums, unique_indices=True)


def _resolution(qp: QP, scores: Array, part: float) -> Array:
    """The rounding error of a gradient, plus a `part` of the scores' range."""
    takes_part = (qp.lower < qp.upper).any(0)
    high, low = (
        scores.max(initial=-jnp.inf, where=takes_part),
        scores.min(initial=jnp.inf, where=takes_part),
    )
    size = jnp.abs(qp.linear_term).max() + jnp.maximum(high, -low)
    return jnp.maximum(part * (high - low) + _ROUNDING * size, 0)


def _anchors(qp: QP, coef: Array, neg_gradient: Array) -> Array:
    can_move = jnp.stack([coef < qp.upper, coef > qp.lower])[:, None] & qp.members[None]
    ends = jnp.where(can_move, jnp.stack([neg_gradient, -neg_gradient])[:, None], -jnp.inf)
    value, index = largest(ends.reshape(2, len(qp.total), -1))
    chosen = (jnp.arange(coef.size) == index[..., None]) & jnp.isfinite(value)[..., None]
    weights = chosen.sum(0) / jnp.maximum(chosen.sum((0, 2)), 1)[:, None]
    return weights.reshape(qp.members.shape)
