"""The linear kernel on narrow dense rows, by an augmented Lagrangian method (Yan and Li 2020).

Add |coef - centre|² / 2 sigma to the objective. The best coefficients for given weights and biases
are then a clipped gradient step, and Newton's method finds the weights and biases from a system in
the features alone, to which only the free rows contribute. Then the centre moves and sigma grows.

A step takes a tenth of the time of an interior-point step, but ill-conditioning can defeat it.
"""

from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.arrays import absolute, largest
from jaxsvm.backend.engine import choose, cond, namespace, while_loop
from jaxsvm.backend.linalg import marked_gram, matmul, plain_product, solve, squared_lengths
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.tiles import origin_of
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import net, restore_sums
from jaxsvm.solver.result import Solution, summarise
from jaxsvm.status import Status

# At first a typical gradient takes a variable this far across its box. Larger values, or faster
# growth, leave so few rows free that Newton steps become short.
_FIRST_SIGMA, _GROWTH = 0.2, 2.0
_QUICK_GROWTH = 8.0  # after an inner problem that took one step
_ACCURACY = 0.1  # of the tolerance, since a hyperplane magnifies errors at distant rows
_EXACT = 1e-7  # a slope or a step this far below its scale is rounding error
_MOST_STEPS = 120  # ordinary data takes 15 to 70
_CURVATURE = 0.3  # a step may end where the slope has turned up by this share of the first
# At first most rows are free. So many for each feature give a good enough Hessian, and a sample is
# taken only if all would need more multiplications than this.
_SAMPLE_ROWS, _SAMPLE_PRODUCTS = 12, 1 << 28
_BACKTRACKS = 12  # each shortens the step up to tenfold


class Data(NamedTuple):
    """The rows, and a point among them. Subtracting it keeps an offset from costing digits."""

    X: Array
    origin: Array


class Iterate(NamedTuple):
    unknowns: Array  # the weights, then each group's bias
    excess: Array  # each variable's negative gradient less its bias
    centre: Array
    sigma: Scalar
    violation: Scalar  # a bound on that of the last coefficients, if their Newton step was exact
    steps: Array
    done: Array
    tries: Scalar  # steps since the centre moved


class State(NamedTuple):
    """`matrix` has a row for each variable: its features less the origin, then a 1 in its
    group's column.
    """

    matrix: Array
    iterate: Iterate
    work: Scalar


def prepare(dataset: Dataset, _: Plan) -> tuple[Data, None]:
    return dataset.place.run(_with_origin, dataset.own_rows()[0]), None


def _with_origin(X: Array) -> Data:
    origin = cast(Array, origin_of(X)).astype(float)  # dense rows have one
    return Data(X, origin)


def init(problem: Problem, start: Start) -> State:
    xp, qp, (X, origin) = namespace(start), problem.qp, problem.data
    groups = qp.members.reshape(qp.n_groups, -1).T
    X = X if len(qp.lower) == 1 else xp.concatenate([X, X])
    matrix = xp.concatenate([X, groups], 1, dtype=float)
    matrix -= xp.concatenate([origin, xp.zeros(qp.n_groups)])[None]
    X = _shifted(problem, matrix)
    weights = start.warm * (matmul(net(start.coef), X) + qp.total.sum() * origin)
    takes_part, excess = qp.lower < qp.upper, qp.neg_gradient(matmul(X, weights))
    size = xp.maximum(
        absolute(qp.linear_term * takes_part).sum(), takes_part.sum() * (qp.n_groups - 1)
    )
    sigma = _FIRST_SIGMA * (qp.upper - qp.lower).sum() / xp.where(size > 0, size, takes_part.sum())
    unknowns, zero = xp.concatenate([weights, xp.zeros(qp.n_groups)]), xp.zeros(())[()]
    done = ~(sigma < np.inf) | ~(problem.goal.max_steps > 0)  # a hard margin is for the fallback
    centre = start.warm * start.coef.ravel()
    return State(
        matrix,
        Iterate(unknowns, excess.ravel(), centre, sigma, zero + np.inf, zero, done, zero),
        zero,
    )


def _shifted(problem: Problem, matrix: Array) -> Array:
    rows, features = problem.data.X.shape
    return matrix[:rows, :features]


