"""`jaxsvm export` and `jaxsvm import`."""

import argparse

from jaxsvm.cli.paths import check_output
from jaxsvm.files.dataset import ZeroBased
from jaxsvm.files.libsvm_model import export_libsvm, import_libsvm
from jaxsvm.files.model_file import load, save


def run(args: argparse.Namespace) -> None:
    """Convert a model file to LIBSVM's format, or from it."""
    check_output(args.output, args.model)
    if args.command == "export":
        export_libsvm(load(args.model), args.output, zero_based=args.zero_based)
    else:
        # LIBSVM data is matched by index, whatever the base. Only a table needs it settled.
        zero_based: ZeroBased = "auto" if args.zero_based is None else args.zero_based
        save(import_libsvm(args.model, args.features, zero_based=zero_based), args.output)
