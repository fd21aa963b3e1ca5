"""LinearSVC and LinearSVR reach the optimum of scikit-learn's."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import datasets, svm
from sklearn.exceptions import ConvergenceWarning

import jaxsvm
from jaxsvm.kernels import Linear
from jaxsvm.sklearn import LinearSVC, LinearSVR
from jaxsvm.testing import check_kkt
from tests.problems import clouds

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
X = clouds(300, features=5)[0] + 1
NOISY = X[:, 0] + np.random.default_rng(0).normal(size=300)
WEIGHT = np.arange(300) % 3 + 0.5
WORDS = scipy.sparse.random_array((300, 9000), density=2e-3, random_state=0).tocsr()
ROWS = {"dense": X, "wide": clouds(300, features=600)[0] / 20, "sparse": WORDS}
SETTINGS = [{}, {"fit_intercept": False, "C": 0.1}, {"intercept_scaling": 5.0}]


def assert_same(kind, rows, y, **settings):
    ours = kind(**settings, tol=1e-7).fit(rows, y, WEIGHT)
    theirs = getattr(svm, kind.__name__)(**settings, tol=1e-8, max_iter=10**6, dual=True)
    theirs.set_params(random_state=0).fit(rows, y, WEIGHT)  # some orders need more steps
    for name in ("coef_", "intercept_"):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)
    assert_allclose(ours.predict(rows), theirs.predict(rows), atol=1e-3)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    "settings", [*SETTINGS, {"class_weight": {0: 3}}, {"class_weight": "balanced"}]
)
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("classes", [2, 3])
def test_classifiers(rows, settings, loss, classes):
    assert_same(
        LinearSVC, ROWS[rows], np.c_[NOISY, X[:, 1:classes]].argmax(1), loss=loss, **settings
    )


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("settings", [*SETTINGS, {"epsilon": 0.5}])
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
def test_regressions(rows, settings, loss):
    assert_same(LinearSVR, ROWS[rows], NOISY, loss=loss, **settings)


@pytest.mark.parametrize("kind", [LinearSVC, LinearSVR])
def test_the_parameters_are_those_of_scikit_learn(kind):
    assert kind().get_params() == getattr(svm, kind.__name__)().get_params()


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("C", [1e-3, 1, 1e3])
def test_unscaled_columns_converge(loss, C):
    rows, y = datasets.load_breast_cancer(return_X_y=True)
    assert LinearSVC(loss=loss, C=C).fit(rows, y).score(rows, y) > 0.92


@pytest.mark.parametrize("setting", [{"penalty": "l1"}, {"multi_class": "crammer_singer"}])
def test_other_objectives_are_refused_by_name(setting):
    with pytest.raises(
        ValueError, match="{}='{}' is not supported".format(*setting, *setting.values())
    ):
        LinearSVC(**setting).fit(X, NOISY > 1)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_class_without_weight_keeps_its_column(fit_intercept):
    y, model = np.arange(300) % 3, LinearSVC(fit_intercept=fit_intercept)
    alone = model.fit(X[y > 0], y[y > 0]).decision_function(X)
    scores = model.fit(X, y, y > 0).decision_function(X)
    assert_allclose(scores, np.c_[-np.ones(300), -alone, alone], atol=1e-6)


def test_too_few_steps_warn():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert LinearSVC(max_iter=1).fit(X, NOISY > 1).n_iter_ == 1


@pytest.mark.parametrize(
    "form", [np.array, lambda X: scipy.sparse.hstack([X, scipy.sparse.eye_array(len(X))])]
)
def test_a_linear_fit_resumes(form):
    rows, y = clouds(2000, features=20)
    rows, plan = form(rows), jaxsvm.Plan("lagrangian")
    first = jaxsvm.fit_svc(Linear(), rows, y, plan=plan)
    again = jaxsvm.fit_svc(Linear(), rows, y, warm_start=first)
    check_kkt(again, rows, y)
    assert again.info.steps <= first.info.steps / 3
