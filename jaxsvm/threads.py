"""Threads for independent problems and batches. Compiled code runs without the interpreter lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

_MOST_WORKERS = 8


def n_workers() -> int:
    return min(os.cpu_count() or 1, _MOST_WORKERS)


class Workers(ThreadPoolExecutor):
    """A pool whose tasks use the caller's default device, which JAX sets for each thread."""

    def __init__(self) -> None:
        super().__init__(n_workers())

    def submit(self, function: Callable, /, *args: Any, **keywords: Any) -> Future:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]

        def task() -> Any:
            with jax.default_device(device):
                return function(*args, **keywords)

        return super().submit(task)


def map_in_threads(function: Callable, items: Sequence) -> list:
    if len(items) <= 1:
        return list(map(function, items))
    with Workers() as pool:
        return list(pool.map(function, items))
