"""Loops over tiles: pieces of a matrix of kernel values that are small enough to stay in cache.

Compiled code scans tiles of one size, and recomputes them in reverse mode. NumPy shares tiles of
any size among threads. Neither the sizes nor the order of a sum depend on the number of threads.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.arrays import add_entries, aligned_empty, map_rows, take
from jaxsvm.backend.engine import fori_loop, is_traced, map_members, member, unstack
from jaxsvm.backend.linalg import NARROW
from jaxsvm.backend.sharding import varying_like
from jaxsvm.backend.sparse_rows import is_sparse
from jaxsvm.backend.threads import map_in_threads
from jaxsvm.backend.types import Array, Scalar, Tree

_ENTRIES = 1 << 18  # of a NumPy tile: it fits a core's cache, and outlasts its calls twenty times
# A narrow tile has up to 256 columns, and no more numbers in them than leaves `matmul` pieces of 64
# rows: those are a fifth quicker than pieces of 16.
_WIDTH, _WIDTH_NUMBERS = 256, 8000
_LARGE_ENTRIES, _LARGE_WIDTH = 1 << 20, 512  # wide and sparse products have a cost for each row
_LEAST_SHARED = 1 << 16  # entries that take as long as waking a thread
_SHARES = 16  # of a long sum, which are held until they can be added in a fixed order


class Tiling(NamedTuple):
    """The rows and columns of a tile, and whether the pool shares the tiles."""

    height: int
    width: int
    threads: bool = False


def tiling(X: Tree, rows: Scalar, columns: Scalar, compiled: Tiling, traced: bool) -> Tiling:
    """`compiled` for traced work, and otherwise what suits NumPy for rows like those of X."""
    if traced:
        return compiled
    rows, columns = max(int(rows), 1), max(int(columns), 1)
    if rows * columns <= _LEAST_SHARED:
        return Tiling(rows, columns)
    wide = is_wide(X)
    entries, width = _ENTRIES, min(_WIDTH, max(64, _WIDTH_NUMBERS // (X.shape[-1] + 2)))
    if wide or is_sparse(X):
        entries, width = _LARGE_ENTRIES, _LARGE_WIDTH
    width = _even_part(columns, max(width, _LEAST_SHARED // rows))
    if wide or rows * columns < 2 * _LEAST_SHARED:
        return Tiling(entries // width or 1, width)
    height = _even_part(rows, min(entries // width, -(-rows // 2)), multiple=2)
    return Tiling(-(-height // 64) * 64, width, threads=True)  # `matmul` then has no odd rows


def is_wide(X: Tree) -> bool:
    """Whether products of these rows do better on BLAS's own threads than on the pool."""
    return X is not None and not is_sparse(X) and X.shape[-1] + 2 > NARROW


