"""Take an approximate solution to the exact one, to rounding.

An interior-point method never reaches a bound, so its answer alone cannot say which rows are
support vectors. The primal active-set method (Nocedal and Wright, Numerical Optimization,
chapter 16) can: it solves the KKT equations of the free variables, fixes any variable that meets
a bound on the way, and releases those that the multipliers say should not be fixed.
"""

import numpy as np

from reference.checks import Array, NotSolvedError
from reference.program import EPS, Program


def polish(program: Program, start: Array) -> Array:
    """A point whose KKT conditions hold to within the rounding error of its gradient."""
    a = _meet_equalities(program, start)
    for _ in range(200 + 20 * len(a)):
        noise = EPS * (np.abs(program.P) @ a + np.abs(program.q))
        pair = _violating_pair(program, a, 16 * noise)
        if pair is None:
            return _drop_leftovers(program, a)
        newton = _newton_direction(program, a, 4 * noise)
        a = _line_search(program, a, newton if newton.any() else pair)
    raise NotSolvedError(
        f"the KKT conditions are still violated by {program.violation(a):.3g}; "
        "scale the features or lower C"
    )


def _meet_equalities(program: Program, start: Array) -> Array:
    """Move variables, the free ones first, until Aa = b."""
    a = np.clip(start, 0, program.upper)
    for signs, total in zip(program.A, program.b, strict=True):
        for i in np.argsort(~program.is_free(a), kind="stable"):
            shortfall = total - signs @ a
            if abs(shortfall) <= 4 * EPS * a.sum():
                break
            a[i] = np.clip(a[i] + signs[i] * shortfall, 0, program.upper[i])
    return a


def _violating_pair(program: Program, a: Array, slack: Array) -> Array | None:
    """A feasible descent direction in two variables, or None at the optimum."""
    floors, ceilings = program.multiplier_limits(a)
    floors, ceilings = floors - slack, ceilings + slack
    gaps = floors.max(axis=1) - ceilings.min(axis=1)
    row = gaps.argmax()
    if gaps[row] <= 0:
        return None
    direction = np.zeros_like(a)
    direction[[floors[row].argmax(), ceilings[row].argmin()]] = 1, -1
    return direction * program.A[row]


def _newton_direction(program: Program, a: Array, noise: Array) -> Array:
    """Towards the minimum over the free variables; zero if they are there already."""
    free, direction = program.is_free(a), np.zeros_like(a)
    A, P = program.A[:, free], program.P[np.ix_(free, free)]
    A = A[A.any(axis=1)]
    if free.sum() == len(A):
        return direction
    null_space = np.linalg.svd(A).Vh[len(A) :].T
    curvatures, rotation = np.linalg.eigh(null_space.T @ P @ null_space)
    axes = null_space @ rotation
    slopes = program.gradient(a)[free] @ axes
    slopes[slopes**2 <= noise[free] ** 2 @ axes**2] = 0
    # Along a flat axis (a singular P) the step is so long that it ends at a bound.
    least_curvature = EPS * np.abs(P).max() or 1.0
    direction[free] = -axes @ (slopes / np.maximum(curvatures, least_curvature))
    return direction


def _line_search(program: Program, a: Array, direction: Array) -> Array:
    """The lowest point along `direction` that is within the bounds."""
    bound_ahead = np.where(direction > 0, program.upper, 0.0)
    room = np.divide(bound_ahead - a, direction, out=np.full_like(a, np.inf), where=direction != 0)
    slope, curvature = program.gradient(a) @ direction, direction @ program.P @ direction
    step = min(room.min(), abs(slope) / curvature if curvature > 0 else np.inf)
    if np.isinf(step):
        raise NotSolvedError("the dual is unbounded to working precision; use a finite C")
    return np.where(room <= step * (1 + 64 * EPS), bound_ahead, a + step * direction)


def _drop_leftovers(program: Program, a: Array) -> Array:
    """Fix variables that are free only because they hold an equality's rounding error."""
    nearest_bound = np.where(a > program.upper / 2, program.upper, 0.0)
    for members in program.A != 0:
        if np.abs(a - nearest_bound)[members].sum() <= 64 * EPS * a.sum():
            a = np.where(members, nearest_bound, a)
    return a