def advance(problem: Problem, state: State, budget: Scalar, _stage: int | None) -> State:
    xp, qp, goal, matrix = namespace(state.matrix), problem.qp, problem.goal, state.matrix
    lower, upper, origin = qp.lower.ravel(), qp.upper.ravel(), problem.data.origin
    penalty = xp.concatenate([xp.ones(len(origin)), xp.zeros(qp.n_groups)])
    constant = xp.concatenate([-qp.total.sum() * origin, qp.total])
    # The ridge lets a bias move when its group has no free variable.
    identity, ridge = xp.diag(penalty), xp.diag(1e-9 * (1 - penalty))
    limit, zero = xp.minimum(goal.max_steps, _MOST_STEPS), 0 * state.work
    tol = goal.inner_tol * (1e-3 if problem.plan.accuracy < 1 else _ACCURACY)
    one, dot = zero + 1, plain_product(matrix)
    enough = max(_SAMPLE_ROWS * len(penalty), _SAMPLE_PRODUCTS // len(penalty) ** 2)
    last = xp.minimum(state.iterate.steps + budget, limit)

    def step(old: Iterate) -> Iterate:
        unclipped = old.centre + old.sigma * old.excess
        coef = xp.minimum(xp.maximum(unclipped, lower), upper)
        regular = penalty * old.unknowns + constant
        downhill = dot(coef, matrix) - regular
        hessian = marked_gram(matrix, coef == unclipped, enough) + (identity / old.sigma + ridge)
        direction = solve(hessian, downhill)  # times sigma
        change, fall = dot(matrix, direction), dot(downhill, direction)
        first_slope, curvature = (
            dot(regular, direction),
            dot(penalty * direction, direction) / old.sigma,
        )

        def trial(length: Scalar, count: Scalar) -> tuple[Scalar, Array, Array, Scalar]:
            coef = xp.minimum(xp.maximum(unclipped - length * change, lower), upper)
            return length, first_slope + length * curvature - dot(coef, change), coef, count

        def shorten(last: tuple) -> tuple:
            return trial(last[0] * (0.1 + 0.9 * fall / (fall + last[1])), last[3] + 1)

        def overshoots(last: tuple) -> Scalar:
            return (last[1] > _CURVATURE * fall) & (last[3] < _BACKTRACKS)

        length, slope, new, backtracks = while_loop(overshoots, shorten, trial(one, zero))
        ratio = length / old.sigma
        unknowns, excess = old.unknowns + ratio * direction, old.excess - ratio * change
        after = Iterate(
            unknowns,
            excess,
            old.centre,
            old.sigma,
            old.violation,
            old.steps + 1,
            old.done,
            old.tries + 1,
        )

        def after_whole_step() -> Iterate:
            """If it ended on the piece where it began, it has solved the inner problem."""
            violation, error = (
                2 * largest(absolute(v))[0] / old.sigma for v in (new - old.centre, change)
            )
            is_exact = (absolute(slope) <= _EXACT * fall) | (error <= _EXACT * goal.inner_tol)
            solved = is_exact & (violation <= tol * goal.unit(unknowns[len(origin) :]))
            # An inner problem need only be solved to about the size of its own move.
            moves_on = ~solved & (is_exact | (error < 1.5 * violation))
            growth = choose(old.tries == 0, _QUICK_GROWTH, _GROWTH)
            kept = old.centre, old.sigma, after.tries
            centre, sigma, tries = choose(moves_on, (new, growth * old.sigma, zero), kept)
            return Iterate(
                unknowns,
                excess,
                centre,
                sigma,
                violation,
                after.steps,
                solved | ~(violation < np.inf),
                tries,
            )

        return cond(backtracks == 0, after_whole_step, lambda: after)

    after = while_loop(lambda iterate: ~iterate.done & (iterate.steps < last), step, state.iterate)
    after = after._replace(done=after.done | (after.steps >= limit))
    return State(matrix, after, after.steps - state.iterate.steps)


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.iterate.done, state.iterate.violation, state.work)


def finish(problem: Problem, state: State) -> Solution:
    """The weights are the sum Xᵀc, so the verdict holds for the model whatever the iterate was."""
    xp, qp, last = namespace(state.matrix), problem.qp, state.iterate
    X, origin = _shifted(problem, state.matrix), problem.data.origin
    coef = (last.centre + last.sigma * last.excess).reshape(qp.lower.shape)
    coef = xp.minimum(xp.maximum(xp.where(xp.isfinite(coef), coef, 0), qp.lower), qp.upper)
    coef = restore_sums(qp, coef)
    weights = matmul(net(coef), X) + qp.total.sum() * origin
    scores = matmul(X, weights) + matmul(origin, weights)
    sizes = xp.sqrt(squared_lengths(X).max() * squared_lengths(weights))
    solution = summarise(
        qp,
        problem.goal,
        coef,
        scores,
        error_bound=2.0**-52 * (sizes + matmul(abs(origin), abs(weights))),
        curvature=0.0,
        steps=last.steps,
        failure=xp.where(
            last.steps >= problem.goal.max_steps, Status.ITERATION_LIMIT.value, Status.STALLED.value
        ),
    )
    info = solution.info
    short = (info.code != 0) | (info.kkt_violation > problem.goal.inner_tol)
    return solution._replace(
        weights=weights, sensitivity=absolute(scores).max(), needs_fallback=short
    )
