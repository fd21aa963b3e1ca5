"""What a formulation is: it builds the one QP, scaled as in LIBSVM, and reads its solution.

`y` is ±1 for a classifier, and `weight` is 0 for a row that takes no part. Both may have a first
axis for a batch of problems.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import numpy as np

from jaxsvm.backend.engine import namespace, stop_gradient
from jaxsvm.backend.failures import stand_in
from jaxsvm.backend.pytree import PyTree, static
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.qp import QP, net
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.status import FitInfo, Status
from jaxsvm.validation import Checks


class Formulation(PyTree):
    """The parameters of one kind of SVM."""

    task: ClassVar[str]
    sides: ClassVar[int] = 1  # variables for each row

    @property
    def is_squared(self) -> bool:
        """Whether the loss is squared."""
        return False

    @property
    def is_plain(self) -> bool:
        """Whether `qp` is the whole problem. Otherwise `fit/augmented.py` adds to it."""
        return True

    def takes_part(self, has_weight: Array) -> Array:
        """A mask of the rows that have variables."""
        return has_weight

    def checked(self, checks: Checks) -> Self:
        """A copy with its parameters checked and made plain numbers."""
        own = Checks()
        checked = self._check(own)
        checks.valid &= own.valid
        return stand_in(checked, own.valid)

    def _check(self, checks: Checks) -> Self:
        raise NotImplementedError

    def qp(self, y: Array, weight: Array) -> QP:
        raise NotImplementedError

    def goal(self, qp: QP, tol: Scalar, max_steps: Scalar) -> Goal:
        return Goal(tol, tol, max_steps, False)

    def guess(self, qp: QP, dual_coef: Array) -> Array:
        """A start for the QP from the coefficients of an earlier model."""
        return namespace(qp, dual_coef).broadcast_to(dual_coef[..., None, :], qp.linear_term.shape)

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Array, Scalar]:
        """The intercept, and the factor that turns the solution's scores into the model's."""
        return (solution.bias[..., 0] + solution.bias[..., -1]) / 2, 1.0


class WithCost(Formulation):
    """Minimise ½‖w‖² + C Σ weight loss. The loss may be squared, and the intercept held at 0."""

    C: Scalar
    _: dataclasses.KW_ONLY
    loss: str | None = static(default=None)  # by default the first of `losses`
    fit_intercept: bool = static(default=True)
    losses: ClassVar[tuple[str, ...]]

    @property
    def is_squared(self) -> bool:
        return self.loss not in (None, self.losses[0])

    @property
    def is_plain(self) -> bool:
        return self.fit_intercept and not self.is_squared

    def _check(self, checks: Checks) -> Self:
        if self.loss not in (None, *self.losses):
            raise ValueError(f"loss must be one of {self.losses}, but is {self.loss!r}.")
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False, but is {self.fit_intercept!r}.")
        return self.replace(C=checks.number(self.C, "C", most=np.inf if self.is_plain else None))

    def bound(self, y: Array, weight: Array) -> Array:
        """The largest size of each coefficient."""
        if not self.is_squared:
            return cost_bound(self.C, weight)
        # A coefficient is 2 C weight error. No row's loss exceeds that of the whole model w = 0, so
        # the optimum is at most half this bound. At a weight of 0 only its derivative matters.
        xp, total = namespace(self, y, weight), (weight * (y * y + 1)).sum(-1, keepdims=True)
        never_met = stop_gradient(4 * self.C * xp.sqrt(weight * total))
        return xp.where(weight > 0, never_met, 2 * self.C * weight)


class Fitted(NamedTuple):
    """One binary problem, or several along a first axis."""

    coef: Array
    intercept: Array
    weights: Array | None
    info: FitInfo


def read(formulation: Formulation, qp: QP, goal: Goal, solution: Solution) -> Fitted:
    intercept, factor = formulation.read(qp, goal, solution)
    info = solution.info.replace(kkt_violation=solution.info.kkt_violation * factor)
    if formulation.is_squared:
        # Only an indefinite kernel reaches the bounds that stand in for none. That is no optimum.
        xp, size = namespace(qp, solution), abs(net(solution.coef))
        at_bound = (size > 0.99 * xp.maximum(qp.upper, -qp.lower).max(-2)).any(-1)
        info = info.replace(code=xp.where(at_bound & info.usable, Status.STALLED.value, info.code))
    factor = namespace(factor).asarray(factor)[..., None] if np.ndim(factor) else factor
    weights = None if solution.weights is None else solution.weights * factor
    return Fitted(net(solution.coef) * factor, intercept, weights, info)


def cost_bound(C: Scalar, weight: Array) -> Array:
    xp = namespace(C, weight)
    hard = np.inf == C  # kept out of the product, where 0 * inf would be NaN
    return xp.where(hard & (weight > 0), np.inf, xp.where(hard, 0.0, C) * weight)


def signed_box(y: Array, bound: Array) -> tuple[Array, Array]:
    xp = namespace(y, bound)
    return xp.where(y > 0, 0.0, -bound)[..., None, :], xp.where(y > 0, bound, 0.0)[..., None, :]


def two_sides(y: Array, margin: Scalar, bound: Array) -> tuple[Array, Array, Array]:
    xp = namespace(y, margin, bound)
    zero = xp.zeros_like(bound)
    return (
        xp.stack([y - margin, y + margin], -2),
        xp.stack([zero, -bound], -2),
        xp.stack([bound, zero], -2),
    )


def zeros(y: Array, sides: int) -> np.ndarray:
    return np.zeros((*y.shape[:-1], sides, y.shape[-1]))


def zero_total(y: Array) -> np.ndarray:
    return np.zeros((*y.shape[:-1], 1))
