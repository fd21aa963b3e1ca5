"""The linear kernel's own solver: the interior-point method, in time linear in the rows.

How the Newton systems are solved depends on the shape of X:

- Tall data uses the normal equations of its features (Ferris and Munson 2002).
- Wide data keeps those only for its heaviest columns. The light columns enter by their Gram matrix
  if the rows are few and dense, and otherwise by conjugate gradients.

Columns are shifted, so that a large offset costs no digits. That leaves the solution as it is,
because the coefficients have a fixed sum. X may be stored in float32; all arithmetic is in float64.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsvm import sparse
from jaxsvm.arrays import row_sums
from jaxsvm.solver import interior, kkt_system
from jaxsvm.solver.columns import Columns, DenseColumns, as_given, nearest_to_zero, shifted
from jaxsvm.solver.qp import QP, SUM_ROUNDING
from jaxsvm.sparse import Rows, SparseRows

_LARGEST_FACTOR = 4096  # rows of a matrix that is factorised
_LARGEST_COPY = 2**26  # entries
_NARROW, _WIDE = 256, 2048  # columns of a sparse matrix: made dense up to one, CG past the other
_HEAVY = 64  # columns


class _Features(NamedTuple):
    """What is computed once from X. A part that the shape of X does not call for is None."""

    origin: Array
    columns: Array | None  # the heavy columns, unless all are
    copy: Array | None  # the heavy columns, shifted and transposed
    gram: Array | None  # of the light columns
    light_norms: Array  # each row's squared length in the light columns

    @property
    def heavy_origin(self) -> Array:
        return self.origin if self.columns is None else self.origin[self.columns]


class State(NamedTuple):
    """The solver between two steps. It may hold a copy of X, so donate it to a compiled `step`."""

    features: _Features
    diagonal: Array
    method: interior.State

    @property
    def done(self) -> Array:
        return self.method.done

    @property
    def iterations(self) -> Array:
        return self.method.iterations

    @property
    def struggles(self) -> Array:
        return self.method.struggles

    @property
    def violation(self) -> Array:
        """The KKT violation of what `finish` would return now. It falls in the last steps."""
        return self.method.best.violation


def init(X: Rows, qp: QP) -> State:
    """Prepare X and choose a starting point."""
    features = _prepare(X, (qp.lower < qp.upper).any(0))
    diagonal = _heavy_part(X, features).squared_norms() + features.light_norms
    method = interior.init(_algebra(X, qp, features, diagonal), qp)
    return State(features, diagonal, method)


def step(X: Rows, qp: QP, state: State, tol: float | Array, safeguarded: bool = True) -> State:
    """Take one interior-point step. Until the state `struggles`, it need not be `safeguarded`."""
    algebra = _algebra(X, qp, state.features, state.diagonal, safeguarded)
    return state._replace(method=interior.step(algebra, qp, state.method, tol))


def finish(X: Rows, qp: QP, state: State, tol: float | Array) -> tuple[Array, Array, Array]:
    """The best coefficients so far, the scores X @ weights, and whether the QP is unbounded."""
    coef, unbounded = interior.finish(state.method, tol)
    return coef, as_given(X).matvec(weights(X, qp, state)), unbounded


def weights(X: Rows, qp: QP, state: State) -> Array:
    """Xᵀc for the coefficients of `finish`, free of the rounding error of that sum."""
    features, best = state.features, state.method.best
    if features.columns is None:
        return best.weights
    w = _light_weights(X, features, row_sums(best.coef), qp.total.sum())
    return w.at[features.columns].set(best.weights)


def _prepare(X: Rows, takes_part: Array) -> _Features:
    rows, width = X.shape
    fits_copy = rows * width <= _LARGEST_COPY
    if isinstance(X, SparseRows) and width <= _NARROW and fits_copy:
        X = sparse.take_columns(X, jnp.arange(width))
    if width <= (_WIDE if isinstance(X, SparseRows) else min(max(rows, _NARROW), _LARGEST_FACTOR)):
        origin, copy = nearest_to_zero(X, takes_part), None
        if fits_copy and not isinstance(X, SparseRows):
            copy = DenseColumns(X, origin).transposed()  # products with it are four times as fast
        return _Features(origin, None, copy, None, jnp.zeros(rows))

    # A sparse column with an offset is among the heavy ones, so only they need an origin.
    if isinstance(X, SparseRows):
        origin, squares = jnp.zeros(width), as_given(replace(X, values=X.values**2))
    else:
        origin = nearest_to_zero(X, takes_part)
        squares = as_given((X - origin[None]) ** 2)
    count = min(_HEAVY, max(_LARGEST_COPY // rows, 1))
    columns = lax.top_k(squares.rmatvec(takes_part.astype(float)), count)[1]
    heavy, is_light = sparse.take_columns(X, columns), jnp.ones(width).at[columns].set(0)
    heavy_origin, gram = nearest_to_zero(heavy, takes_part), None
    if not isinstance(X, SparseRows) and rows <= _LARGEST_FACTOR:
        light = (X - origin[None]) * is_light[None]
        gram = sparse.inner(light, light)
    origin, copy = origin.at[columns].set(heavy_origin), (heavy - heavy_origin[None]).T
    return _Features(origin, columns, copy, gram, squares.matvec(is_light))


def _heavy_part(X: Rows, features: _Features) -> Columns:
    if features.copy is None:
        return shifted(X, features.origin)
    return DenseColumns(features.copy, features.heavy_origin, is_copy=True)


def _light_part(X: Rows, features: _Features) -> Columns:
    """A matrix whose light columns are those of the shifted X."""
    return as_given(X) if isinstance(X, SparseRows) else shifted(X, features.origin)


def _light_weights(X: Rows, features: _Features, c: Array, total: float | Array) -> Array:
    """Xᵀc for a c that sums to `total`, with 0 in the heavy columns."""
    w = _light_part(X, features).rmatvec(c) + total * features.origin
    return w.at[features.columns].set(0)


def _algebra(
    X: Rows, qp: QP, features: _Features, diagonal: Array, safeguarded: bool = False
) -> interior.Algebra:
    heavy = _heavy_part(X, features)
    base_weights = qp.total.sum() * features.heavy_origin

    def light_scores(c: Array, total: float | Array = 0.0) -> Array:
        return _light_part(X, features).matvec(_light_weights(X, features, c, total))

    def scores(c: Array, w: Array) -> Array:
        if features.columns is None:
            return heavy.matvec(w)
        return heavy.matvec(w) + light_scores(c, qp.total.sum())

    def rounding(c: Array) -> Array:
        # `Model.weights` accepts eight times this, which leaves room for the error of its own sum.
        return SUM_ROUNDING * (heavy.absolute_rmatvec(c) + jnp.abs(base_weights))

    def factor(qp: QP, scaling: Array) -> kkt_system.Solve:
        if features.columns is None:
            return kkt_system.by_normal_equations(heavy, diagonal, scaling, qp.members, safeguarded)
        if features.gram is not None and features.copy is not None:
            solve_rows = kkt_system.by_gram(features.copy, features.gram, row_sums(scaling))
        else:
            solve_rows = kkt_system.by_conjugate_gradients(
                heavy, diagonal, light_scores, features.light_norms, row_sums(scaling), safeguarded
            )
        return kkt_system.with_groups(qp, scaling, solve_rows, len(features.columns))

    iterative = features.columns is not None and features.gram is None
    return interior.Algebra(
        diagonal=diagonal,
        light_diagonal=features.light_norms,
        base_weights=base_weights,
        weights=heavy.rmatvec,
        rounding=rounding,
        scores=scores,
        factor=factor,
        correctors=0 if iterative else 2,
        safeguarded=safeguarded,
    )
