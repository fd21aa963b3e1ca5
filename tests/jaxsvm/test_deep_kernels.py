"""`Mapped` and `Columns` against the same done by hand, and kernels that hold networks."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import decision_function, fit_svc, gram
from jaxsvm.kernels import RBF, Columns, Custom, Linear, Mapped
from reference import kernels as of
from tests.problems import clouds

pytestmark = pytest.mark.usefixtures("quick_compilation")
X, Y = clouds(40)
W = np.random.default_rng(0).normal(size=(3, 4))


def layer(x, weights):
    return jnp.tanh(x @ weights)


def loss(kernel, X):
    return (decision_function(fit_svc(kernel, X[:30], Y[:30]), X[30:]) ** 2).sum()


@pytest.mark.parametrize("inner", [RBF(), Linear()], ids=repr)
def test_a_wrapper_takes_the_route_of_its_inner_kernel(inner):
    X, y = clouds(1500)
    for kernel, rows in [
        (Columns(inner, [True, False, True]), X[:, ::2]),
        (Mapped(inner, layer, W), np.tanh(X @ W)),
    ]:
        assert jaxsvm.plan_fit(kernel, X, y) == jaxsvm.plan_fit(inner, rows, y)
        model, by_hand = fit_svc(kernel, X, y, tol=1e-6), fit_svc(inner, rows, y, tol=1e-6)
        assert_array_equal(model.support_vectors, X[model.support])
        assert_allclose(decision_function(model, X), decision_function(by_hand, rows), atol=1e-4)
        assert_array_equal(jaxsvm.predict(model, X), jaxsvm.predict(by_hand, rows))
        grids = (jaxsvm.grid_search([k], Z[:200], y[:200]) for k, Z in [(kernel, X), (inner, rows)])
        assert_array_equal(*(grid.scores for grid in grids))


@pytest.mark.parametrize("mask", [[True, False], [True, False, True, False]])
def test_a_mask_of_the_wrong_length_is_refused(mask):
    for use in gram, lambda kernel, X: fit_svc(kernel, X, Y):
        with pytest.raises(ValueError, match=f"mask for {len(mask)} features, but X has 3"):
            use(Columns(RBF(1.0), mask), X)


def test_the_gradient_of_a_deep_kernel_is_that_of_mapping_by_hand():
    ours = jax.grad(lambda W: loss(Mapped(RBF(), layer, W), X))(W)
    assert_allclose(ours, jax.grad(lambda W: loss(RBF(), layer(X, W)))(W), atol=1e-4)


def test_constant_rows_are_mapped_inside_grad_and_vmap():
    model = jaxsvm.Model.from_dual(Mapped(Linear(), layer, W), X, Y, 0.0)
    split = model.replace(support_remainders=np.zeros_like(X))
    expected = W @ (Y @ np.tanh(X @ W) / np.cosh(X[0] @ W) ** 2)
    for each in (model, split):
        assert_allclose(jax.grad(decision_function, 1)(each, X[0]), expected, atol=1e-4)
    scaled = jax.vmap(lambda w: w * jaxsvm.diag(Custom(jnp.dot), X), axis_name="members")
    assert_allclose(scaled(jnp.ones(2))[1], (X * X).sum(1), rtol=1e-6)


def test_dates_beside_a_traced_map_keep_their_digits():
    rows = np.column_stack([X, 20240101 + np.arange(40) / 4])

    def kernel(W):
        return Columns(Mapped(RBF(0.5), layer, W), range(3)) * Columns(RBF(1.0), [3])

    assert_allclose(jax.jit(lambda W: gram(kernel(W), rows))(W), gram(kernel(W), rows), atol=1e-5)


def test_a_function_may_close_over_traced_values(either_precision):
    def closed(gamma):
        return Custom(lambda x, z: jnp.exp(-gamma * ((x - z) ** 2).sum()))

    expected = jax.value_and_grad(lambda gamma: loss(RBF(gamma), X))(0.5)
    assert_allclose(jax.value_and_grad(lambda gamma: loss(closed(gamma), X))(0.5), expected, 1e-4)
    both = jax.jit(jax.vmap(jax.grad(lambda gamma: gram(closed(gamma), X).sum())))(jnp.ones(2))
    assert_allclose(both, -(of.squared_distances(X, X, 1) * of.rbf(X, X, 1)).sum(), 1e-5)


def test_a_model_keeps_what_its_kernel_closed_over():
    with jax.checking_leaks():
        model = jax.jit(lambda W: fit_svc(Mapped(RBF(0.5), lambda x: layer(x, W)), X, Y))(W)
    expected = fit_svc(Mapped(RBF(0.5), layer, W), X, Y)
    assert_allclose(decision_function(model, X), decision_function(expected, X), atol=1e-4)


def network(library):
    """A function of (x, params), and its params."""
    key = jax.random.key(0)
    if library == "equinox":
        layers = [equinox.nn.MLP(3, 2, 4, 1, key=key), equinox.nn.Dropout(inference=True)]
        return lambda x, net: net(x), equinox.nn.Sequential(layers)
    # Flax's releases lag those of JAX, whose private names it uses.
    flax = pytest.importorskip(f"flax.{library}", exc_type=ImportError)
    if library == "linen":
        dense = flax.Dense(2)
        return lambda x, params: dense.apply(params, x), dense.init(key, X[0])
    rngs = flax.Rngs(0)
    dropout = flax.Dropout(0.5, deterministic=True, rngs=rngs)
    return lambda x, net: net(x), flax.Sequential(flax.Linear(3, 2, rngs=rngs), jnp.tanh, dropout)


@pytest.mark.parametrize("library", ["equinox", "linen", "nnx"])
def test_modules_serve_as_parameters(library):
    apply, params = network(library)
    mapped = Mapped(RBF(0.5), apply, params)
    custom = Custom(lambda x, z, net: RBF(0.5)(apply(x, net), apply(z, net)), params)
    rows = np.array([apply(jnp.asarray(x), params) for x in X])
    for kernel in (mapped, custom):
        assert_allclose(gram(kernel, X), of.rbf(rows, rows, 0.5), atol=1e-5)
        assert loss(kernel, X) == pytest.approx(loss(RBF(0.5), rows), rel=1e-3)
    gradient = jax.jit(lambda kernel: equinox.filter_grad(loss)(kernel, X))
    first, second = (jax.tree.leaves(gradient(kernel).params) for kernel in (mapped, custom))
    assert max(abs(leaf).max() for leaf in first) > 0.01
    for ours, theirs in zip(first, second, strict=True):
        assert_allclose(ours, theirs, atol=1e-3)


def test_a_function_that_cannot_be_traced_gets_advice():
    with pytest.raises(TypeError, match="numpy in place of NumPy"):
        fit_svc(Custom(lambda x, z: np.exp(np.asarray(x) @ z)), X, Y)
