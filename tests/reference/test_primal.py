import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import reference

IRIS = load_iris().data[:100, [0, 2]]
SPECIES = np.repeat([-1, 1], 50)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_iris(scale):
    plane = reference.solve_hard_margin(IRIS * scale, SPECIES)
    assert_allclose(plane.weights * scale, [0, 20 / 11], atol=1e-11, rtol=0)
    assert plane.intercept == pytest.approx(-49 / 11, abs=1e-10)
    assert plane.objective * scale**2 == pytest.approx(200 / 121, rel=1e-11)


@pytest.mark.parametrize("width", [1, 3, 60])
def test_primal_and_dual_agree(width):
    X = np.random.default_rng(width).normal(size=(30, width))
    y = np.sign(X.sum(axis=1))
    plane, dual = reference.solve_hard_margin(X, y), reference.solve_dual(X @ X.T, y, np.inf)
    assert_allclose(plane.weights, (y * dual.alpha) @ X, atol=1e-9, rtol=1e-9)
    assert plane.intercept == pytest.approx(dual.intercept, abs=1e-9)
    assert plane.objective == pytest.approx(dual.objective, rel=1e-9)


@pytest.mark.parametrize("points", [[0, 1, 2], [0, 0, 2], [1, 1, 1]])
def test_overlapping_or_touching_classes_suggest_a_finite_c(points):
    with pytest.raises(reference.NotSeparableError, match="finite C"):
        reference.solve_hard_margin(np.c_[points], [1, -1, 1])
