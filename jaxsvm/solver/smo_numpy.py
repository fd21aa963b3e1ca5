"""The SMO step of `smo.py` in NumPy, where each array operation costs half a microsecond.

One problem keeps its scalars in Python. Many step together, so that each operation serves them all.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from jaxsvm.backend.threads import MOST_WORKERS, map_in_threads
from jaxsvm.solver.matrices import Matrices
from jaxsvm.solver.qp import QP

FLAT = 1e-14  # curvature, relative to the diagonal, that counts as none
# Going this far past the optimum of two similar rows saves a tenth of the steps. It costs steps if
# they are unrelated, or if there are so few variables that exact steps would end the work.
STRETCH, STRETCH_FROM = 0.5, 65

_STRIDE = 8  # steps of a batch between two looks at its KKT violations, or twice that if it is slow
_THREAD_ENTRIES = 60_000  # with fewer in each array, threads mostly wait for the interpreter


def improve(
    K: Matrices,
    qp: QP,
    coef: np.ndarray,
    neg_gradient: np.ndarray,
    unit: np.ndarray,
    tol: np.ndarray,
    shrink: np.ndarray,
    max_steps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`smo.improve`. Each argument after the gradient has one number for each problem."""
    count, size = len(unit), K.starts.shape[-1]
    dtype = K.table.dtype
    parts = cast("tuple[np.ndarray, ...]", (qp.lower, qp.upper, qp.group))
    lower, upper, group = (part.reshape(count, size) for part in parts)
    shape, coef = coef.shape, coef.reshape(count, size).copy()
    slopes = (neg_gradient.reshape(count, size) / unit[:, None]).astype(dtype, copy=False)
    # For each group, 0 where a variable is in the up set, then in the low set, and otherwise -inf.
    sets = np.array([coef < upper, coef > lower])[:, None]
    sets = sets & np.array([group == 0, group != 0]) if qp.n_groups == 2 else sets
    masks = np.where(sets, dtype.type(0), dtype.type(-np.inf))
    violation = _violation(slopes, masks)
    goal, steps = np.maximum(tol / unit, shrink * violation), np.zeros(count)

    live = np.flatnonzero((violation > goal) & (max_steps > 0))
    matrix, halves = np.arange(count) // (count // len(K.starts)), np.asarray(K.diagonal()) / 2
    if len(live) > _few(size):
        rooms, groups = np.array([upper - coef, coef - lower]), group.ravel().astype(np.intp)

        def step(live: np.ndarray, few: float) -> np.ndarray:
            own = K.select(matrix[live]), halves[matrix[live]], groups, rooms, slopes, masks
            return _step_together(*own, live, unit, goal, steps, max_steps, max(few, _few(size)))

        if (threads := min(MOST_WORKERS, len(live) * size // _THREAD_ENTRIES)) > 1:
            on_thread = functools.partial(step, few=_THREAD_ENTRIES / size / 3)
            live = np.concatenate(map_in_threads(on_thread, np.array_split(live, threads)))
        live = step(live, 0)
        # The bound nearer to 0 costs no digits. A variable that reaches a bound must equal it.
        from_lower = (rooms[1] == 0) | ((rooms[0] > 0) & (abs(lower) <= abs(upper)))
        coef = np.where(from_lower, lower + rooms[1], upper - rooms[0])
    for k in live:
        limits = float(unit[k]), float(goal[k]), math.ceil(min(max_steps[k] - steps[k], 2**62))
        steps[k] += _step_alone(
            _row_reader(K, matrix[k]),
            halves[matrix[k]],
            lower[k],
            upper[k],
            coef[k],
            slopes[k],
            masks[:, :, k],
            *limits,
        )
    return coef.reshape(shape), steps


def _violation(slopes: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return ((masks[0] + slopes).max(-1) + (masks[1] - slopes).max(-1)).max(0)


def _few(size: int) -> float:
    """How many problems take as long one at a time as in a batch, whose arrays leave the cache."""
    return 6 * (1 + size / 1000)


def _row_reader(K: Matrices, matrix: int) -> Callable[[int], np.ndarray]:
    table, starts, runs = np.asarray(K.table), K.starts[matrix].tolist(), K.runs[matrix]
    if len(runs) == 1:
        return lambda i: table[starts[i]]
    return functools.cache(lambda i: table[starts[i] :].take(runs, 0).ravel())


def _step_alone(
    row_of: Callable[[int], np.ndarray],
    halves: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    coef: np.ndarray,
    slopes: np.ndarray,
    masks: np.ndarray,
    unit: float,
    goal: float,
    max_steps: int,
) -> int:
    """Change `coef`, and return the number of steps. Two groups take turns."""
    ups, lows = masks[0] + slopes, masks[1] - slopes
    groups = len(ups)
    turns, (up, low) = list(zip(ups, lows, strict=True)), (ups[0], lows[0])
    if groups == 1:
        ups, lows = up, low
    tiny = float(np.finfo(up.dtype).tiny) ** 0.5
    half, values, floors, ceilings = halves.tolist(), coef.tolist(), lower.tolist(), upper.tolist()
    stretch, inf = STRETCH * (len(coef) >= STRETCH_FROM), math.inf
    flat = FLAT * abs(halves) + tiny
    # An array, even of one number, is quicker to use than a Python float.
    work, scalar, own = np.empty_like(up), np.empty((), up.dtype), np.empty((), up.dtype)
    roots: list[tuple[np.ndarray, np.ndarray] | None] = [None] * len(coef)
    add, subtract, multiply, divide = np.add, np.subtract, np.multiply, np.divide
    sqrt, maximum = np.sqrt, np.maximum

    steps = turn = idle = 0
    while steps < max_steps and idle < groups:
        if groups == 2:
            turn ^= 1
            up, low = turns[turn]
        i = up.argmax()
        scalar[()] = highest = up.item(i)
        if (known := roots[i]) is None:  # the roots of half of each pair's curvature
            row = row_of(i)
            own[()], root = half[i], halves - row
            known = roots[i] = row, sqrt(maximum(add(root, own, root), flat, out=root), root)
        row, root = known
        j = divide(add(low, scalar, work), root, work).argmax()
        slope = highest + low.item(j)
        if not (slope > goal or (slope > 0 and highest + low.item(low.argmax()) > goal)):
            idle += 1
            continue

        curvature = root.item(j) ** 2
        likeness = 1 - curvature / (abs(half[i] + half[j]) + tiny)
        length = unit * slope / (2 * curvature)
        if likeness > 0:
            length *= 1 + stretch * likeness * likeness
        old_i, old_j = values[i], values[j]
        above, below = ceilings[i] - old_i, old_j - floors[j]
        if length > above:
            length = above
        if length > below:
            length = below
        scalar[()] = length / unit
        multiply(subtract(row, row_of(j), work), scalar, work)
        subtract(ups, work, ups)
        add(lows, work, lows)
        # A variable that reaches its bound must equal it exactly.
        values[i] = new_i = ceilings[i] if length >= above else old_i + length
        values[j] = new_j = floors[j] if length >= below else old_j - length
        if old_i <= floors[i] < new_i:
            low[i] = -up.item(i)
        if new_j < ceilings[j] <= old_j:
            up[j] = -low.item(j)
        if new_i >= ceilings[i]:
            up[i] = -inf
        if new_j <= floors[j]:
            low[j] = -inf
        steps, idle = steps + 1, 0
    coef[:] = values
    return steps


def _step_together(
    K: Matrices,
    halves: np.ndarray,
    group: np.ndarray,
    rooms: np.ndarray,
    all_slopes: np.ndarray,
    all_masks: np.ndarray,
    live: np.ndarray,
    unit: np.ndarray,
    goal: np.ndarray,
    steps: np.ndarray,
    max_steps: np.ndarray,
    few: float,
) -> np.ndarray:
    """Step the `live` problems in place until few remain, and return those.

    `rooms` has each variable's distance to its upper bound, and then to its lower one.
    """
    size, groups, (table, starts, runs) = halves.shape[1], all_masks.shape[1], map(np.asarray, K)
    slopes, masks = all_slopes[live], all_masks.take(live, 2)
    tiny, is_constant = np.finfo(table.dtype).tiny ** 0.5, (halves == halves[:1, :1]).all()
    flat = FLAT * abs(halves) + tiny
    stretch, mask_of = STRETCH * (size >= STRETCH_FROM), np.array([-np.inf, 0], table.dtype)
    # A straight line stands in for the stretch of one problem, which takes more operations.
    unlike = (0.3 * stretch / (abs(halves).mean(1) + tiny)).astype(table.dtype)
    most, least = (np.array(factor, table.dtype) for factor in (0.5 + 0.4 * stretch, 0.5))
    # A step uses up i's room above and j's below, and adds to i's below and j's above.
    side, sign, turn = np.array([[0, 1], [1, 0]])[..., None], np.array([[[-1.0]], [[1.0]]]), 0

    while len(live) > few:
        # Each problem's first index in the live arrays, in `rooms` and in `masks`.
        here = np.arange(len(live)) * size
        in_rooms, in_masks = live * size + side * rooms[0].size, here + side * masks[0].size
        own_unit, work, pair = unit[live], np.empty_like(slopes), np.empty((2, len(live)), np.intp)
        (i, j), by_group, diagonal = pair, list(zip(*masks, strict=True)), 2 * halves[0, 0]
        stride = _STRIDE * (1 + (size >= 128))
        stride = math.ceil(min(stride, (max_steps - steps)[live].min()))
        for _ in range(stride):
            turn = (turn + 1) % groups
            up, low = by_group[turn]
            at_i = here + np.add(up, slopes, work).argmax(1, i)
            row = table.take(starts.take(at_i)[:, None] + runs, 0).reshape(-1, size)
            if is_constant:
                curvature = diagonal - row  # half of it
            else:
                curvature = halves - row
                curvature += halves.take(at_i)[:, None]
            np.maximum(curvature, flat, out=curvature)
            slope = low - slopes
            slope += work.take(at_i)[:, None]
            np.multiply(np.abs(slope, work), slope, work)
            at_j = here + np.divide(work, curvature, work).argmax(1, j)

            bend, places = curvature.take(at_j), pair + in_rooms
            length = slope.take(at_j) / bend * np.maximum(most - unlike * bend, least) * own_unit
            room = rooms.take(places)
            length = np.fmax(np.minimum(np.minimum(length, room[0, 0]), room[0, 1]), 0)
            room += sign * length
            rooms.put(places, room)
            changed = pair + in_masks
            if groups == 2:
                changed += group.take(places, mode="wrap") * slopes.size
            masks.put(changed, mask_of.take(room > 0))
            row -= table.take(starts.take(at_j)[:, None] + runs, 0).reshape(-1, size)
            row *= (length / own_unit).astype(table.dtype)[:, None]
            slopes -= row

        steps[live] += stride
        goes_on = (_violation(slopes, masks) > goal[live]) & (steps < max_steps)[live]
        if not goes_on.all():
            live, slopes, halves, flat, starts, runs, unlike = (
                part.compress(goes_on, 0)
                for part in (live, slopes, halves, flat, starts, runs, unlike)
            )
            masks = masks.compress(goes_on, 2)
    all_slopes[live], all_masks[:, :, live] = slopes, masks
    return live
