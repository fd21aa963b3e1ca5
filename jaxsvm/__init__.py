"""Support vector machines as pure JAX functions.

Names load on first use, so that the command line can answer `--help` without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING

from jaxsvm.backend import forks as forks  # it must be watching before the program forks

__version__ = "0.2.0"

_MODULES = {
    "files.archive": ("ModelFileError",),
    "files.libsvm_model": ("export_libsvm", "import_libsvm"),
    "files.onnx": ("export_onnx",),
    "files.model_file": ("save", "load"),
    "explain": ("influence", "nearest_across", "saliency"),
    "fit": (
        "fit_svc",
        "fit_nu_svc",
        "fit_svr",
        "fit_nu_svr",
        "fit_one_class",
        "fit_svdd",
        "fit_quantile",
        "plan_fit",
    ),
    "kernels.gram_matrix": ("diag", "gram"),
    "model": ("Model",),
    "fit.nystroem": ("fit_nystroem",),
    "model.scoring": ("binary_scores", "decision_function", "matvec", "predict", "predict_proba"),
    "selection": ("GridScores", "grid_search"),
    "solver.plan": ("Plan",),
    "status": ("ConvergenceWarning", "FitInfo", "FitInterrupted", "Status"),
    "selection.tuning": ("Tuned", "tune"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
_SUBMODULES = ("files", "kernels", "plots", "sklearn", "testing")

# Editors and type checkers read the first branch, so they see each signature and no other name.
if TYPE_CHECKING:
    from jaxsvm import files as files
    from jaxsvm import kernels as kernels
    from jaxsvm import plots as plots
    from jaxsvm import sklearn as sklearn
    from jaxsvm import testing as testing
    from jaxsvm.explain import influence as influence
    from jaxsvm.explain import nearest_across as nearest_across
    from jaxsvm.explain import saliency as saliency
    from jaxsvm.files.archive import ModelFileError as ModelFileError
    from jaxsvm.files.libsvm_model import export_libsvm as export_libsvm
    from jaxsvm.files.libsvm_model import import_libsvm as import_libsvm
    from jaxsvm.files.model_file import load as load
    from jaxsvm.files.model_file import save as save
    from jaxsvm.files.onnx import export_onnx as export_onnx
    from jaxsvm.fit import fit_nu_svc as fit_nu_svc
    from jaxsvm.fit import fit_nu_svr as fit_nu_svr
    from jaxsvm.fit import fit_one_class as fit_one_class
    from jaxsvm.fit import fit_quantile as fit_quantile
    from jaxsvm.fit import fit_svc as fit_svc
    from jaxsvm.fit import fit_svdd as fit_svdd
    from jaxsvm.fit import fit_svr as fit_svr
    from jaxsvm.fit import plan_fit as plan_fit
    from jaxsvm.fit.nystroem import fit_nystroem as fit_nystroem
    from jaxsvm.kernels.gram_matrix import diag as diag
    from jaxsvm.kernels.gram_matrix import gram as gram
    from jaxsvm.model import Model as Model
    from jaxsvm.model.scoring import binary_scores as binary_scores
    from jaxsvm.model.scoring import decision_function as decision_function
    from jaxsvm.model.scoring import matvec as matvec
    from jaxsvm.model.scoring import predict as predict
    from jaxsvm.model.scoring import predict_proba as predict_proba
    from jaxsvm.selection import GridScores as GridScores
    from jaxsvm.selection import grid_search as grid_search
    from jaxsvm.selection.tuning import Tuned as Tuned
    from jaxsvm.selection.tuning import tune as tune
    from jaxsvm.solver.plan import Plan as Plan
    from jaxsvm.status import ConvergenceWarning as ConvergenceWarning
    from jaxsvm.status import FitInfo as FitInfo
    from jaxsvm.status import FitInterrupted as FitInterrupted
    from jaxsvm.status import Status as Status
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"jaxsvm.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"jaxsvm.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, *_SUBMODULES]
