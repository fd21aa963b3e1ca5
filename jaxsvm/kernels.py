"""Kernels: immutable pytrees that say how alike two points are.

To write one, wrap a function of two points in `Custom`, or subclass `Kernel` with annotated
fields and a `__call__`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import sparse
from jaxsvm.arrays import namespace
from jaxsvm.exponential import decay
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

# Per-row data in the form that a kernel multiplies fastest: a pytree whose leaves have one row
# for each point.
Features = Any

_PAIR_BATCH_ENTRIES = 1 << 22
_FEW_COLUMNS = 191


@dataclass_transform(frozen_default=True)
class Kernel(PyTree):
    """A function of two points. Kernels add, multiply, and scale by a number."""

    __array_ufunc__ = None  # so that `numpy_scalar * kernel` reaches `__rmul__`

    def __post_init__(self) -> None:
        for name, value in self._own_parameters():
            # One array, not a tree of numbers; and a copy, which the caller cannot change.
            if isinstance(value, list | tuple | np.ndarray):
                object.__setattr__(self, name, namespace(value).array(value, float))

    def __call__(self, x: Any, z: Any) -> Array:
        """The kernel's value at two points."""
        if type(self).block is Kernel.block:
            raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, z).")
        for name, value in self.parameters():
            require_number(name, value)
        X, Z = jnp.atleast_2d(jnp.asarray(x) * 1.0, jnp.asarray(z) * 1.0)
        origin = lax.stop_gradient(Z[0])
        return self.block(self.features(X, origin), self.features(Z, origin))[0, 0]

    def features(self, X: Any, origin: Array | None) -> Features:
        """Prepare rows for `block`. Both sides share an `origin`, a point near the data."""
        return X

    def block(self, left: Features, right: Features) -> Array:
        """The kernel between every row of `left` and every row of `right`."""
        if isinstance(left, sparse.SparseRows) or isinstance(right, sparse.SparseRows):
            raise TypeError("A kernel of your own needs dense rows: pass X.toarray().")
        # A function of two points may build a vector for each pair, so rows go in batches.
        batch = max(1, _PAIR_BATCH_ENTRIES // max(1, right.size))
        row = jax.checkpoint(lambda x: jax.vmap(lambda z: self(x, z))(right))
        with jax.default_matmul_precision("highest"):
            values = lax.map(row, left, batch_size=min(batch, len(left)))
        if values.ndim != 2:
            raise ValueError(f"A kernel must return a scalar, not shape {values.shape[2:]}.")
        return values.astype(left.dtype)

    @property
    def stationary(self) -> bool:
        """Whether moving both points by the same vector leaves the kernel as it is."""
        parts = self.parts().values()
        return bool(parts) and all(part.stationary for part in parts)

    def rough(self) -> "Kernel":
        """A faster twin, with the same features, for callers that bound its rounding error."""
        return self

    def parts(self) -> dict[str, "Kernel"]:
        """The kernels that this one is made of, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Kernel)}

    def parameters(self) -> list[tuple[str, Any]]:
        """The names and values of the built-in parameters, those of its parts included."""
        inner = [item for part in self.parts().values() for item in part.parameters()]
        return self._own_parameters() + inner

    def _own_parameters(self) -> list[tuple[str, Any]]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return [(f.name, getattr(self, f.name)) for f in fields if f.metadata.get("check")]

    def map_parts(self, function: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Apply `function` to each kernel that this one is made of, and then to the whole."""
        parts = {name: part.map_parts(function) for name, part in self.parts().items()}
        return function(self.replace(**parts) if parts else self)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    __rmul__ = __mul__


def require_number(name: str, value: Any) -> None:
    if isinstance(value, str):
        raise ValueError(
            f"{name}={value!r} is not a number. Only a fit can work out gamma='scale' or 'auto'; "
            "the model that it returns holds the number in model.kernel."
        )


def _parameter(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"check": True})


def _weighted_inner(X: Any, Z: Any, gamma: Any) -> Array:
    """Σ gamma x z for all pairs. A scalar stays outside, so sparse rows can differentiate it."""
    gamma = jnp.asarray(gamma, X.dtype)
    if gamma.ndim == 0:
        return gamma * sparse.inner(X, Z)
    return sparse.inner(X, sparse.scale_columns(Z, gamma))


