"""The linear kernel by an augmented Lagrangian method (Yan and Li 2020).

Add |coef - centre|² / 2 sigma to the objective. The best coefficients for given weights and biases
are then a clipped gradient step, and Newton's method finds the weights and biases from a system in
the features alone, to which only the free rows contribute. Then the centre moves and sigma grows.

A step takes a tenth of the time of an interior-point step, but ill-conditioning can stall it.

A squared loss has such a term already, with its centre at 0, so one inner problem solves it. Wide
and sparse rows solve their Newton systems by conjugate gradients, in NumPy alone.
"""

from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.arrays import absolute, largest
from jaxsvm.backend.engine import choose, cond, namespace, while_loop
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.precomputed import Augmented
from jaxsvm.kernels.tiles import origin_of
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.interior.columns import as_given
from jaxsvm.solver.newton_systems import NewtonSystem, design_matrix, largest_sum, product_with
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import SUM_ROUNDING, biases, net, restore_sums
from jaxsvm.solver.result import Solution, summarise
from jaxsvm.sparse import Rows
from jaxsvm.status import Status
from jaxsvm.validation import Matrix

# At first a typical gradient takes a variable this far across its box. Larger values, or faster
# growth, leave so few rows free that Newton steps become short.
_FIRST_SIGMA, _GROWTH = 0.2, 2.0
_WARM_SIGMA = 2.0
_QUICK_GROWTH = 8.0  # after an inner problem that took one step
_ACCURACY = 0.1  # of the tolerance, since a hyperplane magnifies errors at distant rows
_EXACT = 1e-7  # a slope or a step this far below its scale is rounding error
_MOST_STEPS = 120  # ordinary data takes 15 to 70
_CURVATURE = 0.3  # a step may end where the slope has turned up by this share of the first
_NEARLY = 20  # an inexact step that moves a score by more tolerances than this is not the last
_BACKTRACKS = 12  # each shortens the step up to tenfold
_REFINEMENTS = 3  # each gains several digits, if its system is solved exactly


class Data(NamedTuple):
    """The rows, and a point among them. Subtracting it keeps an offset from costing digits."""

    X: Rows
    origin: Array
    ridge: Array | None = None  # what a squared loss adds to K's diagonal; 0 for an anchor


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
    """The `design_matrix`, the iterate, and the steps of the last call to `advance`.

    A squared loss updates its Hessian from step to step. Its `system` outlives each call, so that
    the rounding errors do not depend on where the driver pauses.
    """

    matrix: Matrix
    iterate: Iterate
    work: Scalar
    system: NewtonSystem | None = None


def prepare(dataset: Dataset, _: Plan) -> tuple[Data, None]:
    if isinstance(kernel := dataset.kernel, Augmented):
        assert kernel.ridge is not None
        data = _with_origin(cast(Rows, kernel.X))._replace(ridge=kernel.ridge)
        return data._replace(origin=data.origin * (not _has_anchor(data))), None
    return dataset.place.run(_with_origin, dataset.own_rows()[0]), None


def _with_origin(X: Rows) -> Data:
    origin = origin_of(X)
    return Data(X, np.zeros(X.shape[1]) if origin is None else origin.astype(float))


def _has_anchor(data: Data) -> bool:
    """Whether a squared loss has no intercept. `fit/augmented.py` describes the anchor.

    That variable has no ridge, so it is left out here, with the bias that it would hold at 0.
    """
    return data.ridge is not None and len(data.ridge) > len(data.X)


def _variables(problem: Problem, values: Array) -> Array:
    """One value for each row of the matrix: the sides end to end, without a left-out anchor."""
    return values[:, : len(problem.data.X)].ravel()


