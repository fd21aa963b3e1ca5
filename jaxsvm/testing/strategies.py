"""Hypothesis strategies for clean data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsvm.extras import require

# One size, or the least and the greatest. Each new shape costs JAX a compilation.
Size = int | tuple[int, int]


def separable_data(rows: Size = (4, 60), features: Size = 3, scale: Any = (0.1, 10.0)) -> Any:
    """A strategy for (X, y): labels ±1, with a gap of at least 0.4 * scale between the classes."""

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, normal = _labels(rng, len(X)), _direction(rng, X.shape[1])
        along = X @ normal
        return X + np.outer(y * (abs(along) + rng.uniform(0.2, 1)) - along, normal), y

    return _data(build, rows, features, scale)


def overlapping_data(rows: Size = (4, 60), features: Size = 3, scale: Any = (0.1, 10.0)) -> Any:
    """A strategy for (X, y): two clouds, labelled ±1, that no hyperplane separates."""

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = _labels(rng, len(X))
        X = X + np.outer(y, rng.uniform(0.2, 1) * _direction(rng, X.shape[1]))
        X[np.argmax(y)] = X[y < 0].mean(0)
        return X, y

    return _data(build, rows, features, scale)


def regression_data(rows: Size = (4, 60), features: Size = 3, scale: Any = (0.1, 10.0)) -> Any:
    """A strategy for (X, y), where y is a noisy wave of size about 1."""

    def build(rng: np.random.Generator, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wave = np.sin(2 * X @ _direction(rng, X.shape[1]))
        return X, wave + rng.normal(rng.normal(), rng.uniform(0.05, 0.5), len(X))

    return _data(build, rows, features, scale)


def _data(build: Callable, rows: Size, features: Size, scale: Any) -> Any:
    st = require("hypothesis.strategies", "testing")
    rows, features, scale = (np.broadcast_to(v, 2).tolist() for v in (rows, features, scale))
    if min(rows) < 4 or min(features) < 1 or not min(scale) > 0:
        raise ValueError("The data needs 4 rows or more, a feature, and a positive scale.")

    def data(seed: int, rows: int, features: int, exponent: float) -> tuple[Any, Any]:
        rng = np.random.default_rng(seed)
        X, y = build(rng, rng.normal(size=(rows, features)))
        return (X + rng.normal(size=features)) * 10**exponent, y

    sizes = st.integers(*rows), st.integers(*features)
    return st.builds(data, st.integers(0, 2**32 - 1), *sizes, st.floats(*np.log10(scale).tolist()))


def _labels(rng: np.random.Generator, rows: int) -> np.ndarray:
    positive = np.clip(round(rows * rng.uniform(0.3, 0.7)), 2, rows - 2)
    return rng.permutation(np.where(np.arange(rows) < positive, 1.0, -1.0))


def _direction(rng: np.random.Generator, features: int) -> np.ndarray:
    vector = rng.normal(size=features)
    return vector / np.linalg.norm(vector)
