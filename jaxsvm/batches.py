"""Scoring of concrete rows: in float64, in batches of a few fixed sizes that compile once."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxsvm import blocks, devices, numpy_scores, voting
from jaxsvm.arrays import bucket, pad_rows, pad_zeros, take
from jaxsvm.distances import product_error
from jaxsvm.expansion import Expansion, layout
from jaxsvm.kernels import Precomputed, is_linear
from jaxsvm.model import Model, combine, in_numpy
from jaxsvm.precision import float64
from jaxsvm.solver.geometry import has_light_features
from jaxsvm.solver.placement import check_mesh
from jaxsvm.sparse import SparseRows
from jaxsvm.status import Status
from jaxsvm.threads import map_in_threads
from jaxsvm.tiles import origin_of, tolerance_for
from jaxsvm.validation import Checks, is_scipy, mean_row_length

_BATCH_NUMBERS = 1 << 23
_NEAR = 1e4  # the r² from the origin beyond which float32 errors are too large to be linear
_NUMPY_VOTES = 1 << 14
_CACHED_SCORES = 1 << 15  # few enough for their temporaries to stay in a core's cache
_SCREENING_ENTRIES = 1 << 20  # below this, float32 saves less than it costs


def on_host(model: Model) -> Model:
    """The model, checked, with NumPy leaves. One that came out of a transform has JAX arrays."""
    _remember(model, "checked", lambda: _check(model))
    has_numpy = isinstance(model.dual_coef, np.ndarray) and not isinstance(
        model.support_vectors, Array
    )
    if has_numpy and model.support_remainders is None:
        return model
    return _remember(model, "host", lambda: in_numpy(model))


def _check(model: Model) -> None:
    if model.info is not None and np.isnan(model.intercept).any():
        raise ValueError(f"The scores are not finite. {model.info.status.message}")
    Checks().kernel(model.kernel, model.n_features)


def evaluate(
    model: Model, X: Any, finish: Callable | None, mesh: Mesh | None, by_numpy: bool = False
) -> np.ndarray:
    """The scores of X, passed through `finish(scores, calibration, multiclass)` if it is given."""
    if len(model.dual_coef) == 0:
        values = np.zeros((X.shape[0], *np.shape(model.intercept))) + model.intercept
    elif is_linear(model.kernel):
        values = X @ _remember(model, "weights", lambda: model.weights.T) + model.intercept
    elif isinstance(model.kernel, Precomputed):
        columns = X[:, model.support_vectors[:, 0].astype(int)]
        values = combine(model, columns.T, model.dual_coef).T + model.intercept
    elif (by_numpy or numpy_scores.beats_a_call(model, X)) and (
        prepared := _remember(model, "numpy", lambda: numpy_scores.prepare(model))
    ):
        values = numpy_scores.scores(model, prepared, X)
    else:
        with _placed(model, X):
            score = functools.partial(_compiled(_scores, mesh), _expansion(model, False))
            values = _in_batches(model, X, score, mesh)
    if not np.isfinite(values).all():
        raise ValueError(f"The scores are not finite. {Status.OVERFLOW.message}")
    if finish is None:
        return values
    if finish is voting.probabilities:
        return probabilities(values, model.calibration, model.multiclass)
    if by_numpy or 0 < values.size <= _NUMPY_VOTES:
        return finish(values)
    with _placed(model, X):
        return _in_batches(model, values, _compiled(finish, None), None)


def probabilities(scores: np.ndarray, calibration: Any, multiclass: str | None) -> np.ndarray:
    """In NumPy, because XLA's batched solves can deadlock when two threads run them at once."""
    parts = np.array_split(scores, max(1, min(len(scores), scores.size // _CACHED_SCORES)))
    function = functools.partial(
        voting.probabilities, calibration=calibration, multiclass=multiclass
    )
    return np.concatenate(map_in_threads(function, parts))


def screen(model: Model, X: Any, mesh: Mesh | None = None) -> np.ndarray:
    """Each row's class index by float32 scores, or -1 where only float64 can tell."""
    few = X.shape[0] * len(model.dual_coef) < _SCREENING_ENTRIES
    if few or not blocks.has_approximation(model.kernel):
        return np.full(X.shape[0], -1)
    classify = _compiled(_screen, mesh, multiclass=model.multiclass)
    size = _remember(model, "error size", lambda: _error_size(model))
    with _placed(model, X):
        shared = _expansion(model, True), size
        return _in_batches(model, X, functools.partial(classify, shared), mesh)


def _placed(model: Model, X: Any) -> contextlib.AbstractContextManager:
    return devices.placed(X.shape[0] * len(model.dual_coef), mean_row_length(X))


def _error_size(model: Model) -> float:
    """The size that a float32 score's rounding error is in proportion to.

    Errors add up at random, except those of vectors that coincide, and of a class's own tiles.
    """
    size = abs(model.dual_coef)
    if model.multiclass == "ovo":
        total = 2 * max(np.bincount(model.support_class.astype(int), c).max() for c in size.T)
    else:
        total = np.sqrt(2 * (size * size).sum(0).max()) + size.sum(0).max() / 4
    return total + abs(model.intercept).max()


def _remember(model: Model, name: str, compute: Callable[[], Any]) -> Any:
    if name not in model.prepared:
        model.prepared[name] = compute()
    return model.prepared[name]


def _expansion(model: Model, fast: bool) -> Expansion:
    def lay_out() -> Expansion:
        source, coef, tile_class = layout(model)
        Z, count = model.support_vectors, len(coef)
        origin = origin_of(Z)
        # Coarse sizes share compiled code. Fine ones spare the copying of wide rows.
        size = max(64, 1 << (count - 1).bit_length())
        size = bucket(count) if origin is not None and count * Z.shape[1] > 1 << 15 else size
        if source is not None:
            Z, tile_class = Z[source], pad_zeros(tile_class, size * len(tile_class) // count)
        coef = pad_zeros(np.asarray(coef, float).T, size).T
        origin = None if origin is None else origin.astype(float)
        given = pad_rows(Z, size), origin, coef, model.intercept, count, tile_class
        return Expansion(model.kernel, *given)

    @float64()
    def build() -> Expansion:
        raw = _remember(model, "layout", lay_out)
        order = None
        if fast and raw.tile_class is None:  # runs of one sign would pile up rounding error
            order = np.arange(len(raw.coef), dtype=np.int32)
            np.random.default_rng(0).shuffle(order[: raw.count])
            raw = raw.replace(coef=raw.coef[order])
        if blocks.has_approximation(model.kernel):
            given = raw, order, np.float32 if fast else float
            if has_light_features(model.kernel, raw.features):
                with np.errstate(all="ignore"):
                    expansion = _approximate(*given)
            else:
                expansion = _compiled(_approximate, None, dtype=given[2])(raw, order)
            slope, tolerance = blocks.lipschitz(model.kernel), tolerance_for(model.dual_coef)
            if fast or product_error(expansion.features, slope) <= tolerance:
                return expansion
        return _compiled(_with_features, None)(raw)

    return _remember(model, f"expansion {fast}", build)


def _approximate(raw: Expansion, order: Any, dtype: type) -> Expansion:
    Z = raw.features if order is None else take(raw.features, order)
    features = blocks.approximate_features(raw.kernel, Z, raw.origin, dtype)
    return raw.replace(features=features, approximate=True)


def _with_features(raw: Expansion) -> Expansion:
    return raw.replace(features=blocks.features(raw.kernel, raw.features.astype(float), raw.origin))


def _scores(expansion: Expansion, X: Any) -> Array:
    return expansion.scores(X.astype(float))


def _screen(shared: tuple[Expansion, Any], X: Any, multiclass: str | None) -> Array:
    expansion, size = shared
    norms = blocks.approximate_features(expansion.kernel, X, expansion.origin, np.float32).norms
    scores = expansion.scores(X).astype(np.float32)
    error = jnp.where(norms < _NEAR, 2.0**-19 * size * (1 + norms), jnp.inf)
    return voting.certain_winner(scores, error.astype(np.float32), multiclass)


@functools.cache
def _compiled(function: Callable, mesh: Mesh | None, **static: Any) -> Callable:
    """`function(shared, rows)`, with the rows sharded over this process's devices of the mesh."""
    function = functools.partial(function, **static)
    if mesh is not None:
        mesh, rows = Mesh(check_mesh(mesh).local_devices, ("rows",)), PartitionSpec("rows")
        specs = PartitionSpec(), rows
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False
        )
    return devices.jit(function)


def _batch_size(total: int, most: int) -> int:
    if total <= 512:
        return min(most, 1 if total <= 1 else 64 if total <= 128 else 512)
    return min(most, bucket(-(-total // -(-total // most))))


def _in_batches(model: Model, X: Any, function: Callable, mesh: Mesh | None) -> np.ndarray:
    """Apply `function` to padded batches of rows."""
    total, shards = X.shape[0], 1 if mesh is None else len(mesh.local_devices)
    sparse = is_scipy(X) and isinstance(model.support_vectors, SparseRows)
    if sparse and mesh is not None:
        raise ValueError("A mesh needs dense rows: sparse ones cannot be sharded.")
    width = max(0 if sparse else math.prod(X.shape[1:]), 8 * np.size(model.intercept))
    most = min(8192 if sparse else 2048, max(8, _BATCH_NUMBERS >> width.bit_length()))
    size = shards * _batch_size(-(-total // shards), most)
    X = SparseRows.from_scipy(X) if sparse else X

    def one_batch(start: int) -> np.ndarray:
        rows = X[start : start + size]
        with float64():
            return np.asarray(function(pad_rows(rows.toarray() if is_scipy(rows) else rows, size)))

    starts = range(0, max(total, 1), size)
    # One batch at a time would leave cores waiting for each other.
    results = map_in_threads(one_batch, starts) if mesh is None else list(map(one_batch, starts))
    return np.concatenate(results)[:total]
