"""Kernels: immutable pytrees that say how alike two points are.

To write one, wrap a function of two points in `Custom`, or subclass `Kernel` with annotated
fields and a `__call__`. That method alone defines a kernel. `jaxsvm.blocks` has faster forms, which
it uses only where `built_in_type` shows that the definition is one of those below.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from jax import Array

from jaxsvm.arrays import is_traced, namespace
from jaxsvm.pytree import PyTree, static

__all__ = [
    "RBF",
    "Custom",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern32",
    "Matern52",
    "Polynomial",
    "Precomputed",
    "Product",
    "Scaled",
    "Sigmoid",
    "Sum",
]

_UNDERFLOWED = 1e6  # an r² at which exp(-r) is 0, and a polynomial beside it is still finite


@dataclass_transform(frozen_default=True)
class Kernel(PyTree):
    """A function of two points. Kernels add, multiply, and scale by a number."""

    __array_ufunc__ = None  # so that `numpy_scalar * kernel` reaches `__rmul__`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls.__call__, "accepts_matrices"):
            cls.__call__ = _accepting_matrices(cls.__call__)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, value in own_parameters(self):
            # One array, not a tree of numbers; and a copy, which the caller cannot change.
            if isinstance(value, list | tuple | np.ndarray):
                object.__setattr__(self, name, namespace(value).array(value, float))

    def __call__(self, x: Any, z: Any) -> Array:
        """The kernel's value at two points. Given matrices, it is `jaxsvm.gram` of their rows."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, z).")

    def parts(self) -> dict[str, "Kernel"]:
        """The kernels that this one is made of, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Kernel)}

    def parameters(self) -> list[tuple[str, Any]]:
        """The names and values of the built-in parameters, those of its parts included."""
        inner = [item for part in self.parts().values() for item in part.parameters()]
        return own_parameters(self) + inner

    def map_parts(self, function: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Apply `function` to each kernel that this one is made of, and then to the whole."""
        parts = {name: part.map_parts(function) for name, part in self.parts().items()}
        return function(self.replace(**parts) if parts else self)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    __rmul__ = __mul__


def _accepting_matrices(definition: Callable[..., Array]) -> Callable[..., Array]:
    """Extend a function of two points to rows of points, on either side."""

    @functools.wraps(definition)
    def call(kernel: Kernel, x: Any, z: Any, *args: Any, **keywords: Any) -> Array:
        x, z = (_as_number(rows) for rows in (x, z))
        if np.ndim(x) < 2 and np.ndim(z) < 2:
            return definition(kernel, x, z, *args, **keywords)
        from jaxsvm.gram_matrix import gram  # which builds on this module

        if args or keywords or type(kernel).__call__ is not call:  # as through super()
            kernel = Custom(lambda x, z, k: definition(k, x, z, *args, **keywords), kernel)
        K = gram(kernel, *(rows if np.ndim(rows) > 1 else [rows] for rows in (x, z)))
        return K.reshape(np.shape(x)[:-1] + np.shape(z)[:-1])

    call.accepts_matrices = True  # type: ignore[attr-defined]
    return call


def built_in_type(kernel: Kernel) -> type[Kernel] | None:
    """The class of this module that defines the kernel's values, or None if the user's code does.

    Ask this instead of `isinstance`, which is also true of a subclass with another definition.
    """
    for kind in type(kernel).__mro__:
        if kind in _BUILT_IN:
            return kind
        if "__call__" in vars(kind) or "profile" in vars(kind):
            break
    return None


def is_linear(kernel: Kernel) -> bool:
    return built_in_type(kernel) is Linear


def own_parameters(kernel: Kernel) -> list[tuple[str, Any]]:
    """The names and values of a kernel's built-in parameters, without those of its parts."""
    fields = dataclasses.fields(kernel)  # type: ignore[arg-type]
    return [(f.name, getattr(kernel, f.name)) for f in fields if f.metadata.get("check")]


def require_number(name: str, value: Any) -> None:
    if isinstance(value, str):
        raise ValueError(
            f"{name}={value!r} is not a number. Only a fit can work out gamma='scale' or 'auto'; "
            "the model that it returns holds the number in model.kernel."
        )


def _parameter(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"check": True})


def _as_number(value: Any) -> Any:
    return namespace(value).array(value, float) if isinstance(value, list | tuple) else value


def _not_negative(name: str, value: Any) -> Any:
    """The value. A negative one is an error or, where a transform allows no error, NaN."""
    require_number(name, value)
    if is_traced(value):
        return value * jax.numpy.where(value < 0, np.nan, 1)
    if (np.asarray(value) < 0).any():
        raise ValueError(f"{name} must not be negative, but is {value}.")
    return np.asarray(value).tolist() if np.ndim(value) == 0 else np.asarray(value)


def _coordinates(x: Any, z: Any) -> tuple[Any, Any]:
    """Two points as floats. Concrete ones are NumPy's float64, whatever JAX's precision."""
    x, z = (point * 1.0 if is_traced(point) else np.asarray(point, float) for point in (x, z))
    if np.size(x) != np.size(z):
        raise ValueError(f"x has {np.size(x)} features, but z has {np.size(z)}.")
    return x, z


class Linear(Kernel):
    """x·z."""

    def __call__(self, x: Any, z: Any) -> Array:
        x, z = _coordinates(x, z)
        return (x * z).sum()


