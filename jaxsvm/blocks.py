"""A kernel between all rows of two sets: built-in kernels by matrix products, others pair by pair.

The fast forms are here and not on the kernels' classes, so that no subclass can inherit one that
disagrees with its `__call__`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm import distances, sparse
from jaxsvm.distances import Method, Points, Tolerance
from jaxsvm.exponential import decay
from jaxsvm.kernels import (
    DISTANCE_KERNELS,
    RBF,
    Kernel,
    Linear,
    Lookup,
    Polynomial,
    Precomputed,
    Product,
    Scaled,
    Sigmoid,
    Sum,
    built_in_type,
)
from jaxsvm.precision import through_float64
from jaxsvm.sparse import Rows
from jaxsvm.split_rows import AnyRows, SplitRows, rounded, split, summands

# Rows in the form that `block` takes: a pytree whose leaves have one row for each point.
Features = Any

_PAIR_BATCH_ENTRIES = 1 << 22


def features(kernel: Any, X: AnyRows, origin: Array | None) -> Features:
    """Prepare rows for `block`. Both sides share an `origin`, a point near the data."""
    kind = built_in_type(kernel)
    if kind in DISTANCE_KERNELS:
        return distances.points(X, origin, kernel.gamma, lipschitz(kernel))
    if kind in (Sum, Product):
        return features(kernel.left, X, origin), features(kernel.right, X, origin)
    if kind is Scaled:
        return features(kernel.kernel, X, origin)
    return X if kind is None else rounded(X)


def block(kernel: Any, left: Features, right: Features, tolerance: Tolerance) -> Array:
    """The kernel between every row of `left` and every row of `right`.

    `tolerance` limits what cancellation in distances may add to the error of each entry.
    """
    kind = built_in_type(kernel)
    if kind in DISTANCE_KERNELS:
        slope = lipschitz(kernel)
        return kernel.profile(
            distances.squared_distances(left, right, kernel.gamma, slope, tolerance)
        )
    if kind is Linear:
        return sparse.inner(left, right)
    if kind in (Polynomial, Sigmoid):
        inner = sparse.weighted_inner(left, right, kernel.gamma)
        return kernel.profile(inner + jnp.asarray(kernel.coef0, inner.dtype))
    if kind in (Sum, Product):
        # In a product, each part's error is multiplied by the other part, whose size is unknown.
        share = _divided(tolerance, 2 if kind is Sum else math.inf)
        first = block(kernel.left, left[0], right[0], share)
        second = block(kernel.right, left[1], right[1], share)
        return first + second if kind is Sum else first * second
    if kind is Scaled:
        values = block(kernel.kernel, left, right, _divided(tolerance, kernel.scale))
        return jnp.asarray(kernel.scale, values.dtype) * values
    if kind is Precomputed:
        return left[:, right[:, 0].astype(jnp.int32)]
    if kind is Lookup:
        rows, columns = left[:, 0].astype(jnp.int32), right[:, 0].astype(jnp.int32)
        return jnp.asarray(kernel.matrix)[rows[:, None], columns[None]].astype(left.dtype)
    return _pair_by_pair(kernel, left, right)


def _divided(tolerance: Tolerance, factor: Any) -> Tolerance:
    return tolerance if isinstance(tolerance, Method) else tolerance / jnp.maximum(factor, 1)


def _pair_by_pair(kernel: Kernel, X: AnyRows, Z: AnyRows) -> Array:
    if any(isinstance(rounded(rows), sparse.SparseRows) for rows in (X, Z)):
        raise TypeError("A kernel of your own needs dense rows: pass X.toarray().")
    # A function of two points may build a vector for each pair, so rows go in batches.
    pair, entries = kernel, Z.shape[1]
    if isinstance(X, SplitRows) or isinstance(Z, SplitRows):
        pair = functools.partial(_at_split_points, kernel)  # type: ignore[assignment]
        entries += sum(map(jnp.size, jax.tree.leaves(kernel)))
    batch = max(1, _PAIR_BATCH_ENTRIES // max(1, len(Z) * entries))
    row = jax.checkpoint(lambda x: jax.vmap(lambda z: pair(x, z))(Z))
    with jax.default_matmul_precision("highest"):
        values = lax.map(row, X, batch_size=min(batch, len(X)))
    if values.ndim != 2:
        raise ValueError(f"A kernel must return a scalar, not shape {values.shape[2:]}.")
    return values.astype(X.dtype)


def _at_split_points(kernel: Kernel, x: AnyRows, z: AnyRows) -> Array:
    """The user's code cannot take a point in two parts, so it gets their sum in float64."""
    leaves, structure = jax.tree.flatten((kernel, summands(x), summands(z)))
    is_float = [jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in leaves]

    def value(floats: list[Array], others: list[Array]) -> Array:
        kinds = iter(others), iter(floats)
        kernel, x, z = jax.tree.unflatten(structure, [next(kinds[flag]) for flag in is_float])
        with jax.default_matmul_precision("highest"):
            return kernel(sum(x), sum(z))

    floats = [jnp.asarray(leaf) for leaf, flag in zip(leaves, is_float, strict=True) if flag]
    others = [leaf for leaf, flag in zip(leaves, is_float, strict=True) if not flag]
    return through_float64(value)(floats, others)


def lipschitz(kernel: Kernel) -> float:
    """The largest slope against r² of a built-in distance kernel. For any other it is infinite."""
    return getattr(built_in_type(kernel), "lipschitz", math.inf)


def has_approximation(kernel: Kernel) -> bool:
    """Whether the kernel's rounding error is understood well enough for `approximate_block`."""
    return lipschitz(kernel) < math.inf


def approximate_features(kernel: Any, X: Rows, origin: Array | None, dtype: type) -> Points:
    """Features in `dtype` that serve only the product form. NumPy rows stay in NumPy."""
    return distances.centred_points(X.astype(float), origin, kernel.gamma, dtype)


def approximate_block(kernel: Any, left: Points, right: Points) -> Array:
    """The fastest form of `block`, for callers that bound its error. It has no derivative."""
    if built_in_type(kernel) is RBF:
        return decay(distances.by_products(left, right, kernel.gamma))
    return block(kernel, left, right, Method.PRODUCTS)


def for_transform(kernel: Kernel, X: Rows) -> AnyRows:
    """Concrete rows in a form whose distances survive `to_ambient`."""
    return split(X) if _may_subtract(kernel) else X


def _may_subtract(kernel: Kernel) -> bool:
    """Whether the kernel uses distances, or is the user's and so might."""
    kind = built_in_type(kernel)
    return kind in (None, *DISTANCE_KERNELS) or any(map(_may_subtract, kernel.parts().values()))
