"""The driver for concrete arrays: a Python loop that can report, stop, and compile on demand."""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsvm.arrays import bucket, take
from jaxsvm.distances import Method
from jaxsvm.kernels import Kernel, Lookup, is_linear
from jaxsvm.precision import float64
from jaxsvm.processes import SharedRows
from jaxsvm.solver import cache, certify, linear, newton, planning, small, steps, tall
from jaxsvm.solver.geometry import Geometry, has_light_features
from jaxsvm.solver.monitor import Monitor, Pace
from jaxsvm.solver.placement import OneDevice, OnMesh, compile_ahead
from jaxsvm.solver.qp import QP, feasible_point
from jaxsvm.solver.result import Goal, Solution, entry_tolerance
from jaxsvm.solver.state import Phase, Problem, State, Tally
from jaxsvm.sparse import SparseRows, rmatvec
from jaxsvm.status import Status
from jaxsvm.tiles import cancellation, origin_of

# Compiling the bookkeeping takes most of a second, and saves each problem several milliseconds.
_MANY_PROBLEMS = 40


class Solver:
    """Solves any number of QPs on the same rows, which share prepared features and cached rows."""

    def __init__(self, kernel: Kernel, X: Any, memory: float, mesh: Any = None) -> None:
        self.X, self.memory, self.count = X, memory, len(X)
        self.place: OneDevice | OnMesh
        if mesh is None or len(X) <= small.TINY_ROWS:
            self.kernel, self.place = kernel, OneDevice(len(X), bucket(len(X)))
            if isinstance(kernel, Lookup):
                with float64():
                    self.kernel = Lookup(self.place.rows(self.place.scatter(kernel.matrix)))
        elif isinstance(kernel, Lookup):
            raise ValueError("A mesh needs rows: a precomputed Gram matrix cannot be sharded.")
        else:
            self.kernel, self.place = jax.tree.map(np.asarray, kernel), OnMesh.of(mesh, X)
        self._rows: np.ndarray | None = None
        self._parent: tuple[Solver, Any] | None = None
        self._grams: dict[Method | float, Any] = {}
        self._spare = threading.local()  # each thread's last cache, which subsets share

    def subset(self, rows: np.ndarray, most: int, memory: float) -> "Solver":
        """A solver for some rows. Subsets with the same `most` rows share compiled code."""
        part = copy.copy(self)
        for name in ("_cancellation", "_geometry", "_padded"):
            vars(part).pop(name, None)
        place = OneDevice(self.count, 0) if most <= small.TINY_ROWS else self.place
        with float64():
            part.place, indices = place.subset(rows, most)
        part.count, part.memory = len(rows), memory
        part._rows, part._parent, part._grams = rows, (self, indices), {}
        return part

    def solve(
        self,
        qp: QP,
        goal: Goal,
        monitor: Monitor,
        guess: np.ndarray | None = None,
        known: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Solution:
        """Solve from `guess`. `known` is any vector c with its scores Kc, best near the guess."""
        place, start = self.place, np.zeros_like(qp.target) if guess is None else guess
        if guess is not None or qp.total.any():
            start = feasible_point(qp, start)
        tolerance = float(entry_tolerance(qp, goal))
        with float64():
            given, qp = qp, QP._make([*map(place.scatter, qp[:4]), qp.total])
            start, alone, stop = place.scatter(start), isinstance(place, OneDevice), None
            if alone and small.suits(self.kernel, place.size, len(start), self.memory):
                stop = monitor.reason_to_stop()
                solution = self._solve_small(
                    qp, goal._replace(max_steps=0.0) if stop else goal, start, tolerance
                )
            elif alone and is_linear(self.kernel):
                solution = self._solve_by_interior(given, qp, goal, monitor)
                stop = monitor.reason_to_stop()
            else:
                both = map(place.scatter, known or np.zeros((2, self.count)))
                start = start, *both, guess is not None
                solution, stop = self._solve_large(qp, goal, start, tolerance, monitor)
            coef, scores = place.collect(solution.coef), place.collect(solution.scores)
            solution = jax.tree.map(place.read, solution._replace(coef=None, scores=None))
        monitor.solved()
        info = solution.info
        if stop and not info.converged:  # some scores may be stale, and so would these be
            unknown = dict.fromkeys(["objective", "kkt_violation", "duality_gap"], np.nan)
            info = info.replace(code=np.float64(stop), **unknown)
        return solution._replace(coef=coef, scores=scores, info=info)

    def _own_rows(self) -> Any:
        if self._rows is not None:
            return self.X[self._rows]
        if isinstance(self.X, SharedRows) and isinstance(self.place, OneDevice):
            return self.X[np.arange(self.count)]
        return self.X

    @functools.cached_property
    def _padded(self) -> Any:
        return self.place.rows(self._own_rows())

    @functools.cached_property
    def _cancellation(self) -> float:
        return cancellation(self.kernel, self._own_rows())

    def _gram(self, tolerance: float) -> Any:
        """A small problem's whole matrix. Apart from it, one program serves every kernel."""
        # Otherwise ask for all digits, so that the matrix serves every C.
        accuracy = Method.PRODUCTS if self._cancellation <= tolerance else 0.0
        if accuracy not in self._grams:
            self._grams[accuracy] = self.place.run(
                steps.small_gram, self.kernel, self._padded, accuracy
            )
        return self._grams[accuracy]

    @functools.cached_property
    def _geometry(self) -> Geometry:
        place = self.place
        if self._parent is None:
            given = self.kernel, self._padded, origin_of(self.X), place.counts()
            if isinstance(place, OneDevice) and has_light_features(self.kernel, self.X):
                geometry = jax.device_put(place.run_light(steps.geometry_of, *given))
            else:
                geometry = place.run(steps.geometry_of, *given, team=place.team)
            return geometry.replace(X=self._padded, kernel=self.kernel)
        whole, indices = self._parent[0]._geometry, self._parent[1]
        # X and the kernel pass around the compiled function, which would copy them.
        part = place.run(_subset, whole.replace(X=None, kernel=None), indices, place.counts())
        return part.replace(X=whole.X, kernel=whole.kernel)

    def _take_cache(self, geometry: Geometry) -> cache.Cache | None:
        rows, stored = vars(self._spare).pop("last", (None, None))
        if not geometry.cached:
            return None
        if stored is None or stored.rows.shape[-2:] != (geometry.slots, self.place.size):
            return self.place.run(cache.empty, geometry)
        return (
            stored if rows is geometry.rows else self.place.run(cache.cleared, stored, donate=(0,))
        )

    def _solve_small(self, qp: QP, goal: Goal, start: Any, tolerance: float) -> Solution:
        run, K = self.place.run, self._gram(tolerance)
        solution = jax.tree.map(np.asarray, run(small.by_smo, K, qp, goal, start))
        if small.needs_interior(solution, goal):
            if is_linear(self.kernel):
                return run(steps.linear_at_once, self._padded, qp, goal)
            return run(small.by_interior, K, qp, goal, solution)
        if is_linear(self.kernel):
            return solution._replace(weights=run(rmatvec, self._padded, solution.coef.sum(0)))
        return solution

    def _solve_by_interior(self, given: QP, qp: QP, goal: Goal, monitor: Monitor) -> Solution:
        """The linear kernel: by parts if the data is tall, and whole if they do not settle it."""
        best = self._solve_tall(given, goal, monitor)
        if best is not None:
            keep = monitor.reason_to_stop() and not tall.may_lose_to_a_constant(best)
            if keep or tall.is_final(best):
                return best
        whole = _solve_linear(self.place, self._padded, qp, goal, monitor)
        return whole if best is None else tall.better(best, whole)

    def _solve_tall(self, qp: QP, goal: Goal, monitor: Monitor) -> Solution | None:
        if not isinstance(self.X, np.ndarray) or not tall.suits(self.count, self.X.shape[1], goal):
            return None

        def solve_part(X: np.ndarray, part: QP, monitor: Monitor = monitor) -> Solution:
            return jax.device_get(_solve_linear(self.place, jax.device_put(X), part, goal, monitor))

        X, best = self._own_rows(), None
        with np.errstate(all="ignore"):
            try:
                for best in tall.solutions(X, qp, goal, solve_part):
                    if tall.is_final(best) or monitor.reason_to_stop():
                        break
            except KeyboardInterrupt:
                monitor.interrupted = True
            if best is None or tall.is_final(best) or not monitor.reason_to_stop():
                return best
            untimed = functools.partial(solve_part, monitor=Monitor(progress=False))
            return tall.within_bounds(X, qp, goal, best, untimed)

    def _solve_large(
        self, qp: QP, goal: Goal, start: tuple, tolerance: float, monitor: Monitor
    ) -> tuple[Solution, Any]:
        place, limit = self.place, steps.newton_limit(self.memory)
        rows = place.size * place.team.size
        slots = steps.cache_slots(self.kernel, self.X, rows, place.size, self.memory)
        # Dense rows use the tolerance only once float32 has failed.
        is_settled = isinstance(self.X, SparseRows) and self._cancellation <= tolerance
        accuracy = Method.PRODUCTS if is_settled else tolerance
        geometry = self._geometry.replace(slots=slots, tolerance=accuracy)
        problem = Problem(geometry, qp, goal, float(limit))
        state = place.run_light(planning.init, problem, *start)
        stored, tally = self._take_cache(geometry), Tally(*place.read(state.scalars))
        pace, size = Pace(monitor, 4e8 / (1 + min(self.X.shape[1], 2000) / 50)), 0
        few = isinstance(place, OneDevice) and monitor.problems < _MANY_PROBLEMS
        try:
            by_numpy = self._numpy_steps(problem, state) if few else {}
            while tally.phase != Phase.DONE:
                work, stop = place.agree(pace.begin(), monitor.reason_to_stop() or 0)
                if stop:
                    break
                if tally.phase == Phase.RESTART:
                    problem = problem._replace(geometry=geometry.replace(precise=True))
                    state, stored = place.run(planning.restart, problem, state), None
                elif tally.phase in steps.NEWTON:
                    size = newton.block_size(min(tally.newton_size, limit, qp.target.size), size)
                    state = place.run(steps.NEWTON[tally.phase], problem, state, size=size)
                elif tally.phase in by_numpy:
                    state = place.run_light(by_numpy[tally.phase], problem, state)
                else:
                    given = problem, state, stored, work
                    advanced, solution = place.run(_advance, *given, donate=(2,), only_work=few)
                    state, stored = advanced._replace(cache=None), advanced.cache
                    pace.end(float(Tally(*place.read(state.scalars)).work))
                tally = Tally(*place.read(state.scalars))
                monitor.report(tally.gap, goal.aim)
            self._spare.last = self._geometry.rows, stored
        except KeyboardInterrupt:
            if isinstance(place, OnMesh) and place.mesh.is_multi_process:
                raise  # the other processes are not stopping, so there is no model to collect
            monitor.interrupted, stop = True, Status.INTERRUPTED
        if few or tally.phase != Phase.DONE:
            solution = place.run_light(certify.finish, problem, state)
        return solution, stop

    def _numpy_steps(self, problem: Problem, state: State) -> dict[Phase, Callable]:
        """The bookkeeping for `run_light`. Only its kernel entries are compiled."""
        batch = np.zeros(min(certify.BATCH, self.place.size), np.int32)
        compiling = compile_ahead(certify.exact_scores, problem, state, batch)

        def exact_scores(*args: Any) -> np.ndarray:
            compiling.join()
            return np.asarray(self.place.run(certify.exact_scores, *args))

        check = functools.partial(certify.certify, exact_scores=exact_scores)
        return steps.BOOKKEEPING | {Phase.CERTIFY: check}


def _advance(
    problem: Problem, state: State, stored: cache.Cache | None, budget: Any, only_work: bool
) -> tuple[State, Solution | None]:
    # The cache comes apart so that it alone is donated: the rest must outlive a Ctrl-C.
    phases = {} if only_work else steps.BOOKKEEPING
    state = steps.advance(problem, state._replace(cache=stored), budget, phases)
    # A call of its own for the solution would add a tenth to a small problem's time.
    return state, None if only_work else certify.finish(problem, state)


def _solve_linear(place: Any, X: Any, qp: QP, goal: Goal, monitor: Monitor) -> Solution:
    run, qp = place.run, jax.device_put(qp)
    state = run(linear.init, X, qp)
    features, state = state.features, state._replace(features=None)
    pace = Pace(monitor, 2e9 / (len(X) * (min(X.shape[1], 500) ** 2 + 1e3)))
    try:
        while not (state.done or int(state.iterations) >= goal.max_steps):
            if monitor.reason_to_stop():
                break
            before = int(state.iterations)
            given = X, qp, goal, state, features, pace.begin()
            # Ordinary data never needs the safeguards, and is spared the time to compile them.
            state = run(_linear_advance, *given, safeguarded=bool(state.struggles))
            pace.end(int(state.iterations) - before)
            monitor.report(float(state.violation), goal.aim)
    except KeyboardInterrupt:
        monitor.interrupted = True
    return run(steps.linear_finish, X, qp, goal, state._replace(features=features))


def _linear_advance(
    X: Any, qp: QP, goal: Goal, state: Any, features: Any, count: Any, safeguarded: bool
) -> Any:
    # The features, which may hold a copy of X, stay out of the result so as not to be copied.
    state = steps.linear_advance(X, qp, goal, state._replace(features=features), count, safeguarded)
    return state._replace(features=None)


def _subset(geometry: Geometry, rows: Any, count: Any) -> Geometry:
    return geometry.replace(rows=rows, count=count, working=take(geometry.working, rows))
