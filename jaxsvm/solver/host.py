"""The driver for concrete arrays: a Python loop that can report, stop, and compile on demand."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsvm.arrays import bucket, pad_rows, pad_zeros, take
from jaxsvm.kernels import Kernel, Linear
from jaxsvm.precision import float64
from jaxsvm.solver import certify, linear, newton, planning, small, steps
from jaxsvm.solver.cache import Cache, empty
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.qp import QP, feasible_point
from jaxsvm.solver.result import Goal, Solution
from jaxsvm.solver.state import Phase, Problem, State, Tally
from jaxsvm.status import Status
from jaxsvm.tiles import origin_of

_SECONDS_PER_CALL = 0.25  # how long Ctrl-C and the progress bar may have to wait


@functools.cache
def _jit(function: Callable, donate: tuple[int, ...] = (), **static: Any) -> Callable:
    return jax.jit(functools.partial(function, **static), donate_argnums=donate)


def _advance(problem: Problem, state: State, cache: Cache | None, budget: Any) -> State:
    # The cache comes apart so that it alone is donated: the rest must outlive a Ctrl-C.
    return steps.advance(problem, state._replace(cache=cache), budget)


def _subset(geometry: Geometry, rows: Any, count: Any) -> Geometry:
    return geometry.replace(rows=rows, count=count, working=take(geometry.working, rows))


class Solver:
    """Solves any number of QPs on the same rows, which share prepared features and cached rows."""

    def __init__(self, kernel: Kernel, X: Any, memory: float, padded: Any = None) -> None:
        """`padded` is X on the device, filled to a bucket, if the caller has it already."""
        self.kernel, self.X, self.memory, self._padded = kernel, X, memory, padded
        self.count, self.size = X.shape[0], bucket(X.shape[0])
        self._rows: np.ndarray | None = None
        self._parent: Solver | None = None
        self._cache: Cache | None = None

    def subset(self, rows: np.ndarray, most: int, memory: float) -> "Solver":
        """A solver for some rows. Subsets with the same `most` rows share compiled code."""
        part = copy.copy(self)
        vars(part).pop("geometry", None)
        part.count, part.size, part.memory = len(rows), bucket(most), memory
        part._rows, part._parent, part._cache = rows, self, None
        return part

    @functools.cached_property
    def geometry(self) -> Geometry:
        count = np.int32(self.count)
        if self._parent is None:
            origin = origin_of(self.X)
            origin = None if origin is None else origin.astype(float)
            X = self._own_rows()
            return self._run(steps.geometry_of, self.kernel, X, origin, count).replace(X=X)
        rows = pad_rows(np.asarray(self._rows, np.int32), self.size)
        whole = self._parent.geometry
        # X passes around the compiled function, which would copy it.
        return self._run(_subset, whole.replace(X=None), rows, count).replace(X=whole.X)

    def solve(
        self,
        qp: QP,
        goal: Goal,
        monitor: Monitor,
        guess: np.ndarray | None = None,
        known: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Solution:
        """Solve from `guess`. `known` is any vector c with its scores Kc, best near the guess."""
        start = np.zeros_like(qp.target) if guess is None else guess
        if guess is not None or qp.total.any():
            start = feasible_point(qp, start)
        start = pad_zeros(start, self.size)
        qp = QP(*(pad_zeros(part, self.size) for part in qp[:4]), qp.total)
        with float64():
            if self.size <= small.MAX_ROWS:
                solution = self._solve_small(qp, goal, start)
            elif isinstance(self.kernel, Linear):
                solution = self._solve_linear(qp, goal, monitor)
            else:
                both = np.zeros((2, self.count)) if known is None else np.stack(known)
                start = (start, *pad_zeros(both, self.size), guess is not None)
                solution = self._solve_large(qp, goal, start, monitor)
        monitor.solved()
        solution = jax.tree.map(np.asarray, solution)
        return solution._replace(
            coef=solution.coef[:, : self.count], scores=solution.scores[: self.count]
        )

    def _run(self, function: Callable, *args: Any, donate: tuple = (), **static: Any) -> Any:
        return _jit(function, donate, **static)(*args)

    def _own_rows(self) -> Any:
        if self._rows is not None:
            return jax.device_put(pad_rows(self.X[self._rows], self.size))
        if self._padded is None:
            self._padded = jax.device_put(pad_rows(self.X, self.size))
        return self._padded

    def _solve_small(self, qp: QP, goal: Goal, start: np.ndarray) -> Solution:
        given = self.kernel, self._own_rows(), qp, goal
        solution = jax.tree.map(np.asarray, self._run(steps.small_by_smo, *given, start))
        if small.needs_interior(solution, goal):
            return self._run(steps.small_by_interior, *given, solution)
        return solution

    def _solve_linear(self, qp: QP, goal: Goal, monitor: Monitor) -> Solution:
        X, qp = self._own_rows(), jax.device_put(qp)
        state, stop = self._run(linear.init, X, qp), None
        features, state = state.features, state._replace(features=None)
        pace = _Pace(max(1, 2e9 / (self.size * min(X.shape[1], 500) ** 2 + 1e3 * self.size)))
        try:
            while not (state.done or int(state.iterations) >= goal.max_steps):
                if stop := monitor.reason_to_stop():
                    break
                state = self._run(_linear_advance, X, qp, goal, state, features, pace.next())
                monitor.report(float(state.violation), goal.aim)
        except KeyboardInterrupt:
            monitor.interrupted, stop = True, Status.INTERRUPTED
        solution = self._run(steps.linear_finish, X, qp, goal, state._replace(features=features))
        return _stopped(solution, stop)

    def _solve_large(self, qp: QP, goal: Goal, start: tuple, monitor: Monitor) -> Solution:
        limit = steps.newton_limit(self.memory)
        slots = steps.cache_slots(self.kernel, self.X, self.size, self.size, self.memory)
        geometry = self.geometry.replace(slots=slots)
        problem = Problem(geometry, qp, goal, float(limit))
        state = self._run(planning.init, problem, *start)
        cache, self._cache, stop = self._cache, None, None
        if slots and cache is None:
            cache = self._run(empty, geometry)
        pace = _Pace(4e8 / (1 + min(self.X.shape[1], 2000) / 50))
        try:
            while not (stop := monitor.reason_to_stop()):
                state = self._run(_advance, problem, state, cache, pace.next(), donate=(2,))
                state, cache = state._replace(cache=None), state.cache
                tally = Tally(*np.asarray(state.scalars))
                if tally.phase == Phase.DONE:
                    break
                monitor.report(tally.gap, goal.aim)
                if tally.phase == Phase.RESTART:
                    problem = problem._replace(geometry=geometry.replace(precise=True))
                    state, cache = self._run(planning.restart, state), None
                elif tally.phase in steps.NEWTON:
                    wanted = min(tally.newton_size, limit, qp.target.size)
                    size = min(size for size in newton.SIZES if size >= wanted)
                    state = self._run(steps.NEWTON[tally.phase], problem, state, size=size)
            self._cache = cache
        except KeyboardInterrupt:
            monitor.interrupted, stop = True, Status.INTERRUPTED
        solution = self._run(certify.finish, problem, state)
        if stop and np.any(state.pending):  # some scores are stale, and so would these be
            unknown = dict.fromkeys(["objective", "kkt_violation", "duality_gap"], np.nan)
            solution = solution._replace(info=solution.info.replace(**unknown))
        return _stopped(solution, stop)


def _linear_advance(X: Any, qp: QP, goal: Goal, state: Any, features: Any, count: Any) -> Any:
    # The features, which may hold a copy of X, stay out of the result so as not to be copied.
    state = steps.linear_advance(X, qp, goal, state._replace(features=features), count)
    return state._replace(features=None)


def _stopped(solution: Solution, reason: Status | None) -> Solution:
    if reason is None or solution.info.converged:
        return solution
    return solution._replace(info=solution.info.replace(code=np.float64(reason)))


class _Pace:
    """Adjusts the work per call to the machine. Pauses do not change the result."""

    def __init__(self, work: float) -> None:
        self._work, self._last = float(work), 0.0

    def next(self) -> float:
        now = time.monotonic()
        if self._last:
            self._work *= np.clip(_SECONDS_PER_CALL / (now - self._last + 1e-6), 0.5, 4)
        self._last = now
        return max(float(self._work), 1.0)
