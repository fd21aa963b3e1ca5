"""What every algorithm is asked for, and what it returns. Each may be a batch, on leading axes."""

from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import absolute
from jaxsvm.backend.collectives import ONE_DEVICE, Collectives
from jaxsvm.backend.engine import choose, namespace
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.tiles import ENTRY_ERROR
from jaxsvm.solver.qp import QP, bias_interval, biases
from jaxsvm.status import FitInfo, Status

# A certain violation of this many tols passes. The rest of the promised 2 is left for rounding.
ALLOWANCE = 1.95
_LEAST_MARGIN = 1e-9  # below this, dividing by the margin would leave only rounding error


class Goal(NamedTuple):
    """An algorithm works to a KKT violation of `inner_tol`, and converges if sure of 2 * `tol`.

    nu-SVC divides its solution by the margin, half the distance between its two biases. For it,
    `per_margin` is true, and both tolerances hold after that division.
    """

    tol: Scalar
    inner_tol: Scalar
    max_steps: Scalar
    per_margin: Scalar

    def unit(self, bias: Array) -> Scalar:
        """The size of score against which the tolerances are measured."""
        if bias.shape[-1] <= 1:
            return 1.0
        xp = namespace(self, bias)
        margin = xp.minimum(xp.maximum((bias[..., 1] - bias[..., 0]) / 2, _LEAST_MARGIN), 1)
        return xp.where(self.per_margin, margin, 1.0)


def harmless_move(goal: Goal, bias: Array, curvature: Scalar) -> Scalar:
    """A change of one coefficient that moves no score by more than a thousandth of `tol`."""
    return 1e-3 * goal.tol * goal.unit(bias) / curvature


def entry_tolerance(qp: QP, goal: Goal) -> Array:
    """An error in each kernel entry that moves no score by more than a hundredth of `tol`.

    nu-SVC divides its scores by a margin that is not yet known, so the least one is assumed.
    """
    xp = namespace(qp, goal)
    error = 0.01 * goal.tol / xp.maximum((qp.upper - qp.lower).sum((-2, -1)), 1)
    return xp.minimum(error * xp.where(goal.per_margin, _LEAST_MARGIN, 1.0), ENTRY_ERROR)


class Solution(NamedTuple):
    """A solved QP.

    `scores` is Kc. `safe_bias` is the least bias for which no variable violates its upper bound's
    condition. `sensitivity` times a relative error in the coefficients is the error in the scores.
    `needs_fallback` asks for the plan's next algorithm. `error` is the worst case for any score, or
    infinite. `weights` is the normal of the hyperplane if the kernel is linear, and otherwise None.
    """

    coef: Array
    bias: Array
    safe_bias: Array
    scores: Array
    sensitivity: Array
    info: FitInfo
    needs_fallback: Array
    error: Array
    weights: Array | None = None


def summarise(
    qp: QP,
    goal: Goal,
    coef: Array,
    scores: Array,
    *,
    error_bound: Scalar,
    curvature: Scalar,
    steps: Array,
    failure: Scalar,
    devices: Collectives = ONE_DEVICE,
) -> Solution:
    """Judge `coef`, whose `scores` are within `error_bound`. If it fails, report `failure`."""
    xp, neg_gradient = namespace(coef, scores), qp.neg_gradient(scores)
    bias, violation = biases(qp, coef, neg_gradient, devices)
    least, greatest = bias_interval(qp, coef, neg_gradient, devices, error_bound)
    excess = neg_gradient - qp.spread(bias)
    room = xp.where(excess > 0, qp.upper, qp.lower) - coef
    terms = [
        coef * (qp.linear_term - scores[..., None, :] / 2),
        xp.where(xp.isinf(room), -coef, room) * excess,
        xp.where(qp.free(coef), coef * coef, 0),
    ]
    objective, duality_gap, free_squares = devices.reduce(terms)[0]

    # A wide margin divides the scores' rounding error too, so the verdict allows for it.
    unit, margin = goal.unit(bias), (bias[..., -1] - bias[..., 0]) / 2
    scale = xp.where(goal.per_margin, xp.maximum(unit, margin), unit)
    code = xp.where((least - greatest).max(-1) <= ALLOWANCE * goal.tol * scale, 0, failure)
    no_margin = (unit <= _LEAST_MARGIN) & ((code == 0) | (code == Status.STALLED.value))
    code = xp.where(no_margin, Status.NO_MARGIN.value, code)
    code = xp.where(xp.isfinite(objective + curvature), code, Status.OVERFLOW.value)
    info = FitInfo(
        code.astype(float), steps.astype(float), objective, xp.maximum(violation, 0), duality_gap
    )
    safe_bias = xp.where(xp.isfinite(least), xp.maximum(least, bias), bias)
    sensitivity = curvature * xp.sqrt(free_squares)
    needs_fallback, error = xp.zeros(code.shape, bool), xp.full(code.shape, np.inf)
    return Solution(coef, bias, safe_bias, scores, sensitivity, info, needs_fallback, error)


def is_final(solution: Solution) -> Array:
    """Whether no other algorithm could do better: it has converged, or has no solution."""
    code = solution.info.code
    return (code == 0) | (code == Status.NOT_SEPARABLE.value)


def better(earlier: Solution, later: Solution) -> Solution:
    """The later of two attempts at one problem, unless it failed and is further from optimal."""
    was_solved = earlier.info.code == 0
    is_worse = absolute(later.info.duality_gap) > absolute(earlier.info.duality_gap)
    keeps = (later.info.code != 0) & (was_solved | (is_worse & ~is_final(later)))
    best = choose(keeps, earlier, later)
    code = namespace(keeps).where(was_solved, best.info.code, later.info.code)
    info = best.info.replace(code=code, steps=earlier.info.steps + later.info.steps)
    return best._replace(info=info, needs_fallback=later.needs_fallback)
