"""Gram matrices straight from their formulas: entry (i, j) is k(X[i], Z[j])."""

import numpy as np
from numpy.typing import ArrayLike

from reference.checks import Array, as_finite, check_size, count_rows


def linear(X: ArrayLike, Z: ArrayLike) -> Array:
    """x·z"""
    X, Z = _as_points(X, Z)
    return X @ Z.T


def polynomial(
    X: ArrayLike, Z: ArrayLike, degree: int, gamma: float = 1.0, coef0: float = 1.0
) -> Array:
    """(gamma x·z + coef0)^degree"""
    return (float(gamma) * linear(X, Z) + float(coef0)) ** float(degree)


def sigmoid(X: ArrayLike, Z: ArrayLike, gamma: float, coef0: float) -> Array:
    """tanh(gamma x·z + coef0)"""
    return np.tanh(float(gamma) * linear(X, Z) + float(coef0))


def rbf(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """exp(-r²)"""
    return np.exp(-squared_distances(X, Z, gamma))


def laplacian(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """exp(-r)"""
    return np.exp(-np.sqrt(squared_distances(X, Z, gamma)))


def matern32(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """(1 + s) exp(-s), where s = √3 r"""
    s = np.sqrt(3 * squared_distances(X, Z, gamma))
    return (1 + s) * np.exp(-s)


def matern52(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """(1 + s + s²/3) exp(-s), where s = √5 r"""
    s = np.sqrt(5 * squared_distances(X, Z, gamma))
    return (1 + s + s**2 / 3) * np.exp(-s)


def squared_distances(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """r² = Σ_k gamma_k (x_k - z_k)², with one gamma or one for each feature."""
    X, Z = _as_points(X, Z)
    gamma = np.asarray(gamma, dtype=np.float64)
    if gamma.shape not in ((), X.shape[1:]) or not (gamma >= 0).all():
        raise ValueError(f"gamma must be one non-negative number, or {X.shape[1]} of them")
    return np.array([(gamma * (x - Z) ** 2).sum(axis=1) for x in X])


def _as_points(X: ArrayLike, Z: ArrayLike) -> tuple[Array, Array]:
    check_size(count_rows(X), count_rows(Z))
    X, Z = as_finite("X", X, 2), as_finite("Z", Z, 2)
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features but Z has {Z.shape[1]}")
    return X, Z
