"""Folds for cross-validation. A fold keeps every row, and gives weight 0 to those held out."""

import numbers
from typing import Any

import numpy as np

from jaxsvm.arrays import namespace


def draw_lots(weight: Any, seed: int) -> Any:
    """A random number below 1 for each row that has weight, and 1 for the others.

    Rows without weight use up no number, so they change nothing for the rest.
    """
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed must be a whole number that is not negative, but is {seed!r}.")
    xp = namespace(weight)
    lots = xp.asarray(np.random.default_rng(seed).random(len(weight), np.float32))
    return xp.where(weight > 0, lots[xp.cumsum(weight > 0) - 1], 1)


def deal(strata: Any, lots: Any, n_folds: int) -> Any:
    """Each row's fold. Every stratum is spread evenly over the folds."""
    xp = namespace(strata, lots)
    return xp.argsort(xp.lexsort((lots, strata, lots == 1))) % n_folds
