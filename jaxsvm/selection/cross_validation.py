"""The data and folds that `grid_search`, `tune` and the searching estimators start from."""

import numbers
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from jaxsvm.fit.folds import assign_folds, draw_keys
from jaxsvm.fit.training import Training, prepare
from jaxsvm.kernels import Kernel
from jaxsvm.model import REGRESSORS
from jaxsvm.validation import Checks, Table, Vector, as_vector

# A number of folds, or each fold's training and test rows.
Folds: TypeAlias = int | Iterable[tuple[Vector, Vector]]


class CrossValidation:
    """`whole` is the training data on all rows, and `y` and `weight` are as the caller gave them.

    `splits` has each fold's training and test rows.
    """

    def __init__(
        self,
        task: str,
        kernel: Kernel,
        X: Table,
        y: Vector,
        sample_weight: Vector | None,
        class_weight: dict | str | None,
        folds: Folds,
        seed: int = 0,
    ) -> None:
        if class_weight is not None and task in REGRESSORS:
            raise ValueError("class_weight is for classifiers. Regression takes sample_weight.")
        self.whole = prepare(task, kernel, X, y, sample_weight, class_weight)
        self.y = as_vector(np.asarray(y), "y", self.whole.n_rows)
        self.weight = Checks().weights(sample_weight, len(self.y))
        self.splits = _index_splits(folds, self.whole, seed)
        self._task, self._class_weight = task, class_weight

    def trainings(self, kernels: Sequence[Kernel]) -> list[Training]:
        """The training data of each kernel and, within it, each fold.

        gamma="scale" and class_weight="balanced" see only the fold's training rows.
        """
        trainings = []
        for kernel in kernels:
            first = self._training(kernel, 0)
            rest = (self._training(kernel, fold) for fold in range(1, len(self.splits)))
            trainings += [first, *(training.replace(plain_X=first.plain_X) for training in rest)]
        return trainings

    def test_rows(self, training: int) -> np.ndarray:
        """Those of one of the `trainings`."""
        return self.splits[training % len(self.splits)][1]

    def _training(self, kernel: Kernel, fold: int) -> Training:
        X = self.whole.X
        kept = self.weight * np.bincount(self.splits[fold][0], minlength=len(self.y))
        try:
            training = prepare(self._task, kernel, X, self.y, kept, self._class_weight)
        except ValueError as error:
            raise ValueError(f"In fold {fold}: {error}") from error
        # Sparse rows were copied, and all folds can share one copy.
        return training.replace(
            X=X, plain_X=X if training.plain_X is training.X else training.plain_X
        )


def _index_splits(
    folds: Folds, training: Training, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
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
    fold = assign_folds(strata, draw_keys(training.weight, seed), int(folds))
    return [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(folds)]


def _checked_split(
    split: tuple[Vector, Vector], number: int, rows: int
) -> tuple[np.ndarray, np.ndarray]:
    try:
        train, test = (np.arange(rows)[np.asarray(part)] for part in split)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"Fold {number} must be a pair (train, test) of indices into the {rows} rows: {error}"
        ) from error
    if not (train.ndim == test.ndim == 1 and len(train) and len(test)):
        raise ValueError(f"Fold {number} must have a list of training rows, and one of test rows.")
    return train, test
