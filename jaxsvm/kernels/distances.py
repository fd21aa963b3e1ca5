"""Squared distances r² = Σ gamma (x - z)² between all pairs of rows, to a stated accuracy.

The fast way is the product form |x|² + |z|² - 2 x·z. Its rounding error is in proportion to |x|²,
which ruins pairs that are near each other but far from the origin. A block with such a pair is
computed from the differences x - z instead. `_unsafe_below` is the error bound that decides.
"""

import enum
import math
from typing import NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxsvm import sparse
from jaxsvm.backend import engine
from jaxsvm.backend.arrays import absolute, bits_of, marked_first, slice_at, take
from jaxsvm.backend.engine import any_in_batch, cond, namespace, stop_gradient
from jaxsvm.backend.linalg import squared_lengths
from jaxsvm.backend.sharding import varying_like
from jaxsvm.backend.sparse_rows import is_sparse
from jaxsvm.backend.tiling import cheap_differences
from jaxsvm.backend.types import Array, Condition, Scalar
from jaxsvm.kernels.split_rows import AnyRows, rounded, summands
from jaxsvm.sparse import Rows, SparseRows

# Differences round too. They are not worth their cost until products are this many times worse.
# In float32 a smaller gain matters, since scores are then near the limit of their accuracy.
_LEAST_MAGNIFICATION, _LEAST_FLOAT32_MAGNIFICATION = 16.0, 4.0
_FLOAT32_ERROR = 2.0**-22  # the product form's usual error, for rows with r² = 1 from the origin
_FEW_COLUMNS = 191  # beyond this, copying the rows costs more than adding the norms afterwards
_UNROLLED = 16  # features subtracted in one pass over a block
_CACHED_ENTRIES = 1 << 19  # a larger block costs too much to check pair by pair
_DENSE_ENTRIES = 1 << 20  # of sparse rows that are made dense at a time


@jax.tree_util.register_static
class Method(enum.Enum):
    """A choice made beforehand, which spares checking each tile and compiling both forms.

    The first two are the product form alone. They have no derivative.
    """

    FLOAT32 = enum.auto()
    PRODUCTS = enum.auto()
    DIFFERENCES = enum.auto()


# The error allowed in each kernel entry. 0 asks for nearly all that the precision can give.
Tolerance: TypeAlias = Scalar | Method


class Sensitivity(NamedTuple):
    """How much a kernel magnifies an error in r². Its Lipschitz constant in r is at most 1."""

    lipschitz: float = math.inf  # in r²
    reach: float = 2500.0  # an r² beyond which it is below 1e-21


class Points(NamedTuple):
    """Rows less an origin, with their r² from it."""

    centred: Rows
    norms: Array
    rows: AnyRows | None = None
    hashes: Array | None = None  # equal for equal rows


class Factors(NamedTuple):
    """Rows for the bare product form, with their r² from the origin.

    Centred rows are `extended`: scaled by √(2 gamma), and followed by -r² and 1, so that one matrix
    product gives -r². Rows that meet sparse ones have no origin, and stay `plain`.
    """

    norms: Array
    extended: Array | None = None
    plain: Rows | None = None


def factors(X: Rows, origin: Array | None, gamma: Scalar, dtype: DTypeLike) -> Factors:
    """Rows for `negative_distances`, rounded to `dtype` once they are centred."""
    xp = namespace(X, origin, gamma)
    if origin is None:
        plain, norms = _points_of(X.astype(dtype), gamma)[:2]
        return Factors(norms, plain=plain)
    root = xp.sqrt(2 * xp.asarray(gamma, float))
    scaled = sparse.scale_columns(_less_origin(cast(Array, X), origin.astype(float)), root)
    scaled = scaled.astype(dtype, copy=False)
    norms = squared_lengths(scaled)[..., None] / 2
    return Factors(norms[..., 0], xp.concatenate([scaled, -norms, xp.ones(norms.shape, dtype)], -1))


def negative_distances(left: Factors, right: Factors, gamma: Scalar) -> Array:
    """-r² by the product form. It can be a little above 0."""
    X, Z = left.extended, right.extended
    if X is None or Z is None:
        assert left.plain is not None and right.plain is not None
        return -_by_products(
            Points(left.plain, left.norms), Points(right.plain, right.norms), gamma
        )
    # The shorter side swaps its last two columns, so that each norm meets a 1.
    shorter = X if X.size < Z.size else Z
    swapped = namespace(shorter).concatenate([shorter[..., :-2], shorter[..., :-3:-1]], -1)
    return sparse.inner(swapped, Z) if X.size < Z.size else sparse.inner(X, swapped)


