"""Between epochs: what the algorithm does next, and on which variables."""

import numpy as np

from jaxsvm.backend.arrays import absolute, marked_first, random_keys, row_sums
from jaxsvm.backend.engine import namespace, select
from jaxsvm.backend.types import Array
from jaxsvm.solver.decomposition.state import Counters, Phase, State
from jaxsvm.solver.problem import Problem, Start
from jaxsvm.solver.qp import biases, violations
from jaxsvm.status import Status

_RAMP = 3  # epochs of a cold start, which admit 1/8, 1/4 and 1/2 of the rows
_EARLY_SHRINK, _EPOCH_SHRINK = 0.3, 0.15  # the most that an epoch leaves of the violation
# A fit ends after this many Newton steps that do not halve the violation, or this many epochs.
_NEWTON_TRIES, _EPOCHS = 16, 2000
_FLOAT32_REFINEMENTS, _REFINEMENTS = 4, 10  # failed certifications that end float32, and the fit
_FLOAT32_MAGNIFICATION = 4e4  # beyond it, a float32 entry has fewer than three digits
_PATIENCE, _PER_FREE = 24_000, 24  # SMO steps that take as long as the least step of ADMM


def init(problem: Problem, start: Start) -> State:
    xp, geometry, plan = namespace(start), problem.data, problem.plan
    size, devices = geometry.size, geometry.devices
    pending = row_sums(start.coef) - start.known
    counters = Counters._make([0] * len(Counters._fields))._replace(
        phase=xp.where(
            devices.max(absolute(pending).max()) == 0, Phase.PLAN.value, Phase.WORK.value
        ),
        epoch=xp.where(start.warm, 1, -_RAMP if plan.ramps else 0),
        epoch_goal=np.inf,  # type: ignore[arg-type]
        squared_moves=devices.sum((4 * start.known**2 + pending**2).sum()),
        curvature=geometry.in_float32,
    )
    return State(
        coef=start.coef,
        scores=start.scores,
        pending=pending,
        planned_scores=xp.zeros(size),
        active=xp.ones(start.coef.shape, bool),
        order=xp.arange(size, dtype=np.int32),
        n_active=xp.zeros((), np.int32),
        kept=xp.full(plan.working_set // 4 // devices.size, start.coef.size, np.int32),
        bias=xp.zeros(problem.qp.n_groups),
        scalars=xp.array(counters, float),
        cache=None,
    )


def next_epoch(problem: Problem, state: State) -> State:
    """With all scores up to date, choose the next phase and the variables that it works on."""
    xp, plan, geometry, qp, goal = (
        namespace(state.coef),
        problem.plan,
        problem.data,
        problem.qp,
        problem.goal,
    )
    counters, neg_gradient = state.counters, qp.neg_gradient(state.scores)
    bias, violation = biases(qp, state.coef, neg_gradient, geometry.devices)
    unit = goal.unit(bias)
    drift = xp.where(state.active, (state.scores - state.planned_scores)[None], 0)
    magnification = xp.broadcast_to(geometry.magnification(), drift.shape)
    (count, total, squares, n_free), (magnification,) = geometry.devices.reduce(
        [state.active, drift, drift * drift, qp.free(state.coef)], [magnification]
    )

    # ADMM pays once SMO spends many steps on each free variable, and as long as a factorisation.
    size = 1.15 * n_free + 64
    patience = xp.maximum(_PER_FREE * n_free, _PATIENCE + size**3 / 4e5) * plan.step_cost
    has_tried = (counters.newtons > 0) & (violation > 1.5 * goal.inner_tol * unit)
    crawls = ((counters.repeats > patience) | has_tried) & (counters.repeats > 0)
    newton = crawls & (counters.epoch > 0) & (size <= plan.newton_rows)
    halved = (counters.newtons == 0) | (violation < counters.best_violation / 2)
    tries = xp.where(halved, 0, counters.tries)
    interior = newton & (tries >= plan.admm_tries)

    finite = xp.isfinite(squares) & ~xp.isnan(violation)
    failure = _failure(problem, counters._replace(tries=tries), finite)
    if not geometry.in_float32:
        failure = xp.where(_diverged(problem, state), Status.NOT_SEPARABLE.value, failure)
    error_scale = 4 * geometry.epsilon * counters.curvature * xp.sqrt(counters.squared_moves)
    # Correct the scores before a costly step chases their rounding error.
    uncertain = newton & (counters.refinements == 0) & (violation < 50 * error_scale)
    finished = (failure > 0) | (violation <= goal.inner_tol * unit) | uncertain
    phase = xp.where(newton, Phase.ADMM.value, Phase.WORK.value)
    phase = xp.where(interior, Phase.INTERIOR.value, phase)
    phase = xp.where(finished, Phase.CERTIFY.value, phase)
    if geometry.in_float32:
        too_coarse = (
            (~finished & (interior | (error_scale > 0.05 * xp.maximum(unit, violation))))
            | (failure == Status.OVERFLOW.value)
            | (counters.refinements >= _FLOAT32_REFINEMENTS)
            | ~(magnification < _FLOAT32_MAGNIFICATION)
        )
        phase = xp.where(too_coarse, Phase.NEEDS_FLOAT64.value, phase)

    # A variable stays in play if scores that move half as far as last time could free it.
    drift = xp.sqrt(xp.maximum(squares / count - (total / count) ** 2, 0))
    active = (
        violations(qp, state.coef, neg_gradient - qp.spread(bias)) >= -xp.fmin(violation, drift) / 2
    )

    def admitted() -> Array:
        return (
            active
            & (random_keys(geometry.size, 0 * counters.epoch) < xp.exp2(counters.epoch))[None]
        )

    active = select(counters.epoch < 0, admitted, active) | finished | (not plan.shrinks)
    listed = select(finished, lambda: row_sums(state.coef) != 0, row_sums(active))
    order, n_active = marked_first(listed)
    # The more rows are set aside, the more their catching up costs, so the longer the epoch.
    share = geometry.devices.sum(n_active) / (geometry.size * geometry.devices.size)
    shrink = xp.minimum(_EPOCH_SHRINK, share / 4) if plan.shrinks else 0
    shrink = xp.where(counters.epoch <= 0, _EARLY_SHRINK, shrink)
    return state.update(
        planned_scores=state.scores,
        active=active,
        order=order,
        n_active=n_active,
        bias=bias,
        phase=phase,
        failure=failure,
        epoch=counters.epoch + 1,
        violation=violation,
        epoch_goal=xp.maximum(0.9 * goal.inner_tol * unit, shrink * violation),
        repeats=0,
        patience=xp.where(counters.newtons > 0, 4 * size, patience),
        tries=tries,
        best_violation=xp.where(halved, violation, counters.best_violation),
        newton_size=size + 128 * tries,
        error_scale=xp.maximum(counters.error_scale, error_scale),
    )


def _diverged(problem: Problem, state: State) -> Array:
    """Whether unbounded coefficients would gain from growing, though their rounding error already
    rivals the linear term. The interior-point method takes the same as proof that no margin exists.
    """
    xp, qp = namespace(state.coef), problem.qp
    (gain,), (size, term_size) = problem.data.devices.reduce(
        [state.coef * (qp.linear_term / 2 - state.scores[None])],
        [xp.where(xp.isinf(qp.upper - qp.lower), abs(state.coef), 0), abs(qp.linear_term)],
    )
    return (gain > 0) & (2.0**-52 * size * state.counters.curvature > 0.01 * term_size)


def _failure(problem: Problem, counters: Counters, finite: Array) -> Array:
    xp = namespace(finite)
    stalled = (counters.tries >= _NEWTON_TRIES) | (counters.refinements >= _REFINEMENTS)
    failure = xp.where(stalled | (counters.epoch >= _EPOCHS), Status.STALLED.value, 0)
    exhausted = counters.steps >= problem.goal.max_steps
    failure = xp.where(exhausted, Status.ITERATION_LIMIT.value, failure)
    failure = xp.where(finite, failure, Status.OVERFLOW.value)
    return xp.where(counters.failure > 0, counters.failure, failure)
