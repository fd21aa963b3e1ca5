"""How a task splits into binary problems, and how their coefficients make one model."""

import functools
from dataclasses import dataclass

import numpy as np

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array
from jaxsvm.fit.training import Training
from jaxsvm.model import CLASSIFIERS
from jaxsvm.model.voting import opponents, pairs
from jaxsvm.solver.matrices import Layout

_RUN_COST = 6  # entries that take a step as long as the start of a run does
_MOST_PADDED = 1.25  # times the rows, for which the plan leaves room
_LONGEST_RUN = 256  # beyond it, there is nothing to gain


@dataclass(frozen=True)
class Split:
    """`strategy` is "ovo" or "ovr", or None for a single problem. Other tasks have 0 classes.

    An `index` names one problem, or each of a batch, whose targets then have that first axis too.
    """

    strategy: str | None
    n_classes: int

    @functools.cached_property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """Each problem's class labelled +1, and the one that it faces, or -1 for all the rest."""
        if self.strategy == "ovr":
            return np.arange(self.n_classes, dtype=np.int32), np.full(self.n_classes, -1, np.int32)
        return pairs(self.n_classes) if self.strategy else pairs(2)[::-1]

    @property
    def n_problems(self) -> int:
        return len(self.sides[0])

    @property
    def n_columns(self) -> int:
        """Those of `Model.dual_coef`."""
        return self.n_classes - 1 if self.strategy == "ovo" else self.n_problems

    def problem(self, index: Array | int, y: Array, weight: Array) -> tuple[Array, Array]:
        """The targets and weights of a problem. Rows of other classes get weight 0."""
        if not self.n_classes:
            return y, weight
        xp, (first, second) = namespace(index, y, weight), self._classes(index)
        if self.strategy == "ovo":
            weight = xp.where((y == first) | (y == second), weight, 0.0)
        return xp.where(y == first, 1.0, -1.0), weight

    def column(self, index: Array | int, y: Array) -> Array:
        """For each row of a problem, the column of `Model.dual_coef` that holds its coefficient."""
        xp = namespace(index, y)
        if self.strategy != "ovo":
            return xp.asarray(index)[..., None] + np.zeros(y.shape, int)
        first, second = self._classes(index)
        return xp.where(y == first, second - 1, first)

    def dual_coef(self, by_problem: Array, y: Array) -> Array:
        """`Model.dual_coef` from coefficients of shape (problems, rows)."""
        if self.strategy != "ovo":
            return by_problem.T if self.strategy else by_problem[0]
        pair = namespace(y).asarray(opponents(self.n_classes)[0])
        return by_problem[pair[y], np.arange(len(y))[:, None]]

    def _classes(self, index: Array | int) -> tuple[Array, Array]:
        first, second = (namespace(index).asarray(side)[index][..., None] for side in self.sides)
        return first, second


class RowSets:
    """The rows of concrete problems: a set for each pair of classes, or else one for all.

    Rows that have no weight in any problem are left out.
    """

    def __init__(self, split: Split, y: Array, takes_part: Array) -> None:
        self.by_pair, self._order = split.strategy == "ovo", np.flatnonzero(takes_part)
        self.is_whole = not self.by_pair and len(self._order) == len(y)
        self.sizes = self._counts = np.array([len(self._order)])
        if self.by_pair:
            own = y[self._order]
            self._sides, self._order = split.sides, self._order[np.argsort(own, kind="stable")]
            self._counts = np.bincount(own, minlength=split.n_classes)
            self.sizes = self._counts[self._sides[0]] + self._counts[self._sides[1]]

    @functools.cached_property
    def layout(self) -> Layout:
        """That with the best length of run. Long runs are quicker to read, but need padding."""
        if not self.by_pair:
            return Layout(self._order, len(self._order))
        lengths = np.arange(1, min(self._counts.max(), _LONGEST_RUN) + 1)
        padded = _round_up(self._counts[:, None], lengths)
        totals, most = padded.sum(0), max(_MOST_PADDED * len(self._order), 1024)
        length = (
            int(np.where(totals <= most, totals**2 * (1 + _RUN_COST / lengths), np.inf).argmin())
            + 1
        )
        padded = padded[:, length - 1]
        own = np.arange(len(padded)).repeat(padded)
        rank = np.arange(len(own)) - (np.cumsum(padded) - padded)[own]
        return Layout(self._row(own, rank), length)

    def rows(self, sets: np.ndarray, least: int, in_runs: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows of these sets, padded to at least `least`, and the mask of the real ones.

        They are class by class, and `in_runs` of the layout if that is asked for.
        """
        if not self.by_pair:
            places = np.arange(max(len(self._order), 0 if self.is_whole or in_runs else least))
            return self._order.take(places, mode="clip")[None], places[None] < len(self._order)
        run, (first, second) = self.layout.run_length if in_runs else 1, self._sides
        first, second, padded = first[sets, None], second[sets, None], _round_up(self._counts, run)
        length = max(int((padded[first] + padded[second]).max()), least, 1)
        places = np.arange(length + -length % run)
        is_first = places < padded[first]
        own, rank = np.where(is_first, first, second), places - ~is_first * padded[first]
        is_real = rank < self._counts[own]
        # Past its end, a set repeats the first run of the layout.
        spare = self.layout.order[places % run] if in_runs else self._row(own, rank)
        return np.where(rank < padded[own], self._row(own, rank), spare), is_real

    def _row(self, own: np.ndarray, rank: np.ndarray) -> np.ndarray:
        """The row of this rank in each class, or else its last."""
        ends = np.cumsum(self._counts)[own]
        return self._order.take(np.minimum(ends - self._counts[own] + rank, ends - 1), mode="clip")


def _round_up(count: np.ndarray, unit: np.ndarray | int) -> np.ndarray:
    return -(-count // unit) * unit


def split_task(task: str, training: Training, strategy: str = "ovo") -> Split:
    if strategy not in ("ovo", "ovr"):
        raise ValueError(f"multiclass must be 'ovo' or 'ovr', but is {strategy!r}.")
    if task not in CLASSIFIERS:
        return Split(None, 0)
    return Split(None if training.n_classes == 2 else strategy, training.n_classes)
