"""SVR and NuSVR."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from jaxsvm.fit import formulations
from jaxsvm.model import scoring
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM


class BaseRegressor(RegressorMixin, BaseSVM):
    """What SVR and NuSVR share."""

    def predict(self, X: Any) -> np.ndarray:
        """The regression's value at each row."""
        return self._scored(scoring.predict, X)


class SVR(BaseRegressor):
    """Support vector regression, with the parameters and attributes of `sklearn.svm.SVR`.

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
        C: float = 1.0,
        epsilon: float = 0.1,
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
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.compile = compile

    def _formulation(self) -> formulations.Formulation:
        return formulations.SVR(self.C, self.epsilon)


class NuSVR(BaseRegressor):
    """`SVR` with at most a fraction nu of the rows outside the tube, as `sklearn.svm.NuSVR`."""

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = DEFAULT_CACHE_SIZE,
        verbose: bool | int = False,
        max_iter: int = -1,
        warm_start: bool = False,
        compile: bool | None = None,
    ) -> None:
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.compile = compile

    def _formulation(self) -> formulations.Formulation:
        return formulations.NuSVR(self.C, self.nu)
