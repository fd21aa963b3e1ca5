"""Compiled programs, of which a process keeps only a fixed number.

Each holds up to a few hundred memory maps, and Linux ends a process that has 65,530. `jax.jit`
would keep one for every shape that it has seen.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
from jax.sharding import Mesh, PartitionSpec, get_abstract_mesh

from jaxsvm.backend.precision import float64
from jaxsvm.backend.sharding import in_mesh_of, varying_like
from jaxsvm.backend.types import Tree

_T = TypeVar("_T")
MOST_PROGRAMS = 64  # a fit and its scores take up to ten
# XLA would time many versions of each float32 product. That takes ten seconds for wide rows, and
# lets the clock choose how the result is rounded.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def run(
    function: Callable[..., _T],
    *args: Tree,
    donate: tuple[int, ...] = (),
    mesh: Mesh | None = None,
    sharded: tuple[bool, ...] = (),
    **static: Hashable,
) -> _T:
    """`function(*args, **static)` as a compiled program in float64, for concrete arguments.

    With a mesh, the result and the leaves that `sharded` marks are split by row among its devices.
    The program runs outside any `grad` or `vmap` that is under way, and any mesh that is set.
    """
    has_mesh = mesh is not None or not get_abstract_mesh().empty
    with (
        float64(),
        jax.core.eval_context(),
        jax.set_mesh(mesh) if has_mesh else contextlib.nullcontext(),  # a named `vmap` refuses it
    ):
        key = function, tuple(static.items()), _signature(args), donate, mesh, sharded
        return _program(*key, on_gpu=jax.default_backend() == "gpu")(*args)


def trace(function: Callable[..., _T], *args: Tree, **static: Hashable) -> _T:
    """`function(*args, **static)` under `jit`, as a part of the caller's transform."""
    with in_mesh_of(args):
        return _program(function, tuple(static.items()), _signature(args))(*varying_like(args))


def _signature(args: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(args)
    return structure, *(
        (getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves
    )


@functools.lru_cache(MOST_PROGRAMS)
def _program(
    function: Callable[..., _T],
    static: tuple[tuple[str, Hashable], ...],
    _signature: Hashable,
    donate: tuple[int, ...] = (),
    mesh: Mesh | None = None,
    sharded: tuple[bool, ...] = (),
    on_gpu: bool = False,
) -> Callable[..., _T]:
    """JAX frees a function's programs with the function, so each signature gets a new one."""

    def program(*args: Tree) -> _T:
        if mesh is None:
            return function(*args, **dict(static))
        leaves, structure = jax.tree.flatten(args)
        rows = PartitionSpec("rows")
        return jax.shard_map(
            lambda *leaves: function(*jax.tree.unflatten(structure, leaves), **dict(static)),
            mesh=mesh,
            in_specs=tuple(rows if flag else PartitionSpec() for flag in sharded),
            out_specs=rows,
            check_vma=False,
        )(*leaves)

    program.__name__ = function.__name__
    return jax.jit(
        program, donate_argnums=donate, compiler_options=_GPU_OPTIONS if on_gpu else None
    )
