"""The devices that share a problem's rows, and everything that travels between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.backend.arrays import reduce_all
from jaxsvm.backend.types import Array

_T = TypeVar("_T")


@dataclass(frozen=True)
class Collectives:
    """Collectives over the axes of a mesh, inside `shard_map`. With no axes they do nothing."""

    axes: tuple[str, ...] = ()
    size: int = 1

    def gather(self, tree: _T) -> _T:
        """Every device's rows, end to end."""
        if not self.axes:
            return tree
        return jax.tree.map(lambda part: lax.all_gather(part, self.axes, tiled=True), tree)

    def own(self, gathered: Array) -> Array:
        """This device's part of what was gathered."""
        if not self.axes:
            return gathered
        return gathered.reshape(self.size, -1)[lax.axis_index(self.axes)]

    def reduce(
        self, sums: Sequence[Array] = (), maxima: Sequence[Array] = ()
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        """The sums of some arrays and the maxima of others, over all devices."""
        sums, maxima = reduce_all(sums, maxima)
        if not self.axes:
            return sums, maxima
        return list(self.sum(jnp.array(sums))), list(self.max(jnp.array(maxima)))

    def sum(self, value: _T) -> _T:
        return lax.psum(value, self.axes) if self.axes else value

    def max(self, value: _T) -> _T:
        return lax.pmax(value, self.axes) if self.axes else value


ONE_DEVICE = Collectives()
