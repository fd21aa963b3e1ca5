"""The quadratic program that every dual is a case of, and its conditions of optimality."""

from dataclasses import dataclass

import cvxopt
import numpy as np

from reference.checks import Array

EPS = float(np.finfo(np.float64).eps)

# Passed with each call, so that cvxopt's global options neither matter nor change.
CVXOPT_OPTIONS = {"show_progress": False, "abstol": 1e-12, "reltol": 1e-12, "feastol": 1e-10}


@dataclass(frozen=True)
class Program:
    """Minimise ½ aᵀPa + qᵀa subject to 0 ≤ a ≤ upper and Aa = b.

    Each variable appears in exactly one row of A, with the sign +1 or -1.
    """

    P: Array
    q: Array
    upper: Array
    A: Array
    b: Array

    def objective(self, a: Array) -> float:
        return float(a @ self.P @ a / 2 + self.q @ a)

    def gradient(self, a: Array) -> Array:
        return self.P @ a + self.q

    def is_free(self, a: Array) -> np.ndarray:
        return (a > 0) & (a < self.upper)

    def inequalities(self) -> tuple[cvxopt.spmatrix, Array]:
        """The bounds as Ga ≤ h: first -a ≤ 0, then a ≤ upper wherever that is finite."""
        n, capped = len(self.q), np.flatnonzero(np.isfinite(self.upper)).tolist()
        columns = [*range(n), *capped]
        G = cvxopt.spmatrix([-1.0] * n + [1.0] * len(capped), range(len(columns)), columns)
        return G, np.concatenate([np.zeros(n), self.upper[capped]])

    def multiplier_limits(self, a: Array) -> tuple[Array, Array]:
        """The floor and the ceiling that each variable (column) sets on each multiplier (row).

        The KKT conditions ask for multipliers m such that gradient + Aᵀm is zero at the free
        variables, non-negative at 0 and non-positive at the upper bound. So `a` is optimal
        exactly when, in each row, no floor is above a ceiling.
        """
        exact = -self.A * self.gradient(a)
        can_rise, can_fall = a < self.upper, a > 0
        sets_floor = (self.A > 0) & can_rise | (self.A < 0) & can_fall
        sets_ceiling = (self.A > 0) & can_fall | (self.A < 0) & can_rise
        return np.where(sets_floor, exact, -np.inf), np.where(sets_ceiling, exact, np.inf)

    def violation(self, a: Array) -> float:
        floors, ceilings = self.multiplier_limits(a)
        return max(0.0, float((floors.max(axis=1) - ceilings.min(axis=1)).max()))

    def multipliers(self, a: Array) -> Array:
        """One for each equality: from its free variables, or else its interval's midpoint."""
        multipliers = []
        for floors, ceilings, signs in zip(*self.multiplier_limits(a), self.A, strict=True):
            free = self.is_free(a) & (signs != 0)
            ends = np.array([floors.max(), ceilings.min()])
            # An interval with one finite end, as at the largest nu, yields that end.
            multipliers.append(np.mean(floors[free] if free.any() else ends[np.isfinite(ends)]))
        return np.array(multipliers)
