"""Exported graphs give the model's results in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm
from jaxsvm import sklearn as ours
from jaxsvm.kernels import RBF, Laplacian, Linear, Precomputed
from tests.jaxsvm.test_kernel_toolkit import ALL, X, Y

NEW = np.vstack([X[:9], abs(X[::-1] - 0.2)])
WORDS = np.array(["né", "b", "ccc", "d"])[np.arange(len(X)) % 2 + 2 * (X[:, 1] > 0.7)]
BUILT_IN = [name for name in ALL if name not in ("custom", "mapped")]


def run(graph, rows):
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return session.run(None, {"X": rows})


@pytest.fixture
def agrees(tmp_path):
    def check(model, rows=NEW):
        jaxsvm.export_onnx(model, tmp_path / "model.onnx", dtype=np.float64)
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        predicted, *rest = run(tmp_path / "model.onnx", rows)
        if not rest:
            return assert_allclose(predicted, jaxsvm.predict(model, rows), atol=1e-6)
        assert_array_equal(predicted, jaxsvm.predict(model, rows))
        functions = [jaxsvm.decision_function] + [jaxsvm.predict_proba] * (
            model.calibration is not None
        )
        for found, function in zip(rest, functions, strict=True):
            assert_allclose(found, function(model, rows), atol=1e-6)

    return check


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_kernel(name, agrees):
    kernel = ALL[name](0.7)[0]
    agrees(jaxsvm.fit_svr(kernel, X, Y))
    agrees(jaxsvm.fit_svdd(kernel, X), NEW[9:])


@pytest.mark.parametrize("task", ["svc", "nu_svc", "nu_svr", "quantile", "one_class"])
@pytest.mark.parametrize("kernel", [RBF(), Linear()], ids=repr)
def test_every_task_with_scaling(task, kernel, agrees):
    model = getattr(jaxsvm, f"fit_{task}")(kernel, *(X, Y)[: 1 if task == "one_class" else 2])
    agrees(model.replace(shift=np.array([0.1, -0.2, 0]), scale=np.array([2, 1, 0.5])))


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize(
    ("y", "multiclass"), [(Y > 0, "ovo"), (WORDS, "ovo"), (WORDS, "ovr"), (Y / 2, "ovo")]
)
def test_labels_and_probabilities(y, multiclass, probability, agrees):
    agrees(jaxsvm.fit_svc(RBF(), X, y, multiclass=multiclass, probability=probability))


def test_far_groups_sparse_vectors_precomputed_kernels_and_no_vectors(agrees):
    far = X + 1e9 * (np.arange(len(X)) % 3)[:, None]
    for kernel in (RBF(1.0), Laplacian(1.0)):
        agrees(jaxsvm.fit_svc(kernel, far, Y), far + 0.1)
    agrees(jaxsvm.Model.from_dual(RBF(0.5), scipy.sparse.csr_array(X), Y, 0.1))
    agrees(jaxsvm.fit_svc(Precomputed(), X @ X.T, WORDS), NEW @ X.T)
    agrees(jaxsvm.fit_svr(RBF(), X, Y, epsilon=5))


def test_an_estimator_exports_and_takes_float32_by_default(tmp_path):
    estimator = ours.SVC().fit(X, WORDS)
    for write, name in (jaxsvm.export_onnx, "model.onnx"), (jaxsvm.save, "model"):
        write(estimator, tmp_path / name)
    assert_array_equal(run(tmp_path / "model.onnx", np.float32(NEW))[0], estimator.predict(NEW))
    assert_array_equal(jaxsvm.predict(jaxsvm.load(tmp_path / "model"), NEW), estimator.predict(NEW))


def test_code_is_refused(tmp_path):
    with pytest.raises(jaxsvm.ModelFileError, match="a Mapped kernel, whose code is your own"):
        jaxsvm.export_onnx(jaxsvm.fit_svc(ALL["mapped"](1.0)[0], X, Y), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (ours.SVC(probability=True), WORDS),
        (ours.NuSVC(), Y.astype(int)),
        (ours.LinearSVC(), WORDS),
        (ours.SVCCV(cv=2), Y),
        (ours.SVR(), X[:, 0]),
        (ours.LinearSVR(), X[:, 0]),
        (ours.SVDD(kernel="poly"), None),
    ],
)
def test_a_pipeline_converts_with_skl2onnx(estimator, y):
    # Its releases lag those of scikit-learn, whose private names it imports.
    skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
    pipeline, rows = make_pipeline(StandardScaler(), estimator).fit(X, y), np.float32(NEW[9:])
    found, *rest = run(skl2onnx.to_onnx(pipeline, rows[:1]).SerializeToString(), rows)
    if rest:
        assert_array_equal(found, pipeline.predict(rows))
        assert_allclose(rest[0], pipeline.decision_function(rows), atol=1e-4)
    else:
        assert_allclose(found, pipeline.predict(rows), atol=1e-5)
