"""Data files and model files. Modules load on first use, since reading data needs no JAX."""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # editors see the modules that the docs name
    from jaxsvm.files import data as data
    from jaxsvm.files import dataset as dataset
    from jaxsvm.files import unseen as unseen
else:

    def __getattr__(name: str) -> ModuleType:
        if not name.isidentifier() or importlib.util.find_spec(f"{__name__}.{name}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
