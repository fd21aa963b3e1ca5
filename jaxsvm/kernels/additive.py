"""Kernels of the form exp(-Σ gamma d(x, z)), where d compares one feature at a time."""

from typing import cast

import numpy as np

from jaxsvm.backend.engine import namespace, stop_gradient
from jaxsvm.backend.types import Array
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
from jaxsvm.kernels.distances import least_divisor
from jaxsvm.kernels.radial import RBF
from jaxsvm.kernels.split_rows import AnyRows, rounded, summands


@built_in
class Chi2(Kernel):
    """k(x, z) = exp(-Σ gamma (x - z)² / (x + z)), for histograms. No feature may be negative.

    This is scikit-learn's `chi2_kernel`. A feature that is 0 in both rows adds nothing.

    Args:
        gamma: One number or one for each feature, and not negative.
    """

    gamma: Parameter = parameter(1.0, per_feature=True)

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = (namespace(p).asarray(not_negative("Chi2's input", p)) for p in coordinates(x, z))
        terms = (x - z) ** 2 / (x + z + least_divisor((x + z).dtype))
        distance = (not_negative("gamma", self.gamma) * terms).sum()
        return namespace(distance).exp(-distance)


@built_in
class Periodic(Kernel):
    """k(x, z) = exp(-Σ gamma sin²(π (x - z) / period)).

    Args:
        period: One positive number, or one for each feature.
        gamma: One number or one for each feature, and not negative.
    """

    period: Parameter = parameter(1.0, "positive", per_feature=True)
    gamma: Parameter = parameter(1.0, per_feature=True)

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        xp, period = namespace(x, z, self), positive("period", self.period)
        sines = xp.sin(np.pi * (xp.fmod(x - z, period) / period))
        return xp.exp(-(not_negative("gamma", self.gamma) * sines**2).sum())


def on_circles(kernel: Periodic, X: AnyRows, origin: Array | None) -> Array:
    """Each feature as a point on a unit circle, where a chord is twice the kernel's sine."""
    xp = namespace(kernel, X, origin)
    period = xp.broadcast_to(xp.asarray(kernel.period, X.dtype), X.shape)
    # Remainders are exact, so timestamps keep their phase. Derivatives need the whole turns.
    phase = stop_gradient(sum(xp.fmod(part, period) for part in summands(X)) / period)
    turns = (
        cast(Array, rounded(X)) - (0 if origin is None else xp.broadcast_to(origin, X.shape))
    ) / period
    angle = 2 * np.pi * (phase + (turns - stop_gradient(turns)))
    return xp.concatenate([xp.cos(angle), xp.sin(angle)], -1)


def chord_kernel(kernel: Periodic) -> RBF:
    """The same kernel, for rows `on_circles`."""
    gamma = as_number(kernel.gamma) / 4
    return RBF(namespace(gamma).tile(gamma, 2) if np.ndim(gamma) else gamma)
