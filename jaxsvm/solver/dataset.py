"""The kernel and the rows of a call, with what all its problems compute from them once."""

import copy
import functools
import math
import threading
from typing import Self, cast

import numpy as np
from jax.sharding import Mesh

from jaxsvm.backend.arrays import bucket, take, to_numpy
from jaxsvm.backend.placement import InPlace, OneDevice, OnMesh, Placement
from jaxsvm.backend.processes import SharedRows
from jaxsvm.backend.tiling import by_row_tiles
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel, blocks
from jaxsvm.kernels.blocks import Features
from jaxsvm.kernels.distances import Method, Tolerance, product_error
from jaxsvm.kernels.precomputed import Lookup
from jaxsvm.kernels.tiles import origin_of
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.matrices import Layout, Matrices
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.plan import Plan
from jaxsvm.sparse import Rows

TABLE_ERROR = 2e-9  # in a float64 entry that will be rounded to float32, which adds far more
_LIGHT_NUMBERS = 1 << 16  # NumPy makes the features of so few as fast as compiled code would


class Dataset:
    """All rows, or a `subset` of them, which shares the features of the `whole`.

    `takes_part` marks the rows that have weight in any problem. `tolerance` is the error allowed in
    a float64 kernel entry.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Rows | SharedRows,
        takes_part: Array,
        place: Placement,
        monitor: Monitor | None = None,
        tolerance: Tolerance = 0.0,
    ) -> None:
        self.kernel, self.X, self.takes_part, self.place = kernel, X, takes_part, place
        self.monitor, self.tolerance = monitor, tolerance
        self.subset_of: Dataset | None = None
        self.own: np.ndarray | None = None  # a subset's rows, with a first axis if it is a batch
        self.index: Array | None = None  # the same, as placed
        self.spare = threading.local()  # memory that the next problem on this thread may reuse
        self.layout: Layout | None = None  # of the table that its subsets may share
        self._table: np.ndarray | None = None
        self._features: dict[Method | None, Features] = {}

    @classmethod
    def placed(
        cls,
        kernel: Kernel,
        X: Rows | SharedRows,
        takes_part: Array,
        plan: Plan,
        mesh: Mesh | None,
        monitor: Monitor,
    ) -> Self:
        """Concrete rows, where the plan wants them."""
        place: Placement
        if plan.sharded:
            if isinstance(kernel, Lookup):
                raise ValueError("A mesh needs rows: a precomputed Gram matrix cannot be sharded.")
            assert mesh is not None
            return cls(to_numpy(kernel), X, takes_part, OnMesh.of(mesh, X), monitor)
        X = X[np.arange(len(X))] if isinstance(X, SharedRows) else X
        place = OneDevice(len(X), bucket(len(X))) if plan.padded_rows else InPlace(len(X))
        if isinstance(kernel, Lookup):
            kernel = Lookup(place.rows(place.scatter(kernel.matrix)))
        return cls(kernel, X, takes_part, place, monitor)

    @property
    def whole(self) -> "Dataset":
        return self.subset_of or self

    def subset(self, rows: np.ndarray, plan: Plan) -> "Dataset":
        """Some of all the rows, or a batch of such sets."""
        part = copy.copy(self.whole)
        part.subset_of, part.own = self.whole, rows
        part.place, part.index = self.whole.place.subset(rows, plan.padded_rows)
        return part

    def for_fallback(self, member: int | np.integer, members: int, plan: Plan) -> "Dataset":
        """The rows of one member of a batch, placed for the plan's fallback."""
        assert plan.fallback is not None and self.monitor is not None
        whole = self.whole
        if plan.engine != plan.fallback.engine:
            whole = self.placed(
                self.kernel, self.X, self.takes_part, plan.fallback, None, self.monitor
            )
        if self.own is None:
            return whole
        rows = self.own[member * len(self.own) // members] if self.own.ndim == 2 else self.own
        return whole.subset(rows, plan.fallback)

    def allowing(self, tolerance: float) -> "Dataset":
        """A copy whose `tolerance` is this or less, in the form that is quickest to meet."""
        part = copy.copy(self)
        # Powers of 1000, so that the same prepared data serves many values of C.
        rounded = 1000.0 ** math.floor(math.log(tolerance, 1000)) if tolerance > 0 else 0.0
        part.tolerance = Method.PRODUCTS if self.whole._product_error <= tolerance else rounded
        part.subset_of = self.whole
        return part

    @functools.cached_property
    def _product_error(self) -> float:
        if not blocks.has_product_form(self.kernel) or isinstance(self.place, OnMesh):
            return np.inf
        return product_error(self._stored(Method.FLOAT32), blocks.lipschitz(self.kernel))

    @functools.cached_property
    def _placed_rows(self) -> Rows:
        return self.place.rows(cast(Rows, self.X))

    @functools.cached_property
    def _origin(self) -> Array | None:
        origin = origin_of(cast(Rows, self.X))
        return None if origin is None else origin.astype(float)

    def own_rows(self) -> tuple[Rows, Array]:
        """The rows themselves as placed, and the mask of those that take part."""
        if self.own is None:
            return self.whole._placed_rows, self.place.scatter(self.takes_part)
        return self.place.rows(self.X[self.own]), self.place.scatter(self.takes_part[self.own])

    def batch_index(self) -> Array:
        """The indices of each set of rows into the whole."""
        index = np.arange(self.place.size, dtype=np.int32) if self.index is None else self.index
        return index.reshape(-1, index.shape[-1])

    def geometry(self, method: Tolerance, stored: bool, subset: bool = False) -> Geometry:
        """The geometry of the whole or of this `subset`, with features that are `stored` or not."""
        whole, rows, count = self.whole, self.whole._all_rows, self.whole.place.counts()
        features = whole._stored(method if isinstance(method, Method) else None) if stored else None
        if subset and self.index is not None:
            rows, count = self.index, self.place.counts()
            features = None if features is None else self.place.run(take, features, rows)
        given = self.kernel, whole._placed_rows, whole._origin, rows, count, features
        return Geometry(*given, method, self.tolerance, self.place.devices)

    def shared_matrices(self, rounds: bool) -> Matrices:
        """The matrix of each set of rows, within a table that is computed once."""
        whole, layout = self.whole, self.whole.layout
        assert layout is not None
        if whole._table is None:
            part = whole.allowing(TABLE_ERROR if rounds else 0.0)
            geometry = part.geometry(part.tolerance, stored=False).replace(rounds=rounds)
            whole._table = cast(np.ndarray, geometry.block(layout.order))
        return Matrices.within(whole._table, layout, cast(np.ndarray, self.batch_index()))

    @functools.cached_property
    def _all_rows(self) -> Array:
        return self.place.indices(self.X)

    def _stored(self, method: Method | None) -> Features:
        if method not in self._features:
            X, place = self._placed_rows, self.place
            light = method and isinstance(self.X, np.ndarray) and self.X.size <= _LIGHT_NUMBERS
            if light and isinstance(place, OneDevice):
                features = place.put(_features(self.kernel, np.asarray(X), self._origin, method))
            else:
                features = place.run(_features, self.kernel, X, self._origin, method)
            self._features[method] = features
        return self._features[method]


def _features(kernel: Kernel, X: Rows, origin: Array | None, method: Method | None) -> Features:
    if method is None:
        return blocks.features(kernel, X.astype(float), origin)
    return by_row_tiles(lambda rows: blocks.features(kernel, rows, origin, method), X)
