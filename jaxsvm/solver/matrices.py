"""Stored Gram matrices for a batch of problems, which may all be parts of one table.

With the rows in order of class, a row of the matrix of two classes is a few runs of a row of the
matrix of all. So each kernel value is computed once, however many pairs and folds use it.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxsvm.backend.arrays import take, take_entries
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array


class Layout(NamedTuple):
    """The rows in the order of a shared table. Each class is padded with its last to whole runs."""

    order: np.ndarray
    run_length: int


class Matrices(NamedTuple):
    """Row i of matrix m is `table[starts[m, i] + runs[m]]`, end to end."""

    table: Array
    starts: Array
    runs: Array

    @classmethod
    def of(cls, K: Array) -> Self:
        """A batch of matrices that are each stored whole."""
        xp, (count, size, _) = namespace(K), K.shape
        starts = xp.arange(count * size).reshape(count, size)
        return cls(K.reshape(-1, size), starts, xp.zeros((count, 1), starts.dtype))

    @classmethod
    def within(cls, K: np.ndarray, layout: Layout, rows: np.ndarray) -> Self:
        """The matrices of sets of `rows`, in whole runs, from the matrix K of all the layout."""
        order, length = layout
        place = np.zeros(order.max() + 1, np.intp)
        place[order[::-1]] = np.arange(len(order))[::-1]  # the first of a row's places
        runs = place[rows[:, ::length]] // length
        return cls(K.reshape(-1, length), place[rows] * (len(order) // length), runs)

    def select(self, matrices: Array | int) -> Self:
        return type(self)(self.table, self.starts[matrices], self.runs[matrices])

    def with_sides(self, sides: int) -> Self:
        """The matrices with a row and a column for each variable, where a row has `sides`."""
        if sides == 1:
            return self
        xp = namespace(self)
        return type(self)(self.table, xp.tile(self.starts, sides), xp.tile(self.runs, sides))

    def rows(self, index: Array | None = None) -> Array:
        """Some rows of each matrix, or all."""
        starts = self.starts if index is None else take_entries(self.starts, index)
        runs = take(self.table, starts[..., None] + self.runs[..., None, :])
        return runs.reshape(*starts.shape, -1)

    def diagonal(self) -> Array:
        run, within = np.divmod(np.arange(self.starts.shape[-1]), self.table.shape[-1])
        return self.table[self.starts + self.runs[:, run], within[None]]