def init(problem: Problem, start: Start) -> State:
    xp, qp, data = namespace(start), problem.qp, problem.data
    groups = xp.stack([_variables(problem, own) for own in qp.members], 1)
    groups = groups[:, :0] if _has_anchor(data) else groups
    matrix = design_matrix(data.X, data.origin, groups)
    dot, centre = product_with(matrix), start.warm * _variables(problem, start.coef)
    weights = dot(centre, matrix)[: len(data.origin)] + start.warm * qp.total.sum() * data.origin
    unknowns, zero = xp.pad(weights, (0, groups.shape[1])), xp.zeros(())[()]
    takes_part = qp.lower < qp.upper
    excess = _variables(problem, qp.linear_term) - dot(matrix, unknowns)
    if data.ridge is None:  # a warm start has its bias, and needs no gentle first steps
        bias = start.warm * biases(qp, start.coef, excess.reshape(qp.lower.shape))[0]
        unknowns, excess = xp.concatenate([weights, bias]), excess - matmul(groups * 1.0, bias)
    size = xp.maximum(
        absolute(qp.linear_term * takes_part).sum(), takes_part.sum() * (qp.n_groups - 1)
    )
    # The first sigma leaves out the widest box, which may be an anchor's.
    boxes = qp.upper - qp.lower
    width = xp.where(boxes.max() > boxes.sum() / 1.3, boxes.sum() - boxes.max(), boxes.sum())
    sigma = (
        xp.where(start.warm, _WARM_SIGMA, _FIRST_SIGMA)
        * width
        / xp.where(size > 0, size, takes_part.sum())
    )
    if data.ridge is not None:
        centre, sigma = 0 * centre, zero + 1
    done = ~(sigma < np.inf) | ~(problem.goal.max_steps > 0)  # a hard margin is for the fallback
    first = Iterate(unknowns, excess, centre, sigma, zero + np.inf, zero, done, zero)
    return State(matrix, first, zero)


def _gain(problem: Problem) -> Array | None:
    """For a squared loss, each variable's coefficient for a unit of its excess."""
    if (ridge := problem.data.ridge) is None:
        return None
    return 1 / _variables(problem, np.broadcast_to(ridge + (ridge == 0), problem.qp.lower.shape))


def _diagonals(problem: Problem, matrix: Matrix) -> tuple[Array, Array]:
    """A penalty of 1 on each weight, and a damping that lets a bias move with no free variable."""
    origin, gain = problem.data.origin, _gain(problem)
    penalty = 1.0 * (namespace(problem.qp).arange(matrix.shape[1]) < len(origin))
    return penalty, 1e-9 * (1 - penalty) * (1 if gain is None else gain.min())


def advance(problem: Problem, state: State, budget: Scalar, _stage: int | None) -> State:
    """Take Newton steps, each with a line search, and move the centre when it is due."""
    xp, qp, goal, matrix = namespace(state.iterate), problem.qp, problem.goal, state.matrix
    lower, upper, origin = (
        _variables(problem, qp.lower),
        _variables(problem, qp.upper),
        problem.data.origin,
    )
    gain = _gain(problem)
    penalty, damping = _diagonals(problem, matrix)
    constant = xp.concatenate([-qp.total.sum() * origin, qp.total])[: len(penalty)]
    most_steps = _MOST_STEPS * (1 if gain is None else 10)  # a squared loss may have no fallback
    limit, zero = xp.minimum(goal.max_steps, most_steps), 0 * state.work
    usual = 0.5 if problem.plan.is_iterative else _ACCURACY  # inexact steps gain digits slowly
    tol = goal.inner_tol * (1e-3 if problem.plan.accuracy < 1 else usual)
    one, dot = zero + 1, product_with(matrix)
    system = state.system or NewtonSystem(matrix, gain, problem.plan.is_iterative)
    last = xp.minimum(state.iterate.steps + budget, limit)

    def score_error(coef: Array, unknowns: Array) -> Array:
        """Twice the largest difference between these coefficients' scores and the iterate's."""
        return 2 * absolute(dot(matrix, dot(coef, matrix) - (penalty * unknowns + constant))).max()

    def step(old: Iterate) -> Iterate:
        unclipped = old.centre + old.sigma * old.excess if gain is None else gain * old.excess
        coef = xp.minimum(xp.maximum(unclipped, lower), upper)
        regular = penalty * old.unknowns + constant
        neg_gradient = dot(coef, matrix) - regular
        # The system is divided by sigma, so `direction` is sigma times the Newton step.
        direction = system.solve(coef == unclipped, penalty / old.sigma + damping, neg_gradient)
        change, fall = dot(matrix, direction), dot(neg_gradient, direction)
        shift = change if gain is None else gain * change
        first_slope, curvature = (
            dot(regular, direction),
            dot(penalty * direction, direction) / old.sigma,
        )

        def trial(length: Scalar, count: Scalar) -> tuple[Scalar, Array, Array, Scalar]:
            coef = xp.minimum(xp.maximum(unclipped - length * shift, lower), upper)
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
            """A whole step that leaves the free set as it was has solved the inner problem."""
            violation, error = (
                2 * largest(absolute(v))[0] / old.sigma for v in (new - old.centre, change)
            )
            is_exact = (absolute(slope) <= _EXACT * fall) | (error <= _EXACT * goal.inner_tol)
            violation = violation if gain is None else zero
            if problem.plan.is_iterative:  # an inexact step proves nothing, so check the scores
                is_exact = error <= _NEARLY * tol and score_error(new, unknowns) <= tol
            solved = is_exact & (violation <= tol * goal.unit(unknowns[len(origin) :]))
            # An inner problem need only be solved to about the size of its own move.
            moves_on = ~solved & (is_exact | (error < 1.5 * violation)) & (gain is None)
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
    return State(matrix, after, after.steps - state.iterate.steps, None if gain is None else system)


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.iterate.done, state.iterate.violation, state.work)


