"""The library's one pool of threads. NumPy's loops and compiled code release the interpreter."""

import collections
import contextvars
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Beyond this, threads mostly wait for the interpreter. Sizes depend on it and not on the limits
# below, so that a result is the same in a joblib worker as outside.
MOST_WORKERS = min(os.cpu_count() or 1, 8)
_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # joblib sets these in its workers


def n_workers() -> int:
    """How many threads may work at once, the caller's included."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MOST_WORKERS
    limits = [int(text) for name in _LIMITS if (text := os.environ.get(name, "")).isdecimal()]
    return min(MOST_WORKERS, allowed, *filter(None, limits))


@functools.cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="jaxsvm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads


def map_in_threads(
    function: Callable[[_Item], _Result],
    items: Sequence[_Item],
    on_error: Callable[[], None] = lambda: None,
) -> list[_Result]:
    """`function` of each item. The caller works too, so calls may nest without deadlock.

    After an exception no more items begin, and `on_error` can tell those under way to stop.
    """
    if len(items) <= 1 or (workers := n_workers()) == 1:
        return list(map(function, items))
    waiting, results = collections.deque(range(len(items))), {}
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def work() -> None:
        while True:
            try:
                index = waiting.popleft()
            except IndexError:
                return
            results[index] = function(items[index])

    def help_out() -> None:
        try:
            with jax.default_device(device):  # JAX sets it for each thread
                work()
        except BaseException:
            waiting.clear()
            on_error()
            raise

    # The copy of the context carries NumPy's error settings.
    helpers = [
        _pool(workers - 1).submit(contextvars.copy_context().run, help_out)
        for _ in range(min(workers, len(items)) - 1)
    ]
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        waiting.clear()
        on_error()
        for helper in helpers:
            if not helper.cancel():
                helper.exception()
        raise
    return [results[index] for index in range(len(items))]
