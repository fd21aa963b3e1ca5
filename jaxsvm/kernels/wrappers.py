"""Kernels that wrap a user's function, or that give another kernel a view of the rows."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.pytree import static
from jaxsvm.backend.types import Array, Tree
from jaxsvm.kernels.base import Kernel, Point, built_in, coordinates


class Custom(Kernel):
    """k(x, z) = function(x, z), or function(x, z, params) if there are params.

    Args:
        function: Your own JAX function of two points, which returns a number. It may close over
            traced values.
        params: A pytree of its parameters, such as a dict or an Equinox or Flax module, which
            `grad` and `tune` can reach.
    """

    function: Callable[..., Array] = static()
    params: Tree = None

    def __call__(self, x: Point, z: Point) -> Array:
        return self.function(x, z) if self.params is None else self.function(x, z, self.params)


class Mapped(Kernel):
    """k(x, z) = kernel(function(x, params), function(z, params)), as in a deep kernel.

    Each row is mapped once. A gamma of "scale" in `kernel` is worked out from the mapped rows.

    Args:
        kernel: The kernel between mapped points.
        function: Your own JAX function from one point to a vector. Without params it is called as
            function(x).
        params: As for `Custom`.
    """

    kernel: Kernel
    function: Callable[..., Array] = static()
    params: Tree = None

    def __call__(self, x: Point, z: Point) -> Array:
        return self.kernel(*map(self.map, coordinates(x, z)))

    def map(self, x: Array) -> Array:
        """The vector that one point is mapped to."""
        mapped = self.function(x) if self.params is None else self.function(x, self.params)
        return namespace(mapped).ravel(mapped)


def is_mapped(kernel: Kernel) -> bool:
    """Whether `Mapped` defines the kernel's values."""
    return type(kernel).__call__ is Mapped.__call__


@built_in
class Columns(Kernel):
    """k(x, z) = kernel(x[columns], z[columns]).

    Args:
        kernel: The kernel on those features. A gamma of "scale" is worked out from them alone.
        columns: Their distinct indices, or a mask with an entry for each feature.
        n_features: The width that the rows must have, if it is known. A mask sets it.
    """

    kernel: Kernel
    columns: Sequence[int] = static()
    n_features: int | None = dataclasses.field(default=None, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        given = np.atleast_1d(self.columns)
        index = np.flatnonzero(given) if given.dtype == bool else given
        if given.ndim != 1 or not len(index) or index.dtype.kind not in "iu":
            raise ValueError(
                "columns must be one or more indices, as in [0, 3] or range(5), or a mask, but is "
                f"{self.columns!r}."
            )
        object.__setattr__(self, "columns", tuple(index.tolist()))
        if given.dtype == bool:
            object.__setattr__(self, "n_features", len(given))

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        index = column_indices(self, x.size)
        return self.kernel(x.ravel()[index], z.ravel()[index])


def column_indices(kernel: Columns, width: int) -> np.ndarray:
    """The kernel's columns, checked against rows of this width, and counted from the left."""
    if kernel.n_features not in (None, width):
        raise ValueError(f"columns is a mask for {kernel.n_features} features, but X has {width}.")
    index = np.array(kernel.columns, np.int32)
    if len(outside := index[(index < -width) | (index >= width)]):
        raise ValueError(f"columns has the index {outside[0]}, but there are {width} features.")
    if len(np.unique(index % width)) < len(index):
        raise ValueError(f"columns must be distinct, but is {list(kernel.columns)}.")
    return index % width
