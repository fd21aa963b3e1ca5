"""A round of two-level SMO: choose some variables, and solve the QP in them alone.

A working set indexes the flattened variables, and an index past the end stands for none. Everything
here may have a batch axis.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.arrays import (
    diagonal_of,
    random_keys,
    set_entries,
    take_entries,
    top,
    without_none,
)
from jaxsvm.backend.collectives import ONE_DEVICE, Collectives
from jaxsvm.backend.engine import namespace, select
from jaxsvm.backend.types import Array, Condition, Scalar
from jaxsvm.solver import smo
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal

_SHRINK = 0.01, 0.3  # the least and the most that a round leaves of its violation
_LEAST_VIOLATOR = 0.005  # of the KKT violation; exploring smaller ones wastes places
_STEPS = 4  # for each variable of a round; more would refine a set that is out of date
_NO_STEPS = np.zeros(())


class Point(NamedTuple):
    """Coefficients with their scores, and an estimate of their bias and KKT violation."""

    coef: Array
    scores: Array
    bias: Array
    violation: Array


class Round(NamedTuple):
    """The QP `block` in the `chosen` variables, which has gone from `old` to `new`."""

    chosen: Array
    block: QP
    old: Array
    new: Array
    steps: Array
    curvature: Array  # the block's diagonal
    kept: Array  # the variables that stay for the next round


def flat(values: Array) -> Array:
    """The sides of all rows, end to end."""
    return values.reshape(*values.shape[:-2], -1)


def rows_of(coef: Array, chosen: Array) -> Array:
    """The row of each variable. An index past the end stays past the end."""
    sides, size = coef.shape[-2:]
    return chosen if sides == 1 else chosen - size * (chosen >= size).astype(chosen.dtype)


def worst_violators(
    qp: QP,
    point: Point,
    among: Array,
    count: int,
    explore: Condition = False,
    seed: Scalar = _NO_STEPS,
) -> tuple[Array, Array]:
    """`count` of the up set, as many of the low set, and the others' share of the violation."""
    xp, coef = namespace(point), point.coef
    excess = qp.neg_gradient(point.scores) - qp.spread(point.bias)
    excess = (excess / point.violation[..., None, None]).astype(np.float32)
    can_rise, can_fall = coef < qp.upper, coef > qp.lower
    rises = can_rise & ((excess > 0) | ~can_fall)
    sides = xp.stack([flat(rises & among), flat(can_fall & ~rises & among)], -2)
    priority = xp.where(sides, xp.stack([flat(excess), -flat(excess)], -2), -np.inf)

    # The worst violators cluster, and fixing only them makes the scores swing. At first, a random
    # sample of all violators takes far fewer moves.
    def shuffled() -> Array:
        keys = random_keys(priority.shape[-1], cast(Array, seed))
        return xp.where(priority > _LEAST_VIOLATOR, 2 + keys, priority)

    priority, chosen = top(select(explore, shuffled, priority), count)
    left_out = xp.maximum(priority[..., 0, -1], 0) + xp.maximum(priority[..., 1, -1], 0)
    return flat(xp.where(priority > -np.inf, chosen, sides.shape[-1])), left_out


def subproblem(
    qp: QP, coef: Array, scores: Array, chosen: Array, devices: Collectives = ONE_DEVICE
) -> tuple[QP, Array, Array]:
    """The QP, coefficients and negative gradient of the variables chosen by all devices.

    The QP's linear term and totals are left for the caller to work out, if it needs them.
    """
    xp, parts = namespace(coef), (qp.linear_term, qp.lower, qp.upper, qp.group, coef)
    values = [take_entries(flat(part), chosen) for part in parts]
    values.append(take_entries(scores, rows_of(coef, chosen)))
    table = xp.where((chosen < flat(coef).shape[-1])[..., None], xp.stack(values, -1), 0)
    linear_term, lower, upper, group, own, scores = xp.moveaxis(devices.gather(table), -1, 0)[
        ..., None, :
    ]
    return QP(linear_term, lower, upper, group, qp.total), own, linear_term - scores


def solve_round(
    qp: QP,
    goal: Goal,
    point: Point,
    among: Array | np.bool_,
    kept: Array,
    gram: Callable[[Array], Array],
    *,
    steps: Array,
    explore: Condition,
    in_order: bool = False,
    devices: Collectives = ONE_DEVICE,
) -> Round:
    """Solve for the `kept` variables and three times as many of the worst violators `among` all.

    `gram` gives the block of some rows. `steps` have been taken so far.
    """
    xp, coef = namespace(point), point.coef
    among = flat(xp.broadcast_to(among, coef.shape))
    others, count = set_entries(among, kept, False), kept.shape[-1]
    fresh, left_out = worst_violators(
        qp, point, others.reshape(coef.shape), 3 * count // 2, explore, steps.max()
    )
    chosen = xp.concatenate([fresh, xp.where(take_entries(among, kept), kept, among.shape[-1])], -1)
    chosen = without_none(xp.sort(chosen) if in_order else chosen, among.shape[-1], count)
    K = gram(rows_of(coef, chosen))
    block, old, neg_gradient = subproblem(qp, coef, point.scores, chosen, devices)
    new, taken = smo.improve(
        K,
        block,
        old,
        neg_gradient - block.spread(point.bias),
        unit=point.violation,
        tol=0.5 * goal.inner_tol * goal.unit(point.bias),
        # Stop near the largest violation outside the working set.
        shrink=xp.minimum(xp.maximum(devices.max(left_out), _SHRINK[0]), _SHRINK[1]),
        max_steps=xp.minimum(_STEPS * 4 * count * devices.size, goal.max_steps - steps),
    )
    # Free variables that have just moved are the likeliest to move again.
    priority = devices.own(flat(4 * block.free(new) + 2 * (new != old))) + take_entries(
        others, chosen
    )
    kept = take_entries(chosen, top(priority, count)[1])
    return Round(chosen, block, old, new, taken, diagonal_of(K), kept)


def with_values(coef: Array, chosen: Array, values: Array) -> Array:
    """The coefficients with new values for a working set."""
    return set_entries(flat(coef), chosen, values).reshape(coef.shape)
