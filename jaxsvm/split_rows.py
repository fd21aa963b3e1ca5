"""Float64 rows as two float32 parts, for transforms that run with `jax_enable_x64` off."""

import dataclasses

import numpy as np
from jax.typing import DTypeLike

from jaxsvm.arrays import ambient_float, is_traced
from jaxsvm.pytree import PyTree
from jaxsvm.sparse import Rows, SparseRows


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
        high, low = self.high.astype(dtype), self.low.astype(dtype)
        if isinstance(high, SparseRows) and isinstance(low, SparseRows):
            return dataclasses.replace(high, values=high.values + low.values)
        return high + low  # type: ignore[operator]


AnyRows = Rows | SplitRows


def split(X: Rows) -> AnyRows:
    """Concrete rows in two parts, if the ambient precision would round them."""
    if is_traced(X) or X.dtype == np.float32 or ambient_float() != np.float32:
        return X
    values = np.asarray(X.values if isinstance(X, SparseRows) else X)
    largest = np.finfo(np.float32).max  # a row beyond it is still far from all ordinary ones
    values = values.clip(-largest, largest)
    high = values.astype(np.float32)
    parts = [high, (values - high).astype(np.float32)]
    is_exact = not parts[1].any()
    if isinstance(X, SparseRows):
        parts = [dataclasses.replace(X, values=part) for part in parts]  # type: ignore[misc]
    return parts[0] if is_exact else SplitRows(*parts)  # type: ignore[arg-type, return-value]


def rounded(X: AnyRows) -> Rows:
    return X.high if isinstance(X, SplitRows) else X


def summands(X: AnyRows) -> list[Rows]:
    """One or two arrays whose sum is X, the larger first."""
    return [X.high, X.low] if isinstance(X, SplitRows) else [X]
