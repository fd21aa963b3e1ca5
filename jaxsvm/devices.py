"""Which device runs work on concrete arrays, and how it is compiled there."""

import contextlib
from collections.abc import Callable

import jax

from jaxsvm import forks

# Below this many multiplications a GPU's launches and its slower compiler outweigh its speed.
_LEAST_GPU_PRODUCTS = 1e10
_PRODUCTS_PER_ENTRY = 30  # what a kernel entry costs besides its inner product
# XLA would time many versions of each float32 product. That takes ten seconds for wide rows, and
# lets the clock choose how the result is rounded.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def jit(function: Callable, donate: tuple[int, ...] = ()) -> Callable:
    """`jax.jit`, for a function that is never called under another transform."""
    options = _GPU_OPTIONS if jax.default_backend() == "gpu" else None
    return jax.jit(function, donate_argnums=donate, compiler_options=options)


def placed(entries: float, features: float) -> contextlib.AbstractContextManager:
    """A context that keeps a few kernel entries on the CPU, unless the user has chosen a device."""
    forks.require_jax()
    is_small = entries * (features + _PRODUCTS_PER_ENTRY) < _LEAST_GPU_PRODUCTS
    if is_small and jax.default_backend() != "cpu" and jax.config.jax_default_device is None:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()
