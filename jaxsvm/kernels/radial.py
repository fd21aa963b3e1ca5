"""Kernels that are functions of the distance between two points."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.base import (
    Kernel,
    Parameter,
    Point,
    as_number,
    built_in,
    coordinates,
    not_negative,
    parameter,
    positive,
)
from jaxsvm.kernels.distances import Sensitivity

_UNDERFLOWED = 1e6  # an r² at which exp(-r) is 0, and a polynomial beside it is still finite


class DistanceKernel(Kernel):
    """A function of r, where r² = Σ gamma (x - z)².

    Args:
        gamma: One number or one for each feature, and not negative. A fit turns "scale" into
            1 / (features × the variance of X), and "auto" into 1 / features.
    """

    gamma: Parameter = parameter("scale", per_feature=True)

    sensitivity: ClassVar[Sensitivity] = Sensitivity()

    @classmethod
    def from_sigma(cls, sigma: Parameter) -> Self:
        """The kernel with r = |x - z| / sigma, for one length scale or one for each feature."""
        return cls(gamma=1 / as_number(sigma) ** 2)

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        return self.profile((not_negative("gamma", self.gamma) * (x - z) ** 2).sum())

    def profile(self, squared: Array) -> Array:
        """The kernel as a function of r²."""
        raise NotImplementedError


def _radial(
    squared: Array,
    polynomial: Callable[[Array], Scalar],
    series: Callable[[Array], Scalar],
    power: float,
) -> Array:
    """polynomial(r) exp(-r), but `series(r²)` at r ≈ 0, where the root has no derivative.

    The series is exact to rounding while r² is at most eps ** power.
    """
    xp = namespace(squared)
    squared = xp.where(squared > _UNDERFLOWED, _UNDERFLOWED, squared)
    is_near = squared <= xp.finfo(squared.dtype).eps ** power
    r = xp.sqrt(xp.where(is_near, 1, squared))
    return xp.where(is_near, series(squared), polynomial(r) * xp.exp(-r))[()]


@built_in
class RBF(DistanceKernel):
    """The Gaussian kernel: k(x, z) = exp(-Σ gamma (x - z)²).

    Args:
        gamma: One number or one for each feature, and not negative. A fit turns "scale" into
            1 / (features × the variance of X), and "auto" into 1 / features.
    """

    sensitivity = Sensitivity(1.0)

    @classmethod
    def from_sigma(cls, sigma: Parameter) -> Self:
        """The kernel exp(-|x - z|² / (2 sigma²)), for one width or one for each feature."""
        return cls(gamma=0.5 / as_number(sigma) ** 2)

    def profile(self, squared: Array) -> Array:
        return namespace(squared).exp(-squared)


Gaussian = RBF


@built_in
class Laplacian(DistanceKernel):
    """The Matérn 1/2 kernel: k(x, z) = exp(-r), where r² = Σ gamma (x - z)².

    The distance is Euclidean, not L1. The derivatives at r = 0 are taken to be 0.

    Args:
        gamma: One number or one for each feature, and not negative. A fit turns "scale" into
            1 / (features × the variance of X), and "auto" into 1 / features.
    """

    def profile(self, squared: Array) -> Array:
        return _radial(squared, lambda _: 1, lambda _: 1, 2)


@built_in
class Matern32(DistanceKernel):
    """k(x, z) = (1 + √3 r) exp(-√3 r), where r² = Σ gamma (x - z)².

    Args:
        gamma: One number or one for each feature, and not negative. A fit turns "scale" into
            1 / (features × the variance of X), and "auto" into 1 / features.
    """

    sensitivity = Sensitivity(1.5)

    def profile(self, squared: Array) -> Array:
        return _radial(3 * squared, lambda s: 1 + s, lambda q: 1 - q / 2, 1)


@built_in
class Matern52(DistanceKernel):
    """k(x, z) = (1 + √5 r + 5 r² / 3) exp(-√5 r), where r² = Σ gamma (x - z)².

    Args:
        gamma: One number or one for each feature, and not negative. A fit turns "scale" into
            1 / (features × the variance of X), and "auto" into 1 / features.
    """

    sensitivity = Sensitivity(5 / 6)

    def profile(self, squared: Array) -> Array:
        return _radial(
            5 * squared, lambda s: 1 + s + s * s / 3, lambda q: 1 - q / 6 + q * q / 24, 2 / 3
        )


@built_in
class RationalQuadratic(DistanceKernel):
    """k(x, z) = (1 + r² / alpha) ** -alpha, where r² = Σ gamma (x - z)².

    Args:
        gamma: One number or one for each feature, or "scale" or "auto", as for `RBF`.
        alpha: A positive number. The kernel tends to `RBF` as it grows, and has heavier tails as it
            shrinks.
    """

    alpha: Parameter = parameter(1.0, "positive")

    sensitivity = Sensitivity(1.0, reach=math.inf)

    def profile(self, squared: Array) -> Array:
        xp = namespace(squared, self.alpha)
        alpha = xp.asarray(positive("alpha", self.alpha), squared.dtype)
        return xp.exp(-alpha * xp.log1p(squared / alpha))


DISTANCE_KERNELS = (RBF, Laplacian, Matern32, Matern52, RationalQuadratic)
