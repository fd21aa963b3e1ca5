"""The linear kernel on wide sparse rows, by projected gradient steps (Dai and Fletcher 2006).

Such rows, as of text, are nearly orthogonal apart from their mean. With that one direction treated
exactly, the dual problem is well conditioned, and a step costs only two sparse products. The step
lengths are Barzilai and Borwein's, mixed as by Bonettini, Zanella and Zanni (2009).

This algorithm is for NumPy alone.
"""

from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.row_blocks import RowBlocks
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.precomputed import Augmented
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP, SUM_ROUNDING, biases, net, restore_sums, violations
from jaxsvm.solver.result import Solution, summarise
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.status import Status

_EPOCH_STEPS, _EPOCH_SHRINK = 60, 0.1  # the most steps, and the share of the violation to leave
_MARGIN = 0.3  # of the violation: a bound that holds by more is set aside for the epoch
_WORTH_COPYING = 0.8  # the share of active rows below which a copy of them saves time
_PATIENCE = 150  # steps that may fail to halve the violation, and cost little beside the fallback
_HINGE_ACCURACY = 0.1  # of the tolerance, since that loss adds up the errors on the margin
_ROOT_STEPS = 100  # a projection usually takes three


class Data(NamedTuple):
    """The rows, their squared lengths, and what a squared loss adds to K's diagonal."""

    rows: RowBlocks
    squares: np.ndarray
    ridge: np.ndarray


class Metric(NamedTuple):
    """A model of K: a diagonal, of which `scale` is the inverse, plus `heavy` times its transpose.

    With an intercept, `heavy` is 1 and infinitely stiff, so that a step keeps each group's sum.
    """

    scale: np.ndarray
    heavy: np.ndarray
    has_intercept: bool


class State(NamedTuple):
    metric: Metric
    coef: Array
    weights: Array
    scores: Array
    bias: Array
    violation: float
    length: float  # of the next step
    steps: int
    best: tuple[float, int]  # the violation when it last halved, and the steps until then


def prepare(dataset: Dataset, _: Plan) -> tuple[Data, None]:
    from scipy.sparse import csr_array  # slow to import

    kernel, X = dataset.kernel, dataset.own_rows()[0]
    count, ridge = len(X), np.zeros(len(X))
    if isinstance(kernel, Augmented):
        X, ridge = cast(Rows, kernel.X), np.asarray(kernel.ridge)
    rows = RowBlocks.of(X.csr if isinstance(X, SparseRows) else csr_array(X), count)
    return Data(rows, rows.squared_lengths(), ridge), None


def init(problem: Problem, start: Start) -> State:
    data, qp = problem.data, problem.qp
    heavy, diagonal = np.ones(len(data.ridge)), data.squares + data.ridge
    if has_anchor := _has_anchor(data, qp):
        mean = data.rows.combine(heavy)
        heavy = data.rows.times(mean / (np.linalg.norm(mean) or 1))
        diagonal = diagonal - heavy**2
    # An empty row has no curvature of its own.
    scale = 1 / np.maximum(diagonal, 0.01 * np.median(diagonal) or diagonal.max() or 1)
    metric = Metric(scale, heavy, not has_anchor)
    return State(metric, *_point(problem, start.coef), 1.0, 0, (np.inf, 0))


def _has_anchor(data: Data, qp: QP) -> bool:
    """Whether the last row's variable takes up any sum, as `fit/augmented.py` describes."""
    others = (qp.upper - qp.lower)[:, :-1].sum()
    is_origin = data.squares[-1] == data.ridge[-1] == qp.linear_term[0, -1] == 0
    room = min(qp.upper[0, -1], -qp.lower[0, -1])
    return bool(is_origin and room > others and not qp.total.any())


def _point(problem: Problem, coef: Array) -> tuple[Array, Array, Array, Array, float]:
    data, qp, c = problem.data, problem.qp, net(coef)
    weights = data.rows.combine(c)
    scores = data.rows.times(weights) + data.ridge * c
    bias, violation = biases(qp, coef, qp.neg_gradient(scores))
    return coef, weights, scores, bias, float(violation)


def _tolerance(problem: Problem, state: State) -> float:
    accuracy = 1 if problem.data.ridge.any() else _HINGE_ACCURACY
    return float(accuracy * problem.goal.inner_tol * problem.goal.unit(state.bias))


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """An epoch: steps on the rows that may move, and then all the scores afresh."""
    data, qp, metric, coef = problem.data, problem.qp, state.metric, np.array(state.coef)
    neg_gradient, bias = qp.neg_gradient(state.scores), state.bias * metric.has_intercept
    margins = violations(qp, coef, neg_gradient - qp.spread(bias))
    active = np.asarray((margins > -_MARGIN * state.violation).any(0))
    own = np.flatnonzero(active) if active.mean() < _WORTH_COPYING else np.arange(len(active))
    rows = data.rows if len(own) == len(active) else data.rows.take(own)
    block = QP._make([*(np.take(part, own, 1) for part in qp[:4]), qp.total])
    if not metric.has_intercept:  # the anchor waits until the end
        np.asarray(block.lower)[:, -1] = np.asarray(block.upper)[:, -1] = coef[:, -1]

    coef[:, own], length, steps = _descend(
        Data(rows, data.squares[own], data.ridge[own]),
        Metric(metric.scale[own], metric.heavy[own], metric.has_intercept),
        block,
        (coef[:, own], neg_gradient[:, own], bias),
        state.length,
        goal=max(_EPOCH_SHRINK * state.violation, 0.9 * _tolerance(problem, state)),
        max_steps=int(min(_EPOCH_STEPS, problem.goal.max_steps - state.steps)),
    )
    if not metric.has_intercept:
        coef[0, -1] -= coef.sum()
    point, steps = _point(problem, restore_sums(qp, coef)), state.steps + steps
    best = (point[-1], steps) if point[-1] < state.best[0] / 2 else state.best
    return State(metric, *point, length, steps, best)


