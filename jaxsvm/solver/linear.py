"""The linear kernel's own solver: the interior-point method, in time linear in the rows.

How the Newton systems are solved depends on the shape of X:

- Tall data uses the normal equations of its features (Ferris and Munson 2002).
- A few wide dense rows use their Gram matrix.
- Wide sparse data, and dense data that is large both ways, uses conjugate gradients. They are
  preconditioned by the normal equations of the heaviest columns and the diagonal of the rest.

Columns that are held dense are centred, so that a large offset costs no digits. That leaves the
solution as it is, because the coefficients have a fixed sum. X may be stored in float32; all
arithmetic is in float64.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm import sparse
from jaxsvm.solver import interior
from jaxsvm.solver.qp import QP
from jaxsvm.sparse import Rows, SparseRows

_LARGEST_FACTOR = 4096  # rows of a matrix that is factorised
_LARGEST_COPY = 2**26  # entries
_NARROW, _WIDE = 256, 2048  # columns of a sparse matrix: made dense up to one, CG past the other
_HEAVY = 64  # columns
_TILE_ENTRIES = 2**19
_FLOAT32_WIDTH, _FLOAT32_TRACE = 32, 1e6
_CG_REDUCTION, _CG_STEPS = 1e-2, 1000


class _Centred(NamedTuple):
    """A dense matrix less `mean`, worked on in tiles that have one column for each of its rows.

    `stored` is the matrix as given or, if `is_copy`, already centred and transposed.
    """

    stored: Array
    mean: Array
    is_copy: bool = False

    @property
    def rows(self) -> int:
        return self.stored.shape[1 if self.is_copy else 0]

    def matvec(self, w: Array) -> Array:
        if self.is_copy:
            return sparse.rmatvec(self.stored, w)
        return self._map(lambda tile: sparse.rmatvec(tile, w))

    def rmatvec(self, c: Array) -> Array:
        if self.is_copy:
            return sparse.matvec(self.stored, c)
        return self._sum(sparse.matvec, c, self.mean.shape)

    def squared_norms(self) -> Array:
        return self._map(lambda tile: (tile * tile).sum(0))

    def normal_matrix(self, weight: Array, trace: Array) -> Array:
        def in_precision(dtype: type) -> Array:
            def normal(tile: Array, root: Array) -> Array:
                scaled = (tile * root[None]).astype(dtype)
                return sparse.inner(scaled, scaled).astype(float)

            return self._sum(normal, jnp.sqrt(weight), 2 * self.mean.shape)

        if len(self.mean) < _FLOAT32_WIDTH:
            return in_precision(float)
        # Errors far below the identity that is added barely turn a step, and the next corrects it.
        small = trace < _FLOAT32_TRACE
        return lax.cond(small, lambda: in_precision(jnp.float32), lambda: in_precision(float))

    def transposed(self) -> Array:
        return self._map(lambda tile: tile, self.mean.shape)

    def _map(self, function: Callable[[Array], Array], shape: tuple = ()) -> Array:
        def write(out: Array, tile: Array, start: Array, _: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(out, function(tile), start, len(shape))

        return self._fold(write, jnp.zeros((*shape, self.rows)))

    def _sum(self, function: Callable[[Array, Array], Array], c: Array, shape: tuple) -> Array:
        def add(total: Array, tile: Array, start: Array, unseen: Array) -> Array:
            part = lax.dynamic_slice_in_dim(c, start, len(unseen))
            return total + function(tile, jnp.where(unseen, part, 0))

        return self._fold(add, jnp.zeros(shape))

    def _fold(self, function: Callable[[Array, Array, Array, Array], Array], first: Array) -> Array:
        count = -(-self.rows // max(_TILE_ENTRIES // len(self.mean), 512))
        size = -(-self.rows // count)

        def visit(index: Array, carry: Array) -> Array:
            start = jnp.minimum(index * size, self.rows - size)  # the last tile may overlap
            tile = lax.dynamic_slice_in_dim(self.stored, start, size, 1 if self.is_copy else 0)
            if not self.is_copy:
                tile = (tile - self.mean[None]).T
            return function(carry, tile, start, start + jnp.arange(size) >= index * size)

        return lax.fori_loop(0, count, visit, first)


class _Uncentred(NamedTuple):
    """The same operations on sparse rows, which centring would fill in."""

    X: SparseRows

    def matvec(self, w: Array) -> Array:
        return sparse.matvec(self.X, w)

    def rmatvec(self, c: Array) -> Array:
        return sparse.rmatvec(self.X, c)

    def squared_norms(self) -> Array:
        return sparse.squared_norms(self.X.astype(float))

    def normal_matrix(self, weight: Array, _: Array) -> Array:
        return sparse.normal_matrix(self.X, weight)


class _Features(NamedTuple):
    """What is computed once from X. A part that the shape of X does not call for is None."""

    columns: Array | None  # the heavy columns, if they had to be taken out of X
    mean: Array  # of the heavy columns
    copy: Array | None  # the heavy columns, centred and transposed
    gram: Array | None
    light_norms: Array  # each row's squared length in the other columns


class State(NamedTuple):
    """The solver between two steps. It may hold a copy of X, so donate it to a compiled `step`."""

    features: _Features
    diagonal: Array
    target: Array  # of the QP for the centred rows
    method: interior.State

    @property
    def done(self) -> Array:
        return self.method.done

    @property
    def iterations(self) -> Array:
        return self.method.iterations

    @property
    def violation(self) -> Array:
        """The KKT violation of what `finish` would return now. It falls in the last steps."""
        return self.method.violation


def init(X: Rows, qp: QP) -> State:
    """Prepare X and choose a starting point."""
    features = _prepare(X, (qp.lower < qp.upper).any(0))
    heavy = _heavy_part(X, features)
    diagonal = heavy.squared_norms() + features.light_norms
    target = qp.target - qp.total.sum() * heavy.matvec(features.mean)[None]
    method = interior.init(_algebra(X, features, diagonal), qp._replace(target=target))
    return State(features, diagonal, target, method)


def step(X: Rows, qp: QP, state: State, tol: float | Array) -> State:
    """Take one interior-point step."""
    algebra = _algebra(X, state.features, state.diagonal)
    method = interior.step(algebra, qp._replace(target=state.target), state.method, tol)
    return state._replace(method=method)


def finish(X: Rows, qp: QP, state: State, tol: float | Array) -> tuple[Array, Array, Array]:
    """The best coefficients so far, the scores X @ weights, and whether the QP is unbounded."""
    coef, unbounded = interior.finish(state.method, tol)
    return coef, _as_given(X).matvec(weights(X, qp, state)), unbounded


def weights(X: Rows, qp: QP, state: State) -> Array:
    """Xᵀc for the coefficients of `finish`, free of the rounding error that offsets would cause."""
    features, c = state.features, state.method.best.sum(0)
    w = _heavy_part(X, features).rmatvec(c) + qp.total.sum() * features.mean
    return w if features.columns is None else _as_given(X).rmatvec(c).at[features.columns].set(w)


def _prepare(X: Rows, takes_part: Array) -> _Features:
    rows, width = X.shape
    share = takes_part / jnp.maximum(takes_part.sum(dtype=float), 1)
    columns, heavy, light_norms = None, X, jnp.zeros(rows)
    narrow = width <= _NARROW and rows * width <= _LARGEST_COPY
    if isinstance(X, SparseRows) and narrow:
        heavy = sparse.take_columns(X, jnp.arange(width))
    elif isinstance(X, SparseRows) and width <= _WIDE:
        return _Features(None, jnp.zeros(width), None, None, light_norms)
    elif isinstance(X, SparseRows) or min(rows, width) > _LARGEST_FACTOR:
        count = min(_HEAVY, max(_LARGEST_COPY // rows, 1))
        squares = replace(X, values=X.values**2) if isinstance(X, SparseRows) else X**2
        columns = lax.top_k(_as_given(squares).rmatvec(share), count)[1]
        heavy = sparse.take_columns(X, columns)
        light_norms = _as_given(squares).matvec(jnp.ones(width).at[columns].set(0))

    mean = _as_given(heavy).rmatvec(share)
    copy = gram = None
    assert not isinstance(heavy, SparseRows)
    if heavy is X and rows < width:
        gram = sparse.inner(heavy - mean[None], heavy - mean[None])
    elif columns is not None or rows * width <= _LARGEST_COPY:
        copy = _Centred(heavy, mean).transposed()  # products with it are four times as fast
    return _Features(columns, mean, copy, gram, light_norms)


def _heavy_part(X: Rows, features: _Features) -> _Centred | _Uncentred:
    if features.copy is not None:
        return _Centred(features.copy, features.mean, is_copy=True)
    return _Uncentred(X) if isinstance(X, SparseRows) else _Centred(X, features.mean)


def _algebra(X: Rows, features: _Features, diagonal: Array) -> interior.Algebra:
    if features.gram is not None:
        return interior.dense_algebra(features.gram)
    heavy, columns = _heavy_part(X, features), features.columns

    def heavy_product(c: Array) -> Array:
        return heavy.matvec(heavy.rmatvec(c))

    def heavy_factor(weight: Array) -> Callable[[Array], Array]:
        solve = interior.cholesky_solver(heavy.normal_matrix(weight, (weight * diagonal).sum()))
        return lambda right: weight * (right - heavy.matvec(solve(heavy.rmatvec(weight * right))))

    if columns is None:
        return interior.Algebra(diagonal, heavy_product, heavy_factor, correctors=2)

    def product(c: Array) -> Array:
        return heavy_product(c) + _as_given(X).matvec(_as_given(X).rmatvec(c).at[columns].set(0))

    def factor(weight: Array) -> Callable[[Array], Array]:
        stiffness = jnp.where(weight > 0, 1 / weight, 0)
        precondition = heavy_factor(weight / (1 + weight * features.light_norms))
        return lambda right: _conjugate_gradients(
            lambda c: product(c) + stiffness * c, precondition, right
        )

    return interior.Algebra(diagonal, product, factor, correctors=0)


def _conjugate_gradients(
    product: Callable[[Array], Array], precondition: Callable[[Array], Array], right: Array
) -> Array:
    """Solve roughly: the next interior-point step corrects what is left."""

    def iterate(carry: tuple) -> tuple:
        count, c, residual, direction, last_size, first_size = carry
        scaled = precondition(residual)
        size = (residual * scaled).sum()
        direction = scaled + size / last_size * direction
        image = product(direction)
        length = jnp.where(size == 0, 0, size / (direction * image).sum())
        c, residual = c + length * direction, residual - length * image
        return count + 1, c, residual, direction, size, jnp.where(count == 0, size, first_size)

    def unfinished(carry: tuple) -> Array:
        count, *_, size, first_size = carry
        return (size > _CG_REDUCTION**2 * first_size) & (count < _CG_STEPS)

    zero = jnp.zeros_like(right)
    return lax.while_loop(unfinished, iterate, (0, zero, right, zero, 1.0, 0.0))[1]


def _as_given(X: Rows) -> _Centred | _Uncentred:
    """Products with X itself, which make no float64 copy of it."""
    return _Uncentred(X) if isinstance(X, SparseRows) else _Centred(X, jnp.zeros(X.shape[1]))
