"""Gram matrices, and their products with vectors, tile by tile in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import blocks
from jaxsvm.arrays import namespace, take
from jaxsvm.blocks import Features
from jaxsvm.distances import NARROW, Method, Tolerance, product_error
from jaxsvm.kernels import Kernel
from jaxsvm.sparse import SparseRows
from jaxsvm.split_rows import AnyRows, rounded

_ORIGIN_SAMPLE = 15
_TILE_ENTRIES = 1 << 18  # few enough to stay in cache, and enough to share among cores
_FEW_PAIRS = 1 << 17  # these take under a millisecond, so the time to compile matters more
# The most that cancellation may add to a kernel entry, and to a sum of them with coefficients.
ENTRY_ERROR, _SUM_ERROR = 1e-10, 1e-7
# Float32 cannot promise those. These are usual errors, which add up at random.
_FLOAT32_ENTRY_ERROR, _FLOAT32_SUM_ERROR = 8e-6, 3e-4


def origin_of(Z: Any, *others: Any) -> Any:
    """A point near Z's rows that outliers do not move. Sparse rows cannot shift."""
    if any(isinstance(rounded(rows), SparseRows) for rows in (Z, *others)) or len(Z) == 0:
        return None
    Z = rounded(Z)
    xp = namespace(Z)
    sample = Z[np.arange(_ORIGIN_SAMPLE) * len(Z) // _ORIGIN_SAMPLE]
    if xp is jnp:
        sample = lax.stop_gradient(sample)
    return xp.sort(sample, axis=0)[_ORIGIN_SAMPLE // 2]


def tolerance_for(coef: Any) -> Any:
    """The error allowed in each kernel entry of a sum with these coefficients, or each column."""
    xp = namespace(coef)
    coef = coef if xp is np else lax.stop_gradient(coef)
    if xp is jnp and coef.dtype == np.float32:
        size = jnp.sqrt((coef * coef).sum(0).max())
        return jnp.minimum(_FLOAT32_SUM_ERROR / size, _FLOAT32_ENTRY_ERROR)
    size = xp.abs(coef).sum(0).max()
    return _SUM_ERROR / xp.maximum(size, _SUM_ERROR / ENTRY_ERROR)


@np.errstate(all="ignore")
def cancellation(kernel: Kernel, Z: Any, *others: Any) -> float:
    """The least tolerance for which concrete rows Z are sure to need no differences."""
    if not blocks.has_approximation(kernel):
        return np.inf
    points = blocks.approximate_features(kernel, Z, origin_of(Z, *others), float)
    # A part of the rows has an origin of its own, which can be twice as far from one of them.
    return 4 * product_error(points, blocks.lipschitz(kernel))


def _unless_small(tolerance: Tolerance, X: AnyRows, columns: int, origin: Any) -> Tolerance:
    """Few narrow rows go by differences, which take no longer there and compile sooner."""
    small = origin is not None and X.shape[1] <= NARROW and len(X) * columns <= _FEW_PAIRS
    return Method.DIFFERENCES if small and not isinstance(tolerance, Method) else tolerance


def whole_gram(kernel: Kernel, X: Any, Z: Any, tolerance: Tolerance = 0.0) -> Array:
    """The kernel between all rows of X and of Z."""
    origin = origin_of(Z, X)
    left, right = (blocks.features(kernel, rows, origin) for rows in (X, Z))
    return blocks.block(kernel, left, right, _unless_small(tolerance, X, len(Z), origin))


def weighted_sum(block: Array, weights: Array) -> Array:
    """block @ weights, in the block's precision."""
    return jnp.matmul(block, weights.astype(block.dtype), precision=lax.Precision.HIGHEST)


def tile_shape(X: Any, columns: int, sparse: bool) -> tuple[int, int]:
    """How many rows of X, and how many of the columns, go in a tile."""
    # Each sparse product has a large fixed cost.
    height, entries = (8192, 8 * _TILE_ENTRIES) if sparse else (2048, _TILE_ENTRIES)
    height = min(len(X), height)
    return height, min(columns, 1 << (entries // height).bit_length() - 1, 1024)


def kernel_sums(
    kernel: Kernel,
    X: Any,
    right: Features,
    origin: Any,
    coef: Array,
    tile: tuple[int, int],
    counts: tuple[Any, Any] = (None, None),
    segments: tuple[Array, int] | None = None,
    approximate: bool = False,
) -> Array:
    """K(X, Z) @ coef, where `right` holds Z's features. Its derivatives use bounded memory too.

    Tiles that start at or past `counts` rows of X or of Z are skipped. `segments` sends each tile
    of Z to one of several sums, which then lie along the result's second axis. If
    `approximate`, `right` holds approximate features, and the caller bounds the error.
    """
    tolerance = _unless_small(tolerance_for(coef), X, len(coef), origin)
    height, width = tile
    zero = jnp.zeros(((segments[1],) if segments else ()) + (height, *coef.shape[1:]), coef.dtype)
    n_tiles = -(-len(coef) // width)
    padding = [(0, n_tiles * width - len(coef))] + [(0, 0)] * (coef.ndim - 1)
    weights = jnp.pad(coef, padding).reshape(n_tiles, width, *coef.shape[1:])

    def block(left: Features, right: Features) -> Array:
        if approximate:
            return blocks.approximate_block(kernel, left, right)
        return blocks.block(kernel, left, right, tolerance)

    def row_tile(rows: Callable[[], Any]) -> Array:
        if approximate:
            left = blocks.approximate_features(kernel, rows(), origin, right.norms.dtype)
        else:
            left = blocks.features(kernel, rows(), origin)

        def add_tile(total: Array, item: tuple) -> tuple[Array, None]:
            index, columns, weight = item
            part = _unless_past(
                index * width,
                counts[1],
                lambda: weighted_sum(block(left, columns()), weight).astype(coef.dtype),
                zero[0] if segments else zero,
            )
            return (total.at[segments[0][index]].add(part) if segments else total + part), None

        return _scan_tiles(add_tile, zero, right, len(coef), width, weights)[0]

    def add_rows(_: None, item: tuple) -> tuple[None, Array]:
        return None, _unless_past(item[0] * height, counts[0], lambda: row_tile(item[1]), zero)

    sums = _scan_tiles(add_rows, None, X, len(X), height, None)[1]
    sums = jnp.moveaxis(sums, 1, 2) if segments else sums
    return sums.reshape(-1, *sums.shape[2:])[: len(X)]


def map_tiles(function: Callable[[Any], Array], X: Any, height: int) -> Array:
    """`function(X)`, for a function that treats each row alone, `height` rows at a time."""
    if len(X) <= height:
        return function(X)
    parts = _scan_tiles(lambda _, item: (None, function(item[1]())), None, X, len(X), height, None)
    return parts[1].reshape(-1, *parts[1].shape[2:])[: len(X)]


def _scan_tiles(
    body: Callable[[Any, tuple], Any], carry: Any, rows: Any, count: int, size: int, extra: Any
) -> tuple[Any, Any]:
    """Scan `body(carry, (index, get_tile, extra))`, recomputing tiles in the backward pass."""
    n_tiles = -(-count // size)
    index = lax.iota(jnp.int32, n_tiles)
    is_sparse = lambda node: isinstance(node, SparseRows)  # noqa: E731
    if any(map(is_sparse, jax.tree.leaves(rows, is_sparse))):
        tiles = None
    else:
        # Slices of the scan, not gathers: the cotangent of a gather is as large as all the rows.
        def split(array: Array) -> Array:
            padding = [(0, n_tiles * size - count)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding, mode="edge").reshape(n_tiles, size, *array.shape[1:])

        tiles = jax.tree.map(split, rows)

    def step(carry: Any, item: tuple) -> Any:
        index, tile, extra = item
        places = index * size + lax.iota(jnp.int32, size)
        return body(carry, (index, lambda: take(rows, places) if tiles is None else tile, extra))

    return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, (index, tiles, extra))


def _unless_past(start: Array, count: Any, compute: Callable[[], Array], zero: Array) -> Array:
    return compute() if count is None else lax.cond(start < count, compute, lambda: zero)
