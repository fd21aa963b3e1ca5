"""Squared distances r² = Σ gamma (x - z)² between all pairs of rows, to a stated accuracy.

The fast way is the product form |x|² + |z|² - 2 x·z. Its rounding error is in proportion to |x|²,
which ruins pairs that are near each other but far from the origin. A block with such a pair is
computed from the differences x - z instead. `_unsafe_below` is the error bound that decides.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike, DTypeLike

from jaxsvm import sparse
from jaxsvm.arrays import marked_first, namespace
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.split_rows import AnyRows, rounded, summands

# Up to this many features, a block of differences takes about as long as the product form.
NARROW = 16
# Differences round too. They are not worth their cost until products are this many times worse.
# In float32 a smaller gain matters, since scores are then near the limit of their accuracy.
_LEAST_MAGNIFICATION, _LEAST_FLOAT32_MAGNIFICATION = 16.0, 4.0
_FLOAT32_ERROR = 2.0**-22  # the product form's usual error, for rows with r² = 1 from the origin
_VANISHED = 2500.0  # an r² at which every distance kernel is below 1e-21
_FEW_COLUMNS = 191  # beyond this, copying the rows costs more than adding the norms afterwards
_UNROLLED = 16  # features subtracted in one pass over a block
_CACHED_ENTRIES = 1 << 19  # a larger block costs too much to check pair by pair
_DENSE_ENTRIES = 1 << 20  # of sparse rows that are made dense at a time


@jax.tree_util.register_static
class Method(enum.Enum):
    """A choice made beforehand, which spares compiling the other method."""

    PRODUCTS = enum.auto()
    DIFFERENCES = enum.auto()


# The error allowed in each kernel entry. 0 asks for nearly all that the precision can give.
Tolerance = ArrayLike | Method


class Points(NamedTuple):
    """Rows less an origin, with their r² from it. That is all that `Method.PRODUCTS` needs."""

    centred: Rows
    norms: Array
    rows: AnyRows | None = None
    hashes: Array | None = None  # equal for equal rows


def centred_points(
    X: Any, origin: Array | None, gamma: ArrayLike, dtype: DTypeLike | None = None
) -> Points:
    """Points for `by_products`, rounded to `dtype` once centred. NumPy rows stay in NumPy."""
    if origin is not None:
        X = X - origin[None]
    X = X if dtype is None else X.astype(dtype)
    return Points(X, sparse.squared_norms(X, namespace(gamma).asarray(gamma, X.dtype)))


def points(X: AnyRows, origin: Array | None, gamma: ArrayLike, lipschitz: float) -> Points:
    """Points for `squared_distances`."""
    centred = rounded(X)
    if not isinstance(centred, SparseRows):
        X = jax.tree.map(lambda part: jnp.where(jnp.isinf(part), jnp.nan, part), X)  # not just far
        first, *rest = map(jnp.asarray, summands(X))
        centred = sum(rest, first if origin is None else first - origin[None])
        # Squares must not overflow. Clipping only brings rows closer, so it hides no near pair.
        limit = float(jnp.finfo(centred.dtype).max) ** 0.4
        centred = jnp.where(abs(centred) > limit, jnp.sign(centred) * limit, centred)
    hashes = _hashes(X) if lipschitz == math.inf else None
    return centred_points(centred, None, gamma)._replace(rows=X, hashes=hashes)


def squared_distances(
    left: Points, right: Points, gamma: ArrayLike, lipschitz: float, tolerance: Tolerance
) -> Array:
    """r², near enough that a kernel with this largest slope against r² is within `tolerance`."""
    gamma = jnp.asarray(gamma, left.norms.dtype)
    if tolerance is Method.PRODUCTS:
        return _denoised(by_products(left, right, gamma), left.norms)
    assert left.rows is not None and right.rows is not None
    # One gamma stays outside the loops and branches, which then need no derivative for it.
    factor, weights = (gamma, None) if gamma.ndim == 0 else (jnp.ones((), gamma.dtype), gamma)
    n_sparse = sum(isinstance(side.centred, SparseRows) for side in (left, right))
    narrow = n_sparse == 0 and left.centred.shape[1] <= NARROW

    if n_sparse == 2:
        assert not isinstance(tolerance, Method)
        squared = factor * _by_large_columns(left, right, factor, weights, lipschitz, tolerance)
    elif tolerance is Method.DIFFERENCES or (narrow and lipschitz == math.inf):
        squared = factor * _by_differences(left.rows, right.rows, weights)
    else:
        squared = _checked(left, right, factor, weights, lipschitz, tolerance)
    return squared


def _checked(
    left: Points,
    right: Points,
    factor: Array,
    weights: Array | None,
    lipschitz: float,
    tolerance: ArrayLike,
) -> Array:
    """r² by the product form or, if that would be unsafe for any pair, by differences."""
    gamma, bounded = factor if weights is None else weights, left
    if weights is not None and not isinstance(left.centred, SparseRows):
        # A gamma of 0 still has a derivative.
        bounded = centred_points(left.centred, None, jnp.where(gamma > 0, gamma, gamma.max()))
    limit = _unsafe_below(bounded, lipschitz, tolerance)
    has_far_row, shape = _any_in_batch(limit > 0), (len(left.norms), len(right.norms))

    def multiplied() -> Array:
        return _denoised(by_products(left, right, gamma), left.norms)

    def subtracted() -> Array:
        return jax.checkpoint(_by_differences, prevent_cse=False)(left.rows, right.rows, weights)

    if math.prod(shape) > _CACHED_ENTRIES and lipschitz < math.inf:
        return lax.cond(has_far_row, lambda: factor * subtracted(), multiplied)
    # In a tile the product stays outside the branches, where its derivative is twice as fast.
    squared, unsafe = _unsafe_pairs(multiplied(), limit, left, right)
    redo = lax.cond(has_far_row, lambda: _any_in_batch(unsafe), lambda: False)
    exact = lax.cond(redo, subtracted, lambda: jnp.zeros(shape, squared.dtype))
    return jnp.where(redo, factor * exact, squared)


def by_products(left: Points, right: Points, gamma: ArrayLike) -> Array:
    """r² by the product form. It can be a little below 0."""
    X, Z = left.centred, right.centred
    gamma = jnp.asarray(gamma, X.dtype)
    if isinstance(X, SparseRows) or isinstance(Z, SparseRows) or X.shape[1] > _FEW_COLUMNS:
        return left.norms[:, None] + right.norms[None] - sparse.weighted_inner(X, Z, 2 * gamma)
    # Two more columns make the product add the norms, which saves passes over the block.
    X = jnp.column_stack([X, left.norms, jnp.ones_like(left.norms)])
    Z = jnp.column_stack([2 * gamma.reshape(1, -1) * Z, -jnp.ones_like(right.norms), -right.norms])
    return -sparse.inner(X, Z)


def product_error(rows: Points, lipschitz: float) -> float:
    """The least tolerance that the product form meets in float64, between these rows and any."""
    magnification = np.asarray(rows.norms) * lipschitz
    errors = magnification * _unit_error(np.asarray(sparse.row_lengths(rows.centred)), float)
    return float(np.where(magnification <= _LEAST_MAGNIFICATION, 0, errors).max(initial=0))


def _unit_error(terms: ArrayLike, dtype: type | np.dtype) -> Array:
    """The most that the product form is off by, for near rows with r² = 1 from the origin.

    A sum of n products is within n roundings of their size (Higham 2002, section 3.1).
    """
    return 2 * (terms + 2) * float(jnp.finfo(dtype).eps)  # type: ignore[operator, return-value]


def _unsafe_below(rows: Points, lipschitz: float, tolerance: ArrayLike) -> Array:
    """For each row, the r² below which the product form could miss the tolerance.

    An error e in r² changes the kernel by at most e * lipschitz, and also by at most e / 2r.
    """
    norms, tolerance = lax.stop_gradient((rows.norms, jnp.asarray(tolerance, rows.norms.dtype)))
    terms = jnp.asarray(sparse.row_lengths(rows.centred), norms.dtype)
    unit_error = _unit_error(terms, norms.dtype)
    allowed = jnp.maximum(tolerance / unit_error, _LEAST_MAGNIFICATION)
    if norms.dtype == jnp.float32:  # its worst case would never pass, so its usual error decides
        allowed = jnp.maximum(tolerance / _FLOAT32_ERROR, _LEAST_FLOAT32_MAGNIFICATION)
    limit = jnp.minimum((norms / (2 * allowed)) ** 2, _VANISHED) + unit_error * norms
    return jnp.where(norms * lipschitz > allowed, limit, -jnp.inf)


def _unsafe_pairs(squared: Array, limit: Array, left: Points, right: Points) -> tuple[Array, Array]:
    """`squared` with 0 for rows that their hashes show to be equal, and the pairs still unsafe."""
    unsafe = ~(squared >= limit[:, None])
    if left.hashes is None or right.hashes is None:
        return squared, unsafe
    # Each training row meets itself, and at a cusp that pair would always be unsafe.
    equal = unsafe & (left.hashes[:, None] == right.hashes[None]) & ~jnp.isnan(squared)
    return jnp.where(equal, 0, squared), unsafe & ~equal


def _denoised(squared: Array, norms: Array) -> Array:
    """Make r² exactly 0 where it is only rounding error, and keep its derivatives."""
    noise = 4 * jnp.finfo(squared.dtype).eps * norms[:, None]
    return jnp.where(squared > noise, squared, squared - lax.stop_gradient(squared))


@custom_vmap
def _any_in_batch(marked: Array) -> Array:
    """`any`, over a whole `vmap` too. A condition that differed would run both its branches."""
    return marked.any()


@_any_in_batch.def_vmap
def _(_size: int, _batched: list[bool], marked: Array) -> tuple[Array, bool]:
    return _any_in_batch(marked), False


def _hashes(X: AnyRows) -> Array:
    def of_entries(values: Array, columns: Array) -> Array:
        words = lax.bitcast_convert_type(lax.stop_gradient(values), jnp.uint32)
        bits = columns.astype(jnp.uint32)
        for word in jnp.unstack(words.reshape(*values.shape, values.itemsize // 4), axis=-1):
            bits = (bits * np.uint32(2654435761) ^ word) * np.uint32(2246822519)
            bits = (bits ^ (bits >> 15)) * np.uint32(3266489917)
            bits ^= bits >> 16
        return jnp.where(values == 0, 0, bits)

    return sum(sparse.sum_rows(of_entries, part, jnp.uint32) for part in summands(X))  # type: ignore[return-value]


def _by_differences(X: AnyRows, Z: AnyRows, weights: Array | None) -> Array:
    """Σ weights (x - z)², in time proportional to all features. One side may be sparse."""
    total, width = jnp.zeros((len(X), len(Z)), X.dtype), X.shape[1]
    if not any(isinstance(rounded(rows), SparseRows) for rows in (X, Z)):
        return _add_differences(total, X, Z, weights)
    size = min(width, max(_UNROLLED, _DENSE_ENTRIES // max(len(X), len(Z))))

    def add(total: Array, start: Array) -> tuple[Array, None]:
        columns = start + lax.iota(jnp.int32, size)
        return _add_columns(total, X, Z, weights, columns, columns < width), None

    starts = jnp.arange(0, width, size, dtype=jnp.int32)
    return lax.scan(jax.checkpoint(add, prevent_cse=False), total, starts)[0]


def _add_columns(
    total: Array, X: AnyRows, Z: AnyRows, weights: Array | None, columns: Array, used: Array
) -> Array:
    """Add the differences in those of some distinct columns that are `used`."""

    def taken(rows: Rows) -> Array:
        return jnp.where(used[None], sparse.take_columns(rows, columns), 0)

    X, Z = jax.tree.map(taken, (X, Z), is_leaf=lambda node: isinstance(node, SparseRows))
    return _add_differences(total, X, Z, None if weights is None else weights[columns])


def _add_differences(total: Array, X: AnyRows, Z: AnyRows, weights: Array | None) -> Array:
    # At least two passes: without a loop, XLA fuses them with the kernel into far slower code.
    passes = max(2, -(-X.shape[1] // _UNROLLED))
    size = -(-X.shape[1] // passes)

    def by_pass(rows: Array) -> Array:
        padded = jnp.pad(rows.T, ((0, passes * size - rows.shape[1]), (0, 0)))
        return padded.reshape(passes, size, len(rows))

    def add(total: Array, columns: tuple) -> tuple[Array, None]:
        x, z, weights = columns
        for k in range(size):
            difference = x[0][k][:, None] - z[0][k][None]
            difference = sum((rest[k][:, None] for rest in x[1:]), difference)
            difference = sum((-rest[k][None] for rest in z[1:]), difference)
            total += difference * (difference if weights is None else weights[k] * difference)
        return total, None

    columns = summands(X), summands(Z), None if weights is None else weights[None]
    total, _ = lax.scan(
        jax.checkpoint(add, prevent_cse=False), total, jax.tree.map(by_pass, columns)
    )
    largest = jnp.finfo(total.dtype).max  # infinity would make the derivative in gamma NaN
    return jnp.where(total > largest, largest, total)


def _by_large_columns(
    left: Points,
    right: Points,
    factor: Array,
    weights: Array | None,
    lipschitz: float,
    tolerance: ArrayLike,
) -> Array:
    """Σ weights (x - z)² for sparse rows: by differences in some columns, and products in the rest.

    At first the rest is all. While any pair is unsafe, the columns of its largest entries move.
    """
    X, Z, x_rows, z_rows = left.centred, right.centred, left.rows, right.rows
    assert isinstance(X, SparseRows) and x_rows is not None and z_rows is not None
    size = min(_UNROLLED, X.width)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        large = carry[0]
        rest = jnp.where(large, 0, 1 if weights is None else weights).astype(X.dtype)
        order, count = marked_first(large)
        order = jnp.pad(order, (0, size), constant_values=X.width)

        def add(turn: Array, total: Array) -> Array:
            columns = lax.dynamic_slice_in_dim(order, turn * size, size)
            used = turn * size + lax.iota(jnp.int32, size) < count
            return _add_columns(total, x_rows, z_rows, weights, columns, used)

        x_norms, z_norms = sparse.squared_norms(X, rest), sparse.squared_norms(Z, rest)
        squared = x_norms[:, None] + z_norms[None] - sparse.inner(X, Z, 2 * rest)
        squared = lax.fori_loop(jnp.int32(0), -(-count // size), add, _denoised(squared, x_norms))
        scale = lax.stop_gradient(jnp.where(factor > 0, factor, 1))  # 0 still has a derivative
        limit = _unsafe_below(Points(X, scale * x_norms), lipschitz, tolerance) / scale
        squared, unsafe = _unsafe_pairs(squared, limit, left, right)
        # Entries below this make up at most half of their row's norm.
        least = jnp.where(unsafe.any(1), x_norms / (2 * sparse.row_lengths(X)), jnp.nan)
        moves = sparse.columns_reaching(X, *lax.stop_gradient((rest, least))) & ~large
        return large | moves, squared, moves.any()

    first = jnp.zeros(X.width, bool), jnp.zeros((len(X), len(Z)), X.dtype), jnp.asarray(True)
    return lax.while_loop(lambda carry: carry[2], attempt, first)[1]
