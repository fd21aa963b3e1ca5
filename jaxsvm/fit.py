"""The five fits.

Called on concrete arrays, a fit checks its input, keeps only the support vectors, warns if it does
not converge, and stops on Ctrl-C. Under `jit`, `vmap` or `grad` it keeps every row, so that shapes
are static, and a failure shows in `model.info` and as NaN. `jaxsvm.training.Options` describes the
keyword arguments that they share.
"""

from typing import Any, Unpack

from jaxsvm import fitting
from jaxsvm.calibration import fit_calibrated
from jaxsvm.formulations import CSVC, SVR, Formulation, NuSVC, NuSVR, OneClass
from jaxsvm.kernels import Kernel
from jaxsvm.model import Model
from jaxsvm.multiclass import split_task
from jaxsvm.training import OptionArguments, Options, prepare


class ClassifierArguments(OptionArguments, total=False):
    """class_weight: a dict from label to factor, or "balanced".
    multiclass: "ovo" (one-vs-one, the default) or "ovr" (one-vs-rest).
    n_classes: needed if y is traced and has more than two classes, which are then 0, 1, 2, ...
    probability: whether to fit `predict_proba` too, which takes five more fits.
    seed: chooses the folds of those fits.
    """

    class_weight: dict | str | None
    multiclass: str
    n_classes: int | None
    probability: bool
    seed: int


def fit_svc(
    kernel: Kernel,
    X: Any,
    y: Any,
    C: Any = 1.0,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    **options: Unpack[ClassifierArguments],
) -> Model:
    """Fit a support vector classifier. C=inf is the hard margin."""
    return _fit_classifier(CSVC(C), kernel, X, y, sample_weight, tol, **options)


def fit_nu_svc(
    kernel: Kernel,
    X: Any,
    y: Any,
    nu: Any = 0.5,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    **options: Unpack[ClassifierArguments],
) -> Model:
    """Fit a classifier in which at most a fraction nu of the rows are inside the margin."""
    return _fit_classifier(NuSVC(nu), kernel, X, y, sample_weight, tol, **options)


def fit_svr(
    kernel: Kernel,
    X: Any,
    y: Any,
    C: Any = 1.0,
    epsilon: Any = 0.1,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a regression that ignores errors up to epsilon."""
    return _fit_one(SVR(C, epsilon), kernel, X, y, sample_weight, tol, Options(**options))


def fit_nu_svr(
    kernel: Kernel,
    X: Any,
    y: Any,
    C: Any = 1.0,
    nu: Any = 0.5,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a regression whose tube leaves out at most a fraction nu of the rows."""
    return _fit_one(NuSVR(C, nu), kernel, X, y, sample_weight, tol, Options(**options))


def fit_one_class(
    kernel: Kernel,
    X: Any,
    nu: Any = 0.5,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    **options: Unpack[OptionArguments],
) -> Model:
    """Fit a region that leaves out at most a fraction nu of the rows."""
    return _fit_one(OneClass(nu), kernel, X, None, sample_weight, tol, Options(**options))


def _fit_one(
    formulation: Formulation,
    kernel: Kernel,
    X: Any,
    y: Any,
    sample_weight: Any,
    tol: Any,
    options: Options,
) -> Model:
    training = prepare(formulation.task, kernel, X, y, sample_weight, mesh=options.mesh)
    return fitting.fit(formulation, training, split_task(formulation.task, training), tol, options)


def _fit_classifier(
    formulation: Formulation,
    kernel: Kernel,
    X: Any,
    y: Any,
    sample_weight: Any,
    tol: Any,
    class_weight: Any = None,
    multiclass: str = "ovo",
    n_classes: int | None = None,
    probability: bool = False,
    seed: int = 0,
    **options: Any,
) -> Model:
    mesh = options.get("mesh")
    if probability and getattr(mesh, "is_multi_process", False):
        raise ValueError("probability=True does not work with a mesh of several processes.")
    training = prepare(formulation.task, kernel, X, y, sample_weight, class_weight, n_classes, mesh)
    split = split_task(formulation.task, training, multiclass)
    given = formulation, training, split, tol, Options(**options)
    return fit_calibrated(*given, seed) if probability else fitting.fit(*given)