class Linear(Kernel):
    """x·z."""

    def block(self, left: Features, right: Features) -> Array:
        return sparse.inner(left, right)


class Polynomial(Kernel):
    """(gamma x·z + coef0) ** degree."""

    degree: int = static(3, check=True)
    gamma: Any = _parameter(1.0)
    coef0: Any = _parameter(1.0)

    def block(self, left: Features, right: Features) -> Array:
        inner = _weighted_inner(left, right, self.gamma)
        return (inner + jnp.asarray(self.coef0, inner.dtype)) ** int(self.degree)


class Sigmoid(Kernel):
    """tanh(gamma x·z + coef0). Not positive semidefinite in general."""

    gamma: Any = _parameter("scale")
    coef0: Any = _parameter(0.0)

    def block(self, left: Features, right: Features) -> Array:
        inner = _weighted_inner(left, right, self.gamma)
        return jnp.tanh(inner + jnp.asarray(self.coef0, inner.dtype))


class DistanceKernel(Kernel):
    """A function of r, where r² = Σ gamma (x - z)². gamma is one number or one for each feature."""

    gamma: Any = _parameter("scale")
    # Subtract each pair instead of using a matrix product. A fit turns this on when the data spans
    # so many length scales that the product would cancel away even float64.
    by_differences: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})

    stationary = True
    # The largest slope of the kernel against r², which is how it magnifies rounding error.
    slope: ClassVar[float] = math.inf

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """The kernel with length scale sigma: r = |x - z| / sigma."""
        return cls(gamma=1 / _as_number(sigma) ** 2)

    def profile(self, squared: Array) -> Array:
        """The kernel as a function of r²."""
        raise NotImplementedError

    def features(self, X: Any, origin: Array | None) -> Features:
        # Distances come from |x|² + |z|² - 2 x·z, which cancels badly far from the origin.
        if origin is not None:
            X = X - origin[None]
        gamma = namespace(self.gamma).asarray(self.gamma, X.dtype)
        if gamma.ndim == 0:
            return X, gamma * sparse.squared_norms(X)
        if isinstance(X, sparse.SparseRows):
            return X, sparse.squared_norms(sparse.scale_columns(X, jnp.sqrt(gamma)))
        return X, (X * X * gamma[None]).sum(1)

    def block(self, left: Features, right: Features) -> Array:
        (X, x_norms), (Z, z_norms) = left, right
        gamma = jnp.asarray(self.gamma, X.dtype)
        dense = not isinstance(X, sparse.SparseRows) and not isinstance(Z, sparse.SparseRows)
        if dense and self.by_differences:
            return self.profile(_squared_differences(X, Z, gamma))
        if dense and X.shape[1] <= _FEW_COLUMNS:
            # Two more columns make the product add the norms, which saves passes over the block.
            X = jnp.column_stack([X, x_norms, jnp.ones_like(x_norms)])
            Z = jnp.column_stack([2 * gamma.reshape(1, -1) * Z, -jnp.ones_like(z_norms), -z_norms])
            squared = -sparse.inner(X, Z)
        else:
            squared = x_norms[:, None] + z_norms[None] - _weighted_inner(X, Z, 2 * gamma)
        return self.profile(self._denoised(squared, x_norms))

    def _denoised(self, squared: Array, norms: Array) -> Array:
        """Make r² exactly 0 where it is only rounding error, and keep its derivatives."""
        noise = (4 if squared.dtype == jnp.float32 else 32) * jnp.finfo(squared.dtype).eps
        noise = noise * norms[:, None]
        return jnp.where(squared > noise, squared, squared - lax.stop_gradient(squared))


