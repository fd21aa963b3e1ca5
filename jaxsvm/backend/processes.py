"""Training rows that are split among the processes of a `jax.distributed` job."""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsvm.backend.types import Tree


def from_all(values: np.ndarray) -> list[np.ndarray]:
    """Each process's array. They may differ in length and in type, but not in their other axes."""
    from jax.experimental.multihost_utils import process_allgather

    kind = values.dtype.str.encode().ljust(16)
    data = np.frombuffer(kind + values.tobytes(), np.uint8)  # bytes pass unchanged with x64 off
    sizes = process_allgather(np.array(divmod(len(data), 1 << 30), np.int32)).astype(int)
    sizes = (sizes[:, 0] << 30) + sizes[:, 1]
    longest = 1 << int(sizes.max() - 1).bit_length()  # few sizes, so few compilations
    parts = process_allgather(np.pad(data, (0, longest - len(data))))
    return [
        np.frombuffer(part[16:size].tobytes(), part[:16].tobytes().decode().strip()).reshape(
            -1, *values.shape[1:]
        )
        for part, size in zip(parts, sizes, strict=True)
    ]


def joined(values: ArrayLike) -> np.ndarray:
    """One value for each row of every process, given those for this process's own rows."""
    values = np.asarray(values)
    return np.concatenate(from_all(np.array(values.tolist()) if values.dtype == object else values))


class SharedRows:
    """The rows of all processes, end to end. Every process must make the same calls on it."""

    def __init__(self, local: np.ndarray) -> None:
        shapes = joined([local.shape])
        if len(set(shapes[:, 1])) > 1:
            raise ValueError(f"The processes' rows have different widths: {shapes[:, 1].tolist()}.")
        self.local = local.astype(joined(local[:0]).dtype, copy=False)
        self.starts = np.append(0, np.cumsum(shapes[:, 0]))
        self.shape = int(self.starts[-1]), local.shape[1]
        self._first = self.starts[jax.process_index()]

    def __len__(self) -> int:
        return self.shape[0]

    def own(self, start: int, stop: int) -> np.ndarray:
        """Rows that this process holds."""
        return self.local[start - self._first : stop - self._first]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Fetch rows by their indices, which must be in ascending order."""
        rows = rows - self._first
        return joined(self.local[rows[(rows >= 0) & (rows < len(self.local))]])


def map_rows(function: Callable[[Tree], Tree], X: Tree) -> Tree:
    """`function(X)`, for a function that treats each row alone and gives it a few numbers."""
    return joined(function(X.local)) if isinstance(X, SharedRows) else function(X)
