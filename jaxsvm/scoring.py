"""Scores, classes and probabilities. One point gives one result, and a batch one for each row.

On concrete arrays these check their input, work in float64 and return NumPy arrays. Under a JAX
transform they work in the ambient precision, and are differentiable in the rows and in the model.
A `mesh` shares concrete rows among those of its devices that belong to this process.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxsvm import batches, blocks, failures, numpy_scores, sparse, voting
from jaxsvm.arrays import ambient_float, is_traced, namespace, take, to_ambient, under_transform
from jaxsvm.expansion import Expansion, layout
from jaxsvm.kernels import Precomputed, is_linear
from jaxsvm.labels import survives, traced_array, unused_integer
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model, in_numpy, normals
from jaxsvm.split_rows import SplitRows
from jaxsvm.tiles import map_tiles, origin_of
from jaxsvm.validation import Checks, as_rows, column_names, is_scipy

_BATCH_SCORES = 1 << 22  # held at a time: many classes have far more pairs than results


def binary_scores(model: Model, X: Any, *, mesh: Mesh | None = None) -> Any:
    """The score of each binary problem: each pair for one-vs-one, each class for one-vs-rest."""
    return _apply(_checked(model), X, mesh, functools.partial(_evaluate, finish=None))


def decision_function(model: Model, X: Any, *, mesh: Mesh | None = None) -> Any:
    """The score, positive for the second of two classes. With more, a score for each class.

    One-vs-one gives each class its votes, plus a fraction of one for its confidence.
    """
    finish = voting.tally_votes if _checked(model).multiclass == "ovo" else None
    return _apply(model, X, mesh, functools.partial(_evaluate, finish=finish))


def predict_proba(model: Model, X: Any, *, mesh: Mesh | None = None) -> Any:
    """The probability of each of `model.classes`."""
    if _checked(model).calibration is None:
        raise ValueError("This model has no probabilities: fit a classifier with probability=True.")
    return _apply(model, X, mesh, functools.partial(_evaluate, finish=voting.probabilities))


def predict(model: Model, X: Any, *, mesh: Mesh | None = None) -> Any:
    """A class label, a regression's value, or for one class 1 for inliers and -1 for outliers.

    A calibrated classifier predicts its most probable class. Under a transform, a row whose score
    is NaN gets NaN or, where the labels stay integers, the greatest integer that is not a label.
    """
    if _checked(model).task in REGRESSORS:
        return decision_function(model, X, mesh=mesh)
    index = _apply(model, X, mesh, _class_index)
    classes = model.classes if model.task in CLASSIFIERS else np.array([-1, 1])
    if not is_traced(index):
        return np.asarray(classes)[index]
    labels = traced_array(classes)[index]
    # Labels of a concrete model keep their type, since programs index with them.
    may_be_float = is_traced(model) and (is_traced(classes) or survives(classes, ambient_float()))
    if labels.dtype.kind == "f" or may_be_float:
        return jnp.where(index < 0, jnp.nan, labels)
    if labels.dtype.kind == "b":
        return labels & (index >= 0)
    return jnp.where(index < 0, unused_integer(classes, labels.dtype), labels)


def check_columns(model: Model, X: Any) -> None:
    if (
        _checked(model).feature_names
        and (names := column_names(X))
        and names != model.feature_names
    ):
        raise ValueError(f"X has the columns {list(names)}, not {list(model.feature_names or ())}.")


def _checked(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxsvm.Model, but is a {type(model).__name__}.")
    if model.dual_coef.ndim != (2 if model.multiclass else 1):
        raise ValueError("This is a batch of models from vmap: score it under vmap too.")
    return model


def _class_index(model: Model, X: Any, traced: bool, mesh: Mesh | None) -> Any:
    """Each row's class, or -1 if a traced score is NaN."""

    def exactly(X: Any, by_numpy: bool = False) -> Any:
        finish: Callable | None = voting.tally_votes if model.multiclass == "ovo" else None
        finish = finish if model.calibration is None else voting.probabilities
        scores = _evaluate(model, X, traced, mesh, finish, by_numpy)
        xp = namespace(scores)
        if scores.ndim == 2:
            return xp.where(xp.isnan(scores).any(1), -1, scores.argmax(1))
        return xp.where(
            xp.isnan(scores), -1, scores > 0 if model.task in CLASSIFIERS else scores >= 0
        )

    if traced or model.calibration is not None:
        return exactly(X)
    if numpy_scores.beats_compiling(model, X, mesh):
        return exactly(X, by_numpy=True)
    index = batches.screen(model, X, mesh)
    unsure = np.flatnonzero(index < 0)
    if len(unsure):
        rest = X if len(unsure) == len(index) else X[unsure]
        index[unsure] = exactly(rest, numpy_scores.beats_compiling(model, rest, mesh))
    return index


