"""Derivatives of scores match finite differences of the reference's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm import Model, decision_function
from jaxsvm.kernels import RBF, Laplacian, Linear, Matern32, Matern52, Precomputed
from tests.problems import KERNELS, clouds

X, Y = clouds(20)
COEF = np.random.default_rng(0).normal(size=20)
NEW = clouds(1, seed=1)[0][0]


def differences(function, point, step):
    """The Jacobian, with the input's axis last."""
    moves = step * np.eye(len(point))
    return np.stack([function(point + h) - function(point - h) for h in moves], -1) / (2 * step)


@jax.jit
def derivatives(model, x):
    by_model, by_point = jax.grad(decision_function, (0, 1))(model, x)
    return by_model, by_point, jax.hessian(decision_function, 1)(model, x)


@pytest.mark.parametrize("name", KERNELS)
def test_gradients_and_hessians_at_a_new_point_and_at_a_training_point(name, x64):
    kernel, gram = KERNELS[name](0.5)
    model = Model.from_dual(kernel, X, COEF, 0.3)
    for x in (NEW, X[4]):
        by_model, by_point, hessian = derivatives(model, x)
        coef = COEF.copy()
        if name == "laplacian" and x is not NEW:
            coef[4] = 0  # its cusp is taken to be flat

        def slope(x, coef=coef):
            return differences(lambda x: gram([x], X)[0] @ coef, x, 1e-5)

        assert_allclose(by_point, slope(x), atol=1e-7)
        assert_allclose(hessian, differences(slope, x, 1e-5), atol=1e-4)
        assert_allclose(by_model.dual_coef, gram([x], X)[0], atol=1e-12)
        assert by_model.intercept == 1
        assert_allclose(
            by_model.support_vectors[7],
            differences(lambda z, x=x: COEF[7] * gram([x], [z])[0, 0], X[7], 1e-5),
            atol=1e-7,
        )

        # The kernel's leaves all move with one gamma.
        above, below = (KERNELS[name](0.5 + h) for h in (1e-6, -1e-6))
        moves = jax.tree.map(
            lambda g, a, b: np.sum(g * (a - b)), by_model.kernel, above[0], below[0]
        )
        change = (above[1]([x], X) - below[1]([x], X))[0] @ COEF
        assert sum(jax.tree.leaves(moves)) == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "curvature"), [(RBF, -2), (Matern32, -3), (Matern52, -5 / 3), (Laplacian, 0)]
)
def test_the_hessian_at_a_training_point_is_exact(kind, curvature, either_precision):
    model = Model.from_dual(kind(0.5), X, COEF, 0.3)
    for row in range(len(X)):
        _, gradient, hessian = derivatives(model.replace(dual_coef=np.eye(20)[row]), X[row])
        assert_allclose(gradient, 0, atol=1e-5)
        assert_allclose(hessian, 0.5 * curvature * np.eye(3), atol=1e-5)


def test_the_jacobian_of_a_batch_in_both_modes():
    (kernel, gram), batch = KERNELS["rbf"](0.5), X[:4]
    model = Model.from_dual(kernel, X, COEF, 0.3)
    expected = differences(lambda flat: gram(flat.reshape(4, 3), X) @ COEF, batch.ravel(), 1e-5)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for mode in (jax.jacfwd, jax.jacrev):
            jacobian = jax.jit(mode(lambda rows: decision_function(model, rows)))(batch)
            assert_allclose(jacobian.reshape(4, 12), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["rbf", "custom"])
def test_the_gradient_of_a_large_batch_takes_bounded_memory(name):
    rows, vectors = 100_000, 10_000
    model = Model.from_dual(KERNELS[name](0.5)[0], *clouds(vectors), 0.0)
    gradient = jax.grad(lambda model, X: jnp.sum(decision_function(model, X) ** 2), (0, 1))
    compiled = jax.jit(gradient).lower(model, jax.ShapeDtypeStruct((rows, 3), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * vectors / 100


def test_a_precomputed_model_scores_under_a_transform():
    model = Model.from_dual(Precomputed(), X @ X.T, COEF * (Y > 0), 0.3)
    value, gradient = jax.jit(jax.value_and_grad(decision_function, 1))(model, X @ NEW)
    assert value == pytest.approx(X @ NEW @ (COEF * (Y > 0)) + 0.3, abs=1e-5)
    assert_allclose(gradient, COEF * (Y > 0), rtol=1e-6)


def test_a_model_from_weights_has_a_score_for_each_hyperplane():
    assert_allclose(decision_function(Model.from_weights(X[0], 0.3), X), X @ X[0] + 0.3)
    model, scores = Model.from_weights(X[:4], COEF[:4]), X @ X[:4].T + COEF[:4]
    assert_allclose(decision_function(model, X), scores)
    assert_allclose(jaxsvm.predict(model, X), scores.argmax(1))
    with pytest.raises(ValueError, match="one row of weights"):
        Model.from_weights(X[:2], 0.0)


def test_a_precomputed_matrix_cannot_score_svdd():
    with pytest.raises(TypeError, match="SVDD needs"):
        Model.from_dual(Precomputed(), X @ X.T, COEF, 0.3, "svdd")


def test_linear_weights_follow_the_coefficients_and_survive_float32():
    model = jaxsvm.fit_svc(Linear(), 100 + X, Y, C=10)
    assert_allclose(model.replace(dual_coef=2 * model.dual_coef).weights, 2 * model.weights)
    rounded = jax.tree.map(np.float32, model)
    assert_allclose(rounded.weights, model.weights, rtol=1e-7)
    with pytest.raises(AttributeError, match="Only a Linear kernel has weights"):
        _ = model.replace(kernel=RBF(0.5)).weights
