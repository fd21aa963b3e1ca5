"""The linear kernel on far more rows than features, solved for a small part of them at a time.

It follows Portnoy and Koenker (1997). A sample gives a first hyperplane. Rows near its margin stay
as they are, and the variables of all others merge, by sign, into two. The optimum of that smaller
QP is feasible for the whole, and is checked against every row.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from jaxsvm.backend.arrays import absolute, pad_rows, pad_zeros, random_keys
from jaxsvm.backend.engine import add_axis, member
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.tiles import origin_of
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Solution, is_final, summarise
from jaxsvm.sparse import Rows
from jaxsvm.status import Status

_ROUNDS = 4  # after as many parts, the whole is the quicker way
_TILE_ENTRIES = 1 << 16  # of the shifted rows, which then stay in cache
_RUN = 64  # terms that are summed in order, with an error of a few last digits

_STOPPED = (Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.INTERRUPTED)


class State(NamedTuple):
    best: Solution | None
    remaining: Iterator[Solution]
    done: bool


def prepare(dataset: Dataset, _: Plan) -> tuple[tuple[Rows, Dataset], None]:
    return (dataset.own_rows()[0], dataset), None


def init(problem: Problem, _: Start) -> State:
    return State(None, _solutions(problem, problem.data[1].monitor), False)


def advance(problem: Problem, state: State, _budget: Scalar, _stage: int | None) -> State:
    """Solve one more part."""
    found = next(state.remaining, None)
    if found is None:
        return state._replace(done=True)
    return State(found, state.remaining, bool(is_final(found)))


def progress(_: Problem, state: State) -> Progress:
    return Progress(state.done, np.inf if state.best is None else state.best.info.kkt_violation)


def finish(problem: Problem, state: State) -> Solution:
    """The best feasible solution. If there is only the sample's, that takes one more part."""
    best, qp = state.best, problem.qp
    if best is not None and not (is_final(best) or _is_within(qp, best.coef)):
        is_worthwhile = best.info.steps and problem.data[1].monitor.reason_to_stop()
        best = (
            next(_solutions(problem, Monitor(progress=False), best), None)
            if is_worthwhile
            else None
        )
    if best is None:
        zero = np.zeros_like(qp.lower)
        best = _judge(problem, zero, zero[0], np.zeros(()), Status.STALLED.value)
        info = best.info.replace(code=np.float64(Status.STALLED), duality_gap=np.float64(np.inf))
        best = best._replace(info=info, weights=np.zeros(problem.data[0].shape[1]))
    # With a weak signal, the optimum of a part can be worse than a constant.
    may_lose = best.info.duality_gap > absolute(best.info.objective)
    return best._replace(needs_fallback=~is_final(best) & (state.done | may_lose))


def _solve_part(problem: Problem, monitor: Monitor, X: np.ndarray, qp: QP) -> Solution:
    from jaxsvm.solver.drivers import Solver, start_at  # which runs this algorithm too

    plan, takes_part = problem.plan.fallback, cast(Array, (qp.lower < qp.upper).any(0))
    assert plan is not None
    dataset = Dataset.placed(problem.data[1].kernel, X, takes_part, plan, None, monitor)
    return member(
        Solver(dataset, plan).solve(*add_axis((qp, problem.goal, start_at(qp, None, False)))), 0
    )


def _judge(problem: Problem, coef: Array, scores: Array, steps: Array, failure: Scalar) -> Solution:
    error_bound = 2.0**-52 * absolute(scores)[None]
    return summarise(
        problem.qp,
        problem.goal,
        coef,
        scores,
        error_bound=error_bound,
        curvature=0.0,
        steps=steps,
        failure=failure,
    )


