"""Squared losses and fits without an intercept, as the one QP on an augmented kernel.

A squared loss adds 1 / (2 C weight) to the diagonal of the Gram matrix. A fit without an intercept
has no constraint on its coefficients' sum. So it gets one more variable, the *anchor*, whose kernel
values are 0 and which takes up that sum. Its KKT condition then holds the bias at 0.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxsvm.backend.engine import member, namespace, stack, stop_gradient
from jaxsvm.backend.processes import SharedRows
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit import problems
from jaxsvm.fit.formulations import Formulation, WithCost
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.problems import Solved
from jaxsvm.fit.training import Options, Training
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.precomputed import Augmented
from jaxsvm.kernels.split_rows import AnyRows
from jaxsvm.kernels.tiles import origin_of
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.sparse import SparseRows, rmatvec

_ONE_PROBLEM = Split(None, 0)


class _Anchored(Formulation):
    """A formulation whose last row is the anchor. That row arrives with no weight.

    If one class of a problem has no weight, the anchor stays at 0 and the problem keeps its
    intercept, so that the other class wins at every point.
    """

    inner: Formulation

    @property
    def sides(self) -> int:  # type: ignore[override]
        return self.inner.sides

    @property
    def is_squared(self) -> bool:
        return self.inner.is_squared

    def takes_part(self, has_weight: Array) -> Array:
        return has_weight | (np.arange(len(has_weight)) == len(has_weight) - 1)

    def qp(self, y: Array, weight: Array) -> QP:
        qp = self.inner.qp(y, weight)
        xp, shape = namespace(qp), qp.lower.shape[-2:]
        is_anchor = (np.arange(np.prod(shape)) == shape[-1] - 1).reshape(shape)
        never_met = stop_gradient(2 * (qp.upper - qp.lower).sum((-2, -1)))
        never_met = xp.where(_has_both_signs(qp), never_met, 0)[..., None, None]
        return qp._replace(
            linear_term=xp.where(is_anchor, 0.0, qp.linear_term),
            lower=xp.where(is_anchor, -never_met, qp.lower),
            upper=xp.where(is_anchor, never_met, qp.upper),
        )

    def guess(self, qp: QP, dual_coef: Array) -> Array:
        is_anchor = np.arange(dual_coef.shape[-1]) == dual_coef.shape[-1] - 1
        return super().guess(qp, dual_coef - is_anchor * dual_coef.sum(-1, keepdims=True))

    def read(self, qp: QP, goal: Goal, solution: Solution) -> tuple[Array, Scalar]:
        bias = solution.bias[..., 0]  # multiplied by 0 below, so that a failure stays NaN
        return namespace(qp, solution).where(_has_both_signs(qp), 0 * bias, bias), 1.0


def _has_both_signs(qp: QP) -> Array:
    return namespace(qp).logical_and((qp.lower < 0).any((-2, -1)), (qp.upper > 0).any((-2, -1)))


def augment(
    formulation: Formulation, kernel: Kernel, X: AnyRows, *by_row: Array
) -> tuple[Formulation, Kernel, AnyRows, list[Array]]:
    """The plain problem with the same solution. `by_row` is the weights, then any other vectors."""
    if formulation.is_plain:
        return formulation, kernel, X, list(by_row)
    assert isinstance(formulation, WithCost)
    xp = namespace(formulation, kernel, X, by_row)
    anchors, ridge = int(not formulation.fit_intercept), None
    weight, *others = (xp.pad(values, (0, anchors)) for values in by_row)
    if formulation.is_squared:
        ridge = xp.where(weight > 0, 0.5 / (formulation.C * xp.where(weight > 0, weight, 1)), 0)
    if is_linear(kernel) and ridge is None:  # which keeps the linear kernel's own algorithms
        X = _with_zero_row(X)
    else:
        kernel = Augmented(kernel, X, origin_of(X), ridge)
        X = xp.arange(len(weight), dtype=float)[:, None]
    return _Anchored(formulation) if anchors else formulation, kernel, X, [weight, *others]


def _with_zero_row(X: AnyRows) -> AnyRows:
    xp = namespace(X)
    if not isinstance(X, SparseRows):
        return jax.tree.map(lambda part: xp.pad(part, ((0, 1), (0, 0))), X)
    end = len(X.values)
    values, columns = (xp.pad(part, ((0, 1), (0, 0))) for part in (X.values, X.columns))
    pairs = (X.owner, end), (X.start, end), (X.count, 1)
    owner, start, count = (xp.append(part, np.int32(last)) for part, last in pairs)
    return SparseRows(values, columns, owner, start, count, X.width)


def solve_problems(
    formulations: Sequence[Formulation],
    trainings: Sequence[Training],
    split: Split,
    tol: float,
    options: Options,
    monitor: Monitor,
    earlier: Array | None = None,
    calls: int = 1,
) -> list[list[Solved]]:
    """`problems.solve_problems` for any formulation. Augmented problems share no kernel values."""
    if formulations[0].is_plain:
        return problems.solve_problems(
            formulations, trainings, split, tol, options, monitor, earlier, calls
        )
    kernel, X = trainings[0].solver_input()
    if isinstance(X, SharedRows) or options.mesh is not None:
        raise ValueError("A mesh cannot be used with a squared loss, or without an intercept.")

    def solve_one(formulation: Formulation, training: Training, index: int, start: Array) -> Solved:
        y, weight = split.problem(index, training.y, training.weight)
        rows = np.flatnonzero(weight) if weight.any() else np.arange(1)
        if split.n_classes and np.ptp(y[rows]) == 0:
            # As in `_Anchored`, whose bounds the linear kernel's squared loss does not read.
            formulation = formulation.replace(fit_intercept=True)
        own = X if len(rows) == len(y) else X[rows]
        guess = start[rows, split.column(index, training.y[rows])]
        plain, inner, points, (weight, y, guess) = augment(
            formulation, kernel, own, weight[rows], y[rows], guess
        )
        part = training.replace(
            kernel=inner, X=points, plain_kernel=inner, plain_X=points, y=y, weight=weight
        )
        warm = guess[:, None] if guess.any() else None
        ((solved,),) = problems.solve_problems(
            [plain], [part], _ONE_PROBLEM, tol, options, monitor, warm
        )
        fitted = member(solved.fitted._replace(coef=np.zeros(1)), 0)
        coef = np.zeros(training.n_rows)
        coef[rows] = solved.fitted.coef[: len(rows), 0]
        if is_linear(kernel) and fitted.weights is None:
            fitted = fitted._replace(weights=rmatvec(own, coef[rows]))
        return Solved(fitted._replace(coef=coef), solved.seconds)

    def path(training: Training) -> Iterator[Solved]:
        start = np.zeros((training.n_rows, split.n_columns)) if earlier is None else earlier
        for formulation in formulations:
            coef, rest, seconds = np.zeros(start.shape), [], 0.0
            for index in range(split.n_problems):
                fitted, taken = solve_one(formulation, training, index, start)
                rows = np.flatnonzero(fitted.coef)
                coef[rows, split.column(index, training.y[rows])] = fitted.coef[rows]
                rest.append(fitted._replace(coef=np.zeros(1)))
                seconds += taken
            yield Solved(stack(rest)._replace(coef=coef), seconds)

    return [list(path(training)) for training in trainings]
