"""The one quadratic program behind every formulation, and its optimality conditions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class QP(NamedTuple):
    """Minimise ½ c·Kc - target·coef, where c = coef.sum(0) has one entry for each training row.

    The variables `coef` are signed and have shape (sides, rows): regression has two for each row,
    the other formulations one. Each lies in [lower, upper], and those of group g sum to total[g].
    The nu variants have two groups, the others one. A variable with lower == upper takes no part,
    which gives zero weights, padding and held-out folds. At most one bound is infinite.
    """

    target: Array
    lower: Array
    upper: Array
    group: Array
    total: Array

    @property
    def members(self) -> Array:
        """A mask of each group's variables, with the groups on a new first axis."""
        groups = jnp.arange(len(self.total)).reshape((-1,) + (1,) * self.group.ndim)
        return self.group[None] == groups


def offset_interval(qp: QP, coef: Array, residual: Array) -> tuple[Array, Array]:
    """For each group, the least and the greatest offset that the KKT conditions allow.

    `residual` is target - Kc. The offset is the multiplier of the group's sum: with one group, the
    intercept. The KKT violation is the largest amount by which `least` exceeds `greatest`.
    """
    axes = tuple(range(1, coef.ndim + 1))
    can_rise = qp.members & (coef < qp.upper)[None]
    can_fall = qp.members & (coef > qp.lower)[None]
    least = jnp.where(can_rise, residual[None], -jnp.inf).max(axes)
    greatest = jnp.where(can_fall, residual[None], jnp.inf).min(axes)
    return least, greatest
