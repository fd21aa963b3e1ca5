"""The other formulations, scaled as in LIBSVM (Chang and Lin, 2011).

Below, w are the sample weights and W is their sum, so that weight k equals k copies of a row.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reference.checks import (
    MAX_ROWS,
    Array,
    as_gram,
    as_labels,
    as_nu,
    as_penalty,
    as_vector,
    as_weights,
)
from reference.minimise import minimise
from reference.program import EPS, Program

MAX_REGRESSION_ROWS = MAX_ROWS // 2  # two variables for each row


@dataclass(frozen=True)
class Solution:
    """The scores are K @ coef + intercept."""

    coef: Array
    intercept: float
    objective: float  # minus the minimum of the dual
    support: NDArray[np.intp]  # indices of the rows whose coefficient is not zero
    free: NDArray[np.intp]  # indices of the support vectors that are not at their bound


def solve_svr(
    K: ArrayLike,
    y: ArrayLike,
    C: float = 1.0,
    epsilon: float = 0.1,
    sample_weight: ArrayLike | None = None,
    loss: str = "epsilon_insensitive",
    fit_intercept: bool = True,
) -> Solution:
    """Minimise ½ cᵀKc - yᵀc + epsilon Σ (a + a*), where c = a - a*,

    subject to 0 ≤ a, a* ≤ C w and Σ c = 0. `loss` and `fit_intercept` act as in `solve_svc`.
    """
    if not 0 <= epsilon < np.inf:
        raise ValueError(f"epsilon must be finite and not negative, not {epsilon}")
    P, q, upper, signs = _regression_terms(K, y, C, sample_weight)
    squared = _is_squared(loss, "epsilon_insensitive")
    return _solve_signed(P, q + float(epsilon), upper, signs, len(q) // 2, squared, fit_intercept)


def solve_nu_svr(
    K: ArrayLike,
    y: ArrayLike,
    C: float = 1.0,
    nu: float = 0.5,
    sample_weight: ArrayLike | None = None,
) -> Solution:
    """Minimise ½ cᵀKc - yᵀc, where c = a - a*,

    subject to 0 ≤ a, a* ≤ C w and Σ a = Σ a* = C nu W / 2.
    """
    P, q, upper, signs = _regression_terms(K, y, C, sample_weight)
    total = as_nu(nu) * upper[signs > 0].sum() / 2
    return _solve_regression(Program(P, q, upper, *_equal_totals(signs, total)))


def solve_nu_svc(
    K: ArrayLike, y: ArrayLike, nu: float = 0.5, sample_weight: ArrayLike | None = None
) -> Solution:
    """Minimise ½ Σ_ij a_i a_j y_i y_j K_ij subject to 0 ≤ a ≤ w and Σ a = nu W / 2 in each class.

    Coefficients and intercept, but not the objective, are then divided by the margin.
    """
    K, nu = as_gram(K), as_nu(nu)
    weights = as_weights(sample_weight, len(K))
    y = as_labels(y, weights)
    largest_nu = 2 * min(weights[y > 0].sum(), weights[y < 0].sum()) / weights.sum()
    if nu > largest_nu * (1 + 4 * EPS):
        raise ValueError(f"nu={nu} is infeasible: the largest feasible nu is {largest_nu}")
    equalities = _equal_totals(y, nu * weights.sum() / 2)
    program = Program(np.outer(y, y) * K, np.zeros(len(y)), weights, *equalities)
    a = minimise(program)
    # On the margins, K @ (y * a) + positive = 0 in one class and ... + negative = 0 in the other.
    positive, negative = program.multipliers(a)
    margin, intercept = (negative - positive) / 2, (positive + negative) / 2
    if margin <= 1e-13 * (np.abs(K) @ a).max():
        raise ValueError(f"the classes overlap so much that nu={nu} leaves no margin; raise nu")
    return _solution(y * a / margin, intercept / margin, -program.objective(a), a < weights)


def solve_one_class(
    K: ArrayLike, nu: float = 0.5, sample_weight: ArrayLike | None = None
) -> Solution:
    """Minimise ½ aᵀKa subject to 0 ≤ a ≤ w and Σ a = nu W."""
    K = as_gram(K)
    weights = as_weights(sample_weight, len(K))
    total = np.array([as_nu(nu) * weights.sum()])
    program = Program(K, np.zeros(len(K)), weights, np.ones((1, len(K))), total)
    a = minimise(program)
    return _solution(a, program.multipliers(a)[0], -program.objective(a), a < weights)


def solve_svdd(K: ArrayLike, nu: float = 0.5, sample_weight: ArrayLike | None = None) -> Solution:
    """Minimise aᵀKa - Σ a_i K_ii subject to 0 ≤ a ≤ w / (nu W) and Σ a = 1 (Tax and Duin, 2004).

    The coefficients are 2a, and R² - ‖φ(x) - centre‖² is the score less k(x, x).
    """
    K = as_gram(K)
    weights = as_weights(sample_weight, len(K))
    upper = weights / (as_nu(nu) * weights.sum())
    program = Program(2 * K, -K.diagonal(), upper, np.ones((1, len(K))), np.ones(1))
    a = minimise(program)
    return _solution(2 * a, program.multipliers(a)[0], -program.objective(a), a < upper)


def solve_quantile(
    K: ArrayLike,
    y: ArrayLike,
    C: float = 1.0,
    quantile: float = 0.5,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> Solution:
    """Minimise ½ cᵀKc - yᵀc, where c = a - a* (Takeuchi, Le, Sears and Smola, 2006),

    subject to 0 ≤ a ≤ C quantile w, 0 ≤ a* ≤ C (1 - quantile) w and Σ c = 0.
    """
    if not 0 < quantile < 1:
        raise ValueError(f"quantile must lie between 0 and 1, not {quantile}")
    P, q, upper, signs = _regression_terms(K, y, C, sample_weight)
    upper = upper * np.where(signs > 0, quantile, 1 - quantile)
    return _solve_signed(P, q, upper, signs, len(q) // 2, False, fit_intercept)


def solve_svc(
    K: ArrayLike,
    y: ArrayLike,
    C: float = 1.0,
    sample_weight: ArrayLike | None = None,
    loss: str = "hinge",
    fit_intercept: bool = True,
) -> Solution:
    """Minimise ½ Σ_ij a_i a_j y_i y_j K_ij - Σ a subject to 0 ≤ a ≤ C w and Σ y a = 0.

    "squared_hinge" adds Σ a² / 4Cw and drops the upper bound. No intercept leaves the sum free.
    """
    K = as_gram(K)
    weights = as_weights(sample_weight, len(K))
    y, upper = as_labels(y, weights), as_penalty(C) * weights
    P, squared = np.outer(y, y) * K, _is_squared(loss, "hinge")
    return _solve_signed(P, -np.ones(len(y)), upper, y, len(y), squared, fit_intercept)


def _is_squared(loss: str, plain: str) -> bool:
    if loss not in (plain, f"squared_{plain}"):
        raise ValueError(f"loss must be {plain!r} or 'squared_{plain}', not {loss!r}")
    return loss != plain


def _solve_signed(
    P: Array, q: Array, upper: Array, signs: Array, rows: int, squared: bool, fit_intercept: bool
) -> Solution:
    """Solve for one or two variables to a row, whose signed sums are the coefficients."""
    count = len(q)
    if squared:
        P = P + np.diag(np.divide(0.5, upper, out=np.zeros(count), where=upper > 0))
        upper = np.where(upper > 0, np.inf, 0.0)
    if not fit_intercept:  # two slack variables that cost nothing undo the equality
        P, q, signs = np.pad(P, (0, 2)), np.pad(q, (0, 2)), np.append(signs, [1.0, -1.0])
        upper = np.append(upper, [2 * upper.sum()] * 2)
    program = Program(P, q, upper, signs[None, :], np.zeros(1))
    a = minimise(program)
    terms = (signs * a)[:count].reshape(-1, rows)
    # In a tube of no width both variables of a row can be positive, and cancel.
    coef = np.where(abs(terms.sum(0)) <= 64 * EPS * abs(terms).max(0), 0.0, terms.sum(0))
    limit = np.where(
        signs[:count].reshape(-1, rows) * coef > 0, upper[:count].reshape(-1, rows), 0
    ).sum(0)
    intercept = program.multipliers(a)[0] if fit_intercept else 0.0
    return _solution(coef, intercept, -program.objective(a), abs(coef) < limit)


def _equal_totals(signs: Array, total: float) -> tuple[Array, Array]:
    """A and b which say that the variables of each sign add up to `total`."""
    return np.array([np.maximum(signs, 0), np.minimum(signs, 0)]), np.array([total, -total])


def _regression_terms(
    K: ArrayLike, y: ArrayLike, C: float, sample_weight: ArrayLike | None
) -> tuple[Array, Array, Array, Array]:
    """P, q, the upper bounds and the signs of the stacked variables (a, a*)."""
    K = as_gram(K, MAX_REGRESSION_ROWS)
    y = as_vector("y", y, len(K))
    upper = as_penalty(C) * as_weights(sample_weight, len(K))
    P = np.block([[K, -K], [-K, K]])
    return P, np.concatenate([-y, y]), np.tile(upper, 2), np.repeat([1.0, -1.0], len(K))


def _solve_regression(program: Program) -> Solution:
    a = minimise(program)
    above, below = np.split(a, 2)
    # In a tube of no width both variables of a row can be positive, and cancel.
    coef = np.where(np.isclose(above, below, rtol=64 * EPS, atol=0), 0.0, above - below)
    # Two multipliers are the two edges of the tube, and the intercept lies midway.
    intercept = program.multipliers(a).mean()
    below_bound = np.abs(coef) < program.upper[: len(coef)]
    return _solution(coef, intercept, -program.objective(a), below_bound)


def _solution(coef: Array, intercept: float, objective: float, below_bound: np.ndarray) -> Solution:
    support = np.flatnonzero(coef)
    return Solution(coef, float(intercept), objective, support, support[below_bound[support]])
