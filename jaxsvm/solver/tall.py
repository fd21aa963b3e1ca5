"""The linear kernel on far more rows than features, solved for a small part of them at a time.

It follows Portnoy and Koenker (1997). A sample gives a rough hyperplane. Rows near its margin stay
as they are, and the variables of all others merge, by sign, into two. The optimum of that smaller
QP is feasible for the whole, and is checked against every row.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsvm.arrays import bucket, lots, pad_rows, pad_zeros
from jaxsvm.solver.interior import MAX_ITERATIONS
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal, Solution, summarise
from jaxsvm.status import Status
from jaxsvm.tiles import origin_of

_LEAST_ROWS, _ROUNDS = 50_000, 4
_TILE_ENTRIES = 1 << 16
_RUN = 64  # terms that are summed in order, with an error of a few last digits

SolvePart = Callable[[np.ndarray, QP], Solution]


def suits(rows: int, features: int, goal: Goal) -> bool:
    """Whether the parts would take less time than the whole, and cannot run out of steps."""
    is_tall = rows >= max(_LEAST_ROWS, 3 * _part_size(rows, features))
    return is_tall and goal.max_steps >= (1 + _ROUNDS) * MAX_ITERATIONS


def _part_size(rows: int, features: int) -> int:
    """A sample of this size leaves about as many rows in doubt."""
    return bucket(int((rows * features) ** (2 / 3)))


def is_final(solution: Solution) -> bool:
    return solution.info.code in (Status.CONVERGED, Status.NOT_SEPARABLE)


def solutions(
    X: np.ndarray, qp: QP, goal: Goal, solve_part: SolvePart, rough: Solution | None = None
) -> Iterator[Solution]:
    """The sample's solution, which oversteps the bounds, and then ever better feasible ones.

    Given the first as `rough`, they start after it. They end without a final one if a part is
    stopped, or if only the whole will do, as when no hyperplane beats a constant, and so most rows
    lie on the margin.
    """
    size = _part_size(*X.shape)
    # Coefficients that sum to 0 allow a shift, and then the merged rows lose no digits.
    origin = np.zeros(X.shape[1]) if qp.total.sum() else origin_of(X).astype(float)

    def tiles() -> Iterator[tuple[slice, np.ndarray]]:
        height = max(1, _TILE_ENTRIES // X.shape[1])
        for start in range(0, len(X), height):
            yield slice(start, start + height), X[start : start + height] - origin

    def solve_and_score(rows: np.ndarray, part: QP) -> tuple[Solution, np.ndarray]:
        part = QP._make([*(pad_zeros(values, size) for values in part[:4]), part.total])
        found = solve_part(pad_rows(rows, size), part)
        return found, np.concatenate([np.einsum("ij,j->i", T, found.weights) for _, T in tiles()])

    def judge(coef: Any, scores: Any, steps: Array, failure: ArrayLike) -> Solution:
        doubt = 2.0**-52 * abs(scores)[None]
        return summarise(
            qp, goal, coef, scores, doubt=doubt, curvature=0.0, steps=steps, failure=failure
        )

    rows, part = _sample(qp, size)
    sample = X[rows] - origin
    if rough is None:
        found, scores = solve_and_score(sample, part)
        coef, offset = np.zeros_like(qp.target), found.offset - origin @ found.weights
        coef[:, rows] = found.coef
        # The sample's optimum is not the whole's. But if it has no hard margin, nor has the whole.
        code = found.info.code or np.float64(Status.STALLED)
        scores, gap = scores + origin @ found.weights, np.float64(np.inf)
        if _is_within(qp, coef):
            gap = judge(coef, scores, found.info.steps, code).info.duality_gap
        info = found.info.replace(code=code, duality_gap=gap)
        rough = found._replace(
            coef=coef, scores=scores, offset=offset, safe_offset=offset, info=info
        )
        yield rough

    # An error in the hyperplane moves the score of a far row more than that of a near one.
    inverse = np.nan_to_num(1 / np.mean(sample * sample, 0), posinf=0)
    reach = np.sqrt(
        1 + np.concatenate([np.einsum("ij,ij,j->i", T, T, inverse) for _, T in tiles()])
    )

    # Each variable has one bound at 0. `side` is 1 if it is expected at the other, or else -1.
    far, steps, slack = qp.lower + qp.upper, rough.info.steps, np.inf
    pull, best = np.sign(far) * (qp.target - rough.scores - qp.spread(rough.offset)), rough
    side = np.where((pull > 0) & np.isfinite(far), 1, -1)
    for _ in range(_ROUNDS):
        slack = np.minimum(slack, np.where(far == 0, np.inf, side * pull).min(0) / reach)
        rows = _least(slack, size - 2)
        expected = np.where(side > 0, far, 0)
        expected[:, rows] = 0
        part, shares = _merge(qp, rows, expected)
        if (slack < 0).sum() > len(rows) or not _is_feasible(part):
            break
        merged = _pairwise_sum([_weighted_sums(shares[..., at].sum(1), T) for at, T in tiles()])
        found, scores = solve_and_score(np.vstack([merged, X[rows] - origin]), part)
        if found.info.code == Status.ITERATION_LIMIT:
            break
        pull = np.sign(far) * (qp.target - scores - qp.spread(found.offset))

        # A merged variable on its bound puts its members exactly on theirs.
        filled = np.nan_to_num(found.coef[:, :2] / (part.lower + part.upper)[:, :2])
        coef = expected * np.where(expected > 0, filled[:, :1], filled[:, 1:])
        coef[:, rows] = found.coef[:, 2:]
        scores, steps = scores + origin @ found.weights, steps + found.info.steps
        whole = judge(coef, scores, steps, found.info.code or Status.STALLED.value)
        best = better(best, whole._replace(weights=found.weights, fragility=abs(scores).max()))
        yield best


def better(earlier: Solution, later: Solution) -> Solution:
    """The later solution, unless it is not final and has the greater duality gap."""
    worse = later.info.duality_gap > earlier.info.duality_gap
    return earlier if worse and not is_final(later) else later


def may_lose_to_a_constant(solution: Solution) -> bool:
    """With a weak signal, the optimum of a part can be far from that of the whole."""
    return solution.info.steps > 0 and solution.info.duality_gap > abs(solution.info.objective)


def within_bounds(
    X: np.ndarray, qp: QP, goal: Goal, last: Solution, solve_part: SolvePart
) -> Solution | None:
    """The answer of a stopped fit, or None. If `last` is the sample's, it takes one more part."""
    if _is_within(qp, last.coef):
        return last
    return next(solutions(X, qp, goal, solve_part, last), None) if last.info.steps else None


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
    """Rows that stand for all, with their bounds raised to match. A rare class gets up to half."""
    room, kind = (qp.upper - qp.lower)[0], 1 * (qp.upper[0] > 0)
    keys = lots(len(room), np.zeros(())) * np.bincount(kind, room > 0)[kind]
    rows = _least(np.where(room > 0, keys, np.inf), count)
    weight = np.where(np.isinf(room), 1, room)
    whole, drawn = np.bincount(kind, weight, 2), np.bincount(kind[rows], weight[rows], 2)
    scale = np.nan_to_num(whole / drawn)[kind[rows]]
    target, lower, upper, group = (values[:, rows] for values in qp[:4])
    return rows, QP(target, scale * lower, scale * upper, group, qp.total)


def _merge(qp: QP, rows: np.ndarray, expected: np.ndarray) -> tuple[QP, np.ndarray]:
    """The QP of two merged variables and then of `rows`, and every variable's share in the two."""
    shares = np.maximum([expected, -expected], 0)
    shares = np.nan_to_num(shares / shares.sum((1, 2), keepdims=True))
    target, group = ((shares * values).sum(2).T for values in (qp.target, qp.group))
    lower, upper = (np.where(shares > 0, bound, 0).sum(2).T for bound in (qp.lower, qp.upper))
    pairs = zip((target, lower, upper, group.round()), qp[:4], strict=True)
    return QP._make(
        [*(np.hstack([two, values[:, rows]]) for two, values in pairs), qp.total]
    ), shares


def _is_within(qp: QP, coef: np.ndarray) -> bool:
    return bool(((qp.lower <= coef) & (coef <= qp.upper)).all())


def _is_feasible(qp: QP) -> bool:
    return ((qp.sums(qp.lower) <= qp.total) & (qp.total <= qp.sums(qp.upper))).all()
