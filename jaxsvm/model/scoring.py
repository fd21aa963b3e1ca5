"""Scores, classes and probabilities. One point gives one result, and a batch one for each row.

On concrete arrays these check their input, work in float64 and return NumPy arrays. Under a JAX
transform they work in the ambient precision, and are differentiable in the rows and in the model.
"""

import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxsvm import sparse
from jaxsvm.backend import compiled, failures
from jaxsvm.backend.arrays import ambient_float, take, to_ambient
from jaxsvm.backend.engine import is_traced, namespace, under_transform
from jaxsvm.backend.export import in_fixed_tiles
from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.sharding import by_shards
from jaxsvm.backend.tiling import Tiling, map_tiles
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import Precomputed, blocks
from jaxsvm.kernels.base import Kernel, is_built_in
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.closures import without_closures
from jaxsvm.kernels.engines import compile_option
from jaxsvm.kernels.gram_matrix import checked_arguments, diag
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.split_rows import AnyRows, SplitRows, rounded
from jaxsvm.kernels.tiles import origin_of, tolerance_for
from jaxsvm.kernels.unwrapping import unwrap_both
from jaxsvm.labels import survives, traced_array, unused_integer
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model, by_problem, in_numpy, normals, voting
from jaxsvm.model.concrete import Scorer, on_host
from jaxsvm.model.expansion import Expansion, layout
from jaxsvm.validation import (
    Checks,
    Matrix,
    Table,
    Vector,
    as_rows,
    check_same_columns,
    column_names,
    is_scipy,
)

_BATCH_SCORES = 1 << 22  # held at a time: many classes have far more pairs than results


def binary_scores(
    model: Model, X: Table, *, mesh: Mesh | None = None, compile: bool | None = None
) -> Array:
    """The score Σ dual_coef kernel(x, support vector) + intercept of each binary problem.

    Args:
        model: A fitted model.
        X: One point, or dense or sparse rows.
        mesh: Devices of this process that share concrete rows.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        A number for each row. With more than two classes, each row has one for each pair of classes
        (one-vs-one) or for each class (one-vs-rest).
    """
    return _apply(checked_model(model), X, mesh, compile, lambda scorer, X: scorer.scores(X))


def decision_function(
    model: Model, X: Table, *, mesh: Mesh | None = None, compile: bool | None = None
) -> Array:
    """The score of each row, which is positive for the second of two classes.

    Args:
        model: A fitted model.
        X: One point, or dense or sparse rows.
        mesh: Devices of this process that share concrete rows.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        A number for each row or, with more than two classes, one for each class. One-vs-one gives
        each class its votes, plus a fraction of one for its confidence.
    """
    finish = voting.count_votes if checked_model(model).multiclass == "ovo" else None
    return _apply(model, X, mesh, compile, lambda scorer, X: scorer.scores(X, finish))


def predict_proba(
    model: Model, X: Table, *, mesh: Mesh | None = None, compile: bool | None = None
) -> Array:
    """The probability of each class.

    Args:
        model: A classifier that was fitted with `probability=True`.
        X: One point, or dense or sparse rows.
        mesh: Devices of this process that share concrete rows.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        For each row, a probability for each of `model.classes`.
    """
    if checked_model(model).calibration is None:
        raise ValueError("This model has no probabilities: fit a classifier with probability=True.")
    return _apply(model, X, mesh, compile, lambda scorer, X: scorer.scores(X, voting.probabilities))


@standard_promotion
def predict(
    model: Model, X: Table, *, mesh: Mesh | None = None, compile: bool | None = None
) -> Array:
    """The model's answer for each row.

    Args:
        model: A fitted model.
        X: One point, or dense or sparse rows.
        mesh: Devices of this process that share concrete rows.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        A class label, a regression's value, or from an outlier detector 1 for inliers and -1 for
        outliers. A calibrated classifier gives its most probable class. Under a transform, a row
        whose score is NaN gets NaN or, where the labels stay integers, the greatest integer that is
        not a label.
    """
    if checked_model(model).task in REGRESSORS:
        return decision_function(model, X, mesh=mesh, compile=compile)
    index = _apply(model, X, mesh, compile, _class_index)
    classes: Vector = model.classes if model.task in CLASSIFIERS else np.array([-1, 1])
    if not is_traced(index):
        return np.asarray(classes)[index]
    labels = by_shards(lambda index, classes: classes[index], index, traced_array(classes))
    # Labels of a concrete model keep their type, since programs index with them.
    may_be_float = is_traced(model) and (is_traced(classes) or survives(classes, ambient_float()))
    if labels.dtype.kind == "f" or may_be_float:
        return jnp.where(index < 0, jnp.nan, labels)
    if labels.dtype.kind == "b":
        return labels & (index >= 0)
    return jnp.where(index < 0, unused_integer(classes, labels.dtype), labels)


