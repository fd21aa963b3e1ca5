"""The public functions `gram` and `diag`: the whole Gram matrix, and its diagonal."""

import functools
import os
from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxsvm.backend import compiled, devices, failures
from jaxsvm.backend.arrays import bucket, by_rows, pad_rows, to_ambient, to_numpy
from jaxsvm.backend.engine import under_transform
from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.sharding import by_shards
from jaxsvm.backend.tiling import Tiling, fill_matrix, matrix_tiling
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import blocks
from jaxsvm.kernels.base import Kernel, is_built_in
from jaxsvm.kernels.blocks import Features
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.closures import without_closures
from jaxsvm.kernels.engines import choose_engine, compile_option
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.split_rows import AnyRows, rounded
from jaxsvm.kernels.tiles import ENTRY_ERROR, origin_of, tolerance_for, whole_gram
from jaxsvm.kernels.unwrapping import unwrap_both
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.status import Status
from jaxsvm.validation import (
    Checks,
    Matrix,
    Table,
    as_rows,
    feature_names,
    is_scipy,
    mean_row_length,
)

MAX_BYTES = 64 << 30
_SIDE = 840  # of a compiled tile; a power of two would be three times slower to transpose
_REPAYS_FROM = 2e8  # entries, on which compiled code saves as long as it takes to compile


@standard_promotion
def gram(kernel: Kernel, X: Table, Z: Table | None = None, *, compile: bool | None = None) -> Array:
    """The Gram matrix K[i, j] = kernel(X[i], Z[j]).

    Args:
        kernel: A kernel whose gamma, if it has one, is a number.
        X: Dense or sparse rows.
        Z: Rows of the same width. By default they are X, and outside a transform K is then exactly
            symmetric.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        A NumPy array in float64 or, under a transform, a JAX array in its precision. A matrix of
        more than 64 GiB, or more than the machine's memory, is refused.
    """
    compile, symmetric, checks = compile_option(compile, X), Z is None, Checks()
    kernel, X, Z = checked_arguments(kernel, X, Z, checks)
    advice = "fit_svc and decision_function never form it: give them the kernel and the rows."
    refuse_if_too_large(X.shape[0], Z.shape[0], advice)
    kernel, X, Z = unwrap_both(kernel, X, Z, checks)
    traced = under_transform(kernel, X, Z)
    entries, features = X.shape[0] * Z.shape[0], mean_row_length(X)
    X, Z = (SparseRows.from_scipy(rows) if is_scipy(rows) else rows for rows in (X, Z))
    if traced:
        X, Z = (blocks.for_transform(kernel, A) for A in (X, Z))
        kernel, X, Z = to_ambient((kernel, X, Z))
        return compiled.trace(_traced_gram, kernel, X, Z, checks.valid)
    products = entries * (features + devices.PRODUCTS_PER_ENTRY)
    if choose_engine(kernel, compile, entries >= _REPAYS_FROM, products) == "numpy":
        return _by_numpy(kernel, X, None if symmetric else Z)
    with devices.placed(entries, features):
        return _by_xla(kernel, X, None if symmetric else Z)


@standard_promotion
def diag(kernel: Kernel, X: Table) -> Array:
    """The diagonal of the Gram matrix, kernel(X[i], X[i]), without the matrix.

    Args:
        kernel: A kernel whose gamma, if it has one, is a number.
        X: Dense or sparse rows.

    Returns:
        A number for each row, in NumPy's float64 or, under a transform, in its precision.
    """
    checks = Checks()
    kernel, X, _ = checked_arguments(kernel, X, None, checks)
    kernel, X, _ = unwrap_both(kernel, X, X, checks)
    X = SparseRows.from_scipy(X) if is_scipy(X) else rounded(X)
    if under_transform(kernel, X):
        return compiled.trace(_traced_diagonal, *to_ambient((kernel, X)), checks.valid)
    X = X.astype(float)
    with np.errstate(all="ignore"):
        if is_built_in(kernel):
            return _finite(np.asarray(blocks.diagonal(to_numpy(kernel), X)))
        padded = pad_rows(X, bucket(len(X)))
        return _finite(np.array(compiled.run(blocks.diagonal, kernel, padded))[: len(X)])


def _traced_diagonal(kernel: Kernel, X: Rows, valid: Scalar) -> Array:
    return failures.contained(blocks.diagonal, jnp.logical_not(valid), kernel, X)


def checked_arguments(
    kernel: Kernel, X: Table, Z: Table | None, checks: Checks
) -> tuple[Kernel, Matrix, Matrix]:
    """Check and convert the kernel and the two sets of rows that a user gave. Z defaults to X."""
    x_names, z_names = feature_names(X), feature_names(Z)
    if x_names and z_names and x_names != z_names:
        raise ValueError(f"X has the columns {list(x_names)}, but Z has {list(z_names)}.")
    X = as_rows(X)
    Z = X if Z is None else as_rows(Z, "Z")
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features, but Z has {Z.shape[1]}.")
    check_parameters(kernel, X.shape[1], checks)
    if isinstance(kernel, Precomputed):
        raise TypeError("With Precomputed(), X is the Gram matrix already.")
    Checks().finite_rows(X)
    Checks().finite_rows(Z, "Z")
    return without_closures(kernel, X.shape[1]), X, Z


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


def _traced_gram(kernel: Kernel, X: AnyRows, Z: AnyRows, valid: Scalar) -> Array:
    def on_device(X: AnyRows, shared: tuple[Kernel, AnyRows, Array]) -> Array:
        kernel, Z, failed = shared
        function = functools.partial(whole_gram, tolerance=tolerance_for(jnp.ones(1)))
        return failures.contained(function, failed, kernel, X, Z)

    return by_shards(on_device, X, (kernel, Z, jnp.logical_not(valid)))


def _finite(block: np.ndarray) -> np.ndarray:
    if not np.isfinite(block).all():
        raise ValueError(Status.OVERFLOW.message)
    return block


@np.errstate(all="ignore")
def _by_numpy(kernel: Kernel, X: Rows, Z: Rows | None) -> np.ndarray:
    def block(left: Features, right: Features) -> np.ndarray:
        return _finite(cast(np.ndarray, blocks.block(kernel, left, right, ENTRY_ERROR)))

    kernel, other = to_numpy(kernel), X if Z is None else Z
    origin = origin_of(other, X)
    left, right = (
        None if rows is None else blocks.features(kernel, by_rows(rows).astype(float), origin)
        for rows in (X, Z)
    )
    tiles = matrix_tiling(other, len(X), len(other))
    return fill_matrix(block, left, right, tiles, float, exactly=True)


def _float64_gram(kernel: Kernel, X: Rows, Z: Rows) -> Array:
    return whole_gram(kernel, X.astype(float), Z.astype(float), ENTRY_ERROR)


def _by_xla(kernel: Kernel, X: Rows, Z: Rows | None) -> np.ndarray:
    """Threads share the tiles, since storing one keeps only one core busy."""
    height, width = (min(_SIDE, bucket(max(len(rows), 1))) for rows in (X, X if Z is None else Z))

    def block(left: Rows, right: Rows) -> np.ndarray:
        padded = pad_rows(left, height), pad_rows(right, width)
        values = np.asarray(compiled.run(_float64_gram, kernel, *padded))
        return _finite(values[: len(left), : len(right)])

    return fill_matrix(block, X, Z, Tiling(height, width, threads=True), float, exactly=True)
