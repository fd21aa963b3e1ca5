"""Scoring of concrete rows: in float64, in batches of a few fixed sizes that compile once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm import voting
from jaxsvm.arrays import pad_rows, pad_zeros
from jaxsvm.expansion import Expansion, layout
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.model import Model
from jaxsvm.precision import float64
from jaxsvm.solver.geometry import has_float32, working_features
from jaxsvm.sparse import SparseRows
from jaxsvm.status import Status
from jaxsvm.tiles import origin_of
from jaxsvm.validation import is_scipy

_FEW_ROWS = 8
_BATCH_NUMBERS = 1 << 21
_QUEUE = 4  # batches in flight
_SCREENING_ENTRIES = 1 << 20  # below this, float32 saves less than it costs


def on_host(model: Model) -> Model:
    """The model with NumPy leaves. One that came out of a transform has JAX arrays."""
    if isinstance(model.dual_coef, np.ndarray) and not isinstance(model.support_vectors, Array):
        return model
    return _remember(model, "host", lambda: jax.tree.map(np.asarray, model))


def evaluate(model: Model, X: Any, finish: Callable[[Array, Any, Any], Array] | None) -> np.ndarray:
    """The scores of X, passed through `finish(scores, calibration, multiclass)` if it is given."""
    with float64():
        if _is_affine(model):
            weights = _remember(model, "weights", lambda: _weights(model))
            score = lambda rows, _: rows @ weights.T + model.intercept  # noqa: E731
            if finish is None:
                return _finite(model, score(X, None))
        else:
            expansion = _expansion(model, fast=False)
            score = functools.partial(_scores, expansion)

        def batch(rows: Any, count: Any) -> Any:
            scores = score(rows, count)
            return (
                scores
                if finish is None
                else _finished(scores, model.calibration, finish, model.multiclass)
            )

        return _finite(model, _in_batches(model, X, batch))


def screen(model: Model, X: Any) -> np.ndarray:
    """Each row's class index by float32 scores, or -1 where only float64 can tell."""
    if not has_float32(model.kernel) or X.shape[0] * len(model.dual_coef) < _SCREENING_ENTRIES:
        return np.full(X.shape[0], -1)
    with float64():
        expansion = _expansion(model, fast=True)
        size = _remember(model, "size", lambda: np.sqrt(2 * (model.dual_coef**2).sum(0).max()))
        batch = functools.partial(_screen, expansion, size, multiclass=model.multiclass)
        return _in_batches(model, X, batch)


def _is_affine(model: Model) -> bool:
    return isinstance(model.kernel, Linear) or len(model.dual_coef) == 0


def _weights(model: Model) -> np.ndarray:
    if len(model.dual_coef):
        return model.weights
    return np.zeros((*np.shape(model.intercept), model.n_features))


def _finite(model: Model, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        failed = model.info is not None and np.isnan(model.intercept).any()
        reason = model.info.status if failed else Status.OVERFLOW  # type: ignore[union-attr]
        raise ValueError(f"The scores are not finite. {reason.message}")
    return values


def _remember(model: Model, name: str, compute: Callable[[], Any]) -> Any:
    if name not in model.prepared:
        model.prepared[name] = compute()
    return model.prepared[name]


def _expansion(model: Model, fast: bool) -> Expansion:
    def build() -> Expansion:
        source, coef, tile_class = layout(model)
        Z = model.support_vectors
        origin = origin_of(Z)
        origin = None if origin is None else origin.astype(float)
        size = max(64, 1 << (len(coef) - 1).bit_length())
        if source is not None:
            Z, tile_class = Z[source], pad_zeros(tile_class, size * len(tile_class) // len(coef))
        given = pad_zeros(np.asarray(coef, float).T, size).T, model.intercept, len(coef), tile_class
        kernel, origin, *given = jax.device_put((model.kernel, origin, *given))
        return Expansion(kernel, _features(kernel, pad_rows(Z, size), origin, fast), origin, *given)

    return _remember(model, f"expansion {fast}", build)


@functools.partial(jax.jit, static_argnames="fast")
def _features(kernel: Kernel, Z: Any, origin: Any, fast: bool) -> Any:
    return working_features(kernel, Z, origin) if fast else kernel.features(Z.astype(float), origin)


@jax.jit
def _scores(expansion: Expansion, X: Any, count: Any) -> Array:
    return expansion.scores(X.astype(float), count)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _finished(scores: Array, calibration: Any, finish: Callable, multiclass: str | None) -> Array:
    return finish(scores, calibration, multiclass)


@functools.partial(jax.jit, static_argnames="multiclass")
def _screen(expansion: Expansion, size: Any, X: Any, count: Any, multiclass: str | None) -> Array:
    X, norms = working_features(expansion.kernel, X, expansion.origin)
    origin = None if expansion.origin is None else jnp.zeros(X.shape[1], X.dtype)
    scores = expansion.replace(origin=origin).scores(X, count)
    return voting.certain_winner(scores, 2.0**-19 * size * (1 + norms), multiclass)


def _in_batches(model: Model, X: Any, function: Callable[[Any, Any], Any]) -> np.ndarray:
    """Apply `function(rows, count)` to padded batches, a few of them at a time."""
    total, linear = X.shape[0], _is_affine(model)
    stays_sparse = isinstance(model.support_vectors, SparseRows)
    width = max(
        0 if is_scipy(X) and (stays_sparse or linear) else X.shape[1], 4 * np.size(model.intercept)
    )
    most = 8192 if stays_sparse else 2048
    size = int(np.clip(1 << (_BATCH_NUMBERS // width).bit_length() >> 1, _FEW_ROWS, most))
    size = _FEW_ROWS if total <= 8 * _FEW_ROWS else size
    if is_scipy(X) and stays_sparse and not linear:
        X = SparseRows.from_scipy(X)

    results: list[Any] = []
    for start in range(0, max(total, 1), size):
        rows = X[start : start + size]
        count = rows.shape[0]
        if is_scipy(rows) and linear:
            rows.resize(size, rows.shape[1])
        else:
            rows = pad_rows(rows.toarray() if is_scipy(rows) else rows, size)
        results.append(function(rows, count))
        if len(results) > _QUEUE:
            results[-_QUEUE] = np.asarray(results[-_QUEUE])
    return np.concatenate([np.asarray(result) for result in results])[:total]
