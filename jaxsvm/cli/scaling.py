"""`--scale`."""

from typing import Any

import numpy as np

from jaxsvm.validation import is_scipy


def scale_rows(X: Any) -> tuple[Any, np.ndarray | None, np.ndarray]:
    """(X - shift) / scale, the shift and the scale.

    Dense columns get mean 0 and variance 1. Sparse ones keep their zeros, and get magnitudes up
    to 1: a rare feature has little variance, and dividing by that would make it huge.
    """
    if is_scipy(X):
        columns, sizes = _magnitudes(X)
        scale = np.ones(X.shape[1])
        scale[columns] = np.where(sizes > 0, sizes, 1)
        X = X.copy()
        X.data /= scale[X.indices]
        return X, None, scale
    # Rounding can give a constant column a variance.
    shift, scale = X.mean(0), np.where(np.ptp(X, axis=0) > 0, X.std(0), 1)
    return (X - shift) / scale, shift, scale


def range_ratio(X: Any) -> float:
    """The widest range of a feature over the narrowest, leaving out constant features."""
    ranges = _magnitudes(X)[1] if is_scipy(X) else np.ptp(X, axis=0)
    ranges = ranges[ranges > 0]
    return float(ranges.max() / ranges.min()) if len(ranges) else 1.0


def _magnitudes(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """The columns that have entries, which may be few of very many, and the largest of each."""
    columns, place = np.unique(X.indices, return_inverse=True)
    sizes = np.zeros(len(columns))
    np.maximum.at(sizes, place, np.abs(X.data))
    return columns, sizes
