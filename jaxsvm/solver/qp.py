"""The one quadratic program behind every formulation, and its optimality conditions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.arrays import largest, namespace, reduce_all, row_sums
from jaxsvm.solver.team import SOLO, Team

_ROUNDING = 1e-13  # relative to the coefficients
SUM_ROUNDING = 2.0**-49  # of a sum, relative to the sizes of its terms
_HAIR = 1e-6  # relative to a bound


class QP(NamedTuple):
    """Minimise ½ c·Kc - target·coef, where c = coef.sum(0) has one entry for each training row.

    The variables `coef` are signed and have shape (sides, rows): regression has two for each row,
    the other formulations one. Each lies in [lower, upper], and those of group g sum to total[g].
    The nu variants have two groups, the others one. A variable with lower == upper takes no part,
    which gives zero weights, padding and held-out folds. At most one bound is infinite.
    """

    target: Any
    lower: Any
    upper: Any
    group: Any
    total: Any

    @property
    def members(self) -> Array:
        """A mask of each group's variables, with the groups on a new first axis."""
        xp = namespace(self.group)
        if len(self.total) == 1:
            return xp.ones((1, *self.group.shape), bool)
        return xp.stack([self.group == 0, self.group != 0])

    def sums(self, values: Any) -> Any:
        """The sum of `values` over each group, on a new last axis."""
        xp = namespace(self, values)
        return xp.stack([xp.where(own, values, 0).sum((-2, -1)) for own in self.members], -1)

    def spread(self, values: Any) -> Any:
        """Give each variable its group's value, from the last axis of `values`."""
        first, last = values[..., :1, None], values[..., -1:, None]
        xp = namespace(self.group, values)
        if len(self.total) == 1:
            return xp.broadcast_to(first, (*values.shape[:-1], *self.group.shape))
        return xp.where(self.group == 0, first, last)

    def free(self, coef: Array) -> Array:
        """A mask of the variables that lie strictly between their bounds."""
        return (self.lower < coef) & (coef < self.upper)


def interval_ends(
    qp: QP, coef: Array, residual: Array, doubt: Any = 0.0, among: Any = None
) -> list[Array]:
    """Arrays whose maxima are each group's `least` offset, then minus each one's `greatest`."""
    xp = namespace(coef)
    members = qp.members if among is None else qp.members & among
    sides = (coef < qp.upper, residual + doubt), (coef > qp.lower, doubt - residual)
    return [
        xp.where(member & can_move, value, -np.inf)
        for can_move, value in sides
        for member in members
    ]


def offset_interval(
    qp: QP, coef: Array, residual: Array, team: Team = SOLO, doubt: Any = 0.0, among: Any = None
) -> tuple[Array, Array]:
    """For each group, the least and the greatest offset that the KKT conditions allow.

    `residual` is target - Kc. The offset is the multiplier of the group's sum: with one group, the
    intercept. The KKT violation is the largest amount by which `least` exceeds `greatest`.
    With a `doubt` about each residual, the result is the worst case.
    """
    least, greatest = halves(team.reduce(maxima=interval_ends(qp, coef, residual, doubt, among))[1])
    return least, -greatest


def halves(scalars: Sequence[Array]) -> tuple[Array, Array]:
    """Two quantities, each with an entry for each group, from all those entries in order."""
    xp, middle = namespace(scalars), len(scalars) // 2
    return xp.array(scalars[:middle]), xp.array(scalars[middle:])


def midpoint(least: Array, greatest: Array) -> Array:
    """The middle of each interval, or its one finite end."""
    xp = namespace(least)
    low, high = xp.isfinite(least), xp.isfinite(greatest)
    return (xp.where(low, least, 0) + xp.where(high, greatest, 0)) / xp.where(low & high, 2, 1)


def offsets(qp: QP, coef: Array, residual: Array, team: Team = SOLO) -> tuple[Array, Array]:
    """Each group's offset, and the KKT violation.

    Only free variables fix an offset. With none, it is the midpoint of its interval.
    """
    xp = namespace(coef)
    free = [member & qp.free(coef) for member in qp.members]
    terms = free + [xp.where(mask, residual, 0) for mask in free]
    sums, ends = team.reduce(terms, interval_ends(qp, coef, residual))
    (count, total), (least, greatest) = halves(sums), halves(ends)
    mean, greatest = total / xp.maximum(count, 1), -greatest
    mean = xp.clip(mean, greatest, least)  # a long sum can round to beyond all its terms
    return xp.where(count > 0, mean, midpoint(least, greatest)), (least - greatest).max()


