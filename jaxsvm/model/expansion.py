"""A model's kernel expansion, laid out in tiles, and its value at a batch of rows."""

from collections.abc import Callable

from jaxsvm.backend.arrays import by_rows
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.pytree import PyTree
from jaxsvm.backend.tiling import map_tiles, tiling
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels import Kernel, blocks
from jaxsvm.kernels.blocks import Features
from jaxsvm.kernels.distances import Tolerance
from jaxsvm.kernels.split_rows import AnyRows
from jaxsvm.kernels.tiles import tile_product, tile_shape, unless_small
from jaxsvm.model import Model
from jaxsvm.model.voting import sum_sides

_CLASS_TILE = 64  # vectors; wider tiles would be mostly padding for small classes


class Expansion(PyTree):
    """The sum Σ coef kernel(x, support vector) + intercept, with the vectors' features prepared.

    `features` and `coef` may be padded past `count`. For one-vs-one, each of their tiles holds
    vectors of one class, `tile_class`, so that one kernel block serves all pairs.
    """

    kernel: Kernel
    features: Features
    origin: Array | None
    coef: Array
    intercept: Array
    tolerance: Tolerance
    count: Scalar | None
    tile_class: Array | None

    def features_of(self, X: AnyRows) -> Features:
        if self.count is not None and X.dtype != float:  # concrete rows are scored in float64
            X = X.astype(float)
        return blocks.features(self.kernel, by_rows(X), self.origin, self.tolerance)

    def scores(self, X: AnyRows, then: Callable[[Features, Array], Array] | None = None) -> Array:
        """The scores of every binary problem, or `then(features, scores)` of each tile of rows."""
        size, segments = len(self.coef), None
        tiles = tile_shape(len(X), size, self.origin is None)
        if self.count is not None and self.origin is not None and tiles.height > 512:
            # Wide tiles are a little quicker, and narrow ones end nearer to `count`.
            tiles = tiles._replace(width=min(size, 128 if size < 4096 else 256))
        tiles = tiling(X, len(X), size, tiles, is_traced(X, self.coef))
        if self.tile_class is not None:
            tiles = tiles._replace(width=size // len(self.tile_class))
            segments = self.tile_class, self.coef.shape[1] + 1
        tolerance = unless_small(self.tolerance, X, len(X), size, self.origin)

        def of_tile(rows: AnyRows) -> Array:
            left = self.features_of(rows)
            sums = tile_product(
                self.kernel,
                left,
                len(rows),
                self.features,
                self.coef,
                tolerance,
                tiles.width,
                self.count,
                segments,
            )
            scores = (sum_sides(sums) if segments else sums) + self.intercept[None]
            return scores if then is None else then(left, scores)

        return map_tiles(of_tile, X, tiles)


def layout(model: Model) -> tuple[Array | None, Array, Array | None]:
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
    tile = xp.arange(ends[-1] if not is_traced(own) else count // width + k)
    tile_class = xp.minimum(xp.searchsorted(ends, tile, side="right"), k - 1)
    rank = ((tile - (ends - tiles)[tile_class]) * width)[:, None] + xp.arange(width)[None]
    place = xp.minimum((xp.cumsum(sizes) - sizes)[tile_class][:, None] + rank, count - 1)
    source = xp.argsort(own, stable=True)[place.ravel()]
    filled = (rank < sizes[tile_class][:, None]).reshape(-1, 1)
    return source, model.dual_coef[source] * filled, tile_class
