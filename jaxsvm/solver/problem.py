"""The interface between the drivers and the algorithms."""

from typing import NamedTuple, Protocol

from jaxsvm.backend.pytree import PyTree, static
from jaxsvm.backend.types import Array, Condition, Scalar, Tree
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution


class Problem(PyTree):
    """A QP, or a batch of them, with the `data` that its algorithm has prepared from the rows."""

    plan: Plan = static()
    data: Tree
    qp: QP
    goal: Goal


class Start(NamedTuple):
    """A feasible point, which is `warm` if it comes from an earlier solution.

    `known` is any vector c, best near the point, whose `scores` Kc are known. Both may be 0.
    `error` bounds the error of those scores in the worst case, or is infinite.
    """

    coef: Array
    known: Array
    scores: Array
    warm: Scalar
    error: Array


class Progress(NamedTuple):
    """What a driver needs to know of a state.

    `work` is what the last call did, in the units of its budget. `stage` names the steps that come
    next, so that only those need be compiled.
    """

    done: Condition
    violation: Scalar
    work: Scalar = 1
    stage: Scalar = 0


class Algorithm(Protocol):
    """Each algorithm is a module with these functions. Its state is a tree of its own."""

    def prepare(self, dataset: Dataset, plan: Plan) -> tuple[Tree, Tree]:
        """The data that serves every QP on these rows, and a cache or None.

        A cache travels as `state.cache`, and `advance` may overwrite its memory.
        """

    def init(self, problem: Problem, start: Start) -> Tree:
        """The first state."""

    def advance(self, problem: Problem, state: Tree, budget: Scalar, stage: int | None) -> Tree:
        """Work until `budget` is spent or `stage` ends. A stage of None allows every step."""

    def progress(self, problem: Problem, state: Tree) -> Progress:
        """How far the state has come."""

    def finish(self, problem: Problem, state: Tree) -> Solution:
        """Judge the state, which need not be done."""
