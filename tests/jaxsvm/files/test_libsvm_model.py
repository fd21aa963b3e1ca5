"""Both directions, against the real LIBSVM."""

import jax
import numpy as np
import pytest
from libsvm import svmutil
from scipy.sparse import csr_array, csr_matrix

import jaxsvm
from jaxsvm import ModelFileError, kernels
from jaxsvm.files.dataset import Layout
from jaxsvm.files.unseen import absorb_unseen
from jaxsvm.labels import Labels
from jaxsvm.sparse import SparseRows
from tests.problems import cauchy, clouds, data_for, fit

X, y = clouds()
NEW = clouds(seed=1)[0]
FOUR = np.array([7, -2, 30, 4])[(X[:, 0] > 0) + 2 * (X[:, 1] > 0)]
FOUR[:4] = [7, -2, 30, 4]  # LIBSVM orders classes as it meets them
SVM_TYPES = ["svc", "nu_svc", "one_class", "svr", "nu_svr"]
KERNELS = [
    kernels.Linear(),
    kernels.Polynomial(2, 0.3, 0.7),
    kernels.RBF(0.3),
    kernels.Sigmoid(0.3, 0.7),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "libsvm.model"


def train(path, options, y, rows=X):
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    svmutil.svm_save_model(str(path), svmutil.svm_train(y.tolist(), rows, f"-q {options}"))


def by_libsvm(path, rows=NEW, options=""):
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    model = svmutil.svm_load_model(str(path))
    labels, _, values = svmutil.svm_predict([], rows, model, f"-q {options}")
    return np.array(labels), np.array(values), model.get_labels()


def assert_agree(model, path, rows=NEW, theirs=None):
    labels, scores, order = by_libsvm(path, rows if theirs is None else theirs)
    ours = jaxsvm.binary_scores(model, rows)
    clear = np.ones(len(labels), bool)
    if model.multiclass:
        pairs = [(order[i], order[j]) for i, j in zip(*np.triu_indices(len(order), 1), strict=True)]
        scores = scores * [1 if first < second else -1 for first, second in pairs]
        scores = scores[:, [pairs.index(pair) for pair in sorted(pairs, key=sorted)]]
        votes = np.sort(jaxsvm.decision_function(model, rows).round(), 1)
        clear = votes[:, -1] > votes[:, -2]
    else:
        scores = scores[:, 0] * (-1 if model.labels and order[0] < order[1] else 1)
    np.testing.assert_allclose(ours, scores, atol=1e-9)
    np.testing.assert_allclose(jaxsvm.predict(model, rows)[clear], labels[clear], atol=1e-9)


@pytest.mark.parametrize("task", SVM_TYPES)
def test_each_formulation_both_ways(path, task):
    data = data_for(task)
    train(path, f"-s {SVM_TYPES.index(task)}", data[1], data[0])
    imported = jaxsvm.import_libsvm(path)
    assert imported.task == task
    assert_agree(imported, path)

    model = fit(task, kernels.RBF(), *data)
    jaxsvm.export_libsvm(model, path)
    assert svmutil.svm_load_model(str(path)).get_svm_type() == SVM_TYPES.index(task)
    assert_agree(model, path)


@pytest.mark.parametrize("number", range(4))
def test_each_kernel_both_ways(path, number):
    train(path, f"-t {number} -d 2 -g 0.3 -r 0.7", y)
    assert_agree(jaxsvm.import_libsvm(path), path)
    model = jaxsvm.Model.from_dual(KERNELS[number], X, y / 7, 1 / 3)
    jaxsvm.export_libsvm(model, path)
    assert_agree(model, path)


@pytest.mark.parametrize("labels", [y, 5 + y, 5 - y, FOUR], ids=["signs", "up", "down", "four"])
def test_classes_and_probabilities_both_ways(path, labels):
    def assert_probabilities_agree(model):
        assert_agree(model.replace(calibration=None), path)
        _, probabilities, order = by_libsvm(path, options="-b 1")
        # LIBSVM stops its iteration for the coupling early.
        tolerance = 5e-3 if model.multiclass else 1e-6
        wanted = probabilities[:, np.argsort(order)]
        np.testing.assert_allclose(jaxsvm.predict_proba(model, NEW), wanted, atol=tolerance)

    train(path, "-b 1", labels)
    assert_probabilities_agree(jaxsvm.import_libsvm(path))
    model = jaxsvm.fit_svc(kernels.RBF(), X, labels, probability=True)
    jaxsvm.export_libsvm(model, path)
    assert_probabilities_agree(model)


def test_a_precomputed_kernel_both_ways(path):
    def numbered(K):
        return [dict(enumerate([row + 1, *values])) for row, values in enumerate(K.tolist())]

    problem = svmutil.svm_problem(y.tolist(), numbered(X @ X.T), isKernel=True)
    svmutil.svm_save_model(str(path), svmutil.svm_train(problem, "-q -t 4"))
    with pytest.raises(ModelFileError, match="needs n_features"):
        jaxsvm.import_libsvm(path)
    model = jaxsvm.import_libsvm(path, len(X))
    assert_agree(model, path, NEW @ X.T, numbered(NEW @ X.T))
    jaxsvm.export_libsvm(model, path)
    assert_agree(model, path, NEW @ X.T, numbered(NEW @ X.T))


def test_wide_sparse_vectors_both_ways(path):
    rows = csr_matrix((X.ravel(), np.tile([0, 5, 99_999], len(X)), np.arange(0, X.size + 1, 3)))
    train(path, "-g 0.3", y, rows)
    model = jaxsvm.import_libsvm(path)
    assert isinstance(model.support_vectors, SparseRows)
    assert_agree(model, path, rows)
    jaxsvm.export_libsvm(model, path)
    assert_agree(model, path, rows)


def test_indices_from_0_and_a_model_without_vectors(path):
    model = jaxsvm.Model.from_dual(kernels.RBF(0.3), X, y, 0.5).replace(
        layout=Layout(3, index_base=0)
    )
    jaxsvm.export_libsvm(model, path)
    assert_agree(model, path, NEW, [dict(enumerate(row)) for row in NEW.tolist()])
    assert jaxsvm.import_libsvm(path).layout.index_base == 0

    jaxsvm.export_libsvm(jaxsvm.Model.from_dual(kernels.RBF(0.3), X, 0 * y, 2.5, "svr"), path)
    assert by_libsvm(path)[0][0] == jaxsvm.predict(jaxsvm.import_libsvm(path, 3), NEW[0]) == 2.5


@pytest.mark.parametrize("offset", [1e5, 1.7e9, 1.7e12])
@pytest.mark.parametrize(
    ("task", "labels"), [("svc", y), ("svc", FOUR), ("svr", X[:, 1])], ids=["two", "four", "svr"]
)
def test_a_linear_model_of_offset_rows(path, task, labels, offset):
    rows, new = X + np.array([offset, 0, 0]), NEW + np.array([offset, 0, 0])
    model = getattr(jaxsvm, f"fit_{task}")(kernels.Linear(), rows, labels)
    jaxsvm.export_libsvm(model, path)
    wanted, rounding = jaxsvm.binary_scores(model, new), 1e-14 * offset
    back = jaxsvm.import_libsvm(path, 3)
    np.testing.assert_allclose(jaxsvm.binary_scores(back, new), wanted, rtol=0, atol=rounding)
    np.testing.assert_allclose(by_libsvm(path, new)[1].squeeze(), wanted, rtol=0, atol=rounding)


def test_an_ordinary_linear_model_keeps_its_support_vectors(path):
    model = jaxsvm.fit_svc(kernels.Linear(), X, y)
    jaxsvm.export_libsvm(model, path)
    assert svmutil.svm_load_model(str(path)).get_nr_sv() == len(model.dual_coef)


def test_a_linear_model_from_jit(path):
    model = jax.jit(lambda X: jaxsvm.fit_svc(kernels.Linear(), X, y))(X + 100)
    jaxsvm.export_libsvm(model, path)
    assert_agree(model, path, NEW + 100)


def test_scores_that_would_be_rounding_error_are_refused(path):
    rows = np.array([[1e9 - 1], [1e9], [1e9 + 1]])
    model = jaxsvm.Model.from_dual(kernels.Polynomial(1), rows, [1e-3, -2e-3, 1e-3], 0.5)
    with pytest.raises(ModelFileError, match=r"could be off by .* centre the features"):
        jaxsvm.export_libsvm(model, path)
    assert not path.exists()


@pytest.mark.parametrize("base", [0, 1])
def test_a_model_that_does_not_show_its_base(path, base):
    def numbered(rows):
        return [{i: value for i, value in enumerate(row, base) if value} for row in rows.tolist()]

    padded, new = np.pad(X, [(0, 0), (1, 1)]), np.column_stack([NEW, X[:, :2]])
    train(path, "-g 0.3", y, numbered(padded))
    with pytest.raises(ModelFileError, match="zero_based"):
        jaxsvm.import_libsvm(path, 5)
    model = jaxsvm.import_libsvm(path, 5, zero_based=base == 0)
    assert_agree(model, path, new, numbered(new))

    jaxsvm.export_libsvm(model.replace(layout=None), path, zero_based=base == 0)
    assert_agree(model, path, new, numbered(new))
    for width in (5, None):
        assert_agree(jaxsvm.import_libsvm(path, width), path, new, numbered(new))


@pytest.mark.parametrize("number", [0, 2])
def test_features_past_the_training_width_count_as_in_libsvm(path, number):
    train(path, f"-t {number}", y, X[:, :2])
    wide = np.column_stack([NEW, np.zeros((len(NEW), 5)), X[:, 0]])
    model, rows = absorb_unseen(jaxsvm.import_libsvm(path), csr_array(wide))
    assert_agree(model, path, rows, wide)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"kernel": kernels.Laplacian(1.0)}, "a Laplacian kernel"),
        ({"kernel": kernels.RBF(1.0) + kernels.Linear()}, "a Sum kernel"),
        ({"kernel": kernels.Custom(cauchy, {"gamma": 1.0})}, "a Custom kernel"),
        ({"kernel": kernels.RBF([1, 2, 3])}, "a gamma for each feature"),
        ({"scale": np.ones(3)}, "feature scaling"),
        ({"labels": Labels.of(["a", "b"])}, "labels"),
        ({"labels": Labels.of([0.5, 1])}, "labels"),
        ({"labels": Labels.of([0, 2**31])}, "labels"),
        ({"intercept": np.nan}, "failed fit"),
        (
            {"labels": Labels.of([1, 2, 3]), "dual_coef": X, "intercept": np.zeros(3)},
            "one-vs-rest",
        ),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(path, change, named):
    model = jaxsvm.Model.from_dual(kernels.RBF(0.3), X, y, 0.5).replace(**change)
    with pytest.raises(ModelFileError, match=f"cannot hold .*{named}"):
        jaxsvm.export_libsvm(model, path)
    assert not path.exists()


