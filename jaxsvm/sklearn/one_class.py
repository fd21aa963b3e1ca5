"""OneClassSVM and SVDD."""

from typing import Self

import numpy as np
from sklearn.base import OutlierMixin

from jaxsvm.fit import formulations
from jaxsvm.kernels.base import Parameter
from jaxsvm.model import Model, scoring
from jaxsvm.sklearn.attributes import fitted_attribute
from jaxsvm.sklearn.base import DEFAULT_CACHE_SIZE, BaseSVM
from jaxsvm.sklearn.kernel_parameter import KernelParameter
from jaxsvm.validation import Table, Vector


class OneClassSVM(OutlierMixin, BaseSVM):
    """Outlier detection: a region that leaves out at most a fraction nu of the rows.

    The parameters and attributes are those of `sklearn.svm.OneClassSVM`, apart from these.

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

    def fit(self, X: Table, y: Vector | None = None, sample_weight: Vector | None = None) -> Self:
        """Fit a region that leaves out at most a fraction nu of the rows. y is ignored."""
        return super().fit(X, y, sample_weight)

    def decision_function(self, X: Table) -> np.ndarray:
        """The score, which is negative for outliers."""
        return self._scored(scoring.decision_function, X)

    def score_samples(self, X: Table) -> np.ndarray:
        """The score without its intercept."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Table) -> np.ndarray:
        """1 for inliers and -1 for outliers."""
        return self._scored(scoring.predict, X)

    @fitted_attribute
    def offset_(self, model: Model) -> np.ndarray:
        """`score_samples` less `decision_function`."""
        return -self.intercept_

    def _checked_y(self, y: Vector) -> None:
        return None

    def _formulation(self) -> formulations.Formulation:
        return formulations.OneClass(self.nu)


class SVDD(OneClassSVM):
    """Outlier detection by the smallest sphere that leaves out at most a fraction nu of the rows.

    `decision_function` is R² less the squared distance from the centre, in the kernel's feature
    space. The parameters and attributes are those of `OneClassSVM`, except that the kernel cannot
    be "precomputed" or a function of two matrices. With the linear kernel, `coef_` is twice the
    centre.
    """

    def _formulation(self) -> formulations.Formulation:
        return formulations.SVDD(self.nu)
