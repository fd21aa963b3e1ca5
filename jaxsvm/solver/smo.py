"""Sequential minimal optimisation on an explicit Gram matrix.

Each step moves one pair of variables, chosen by the second-order rule of Fan, Chen and Lin (2005).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import reduce_all
from jaxsvm.solver.qp import QP

_FLAT = 1e-14  # curvature, relative to the diagonal, that counts as none
_FAR = 1e300


class _Point(NamedTuple):
    coef: Array
    residual: Array
    scalars: Array  # going on, steps, goal, and an estimate of each group's offset


def _at(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _nearly_largest(*vectors: Array) -> list[Array]:
    """The index of each vector's maximum, to 20 bits less those of the index.

    The index rides in the low bits of an integer that sorts as the value does. That makes this a
    plain maximum, which takes half the time of an argmax.
    """
    size = len(vectors[0])
    low = (1 << (size - 1).bit_length()) - 1

    def key(values: Array) -> Array:
        bits = (lax.bitcast_convert_type(values, jnp.int64) >> 32).astype(jnp.int32)
        return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) & ~low | lax.iota(jnp.int32, size)

    return [best & low for best in reduce_all(maxima=[key(values) for values in vectors])[1]]


def improve(
    K: Array, qp: QP, coef: Array, residual: Array, tol: Any, shrink: float, max_steps: Any
) -> tuple[Array, Array]:
    """Take steps until the KKT violation is `tol`, or `shrink` times what it was at first.

    K has one row for each variable. Returns the coefficients and the number of steps.
    """
    lower, upper, group = qp.lower.ravel(), qp.upper.ravel(), qp.group.ravel()
    members = list(qp.members.reshape(-1, coef.size))
    index = lax.iota(jnp.int32, coef.size)
    diagonal = K[index, index].astype(coef.dtype)
    resolution = coef.size / 2**17

    def step(point: _Point) -> _Point:
        coef, residual, (_, steps, goal, *centres) = point
        rising, falling = (
            [
                jnp.where(member & can_move, sign * (residual - centre), -_FAR)
                for member, centre in zip(members, centres, strict=True)
            ]
            for sign, can_move in ((1, coef < upper), (-1, coef > lower))
        )
        best = _nearly_largest(*rising, *falling)
        ends = jnp.stack([_at(values, i) for values, i in zip(rising + falling, best, strict=True)])
        up, down = ends.reshape(2, -1)
        gap, shift = (up + down).max(), jnp.where(up + down > -_FAR / 2, (up - down) / 2, 0)
        goal = jnp.where(goal < 0, jnp.maximum(tol, shrink * gap), goal)
        # Far from their centre, the keys may have missed the true maximum.
        unsure = (up + down + resolution * jnp.abs(shift)).max() > goal
        goes_on = unsure & (steps < max_steps)

        i = best[0] if len(members) == 1 else jnp.where((up + down)[0] == gap, best[0], best[1])
        row, slope = _at(K, i).astype(coef.dtype), _at(residual, i) - residual
        size = _at(diagonal, i) + diagonal
        curvature = jnp.maximum(size - 2 * row, _FLAT * jnp.abs(size) + 1e-100)
        can_fall = (coef > lower) & (slope > 0) & (len(members) == 1 or group == _at(group, i))
        (j,) = _nearly_largest(jnp.where(can_fall, slope * slope / curvature, -1))

        room = jnp.minimum(_at(upper, i) - _at(coef, i), _at(coef, j) - _at(lower, j))
        length = jnp.minimum(_at(slope, j) / _at(curvature, j), room)
        length = jnp.where(goes_on & _at(can_fall, j), length, 0)
        # Masks instead of scatters; and a variable that reaches its bound must equal it exactly.
        risen = jnp.where(length >= upper - coef, upper, coef + length)
        fallen = jnp.where(length >= coef - lower, lower, coef - length)
        return _Point(
            jnp.where(index == i, risen, jnp.where(index == j, fallen, coef)),
            residual - length * (row - _at(K, j).astype(coef.dtype)),
            jnp.concatenate(
                [jnp.stack([goes_on, steps + goes_on, goal]), jnp.stack(centres) + shift]
            ),
        )

    first = _Point(coef.ravel(), residual.ravel(), jnp.array([1.0, 0, -1, *[0] * len(members)]))
    last = lax.while_loop(lambda point: point.scalars[0] > 0, step, first)
    return last.coef.reshape(coef.shape), last.scalars[1]