def _less_origin(X: Array, origin: Array | None) -> Array:
    return X if origin is None else X - origin.reshape((1,) * (X.ndim - 1) + (-1,))


def _points_of(centred: Rows, gamma: Scalar) -> Points:
    gamma = namespace(centred, gamma).asarray(gamma, centred.dtype)
    return Points(centred, sparse.squared_norms(centred, gamma))


def points(X: AnyRows, origin: Array | None, gamma: Scalar, sensitivity: Sensitivity) -> Points:
    """Points for `squared_distances`."""
    xp, centred = namespace(X, origin, gamma), rounded(X)
    if not is_sparse(centred):
        X = jax.tree.map(lambda part: xp.where(xp.isinf(part), np.nan, part), X)  # not just far
        first, *rest = cast(list[Array], summands(X))
        centred = sum(rest, _less_origin(first, origin))
        # Squares must not overflow. Clipping only brings rows closer, so it hides no near pair.
        limit = float(np.finfo(centred.dtype).max) ** 0.4
        centred = xp.where(absolute(centred) > limit, xp.sign(centred) * limit, centred)
    hashes = _hashes(X) if sensitivity.lipschitz == math.inf else None
    return _points_of(centred, gamma)._replace(rows=X, hashes=hashes)


def squared_distances(
    left: Points, right: Points, gamma: Scalar, sensitivity: Sensitivity, tolerance: Tolerance
) -> Array:
    """r², so exact that a kernel of this sensitivity is within `tolerance`."""
    xp = namespace(left, right, gamma)
    gamma = xp.asarray(gamma, left.norms.dtype)
    assert left.rows is not None and right.rows is not None
    # One gamma stays outside the loops and branches, which then need no derivative for it.
    factor, weights = (gamma, None) if gamma.ndim == 0 else (xp.ones((), gamma.dtype), gamma)
    n_sparse = sum(is_sparse(side.centred) for side in (left, right))
    narrow = n_sparse == 0 and cheap_differences(left.centred)

    if n_sparse == 2:
        assert not isinstance(tolerance, Method)
        return factor * _by_large_columns(left, right, factor, weights, sensitivity, tolerance)
    if isinstance(tolerance, Method) or (narrow and sensitivity.lipschitz == math.inf):
        return factor * _by_differences(left.rows, right.rows, weights)
    return _checked(left, right, factor, weights, sensitivity, tolerance)


def _checked(
    left: Points,
    right: Points,
    factor: Array,
    weights: Array | None,
    sensitivity: Sensitivity,
    tolerance: Scalar,
) -> Array:
    """r² by the product form or, if that would be unsafe for any pair, by differences."""
    gamma, bounded = factor if weights is None else weights, left
    if weights is not None and not is_sparse(left.centred):
        # A gamma of 0 still has a derivative.
        bounded = _points_of(left.centred, namespace(gamma).where(gamma > 0, gamma, gamma.max()))
    limit = _unsafe_below(bounded, sensitivity, tolerance)
    has_far_row = any_in_batch(limit > 0)

    def multiplied() -> Array:
        return _denoised(_by_products(left, right, gamma), left.norms)

    def subtracted() -> Array:
        return engine.recomputed(_by_differences, left.rows, right.rows, weights)

    if (
        left.norms.size * right.norms.shape[-1] > _CACHED_ENTRIES
        and sensitivity.lipschitz < math.inf
    ):
        return cond(has_far_row, lambda: factor * subtracted(), multiplied)
    squared, unsafe = _unsafe_pairs(multiplied(), limit, left, right)
    redo = cond(has_far_row, lambda: any_in_batch(unsafe), lambda: False)
    return engine.override(redo, squared, subtracted, factor)


def _by_products(left: Points, right: Points, gamma: Scalar) -> Array:
    """r² by the product form. It can be a little below 0."""
    xp, X, Z = namespace(left, right, gamma), left.centred, right.centred
    gamma = xp.asarray(gamma, X.dtype)
    x_norms, z_norms = left.norms[..., None], right.norms[..., None]
    if isinstance(X, SparseRows) or isinstance(Z, SparseRows) or X.shape[-1] > _FEW_COLUMNS:
        return x_norms + z_norms.mT - sparse.weighted_inner(X, Z, 2 * gamma)
    # Two more columns make the product add the norms, which saves passes over the block.
    X = xp.concatenate([X, x_norms, xp.ones_like(x_norms)], -1)
    Z = xp.concatenate([sparse.scale_columns(Z, -2 * gamma), xp.ones_like(z_norms), z_norms], -1)
    return sparse.inner(X, Z)


