"""A solution for a transform: found in float64, made exact for a derivative, and rounded."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsvm.backend import compiled
from jaxsvm.backend.engine import while_loop
from jaxsvm.backend.precision import in_float64
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.split_rows import AnyRows, SplitRows
from jaxsvm.solver import drivers
from jaxsvm.solver.derivative import active_set, free_system
from jaxsvm.solver.derivative.active_set import ActiveSet
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.qp import QP, bias_interval, masked_sums, midpoint
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.sparse import Rows, squared_norms
from jaxsvm.status import Status

_TOLERABLE_ROUNDING = 0.01  # of a score; beyond it a float32 model is refused
# Violations at which Newton steps try to confirm the active set. One or two usually suffice from
# the first. Each failure sends the solver further, and the last of them needs no confirming.
_INNER_TOLS = 1e-4, 1e-6, 1e-9
_WIDENING = 20  # times the last of them, so that the solver resolves it
_WEIGHT_ROUNDING = 2.0**-22  # of a bound or a total, which takes a few products in float32
_SLIVER_SHARE = 0.05  # of tol: what the solver and the rounding of the model leave over


def solve(
    kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None, plan: Plan, exact: bool
) -> tuple[Solution, ActiveSet]:
    """Solve in float64, and return the solution in the precision of the QP.

    The active set is found before that rounding. It can be trusted only if `exact` is asked for.
    """
    function = functools.partial(_solve, plan=plan, exact=exact)
    return in_float64(function, lambda _: plan.lockstep)(kernel, X, qp, goal, guess)


def _solve(
    kernel: Kernel, X: AnyRows, qp: QP, goal: Goal, guess: Array | None, plan: Plan, exact: bool
) -> tuple[Solution, ActiveSet]:
    dtype, X = qp.linear_term.dtype, X.astype(float) if isinstance(X, SplitRows) else X
    qp, goal, guess = jax.tree.map(lambda a: jnp.asarray(a, float), (qp, goal, guess))
    if dtype == jnp.float32:  # leave room for the rounding
        goal = goal._replace(tol=0.8 * goal.tol, inner_tol=0.8 * goal.inner_tol)
    start = (
        jnp.zeros_like(qp.linear_term) if guess is None else guess,
        jnp.asarray(guess is not None),
    )
    if exact:
        qp, inner_tols, widening = _exact_problem(qp, goal)
        solution = _solve_exactly(kernel, X, qp, goal, inner_tols, *start, plan)
    else:
        solution, widening = _solve_from(kernel, X, qp, goal, *start, plan), jnp.zeros(())
    if dtype == jnp.float32:
        solution = _without_slivers(kernel, X, qp, goal, solution)
    # A row midway between edges that were tied is held by both. One on an edge is twice as far.
    active = active_set.identify(qp, solution, slack=1.5 * widening)
    solution = _with_rounding_status(solution, goal, dtype)
    return jax.tree.map(lambda a: a.astype(dtype), (solution, active))


def _exact_problem(qp: QP, goal: Goal) -> tuple[QP, Array, Array]:
    """The QP to solve, each round's inner tolerance, and the widening of a regression's tube."""
    scale = jnp.maximum(jnp.abs(qp.linear_term).max(), 1)  # rounding grows with the targets
    inner_tols = jnp.minimum(jnp.array(_INNER_TOLS) * scale, goal.inner_tol)
    if len(qp.linear_term) == 1 or len(qp.total) > 1:
        return qp, inner_tols, jnp.zeros(())
    # Copies of a row whose targets differ by 2 epsilon can lie on both edges, but cannot stay on
    # both when epsilon changes. A slightly wider tube keeps the edge that holds them.
    widening = jnp.minimum(
        _WIDENING * _INNER_TOLS[-1] * scale, goal.tol / 50
    )  # within the allowance
    linear_term = qp.linear_term + widening * jnp.array([[-1], [1]])
    return (
        qp._replace(linear_term=linear_term),
        inner_tols.at[-1].set(widening / _WIDENING),
        widening,
    )


def _solve_exactly(
    kernel: Kernel,
    X: Rows,
    qp: QP,
    goal: Goal,
    inner_tols: Array,
    guess: Array,
    warm: Array,
    plan: Plan,
) -> Solution:
    # These solvers work in float64, and their last digits cost less than compiling Newton steps.
    if plan.algorithm not in ("decomposition", "batched") or is_linear(kernel):
        return _solve_from(
            kernel, X, qp, goal._replace(inner_tol=inner_tols[-1]), guess, warm, plan
        )

    def solve_and_polish(carry: tuple[Array, Solution, Array]) -> tuple[Array, Solution, Array]:
        turn, last, _ = carry
        steps = last.info.steps
        own = goal._replace(inner_tol=inner_tols[turn], max_steps=goal.max_steps - steps)
        new = _solve_from(kernel, X, qp, own, last.coef, warm | (turn > 0), plan)
        new = new._replace(info=new.info.replace(steps=steps + new.info.steps))
        new, exact = active_set.polish(kernel, X, qp, new, plan.memory)
        failed = new.info.code != 0
        kept = jax.tree.map(functools.partial(jnp.where, failed & (turn > 0)), last, new)
        crowded = qp.free(new.coef).sum() > free_system.quick_size(
            plan.memory
        )  # no step can be taken
        done = exact | failed | (turn == len(_INNER_TOLS) - 1)
        return jnp.where(crowded, len(_INNER_TOLS) - 1, turn + 1), kept, done

    shapes = jax.eval_shape(
        functools.partial(_solve_from, plan=plan), kernel, X, qp, goal, guess, warm
    )
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)._replace(coef=guess)
    first: tuple[Array, Solution, Array] = jnp.int32(0), blank, jnp.asarray(False)
    return while_loop(lambda carry: ~carry[2], solve_and_polish, first)[1]


def _solve_from(
    kernel: Kernel, X: Rows, qp: QP, goal: Goal, guess: Array, warm: Array, plan: Plan
) -> Solution:
    """As a program of its own, so that a derivative reuses the fit's trace."""
    return compiled.trace(_by_plan, kernel, X, qp, goal, guess, warm, plan=plan)


