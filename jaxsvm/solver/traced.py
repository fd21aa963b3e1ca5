"""The driver for JAX transforms: the same steps as on the host, in `lax.while_loop`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel, is_linear
from jaxsvm.precision import in_float64
from jaxsvm.solver import active_set, cache, certify, free_system, planning, small, steps
from jaxsvm.solver.active_set import ActiveSet
from jaxsvm.solver.qp import QP, feasible_point, masked_sums, midpoint, offset_interval
from jaxsvm.solver.result import Goal, Solution, entry_tolerance
from jaxsvm.solver.state import Phase, Problem, State
from jaxsvm.sparse import Rows, squared_norms
from jaxsvm.split_rows import AnyRows, SplitRows
from jaxsvm.status import Status
from jaxsvm.tiles import origin_of

_NEWTON_SIZE = 1536  # one size must serve, since each would be compiled
_TOLERABLE_ROUNDING = 0.01
# Violations at which Newton steps try to confirm the active set. One or two usually suffice from
# the first. Each failure sends the solver further, and the last aim needs no confirming.
_AIMS = 1e-4, 1e-6, 1e-9
_WIDENING = 20  # times the last aim, so that the solver resolves it
_WEIGHT_ROUNDING = 2.0**-22  # of a bound or a total, which takes a few products in float32
_SLIVER_SHARE = 0.05  # of tol: what the solver and the rounding of the model leave over


def solve(
    kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None, memory: float, exact: bool
) -> tuple[Solution, ActiveSet]:
    """Solve in float64, and return the solution in the precision of the QP.

    The active set is found before that rounding. It can be trusted only if `exact` is asked for.
    """
    function = functools.partial(_solve, memory=memory, exact=exact)
    # Members of a batch take turns: waiting for the slowest costs more than vectorising saves.
    return in_float64(function, lambda _: False)(kernel, X, qp, goal, guess)


def _solve(
    kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None, memory: float, exact: bool
) -> tuple[Solution, ActiveSet]:
    dtype, X = qp.target.dtype, X.astype(float) if isinstance(X, SplitRows) else X
    qp, goal, guess = jax.tree.map(lambda a: jnp.asarray(a, float), (qp, goal, guess))
    if dtype == jnp.float32:  # leave room for the rounding
        goal = goal._replace(tol=0.8 * goal.tol, aim=0.8 * goal.aim)
    start = jnp.zeros_like(qp.target) if guess is None else guess, jnp.asarray(guess is not None)
    if exact:
        qp, aims, widening = _exact_problem(qp, goal)
        solution = _solve_exactly(kernel, X, qp, goal, aims, *start, memory)
    else:
        solution, widening = _solve_from(kernel, X, qp, goal, *start, memory), jnp.zeros(())
    if dtype == jnp.float32:
        solution = _without_slivers(kernel, X, qp, goal, solution)
    # A row midway between edges that were tied is held by both. One on an edge is twice as far.
    active = active_set.identify(qp, solution, slack=1.5 * widening)
    solution = _with_rounding_status(solution, goal, dtype)
    return jax.tree.map(lambda a: a.astype(dtype), (solution, active))


def _exact_problem(qp: QP, goal: Goal) -> tuple[QP, Array, Array]:
    """The QP to solve, the aim of each round, and by how much a regression's tube was widened."""
    scale = jnp.maximum(jnp.abs(qp.target).max(), 1)  # rounding grows with the targets
    aims = jnp.minimum(jnp.array(_AIMS) * scale, goal.aim)
    if len(qp.target) == 1 or len(qp.total) > 1:
        return qp, aims, jnp.zeros(())
    # Copies of a row whose targets differ by 2 epsilon can lie on both edges, but cannot stay on
    # both when epsilon changes. A slightly wider tube keeps the edge that holds them.
    widening = jnp.minimum(_WIDENING * _AIMS[-1] * scale, goal.tol / 50)  # within the allowance
    target = qp.target + widening * jnp.array([[-1], [1]])
    return qp._replace(target=target), aims.at[-1].set(widening / _WIDENING), widening


