"""The dual of the soft-margin and hard-margin classifier.

maximise    Σ alpha_i - ½ Σ_ij alpha_i alpha_j y_i y_j K_ij
subject to  0 ≤ alpha_i ≤ C w_i  and  Σ y_i alpha_i = 0
"""

from dataclasses import dataclass, replace

import cvxopt
import numpy as np
from numpy.typing import ArrayLike, NDArray

from reference.checks import Array, NotSeparableError, as_gram, as_labels, as_penalty, as_weights
from reference.minimise import minimise
from reference.program import Program


@dataclass(frozen=True)
class DualSolution:
    """The scores are K @ (y * alpha) + intercept."""

    alpha: Array
    intercept: float
    objective: float
    support: NDArray[np.intp]  # indices of the rows with alpha > 0
    free: NDArray[np.intp]  # indices of the rows with 0 < alpha < C w


def dual_qp(
    K: ArrayLike, y: ArrayLike, C: float = 1.0, sample_weight: ArrayLike | None = None
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """P, q, G, h, A, b of: minimise ½ aᵀPa + qᵀa subject to Ga ≤ h and Aa = b."""
    program = _dual_program(K, y, C, sample_weight)
    G, h = program.inequalities()
    return program.P, program.q, np.array(cvxopt.matrix(G)), h, program.A, program.b


def solve_dual(
    K: ArrayLike, y: ArrayLike, C: float = 1.0, sample_weight: ArrayLike | None = None
) -> DualSolution:
    """Solve the dual for a Gram matrix and labels ±1. C=inf gives the hard margin."""
    program = _dual_program(K, y, C, sample_weight)
    if np.isinf(C):
        _check_separable(program)
    alpha = minimise(program)
    return DualSolution(
        alpha=alpha,
        intercept=float(program.multipliers(alpha)[0]),
        objective=-program.objective(alpha),
        support=np.flatnonzero(alpha),
        free=np.flatnonzero(program.is_free(alpha)),
    )


def _dual_program(K: ArrayLike, y: ArrayLike, C: float, sample_weight: ArrayLike | None) -> Program:
    K = as_gram(K)
    weights = as_weights(sample_weight, len(K))
    y = as_labels(y, weights)
    upper = np.where(weights > 0, as_penalty(C, allow_infinite=True), 0.0) * weights
    return Program(np.outer(y, y) * K, -np.ones(len(y)), upper, A=y[None, :], b=np.zeros(1))


def _check_separable(dual: Program) -> None:
    """The dual is bounded exactly when the convex hulls of the classes are some way apart."""
    each_class = np.vstack([dual.A > 0, dual.A < 0]).astype(np.float64)
    nearest_points = replace(dual, q=np.zeros_like(dual.q), A=each_class, b=np.ones(2))
    a = minimise(nearest_points)
    squared_distance = a @ dual.P @ a
    if squared_distance <= 1e-13 * (a @ np.abs(dual.P) @ a):
        raise NotSeparableError
