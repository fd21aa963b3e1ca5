"""Many logistic regressions on one variable, solved together, in NumPy or under a JAX transform."""

import math
from typing import NamedTuple

from jaxsvm.backend.arrays import bincount
from jaxsvm.backend.engine import namespace, stop_gradient, while_loop
from jaxsvm.backend.types import Array

_MAX_STEPS = 100  # a guard: about ten are needed
_SURE = 20.0  # a logit whose chance of being wrong is 2e-9, and whose derivatives cannot overflow
_ROUNDING = 64  # a loss may rise by this many roundings, since it is a long sum


class Groups(NamedTuple):
    """The regression to which each entry of a matrix belongs. By default each column is one."""

    of_entry: Array | None = None
    size: int = 0

    def total(self, values: Array) -> Array:
        """The sum of each group's entries."""
        if self.of_entry is None:
            return values.sum(0)
        return bincount(self.of_entry.ravel(), values.ravel(), self.size)

    def spread(self, values: Array) -> Array:
        """For each entry, the value of its group."""
        return values[None] if self.of_entry is None else values[self.of_entry]


class Regression(NamedTuple):
    """Fit sigmoid(slope * x + intercept) to targets strictly between 0 and 1, in each group.

    x should be of order 1, and a group's weights sum to 1. A gamma prior on the slope keeps it
    positive: it adds `prior_weight * (slope / prior_mode - log(slope))` to the cross-entropy.
    """

    x: Array
    target: Array
    weight: Array
    prior_weight: Array | None = None
    prior_mode: float = 1.0


def cross_entropy(regression: Regression, groups: Groups, line: Array) -> Array:
    """Each group's weighted loss, for its slope and intercept in the two rows of `line`."""
    x, target, weight = regression[:3]
    logits = groups.spread(line[0]) * x + groups.spread(line[1])
    return groups.total(weight * (namespace(logits).logaddexp(0, logits) - target * logits))


def fit_lines(regression: Regression, groups: Groups, fit_intercept: bool = True) -> Array:
    """The best slopes and intercepts, stacked, by Newton's method with step halving."""
    xp, fixed = namespace(regression), stop_gradient(regression)
    eps = float(xp.finfo(regression.x.dtype).eps)

    def unfinished(state: tuple[Array, Array, Array, int]) -> Array:
        line, step, _, count = state
        return (xp.abs(step) > math.sqrt(eps) * (1 + xp.abs(line))).any() & (count < _MAX_STEPS)

    def advance(
        state: tuple[Array, Array, Array, int],
    ) -> tuple[Array, Array, Array, int]:
        line, step, loss, count = state
        trial = _objective(fixed, groups, line - step)
        accept = trial <= loss + _ROUNDING * eps * xp.abs(loss)
        line = xp.where(accept[None], line - step, line)
        step = xp.where(accept[None], _newton_step(fixed, groups, line, fit_intercept), step / 2)
        return line, step, xp.where(accept, trial, loss), count + 1

    zero = xp.zeros_like(groups.total(fixed.weight))
    line = xp.stack([zero if regression.prior_weight is None else zero + 1, zero])
    step = _newton_step(fixed, groups, line, fit_intercept)
    line = while_loop(unfinished, advance, (line, step, _objective(fixed, groups, line), 0))[0]
    # Two steps from the optimum reach full precision, and carry exact derivatives up to the third.
    for _ in range(2):
        line = line - _newton_step(regression, groups, line, fit_intercept)
    return line


def _objective(regression: Regression, groups: Groups, line: Array) -> Array:
    xp, loss, slope = namespace(line), cross_entropy(regression, groups, line), line[0]
    if regression.prior_weight is None:
        return loss
    penalty = slope / regression.prior_mode - xp.log(xp.where(slope > 0, slope, 1))
    return xp.where(slope > 0, loss + regression.prior_weight * penalty, xp.inf)


def _newton_step(regression: Regression, groups: Groups, line: Array, fit_intercept: bool) -> Array:
    """The inverse Hessian times the gradient. A parameter without effect does not move."""
    xp, (x, target, weight, prior_weight, prior_mode) = namespace(regression), regression
    logits = groups.spread(line[0]) * x + groups.spread(line[1])
    odds = xp.exp(-xp.clip(logits, -_SURE, _SURE))
    p = 1 / (1 + odds)
    error, curvature = weight * (p - target), weight * p * (odds * p)

    gradient, hessian = groups.total(error * x), groups.total(curvature * x * x)
    if prior_weight is not None:
        gradient = gradient + prior_weight * (1 / prior_mode - 1 / line[0])
        hessian = hessian + prior_weight / line[0] ** 2
    if not fit_intercept:
        return xp.stack([divide(gradient, hessian), xp.zeros_like(gradient)])

    # Eliminate the intercept from the two equations.
    mixed, total = groups.total(curvature * x), groups.total(curvature)
    centre, shift = divide(mixed, total), divide(groups.total(error), total)
    slope_step = divide(gradient - mixed * shift, hessian - mixed * centre)
    return xp.stack([slope_step, shift - centre * slope_step])


def divide(top: Array, bottom: Array) -> Array:
    """top / bottom, or 0 where bottom is not positive. Its derivatives are finite there too."""
    xp = namespace(top, bottom)
    return xp.where(bottom > 0, top / xp.where(bottom > 0, bottom, 1), 0)
