import dataclasses
import datetime
import io
import json
import os
import stat
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csr_array

import jaxsvm
from jaxsvm import ModelFileError, kernels
from jaxsvm.backend.pytree import static
from jaxsvm.files.dataset import Layout
from jaxsvm.labels import Labels
from jaxsvm.sparse import SparseRows
from tests.problems import TASKS, cauchy, clouds, data_for, fit

SAVED = Path(__file__).parent / "saved"
X, y = clouds()
THREE = np.array(["ant", "bée", "cat"])[np.arange(len(X)) % 3]


class Power(kernels.Kernel):
    inner: kernels.Kernel
    weight: float = 1.0
    exponent: int = static(2)

    def __call__(self, x, z):
        return self.weight * self.inner(x, z) ** self.exponent


class Width(NamedTuple):
    gamma: float


def cauchy_of_width(x, z, width):
    return cauchy(x, z, width._asdict())


def by_hand(kernel=None, rows=X):
    return jaxsvm.Model.from_dual(kernel or kernels.RBF(0.1 + 0.2), rows, y / 7, 1 / 3)


def assert_same(loaded, model):
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxsvm"


@pytest.fixture
def round_trip(path):
    def run(model, kernel=None):
        jaxsvm.save(model, path)
        return jaxsvm.load(path, kernel)

    return run


@pytest.fixture
def rewrite(path):
    """Save a model, and then change members of its file."""

    def run(model=None, compression=zipfile.ZIP_STORED, members=(), **document):
        jaxsvm.save(model or by_hand(), path)
        with zipfile.ZipFile(path) as archive:
            content = {name: archive.read(name) for name in archive.namelist()}
        content["model.json"] = json.dumps(json.loads(content["model.json"]) | document)
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, data in (content | dict(members)).items():
                if data is not None:
                    archive.writestr(name, data)
        return path

    return run


def npy(array=None, **header):
    stream = io.BytesIO()
    if array is None:
        np.lib.format.write_array_header_1_0(stream, {"fortran_order": False, **header})
    else:
        np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize("task", TASKS)
def test_each_task_comes_back_with_identical_scores(round_trip, task):
    model = fit(task, kernels.RBF(), *data_for(task))
    loaded = round_trip(model)
    assert_same(loaded, model)
    assert (jaxsvm.decision_function(loaded, X) == jaxsvm.decision_function(model, X)).all()


def test_every_field_is_kept(round_trip):
    names = ("a", "b", "ç")
    pairs = jaxsvm.fit_svc(kernels.RBF(), X, THREE).replace(
        calibration=np.arange(6.0).reshape(2, 3),
        exact_weights=np.eye(3),
        shift=X[0],
        scale=X[1],
        feature_names=names,
        layout=Layout(3, names, "kind", 0, "text"),
    )
    gram = by_hand(kernels.Precomputed(), X @ X.T).replace(
        labels=None, traced_labels=np.array([0.0, 1.0])
    )
    for model in (pairs, gram):
        assert_same(round_trip(model), model)
    parts = pairs.replace(support_remainders=pairs.support_vectors)
    assert_same(round_trip(parts).support_vectors, 2 * pairs.support_vectors)
    for field in dataclasses.fields(jaxsvm.Model):
        assert any(getattr(model, field.name) is not None for model in (parts, gram)), field.name


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Linear(),
        kernels.Polynomial(np.int64(4), np.float32(0.1), 1e-300),
        kernels.Sigmoid(jnp.asarray(0.3), -1),
        kernels.RBF([0.1, 0.2, 0.3]),
        2 * kernels.Laplacian(1 / 3) + kernels.Matern32(0.5) * kernels.Matern52(np.pi),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_built_in_kernels_keep_all_their_digits(round_trip, kernel):
    assert_same(round_trip(by_hand(kernel)), by_hand(kernel))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([0.5, 1.5], np.float32),
        np.array([3, 2**63 + 1], np.uint64),
        np.array(["", "né\n"]),
        np.array([b"a", b"b"]),
        np.array(["no", np.str_("yes")], object),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_labels_keep_their_type(round_trip, classes):
    loaded = round_trip(by_hand().replace(labels=Labels.of(classes)))
    np.testing.assert_array_equal(loaded.classes, classes, strict=True)


def test_sparse_support_vectors_stay_sparse(round_trip, path):
    rows = csr_array(X)
    rows.resize(len(X), 10**7)
    loaded = round_trip(by_hand(rows=rows))
    assert isinstance(loaded.support_vectors, SparseRows)
    assert (loaded.support_vectors.to_scipy() != rows).nnz == 0
    assert path.stat().st_size < 10_000


def test_a_model_from_jit_keeps_its_precision_and_scores(round_trip):
    model = jax.jit(lambda y: jaxsvm.fit_svc(kernels.RBF(0.5), X, y))(y)
    loaded = round_trip(model)
    assert_same(loaded, model)
    assert (jaxsvm.predict(loaded, X) == jaxsvm.predict(model, X)).all()


def test_a_model_without_support_vectors(round_trip):
    model = jaxsvm.fit_svr(kernels.RBF(), X, 5 + y / 100)
    assert len(model.dual_coef) == 0
    assert jaxsvm.predict(round_trip(model), X[0]) == pytest.approx(5)


