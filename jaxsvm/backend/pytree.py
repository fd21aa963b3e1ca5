"""Frozen dataclasses that are JAX pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from jaxsvm.backend.types import Tree

# Kernel parameters that a fit has yet to work out. JAX cannot trace text, so they are not leaves.
GAMMA_RULES = ("scale", "auto")
_SHOWN_NUMBERS = 4


def static(default: object = dataclasses.MISSING, **metadata: object) -> Any:
    """A field that is part of the tree's structure, not a leaf. Its value must be hashable."""
    return dataclasses.field(default=default, metadata={"static": True, **metadata})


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
            return leaves, (cls, tuple(names), tuple(fixed))

        def flatten_with_keys(tree: PyTree) -> tuple[list[Tree], tuple]:
            leaves, structure = flatten(tree)
            keys = map(jax.tree_util.GetAttrKey, structure[1])
            return list(zip(keys, leaves, strict=True)), structure

        def unflatten(structure: tuple, leaves: Iterable[Tree]) -> PyTree:
            tree = object.__new__(cls)
            tree.__dict__.update(zip(structure[1], leaves, strict=True))
            tree.__dict__.update(structure[2])
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
