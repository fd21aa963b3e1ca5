"""Arrays that the caller has spread over devices, inside `shard_map` or on a mesh's explicit axes.

JAX puts both in an array's type, and then checks every loop and slice against it. So loops in a
caller's `shard_map` cast what they carry, and work on explicit axes gets a `shard_map` of our own.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, get_abstract_mesh

from jaxsvm.backend.types import Array, Tree

_T = TypeVar("_T")


def _tracers(tree: Tree) -> list[Tracer]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Tracer)]


def _varying_axes(tree: Tree) -> set[Hashable]:
    return {axis for leaf in _tracers(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def _varying_over(axes: set[Hashable], tree: _T) -> _T:
    def cast(leaf: Array) -> Array:
        return lax.pcast(leaf, tuple(sorted(axes - _varying_axes(leaf), key=str)), to="varying")

    return jax.tree.map(cast, tree) if axes else tree


def varying_like(tree: _T, *others: Tree) -> _T:
    """The tree, typed as differing between the devices of a `shard_map` wherever any input does."""
    if not get_abstract_mesh().manual_axes:
        return tree
    return _varying_over(_varying_axes((tree, others)), tree)


def _mesh(tree: Tree) -> AbstractMesh | None:
    """The mesh with explicit axes that any leaf is on."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in _tracers(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def in_mesh_of(*trees: Tree) -> contextlib.AbstractContextManager:
    """A context for traced work on these arrays, as if the caller had used `jax.set_mesh`."""
    # An empty mesh is set too. JAX sets one in derivative rules, and would otherwise trace twice.
    mesh = get_abstract_mesh()
    return jax.sharding.use_abstract_mesh((_mesh(trees) or mesh) if mesh.empty else mesh)


def _resharded(leaf: Array, first_axis: Hashable) -> Array:
    if (mesh := _mesh(leaf)) is None:
        return leaf
    return jax.reshard(leaf, NamedSharding(mesh, _spec(first_axis)))


def _spec(first_axis: Hashable) -> PartitionSpec:
    return PartitionSpec() if first_axis is None else PartitionSpec(first_axis)


def replicated(tree: _T) -> _T:
    """The tree with the whole of each array on each device."""
    return jax.tree.map(lambda leaf: _resharded(leaf, None), tree) if _mesh(tree) else tree


def sharded_like(tree: _T, leader: Array) -> _T:
    """The tree with the same values, made to depend on `leader` if that is on a mesh.

    A `vmap` then shards them like `leader`. It would leave constant results unsharded, and the next
    `vmap` refuses such a mixture.
    """
    if _mesh(leader) is None:
        return tree
    with in_mesh_of(leader):
        zero = 0 * jnp.isnan(leader).any()

        def tied(leaf: Array) -> Array:
            dtype = jax.typeof(leaf).dtype
            return leaf + zero.astype(dtype) if jnp.issubdtype(dtype, jnp.number) else leaf

        return jax.tree.map(tied, tree)


def by_shards(function: Callable[[Tree, Tree], _T], rows: Tree, shared: Tree) -> _T:
    """`function(rows, shared)`, which treats each row alone. Each device takes its own rows."""
    specs = (jax.typeof(leaf).sharding.spec for leaf in _tracers(rows))
    axes = next((spec[0] for spec in specs if spec and spec[0]), None)
    if axes is None:
        return function(*replicated((rows, shared)))
    with in_mesh_of(rows):
        rows = jax.tree.map(lambda leaf: jax.reshard(leaf, PartitionSpec(axes)), rows)
        return jax.shard_map(
            function,
            in_specs=(PartitionSpec(axes), PartitionSpec()),
            out_specs=PartitionSpec(axes),
            axis_names=set(axes if isinstance(axes, tuple) else [axes]),
            check_vma=False,
        )(rows, replicated(shared))
