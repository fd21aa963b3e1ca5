"""Many fits on the same rows: each kernel and fold, along a rising sequence of C.

A fit starts from the one before it on its path. Narrow data runs its paths side by side. With wide
data or pairs of classes, the folds of one kernel take turns on one solver and share its work.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsvm import fitting
from jaxsvm.formulations import Fitted, Formulation, read
from jaxsvm.kernels import Kernel, Sigmoid
from jaxsvm.model import Model
from jaxsvm.multiclass import Split
from jaxsvm.solver.host import Solver
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Solution
from jaxsvm.solver.steps import CACHE_WIDTH
from jaxsvm.threads import n_workers
from jaxsvm.training import Options, Training
from jaxsvm.validation import is_scipy

_COPIED_NUMBERS = 1 << 23  # the largest X of which each thread may have a copy


class Outcome(NamedTuple):
    """What `evaluate` made of one fit. If the fit had no solution, `error` says why."""

    value: Any
    seconds: float
    error: str | None
    warnings: list[tuple[Any, str]]


def fit_paths(
    formulations: Sequence[Formulation],
    trainings: Sequence[Training],
    split: Split,
    tol: float,
    options: Options,
    evaluate: Callable[[int, int, Model], Any],
) -> list[list[Outcome]]:
    """Fit each training i with each formulation j, and keep only `evaluate(i, j, model)`.

    The trainings differ only in kernel and weights, and the formulations only in C. `evaluate` may
    be called from several threads at once.
    """
    for training in trainings:
        fitting.check_problems(formulations[0], training, split)
    X = trainings[0].X
    narrow = not is_scipy(X) and X.shape[1] < CACHE_WIDTH and X.size <= _COPIED_NUMBERS
    threads = narrow and split.strategy != "ovo" and options.mesh is None
    if threads:
        options = dataclasses.replace(options, memory_budget=options.memory_budget / n_workers())
    # A group's solutions are all held until its last problem is solved.
    held = 8 * X.shape[0] * trainings[0].n_classes * len(formulations)
    groups = _same_kernels(trainings, 1 if threads else max(1, int(options.memory_budget // held)))
    outcomes: list[list[Any]] = [[None] * len(formulations) for _ in trainings]

    def fit_group(group: list[int]) -> None:
        if monitor.interrupted:
            return
        solver_for, rows, problem_threads = fitting.solvers_for(trainings[group[0]], split, options)

        def solve_problem(index: int) -> list[dict[int, tuple[Fitted, float]]]:
            solver, own, paths = solver_for(index), rows[index], []
            for i in group:
                problem = split.problem(index, trainings[i].y[own], trainings[i].weight[own])
                paths.append(dict(_follow(formulations, solver, problem, tol, options, monitor)))
            return paths

        solved = monitor.map(solve_problem, range(split.n_problems), problem_threads)
        for place, j in np.ndindex(len(group), len(formulations)):
            if monitor.interrupted:
                return
            i, (results, seconds) = group[place], zip(*(p[place][j] for p in solved), strict=True)
            model = fitting.assemble(formulations[j], trainings[i], split, rows, list(results))
            outcomes[i][j] = _outcome(evaluate, i, j, model, tol, sum(seconds))

    def fit_or_stop_all(group: list[int]) -> None:
        try:
            fit_group(group)
        except BaseException:
            monitor.interrupted = True
            raise

    problems = len(trainings) * len(formulations) * split.n_problems
    monitor = Monitor(problems, options.progress, options.time_limit)
    with monitor, fitting.placed(trainings[0], split):
        # Grids end with their most flexible kernel, which is the slowest and so should go first.
        monitor.map(fit_or_stop_all, groups[::-1], threads)
    if monitor.interrupted:
        raise KeyboardInterrupt
    return outcomes


def _follow(
    formulations: Sequence[Any],
    solver: Solver,
    problem: tuple[Any, Any],
    tol: float,
    options: Options,
    monitor: Monitor,
) -> Iterator[tuple[int, tuple[Fitted, float]]]:
    """Solve one binary problem for each formulation, by rising C, and time each."""
    last, one_optimum = None, not _is_indefinite(solver.kernel)
    for j in np.argsort([getattr(formulation, "C", 0) for formulation in formulations]):
        if monitor.interrupted:
            return
        began, formulation = time.perf_counter(), formulations[j]
        qp = formulation.qp(*problem)
        start = () if last is None else _carry_over(*last[1:], qp, formulation.C / last[0].C)
        goal = formulation.goal(qp, tol, options.max_steps(len(problem[0])))
        solution = solver.solve(qp, goal, monitor, *start)
        last = (formulation, qp, solution) if one_optimum and solution.info.converged else None
        yield j, (read(formulation, qp, goal, solution), time.perf_counter() - began)


def _is_indefinite(kernel: Kernel) -> bool:
    """Whether the kernel is known to allow local optima, so that a fit depends on its start."""
    negative = any(np.any(value < 0) for _, value in kernel.parameters())
    return (
        negative or isinstance(kernel, Sigmoid) or any(map(_is_indefinite, kernel.parts().values()))
    )


def _carry_over(old: QP, solution: Solution, qp: QP, ratio: float) -> tuple[Any, tuple[Any, Any]]:
    """A start and its scores, after the bounds grew by `ratio`.

    Where classes overlap the solution grows with C, and where they do not it stays. The dual
    objective tells which is nearer.
    """
    coef, scores = np.asarray(solution.coef), np.asarray(solution.scores)
    gain, curvature = (old.target * coef).sum(), (coef.sum(0) * scores).sum()
    if np.isfinite(ratio) and gain > curvature * (1 + ratio) / 2:
        # Rounding must not leave a variable a hair inside its bound.
        inside = np.where(coef <= old.lower, qp.lower, coef * ratio)
        coef, scores = np.where(coef >= old.upper, qp.upper, inside), scores * ratio
    return coef, (coef.sum(0), scores)


def _outcome(
    evaluate: Callable, i: int, j: int, model: Model, tol: float, seconds: float
) -> Outcome:
    warnings: list[tuple[Any, str]] = []
    token = fitting.warn_instead.set(lambda *warning: warnings.append(warning))
    try:
        try:
            fitting.report(model.info, tol)
        except ValueError as error:
            return Outcome(None, seconds, str(error), [])
        return Outcome(evaluate(i, j, model), seconds, None, warnings)
    finally:
        fitting.warn_instead.reset(token)


def _same_kernels(trainings: Sequence[Training], most: int) -> list[list[int]]:
    """Groups of at most `most` trainings that have one kernel, and so can share solvers."""
    groups: dict[Any, list[int]] = {}
    for i, training in enumerate(trainings):
        leaves, structure = jax.tree.flatten(training.kernel)
        key = structure, *((np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves)
        groups.setdefault(key, []).append(i)
    return [same[i : i + most] for same in groups.values() for i in range(0, len(same), most)]
