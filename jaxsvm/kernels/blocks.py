"""A kernel between all rows of two sets: built-in kernels by matrix products, others pair by pair.

The fast forms are here and not on the kernels' classes, so that no subclass can inherit one that
disagrees with its `__call__`.
"""

import functools
import math
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm import sparse
from jaxsvm.backend.arrays import integer_power, map_rows, take
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.exponential import fast_exp
from jaxsvm.backend.linalg import submatrix
from jaxsvm.backend.precision import through_float64
from jaxsvm.backend.types import Array, Scalar, Tree
from jaxsvm.kernels import distances
from jaxsvm.kernels.additive import Chi2, Periodic, chord_kernel, on_circles
from jaxsvm.kernels.base import (
    Constant,
    Kernel,
    Power,
    Product,
    Scaled,
    Sum,
    as_number,
    built_in_type,
)
from jaxsvm.kernels.distances import Factors, Method, Sensitivity, Tolerance
from jaxsvm.kernels.inner_product import (
    Cosine,
    Linear,
    NormalisedKernel,
    Polynomial,
    Sigmoid,
    Tanimoto,
)
from jaxsvm.kernels.precomputed import Augmented, Lookup, Precomputed
from jaxsvm.kernels.radial import DISTANCE_KERNELS, RBF, DistanceKernel
from jaxsvm.kernels.split_rows import AnyRows, SplitRows, rounded, split, summands
from jaxsvm.kernels.wrappers import Columns, column_indices
from jaxsvm.sparse import Rows

# Rows in the form that `block` takes: a pytree whose leaves have one row for each point.
Features: TypeAlias = Tree

_PAIR_BATCH_ENTRIES = 1 << 22  # numbers that a user's kernel may hold at a time


def features(
    kernel: Kernel, X: AnyRows, origin: Array | None, tolerance: Tolerance = 0.0
) -> Features:
    """Prepare rows for `block`. Both sides share an `origin`, a point near the data."""
    kind = built_in_type(kernel)
    if tolerance is Method.FLOAT32 or tolerance is Method.PRODUCTS:
        assert isinstance(kernel, DistanceKernel)
        dtype = np.float32 if tolerance is Method.FLOAT32 else float
        return distances.factors(cast(Rows, X), origin, as_number(kernel.gamma), dtype)
    if kind in DISTANCE_KERNELS:
        assert isinstance(kernel, DistanceKernel)
        return distances.points(X, origin, as_number(kernel.gamma), kernel.sensitivity)
    if kind in (Sum, Product):
        assert isinstance(kernel, (Sum, Product))
        return features(kernel.left, X, origin), features(kernel.right, X, origin)
    if kind in (Scaled, Power):
        assert isinstance(kernel, (Scaled, Power))
        return features(kernel.kernel, X, origin)
    if kind is Columns:
        assert isinstance(kernel, Columns)
        return features(kernel.kernel, *columns_of(kernel, X, origin))
    if kind is Periodic:
        assert isinstance(kernel, Periodic)
        return features(chord_kernel(kernel), on_circles(kernel, X, origin), None)
    if kind in (Cosine, Tanimoto):
        return rounded(X), sparse.squared_norms(rounded(X))[..., None]
    if kind is Augmented:
        assert isinstance(kernel, Augmented)
        return _augmented_features(kernel, cast(Array, X))
    if kind is Chi2:  # under a transform, a negative entry cannot raise
        return namespace(X).where(cast(Array, rounded(X)) < 0, np.nan, rounded(X))
    if kind is Constant:
        return namespace(X).ones((*X.shape[:-1], 1), X.dtype)
    return X if kind is None else rounded(X)


def block(kernel: Kernel, left: Features, right: Features, tolerance: Tolerance) -> Array:
    """The kernel between every row of `left` and every row of `right`.

    `tolerance` limits what cancellation in distances may add to the error of each entry.
    """
    kind = built_in_type(kernel)
    if type(left) is Factors:
        assert isinstance(kernel, DistanceKernel)
        negative = distances.negative_distances(left, right, as_number(kernel.gamma))
        if kind is RBF:
            return fast_exp(negative)
        return kernel.profile(namespace(negative).maximum(-negative, 0))
    if kind in DISTANCE_KERNELS:
        assert isinstance(kernel, DistanceKernel)
        gamma, sensitivity = as_number(kernel.gamma), kernel.sensitivity
        squared = distances.squared_distances(left, right, gamma, sensitivity, tolerance)
        return kernel.profile(squared)
    if kind is Linear:
        return sparse.inner(left, right)
    if kind in (Polynomial, Sigmoid):
        assert isinstance(kernel, (Polynomial, Sigmoid))
        inner = sparse.weighted_inner(left, right, as_number(kernel.gamma))
        inner += namespace(inner, kernel.coef0).asarray(kernel.coef0, inner.dtype)
        return kernel.profile(inner)
    if kind in (Sum, Product):
        assert isinstance(kernel, (Sum, Product))
        # In a product, each part's error is multiplied by the other part, whose size is unknown.
        share = _divided(tolerance, 2 if kind is Sum else math.inf)
        first = block(kernel.left, left[0], right[0], share)
        second = block(kernel.right, left[1], right[1], share)
        return first + second if kind is Sum else first * second
    if kind is Scaled:
        assert isinstance(kernel, Scaled)
        values = block(kernel.kernel, left, right, _divided(tolerance, as_number(kernel.scale)))
        return namespace(values, kernel.scale).asarray(kernel.scale, values.dtype) * values
    if kind is Power:
        assert isinstance(kernel, Power)
        values = block(kernel.kernel, left, right, _divided(tolerance, math.inf))
        return integer_power(values, int(kernel.degree))
    if kind is Columns:
        assert isinstance(kernel, Columns)
        return block(kernel.kernel, left, right, tolerance)
    if kind is Periodic:
        assert isinstance(kernel, Periodic)
        return block(chord_kernel(kernel), left, right, tolerance)
    if kind is Chi2:
        assert isinstance(kernel, Chi2)
        squared = distances.chi_squared(left, right, as_number(kernel.gamma))
        return namespace(squared).exp(-squared)
    if kind in (Cosine, Tanimoto):
        assert isinstance(kernel, NormalisedKernel)
        return kernel.profile(sparse.inner(left[0], right[0]), left[1], right[1].mT)
    if kind is Constant:
        assert isinstance(kernel, Constant)
        return namespace(left, kernel).asarray(kernel.value, left.dtype) * left * right.mT
    if kind is Augmented:
        assert isinstance(kernel, Augmented)
        (_, i, is_row, ridge), (_, j, is_column, _) = left, right
        # A `Method` was chosen for the indices, and may not suit the rows that they stand for.
        own = 0.0 if isinstance(tolerance, Method) else tolerance
        values = block(kernel.kernel, left[0], right[0], own) * (is_row & is_column.mT)
        return values if ridge is None else values + ridge * (i == j.mT)
    if kind is Precomputed:
        return left[:, right[:, 0].astype(np.int32)]
    if kind is Lookup:
        assert isinstance(kernel, Lookup)
        rows, columns = left[..., 0].astype(np.int32), right[..., 0].astype(np.int32)
        return submatrix(kernel.matrix, rows, columns).astype(left.dtype, copy=False)
    return _pair_by_pair(kernel, left, right)


