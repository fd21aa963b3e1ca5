"""Gram matrices, and their products with vectors, tile by tile in bounded memory."""

import numpy as np

from jaxsvm.backend import tiling
from jaxsvm.backend.arrays import absolute
from jaxsvm.backend.engine import namespace, stop_gradient
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.sparse_rows import is_sparse
from jaxsvm.backend.tiling import Tiling
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import blocks
from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.blocks import Features
from jaxsvm.kernels.distances import Method, Tolerance
from jaxsvm.kernels.split_rows import AnyRows, rounded

_ORIGIN_SAMPLE = 15  # rows, whose median is near enough to that of all
_TILE_ENTRIES = 1 << 18  # few enough to stay in cache, and enough for XLA to share among cores
_FEW_PAIRS = 150_000  # these take under a millisecond, so the time to compile matters more
# The most that cancellation may add to a kernel entry, and to a sum of them with coefficients.
ENTRY_ERROR, _SUM_ERROR = 1e-10, 1e-7
# Float32 cannot promise those. These are usual errors, which add up at random.
_FLOAT32_ENTRY_ERROR, _FLOAT32_SUM_ERROR = 8e-6, 3e-4


def origin_of(Z: AnyRows, *others: AnyRows) -> Array | None:
    """A point near Z's rows that outliers do not move. Sparse rows cannot shift."""
    if any(is_sparse(rounded(rows)) for rows in (Z, *others)) or len(Z) == 0:
        return None
    sample = stop_gradient(rounded(Z)[np.arange(_ORIGIN_SAMPLE) * len(Z) // _ORIGIN_SAMPLE])
    return namespace(sample).sort(sample, axis=0)[_ORIGIN_SAMPLE // 2]


def tolerance_for(coef: Array) -> Scalar:
    """The error allowed in each kernel entry of a sum with these coefficients, or each column."""
    xp, coef = namespace(coef), stop_gradient(coef)
    if coef.dtype == np.float32:
        size = xp.sqrt((coef * coef).sum(0).max())
        return xp.minimum(_FLOAT32_SUM_ERROR / size, _FLOAT32_ENTRY_ERROR)
    return _SUM_ERROR / xp.maximum(absolute(coef).sum(0).max(), _SUM_ERROR / ENTRY_ERROR)


def unless_small(
    tolerance: Tolerance, X: AnyRows, rows: int, columns: int, origin: Array | None
) -> Tolerance:
    """Few narrow rows go by differences, which take no longer there and compile sooner."""
    small = origin is not None and tiling.cheap_differences(X) and rows * columns <= _FEW_PAIRS
    return Method.DIFFERENCES if small and not isinstance(tolerance, Method) else tolerance


def whole_gram(kernel: Kernel, X: AnyRows, Z: AnyRows, tolerance: Tolerance = 0.0) -> Array:
    """The kernel between all rows of X and of Z, as one block."""
    origin = origin_of(Z, X)
    left, right = (blocks.features(kernel, rows, origin, tolerance) for rows in (X, Z))
    return blocks.block(kernel, left, right, unless_small(tolerance, X, len(X), len(Z), origin))


def weighted_sum(block: Array, weights: Array) -> Array:
    """block @ weights, in the block's precision."""
    return matmul(block, weights.astype(block.dtype, copy=False))


def tile_shape(rows: int, columns: int, sparse: bool) -> Tiling:
    """A tile that suits compiled code."""
    # Each sparse product has a large fixed cost.
    height, entries = (8192, 8 * _TILE_ENTRIES) if sparse else (2048, _TILE_ENTRIES)
    height = min(rows, height)
    return Tiling(height, min(columns, 1 << (entries // height).bit_length() - 1, 1024))


def tile_product(
    kernel: Kernel,
    left: Features,
    height: int,
    columns: Features,
    coef: Array,
    tolerance: Tolerance,
    width: int,
    count: Scalar | None = None,
    segments: tuple[Array, int] | None = None,
) -> Array:
    """K(left, columns) @ coef for one tile of `height` rows, `width` columns at a time.

    This is the product behind the solver and scoring. Its derivatives use bounded memory too. Only
    the first `count` columns are needed. `segments` sends each tile of columns to one of several
    sums, which then lie along the result's second axis.
    """

    def term(right: Features, weights: Array) -> Array:
        return weighted_sum(blocks.block(kernel, left, right, tolerance), weights)

    xp, shape = namespace(left, coef, kernel), (height, *coef.shape[1:])
    if segments is None:
        return tiling.sum_tiles(term, columns, coef, width, xp.zeros(shape, coef.dtype), count)
    zero = xp.zeros((segments[1], *shape), coef.dtype)
    return tiling.sum_tiles(term, columns, coef, width, zero, count, segments[0]).swapaxes(0, 1)


def kernel_product(
    kernel: Kernel,
    X: AnyRows,
    Z: AnyRows,
    coef: Array,
    allowed: Scalar,
    tiles: Tiling,
    counts: tuple[Scalar, Scalar] | None = None,
) -> Array:
    """K(X, Z) @ coef, for which only the first `counts` rows of X and of Z are needed."""
    origin, (rows, count) = origin_of(Z, X), counts or (None, None)
    columns = blocks.features(kernel, Z, origin)
    shape = (len(X), len(coef)) if counts is None else tiles[:2]  # the caller expects few tiles
    tolerance = unless_small(allowed, X, *shape, origin)

    def of_tile(tile: AnyRows) -> Array:
        left = blocks.features(kernel, tile, origin)
        return tile_product(kernel, left, len(tile), columns, coef, tolerance, tiles.width, count)

    zero = namespace(coef).zeros(coef.shape[1:], coef.dtype)
    return tiling.map_tiles(of_tile, X, tiles, None if rows is None else (0, rows), zero)
