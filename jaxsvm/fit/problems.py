"""Solve the binary problems of concrete fits that share a kernel: each fold, along a path of C.

Problems are sorted by size, and those of about one size get one plan. A single fit is the case of
one fold and one value of C.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxsvm.backend import devices
from jaxsvm.backend.arrays import pad_rows
from jaxsvm.backend.types import Array
from jaxsvm.fit.formulations import Fitted, Formulation, read
from jaxsvm.fit.multiclass import RowSets, Split
from jaxsvm.fit.training import Options, Training
from jaxsvm.kernels.checks import is_indefinite
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.drivers import Solver, start_at
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.planner import make_plan, work_in_entries
from jaxsvm.solver.problem import Start
from jaxsvm.solver.qp import QP, net
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.status import Status
from jaxsvm.validation import mean_row_length

_SIZE_RATIO = 1.5  # within a group; more would waste steps on padding, and less would split batches
_COMPILED_SIZE_RATIO = 3  # where each group takes seconds to compile
_NEAR_C = 2.1  # a ratio that leaves most of the support vectors as they were
_LEAST_GROUP_ROWS = 64  # smaller problems all take about as long


class Batch(NamedTuple):
    """Sets of rows that are prepared together."""

    plan: Plan
    sets: np.ndarray


class Solved(NamedTuple):
    """All problems of one fit. `fitted.coef` is laid out like `Model.dual_coef`, for every row."""

    fitted: Fitted
    seconds: float


def plan_batches(
    formulations: Sequence[Formulation],
    training: Training,
    split: Split,
    options: Options,
    folds: int = 1,
    calls: int = 1,
    row_sets: RowSets | None = None,
) -> list[Batch]:
    """The batches, the largest problems first. All use the engine that suits those."""
    sizes, batches = (row_sets or RowSets(split, training.y, training.weight > 0)).sizes, []
    sharing, settings = folds * split.n_problems // len(sizes), options.settings(training.n_rows)
    waiting, repeats = np.argsort(-sizes, kind="stable"), calls * len(formulations)
    while len(waiting):
        rows = int(sizes[waiting[0]])
        count = (
            len(waiting)
            if rows <= _LEAST_GROUP_ROWS
            else (sizes[waiting] * _SIZE_RATIO >= rows).sum()
        )
        shape = training.shape(formulations[0].sides, max(rows, 1), int(count), sharing, repeats)
        shape = shape._replace(all_sets=len(sizes), is_path=_is_path(formulations))
        plan = make_plan(training.plain_kernel, shape, settings)
        if (
            plan.padded_rows
            and (more := (sizes[waiting] * _COMPILED_SIZE_RATIO >= rows).sum()) > count
        ):
            count, settings = more, settings._replace(compile=True)
            plan = make_plan(training.plain_kernel, shape._replace(row_sets=int(count)), settings)
        step = plan.batch // plan.sharing
        for start in range(0, count, step):
            sets = waiting[start : min(start + step, count)]
            batches.append(Batch(plan, pad_rows(sets, step) if plan.padded_rows else sets))
        waiting, settings = waiting[count:], settings._replace(compile=plan.is_compiled)
    return batches


def _is_path(formulations: Sequence[Formulation]) -> bool:
    """Whether there are several values of C, and most are near the one before."""
    Cs = sorted(float(getattr(formulation, "C", 0)) for formulation in formulations)
    return sum(high <= _NEAR_C * low for low, high in itertools.pairwise(Cs)) > len(Cs) / 2


def solve_problems(
    formulations: Sequence[Formulation],
    trainings: Sequence[Training],
    split: Split,
    tol: float,
    options: Options,
    monitor: Monitor,
    earlier: Array | None = None,
    calls: int = 1,
) -> list[list[Solved]]:
    """Solve each training with each formulation, from the `earlier` coefficients if there are any.

    The trainings differ only in their weights, and the formulations only in C. `calls` is how
    many such calls will share any compiled code.
    """
    training, weights = trainings[0], np.array([training.weight for training in trainings])
    # A pair of classes may have no weight at all, and a solver needs some rows.
    takes_part = formulations[0].takes_part(np.asarray(weights.any(0) | ~weights.any()))
    row_sets, (kernel, X) = RowSets(split, training.y, takes_part), training.solver_input()
    batches = plan_batches(formulations, training, split, options, len(trainings), calls, row_sets)
    results = _Results(len(trainings), len(formulations), training.n_rows, split)
    datasets: dict[tuple[bool, ...], Dataset] = {}

    def solve_batch(batch: Batch) -> None:
        (plan, sets), dataset = batch, datasets[batch.plan.placement]
        rows, is_real = row_sets.rows(sets, plan.working_set // 2, in_runs=plan.shares_gram)
        if plan.sharded:  # each device holds a range of the rows
            order = rows[0].argsort(kind="stable")
            rows, is_real = rows[:, order], is_real[:, order]
        if plan.shares_gram:
            dataset.layout = row_sets.layout
        if not row_sets.is_whole:
            dataset = dataset.subset(rows if plan.has_batch_axis else rows[0], plan)
        solver = Solver(dataset, plan)
        for fold, index in _members(sets, row_sets.by_pair, len(trainings), split, plan):
            own, real = (part.repeat(len(fold) // len(sets), 0) for part in (rows, is_real))
            y, column = training.y[own], split.column(index, training.y[own])
            problem = split.problem(index, y, weights[fold[:, None], own] * real)
            guess = None if earlier is None else earlier[own, column] * real
            max_steps = options.max_steps(rows.shape[1])
            for j, fitted, seconds in _follow(formulations, solver, problem, tol, max_steps, guess):
                results.store(fold, j, index, (own, column, real), fitted, seconds)
                monitor.solved(len(fold))

    with _running(batches[0].plan, training, int(row_sets.sizes.max())):
        for plan, _ in batches:
            if plan.placement not in datasets:
                datasets[plan.placement] = Dataset.placed(
                    kernel, X, takes_part, plan, options.mesh, monitor
                )
        monitor.map(solve_batch, batches, threads=any(plan.threads for plan, _ in batches))
    return [[results.of(i, j) for j in range(len(formulations))] for i in range(len(trainings))]


@contextlib.contextmanager
def _running(plan: Plan, training: Training, rows: int) -> Iterator[None]:
    """The device for problems of this size. Overflow is reported by the fit, not by NumPy."""
    features = mean_row_length(training.plain_X)
    placed = devices.on_host() if plan.compiles_steps else contextlib.nullcontext()
    if plan.is_compiled:
        placed = devices.placed(work_in_entries(training.plain_kernel, rows, features), features)
    with placed, np.errstate(all="ignore"):
        yield


def _members(
    sets: np.ndarray, by_pair: bool, folds: int, split: Split, plan: Plan
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each batch's problems, as their folds and indices. Those on the same rows are adjacent."""
    each = 1 if by_pair else split.n_problems
    for start in range(0, folds * each, plan.sharing):
        fold, index = np.divmod(np.arange(start, min(start + plan.sharing, folds * each)), each)
        yield np.tile(fold, len(sets)), sets.repeat(len(fold)) if by_pair else index


