"""The Gram matrix of a large problem, streamed in tiles or cached by row, but never held whole."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.arrays import take
from jaxsvm.kernels import DistanceKernel, Features, Kernel
from jaxsvm.pytree import PyTree, static
from jaxsvm.solver.team import SOLO, Team
from jaxsvm.sparse import SparseRows
from jaxsvm.tiles import weighted_sum

_COLUMNS = 128  # of a tile
_READS = 8  # cached rows added in one pass


def has_float32(kernel: Kernel) -> bool:
    """Whether the kernel's rounding error is understood well enough to evaluate it in float32."""
    return isinstance(kernel, DistanceKernel) and kernel.slope < 2 and not kernel.by_differences


def working_features(kernel: Kernel, X: Any, origin: Any) -> Features:
    """Features of all rows, in float32 if the kernel allows it."""
    X = X.astype(float)
    if not has_float32(kernel):
        return kernel.features(X, origin)
    return kernel.features((X if origin is None else X - origin[None]).astype(jnp.float32), None)


class Cache(NamedTuple):
    """Kernel rows in a ring of slots, the oldest overwritten first.

    `stamp` is the value that `written` had when each training row was stored, or very negative.
    """

    rows: Array
    stamp: Array
    written: Array


class Geometry(PyTree):
    """The problem's row i is X[rows[i]], and has features `working[i]`. Past `count` is padding.

    `precise` asks for float64 whatever the precision of `working`.
    """

    kernel: Kernel
    X: Any
    origin: Any
    rows: Array
    count: Array
    working: Features
    team: Team = static(SOLO)
    slots: int = static(0)  # of the cache
    precise: bool = static(False)

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def in_float32(self) -> bool:
        return has_float32(self.kernel) and not self.precise

    @property
    def cached(self) -> bool:
        return self.slots > 0 and not self.precise

    @property
    def epsilon(self) -> float:
        return 2.0**-24 if self.in_float32 else 2.0**-53

    def magnification(self) -> Array:
        """By how much cancellation multiplies the rounding error of each row's kernel values."""
        if not self.in_float32:
            return jnp.ones(self.size)
        return 1 + self.kernel.slope * self.working[1].astype(float)  # type: ignore[attr-defined]

    def features(self, index: Array) -> Features:
        if not self.precise:
            return take(self.working, index)
        return self.kernel.features(take(self.X, take(self.rows, index)).astype(float), self.origin)

    def empty_cache(self) -> Cache | None:
        if not self.cached:
            return None
        dtype = jnp.float32 if self.in_float32 else float
        rows = jnp.zeros((self.slots // _COLUMNS * _COLUMNS, self.size), dtype)
        return Cache(rows, jnp.full(self.size * self.team.size, -(2**62)), jnp.zeros((), int))

    def add_columns(
        self,
        scores: Array,
        cache: Cache | None,
        span: tuple[Array, Any, Any],
        index: Array,
        change: Array,
    ) -> tuple[Array, Cache | None]:
        """Add K[:, index] @ change to the scores, skipping columns whose change is 0.

        `span` is (order, start, stop): only rows order[start:stop] need it. Each device of the team
        gives its own columns.
        """
        columns, change = self.team.gather((self.features(index), change))
        if cache is None:
            return self._stream(scores, span, columns, change), cache
        first_row = jnp.repeat(jnp.arange(self.team.size) * self.size, len(index))
        index = first_row + self.team.gather(jnp.minimum(index, self.size - 1))
        return self._through_cache(scores, cache, index, columns, change)

    def _stream(
        self, scores: Array, span: tuple[Array, Any, Any], columns: Features, change: Array
    ) -> Array:
        order, start, stop = span
        sparse = isinstance(self.X, SparseRows)
        height = min(self.size, 8192 if sparse else 1024 if self.size < 8192 else 2048)
        width = _COLUMNS if len(change) > 2 * _COLUMNS else _COLUMNS // 2
        moved = _first(change != 0, width)
        n_tiles = -(-(change != 0).sum(dtype=jnp.int32) // width)
        change = change.at[moved].get(mode="fill", fill_value=0)

        def add_rows(tile: Array, scores: Array) -> Array:
            places = start + tile * height + lax.iota(jnp.int32, height)
            rows = take(order, places)
            left = self.features(rows)

            def add_tile(index: Array, total: Array) -> Array:
                block = self.kernel.block(left, take(columns, moved[index]))
                return total + weighted_sum(block, change[index])

            total = lax.fori_loop(jnp.int32(0), n_tiles, add_tile, jnp.zeros(height))
            return scores.at[jnp.where(places < stop, rows, self.size)].add(total, mode="drop")

        n_rows = jnp.where(n_tiles > 0, stop - start, 0).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), -(-n_rows // height), add_rows, scores)

    def _through_cache(
        self, scores: Array, cache: Cache, index: Array, columns: Features, change: Array
    ) -> tuple[Array, Cache]:
        slots = len(cache.rows)
        stamp = cache.stamp[index]
        stored, moves = stamp >= cache.written - slots, change != 0

        hits = _first(stored & moves, _READS)
        hit_slots = take(stamp, hits) % slots
        hit_change = jnp.where(stored, change, 0).at[hits].get(mode="fill", fill_value=0)

        def add_stored(tile: Array, scores: Array) -> Array:
            rows = (cache.rows[hit_slots[tile, k]] * hit_change[tile, k] for k in range(_READS))
            return scores + sum(rows)

        scores = lax.fori_loop(0, -(-(stored & moves).sum() // _READS), add_stored, scores)

        # Spare places in the last tile go to columns that have not moved yet, but are likely to.
        misses = _first(jnp.where(stored, 0, 1 + moves), _COLUMNS)
        miss_change = jnp.where(stored, 0, change).at[misses].get(mode="fill", fill_value=0)

        def add_new(tile: Array, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            scores, (rows, stamp, written) = carry
            block = self.kernel.block(take(columns, misses[tile]), self.working)
            scores += weighted_sum(block.T, miss_change[tile])
            rows = lax.dynamic_update_slice_in_dim(rows, block, written % slots, 0)
            stamp = stamp.at[take(index, misses[tile])].set(written + jnp.arange(_COLUMNS))
            return scores, Cache(rows, stamp, written + _COLUMNS)

        return lax.fori_loop(0, -(-(moves & ~stored).sum() // _COLUMNS), add_new, (scores, cache))


def _first(priority: Array, width: int) -> Array:
    """Indices by falling priority, in rows of `width`, filled up with an index past the end."""
    order = lax.top_k(priority.astype(jnp.float32), len(priority))[1]
    return jnp.pad(order, (0, -len(order) % width), constant_values=len(order)).reshape(-1, width)
