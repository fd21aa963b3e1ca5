"""A saved model, and a data file lined up with it."""

import argparse
from typing import Any

import numpy as np

from jaxsvm.cli.messages import say
from jaxsvm.files.cells import type_of_labels
from jaxsvm.files.data import Layout, read_data
from jaxsvm.files.model_file import load
from jaxsvm.labels import Labels
from jaxsvm.model import Model


def load_model(path: str) -> Model:
    model = load(path)
    if model.info is not None and model.info.status:
        say(f"warning: {path} is from a fit that did not converge")
    if model.labels is None:
        return model
    classes = np.array(model.labels.values)  # a file has numbers or text, and no other objects
    return model.replace(
        labels=Labels.of(classes if classes.dtype.kind in "iuf" else classes.astype(str))
    )


def read_rows(model: Model, args: argparse.Namespace) -> tuple[Any, np.ndarray | None]:
    layout = model.layout or Layout(  # it was fitted in Python
        model.n_features,
        model.feature_names,
        label_position=model.n_features,
        label_type=type_of_labels(model.classes) or "number",
    )
    X, y, _ = read_data(
        args.data, layout=layout, header=args.header, decimal=args.decimal, delimiter=args.delimiter
    )
    return X, y
