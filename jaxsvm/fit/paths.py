"""Many fits on the same rows: each kernel and fold, along a rising sequence of C."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxsvm.backend.threads import MOST_WORKERS
from jaxsvm.backend.tiling import is_wide
from jaxsvm.backend.types import Array
from jaxsvm.fit import fitting, held_out
from jaxsvm.fit.augmented import solve_problems
from jaxsvm.fit.fitting import Shortfall
from jaxsvm.fit.formulations import Formulation
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.problems import Solved, plan_batches
from jaxsvm.fit.training import Options, Training
from jaxsvm.model import Model
from jaxsvm.solver.monitor import Monitor
from jaxsvm.validation import Matrix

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
    test_rows: Callable[[int], np.ndarray] | None,
    evaluate: Callable[[int, int, Model, Matrix, list[Shortfall]], _Value],
    only_scores: bool = False,
    start: Array | None = None,
) -> list[list[Outcome[_Value]]]:
    """Keep only `evaluate(i, j, model, X, shortfalls)` of the fit of training i by formulation j.

    X has the rows `test_rows(i)`, if any. If `only_scores` of X matter, both may be stand-ins that
    give the same. `evaluate` may add to the fit's shortfalls, and may be called from several
    threads at once.

    The trainings differ only in kernel and weights, and the formulations only in C. Each path
    begins at the coefficients `start`, if they are given.
    """
    for training in trainings:
        fitting.check_problems(formulations[0], training, split)
    first, fits = trainings[0], len(trainings) * len(formulations)
    # A group's solutions are all held until its last problem is solved.
    held = 8 * first.n_rows * first.n_classes * len(formulations)
    groups = _same_kernels(trainings, max(1, int(options.memory_budget // held)))
    folds = len(groups[0])
    plan = plan_batches(formulations, first, split, options, folds, len(groups))[0].plan
    if plan.is_compiled:  # so that each group of these fits is too
        options = dataclasses.replace(options, compile=True)
    # Compiled paths run side by side, unless they gain more from sharing a cache or a table, or
    # from BLAS's threads.
    threads = plan.is_compiled and not (plan.cache_rows or plan.threads or options.mesh)
    threads |= plan.compiles_steps and folds == 1 and not (plan.is_path or is_wide(first.plain_X))
    threads &= math.prod(first.plain_X.shape) <= _COPIED_NUMBERS
    if threads:
        options = dataclasses.replace(options, memory_budget=options.memory_budget / MOST_WORKERS)
        groups = _same_kernels(trainings, 1)
    outcomes: dict[int, list[Outcome[_Value]]] = {}

    def evaluated(i: int, path: list[Solved]) -> Iterator[Outcome[_Value]]:
        training, fitted = trainings[i], [solved.fitted for solved in path]
        X = training.X[test_rows(i) if test_rows else slice(0)]
        if only_scores and split.strategy != "ovo" and len(path) > 1:
            models = held_out.stand_ins(
                formulations[0], training, split, fitted, X, options.compile
            )
        else:
            models = (
                (fitting.assemble(formulations[0], training, split, own), X) for own in fitted
            )
        for j, (model, rows) in enumerate(models):
            try:
                shortfalls = fitting.shortfalls_of(model.info, tol)
            except ValueError as error:
                yield Outcome(None, path[j].seconds, str(error), [])
            else:
                yield Outcome(
                    evaluate(i, j, model, rows, shortfalls), path[j].seconds, None, shortfalls
                )

    def fit_group(group: list[int]) -> None:
        if monitor.interrupted:
            return
        paths = solve_problems(
            formulations,
            [trainings[i] for i in group],
            split,
            tol,
            options,
            monitor,
            start,
            len(groups),
        )
        for i, path in zip(group, paths, strict=True):
            if not monitor.interrupted:
                outcomes[i] = list(evaluated(i, path))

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
