"""Support vector data description (Tax and Duin 2004): the smallest sphere around most rows.

Its dual is that of one class, with the linear term k(x, x), which arrives as the target y.
"""

from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit.formulations.one_class import OneClass
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution


class SVDD(OneClass):
    task = "svdd"

    def qp(self, y: Array, weight: Array) -> QP:
        qp = super().qp(y, weight)
        return qp._replace(linear_term=(qp.total / 2 * y)[..., None, :])

    def goal(self, qp: QP, tol: Scalar, max_steps: Scalar) -> Goal:
        return super().goal(qp, tol / 2, max_steps)  # `read` may double the scores

    def guess(self, qp: QP, dual_coef: Array) -> Array:
        return (dual_coef * qp.total / 2)[..., None, :]

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Array, Scalar]:
        # The score is then R² - |φ(x) - centre|², once the model has subtracted k(x, x).
        factor = 2 / qp.total[..., 0]
        return factor * super().read(qp, goal, solution)[0], factor
