"""Kernels whose points are indices: into a matrix that the caller computed, or into rows."""

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array
from jaxsvm.kernels.base import Kernel, Point, built_in
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.split_rows import AnyRows


@built_in
class Precomputed(Kernel):
    """k(row i, training row j) = X[i, j]: the caller gives a Gram matrix in place of rows.

    It is square for a fit. For scoring it has a column for each training row.
    """

    def __init_subclass__(cls) -> None:
        raise TypeError("Precomputed has no formula to change. Subclass Kernel instead.")

    def __call__(self, x: Point, z: Point) -> Array:
        # In a model, each support vector is one number: its column.
        xp = namespace(x, z)
        return xp.asarray(x)[xp.asarray(z).astype(int)[0]]


@built_in
class Lookup(Kernel):
    """Entries of a stored matrix. Each "point" is one number, the index of its row or column."""

    matrix: Array


@built_in
class Augmented(Kernel):
    """A kernel on the rows X, whose Gram matrix gains `ridge` on its diagonal.

    Each "point" is one number, the index of its row. An index past the last row is the origin of
    the feature space, whose kernel values are all 0.
    """

    kernel: Kernel
    X: AnyRows
    origin: Array | None
    ridge: Array | None


def is_linear_with_ridge(kernel: Kernel) -> bool:
    return isinstance(kernel, Augmented) and is_linear(kernel.kernel) and kernel.ridge is not None
