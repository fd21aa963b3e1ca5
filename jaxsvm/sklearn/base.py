"""What the estimators share: their parameters, the checks of their input, and the call to a fit."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import validate_data

from jaxsvm.backend.types import Array
from jaxsvm.fit import train
from jaxsvm.fit.formulations import Formulation
from jaxsvm.fit.training import Options
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import Parameter
from jaxsvm.kernels.engines import compile_option
from jaxsvm.model import Model
from jaxsvm.sklearn.attributes import FittedAttributes
from jaxsvm.sklearn.kernel_parameter import (
    KernelParameter,
    call_matrix_function,
    count_rows,
    is_matrix_function,
    is_precomputed,
    kernel_of,
    nested_parameters,
    with_parameter,
)
from jaxsvm.sklearn.onnx import ConvertsToOnnx
from jaxsvm.status import FitInterrupted, Status
from jaxsvm.validation import Checks, Matrix, Table, Vector, check_same_columns, feature_names

DEFAULT_CACHE_SIZE = int(Options.memory_budget) // 2**20  # MiB: the same budget as a plain fit
_FLOATS = (np.float64, np.float32)

RandomState: TypeAlias = int | np.random.RandomState | None


class CheckedInput(ConvertsToOnnx, BaseEstimator):
    """scikit-learn's checks of X and y."""

    _columns: tuple[str, ...] | None = None

    def _checked_X(self, X: Table, reset: bool) -> Matrix:
        """Record or compare X's width and names. The fit or the scoring checks its values."""
        names = feature_names(X)
        if reset:
            self._columns = names
        plain = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype in _FLOATS
        # scikit-learn's checks take longer than a small fit's solver, and have nothing to do here.
        if plain and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == self.n_features_in_:
                return X
        rows = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=_FLOATS, ensure_all_finite=False
        )
        # scikit-learn misses the names of some tables, such as those of polars 2 before its 1.9.
        check_same_columns(names, self._columns)
        return rows

    def _checked_y(self, y: Vector) -> Vector:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        return y if type(y) is np.ndarray and y.ndim == 1 else column_or_1d(y, warn=True)


class BaseSVM(FittedAttributes, CheckedInput):
    """A subclass stores its parameters, and defines `_formulation`."""

    kernel: KernelParameter
    degree: int
    gamma: Parameter
    coef0: float
    tol: float
    cache_size: float
    verbose: bool | int
    max_iter: int
    warm_start: bool
    compile: bool | None = None  # for estimators that were pickled without it

    _flags: ClassVar[tuple[str, ...]] = ("shrinking", "warm_start")

    def fit(self, X: Table, y: Vector, sample_weight: Vector | None = None) -> Self:
        """Fit the model. If that raises an error, the estimator stays as it was.

        Args:
            X: Dense or sparse rows, or the Gram matrix if the kernel is "precomputed".
            y: A label or target for each row.
            sample_weight: A row of weight k counts as k copies of it.

        Returns:
            The estimator.
        """
        before = dict(vars(self))
        try:
            kernel, X, y, options = self._prepare(X, y, sample_weight)
            model, shortfalls = train(self._formulation(), kernel, X, y, **options)
            self._adopt(model)
        except BaseException as error:
            if isinstance(error, FitInterrupted) and self.warm_start:
                self._adopt(error.model)
            else:
                self.__dict__ = before
            raise
        for status, message in shortfalls[:1]:
            if status == Status.ITERATION_LIMIT:
                message = (
                    f"Solver terminated early (max_iter={self.max_iter}).  Consider pre-processing "
                    "your data with StandardScaler or MinMaxScaler."
                )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, with those of a kernel object under names such as kernel__gamma."""
        params = super().get_params(deep)
        return params | nested_parameters(self.kernel, "kernel") if deep else params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. kernel__gamma and the like replace the kernel with a changed copy."""
        kernel = params.get("kernel", self.kernel)
        if not hasattr(kernel, "set_params"):
            # Sorted, a part comes before the parameters inside it.
            for name in sorted(name for name in params if name.startswith("kernel__")):
                params["kernel"] = kernel = with_parameter(kernel, name, params.pop(name))
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def _prepare(
        self, X: Table, y: Vector, sample_weight: Vector | None
    ) -> tuple[Kernel, Matrix, Vector, dict]:
        """Check the input and record what it is like. Returns the arguments of the fit."""
        kernel, options = kernel_of(self), self._options()
        options["compile"] = compile_option(self.compile, X)
        if scipy.sparse.issparse(X) and is_precomputed(self.kernel):
            raise TypeError("Sparse precomputed kernels are not supported: pass X.toarray().")
        self._matrix_function = (self.kernel, X) if is_matrix_function(self.kernel) else None
        if self._matrix_function:
            self.__dict__.pop("n_features_in_", None)
            self.__dict__.pop("feature_names_in_", None)
        else:
            X = self._checked_X(X, reset=True)
        y, rows = self._checked_y(y), count_rows(X)
        options["sample_weight"] = checked_weights(sample_weight, rows)
        options["warm_start"] = self._earlier_model(rows, y) if self.warm_start else None

        self.shape_fit_ = getattr(X, "shape", (rows,))
        self._sparse = scipy.sparse.issparse(X) and not self._matrix_function
        if is_matrix_function(self.kernel):
            X = call_matrix_function(self.kernel, X, X)
        return kernel, X, y, options

    def _formulation(self) -> Formulation:
        raise NotImplementedError

    def _adopt(self, model: Model) -> None:
        """Become fitted, with a model of data like that last given to `_prepare`."""
        names = getattr(self, "feature_names_in_", None)
        self.model_ = model if names is None else model.replace(feature_names=tuple(names))

    def _expect(self, X: Matrix) -> None:
        """From now on take rows like X, which go straight to the model."""
        self.__dict__.pop("feature_names_in_", None)
        self.model_, self.n_features_in_ = self.model_.replace(feature_names=None), X.shape[1]
        self._sparse, self._matrix_function, self._columns = True, None, None

    def _options(self) -> dict[str, Any]:
        for name in self._flags:
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, but is {flag!r}.")
        if not isinstance(self.max_iter, numbers.Integral) or self.max_iter < -1:
            raise ValueError(f"max_iter must be a count, or -1, but is {self.max_iter!r}.")
        return {
            "tol": self.tol,
            "memory_budget": Checks().number(self.cache_size, "cache_size") * 2**20,
            "max_iter": None if self.max_iter == -1 else self.max_iter,
            "progress": bool(self.verbose),
        }

    def _earlier_model(self, rows: int, y: Vector) -> Model | None:
        """The last fit, if it can be a start for this one."""
        return self.model_ if self.__sklearn_is_fitted__() and self.shape_fit_[0] <= rows else None

    def _scored(self, score: Callable[..., Array], X: Table) -> np.ndarray:
        """The result of one of the scoring functions."""
        model, compile = self._fitted_model(), compile_option(self.compile, X)
        if self._matrix_function:
            function, training_rows = self._matrix_function
            X = call_matrix_function(function, X, training_rows)
        else:
            X = self._checked_X(X, reset=False)
            if not self._sparse and scipy.sparse.issparse(X):
                name = type(self).__name__
                raise ValueError(f"cannot use sparse input in {name!r} trained on dense data")
        return cast(np.ndarray, score(model, X, compile=compile))


def checked_weights(sample_weight: Vector | None, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.asarray(sample_weight)
    if given.size and given.dtype.kind in "biuf" and (given <= 0).all():
        raise ValueError(
            "sample_weight: Invalid input - all samples have zero or negative weights."
        )
    return cast(np.ndarray, Checks().weights(sample_weight, rows))
