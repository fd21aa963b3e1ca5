"""Sequential minimal optimisation on an explicit Gram matrix.

Each step moves one pair of variables, chosen by the second-order rule of Fan, Chen and Lin (2005).
A step takes under a microsecond, much of it XLA's overhead for each kernel. So its scalars travel
together in small arrays, and single entries are worked out again instead of read from a vector.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import reduce_all
from jaxsvm.solver.qp import QP

_FLAT = 1e-14  # curvature, relative to the diagonal, that counts as none
_FAR = 1e300
_STRETCH = 0.5


class _Riser(NamedTuple):
    """The course of the loop, and the variable that most wants to rise."""

    goes_on: Any
    steps: Any
    goal: Any  # negative until the first step sets it
    row: Any
    residual: Any
    diagonal: Any


def _at(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _whole(values: Array) -> Array:
    return values


def _keys(values: Array) -> Array:
    """Integers that sort as the values do, to 20 bits less those of the index, which they end in.

    Their maximum takes half the time of an argmax.
    """
    bits = (lax.bitcast_convert_type(values, jnp.int64) >> 32).astype(jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered & ~_index_bits(values) | lax.iota(jnp.int32, len(values))


def _index_bits(values: Array) -> int:
    return (1 << (len(values) - 1).bit_length()) - 1


def improve(
    K: Array, qp: QP, coef: Array, residual: Array, tol: Any, shrink: Any, max_steps: Any
) -> tuple[Array, Array]:
    """Take steps until the KKT violation is `tol`, or `shrink` times what it was at first.

    K has one row for each variable. Returns the coefficients and the number of steps.
    """
    lower, upper, group = qp.lower.ravel(), qp.upper.ravel(), qp.group.ravel()
    members = list(qp.members.reshape(-1, coef.size))
    index = lax.iota(jnp.int32, coef.size)
    diagonal = K[index, index].astype(coef.dtype)
    low_bits, resolution = _index_bits(index), coef.size / 2**17

    def urges(
        coef: Array, residual: Array, centres: list[Array], picks: list[Callable]
    ) -> list[Array]:
        """How much variables want to rise, for each group, and then how much they want to fall."""
        cases = itertools.product((1, -1), zip(members, centres, strict=True))
        return [
            jnp.where(
                pick(member) & (pick(coef) < pick(upper) if sign > 0 else pick(coef) > pick(lower)),
                sign * (pick(residual) - centre),
                -_FAR,
            )
            for pick, (sign, (member, centre)) in zip(picks, cases, strict=True)
        ]

    def choose_riser(coef: Array, residual: Array, last: _Riser, centres: list[Array]) -> Array:
        groups = len(members)
        keys = [_keys(urge) for urge in urges(coef, residual, centres, [_whole] * 2 * groups)]
        best = [key & low_bits for key in reduce_all(maxima=keys)[1]]
        ends = urges(coef, residual, centres, [functools.partial(_at, index=i) for i in best])
        pairs = list(zip(ends[:groups], ends[groups:], strict=True))
        gaps = [up + down for up, down in pairs]
        shifts = [jnp.where(up + down > -_FAR / 2, (up - down) / 2, 0) for up, down in pairs]
        gap = jnp.maximum(gaps[0], gaps[-1])
        goal = jnp.where(last.goal < 0, jnp.maximum(tol, shrink * gap), last.goal)
        # Far from their centre, the keys may have missed the true maximum.
        doubt = resolution * jnp.maximum(jnp.abs(shifts[0]), jnp.abs(shifts[-1]))
        goes_on = (gap + doubt > goal) & (last.steps < max_steps)
        i = jnp.where(gaps[0] >= gaps[-1], best[0], best[groups - 1])
        riser = _Riser(goes_on, last.steps + goes_on, goal, i, _at(residual, i), _at(diagonal, i))
        return lax.optimization_barrier(jnp.array([*riser, *map(jnp.add, centres, shifts)], float))

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coef, residual, scalars = carry
        scalars = choose_riser(coef, residual, _Riser(*scalars[:6]), list(scalars[6:]))
        riser = _Riser(*scalars[:6])
        i = riser.row.astype(jnp.int32)

        def pair(pick: Callable) -> tuple[Array, Array, Array]:
            slope, size = riser.residual - pick(residual), riser.diagonal + pick(diagonal)
            curvature = jnp.maximum(size - 2 * pick(_at(K, i)), _FLAT * jnp.abs(size) + 1e-100)
            can_fall = (pick(coef) > pick(lower)) & (slope > 0)
            return slope, curvature, can_fall & (len(members) == 1 or pick(group) == _at(group, i))

        slope, curvature, can_fall = pair(_whole)
        keys = _keys(jnp.where(can_fall, slope * slope / curvature, -1))
        # Two halves, because XLA splits a maximum of one array into several kernels.
        halves = keys[: (len(keys) + 1) // 2], keys[len(keys) // 2 :]
        j = jnp.maximum(*reduce_all(maxima=halves)[1]) & low_bits

        slope, curvature, can_fall = pair(functools.partial(_at, index=j))
        room = jnp.minimum(_at(upper, i) - _at(coef, i), _at(coef, j) - _at(lower, j))
        # Going past the optimum of two similar rows saves a tenth of the steps. It costs steps if
        # they are unrelated, or if there are so few that exact steps would end the work.
        likeness = jnp.clip(1 - curvature / (riser.diagonal + _at(diagonal, j) + 1e-100), 0, 1)
        length = slope / curvature * (1 + _STRETCH * likeness**2 if len(index) > 64 else 1)
        length = jnp.where((riser.goes_on > 0) & can_fall, jnp.minimum(length, room), 0)
        j, length = lax.optimization_barrier(jnp.array([j, length], float))
        j = j.astype(jnp.int32)
        # Masks instead of scatters; and a variable that reaches its bound must equal it exactly.
        risen = jnp.where(length >= upper - coef, upper, coef + length)
        fallen = jnp.where(length >= coef - lower, lower, coef - length)
        coef = jnp.where(index == i, risen, jnp.where(index == j, fallen, coef))
        return coef, residual - length * (_at(K, i).astype(coef.dtype) - _at(K, j)), scalars

    scalars = jnp.array([*_Riser(1, 0, -1, 0, 0, 0), *[0] * len(members)], float)
    first = coef.ravel(), residual.ravel(), scalars
    last, _, scalars = lax.while_loop(lambda carry: carry[2][0] > 0, step, first)
    return last.reshape(coef.shape), scalars[1]
