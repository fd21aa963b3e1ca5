"""`jaxsvm evaluate`."""

import argparse

import numpy as np

from jaxsvm.cli.inputs import load_model, read_rows, warn_of_unknown_labels
from jaxsvm.cli.messages import say, show
from jaxsvm.cli.metrics import auc
from jaxsvm.cli.summary import describe_score
from jaxsvm.extras import require
from jaxsvm.files.cells import listing
from jaxsvm.files.unseen import absorb_unseen
from jaxsvm.model import DETECTORS, REGRESSORS
from jaxsvm.model.scoring import decision_function, predict
from jaxsvm.validation import Vector

_MOST_COLUMNS = 30  # of a confusion matrix that can still be read


def run(args: argparse.Namespace) -> None:
    """Compare a model's predictions for `args.data` with the labels there."""
    metrics, model = require("sklearn.metrics", "sklearn"), load_model(args.model)
    if args.outlier is not None and model.task not in DETECTORS:
        raise ValueError("--outlier is for models of the tasks one-class and svdd")
    X, y = read_rows(model, args)
    if y is None:
        raise ValueError(
            f"{args.data} has no labels to compare with; name their column with --label"
        )
    warn_of_unknown_labels(model, y)
    model, X = absorb_unseen(model, X)
    predicted = np.asarray(predict(model, X))
    show("rows", f"{len(y):,}")
    if model.task in REGRESSORS:
        show("R²", f"{metrics.r2_score(y, predicted):.4f}")
        show("RMSE", f"{metrics.root_mean_squared_error(y, predicted):.6g}")
        show("MAE", f"{metrics.mean_absolute_error(y, predicted):.6g}")
        if model.task == "quantile":
            show("share below", f"{(y < predicted).mean():.4f}")
        return
    classes, scores = model.classes, np.asarray(decision_function(model, X))
    if model.task in DETECTORS:
        classes, scores = np.array(["inlier", "outlier"]), -scores
        y, predicted = classes[1 * _are_outliers(y, args.outlier)], classes[1 * (predicted < 0)]
    show("accuracy", describe_score("svc", predicted, y).removeprefix("accuracy "))
    area = auc(y, classes, scores)
    show("AUC", "needs two classes" if np.isnan(area) else f"{area:.4f}")
    _print_classes(y, predicted, classes)


def _print_classes(y: np.ndarray, predicted: np.ndarray, classes: Vector) -> None:
    """Each class's precision and recall, and the confusion matrix."""
    metrics = require("sklearn.metrics", "sklearn")
    labels = np.union1d(classes, y)
    names, index = list(map(str, labels.tolist())), np.arange(len(labels))
    truth, found = (np.searchsorted(labels, values) for values in (y, predicted))
    *rates, sizes = metrics.precision_recall_fscore_support(
        truth, found, labels=index, zero_division=np.nan
    )
    by_class = (
        [name, *(f"{v:.4f}" for v in own), size]
        for name, *own, size in zip(names, *rates, sizes, strict=True)
    )
    _print_table(["class", "precision", "recall", "F1", "rows"], *by_class)
    if len(labels) > _MOST_COLUMNS:
        say(f"note: a confusion matrix is printed for up to {_MOST_COLUMNS} classes")
        return
    counts = metrics.confusion_matrix(truth, found, labels=index)
    print("\nConfusion matrix", end="")
    _print_table(
        ["actual \\ predicted", *names],
        *([name, *row] for name, row in zip(names, counts, strict=True)),
    )


def _are_outliers(y: np.ndarray, given: str | None) -> np.ndarray:
    values, sizes = np.unique(y, return_counts=True)
    names = list(map(str, values.tolist()))
    if given is None and set(names) <= {"-1", "1"}:
        return y == -1
    if given is None and len(values) == 2 and 2 * sizes.min() < sizes.max():
        given = names[sizes.argmin()]
        say(f"note: the rarer label, {given!r}, marks the outliers, unless --outlier is given")
    if given not in names:
        raise ValueError(f"say which of {listing(names)} marks the outliers, with --outlier")
    return y == values[names.index(given)]


def _print_table(*rows: list) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    print()
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, map(str, cells), widths[1:]), sep="  ")
