"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it.

    Args:
        module: The module's full name.
        extra: The extra of this package that provides it.

    Returns:
        The module.
    """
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
