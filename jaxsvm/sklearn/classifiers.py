"""SVC and NuSVC."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state, compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from jaxsvm.fit import formulations
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import Parameter
from jaxsvm.labels import encode, is_text, plain_labels
from jaxsvm.model import Model, scoring
from jaxsvm.sklearn.attributes import fitted_attribute
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM, RandomState
from jaxsvm.sklearn.kernel_parameter import KernelParameter
from jaxsvm.validation import Checks, Matrix, Table, Vector

_FEW_CLASSES = 10  # scikit-learn never takes this many for a regression target


class BaseClassifier(ClassifierMixin, BaseSVM):
    """What SVC and NuSVC share."""

    probability: bool | str
    class_weight: dict | str | None
    decision_function_shape: str
    break_ties: bool
    random_state: RandomState
    classes_: np.ndarray
    class_weight_: np.ndarray

    _flags = (*BaseSVM._flags, "break_ties")

    def decision_function(self, X: Table) -> np.ndarray:
        """The score, positive for the second of two classes.

        With more classes: a score for each class, or for each pair if the shape is "ovo".
        """
        by_pair = self.decision_function_shape == "ovo"
        score = scoring.binary_scores if by_pair else scoring.decision_function
        return self._scored(score, X)

    def predict(self, X: Table) -> np.ndarray:
        """The class with the highest score, or the most probable one if `probability` was on."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        return self._scored(scoring.predict, X)

    def score(self, X: Table, y: Vector, sample_weight: Vector | None = None) -> float:
        """The share of rows whose class is predicted."""
        predicted, y = self.predict(X), plain_labels(y)
        is_plain = type(y) is np.ndarray and y.shape == predicted.shape and sample_weight is None
        # scikit-learn's checks take as long as a small fit, and have nothing to find in these.
        if is_plain and np.asarray(y).dtype.kind == predicted.dtype.kind in "biuU":
            return float(np.mean(predicted == y))
        return accuracy_score(y, predicted, sample_weight=sample_weight)

    def _has_probabilities(self) -> bool:
        # "deprecated" is scikit-learn's default, and arrives with parameters copied from there.
        return bool(self.probability) and self.probability != "deprecated"

    def _check_probabilities(self) -> bool:
        if not self._has_probabilities():
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_check_probabilities)
    def predict_proba(self, X: Table) -> np.ndarray:
        """The probability of each of `classes_`."""
        if self._fitted_model().calibration is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._scored(scoring.predict_proba, X)

    @available_if(_check_probabilities)
    def predict_log_proba(self, X: Table) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    @fitted_attribute
    def probA_(self, model: Model) -> np.ndarray:
        """LIBSVM's A: the first of a pair has probability 1 / (1 + exp(A f + B)) at its score f."""
        return np.empty(0) if model.calibration is None else -np.ravel(model.calibration[0])

    @fitted_attribute
    def probB_(self, model: Model) -> np.ndarray:
        """LIBSVM's B. With two classes, f is the negative of `decision_function`."""
        sign = -1 if model.multiclass else 1
        return np.empty(0) if model.calibration is None else sign * np.ravel(model.calibration[1])

    def _prepare(
        self, X: Table, y: Vector, sample_weight: Vector | None
    ) -> tuple[Kernel, Matrix, Vector, dict]:
        kernel, X, y, options = super()._prepare(X, y, sample_weight)
        if self.class_weight is not None:
            index, labels = encode(y, X.shape[0], None, Checks())
            assert labels is not None
            self.classes_ = labels.array
            totals = np.bincount(index, options["sample_weight"])
            self.class_weight_ = class_factors(self.class_weight, self.classes_, totals)
            options["class_weight"] = dict(zip(labels.values, self.class_weight_, strict=True))
        if self._has_probabilities():
            seed = check_random_state(self.random_state).randint(np.iinfo(np.int32).max)
            options.update(probability=True, seed=int(seed))
        return kernel, X, y, options

    def _adopt(self, model: Model) -> None:
        super()._adopt(model)
        self.classes_ = np.asarray(model.classes)
        if self.class_weight is None:
            self.class_weight_ = np.ones(len(self.classes_))

    def _options(self) -> dict[str, Any]:
        if self.probability not in (True, False, "deprecated"):
            raise ValueError(f"probability must be True or False, but is {self.probability!r}.")
        if (shape := self.decision_function_shape) not in ("ovr", "ovo"):
            raise ValueError(f"decision_function_shape must be 'ovr' or 'ovo', but is {shape!r}.")
        return super()._options()

    def _earlier_model(self, rows: int, y: Vector) -> Model | None:
        model = super()._earlier_model(rows, y)
        return model if model and np.array_equal(self.classes_, np.unique(y)) else None

    def _checked_y(self, y: Vector) -> Vector:
        return checked_labels(super()._checked_y(plain_labels(y)))


def checked_labels(y: np.ndarray) -> np.ndarray:
    # A few words or whole numbers pass scikit-learn's check, which is slow next to a small fit.
    most = max(_FEW_CLASSES, len(y) // 2)
    is_whole = y.dtype.kind == "f" and np.isfinite(y).all() and (y == y.round()).all()
    if y.size and (y.dtype.kind in "biu" or is_whole):
        passes = int(y.max()) - int(y.min()) < most
    else:
        passes = is_text(y) and len(set(y)) < most
    if not passes:
        check_classification_targets(y)
    return y


def class_factors(
    class_weight: dict | str | None, classes: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Each class's factor, from its total sample weight."""
    counted = totals > 0 if class_weight == "balanced" else np.ones(len(totals), bool)
    classes, factors = classes[counted], np.ones(len(totals))
    factors[counted] = compute_class_weight(
        class_weight, classes=classes, y=classes, sample_weight=totals[counted]
    )
    return factors


class SVC(BaseClassifier):
    """Support vector classification.

    The parameters and attributes are those of `sklearn.svm.SVC`, apart from these.

    Args:
        kernel: A name or a function of two matrices, as there, or one of `jaxsvm.kernels`.
        cache_size: MiB for cached kernel rows and factorised blocks.
        shrinking: Accepted, and ignored: the solver chooses.
        verbose: Whether a long fit shows a progress bar.
        warm_start: Whether a fit starts from the last one.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Attributes:
        model_: The fitted `jaxsvm.Model`.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        gamma: Parameter = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = DEFAULT_CACHE_SIZE,
        class_weight: dict | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        compile: bool | None = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.warm_start = warm_start
        self.compile = compile

    def _formulation(self) -> formulations.Formulation:
        return formulations.CSVC(self.C)


class NuSVC(BaseClassifier):
    """Classification with at most a fraction nu of the rows inside the margin.

    The parameters and attributes are those of `sklearn.svm.NuSVC`, apart from these.

    Args:
        kernel: A name or a function of two matrices, as there, or one of `jaxsvm.kernels`.
        cache_size: MiB for cached kernel rows and factorised blocks.
        shrinking: Accepted, and ignored: the solver chooses.
        verbose: Whether a long fit shows a progress bar.
        warm_start: Whether a fit starts from the last one.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Attributes:
        model_: The fitted `jaxsvm.Model`.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        gamma: Parameter = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = DEFAULT_CACHE_SIZE,
        class_weight: dict | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        compile: bool | None = None,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.warm_start = warm_start
        self.compile = compile

    def _formulation(self) -> formulations.Formulation:
        return formulations.NuSVC(self.nu)
