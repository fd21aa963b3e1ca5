"""The three methods by which skl2onnx converts an estimator that it does not know."""

from collections.abc import Callable
from typing import Any

import numpy as np

_Object = Any  # one of skl2onnx's scopes, operators, variables or containers, which have no types


class ConvertsToOnnx:
    """The outputs are those of `jaxsvm.export_onnx`."""

    def onnx_parser(self) -> Callable[..., list[_Object]]:
        """For skl2onnx: declares the outputs."""

        def parse(scope: _Object, inputs: list[_Object]) -> list[_Object]:
            from skl2onnx.common.data_types import guess_data_type

            outputs = self._onnx_graph(inputs[0], "")[1]
            examples = {
                name: np.zeros((1, *out.shape), str if out.dtype == object else out.dtype)
                for name, out in outputs.items()
            }
            types = {
                name: type(guess_data_type(rows)[0][1])([None, *rows.shape[1:]])
                for name, rows in examples.items()
            }
            return [scope.declare_local_variable(name, kind) for name, kind in types.items()]

        return parse

    def onnx_shape_calculator(self) -> Callable[[_Object], None]:
        """For skl2onnx. The parser has given the outputs their shapes."""
        return lambda _: None

    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx: adds the nodes."""

        def convert(scope: _Object, operator: _Object, container: _Object) -> None:
            from onnx.helper import get_attribute_value

            from jaxsvm.files.onnx.graph import OPSET

            graph, outputs = self._onnx_graph(
                operator.inputs[0], scope.get_unique_operator_name("jaxsvm") + "_"
            )
            for node in graph.nodes:
                attributes = {item.name: get_attribute_value(item) for item in node.attribute}
                container.add_node(
                    node.op_type,
                    list(node.input),
                    list(node.output),
                    op_version=OPSET,
                    name=node.name,
                    **attributes,
                )
            for output, variable in zip(outputs.values(), operator.outputs, strict=True):
                container.add_node(
                    "Identity", output.value.name, variable.full_name, op_version=OPSET
                )

        return convert

    def _onnx_graph(self, rows: _Object, prefix: str) -> tuple[_Object, dict[str, _Object]]:
        from skl2onnx.common.data_types import DoubleTensorType

        from jaxsvm.files.model_checks import savable
        from jaxsvm.files.onnx.graph import Graph
        from jaxsvm.files.onnx.scoring import outputs_of

        graph = Graph(prefix)
        dtype = np.dtype(float if isinstance(rows.type, DoubleTensorType) else np.float32)
        return graph, outputs_of(savable(self), graph.named(rows.full_name), dtype)
