"""ONNX nodes, written as arithmetic."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from jaxsvm.files.archive import ModelFileError

OPSET = 13  # later opsets keep the meaning of every operator that is used here
MAX_NUMBERS = 2**28 - 2**20  # an ONNX file holds less than 2 GiB


class Graph:
    """A list of nodes, whose results have names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.nodes, self._numbers = prefix, list[onnx.NodeProto](), 0

    def named(self, name: str) -> "Value":
        return Value(self, name)

    def reserve(self, numbers: int) -> None:
        """Refuse constants of this size if they would not fit the file."""
        if self._numbers + numbers > MAX_NUMBERS:
            raise ModelFileError("the model, with dense support vectors, exceeds ONNX's 2 GiB")

    def constant(self, values: Any) -> "Value":
        """Whole numbers in a NumPy array stay as they are, and all other numbers become float64."""
        keeps_type = isinstance(values, np.ndarray) and values.dtype.kind != "f"
        array = values if keeps_type else np.asarray(values, float)
        self.reserve(array.size)
        self._numbers += array.size
        return self.add("Constant", value=onnx.numpy_helper.from_array(array))

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> "Value":
        names = [(item if isinstance(item, Value) else self.constant(item)).name for item in inputs]
        name = f"{self.prefix}{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [name], name, **attributes))
        return Value(self, name)

    def fold(self, body: Callable[..., "Value"], first: "Value", rank: int, *items: Any) -> "Value":
        """Apply `body(carry, *item)` along the first axis of the items. The carry has this rank."""
        inner = Graph(f"{self.prefix}step_{len(self.nodes)}_")
        given = [inner.named(f"{inner.prefix}in_{k}") for k in range(1 + len(items))]
        result = body(*given)
        inputs = [tensor_type(value.name, float, None) for value in given]
        output = tensor_type(result.name, float, [None] * rank)
        step = onnx.helper.make_graph(inner.nodes, inner.prefix, inputs, [output])
        return self.add("Scan", first, *items, body=step, num_scan_inputs=len(items))


def _operator(name: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: a.graph.add(name, *((b, a) if reflected else (a, b)))


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of a graph."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # so that `array * value` reaches `__rmul__`
    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __matmul__ = _operator("MatMul")

    def apply(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.add(operator, self, *others, **attributes)

    def astype(self, dtype: DTypeLike) -> "Value":
        return self.apply("Cast", to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def take(self, index: np.ndarray, axis: int) -> "Value":
        return self.apply("Gather", index.astype(np.int64), axis=axis)

    def sum(self, axis: int, keepdims: bool = False) -> "Value":
        return self.apply("ReduceSum", np.array([axis], np.int64), keepdims=int(keepdims))

    def expand(self, axis: int) -> "Value":
        return self.apply("Unsqueeze", np.array([axis], np.int64))

    def exceeds(self, limit: Any) -> "Value":
        """1.0 where it is above the limit, and otherwise 0.0."""
        return self.apply("Greater", limit).astype(float)


def tensor_type(
    name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None
) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, shape)
