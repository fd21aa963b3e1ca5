"""Scoring of concrete rows, in float64, on either engine."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxsvm.backend import compiled, devices
from jaxsvm.backend.arrays import absolute, bucket, pad_rows, pad_zeros, take
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.placement import check_mesh
from jaxsvm.backend.threads import map_in_threads
from jaxsvm.backend.tiling import by_row_tiles
from jaxsvm.backend.types import Array, Engine, Scalar, Tree
from jaxsvm.kernels import Kernel, Precomputed, blocks
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.distances import Factors, Method, product_error
from jaxsvm.kernels.engines import choose_engine
from jaxsvm.kernels.gram_matrix import diag
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.tiles import origin_of, tolerance_for
from jaxsvm.kernels.unwrapping import check_rows, unwrap, unwrap_both
from jaxsvm.model import Model, combine, in_numpy, voting
from jaxsvm.model.expansion import Expansion, layout
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.status import Status
from jaxsvm.validation import Checks, Matrix, is_scipy, mean_row_length

_T = TypeVar("_T")
_REPAYS_FROM = 5e8  # kernel entries, on which compiled code saves as long as it takes to compile
_CALL_PRODUCTS = 1 << 18  # multiplications that NumPy finishes before a compiled call has begun
_BATCH_NUMBERS = 1 << 23  # of the rows that are copied at a time
_NEAR = 1e4  # the r² from the origin beyond which float32 errors are too large to be linear
_CACHED_SCORES = 1 << 15  # few enough for their temporaries to stay in a core's cache
_SCREENING_ENTRIES = 1 << 18  # below this, float32 saves less than it costs
_LIGHT_NUMBERS = 1 << 16  # NumPy prepares so few support vectors as fast as compiled code would


def on_host(model: Model) -> Model:
    """The model, checked, with NumPy leaves. One that came out of a transform has JAX arrays."""
    _remember(model, "checked", lambda: _check(model))
    has_numpy = isinstance(model.dual_coef, np.ndarray) and not isinstance(
        model.support_vectors, jax.Array
    )
    if has_numpy and model.support_remainders is None:
        return model
    return _remember(model, "host", lambda: in_numpy(model))


def _check(model: Model) -> None:
    if model.info is not None and np.isnan(model.intercept).any():
        raise ValueError(f"The scores are not finite. {model.info.status.message}")
    check_parameters(model.kernel, model.n_features, Checks())


def _unwrapped(model: Model) -> Model | None:
    """The model with `Mapped` and `Columns` applied to its support vectors, if that changes it."""
    Z = model.support_vectors
    kernel, Z, _ = unwrap_both(model.kernel, Z, Z, Checks())
    return None if kernel is model.kernel else model.replace(kernel=kernel, support_vectors=Z)


def _remember(model: Model, name: Hashable, compute: Callable[[], _T]) -> _T:
    if name not in model.prepared:
        model.prepared[name] = compute()
    return model.prepared[name]


@dataclass(frozen=True)
class Scorer:
    """A model, and where its scores are computed.

    `wrapped` is the original kernel if its `Mapped` and `Columns` have been applied to the model's
    support vectors. They must then be applied to new rows too.
    """

    model: Model
    wrapped: Kernel | None
    engine: Engine
    mesh: Mesh | None

    @classmethod
    def of(cls, model: Model, X: Matrix, compile: bool | None, mesh: Mesh | None) -> Self:
        plain = _remember(model, "plain", lambda: _unwrapped(model))
        wrapped, model = (None, model) if plain is None else (model.kernel, plain)
        entries = X.shape[0] * len(model.dual_coef)
        products = entries * (mean_row_length(X) + devices.PRODUCTS_PER_ENTRY)
        if entries * (X.shape[1] + np.size(model.intercept)) <= _CALL_PRODUCTS:
            compile = False
        repays, has_mesh = entries >= _REPAYS_FROM, mesh is not None
        engine = choose_engine(model.kernel, compile, repays, products, has_mesh)
        return cls(model, wrapped, engine, mesh)

    def _plain_rows(self, X: Matrix) -> Matrix:
        if self.wrapped is None:
            check_rows(self.model.kernel, X, Checks(), stays_sparse=False)
            return X
        if not is_scipy(X):
            return unwrap(self.wrapped, X, Checks())[2]
        size = _BATCH_NUMBERS // X.shape[1] + 1
        parts = (X[start : start + size].toarray() for start in range(0, X.shape[0] or 1, size))
        return np.vstack([self._plain_rows(part) for part in parts])

    @np.errstate(all="ignore")
    def scores(self, X: Matrix, finish: voting.Finish | None = None) -> Array:
        """The binary scores of X, passed through `finish` if it is given."""
        model, X = self.model, self._plain_rows(X)
        values: Array
        if len(model.dual_coef) == 0 or X.shape[0] == 0:
            values = np.zeros((X.shape[0], *np.shape(model.intercept))) + model.intercept
        elif is_linear(model.kernel):
            values = X @ _remember(model, "weights", lambda: model.weights.T) + model.intercept
        elif isinstance(model.kernel, Precomputed):
            columns = X[:, model.support_vectors[:, 0].astype(int)]
            values = combine(model, columns.T, model.dual_coef).T + model.intercept
        else:
            values = self._map(_scores, self._expansion(float32=False), X)
        if model.task == "svdd":
            is_dense = not isinstance(model.support_vectors, SparseRows)
            values = values - diag(model.kernel, X.toarray() if is_dense and is_scipy(X) else X)
        if not np.isfinite(values).all():
            raise ValueError(f"The scores are not finite. {Status.OVERFLOW.message}")
        if finish is None:
            return values
        return finished(finish, values, model.calibration, model.multiclass)

    @np.errstate(all="ignore")
    def screen(self, X: Matrix) -> np.ndarray | None:
        """Each row's class index by float32 scores, or -1 where only float64 can tell.

        It is None if float32 would not help.
        """
        model = self.model
        few = X.shape[0] * len(model.dual_coef) < _SCREENING_ENTRIES
        if few or model.task == "svdd" or not blocks.has_product_form(model.kernel):
            return None
        size = _remember(model, "error size", lambda: _error_size(model))
        shared = self._expansion(float32=True), size
        return self._map(_screen, shared, self._plain_rows(X), multiclass=model.multiclass)

    def _expansion(self, float32: bool) -> Expansion:
        def build() -> Expansion:
            raw = _remember(model, ("layout", self.engine), self._layout)
            if float32:
                order = None
                if raw.tile_class is None:  # runs of one sign would pile up rounding error
                    order = np.arange(len(raw.coef), dtype=np.int32)
                    np.random.default_rng(0).shuffle(order[: raw.count])
                    raw = raw.replace(coef=raw.coef[order])
                return self._prepared(raw.replace(tolerance=Method.FLOAT32), order)
            if blocks.has_product_form(model.kernel):
                bare = self._prepared(raw.replace(tolerance=Method.PRODUCTS), None)
                error = product_error(bare.features, blocks.lipschitz(model.kernel))
                if error <= cast(float, raw.tolerance):
                    return bare
            return self._prepared(raw, None)

        model = self.model
        return _remember(model, ("expansion", self.engine, float32), build)

    def _layout(self) -> Expansion:
        """The expansion, with the support vectors themselves in place of their features."""
        model = self.model
        source, coef, tile_class = layout(model)
        Z, count, coef = model.support_vectors, len(coef), np.asarray(coef, float)
        origin, tolerance = origin_of(Z), float(tolerance_for(coef))
        Z = Z if source is None else Z[source]
        if self.engine == "xla":
            # Coarse sizes share compiled code. Fine ones spare the copying of wide rows.
            size = max(64, 1 << (count - 1).bit_length())
            size = bucket(count) if origin is not None and count * Z.shape[1] > 1 << 15 else size
            Z, coef = pad_rows(Z, size), pad_zeros(coef.T, size).T
            if source is not None:
                assert tile_class is not None
                tile_class = pad_zeros(tile_class, size * len(tile_class) // count)
        origin = None if origin is None else origin.astype(float)
        return Expansion(
            model.kernel, Z, origin, coef, np.asarray(model.intercept), tolerance, count, tile_class
        )

    def _prepared(self, raw: Expansion, order: np.ndarray | None) -> Expansion:
        light = (
            isinstance(raw.tolerance, Method) and math.prod(raw.features.shape) <= _LIGHT_NUMBERS
        )
        if self.engine == "numpy" or light:
            return _with_features(raw, order)
        return raw.replace(features=compiled.run(_with_features, raw, order).features)

    def _map(
        self, function: Callable[..., Array], shared: Tree, X: Matrix, **static: Hashable
    ) -> np.ndarray:
        """`function(shared, rows, **static)`, on batches of rows."""
        sparse = is_scipy(X) and isinstance(self.model.support_vectors, SparseRows)
        if sparse and self.mesh is not None:
            raise ValueError("A mesh needs dense rows: sparse ones cannot be sharded.")
        total, width = X.shape[0], 0 if sparse else X.shape[1]
        if self.engine == "numpy" and not is_scipy(X):
            return cast(np.ndarray, function(shared, X, **static))
        source: Matrix = SparseRows.from_scipy(X) if sparse else X

        def rows(start: int, size: int) -> Rows:
            part = source[start : start + size]
            return part.toarray() if is_scipy(part) else part

        if self.engine == "numpy":
            size = _BATCH_NUMBERS // max(width, 1) + 1
            starts = range(0, total, size)
            return np.concatenate([function(shared, rows(at, size), **static) for at in starts])

        mesh = None if self.mesh is None else Mesh(check_mesh(self.mesh).local_devices, ("rows",))
        shards, width = (
            1 if mesh is None else mesh.size,
            max(width, 8 * np.size(self.model.intercept)),
        )
        most = min(8192 if sparse else 2048, max(8, _BATCH_NUMBERS >> width.bit_length()))
        size = shards * _batch_size(-(-total // shards), most)
        sharded = () if mesh is None else (*[False] * len(jax.tree.leaves(shared)), True)

        def one_batch(start: int) -> np.ndarray:
            batch = pad_rows(rows(start, size), size)
            return np.asarray(
                compiled.run(
                    function, shared, batch, donate=(), mesh=mesh, sharded=sharded, **static
                )
            )

        starts = range(0, total, size)
        with devices.placed(total * len(self.model.dual_coef), mean_row_length(X)):
            # One batch at a time would leave cores waiting for each other.
            parts = map_in_threads(one_batch, starts) if mesh is None else [*map(one_batch, starts)]
        return np.concatenate(parts)[:total]


def finished(
    finish: voting.Finish, scores: Array, calibration: Array | None, multiclass: str | None
) -> Array:
    """`finish` of the binary scores, on parts that stay in cache.

    Concrete scores stay in NumPy, since XLA's batched solves can deadlock in two threads.
    """
    if scores.size < 2 * _CACHED_SCORES or is_traced(scores, calibration):
        return finish(scores, calibration, multiclass)
    parts = np.array_split(scores, min(len(scores), scores.size // _CACHED_SCORES))
    return np.concatenate(map_in_threads(lambda part: finish(part, calibration, multiclass), parts))


def _batch_size(total: int, most: int) -> int:
    """One of a few sizes, so that batches share compiled code."""
    if total <= 512:
        return min(most, 1 if total <= 1 else 64 if total <= 128 else 512)
    return min(most, bucket(-(-total // -(-total // most))))


def _error_size(model: Model) -> float:
    """The size that a float32 score's rounding error is in proportion to.

    Errors add up at random, except those of vectors that coincide, and of a class's own tiles.
    """
    size = absolute(model.dual_coef)
    if model.multiclass == "ovo":
        total = 2 * max(np.bincount(model.support_class.astype(int), c).max() for c in size.T)
    else:
        total = np.sqrt(2 * (size * size).sum(0).max()) + size.sum(0).max() / 4
    return total + absolute(model.intercept).max()


def _with_features(raw: Expansion, order: Array | None) -> Expansion:
    Z = raw.features if order is None else take(raw.features, order)
    return raw.replace(features=by_row_tiles(raw.features_of, Z))


def _scores(expansion: Expansion, X: Rows) -> Array:
    return expansion.scores(X)


def _screen(shared: tuple[Expansion, Scalar], X: Rows, multiclass: str | None) -> Array:
    expansion, size = shared

    def classify(rows: Factors, scores: Array) -> Array:
        norms = rows.norms
        error = namespace(norms).where(norms < _NEAR, 2.0**-19 * size * (1 + norms), np.inf)
        return voting.certain_winner(
            scores.astype(np.float32), error.astype(np.float32), multiclass
        )

    return expansion.scores(X, classify)