def product_error(rows: Factors, lipschitz: float) -> float:
    """The least tolerance that the product form meets in float64, between these rows and any."""
    magnification = np.asarray(rows.norms, float) * lipschitz
    terms = sparse.row_lengths(cast(Rows, rows.plain) if rows.extended is None else rows.extended)
    errors = magnification * _unit_error(np.asarray(terms), float)
    return float(np.where(magnification <= _LEAST_MAGNIFICATION, 0, errors).max(initial=0))


def _unit_error(terms: Scalar, dtype: type | np.dtype) -> Array:
    """The most that the product form is off by, for near rows with r² = 1 from the origin.

    A sum of n products is within n roundings of their size (Higham 2002, section 3.1).
    """
    return 2 * (terms + 2) * float(np.finfo(dtype).eps)  # type: ignore[return-value]


def _unsafe_below(rows: Points, sensitivity: Sensitivity, tolerance: Scalar) -> Array:
    """For each row, the r² below which the product form could miss the tolerance.

    An error e in r² changes the kernel by at most e * lipschitz, and also by at most e / 2r.
    """
    xp = namespace(rows, tolerance)
    norms, tolerance = stop_gradient((rows.norms, xp.asarray(tolerance, rows.norms.dtype)))
    terms = xp.asarray(sparse.row_lengths(rows.centred), norms.dtype)
    unit_error = _unit_error(terms, norms.dtype)
    allowed = xp.maximum(tolerance / unit_error, _LEAST_MAGNIFICATION)
    if norms.dtype == np.float32:  # its worst case would never pass, so its usual error decides
        allowed = xp.maximum(tolerance / _FLOAT32_ERROR, _LEAST_FLOAT32_MAGNIFICATION)
    limit = xp.minimum((norms / (2 * allowed)) ** 2, sensitivity.reach) + unit_error * norms
    return xp.where(norms * sensitivity.lipschitz > allowed, limit, -np.inf)


def _unsafe_pairs(squared: Array, limit: Array, left: Points, right: Points) -> tuple[Array, Array]:
    """`squared` with 0 for rows that their hashes show to be equal, and the pairs still unsafe."""
    unsafe = ~(squared >= limit[..., None])
    xp = namespace(squared)
    if left.hashes is None or right.hashes is None:
        return squared, unsafe
    # Each training row meets itself, and at a cusp that pair would always be unsafe.
    equal = unsafe & (left.hashes[..., None] == right.hashes[..., None, :]) & ~xp.isnan(squared)
    return xp.where(equal, 0, squared), unsafe & ~equal


def _denoised(squared: Array, norms: Array) -> Array:
    """Make r² exactly 0 where it is only rounding error, and keep its derivatives."""
    rounding = 4 * np.finfo(squared.dtype).eps * norms[..., None]
    return namespace(squared).where(squared > rounding, squared, squared - stop_gradient(squared))


def _hashes(X: AnyRows) -> Array:
    xp = namespace(X)

    def of_entries(values: Array, columns: Array) -> Array:
        bits = columns.astype(np.uint32)
        for word in xp.moveaxis(bits_of(values), -1, 0):
            bits = (bits * np.uint32(2654435761) ^ word) * np.uint32(2246822519)
            bits = (bits ^ (bits >> 15)) * np.uint32(3266489917)
            bits ^= bits >> 16
        return xp.where(values == 0, 0, bits)

    return sum(sparse.sum_rows(of_entries, part, np.uint32) for part in summands(X))  # type: ignore[return-value]


