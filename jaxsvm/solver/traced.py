"""The driver for JAX transforms: the same steps as on the host, in `lax.while_loop`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel, is_linear
from jaxsvm.precision import in_float64
from jaxsvm.solver import cache, certify, planning, small, steps
from jaxsvm.solver.qp import QP, feasible_point
from jaxsvm.solver.result import Goal, Solution, entry_tolerance
from jaxsvm.solver.state import Phase, Problem, State
from jaxsvm.split_rows import SplitRows
from jaxsvm.status import Status
from jaxsvm.tiles import origin_of

_NEWTON_SIZE = 1536  # one size must serve, since each would be compiled
_TOLERABLE_ROUNDING = 0.01


def solve(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, guess: Array | None, memory: float
) -> Solution:
    """Solve in float64, and return the solution in the precision of the QP."""
    function = functools.partial(_solve, memory=memory)
    # Members of a batch take turns: waiting for the slowest costs more than vectorising saves.
    return in_float64(function, lambda _: False)(kernel, X, qp, goal, guess)


def _solve(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, guess: Array | None, memory: float
) -> Solution:
    dtype, X = qp.target.dtype, X.astype(float) if isinstance(X, SplitRows) else X
    qp, goal, guess = jax.tree.map(lambda a: jnp.asarray(a, float), (qp, goal, guess))
    if dtype == jnp.float32:  # leave room for the rounding
        goal = goal._replace(tol=0.8 * goal.tol, aim=0.8 * goal.aim)
    start = feasible_point(qp, jnp.zeros_like(qp.target) if guess is None else guess)
    if small.suits(kernel, len(X), len(start), memory):
        solution = _solve_small(kernel, X, qp, goal, start)
    elif is_linear(kernel):
        solution = steps.linear_at_once(X, qp, goal)
    else:
        solution = _solve_large(kernel, X, qp, goal, start, guess is not None, memory)
    return _rounded(solution, goal, dtype)


def _solve_small(kernel: Kernel, X: Any, qp: QP, goal: Goal, start: Array) -> Solution:
    solution, K = steps.small_by_smo(kernel, X, qp, goal, start, entry_tolerance(qp, goal))

    def by_interior(solution: Solution) -> Solution:
        if is_linear(kernel):
            return steps.linear_at_once(X, qp, goal)
        return small.by_interior(K, qp, goal, solution)

    return lax.cond(small.needs_interior(solution, goal), by_interior, lambda s: s, solution)


def _solve_large(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, start: Array, warm: bool, memory: float
) -> Solution:
    rows, origin = len(X), origin_of(X)
    geometry = steps.geometry_of(kernel, X, origin, jnp.int32(rows))
    geometry = geometry.replace(
        kernel=kernel,
        X=X,
        tolerance=entry_tolerance(qp, goal),
        slots=steps.cache_slots(kernel, X, rows, rows, memory),
    )
    limit = min(steps.newton_limit(memory), _NEWTON_SIZE)
    problem = Problem(geometry, qp, goal, limit)
    state = planning.init(problem, start, jnp.zeros(rows), jnp.zeros(rows), warm)
    state = state._replace(cache=cache.empty(geometry))

    phases = steps.BOOKKEEPING | {
        phase: functools.partial(step, size=limit) for phase, step in steps.NEWTON.items()
    }
    if geometry.in_float32:
        fast = phases.copy()
        del fast[Phase.INTERIOR]
        state = steps.advance(problem, state, math.inf, fast)._replace(cache=None)
        restart = functools.partial(planning.restart, problem)
        state = lax.cond(state.tally.phase == Phase.DONE.value, lambda s: s, restart, state)
        phases[Phase.ADMM] = _skip_to_interior
        last = problem._replace(geometry=geometry.replace(precise=True))
    else:
        last = problem
    return certify.finish(problem, steps.advance(last, state, math.inf, phases))


def _skip_to_interior(_: Problem, state: State) -> State:
    """After float32 has failed, ADMM would seldom repay the time that it takes to compile."""
    return state.update(phase=Phase.INTERIOR.value)


def _rounded(solution: Solution, goal: Goal, dtype: Any) -> Solution:
    """The solution in `dtype`, whose status allows for what the rounding does to it."""
    info, unit = solution.info, goal.unit(solution.offset)
    if dtype == jnp.float32:
        error = 2.0**-24 * (solution.fragility + jnp.abs(solution.offset).max()) / unit
        code = jnp.where(error > goal.tol / 2, Status.ROUNDED.value, 0)
        size = jnp.abs(solution.coef).max()
        ruined = (error > jnp.maximum(_TOLERABLE_ROUNDING, goal.tol)) | (
            (size > 0) & (size < 1e-30)
        )
        code = jnp.where(ruined, Status.NEEDS_FLOAT64.value, code)
        info = info.replace(code=jnp.where(info.code == 0, code, info.code))
    return jax.tree.map(lambda a: a.astype(dtype), solution._replace(info=info))
