"""LinearSVC and LinearSVR. As in LIBLINEAR, the intercept is the weight of a constant feature."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsvm.fit import formulations, train
from jaxsvm.kernels import Linear
from jaxsvm.labels import Labels, encode, plain_labels
from jaxsvm.model import Model, scoring
from jaxsvm.sklearn.base import CheckedInput, RandomState, checked_weights
from jaxsvm.sklearn.classifiers import checked_labels, class_factors
from jaxsvm.validation import Checks, Matrix, Table, Vector

# A `max_iter` of this or more sets no limit. Newton and interior-point methods need far fewer
# steps, and an SMO step does much less work than one of LIBLINEAR's passes over the rows.
_ENOUGH_STEPS = 1000


class BaseLinear(CheckedInput):
    """What LinearSVC and LinearSVR share. `coef_` and `intercept_` are the whole model."""

    loss: str
    tol: float
    fit_intercept: bool
    intercept_scaling: float
    dual: bool | str
    verbose: int
    max_iter: int
    coef_: Matrix
    intercept_: np.ndarray | float

    def fit(self, X: Table, y: Vector, sample_weight: Vector | None = None) -> Self:
        """Fit the model. If that raises an error, the estimator stays as it was.

        Args:
            X: Dense or sparse rows.
            y: A label or target for each row.
            sample_weight: A row of weight k counts as k copies of it.

        Returns:
            The estimator.
        """
        before = dict(vars(self))
        try:
            self._check_parameters()
            X = self._checked_X(X, reset=True)
            weight = checked_weights(sample_weight, X.shape[0])
            weight = np.ones(X.shape[0]) if weight is None else weight
            self._fit(X, self._checked_y(plain_labels(y)), weight)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    @property
    def model_(self) -> Model:
        """The fitted `jaxsvm.Model`, whose support vectors are the rows of `coef_`."""
        check_is_fitted(self, "coef_")
        classes, names = getattr(self, "classes_", None), getattr(self, "feature_names_in_", None)
        return Model.from_weights(self.coef_, self.intercept_).replace(
            task="svr" if classes is None else "svc",
            labels=None if classes is None else Labels.of(classes),
            feature_names=None if names is None else tuple(names),
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Matrix, y: np.ndarray, weight: np.ndarray) -> None:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        if not isinstance(self.max_iter, numbers.Integral) or self.max_iter < 0:
            raise ValueError(f"max_iter must be a count, but is {self.max_iter!r}.")
        if not isinstance(self.loss, str):
            raise ValueError(f"loss must be a name, but is {self.loss!r}.")
        if self.dual not in ("auto", True, False):
            raise ValueError(f"dual must be 'auto', True or False, but is {self.dual!r}.")
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False, but is {self.fit_intercept!r}.")
        Checks().number(self.intercept_scaling, "intercept_scaling")

    def _solve(
        self,
        formulation: formulations.Formulation,
        X: Matrix,
        problems: Iterable[tuple[Vector, Vector]],
    ) -> None:
        """Set the attributes from the fits to these targets and weights."""
        width, planes, steps, messages = X.shape[1], [], [], []
        if self.fit_intercept:
            constant = np.full((X.shape[0], 1), float(self.intercept_scaling))
            is_sparse = scipy.sparse.issparse(X)
            X = (
                scipy.sparse.hstack([X, scipy.sparse.csr_array(constant)], "csr")
                if is_sparse
                else np.hstack([X, constant])
            )
        limit = self.max_iter if self.max_iter < _ENOUGH_STEPS else None
        for y, weight in problems:
            model, shortfalls = train(
                formulation,
                Linear(),
                X,
                y,
                weight,
                self.tol,
                max_iter=limit,
                progress=bool(self.verbose),
            )
            planes.append(model.exact_weights)
            steps.append(int(model.info.iterations))
            messages += [
                shortfall.message.partition(" Pass the model")[0] for shortfall in shortfalls
            ]
        weights = np.array(planes)
        self.coef_ = np.ascontiguousarray(weights[:, :width])
        self.n_iter_ = max(1, min(max(steps), self.max_iter))
        self.intercept_ = weights[:, -1] * self.intercept_scaling if self.fit_intercept else 0.0
        for message in messages[:1]:
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _scores(self, X: Table) -> np.ndarray:
        model = self.model_
        return np.asarray(scoring.decision_function(model, self._checked_X(X, reset=False)))


class LinearSVC(ClassifierMixin, BaseLinear):
    """Linear classification, one class against the rest.

    The parameters, attributes and objective are those of `sklearn.svm.LinearSVC`, apart from these.

    Args:
        penalty: Only "l2".
        multi_class: Only "ovr".
        dual, random_state: Accepted, and ignored: every fit reaches the same optimum.
        tol: A fit has converged if its KKT violation is at most twice this.
        max_iter: The most steps of the solver. A value of 1,000 or more sets no limit.
    """

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict | str | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        max_iter: int = 1000,
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.dual = dual
        self.tol = tol
        self.C = C
        self.multi_class = multi_class
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter

    def decision_function(self, X: Table) -> np.ndarray:
        """The score, positive for the second of two classes, or else one for each class."""
        return self._scores(X)

    def predict(self, X: Table) -> np.ndarray:
        """The class with the highest score."""
        scores = self._scores(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else 1 * (scores > 0)]

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix."""
        check_is_fitted(self, "coef_")
        self.coef_ = scipy.sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array."""
        check_is_fitted(self, "coef_")
        self.coef_ = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        return self

    def _fit(self, X: Matrix, y: np.ndarray, weight: np.ndarray) -> None:
        for name, only in ("penalty", "l2"), ("multi_class", "ovr"):
            if (value := getattr(self, name)) != only:
                raise ValueError(f"{name}={value!r} is not supported. jaxsvm has only {only!r}.")
        index, labels = encode(checked_labels(y), X.shape[0], None, Checks())
        assert labels is not None
        self.classes_, factors = labels.array, np.ones(len(labels.values))
        if self.class_weight is not None:
            factors = class_factors(self.class_weight, self.classes_, np.bincount(index, weight))
        formulation = formulations.CSVC(self.C, loss=self.loss, fit_intercept=False)
        has_weight = np.bincount(index, weight) * factors > 0
        if len(factors) <= 2 or has_weight.sum() < 2:  # the fit refuses fewer than two classes
            self._solve(formulation, X, [(index, weight * factors[index])])
            return
        # LIBLINEAR weighs only the one class of each problem, not the rest.
        problems = (
            (index == k, weight * np.where(index == k, factors[k], 1))
            for k in np.flatnonzero(has_weight)
        )
        self._solve(formulation, X, problems)
        if not has_weight.all():  # such a class scores -1 everywhere, as in `fit_svc`
            coef, intercept = np.zeros((len(factors), X.shape[1])), np.full(len(factors), -1.0)
            coef[has_weight], intercept[has_weight] = self.coef_, self.intercept_
            self.coef_, self.intercept_ = coef, intercept


class LinearSVR(RegressorMixin, BaseLinear):
    """Linear regression within a tube.

    The parameters, attributes and objective are those of `sklearn.svm.LinearSVR`, apart from these.

    Args:
        dual, random_state: Accepted, and ignored: every fit reaches the same optimum.
        tol: A fit has converged if its KKT violation is at most twice this.
        max_iter: The most steps of the solver. A value of 1,000 or more sets no limit.
    """

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: RandomState = None,
        max_iter: int = 1000,
    ) -> None:
        self.epsilon = epsilon
        self.tol = tol
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter

    def predict(self, X: Table) -> np.ndarray:
        """The regression's value at each row."""
        return self._scores(X)

    def _fit(self, X: Matrix, y: np.ndarray, weight: np.ndarray) -> None:
        formulation = formulations.SVR(self.C, self.epsilon, loss=self.loss, fit_intercept=False)
        self._solve(formulation, X, [(y, weight)])
        self.coef_ = self.coef_[0]
