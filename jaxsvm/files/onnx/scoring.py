"""A model's scores, classes and probabilities as a graph. `model/voting.py` has their reasons."""

from typing import NamedTuple

import numpy as np

from jaxsvm.files.archive import ModelFileError
from jaxsvm.files.onnx.graph import Value
from jaxsvm.files.onnx.kernels import gram
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.model import DETECTORS, REGRESSORS, Model, in_numpy
from jaxsvm.model.voting import LEAST_PROBABILITY, opponents, pairs
from jaxsvm.sparse import SparseRows


class Output(NamedTuple):
    value: Value
    dtype: np.dtype
    shape: tuple[int, ...]  # for one row


def outputs_of(model: Model, X: Value, dtype: np.dtype) -> dict[str, Output]:
    """The prediction, then any scores and probabilities, which have this type."""
    model = in_numpy(model)
    if np.isnan(model.intercept).any():
        raise ModelFileError("the model has the NaN coefficients of a failed fit")
    binary = _binary_scores(model, _scaled(model, X.astype(float)))
    scores = _votes(binary, len(model.classes)) if model.multiclass == "ovo" else binary
    per_class = (len(model.classes),) if model.multiclass else ()
    shown = Output((scores if per_class else scores.sum(1)).astype(dtype), dtype, per_class)
    if model.task in REGRESSORS:
        return {"prediction": shown}
    labels, more = np.array([-1, 1]) if model.task in DETECTORS else _labels(model), {}
    if model.calibration is not None:
        scores = _probabilities(model, binary)
        more["probabilities"] = Output(scores.astype(dtype), dtype, labels.shape)
    elif not model.multiclass:  # a tie goes to the first column, but an inlier may score 0
        scores = scores * np.array([-1.0, 1.0])
    index = scores.apply(
        "ArgMax", axis=1, keepdims=0, select_last_index=int(model.task in DETECTORS)
    )
    prediction = Output(X.graph.add("Gather", labels, index), labels.dtype, ())
    return {"prediction": prediction, "scores": shown} | more


def _labels(model: Model) -> np.ndarray:
    labels = np.array(np.asarray(model.classes).tolist())
    if labels.dtype.kind not in "bifU" or model.classes.dtype.kind in "mM":
        raise ModelFileError(f"ONNX cannot hold labels of type {model.classes.dtype}")
    return labels.astype(object) if labels.dtype.kind == "U" else labels


def _scaled(model: Model, X: Value) -> Value:
    if model.layout and (fills := model.layout.fills) is not None:
        X = X.graph.add("Where", X.astype(np.float32).apply("IsNaN"), fills, X)
    X = X if model.shift is None else X - model.shift
    return X if model.scale is None else X / model.scale


def _binary_scores(model: Model, X: Value) -> Value:
    """With a column for each binary problem."""
    width, intercept = model.n_features, np.atleast_1d(model.intercept)
    if is_linear(model.kernel):
        sums = X @ np.atleast_2d(model.weights).T
    elif not model.dual_coef.any():
        sums = X @ np.zeros((width, len(intercept)))
    else:
        sums = _expansion(model, X)
    return (
        sums + intercept - gram(model.kernel, X, None, width)
        if model.task == "svdd"
        else sums + intercept
    )


def _expansion(model: Model, X: Value) -> Value:
    coef = np.asarray(model.dual_coef, float).reshape(len(model.dual_coef), -1)
    used = np.flatnonzero(coef.any(1))  # a fit under a transform keeps every row
    Z, coef = model.support_vectors[used], coef[used]
    X.graph.reserve(len(used) * Z.shape[1])
    Z = Z.to_scipy().toarray() if isinstance(Z, SparseRows) else Z
    K = gram(model.kernel, X, np.asarray(Z, float), model.n_features)
    if model.multiclass != "ovo":
        return K @ coef
    k, (first, second) = len(model.classes), pairs(len(model.classes))
    members = (np.flatnonzero(model.support_class[used] == own) for own in range(k))
    terms = [K.take(own, 1) @ coef[own] if len(own) else K @ (0 * coef) for own in members]
    by_class = X.graph.add("Concat", *terms, axis=1)
    return by_class.take(first * (k - 1) + second - 1, 1) + by_class.take(
        second * (k - 1) + first, 1
    )


def _votes(scores: Value, classes: int) -> Value:
    pair, sign = opponents(classes)
    second_wins = (0 - scores).exceeds(0).take(pair, 1)
    confidence = (scores.take(pair, 1) * (1.0 * sign)).sum(2)
    votes = ((sign > 0) * 1.0 - second_wins * (1.0 * sign)).sum(2)
    return votes + confidence / (3 * (confidence.apply("Abs") + 1))


def _probabilities(model: Model, scores: Value) -> Value:
    assert model.calibration is not None
    logits = scores * model.calibration[0] + model.calibration[1]
    if not model.multiclass:
        return (logits * np.array([0.0, 1.0])).apply("Softmax", axis=1)
    softplus = (0 - logits).apply("Max", 0) + (1 + (0 - logits.apply("Abs")).apply("Exp")).apply(
        "Log"
    )
    if model.multiclass == "ovr":
        return (0 - softplus).apply("Softmax", axis=1)
    wins = (
        (0 - softplus)
        .apply("Exp")
        .apply("Max", LEAST_PROBABILITY)
        .apply("Min", 1 - LEAST_PROBABILITY)
    )
    return _couple(wins, len(model.classes))


def _couple(wins: Value, k: int) -> Value:
    """ONNX has no linear solver. The matrix is definite, so elimination needs no pivoting."""
    (first, second), pair, sign = pairs(k), np.zeros((k, k + 1), int), np.zeros((k, k + 1))
    pair[first, second] = pair[second, first] = np.arange(len(first))
    sign[first, second], sign[second, first] = 1, -1
    losses = 1.0 * (sign > 0) - wins.take(pair, 1) * sign  # each class's chance of losing to each
    diagonal = (losses * losses).sum(2, keepdims=True) * np.eye(k, k + 1)
    system = 1 + diagonal - losses * (abs(sign) - losses)  # its last column is the right-hand side

    def eliminate(system: Value, row: Value, column: Value) -> Value:
        pivots = (system * column).sum(2, keepdims=True)
        return system - (pivots - row) * ((system * row).sum(1, True) / (pivots * row).sum(1, True))

    solved = wins.graph.fold(eliminate, system, 3, np.eye(k)[..., None], np.eye(k, k + 1))
    p = solved.take(np.array(k), 2).apply("Max", 0)
    return p / p.sum(1, keepdims=True)
