"""Frozen dataclasses that are JAX pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from jaxsvm.backend import export
from jaxsvm.backend.types import Tree

# Kernel parameters that a fit has yet to work out. JAX cannot trace text, so they are not leaves.
GAMMA_RULES = ("scale", "auto")
_SHOWN_NUMBERS = 4


def static(default: object = dataclasses.MISSING) -> Any:
    """Declare a field that is part of the tree's structure, so that JAX never traces it.

    Args:
        default: The field's default, if it has one. Its values must be hashable.

    Returns:
        What to assign to the annotated field, as in `order: int = static(2)`.
    """
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Code:
    """Stands in for a function or a flag, so that JAX takes it for structure and not a leaf."""

    value: Any

    def __call__(self, *args: object, **keywords: object) -> object:
        return self.value(*args, **keywords)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __getattr__(self, name: str) -> object:
        if name == "value" or name.startswith("__"):  # as while it is being unpickled
            raise AttributeError(name)
        return getattr(self.value, name)


def with_static_code(tree: Tree) -> Tree:
    """The tree, with the functions and the flags of its modules made part of its structure.

    An Equinox module keeps them as leaves, which JAX cannot trace.
    """

    def is_code(path: tuple, leaf: object) -> bool:
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        return callable(leaf) or (is_attribute and isinstance(leaf, bool))

    if isinstance(tree, PyTree) or not any(is_code(*k) for k in jax.tree.leaves_with_path(tree)):
        return tree
    return jax.tree.map_with_path(lambda path, k: _Code(k) if is_code(path, k) else k, tree)


def brief(value: object) -> str:
    """A value for a repr: the numbers of a small array, and only the shape of any other."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.size > _SHOWN_NUMBERS or isinstance(value, jax.core.Tracer):
            return f"<{value.dtype}{list(value.shape)}>"
        return repr(value.tolist())
    return getattr(value, "__name__", repr(value))


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class PyTree:
    """Every subclass is a frozen dataclass and a pytree with a structure of its own.

    `register_dataclass` gives equal structures to classes with the same fields, so a jit cache
    could take one kernel for another.
    """

    def __init_subclass__(cls) -> None:
        generic = cls.__repr__ is object.__repr__  # or else it has, or inherits, its own
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, repr=generic)(cls))  # type: ignore[arg-type]
        kinds = [(field.name, "static" in field.metadata) for field in fields]

        def flatten(tree: PyTree) -> tuple[list[Tree], tuple]:
            leaves, names, fixed = [], [], []
            for name, is_static in kinds:
                value = getattr(tree, name)
                if is_static or (isinstance(value, str) and value in GAMMA_RULES):
                    fixed.append((name, value))
                else:
                    leaves.append(value)
                    names.append(name)
            return leaves, (tuple(names), tuple(fixed))

        def flatten_with_keys(tree: PyTree) -> tuple[list[Tree], tuple]:
            leaves, structure = flatten(tree)
            keys = map(jax.tree_util.GetAttrKey, structure[0])
            return list(zip(keys, leaves, strict=True)), structure

        def unflatten(structure: tuple, leaves: Iterable[Tree]) -> PyTree:
            tree = object.__new__(cls)
            tree.__dict__.update(zip(structure[0], leaves, strict=True))
            tree.__dict__.update(structure[1])
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        export.register(cls)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
