"""Solve a Program: cvxopt finds the optimum, and the KKT conditions, not its status, confirm it."""

import cvxopt
import numpy as np

from reference.active_set import polish
from reference.checks import Array, NotSolvedError
from reference.program import CVXOPT_OPTIONS, Program


def minimise(program: Program) -> Array:
    """The optimal variables. Those at a bound equal it exactly."""
    live = program.upper > 0  # a row of weight zero leaves the feasible set no interior
    P, A = program.P[np.ix_(live, live)], program.A[:, live]
    reduced = Program(P, program.q[live], program.upper[live], A, program.b)
    a = np.zeros_like(program.q)
    a[live] = polish(reduced, _interior_point(reduced))
    if program.q.any() and program.violation(a) > 1e-3 * np.abs(program.q).max():
        raise NotSolvedError(
            f"rounding leaves the KKT conditions violated by {program.violation(a):.3g}; "
            "scale the features or lower C"
        )
    return a


def _interior_point(program: Program) -> Array:
    """cvxopt's answer, with the variables that it is driving to a bound placed on it."""
    n = len(program.q)
    # cvxopt's tolerances are partly absolute, so bring variables and objective to about one.
    largest_P, largest_q = np.abs(program.P).max() or 1.0, np.abs(program.q).max()
    unit = min(program.upper.max(), max(largest_q / largest_P, np.abs(program.b).max() / n)) or 1.0
    cost = max(unit * largest_P, largest_q)
    G, h = program.inequalities()
    P, q = _convex(program.P) * (unit / cost), program.q / cost
    P, q, h, A, b = map(cvxopt.matrix, (P, q, h / unit, program.A, program.b / unit))
    try:
        result = cvxopt.solvers.qp(P, q, G, h, A, b, options=CVXOPT_OPTIONS)
    except (ValueError, ArithmeticError):
        return np.zeros(n)  # a factorisation broke down; polishing from zero is only slower
    a, slack, multiplier = (np.ravel(result[name]) for name in "xsz")
    active = slack < multiplier
    a = np.where(active[:n], 0.0, np.nan_to_num(a) * unit)
    at_upper = np.flatnonzero(np.isfinite(program.upper))[active[n:]]
    a[at_upper] = program.upper[at_upper]
    return a


def _convex(P: Array) -> Array:
    """P, lifted over the slightly negative eigenvalues that rounding gives a Gram matrix."""
    lowest, highest = np.linalg.eigvalsh(P)[[0, -1]]
    if lowest < -1e-4 * highest:
        raise ValueError(
            f"K is not positive semidefinite (it has the eigenvalue {lowest:.3g}), "
            "so the problem is not convex and no optimum can be certified"
        )
    return P + max(0.0, -2 * lowest) * np.eye(len(P))