def _descend(
    data: Data,
    metric: Metric,
    qp: QP,
    start: tuple[Array, Array, Array],
    length: float,
    goal: float,
    max_steps: int,
) -> tuple[Array, float, int]:
    """The coefficients, the next step's length, and the number of steps, which is at least 1."""
    (coef, neg_gradient, bias), (scale, heavy, has_intercept) = start, metric
    short_lengths, threshold, steps = [], 0.5, 0
    while steps < max_steps:
        steps += 1
        new, bias = _project(qp, metric, coef, neg_gradient, length, bias * has_intercept)
        change = new - coef
        c = net(change)
        added = data.rows.times(data.rows.combine(c)) + data.ridge * c
        slope, curvature = (change * neg_gradient).sum(), (c * added).sum()
        if not slope > 0:  # at the optimum, to within rounding
            break
        part = slope / curvature if curvature > 2 * slope else 1  # the objective must not rise
        coef, neg_gradient = new if part == 1 else coef + part * change, neg_gradient - part * added

        # The lengths measure the curvature that the metric's heavy part leaves.
        curvature -= 0 if has_intercept else (heavy * c).sum() ** 2
        weight = qp.free(coef) * scale
        along = qp.sums(weight * heavy * added) / (qp.sums(weight * heavy**2) + 1e-300)
        response = (weight * (added - qp.spread(along) * heavy) ** 2).sum()
        if curvature > 0 and response > 0:
            length = (change**2 / scale).sum() / curvature
            short_lengths.append(curvature / response)
            is_short = short_lengths[-1] < threshold * length
            length = min(short_lengths[-3:]) if is_short else length
            threshold *= 0.9 if is_short else 1.1
        if 2 * violations(qp, coef, neg_gradient - qp.spread(bias * has_intercept)).max() <= goal:
            break
    return coef, length, steps


def _project(
    qp: QP, metric: Metric, coef: Array, neg_gradient: Array, length: float, bias: Array
) -> tuple[Array, Array]:
    """Minimise the metric's model within the bounds, by Newton's method on each group's bias."""
    scale, heavy, has_intercept = metric
    target, shift = coef + length * scale * neg_gradient, length * scale * heavy
    low, high, softness = np.full(len(bias), -np.inf), np.full(len(bias), np.inf), 1 - has_intercept
    rounding = SUM_ROUNDING * qp.sums(np.abs(heavy * target))
    for turn in range(_ROOT_STEPS):
        unclipped = target - qp.spread(bias) * shift
        new = np.minimum(np.maximum(unclipped, qp.lower), qp.upper)
        excess = qp.sums(heavy * (new - coef)) - softness * bias
        if not (is_off := np.abs(excess) > rounding).any():
            break
        low, high = np.where(excess > 0, bias, low), np.where(excess < 0, bias, high)
        slope = qp.sums((new == unclipped) * (heavy * shift)) + softness
        # With no free variable, the search goes on in ever longer strides.
        trial = bias + excess / np.where(slope > 0, slope, (heavy * shift).sum() / 4**turn)
        trial = np.where((low < trial) & (trial < high), trial, (low + high) / 2)
        bias = np.where(is_off & np.isfinite(trial), trial, bias)
    return new, bias


def progress(problem: Problem, state: State) -> Progress:
    goes_on = _tolerance(problem, state) < state.violation < np.inf
    limit = min(problem.goal.max_steps, state.best[1] + _PATIENCE)
    return Progress(not goes_on or state.steps >= limit, state.violation)


def finish(problem: Problem, state: State) -> Solution:
    goal, has_steps = problem.goal, state.steps < problem.goal.max_steps
    solution = summarise(
        problem.qp,
        goal,
        state.coef,
        state.scores,
        error_bound=2.0**-52 * np.sqrt(problem.data.squares * (state.weights**2).sum()),
        curvature=0.0,
        steps=np.asarray(state.steps),
        failure=Status.STALLED.value if has_steps else Status.ITERATION_LIMIT.value,
    )
    short = (solution.info.code != 0) | (state.violation > goal.inner_tol * goal.unit(state.bias))
    return solution._replace(
        weights=state.weights,
        sensitivity=np.abs(state.scores).max(),
        needs_fallback=short & has_steps & progress(problem, state).done,
    )
