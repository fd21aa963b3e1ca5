"""What can be checked of a GPU without one: the programs lower, and pin their precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsvm
from jaxsvm.backend import devices
from jaxsvm.backend.exponential import fast_exp
from jaxsvm.backend.linalg import inverse_cholesky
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


def lowered(function, *args, platform):
    return jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()


def test_a_gpu_vectorises_a_vmap_and_takes_larger_tiles(monkeypatch):
    def fits(X):
        return jax.vmap(lambda X: jaxsvm.fit_svc(RBF(0.1), X, np.arange(20) % 2).intercept)(X)

    def plan_of(X):
        plans.append(jaxsvm.plan_fit(RBF(0.1), X, np.arange(len(X)) % 2))

    plans, texts = [], []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(devices, "platform", lambda platform=platform: platform)
        jax.eval_shape(lambda X: plan_of(X), np.zeros((50_000, 3)))
        texts.append(lowered(lambda X: fits(X), np.zeros((77, 20, 3)), platform="cuda"))
    assert ["77x20x20xf64" in text for text in texts] == [False, True]
    assert plans[0].tile_scale < plans[1].tile_scale


def test_the_workarounds_for_a_cpu_stay_there():
    K = np.eye(100, dtype=np.float32)
    for function, sign in [
        (fast_exp, "exponential"),
        (lambda K: inverse_cholesky(K, 1), "triangular_solve|trsm"),
    ]:
        assert re.search(sign, lowered(function, K, platform="cuda"))
        assert not re.search(f"stablehlo.({sign})", lowered(function, K, platform="cpu"))


def test_a_device_without_float64_gets_no_fit(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "tpu")
    X, y = np.arange(4.0)[:, None], np.array([0, 0, 1, 1])
    assert not devices.leaves_host(1e12, 10)
    assert jaxsvm.fit_svc(RBF(1.0), X, y, compile=True).info.converged
    with pytest.raises(RuntimeError, match="needs float64, which a tpu device lacks"):
        jax.jit(lambda X: jaxsvm.fit_svc(RBF(1.0), X, y))(X)