SMALL = (
    "svm_type c_svc\nkernel_type rbf\ngamma 0.5\nnr_class 2\ntotal_sv 2\nrho 0\nlabel 1 -1\n"
    "nr_sv 1 1\nSV\n1 1:0.25 \n-1 2:0.75 \n"
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("svm_type", "solver_type", "not a LIBSVM model"),
        ("5 \n-1 2:0.75 \n", "5 \n-1 2:0.7", "truncated"),
        ("-1 2:0.75 \n", "", "total_sv is 2, but the file has 1"),
        ("total_sv 2", "total_sv 1000000000000", "total_sv is 1,000,000,000,000"),
        ("nr_class 2", "nr_class 1000000000", "nr_class"),
        ("nr_sv 1 1", "nr_sv 1000000000000 1", "nr_sv"),
        ("2:0.75", "3000000000:0.75", "line 11.*limit"),
        ("rbf", "wavelet", "kernel_type is 'wavelet'"),
        ("gamma 0.5\n", "", "gamma"),
        ("rho 0", "rho nan", "rho"),
        ("-1 2:", "2:", "line 11"),
        ("label 1 -1", "label 1 1", "class twice"),
    ],
)
def test_damaged_files(path, old, new, message):
    path.write_text(SMALL, newline="\r\n")
    assert jaxsvm.import_libsvm(path).support_vectors.tolist() == [[0.25, 0], [0, 0.75]]
    path.write_text(SMALL.replace(old, new))
    with pytest.raises(ModelFileError, match=message):
        jaxsvm.import_libsvm(path)
