"""Solve the binary problems of a task, on the host or under a transform, and build the model."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm import devices
from jaxsvm.arrays import is_traced, namespace, to_ambient, under_transform
from jaxsvm.blocks import for_transform
from jaxsvm.formulations import Fitted, Formulation, NuSVC, read
from jaxsvm.kernels import Kernel, Precomputed, is_linear
from jaxsvm.model import Model, support_vectors_of
from jaxsvm.multiclass import Split
from jaxsvm.pairs import solve_small_pairs
from jaxsvm.solver import derivative
from jaxsvm.solver.host import Solver
from jaxsvm.solver.monitor import Monitor
from jaxsvm.split_rows import SplitRows
from jaxsvm.status import ConvergenceWarning, FitInterrupted, Status
from jaxsvm.threads import n_workers
from jaxsvm.training import Options, Training
from jaxsvm.validation import Checks, mean_row_length

_ERRORS = (Status.NOT_SEPARABLE, Status.OVERFLOW)

# A function of (status, message) that takes the place of the warning, in this thread only.
warn_instead: ContextVar[Callable[[Status, str], None] | None] = ContextVar("warn", default=None)


def fit(
    formulation: Formulation, training: Training, split: Split, tol: Any, options: Options
) -> Model:
    formulation = formulation.checked(training.checks)
    tol = training.checks.number(tol, "tol")
    start = _earlier_coefficients(options.warm_start, training, split)
    given = formulation, training.kernel, training.X, training.y, training.weight, tol, start
    if under_transform(*given, options.max_iter):
        return _fit_traced(formulation, training, split, tol, options, start)
    monitor = Monitor(split.n_problems, options.progress, options.time_limit)
    with monitor, placed(training, split):
        model = _fit_on_host(formulation, training, split, tol, options, start, monitor)
    if monitor.interrupted:
        raise FitInterrupted(model)
    report(model.info, tol)
    return model


def report(info: Any, tol: float) -> None:
    """Raise if a concrete fit has no solution, and warn if it did not reach it."""
    for error in _ERRORS:
        if np.any(info.code == error):
            raise ValueError(error.message)
    if not np.all(info.converged):
        violation = np.max(info.kkt_violation)
        # A smaller figure is not the reason: it is out of date, or lost in rounding error.
        detail = f" The KKT violation is {violation:.3g}." if tol < violation < np.inf else ""
        if handler := warn_instead.get():
            handler(info.status, info.status.message + detail)
        else:
            warnings.warn(info.status.message + detail, ConvergenceWarning, stacklevel=5)


def placed(training: Training, split: Split) -> contextlib.AbstractContextManager:
    """The device for a concrete fit, by the size of one of its problems."""
    rows = training.n_rows * (2 / training.n_classes if split.strategy == "ovo" else 1)
    features = mean_row_length(training.X)
    # The linear solver takes about 30 steps, each of which multiplies all pairs of features.
    return devices.placed(rows * (30 * features if is_linear(training.kernel) else rows), features)


def solvers_for(training: Training, split: Split, options: Options) -> tuple[Any, list, bool]:
    """A function from a problem to its solver, each problem's rows, and whether to use threads."""
    kernel, X = training.solver_input()
    whole = Solver(kernel, X, options.memory_budget, options.mesh)
    rows = split.rows(training.y)
    if rows is None:  # the problems share one cache, and take turns
        return lambda _: whole, [slice(None)] * split.n_problems, False
    most, memory = max(map(len, rows)), options.memory_budget / n_workers()
    return lambda index: whole.subset(rows[index], most, memory), rows, options.mesh is None


def check_problems(formulation: Formulation, training: Training, split: Split) -> None:
    """Check the problem that allows the least nu, so that an error can give a nu that suits all."""
    if isinstance(formulation, NuSVC):
        xp = namespace(training.y, training.weight)
        classes = np.arange(training.n_classes)
        totals = ((training.y[None] == classes[:, None]) * training.weight[None]).sum(1)
        first, second = np.array(split.first), np.array(split.second)
        others = xp.where(second < 0, totals.sum() - totals[first], totals[second])
        formulation.check_sizes(totals[first], others, training.checks)


def _fit_on_host(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: float,
    options: Options,
    start: Any,
    monitor: Monitor,
) -> Model:
    check_problems(formulation, training, split)
    solver_for, rows, threads = solvers_for(training, split, options)

    def solve(index: int) -> Fitted:
        own = rows[index]
        y = training.y[own]
        qp = formulation.qp(*split.problem(index, y, training.weight[own]))
        guess = None
        if start is not None:
            guess = formulation.guess(qp, start[own][np.arange(len(y)), split.column(index, y)])
        goal = formulation.goal(qp, tol, options.max_steps(len(y)))
        return read(formulation, qp, goal, solver_for(index).solve(qp, goal, monitor, guess))

    results = solve_small_pairs(formulation, training, split, rows, tol, options, monitor)
    rest = [index for index in range(split.n_problems) if index not in results]
    results.update(zip(rest, monitor.map(solve, rest, threads), strict=True))
    return assemble(formulation, training, split, rows, [results[i] for i in sorted(results)])


