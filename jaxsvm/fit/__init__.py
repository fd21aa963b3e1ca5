"""The fits.

Called on concrete arrays, a fit checks its input, keeps only the support vectors, warns if it does
not converge, and stops on Ctrl-C. Under `jit`, `vmap` or `grad` it keeps every row, so that shapes
are static, and a failure shows in `model.info` and as NaN.
"""

import warnings
from typing import Any, Unpack

from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.types import Scalar
from jaxsvm.fit import fitting
from jaxsvm.fit.calibration import fit_calibrated
from jaxsvm.fit.fitting import Shortfall
from jaxsvm.fit.folds import checked_seed
from jaxsvm.fit.formulations import (
    CSVC,
    FORMULATIONS,
    SVDD,
    SVR,
    Formulation,
    NuSVC,
    NuSVR,
    OneClass,
    Quantile,
)
from jaxsvm.fit.multiclass import Split, split_task
from jaxsvm.fit.training import OptionArguments, Options, Training, prepare
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.engines import compile_option
from jaxsvm.model import CLASSIFIERS, Model
from jaxsvm.solver.plan import Plan
from jaxsvm.status import ConvergenceWarning
from jaxsvm.validation import Table, Vector


class ClassifierArguments(OptionArguments, total=False):
    """The keyword arguments of the two classifiers. `fit_svc` describes them."""

    class_weight: dict | str | None
    multiclass: str
    n_classes: int | None
    probability: bool
    seed: int


_CLASSIFIER_DEFAULTS = {
    "class_weight": None,
    "multiclass": "ovo",
    "n_classes": None,
    "probability": False,
    "seed": 0,
}


def fit_svc(
    kernel: Kernel,
    X: Table,
    y: Vector,
    C: Scalar = 1.0,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    *,
    loss: str = "hinge",
    fit_intercept: bool = True,
    **options: Unpack[ClassifierArguments],
) -> Model:
    """Fit a support vector classifier: minimise ½‖w‖² + C Σ weight max(0, 1 - y f(x)).

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A label for each row. Traced labels are ±1 or 0/1, or 0 to `n_classes` - 1.
        C: The cost of a row inside the margin. `inf` is the hard margin.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        loss: "hinge", or "squared_hinge" for the square of max(0, 1 - y f(x)).
        fit_intercept: False holds the intercept at 0.

    Options of every fit:
        memory_budget: Bytes for cached kernel rows and factorised blocks. The default is 1 GiB.
        max_iter: Steps for each binary problem. The default is 10 million, or 100 for each row.
        time_limit: Seconds, after which the fit returns what it has. Not under a transform.
        progress: Whether a long fit shows a bar. By default it does in a terminal or a notebook.
        warm_start: A model to start from, fitted on the same rows.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared.
        compile: True for XLA and False for NumPy. By default only large work is compiled.
        plan: A `Plan` to follow instead of the one that `plan_fit` shows.

    Options of classifiers:
        class_weight: A dict from label to factor, or "balanced".
        multiclass: "ovo" (one-vs-one, the default) or "ovr" (one-vs-rest).
        n_classes: Needed if y is traced and has more than two classes.
        probability: Whether to fit `predict_proba` too, which takes five more fits.
        seed: Chooses the folds of those fits.

    Returns:
        A `Model` whose score f is positive for the second of two sorted labels.
    """
    formulation = CSVC(C, loss=loss, fit_intercept=fit_intercept)
    return _warned(*train(formulation, kernel, X, y, sample_weight, tol, **options))


def fit_nu_svc(
    kernel: Kernel,
    X: Table,
    y: Vector,
    nu: Scalar = 0.5,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    **options: Unpack[ClassifierArguments],
) -> Model:
    """Fit a classifier and its margin ρ: minimise ½‖w‖² - nu ρ + mean max(0, ρ - y f(x)).

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A label for each row.
        nu: At most this fraction of the rows lie inside the margin, and at least as many are
            support vectors. It cannot exceed twice the smaller class's share.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        **options: The two kinds that `fit_svc` lists.

    Returns:
        A `Model` whose scores are divided by ρ, so that the margin is at ±1.
    """
    return _warned(*train(NuSVC(nu), kernel, X, y, sample_weight, tol, **options))