def finish(problem: Problem, state: State) -> Solution:
    """Judge the coefficients that the iterate implies."""
    xp, qp, last, gain = namespace(state.iterate), problem.qp, state.iterate, _gain(problem)
    anchors = int(_has_anchor(problem.data))
    coef = last.centre + last.sigma * last.excess if gain is None else gain * last.excess
    coef = xp.pad(coef.reshape(-1, len(problem.data.X)), ((0, 0), (0, anchors)))
    coef = xp.minimum(xp.maximum(xp.where(xp.isfinite(coef), coef, 0), qp.lower), qp.upper)
    if anchors:
        coef[0, -1] = -coef.sum()
    solution = _judge(problem, state, restore_sums(qp, coef), last.unknowns)
    if state.system is None or not last.done or solution.info.code != Status.STALLED.value:
        return solution
    refined = _judge(problem, state, *_refined(problem, state, np.array(solution.coef)))
    # An inexact solve can spoil the coefficients' sum, which the verdict takes for granted.
    keeps_sum = anchors or abs(refined.coef.sum()) <= SUM_ROUNDING * absolute(refined.coef).sum()
    return refined if keeps_sum and refined.info.code == 0 else solution


def _refined(problem: Problem, state: State, coef: np.ndarray) -> tuple[Array, Array]:
    """The coefficients and unknowns of a squared loss, after iterative refinement.

    A tiny coefficient inherits the rounding error of a whole score, which a large entry magnifies
    in Xᵀc. Newton steps that change the coefficients themselves restore its digits.
    """
    matrix, unknowns, gain = state.matrix, state.iterate.unknowns, _gain(problem)
    assert state.system is not None and gain is not None
    dot, free = product_with(matrix), _variables(problem, problem.qp.free(coef))
    penalty, damping = _diagonals(problem, matrix)
    for _ in range(_REFINEMENTS):
        mismatch = dot(_variables(problem, coef), matrix) - penalty * unknowns
        direction = state.system.solve(free, penalty + damping, mismatch)
        change = (free * gain * dot(matrix, direction)).reshape(len(coef), -1)
        coef[:, : len(problem.data.X)] -= change
        unknowns = unknowns + direction
    return np.clip(coef, problem.qp.lower, problem.qp.upper), unknowns


def _judge(problem: Problem, state: State, coef: Array, unknowns: Array) -> Solution:
    """Judge the weights that the model will have: the sum Xᵀc, to within its rounding error."""
    xp, qp, data, last = namespace(state.iterate), problem.qp, problem.data, state.iterate
    matrix, origin, dot = state.matrix, data.origin, product_with(state.matrix)
    rows, anchors = len(data.X), int(_has_anchor(data))
    # Two sides of a row can nearly cancel, so their sum goes first.
    c = xp.pad(net(coef)[:rows], (0, matrix.shape[0] - rows))
    weights = dot(c, matrix)[: len(origin)] + qp.total.sum() * origin
    if data.ridge is not None:
        # A large column makes that sum cancel, and the iterate's weights are then more accurate.
        # They may differ from it by half of the rounding error that `Model.weights` accepts.
        own = unknowns[: len(origin)]
        rounding = 4 * SUM_ROUNDING * as_given(data.X).absolute_rmatvec(c[:rows])
        weights = np.where(abs(weights - own) <= rounding, own, weights)
    scores = dot(matrix, xp.pad(weights, (0, matrix.shape[1] - len(origin))))[:rows] + matmul(
        origin, weights
    )
    scores = xp.pad(scores, (0, anchors)) + (0 if data.ridge is None else data.ridge * net(coef))
    sizes = largest_sum(matrix, weights)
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
    if data.ridge is not None:  # whose fallback is too costly for anything but a stall
        short = last.done & (info.code == Status.STALLED.value)
    return solution._replace(
        weights=weights, sensitivity=absolute(scores).max(), needs_fallback=short
    )
