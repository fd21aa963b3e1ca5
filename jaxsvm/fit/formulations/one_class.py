"""The one-class SVM (Schölkopf et al. 2001)."""

from typing import Self

import numpy as np

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.formulations.base import Formulation, zeros
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.validation import Checks


class OneClass(Formulation):
    nu: Scalar
    task = "one_class"

    def _check(self, checks: Checks) -> Self:
        return self.replace(nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Array, weight: Array) -> QP:
        zero = zeros(weight, 1)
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
