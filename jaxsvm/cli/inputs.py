"""A saved model, and a data file lined up with it."""

import argparse

import numpy as np

from jaxsvm.cli.messages import note, say
from jaxsvm.files.cells import type_of_labels
from jaxsvm.files.data import read_file
from jaxsvm.files.dataset import Layout, ReadOptions
from jaxsvm.files.encoding import GAPS_IN_TEXT
from jaxsvm.files.model_file import load
from jaxsvm.kernels import Precomputed
from jaxsvm.labels import Labels
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model
from jaxsvm.sparse import SparseRows
from jaxsvm.validation import DENSE_ENTRIES, Matrix


def load_model(path: str) -> Model:
    """The model in a file, with labels of the type that a data file would give them."""
    model = load(path)
    if model.info is not None and model.info.status:
        say(f"warning: {path} is from a fit that did not converge")
    if model.labels is None:
        return model
    classes = np.array(model.labels.values)  # a file has numbers or text, and no other objects
    return model.replace(
        labels=Labels.of(classes if classes.dtype.kind in "iuf" else classes.astype(str))
    )


def read_options(model: Model, args: argparse.Namespace) -> ReadOptions:
    """How to line `args.data` up with the model."""
    layout = model.layout or Layout(  # it was fitted in Python
        model.n_features,
        model.feature_names,
        label_position=model.n_features,
        label_type=type_of_labels(None if model.classes is None else np.asarray(model.classes))
        or ("number" if model.task in REGRESSORS else None),
    )
    precomputed = isinstance(model.kernel, Precomputed)
    # Indices stay as they are, as in svm-predict: to a model without index 0 it is a new feature.
    by_index = args.zero_based is None and layout.index_base == 1
    classes = {str(label).lower() for label in model.labels.values} if model.labels else set()
    return ReadOptions(
        layout=layout,
        header=args.header,
        decimal=args.decimal,
        delimiter=args.delimiter,
        zero_based="auto" if by_index else args.zero_based,
        precomputed=precomputed,
        dense_entries=0 if isinstance(model.support_vectors, SparseRows) else DENSE_ENTRIES,
        scores=args.command != "predict",
        truth=getattr(args, "label", None),
        label_gaps=frozenset([""]) if layout.fills is None else GAPS_IN_TEXT - classes,
        note=note,
    )


def read_rows(model: Model, args: argparse.Namespace) -> tuple[Matrix, np.ndarray | None]:
    """The rows of `args.data` in the model's columns, and their labels if it has any."""
    options = read_options(model, args)
    (X, y, _), is_table = read_file(args.data, options)
    from_one = model.layout is not None and model.layout.index_base == 1
    if is_table and from_one and args.zero_based is not False and not options.precomputed:
        _check_first_column(model, X, y is not None, args)
    return X, y


def warn_of_unknown_labels(model: Model, y: np.ndarray) -> None:
    """A misspelt class lowers a score, so it is named."""
    if model.task in CLASSIFIERS and (unknown := y[~np.isin(y, model.classes)]).size:
        say(
            f"warning: labels that the model does not know, such as {unknown[0].item()!r}, "
            f"count as errors ({len(unknown):,} of {len(y):,})"
        )


def _check_first_column(
    model: Model, X: np.ndarray, labelled: bool, args: argparse.Namespace
) -> None:
    """A model that lacks index 0 may come from zero-based data whose first feature was empty.

    A table of such data starts with a column of zeros, and has a column past the model's last.
    """
    vectors = model.support_vectors
    used = (vectors.to_scipy() if isinstance(vectors, SparseRows) else vectors).nonzero()[1]
    has_room = labelled or model.n_features - 1 not in used
    if args.zero_based or (has_room and (X[:, 0] == 0).mean() > 0.5):
        raise ValueError(
            f"{args.data}: the first column could be index 0 or index 1 of the model's LIBSVM "
            "data; for 1 give --no-zero-based, and for 0 import or train with --zero-based"
        )
