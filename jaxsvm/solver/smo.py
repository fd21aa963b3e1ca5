"""Sequential minimal optimisation on an explicit Gram matrix.

Each step moves one pair of variables, chosen by the second-order rule of Fan, Chen and Lin (2005).
Gradients have the precision of the matrix, and coefficients are float64. `smo_numpy.py` has the
same step for NumPy.

A compiled step takes under a microsecond, much of it XLA's overhead for each kernel. So its scalars
travel together in small arrays, and single entries are worked out again instead of being read.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend import compiled
from jaxsvm.backend.arrays import diagonal_of, reduce_all, to_numpy
from jaxsvm.backend.engine import (
    any_in_batch,
    fori_loop,
    is_traced,
    map_members,
    stack,
    unstack,
    while_loop,
)
from jaxsvm.backend.threads import map_in_threads
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver import smo_numpy
from jaxsvm.solver.matrices import Matrices
from jaxsvm.solver.qp import QP
from jaxsvm.solver.smo_numpy import FLAT, STRETCH, STRETCH_FROM

# The host checks a GPU's loop, which takes as long as a step. Steps past the end change nothing.
_GPU_STEPS = 16


def improve(
    K: Array | Matrices,
    qp: QP,
    coef: Array,
    neg_gradient: Array,
    unit: Scalar,
    tol: Scalar,
    shrink: Scalar,
    max_steps: Scalar,
) -> tuple[Array, Array]:
    """Take steps until the KKT violation is `tol`, or `shrink` times what it was at first.

    K has one row for each variable. `unit` is about the violation, and keeps float32 in range. The
    arguments may be a batch, in which equally many problems in a row share each matrix.
    Returns the coefficients and the number of steps.
    """
    limits = unit, tol, shrink, max_steps
    if not is_traced(K, coef):
        count = math.prod(coef.shape[:-2])
        batch = K if isinstance(K, Matrices) else Matrices.of(K.reshape(-1, *K.shape[-2:]))
        each = (np.full(count, limit, float) for limit in limits)
        new, steps = smo_numpy.improve(batch, qp, coef, neg_gradient, *each)  # type: ignore[arg-type]
        return new, steps.reshape(coef.shape[:-2])[()]
    K = K.rows() if isinstance(K, Matrices) else K
    if K.ndim == 2:
        return _compiled(K, qp, coef, neg_gradient, *limits)
    own = (jnp.broadcast_to(limit, len(coef)) for limit in limits)
    members = jnp.repeat(K, len(coef) // len(K), 0), qp, coef, neg_gradient, *own
    return map_members(lambda one: _compiled(*one), members)


def improve_in_xla(
    K: Array, qp: QP, coef: Array, neg_gradient: Array, *limits: Scalar
) -> tuple[Array, Array]:
    """`improve` for a NumPy batch on one matrix, which has a row for each training row.

    Only this small program is compiled. It releases the interpreter, so problems run side by side.
    """

    def solve(problem: tuple) -> tuple[Array, Array]:
        _, coef, *_, max_steps = problem
        return (
            to_numpy(compiled.run(_compiled, K, *problem)) if max_steps > 0 else (coef, max_steps)
        )

    own = (np.full(len(coef), limit, float) for limit in limits)
    return stack(map_in_threads(solve, unstack((qp, coef, neg_gradient, *own))))


class _Step(NamedTuple):
    """How far the loop has come, and its last step."""

    goes_on: Array
    steps: Array
    goal: Array  # negative until the first step sets it
    j: Array
    length: Array
    new_i: Array
    new_j: Array


class _First(NamedTuple):
    """i, the worst violator of the up set, after the first fields of the next `_Step`."""

    goes_on: Array
    steps: Array
    goal: Array
    row: Array
    neg_gradient: Array
    diagonal: Array
    low_bit: Array


def _at(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def _whole(values: Array) -> Array:
    return values


def _together(*scalars: Scalar) -> Array:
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


def _compiled(
    K: Array,
    qp: QP,
    coef: Array,
    neg_gradient: Array,
    unit: Scalar,
    tol: Scalar,
    shrink: Scalar,
    max_steps: Scalar,
) -> tuple[Array, Array]:
    lower, upper, groups = qp.lower.ravel(), qp.upper.ravel(), len(qp.total)
    index, limits = lax.iota(jnp.int32, coef.size), jnp.finfo(K.dtype)
    sides, far, tiny = coef.size // len(K), limits.max / 8, float(limits.tiny) ** 0.5
    low_bits, resolution = _index_bits(index), coef.size / 2**17

    diagonal = jnp.tile(diagonal_of(K), sides)

    def row(i: Array) -> Array:
        return _at(K, i) if sides == 1 else jnp.tile(_at(K, i - len(K) * (i >= len(K))), sides)

    def up_bit(pick: Callable) -> Scalar:
        return 1 if groups == 1 else 1 + 3 * pick(qp.group.ravel()).astype(jnp.int32)

    def sets_of(coef: Array, pick: Callable) -> Array:
        """A bit for each set that a variable is in: the up set, then the low set, of each group."""
        return ((coef < pick(upper)) + jnp.int32(2) * (coef > pick(lower))) * up_bit(pick)

    def choose_i(sets: Array, neg_gradient: Array, last: _Step, centres: Array) -> Array:
        def violation_in(side: int, pick: Callable) -> Array:
            excess = pick(neg_gradient) - centres[side // 2].astype(K.dtype)
            return jnp.where(pick(sets) & 1 << side, -excess if side % 2 else excess, -far)

        keys = [_keys(violation_in(side, _whole)) for side in range(2 * groups)]
        best = [key & low_bits for key in reduce_all(maxima=keys)[1]]
        ends = [violation_in(side, functools.partial(_at, index=i)) for side, i in enumerate(best)]
        pairs = list(zip(ends[::2], ends[1::2], strict=True))
        violations = [up + down for up, down in pairs]
        shifts = [jnp.where(up + down > -far / 2, (up - down) / 2, 0) for up, down in pairs]
        violation = jnp.maximum(violations[0], violations[-1])
        goal = jnp.where(last.goal < 0, jnp.maximum(tol / unit, shrink * violation), last.goal)
        # Far from their centre, the keys may have missed the true maximum.
        error_bound = resolution * jnp.maximum(jnp.abs(shifts[0]), jnp.abs(shifts[-1]))
        goes_on = (violation + error_bound > goal) & (last.steps < max_steps) & (last.goes_on > 0)
        i = jnp.where(violations[0] >= violations[-1], best[0], best[-2])
        own = functools.partial(_at, index=i)
        first_choice = goes_on, last.steps + goes_on, goal, i, own(neg_gradient), own(diagonal)
        return _together(*first_choice, 2 * up_bit(own), *map(jnp.add, centres, shifts))

    @functools.partial(jax.jit, inline=True)  # so that it is traced once for both platforms
    def step(carry: tuple) -> tuple:
        coef, sets, neg_gradient, scalars = carry
        scalars = choose_i(sets, neg_gradient, _Step(*scalars[:-groups]), scalars[-groups:])
        first_choice = _First(*scalars[:-groups])
        i, own_diagonal = first_choice.row.astype(jnp.int32), first_choice.diagonal.astype(K.dtype)

        def pair(pick: Callable) -> tuple[Array, Array, Array]:
            slope = first_choice.neg_gradient.astype(K.dtype) - pick(neg_gradient)
            size = own_diagonal + pick(diagonal)
            curvature = jnp.maximum(size - 2 * pick(row(i)), FLAT * jnp.abs(size) + tiny)
            may_fall = pick(sets) & first_choice.low_bit.astype(jnp.int32) > 0
            return slope, curvature, may_fall & (slope > 0)

        slope, curvature, can_fall = pair(_whole)
        keys = _keys(jnp.where(can_fall, slope * slope / curvature, -1))
        # Two halves, because XLA splits a maximum of one array into several kernels.
        halves = keys[: (len(keys) + 1) // 2], keys[len(keys) // 2 :]
        j: Array = jnp.maximum(*reduce_all(maxima=halves)[1]) & low_bits

        slope, curvature, can_fall = pair(functools.partial(_at, index=j))
        above, below = _at(upper, i) - _at(coef, i), _at(coef, j) - _at(lower, j)
        likeness = jnp.clip(1 - curvature / (own_diagonal + _at(diagonal, j) + tiny), 0, 1)
        length: Array = (
            slope / curvature * (1 + STRETCH * likeness**2 if len(index) >= STRETCH_FROM else 1)
        )
        length = jnp.minimum(length.astype(float) * unit, jnp.minimum(above, below))
        length = jnp.where((first_choice.goes_on > 0) & can_fall, length, 0)
        # A variable that reaches its bound must equal it exactly.
        new_i: Array = jnp.where(length >= above, _at(upper, i), _at(coef, i) + length)
        new_j: Array = jnp.where(length >= below, _at(lower, j), _at(coef, j) - length)
        taken = _Step(*first_choice[:3], j, length / unit, new_i, new_j)
        scalars = _together(*taken, *scalars[-groups:])
        j, length, new_i, new_j = _Step(*scalars[:-groups])[3:]
        j = j.astype(jnp.int32)
        for k, value in (j, new_j), (i, new_i):  # masks are quicker than scatters
            coef = jnp.where(index == k, value, coef)
            sets = jnp.where(index == k, sets_of(value, functools.partial(_at, index=k)), sets)
        return coef, sets, neg_gradient - length.astype(K.dtype) * (row(i) - row(j)), scalars

    neg_gradient = jnp.clip(neg_gradient.ravel() / unit, -far / 4, far / 4).astype(K.dtype)
    scalars = jnp.array([*_Step(1, 0, -1, 0, 0, 0, 0), *[0] * groups], float)  # type: ignore[arg-type]
    first = coef.ravel(), sets_of(coef.ravel(), _whole), neg_gradient, scalars

    def loop(body: Callable) -> Callable:
        return functools.partial(while_loop, lambda carry: any_in_batch(carry[-1][0] > 0), body)

    def several_steps(carry: tuple) -> tuple:
        return fori_loop(0, _GPU_STEPS, lambda _, carry: step(carry), carry)

    last, *_, scalars = lax.platform_dependent(first, cuda=loop(several_steps), default=loop(step))
    return last.reshape(coef.shape), scalars[1]
