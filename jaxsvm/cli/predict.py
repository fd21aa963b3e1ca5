"""`jaxsvm predict`."""

import argparse
import csv
import io
import sys

import numpy as np

from jaxsvm.cli.inputs import load_model, read_options, read_rows, warn_of_unknown_labels
from jaxsvm.cli.messages import say
from jaxsvm.cli.paths import check_output
from jaxsvm.cli.summary import describe_score
from jaxsvm.files.atomic import replacing
from jaxsvm.files.cells import looks_numeric
from jaxsvm.files.data import read_ids
from jaxsvm.files.unseen import absorb_unseen
from jaxsvm.model import Model
from jaxsvm.model.scoring import decision_function, predict, predict_proba
from jaxsvm.validation import Matrix

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def run(args: argparse.Namespace) -> None:
    """Write a prediction for each row of `args.data`, and report the score if it has labels."""
    if args.output:
        check_output(args.output, args.model, args.data)
    model = load_model(args.model)
    if args.probabilities and model.calibration is None:
        raise ValueError(
            f"{args.model} has no probabilities; train a classifier with --probability"
        )
    X, y = read_rows(model, args)
    ids = None if args.id is None else read_ids(args.data, read_options(model, args), args.id)
    if X.shape[1] > model.n_features:
        say(
            f"note: {args.data} has {X.shape[1]:,} features and the model {model.n_features:,}; "
            "they are matched by index, and the rest count as 0 in the training data"
        )
    model, X = absorb_unseen(model, X)
    predictions = np.asarray(predict(model, X))

    is_csv = args.csv or str(args.output).lower().endswith(".csv")
    if args.scores or args.probabilities or ids or is_csv:
        text = _table(model, X, predictions, ids, args)
    else:
        text = "".join(f"{value}\n" for value in predictions.tolist())
    if args.output:
        with replacing(args.output) as file:
            file.write(text.encode())
    else:
        sys.stdout.write(text)
        sys.stdout.flush()
    if y is not None:
        warn_of_unknown_labels(model, y)
        print(describe_score(model.task, predictions, y), file=sys.stderr)


def _table(
    model: Model,
    X: Matrix,
    predictions: np.ndarray,
    ids: tuple[str, list[str]] | None,
    args: argparse.Namespace,
) -> str:
    names, columns = ["prediction"], [list(map(_as_text, predictions.tolist()))]
    if ids:
        names.insert(0, str(_as_text(ids[0])))
        columns.insert(0, [cell if looks_numeric(cell) else _as_text(cell) for cell in ids[1]])
    if args.scores:
        names += [f"score {label}" for label in model.classes] if model.multiclass else ["score"]
        columns += np.atleast_2d(decision_function(model, X).T).tolist()
    if args.probabilities:
        names += [f"probability {label}" for label in model.classes]
        columns += predict_proba(model, X).T.tolist()
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([names, *zip(*columns, strict=True)])
    return table.getvalue()


def _as_text(value: str | float) -> str | float:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
