"""Cross-validation over a grid of kernels and values of C."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxsvm.backend.engine import under_transform
from jaxsvm.fit.formulations import FORMULATIONS, Formulation, WithCost
from jaxsvm.fit.multiclass import split_task
from jaxsvm.fit.paths import Outcome, fit_paths
from jaxsvm.fit.training import Options
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.engines import compile_option
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model
from jaxsvm.model.scoring import predict
from jaxsvm.selection.cross_validation import CrossValidation, Folds
from jaxsvm.solver.plan import Plan
from jaxsvm.status import ConvergenceWarning, Status
from jaxsvm.validation import Checks, Matrix, Table, Vector

DEFAULT_CS = (0.1, 1.0, 10.0, 100.0)  # the decades in which the best C of scaled data usually lies


@dataclass(frozen=True)
class GridScores:
    """`scores[k, c, f]` is that of `kernels[k]` and `Cs[c]` on fold f, or NaN for a failure."""

    kernels: tuple[Kernel, ...]
    Cs: tuple[float, ...]
    scores: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """The mean over the folds."""
        return self.scores.mean(2)

    @property
    def best_score(self) -> float:
        """The highest mean."""
        return float(self.mean[self._best])

    @property
    def best_kernel(self) -> Kernel:
        """The kernel of the highest mean."""
        return self.kernels[self._best[0]]

    @property
    def best_C(self) -> float:
        """The C of the highest mean."""
        return self.Cs[self._best[1]]

    @property
    def _best(self) -> tuple[int, int]:
        """Ties go to the earliest C, and then to the earliest kernel."""
        if np.isnan(self.mean).all():
            raise ValueError("No point of the grid has a score on every fold.")
        c, k = divmod(int(np.nanargmax(self.mean.T)), len(self.kernels))
        return k, c


def grid_search(
    kernels: Kernel | Sequence[Kernel],
    X: Table,
    y: Vector,
    Cs: Vector | None = None,
    folds: Folds = 5,
    *,
    task: str = "svc",
    epsilon: float = 0.1,
    nu: float = 0.5,
    quantile: float = 0.5,
    loss: str | None = None,
    fit_intercept: bool = True,
    sample_weight: Vector | None = None,
    class_weight: dict | str | None = None,
    multiclass: str = "ovo",
    score: Callable[[Model, Matrix, np.ndarray, np.ndarray], float] | None = None,
    seed: int = 0,
    tol: float = 1e-3,
    max_iter: int | None = None,
    time_limit: float | None = None,
    memory_budget: float = Options.memory_budget,
    progress: bool | None = None,
    compile: bool | None = None,
    plan: Plan | None = None,
) -> GridScores:
    """Score every kernel with every C on held-out rows.

    Args:
        kernels: One kernel, or those to compare.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A label or target for each row.
        Cs: By default 0.1, 1, 10 and 100. nu-SVC has no C to vary, so its one value is 1.
        folds: A number of shuffled, stratified folds, or pairs of (train, test) indices.
        task: "svc", "svr", "nu_svc", "nu_svr" or "quantile".
        epsilon: That of "svr".
        nu: That of "nu_svc" and "nu_svr".
        quantile: That of "quantile".
        loss, fit_intercept: As for `fit_svc` and `fit_svr`.
        sample_weight: Weighs the rows, in the fits and in the scores.
        score: `score(model, X_test, y_test, test_weights)`, where higher is better. The default is
            accuracy, R², or for a quantile the negative pinball loss. Several threads may call it
            at once.
        seed: Chooses the folds.
        time_limit: Seconds for the whole search. Fits that it cuts short score NaN.
        class_weight, multiclass, tol, max_iter, memory_budget, progress, compile, plan: As for
            `fit_svc`.

    Returns:
        `GridScores`, with each fold's score and the best kernel and C.
    """
    kernels = (kernels,) if isinstance(kernels, Kernel | str) else tuple(kernels)
    if not kernels:
        raise ValueError("kernels is empty.")
    if under_transform(kernels, X, y, Cs, sample_weight):
        raise TypeError("grid_search needs concrete arrays. Under a transform, vmap fit_svc.")
    Cs = (DEFAULT_CS if task != "nu_svc" else (1.0,)) if Cs is None else Cs
    formulations = along_C(
        task, Cs, epsilon=epsilon, nu=nu, quantile=quantile, loss=loss, fit_intercept=fit_intercept
    )
    compile = compile_option(compile, X)
    data = CrossValidation(task, kernels[0], X, y, sample_weight, class_weight, folds, seed)
    whole, splits, trainings = data.whole, data.splits, data.trainings(kernels)
    y, weight, only_scores = data.y, data.weight, score is None
    default = functools.partial(_r_squared if task in REGRESSORS else _accuracy, compile=compile)
    if task == "quantile":
        default = functools.partial(_negative_pinball, quantile=quantile, compile=compile)
    score = _checked(score) if score else default

    def evaluate(i: int, _: int, model: Model, X: Matrix, __: object) -> float:
        test = data.test_rows(i)
        if np.any(model.info.code == Status.TIME_LIMIT):
            return np.nan
        if not weight[test].any():
            raise ValueError(f"The test rows of fold {i % len(splits)} have no weight.")
        return float(score(model, X, y[test], weight[test]))

    options = Options(memory_budget, max_iter, time_limit, progress, compile=compile, plan=plan)
    split, tol = split_task(task, whole, multiclass), Checks().number(tol, "tol")
    outcomes = fit_paths(
        formulations, trainings, split, tol, options, data.test_rows, evaluate, only_scores
    )
    report_failures(outcomes, ConvergenceWarning, ConvergenceWarning)
    scores = np.array([[outcome.value for outcome in path] for path in outcomes], float)
    scores = scores.reshape(len(kernels), len(splits), -1).swapaxes(1, 2)
    return GridScores(kernels, tuple(map(float, Cs)), scores)


def along_C(task: str, Cs: Vector, **parameters: object) -> list[Formulation]:
    """A checked formulation for each C. It takes those of the parameters that its task has."""
    if task not in (tasks := [*CLASSIFIERS, *REGRESSORS]):
        raise ValueError(f"task must be one of {tasks}, but is {task!r}.")
    if np.ndim(Cs) != 1 or len(Cs) == 0:
        raise ValueError(f"Cs must be a list of one or more values of C, but is {Cs!r}.")
    if task == "nu_svc" and list(Cs) != [1]:
        raise ValueError("nu-SVC has no C to vary: leave Cs out.")
    default = FORMULATIONS[task]
    if not isinstance(default, WithCost) and (
        parameters.get("loss") or not parameters.get("fit_intercept", True)
    ):
        raise ValueError(f"The task {task!r} has only one loss, and always an intercept.")
    grid = ({k: v for k, v in (parameters | {"C": C}).items() if k in vars(default)} for C in Cs)
    return [default.replace(**point).checked(Checks()) for point in grid]


def report_failures(
    outcomes: list[list[Outcome]], failed: type[Warning], unconverged: type[Warning]
) -> None:
    """Warn once of the fits without a solution, and once of those that did not converge."""
    flat = [outcome for path in outcomes for outcome in path]
    errors = [outcome.error for outcome in flat if outcome.error]
    if len(errors) == len(flat):
        raise ValueError(f"All {len(flat)} fits failed. {errors[0]}")
    if errors:
        message = f"{len(errors)} of {len(flat)} fits failed, and score NaN. {errors[0]}"
        warnings.warn(message, failed, stacklevel=3)
    if short := [outcome.shortfalls[0].message for outcome in flat if outcome.shortfalls]:
        warnings.warn(f"In {len(short)} of {len(flat)} fits: {short[0]}", unconverged, stacklevel=3)


def _checked(score: Callable[..., float]) -> Callable[..., float]:
    try:
        inspect.signature(score).bind(*range(4))
        if not hasattr(score, "get_metadata_routing"):  # scikit-learn's scorers take estimators
            return score
    except TypeError:
        pass
    raise TypeError(
        f"score must be a function of (model, X_test, y_test, test_weights), but is {score!r}. "
        "For scikit-learn's scorers, use jaxsvm.sklearn.SVCCV or SVRCV."
    )


def _accuracy(
    model: Model, X: Matrix, y: np.ndarray, weight: np.ndarray, compile: bool | None
) -> float:
    return np.average(predict(model, X, compile=compile) == y, weights=weight)


def _negative_pinball(
    model: Model,
    X: Matrix,
    y: np.ndarray,
    weight: np.ndarray,
    quantile: float,
    compile: bool | None,
) -> float:
    error = y.astype(float) - predict(model, X, compile=compile)
    return -np.average(np.maximum(quantile * error, (quantile - 1) * error), weights=weight)


def _r_squared(
    model: Model, X: Matrix, y: np.ndarray, weight: np.ndarray, compile: bool | None
) -> float:
    y = y.astype(float)
    error = np.average((predict(model, X, compile=compile) - y) ** 2, weights=weight)
    variance = np.average((y - np.average(y, weights=weight)) ** 2, weights=weight)
    if len(y) < 2:
        raise ValueError("R² needs two or more test rows in each fold: pass another score.")
    return 1 - error / variance if variance > 0 else float(error == 0)
