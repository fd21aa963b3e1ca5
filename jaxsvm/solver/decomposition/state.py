"""The state of the decomposition algorithm, shared by its phases."""

import enum
from typing import NamedTuple

from jaxsvm.backend.arrays import add_entries, with_scalars
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.decomposition.cache import Cache
from jaxsvm.solver.problem import Problem
from jaxsvm.solver.working_set import rows_of, with_values


class Phase(enum.IntEnum):
    """What the algorithm does next."""

    WORK = 0  # an epoch: SMO on the active variables, then the other rows catch up
    PLAN = 1  # choose the next phase and the active variables
    CERTIFY = 2  # recompute in float64 the scores that could decide convergence
    ADMM = 3  # all free variables at once, when SMO crawls
    INTERIOR = 4  # the same, when ADMM is not enough
    DONE = 5
    NEEDS_FLOAT64 = 6


class Counters(NamedTuple):
    """The scalars of the state. They are the same on every device."""

    phase: Array
    failure: Array  # the Status to report if the fit ends unconverged, or 0 while it goes on
    epoch: Array  # epochs so far, counted from below 0 while the rows are still being admitted
    violation: Array  # the KKT violation over the active variables
    epoch_goal: Array  # the violation that ends this epoch
    steps: Array
    repeats: Array  # steps of this epoch that only adjusted variables that were already free
    patience: Array  # repeats that end this epoch
    newton_size: Array
    newtons: Array  # ADMM and interior-point steps
    tries: Array  # those since the violation last fell to half of `best_violation`
    best_violation: Array
    refinements: Array  # certifications that failed
    squared_moves: Array  # the sum of the squares of all changes that went into the scores
    error_scale: Array  # the bound on a score's error, before the row's magnification
    curvature: Array  # the largest diagonal entry seen
    work: Array  # kernel entries since the driver last looked


_PLACES = {name: place for place, name in enumerate(Counters._fields)}


class State(NamedTuple):
    """Scores are up to date for rows order[:n_active]. The others have yet to see `pending`.

    While certifying, order[:n_active] are the support vectors, and `active` marks the variables
    whose scores are still uncertain. `kept` are the variables that stay in the working set.
    """

    coef: Array
    scores: Array
    pending: Array
    planned_scores: Array  # at the start of the epoch
    active: Array
    order: Array
    n_active: Array
    kept: Array
    bias: Array
    scalars: Array  # the counters, in one array so that XLA updates them in one kernel
    cache: Cache | None

    @property
    def counters(self) -> Counters:
        return Counters(*self.scalars)

    def update(self, **changes: Scalar) -> "State":
        """A copy with fields of the state or of its counters changed."""
        counters = {_PLACES[name]: changes.pop(name) for name in [*changes] if name in _PLACES}
        return self._replace(scalars=with_scalars(self.scalars, counters), **changes)  # type: ignore[arg-type]


def move(problem: Problem, state: State, chosen: Array, old: Array, new: Array) -> State:
    """Give a working set its new coefficients, and record the change as pending."""
    own, rows = problem.data.devices.own, rows_of(state.coef, chosen)
    return state._replace(
        coef=with_values(state.coef, chosen, own(new[0])),
        pending=add_entries(state.pending, rows, own((new - old)[0])),
    )
