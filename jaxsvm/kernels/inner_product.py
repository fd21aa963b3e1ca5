"""Kernels that are functions of the inner product x·z."""

from jaxsvm.backend.arrays import integer_power
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.types import Array
from jaxsvm.kernels.base import (
    Kernel,
    Parameter,
    Point,
    built_in,
    built_in_type,
    coordinates,
    degree_field,
    not_negative,
    parameter,
)


@built_in
class Linear(Kernel):
    """k(x, z) = x·z. A model with this kernel has `weights`."""

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        return (x * z).sum()


class InnerProductKernel(Kernel):
    """A function of gamma x·z + coef0. gamma is one number or one for each feature."""

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        gamma = not_negative("gamma", self.gamma)  # type: ignore[attr-defined]
        return self.profile((gamma * x * z).sum() + self.coef0)  # type: ignore[attr-defined]

    def profile(self, inner: Array) -> Array:
        """The kernel as a function of gamma x·z + coef0."""
        raise NotImplementedError


@built_in
class Polynomial(InnerProductKernel):
    """k(x, z) = (Σ gamma x z + coef0) ** degree.

    Args:
        degree: A whole number. It is static, so it cannot be traced.
        gamma: One number or one for each feature, or "scale" or "auto" as for `RBF`.
        coef0: The constant, which weighs the lower powers against the higher.
    """

    degree: int = degree_field(3)
    gamma: Parameter = parameter(1.0, per_feature=True)
    coef0: Parameter = parameter(1.0, "any")

    def profile(self, inner: Array) -> Array:
        return integer_power(inner, int(self.degree))


@built_in
class Sigmoid(InnerProductKernel):
    """k(x, z) = tanh(Σ gamma x z + coef0). It is not positive semidefinite in general.

    Args:
        gamma: One number or one for each feature, or "scale" or "auto" as for `RBF`.
        coef0: The constant inside the tanh.
    """

    gamma: Parameter = parameter("scale", per_feature=True)
    coef0: Parameter = parameter(0.0, "any")

    def profile(self, inner: Array) -> Array:
        return namespace(inner).tanh(inner)


class NormalisedKernel(Kernel):
    """A function of x·z, |x|² and |z|²."""

    def __call__(self, x: Point, z: Point) -> Array:
        x, z = coordinates(x, z)
        return self.profile((x * z).sum(), (x * x).sum(), (z * z).sum())[()]

    def profile(self, inner: Array, x_squared: Array, z_squared: Array) -> Array:
        """The kernel as a function of those three, which may broadcast."""
        raise NotImplementedError


@built_in
class Cosine(NormalisedKernel):
    """k(x, z) = x·z / (|x| |z|). It is 0 if either row is all zeros, and so are its derivatives."""

    def profile(self, inner: Array, x_squared: Array, z_squared: Array) -> Array:
        return inner * _inverse_root(x_squared) * _inverse_root(z_squared)


def _inverse_root(squared: Array) -> Array:
    xp = namespace(squared)
    return xp.where(squared == 0, 0, 1 / xp.sqrt(xp.where(squared == 0, 1, squared)))


@built_in
class Tanimoto(NormalisedKernel):
    """k(x, z) = x·z / (|x|² + |z|² - x·z), which for rows of 0 and 1 is the Jaccard index.

    It is 1 between two rows of zeros, where its derivatives are taken to be 0.
    """

    def profile(self, inner: Array, x_squared: Array, z_squared: Array) -> Array:
        xp, union = namespace(inner), x_squared + z_squared - inner
        return xp.where(union == 0, 1, inner / xp.where(union == 0, 1, union))


def is_linear(kernel: Kernel) -> bool:
    """Whether the kernel's values are those of `Linear`."""
    return built_in_type(kernel) is Linear
