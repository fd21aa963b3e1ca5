"""Support vector machines as pure JAX functions.

Names load on first use, so that the command line can answer `--help` without importing JAX.
"""

import importlib
from typing import Any

from jaxsvm import forks as forks  # it must be watching before the program forks

__version__ = "0.1.0"

_MODULES = {
    "files.archive": ("ModelFileError",),
    "files.libsvm_model": ("export_libsvm", "import_libsvm"),
    "files.model_file": ("save", "load"),
    "explain": ("influence", "nearest_across", "saliency"),
    "fit": ("fit_svc", "fit_nu_svc", "fit_svr", "fit_nu_svr", "fit_one_class"),
    "gram_matrix": ("gram",),
    "model": ("Model",),
    "nystroem": ("fit_nystroem",),
    "scoring": ("binary_scores", "decision_function", "predict", "predict_proba"),
    "selection": ("GridScores", "grid_search"),
    "status": ("ConvergenceWarning", "FitInfo", "FitInterrupted", "Status"),
    "tuning": ("Tuned", "tune"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
_SUBMODULES = ("files", "kernels", "plots", "sklearn", "testing")
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxsvm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxsvm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
