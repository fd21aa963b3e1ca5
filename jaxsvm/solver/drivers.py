"""The two loops that run every algorithm: one in Python, and one in `lax.while_loop`."""

import functools
import math
from typing import cast

import jax
import numpy as np

from jaxsvm.backend.engine import (
    add_axis,
    cond,
    map_members,
    member,
    namespace,
    while_loop,
    with_members,
)
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.placement import InPlace, OnMesh
from jaxsvm.backend.precision import rarely
from jaxsvm.backend.tiling import map_batch
from jaxsvm.backend.types import Array, Condition, Scalar, Tree
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.precomputed import Augmented
from jaxsvm.solver import batched, decomposition, gradient, lagrangian, small
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.interior import gram, linear, tall
from jaxsvm.solver.monitor import Pace
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Algorithm, Problem, Progress, Start
from jaxsvm.solver.qp import QP, feasible_point, net
from jaxsvm.solver.result import Goal, Solution, better, entry_tolerance
from jaxsvm.sparse import Rows, rmatvec
from jaxsvm.status import Status

ALGORITHMS: dict[str, Algorithm] = {
    "small": small,
    "interior": gram,
    "batched": batched,
    "decomposition": decomposition,
    "gradient": gradient,
    "lagrangian": lagrangian,
    "linear": linear,
    "tall": tall,
}


class Solver:
    """The driver for concrete arrays. Its QPs share what it prepares from the dataset."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        self.dataset, self.plan, self.algorithm = dataset, plan, ALGORITHMS[plan.algorithm]
        self._prepared_for: object = None
        self._data: Tree = None
        self._cache: Tree = None

    def solve(self, qp: QP, goal: Goal, start: Start) -> Solution:
        """Solve a batch, in which each set of rows has the same number of problems."""
        if self.plan.has_batch_axis:
            solution = _with_weights(self.dataset, self._run(qp, goal, start))
        else:
            solution = map_members(lambda one: self._run(*one), (qp, goal, start))
        for index in solution.needs_fallback.nonzero()[0] if self.plan.fallback else ():
            assert self.plan.fallback is not None
            earlier, (own_qp, own_goal) = member(solution, index), member((qp, goal), index)
            solver = Solver(
                self.dataset.for_fallback(index, len(qp.total), self.plan), self.plan.fallback
            )
            given = own_qp, *_resumed(own_qp, own_goal, earlier)
            later = member(solver.solve(*add_axis(given)), 0)
            if isinstance(kernel := self.dataset.kernel, Augmented) and earlier.weights is not None:
                X = cast(Rows, kernel.X)  # a squared loss has gone on with its Gram matrix
                later = later._replace(weights=rmatvec(X, net(later.coef)[: len(X)]))
            solution = with_members(solution, index, better(earlier, later))
        return solution

    def _run(self, qp: QP, goal: Goal, start: Start) -> Solution:
        place, monitor = self.dataset.place, self.dataset.monitor
        assert monitor is not None
        dataset = self.dataset.allowing(float(entry_tolerance(qp, goal).min()))
        if dataset.tolerance != self._prepared_for:
            self._data, self._cache = self.algorithm.prepare(dataset, self.plan)
            self._prepared_for = dataset.tolerance
        qp = QP._make([*(place.scatter(part) for part in qp[:4]), qp.total])
        start = Start._make([*(place.scatter(part) for part in start[:3]), *start[3:]])
        problem, stop = Problem(self.plan, self._data, qp, goal), monitor.reason_to_stop()
        if self.plan.algorithm == "small" and self.plan.padded_rows and not stop:
            solution = place.run(solve_at_once, problem, start)  # each call would add a tenth
        else:
            solution, stop = self._loop(problem, start)

        coef, scores = place.collect(solution.coef), place.collect(solution.scores)
        solution = place.read(solution._replace(coef=None, scores=None))  # type: ignore[arg-type]
        if stop:
            code = np.where(solution.info.code == 0, 0.0, float(stop))
            solution = solution._replace(info=solution.info.replace(code=code))
        return solution._replace(coef=coef, scores=scores)

    def _loop(self, problem: Problem, start: Start) -> tuple[Solution, Status | None]:
        """Advance until done, in calls short enough to report progress and to stop."""
        place, monitor = self.dataset.place, self.dataset.monitor
        assert monitor is not None
        state, progress = place.run(_init, problem, start)
        progress, pace, stop = place.read(progress), Pace(monitor, self.plan.first_budget), 0.0
        solution = None
        try:
            while not progress.done:
                budget, stop = place.agree(pace.begin(), monitor.reason_to_stop() or 0)
                if stop:
                    break
                cache, self._cache, stage = self._cache, None, int(progress.stage)
                # A compiled call of its own for the solution would add a tenth to a short fit.
                judge = self.plan.padded_rows > 0 and stage == 0
                state, self._cache, progress, solution = place.run(
                    _advance, problem, state, cache, budget, donate=(2,), stage=stage, judge=judge
                )
                progress = place.read(progress)
                pace.end(float(progress.work))
                monitor.report(float(progress.violation), float(np.min(problem.goal.inner_tol)))
            self.dataset.spare.cache = self._cache
        except KeyboardInterrupt:
            if isinstance(place, OnMesh) and place.mesh.is_multi_process:
                raise  # the other processes are not stopping, so there is no model to collect
            monitor.interrupted, stop = True, Status.INTERRUPTED
        if solution is None:
            solution = place.run(self.algorithm.finish, problem, state)
        return solution, Status(int(stop)) if stop else None


def _init(problem: Problem, start: Start) -> tuple[Tree, Progress]:
    algorithm = ALGORITHMS[problem.plan.algorithm]
    state = algorithm.init(problem, start)
    return state, algorithm.progress(problem, state)


def _advance(
    problem: Problem,
    state: Tree,
    cache: Tree,
    budget: Scalar,
    stage: int | None,
    judge: bool = False,
) -> tuple[Tree, Tree, Progress, Solution | None]:
    """The cache comes apart so that it alone is donated: the rest must outlive a Ctrl-C."""
    algorithm = ALGORITHMS[problem.plan.algorithm]
    state = algorithm.advance(
        problem, state if cache is None else state._replace(cache=cache), budget, stage
    )
    if cache is not None:
        state, cache = state._replace(cache=None), state.cache
    solution = algorithm.finish(problem, state) if judge else None
    return state, cache, algorithm.progress(problem, state), solution


def solve_at_once(problem: Problem, start: Start, cache: Tree = None) -> Solution:
    """The driver for traced arrays, without the fallback."""
    state, progress = _init(problem, start)

    def advance(carry: tuple[Tree, Tree, Condition]) -> tuple[Tree, Tree, Condition]:
        state, cache, progress, _ = _advance(problem, *carry[:2], math.inf, None)
        return state, cache, progress.done

    state = while_loop(
        lambda carry: ~cast(Array, carry[2]), advance, (state, cache, progress.done)
    )[0]
    return ALGORITHMS[problem.plan.algorithm].finish(problem, state)


def solve_traced(
    kernel: Kernel, X: Rows, plan: Plan, qp: QP, goal: Goal, start: Start, data: Tree = None
) -> Solution:
    """Solve one traced problem, with the plan's fallbacks. `data` may have been prepared."""
    takes_part, tolerance = (qp.lower < qp.upper).any(0), entry_tolerance(qp, goal)
    dataset = Dataset(kernel, X, cast(Array, takes_part), InPlace(len(X)), tolerance=tolerance)
    algorithm = ALGORITHMS[plan.algorithm]
    data, cache = algorithm.prepare(dataset, plan) if data is None else (data, None)
    if plan.has_batch_axis:
        own_qp, own_goal, own_start = add_axis((qp, goal, start))
        solution = solve_at_once(Problem(plan, data, own_qp, own_goal), own_start)
        solution = member(_with_weights(dataset, solution), 0)
    else:
        solution = solve_at_once(Problem(plan, data, qp, goal), start, cache)
    if (fallback := plan.fallback) is None:
        return solution

    def fall_back(
        earlier: Solution, kernel: Kernel, X: Rows, qp: QP, goal: Goal, data: Tree
    ) -> Solution:
        later = solve_traced(kernel, X, fallback, qp, *_resumed(qp, goal, earlier), data)
        return better(earlier, later)

    shared = data if (plan.algorithm, fallback.algorithm) == ("small", "interior") else None
    given = solution, kernel, X, qp, goal, shared
    if plan.lockstep > 1:
        return rarely(cast(jax.Array, solution.needs_fallback), fall_back, *given)
    return cond(solution.needs_fallback, fall_back, lambda solution, *_: solution, *given)


