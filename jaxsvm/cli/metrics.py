"""The measures that `--metric` can name. scikit-learn computes them."""

from collections.abc import Callable

import numpy as np

from jaxsvm.extras import require
from jaxsvm.model import Model
from jaxsvm.model.scoring import decision_function, predict
from jaxsvm.validation import Matrix, Vector

ERRORS = ("rmse", "mae", "pinball")  # lower is better, so a search maximises their negatives


def auc(truth: np.ndarray, classes: Vector, scores: np.ndarray) -> float:
    """The area under the ROC curve: with several classes, the mean of each against the rest."""
    roc_auc_score = require("sklearn.metrics", "sklearn").roc_auc_score
    by_class = zip(classes, scores.T, strict=True) if scores.ndim == 2 else [(classes[1], scores)]
    sides = ((truth == label, own) for label, own in by_class)
    areas = [roc_auc_score(side, own) for side, own in sides if 0 < side.sum() < len(side)]
    return float(np.mean(areas)) if areas else np.nan


def scorer(name: str) -> Callable[[Model, Matrix, np.ndarray, np.ndarray], float]:
    """A `score` for `grid_search`."""
    metrics = require("sklearn.metrics", "sklearn")
    measure = {
        "accuracy": metrics.accuracy_score,
        "balanced-accuracy": metrics.balanced_accuracy_score,
        "f1": lambda y, found: metrics.f1_score(y, found, average="macro", zero_division=0),
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }

    def score(model: Model, X: Matrix, y: np.ndarray, _: np.ndarray) -> float:
        if name == "auc":
            return auc(y, model.classes, np.asarray(decision_function(model, X)))
        predicted = predict(model, X)
        if model.classes is not None:  # scikit-learn would take classes such as 0.5 for a quantity
            labels = np.union1d(model.classes, y)
            return measure[name](np.searchsorted(labels, y), np.searchsorted(labels, predicted))
        return (-1 if name in ERRORS else 1) * measure[name](y, predicted)

    return score
