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

from jaxsvm import sparse
from jaxsvm.backend.arrays import absolute, row_sums, set_entries, top
from jaxsvm.backend.engine import (
    namespace,
)
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.interior import kkt_system
from jaxsvm.solver.interior import method as interior
from jaxsvm.solver.interior.columns import Columns, DenseColumns, as_given, nearest_to_zero, shifted
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, SUM_ROUNDING
from jaxsvm.solver.result import Solution, summarise
from jaxsvm.sparse import Rows, SparseRows

_LARGEST_FACTOR = 4096  # rows of a matrix that is factorised
_LARGEST_COPY = 2**26  # entries
_NARROW, _WIDE = 256, 2048  # columns of a sparse matrix: made dense up to one, CG past the other
_HEAVY = 64  # columns; enough for the few that are large or frequent
_EXTRA_ACCURACY = 1e-3  # of the tolerance, which takes one more step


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


class Data(NamedTuple):
    X: Rows
    features: _Features
    diagonal: Array


def prepare(dataset: Dataset, _: Plan) -> tuple[Data, None]:
    X, takes_part = dataset.own_rows()
    return Data(X, *dataset.place.run(_features_and_diagonal, X, takes_part)), None


def _features_and_diagonal(X: Rows, takes_part: Array) -> tuple[_Features, Array]:
    features = _prepare(X, takes_part)
    return features, _heavy_part(X, features).squared_norms() + features.light_norms


def init(problem: Problem, _: Start) -> interior.State:
    """An interior-point method chooses its own start."""
    return interior.init(_algebra(problem), problem.qp)


def progress(problem: Problem, state: interior.State) -> Progress:
    """Stage 1 has the safeguards. Ordinary data never needs them, nor the time to compile them."""
    done = state.done | (state.iterations >= problem.goal.max_steps)
    return Progress(done, state.best.violation, state.work, state.struggles)


def advance(
    problem: Problem, state: interior.State, budget: Scalar, stage: int | None
) -> interior.State:
    goal, algebra = problem.goal, _algebra(problem, safeguarded=stage != 0)
    tol = goal.inner_tol * (_EXTRA_ACCURACY if problem.plan.accuracy < 1 else 1)
    last = namespace(state.iterations).minimum(state.iterations + budget, goal.max_steps)
    return interior.advance(
        algebra, problem.qp, state, lambda bias: tol * goal.unit(bias), last, stage == 0
    )


def finish(problem: Problem, state: interior.State) -> Solution:
    """The model scores by the weights, which are free of the rounding error of the sum Xᵀc."""
    (X, features, diagonal), qp = problem.data, problem.qp
    coef, failure = interior.finish(state, problem.goal.tol)
    weights = state.best.weights
    if features.columns is not None:
        light = _light_weights(X, features, row_sums(coef), qp.total.sum())
        weights = set_entries(light, features.columns, weights)
    scores = as_given(X).matvec(weights)
    solution = summarise(
        qp,
        problem.goal,
        coef,
        scores,
        error_bound=2.0**-52 * absolute(scores)[None],
        curvature=diagonal.max(),
        steps=state.iterations,
        failure=failure,
    )
    return solution._replace(weights=weights, sensitivity=absolute(scores).max())


def _prepare(X: Rows, takes_part: Array) -> _Features:
    xp = namespace(X, takes_part)
    rows, width = X.shape
    fits_copy = rows * width <= _LARGEST_COPY
    if isinstance(X, SparseRows) and width <= _NARROW and fits_copy:
        X = sparse.take_columns(X, xp.arange(width))
    if width <= (_WIDE if isinstance(X, SparseRows) else min(max(rows, _NARROW), _LARGEST_FACTOR)):
        origin, copy = nearest_to_zero(X, takes_part), None
        if fits_copy and not isinstance(X, SparseRows):
            copy = DenseColumns(X, origin).transposed()  # products with it are four times as fast
        return _Features(origin, None, copy, None, xp.zeros(rows))

    # A sparse column with an offset is among the heavy ones, so only they need an origin.
    if isinstance(X, SparseRows):
        origin, squares = xp.zeros(width), as_given(replace(X, values=X.values**2))
    else:
        origin = nearest_to_zero(X, takes_part)
        squares = as_given((X - origin[None]) ** 2)
    sizes = squares.rmatvec(takes_part.astype(float))
    count = min(_HEAVY, max(_LARGEST_COPY // rows, 1))
    columns = top(xp.log1p(sizes), count)[1]
    heavy, is_light = sparse.take_columns(X, columns), set_entries(xp.ones(width), columns, 0)
    heavy_origin, gram = nearest_to_zero(heavy, takes_part), None
    if not isinstance(X, SparseRows) and rows <= _LARGEST_FACTOR:
        light = (X - origin[None]) * is_light[None]
        gram = sparse.inner(light, light)
    origin, copy = set_entries(origin, columns, heavy_origin), (heavy - heavy_origin[None]).T
    return _Features(origin, columns, copy, gram, squares.matvec(is_light))


def _heavy_part(X: Rows, features: _Features) -> Columns:
    if features.copy is None:
        return shifted(X, features.origin)
    return DenseColumns(features.copy, features.heavy_origin, is_copy=True)


def _light_part(X: Rows, features: _Features) -> Columns:
    """A matrix whose light columns are those of the shifted X."""
    return as_given(X) if isinstance(X, SparseRows) else shifted(X, features.origin)


def _light_weights(X: Rows, features: _Features, c: Array, total: Scalar) -> Array:
    """Xᵀc for a c that sums to `total`, with 0 in the heavy columns."""
    assert features.columns is not None
    w = _light_part(X, features).rmatvec(c) + total * features.origin
    return set_entries(w, features.columns, 0)


def _algebra(problem: Problem, safeguarded: bool = False) -> interior.Algebra:
    (X, features, diagonal), qp = problem.data, problem.qp
    heavy = _heavy_part(X, features)
    base_weights = qp.total.sum() * features.heavy_origin

    def light_scores(c: Array, total: Scalar = 0.0) -> Array:
        return _light_part(X, features).matvec(_light_weights(X, features, c, total))

    def scores(c: Array, w: Array) -> Array:
        if features.columns is None:
            return heavy.matvec(w)
        return heavy.matvec(w) + light_scores(c, qp.total.sum())

    def rounding(c: Array) -> Array:
        # `Model.weights` accepts eight times this, which leaves room for the error of its own sum.
        return SUM_ROUNDING * (heavy.absolute_rmatvec(c) + abs(base_weights))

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
