"""Errors, the size limit, and validation of arguments."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

MAX_ROWS = 10_000


class NotSeparableError(ValueError):
    """A hard margin was asked of classes that overlap."""

    def __init__(self) -> None:
        super().__init__(
            "the classes are not separable, so no hard margin exists; "
            "use solve_dual with a finite C, such as C=1"
        )


class NotSolvedError(RuntimeError):
    """The best point found does not meet the conditions of optimality."""


def check_size(rows: int, columns: int, limit: int = MAX_ROWS) -> None:
    """Refuse a matrix with more entries than a square one of `limit` rows."""
    if rows * columns > limit**2:
        raise ValueError(
            f"{max(rows, columns):,} rows are too many for the reference, whose limit is "
            f"{limit:,}: a dense {rows:,} x {columns:,} matrix alone takes "
            f"{8 * rows * columns / 2**30:,.1f} GiB. Use a subset of the rows, or jaxsvm.fit_svc "
            "and its siblings, which never hold that matrix"
        )


def count_rows(values: Any) -> int:
    """The number of rows, found without converting or reading them."""
    try:
        return len(values)
    except TypeError:
        return 0  # not a sequence: as_finite then names the argument


def as_finite(name: str, values: ArrayLike, ndim: int) -> Array:
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{name} must be a non-empty {ndim}-D array, not of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite in row {np.argwhere(~np.isfinite(array))[0, 0]}")
    return array


def as_gram(K: ArrayLike, limit: int = MAX_ROWS) -> Array:
    check_size(count_rows(K), count_rows(K), limit)
    K = as_finite("K", K, 2)
    # The slack admits a matrix that was computed in float32.
    if K.shape != K.T.shape or np.abs(K - K.T).max() > 1e-4 * np.abs(K).max():
        raise ValueError(f"K must be a square, symmetric Gram matrix; its shape is {K.shape}")
    return (K + K.T) / 2


def as_vector(name: str, values: ArrayLike, rows: int) -> Array:
    vector = as_finite(name, values, 1)
    if len(vector) != rows:
        raise ValueError(f"{name} has {len(vector)} entries for {rows} rows")
    return vector


def as_weights(sample_weight: ArrayLike | None, rows: int) -> Array:
    if sample_weight is None:
        return np.ones(rows)
    weights = as_vector("sample_weight", sample_weight, rows)
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {weights.argmin()}")
    if weights.max() == 0:
        raise ValueError("sample_weight is zero in every row")
    return weights


def as_labels(y: ArrayLike, weights: Array) -> Array:
    y = as_vector("y", y, len(weights))
    if (wrong := np.flatnonzero(np.abs(y) != 1)).size:
        raise ValueError(f"y must be -1 or +1, but row {wrong[0]} is {y[wrong[0]]:g}")
    if np.ptp(y[weights > 0]) == 0:
        raise ValueError("y must have both classes among the rows of positive weight")
    return y


def as_penalty(C: float, allow_infinite: bool = False) -> float:
    if not C > 0 or (np.isinf(C) and not allow_infinite):
        raise ValueError(f"C must be positive{'' if allow_infinite else ' and finite'}, not {C}")
    return float(C)


def as_nu(nu: float) -> float:
    if not 0 < nu <= 1:
        raise ValueError(f"nu must be above 0 and at most 1, not {nu}")
    return float(nu)