def violations(qp: QP, coef: Array, excess: Array) -> Array:
    """How much each variable wants to move, given residual - offset. Negative if it is held."""
    xp = namespace(coef)
    rise = xp.where(coef < qp.upper, excess, -np.inf)
    return xp.maximum(rise, xp.where(coef > qp.lower, -excess, -np.inf))


def feasible_point(qp: QP, guess: Any) -> Any:
    """Clip a guess to the bounds, then move as few variables as will restore the sums."""
    xp = namespace(qp, guess)
    # A guess that was rescaled, or held in float32, leaves its bound variables a hair inside.
    coef = xp.where(guess * (1 + _HAIR) >= qp.upper, qp.upper, guess)
    coef = xp.where(guess * (1 + _HAIR) <= qp.lower, qp.lower, coef)
    deficit = qp.total - qp.sums(coef)
    deficit = qp.spread(xp.where(abs(deficit) > _ROUNDING * qp.sums(abs(coef)), deficit, 0))
    bound = xp.where(deficit > 0, qp.upper, qp.lower)
    room = xp.minimum(abs(bound - coef), abs(deficit))
    own = xp.where(qp.members, room[None], 0)
    used = xp.cumsum(own.reshape(len(own), -1), axis=1).reshape(own.shape)
    step = xp.clip(abs(deficit) - (xp.where(qp.members, used, 0).sum(0) - room), 0, room)
    step = xp.where(step > _ROUNDING * abs(deficit), step, 0)
    return xp.where(step >= abs(bound - coef), bound, coef + xp.sign(deficit) * step)


def snap(qp: QP, coef: Array) -> Array:
    """Put on its bound each variable that only rounding error keeps off it."""
    size = _ROUNDING * jnp.abs(coef).max()
    return jnp.where(
        coef - qp.lower <= size, qp.lower, jnp.where(qp.upper - coef <= size, qp.upper, coef)
    )


def restore_sums(qp: QP, coef: Array) -> Array:
    """Spread a small error in each group's sum over its free variables, or all if need be."""
    deficit = qp.total - qp.sums(coef)
    room = jnp.where(qp.spread(deficit) > 0, qp.upper - coef, coef - qp.lower)
    room = jnp.where(jnp.isinf(room), jnp.abs(coef) + jnp.abs(qp.spread(deficit)), room)
    free_room = jnp.where(qp.free(coef), room, 0)
    size, free_total, total = masked_sums(qp.members, jnp.abs(coef), free_room, room)
    enough = free_total >= jnp.abs(deficit) - SUM_ROUNDING * size
    room = jnp.where(qp.spread(enough), free_room, room)
    total_room = jnp.where(enough, free_total, total)
    coef += room * qp.spread(deficit / jnp.where(total_room > 0, total_room, 1))
    return jnp.clip(coef, qp.lower, qp.upper)


def restore_net_sum(qp: QP, coef: Array) -> Array:
    """Remove the rounding error from the sum over rows, where their two sides nearly cancel.

    That error can rival the differences themselves. It is a multiple of the last digit of the
    smallest variable, which can therefore take it up exactly.
    """
    c = row_sums(coef)
    deficit = qp.total.sum() - c.sum()
    corrected = coef + jnp.where(jnp.abs(deficit) > SUM_ROUNDING * jnp.abs(c).sum(), deficit, 0)
    can_take = (qp.free(coef) & qp.free(corrected)).ravel()
    size, index = largest(jnp.where(can_take, -jnp.abs(coef).ravel(), -jnp.inf))
    chosen = (jnp.arange(coef.size) == index).reshape(coef.shape) & jnp.isfinite(size)
    return jnp.where(chosen, corrected, coef)


def masked_sums(mask: Array, *values: Any) -> Sequence[Array]:
    """Sum each of `values` over the variables in `mask`, which may have a first axis of groups."""
    terms = [jnp.where(mask, jnp.broadcast_to(value, mask.shape), 0) for value in values]
    return reduce_all([*terms, jnp.zeros(mask.shape)], axes=(mask.ndim - 2, mask.ndim - 1))[0][:-1]