class InnerProductKernel(Kernel):
    """A function of gamma x·z + coef0. gamma is one number or one for each feature."""

    def __call__(self, x: Any, z: Any) -> Array:
        x, z = _coordinates(x, z)
        gamma = _not_negative("gamma", self.gamma)  # type: ignore[attr-defined]
        return self.profile((gamma * x * z).sum() + self.coef0)  # type: ignore[attr-defined]

    def profile(self, inner: Array) -> Array:
        """The kernel as a function of gamma x·z + coef0."""
        raise NotImplementedError


class Polynomial(InnerProductKernel):
    """(gamma x·z + coef0) ** degree."""

    degree: int = static(3, check=True)
    gamma: Any = _parameter(1.0)
    coef0: Any = _parameter(1.0)

    def profile(self, inner: Array) -> Array:
        return inner ** int(self.degree)


class Sigmoid(InnerProductKernel):
    """tanh(gamma x·z + coef0). Not positive semidefinite in general."""

    gamma: Any = _parameter("scale")
    coef0: Any = _parameter(0.0)

    def profile(self, inner: Array) -> Array:
        return namespace(inner).tanh(inner)


class DistanceKernel(Kernel):
    """A function of r, where r² = Σ gamma (x - z)². gamma is one number or one for each feature."""

    gamma: Any = _parameter("scale")

    # The largest slope of the kernel against r², which is how it magnifies rounding error.
    # Against r, no slope is above 1.
    lipschitz: ClassVar[float] = math.inf

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """The kernel with length scale sigma: r = |x - z| / sigma."""
        return cls(gamma=1 / _as_number(sigma) ** 2)

    def __call__(self, x: Any, z: Any) -> Array:
        x, z = _coordinates(x, z)
        return self.profile((_not_negative("gamma", self.gamma) * (x - z) ** 2).sum())

    def profile(self, squared: Array) -> Array:
        """The kernel as a function of r²."""
        raise NotImplementedError


def _radial(
    squared: Array, polynomial: Callable[[Array], Any], series: Callable[[Array], Any], power: float
) -> Array:
    """polynomial(r) exp(-r), but `series(r²)` at r ≈ 0, where the root has no derivative."""
    xp = namespace(squared)
    squared = xp.where(squared > _UNDERFLOWED, _UNDERFLOWED, squared)
    is_near = squared <= xp.finfo(squared.dtype).eps ** power
    r = xp.sqrt(xp.where(is_near, 1, squared))
    return xp.where(is_near, series(squared), polynomial(r) * xp.exp(-r))[()]


class RBF(DistanceKernel):
    """exp(-r²), the Gaussian kernel."""

    lipschitz = 1.0

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """exp(-|x - z|² / (2 sigma²))."""
        return cls(gamma=0.5 / _as_number(sigma) ** 2)

    def profile(self, squared: Array) -> Array:
        return namespace(squared).exp(-squared)


Gaussian = RBF


class Laplacian(DistanceKernel):
    """exp(-r), with Euclidean r: Matérn 1/2. Its derivatives at r = 0 are taken to be 0."""

    def profile(self, squared: Array) -> Array:
        return _radial(squared, lambda _: 1, lambda _: 1, 2)


class Matern32(DistanceKernel):
    """(1 + √3 r) exp(-√3 r)."""

    lipschitz = 1.5

    def profile(self, squared: Array) -> Array:
        return _radial(3 * squared, lambda s: 1 + s, lambda q: 1 - q / 2, 1)


class Matern52(DistanceKernel):
    """(1 + √5 r + 5 r² / 3) exp(-√5 r)."""

    lipschitz = 5 / 6

    def profile(self, squared: Array) -> Array:
        return _radial(
            5 * squared, lambda s: 1 + s + s * s / 3, lambda q: 1 - q / 6 + q * q / 24, 2 / 3
        )


class Sum(Kernel):
    """left + right."""

    left: Kernel
    right: Kernel

    def __call__(self, x: Any, z: Any) -> Array:
        return self.left(x, z) + self.right(x, z)


class Product(Kernel):
    """left * right."""

    left: Kernel
    right: Kernel

    def __call__(self, x: Any, z: Any) -> Array:
        return self.left(x, z) * self.right(x, z)


class Scaled(Kernel):
    """scale * kernel."""

    kernel: Kernel
    scale: Any = _parameter(1.0)

    def __call__(self, x: Any, z: Any) -> Array:
        return _not_negative("scale", self.scale) * self.kernel(x, z)


class Custom(Kernel):
    """Your own JAX function: `function(x, z)`, or `function(x, z, params)` for a pytree params."""

    function: Callable[..., Array] = static()
    params: Any = None

    def __call__(self, x: Any, z: Any) -> Array:
        return self.function(x, z) if self.params is None else self.function(x, z, self.params)


class Precomputed(Kernel):
    """X is a Gram matrix: square to fit, and new rows by training rows to score."""

    def __init_subclass__(cls) -> None:
        raise TypeError("Precomputed has no formula to change. Subclass Kernel instead.")

    def __call__(self, x: Any, z: Any) -> Array:
        # In a model, each support vector is one number: its column.
        xp = namespace(x, z)
        return xp.asarray(x)[xp.asarray(z).astype(int)[0]]


class Lookup(Kernel):
    """Entries of a stored matrix. Each "point" is one number, the index of its row or column."""

    matrix: Any


DISTANCE_KERNELS = (RBF, Laplacian, Matern32, Matern52)
_BUILT_IN = {*DISTANCE_KERNELS, Linear, Polynomial, Sigmoid, Sum, Product, Scaled}
_BUILT_IN |= {Precomputed, Lookup}