@standard_promotion
def matvec(kernel: Kernel, X: Table, Z: Table, V: Table, *, compile: bool | None = None) -> Array:
    """The product gram(kernel, X, Z) @ V, in memory linear in the rows, derivatives included.

    Args:
        kernel: A kernel whose gamma, if it has one, is a number.
        X: Dense or sparse rows.
        Z: Rows of the same width.
        V: A number for each row of Z, or a matrix with a row for each.
        compile: True for XLA and False for NumPy. By default only large work is compiled.

    Returns:
        A number, or a row like V's, for each row of X: in NumPy's float64 or, under a transform,
        in its precision.
    """
    compile = compile_option(compile, X)
    kernel, X, Z = checked_arguments(kernel, X, Z, Checks())
    V = as_rows(V, "V", point_allowed=True)
    V = V.toarray() if is_scipy(V) else V
    if len(V) != Z.shape[0] or 0 in V.shape[1:]:
        raise ValueError(
            f"V must have a row for each of the {Z.shape[0]} rows of Z, but has shape {V.shape}."
        )
    Checks().finite_rows(V if V.ndim == 2 else V[:, None], "V")
    Z = sparse.SparseRows.from_scipy(Z) if is_scipy(Z) else Z
    model = Model(kernel, Z, V.astype(float), np.zeros(V.shape[1:]), task="svr")
    return _apply(model, X, None, compile, lambda scorer, X: scorer.scores(X))


def check_columns(model: Model, X: Table) -> None:
    if model.feature_names:
        check_same_columns(column_names(X), model.feature_names)


def checked_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxsvm.Model, but is a {type(model).__name__}.")
    if model.dual_coef.ndim != (2 if model.multiclass else 1):
        raise ValueError("This is a batch of models from vmap: score it under vmap too.")
    return model


class _Traced:
    """`Scorer`, under a transform."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def scores(self, X: Matrix, finish: voting.Finish | None = None) -> Array:
        model, Z = self.model, self.model.support_vectors
        if is_scipy(X):
            stays_sparse = isinstance(Z, sparse.SparseRows) or is_linear(model.kernel)
            X = sparse.SparseRows.from_scipy(X) if stays_sparse else X.toarray()
        checks = Checks()
        check_parameters(model.kernel, model.n_features, checks)
        if model.support_remainders is not None:
            Z = SplitRows(model.support_vectors, model.support_remainders)
        kernel, X, Z = unwrap_both(model.kernel, X, Z, checks)
        model = model.replace(kernel=kernel, support_vectors=Z, support_remainders=None, info=None)
        own = diag(kernel, rounded(X)) if model.task == "svdd" else None
        if is_linear(kernel):
            model = model.replace(support_vectors=rounded(Z))
            model, X = (model, X) if is_traced(model) else _recentred(in_numpy(model), X)
        X, Z = (blocks.for_transform(kernel, rows) for rows in (X, model.support_vectors))
        model = model.replace(support_vectors=Z)
        model, X = to_ambient((model, X))
        results = compiled.trace(_traced_results, model, X, checks.valid, finish=finish)
        return results if own is None else results - own

    def screen(self, _: Matrix) -> None:
        return None


def _class_index(scorer: Scorer | _Traced, X: Matrix) -> Array:
    """Each row's class, or -1 if a traced score is NaN."""
    model = scorer.model
    finish: voting.Finish | None = voting.count_votes if model.multiclass == "ovo" else None
    finish = finish if model.calibration is None else voting.probabilities

    def exactly(X: Matrix) -> Array:
        scores = scorer.scores(X, finish)
        xp = namespace(scores)
        if scores.ndim == 2:
            return xp.where(xp.isnan(scores).any(1), -1, scores.argmax(1))
        return xp.where(
            xp.isnan(scores), -1, scores > 0 if model.task in CLASSIFIERS else scores >= 0
        )

    if model.calibration is not None or (index := scorer.screen(X)) is None:
        return exactly(X)
    if len(unsure := np.flatnonzero(index < 0)):
        index[unsure] = exactly(X if len(unsure) == len(index) else X[unsure])
    return index


