"""Each built-in kernel, between a graph's rows X and constant rows Z.

If Z is None, the result is a column with the kernel between each row of X and itself.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from jaxsvm import kernels
from jaxsvm.files.archive import ModelFileError
from jaxsvm.files.onnx.graph import Value
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import as_number, built_in_type
from jaxsvm.kernels.radial import DistanceKernel
from jaxsvm.kernels.wrappers import column_indices

# The r² from the centre at which the product form's rounding would reach 1e-10, or for the
# Laplacian kernel's root 1e-6.
_FAR, _FAR_FOR_A_CUSP = 1e5, 1e3
_TINY = 1e-30  # onnxruntime drops the addition of a number that is 0 in float32


def gram(kernel: Kernel, X: Value, Z: np.ndarray | None, width: int) -> Value:
    if built_in_type(kernel) is None:
        name = type(kernel).__name__
        raise ModelFileError(f"ONNX cannot hold a {name} kernel, whose code is your own")
    parts = (gram(part, X, Z, width) for part in kernel.parts().values())
    gamma = np.ones(width) * as_number(getattr(kernel, "gamma", 1.0))
    match kernel:
        case kernels.Sum() | kernels.Product():
            return functools.reduce(
                operator.add if isinstance(kernel, kernels.Sum) else operator.mul, parts
            )
        case kernels.Scaled():
            return next(parts) * kernel.scale
        case kernels.Power():
            return next(parts).apply("Pow", kernel.degree)
        case kernels.Columns():
            own = column_indices(kernel, width)
            return gram(kernel.kernel, X.take(own, 1), None if Z is None else Z[:, own], len(own))
        case kernels.Constant():
            return _zeros(X, Z) + kernel.value
        case kernels.Precomputed():
            assert Z is not None
            return X.take(Z[:, 0], 1)
        case kernels.Linear():
            return _inner(X, Z, gamma)
        case kernels.Polynomial():
            return (_inner(X, Z, gamma) + kernel.coef0).apply("Pow", kernel.degree)
        case kernels.Sigmoid():
            return (_inner(X, Z, gamma) + kernel.coef0).apply("Tanh")
        case kernels.Cosine() | kernels.Tanimoto():
            return _normalised(kernel, X, Z, gamma)
        case kernels.Chi2():
            return _exp_neg(
                _by_feature(lambda x, z: (x - z) * (x - z) / (x + z + _TINY), X, Z, gamma)
            )
        case kernels.Periodic():
            turns = np.pi / (np.ones(width) * as_number(kernel.period))
            return _exp_neg(_by_feature(_squared_sine, X, Z, gamma, turns))
    assert isinstance(kernel, DistanceKernel)
    far = _FAR_FOR_A_CUSP if isinstance(kernel, kernels.Laplacian) else _FAR
    return _profile(kernel, _squared_distances(X, Z, gamma, far))


def _exp_neg(value: Value) -> Value:
    return (0 - value).apply("Exp")


def _zeros(X: Value, Z: np.ndarray | None) -> Value:
    return X.take(np.zeros(1), 1) * np.zeros(1 if Z is None else len(Z))


def _inner(X: Value, Z: np.ndarray | None, gamma: np.ndarray) -> Value:
    return (X * X) @ gamma[:, None] if Z is None else X @ (Z * gamma).T


def _normalised(kernel: Kernel, X: Value, Z: np.ndarray | None, ones: np.ndarray) -> Value:
    inner, own = _inner(X, Z, ones), _inner(X, None, ones)
    others = own if Z is None else (Z * Z).sum(1)
    is_cosine = isinstance(kernel, kernels.Cosine)
    divisor = (own * others).apply("Sqrt") if is_cosine else own + others - inner
    is_zero = 1 - divisor.exceeds(0)
    return (inner if is_cosine else inner + is_zero) / (divisor + is_zero)


def _squared_sine(x: Value, z: Value, turns: Value) -> Value:
    sine = ((x - z) * turns).apply("Sin")
    return sine * sine


def _by_feature(
    term: Callable[..., Value], X: Value, Z: np.ndarray | None, gamma: np.ndarray, *more: np.ndarray
) -> Value:
    """Σ gamma term(x, z, *more), one feature at a time. A row's terms with itself are 0."""
    if Z is None:
        return _zeros(X, Z)
    columns = X.apply("Transpose", perm=[1, 0]).expand(2), Z.T, gamma, *more
    return X.graph.fold(
        lambda total, x, z, g, *rest: total + g * term(x, z, *rest), _zeros(X, Z), 2, *columns
    )


def _squared_distances(X: Value, Z: np.ndarray | None, gamma: np.ndarray, far: float) -> Value:
    if Z is not None:
        origin = np.median(Z, 0)
        if (norms := (Z - origin) ** 2 @ gamma).max() <= far:
            X = X - origin
            return (_inner(X, None, gamma) + norms - _inner(X, Z - origin, 2 * gamma)).apply(
                "Max", 0
            )
    return _by_feature(lambda x, z: (x - z) * (x - z), X, Z, gamma)


def _profile(kernel: DistanceKernel, squared: Value) -> Value:
    match kernel:
        case kernels.RationalQuadratic():
            return (1 + squared / kernel.alpha).apply("Pow", -as_number(kernel.alpha))
        case kernels.Laplacian():
            return _exp_neg(squared.apply("Sqrt"))
        case kernels.Matern32():
            root = (3 * squared).apply("Sqrt")
            return (1 + root) * _exp_neg(root)
        case kernels.Matern52():
            root = (5 * squared).apply("Sqrt")
            return (1 + root + root * root / 3) * _exp_neg(root)
    return _exp_neg(squared)
