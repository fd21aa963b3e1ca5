"""A model's kernel expansion, laid out in tiles, and its value at a batch of rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.arrays import namespace
from jaxsvm.blocks import Features
from jaxsvm.kernels import Kernel
from jaxsvm.model import Model
from jaxsvm.pytree import PyTree, static
from jaxsvm.tiles import kernel_sums, tile_shape
from jaxsvm.voting import sum_sides

_CLASS_TILE = 64


class Expansion(PyTree):
    """`features` and `coef` may be padded past `count`. For one-vs-one, each of their tiles holds
    vectors of one class, `tile_class`, so that one kernel block serves all pairs.
    """

    kernel: Kernel
    features: Features
    origin: Any
    coef: Any
    intercept: Any
    count: Any
    tile_class: Any
    approximate: bool = static(False)  # whether `features` are approximate ones

    def scores(self, X: Any) -> Array:
        """The scores of every binary problem."""
        height, width = tile_shape(X, len(self.coef), self.origin is None)
        if self.count is not None and self.origin is not None and height > 512:
            # Wide tiles are a little quicker, and narrow ones end nearer to `count`.
            width = min(len(self.coef), 128 if len(self.coef) < 4096 else 256)
        segments = None
        if self.tile_class is not None:
            width = len(self.coef) // len(self.tile_class)
            segments = self.tile_class, self.coef.shape[1] + 1
        sums = kernel_sums(
            self.kernel,
            X,
            self.features,
            self.origin,
            self.coef,
            (height, width),
            (None, self.count),
            segments,
            self.approximate,
        )
        sums = sum_sides(sums) if segments else sums
        return sums + jnp.asarray(self.intercept, sums.dtype)[None]


def layout(model: Model) -> tuple[Any, Any, Any]:
    """Which support vector stands in each place of the expansion, its coefficients, and
    the class of each tile. Places that only fill a tile have coefficient 0.
    """
    count = len(model.dual_coef)
    if model.multiclass != "ovo":
        return None, model.dual_coef, None
    xp, k = namespace(model.support_class), len(model.classes)
    width = min(_CLASS_TILE, 1 << (count // k).bit_length())
    own = model.support_class.astype(int)
    sizes = (own[None] == xp.arange(k)[:, None]).sum(1)
    tiles = -(-sizes // width)
    ends = xp.cumsum(tiles)
    tile = xp.arange(ends[-1] if xp is np else count // width + k)
    tile_class = xp.minimum(xp.searchsorted(ends, tile, side="right"), k - 1)
    rank = ((tile - (ends - tiles)[tile_class]) * width)[:, None] + xp.arange(width)[None]
    place = xp.minimum((xp.cumsum(sizes) - sizes)[tile_class][:, None] + rank, count - 1)
    source = xp.argsort(own, stable=True)[place.ravel()]
    filled = (rank < sizes[tile_class][:, None]).reshape(-1, 1)
    return source, model.dual_coef[source] * filled, tile_class
