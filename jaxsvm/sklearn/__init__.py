"""Estimators that stand in for those of `sklearn.svm`. docs/scikit-learn.md lists what differs."""

from jaxsvm.extras import require

require("sklearn", "sklearn")

from jaxsvm.sklearn.classifiers import SVC, NuSVC  # noqa: E402
from jaxsvm.sklearn.cv import SVCCV, SVRCV  # noqa: E402
from jaxsvm.sklearn.linear import LinearSVC, LinearSVR  # noqa: E402
from jaxsvm.sklearn.one_class import SVDD, OneClassSVM  # noqa: E402
from jaxsvm.sklearn.regressors import SVR, NuSVR, QuantileSVR  # noqa: E402

__all__ = [
    "SVC",
    "SVCCV",
    "SVDD",
    "SVR",
    "SVRCV",
    "LinearSVC",
    "LinearSVR",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "QuantileSVR",
]
