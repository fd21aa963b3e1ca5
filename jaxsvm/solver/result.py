"""What every solver is asked for, and what it returns."""

from typing import Any, NamedTuple

from jax import Array

from jaxsvm.arrays import namespace
from jaxsvm.solver.qp import QP, offset_interval, offsets
from jaxsvm.solver.team import SOLO, Team
from jaxsvm.status import FitInfo, Status
from jaxsvm.tiles import ENTRY_ERROR

# A certain violation of this many tols passes. The rest of the promised 2 is left for rounding.
ALLOWANCE = 1.95
_LEAST_MARGIN = 1e-9


class Goal(NamedTuple):
    """The solver aims at a KKT violation of `aim`, and has converged if it is sure of 2 * `tol`.

    nu-SVC divides its solution by the margin, half the distance between its two offsets. For it,
    `per_margin` is true, and both tolerances hold after that division.
    """

    tol: Any
    aim: Any
    max_steps: Any
    per_margin: Any

    def unit(self, offset: Array) -> Array:
        """The size of score against which the tolerances are measured."""
        xp = namespace(self, offset)
        margin = xp.clip((offset[-1] - offset[0]) / 2, _LEAST_MARGIN, 1)
        return xp.where(self.per_margin, margin, 1.0)


def entry_tolerance(qp: QP, goal: Goal) -> Array:
    """An error in each kernel entry that moves no score by more than a hundredth of `tol`.

    nu-SVC divides its scores by a margin that is not yet known, so the least one is assumed.
    """
    xp = namespace(qp, goal)
    error = 0.01 * goal.tol / xp.maximum((qp.upper - qp.lower).sum(), 1)
    return xp.minimum(error * xp.where(goal.per_margin, _LEAST_MARGIN, 1.0), ENTRY_ERROR)


class Solution(NamedTuple):
    """A solved QP.

    `scores` is Kc. `safe_offset` is the least offset for which no variable can want to rise.
    `fragility` times a relative error in the coefficients is the error in the scores. `weights` is
    the normal of the hyperplane if the kernel is linear, and otherwise None.
    """

    coef: Any
    offset: Any
    safe_offset: Any
    scores: Any
    fragility: Any
    info: FitInfo
    weights: Any = None


def summarise(
    qp: QP,
    goal: Goal,
    coef: Array,
    scores: Array,
    *,
    doubt: Any,
    curvature: Any,
    steps: Array,
    failure: Any,
    team: Team = SOLO,
) -> Solution:
    """Judge `coef`, whose `scores` may each be off by `doubt`. If it fails, report `failure`."""
    xp = namespace(coef)
    residual = qp.target - scores[None]
    offset, violation = offsets(qp, coef, residual, team)
    least, greatest = offset_interval(qp, coef, residual, team, doubt)
    excess = residual - qp.spread(offset)
    room = xp.where(excess > 0, qp.upper, qp.lower) - coef
    terms = [
        coef * (qp.target - scores[None] / 2),
        xp.where(xp.isinf(room), -coef, room) * excess,
        xp.where(qp.free(coef), coef * coef, 0),
    ]
    objective, duality_gap, free_squares = team.reduce(terms)[0]

    unit = goal.unit(offset)
    # A wide margin divides the scores' rounding error too, so the verdict allows for it.
    scale = xp.where(goal.per_margin, xp.maximum(unit, (offset[-1] - offset[0]) / 2), unit)
    code = xp.where((least - greatest).max() <= ALLOWANCE * goal.tol * scale, 0, failure)
    no_margin = (unit <= _LEAST_MARGIN) & ((code == 0) | (code == Status.STALLED.value))
    code = xp.where(no_margin, Status.NO_MARGIN.value, code)
    code = xp.where(xp.isfinite(objective + curvature), code, Status.OVERFLOW.value)
    info = FitInfo(
        code.astype(float), steps.astype(float), objective, xp.maximum(violation, 0), duality_gap
    )
    safe_offset = xp.where(xp.isfinite(least), xp.maximum(least, offset), offset)
    return Solution(coef, offset, safe_offset, scores, curvature * xp.sqrt(free_squares), info)
