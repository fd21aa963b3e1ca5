"""The Gram matrix of some rows, computed in blocks as they are needed."""

import functools

import jax
import numpy as np

from jaxsvm.backend.arrays import marked_indices, take
from jaxsvm.backend.collectives import ONE_DEVICE, Collectives
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.pytree import PyTree, static
from jaxsvm.backend.sparse_rows import is_sparse
from jaxsvm.backend.tiling import (
    Tiling,
    add_to_rows,
    block_matrix,
    is_wide,
    map_tiles,
    sum_over,
    tiling,
)
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import Kernel, blocks
from jaxsvm.kernels.blocks import Features
from jaxsvm.kernels.distances import Method, Tolerance
from jaxsvm.kernels.tiles import tile_product, weighted_sum
from jaxsvm.sparse import Rows


class Geometry(PyTree):
    """Row i of the problem is X[rows[i]]. Rows past `count` are padding.

    `method` is how entries are computed, and `stored` has each row's features for it, unless they
    are made when needed. `tolerance` is the error allowed in a float64 entry. If it `rounds`,
    blocks are computed in float64 and given in float32.
    """

    kernel: Kernel
    X: Rows
    origin: Array | None
    rows: Array
    count: Scalar
    stored: Features | None
    method: Tolerance
    tolerance: Tolerance
    devices: Collectives = static(default=ONE_DEVICE)
    tile_scale: int = static(default=1)
    rounds: bool = static(default=False)

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def in_float32(self) -> bool:
        return self.method is Method.FLOAT32

    @property
    def dtype(self) -> type:
        return np.float32 if self.in_float32 or self.rounds else np.float64

    @property
    def epsilon(self) -> float:
        return 2.0**-24 if self.in_float32 else 2.0**-53

    def magnification(self) -> Array:
        """By how much cancellation multiplies the rounding error of each row's kernel values."""
        if not self.in_float32:
            return namespace(self.rows).ones(self.size)
        assert self.stored is not None
        return 1 + blocks.lipschitz(self.kernel) * self.stored.norms.astype(float)

    def features(self, index: Array) -> Features:
        if self.stored is not None:
            return take(self.stored, index)
        rows = take(self.X, take(self.rows, index)).astype(float)
        return blocks.features(self.kernel, rows, self.origin, self.method)

    def between(self, left: Features, right: Features | None, shape: tuple[int, int]) -> Array:
        """The block of this shape between two sets of features, or of one with itself."""
        form = blocks.rounded_block if self.rounds else blocks.block
        block = functools.partial(form, self.kernel, tolerance=self.method)
        return block_matrix(block, left, right, shape, self.X, self.dtype)

    def block(self, index: Array) -> Array:
        """The Gram block of the rows that all devices ask for."""
        size = index.shape[-1] * self.devices.size
        return self.between(self.devices.gather(self.features(index)), None, (size, size))

    def times(self, left: Features, size: int, columns: Array, c: Array) -> Array:
        """K(left, columns) @ c, for `size` rows and a matrix c. Small ones may be batched."""
        right = self.features(columns)
        if c.ndim > 2 or is_traced(c):
            return weighted_sum(self.between(left, right, (size, columns.shape[-1])), c)
        tiles = tiling(self.X, size, len(c), Tiling(0, 0), traced=False)

        def of_tile(rows: Features) -> Array:
            height = len(jax.tree.leaves(rows, is_sparse)[0])
            return tile_product(self.kernel, rows, height, right, c, self.method, tiles.width)

        return map_tiles(of_tile, left, tiles)

    def add_columns(
        self, scores: Array, order: Array, span: tuple[Scalar, Scalar], index: Array, change: Array
    ) -> Array:
        """Add K[:, index] @ change to the scores of the rows order[start:stop].

        Each device gives its own columns. Those whose change is 0 are skipped.
        """
        columns, change = self.devices.gather((self.features(index), change))
        xp, moved, count = (
            namespace(scores),
            marked_indices(change != 0, len(change)),
            (change != 0).sum(),
        )
        if is_sparse(self.X):
            tiles = Tiling(min(self.size, 8192), min(256, len(change)))
        else:
            height = 1024 if 2048 < self.size < 8192 else 2048  # a few tiles, for XLA's threads
            width = min(max(len(change) // 4, 32), 128)
            tiles = Tiling(min(self.size, self.tile_scale**2 * height), self.tile_scale * width)
        tiles = tiling(self.X, span[1] - span[0], count, tiles, is_traced(scores))
        columns, change = (
            take(columns, moved),
            xp.where(moved < len(change), take(change, moved), 0),
        )

        def of_rows(rows: Array) -> Array:
            left = self.features(rows)
            return tile_product(
                self.kernel, left, len(rows), columns, change, self.method, tiles.width, count
            )

        return add_to_rows(
            scores, of_rows, order, (span[0], xp.where(count > 0, span[1], span[0])), tiles
        )

    def scores_of(self, rows: Array, order: Array, count: Scalar, c: Array) -> Array:
        """K[rows] @ c, for a c that is 0 outside the rows order[:count] of each device."""
        xp, left = namespace(c), self.features(rows)
        tiles = Tiling(len(rows), self.tile_scale**2 * 256, threads=not is_wide(self.X))

        def term(places: Array) -> Array:
            columns = take(order, places)
            weights = xp.where(places < count, take(c, columns), 0)
            right, weights = self.devices.gather((self.features(columns), weights))
            return weighted_sum(blocks.block(self.kernel, left, right, self.method), weights)

        return sum_over(term, self.devices.max(count), tiles, xp.zeros(len(rows)))
