"""Kernel objects and functions as the `kernel` of an estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.gaussian_process import kernels as process_kernels
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsvm.kernels import RBF, Custom, Linear, Polynomial, Precomputed
from jaxsvm.sklearn import SVC
from tests.problems import cauchy, clouds


def test_a_kernel_object_is_searched_like_a_named_kernel():
    def search(kernel, name):
        pipeline = make_pipeline(StandardScaler(), SVC(kernel=kernel))
        return GridSearchCV(pipeline, {name: [0.01, 0.3, 30.0]}, cv=3).fit(*clouds())

    kernel = RBF(gamma=5.0)
    by_object, by_name = search(kernel, "svc__kernel__gamma"), search("rbf", "svc__gamma")
    scores = by_object.cv_results_["mean_test_score"]
    assert_allclose(scores, by_name.cv_results_["mean_test_score"])
    assert np.ptp(scores) > 0.1
    assert by_object.best_estimator_[-1].kernel == RBF(by_name.best_params_["svc__gamma"])
    assert kernel.gamma == 5.0


def test_nested_parameters_are_listed_and_set():
    svm = SVC(kernel=2.0 * RBF(0.5) + Custom(cauchy, {"gamma": 1.0}))
    params = svm.get_params()
    assert params["kernel__left__kernel__gamma"] == 0.5
    assert params["kernel__right__params__gamma"] == 1.0
    assert not any("__" in name for name in svm.get_params(deep=False))
    assert clone(svm).set_params(**params).kernel == svm.kernel

    svm.set_params(kernel__left__scale=3.0, kernel__right__params__gamma=4.0, C=7)
    assert (svm.kernel, svm.C) == (3.0 * RBF(0.5) + Custom(cauchy, {"gamma": 4.0}), 7)
    assert params["kernel__right__params"] == {"gamma": 1.0}


def test_a_part_is_set_before_its_parameters():
    svm = SVC().set_params(
        kernel__left__degree=2, kernel__left=Polynomial(), kernel=RBF() + Linear()
    )
    assert svm.kernel == Polynomial(2) + Linear()


@pytest.mark.parametrize("kernel", ["rbf", Linear(), RBF() + Linear()])
def test_an_unknown_kernel_parameter_is_named(kernel):
    svm = SVC(kernel=kernel)
    with pytest.raises(ValueError, match="Invalid parameter 'kernel__gamma'"):
        svm.set_params(kernel__gamma=1.0)
    assert svm.kernel is kernel


def test_a_callable_with_parameters_of_its_own_is_searchable():
    X, y = clouds()
    svm = SVC(kernel=process_kernels.RBF()).set_params(kernel__length_scale=2.0).fit(X, y)
    wanted = SVC(kernel=RBF.from_sigma(2.0)).fit(X, y).decision_function(X)
    assert_allclose(svm.decision_function(X), wanted, atol=1e-7)


@pytest.mark.parametrize("kernel", ["precomputed", Precomputed()])
def test_cross_validation_cuts_a_gram_matrix_both_ways(kernel):
    X, y = clouds()
    wanted = cross_val_score(SVC(kernel="linear"), X, y, cv=3)
    assert_allclose(cross_val_score(SVC(kernel=kernel), X @ X.T, y, cv=3), wanted)


def test_a_function_that_returns_the_wrong_shape_is_refused():
    X, y = clouds()
    with pytest.raises(ValueError, match=r"shape \(60, 60\), but has shape \(60, 3\)"):
        SVC(kernel=lambda X, Z: X).fit(X, y)
    svm = SVC(kernel=lambda _, Z: Z @ Z.T).fit(X, y)
    with pytest.raises(ValueError, match=r"shape \(5, 60\), but has shape \(60, 60\)"):
        svm.predict(X[:5])
