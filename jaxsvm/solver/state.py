"""The state of the decomposition solver, shared by its phases."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.arrays import add_at, namespace, set_at, take
from jaxsvm.solver.cache import Cache
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Goal


class Phase(enum.IntEnum):
    """What the solver does next."""

    WORK = 0  # an epoch: SMO on the active variables, then the other rows catch up
    PLAN = 1  # choose the next phase and the active variables
    CERTIFY = 2  # recompute in float64 the scores that could decide convergence
    ADMM = 3  # all free variables at once, when SMO crawls
    INTERIOR = 4  # the same, when ADMM is not enough
    RESTART = 5  # give up float32
    DONE = 6


class Problem(NamedTuple):
    """`newton_limit` is the most variables that ADMM or the interior-point method may take."""

    geometry: Geometry
    qp: QP
    goal: Goal
    newton_limit: Any


class Tally(NamedTuple):
    """The scalars of the state. They are the same on every device."""

    phase: Any
    failure: Any  # the Status to report if the fit ends unconverged, or 0 while it goes on
    epoch: Any  # plans so far, counted from below 0 while the rows are still being admitted
    gap: Any  # the KKT violation over the active variables
    epoch_gap: Any  # the gap that ends this epoch
    steps: Any
    repeats: Any  # steps of this epoch that only adjusted variables that were already free
    patience: Any  # repeats that end this epoch
    newton_size: Any
    newtons: Any  # ADMM and interior-point steps
    tries: Any  # those since the gap last fell to half of `best_gap`
    best_gap: Any
    refinements: Any  # certifications that failed
    travel: Any  # the sum of the squares of all changes that went into the scores
    noise: Any  # the bound on a score's error, before the row's magnification
    curvature: Any  # the largest diagonal entry seen
    work: Any  # kernel entries since the caller last looked


class State(NamedTuple):
    """Scores are up to date for rows order[:n_active]. The others have yet to see `pending`.

    While certifying, order[:n_active] are the support vectors, and `active` marks the variables
    whose scores are still in doubt. `kept` are the variables that stay in the working set.
    """

    coef: Array
    scores: Array
    pending: Array
    planned_scores: Array
    active: Array
    order: Array
    n_active: Array
    kept: Array
    offset: Array
    scalars: Array  # the tally, in one array so that it takes one kernel to update
    cache: Cache | None

    @property
    def tally(self) -> Tally:
        return Tally(*self.scalars)

    def update(self, **changes: Any) -> "State":
        """A copy with fields of the state or of its tally changed."""
        xp, scalars, index = namespace(self.scalars), self.scalars, np.arange(len(Tally._fields))
        for place, name in enumerate(Tally._fields):
            if name in changes:  # XLA would not fuse so long a concatenation
                scalars = xp.where(index == place, changes.pop(name), scalars)
        return self._replace(scalars=scalars, **changes)


def rows_of(state: State, chosen: Array) -> Array:
    """The row of each of the flattened variables. An index past the end stays past the end."""
    sides, size = state.coef.shape
    return chosen if sides == 1 else jnp.where(chosen < size, chosen, chosen - size)


def working_set(problem: Problem, state: State, chosen: Array) -> tuple[QP, Array, Array]:
    """The QP, coefficients and residuals of the variables chosen by all devices.

    `chosen` indexes the flattened variables; an index past the end stands for none. The QP's
    targets and totals are left for the caller to work out, if it needs them.
    """
    geometry, qp = problem.geometry, problem.qp
    parts = qp.target, qp.lower, qp.upper, qp.group, state.coef
    values = [take(part.ravel(), chosen) for part in parts]
    values.append(take(state.scores, rows_of(state, chosen)))
    table = jnp.where((chosen < state.coef.size)[:, None], jnp.stack(values, axis=1), 0)
    target, lower, upper, group, coef, scores = geometry.team.gather(table).T[:, None]
    return QP(target, lower, upper, group, qp.total), coef, target - scores


def move(problem: Problem, state: State, chosen: Array, old: Array, new: Array) -> State:
    """Give a working set its new coefficients, and record the change as pending."""
    team, change = problem.geometry.team, (new - old)[0]
    coef = set_at(state.coef.ravel(), chosen, team.own(new[0]))
    return state._replace(
        coef=coef.reshape(state.coef.shape),
        pending=add_at(state.pending, rows_of(state, chosen), team.own(change)),
    )
