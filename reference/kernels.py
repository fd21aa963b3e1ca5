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


def rational_quadratic(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike, alpha: float) -> Array:
    """(1 + r² / alpha)^-alpha"""
    return (1 + squared_distances(X, Z, gamma) / float(alpha)) ** -float(alpha)


def periodic(X: ArrayLike, Z: ArrayLike, period: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """exp(-Σ_k gamma_k sin²(π (x_k - z_k) / period_k))"""
    X, Z = _as_points(X, Z)
    gamma, period = _per_feature(gamma, X), np.asarray(period, dtype=np.float64)
    return np.exp([-(gamma * np.sin(np.pi * (x - Z) / period) ** 2).sum(axis=1) for x in X])


def chi2(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike = 1.0) -> Array:
    """exp(-Σ_k gamma_k (x_k - z_k)² / (x_k + z_k)), where 0 / 0 is 0"""
    X, Z = _as_points(X, Z)
    if (X < 0).any() or (Z < 0).any():
        raise ValueError("the chi-squared kernel needs features that are not negative")
    gamma = _per_feature(gamma, X)
    return np.exp([-(gamma * _ratio((x - Z) ** 2, x + Z, 0)).sum(axis=1) for x in X])


def cosine(X: ArrayLike, Z: ArrayLike) -> Array:
    """x·z / (|x| |z|), where 0 / 0 is 0"""
    X, Z = _as_points(X, Z)
    return _ratio(X @ Z.T, np.outer(np.linalg.norm(X, axis=1), np.linalg.norm(Z, axis=1)), 0)


def tanimoto(X: ArrayLike, Z: ArrayLike) -> Array:
    """x·z / (|x|² + |z|² - x·z), where 0 / 0 is 1"""
    X, Z = _as_points(X, Z)
    return _ratio(X @ Z.T, np.add.outer((X**2).sum(axis=1), (Z**2).sum(axis=1)) - X @ Z.T, 1)


def constant(X: ArrayLike, Z: ArrayLike, value: float = 1.0) -> Array:
    """value"""
    X, Z = _as_points(X, Z)
    return np.full((len(X), len(Z)), float(value))


def squared_distances(X: ArrayLike, Z: ArrayLike, gamma: ArrayLike) -> Array:
    """r² = Σ_k gamma_k (x_k - z_k)², with one gamma or one for each feature."""
    X, Z = _as_points(X, Z)
    gamma = _per_feature(gamma, X)
    return np.array([(gamma * (x - Z) ** 2).sum(axis=1) for x in X])


def _per_feature(gamma: ArrayLike, X: Array) -> Array:
    gamma = np.asarray(gamma, dtype=np.float64)
    if gamma.shape not in ((), X.shape[1:]) or not (gamma >= 0).all():
        raise ValueError(f"gamma must be one non-negative number, or {X.shape[1]} of them")
    return gamma


def _ratio(top: Array, bottom: Array, at_zero: float) -> Array:
    return np.divide(top, bottom, out=np.full(top.shape, float(at_zero)), where=bottom != 0)


def _as_points(X: ArrayLike, Z: ArrayLike) -> tuple[Array, Array]:
    check_size(count_rows(X), count_rows(Z))
    X, Z = as_finite("X", X, 2), as_finite("Z", Z, 2)
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features but Z has {Z.shape[1]}")
    return X, Z
