"""The products with a data matrix that the linear solver needs, in float64 and bounded memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsvm import sparse
from jaxsvm.backend.arrays import absolute, overwrite_slice, reduce_all, slice_at
from jaxsvm.backend.engine import (
    computed_once,
    cond,
    fori_loop,
    namespace,
)
from jaxsvm.backend.sharding import varying_like
from jaxsvm.backend.sparse_products import normal_matrix, scatter
from jaxsvm.backend.types import Array
from jaxsvm.sparse import Rows, SparseRows

# A tile and its scaled copy stay in cache.
_TILE_ENTRIES = 2**19
# Float32 is quicker from this many features. Below this trace, its error is far below 1.
_FLOAT32_WIDTH, _FLOAT32_TRACE = 32, 1e6

# A function of a carry, a dense tile with a column for each row, the tile's first row, and a mask
# of the rows that no earlier tile held. It returns the next carry.
Visit = Callable[[Array, Array, Array, Array], Array]


class DenseColumns(NamedTuple):
    """A dense matrix less `origin`, worked on in tiles.

    `stored` is the matrix as given or, if `is_copy`, already shifted and transposed.
    """

    stored: Array
    origin: Array
    is_copy: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[1 if self.is_copy else 0], len(self.origin)

    def matvec(self, w: Array) -> Array:
        if self.is_copy:
            return sparse.rmatvec(self.stored, w)
        return self._map(lambda tile: sparse.rmatvec(tile, w))

    def rmatvec(self, c: Array) -> Array:
        if self.is_copy:
            return sparse.matvec(self.stored, c)
        return self._sum(sparse.matvec, c, self.origin.shape)

    def absolute_rmatvec(self, c: Array) -> Array:
        """|X|ᵀ|c|, the size of the terms of `rmatvec`."""

        def sizes(tile: Array, part: Array) -> Array:
            return reduce_all([absolute(tile * part[None])], axes=(1,))[0][0]

        if self.is_copy:
            return sizes(self.stored, c)
        return self._sum(sizes, c, self.origin.shape)

    def squared_norms(self) -> Array:
        return self._map(lambda tile: (tile * tile).sum(0))

    def normal_matrix(self, scaling: Array, trace: Array) -> Array:
        """Xᵀ diag(scaling) X, whose trace is at most `trace`."""

        xp = namespace(scaling)

        def in_precision(dtype: type) -> Array:
            def normal(tile: Array, root: Array) -> Array:
                scaled: Array = (tile * root[None]).astype(dtype)
                return sparse.inner(scaled, scaled).astype(float)

            return self._sum(normal, xp.sqrt(scaling), 2 * self.origin.shape)

        if len(self.origin) < _FLOAT32_WIDTH:
            return in_precision(float)
        # Errors far below the identity that is added barely turn a step, and the next corrects it.
        small = trace < _FLOAT32_TRACE
        return cond(small, lambda: in_precision(np.float32), lambda: in_precision(float))

    def transposed(self) -> Array:
        return self._map(lambda tile: tile, self.origin.shape)

    def tile(self, start: Array, size: int) -> Array:
        if self.is_copy:
            return slice_at(self.stored, start, size, 1)
        return (slice_at(self.stored, start, size) - self.origin[None]).T

    def _map(self, function: Callable[[Array], Array], shape: tuple = ()) -> Array:
        xp = namespace(self)

        def write(out: Array, tile: Array, start: Array, _: Array) -> Array:
            return overwrite_slice(out, function(tile), start, len(shape))

        return fold_tiles(self, write, xp.zeros((*shape, self.shape[0])))

    def _sum(self, function: Callable[[Array, Array], Array], c: Array, shape: tuple) -> Array:
        xp = namespace(c)

        def add(total: Array, tile: Array, start: Array, unseen: Array) -> Array:
            part = slice_at(c, start, len(unseen))
            return total + function(tile, xp.where(unseen, part, 0))

        return fold_tiles(self, add, xp.zeros(shape))


class SparseColumns(NamedTuple):
    """The same operations on sparse rows."""

    X: SparseRows

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    def matvec(self, w: Array) -> Array:
        return sparse.matvec(self.X, w)

    def rmatvec(self, c: Array) -> Array:
        return sparse.rmatvec(self.X, c)

    def absolute_rmatvec(self, c: Array) -> Array:
        return sparse.rmatvec(replace(self.X, values=absolute(self.X.values)), absolute(c))

    def squared_norms(self) -> Array:
        return sparse.squared_norms(self.X.astype(float))

    def normal_matrix(self, scaling: Array, _: Array) -> Array:
        return normal_matrix(self.X, scaling)

    def tile(self, start: Array, size: int) -> Array:
        xp = namespace(self.X)
        return sparse.take_columns(self.X[start + xp.arange(size)], xp.arange(self.X.width)).T


Columns = DenseColumns | SparseColumns


def as_given(X: Rows) -> Columns:
    """Products with X itself, which make no float64 copy of it."""
    xp = namespace(X)
    return SparseColumns(X) if isinstance(X, SparseRows) else DenseColumns(X, xp.zeros(X.shape[1]))


def shifted(X: Rows, origin: Array) -> Columns:
    """X less `origin`. The zeros of a sparse matrix stay as they are."""
    xp = namespace(X, origin)
    if not isinstance(X, SparseRows):
        return DenseColumns(X, origin)
    values = xp.where(X.values != 0, X.values - origin[X.columns], 0)
    return SparseColumns(replace(X, values=computed_once(values)))  # shift only once


def nearest_to_zero(X: Rows, takes_part: Array) -> Array:
    """The point nearest to 0 in each column's range, over the rows that take part.

    As an origin it removes an offset. Unlike the mean it makes no entry larger, so a missing-value
    code or an outlier costs the other rows no digits, and sparse rows stay sparse.
    """
    xp = namespace(X, takes_part)
    if not isinstance(X, SparseRows):
        ends = [xp.where(takes_part[:, None], sign * X, -np.inf) for sign in (-1, 1)]
        below, above = (end.astype(float) for end in reduce_all(maxima=ends, axes=(0,))[1])
        return xp.where(takes_part.any(), xp.clip(0, -below, above), 0)
    signs = sparse.rmatvec(replace(X, values=xp.sign(X.values)), takes_part.astype(float))
    sizes = xp.where(X.values != 0, abs(X.values), np.inf).astype(float)
    least = scatter("min", xp.full(X.width, np.inf), X.columns, sizes)
    one_sign = abs(signs) == xp.maximum(takes_part.sum(dtype=float), 1)
    return xp.where(one_sign, xp.sign(signs) * least, 0)


def fold_tiles(X: Columns, visit: Visit, first: Array) -> Array:
    """Visit all rows, a tile at a time."""
    xp = namespace(X)
    rows, width = X.shape
    count = -(-rows // max(_TILE_ENTRIES // width, 512))
    size = -(-rows // count)

    def next_tile(index: Array, carry: Array) -> Array:
        start = xp.minimum(index * size, rows - size)  # the last tile may overlap
        return visit(carry, X.tile(start, size), start, start + xp.arange(size) >= index * size)

    return fori_loop(0, count, next_tile, varying_like(first, X))
