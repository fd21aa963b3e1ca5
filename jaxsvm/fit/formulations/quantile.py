"""Quantile regression (Takeuchi, Le, Sears and Smola 2006), with the pinball loss."""

from typing import Self

from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.formulations.base import WithCost, zero_total, zeros
from jaxsvm.solver.qp import QP
from jaxsvm.validation import Checks


class Quantile(WithCost):
    quantile: Scalar
    task, losses = "quantile", ("pinball",)

    def _check(self, checks: Checks) -> Self:
        quantile = checks.number(self.quantile, "quantile")
        checks.require(quantile < 1, "quantile", "must be below 1", quantile)
        checks.number(self.C, "C")
        return super()._check(checks).replace(quantile=quantile)

    def qp(self, y: Array, weight: Array) -> QP:
        bound = self.bound(y, weight)[..., None, :]
        box = (self.quantile - 1) * bound, self.quantile * bound
        return QP(y[..., None, :], *box, zeros(y, 1), zero_total(y))