def _solve_exactly(
    kernel: Kernel,
    X: Rows,
    qp: QP,
    goal: Goal,
    aims: Array,
    guess: Array,
    warm: Array,
    memory: float,
) -> Solution:
    # These solvers work in float64, and their last digits cost less than compiling Newton steps.
    if small.suits(kernel, len(X), len(guess), memory) or is_linear(kernel):
        return _solve_from(kernel, X, qp, goal._replace(aim=aims[-1]), guess, warm, memory)

    def solve_and_polish(carry: tuple[Array, Solution, Array]) -> tuple[Array, Solution, Array]:
        turn, last, _ = carry
        steps = last.info.steps
        own = goal._replace(aim=aims[turn], max_steps=goal.max_steps - steps)
        new = _solve_from(kernel, X, qp, own, last.coef, warm | (turn > 0), memory)
        new = new._replace(info=new.info.replace(steps=steps + new.info.steps))
        new, exact = active_set.polish(kernel, X, qp, new, memory)
        failed = new.info.code != 0
        kept = jax.tree.map(functools.partial(jnp.where, failed & (turn > 0)), last, new)
        crowded = qp.free(new.coef).sum() > free_system.quick_size(memory)  # no step can be taken
        done = exact | failed | (turn == len(_AIMS) - 1)
        return jnp.where(crowded, len(_AIMS) - 1, turn + 1), kept, done

    shapes = _solve_from.eval_shape(kernel, X, qp, goal, guess, warm, memory)
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)._replace(coef=guess)
    first = jnp.int32(0), blank, jnp.asarray(False)
    return lax.while_loop(lambda carry: ~carry[2], solve_and_polish, first)[1]


@functools.partial(jax.jit, static_argnames="memory")  # a derivative then reuses the fit's trace
def _solve_from(
    kernel: Kernel, X: Rows, qp: QP, goal: Goal, guess: Array, warm: Array, memory: float
) -> Solution:
    start = feasible_point(qp, guess)
    if small.suits(kernel, len(X), len(start), memory):
        return _solve_small(kernel, X, qp, goal, start)
    if is_linear(kernel):
        return steps.linear_at_once(X, qp, goal)
    return _solve_large(kernel, X, qp, goal, start, warm, memory)


def _solve_small(kernel: Kernel, X: Any, qp: QP, goal: Goal, start: Array) -> Solution:
    solution, K = steps.small_by_smo(kernel, X, qp, goal, start, entry_tolerance(qp, goal))

    def by_interior(solution: Solution) -> Solution:
        if is_linear(kernel):
            return steps.linear_at_once(X, qp, goal)
        return small.by_interior(K, qp, goal, solution)

    return lax.cond(small.needs_interior(solution, goal), by_interior, lambda s: s, solution)


def _solve_large(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, start: Array, warm: Array, memory: float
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
        done = state.tally.phase == Phase.DONE.value
        state = lax.cond(done, lambda s: s, restart, state)
        phases[Phase.ADMM] = _skip_to_interior
        last = problem._replace(geometry=geometry.replace(precise=True))
        # The verdict magnifies a far row's error only if the scores are still from float32.
        working = geometry.working._replace(norms=jnp.where(done, geometry.working.norms, 0))
        problem = problem._replace(geometry=geometry.replace(working=working))
    else:
        last = problem
    return certify.finish(problem, steps.advance(last, state, math.inf, phases))


def _skip_to_interior(_: Problem, state: State) -> State:
    """After float32 has failed, ADMM would seldom repay the time that it takes to compile."""
    return state.update(phase=Phase.INTERIOR.value)


def _without_slivers(kernel: Kernel, X: Rows, qp: QP, goal: Goal, solution: Solution) -> Solution:
    """Put on their bounds the variables that only float32 weights or totals keep off them.

    Otherwise the offset would jump from the middle of its interval to one end. They stay where the
    move would change a score by more than a small part of the tolerance.
    """
    coef = solution.coef
    bound = jnp.where(coef - qp.lower < qp.upper - coef, qp.lower, qp.upper)
    distance, size = masked_sums(qp.members, jnp.abs(coef - bound), jnp.abs(coef))
    if is_linear(kernel):
        curvature = squared_norms(X.astype(float)).max()
    else:
        curvature = solution.fragility / jnp.linalg.norm(jnp.where(qp.free(coef), coef, 0))
    harmful = distance * curvature > _SLIVER_SHARE * goal.tol * goal.unit(solution.offset)
    sliver = (distance <= _WEIGHT_ROUNDING * size) & ~harmful
    coef = jnp.where(qp.spread(sliver), bound, coef)
    middle = midpoint(*offset_interval(qp, coef, qp.target - solution.scores[None]))
    offset = jnp.where(sliver, middle, solution.offset)
    safe_offset = solution.safe_offset + (offset - solution.offset)
    return solution._replace(coef=coef, offset=offset, safe_offset=safe_offset)


def _with_rounding_status(solution: Solution, goal: Goal, dtype: Any) -> Solution:
    """Let the status allow for what rounding to `dtype` will do to the solution."""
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
    return solution._replace(info=info)
