"""What can be checked of a GPU without one: the programs lower, and pin their precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsvm
from jaxsvm.kernels import RBF, Custom, Linear


def users_kernel(x, z, gamma):
    return jnp.exp(-gamma * jnp.dot(x - z, x - z))


def products(function, *args):
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()
    return re.findall(r"stablehlo\.(?:dot|convolution).*", text)


def unpinned(lines):
    return [line for line in lines if "[HIGHEST, HIGHEST]" not in line]


def test_the_check_sees_a_plain_product():
    assert unpinned(products(lambda A: A @ A, np.eye(3, dtype=np.float32)))


@pytest.mark.parametrize(
    ("kernel", "shape", "classes"),
    [
        (RBF(0.1), (5000, 8), 2),
        (RBF(np.full(200, 0.1)), (2000, 200), 3),
        (Linear(), (2000, 8), 2),
        (Custom(users_kernel, 0.1), (100, 8), 2),
    ],
    ids=["streamed", "cached", "linear", "custom"],
)
def test_fit_predict_and_gradient_lower_with_pinned_products(kernel, shape, classes):
    def run(kernel, X, y):
        def loss(kernel, X):
            model = jaxsvm.fit_svc(kernel, X, y, n_classes=classes)
            return jaxsvm.binary_scores(model, X).sum(), jaxsvm.predict(model, X)

        return jax.value_and_grad(loss, (0, 1), has_aux=True)(kernel, X)

    lines = products(run, kernel, np.zeros(shape, np.float32), np.zeros(shape[0], np.int32))
    assert lines
    assert not unpinned(lines)