@standard_promotion
def _apply(
    model: Model,
    X: Table,
    mesh: Mesh | None,
    compile: bool | None,
    function: Callable[[Scorer | _Traced, Matrix], Array],
) -> Array:
    """Check and scale X, and call `function(scorer, rows)` with a batch."""
    check_columns(model, X)
    compile, X = compile_option(compile, X), as_rows(X, point_allowed=True)
    single = X.ndim == 1
    X = X[None] if single else X
    if X.shape[1] != model.n_features:
        unit = "training rows" if isinstance(model.kernel, Precomputed) else "features"
        raise ValueError(
            f"X has {X.shape[1]} columns, but the model has {model.n_features} {unit}."
        )
    Checks().finite_rows(X)
    if not model.prepared and not is_built_in(model.kernel):
        check_parameters(model.kernel, model.n_features, Checks())
        kernel = without_closures(model.kernel, model.n_features)
        model = model.replace(kernel=kernel) if is_traced(kernel) else model
    if under_transform(X) or (not model.prepared and is_traced(model)):
        result = function(_Traced(model), _scaled(model, X))
    else:
        scorer = Scorer.of(on_host(model), X, compile, mesh)
        result = in_parts(model, X, lambda X: function(scorer, _scaled(scorer.model, X)))
    return result[0] if single else result


def in_parts(model: Model, X: Matrix, function: Callable[[Matrix], Array]) -> np.ndarray:
    """`function(X)`, on few enough concrete rows at a time to hold all their binary scores."""
    rows, most = X.shape[0], rows_at_a_time(model)
    if rows <= most:
        return cast(np.ndarray, function(X))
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


def _scaled(model: Model, X: Matrix) -> Matrix:
    if model.shift is not None:
        X = (X.toarray() if is_scipy(X) else X) - model.shift[None]
    if model.scale is None:
        return X
    return X.multiply(1 / model.scale[None]).tocsr() if is_scipy(X) else X / model.scale[None]


def _recentred(model: Model, X: Matrix) -> tuple[Model, Matrix]:
    """A linear model and rows with the same scores, less an offset that float32 would round."""
    origin = origin_of(model.support_vectors, X)
    if origin is None:
        return model, X
    origin, weights = origin.astype(ambient_float()), model.weights
    intercept = model.intercept + weights @ origin.astype(float)
    return model.replace(intercept=intercept, exact_weights=weights), X - origin[None]


def _traced_results(model: Model, X: AnyRows, valid: Scalar, finish: voting.Finish | None) -> Array:
    def on_device(X: AnyRows, model: Model) -> Array:
        return in_fixed_tiles(functools.partial(_results, model, finish=finish), X)

    model = model.replace(intercept=jnp.where(valid, model.intercept, jnp.nan))
    return by_shards(on_device, X, model)


def _results(model: Model, X: AnyRows, finish: voting.Finish | None) -> Array:
    if finish is None:
        return by_problem(_traced_scores, model, X)

    def of_rows(rows: AnyRows) -> Array:
        scores = by_problem(_traced_scores, model, rows)
        failed = jnp.isnan(model.intercept).any()
        return failures.contained(finish, failed, scores, model.calibration, model.multiclass)

    return map_tiles(of_rows, X, Tiling(rows_at_a_time(model), 0))


def _traced_scores(model: Model, X: AnyRows) -> Array:
    if len(X) == 0 or len(model.dual_coef) == 0:
        return jnp.broadcast_to(model.intercept, (len(X), *model.intercept.shape))
    if is_linear(model.kernel):
        weights = normals(model)
        if weights.ndim == 2 and isinstance(X, sparse.SparseRows):
            return lax.map(functools.partial(sparse.matvec, X), weights).T + model.intercept[None]
        return sparse.matvec(cast(sparse.Rows, X), weights.T) + model.intercept[None]
    source, coef, tile_class = layout(model)
    Z = model.support_vectors if source is None else take(model.support_vectors, source)
    origin = None if isinstance(model.kernel, Precomputed) else origin_of(Z, X)
    features = blocks.features(model.kernel, Z, origin)
    tolerance = tolerance_for(coef)
    return Expansion(
        model.kernel, features, origin, coef, model.intercept, tolerance, None, tile_class
    ).scores(X)
