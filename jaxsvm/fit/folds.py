"""Folds for cross-validation. A fold keeps every row, and gives weight 0 to those held out."""

import numbers

import numpy as np

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array


def checked_seed(seed: object) -> int:
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise ValueError(f"seed must be a whole number that is not negative, but is {seed!r}.")
    return int(seed)


def draw_keys(weight: Array, seed: int) -> Array:
    """A random number below 1 for each row that has weight, and 1 for the others.

    Rows without weight use up no number, so they change nothing for the rest.
    """
    xp = namespace(weight)
    keys = xp.asarray(np.random.default_rng(checked_seed(seed)).random(len(weight), np.float32))
    return xp.where(weight > 0, keys[xp.cumsum(weight > 0) - 1], 1)


def assign_folds(strata: Array, keys: Array, n_folds: int) -> Array:
    """Each row's fold. Every stratum is spread evenly over the folds."""
    xp = namespace(strata, keys)
    return xp.argsort(xp.lexsort((keys, strata, keys == 1))) % n_folds
