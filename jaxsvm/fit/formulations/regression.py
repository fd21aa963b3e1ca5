"""Regression within a tube of a given width, or of the width that nu implies."""

from typing import Self

import numpy as np

from jaxsvm.backend.arrays import stack_last
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.formulations.base import Formulation, WithCost, two_sides, zero_total, zeros
from jaxsvm.solver.qp import QP
from jaxsvm.validation import Checks


class SVR(WithCost):
    epsilon: Scalar
    task, sides = "svr", 2
    losses = "epsilon_insensitive", "squared_epsilon_insensitive"

    def _check(self, checks: Checks) -> Self:
        epsilon = checks.number(self.epsilon, "epsilon", zero=True)
        return super()._check(checks).replace(epsilon=epsilon)

    def qp(self, y: Array, weight: Array) -> QP:
        sides = two_sides(y, self.epsilon, self.bound(y, weight))
        return QP(*sides, zeros(y, 2), zero_total(y))


class NuSVR(Formulation):
    C: Scalar
    nu: Scalar
    task, sides = "nu_svr", 2

    def _check(self, checks: Checks) -> Self:
        return self.replace(C=checks.number(self.C, "C"), nu=checks.number(self.nu, "nu", most=1))

    def qp(self, y: Array, weight: Array) -> QP:
        half = self.C * self.nu * weight.sum(-1) / 2
        group = zeros(y, 2) + np.array([[0.0], [1.0]])
        total = stack_last([half, -half])
        return QP(*two_sides(y, 0.0, self.C * weight), group, total)
