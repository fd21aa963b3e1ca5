"""Models as ONNX graphs, which run without JAX or Python. They compute in float64."""

import json

import numpy as np
from numpy.typing import DTypeLike

from jaxsvm import __version__
from jaxsvm.extras import require
from jaxsvm.files.atomic import FilePath, replacing
from jaxsvm.files.model_checks import savable
from jaxsvm.model import Model

_IR_VERSION = 7  # the first that has our opset, so that old runtimes read the file


def export_onnx(model: Model, path: FilePath, *, dtype: DTypeLike = np.float32) -> None:
    """Write a model as an ONNX graph, with its scaling, labels and probabilities.

    The input "X" has a row for each point. The outputs are "prediction", then "scores" unless the
    model is a regression, and then "probabilities" if it has them.

    Args:
        model: One concrete model with a built-in kernel, or a fitted estimator of this package.
        path: The file, which is replaced whole or not at all.
        dtype: float32 or float64, for the input and for the outputs that are not labels.
    """
    onnx = require("onnx", "onnx")
    from jaxsvm.files.onnx.graph import OPSET, Graph, tensor_type
    from jaxsvm.files.onnx.scoring import outputs_of

    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but is {dtype}.")
    model, graph, declared = savable(model), Graph(""), []
    for name, output in outputs_of(model, graph.named("X"), dtype).items():
        graph.nodes.append(onnx.helper.make_node("Identity", [output.value.name], [name]))
        declared.append(tensor_type(name, output.dtype, ["rows", *output.shape]))
    rows = tensor_type("X", dtype, ["rows", model.n_features])
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, f"jaxsvm {model.task}", [rows], declared),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxsvm",
        producer_version=__version__,
    )
    lists = {"features": model.feature_names, "classes": model.labels and model.labels.values}
    onnx.helper.set_model_props(proto, {k: json.dumps(v) for k, v in lists.items() if v})
    with replacing(path) as file:
        file.write(proto.SerializeToString())