def assemble(
    formulation: Formulation, training: Training, split: Split, rows: list, results: list[Fitted]
) -> Model:
    """The model from each concrete problem's rows and result. It keeps the support vectors."""
    coef = np.zeros((training.n_rows, _n_columns(split, training)))
    every = np.arange(training.n_rows)
    for index, (own, result) in enumerate(zip(rows, results, strict=True)):
        coef[every[own], split.column(index, training.y[own])] = result.coef
    support = np.flatnonzero(coef.any(1))
    coef = coef[support] if split.strategy else coef[support, 0]
    results = [result._replace(coef=None) for result in results]
    fitted = jax.tree.map(lambda *parts: np.array(parts, float), *results)
    return _model(formulation, training, split, support, fitted._replace(coef=coef))


def _fit_traced(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    start: Any,
) -> Model:
    if options.time_limit is not None or options.mesh is not None:
        raise ValueError("time_limit and mesh need concrete arrays, outside any JAX transform.")
    check_problems(formulation, training, split)
    kernel, X = training.solver_input()
    X = for_transform(kernel, X)
    given = formulation, kernel, X, training.y, training.weight
    limits = tol, options.max_steps(training.n_rows), training.checks.valid
    fitted = _solve_all(*to_ambient((*given, *limits, start)), split, options.memory_budget)
    model = _model(formulation, training, split, np.arange(training.n_rows), fitted)
    if isinstance(X, SplitRows):  # or the transform would round them on their way out
        return model.replace(support_vectors=X.high, support_remainders=X.low)
    return model


@functools.partial(jax.jit, static_argnames=("split", "memory"))
def _solve_all(
    formulation: Formulation,
    kernel: Kernel,
    X: Any,
    y: Any,
    weight: Any,
    tol: Any,
    max_steps: Any,
    valid: Any,
    start: Any,
    split: Split,
    memory: float,
) -> Fitted:
    def solve(index: Any) -> Fitted:
        qp = to_ambient(formulation.qp(*split.problem(index, y, weight)))
        guess = None
        if start is not None:
            guess = formulation.guess(qp, start[jnp.arange(len(y)), split.column(index, y)])
        # Invalid input takes no steps, and no violation is below a tolerance of NaN.
        goal = formulation.goal(qp, jnp.where(valid, tol, jnp.nan), jnp.where(valid, max_steps, 0))
        fitted = read(formulation, qp, goal, derivative.solve(kernel, X, qp, goal, guess, memory))
        code = jnp.where(valid, fitted.info.code, Status.INVALID_INPUT.value)
        return fitted._replace(info=fitted.info.replace(code=code))

    if split.strategy is None:
        fitted = jax.tree.map(lambda part: part[None], solve(0))
    else:
        fitted = lax.map(solve, jnp.arange(split.n_problems))
    return fitted._replace(coef=split.dual_coef(fitted.coef, y))


def _model(
    formulation: Formulation, training: Training, split: Split, support: np.ndarray, fitted: Fitted
) -> Model:
    coef, rest = fitted.coef, fitted[1:]
    intercept, weights, info = rest if split.strategy else jax.tree.map(lambda a: a[0], rest)
    return Model(
        kernel=training.kernel,
        support_vectors=support_vectors_of(training.kernel, training.X, support),
        dual_coef=coef,
        intercept=intercept,
        info=info,
        support_rows=support.astype(float),
        support_class=training.y[support].astype(float) if split.strategy == "ovo" else None,
        exact_weights=weights,
        traced_labels=training.traced_labels,
        task=formulation.task,
        labels=training.labels,
        n_training_rows=training.n_rows if isinstance(training.kernel, Precomputed) else None,
        feature_names=training.feature_names,
    )


def _n_columns(split: Split, training: Training) -> int:
    return training.n_classes - 1 if split.strategy == "ovo" else split.n_problems


def _earlier_coefficients(model: Model | None, training: Training, split: Split) -> Any:
    """A warm start's `dual_coef`, with a row for each training row."""
    if model is None:
        return None
    columns = _n_columns(split, training)
    if model.multiclass != split.strategy or model.dual_coef.size != len(model.dual_coef) * columns:
        raise ValueError(
            "warm_start was fitted with other classes, or another multiclass strategy."
        )
    if model.support_rows is None:
        raise ValueError("warm_start does not record its training rows, so it cannot be resumed.")
    rule = f"was fitted on more rows than the {training.n_rows} of X"
    Checks().require((model.support < training.n_rows).all(), "warm_start", rule)
    coef = model.dual_coef.reshape(-1, columns)
    if is_traced(model):
        zero = jnp.zeros((training.n_rows, columns), coef.dtype)
        return zero.at[model.support].set(jnp.nan_to_num(coef))
    start = np.zeros((training.n_rows, columns))
    start[model.support] = np.nan_to_num(coef)
    return start