def _apply(model: Model, X: Any, mesh: Mesh | None, function: Callable) -> Any:
    """Check and scale X, and call `function(model, rows, traced, mesh)` with a batch."""
    check_columns(model, X)
    X = as_rows(X, point_allowed=True)
    single = X.ndim == 1
    X = X[None] if single else X
    if X.shape[1] != model.n_features:
        unit = "training rows" if isinstance(model.kernel, Precomputed) else "features"
        raise ValueError(
            f"X has {X.shape[1]} columns, but the model has {model.n_features} {unit}."
        )
    Checks().finite_rows(X)
    traced = under_transform(X) or (not model.prepared and is_traced(model))
    if traced:
        result = function(model, _scaled(model, X), traced, mesh)
    else:
        model = batches.on_host(model)
        result = in_parts(model, X, lambda X: function(model, _scaled(model, X), traced, mesh))
    return result[0] if single else result


def in_parts(model: Model, X: Any, function: Callable[[Any], np.ndarray]) -> np.ndarray:
    """`function(X)`, on few enough concrete rows at a time to hold all their binary scores."""
    rows, most = X.shape[0], rows_at_a_time(model)
    if rows <= most:
        return function(X)
    height = -(-rows // -(-rows // most))  # equal parts share compiled code
    first = function(X[:height])
    result = np.empty((rows, *first.shape[1:]), first.dtype)
    result[:height] = first
    for start in range(height, rows, height):
        result[start : start + height] = function(X[start : start + height])
    return result


def rows_at_a_time(model: Model) -> int:
    """The most rows whose binary scores are held at once."""
    return max(1, _BATCH_SCORES // np.size(model.intercept))


def _scaled(model: Model, X: Any) -> Any:
    if model.shift is not None:
        X = (X.toarray() if is_scipy(X) else X) - model.shift[None]
    if model.scale is None:
        return X
    return X.multiply(1 / model.scale[None]).tocsr() if is_scipy(X) else X / model.scale[None]


def _evaluate(
    model: Model,
    X: Any,
    traced: bool,
    mesh: Mesh | None,
    finish: Callable | None,
    by_numpy: bool = False,
) -> Any:
    if not traced:
        return batches.evaluate(model, X, finish, mesh, by_numpy)
    Z = model.support_vectors
    if is_scipy(X):
        stays_sparse = isinstance(Z, sparse.SparseRows) or is_linear(model.kernel)
        X = sparse.SparseRows.from_scipy(X) if stays_sparse else X.toarray()
    checks = Checks()
    checks.kernel(model.kernel, model.n_features)
    if is_linear(model.kernel) and not is_traced(model):
        model, X = _recentred(in_numpy(model), X)
    X, Z = (blocks.for_transform(model.kernel, rows) for rows in (X, Z))
    if model.support_remainders is not None:
        Z = SplitRows(model.support_vectors, model.support_remainders)
    model, X = to_ambient((model.replace(support_vectors=Z, support_remainders=None, info=None), X))
    return _traced_results(model, X, checks.valid, finish)


def _recentred(model: Model, X: Any) -> tuple[Model, Any]:
    """A linear model and rows with the same scores, less an offset that float32 would round."""
    origin = origin_of(model.support_vectors, X)
    if origin is None:
        return model, X
    origin, weights = origin.astype(ambient_float()), model.weights
    intercept = model.intercept + weights @ origin.astype(float)
    return model.replace(intercept=intercept, exact_weights=weights), X - origin[None]


@functools.partial(jax.jit, static_argnames="finish")
def _traced_results(model: Model, X: Any, valid: Any, finish: Callable | None) -> Array:
    model = model.replace(intercept=jnp.where(valid, model.intercept, jnp.nan))
    if finish is None:
        return failures.by_problem(_traced_scores, model, X)

    def of_rows(rows: Any) -> Array:
        scores = failures.by_problem(_traced_scores, model, rows)
        failed = jnp.isnan(model.intercept).any()
        return failures.contained(finish, failed, scores, model.calibration, model.multiclass)

    return map_tiles(of_rows, X, rows_at_a_time(model))


def _traced_scores(model: Model, X: Any) -> Array:
    if len(X) == 0 or len(model.dual_coef) == 0:
        return jnp.broadcast_to(model.intercept, (len(X), *model.intercept.shape))
    if is_linear(model.kernel):
        weights = normals(model)
        if weights.ndim == 2 and isinstance(X, sparse.SparseRows):
            return lax.map(functools.partial(sparse.matvec, X), weights).T + model.intercept[None]
        return sparse.matvec(X, weights.T) + model.intercept[None]
    source, coef, tile_class = layout(model)
    Z = model.support_vectors if source is None else take(model.support_vectors, source)
    origin = None if isinstance(model.kernel, Precomputed) else origin_of(Z, X)
    features = blocks.features(model.kernel, Z, origin)
    return Expansion(
        model.kernel, features, origin, coef, model.intercept, None, tile_class
    ).scores(X)
