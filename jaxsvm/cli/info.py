"""`jaxsvm info`."""

import argparse

import numpy as np

from jaxsvm.cli.messages import show
from jaxsvm.cli.summary import describe_features
from jaxsvm.files.archive import read_archive
from jaxsvm.files.cells import listing
from jaxsvm.files.model_file import load


def run(args: argparse.Namespace) -> None:
    """Describe a model file."""
    model, document = load(args.model), read_archive(args.model)[0]
    show("task", model.task.replace("_", "-"))
    show("kernel", repr(model.kernel))
    names = describe_features(model.layout, model.feature_names)
    show("features", f"{model.n_features:,}" + (f": {names}" if names else ""))
    if model.layout and model.layout.label_name:
        show("label", model.layout.label_name)
    if model.classes is not None:
        scheme = f" ({model.multiclass})" if model.multiclass else ""
        show("classes", f"{len(model.classes):,}{scheme}: {listing(list(map(str, model.classes)))}")
        show("probabilities", "no" if model.calibration is None else "yes")
    show("scaled", "no" if model.scale is None else "yes")
    if fills := [s for s in (model.layout and model.layout.sources) or () if s.fill is not None]:
        show("fill values", ", ".join(f"{source.name}={source.fill}" for source in fills))
    show("support vectors", f"{len(model.dual_coef):,}")
    if model.info is not None:
        state = model.info.status.name.lower().replace("_", " ")
        show("status", f"{state}, KKT violation {np.max(model.info.kkt_violation):.2g}")
    show("file", f"format version {document['version']}, written by {document['written_by']}")
