"""`jaxsvm plot`."""

import argparse

from jaxsvm.cli.inputs import load_model, read_rows
from jaxsvm.cli.paths import check_output
from jaxsvm.cli.pictures import new_axes, write_picture
from jaxsvm.files.unseen import absorb_unseen
from jaxsvm.model import REGRESSORS
from jaxsvm.plots import plot_model, plot_predictions, plot_scores


def run(args: argparse.Namespace) -> None:
    """Draw a saved model, with the points of `args.data` if that is given."""
    check_output(args.output, args.model, args.data)
    ax, model = new_axes(args.output), load_model(args.model)
    X, y = read_rows(model, args) if args.data else (None, None)
    has_plane = args.features or args.fill or model.n_features == 2
    kind = args.kind or (
        "boundary" if has_plane else "predicted" if model.task in REGRESSORS else "scores"
    )
    if kind == "boundary":
        plot_model(model, X, y, ax=ax, fill=args.fill, features=args.features)
    elif X is None:
        hint = "" if args.kind else "; for a plane of features, choose two with --features"
        raise ValueError(f"a plot of the kind {kind!r} needs DATA{hint}")
    else:
        model, X = absorb_unseen(model, X)
        (plot_predictions if kind == "predicted" else plot_scores)(model, X, y, ax=ax)
    write_picture(ax, args.output)
