"""Fits that follow the plan of the route that a test is on. `conftest.py` sets the route."""

import functools
from typing import NamedTuple

import pytest
import scipy.sparse
from hypothesis import settings

import jaxsvm
from jaxsvm import Plan
from jaxsvm.kernels import Linear


class Route(NamedTuple):
    """A plan for the linear kernel and one for the others, for fits of at least so many rows."""

    plan: Plan | None = None
    linear: Plan | None = None
    least_rows: int = 0


def _routes(engine):
    def plan(algorithm, **fields):
        return Plan(algorithm, engine, **fields)

    return {
        "small": Route(plan("small", newton_rows=256), plan("small", newton_rows=256)),
        "interior": Route(plan("interior"), plan("linear")),
        "batched": Route(plan("batched"), plan("batched")),
        "decomposition": Route(plan("decomposition"), plan("lagrangian")),
        "cached": Route(plan("decomposition", cache_rows=512), plan("tall")),
    }


# Between them, these take every algorithm. The last has those that large compiled fits choose.
ROUTES = {"default": Route(), "gradient": Route(linear=Plan("gradient")), **_routes("numpy")}
ROUTES["compiled"] = Route(Plan("decomposition", "xla"), Plan("linear", "xla"), least_rows=257)
# Each shape compiles for seconds, so most tests take these only in the thorough profile.
COMPILED_ROUTES = {f"compiled {name}": route for name, route in _routes("xla").items()}
EARLY_DECOMPOSITION = Route(Plan("decomposition"), Plan("linear"), least_rows=257)

# For a test whose fits take no part in what it checks, or compile on every route.
one_route = pytest.mark.parametrize("route", ["default"], indirect=True)

current = [Route()]


def route_names():
    return [*ROUTES, *(COMPILED_ROUTES if settings().max_examples > 100 else ())]


def plan_for(kernel, X):
    route = current[-1]
    plan = route.linear if isinstance(kernel, Linear) else route.plan
    rows = X.shape[0] if scipy.sparse.issparse(X) else len(X) if hasattr(X, "__len__") else 0
    return plan if plan is None or rows >= route.least_rows else Plan(engine=plan.engine)


def fit(task, kernel, X, *arguments, **options):
    return getattr(jaxsvm, f"fit_{task}")(
        kernel, X, *arguments, **{"plan": plan_for(kernel, X)} | options
    )


fit_svc, fit_nu_svc, fit_svr, fit_nu_svr, fit_one_class = (
    functools.partial(fit, task) for task in ("svc", "nu_svc", "svr", "nu_svr", "one_class")
)
