"""Many small pairs of classes, several to a compiled call: one call costs more than one pair."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.arrays import bucket, pad_rows, pad_zeros
from jaxsvm.distances import Method, Tolerance
from jaxsvm.formulations import Fitted, Formulation, read
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.multiclass import Split
from jaxsvm.precision import float64
from jaxsvm.solver import small, steps
from jaxsvm.solver.monitor import Monitor
from jaxsvm.solver.qp import feasible_point
from jaxsvm.solver.result import entry_tolerance
from jaxsvm.threads import n_workers
from jaxsvm.tiles import cancellation
from jaxsvm.training import Options, Training

_PER_CALL, _LEAST_PAIRS = 12, 24


def solve_small_pairs(
    formulation: Formulation,
    training: Training,
    split: Split,
    rows: list[np.ndarray],
    tol: float,
    options: Options,
    monitor: Monitor,
) -> dict[int, Fitted]:
    """The results by index, of those problems that suit this and that SMO alone can solve."""
    kernel, X = training.kernel, training.X
    plain = isinstance(X, np.ndarray) and not isinstance(kernel, Precomputed)
    cold = options.warm_start is None and options.mesh is None
    if not (plain and cold and split.strategy == "ovo" and len(rows) >= _LEAST_PAIRS):
        return {}
    size, memory = bucket(max(map(len, rows))), options.memory_budget / n_workers()
    if not small.suits(kernel, size, 1, memory) or 8 * _PER_CALL * size * X.shape[1] > memory:
        return {}

    # No pair has larger bounds than all rows together.
    whole = formulation.qp(np.where(training.y == training.y[0], 1.0, -1.0), training.weight)
    allowed = entry_tolerance(whole, formulation.goal(whole, tol, 0))
    tolerance = Method.PRODUCTS if cancellation(kernel, X) <= allowed else allowed

    def problem(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own = rows[index]
        y, weight = split.problem(index, training.y[own], training.weight[own])
        return pad_rows(own, size), pad_zeros(y, size), pad_zeros(weight, size)

    def solve(first: int) -> dict[int, Fitted]:
        if monitor.reason_to_stop():
            return {}
        indices = range(first, min(first + _PER_CALL, len(rows)))
        parts = zip(*map(problem, indices), strict=True)
        own, y, weight = (pad_rows(np.stack(part), _PER_CALL) for part in parts)
        weight[len(indices) :] = 0
        with float64():
            given = formulation, kernel, X[own], y, weight, tol, options.max_steps(size)
            fitted, unsolved = jax.device_get(_solve_each(*given, tolerance))
        leaves, structure = jax.tree.flatten(fitted)
        results = {}
        for place, index in enumerate(indices):
            if not unsolved[place]:
                result = jax.tree.unflatten(structure, [leaf[place] for leaf in leaves])
                results[index] = result._replace(coef=result.coef[: len(rows[index])])
                monitor.solved()
        return results

    parts = monitor.map(solve, range(0, len(rows), _PER_CALL), threads=True)
    return {index: result for part in parts for index, result in part.items()}


@jax.jit
def _solve_each(
    formulation: Formulation,
    kernel: Kernel,
    X: Any,
    y: Any,
    weight: Any,
    tol: Any,
    max_steps: Any,
    tolerance: Tolerance,
) -> tuple[Fitted, Any]:
    def solve(problem: tuple) -> tuple[Fitted, Any]:
        X, y, weight = problem
        qp = jax.tree.map(jnp.asarray, formulation.qp(y, weight))
        goal, start = formulation.goal(qp, tol, max_steps), jnp.zeros_like(qp.target)
        solution = steps.small_by_smo(kernel, X, qp, goal, feasible_point(qp, start), tolerance)[0]
        return read(formulation, qp, goal, solution), small.needs_interior(solution, goal)

    return lax.map(solve, (X, y, weight))
