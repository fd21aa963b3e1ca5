"""Where a problem's rows live: on one device, or shared over a mesh that may span processes."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsvm import devices
from jaxsvm.arrays import bucket, pad_rows, pad_zeros
from jaxsvm.precision import float64
from jaxsvm.processes import SharedRows, from_all
from jaxsvm.solver.team import SOLO, Team


@dataclass(frozen=True)
class OneDevice:
    """`count` rows, padded to `size`."""

    count: int
    size: int
    team = SOLO

    def rows(self, X: Any) -> Any:
        padded = pad_rows(X, self.size)
        # A compiled call moves a few rows faster than this does.
        return padded if self.size <= 512 else jax.device_put(padded)

    def counts(self) -> Any:
        return np.int32(self.count)

    def subset(self, rows: np.ndarray, most: int) -> tuple["OneDevice", Any]:
        """The placement of some rows, and their indices on the device."""
        part = OneDevice(len(rows), bucket(most))
        return part, pad_rows(rows.astype(np.int32), part.size)

    def scatter(self, values: np.ndarray) -> Any:
        """Place values that have one entry for each row on their last axis."""
        return pad_zeros(values, self.size)

    def collect(self, values: Any) -> np.ndarray:
        return np.asarray(values)[..., : self.count]

    def read(self, value: Any) -> np.ndarray:
        """A value that is the same on every device."""
        return np.asarray(value)

    def agree(self, *values: float) -> tuple[float, ...]:
        """The largest of each value over the processes, which must all decide alike."""
        return values

    def run(self, function: Callable, *args: Any, donate: tuple = (), **static: Any) -> Any:
        return _jit(function, donate, **static)(*args)

    def run_light(self, function: Callable, shared: Any, *args: Any) -> Any:
        """Like `run`, for a few passes over the rows, which NumPy makes with nothing to compile."""
        args = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, args)
        with np.errstate(all="ignore"):
            return function(shared, *args)


def compile_ahead(function: Callable, *args: Any) -> threading.Thread:
    """Start to compile for `OneDevice.run`, on a core that tracing other code would leave idle."""
    leaves, structure = jax.tree.flatten(args)
    return _compiling(function, structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(maxsize=64)
def _compiling(function: Callable, structure: Any, types: tuple) -> threading.Thread:
    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    lowered = _jit(function, ()).lower(*jax.tree.unflatten(structure, shapes))
    thread = threading.Thread(target=float64()(lowered.compile))
    thread.start()
    return thread


@functools.cache
def _jit(function: Callable, donate: tuple[int, ...], **static: Any) -> Any:
    return devices.jit(functools.partial(function, **static), donate)


def check_mesh(mesh: Any) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r}.")
    return mesh


class OnMesh:
    """Device k holds rows starts[k] to starts[k + 1], padded to `size`.

    Each JAX array that goes in or out of `run` has a first axis for the devices, so the solver's
    steps need no description of their sharding. NumPy values are the same on every device.
    """

    def __init__(self, mesh: Mesh, starts: np.ndarray) -> None:
        self.mesh, self.starts = mesh, starts
        self.count, self.size = int(starts[-1]), bucket(int(np.diff(starts).max()))
        self.team = Team(mesh.axis_names, mesh.size)

    @classmethod
    def of(cls, mesh: Any, X: Any) -> "OnMesh":
        """Share each process's rows evenly among its own devices."""
        check_mesh(mesh)
        if not isinstance(X, np.ndarray | SharedRows):
            raise ValueError("A mesh needs dense rows: sparse ones cannot be sharded.")
        ordered = sorted(mesh.devices.flat, key=lambda device: (device.process_index, device.id))
        shares = np.unique([device.process_index for device in ordered], return_counts=True)[1]
        ends = X.starts if isinstance(X, SharedRows) else [0, len(X)]
        starts = [np.linspace(ends[p], ends[p + 1], k + 1)[:-1] for p, k in enumerate(shares)]
        return cls(
            Mesh(np.array(ordered), ("rows",)),
            np.append(np.concatenate(starts), len(X)).astype(int),
        )

    def _stack(self, part: Callable[[int, int], np.ndarray]) -> jax.Array:
        """An array of `part(start, stop)` for each device. A process makes only its own parts."""
        sharding = NamedSharding(self.mesh, PartitionSpec("rows"))
        parts = [
            jax.device_put(part(*self.starts[k : k + 2])[None], device)
            for k, device in enumerate(self.mesh.devices)
            if device.process_index == jax.process_index()
        ]
        shape = self.mesh.size, *parts[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def rows(self, X: Any) -> jax.Array:
        own = X.own if isinstance(X, SharedRows) else lambda start, stop: X[start:stop]
        return self._stack(lambda start, stop: pad_rows(own(start, stop), self.size))

    def counts(self) -> jax.Array:
        return self._stack(lambda start, stop: np.array(stop - start, np.int32))

    def subset(self, rows: np.ndarray, most: int) -> tuple["OnMesh", jax.Array]:
        part = OnMesh(self.mesh, np.searchsorted(rows, self.starts))

        def indices(start: int, stop: int) -> np.ndarray:
            own = rows[(start <= rows) & (rows < stop)] - start
            return pad_rows(own.astype(np.int32), part.size)

        return part, self._stack(indices)

    def scatter(self, values: np.ndarray) -> jax.Array:
        return self._stack(lambda start, stop: pad_zeros(values[..., start:stop], self.size))

    def collect(self, values: jax.Array) -> np.ndarray:
        shards = sorted(values.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        parts = np.concatenate([np.asarray(shard.data) for shard in shards])
        parts = np.concatenate(from_all(parts)) if self.mesh.is_multi_process else parts
        counts = np.diff(self.starts)
        return np.concatenate([part[..., :n] for part, n in zip(parts, counts, strict=True)], -1)

    def read(self, value: jax.Array) -> np.ndarray:
        return np.asarray(value.addressable_data(0))[0]

    def agree(self, *values: float) -> tuple[float, ...]:
        if not self.mesh.is_multi_process:
            return values
        return tuple(np.max(from_all(np.array(values, float)), axis=0))

    def run(self, function: Callable, *args: Any, donate: tuple = (), **static: Any) -> Any:
        stacked = tuple(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args))
        return _jit_on_mesh(function, self.mesh, stacked, donate, **static)(*args)

    run_light = run


@functools.cache
def _jit_on_mesh(
    function: Callable, mesh: Mesh, stacked: tuple[bool, ...], donate: tuple, **static: Any
) -> Callable:
    def everywhere(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)

        def on_one(*leaves: Any) -> Any:
            own = [leaf[0] if flag else leaf for leaf, flag in zip(leaves, stacked, strict=True)]
            return jax.tree.map(
                lambda a: a[None], function(*jax.tree.unflatten(structure, own), **static)
            )

        rows = PartitionSpec("rows")
        specs = tuple(rows if flag else PartitionSpec() for flag in stacked)
        return jax.shard_map(on_one, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)(
            *leaves
        )

    return devices.jit(everywhere, donate)