def _augmented_features(kernel: Augmented, points: Array) -> Features:
    index = points.astype(np.int32)
    rows, is_row = take(kernel.X, index[..., 0]), index < len(kernel.X)
    rows = rows if rows.dtype == points.dtype else rows.astype(points.dtype)
    origin = None if kernel.origin is None else kernel.origin.astype(points.dtype)
    ridge = None if kernel.ridge is None else take(kernel.ridge, index).astype(points.dtype)
    return features(kernel.kernel, rows, origin), index, is_row, ridge


def columns_of(kernel: Columns, *rows: Tree) -> tuple:
    """The kernel's columns of each set of rows, or of each point."""
    select = functools.partial(
        sparse.select_columns, columns=column_indices(kernel, rows[0].shape[-1])
    )
    return map_rows(select, rows)


def diagonal(kernel: Kernel, X: Rows) -> Array:
    """The kernel between each row and itself."""
    kind, xp = built_in_type(kernel), namespace(kernel, X)
    if kind in (*DISTANCE_KERNELS, Periodic, Chi2, Tanimoto, Constant):
        return xp.full(X.shape[0], kernel.value if isinstance(kernel, Constant) else 1, X.dtype)
    if kind is Linear:
        return sparse.squared_norms(X)
    if kind in (Polynomial, Sigmoid):
        assert isinstance(kernel, (Polynomial, Sigmoid))
        return kernel.profile(
            sparse.squared_norms(X, as_number(kernel.gamma)) + as_number(kernel.coef0)
        )
    if kind is Cosine:
        return (sparse.squared_norms(X) > 0).astype(X.dtype)
    if kind in (Sum, Product):
        first, second = (diagonal(part, X) for part in kernel.parts().values())
        return first + second if kind is Sum else first * second
    if kind is Scaled:
        assert isinstance(kernel, Scaled)
        return as_number(kernel.scale) * diagonal(kernel.kernel, X)
    if kind is Power:
        assert isinstance(kernel, Power)
        return integer_power(diagonal(kernel.kernel, X), int(kernel.degree))
    if kind is Columns:
        assert isinstance(kernel, Columns)
        return diagonal(kernel.kernel, *columns_of(kernel, X))
    return jax.vmap(lambda x: _pair_by_pair(kernel, x[None], x[None])[0, 0])(X)


def rounded_block(kernel: Kernel, left: Features, right: Features, tolerance: Tolerance) -> Array:
    """`block` of float64 features as float32, with an error of at most four roundings."""
    if type(left) is Factors and isinstance(kernel, RBF):  # exp is four times as quick in float32
        negative = distances.negative_distances(left, right, as_number(kernel.gamma))
        return fast_exp(negative.astype(np.float32))
    return block(kernel, left, right, tolerance).astype(np.float32)


def _divided(tolerance: Tolerance, factor: Scalar) -> Tolerance:
    if isinstance(tolerance, Method):
        return tolerance
    return tolerance / namespace(factor).maximum(factor, 1)


def _pair_by_pair(kernel: Kernel, X: AnyRows, Z: AnyRows) -> Array:
    if len(X) == 0 or len(Z) == 0:
        return jnp.zeros((len(X), len(Z)), X.dtype)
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
    """The Lipschitz constant in r² of a built-in distance kernel, and otherwise infinity."""
    return getattr(built_in_type(kernel), "sensitivity", Sensitivity()).lipschitz


def has_product_form(kernel: Kernel) -> bool:
    """Whether the kernel has the error bound that float32 and bare products need."""
    return lipschitz(kernel) < math.inf


def for_transform(kernel: Kernel, X: AnyRows) -> AnyRows:
    """Concrete rows in a form whose distances survive `to_ambient`."""
    return split(X) if _may_subtract(kernel) else X


def _may_subtract(kernel: Kernel) -> bool:
    """Whether the kernel uses distances, or is the user's and so might."""
    kind = built_in_type(kernel)
    return kind in (None, Periodic, *DISTANCE_KERNELS) or any(
        map(_may_subtract, kernel.parts().values())
    )
