"""`jaxsvm export` and `jaxsvm import`."""

import argparse

from jaxsvm.cli.paths import check_output
from jaxsvm.files.libsvm_model import export_libsvm, import_libsvm
from jaxsvm.files.model_file import load, save


def run(args: argparse.Namespace) -> None:
    check_output(args.output, args.model)
    if args.command == "export":
        export_libsvm(load(args.model), args.output)
    else:
        save(import_libsvm(args.model, args.features), args.output)
