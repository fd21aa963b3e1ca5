"""Hypothesis strategies that give clean data the quirks of real tables.

Each `with_` function turns one strategy for (X, y) into another, with the same shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from jaxsvm.extras import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

    Data = SearchStrategy[tuple[np.ndarray, np.ndarray]]

_MISSING_CODES = (-99, -999, -9999, 99999, 99999999)
_OFFSETS = (2024, 1e5, 20240101, 1.7e9)  # a year, a price, a date and a Unix time
_QUIRK_ARGUMENTS = """
Args:
    data: A strategy for (X, y).

Returns:
    A strategy for (X, y) of the same shapes, with this quirk.
"""


def _seeded() -> SearchStrategy[Generator]:
    return (
        require("hypothesis.strategies", "testing")
        .integers(0, 2**32 - 1)
        .map(np.random.default_rng)
    )


def _quirk(change: Callable[[Generator, np.ndarray, np.ndarray], None]) -> Callable[[Data], Data]:
    """Make a function of strategies from one that changes X and y in place."""

    def changed(data: tuple[np.ndarray, np.ndarray], rng: Generator) -> tuple[np.ndarray, ...]:
        X, y = np.array(data[0], float), np.array(data[1])
        change(rng, X, y)
        return X, y

    def with_quirk(data: Data) -> Data:
        return require("hypothesis.strategies", "testing").builds(changed, data, _seeded())

    with_quirk.__name__ = change.__name__
    with_quirk.__doc__ = f"{change.__doc__}\n{_QUIRK_ARGUMENTS}"
    return with_quirk


@_quirk
def with_missing_codes(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """Up to 70% of one or two columns hold a code such as -9999."""
    for column in rng.integers(X.shape[1], size=2):
        X[rng.random(len(X)) < rng.uniform(0.02, 0.7), column] = rng.choice(_MISSING_CODES)


@_quirk
def with_offset(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """One column lies far from 0, as years, dates and timestamps do."""
    X[:, rng.integers(X.shape[1])] += rng.choice(_OFFSETS)


@_quirk
def with_distant_groups(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """The rows fall in two to four groups, from 100 to 10⁸ apart in one or two columns."""
    group = rng.integers(rng.integers(2, 5), size=len(X))
    for column in rng.integers(X.shape[1], size=2):
        X[:, column] += rng.normal(size=4)[group] * 10 ** rng.uniform(2, 8)


@_quirk
def with_duplicates(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """Up to 80% of the rows copy others, exactly or to within 10⁻⁹ to 10⁻³, and keep their y."""
    copies = np.flatnonzero(rng.random(len(X)) < rng.uniform(0.1, 0.8))
    jitter = rng.integers(2) * 10 ** rng.uniform(-9, -3) * rng.normal(size=X[copies].shape)
    X[copies] = X[rng.integers(max(2, len(X) // 5), size=len(copies))] + jitter


@_quirk
def with_one_hot_columns(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """Some columns, or all, encode one category: the place of the row's largest value in them."""
    columns = rng.permutation(X.shape[1])[: rng.integers(min(2, X.shape[1]), X.shape[1] + 1)]
    X[:, columns] = np.eye(len(columns))[(X[:, columns] - X[:, columns].mean(0)).argmax(1)]


@_quirk
def with_heavy_tails(rng: Generator, X: np.ndarray, _: np.ndarray) -> None:
    """Each entry is multiplied by a log-normal factor, so that a few are far larger than most."""
    X *= rng.lognormal(0, rng.uniform(0.5, 2.5), X.shape)


@_quirk
def with_weak_signal(rng: Generator, X: np.ndarray, y: np.ndarray) -> None:
    """60% to 100% of y is shuffled, and one column is multiplied by up to 10⁴."""
    rows = np.flatnonzero(rng.random(len(y)) < rng.uniform(0.6, 1))
    y[rows] = y[rng.permutation(rows)]
    X[:, rng.integers(X.shape[1])] *= 10 ** rng.uniform(0, 4)


# In an order in which later quirks leave earlier ones in place.
_QUIRKS = (
    with_heavy_tails,
    with_one_hot_columns,
    with_weak_signal,
    with_offset,
    with_distant_groups,
    with_missing_codes,
    with_duplicates,
)


def messy(data: Data) -> Data:
    """Give data one to three of the quirks.

    Args:
        data: A strategy for (X, y).

    Returns:
        A strategy for (X, y) of the same shapes.
    """
    st = require("hypothesis.strategies", "testing")

    def with_all(chosen: set[int]) -> Data:
        return functools.reduce(lambda data, index: _QUIRKS[index](data), sorted(chosen), data)

    return st.sets(st.integers(0, len(_QUIRKS) - 1), min_size=1, max_size=3).flatmap(with_all)


def wide_weights(rows: int) -> SearchStrategy[np.ndarray]:
    """Sample weights that span up to six decades. Up to a fifth of them are 0.

    Args:
        rows: The number of weights.

    Returns:
        A strategy for a vector.
    """

    def weights(rng: Generator) -> np.ndarray:
        weight = 10 ** (rng.uniform(0, 3) * rng.uniform(-1, 1, rows))
        weight[rng.permutation(rows)[: rng.integers(rows // 5 + 1)]] = 0
        return weight

    return _seeded().map(weights)
