"""Models made from scikit-learn's estimators give their scores."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import jaxsvm
from jaxsvm import Model
from tests.problems import clouds

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X, NEW = np.split(clouds(100)[0] * [1, 3, 0.5] + 1, [70])
TARGETS = {
    "two": np.where(X[:, 0] > 1, "yes", "no"),
    "four": (X[:, 0] > 1) + 2 * (X[:, 1] > 1),
    "quantity": np.sin(X[:, 0]),
}
DUAL = [(kind, y) for kind in (svm.SVC, svm.NuSVC) for y in ("two", "four")]
DUAL += [(kind, "quantity") for kind in (svm.SVR, svm.NuSVR, svm.OneClassSVM)]


def assert_same_scores(estimator, rows, folder):
    jaxsvm.save(Model.from_sklearn(estimator), folder / "model")
    scores = getattr(estimator, "decision_function", estimator.predict)(rows)
    assert_allclose(
        jaxsvm.decision_function(jaxsvm.load(folder / "model"), rows), scores, atol=1e-8
    )


@pytest.mark.parametrize(("kind", "y"), DUAL)
@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid", "linear"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_kernel_estimators(kind, y, kernel, form, tmp_path):
    for gamma in ("scale", "auto", 0.02):
        estimator = kind(kernel=kernel, gamma=gamma, coef0=-0.3 if kernel == "sigmoid" else 1.0)
        assert_same_scores(estimator.fit(form(X), TARGETS[y]), form(NEW), tmp_path)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("degree", [0, 1, 4])
def test_gamma_is_found_at_any_scale(scale, degree, tmp_path):
    for estimator in (svm.SVC(), svm.SVC(kernel="poly", degree=degree), svm.SVR(epsilon=9)):
        assert_same_scores(estimator.fit(scale * X, TARGETS["four"]), scale * NEW, tmp_path)


@pytest.mark.parametrize("y", TARGETS)
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_estimators(y, intercept, tmp_path):
    kind = svm.LinearSVR if y == "quantity" else svm.LinearSVC
    estimator = kind(fit_intercept=intercept, max_iter=10**5).fit(X, TARGETS[y])
    assert_same_scores(estimator, NEW, tmp_path)
    assert_allclose(np.ravel(Model.from_sklearn(estimator).weights), estimator.coef_.ravel())


def test_precomputed_kernels_and_column_names(tmp_path):
    assert_same_scores(
        svm.SVC(kernel="precomputed").fit(X @ X.T, TARGETS["four"]), NEW @ X.T, tmp_path
    )
    table = pd.DataFrame(X, columns=list("abc"))
    estimator = svm.SVC().fit(table, TARGETS["two"])
    model = Model.from_sklearn(estimator)
    assert_array_equal(jaxsvm.predict(model, table), estimator.predict(table))
    with pytest.raises(ValueError, match="has the columns"):
        jaxsvm.predict(model, table[list("cba")])


@pytest.mark.parametrize("y", ["two", "four"])
def test_probabilities_on_request(y):
    estimator = svm.SVC(probability=True, random_state=0).fit(X, TARGETS[y])
    assert Model.from_sklearn(estimator).calibration is None
    model = Model.from_sklearn(estimator, probability=True)
    # LIBSVM stops its coupling early.
    assert_allclose(jaxsvm.predict_proba(model, NEW), estimator.predict_proba(NEW), atol=6e-3)


def test_the_scores_have_a_gradient():
    estimator, x = svm.SVC().fit(X, TARGETS["two"]), NEW[0]
    model, steps = Model.from_sklearn(estimator), 1e-5 * np.eye(3)
    slope = (estimator.decision_function(x + steps) - estimator.decision_function(x - steps)) / 2e-5
    assert_allclose(jax.grad(jaxsvm.decision_function, 1)(model, x), slope, atol=1e-5)


def test_what_is_refused():
    with pytest.raises(NotFittedError):
        Model.from_sklearn(svm.SVC())
    with pytest.raises(TypeError, match=r"pass pipeline\[-1\]"):
        Model.from_sklearn(make_pipeline(svm.SVC()))
    with pytest.raises(ValueError, match="not fitted with probability=True"):
        Model.from_sklearn(svm.SVC().fit(X, TARGETS["two"]), probability=True)
