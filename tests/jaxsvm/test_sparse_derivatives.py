import jax
import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm.kernels import RBF

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_sparse_rows_give_the_gradient_of_dense_ones(x64):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(60, 3)) * (rng.random((60, 3)) < 0.7)
    y = np.where(dense.sum(1) + rng.normal(size=60) > 0, 1, -1)
    wide = scipy.sparse.hstack([dense, scipy.sparse.csr_array((60, 50_000))], format="csr")

    def loss(gamma, C, X, tol=1e-3):
        model = jaxsvm.fit_svc(RBF(gamma), X, y, C=C, tol=tol)
        return (jaxsvm.decision_function(model, X[:20] * 0.9) ** 2).mean()

    step = 1e-5
    by_gamma = loss(0.5 + step, 2.0, dense, 1e-6) - loss(0.5 - step, 2.0, dense, 1e-6)
    by_C = loss(0.5, 2.0 + step, dense, 1e-6) - loss(0.5, 2.0 - step, dense, 1e-6)
    expected = np.array([by_gamma, by_C]) / (2 * step)
    np.testing.assert_allclose(jax.grad(loss, (0, 1))(0.5, 2.0, wide), expected, rtol=1e-4)
