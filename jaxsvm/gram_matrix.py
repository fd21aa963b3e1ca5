"""The whole Gram matrix, for those who want it."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm import blocks, devices, failures
from jaxsvm.arrays import bucket, pad_rows, to_ambient, under_transform
from jaxsvm.distances import Method, Tolerance
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.precision import float64
from jaxsvm.sparse import SparseRows
from jaxsvm.status import Status
from jaxsvm.threads import map_in_threads
from jaxsvm.tiles import ENTRY_ERROR, cancellation, tolerance_for, whole_gram
from jaxsvm.validation import Checks, as_rows, feature_names, is_scipy, mean_row_length

MAX_BYTES = 64 << 30
_SIDE = 840  # of a tile; a power of two would be three times slower to transpose


def gram(kernel: Kernel, X: Any, Z: Any = None) -> Any:
    """K[i, j] = kernel(X[i], Z[j]), where Z is X unless given.

    Concrete arrays give a NumPy array, computed in float64. A matrix of more than 64 GiB, or more
    than the machine's memory, is refused.
    """
    symmetric, x_names, z_names = Z is None, feature_names(X), feature_names(Z)
    if x_names and z_names and x_names != z_names:
        raise ValueError(f"X has the columns {list(x_names)}, but Z has {list(z_names)}.")
    X = as_rows(X)
    Z = X if symmetric else as_rows(Z, "Z")
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features, but Z has {Z.shape[1]}.")
    checks = Checks()
    checks.kernel(kernel, X.shape[1])
    if isinstance(kernel, Precomputed):
        raise TypeError("With Precomputed(), X is the Gram matrix already.")
    advice = "fit_svc and decision_function never form it: give them the kernel and the rows."
    refuse_if_too_large(X.shape[0], Z.shape[0], advice)
    Checks().finite_rows(X)
    Checks().finite_rows(Z, "Z")
    traced = under_transform(kernel, X, Z)
    entries, features = X.shape[0] * Z.shape[0], mean_row_length(X)
    X, Z = (SparseRows.from_scipy(rows) if is_scipy(rows) else rows for rows in (X, Z))
    if traced:
        kernel, X, Z = to_ambient((kernel, *(blocks.for_transform(kernel, A) for A in (X, Z))))
        function = functools.partial(whole_gram, tolerance=tolerance_for(jnp.ones(1)))
        return failures.contained(function, jnp.logical_not(checks.valid), kernel, X, Z)
    with devices.placed(entries, features):
        return _in_tiles(kernel, X, Z, symmetric)


def refuse_if_too_large(rows: int, columns: int, advice: str) -> None:
    """Raise MemoryError unless a float64 block of kernel values of this size can fit."""
    limit = MAX_BYTES
    if hasattr(os, "sysconf"):
        limit = min(limit, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if (size := 8 * rows * columns) > limit:
        raise MemoryError(
            f"A Gram matrix of {rows:,} × {columns:,} takes {size / 2**30:,.0f} GiB, "
            f"and the limit here is {limit / 2**30:.0f} GiB. {advice}"
        )


@functools.partial(jax.jit, donate_argnums=3, keep_unused=True)
def _block(kernel: Kernel, X: Any, Z: Any, spent: Any, tolerance: Tolerance) -> Any:
    """The result takes over the memory of `spent`: new memory would cost a third of the time."""
    return whole_gram(kernel, X.astype(float), Z.astype(float), tolerance)


def _in_tiles(kernel: Kernel, X: Any, Z: Any, symmetric: bool) -> np.ndarray:
    """Threads share the tiles, since storing one keeps only one core busy."""
    K = np.empty((len(X), len(Z)))
    tolerance = Method.PRODUCTS if cancellation(kernel, Z, X) <= ENTRY_ERROR else ENTRY_ERROR
    height, width = (min(_SIDE, bucket(max(len(rows), 1))) for rows in (X, Z))

    def store(i: int, j: int, block: np.ndarray) -> None:
        place = K[i : i + height, j : j + width]
        block = block[: place.shape[0], : place.shape[1]]
        if not np.isfinite(block).all():
            raise ValueError(Status.OVERFLOW.message)
        place[...] = (block + block.T) / 2 if symmetric and i == j else block
        if symmetric and i != j:
            K[j : j + width, i : i + height] = block.T

    def fill_band(i: int) -> None:
        with float64():
            rows = jax.device_put(pad_rows(X[i : i + height], height))
            block = np.zeros((height, width))
            for j in range(0, i + 1 if symmetric else len(Z), width):
                block = _block(kernel, rows, columns[j // width], block, tolerance)
                store(i, j, np.asarray(block))

    with float64():
        columns = [
            jax.device_put(pad_rows(Z[j : j + width], width)) for j in range(0, len(Z), width)
        ]
    map_in_threads(fill_band, range(0, len(X), height))
    return K
