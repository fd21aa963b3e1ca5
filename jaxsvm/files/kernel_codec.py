"""Kernels as JSON and arrays. The code of a user's own kernel is never stored, only its numbers."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxsvm import kernels
from jaxsvm.backend.types import Tree
from jaxsvm.files.archive import Arrays, Json, ModelFileError
from jaxsvm.kernels import Custom, Kernel, Mapped

_EXPORTED = {getattr(kernels, name) for name in kernels.__all__}
_BUILT_IN = {
    kind.__name__: kind
    for kind in _EXPORTED - {Kernel, Custom, Mapped}
    if isinstance(kind, type) and issubclass(kind, Kernel)
}
_PLAIN = int | float | str | np.generic  # other static fields may be code
_SEQUENCES = {"list": list, "tuple": tuple}


def own_parts(kernel: Kernel) -> Iterator[Kernel]:
    """The parts whose code is the user's, in the order in which they are stored."""
    if type(kernel) not in _BUILT_IN.values():
        yield kernel
    for field in _fields(kernel):
        if isinstance(part := getattr(kernel, field.name), Kernel):
            yield from own_parts(part)


def encode_kernel(kernel: Kernel, arrays: Arrays) -> dict[str, Json]:
    """The kernel's description. Its arrays are added to `arrays`."""
    fields, is_built_in = {}, type(kernel) in _BUILT_IN.values()
    for field in _fields(kernel):
        value = getattr(kernel, field.name)
        if isinstance(value, Kernel):
            fields[field.name] = {"kernel": encode_kernel(value, arrays)}
        elif is_built_in or "static" not in field.metadata or isinstance(value, _PLAIN):
            fields[field.name] = _encode(value, arrays)
    if is_built_in:
        return {"type": type(kernel).__name__, "fields": fields}
    code = kernel.function if isinstance(kernel, Custom | Mapped) else type(kernel)
    return {"own": getattr(code, "__name__", type(code).__name__), "fields": fields}


def decode_kernel(saved: dict[str, Json], arrays: Arrays, given: Iterator[Kernel]) -> Kernel:
    """`given` supplies the code of the user's own parts, in the order of `own_parts`."""
    # 0.1.0 also stored how it computed distances, which is now worked out from the rows.
    stored = {name: value for name, value in saved["fields"].items() if name != "by_differences"}
    template = None
    if "own" in saved:
        if (template := next(given, None)) is None:
            raise ModelFileError(
                f"the model uses your own kernel {saved['own']!r}, whose code no file holds; "
                "pass it again, as in jaxsvm.load(path, kernel=...)"
            )
        if not set(stored) <= {field.name for field in _fields(template)}:
            raise ModelFileError(f"the kernel given is not the model's, {saved['own']!r}")
    elif saved["type"] not in _BUILT_IN:
        raise ModelFileError(f"this release has no kernel {saved['type']!r}; upgrade jaxsvm")
    fields = {
        name: decode_kernel(value["kernel"], arrays, given)
        if isinstance(value, dict) and "kernel" in value
        else _decode(value, arrays, getattr(template, name, None))
        for name, value in stored.items()
    }
    return _BUILT_IN[saved["type"]](**fields) if template is None else template.replace(**fields)


def _fields(kernel: Kernel) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kernel) if field.init]


def _encode(value: Tree, arrays: Arrays) -> Json:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.dtype.kind not in "biuf":
            raise ModelFileError(f"a kernel parameter of type {value.dtype} cannot be saved")
        name = f"kernel/{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    leaves = jax.tree.leaves(value)
    if leaves and leaves[0] is value:
        raise ModelFileError(f"a kernel parameter of type {type(value).__name__} cannot be saved")
    return {"leaves": [_encode(leaf, arrays) for leaf in leaves]}


def _decode(saved: Json, arrays: Arrays, template: Tree) -> Tree:
    if not isinstance(saved, dict):
        return saved
    ((kind, content),) = saved.items()
    if kind == "array":
        return arrays[content][()]
    if kind == "dict":
        like = template if isinstance(template, dict) else {}
        return {key: _decode(item, arrays, like.get(key)) for key, item in content.items()}
    if kind == "leaves":
        leaves, structure = jax.tree.flatten(template)
        if len(leaves) != len(content):
            raise ModelFileError(
                "the kernel's parameters are in a container of your own; pass the kernel with "
                "parameters of the same structure, and the saved values will fill it"
            )
        return jax.tree.unflatten(structure, [_decode(leaf, arrays, None) for leaf in content])
    like = dict(enumerate(template)) if isinstance(template, list | tuple) else {}
    return _SEQUENCES[kind](_decode(item, arrays, like.get(i)) for i, item in enumerate(content))
