"""The kinds of SVM. Each is a short file, which builds the one QP and reads its solution."""

from jaxsvm.fit.formulations.base import Fitted, Formulation, WithCost, read
from jaxsvm.fit.formulations.classification import CSVC, NuSVC
from jaxsvm.fit.formulations.one_class import OneClass
from jaxsvm.fit.formulations.quantile import Quantile
from jaxsvm.fit.formulations.regression import SVR, NuSVR
from jaxsvm.fit.formulations.svdd import SVDD

__all__ = [
    "CSVC",
    "FORMULATIONS",
    "SVDD",
    "SVR",
    "Fitted",
    "Formulation",
    "NuSVC",
    "NuSVR",
    "OneClass",
    "Quantile",
    "WithCost",
    "read",
]

# Each task, with its default parameters.
FORMULATIONS: dict[str, Formulation] = {
    formulation.task: formulation
    for formulation in (
        CSVC(1.0),
        NuSVC(0.5),
        SVR(1.0, 0.1),
        NuSVR(1.0, 0.5),
        Quantile(1.0, 0.5),
        OneClass(0.5),
        SVDD(0.5),
    )
}
