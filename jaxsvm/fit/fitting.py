"""One fit, on concrete arrays or under a transform: solve its problems and build the model."""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxsvm.backend import compiled, devices
from jaxsvm.backend.arrays import bincount, to_ambient
from jaxsvm.backend.engine import is_traced, map_members, member, namespace, under_transform
from jaxsvm.backend.sharding import sharded_like
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.augmented import augment, solve_problems
from jaxsvm.fit.formulations import Fitted, Formulation, NuSVC, read
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.problems import plan_batches
from jaxsvm.fit.training import Options, Training
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.blocks import for_transform
from jaxsvm.kernels.split_rows import AnyRows, SplitRows
from jaxsvm.model import Model, support_vectors_of
from jaxsvm.solver import derivative
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.planner import make_plan
from jaxsvm.sparse import Rows
from jaxsvm.status import FitInfo, FitInterrupted, Status
from jaxsvm.validation import Checks

_ERRORS = (Status.NOT_SEPARABLE, Status.OVERFLOW)


class Shortfall(NamedTuple):
    """Why a concrete fit did not converge. Each interface reports it in its own way."""

    status: Status
    message: str


def fit(
    formulation: Formulation, training: Training, split: Split, tol: Scalar, options: Options
) -> tuple[Model, list[Shortfall]]:
    formulation = formulation.checked(training.checks)
    tol = training.checks.number(tol, "tol")
    start = coefficients_of(options.warm_start, training, split)
    traced = _is_transformed(formulation, training, options, tol, start)
    check_problems(formulation, training, split)
    if traced:
        return _fit_traced(formulation, training, split, tol, options, start), []
    tol = float(tol)
    with Monitor(split.n_problems, options.progress, options.time_limit) as monitor:
        ((solved,),) = solve_problems(
            [formulation], [training], split, tol, options, monitor, start
        )
    model = assemble(formulation, training, split, solved.fitted)
    if monitor.interrupted:
        raise FitInterrupted(model)
    return model, shortfalls_of(model.info, tol)


def plan_of(formulation: Formulation, training: Training, split: Split, options: Options) -> Plan:
    """The plan for a fit's largest problems."""
    if _is_transformed(formulation, training, options):
        return _traced_plan(formulation, training, options)
    return plan_batches([formulation], training, split, options)[0].plan


def _is_transformed(
    formulation: Formulation, training: Training, options: Options, *others: Scalar | None
) -> bool:
    data = training.kernel, training.X, training.y, training.weight
    return under_transform(formulation, *data, options.max_iter, *others)


def _traced_plan(formulation: Formulation, training: Training, options: Options) -> Plan:
    shape = training.shape(formulation.sides, training.n_rows)
    kernel = training.plain_kernel
    if not formulation.is_plain:
        shape = shape._replace(rows=shape.rows + 1)
        kernel = augment(formulation, kernel, np.zeros((1, 1)), np.ones(1))[1]
    return make_plan(kernel, shape, options.settings(training.n_rows, traced=True))


def shortfalls_of(info: FitInfo, tol: float) -> list[Shortfall]:
    """Raise if a concrete fit has no solution, and say why if it did not reach it."""
    if not info.code.any():
        return []
    for error in _ERRORS:
        if np.any(info.code == error):
            raise ValueError(error.message)
    violation = np.max(info.kkt_violation)
    # A smaller figure is not the reason: it is out of date, or lost in rounding error.
    detail = f" The KKT violation is {violation:.3g}." if tol < violation < np.inf else ""
    return [Shortfall(info.status, info.status.message + detail)]


def check_problems(formulation: Formulation, training: Training, split: Split) -> None:
    """Check the problem that allows the least nu, so that an error can give a nu that suits all."""
    if isinstance(formulation, NuSVC):
        totals = bincount(training.y, training.weight, split.n_classes)
        first, second = split.sides
        others = namespace(totals).where(second < 0, totals.sum() - totals[first], totals[second])
        formulation.check_sizes(totals[first], others, training.checks)


def assemble(formulation: Formulation, training: Training, split: Split, fitted: Fitted) -> Model:
    """The model from concrete problems. It keeps only the support vectors."""
    support = np.flatnonzero(fitted.coef.any(1))
    coef = fitted.coef[support] if split.strategy else fitted.coef[support, 0]
    return _model(formulation, training, split, support, fitted._replace(coef=coef))


def _fit_traced(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Scalar,
    options: Options,
    start: Array | None,
) -> Model:
    if options.time_limit is not None or options.mesh is not None:
        raise ValueError("time_limit and mesh need concrete arrays, outside any JAX transform.")
    devices.require_float64()
    kernel, rows = training.solver_input()
    X = for_transform(kernel, cast(Rows, rows))  # only a mesh shares rows among processes
    given = formulation, kernel, X, training.y, training.weight
    limits = tol, options.max_steps(training.n_rows), training.checks.valid
    plan = _traced_plan(formulation, training, options)
    fitted = compiled.trace(
        _solve_all, *to_ambient((*given, *limits, start)), split=split, plan=plan
    )
    model = _model(formulation, training, split, np.arange(training.n_rows), fitted)
    kept = for_transform(training.kernel, model.support_vectors)
    if isinstance(kept, SplitRows):  # or the transform would round them on their way out
        model = model.replace(support_vectors=kept.high, support_remainders=kept.low)
    return sharded_like(model, model.intercept)


def _solve_all(
    formulation: Formulation,
    kernel: Kernel,
    X: AnyRows,
    y: Array,
    weight: Array,
    tol: Scalar,
    max_steps: Scalar,
    valid: Scalar,
    start: Array | None,
    split: Split,
    plan: Plan,
) -> Fitted:
    def solve(index: Array) -> Fitted:
        targets, weights = split.problem(index, y, weight)
        known = [] if start is None else [start[jnp.arange(len(y)), split.column(index, y)]]
        plain, inner, rows, (weights, targets, *known) = augment(
            formulation, kernel, X, weights, targets, *known
        )
        qp = to_ambient(plain.qp(targets, weights))
        guess = plain.guess(qp, *known) if known else None
        # Invalid input takes no steps, and no violation is below a tolerance of NaN.
        goal = plain.goal(qp, jnp.where(valid, tol, jnp.nan), jnp.where(valid, max_steps, 0))
        fitted = read(plain, qp, goal, derivative.solve(inner, rows, qp, goal, guess, plan))
        code = jnp.where(valid, fitted.info.code, Status.INVALID_INPUT.value)
        return fitted._replace(coef=fitted.coef[: len(y)], info=fitted.info.replace(code=code))

    fitted = map_members(solve, jnp.arange(split.n_problems))
    return fitted._replace(coef=split.dual_coef(fitted.coef, y))


def _model(
    formulation: Formulation, training: Training, split: Split, support: np.ndarray, fitted: Fitted
) -> Model:
    coef, rest = fitted.coef, fitted[1:]
    intercept, weights, info = rest if split.strategy else member(rest, 0)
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


def coefficients_of(model: Model | None, training: Training, split: Split) -> Array | None:
    """A warm start's `dual_coef`, with a row for each training row."""
    if model is None:
        return None
    columns = split.n_columns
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
