"""Float64 rows as two float32 parts, for transforms that run with `jax_enable_x64` off."""

import dataclasses

import numpy as np
from jax.typing import DTypeLike

from jaxsvm.backend.arrays import ambient_float
from jaxsvm.backend.engine import is_traced
from jaxsvm.backend.pytree import PyTree
from jaxsvm.backend.types import Array
from jaxsvm.sparse import Rows, SparseRows

# Ordinary rows stay whole, which is quicker. A wrong guess the other way costs only time.
_LARGE = 1024  # float32 rounds a smaller value by less than 1e-4
_FEW_ROWS, _SAMPLE_ROWS = 16, 256  # too few to show how close values lie, and enough
_CLOSE_VALUES = 4  # so many do not agree by chance


class SplitRows(PyTree):
    """The rows high + low. Alone, `high` would round a date to two days and a time to minutes."""

    high: Rows
    low: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    @property
    def dtype(self) -> np.dtype:
        return self.high.dtype

    def __len__(self) -> int:
        return len(self.high)

    def astype(self, dtype: DTypeLike) -> Rows:
        """The sum of the parts."""
        high, low = (
            part.values if isinstance(part, SparseRows) else part for part in summands(self)
        )
        return _with_values(self.high, high.astype(dtype) + low.astype(dtype))


AnyRows = Rows | SplitRows


def split(X: AnyRows) -> AnyRows:
    """Concrete rows in two parts, if the ambient precision would lose their differences."""
    if (
        isinstance(X, SplitRows)
        or is_traced(X)
        or X.dtype == np.float32
        or ambient_float() != np.float32
    ):
        return X
    values = np.asarray(X.values if isinstance(X, SparseRows) else X)
    if not _may_lose_differences(values):
        return X
    largest = np.finfo(np.float32).max  # a row beyond it is still far from all ordinary ones
    values = values.clip(-largest, largest)
    high = values.astype(np.float32)
    low = (values - high).astype(np.float32)
    return (
        SplitRows(_with_values(X, high), _with_values(X, low))
        if low.any()
        else _with_values(X, high)
    )


def _may_lose_differences(values: np.ndarray) -> bool:
    """Whether any value is large, or a few in one column agree in their first five digits."""
    if len(values) < _FEW_ROWS or max(values.max(), -values.min()) > _LARGE:
        return True
    sample = np.sort(values[:: -(-len(values) // _SAMPLE_ROWS)], axis=0)
    spread = sample[_CLOSE_VALUES:] - sample[:-_CLOSE_VALUES]
    return bool(((spread > 0) & (spread < 1e-5 * abs(sample[_CLOSE_VALUES:]))).any())


def _with_values(X: Rows, values: Array) -> Rows:
    return dataclasses.replace(X, values=values) if isinstance(X, SparseRows) else values


def rounded(X: AnyRows) -> Rows:
    return X.high if isinstance(X, SplitRows) else X


def summands(X: AnyRows) -> list[Rows]:
    """One or two arrays whose sum is X, the larger first."""
    return [X.high, X.low] if isinstance(X, SplitRows) else [X]
