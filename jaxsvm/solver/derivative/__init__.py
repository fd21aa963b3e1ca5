"""Derivatives of the QP's solution, from its KKT conditions. Every formulation inherits them.

While the support set stays the same, variables at a bound follow that bound, and the free ones keep
their negative gradient at the bias and each group's sum at its total. That is one symmetric linear
system. The rule is itself differentiable, so higher derivatives are right too.
"""

import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.backend.failures import shield, spoil
from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.types import Array, Scalar, Tree
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.precomputed import Augmented
from jaxsvm.kernels.split_rows import AnyRows
from jaxsvm.solver.derivative import free_system, traced
from jaxsvm.solver.derivative.active_set import ActiveSet, product
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution


def solve(
    kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None, plan: Plan
) -> Solution:
    """The differentiable solution. If the fit fails, it and its derivatives are NaN."""
    solution, _ = _solve(plan, False, kernel, X, qp, *lax.stop_gradient((goal, guess)))
    results = solution.coef, solution.bias, solution.weights, solution.info.objective
    coef, bias, weights, objective, safe_bias = spoil(
        (*results, solution.safe_bias), (kernel, X, qp), ~solution.info.usable
    )
    return solution._replace(
        coef=coef,
        bias=bias,
        safe_bias=safe_bias,
        weights=weights,
        scores=None,  # type: ignore[arg-type]  # they carry no derivative
        info=solution.info.replace(objective=objective),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve(
    plan: Plan, exact: bool, kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None
) -> tuple[Solution, ActiveSet]:
    return traced.solve(kernel, X, qp, goal, guess, plan, exact)


@functools.partial(_solve.defjvp, symbolic_zeros=True)
@standard_promotion
def _solve_jvp(plan: Plan, _: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The tangent of a failed fit is 0 here, and `solve` spoils it."""
    solution, active = result = _solve(plan, True, *primals)
    (side, anchors), failed = lax.stop_gradient(active), ~solution.info.usable
    kernel, X, qp = shield(primals[:3], failed)
    coef, free, follows_upper = solution.coef, (side == 0) & ~failed, side > 0
    matters = ((coef != 0) | free | (qp.lower == qp.upper)).any(0)
    reach: Scalar = 1.0
    if isinstance(kernel, Augmented) and kernel.ridge is not None:
        # With a squared loss, a row that gains weight gains a coefficient times its error.
        error = jnp.abs(qp.linear_term - solution.scores[None] - qp.spread(solution.bias))
        reach = lax.stop_gradient(jnp.where((qp.lower == qp.upper) & ~failed, error, 1))

    def conditions(kernel: Kernel, X: AnyRows, qp: QP) -> tuple[Array, Array, Array, Array]:
        kernel, X, qp = shield((kernel, X, qp), failed)
        held = jnp.where(free, coef, jnp.where(follows_upper, qp.upper, qp.lower))
        held = jnp.where(failed, 0, held * reach)
        c, deficit = held.sum(0), qp.total - qp.sums(held)
        scores = product(kernel, X, (free | (anchors > 0).any(0)).any(0), matters, c)
        # The Lagrangian is stationary in the free variables, so it needs no linear solve.
        lagrangian = (qp.linear_term * held).sum() + (solution.bias * deficit).sum()
        lagrangian -= (c * product(kernel, X, matters, matters, c)).sum() / 2
        return held, qp.linear_term - scores[None], deficit, lagrangian

    d_held, d_gradient, d_deficit, d_objective = _jvp_of_perturbed(
        conditions, primals[:3], tangents[:3]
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
        scores = product(kernel, X, free.any(0), free.any(0), moving.sum(0))
        rows = jnp.where(free, scores[None] + qp.spread(shift), change)
        return pack(rows, jnp.where(has_free, qp.sums(moving), shift))

    given = lax.stop_gradient((kernel, X, qp.group))

    def inverse(_: Callable, right: Array) -> Array:
        return pack(*free_system.solve(*given, free, unpack(right), plan.memory))

    right = pack(jnp.where(free, d_gradient, 0), jnp.where(has_free, d_deficit, 0))
    d_free, d_bias = unpack(lax.custom_linear_solve(system, right, inverse, symmetric=True))
    if len(qp.total) > 1:  # the free variables of one group move the anchors of the other
        rows = cast(Array, (anchors > 0).any((0, 1)))
        d_gradient -= product(
            kernel, X, rows, free.any(0), d_free.sum(0), like=lax.stop_gradient(coef).sum(0)
        )[None]
    d_bias = jnp.where(has_free, d_bias, (anchors * d_gradient[None]).sum((1, 2)))

    d_coef, d_bias, d_objective = (
        jnp.where(failed, 0, tangent) for tangent in (d_held + d_free, d_bias, d_objective)
    )
    zero, d_active = jax.tree.map(jnp.zeros_like, result)
    d_solution = zero._replace(
        coef=d_coef,
        bias=d_bias,
        safe_bias=d_bias,
        info=zero.info.replace(objective=d_objective),
    )
    return result, (d_solution, d_active)


def _jvp_of_perturbed(function: Callable, primals: tuple, tangents: tuple) -> Tree:
    """The JVP. Inputs with no tangent stay constants, and cost nothing."""
    leaves, structure = jax.tree.flatten(primals)
    changes = jax.tree.leaves(tangents)
    zero = jax.custom_derivatives.SymbolicZero
    moving = [i for i, change in enumerate(changes) if not isinstance(change, zero)]

    def of_moving(*values: Array) -> Tree:
        given = dict(zip(moving, values, strict=True))
        merged = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    return jax.jvp(of_moving, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
