"""`jaxsvm export` and `jaxsvm import`."""

import argparse
import shlex

from jaxsvm.cli.messages import note
from jaxsvm.cli.paths import check_output
from jaxsvm.files.dataset import ZeroBased
from jaxsvm.files.encoding import feature_names
from jaxsvm.files.libsvm_model import export_libsvm, import_libsvm
from jaxsvm.files.model_file import load, save
from jaxsvm.files.onnx import export_onnx
from jaxsvm.model import Model


def run(args: argparse.Namespace) -> None:
    """Convert a model file to ONNX or to LIBSVM's format, or from that."""
    check_output(args.output, args.model)
    if args.command == "export":
        _export(load(args.model), args)
    else:
        # LIBSVM data is matched by index, whatever the base. Only a table needs it settled.
        zero_based: ZeroBased = "auto" if args.zero_based is None else args.zero_based
        save(import_libsvm(args.model, args.features, zero_based=zero_based), args.output)


def _export(model: Model, args: argparse.Namespace) -> None:
    if args.output.lower().endswith(".onnx"):
        export_onnx(model, args.output, dtype="float64" if args.float64 else "float32")
    elif model.shift is None and model.scale is None:
        export_libsvm(model, args.output, zero_based=args.zero_based)
    else:
        check_output(ranges := f"{args.output}.range", args.model)
        export_libsvm(model, args.output, zero_based=args.zero_based, range_file=ranges)
        note(f"the model is scaled, so pass its data through: svm-scale -r {shlex.quote(ranges)}")
    if model.layout and any(source.kind != "number" for source in model.layout.sources or ()):
        names = ", ".join(feature_names(model.layout.sources))
        note(f"the exported model takes these features: {names}")