def _squared_differences(X: Array, Z: Array, gamma: Array) -> Array:
    def add_feature(total: Array, feature: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, z, scale = feature
        return total + scale * (x[:, None] - z[None]) ** 2, None

    features = X.T, Z.T, jnp.broadcast_to(gamma, X.shape[1:])
    return lax.scan(jax.checkpoint(add_feature), jnp.zeros((len(X), len(Z)), X.dtype), features)[0]


def _as_number(value: Any) -> Any:
    return namespace(value).array(value, float) if isinstance(value, list | tuple) else value


def _radial(squared: Array, far: Callable[[Array], Array], near: Array, power: float) -> Array:
    """far(r), but the series `near` close to r = 0, where the root has no derivative."""
    is_far = squared > jnp.finfo(squared.dtype).eps ** power
    return jnp.where(is_far, far(jnp.sqrt(jnp.where(is_far, squared, 1))), near)


class RBF(DistanceKernel):
    """exp(-r²), the Gaussian kernel."""

    slope = 1.0

    @classmethod
    def from_sigma(cls, sigma: Any) -> Self:
        """exp(-|x - z|² / (2 sigma²))."""
        return cls(gamma=0.5 / _as_number(sigma) ** 2)

    def profile(self, squared: Array) -> Array:
        return squared.__array_namespace__().exp(-squared)

    def rough(self) -> Kernel:
        return _RoughRBF(self.gamma) if type(self) is RBF and not self.by_differences else self


class _RoughRBF(RBF):
    def _denoised(self, squared: Array, norms: Array) -> Array:
        return squared

    def profile(self, squared: Array) -> Array:
        return decay(squared)


Gaussian = RBF


class Laplacian(DistanceKernel):
    """exp(-r), with Euclidean r: Matérn 1/2. Its derivatives at r = 0 are taken to be 0."""

    def profile(self, squared: Array) -> Array:
        return _radial(squared, lambda r: jnp.exp(-r), jnp.ones_like(squared), 2)


class Matern32(DistanceKernel):
    """(1 + √3 r) exp(-√3 r)."""

    slope = 1.5

    def profile(self, squared: Array) -> Array:
        return _radial(3 * squared, lambda s: (1 + s) * jnp.exp(-s), 1 - 1.5 * squared, 1)


class Matern52(DistanceKernel):
    """(1 + √5 r + 5 r² / 3) exp(-√5 r)."""

    slope = 5 / 6

    def profile(self, squared: Array) -> Array:
        near = 1 - 5 / 6 * squared + 25 / 24 * squared**2
        return _radial(5 * squared, lambda s: (1 + s + s * s / 3) * jnp.exp(-s), near, 2 / 3)


class _Pair(Kernel):
    left: Kernel
    right: Kernel

    combine: ClassVar[Any]

    def features(self, X: Any, origin: Array | None) -> Features:
        return self.left.features(X, origin), self.right.features(X, origin)

    def block(self, left: Features, right: Features) -> Array:
        blocks = self.left.block(left[0], right[0]), self.right.block(left[1], right[1])
        return type(self).combine(*blocks)


class Sum(_Pair):
    """left + right."""

    combine = lax.add


class Product(_Pair):
    """left * right."""

    combine = lax.mul


class Scaled(Kernel):
    """scale * kernel."""

    kernel: Kernel
    scale: Any = _parameter(1.0)

    def features(self, X: Any, origin: Array | None) -> Features:
        return self.kernel.features(X, origin)

    def block(self, left: Features, right: Features) -> Array:
        values = self.kernel.block(left, right)
        return jnp.asarray(self.scale, values.dtype) * values


class Custom(Kernel):
    """Your own JAX function: `function(x, z)`, or `function(x, z, params)` for a pytree params."""

    function: Callable[..., Array] = static()
    params: Any = None

    def __call__(self, x: Any, z: Any) -> Array:
        return self.function(x, z) if self.params is None else self.function(x, z, self.params)


class Precomputed(Kernel):
    """X is a Gram matrix: square to fit, and new rows by training rows to score."""

    def block(self, left: Features, right: Features) -> Array:
        # In a model, each support vector is one number: its column.
        return left[:, right[:, 0].astype(jnp.int32)]


class Lookup(Kernel):
    """Entries of a stored matrix. Each "point" is one number, the index of its row or column."""

    matrix: Any

    def features(self, X: Any, origin: Array | None) -> Features:
        return X[:, 0]

    def block(self, left: Features, right: Features) -> Array:
        rows, columns = left.astype(jnp.int32), right.astype(jnp.int32)
        return jnp.asarray(self.matrix)[rows[:, None], columns[None]].astype(left.dtype)
