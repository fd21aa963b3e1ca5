"""The five kinds of SVM. Each builds the one QP, scaled as in LIBSVM, and reads its solution.

`y` is ±1 for a classifier, and `weight` is 0 for a row that takes no part.
"""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxsvm.arrays import namespace
from jaxsvm.failures import stand_in
from jaxsvm.pytree import PyTree
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.status import FitInfo
from jaxsvm.validation import Checks


class Formulation(PyTree):
    """The parameters of one kind of SVM."""

    task: ClassVar[str]

    def checked(self, checks: Checks) -> Self:
        """A copy with its parameters checked and made plain numbers."""
        own = Checks()
        checked = self._check(own)
        checks.valid &= own.valid
        return stand_in(checked, own.valid)

    def _check(self, checks: Checks) -> Self:
        raise NotImplementedError

    def qp(self, y: Any, weight: Any) -> QP:
        raise NotImplementedError

    def goal(self, qp: QP, tol: Any, max_steps: Any) -> Goal:
        return Goal(tol, tol, max_steps, False)

    def guess(self, qp: QP, dual_coef: Any) -> Any:
        """A start for the QP from the coefficients of an earlier model."""
        return namespace(qp, dual_coef).broadcast_to(dual_coef[None], qp.target.shape)

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Any, Any]:
        """The intercept, and the factor that turns the solution's scores into the model's."""
        return solution.offset.mean(), 1.0


class Fitted(NamedTuple):
    """One binary problem, or several along a first axis."""

    coef: Any
    intercept: Any
    weights: Any
    info: FitInfo


def read(formulation: Formulation, qp: QP, goal: Goal, solution: Solution) -> Fitted:
    intercept, factor = formulation.read(qp, goal, solution)
    info = solution.info.replace(kkt_violation=solution.info.kkt_violation * factor)
    weights = None if solution.weights is None else solution.weights * factor
    return Fitted(solution.coef.sum(0) * factor, intercept, weights, info)


def _bound(C: Any, weight: Any) -> Any:
    xp = namespace(C, weight)
    hard = np.inf == C  # kept out of the product, where 0 * inf would be NaN
    return xp.where(hard & (weight > 0), np.inf, xp.where(hard, 0.0, C) * weight)


def _signed_box(y: Any, bound: Any) -> tuple[Any, Any]:
    xp = namespace(y, bound)
    return xp.where(y > 0, 0.0, -bound)[None], xp.where(y > 0, bound, 0.0)[None]


def _two_sides(y: Any, margin: Any, bound: Any) -> tuple[Any, Any, Any]:
    xp = namespace(y, margin, bound)
    zero = xp.zeros_like(bound)
    return xp.stack([y - margin, y + margin]), xp.stack([zero, -bound]), xp.stack([bound, zero])


class CSVC(Formulation):
    C: Any
    task = "svc"

    def _check(self, checks: Checks) -> Self:
        return self.replace(C=checks.number(self.C, "C", most=np.inf))

    def qp(self, y: Any, weight: Any) -> QP:
        box = _signed_box(y, _bound(self.C, weight))
        return QP(y[None], *box, np.zeros((1, len(y))), np.zeros(1))


class NuSVC(Formulation):
    nu: Any
    task = "nu_svc"

    def _check(self, checks: Checks) -> Self:
        return self.replace(nu=checks.number(self.nu, "nu", most=1))

    def check_sizes(self, first: Any, second: Any, checks: Checks) -> None:
        """Check nu against the total weights of the two sides of each binary problem."""
        xp = namespace(first, second)
        smaller = xp.minimum(first, second)
        most = xp.where(
            smaller > 0, 2 * smaller / xp.where(smaller > 0, first + second, 1), 1
        ).min()
        shown = "" if xp is not np else f"{np.floor(most * 1e6 + 1e-6) / 1e6:g}"
        rule = f"is infeasible: for classes of these sizes the largest feasible nu is {shown}"
        checks.require(
            self.nu <= most * (1 + 4 * xp.finfo(most.dtype).eps), "The specified nu", rule
        )

    def qp(self, y: Any, weight: Any) -> QP:
        xp = namespace(self, y, weight)
        both_present = ((weight > 0) & (y > 0)).any() & ((weight > 0) & (y <= 0)).any()
        half = xp.where(both_present, self.nu * weight.sum() / 2, 0)
        group = xp.where(y > 0, 0.0, 1.0)[None]
        return QP(np.zeros((1, len(y))), *_signed_box(y, weight), group, xp.stack([half, -half]))

    def goal(self, qp: QP, tol: Any, max_steps: Any) -> Goal:
        return Goal(tol, tol, max_steps, qp.total[0] > 0)

    def guess(self, qp: QP, dual_coef: Any) -> Any:
        xp = namespace(qp, dual_coef)
        return dual_coef[None] * 2 * qp.total[0] / xp.maximum(abs(dual_coef).sum(), 1e-30)

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Any, Any]:
        xp = namespace(qp, solution)
        margin = (solution.offset[1] - solution.offset[0]) / 2
        factor = 1 / xp.where(margin > 1e-9, margin, 1)
        # If one class of a pair has no weight, the other always wins.
        winner = xp.sign((qp.upper + qp.lower).sum())
        return xp.where(qp.total[0] > 0, solution.offset.mean() * factor, winner), factor


class SVR(Formulation):
    C: Any
    epsilon: Any
    task = "svr"

    def _check(self, checks: Checks) -> Self:
        epsilon = checks.number(self.epsilon, "epsilon", zero=True)
        return self.replace(C=checks.number(self.C, "C", most=np.inf), epsilon=epsilon)

    def qp(self, y: Any, weight: Any) -> QP:
        sides = _two_sides(y, self.epsilon, _bound(self.C, weight))
        return QP(*sides, np.zeros((2, len(y))), np.zeros(1))


class NuSVR(Formulation):
    C: Any
    nu: Any
    task = "nu_svr"

    def _check(self, checks: Checks) -> Self:
        return self.replace(C=checks.number(self.C, "C"), nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Any, weight: Any) -> QP:
        half = self.C * self.nu * weight.sum() / 2
        group = np.repeat([[0.0], [1.0]], len(y), axis=1)
        total = namespace(half).stack([half, -half])
        return QP(*_two_sides(y, 0.0, self.C * weight), group, total)


class OneClass(Formulation):
    nu: Any
    task = "one_class"

    def _check(self, checks: Checks) -> Self:
        return self.replace(nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Any, weight: Any) -> QP:
        zero = np.zeros((1, len(weight)))
        return QP(zero, zero, weight[None], zero, (self.nu * weight.sum())[None])

    def goal(self, qp: QP, tol: Any, max_steps: Any) -> Goal:
        tol = tol * namespace(qp).minimum(qp.total[0], 1)  # a tiny nu makes every score tiny
        return Goal(0.75 * tol, 0.75 * tol, max_steps, False)  # `read` spends the rest

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Any, Any]:
        # Rows on the boundary must not fall outside it through the tolerance or through rounding:
        # then only rows at their bound are outliers, and those are at most a fraction nu.
        xp, offset = namespace(goal, solution), solution.safe_offset[0]
        rounding = np.finfo(offset.dtype).eps ** 0.75 * abs(offset)
        room = xp.where(solution.info.converged, goal.tol * 2 / 3, np.inf)
        return offset + xp.minimum(rounding, room.astype(offset.dtype)), 1.0
