"""Derivatives of the QP's solution, from its KKT conditions. Every formulation inherits them.

While the support set stays the same, variables at a bound follow that bound, and the free ones keep
their residuals equal to the offset and their group's sum equal to its total. That is one symmetric
linear system. The rule is itself differentiable, so higher derivatives are right too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import largest, marked_first, take
from jaxsvm.blocks import features
from jaxsvm.kernels import Kernel
from jaxsvm.solver import free_system, traced
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.status import Status
from jaxsvm.tiles import kernel_sums, origin_of

# The derivative depends on exactly which variables are free, which the default tol leaves open.
_AIM = 1e-5


def solve(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, guess: Array | None, memory: float
) -> Solution:
    """The differentiable solution. If the fit fails, it and its derivatives are NaN."""
    solution = _solve(memory, kernel, X, qp, *lax.stop_gradient((goal, guess)))
    spoil = _spoiler(solution)
    return solution._replace(
        coef=solution.coef * spoil,
        offset=solution.offset * spoil,
        safe_offset=solution.safe_offset * spoil,
        weights=None if solution.weights is None else solution.weights * spoil,
        scores=None,  # they carry no derivative
    )


def _spoiler(solution: Solution) -> Array:
    code = solution.info.code
    return jnp.where((code == 0) | (code == Status.ROUNDED.value), 1, jnp.nan).astype(code.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(memory: float, kernel: Kernel, X: Any, qp: QP, goal: Goal, guess: Any) -> Solution:
    return traced.solve(kernel, X, qp, goal, guess, memory)


@functools.partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(memory: float, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    kernel, X, qp, goal, guess = primals
    goal = goal._replace(aim=jnp.minimum(goal.aim, _AIM * goal.aim / goal.tol))
    solution = _solve(memory, kernel, X, qp, goal, guess)
    coef, free = solution.coef, qp.free(solution.coef)
    residual = lax.stop_gradient(qp.target - solution.scores[None])
    excess = residual - qp.spread(lax.stop_gradient(solution.offset))
    # A variable with no room, such as one of zero weight, follows the bound that it presses on.
    follows_upper = jnp.where(qp.lower < qp.upper, coef >= qp.upper, excess > 0)
    matters = ((coef != 0) | (qp.lower == qp.upper)).any(0)
    anchors = _anchors(qp, coef, residual)

    def conditions(kernel: Kernel, X: Any, qp: QP) -> tuple[Array, Array, Array, Array]:
        held = jnp.where(free, coef, jnp.where(follows_upper, qp.upper, qp.lower))
        c, deficit = held.sum(0), qp.total - qp.sums(held)
        scores = _product(kernel, X, (free | (anchors > 0).any(0)).any(0), matters, c)
        # The Lagrangian is stationary in the free variables, so it needs no linear solve.
        lagrangian = (qp.target * held).sum() + (solution.offset * deficit).sum()
        lagrangian -= (c * _product(kernel, X, matters, matters, c)).sum() / 2
        return held, qp.target - scores[None], deficit, lagrangian

    d_held, d_residual, d_deficit, d_objective = _jvp_of_perturbed(
        conditions, primals[:3], tangents[:3], _spoiler(solution)
    )
    has_free = qp.sums(free.astype(coef.dtype)) > 0

    # One vector, because the transposed solve cannot take a part that no tangent reaches.
    def pack(rows: Array, groups: Array) -> Array:
        return jnp.concatenate([rows.ravel(), groups])

    def unpack(vector: Array) -> tuple[Array, Array]:
        return vector[: coef.size].reshape(coef.shape), vector[coef.size :]

    def system(unknowns: Array) -> Array:
        change, shift = unpack(unknowns)
        moving = jnp.where(free, change, 0)
        scores = _product(kernel, X, free.any(0), free.any(0), moving.sum(0))
        rows = jnp.where(free, scores[None] + qp.spread(shift), change)
        return pack(rows, jnp.where(has_free, qp.sums(moving), shift))

    given = lax.stop_gradient((kernel, X, qp.group))

    def inverse(_: Any, right: Array) -> Array:
        return pack(*free_system.solve(*given, free, unpack(right), memory))

    right = pack(jnp.where(free, d_residual, 0), jnp.where(has_free, d_deficit, 0))
    d_free, d_offset = unpack(lax.custom_linear_solve(system, right, inverse, symmetric=True))
    if len(qp.total) > 1:  # the free variables of one group move the anchors of the other
        rows = (anchors > 0).any((0, 1))
        d_residual -= _product(kernel, X, rows, free.any(0), d_free.sum(0))[None]
    d_offset = jnp.where(has_free, d_offset, (anchors * d_residual[None]).sum((1, 2)))

    zero = jax.tree.map(jnp.zeros_like, solution)
    return solution, zero._replace(
        coef=d_held + d_free,
        offset=d_offset,
        safe_offset=d_offset,
        info=zero.info.replace(objective=d_objective),
    )


def _jvp_of_perturbed(function: Any, primals: tuple, tangents: tuple, factor: Array) -> Any:
    """`factor` times the JVP. Inputs with no tangent stay constants, and cost nothing."""
    leaves, structure = jax.tree.flatten(primals)
    changes = jax.tree.leaves(tangents)
    zero = jax.custom_derivatives.SymbolicZero
    moving = [i for i, change in enumerate(changes) if not isinstance(change, zero)]

    def of_moving(*values: Array) -> Any:
        given = dict(zip(moving, values, strict=True))
        merged = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    return jax.jvp(of_moving, [leaves[i] for i in moving], [changes[i] * factor for i in moving])[1]


def _anchors(qp: QP, coef: Array, residual: Array) -> Array:
    """For each group, weights on the two variables that end the interval of its offset."""
    can_move = jnp.stack([coef < qp.upper, coef > qp.lower])[:, None] & qp.members[None]
    ends = jnp.where(can_move, jnp.stack([residual, -residual])[:, None], -jnp.inf)
    value, index = largest(ends.reshape(2, len(qp.total), -1))
    chosen = (jnp.arange(coef.size)[None, None] == index[..., None]) & jnp.isfinite(value)[
        ..., None
    ]
    weights = chosen.sum(0) / jnp.maximum(chosen.sum((0, 2)), 1)[:, None]
    return weights.reshape(qp.members.shape).astype(coef.dtype)


def _product(kernel: Kernel, X: Any, rows: Array, columns: Array, c: Array) -> Array:
    """Kc, right on the marked rows, for a c that only matters on the marked columns."""
    origin = origin_of(X)
    tile = min(len(c), 128), min(len(c), 512)
    if len(c) <= tile[0]:
        return kernel_sums(kernel, X, features(kernel, X, origin), origin, c, tile)
    (row_order, n_rows), (column_order, n_columns) = marked_first(rows), marked_first(columns)
    right = features(kernel, take(X, column_order), origin)
    counts = n_rows, n_columns
    sums = kernel_sums(kernel, take(X, row_order), right, origin, c[column_order], tile, counts)
    return jnp.zeros_like(c).at[row_order].set(sums, unique_indices=True)
