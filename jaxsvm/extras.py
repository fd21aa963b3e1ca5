"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the `extra` that provides it."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise  # installed but broken: installing the extra again would not help
        raise ModuleNotFoundError(
            f'{package} is not installed; in a clone of jaxsvm, run: pip install ".[{extra}]"',
            name=package,
        ) from None
    return importlib.import_module(module)
