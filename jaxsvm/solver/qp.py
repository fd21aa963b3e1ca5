"""The one quadratic program behind every formulation, and its optimality conditions.

The functions up to `restore_sums` also take a batch of problems, on leading axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import absolute, largest, reduce_all, row_sums, stack_last
from jaxsvm.backend.collectives import ONE_DEVICE, Collectives
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array, Scalar

_ROUNDING = 1e-13  # of a coefficient after many updates, relative to the largest
SUM_ROUNDING = 2.0**-49  # of a sum, relative to the sizes of its terms
_NEAR_BOUND = 1e-6  # relative: above the error of a guess that was rescaled or held in float32


class QP(NamedTuple):
    """Minimise ½ c·Kc - linear_term·coef, where c has each training row's sum of `coef`.

    The variables `coef` are signed and have shape (sides, rows): regression has two for each row,
    the other formulations one. Each lies in [lower, upper], and those of group g sum to total[g].
    The nu variants have two groups, the others one. A variable with lower == upper takes no part,
    which gives zero weights, padding and held-out folds. At most one bound is infinite.
    """

    linear_term: Array
    lower: Array
    upper: Array
    group: Array
    total: Array

    @property
    def n_groups(self) -> int:
        return self.total.shape[-1]

    @property
    def members(self) -> Array:
        """A mask of each group's variables, with the groups on a new first axis."""
        xp = namespace(self.group)
        if self.n_groups == 1:
            return xp.ones((1, *self.group.shape), bool)
        return xp.stack([self.group == 0, self.group != 0])

    def by_group(self, mask: Array) -> list[Array]:
        """The part of a mask that lies in each group."""
        return [mask] if self.n_groups == 1 else [mask & (self.group == k) for k in (0, 1)]

    def sums(self, values: Array) -> Array:
        """The sum of `values` over each group, on a new last axis."""
        if self.n_groups == 1:
            return values.sum((-2, -1))[..., None]
        xp = namespace(self.group, values)
        return stack_last([xp.where(own, values, 0).sum((-2, -1)) for own in self.members])

    def spread(self, values: Array) -> Array:
        """Broadcast each group's value, from the last axis of `values`, to its variables."""
        first, last = values[..., :1, None], values[..., -1:, None]
        if self.n_groups == 1:
            return first
        return namespace(self.group, values).where(self.group == 0, first, last)

    def free(self, coef: Array) -> Array:
        """A mask of the variables that lie strictly between their bounds."""
        return (self.lower < coef) & (coef < self.upper)

    def neg_gradient(self, scores: Array) -> Array:
        """The objective's negative gradient, from the scores Kc."""
        return self.linear_term - scores[..., None, :]


def net(coef: Array) -> Array:
    """c: each row's sum over its sides."""
    return row_sums(coef, -2)


def interval_ends(
    qp: QP,
    coef: Array,
    neg_gradient: Array,
    error_bound: Scalar | None = None,
    among: Array | None = None,
) -> list[Array]:
    """Arrays whose maxima are each group's `least` bias, then minus each one's `greatest`."""
    xp, ends = namespace(coef, neg_gradient), []
    for can_move, value in (coef < qp.upper, neg_gradient), (coef > qp.lower, -neg_gradient):
        value = value if error_bound is None else value + error_bound
        masks = qp.by_group(can_move if among is None else can_move & among)
        ends += [xp.where(mask, value, -np.inf) for mask in masks]
    return ends


def bias_interval(
    qp: QP,
    coef: Array,
    neg_gradient: Array,
    devices: Collectives = ONE_DEVICE,
    error_bound: Scalar | None = None,
    among: Array | None = None,
) -> tuple[Array, Array]:
    """For each group, the least and the greatest bias that the KKT conditions allow.

    The bias is the multiplier of the group's sum: with one group, the intercept. The KKT violation
    is the largest amount by which `least` exceeds `greatest`. With a bound on the gradient's error,
    the result is the worst case.
    """
    ends = interval_ends(qp, coef, neg_gradient, error_bound, among)
    least, greatest = halves(devices.reduce(maxima=ends)[1])
    return least, -greatest


def halves(scalars: Sequence[Array]) -> tuple[Array, Array]:
    """Two quantities, each with an entry for each group, from all those entries in order."""
    middle = len(scalars) // 2
    return stack_last(scalars[:middle]), stack_last(scalars[middle:])


def midpoint(least: Array, greatest: Array) -> Array:
    """The middle of each interval, or its one finite end."""
    xp = namespace(least)
    low, high = xp.isfinite(least), xp.isfinite(greatest)
    return (xp.where(low, least, 0) + xp.where(high, greatest, 0)) / xp.where(low & high, 2, 1)


def bias_and_violation(
    qp: QP,
    coef: Array,
    neg_gradient: Array,
    devices: Collectives = ONE_DEVICE,
    among: Array | None = None,
) -> tuple[Array, Array]:
    """A quick estimate of each group's bias, and the KKT violation `among` some variables."""
    least, greatest = bias_interval(qp, coef, neg_gradient, devices, among=among)
    return midpoint(least, greatest), (least - greatest).max(-1)