def _by_plan(
    kernel: Kernel, X: Rows, qp: QP, goal: Goal, guess: Array, warm: Array, plan: Plan
) -> Solution:
    solution = drivers.solve_traced(kernel, X, plan, qp, goal, drivers.start_at(qp, guess, warm))
    return solution._replace(needs_fallback=None, error=None)  # type: ignore[arg-type]


def _without_slivers(kernel: Kernel, X: Rows, qp: QP, goal: Goal, solution: Solution) -> Solution:
    """Put on their bounds the variables that only float32 weights or totals keep off them.

    Otherwise the bias would jump from the middle of its interval to one end. They stay where the
    move would change a score by more than a small part of the tolerance.
    """
    coef = solution.coef
    bound = jnp.where(coef - qp.lower < qp.upper - coef, qp.lower, qp.upper)
    distance, size = masked_sums(qp.members, jnp.abs(coef - bound), jnp.abs(coef))
    if is_linear(kernel):
        curvature = squared_norms(X.astype(float)).max()
    else:
        curvature = solution.sensitivity / jnp.linalg.norm(jnp.where(qp.free(coef), coef, 0))
    harmful = distance * curvature > _SLIVER_SHARE * goal.tol * goal.unit(solution.bias)
    sliver = (distance <= _WEIGHT_ROUNDING * size) & ~harmful
    coef = jnp.where(qp.spread(sliver), bound, coef)
    middle = midpoint(*bias_interval(qp, coef, qp.linear_term - solution.scores[None]))
    bias = jnp.where(sliver, middle, solution.bias)
    safe_bias = solution.safe_bias + (bias - solution.bias)
    return solution._replace(coef=coef, bias=bias, safe_bias=safe_bias)


def _with_rounding_status(solution: Solution, goal: Goal, dtype: DTypeLike) -> Solution:
    """Let the status allow for what rounding to `dtype` will do to the solution."""
    info, unit = solution.info, goal.unit(solution.bias)
    if dtype == jnp.float32:
        error = 2.0**-24 * (solution.sensitivity + jnp.abs(solution.bias).max()) / unit
        code = jnp.where(error > goal.tol / 2, Status.ROUNDED.value, 0)
        size = jnp.abs(solution.coef).max()
        ruined = (error > jnp.maximum(_TOLERABLE_ROUNDING, goal.tol)) | (
            (size > 0) & (size < 1e-30)
        )
        code = jnp.where(ruined, Status.NEEDS_FLOAT64.value, code)
        info = info.replace(code=jnp.where(info.code == 0, code, info.code))
    return solution._replace(info=info)
