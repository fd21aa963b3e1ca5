"""Where a problem's rows live and its steps run: in place, on one device, or over a mesh."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsvm.backend import compiled
from jaxsvm.backend.arrays import bucket, pad_rows, pad_zeros
from jaxsvm.backend.collectives import ONE_DEVICE, Collectives
from jaxsvm.backend.engine import add_axis, namespace
from jaxsvm.backend.precision import float64
from jaxsvm.backend.processes import SharedRows, from_all
from jaxsvm.backend.sparse_rows import SparseRows
from jaxsvm.backend.types import Array, Tree

_T = TypeVar("_T")
Rows: TypeAlias = Array | SparseRows
_Rows = TypeVar("_Rows", bound=Rows)
_FEW_ROWS = 512  # a compiled call moves this many to the device faster than `device_put` does


@dataclass(frozen=True)
class InPlace:
    """`count` rows as they are: NumPy's, or those of the caller's transform."""

    count: int
    devices = ONE_DEVICE

    @property
    def size(self) -> int:
        return self.count

    def rows(self, X: _Rows) -> _Rows:
        return X

    def counts(self) -> Array:
        return cast(Array, np.int32(self.count))

    def indices(self, X: Rows | SharedRows) -> Array:
        """0, 1, 2 and so on, for each row as placed."""
        return namespace(X).arange(self.size, dtype=np.int32)

    def subset(self, rows: np.ndarray, size: int) -> tuple["InPlace", Array]:
        """The placement of some rows, padded to `size` if it pads, and their indices there."""
        return InPlace(rows.shape[-1]), rows

    def scatter(self, values: Array) -> Array:
        """Place values that have one entry for each row on their last axis."""
        return values

    def collect(self, values: Array) -> np.ndarray:
        return np.asarray(values)[..., : self.count]

    def read(self, tree: _T) -> _T:
        """Values that are the same on every device."""
        return tree

    def agree(self, *values: float) -> tuple[float, ...]:
        """The largest of each value over the processes, which must all decide alike."""
        return values

    def run(
        self, function: Callable[..., _T], *args: Tree, donate: tuple = (), **static: Hashable
    ) -> _T:
        """`function(*args, **static)`, which may reuse the memory of the arguments in `donate`."""
        return function(*args, **static)


@dataclass(frozen=True)
class OneDevice(InPlace):
    """`count` rows, padded so that compiled programs serve other numbers of rows too."""

    padded: int

    @property
    def size(self) -> int:
        return self.padded

    def rows(self, X: _Rows) -> _Rows:
        return self.put(pad_rows(X, self.size))  # type: ignore[arg-type, return-value]

    def put(self, tree: _T) -> _T:
        """Move arrays that several calls will use."""
        if self.size <= _FEW_ROWS:
            return tree
        with float64():
            return jax.device_put(tree)

    def subset(self, rows: np.ndarray, size: int) -> tuple["OneDevice", Array]:
        padded = rows.take(np.arange(size), axis=-1, mode="clip")
        return OneDevice(rows.shape[-1], size), padded.astype(np.int32)

    def scatter(self, values: Array) -> Array:
        return pad_zeros(np.asarray(values), self.size)

    def read(self, tree: _T) -> _T:
        return jax.tree.map(np.asarray, tree)

    def run(
        self, function: Callable[..., _T], *args: Tree, donate: tuple = (), **static: Hashable
    ) -> _T:
        return compiled.run(function, *args, donate=donate, mesh=None, sharded=(), **static)


def check_mesh(mesh: object) -> Mesh:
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
        self.devices = Collectives(mesh.axis_names, mesh.size)

    @classmethod
    def of(cls, mesh: Mesh, X: Rows | SharedRows) -> "OnMesh":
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

    @float64()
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

    def rows(self, X: Rows | SharedRows) -> jax.Array:
        assert isinstance(X, np.ndarray | SharedRows)
        own = X.own if isinstance(X, SharedRows) else lambda start, stop: X[start:stop]
        return self._stack(lambda start, stop: pad_rows(own(start, stop), self.size))

    def counts(self) -> jax.Array:
        return self._stack(lambda start, stop: np.array(stop - start, np.int32))

    def indices(self, _: Rows | SharedRows) -> jax.Array:
        return self._stack(lambda *_: np.arange(self.size, dtype=np.int32))

    def subset(self, rows: np.ndarray, size: int) -> tuple["OnMesh", jax.Array]:
        assert (np.diff(rows) >= 0).all()
        part = OnMesh(self.mesh, np.searchsorted(rows, self.starts))

        def indices(start: int, stop: int) -> np.ndarray:
            own = rows[(start <= rows) & (rows < stop)] - start
            return pad_rows(own.astype(np.int32), part.size)

        return part, self._stack(indices)

    def scatter(self, values: Array) -> jax.Array:
        return self._stack(lambda start, stop: pad_zeros(values[..., start:stop], self.size))

    def collect(self, values: Array) -> np.ndarray:
        assert isinstance(values, jax.Array)
        shards = sorted(values.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        parts = np.concatenate([np.asarray(shard.data) for shard in shards])
        parts = np.concatenate(from_all(parts)) if self.mesh.is_multi_process else parts
        counts = np.diff(self.starts)
        return np.concatenate([part[..., :n] for part, n in zip(parts, counts, strict=True)], -1)

    def read(self, tree: _T) -> _T:
        return jax.tree.map(lambda value: np.asarray(value.addressable_data(0))[0], tree)

    def agree(self, *values: float) -> tuple[float, ...]:
        if not self.mesh.is_multi_process:
            return values
        return tuple(np.max(from_all(np.array(values, float)), axis=0))

    def run(
        self, function: Callable[..., _T], *args: Tree, donate: tuple = (), **static: Hashable
    ) -> _T:
        stacked = tuple(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args))
        step = {"step": function, "stacked": stacked, "static": tuple(static.items())}
        return compiled.run(_on_one, *args, donate=donate, mesh=self.mesh, sharded=stacked, **step)


def _on_one(*args: Tree, step: Callable[..., _T], stacked: tuple[bool, ...], static: tuple) -> _T:
    leaves, structure = jax.tree.flatten(args)
    own = [leaf[0] if flag else leaf for leaf, flag in zip(leaves, stacked, strict=True)]
    results = step(*jax.tree.unflatten(structure, own), **dict(static))
    return add_axis(jax.tree.map(jax.numpy.asarray, results))


Placement: TypeAlias = InPlace | OnMesh