def test_an_unfinished_fit_resumes(round_trip):
    whole = jaxsvm.fit_svc(kernels.RBF(), X, y)
    with pytest.warns(jaxsvm.ConvergenceWarning):
        part = jaxsvm.fit_svc(kernels.RBF(), X, y, max_iter=25)
    loaded = round_trip(part)
    assert loaded.info.status == jaxsvm.Status.ITERATION_LIMIT
    resumed = jaxsvm.fit_svc(kernels.RBF(), X, y, warm_start=loaded)
    assert resumed.info.iterations < whole.info.iterations
    assert resumed.info.objective == pytest.approx(whole.info.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("kernel", "given"),
    [
        (kernels.Custom(cauchy, {"gamma": np.float32(0.7), "more": [(1, None)]}), cauchy),
        (kernels.Custom(cauchy_of_width, Width(0.7)), kernels.Custom(cauchy_of_width, Width(9))),
        (kernels.RBF(0.5) + Power(kernels.RBF(0.2), 3.0, 4), Power(kernels.RBF())),
    ],
    ids=["function", "own container", "subclass"],
)
def test_own_kernels_take_code_from_the_caller_and_numbers_from_the_file(round_trip, kernel, given):
    assert_same(round_trip(by_hand(kernel), given), by_hand(kernel))


def test_an_own_kernel_must_be_given_and_must_be_the_same(round_trip):
    model = by_hand(kernels.Custom(cauchy, {"gamma": 0.7}))
    with pytest.raises(ModelFileError, match=r"your own kernel 'cauchy'.*kernel="):
        round_trip(model)
    with pytest.raises(ModelFileError, match="other values"):
        round_trip(model, lambda x, z, params: cauchy(x, z, params) ** 2)
    with pytest.raises(ModelFileError, match="not the model's"):
        round_trip(model, Power(kernels.RBF()))
    with pytest.raises(ModelFileError, match="no place for"):
        round_trip(by_hand(), cauchy)


def test_what_could_not_be_loaded_is_not_saved(path):
    dates = Labels.of([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)])
    with pytest.raises(ModelFileError, match="labels of type date"):
        jaxsvm.save(by_hand().replace(labels=dates), path)
    with pytest.raises(ModelFileError, match="batch of models"):
        jaxsvm.save(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), by_hand()), path)
    with pytest.raises(ModelFileError, match="inside a JAX transform"):
        jax.eval_shape(lambda model: jaxsvm.save(model, path), by_hand())
    with pytest.raises(TypeError, match=r"must be a jaxsvm\.Model"):
        jaxsvm.save(path, by_hand())
    assert not list(path.parent.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        jaxsvm.save(by_hand(), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    path.touch(0o600)
    link.symlink_to(path)
    jaxsvm.save(by_hand(), link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_same(jaxsvm.load(path), by_hand())


def test_damage_anywhere_is_refused_or_harmless(path):
    jaxsvm.save(by_hand(), path)
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place])
        with pytest.raises(ModelFileError, match=r"truncated|empty"):
            jaxsvm.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            assert_same(jaxsvm.load(path), by_hand())
        except ModelFileError:
            refused += 1
    assert refused > len(whole) / 7 * 0.8


def test_foreign_files_are_named(path):
    other = io.BytesIO()
    np.savez(other, X=X)
    for content, message in [
        (b"1,2,3\n", "not a jaxsvm model"),
        (other.getvalue(), "not a jaxsvm model"),
        (b"svm_type c_svc\n", "a LIBSVM model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=message):
            jaxsvm.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*upgrade"),
        ({"task": "ranking"}, "task"),
        ({"kernel": {"type": "Model", "fields": {}}}, "no kernel 'Model'"),
        ({"kernel": {"type": "RBF", "fields": {"gamma": -1}}}, "gamma"),
        ({"n_training_rows": 10**15}, "features"),
        ({"layout": {"width": 10**15}}, "layout"),
        ({"feature_names": ["a"]}, "names"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"members": {"dual_coef.npy": None}}, "dual_coef"),
        ({"members": {"dual_coef.npy": npy(np.ones(3))}}, "dual_coef"),
        ({"members": {"dual_coef.npy": npy(descr="<f8", shape=(10**12,))}}, "declares the shape"),
        ({"members": {"support_vectors.npy": npy(descr="<f8", shape=(0, 10**12))}}, "declares"),
        ({"members": {"labels.npy": npy(descr="<U100000000", shape=(2,))}}, "declares"),
        ({"members": {"labels.npy": npy(np.array([{}, {}]))}}, "not plain data"),
    ],
)
def test_files_that_are_newer_or_make_no_sense(rewrite, change, message):
    with pytest.raises(ModelFileError, match=message):
        jaxsvm.load(rewrite(**change))


@pytest.mark.parametrize("width", [2, 10**15])
def test_a_sparse_width_must_fit_its_indices_and_be_sane(rewrite, width):
    with pytest.raises(ModelFileError, match="damaged"):
        jaxsvm.load(rewrite(by_hand(rows=csr_array(X)), sparse_width=width))


RECORDED = json.loads((SAVED / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_files_of_format_version_1_still_open(name):
    """These files are never rewritten: they stand for what users have on their disks."""
    wanted = RECORDED[name]
    model = jaxsvm.load(SAVED / f"{name}.jaxsvm", cauchy if name == "custom" else None)
    scores = jaxsvm.binary_scores(model, wanted["X"])
    np.testing.assert_allclose(scores, wanted["scores"], rtol=1e-9, atol=1e-9)
    assert (model.task, np.asarray(model.classes).tolist()) == (wanted["task"], wanted["classes"])
    if "probabilities" in wanted:
        np.testing.assert_allclose(
            jaxsvm.predict_proba(model, wanted["X"]), wanted["probabilities"]
        )
