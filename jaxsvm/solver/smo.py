"""Sequential minimal optimisation on an explicit Gram matrix.

Each step moves one pair of variables, chosen by the second-order rule of Fan, Chen and Lin (2005).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import largest
from jaxsvm.solver.qp import QP

_FLAT = 1e-14  # curvature, relative to the diagonal, that counts as none


class _State(NamedTuple):
    steps: Array
    coef: Array
    residual: Array
    riser: Array  # the variable that most wants to rise, in the group with the widest gap
    gap: Array


def _at(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def improve(
    K: Array, qp: QP, coef: Array, residual: Array, tol: Any, shrink: float, max_steps: Any
) -> tuple[Array, Array]:
    """Take steps until the KKT violation is `tol`, or `shrink` times what it was at first.

    K has one row for each variable. Returns the coefficients and the number of steps.
    """
    lower, upper, group = qp.lower.ravel(), qp.upper.ravel(), qp.group.ravel()
    one_group = len(qp.total) == 1
    diagonal = jnp.diagonal(K).astype(coef.dtype)
    flat = _FLAT * jnp.maximum(jnp.abs(diagonal).max(), 1e-100)
    index = lax.iota(jnp.int32, coef.size)

    def survey(steps: Array, coef: Array, residual: Array) -> _State:
        members = qp.members.reshape(-1, coef.size)
        least, risers = largest(jnp.where(members & (coef < upper)[None], residual[None], -jnp.inf))
        gaps = least - jnp.where(members & (coef > lower)[None], residual[None], jnp.inf).min(1)
        riser = (
            jnp.where(gaps[0] >= gaps[-1], risers[0], risers[-1]) if len(gaps) > 1 else risers[0]
        )
        return _State(steps, coef, residual, riser, gaps.max())

    def step(state: _State) -> _State:
        _, coef, residual, i, _ = state
        row = _at(K, i).astype(coef.dtype)
        slope = _at(residual, i) - residual
        curvature = jnp.maximum(_at(diagonal, i) + diagonal - 2 * row, flat)
        can_fall = (coef > lower) & (slope > 0) & (one_group or group == _at(group, i))
        _, j = largest(jnp.where(can_fall, slope * slope / curvature, -1))
        room = jnp.minimum(_at(upper, i) - _at(coef, i), _at(coef, j) - _at(lower, j))
        length = jnp.minimum(_at(slope, j) / _at(curvature, j), room)
        # Masks instead of scatters; and a variable that reaches its bound must equal it exactly.
        risen = jnp.where(length >= upper - coef, upper, coef + length)
        fallen = jnp.where(length >= coef - lower, lower, coef - length)
        coef = jnp.where(index == i, risen, jnp.where(index == j, fallen, coef))
        residual -= length * (row - _at(K, j).astype(coef.dtype))
        return survey(state.steps + 1, coef, residual)

    first = survey(jnp.int32(0), coef.ravel(), residual.ravel())
    goal = jnp.maximum(tol, shrink * first.gap)
    last = lax.while_loop(lambda s: (s.gap > goal) & (s.steps < max_steps), step, first)
    return last.coef.reshape(coef.shape), last.steps
