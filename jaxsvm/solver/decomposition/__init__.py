"""One large problem: two-level SMO in epochs, with shrinking or a cache of kernel rows.

`rounds` does the work of an epoch, `epochs` chooses what comes next, `newton` takes over when SMO
crawls, and `certificate` checks the answer in float64.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from jaxsvm.backend.engine import namespace, switch, while_loop
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.kernels.blocks import has_product_form
from jaxsvm.kernels.distances import Method
from jaxsvm.solver.dataset import Dataset
from jaxsvm.solver.decomposition import cache, certificate, epochs, newton, rounds
from jaxsvm.solver.decomposition.cache import Cache
from jaxsvm.solver.decomposition.certificate import finish as finish
from jaxsvm.solver.decomposition.epochs import init as init
from jaxsvm.solver.decomposition.state import Phase, State
from jaxsvm.solver.geometry import Geometry
from jaxsvm.solver.plan import Plan
from jaxsvm.solver.problem import Problem, Progress

_Steps = dict[Phase, Callable[[Problem, State], State]]
_BOOKKEEPING: _Steps = {Phase.PLAN: epochs.next_epoch, Phase.CERTIFY: certificate.certify}
_NEWTON = {Phase.ADMM: newton.admm_step, Phase.INTERIOR: newton.interior_step}


def prepare(dataset: Dataset, plan: Plan) -> tuple[Geometry, Cache | None]:
    in_float32 = plan.precision == "float32"
    # Float64 features beside the float32 ones would triple their memory, for a rare fallback.
    stored = in_float32 or not has_product_form(dataset.kernel)
    geometry = dataset.geometry(
        Method.FLOAT32 if in_float32 else dataset.tolerance, stored, subset=True
    ).replace(tile_scale=plan.tile_scale)
    if not plan.cache_rows:
        return geometry, None
    spare = vars(dataset.spare).pop("cache", None)
    if spare is not None and spare.rows.shape[-2:] == (plan.cache_rows, dataset.place.size):
        return geometry, dataset.place.run(cache.cleared, spare, donate=(0,))
    return geometry, dataset.place.run(
        cache.empty, geometry.rows, slots=plan.cache_rows, dtype=geometry.dtype
    )


def progress(problem: Problem, state: State) -> Progress:
    """Stage 0 is SMO with its bookkeeping. Each kind and size of Newton step has its own."""
    xp, counters, sizes = namespace(state.scalars), state.counters, problem.plan.newton_sizes
    size = (
        xp.minimum(counters.newton_size, state.coef.size * problem.data.devices.size)
        > np.array(sizes[:-1])
    ).sum()
    is_admm, is_interior = (counters.phase == phase.value for phase in _NEWTON)
    stage = xp.where(is_admm | is_interior, 1 + 2 * size + is_interior, 0)
    return Progress(counters.phase >= Phase.DONE.value, counters.violation, counters.work, stage)


def advance(problem: Problem, state: State, budget: Scalar, stage: int | None) -> State:
    plan, state = problem.plan, state.update(work=0)
    if stage:
        size, kind = divmod(stage - 1, 2)
        return [*_NEWTON.values()][kind](problem, state, plan.newton_sizes[size])
    steps = dict(_BOOKKEEPING)
    if stage is None:
        for phase, step in _NEWTON.items():
            if plan.admm_tries if phase == Phase.ADMM else not problem.data.in_float32:
                steps[phase] = functools.partial(step, size=plan.newton_rows)
    work, *others = (functools.partial(step, problem) for step in (rounds.work, *steps.values()))

    def is_next(phases: list[Phase], state: State) -> Array:
        counters = state.counters
        matches = (counters.phase == phase.value for phase in phases)
        return functools.reduce(operator.or_, matches) & (counters.work < budget)

    def work_then_other(state: State) -> State:
        # A loop of its own, and no cache in the switch: XLA then updates the cache in place.
        state = while_loop(functools.partial(is_next, [Phase.WORK]), work, state)
        due = sum(np.int32(k) * is_next([phase], state) for k, phase in enumerate(steps, 1))
        branches: list[Callable[[State], State]] = [lambda state: state, *others]
        after = switch(due, branches, state._replace(cache=None))
        return after._replace(cache=state.cache)

    return while_loop(functools.partial(is_next, [Phase.WORK, *steps]), work_then_other, state)
