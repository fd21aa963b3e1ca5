"""Which engine computes kernel values on concrete rows."""

import jax

from jaxsvm.backend import devices, forks
from jaxsvm.backend.types import Engine
from jaxsvm.kernels.base import Kernel, is_built_in

# Work of this many multiplications takes NumPy about four seconds, in which a GPU has compiled.
_GPU_REPAYS_FROM = 3e11


def choose_engine(
    kernel: Kernel, compile: bool | None, repays: bool, products: float, needs_jax: bool = False
) -> Engine:
    """NumPy, unless only JAX can do the work, the caller chooses, or compiling saves time.

    `repays` says whether it would on a CPU, and `products` counts the work's multiplications.
    """
    if needs_jax or not is_built_in(kernel):
        return "xla"
    if compile is None:
        on_gpu = products >= _GPU_REPAYS_FROM and devices.has_accelerator()
        compile = (repays or on_gpu) and forks.can_run_jax()
    return "xla" if compile else "numpy"


def compile_option(compile: bool | None, X: object) -> bool | None:
    """The checked option. By default, rows that are a JAX array stay in JAX."""
    if compile is None:
        return True if isinstance(X, jax.Array) and forks.can_run_jax() else None
    if compile not in (True, False):
        raise ValueError(f"compile must be True, False or None, but is {compile!r}.")
    return bool(compile)
