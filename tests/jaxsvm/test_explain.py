import jax
import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm import (
    binary_scores,
    decision_function,
    fit_svc,
    influence,
    nearest_across,
    predict,
    saliency,
)
from jaxsvm.kernels import RBF, Linear, Precomputed
from jaxsvm.sparse import SparseRows
from tests.problems import SMALL, clouds

KERNEL = RBF(0.5)
X, Y = clouds()
THREE = np.array(["a", "b", "c"])[(Y > 0) + (X[:, 1] > 0.5) * 1]
POINTS = clouds(4, seed=5)[0]
OFFSET = np.array([1e9, 0, 0])


def differences(function, at, step=1e-5):
    moves = step * np.eye(at.shape[-1])
    return np.stack([function(at + m) - function(at - m) for m in moves], -1) / (2 * step)


def test_saliency_is_the_gradient_even_far_from_the_origin(either_precision):
    model = fit_svc(KERNEL, X, Y)
    expected = differences(lambda x: decision_function(model, x), POINTS)
    np.testing.assert_allclose(saliency(model, POINTS), expected, atol=1e-8)
    far = fit_svc(KERNEL, X + OFFSET, Y)
    np.testing.assert_allclose(saliency(far, POINTS + OFFSET), expected, atol=1e-5)
    np.testing.assert_allclose(saliency(model, scipy.sparse.csr_array(POINTS)), expected, atol=1e-8)
    np.testing.assert_allclose(saliency(model, POINTS, classes=(-1, 1)), -expected, atol=1e-8)


def test_saliency_with_sparse_support_vectors():
    model = fit_svc(KERNEL, X, Y)
    sparse = SparseRows.from_scipy(scipy.sparse.csr_array(model.support_vectors))
    found = saliency(model.replace(support_vectors=sparse), POINTS)
    np.testing.assert_allclose(found, saliency(model, POINTS), atol=1e-10)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_saliency_of_one_class_over_another(multiclass):
    model = fit_svc(KERNEL, X, THREE, multiclass=multiclass)

    def leads(x):
        """Entry [a, b] is the lead of class a over class b."""
        scores = binary_scores(model, x)
        if multiclass == "ovr":
            return scores[:, None] - scores[None]
        upper = np.zeros((3, 3))
        upper[np.triu_indices(3, 1)] = scores
        return upper - upper.T

    named, default = saliency(model, POINTS, classes=("c", "a")), saliency(model, POINTS)
    for i, x in enumerate(POINTS):
        gradients, own = differences(leads, x), "abc".index(predict(model, x))
        rival = np.where(np.arange(3) == own, np.inf, leads(x)[own]).argmin()
        np.testing.assert_allclose(named[i], gradients[2, 0], atol=1e-8)
        np.testing.assert_allclose(default[i], gradients[own, rival], atol=1e-8)


@pytest.mark.parametrize("scale", [1.0, np.array([0.1, 3.0, 0.0])])
def test_nearest_point_across_a_plane_is_the_projection(scale):
    model = fit_svc(Linear(), X, Y)
    for x in POINTS:
        normal = scale**2 * model.weights
        expected = x - decision_function(model, x) * normal / (normal @ model.weights)
        np.testing.assert_allclose(nearest_across(model, x, scale), expected, atol=1e-4)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: fit_svc(KERNEL, X, Y),
        lambda: fit_svc(KERNEL, X, THREE),
        lambda: jaxsvm.fit_one_class(KERNEL, X, 0.3),
    ],
)
def test_no_point_across_is_nearer(fit):
    model, directions = fit(), np.random.default_rng(1).normal(size=(2000, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    for x in POINTS:
        found = nearest_across(model, x)
        assert predict(model, found) != predict(model, x)
        sphere = x + 0.999 * np.linalg.norm(found - x) * directions
        assert (predict(model, sphere) == predict(model, x)).all()


def test_nearest_point_ignores_an_offset():
    near = nearest_across(fit_svc(KERNEL, X, Y), POINTS[0])
    far = nearest_across(fit_svc(KERNEL, X + OFFSET, Y), POINTS[0] + OFFSET)
    np.testing.assert_allclose(far - OFFSET, near, atol=2e-3)


@pytest.mark.parametrize("offset", [0, OFFSET])
def test_influence_is_the_change_on_refitting(offset):
    weight, labels = np.random.default_rng(0).uniform(0.5, 2, SMALL), np.where(Y > 0, "yes", "no")
    given = {"at": POINTS + offset, "C": 0.7, "sample_weight": weight}
    found = influence(fit_svc, KERNEL, X + offset, labels, **given)
    expected = differences(
        lambda w: decision_function(fit_svc(KERNEL, X, Y, 0.7, w), POINTS), weight, 1e-4
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert abs(expected).max() > 0.05


def test_influence_refuses_a_fit_that_did_not_converge():
    with pytest.warns(jaxsvm.ConvergenceWarning), pytest.raises(ValueError, match="converged"):
        influence(fit_svc, KERNEL, X, Y, at=POINTS, max_iter=2)


def test_bad_input_is_named():
    model = fit_svc(KERNEL, X, Y)
    with pytest.raises(ValueError, match="classes must be two of"):
        saliency(model, POINTS, classes=(1, 2))
    with pytest.raises(ValueError, match="one point"):
        nearest_across(model, POINTS)
    with pytest.raises(ValueError, match="scale must not be negative"):
        nearest_across(model, POINTS[0], -1.0)
    with pytest.raises(ValueError, match="no boundary"):
        nearest_across(model.replace(task="svr", labels=None), POINTS[0])
    with pytest.raises(ValueError, match="No point was found"):
        nearest_across(model.replace(intercept=np.float64(1e3)), POINTS[0])
    with pytest.raises(TypeError, match="precomputed kernel"):
        saliency(model.replace(kernel=Precomputed()), POINTS)
    with pytest.raises(TypeError, match="concrete arrays"):
        jax.jit(lambda x: saliency(model, x))(POINTS)
