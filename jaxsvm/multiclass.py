"""How a task splits into binary problems, and how their coefficients make one model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsvm.arrays import is_traced, namespace
from jaxsvm.model import CLASSIFIERS
from jaxsvm.training import Training
from jaxsvm.voting import opponents


class Split(NamedTuple):
    """Problem p sets class first[p], as +1, against second[p], or against the rest if that is -1.

    `strategy` is "ovo" or "ovr", or None for a single problem. Without classes, `first` is None.
    """

    strategy: str | None
    first: Any
    second: Any

    @property
    def n_problems(self) -> int:
        return 1 if self.strategy is None else len(self.first)

    def problem(self, index: Any, y: Any, weight: Any) -> tuple[Any, Any]:
        """The targets and weights of one problem. Rows of other classes get weight 0."""
        if self.first is None:
            return y, weight
        xp, (first, second) = namespace(index, y, weight), self._classes(index)
        takes_part = (y == first) | (y == second) | (second < 0)
        return xp.where(y == first, 1.0, -1.0), xp.where(takes_part, weight, 0.0)

    def rows(self, y: np.ndarray) -> list[np.ndarray] | None:
        """The rows of each problem, or None if they all have every row."""
        if self.strategy != "ovo":
            return None
        order = np.argsort(y, kind="stable")
        members = np.split(order, np.cumsum(np.bincount(y, minlength=self.second[-1] + 1))[:-1])
        pairs = zip(self.first, self.second, strict=True)
        return [np.sort(np.concatenate([members[i], members[j]])) for i, j in pairs]

    def column(self, index: Any, y: Any) -> Any:
        """For rows of one problem, the column of `Model.dual_coef` that holds it."""
        if self.strategy != "ovo":
            return index + np.zeros(len(y), int)
        xp, (first, second) = namespace(index, y), self._classes(index)
        return xp.where(y == first, second - 1, first)

    def dual_coef(self, by_problem: Any, y: Any) -> Any:
        """`Model.dual_coef` from coefficients of shape (problems, rows)."""
        if self.strategy != "ovo":
            return by_problem.T if self.strategy else by_problem[0]
        pair = namespace(y).asarray(opponents(self.second[-1] + 1)[0])
        return by_problem[pair[y], np.arange(len(y))[:, None]]

    def _classes(self, index: Any) -> tuple[Any, Any]:
        if is_traced(index):
            return jnp.asarray(self.first)[index], jnp.asarray(self.second)[index]
        return self.first[index], self.second[index]  # an array each time would be quadratic


def split_task(task: str, training: Training, strategy: str = "ovo") -> Split:
    if strategy not in ("ovo", "ovr"):
        raise ValueError(f"multiclass must be 'ovo' or 'ovr', but is {strategy!r}.")
    if task not in CLASSIFIERS:
        return Split(None, None, None)
    k = training.n_classes
    if k == 2:
        return Split(None, (1,), (0,))
    first, second = np.triu_indices(k, 1) if strategy == "ovo" else (np.arange(k), np.full(k, -1))
    return Split(strategy, tuple(first.tolist()), tuple(second.tolist()))
