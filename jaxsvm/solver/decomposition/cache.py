"""Stored kernel rows, for kernels that cost more to compute again than to read."""

from typing import NamedTuple

import numpy as np

from jaxsvm.backend.arrays import marked_indices, overwrite_slice, set_entries, take
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.linalg import add_matrix_rows, submatrix
from jaxsvm.backend.types import Array
from jaxsvm.solver.geometry import Geometry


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
        rows = overwrite_slice(self.rows, block, self.written % len(self.rows))
        stamps = self.written + geometry.devices.own(namespace(block).arange(len(block)))
        return Cache(rows, set_entries(self.stamp, index, stamps), self.written + len(block))

    def block(self, geometry: Geometry, index: Array) -> Array:
        """The Gram block of stored rows."""
        own = submatrix(self.rows, self._slots(geometry, index), index)
        return own if geometry.devices.size == 1 else geometry.devices.gather(own.T)

    def add_columns(self, geometry: Geometry, scores: Array, index: Array, change: Array) -> Array:
        """Add K[:, index] @ change to the scores, for stored rows."""
        change = geometry.devices.gather(change)
        moved = marked_indices(change != 0, len(change))
        weights = namespace(change).where(moved < len(change), take(change, moved), 0)
        slots = take(self._slots(geometry, index), moved)
        return add_matrix_rows(scores, self.rows, slots, weights, (change != 0).sum(dtype=np.int32))

    def _slots(self, geometry: Geometry, index: Array) -> Array:
        return geometry.devices.gather((take(self.stamp, index) % len(self.rows)).astype(np.int32))


def kernel_rows(geometry: Geometry, index: Array) -> Array:
    """This device's columns of the rows that all devices ask for."""
    shape = len(index) * geometry.devices.size, geometry.size
    return geometry.between(
        geometry.devices.gather(geometry.features(index)), geometry.stored, shape
    )


def cleared(cache: Cache) -> Cache:
    """The same memory with nothing stored. New memory costs about as much as filling it."""
    return cache._replace(written=cache.written + len(cache.rows))


def empty(rows: Array, slots: int, dtype: type) -> Cache:
    xp = namespace(rows)
    return Cache(
        xp.zeros((slots, len(rows)), dtype), xp.full(len(rows), -(2**62)), xp.zeros((), int)
    )
