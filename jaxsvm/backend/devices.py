"""Which device runs compiled work on concrete arrays."""

import contextlib

import jax

from jaxsvm.backend import forks

# Below this many multiplications a GPU's launches and its slower compiler outweigh its speed.
_LEAST_GPU_PRODUCTS = 1e10
PRODUCTS_PER_ENTRY = 30  # what a kernel entry costs besides its inner product


def has_accelerator() -> bool:
    """Whether JAX has more than a CPU. Asking starts JAX, so ask only about large work."""
    return forks.can_run_jax() and jax.default_backend() != "cpu"


def placed(entries: float, features: float) -> contextlib.AbstractContextManager:
    """A context that keeps a few kernel entries on the CPU, unless the user has chosen a device."""
    forks.require_jax()
    is_small = entries * (features + PRODUCTS_PER_ENTRY) < _LEAST_GPU_PRODUCTS
    if is_small and has_accelerator() and jax.config.jax_default_device is None:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()