class _Results:
    """Arrays with an axis for the folds and one for the formulations, filled batch by batch."""

    def __init__(self, folds: int, formulations: int, rows: int, split: Split) -> None:
        self._coef = np.zeros((folds, formulations, rows, split.n_columns))
        self._shape = folds, formulations, split.n_problems
        self._seconds = np.zeros(self._shape)
        self._rest: dict[int, np.ndarray] = {}

    def store(
        self,
        fold: np.ndarray,
        j: int,
        index: np.ndarray,
        places: tuple[np.ndarray, Array, np.ndarray],
        fitted: Fitted,
        seconds: float,
    ) -> None:
        rows, column, real = places
        self._coef[fold.repeat(real.sum(1)), j, rows[real], column[real]] = fitted.coef[real]
        self._seconds[fold, j, index] = seconds / len(fold)
        leaves, self._structure = jax.tree.flatten(fitted._replace(coef=None))  # type: ignore[arg-type]
        for place, leaf in enumerate(leaves):
            if place not in self._rest:  # `setdefault`, since another thread may be here too
                self._rest.setdefault(place, np.zeros(self._shape + leaf.shape[1:]))
            self._rest[place][fold, j, index] = leaf

    def of(self, fold: int, j: int) -> Solved:
        fitted = jax.tree.unflatten(
            self._structure, [self._rest[place][fold, j] for place in sorted(self._rest)]
        )
        info = fitted.info
        stopped = (info.code == Status.TIME_LIMIT.value) | (info.code == Status.INTERRUPTED.value)
        if stopped.any():  # some scores may be stale, and so would these be
            stale = "objective", "kkt_violation", "duality_gap"
            info = info.replace(
                **{name: np.where(stopped, np.nan, getattr(info, name)) for name in stale}
            )
        return Solved(
            fitted._replace(coef=self._coef[fold, j], info=info), self._seconds[fold, j].sum()
        )


def _follow(
    formulations: Sequence[Formulation],
    solver: Solver,
    problem: tuple[Array, Array],
    tol: float,
    max_steps: float,
    guess: Array | None,
) -> Iterator[tuple[int, Fitted, float]]:
    """Solve a batch for each formulation, by rising C, and time each. Each starts from the last."""
    Cs, last = [getattr(formulation, "C", 0) for formulation in formulations], None
    for j in sorted(range(len(Cs)), key=Cs.__getitem__):
        began, formulation = time.perf_counter(), formulations[j]
        qp = formulation.qp(*problem)
        goal = Goal(
            *(np.full(len(qp.total), part) for part in formulation.goal(qp, tol, max_steps))
        )
        if last is not None and not is_indefinite(solver.dataset.kernel):
            start = _carry_over(*last[1:], qp, Cs[j] / last[0])
        elif guess is not None:
            start = start_at(qp, formulation.guess(qp, guess), warm=True)
        else:
            start = start_at(qp, np.zeros(qp.lower.shape) if qp.total.any() else None, warm=False)
        solution = solver.solve(qp, goal, start)
        last = Cs[j], qp, solution
        yield j, read(formulation, qp, goal, solution), time.perf_counter() - began


def _carry_over(old: QP, solution: Solution, qp: QP, ratio: float) -> Start:
    """A start from each converged solution, after the bounds grew by `ratio`.

    Where classes overlap the solution grows with C, and where they do not it stays. The dual
    objective tells which is nearer.
    """
    converged = solution.info.converged
    coef = np.where(converged[:, None, None], solution.coef, 0)
    scores = np.where(converged[:, None], solution.scores, 0)
    error = np.where(converged, solution.error, 0)
    if np.isfinite(ratio):
        gain, curvature = (old.linear_term * coef).sum((1, 2)), (net(coef) * scores).sum(1)
        grows = gain > curvature * (1 + ratio) / 2
        # Rounding must not leave a variable just inside its bound.
        grown = np.where(coef <= old.lower, qp.lower, coef * ratio)
        coef = np.where(grows[:, None, None], np.where(coef >= old.upper, qp.upper, grown), coef)
        scores = np.where(grows[:, None], scores * ratio, scores)
        error = np.where(grows, error * ratio, error)
    return start_at(qp, coef, converged, (net(coef), scores, error))
