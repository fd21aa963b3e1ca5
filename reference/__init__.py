"""Textbook support vector machines in NumPy and cvxopt, independent of jaxsvm."""

from reference import kernels
from reference.checks import MAX_ROWS, NotSeparableError, NotSolvedError
from reference.dual import DualSolution, dual_qp, solve_dual
from reference.family import (
    Solution,
    solve_nu_svc,
    solve_nu_svr,
    solve_one_class,
    solve_quantile,
    solve_svc,
    solve_svdd,
    solve_svr,
)
from reference.primal import Plane, solve_hard_margin

__all__ = [
    "MAX_ROWS",
    "DualSolution",
    "NotSeparableError",
    "NotSolvedError",
    "Plane",
    "Solution",
    "dual_qp",
    "kernels",
    "solve_dual",
    "solve_hard_margin",
    "solve_nu_svc",
    "solve_nu_svr",
    "solve_one_class",
    "solve_quantile",
    "solve_svc",
    "solve_svdd",
    "solve_svr",
]
