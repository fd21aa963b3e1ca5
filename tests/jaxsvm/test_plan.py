"""The plan is a value that users can see and replace, and that depends only on the arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import Plan, plan_fit
from jaxsvm.kernels import RBF, Custom, Laplacian, Linear, Polynomial, Precomputed
from jaxsvm.sklearn import SVC, SVCCV, SVR, OneClassSVM
from tests.problems import KERNELS, PARAMETERS, TASKS, clouds, data_for, fit

X, y = clouds()


def plan_for(kernel, rows, features, classes=2, **options):
    X = np.broadcast_to(np.zeros(features), (rows, features))
    return plan_fit(kernel, X, np.arange(rows) % classes, **options)


@pytest.mark.parametrize(
    ("kernel", "shape", "algorithm", "engine", "fallback"),
    [
        (RBF(1.0), (100, 5), "small", "numpy", "interior"),
        (RBF(1.0), (2000, 5), "batched", "numpy", "decomposition"),
        (RBF(1.0), (10_000, 5, 20), "batched", "numpy", "decomposition"),
        (RBF(1.0), (20_000, 5), "decomposition", "numpy", "decomposition"),
        (RBF(1.0), (100_000, 5), "decomposition", "numpy", "decomposition"),
        (Polynomial(), (100_000, 5), "decomposition", "numpy", None),
        (Laplacian(1.0), (30_000, 5), "decomposition", "xla", None),
        (RBF(1.0), (300_000, 5), "decomposition", "xla", "decomposition"),
        (Custom(jnp.dot), (2000, 5), "decomposition", "xla", None),
        (Linear(), (100, 5), "small", "numpy", "linear"),
        (Linear(), (2000, 5), "lagrangian", "numpy", "linear"),
        (Linear(), (2000, 3000), "linear", "numpy", None),
        (Linear(), (60_000, 5), "tall", "numpy", "linear"),
        (Linear(), (1_000_000, 5), "tall", "numpy", "linear"),
    ],
)
def test_the_shape_chooses_the_route(kernel, shape, algorithm, engine, fallback):
    plan = plan_for(kernel, *shape)
    assert (plan.algorithm, plan.engine) == (algorithm, engine)
    assert (plan.fallback and plan.fallback.algorithm) == fallback


def test_compile_chooses_the_engine_wherever_both_can_work():
    assert plan_fit(RBF(), X, y, compile=True).engine == "xla"
    assert plan_for(RBF(1.0), 300_000, 5, compile=False).engine == "numpy"
    assert plan_fit(RBF(), jnp.asarray(X), y).engine == "xla"
    assert plan_fit(RBF(), jnp.asarray(X), y, compile=False).engine == "numpy"
    assert plan_fit(Custom(jnp.dot), X, y, compile=False).engine == "xla"
    seen = []
    jax.eval_shape(lambda X: seen.append(plan_fit(RBF(), X, y, compile=False)), X)
    assert seen[0].engine == "xla"


def test_the_plan_that_is_shown_is_the_one_that_is_followed():
    X, y = clouds(3000)
    plan = plan_fit(RBF(), X, y)
    default, same = (jaxsvm.fit_svc(RBF(), X, y, plan=given) for given in (None, plan))
    assert_array_equal(default.dual_coef, same.dual_coef)
    other = jaxsvm.fit_svc(RBF(), X, y, plan=dataclasses.replace(plan, working_set=64))
    assert other.info.iterations != default.info.iterations
    assert other.info.objective == pytest.approx(default.info.objective, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"plan": Plan("fastest")}, ValueError, "algorithm must be one of"),
        (lambda: {"plan": Plan(engine="jax")}, ValueError, "engine must be one of"),
        (lambda: {"plan": Plan(working_set=2.5)}, ValueError, "working_set must be a whole"),
        (lambda: {"plan": Plan("linear")}, ValueError, "needs the Linear kernel"),
        (lambda: {"plan": "small"}, TypeError, "plan must be a jaxsvm.Plan"),
        (lambda: {"compile": "yes"}, ValueError, "compile must be True, False or None"),
    ],
)
def test_a_bad_choice_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        jaxsvm.fit_svc(RBF(), X, y, **options())


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "custom"])
@pytest.mark.parametrize("rows", [60, 2700])
def test_numpy_input_compiles_nothing(name, rows, compilations):
    X, y = clouds(rows)
    kernel = KERNELS[name](0.5)[0]
    model = jaxsvm.fit_svc(kernel, X, y)
    for score in (jaxsvm.predict, jaxsvm.decision_function):
        score(model, X)
    jaxsvm.gram(kernel, X[:300])
    assert compilations == []


def test_nor_do_the_other_kinds_of_fit(compilations):
    for task in TASKS:
        jaxsvm.predict(fit(task, RBF(), *data_for(task), **PARAMETERS[task]), X)
    sparse = scipy.sparse.random_array((300, 9000), density=0.002, random_state=0)
    for kernel in RBF(), Linear():
        jaxsvm.predict(jaxsvm.fit_svc(kernel, sparse, np.arange(300) % 2), sparse)
    jaxsvm.predict(jaxsvm.fit_svc(Precomputed(), X @ X.T, y), X @ X.T)
    jaxsvm.predict(jaxsvm.fit_nystroem(jaxsvm.fit_svc, RBF(), X, y, landmarks=9), X)
    SVCCV(probability=True, cv=2).fit(X, np.arange(60) % 3).predict_proba(X)
    assert compilations == []


@pytest.mark.parametrize("estimator", [SVC, SVR, OneClassSVM, SVCCV])
def test_an_estimator_compiles_when_asked(estimator, compilations):
    wide = np.tile(X, 5 + [SVC, SVR, OneClassSVM, SVCCV].index(estimator))  # a shape of its own
    plain = estimator().fit(wide, y).predict(wide)
    assert compilations == []
    compiled = estimator(compile=True).fit(wide, y)
    assert compilations
    compilations.clear()
    assert_allclose(compiled.predict(wide[:1]), plain[:1], atol=1e-6)
    assert compilations == []  # one row is done before a compiled call would have begun
    assert_allclose(compiled.predict(np.tile(wide, (40, 1)))[:60], plain, atol=1e-6)
    assert compilations
