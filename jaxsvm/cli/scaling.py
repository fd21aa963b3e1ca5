"""`--scale`."""

from collections.abc import Sequence

import numpy as np

from jaxsvm.files.dataset import Source
from jaxsvm.validation import Matrix, is_scipy


def scale_rows(
    X: Matrix, centres: bool = True, sources: Sequence[Source] = ()
) -> tuple[Matrix, np.ndarray | None, np.ndarray]:
    """(X - shift) / scale, the shift and the scale.

    If it `centres`, numeric columns get mean 0 and variance 1. Otherwise X keeps its zeros, and
    gets magnitudes up to 1: a rare feature has little variance, and dividing by that would make it
    huge.
    """
    if centres:
        # Rounding can give a constant column a variance.
        shift, scale = X.mean(0), np.where(np.ptp(X, axis=0) > 0, X.std(0), 1)
        used = [source for source in sources if source.kind != "unused"]
        if used:  # a rare category has little variance too, so its 0 and 1 stay
            is_category = np.hstack([[True] * len(source.categories) or False for source in used])
            shift[is_category], scale[is_category] = 0, 1
        return (X - shift) / scale, shift, scale
    columns, sizes = _magnitudes(X)
    scale = np.ones(X.shape[1])
    scale[columns] = np.where(sizes > 0, sizes, 1)
    if not is_scipy(X):
        return X / scale, None, scale
    X = X.copy()
    X.data /= scale[X.indices]
    return X, None, scale


def range_ratio(X: Matrix, is_table: bool) -> float:
    """The widest range of a feature over the narrowest, leaving out constant features."""
    ranges = np.ptp(X, axis=0) if is_table else _magnitudes(X)[1]
    ranges = ranges[ranges > 0]
    return float(ranges.max() / ranges.min()) if len(ranges) else 1.0


def _magnitudes(X: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The columns that have entries, which may be few of very many, and the largest of each."""
    if not is_scipy(X):
        return np.arange(X.shape[1]), np.abs(X).max(0)
    columns, place = np.unique(X.indices, return_inverse=True)
    sizes = np.zeros(len(columns))
    np.maximum.at(sizes, place, np.abs(X.data))
    return columns, sizes
