"""Which device runs compiled work on concrete arrays."""

import contextlib

import jax

from jaxsvm.backend import forks

# Below this many multiplications a GPU's launches and its slower compiler outweigh its speed.
_LEAST_GPU_PRODUCTS = 1e10
PRODUCTS_PER_ENTRY = 30  # what a kernel entry costs besides its inner product
# An accelerator has no cache for a tile to stay in, and a cost for each launch.
ACCELERATOR_TILE_SCALE = 4
_LACKS_FLOAT64 = ("tpu", "metal")


def platform() -> str:
    """That of the device on which JAX would run work now. Asking starts JAX."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(chosen, "platform", chosen or jax.default_backend()).lower()


def has_accelerator() -> bool:
    """Whether JAX would use one that has float64. Ask only about large work, as this starts JAX."""
    return forks.can_run_jax() and platform() not in ("cpu", *_LACKS_FLOAT64)


def require_float64() -> None:
    """Raise if a transform would run on a device that the solver cannot use."""
    if (name := platform()) in _LACKS_FLOAT64:
        raise RuntimeError(
            f"The solver needs float64, which a {name} device lacks. Fit on concrete arrays, which "
            "uses the CPU, or run the transform inside jax.default_device(jax.devices('cpu')[0])."
        )


def leaves_host(entries: float, features: float) -> bool:
    """Whether compiled work on so many kernel entries goes to an accelerator."""
    is_chosen = jax.config.jax_default_device is not None  # type: ignore[attr-defined]
    is_large = entries * (features + PRODUCTS_PER_ENTRY) >= _LEAST_GPU_PRODUCTS
    return (is_large or is_chosen) and has_accelerator()


def placed(entries: float, features: float) -> contextlib.AbstractContextManager:
    """A context that keeps compiled work on the CPU, unless it `leaves_host`."""
    forks.require_jax()
    return contextlib.nullcontext() if leaves_host(entries, features) else on_host()


def on_host() -> contextlib.AbstractContextManager:
    if platform() != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()