def _even_part(count: int, most: int, multiple: int = 1) -> int:
    parts = -(-count // (max(most, 1) * multiple)) * multiple
    return -(-count // parts)


def cheap_differences(X: Tree) -> bool:
    """Whether these dense rows are so narrow that differences take no longer than products."""
    return X.shape[-1] <= (16 if is_traced(X) else 1)  # only XLA fuses the features' passes


def map_tiles(
    function: Callable[[Tree], Array],
    rows: Tree,
    tiles: Tiling,
    span: tuple[Scalar, Scalar] | None = None,
    zero: Array | None = None,
) -> Array:
    """`function(rows)`, for a function that treats each row alone.

    If `span` is given, only those rows matter. Others may get `zero`, the result for one row.
    """
    count, height = _length(rows), tiles.height
    if span is None and count <= height:
        return function(rows)
    if not is_traced(rows, zero):
        start: int
        stop: int
        start, stop = span or (0, count)  # type: ignore[assignment]
        pieces = [slice(at, min(at + height, stop)) for at in range(start, stop, height)]
        parts = _map(lambda piece: function(_cut(rows, piece)), pieces, tiles.threads)
        if span is not None:
            assert zero is not None
            before, after = (np.zeros((k, *zero.shape), zero.dtype) for k in (start, count - stop))
            parts = [before, *parts, after]
        return map_rows(lambda *leaves: np.concatenate(leaves), *parts)

    def visit(_: None, index: Array, tile: Callable[[], Tree]) -> tuple[None, Array]:
        if span is None:
            return None, function(tile())
        assert zero is not None
        needed = (span[0] < (index + 1) * height) & (index * height < span[1])
        skipped = varying_like(jnp.broadcast_to(zero, (height, *zero.shape)), rows)
        return None, lax.cond(needed, lambda: function(tile()), lambda: skipped)

    parts = _scan(visit, None, rows, height)[1]
    return parts.reshape(-1, *parts.shape[2:])[:count]


def add_to_rows(
    totals: Array,
    function: Callable[[Array], Array],
    order: Array,
    span: tuple[Scalar, Scalar],
    tiles: Tiling,
) -> Array:
    """A copy of `totals` with `function(rows)` added at the distinct rows order[start:stop]."""
    (start, stop), height = span, tiles.height
    if not is_traced(totals):
        totals, rows = totals.copy(), order[start:stop]
        if len(rows):
            totals[rows] += map_tiles(function, rows, tiles)
        return totals

    def add(tile: Array, totals: Array) -> Array:
        places = start + tile * height + lax.iota(jnp.int32, height)
        rows = take(order, places)
        return add_entries(totals, jnp.where(places < stop, rows, len(totals)), function(rows))

    return fori_loop(jnp.int32(0), jnp.int32(-(-(stop - start) // height)), add, totals)


def sum_over(
    function: Callable[[Array], Array], count: Scalar, tiles: Tiling, zero: Array
) -> Array:
    """The sum of `function(places)` over tiles that cover the places below `count`, or `zero`."""
    if not is_traced(count, zero):
        starts, stop = range(0, count, tiles.width), int(count)  # type: ignore[arg-type]

        def of_share(share: int) -> Array:
            own = starts[share::_SHARES]
            return sum((function(np.arange(at, min(at + tiles.width, stop))) for at in own), zero)

        return sum(_map(of_share, range(min(_SHARES, len(starts))), tiles.threads), zero)

    def add(tile: Array, total: Array) -> Array:
        return total + function(tile * tiles.width + lax.iota(jnp.int32, tiles.width))

    return fori_loop(jnp.int32(0), -(-count // tiles.width), add, zero)


def sum_tiles(
    function: Callable[[Tree, Array], Array],
    columns: Tree,
    weights: Array,
    width: int,
    total: Array,
    count: Scalar | None = None,
    segments: Array | None = None,
) -> Array:
    """Add `function(columns, weights)` of each tile to `total`, whose memory this takes over.

    Weights past `count` must be 0. `segments` gives each tile its own index into `total`.
    """
    if not is_traced(columns, weights, total):
        stop = len(weights) if count is None else int(count)
        for index, start in enumerate(range(0, stop, width)):
            piece = slice(start, min(start + width, stop))
            whole = start == 0 and width >= stop == len(weights)
            part = function(columns if whole else _cut(columns, piece), weights[piece])
            own = total if segments is None else total[segments[index]]
            own += part
        return total

    padding = [(0, -len(weights) % width)] + [(0, 0)] * (weights.ndim - 1)
    by_tile = jnp.pad(weights, padding).reshape(-1, width, *weights.shape[1:])
    zero = jnp.zeros(total.shape if segments is None else total.shape[1:], total.dtype)
    total, zero = varying_like((total, zero), columns, weights)

    def add(
        total: jax.Array, index: Array, tile: Callable[[], Tree], own: Array
    ) -> tuple[Array, None]:
        def compute() -> Array:
            return function(tile(), own).astype(total.dtype)

        part = (
            compute() if count is None else lax.cond(index * width < count, compute, lambda: zero)
        )
        return total + part if segments is None else total.at[segments[index]].add(part), None

    return _scan(add, total, columns, width, by_tile)[0]


def _scan(
    body: Callable[..., tuple[Tree, Tree]], carry: Tree, rows: Tree, size: int, *extra: Array
) -> tuple[Tree, Tree]:
    """Scan `body(carry, index, get_tile, *extra)`. The last tile is padded with the last row."""
    count = _length(rows)
    n_tiles = -(-count // size)

    # Slices of the scan, not gathers: the cotangent of a gather is as large as all the rows.
    def split(array: Array) -> Array:
        padding = [(0, n_tiles * size - count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode="edge").reshape(n_tiles, size, *array.shape[1:])

    def step(carry: Tree, item: tuple) -> tuple[Tree, Tree]:
        index, tile, extra = item
        places = index * size + lax.iota(jnp.int32, size)
        return body(carry, index, lambda: take(rows, places) if tile is None else tile, *extra)

    has_sparse = any(map(is_sparse, jax.tree.leaves(rows, is_sparse)))
    items = lax.iota(jnp.int32, n_tiles), None if has_sparse else jax.tree.map(split, rows), extra
    return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, items)


def by_row_tiles(function: Callable[[Tree], Tree], X: Tree) -> Tree:
    """`function(X)` for passes over each row alone, whose NumPy temporaries then stay in cache."""
    if is_traced(X) or is_sparse(X) or math.prod(X.shape) <= _ENTRIES:
        return function(X)
    return map_tiles(function, X, Tiling(_ENTRIES // 4 // X.shape[1] + 1, 0, threads=True))


def map_batch(
    function: Callable[[Tree], Array], batch: Tree, entries: int, X: Tree = None
) -> Array:
    """`function` of each member of a batch, where each computes about `entries` kernel values.

    The function must accept a batch too, unless the rows X are sparse: NumPy gives it a tile's
    worth of members at a time.
    """
    count = _length(batch)
    if is_traced(batch) or count == 1:
        return map_members(function, batch)
    if is_sparse(X) or entries > _ENTRIES // 2:
        return _gathered(function, unstack(batch), range(count), count, not is_wide(X))
    size = _even_part(count, _ENTRIES // entries)
    pieces = [slice(start, start + size) for start in range(0, count, size)]
    return _gathered(
        function, [member(batch, piece) for piece in pieces], pieces, count, not is_wide(X)
    )


def _gathered(function: Callable, items: list, places: Tree, count: int, threads: bool) -> Array:
    """The results of all items, each stored at its place while it is still in cache."""
    first = function(items[0])
    shape = first.shape[1:] if isinstance(places[0], slice) else first.shape
    result = np.empty((count, *shape), first.dtype)
    result[places[0]] = first
    _map(lambda k: result.__setitem__(places[k], function(items[k])), range(1, len(items)), threads)
    return result


def fill_matrix(
    block: Callable[[Tree, Tree], Array],
    left: Tree,
    right: Tree | None,
    tiles: Tiling,
    dtype: type,
    exactly: bool = False,
) -> np.ndarray:
    """The concrete matrix `block(left, right)`. If `right` is None, that of `left` with itself.

    That is symmetric to rounding error, or if asked `exactly`.
    """
    symmetric, right = right is None, left if right is None else right
    matrix = aligned_empty((_length(left), _length(right)), dtype)

    def fill_band(start: int) -> None:
        columns = slice(start, start + tiles.width)
        own = _cut(right, columns)
        for first in range(start if symmetric else 0, len(matrix), tiles.height):
            rows = slice(first, first + tiles.height)
            values = matrix[rows, columns] = block(_cut(left, rows), own)
            if symmetric:
                matrix[columns, rows] = values.T
        if symmetric and exactly:
            matrix[columns, columns] = (matrix[columns, columns] + matrix[columns, columns].T) / 2

    _map(fill_band, range(0, matrix.shape[1], tiles.width), tiles.threads)
    return matrix


def block_matrix(
    block: Callable[[Tree, Tree], Array],
    left: Tree,
    right: Tree | None,
    shape: tuple[int, int],
    X: Tree,
    dtype: type,
) -> Array:
    """`fill_matrix` on either engine, for features of rows like X. Small ones may be batched."""
    other = left if right is None else right
    if is_traced(left, other) or math.prod(shape) <= _ENTRIES // 2:
        return block(left, other)
    tiles = matrix_tiling(X, *shape)
    if right is not None and (not tiles.threads or math.prod(shape) <= 2 * _ENTRIES):
        return block(left, other)
    return fill_matrix(block, left, right, tiles, dtype)


def matrix_tiling(X: Tree, rows: int, columns: int) -> Tiling:
    """What suits NumPy for `fill_matrix`, whose threads share bands of columns."""
    tiles = tiling(X, rows, columns, Tiling(0, 0), traced=False)
    return tiles._replace(height=max(tiles.height, _ENTRIES // tiles.width))


@functools.cache
def _keep_freed_memory() -> None:
    """Spare each tile the cost of fresh pages, which can exceed that of computing it.

    glibc returns freed memory to the system, unless it has seen a larger block freed (mallopt(3),
    M_MMAP_THRESHOLD). This block is never touched, so it takes no time and no memory.
    """
    np.empty(30 << 20, np.uint8)


def _map(function: Callable, items: Tree, threads: bool) -> list:
    _keep_freed_memory()
    return map_in_threads(function, items) if threads else list(map(function, items))


def _length(rows: Tree) -> int:
    return len(rows if type(rows) is np.ndarray else jax.tree.leaves(rows, is_sparse)[0])


def _cut(rows: Tree, piece: slice) -> Tree:
    return map_rows(operator.itemgetter(piece), rows)
