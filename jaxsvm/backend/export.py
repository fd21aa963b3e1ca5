"""What `jax.export` needs: pytrees whose structure it can store, and batches of a symbolic size."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.types import Array, Tree

_Class = TypeVar("_Class", bound=type)
_RECORDS: dict[str, type] = {}
_TILE_ROWS = 128  # enough for matrix products, and few enough to pad a single row to


def record(kind: _Class) -> _Class:
    """Let this dataclass be a static field of an exported tree."""
    _RECORDS[kind.__name__] = kind
    return kind


def register(kind: type) -> None:
    """Let an exported function take or return this pytree."""
    with contextlib.suppress(ValueError):  # a class that is defined again keeps its first name
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"{kind.__module__}.{kind.__qualname__}",
            serialize_auxdata=lambda structure: json.dumps(structure, default=_encode).encode(),
            deserialize_auxdata=lambda stored: _decode(json.loads(stored)),
        )


def _encode(value: object) -> object:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in _RECORDS.values():
        return {type(value).__name__: dataclasses.astuple(value)}  # type: ignore[call-overload]
    raise TypeError(
        f"An exported function cannot take or return {value!r}, which is code or not a plain "
        "value. Close over the model, or return model.dual_coef and model.intercept."
    )


def _decode(stored: Tree) -> Hashable:
    if isinstance(stored, dict):
        ((name, fields),) = stored.items()
        return _RECORDS[name](*map(_decode, fields))
    return tuple(map(_decode, stored)) if isinstance(stored, list) else stored


def in_fixed_tiles(function: Callable[[Tree], Array], rows: Tree) -> Array:
    """`function(rows)`, which treats each row alone. A symbolic batch goes in fixed-size tiles."""
    count = rows.shape[0]
    if not jax.export.is_symbolic_dim(count):
        return function(rows)
    tiles = (count + _TILE_ROWS - 1) // _TILE_ROWS
    index = jnp.minimum(jnp.arange(tiles * _TILE_ROWS), count - 1).reshape(tiles, _TILE_ROWS)
    results = lax.map(function, jax.tree.map(lambda part: part[index], rows))
    return results.reshape(-1, *results.shape[2:])[jnp.arange(count)]
