"""Many fits on the same rows: each kernel and fold, along a rising sequence of C."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsvm.backend.threads import MOST_WORKERS
from jaxsvm.backend.types import Array
from jaxsvm.fit import fitting
from jaxsvm.fit.fitting import Shortfall
from jaxsvm.fit.formulations import Formulation
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.problems import Solved, plan_batches, solve_problems
from jaxsvm.fit.training import Options, Training
from jaxsvm.model import Model
from jaxsvm.solver.monitor import Monitor

_Value = TypeVar("_Value")
_COPIED_NUMBERS = 1 << 23  # the largest X of which each thread may have a copy


class Outcome(NamedTuple, Generic[_Value]):
    """What `evaluate` made of one fit. If the fit had no solution, `error` says why."""

    value: _Value | None
    seconds: float
    error: str | None
    shortfalls: list[Shortfall]


def fit_paths(
    formulations: Sequence[Formulation],
    trainings: Sequence[Training],
    split: Split,
    tol: float,
    options: Options,
    evaluate: Callable[[int, int, Model, list[Shortfall]], _Value],
    start: Array | None = None,
) -> list[list[Outcome[_Value]]]:
    """Keep only `evaluate(i, j, model, shortfalls)` of the fit of training i by formulation j.

    The trainings differ only in kernel and weights, and the formulations only in C. `evaluate` may
    add to the fit's shortfalls, and may be called from several threads at once. Each path
    begins at the coefficients `start`, if they are given.
    """
    for training in trainings:
        fitting.check_problems(formulations[0], training, split)
    first, fits = trainings[0], len(trainings) * len(formulations)
    plan = plan_batches(formulations[0], first, split, options, repeats=fits)[0].plan
    if plan.is_compiled:  # so that each group of these fits is too
        options = dataclasses.replace(options, compile=True)
    # Compiled paths run side by side, unless they gain more from sharing a cache.
    is_light = np.prod(first.X.shape) <= _COPIED_NUMBERS and not plan.cache_rows
    threads = plan.is_compiled and is_light and not plan.threads and options.mesh is None
    if threads:
        options = dataclasses.replace(options, memory_budget=options.memory_budget / MOST_WORKERS)
    # A group's solutions are all held until its last problem is solved.
    held = 8 * first.n_rows * first.n_classes * len(formulations)
    groups = _same_kernels(trainings, 1 if threads else max(1, int(options.memory_budget // held)))
    outcomes: dict[int, list[Outcome[_Value]]] = {}

    def outcome(i: int, j: int, solved: Solved) -> Outcome[_Value]:
        model = fitting.assemble(formulations[j], trainings[i], split, solved.fitted)
        try:
            shortfalls = fitting.shortfalls_of(model.info, tol)
        except ValueError as error:
            return Outcome(None, solved.seconds, str(error), [])
        return Outcome(evaluate(i, j, model, shortfalls), solved.seconds, None, shortfalls)

    def fit_group(group: list[int]) -> None:
        if monitor.interrupted:
            return
        paths = solve_problems(
            formulations, [trainings[i] for i in group], split, tol, options, monitor, start
        )
        for i, path in zip(group, paths, strict=True):
            if not monitor.interrupted:
                outcomes[i] = [outcome(i, j, solved) for j, solved in enumerate(path)]

    monitor = Monitor(fits * split.n_problems, options.progress, options.time_limit)
    with monitor:
        # Grids end with their most flexible kernel, which is the slowest and so should go first.
        monitor.map(fit_group, groups[::-1], threads)
    if monitor.interrupted:
        raise KeyboardInterrupt
    return [outcomes[i] for i in range(len(trainings))]


def _same_kernels(trainings: Sequence[Training], most: int) -> list[list[int]]:
    """Groups of at most `most` trainings that have one kernel, and so can share its values."""
    groups: dict[Hashable, list[int]] = {}
    for i, training in enumerate(trainings):
        leaves, structure = jax.tree.flatten(training.kernel)
        key = structure, *((np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves)
        groups.setdefault(key, []).append(i)
    return [same[i : i + most] for same in groups.values() for i in range(0, len(same), most)]
