"""C-SVC (Cortes and Vapnik 1995) and nu-SVC (Schölkopf et al. 2000)."""

from typing import Self

import numpy as np

from jaxsvm.backend.arrays import absolute, stack_last
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.formulations.base import Formulation, WithCost, signed_box, zero_total, zeros
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.validation import Checks


class CSVC(WithCost):
    task, losses = "svc", ("hinge", "squared_hinge")

    def qp(self, y: Array, weight: Array) -> QP:
        box = signed_box(y, self.bound(y, weight))
        return QP(y[..., None, :], *box, zeros(y, 1), zero_total(y))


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
        return QP(zeros(y, 1), *signed_box(y, weight), group, stack_last([half, -half]))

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
