"""Kernels match the reference, and behave as pytrees under JAX's transforms."""

import dataclasses
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import gram
from jaxsvm.kernels import RBF, Custom, Kernel, Laplacian, Linear, Matern32, Matern52, Polynomial
from jaxsvm.testing import check_kernel, overlapping_data
from tests.problems import KERNELS, SMALL, clouds

X, Y = clouds()


@pytest.mark.parametrize("name", KERNELS)
@given(overlapping_data(SMALL, scale=(1e-3, 1e3)), st.floats(-3, 2))
def test_gram_matrices_match_the_reference_and_are_valid(name, data, exponent):
    X = data[0]
    kernel, expected = KERNELS[name](float(10**exponent / X.var()))
    for sets in ((X, X), (X[:7], X[5:])):
        K = expected(*sets)
        assert_allclose(gram(kernel, *sets), K, rtol=0, atol=1e-9 * abs(K).max())
    assert_array_equal(gram(kernel, X), gram(kernel, X).T)
    check_kernel(kernel, X, semidefinite=name != "sigmoid")


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
def test_many_features_and_several_tiles(name):
    kernel, expected = KERNELS[name](0.01)
    X = clouds(1100, features=70)[0]
    assert_allclose(gram(kernel, X), expected(X, X), atol=1e-12)


def test_length_scales_and_defaults():
    x, z = np.array([1.0, 2.0]), np.array([4.0, 6.0])
    assert RBF.from_sigma(5.0)(x, z) == pytest.approx(np.exp(-0.5))
    assert RBF.from_sigma([3.0, 4.0])(x, z) == pytest.approx(np.exp(-1))
    assert Laplacian.from_sigma(5.0)(x, z) == pytest.approx(np.exp(-1))
    assert Polynomial(degree=5)(x, z) == pytest.approx(17.0**5)
    assert (np.float64(2) * Linear())(x, z) == (Linear() * 2)(x, z) == 32


def test_a_rule_for_gamma_needs_a_fit():
    for call in (lambda: RBF()(X[0], X[1]), lambda: gram(2 * RBF("auto"), X)):
        with pytest.raises(ValueError, match="Only a fit can work out gamma"):
            call()


def test_a_subclass_is_a_kernel_with_differentiable_fields():
    class Wave(Kernel):
        frequency: float

        def __call__(self, x, z):
            return jnp.cos(self.frequency * (x[0] - z[0]))

    difference = X[:, :1] - X[:, 0]
    assert_allclose(gram(Wave(2.0), X), np.cos(2 * difference), atol=1e-12)
    slope = jax.jit(jax.grad(lambda kernel: gram(kernel, X).sum()))(Wave(2.0)).frequency
    assert slope == pytest.approx(-(difference * np.sin(2 * difference)).sum(), rel=1e-4)


def test_a_kernel_must_return_one_number():
    with pytest.raises(ValueError, match="must return a scalar"):
        gram(Custom(lambda x, z: x * z), X)


def test_each_kernel_has_a_tree_structure_of_its_own():
    a, b = RBF(0.5), Laplacian(0.5)
    kernels = [a, b, Matern32(0.5), Matern52(0.5), a + b, a * b, b + a, RBF("auto"), RBF("scale")]
    kernels += [Polynomial(2), Polynomial(3), Custom(jnp.dot), Custom(jnp.vdot)]
    for first, second in itertools.combinations(map(jax.tree.structure, kernels), 2):
        assert first != second
    value = jax.jit(lambda kernel: kernel(X[0], X[1]))
    assert len({float(value(kernel)) for kernel in kernels[:6]}) == 6


def test_kernels_are_immutable_and_pickle():
    kernel = 2 * RBF(0.5) + Polynomial(2)
    assert pickle.loads(pickle.dumps(kernel)) == kernel
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.left = Linear()


def test_gram_under_jit_vmap_and_grad(either_precision):
    gammas, expected = np.array([0.1, 0.5, 2.0]), KERNELS["matern52"]
    mean = jax.value_and_grad(lambda kernel: gram(kernel, X).mean())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        values, slopes = jax.jit(jax.vmap(mean))(Matern52(gammas))
    for gamma, value, slope in zip(gammas, values, slopes.gamma, strict=True):
        below, at, above = (expected(gamma + h)[1](X, X).mean() for h in (-1e-6, 0, 1e-6))
        assert (value, slope) == pytest.approx((at, (above - below) / 2e-6), rel=1e-5)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "per-feature"])
def test_no_temporary_has_an_entry_for_each_pair_and_feature(name):
    rows = jax.ShapeDtypeStruct((1000, 200), np.float32)

    def scratch(function, *first):
        compiled = jax.jit(function).lower(*first, rows, rows).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    workspace = scratch(
        lambda X, Z: jnp.matmul(X, Z.T, precision="highest")
    )  # a GPU's BLAS has one
    assert scratch(gram, KERNELS[name](0.5)[0]) - workspace < 4 * 1000 * 1000 * 200 / 20


@pytest.mark.parametrize("kernel", [KERNELS["combined"](0.5)[0], Custom(jnp.dot)])
def test_products_ask_for_the_highest_precision(kernel):
    program = jax.jit(jax.grad(lambda X: gram(kernel, X).sum())).lower(X).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_optax_improves_a_kernel_and_a_whole_model():
    model = jaxsvm.fit_svc(RBF(0.5), X, Y)

    def loss(model):
        return jnp.mean((jaxsvm.decision_function(model, X) - Y) ** 2)

    optimiser = optax.adam(1e-3)

    @jax.jit
    def step(model):
        before, gradient = jax.value_and_grad(loss)(model)
        return before, optax.apply_updates(
            model, optimiser.update(gradient, optimiser.init(model))[0]
        )

    before, updated = step(model)
    assert loss(updated) < before
    assert abs(updated.kernel.gamma - 0.5) == pytest.approx(1e-3, rel=1e-2)
    assert_array_equal(updated.support, model.support)
    assert updated.info.converged
