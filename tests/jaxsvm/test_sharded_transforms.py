"""Fits and scores of arrays that are spread over four virtual devices.

The number of devices must be set before JAX starts, so the first test runs the others in a process.
"""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import RBF, Columns, Laplacian, Linear, Mapped
from tests.problems import KERNELS, clouds

IN_WORKER = os.environ.get("JAX_NUM_CPU_DEVICES") == "4"
XS, YS = (np.float32(part) for part in zip(*(clouds(24, seed) for seed in range(8)), strict=True))
ROWS = np.float32(clouds(9000)[0])
on_four = pytest.mark.skipif(not IN_WORKER, reason="the first test runs it on four devices")
HAS_SHARDED_VMAP = jax.__version_info__ >= (0, 10, 2)
needs_sharded_vmap = pytest.mark.skipif(
    not HAS_SHARDED_VMAP, reason="JAX cannot batch a select of sharded arrays"
)
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.skipif(IN_WORKER, reason="this is the process that it starts")
def test_on_four_devices():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    skipped = 1 if HAS_SHARDED_VMAP else 3
    assert done.returncode == 0 and f" passed, {skipped} skipped" in done.stdout, done.stdout


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("a", "b"))


def spread(mesh, array, axes=("a", "b")):
    return jax.device_put(array, NamedSharding(mesh, P(axes)))


