"""Sequential minimal optimisation on an explicit Gram matrix.

Each step moves one pair of variables, chosen by the second-order rule of Fan, Chen and Lin (2005).
Residuals have the precision of the matrix, and coefficients are float64.

A step takes under a microsecond, much of it XLA's overhead for each kernel. So its scalars travel
together in small arrays, and single entries are worked out again instead of read from a vector.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import diagonal_of, reduce_all
from jaxsvm.solver.qp import QP

_FLAT = 1e-14  # curvature, relative to the diagonal, that counts as none
_STRETCH = 0.5
# The host checks a GPU's loop, which takes as long as a step. Steps past the end change nothing.
_GPU_STEPS = 16


class _Course(NamedTuple):
    """How far the loop has come, and its last step."""

    goes_on: Any
    steps: Any
    goal: Any  # negative until the first step sets it
    faller: Any
    length: Any
    risen: Any
    fallen: Any


class _Riser(NamedTuple):
    """The variable that most wants to rise, after the first fields of the next `_Course`."""

    goes_on: Any
    steps: Any
    goal: Any
    row: Any
    residual: Any
    diagonal: Any
    fall_bit: Any


def _at(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _whole(values: Array) -> Array:
    return values


def _together(*scalars: Any) -> Array:
    """Scalars that one kernel works out for all the others."""
    return lax.optimization_barrier(jnp.array(scalars, float))


def _keys(values: Array) -> Array:
    """Integers that sort as the values do, to 20 bits less those of the index, which they end in.

    Their maximum takes half the time of an argmax.
    """
    if values.dtype == jnp.float32:
        bits = lax.bitcast_convert_type(values, jnp.int32)
    else:
        bits = (lax.bitcast_convert_type(values, jnp.int64) >> 32).astype(jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered & ~_index_bits(values) | lax.iota(jnp.int32, len(values))


def _index_bits(values: Array) -> int:
    return (1 << (len(values) - 1).bit_length()) - 1


def improve(
    K: Array, qp: QP, coef: Array, residual: Array, unit: Any, tol: Any, shrink: Any, max_steps: Any
) -> tuple[Array, Array]:
    """Take steps until the KKT violation is `tol`, or `shrink` times what it was at first.

    K has one row for each variable. `unit` is about the violation, and keeps float32 in range.
    Returns the coefficients and the number of steps.
    """
    lower, upper, groups = qp.lower.ravel(), qp.upper.ravel(), len(qp.total)
    index, limits = lax.iota(jnp.int32, coef.size), jnp.finfo(K.dtype)
    diagonal, far, tiny = diagonal_of(K), limits.max / 8, float(limits.tiny) ** 0.5
    low_bits, resolution = _index_bits(index), coef.size / 2**17

    def rise_bit(pick: Callable) -> Any:
        return 1 if groups == 1 else 1 + 3 * pick(qp.group.ravel()).astype(jnp.int32)

    def ways_of(coef: Array, pick: Callable) -> Array:
        """A bit for each way that a variable can move: up, then down, for each group."""
        return ((coef < pick(upper)) + jnp.int32(2) * (coef > pick(lower))) * rise_bit(pick)

    def choose_riser(ways: Array, residual: Array, last: _Course, centres: Array) -> Array:
        def urge(way: int, pick: Callable) -> Array:
            excess = pick(residual) - centres[way // 2].astype(K.dtype)
            return jnp.where(pick(ways) & 1 << way, -excess if way % 2 else excess, -far)

        keys = [_keys(urge(way, _whole)) for way in range(2 * groups)]
        best = [key & low_bits for key in reduce_all(maxima=keys)[1]]
        ends = [urge(way, functools.partial(_at, index=i)) for way, i in enumerate(best)]
        pairs = list(zip(ends[::2], ends[1::2], strict=True))
        gaps = [up + down for up, down in pairs]
        shifts = [jnp.where(up + down > -far / 2, (up - down) / 2, 0) for up, down in pairs]
        gap = jnp.maximum(gaps[0], gaps[-1])
        goal = jnp.where(last.goal < 0, jnp.maximum(tol / unit, shrink * gap), last.goal)
        # Far from their centre, the keys may have missed the true maximum.
        doubt = resolution * jnp.maximum(jnp.abs(shifts[0]), jnp.abs(shifts[-1]))
        goes_on = (gap + doubt > goal) & (last.steps < max_steps)
        i = jnp.where(gaps[0] >= gaps[-1], best[0], best[-2])
        own = functools.partial(_at, index=i)
        riser = goes_on, last.steps + goes_on, goal, i, own(residual), own(diagonal)
        return _together(*riser, 2 * rise_bit(own), *map(jnp.add, centres, shifts))

    @functools.partial(jax.jit, inline=True)  # so that it is traced once for both platforms
    def step(carry: tuple) -> tuple:
        coef, ways, residual, scalars = carry
        scalars = choose_riser(ways, residual, _Course(*scalars[:-groups]), scalars[-groups:])
        riser = _Riser(*scalars[:-groups])
        i, own_diagonal = riser.row.astype(jnp.int32), riser.diagonal.astype(K.dtype)

        def pair(pick: Callable) -> tuple[Array, Array, Array]:
            slope = riser.residual.astype(K.dtype) - pick(residual)
            size = own_diagonal + pick(diagonal)
            curvature = jnp.maximum(size - 2 * pick(_at(K, i)), _FLAT * jnp.abs(size) + tiny)
            may_fall = pick(ways) & riser.fall_bit.astype(jnp.int32) > 0
            return slope, curvature, may_fall & (slope > 0)

        slope, curvature, can_fall = pair(_whole)
        keys = _keys(jnp.where(can_fall, slope * slope / curvature, -1))
        # Two halves, because XLA splits a maximum of one array into several kernels.
        halves = keys[: (len(keys) + 1) // 2], keys[len(keys) // 2 :]
        j = jnp.maximum(*reduce_all(maxima=halves)[1]) & low_bits

        slope, curvature, can_fall = pair(functools.partial(_at, index=j))
        above, below = _at(upper, i) - _at(coef, i), _at(coef, j) - _at(lower, j)
        # Going past the optimum of two similar rows saves a tenth of the steps. It costs steps if
        # they are unrelated, or if there are so few that exact steps would end the work.
        likeness = jnp.clip(1 - curvature / (own_diagonal + _at(diagonal, j) + tiny), 0, 1)
        length = slope / curvature * (1 + _STRETCH * likeness**2 if len(index) > 64 else 1)
        length = jnp.minimum(length.astype(float) * unit, jnp.minimum(above, below))
        length = jnp.where((riser.goes_on > 0) & can_fall, length, 0)
        # A variable that reaches its bound must equal it exactly.
        risen = jnp.where(length >= above, _at(upper, i), _at(coef, i) + length)
        fallen = jnp.where(length >= below, _at(lower, j), _at(coef, j) - length)
        course = _Course(*riser[:3], j, length / unit, risen, fallen)
        scalars = _together(*course, *scalars[-groups:])
        j, length, risen, fallen = _Course(*scalars[:-groups])[3:]
        j = j.astype(jnp.int32)
        for k, value in (j, fallen), (i, risen):  # masks are quicker than scatters
            coef = jnp.where(index == k, value, coef)
            ways = jnp.where(index == k, ways_of(value, functools.partial(_at, index=k)), ways)
        return coef, ways, residual - length.astype(K.dtype) * (_at(K, i) - _at(K, j)), scalars

    residual = jnp.clip(residual.ravel() / unit, -far / 4, far / 4).astype(K.dtype)
    scalars = jnp.array([*_Course(1, 0, -1, 0, 0, 0, 0), *[0] * groups], float)
    first = coef.ravel(), ways_of(coef.ravel(), _whole), residual, scalars

    def loop(body: Callable) -> Callable:
        return functools.partial(lax.while_loop, lambda carry: carry[-1][0] > 0, body)

    def several_steps(carry: tuple) -> tuple:
        return lax.fori_loop(0, _GPU_STEPS, lambda _, carry: step(carry), carry)

    last, *_, scalars = lax.platform_dependent(first, cuda=loop(several_steps), default=loop(step))
    return last.reshape(coef.shape), scalars[1]
