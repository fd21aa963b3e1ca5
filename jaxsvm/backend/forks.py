"""A process that is forked after JAX has started lacks JAX's threads, and would wait for ever."""

import os
import sys
from pathlib import Path

_lacks_threads = False


def can_run_jax() -> bool:
    return not _lacks_threads


def require_jax() -> None:
    """Raise if JAX cannot run in this process."""
    if _lacks_threads:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX cannot run in it. Start workers "
            "with 'spawn', as in multiprocessing.get_context('spawn').Pool(), or use joblib. With "
            "a built-in kernel, compile=False works too."
        )


def _check_for_jax() -> None:
    """JAX refuses this setting once it has started, which is its only public sign of that."""
    global _lacks_threads
    config = getattr(sys.modules.get("jax"), "config", None)
    if config is None:
        return
    devices = config.jax_num_cpu_devices
    try:
        config.update("jax_num_cpu_devices", abs(devices) + 1)
    except RuntimeError:
        _lacks_threads = True
    else:  # the process has one thread, so nothing can have seen the change
        config.update("jax_num_cpu_devices", devices)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_check_for_jax)
# The fork may have come before this import. On Linux it shows in a process of only one thread.
if len(list(Path("/proc/self/task").glob("*"))) == 1:
    _check_for_jax()
