"""Concrete scoring gives one answer, in float32 or float64, on either engine."""

import functools

import numpy as np
import pytest

import jaxsvm
from jaxsvm.kernels import RBF
from tests.problems import clouds

X, y = clouds(5000)


@pytest.fixture(params=[False, True], ids=["numpy", "xla"])
def predict(request):
    return functools.partial(jaxsvm.predict, compile=request.param)


def near_the_boundary(model, points, halvings):
    """Points on both sides of it, by bisection."""
    positive = jaxsvm.decision_function(model, points) > 0
    inside, outside = points[positive][:500], points[~positive][:500]
    for _ in range(halvings):
        middle = (inside + outside) / 2
        positive = jaxsvm.decision_function(model, middle)[:, None] > 0
        inside, outside = np.where(positive, middle, inside), np.where(positive, outside, middle)
    return np.vstack([inside, outside])


def test_float32_screening_predicts_what_float64_scores_say(predict):
    model = jaxsvm.fit_svc(RBF(0.5), X, y)
    points = np.vstack([near_the_boundary(model, X, 28), X[:3000]])
    expected = np.where(jaxsvm.decision_function(model, points) > 0, 1, -1)
    np.testing.assert_array_equal(predict(model, points), expected)


@pytest.mark.parametrize("distinct", [4, 16_000])
def test_screening_allows_for_errors_that_pile_up(distinct, predict):
    """Vectors sorted by class, under a wide kernel, make partial sums far larger than a score."""
    signs = np.repeat([-0.7, 0.7], 8000)
    vectors = clouds(distinct)[0].repeat(len(signs) // distinct, axis=0)
    model = jaxsvm.Model.from_dual(RBF(1e-3), vectors, signs, 0.0)
    model = model.replace(intercept=-np.median(jaxsvm.decision_function(model, X[:2000])))
    points = near_the_boundary(model, X[:2000], 12)
    expected = np.where(jaxsvm.decision_function(model, points) > 0, 1, -1)
    np.testing.assert_array_equal(predict(model, points), expected)


def test_screening_leaves_rows_far_from_the_centre_to_float64(predict):
    rows = X + np.where(np.arange(len(X)) % 3, 0, 11000.0)[:, None]
    model = jaxsvm.Model.from_dual(RBF(0.5), rows[:1000], 1.0 * y[:1000], 0.0)
    expected = np.where(jaxsvm.decision_function(model, rows) > 0, 1, -1)
    np.testing.assert_array_equal(predict(model, rows), expected)


def test_screening_finds_the_inliers_that_float64_scores_do(predict):
    model = jaxsvm.fit_one_class(RBF(0.5), X[:1000])
    expected = np.where(jaxsvm.decision_function(model, X) >= 0, 1, -1)
    np.testing.assert_array_equal(predict(model, X), expected)


@pytest.mark.parametrize("multiclass", [None, "ovo", "ovr"])
@pytest.mark.parametrize("gamma", [0.5, [0.2, 0.0, 2.0]])
def test_a_few_rows_compile_nothing_and_score_as_in_a_batch(multiclass, gamma, compilations):
    rows = X.astype(np.float32)
    labels = np.digitize(X[:200, 0], [-0.5, 0.5]) if multiclass else y[:200]
    model = jaxsvm.fit_svc(RBF(gamma), rows[:200], labels, multiclass=multiclass or "ovo")
    compilations.clear()
    few = jaxsvm.binary_scores(model, rows[:5])
    assert not compilations
    np.testing.assert_allclose(few, jaxsvm.binary_scores(model, rows)[:5], rtol=0, atol=1e-12)


@pytest.mark.parametrize("multiclass", [None, "ovo", "ovr"])
def test_both_engines_give_the_same_scores_and_classes(multiclass):
    labels = np.digitize(X[:200, 0], [-0.5, 0.5]) if multiclass else y[:200]
    model = jaxsvm.fit_svc(RBF(0.5), X[:200] + 1e6, labels, multiclass=multiclass or "ovo")
    for score in jaxsvm.binary_scores, jaxsvm.predict:
        by_numpy, compiled = (score(model, X + 1e6, compile=choice) for choice in (False, True))
        np.testing.assert_allclose(by_numpy, compiled, rtol=0, atol=1e-12)
