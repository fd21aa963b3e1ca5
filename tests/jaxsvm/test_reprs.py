"""How models, their diagnostics and kernels print, and which modules their pickles name."""

import io
import pickle
import re

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm import FitInfo, Model, kernels
from jaxsvm import sklearn as estimators
from jaxsvm.files.dataset import Layout
from jaxsvm.kernels import RBF, Custom, Linear, Polynomial, Precomputed
from jaxsvm.sparse import SparseRows

X = np.random.default_rng(0).normal(size=(30, 3))
y = np.where(X[:, 0] > 0, 1, -1)
THREE = np.arange(30) % 3
INFO = FitInfo(*np.array([0, 174, 100.87654, 9.3e-4, 0.01]))
MODEL = Model.from_dual(RBF(0.5), X, y, 0.0).replace(info=INFO)
SPARSE = MODEL.replace(support_vectors=SparseRows.from_scipy(scipy.sparse.csr_array(X)))


def stacked(tree, count):
    return jax.tree.map(lambda leaf: np.stack([leaf] * count), tree)


def dot(x, z, params):
    return x @ z


def test_a_model_shows_its_task_kernel_sizes_and_status():
    expected = "Model(svc, RBF(gamma=0.5), 30 support vectors, 3 features, 2 classes, CONVERGED)"
    assert repr(MODEL) == repr(SPARSE) == expected
    one = Model.from_dual(Linear(), [[1.0]], [1.0], 0.0, task="svr")
    assert repr(one) == "Model(svr, Linear(), 1 support vector, 1 feature)"
    assert "30 features" in repr(Model.from_dual(Precomputed(), X @ X.T, y, 0.0))


@pytest.mark.parametrize("scheme", ["ovo", "ovr"])
def test_a_multiclass_model_shows_its_scheme(scheme):
    model = jaxsvm.fit_svc(RBF(0.5), X, THREE, multiclass=scheme, probability=True)
    sizes = f"{len(model.support)} support vectors, 3 features, 3 classes ({scheme})"
    assert repr(model) == f"Model(svc, RBF(gamma=0.5), {sizes}, probabilities, CONVERGED)"
    assert f"batch of 5, {sizes}" in repr(stacked(model, 5))


def test_info_shows_how_the_fit_ended():
    assert (
        repr(INFO) == "FitInfo(CONVERGED, objective=100.877, iterations=174, kkt_violation=0.00093)"
    )
    several = stacked(INFO, 3).replace(code=np.array([0.0, 2, 0]))
    assert repr(several) == (
        "FitInfo(TIME_LIMIT, 2 of 3 problems converged, iterations=522, kkt_violation=0.00093)"
    )
    assert repr(jax.device_put(INFO)) == repr(INFO)


def test_kernels_show_their_parameters_and_no_large_array():
    assert repr(Polynomial(2)) == "Polynomial(degree=2, gamma=1.0, coef0=1.0)"
    assert repr(RBF([1, 2]) + Linear()) == "Sum(left=RBF(gamma=[1.0, 2.0]), right=Linear())"
    assert repr(RBF(np.ones(500))) == "RBF(gamma=<float64[500]>)"
    assert repr(Custom(dot, {"W": np.ones((9, 9)), "b": 1.0})) == (
        "Custom(function=dot, params={'W': <float64[9, 9]>, 'b': 1.0})"
    )
    assert repr(Custom(dot, [X, X])) == "Custom(function=dot, params=<list of 2>)"


@pytest.mark.parametrize("model", [MODEL, SPARSE], ids=["dense", "sparse"])
def test_traced_and_batched_values_print_on_one_short_line(model):
    shown = []

    def record(model):
        shown.extend(map(repr, (model, model.info, model.kernel)))

    batch = stacked(stacked(model, 7), 2)
    jax.eval_shape(record, model)
    jax.vmap(jax.vmap(record))(batch)
    record(batch)
    traced = "30 support vectors, 3 features, 2 classes, traced)"
    assert shown[0].endswith(traced) and shown[3].endswith(traced)
    assert shown[1].startswith("FitInfo(code=<float32[]>")
    assert "batch of 2×7, 30 support vectors, 3 features" in shown[6]
    assert "14 of 14 problems converged" in shown[7]
    assert all("\n" not in text and len(text) < 130 for text in shown)


@pytest.mark.parametrize("change", [np.shape, np.isnan, lambda _: None, lambda a: a * np.nan])
def test_whatever_tree_map_puts_in_the_leaves_prints(change):
    model = jax.tree.map(change, MODEL)
    assert repr(model).startswith("Model(svc, RBF(") and "CONVERGED" not in repr(model)
    assert repr(model.info).startswith("FitInfo(code=")


def modules_named(value):
    """The library's modules that a pickle of the value needs."""
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {module for module in found if module.partition(".")[0] == "jaxsvm"}


STABLE = r"jaxsvm\.(model|kernels|status|labels|sparse|files\.dataset|sklearn\.\w+)"


def test_pickled_models_name_only_stable_modules():
    plain = [kernels.Laplacian, kernels.Matern32, kernels.Matern52, kernels.Sigmoid, Polynomial]
    mixed = sum((kind() for kind in plain), 2.0 * RBF() * Linear())
    models = [jaxsvm.fit_svc(kernel, X, THREE, probability=True) for kernel in (mixed, Linear())]
    models.append(SPARSE.replace(layout=Layout(3)))
    for model in models:
        jaxsvm.predict(model, X)  # what scoring keeps must stay out of the pickle
    found = modules_named([*models, Precomputed(), Custom(np.dot), INFO.status])
    names = ("model", "kernels", "status", "labels", "sparse", "files.dataset")
    assert found == {f"jaxsvm.{name}" for name in names}


@pytest.mark.parametrize("name", estimators.__all__)
def test_pickled_estimators_name_only_stable_modules(name):
    estimator = getattr(estimators, name)().fit(X, y)
    estimator.predict(X)
    found = modules_named(estimator)
    assert type(estimator).__module__ in found
    assert [module for module in found if not re.fullmatch(STABLE, module)] == []
