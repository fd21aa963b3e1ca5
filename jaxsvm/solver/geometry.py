"""The Gram matrix of a large problem, computed in tiles as they are needed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import blocks
from jaxsvm.arrays import add_at, first_in_tiles, namespace, take
from jaxsvm.blocks import Features, has_approximation
from jaxsvm.distances import Tolerance
from jaxsvm.kernels import Kernel
from jaxsvm.pytree import PyTree, static
from jaxsvm.solver.team import SOLO, Team
from jaxsvm.sparse import SparseRows
from jaxsvm.tiles import weighted_sum

_LIGHT_NUMBERS = 1 << 16


def has_light_features(kernel: Kernel, X: Any) -> bool:
    """Whether NumPy can make the working features, and about as fast as compiled code would."""
    return has_approximation(kernel) and isinstance(X, np.ndarray) and X.size <= _LIGHT_NUMBERS


def working_features(kernel: Kernel, X: Any, origin: Any) -> Features:
    """Features of all rows, in float32 if the kernel allows it."""
    if has_approximation(kernel):
        return blocks.approximate_features(kernel, X, origin, np.float32)
    return blocks.features(kernel, X.astype(float), origin)


class Geometry(PyTree):
    """The problem's row i is X[rows[i]], and has features `working[i]`. Past `count` is padding.

    `precise` asks for float64 whatever the precision of `working`. `tolerance` is the
    error allowed in a float64 entry.
    """

    kernel: Kernel
    X: Any
    origin: Any
    rows: Array
    count: Array
    working: Features
    tolerance: Tolerance | None = None  # each problem sets its own
    team: Team = static(SOLO)
    slots: int = static(0)  # of the cache
    precise: bool = static(False)

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def in_float32(self) -> bool:
        return has_approximation(self.kernel) and not self.precise

    @property
    def cached(self) -> bool:
        return self.slots > 0 and not self.precise

    @property
    def shrinks(self) -> bool:
        """Whether to set rows aside. That saves nothing if they are cached, or fit in one tile."""
        return not self.cached and self.size > 2048

    @property
    def epsilon(self) -> float:
        return 2.0**-24 if self.in_float32 else 2.0**-53

    def magnification(self) -> Array:
        """By how much cancellation multiplies the rounding error of each row's kernel values."""
        xp = namespace(self.working)
        if not self.in_float32:
            return xp.ones(self.size)
        return 1 + blocks.lipschitz(self.kernel) * xp.asarray(self.working.norms, float)

    def features(self, index: Array) -> Features:
        if not self.precise:
            return take(self.working, index)
        rows = take(self.X, take(self.rows, index)).astype(float)
        return blocks.features(self.kernel, rows, self.origin)

    def between(self, left: Features, right: Features) -> Array:
        if self.in_float32:
            return blocks.approximate_block(self.kernel, left, right)
        assert self.tolerance is not None
        return blocks.block(self.kernel, left, right, self.tolerance)

    def block(self, index: Array) -> Array:
        """The Gram block of the rows that all devices ask for."""
        features = self.team.gather(self.features(index))
        return self.between(features, features)

    def add_columns(
        self, scores: Array, span: tuple[Array, Any, Any], index: Array, change: Array
    ) -> Array:
        """Add K[:, index] @ change to the scores, skipping columns whose change is 0.

        `span` is (order, start, stop): only rows order[start:stop] need it. Each device of the team
        gives its own columns.
        """
        columns, change = self.team.gather((self.features(index), change))
        order, start, stop = span
        sparse = isinstance(self.X, SparseRows)
        height = min(self.size, 8192 if sparse else 1024 if 2048 < self.size < 8192 else 2048)
        width = 256 if sparse else min(max(len(change) // 4, 32), 128)
        moved, change, n_tiles = first_in_tiles(change, width)

        def add_rows(tile: Array, scores: Array) -> Array:
            places = start + tile * height + lax.iota(jnp.int32, height)
            rows = take(order, places)
            left = self.features(rows)

            def add_tile(index: Array, total: Array) -> Array:
                block = self.between(left, take(columns, moved[index]))
                return total + weighted_sum(block, change[index])

            total = lax.fori_loop(jnp.int32(0), n_tiles, add_tile, jnp.zeros(height))
            return add_at(scores, jnp.where(places < stop, rows, self.size), total)

        n_rows = jnp.where(n_tiles > 0, stop - start, 0).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), -(-n_rows // height), add_rows, scores)