def _by_differences(X: AnyRows, Z: AnyRows, weights: Array | None) -> Array:
    """Σ weights (x - z)², in time proportional to all features. One side may be sparse."""
    xp, width = namespace(X, Z, weights), X.shape[-1]
    total = varying_like(xp.zeros((*X.shape[:-1], Z.shape[-2]), X.dtype), X)
    if not any(is_sparse(rounded(rows)) for rows in (X, Z)):
        return _add_differences(total, X, Z, weights)
    size = min(width, max(_UNROLLED, _DENSE_ENTRIES // max(len(X), len(Z))))

    def add(total: Array, start: Array) -> Array:
        columns = start + xp.arange(size, dtype=np.int32)
        return _add_columns(total, X, Z, weights, columns, columns < width)

    return engine.fold(add, total, xp.arange(0, width, size, dtype=np.int32))


def _add_columns(
    total: Array, X: AnyRows, Z: AnyRows, weights: Array | None, columns: Array, used: Array
) -> Array:
    """Add the differences in those of some distinct columns that are `used`."""

    def taken(rows: Rows) -> Array:
        return namespace(total).where(used[None], sparse.take_columns(rows, columns), 0)

    X, Z = jax.tree.map(taken, (X, Z), is_leaf=is_sparse)
    return _add_differences(total, X, Z, None if weights is None else take(weights, columns))


def chi_squared(X: Array, Z: Array, gamma: Scalar) -> Array:
    """Σ gamma (x - z)² / (x + z) between all pairs of dense rows."""
    xp = namespace(X, Z, gamma)
    gamma, total = xp.asarray(gamma, X.dtype), xp.zeros((*X.shape[:-1], Z.shape[-2]), X.dtype)
    total = _add_differences(total, X, Z, gamma if gamma.ndim else None, relative=True)
    return total if gamma.ndim else gamma * total


def least_divisor(dtype: np.dtype) -> float:
    """Adding this to x + z changes no term that matters, and keeps derivatives at 0 finite."""
    return float(np.finfo(dtype).tiny) ** 0.4


def _add_differences(
    total: Array, X: AnyRows, Z: AnyRows, weights: Array | None, relative: bool = False
) -> Array:
    xp, width = namespace(total), X.shape[-1]
    # At least two passes: without a loop, XLA fuses them with the kernel into far slower code.
    passes = max(2, -(-width // _UNROLLED))
    size = -(-width // passes)

    def by_pass(rows: Array) -> Array:
        padding = xp.zeros((passes * size - width, *rows.shape[:-1]), rows.dtype)
        padded = xp.concatenate([xp.moveaxis(rows, -1, 0), padding])
        return padded.reshape(passes, size, *rows.shape[:-1])

    def add(total: Array, columns: tuple) -> Array:
        x, z, weights = columns
        for k in range(size):
            difference = x[0][k][..., None] - z[0][k][..., None, :]
            difference = sum((rest[k][..., None] for rest in x[1:]), difference)
            difference = sum((-rest[k][..., None, :] for rest in z[1:]), difference)
            difference *= difference if weights is None else weights[k] * difference
            if relative:
                nonzero_x = x[0][k] + least_divisor(total.dtype)
                difference /= nonzero_x[..., None] + z[0][k][..., None, :]
            total += difference
        return total

    total = engine.fold(add, total, jax.tree.map(by_pass, (summands(X), summands(Z), weights)))
    largest = np.finfo(total.dtype).max  # infinity would make the derivative in gamma NaN
    return xp.where(total > largest, largest, total)


def _by_large_columns(
    left: Points,
    right: Points,
    factor: Array,
    weights: Array | None,
    sensitivity: Sensitivity,
    tolerance: Scalar,
) -> Array:
    """Σ weights (x - z)² for sparse rows: by differences in some columns, and products in the rest.

    All columns start by products. While any pair is unsafe, the columns of its largest entries move
    to differences.
    """
    X, Z, x_rows, z_rows = left.centred, right.centred, left.rows, right.rows
    assert isinstance(X, SparseRows) and x_rows is not None and z_rows is not None
    xp, size = namespace(left, right, factor), min(_UNROLLED, X.width)

    def attempt(carry: tuple[Array, Array, Condition]) -> tuple[Array, Array, Condition]:
        large = carry[0]
        rest = xp.where(large, 0, 1 if weights is None else weights).astype(X.dtype)
        order, count = marked_first(large)
        order = xp.pad(order, (0, size), constant_values=X.width)

        def add(turn: Array, total: Array) -> Array:
            columns = slice_at(order, turn * size, size)
            used = turn * size + xp.arange(size, dtype=np.int32) < count
            return _add_columns(total, x_rows, z_rows, weights, columns, used)

        x_norms, z_norms = sparse.squared_norms(X, rest), sparse.squared_norms(Z, rest)
        squared = x_norms[:, None] + z_norms[None] - sparse.inner(X, Z, 2 * rest)
        squared = engine.fori_loop(np.int32(0), -(-count // size), add, _denoised(squared, x_norms))
        scale = stop_gradient(xp.where(factor > 0, factor, 1))  # 0 still has a derivative
        limit = _unsafe_below(Points(X, scale * x_norms), sensitivity, tolerance) / scale
        squared, unsafe = _unsafe_pairs(squared, limit, left, right)
        # Entries below this make up at most half of their row's norm.
        least = xp.where(unsafe.any(1), x_norms / (2 * sparse.row_lengths(X)), np.nan)
        moves = sparse.columns_reaching(X, *stop_gradient((rest, least))) & ~large
        return large | moves, squared, moves.any()

    first = xp.zeros(X.width, bool), xp.zeros((len(X), len(Z)), X.dtype), xp.asarray(True)
    return engine.while_loop(lambda carry: carry[2], attempt, varying_like(first, left))[1]
