"""`jaxsvm plot`."""

import argparse

from jaxsvm.cli.inputs import load_model, read_rows
from jaxsvm.cli.paths import check_output
from jaxsvm.cli.pictures import new_axes, write_picture
from jaxsvm.plots import plot_model


def run(args: argparse.Namespace) -> None:
    """Draw a saved model, with the points of `args.data` if that is given."""
    check_output(args.output, args.model, args.data)
    ax, model = new_axes(args.output), load_model(args.model)
    X, y = read_rows(model, args) if args.data else (None, None)
    write_picture(plot_model(model, X, y, ax=ax, fill=args.fill), args.output)