def biases(
    qp: QP, coef: Array, neg_gradient: Array, devices: Collectives = ONE_DEVICE
) -> tuple[Array, Array]:
    """Each group's bias, and the KKT violation.

    Only free variables fix a bias. With none, it is the midpoint of its interval.
    """
    xp, free = namespace(coef, neg_gradient), qp.by_group(qp.free(coef))
    terms = free + [xp.where(mask, neg_gradient, 0) for mask in free]
    sums, ends = devices.reduce(terms, interval_ends(qp, coef, neg_gradient))
    (count, total), (least, greatest) = halves(sums), halves(ends)
    mean, greatest = total / xp.maximum(count, 1), -greatest
    mean = xp.minimum(xp.maximum(mean, greatest), least)  # a long sum can round beyond its terms
    return xp.where(count > 0, mean, midpoint(least, greatest)), (least - greatest).max(-1)


def violations(qp: QP, coef: Array, excess: Array) -> Array:
    """Each variable's KKT violation, given neg_gradient - bias. It is negative if a bound holds."""
    xp = namespace(coef, excess)
    rise = xp.where(coef < qp.upper, excess, -np.inf)
    return xp.maximum(rise, xp.where(coef > qp.lower, -excess, -np.inf))


def feasible_point(qp: QP, guess: Array) -> Array:
    """Clip a guess to the bounds, then move as few variables as will restore the sums."""
    xp = namespace(qp, guess)
    coef = xp.where(guess * (1 + _NEAR_BOUND) >= qp.upper, qp.upper, guess)
    coef = xp.where(guess * (1 + _NEAR_BOUND) <= qp.lower, qp.lower, coef)
    deficit = qp.total - qp.sums(coef)
    deficit = qp.spread(
        xp.where(absolute(deficit) > _ROUNDING * qp.sums(absolute(coef)), deficit, 0)
    )
    bound = xp.where(deficit > 0, qp.upper, qp.lower)
    room = xp.minimum(abs(bound - coef), abs(deficit))
    own = xp.where(qp.members, room[None], 0)
    used = xp.cumsum(own.reshape(*own.shape[:-2], -1), axis=-1).reshape(own.shape)
    step = xp.clip(abs(deficit) - (xp.where(qp.members, used, 0).sum(0) - room), 0, room)
    step = xp.where(step > _ROUNDING * absolute(deficit), step, 0)
    return xp.where(step >= abs(bound - coef), bound, coef + xp.sign(deficit) * step)


def snap(qp: QP, coef: Array, most: Scalar = np.inf) -> Array:
    """Put on its bound each variable that only rounding error keeps off it, by at most `most`.

    Left free, such a variable would drag the bias from the middle of its interval to one end.
    """
    xp = namespace(coef)
    size = xp.fmin(_ROUNDING * absolute(coef).max((-2, -1)), most)[..., None, None]
    return xp.where(
        coef - qp.lower <= size, qp.lower, xp.where(qp.upper - coef <= size, qp.upper, coef)
    )


def restore_sums(qp: QP, coef: Array) -> Array:
    """Spread a small error in each group's sum over its free variables, or all if need be."""
    xp, deficit = namespace(coef), qp.total - qp.sums(coef)
    room = xp.where(qp.spread(deficit) > 0, qp.upper - coef, coef - qp.lower)
    room = xp.where(xp.isinf(room), absolute(coef) + absolute(qp.spread(deficit)), room)
    free_room = xp.where(qp.free(coef), room, 0)
    sums = masked_sums(qp.members, absolute(coef), free_room, room)
    size, free_total, total = (by_group.T for by_group in sums)
    enough = free_total >= absolute(deficit) - SUM_ROUNDING * size
    room = xp.where(qp.spread(enough), free_room, room)
    total_room = xp.where(enough, free_total, total)
    coef += room * qp.spread(deficit / xp.where(total_room > 0, total_room, 1))
    return xp.clip(coef, qp.lower, qp.upper)


def restore_net_sum(qp: QP, coef: Array) -> Array:
    """Remove the rounding error from the sum over rows, where their two sides nearly cancel.

    That error can rival the differences themselves. It is a multiple of the last digit of the
    smallest variable, which can therefore take it up exactly.
    """
    xp, c = namespace(coef), row_sums(coef)
    deficit = qp.total.sum() - c.sum()
    corrected = coef + xp.where(absolute(deficit) > SUM_ROUNDING * absolute(c).sum(), deficit, 0)
    can_take = (qp.free(coef) & qp.free(corrected)).ravel()
    size, index = largest(xp.where(can_take, -absolute(coef).ravel(), -np.inf))
    chosen = (xp.arange(coef.size) == index).reshape(coef.shape) & xp.isfinite(size)
    return xp.where(chosen, corrected, coef)


def masked_sums(mask: Array, *values: Scalar) -> Sequence[Array]:
    """Sum each of `values` over the variables in `mask`, which may have a first axis of groups."""
    xp = namespace(mask, *values)
    return reduce_all([xp.where(mask, value, 0) for value in values])[0]
