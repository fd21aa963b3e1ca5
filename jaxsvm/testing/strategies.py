"""Hypothesis strategies for clean data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxsvm.extras import require

if TYPE_CHECKING:
    from jaxsvm.testing.quirks import Data

# One size, or the least and the greatest. Under a transform, each new shape is compiled.
Size = int | tuple[int, int]
Scale = float | tuple[float, float]


def separable_data(rows: Size = (4, 60), features: Size = 3, scale: Scale = (0.1, 10.0)) -> Data:
    """Two classes, labelled ±1, with at least 0.4 * scale between them.

    Args:
        rows: Their number, or the least and the greatest. At least 4.
        features: Their number, or the least and the greatest.
        scale: The size of the features, or the least and the greatest.

    Returns:
        A Hypothesis strategy for (X, y).
    """

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, normal = _labels(rng, len(X)), _direction(rng, X.shape[1])
        along = X @ normal
        return X + np.outer(y * (abs(along) + rng.uniform(0.2, 1)) - along, normal), y

    return _data(build, rows, features, scale)


def overlapping_data(rows: Size = (4, 60), features: Size = 3, scale: Scale = (0.1, 10.0)) -> Data:
    """Two clouds, labelled ±1, that no hyperplane separates.

    Args:
        rows: Their number, or the least and the greatest. At least 4.
        features: Their number, or the least and the greatest.
        scale: The size of the features, or the least and the greatest.

    Returns:
        A Hypothesis strategy for (X, y).
    """

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = _labels(rng, len(X))
        X = X + np.outer(y, rng.uniform(0.2, 1) * _direction(rng, X.shape[1]))
        X[np.argmax(y)] = X[y < 0].mean(0)
        return X, y

    return _data(build, rows, features, scale)


def regression_data(rows: Size = (4, 60), features: Size = 3, scale: Scale = (0.1, 10.0)) -> Data:
    """Rows whose target is a noisy wave of size about 1.

    Args:
        rows: Their number, or the least and the greatest. At least 4.
        features: Their number, or the least and the greatest.
        scale: The size of the features, or the least and the greatest.

    Returns:
        A Hypothesis strategy for (X, y).
    """

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wave = np.sin(2 * X @ _direction(rng, X.shape[1]))
        return X, wave + rng.normal(rng.normal(), rng.uniform(0.05, 0.5), len(X))

    return _data(build, rows, features, scale)


def _data(build: Callable, rows: Size, features: Size, scale: Scale) -> Data:
    st = require("hypothesis.strategies", "testing")
    heights, widths, scales = (np.broadcast_to(v, 2).tolist() for v in (rows, features, scale))
    if min(heights) < 4 or min(widths) < 1 or not min(scales) > 0:
        raise ValueError("The data needs 4 rows or more, a feature, and a positive scale.")

    def data(seed: int, rows: int, features: int, exponent: float) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        X, y = build(rng, rng.normal(size=(rows, features)))
        return (X + rng.normal(size=features)) * 10**exponent, y

    sizes = st.integers(*heights), st.integers(*widths)
    return st.builds(data, st.integers(0, 2**32 - 1), *sizes, st.floats(*np.log10(scales).tolist()))


def _labels(rng: np.random.Generator, rows: int) -> np.ndarray:
    positive = np.clip(round(rows * rng.uniform(0.3, 0.7)), 2, rows - 2)
    return rng.permutation(np.where(np.arange(rows) < positive, 1.0, -1.0))


def _direction(rng: np.random.Generator, features: int) -> np.ndarray:
    vector = rng.normal(size=features)
    return vector / np.linalg.norm(vector)