def _solutions(
    problem: Problem, monitor: Monitor, first: Solution | None = None
) -> Iterator[Solution]:
    """Yield the sample's solution, which oversteps the bounds, and then ever better feasible ones.

    If the sample's solution is given as `first`, it is not yielded again. The sequence ends short
    of convergence if a part is stopped, or if the whole problem must be solved at once. That
    happens when no hyperplane beats a constant, because most rows then lie on the margin.
    """
    X, qp, size = problem.data[0], problem.qp, problem.plan.working_set
    # Coefficients that sum to 0 allow a shift, and then the merged rows lose no digits.
    origin = np.zeros(X.shape[1]) if qp.total.sum() else cast(Array, origin_of(X)).astype(float)

    def tiles() -> Iterator[tuple[slice, np.ndarray]]:
        height = max(1, _TILE_ENTRIES // X.shape[1])
        for start in range(0, len(X), height):
            yield slice(start, start + height), X[start : start + height] - origin

    def solve_and_score(rows: np.ndarray, part: QP) -> tuple[Solution, Array, Array]:
        part = QP._make([*(pad_zeros(values, size) for values in part[:4]), part.total])
        found = _solve_part(problem, monitor, pad_rows(rows, size), part)
        weights = cast(np.ndarray, found.weights)
        return (
            found,
            weights,
            np.concatenate([np.einsum("ij,j->i", T, weights) for _, T in tiles()]),
        )

    rows, part = _sample(qp, size)
    sample = X[rows] - origin
    if first is None:
        found, weights, scores = solve_and_score(sample, part)
        coef, bias = np.zeros_like(qp.linear_term), found.bias - origin @ weights
        coef[:, rows] = found.coef
        # The sample's optimum is not the whole's. But if it has no hard margin, nor has the whole.
        code = found.info.code or np.float64(Status.STALLED)
        scores = scores + origin @ weights
        gap: Array | float = np.float64(np.inf)
        if _is_within(qp, coef):
            gap = _judge(problem, coef, scores, found.info.steps, code).info.duality_gap
        info = found.info.replace(code=code, duality_gap=gap)
        first = found._replace(coef=coef, scores=scores, bias=bias, safe_bias=bias, info=info)
        yield first

    # An error in the hyperplane moves the score of a far row more than that of a near one.
    inverse = np.nan_to_num(1 / np.mean(sample * sample, 0), posinf=0)
    reach = np.sqrt(
        1 + np.concatenate([np.einsum("ij,ij,j->i", T, T, inverse) for _, T in tiles()])
    )

    # `side` is 1 if a variable is expected at its upper bound, and -1 if at its lower one.
    best, steps, slack, takes_part = first, first.info.steps, np.inf, qp.lower < qp.upper
    excess = qp.linear_term - first.scores - qp.spread(first.bias)
    side = np.where(np.isfinite(qp.upper) & ((excess > 0) | np.isinf(qp.lower)), 1, -1)
    for _ in range(_ROUNDS):
        slack = np.minimum(slack, np.where(takes_part, side * excess, np.inf).min(0) / reach)
        rows = _least(slack, size - 2)
        expected = np.where(side > 0, qp.upper, qp.lower)
        expected[:, rows] = 0
        part, shares = _merge(qp, rows, expected)
        if (slack < 0).sum() > len(rows) or not _is_feasible(part):
            break
        merged = _pairwise_sum([_weighted_sums(shares[..., at].sum(1), T) for at, T in tiles()])
        found, weights, scores = solve_and_score(np.vstack([merged, X[rows] - origin]), part)
        if found.info.code in _STOPPED:
            break
        excess = qp.linear_term - scores - qp.spread(found.bias)

        # A merged variable on its bound puts its members exactly on theirs.
        filled = np.nan_to_num(np.asarray(found.coef[:, :2] / (part.lower + part.upper)[:, :2]))
        coef = expected * np.where(expected > 0, filled[:, :1], filled[:, 1:])
        coef[:, rows] = found.coef[:, 2:]
        scores, steps = scores + origin @ weights, steps + found.info.steps
        whole = _judge(problem, coef, scores, steps, found.info.code or Status.STALLED.value)
        if is_final(whole) or not whole.info.duality_gap > best.info.duality_gap:
            best = whole._replace(weights=found.weights, sensitivity=absolute(scores).max())
        yield best


def _weighted_sums(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """weights @ rows, in short runs: the errors of one long sum of equal terms would pile up."""
    whole = len(rows) // _RUN * _RUN
    runs = weights[:, :whole].reshape(len(weights), -1, _RUN).swapaxes(0, 1)
    sums = runs @ rows[:whole].reshape(-1, _RUN, rows.shape[1])
    return _pairwise_sum(sums) + weights[:, whole:] @ rows[whole:]


def _pairwise_sum(terms: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """The sum over the first axis. NumPy sums in pairs only along a contiguous one."""
    return np.ascontiguousarray(np.moveaxis(np.asarray(terms), 0, -1)).sum(-1)


def _least(keys: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argpartition(keys, count)[:count])


def _sample(qp: QP, count: int) -> tuple[np.ndarray, QP]:
    """Rows that stand for all, with their bounds raised to match. A rare class gets up to half.

    A row whose box is wider than all the others together, as an anchor's is, is a class of its own.
    """
    room = (qp.upper - qp.lower)[0]
    kind = np.where(room > room.sum() / 2, 2, qp.upper[0] > 0)
    keys = random_keys(len(room), np.zeros(())) * np.bincount(kind, room > 0)[kind]
    rows = _least(np.where(room > 0, keys, np.inf), count)
    weight = np.where(np.isinf(room), 1, room)
    whole, drawn = np.bincount(kind, weight, 3), np.bincount(kind[rows], weight[rows], 3)
    scale = np.nan_to_num(whole / drawn)[kind[rows]]
    linear_term, lower, upper, group = (values[:, rows] for values in qp[:4])
    return rows, QP(linear_term, scale * lower, scale * upper, group, qp.total)


def _merge(qp: QP, rows: np.ndarray, expected: np.ndarray) -> tuple[QP, np.ndarray]:
    """The QP of two merged variables and then of `rows`, and every variable's share in the two."""
    shares = np.maximum([expected, -expected], 0)
    shares = np.nan_to_num(shares / shares.sum((1, 2), keepdims=True))
    linear_term, group = ((shares * values).sum(2).T for values in (qp.linear_term, qp.group))
    bound = np.where(shares > 0, expected, 0).sum(2).T
    lower, upper = np.minimum(bound, 0), np.maximum(bound, 0)
    pairs = zip((linear_term, lower, upper, group.round()), qp[:4], strict=True)
    return QP._make(
        [*(np.hstack([two, values[:, rows]]) for two, values in pairs), qp.total]
    ), shares


def _is_within(qp: QP, coef: Array) -> bool:
    return bool(((qp.lower <= coef) & (coef <= qp.upper)).all())


def _is_feasible(qp: QP) -> bool:
    return bool(((qp.sums(qp.lower) <= qp.total) & (qp.total <= qp.sums(qp.upper))).all())