def start_at(
    qp: QP, guess: Array | None, warm: Scalar, known: tuple[Array, Array, Scalar] | None = None
) -> Start:
    """A feasible start near a guess. With no guess it is 0, which must be feasible."""
    xp = namespace(qp, guess)
    coef = xp.zeros(qp.lower.shape) if guess is None else feasible_point(qp, guess)
    zero = xp.zeros(net(coef).shape)
    c, scores, error = known or (zero, zero, 0.0)
    return Start(coef, c, scores, *(xp.full(qp.total.shape[:-1], part) for part in (warm, error)))


def _resumed(qp: QP, goal: Goal, earlier: Solution) -> tuple[Goal, Start]:
    """The goal and the start of a fallback, which shares `max_steps` with the earlier attempt."""
    xp, steps = namespace(earlier), earlier.info.steps
    guess = xp.where(xp.isfinite(earlier.coef).all(), earlier.coef, 0)
    return goal._replace(max_steps=goal.max_steps - steps), start_at(qp, guess, steps > 0)


def _with_weights(dataset: Dataset, solution: Solution) -> Solution:
    """Give a batch the weights that the linear algorithm would have, if the kernel is linear."""
    if not is_linear(dataset.kernel):
        return solution
    c, X = net(solution.coef), cast(Rows, dataset.X)
    if dataset.own is None:
        return solution._replace(weights=map_members(functools.partial(rmatvec, X), c))
    rows = np.repeat(dataset.own, len(c) // len(dataset.own), 0)

    def of_members(item: tuple[Array, Array]) -> Array:
        own, c = item
        return rmatvec(X[own], c) if c.ndim == 1 else matmul(c[:, None], cast(Array, X)[own])[:, 0]

    weights = map_batch(of_members, (rows, c), rows.shape[1] * X.shape[1], X)
    return solution._replace(weights=weights)
