"""The hard-margin primal: minimise ½|w|² subject to y_i (w·x_i + b) ≥ 1."""

from dataclasses import dataclass

import cvxopt
import numpy as np
from numpy.typing import ArrayLike

from reference.checks import (
    Array,
    NotSeparableError,
    NotSolvedError,
    as_finite,
    as_labels,
    check_size,
    count_rows,
)
from reference.program import CVXOPT_OPTIONS


@dataclass(frozen=True)
class Plane:
    """The scores are X @ weights + intercept."""

    weights: Array
    intercept: float
    objective: float  # ½|w|²


def solve_hard_margin(X: ArrayLike, y: ArrayLike) -> Plane:
    """The widest plane between rows labelled -1 and +1."""
    check_size(count_rows(X), count_rows(X))
    X = as_finite("X", X, 2)
    y = as_labels(y, np.ones(len(X)))
    # Moving and magnifying the data moves and magnifies the plane, and makes |w| about one.
    centre = X.mean(axis=0)
    zoom = np.linalg.norm(_some_separating_weights(X - centre, y))
    points = (X - centre) * zoom

    width = X.shape[1]
    P, q = np.diag([1.0] * width + [0.0]), np.zeros(width + 1)
    G, h = _negated_margins(points, y), -np.ones(len(y))
    result = cvxopt.solvers.qp(
        *map(cvxopt.matrix, (P, q, G, h)), kktsolver="ldl", options=CVXOPT_OPTIONS
    )
    solution, slack, alpha = (np.ravel(result[name]) for name in "xsz")

    candidates = [solution[:width], _weights_through(points, y, slack < alpha)]
    w = min((_with_unit_margin(w, points, y) for w in candidates), key=lambda w: w @ w)
    gap = 1 - _lower_bound(points, y, alpha) / (w @ w / 2)
    if not gap <= 1e-7:
        raise NotSolvedError(
            f"cvxopt ended as {result['status']!r} with a relative duality gap of {gap:.3g}; "
            "scale the features"
        )
    intercept = 1 - (points[y > 0] @ w).min()
    w = w * zoom
    return Plane(w, float(intercept - centre @ w), float(w @ w / 2))


def _negated_margins(X: Array, y: Array) -> Array:
    """The matrix that takes (w, b) to -y_i (w·x_i + b)."""
    return -y[:, None] * np.column_stack([X, np.ones(len(X))])


def _some_separating_weights(X: Array, y: Array) -> Array:
    """Solve the linear program: maximise t subject to y_i (w·x_i + b) ≥ t and |w_k| ≤ 1."""
    n, width = X.shape
    spread = np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0), 1.0)
    box = np.eye(width, width + 2)
    G = np.vstack([np.column_stack([_negated_margins(X / spread, y), np.ones(n)]), box, -box])
    h = np.concatenate([np.zeros(n), np.ones(2 * width)])
    cost = np.append(np.zeros(width + 1), -1.0)
    options = CVXOPT_OPTIONS | {"abstol": 1e-10, "reltol": 1e-2}
    solution = np.ravel(cvxopt.solvers.lp(*map(cvxopt.matrix, (cost, G, h)), options=options)["x"])
    w = _with_unit_margin(solution[:width] / spread, X, y)
    if solution[-1] <= 1e-10 or np.isinf(w).any():
        raise NotSeparableError
    return w


def _with_unit_margin(w: Array, X: Array, y: Array) -> Array:
    """The multiple of w that just meets the constraints; infinite if there is none."""
    margin = ((X[y > 0] @ w).min() - (X[y < 0] @ w).max()) / 2
    return w / margin if margin > 0 else np.full_like(w, np.inf)


def _weights_through(X: Array, y: Array, on_margin: np.ndarray) -> Array:
    """The shortest w that puts the given rows exactly on their margins."""
    X, y = X[on_margin], y[on_margin]
    return np.linalg.lstsq(X[1:] - X[:1], y[1:] - y[:1], rcond=1e-12)[0]  # differences cancel b


def _lower_bound(X: Array, y: Array, alpha: Array) -> float:
    """The dual objective at the best feasible rescaling of alpha, which no plane can beat."""
    alpha = alpha / np.where(y > 0, alpha[y > 0].sum(), alpha[y < 0].sum())
    between_hulls = (alpha * y) @ X
    return float(2 / (between_hulls @ between_hulls))
