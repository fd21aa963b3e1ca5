"""Stored kernel rows, for kernels that cost more to compute again than to read."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import first_in_tiles, take
from jaxsvm.solver.geometry import Geometry
from jaxsvm.sparse import SparseRows

_READS = 16  # rows added in one pass


class Cache(NamedTuple):
    """A ring of slots, the oldest overwritten first. Each device has its own columns of each row.

    `stamp` counts the rows written before each training row was, and is very negative if none was.
    """

    rows: Array
    stamp: Array
    written: Array

    @property
    def stored(self) -> Array:
        return self.stamp >= self.written - len(self.rows)

    def store(self, geometry: Geometry, index: Array, block: Array) -> "Cache":
        """Keep `kernel_rows(geometry, index)`. An index past the end stands for none."""
        rows = lax.dynamic_update_slice_in_dim(self.rows, block, self.written % len(self.rows), 0)
        stamps = self.written + geometry.team.own(jnp.arange(len(block)))
        return Cache(rows, self.stamp.at[index].set(stamps, mode="drop"), self.written + len(block))

    def block(self, geometry: Geometry, index: Array) -> Array:
        """The Gram block of stored rows."""
        own = self.rows.at[self._slots(geometry, index)[None], index[:, None]]
        if geometry.team.size == 1:  # the transpose, which reads along the rows
            own = self.rows.at[self._slots(geometry, index)[:, None], index[None]]
        return geometry.team.gather(own.get(mode="promise_in_bounds", wrap_negative_indices=False))

    def add_columns(self, geometry: Geometry, scores: Array, index: Array, change: Array) -> Array:
        """Add K[:, index] @ change to the scores, for stored rows."""
        moved, change, n_tiles = first_in_tiles(geometry.team.gather(change), _READS)
        slots = take(self._slots(geometry, index), moved)
        change = change.astype(self.rows.dtype)

        def add(tile: Array, scores: Array) -> Array:
            return scores + sum(self.rows[slots[tile, k]] * change[tile, k] for k in range(_READS))

        return lax.fori_loop(jnp.int32(0), n_tiles, add, scores)

    def _slots(self, geometry: Geometry, index: Array) -> Array:
        return geometry.team.gather((take(self.stamp, index) % len(self.rows)).astype(jnp.int32))


def kernel_rows(geometry: Geometry, index: Array) -> Array:
    """This device's columns of the rows that all devices ask for."""
    return geometry.between(geometry.team.gather(geometry.features(index)), geometry.working)


def batch_size(X: Any, rows: int, devices: int) -> int:
    """How many rows are computed at a time. The number of slots is a multiple of it."""
    # Sparse products are transposed, which takes twice as long if a row is a power of two long.
    wanted = 176 if isinstance(X, SparseRows) else 128 if rows > 4096 else 64
    return -(-wanted // (2 * devices)) * 2 * devices


def cleared(cache: Cache) -> Cache:
    """The same memory with nothing stored. New memory costs about as much as filling it."""
    return cache._replace(written=cache.written + len(cache.rows))


def empty(geometry: Geometry) -> Cache | None:
    if not geometry.cached:
        return None
    rows = jnp.zeros((geometry.slots, geometry.size), jnp.float32 if geometry.in_float32 else float)
    return Cache(rows, jnp.full(geometry.size, -(2**62)), jnp.zeros((), int))