def fit_svr(
    kernel: Kernel,
    X: Table,
    y: Vector,
    C: Scalar = 1.0,
    epsilon: Scalar = 0.1,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    *,
    loss: str = "epsilon_insensitive",
    fit_intercept: bool = True,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a regression: minimise ½‖w‖² + C Σ weight max(0, |y - f(x)| - epsilon).

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A number for each row.
        C: The cost of an error beyond epsilon. `inf` allows none.
        epsilon: The largest error that costs nothing.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        loss: "epsilon_insensitive", or "squared_epsilon_insensitive" for its square.
        fit_intercept: False holds the intercept at 0.
        **options: Those that `fit_svc` lists for every fit.

    Returns:
        A `Model` whose score f is the prediction.
    """
    formulation = SVR(C, epsilon, loss=loss, fit_intercept=fit_intercept)
    return _warned(*train(formulation, kernel, X, y, sample_weight, tol, **options))


def fit_nu_svr(
    kernel: Kernel,
    X: Table,
    y: Vector,
    C: Scalar = 1.0,
    nu: Scalar = 0.5,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a regression that finds its own ε: minimise ½‖w‖² + C Σ (nu ε + max(0, |y - f(x)| - ε)).

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A number for each row.
        C: The cost of an error beyond ε.
        nu: At most this fraction of the rows have an error beyond ε.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        **options: Those that `fit_svc` lists for every fit.

    Returns:
        A `Model` whose score f is the prediction.
    """
    return _warned(*train(NuSVR(C, nu), kernel, X, y, sample_weight, tol, **options))


def fit_one_class(
    kernel: Kernel,
    X: Table,
    nu: Scalar = 0.5,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a region around the rows: minimise ½‖w‖² - ρ + mean max(0, ρ - w·φ(x)) / nu.

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        nu: At most this fraction of the rows lie outside the region.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        **options: Those that `fit_svc` lists for every fit.

    Returns:
        A `Model` whose score is negative outside the region.
    """
    return _warned(*train(OneClass(nu), kernel, X, None, sample_weight, tol, **options))


def fit_svdd(
    kernel: Kernel,
    X: Table,
    nu: Scalar = 0.5,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a sphere around the rows: minimise R² + mean max(0, ‖φ(x) - centre‖² - R²) / nu.

    This is support vector data description. If k(x, x) is constant, as for `RBF`, the region is
    that of `fit_one_class`.

    Args:
        kernel: One of `jaxsvm.kernels`, or your own, but not `Precomputed()`.
        X: Dense or sparse rows.
        nu: At most this fraction of the rows lie outside the sphere.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        **options: Those that `fit_svc` lists for every fit.

    Returns:
        A `Model` whose score is R² - ‖φ(x) - centre‖², which is negative outside the sphere.
    """
    return _warned(*train(SVDD(nu), kernel, X, None, sample_weight, tol, **options))


def fit_quantile(
    kernel: Kernel,
    X: Table,
    y: Vector,
    C: Scalar = 1.0,
    quantile: Scalar = 0.5,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    *,
    fit_intercept: bool = True,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a quantile q of y: minimise ½‖w‖² + C Σ weight max(q (y - f(x)), (1 - q) (f(x) - y)).

    Args:
        kernel: One of `jaxsvm.kernels`, or your own.
        X: Dense or sparse rows, or the Gram matrix if the kernel is `Precomputed()`.
        y: A number for each row.
        C: The cost of an error.
        quantile: The share of the targets that lie below the fit, between 0 and 1.
        sample_weight: A row of weight k counts as k copies of it.
        tol: A fit has converged if its KKT violation is at most twice this.
        fit_intercept: False holds the intercept at 0.
        **options: Those that `fit_svc` lists for every fit.

    Returns:
        A `Model` whose score f is the prediction. Nearly every row is a support vector.
    """
    formulation = Quantile(C, quantile, fit_intercept=fit_intercept)
    return _warned(*train(formulation, kernel, X, y, sample_weight, tol, **options))


def plan_fit(
    kernel: Kernel,
    X: Table,
    y: Vector | None = None,
    *,
    task: str = "svc",
    **options: Unpack[ClassifierArguments],
) -> Plan:
    """The plan that a fit would follow, without fitting.

    Args:
        kernel: The kernel of the fit.
        X: Its rows. Only their shape and type matter.
        y: Its labels, of which only the classes' sizes matter, or its targets.
        task: "svc", "nu_svc", "svr", "nu_svr", "quantile", "one_class" or "svdd".
        **options: The two kinds that `fit_svc` lists, without `loss` and `fit_intercept`.

    Returns:
        The `Plan` for the largest binary problems. Pairs of much smaller classes get their own.
    """
    if task not in FORMULATIONS:
        raise ValueError(f"task must be one of {list(FORMULATIONS)}, but is {task!r}.")
    training, split, settings, _ = _set_up(task, kernel, X, y, None, options)
    return fitting.plan_of(FORMULATIONS[task], training, split, settings)


@standard_promotion
def train(
    formulation: Formulation,
    kernel: Kernel,
    X: Table,
    y: Vector | None,
    sample_weight: Vector | None = None,
    tol: Scalar = 1e-3,
    **options: Unpack[ClassifierArguments],
) -> tuple[Model, list[Shortfall]]:
    """Any of the fits, with what it would warn of, for interfaces that report in their own way."""
    training, split, settings, seed = _set_up(
        formulation.task, kernel, X, y, sample_weight, options
    )
    if seed is None:
        return fitting.fit(formulation, training, split, tol, settings)
    return fit_calibrated(formulation, training, split, tol, settings, seed)


def _set_up(
    task: str,
    kernel: Kernel,
    X: Table,
    y: Vector | None,
    sample_weight: Vector | None,
    arguments: ClassifierArguments,
) -> tuple[Training, Split, Options, int | None]:
    """The checked data and options, and the seed of the calibration if there is one."""
    given: dict[str, Any] = {**arguments, "compile": compile_option(arguments.get("compile"), X)}
    own: dict[str, Any] = {
        name: given.pop(name, default) if task in CLASSIFIERS else default
        for name, default in _CLASSIFIER_DEFAULTS.items()
    }
    options = Options(**given)
    if own["probability"] and getattr(options.mesh, "is_multi_process", False):
        raise ValueError("probability=True does not work with a mesh of several processes.")
    training = prepare(
        task, kernel, X, y, sample_weight, own["class_weight"], own["n_classes"], options.mesh
    )
    seed = checked_seed(own["seed"]) if own["probability"] else None
    return training, split_task(task, training, own["multiclass"]), options, seed


def _warned(model: Model, shortfalls: list[Shortfall]) -> Model:
    for shortfall in shortfalls:
        warnings.warn(shortfall.message, ConvergenceWarning, stacklevel=3)
    return model
