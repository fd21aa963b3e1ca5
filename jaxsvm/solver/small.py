"""Problems whose whole Gram matrix is small, solved in float64 with nothing left out."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel, is_linear
from jaxsvm.solver import interior, smo
from jaxsvm.solver.qp import QP, offsets, snap
from jaxsvm.solver.result import Goal, Solution, summarise
from jaxsvm.status import Status
from jaxsvm.tiles import weighted_sum

TINY_ROWS, _MOST_VARIABLES = 256, 1024
_EPS = 2.0**-52
# For tiny problems further digits cost microseconds, and make the order of the rows irrelevant.
_EXTRA_ACCURACY = 1e-7
_STEPS_PER_VARIABLE = 100


def suits(kernel: Kernel, rows: int, sides: int, memory: float) -> bool:
    """Whether this solver is the best. It also compiles in a fraction of the time of the others."""
    variables = rows * sides
    fits = variables <= _MOST_VARIABLES and 6 * 8 * variables**2 <= memory
    return rows <= TINY_ROWS or (fits and not is_linear(kernel))


def by_smo(K: Array, qp: QP, goal: Goal, start: Array) -> Solution:
    """SMO for a limited number of steps. It reports STALLED if the problem needs more."""
    patience = _STEPS_PER_VARIABLE * (qp.lower < qp.upper).sum() + 2000
    residual = qp.target - weighted_sum(K, start.sum(0))[None]
    limit = jnp.minimum(patience, goal.max_steps)
    further = (len(K) <= TINY_ROWS) | (goal.per_margin > 0)  # the margin is not known yet
    aim = jnp.where(further, jnp.minimum(goal.aim, _EXTRA_ACCURACY * goal.tol), goal.aim)
    coef, steps = smo.improve(jnp.tile(K, (len(start),) * 2), qp, start, residual, 1, aim, 0, limit)
    failure = jnp.where(steps >= goal.max_steps, Status.ITERATION_LIMIT.value, Status.STALLED.value)
    return _judge(K, qp, goal, coef, steps, failure)


def needs_interior(solution: Solution, goal: Goal) -> Any:
    """Whether SMO fell short of the aim for want of patience."""
    info = solution.info
    short = (info.code == 0) & (info.kkt_violation > goal.aim) & (info.steps < goal.max_steps)
    return short | (info.code == Status.STALLED.value)


def by_interior(K: Array, qp: QP, goal: Goal, previous: Solution) -> Solution:
    """The interior-point method, which ill-conditioning does not slow."""
    aim = 1e-3 * goal.aim * goal.unit(previous.offset)
    coef, iterations, unbounded = interior.solve_dense(K, qp, aim)
    violation = offsets(qp, coef, qp.target - weighted_sum(K, coef.sum(0))[None])[1]
    coef = lax.select(violation < previous.info.kkt_violation, coef, previous.coef)
    failure = jnp.where(unbounded, Status.NOT_SEPARABLE.value, Status.STALLED.value)
    return _judge(K, qp, goal, coef, previous.info.steps + iterations, failure)


def _judge(K: Array, qp: QP, goal: Goal, coef: Array, steps: Array, failure: Array) -> Solution:
    coef = snap(qp, coef)
    terms = K * coef.sum(0)[None]
    return summarise(
        qp,
        goal,
        coef,
        terms.sum(1),
        doubt=_EPS * jnp.abs(terms).sum(1)[None],
        curvature=jnp.abs(jnp.diagonal(K)).max(),
        steps=steps,
        failure=failure,
    )
