"""Folds for cross-validation. A fold keeps every row, and gives weight 0 to those held out."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsvm.arrays import namespace
from jaxsvm.kernels import Kernel
from jaxsvm.model import REGRESSORS
from jaxsvm.training import Training, prepare


def checked_seed(seed: Any) -> int:
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise ValueError(f"seed must be a whole number that is not negative, but is {seed!r}.")
    return int(seed)


def draw_lots(weight: Any, seed: int) -> Any:
    """A random number below 1 for each row that has weight, and 1 for the others.

    Rows without weight use up no number, so they change nothing for the rest.
    """
    xp = namespace(weight)
    lots = xp.asarray(np.random.default_rng(checked_seed(seed)).random(len(weight), np.float32))
    return xp.where(weight > 0, lots[xp.cumsum(weight > 0) - 1], 1)


def deal(strata: Any, lots: Any, n_folds: int) -> Any:
    """Each row's fold. Every stratum is spread evenly over the folds."""
    xp = namespace(strata, lots)
    return xp.argsort(xp.lexsort((lots, strata, lots == 1))) % n_folds


def index_splits(folds: Any, training: Training, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test rows of each fold, from a number of folds or from such pairs.

    A number shuffles the rows, and spreads each class evenly.
    """
    if hasattr(folds, "get_n_splits"):
        raise ValueError("folds cannot be a splitter: pass its split(X, y).")
    if np.iterable(folds):
        splits = [_checked_split(split, i, training.n_rows) for i, split in enumerate(folds)]
        if not splits:
            raise ValueError("folds is empty. A generator of splits can be used only once.")
        return splits
    rows = np.count_nonzero(training.weight)
    if not isinstance(folds, numbers.Integral) or not 2 <= int(folds) <= rows:
        raise ValueError(f"folds must be a whole number from 2 to the {rows} rows, but is {folds}.")
    strata = np.zeros(training.n_rows) if training.labels is None else training.y
    fold = deal(strata, draw_lots(training.weight, seed), int(folds))
    return [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(folds)]


def _checked_split(split: Any, number: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        train, test = (np.arange(rows)[np.asarray(part)] for part in split)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"Fold {number} must be a pair (train, test) of indices into the {rows} rows: {error}"
        ) from error
    if not (train.ndim == test.ndim == 1 and len(train) and len(test)):
        raise ValueError(f"Fold {number} must have a list of training rows, and one of test rows.")
    return train, test


def fold_trainings(
    task: str,
    kernels: Sequence[Kernel],
    X: Any,
    y: Any,
    weight: np.ndarray,
    class_weight: Any,
    splits: list[tuple[np.ndarray, np.ndarray]],
) -> list[Training]:
    """The training data of each kernel and, within it, each fold. X has been prepared once.

    gamma="scale" and class_weight="balanced" see only the fold's training rows.
    """
    if class_weight is not None and task in REGRESSORS:
        raise ValueError("class_weight is for classifiers. Regression takes sample_weight.")
    trainings = []
    for kernel, (number, (train, _)) in itertools.product(kernels, enumerate(splits)):
        kept = weight * np.bincount(train, minlength=len(weight))
        try:
            trainings.append(prepare(task, kernel, X, y, kept, class_weight).replace(X=X))
        except ValueError as error:
            raise ValueError(f"In fold {number}: {error}") from error
    return trainings
