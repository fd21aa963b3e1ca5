"""The five kinds of SVM. Each builds the one QP, scaled as in LIBSVM, and reads its solution.

`y` is ±1 for a classifier, and `weight` is 0 for a row that takes no part. Both may have a first
axis for a batch of problems.
"""

from typing import ClassVar, NamedTuple, Self

import numpy as np

from jaxsvm.backend.arrays import absolute, stack_last
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.failures import stand_in
from jaxsvm.backend.pytree import PyTree
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.qp import QP, net
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.status import FitInfo
from jaxsvm.validation import Checks


class Formulation(PyTree):
    """The parameters of one kind of SVM."""

    task: ClassVar[str]
    sides: ClassVar[int] = 1  # variables for each row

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


class Fitted(NamedTuple):
    """One binary problem, or several along a first axis."""

    coef: Array
    intercept: Array
    weights: Array | None
    info: FitInfo


def read(formulation: Formulation, qp: QP, goal: Goal, solution: Solution) -> Fitted:
    intercept, factor = formulation.read(qp, goal, solution)
    info = solution.info.replace(kkt_violation=solution.info.kkt_violation * factor)
    factor = namespace(factor).asarray(factor)[..., None] if np.ndim(factor) else factor
    weights = None if solution.weights is None else solution.weights * factor
    return Fitted(net(solution.coef) * factor, intercept, weights, info)


def _bound(C: Scalar, weight: Array) -> Array:
    xp = namespace(C, weight)
    hard = np.inf == C  # kept out of the product, where 0 * inf would be NaN
    return xp.where(hard & (weight > 0), np.inf, xp.where(hard, 0.0, C) * weight)


def _signed_box(y: Array, bound: Array) -> tuple[Array, Array]:
    xp = namespace(y, bound)
    return xp.where(y > 0, 0.0, -bound)[..., None, :], xp.where(y > 0, bound, 0.0)[..., None, :]


def _two_sides(y: Array, margin: Scalar, bound: Array) -> tuple[Array, Array, Array]:
    xp = namespace(y, margin, bound)
    zero = xp.zeros_like(bound)
    return (
        xp.stack([y - margin, y + margin], -2),
        xp.stack([zero, -bound], -2),
        xp.stack([bound, zero], -2),
    )


def _zeros(y: Array, sides: int) -> np.ndarray:
    return np.zeros((*y.shape[:-1], sides, y.shape[-1]))


def _zero_total(y: Array) -> np.ndarray:
    return np.zeros((*y.shape[:-1], 1))


class CSVC(Formulation):
    C: Scalar
    task = "svc"

    def _check(self, checks: Checks) -> Self:
        return self.replace(C=checks.number(self.C, "C", most=np.inf))

    def qp(self, y: Array, weight: Array) -> QP:
        box = _signed_box(y, _bound(self.C, weight))
        return QP(y[..., None, :], *box, _zeros(y, 1), _zero_total(y))


class NuSVC(Formulation):
    nu: Scalar
    task = "nu_svc"

    def _check(self, checks: Checks) -> Self:
        return self.replace(nu=checks.number(self.nu, "nu", most=1))

    def check_sizes(self, first: Array, second: Array, checks: Checks) -> None:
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

    def qp(self, y: Array, weight: Array) -> QP:
        xp = namespace(self, y, weight)
        both_present = ((weight > 0) & (y > 0)).any(-1) & ((weight > 0) & (y <= 0)).any(-1)
        half = xp.where(both_present, self.nu * weight.sum(-1) / 2, 0)
        group = xp.where(y > 0, 0.0, 1.0)[..., None, :]
        return QP(_zeros(y, 1), *_signed_box(y, weight), group, stack_last([half, -half]))

    def goal(self, qp: QP, tol: Scalar, max_steps: Scalar) -> Goal:
        return Goal(tol, tol, max_steps, qp.total[..., 0] > 0)

    def guess(self, qp: QP, dual_coef: Array) -> Array:
        xp = namespace(qp, dual_coef)
        size = xp.maximum(absolute(dual_coef).sum(-1, keepdims=True), 1e-30)
        return (dual_coef * 2 * qp.total[..., :1] / size)[..., None, :]

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Array, Scalar]:
        xp = namespace(qp, solution)
        margin = (solution.bias[..., 1] - solution.bias[..., 0]) / 2
        factor = 1 / xp.where(margin > 1e-9, margin, 1)
        # If one class of a pair has no weight, the other always wins.
        winner = xp.sign((qp.upper + qp.lower).sum((-2, -1)))
        return xp.where(qp.total[..., 0] > 0, solution.bias.mean(-1) * factor, winner), factor


class SVR(Formulation):
    C: Scalar
    epsilon: Scalar
    task, sides = "svr", 2

    def _check(self, checks: Checks) -> Self:
        epsilon = checks.number(self.epsilon, "epsilon", zero=True)
        return self.replace(C=checks.number(self.C, "C", most=np.inf), epsilon=epsilon)

    def qp(self, y: Array, weight: Array) -> QP:
        sides = _two_sides(y, self.epsilon, _bound(self.C, weight))
        return QP(*sides, _zeros(y, 2), _zero_total(y))


class NuSVR(Formulation):
    C: Scalar
    nu: Scalar
    task, sides = "nu_svr", 2

    def _check(self, checks: Checks) -> Self:
        return self.replace(C=checks.number(self.C, "C"), nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Array, weight: Array) -> QP:
        half = self.C * self.nu * weight.sum(-1) / 2
        group = _zeros(y, 2) + np.array([[0.0], [1.0]])
        total = stack_last([half, -half])
        return QP(*_two_sides(y, 0.0, self.C * weight), group, total)


class OneClass(Formulation):
    nu: Scalar
    task = "one_class"

    def _check(self, checks: Checks) -> Self:
        return self.replace(nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Array, weight: Array) -> QP:
        zero = _zeros(weight, 1)
        return QP(zero, zero, weight[..., None, :], zero, (self.nu * weight.sum(-1))[..., None])

    def goal(self, qp: QP, tol: Scalar, max_steps: Scalar) -> Goal:
        tol = tol * namespace(qp).minimum(qp.total[..., 0], 1)  # a tiny nu makes every score tiny
        return Goal(0.75 * tol, 0.75 * tol, max_steps, False)  # `read` spends the rest

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Array, Scalar]:
        # Rows on the boundary must not fall outside it through the tolerance or through rounding:
        # then only rows at their bound are outliers, and those are at most a fraction nu.
        xp, bias = namespace(goal, solution), solution.safe_bias[..., 0]
        rounding = np.finfo(bias.dtype).eps ** 0.75 * abs(bias)
        room = xp.where(solution.info.converged, goal.tol * 2 / 3, np.inf)
        return bias + xp.minimum(rounding, room.astype(bias.dtype)), 1.0
