"""SVR, NuSVR and QuantileSVR."""

import numpy as np
from sklearn.base import RegressorMixin

from jaxsvm.fit import formulations
from jaxsvm.kernels.base import Parameter
from jaxsvm.model import scoring
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM
from jaxsvm.sklearn.kernel_parameter import KernelParameter
from jaxsvm.validation import Table


class BaseRegressor(RegressorMixin, BaseSVM):
    """What the regressors share."""

    def predict(self, X: Table) -> np.ndarray:
        """The regression's value at each row."""
        return self._scored(scoring.predict, X)


class SVR(BaseRegressor):
    """Support vector regression.

    The parameters and attributes are those of `sklearn.svm.SVR`, apart from these.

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
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        gamma: Parameter = "scale",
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
    """Regression with at most a fraction nu of the rows outside the tube.

    The parameters and attributes are those of `sklearn.svm.NuSVR`, apart from these.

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
        C: float = 1.0,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        gamma: Parameter = "scale",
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


class QuantileSVR(BaseRegressor):
    """Regression of a quantile of y, by the pinball loss.

    The other parameters and the attributes are those of `SVR`.

    Args:
        quantile: The share of the targets that lie below the fit, between 0 and 1.
    """

    def __init__(
        self,
        *,
        kernel: KernelParameter = "rbf",
        degree: int = 3,
        gamma: Parameter = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        quantile: float = 0.5,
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
        self.quantile = quantile
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.compile = compile

    def _formulation(self) -> formulations.Formulation:
        return formulations.Quantile(self.C, self.quantile)
