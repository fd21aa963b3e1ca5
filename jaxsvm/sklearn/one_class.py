"""OneClassSVM."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from jaxsvm.fit import formulations
from jaxsvm.model import Model, scoring
from jaxsvm.sklearn.attributes import fitted_attribute
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM


class OneClassSVM(OutlierMixin, BaseSVM):
    """Outlier detection, with the parameters and attributes of `sklearn.svm.OneClassSVM`.

    `kernel` may also be one of `jaxsvm.kernels`. With `warm_start`, a fit starts from the last one.
    `compile` is True for XLA and False for NumPy. After a fit, `model_` is the `jaxsvm.Model`.
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = DEFAULT_CACHE_SIZE,
        verbose: bool | int = False,
        max_iter: int = -1,
        warm_start: bool = False,
        compile: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.nu = nu
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.compile = compile

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit a region that leaves out at most a fraction nu of the rows. y is ignored."""
        return super().fit(X, y, sample_weight)

    def decision_function(self, X: Any) -> np.ndarray:
        """The score, which is negative for outliers."""
        return self._scored(scoring.decision_function, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The score without its intercept."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """1 for inliers and -1 for outliers."""
        return self._scored(scoring.predict, X)

    @fitted_attribute
    def offset_(self, model: Model) -> Any:
        """`score_samples` less `decision_function`."""
        return -self.intercept_

    def _checked_y(self, y: Any) -> None:
        return None

    def _formulation(self) -> formulations.Formulation:
        return formulations.OneClass(self.nu)
