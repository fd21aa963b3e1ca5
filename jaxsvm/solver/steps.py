"""The steps that both drivers take, and the choice of strategy from a problem's shape."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm.arrays import namespace
from jaxsvm.blocks import has_approximation
from jaxsvm.distances import Tolerance
from jaxsvm.kernels import Kernel, Lookup, is_linear
from jaxsvm.solver import cache, certify, decomposition, linear, newton, planning, small
from jaxsvm.solver.geometry import Geometry, working_features
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution, summarise
from jaxsvm.solver.state import Phase, Problem, State
from jaxsvm.solver.team import SOLO, Team
from jaxsvm.sparse import SparseRows, rmatvec
from jaxsvm.status import Status
from jaxsvm.tiles import whole_gram

BOOKKEEPING: dict[Phase, Callable] = {Phase.PLAN: planning.plan, Phase.CERTIFY: certify.certify}
NEWTON = {Phase.ADMM: newton.admm_step, Phase.INTERIOR: newton.interior_step}

# With fewer features than this, a kernel row is cheaper to compute again than to store.
CACHE_WIDTH = 192


def cache_slots(kernel: Kernel, X: Any, rows: int, own_rows: int, memory: float) -> int:
    """How many kernel rows to cache. A cache that would mostly miss is worse than shrinking."""
    costly = isinstance(X, SparseRows) or X.shape[1] >= CACHE_WIDTH
    if not costly or isinstance(kernel, Lookup):
        return 0
    batch = cache.batch_size(X, rows, rows // own_rows)
    row_bytes = own_rows * (4 if has_approximation(kernel) else 8)
    slots = min(rows + 2 * batch, int(0.9 * memory) // row_bytes) // batch * batch
    return slots if slots >= max(2 * batch, rows // 5) else 0


def newton_limit(memory: float) -> int:
    """The largest block whose few float64 copies fit the budget."""
    fitting = [size for size in newton.SIZES if 6 * 8 * size * size <= memory]
    return max(fitting, default=newton.SIZES[0])


def geometry_of(kernel: Kernel, X: Any, origin: Any, count: Any, team: Team = SOLO) -> Geometry:
    """The geometry of all rows, less X and the kernel, which a compiled function would copy."""
    origin = None if origin is None else origin.astype(float)
    rows = namespace(X).arange(len(X), dtype=np.int32)
    working = working_features(kernel, X, origin)
    return Geometry(None, None, origin, rows, count, working, team=team)  # type: ignore[arg-type]


def _is_next(phases: list[Phase], budget: Any, state: State) -> Array:
    """Whether the next step is of one of these phases, and the work so far is within `budget`."""
    tally = state.tally
    matches = (tally.phase == phase.value for phase in phases)
    return functools.reduce(jnp.logical_or, matches) & (tally.work < budget)


def advance(problem: Problem, state: State, budget: Any, phases: dict[Phase, Callable]) -> State:
    """Work, and take steps of the other `phases`, until `budget` is spent or none is due."""
    work, *others = (functools.partial(f, problem) for f in (decomposition.work, *phases.values()))

    def keep_working(state: State) -> State:
        return lax.while_loop(functools.partial(_is_next, [Phase.WORK], budget), work, state)

    def work_then_other(state: State) -> State:
        # A loop of its own, and no cache in the switch: XLA then updates the cache in place.
        state = keep_working(state)
        due = sum(
            np.int32(k) * _is_next([phase], budget, state) for k, phase in enumerate(phases, 1)
        )
        after = lax.switch(due, [lambda state: state, *others], state._replace(cache=None))
        return after._replace(cache=state.cache)

    if not phases:
        return keep_working(state.update(work=0))
    goes_on = functools.partial(_is_next, [Phase.WORK, *phases], budget)
    return lax.while_loop(goes_on, work_then_other, state.update(work=0))


def small_gram(kernel: Kernel, X: Any, tolerance: Tolerance) -> Array:
    X = X.astype(float)
    return whole_gram(kernel, X, X, tolerance)


def small_by_smo(
    kernel: Kernel, X: Any, qp: QP, goal: Goal, start: Any, tolerance: Tolerance
) -> tuple[Solution, Array]:
    """A small problem from its rows, in one step. It also gives the Gram matrix."""
    K = small_gram(kernel, X, tolerance)
    solution = small.by_smo(K, qp, goal, start)
    if is_linear(kernel):
        solution = solution._replace(weights=rmatvec(X, solution.coef.sum(0)))
    return solution, K


def linear_at_once(X: Any, qp: QP, goal: Goal) -> Solution:
    """The linear solver, in one step. It finishes small problems on which SMO has stalled."""
    if len(X) <= small.TINY_ROWS:
        goal = goal._replace(aim=1e-3 * goal.aim)
    return linear_finish(X, qp, goal, linear_advance(X, qp, goal, linear.init(X, qp), math.inf))


def linear_advance(
    X: Any, qp: QP, goal: Goal, state: linear.State, steps: Any, safeguarded: bool = True
) -> linear.State:
    """Take up to `steps` interior-point steps. Unless `safeguarded`, stop once they struggle."""
    last = jnp.minimum(state.iterations + steps, goal.max_steps)

    def step(state: linear.State) -> linear.State:
        tol = goal.aim * goal.unit(state.method.iterate.offset)
        return linear.step(X, qp, state, tol, safeguarded)

    def goes_on(state: linear.State) -> Array:
        return ~state.done & (state.iterations < last) & (safeguarded | ~state.struggles)

    return lax.while_loop(goes_on, step, state)


def linear_finish(X: Any, qp: QP, goal: Goal, state: linear.State) -> Solution:
    coef, scores, unbounded = linear.finish(X, qp, state, goal.tol)
    failure = jnp.where(state.done, Status.STALLED.value, Status.ITERATION_LIMIT.value)
    solution = summarise(
        qp,
        goal,
        coef,
        scores,
        doubt=2.0**-52 * jnp.abs(scores)[None],
        curvature=state.diagonal.max(),
        steps=state.iterations,
        failure=jnp.where(unbounded, Status.NOT_SEPARABLE.value, failure),
    )
    # The model scores by its weights, whose rounding matters less than that of the coefficients.
    fragility = jnp.abs(scores).max()
    return solution._replace(weights=linear.weights(X, qp, state), fragility=fragility)
