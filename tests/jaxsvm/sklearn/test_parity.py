"""The same parameters, attributes and answers as `sklearn.svm`."""

import inspect

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import config_context

import jaxsvm.sklearn
from jaxsvm.sklearn import SVC
from tests.problems import clouds, data_for

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
CASES = [(name, 2) for name in NAMES] + [("SVC", 4), ("NuSVC", 4)]
EXACT = ["support_", "n_support_", "support_vectors_", "classes_", "class_weight_"]
EXACT += ["shape_fit_", "fit_status_", "n_features_in_"]
CLOSE = ["dual_coef_", "intercept_", "coef_", "offset_"]


def data(name, n_classes):
    X, y = data_for("svr")
    if name.endswith("SVC"):
        index = np.random.default_rng(1).permutation(len(X)) % n_classes
        X, y = X + 3 * np.eye(4, 3)[index], np.array(["d", "b", "c", "a"])[index]
    return X, y


def dense(value):
    return value.toarray() if scipy.sparse.issparse(value) else value


def assert_same(ours, theirs, X):
    for name in [*EXACT, *CLOSE, "n_iter_"]:
        assert hasattr(ours, name) == hasattr(theirs, name), name
        if not hasattr(theirs, name):
            continue
        got, wanted = getattr(ours, name), getattr(theirs, name)
        assert type(got) is type(wanted), name
        got, wanted = np.asarray(dense(got)), np.asarray(dense(wanted))
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        if name in EXACT:
            assert_array_equal(got, wanted, err_msg=name)
        elif name in CLOSE:  # LIBSVM rounds the kernel to float32
            assert_allclose(got, wanted, atol=1e-3, err_msg=name)
    for method in ["decision_function", "score_samples", "predict"]:
        assert hasattr(ours, method) == hasattr(theirs, method)
    for method in [m for m in ["decision_function", "score_samples"] if hasattr(theirs, m)]:
        assert_allclose(
            getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-4, strict=True
        )
    got, wanted = ours.predict(X), theirs.predict(X)
    if wanted.dtype == float:
        assert_allclose(got, wanted, atol=1e-4, strict=True)
    else:
        assert_array_equal(got, wanted, strict=True)


def fit_both(name, X, y, **parameters):
    if name.endswith("SVC"):
        parameters.setdefault("break_ties", True)
    modules = jaxsvm.sklearn, sklearn.svm
    return [getattr(module, name)(tol=1e-8, **parameters).fit(X, y) for module in modules]


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_defaults(name):
    def defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (p.name, p.kind, False if p.default == "deprecated" else p.default) for p in parameters
        ]

    keyword = inspect.Parameter.KEYWORD_ONLY
    added = ("warm_start", keyword, False), ("compile", keyword, None)
    wanted = [(*p[:2], 1024) if p[0] == "cache_size" else p for p in defaults(sklearn.svm)]
    assert defaults(jaxsvm.sklearn) == [*wanted, *added]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_attributes_and_answers(name, n_classes, kernel, form):
    X, y = data(name, n_classes)
    X = X + 3  # around the origin, a linear one-class model is degenerate
    assert_same(*fit_both(name, form(X), y, kernel=kernel), form(X + 0.3))


@pytest.mark.parametrize(
    "parameters",
    [
        {"kernel": "poly", "degree": 2, "coef0": 0.5, "gamma": "auto"},
        {"kernel": "sigmoid", "coef0": -0.3, "gamma": 0.02},
        {"kernel": lambda X, Z: (X @ Z.T + 1) ** 2, "C": 0.01},
        {"decision_function_shape": "ovo", "break_ties": False},
        {"class_weight": {"a": 3.0, "c": 0.5}},
        {"class_weight": "balanced"},
    ],
)
def test_options(parameters):
    X, y = data("SVC", 4)
    assert_same(*fit_both("SVC", X[:57], y[:57], **parameters), X)


def test_precomputed():
    X, y = data("SVC", 4)
    gram = (X @ X.T + 1) ** 2
    assert_same(*fit_both("SVC", gram[:57, :57], y[:57], kernel="precomputed"), gram[:, :57])


def test_sparse_attributes_follow_the_configured_interface():
    X, y = clouds()
    with config_context(sparse_interface="sparray"):
        assert_same(*fit_both("SVC", scipy.sparse.csr_matrix(X), y), X)


def test_parameters_copied_from_scikit_learn_fit():
    ours = SVC(**sklearn.svm.SVC().get_params()).fit(*clouds())
    assert not hasattr(ours, "predict_proba")
    assert ours.model_.calibration is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("n_classes", [2, 4])
def test_platt_coefficients_have_libsvm_signs(n_classes):
    X, y = data("SVC", n_classes)
    keep = (y != "b") | (np.arange(len(y)) < 24)  # uneven classes keep B away from 0
    settings = {"probability": True, "random_state": 0, "decision_function_shape": "ovo"}
    ours, theirs = fit_both("SVC", X[keep], y[keep], **settings)

    def first_of_pair(svm):
        scores = svm.decision_function(X).reshape(len(X), -1) * (-1 if n_classes == 2 else 1)
        return expit(-(svm.probA_ * scores + svm.probB_))

    # The folds differ, so the two agree only roughly.
    assert abs(first_of_pair(ours) - first_of_pair(theirs)).mean() < 0.1
    slope, constant = ours.model_.calibration
    logits = slope * jaxsvm.binary_scores(ours.model_, X) + constant
    wanted = ours.predict_proba(X)[:, :1] if n_classes == 2 else expit(logits)
    assert_allclose(first_of_pair(ours), wanted, atol=1e-12)
