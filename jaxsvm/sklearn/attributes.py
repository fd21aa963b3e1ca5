"""A model's numbers in scikit-learn's layout."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.utils.validation import check_is_fitted

from jaxsvm.kernels import Precomputed
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.model import CLASSIFIERS, Model
from jaxsvm.sparse import SparseRows
from jaxsvm.status import FitInfo
from jaxsvm.validation import Matrix

_Estimator = TypeVar("_Estimator", bound="FittedAttributes")


def fitted_attribute(compute: Callable[[_Estimator, Model], Matrix]) -> property:
    """An array worked out on first use, and read-only, as a change would not reach the model."""

    @functools.wraps(compute)
    def get(estimator: _Estimator) -> Matrix:
        model = estimator._fitted_model()
        # The model's own cache goes when the model does, and stays out of pickles.
        if compute.__name__ not in model.prepared:
            value = compute(estimator, model)
            (value.data if scipy.sparse.issparse(value) else value).flags.writeable = False
            model.prepared[compute.__name__] = value
        return model.prepared[compute.__name__]

    return property(get)


class FittedAttributes:
    """The attributes that the kernel estimators take from `model_`."""

    model_: Model
    _sparse: bool  # whether X was sparse in the fit

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _fitted_model(self) -> Model:
        if not self.__sklearn_is_fitted__():  # the full check is slow next to scoring one row
            check_is_fitted(self)
        return self.model_

    def _in_format_of_X(self, matrix: Matrix) -> Matrix:
        if not self._sparse:
            return np.asarray(matrix, float, order="C")
        as_array = get_config().get("sparse_interface") == "sparray"
        return (scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix)(
            matrix, dtype=float
        )

    @fitted_attribute
    def support_(self, model: Model) -> np.ndarray:
        """The training rows that are support vectors, class by class."""
        return np.array(model.support[_by_class(model)], np.int32)

    @fitted_attribute
    def support_vectors_(self, model: Model) -> Matrix:
        """X[support_]. It is empty for a precomputed kernel or a function of two matrices."""
        if isinstance(model.kernel, Precomputed):
            return np.empty((0, 0))
        rows = model.support_vectors[_by_class(model)]
        return self._in_format_of_X(rows.to_scipy() if isinstance(rows, SparseRows) else rows)

    @fitted_attribute
    def n_support_(self, model: Model) -> np.ndarray:
        """The number of support vectors of each class."""
        classes = len(model.classes) if model.task in CLASSIFIERS else 1
        return np.bincount(_class_indices(model), minlength=classes).astype(np.int32)

    @fitted_attribute
    def dual_coef_(self, model: Model) -> Matrix:
        """The signed coefficients: one row, or one fewer than the classes, as in LIBSVM."""
        return self._in_format_of_X(np.atleast_2d(model.dual_coef[_by_class(model)].T))

    @fitted_attribute
    def intercept_(self, model: Model) -> np.ndarray:
        """The constant in each binary problem's score."""
        return np.array(model.intercept, float, ndmin=1)

    @fitted_attribute
    def coef_(self, model: Model) -> Matrix:
        """The normal of each binary problem's hyperplane. Linear kernel only."""
        if not is_linear(model.kernel):
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self._in_format_of_X(np.atleast_2d(model.weights))

    @property
    def fit_status_(self) -> int:
        """0 if the fit converged, and otherwise 1."""
        return int(not np.all(self._fit_info().converged))

    @property
    def n_iter_(self) -> np.ndarray | int:
        """The solver's steps. A classifier has a count for each pair of classes."""
        steps = self._fit_info().iterations
        return np.array(steps, np.int32, ndmin=1) if self.model_.task in CLASSIFIERS else int(steps)

    def _fit_info(self) -> FitInfo:
        return self._fitted_model().info


def _class_indices(model: Model) -> np.ndarray:
    if model.multiclass:
        return np.array(model.support_class, int)
    return np.array((model.dual_coef > 0) & (model.task in CLASSIFIERS), int)


def _by_class(model: Model) -> np.ndarray:
    return np.argsort(_class_indices(model), kind="stable")