def without_traffic(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-", compiled.as_text())
    return compiled(*arguments)


def scores(X, y, C=2.0):
    return jaxsvm.decision_function(jaxsvm.fit_svc(RBF(), X, y, C=C), X)


MODELS = {
    "combined": lambda: jaxsvm.fit_svc(KERNELS["combined"](0.5)[0], XS[0], YS[0]),
    "linear": lambda: jaxsvm.fit_svc(Linear(), XS[0], YS[0]),
    "classes": lambda: jaxsvm.fit_svc(RBF(), XS[0], np.arange(24) % 3, probability=True),
    "mapped": lambda: jaxsvm.fit_svr(
        Mapped(Laplacian(), jax.nn.tanh) + Columns(RBF(), [1]), XS[0], YS[0]
    ),
    "sparse": lambda: jaxsvm.Model.from_dual(RBF(0.5), scipy.sparse.csr_array(XS[0]), YS[0], 0.1),
}


@on_four
@pytest.mark.parametrize("name", MODELS)
def test_each_device_scores_its_own_rows(name, mesh):
    model = MODELS[name]()

    def both(X):
        return jaxsvm.decision_function(model, X), jaxsvm.predict(model, X)

    mapped = jax.shard_map(both, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    for function, axes in [(both, ("a", "b")), (mapped, "a")]:
        found = without_traffic(function, spread(mesh, ROWS, axes))
        assert found[0].sharding.spec[0] == axes
        assert_allclose(found[0], both(ROWS)[0], atol=1e-4)
        assert np.isclose(found[1], both(ROWS)[1], atol=1e-4).mean() > 0.999


@on_four
def test_the_gradient_of_sharded_scores_and_products(mesh):
    def total(gamma, X):
        return (
            jaxsvm.matvec(RBF(gamma), X, X, X[:, 0]).mean()
            + jaxsvm.gram(RBF(gamma), X, XS[0]).mean()
        )

    gradient = jax.jit(jax.grad(total, (0, 1)))
    for pair in zip(
        gradient(0.5, spread(mesh, ROWS[:400])), gradient(0.5, ROWS[:400]), strict=True
    ):
        assert_allclose(*pair, rtol=1e-4, atol=1e-5)


@on_four
@needs_sharded_vmap
def test_members_of_a_vmap_stay_on_their_devices(mesh):
    fits = jax.vmap(lambda X, y: jaxsvm.fit_svc(RBF(), X, y, C=2.0))
    models = without_traffic(fits, spread(mesh, XS), spread(mesh, YS))
    found = jax.vmap(jaxsvm.decision_function)(models, spread(mesh, XS))
    assert found.sharding.spec[0] == ("a", "b")
    assert_allclose(found, list(map(scores, XS, YS)), atol=1e-3)


@on_four
@needs_sharded_vmap
def test_gradients_through_sharded_fits_mask_a_failure(mesh):
    def losses(C, XS, YS):
        values = jax.vmap(scores, (0, 0, None))(XS, YS, C)
        return (jax.numpy.where(jax.numpy.isnan(values), 0, values) ** 2).sum(1)

    def total(C):
        return sum((scores(X, y, C) ** 2).sum() for X, y in zip(XS[1:], YS[1:], strict=True))

    labels = np.vstack([np.ones_like(YS[:1]), YS[1:]])
    mapped = jax.shard_map(losses, mesh=mesh, in_specs=(P(), P("a"), P("a")), out_specs=P("a"))
    given = 2.0, spread(mesh, XS, "a"), spread(mesh, labels, "a")
    for function in (losses, mapped):
        found = jax.jit(jax.grad(lambda *given, f=function: f(*given).sum()))(*given)
        assert found == pytest.approx((total(2.0001) - total(1.9999)) / 2e-4, rel=1e-3)


@on_four
@pytest.mark.parametrize("kernel", [RBF(0.5), Linear()], ids=repr)
def test_a_large_fit_inside_shard_map(kernel, mesh):
    X, y = clouds(600)

    def fit(X, y):
        return jaxsvm.fit_svc(kernel, X, y, plan=plan).info.objective[None]

    plan = jaxsvm.Plan("decomposition" if kernel != Linear() else "linear")
    mapped = jax.shard_map(fit, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    expected = [fit(X[own], y[own])[0] for own in (slice(300), slice(300, None))]
    assert_allclose(
        without_traffic(mapped, *(spread(mesh, a, "a") for a in (X, y))), expected, 1e-4
    )


@on_four
def test_one_fit_gathers_its_rows_and_calibrates(mesh):
    def fit(X, y):
        return jaxsvm.predict_proba(jaxsvm.fit_svc(RBF(), X, y, probability=True), X)

    expected = fit(XS[0], YS[0])
    assert_allclose(jax.jit(fit)(spread(mesh, XS[0]), spread(mesh, YS[0])), expected, atol=1e-3)
    mapped = jax.shard_map(fit, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    given = (spread(mesh, np.concatenate(part[:2]), "a") for part in (XS, YS))
    assert_allclose(np.asarray(jax.jit(mapped)(*given))[:24], expected, atol=1e-3)


@on_four
def test_the_mesh_option_inside_set_mesh(mesh):
    X, y = clouds(400)
    with jax.set_mesh(mesh):
        found = jaxsvm.decision_function(
            jaxsvm.fit_svc(RBF(), X, y, C=2.0, mesh=mesh), X, mesh=mesh
        )
    assert_allclose(found, scores(X, y), atol=5e-3)


WIDE = scipy.sparse.random_array((1200, 5000), density=0.002, random_state=0)
LARGE_FITS = {
    "shrinking": lambda C: jaxsvm.fit_svc(RBF(), *clouds(5000), C=C),
    "cached": lambda C: jaxsvm.fit_nu_svr(Laplacian(), *clouds(600, features=200), C=C),
    "sparse": lambda C: jaxsvm.fit_svc(RBF(), WIDE, clouds(1200)[1], C=C),
    "sparse linear": lambda C: jaxsvm.fit_svc(Linear(), WIDE, clouds(1200)[1], C=C),
    "wide linear": lambda C: jaxsvm.fit_svr(Linear(), *clouds(300, features=400), C=C),
    "squared": lambda C: jaxsvm.fit_svc(
        KERNELS["custom"](0.5)[0], *clouds(), C=C, loss="squared_hinge"
    ),
}


@on_four
@pytest.mark.parametrize("name", LARGE_FITS)
def test_every_route_and_its_gradient_pass_the_checks_of_shard_map(name, mesh):
    def slope(C):
        return jax.grad(lambda C: LARGE_FITS[name](C[0]).intercept)(C)

    mapped = jax.shard_map(slope, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    assert jax.eval_shape(mapped, spread(mesh, np.ones(2), "a")).shape == (2,)
