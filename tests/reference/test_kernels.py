import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern, RationalQuadratic
from sklearn.metrics import pairwise

from reference import kernels

X, Z = np.split(np.random.default_rng(0).normal(size=(9, 3)), [5])


def test_dot_product_kernels():
    assert_allclose(kernels.linear(X, Z), pairwise.linear_kernel(X, Z))
    assert_allclose(
        kernels.polynomial(X, Z, 3, 0.5, 2), pairwise.polynomial_kernel(X, Z, 3, 0.5, 2)
    )
    assert_allclose(kernels.sigmoid(X, Z, 0.5, 2), pairwise.sigmoid_kernel(X, Z, 0.5, 2))


@pytest.mark.parametrize("gamma", [0.7, np.array([0.1, 1, 3])])
def test_distance_kernels(gamma):
    assert_allclose(kernels.rbf(X, Z, gamma), RBF((2 * gamma) ** -0.5)(X, Z))
    for kernel, nu in [(kernels.laplacian, 0.5), (kernels.matern32, 1.5), (kernels.matern52, 2.5)]:
        assert_allclose(kernel(X, Z, gamma), Matern(gamma**-0.5, nu=nu)(X, Z))


def test_a_large_offset_costs_no_accuracy():
    assert_allclose(kernels.rbf([[1e9]], [[1e9 + 1]], 1.0), np.exp(-1), rtol=1e-15)


def test_mismatched_widths_are_named():
    with pytest.raises(ValueError, match="X has 3 features but Z has 1"):
        kernels.rbf(X, Z[:, :1], 1.0)


def test_further_kernels():
    A, B = abs(X) * (X > -0.5), abs(Z) * (Z > -0.5)
    A[0] = 0
    assert_allclose(kernels.chi2(A, B, 0.7), pairwise.chi2_kernel(A, B, gamma=0.7))
    assert_allclose(kernels.cosine(A, B), pairwise.cosine_similarity(A, B))
    assert_allclose(kernels.tanimoto(A > 0.5, B > 0), 1 - cdist(A > 0.5, B > 0, "jaccard"))
    assert_allclose(kernels.rational_quadratic(X, Z, 0.5, 3), RationalQuadratic(1, 3)(X, Z))
    waves = [ExpSineSquared(1, 3)(X[:, [k]], Z[:, [k]]) for k in range(3)]
    assert_allclose(kernels.periodic(X, Z, 3, 2), np.prod(waves, 0))
