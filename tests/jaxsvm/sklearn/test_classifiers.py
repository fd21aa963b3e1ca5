"""Ties, probabilities and weights."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV

import jaxsvm
from jaxsvm.sklearn import SVC, NuSVC
from tests.problems import clouds

X, BINARY = clouds()
FOUR = np.array(["d", "b", "c", "a"])[np.arange(60) % 4]  # mostly noise, so that votes tie
NEW = clouds(60, seed=1)[0]


@pytest.mark.parametrize("Classifier", [SVC, NuSVC])
def test_tied_votes_go_to_the_highest_score(Classifier, either_precision):
    svm = Classifier(gamma=2).fit(X, FOUR)
    rows = clouds(2000, seed=1)[0]
    scores = svm.decision_function(rows)
    assert (scores.argmax(1) != scores.round().argmax(1)).any()
    assert_array_equal(svm.predict(rows), svm.classes_[scores.argmax(1)])


@pytest.mark.parametrize("Classifier", [SVC, NuSVC])
def test_with_probabilities_the_most_probable_class_is_predicted(Classifier, either_precision):
    svm = Classifier(probability=True, random_state=0).fit(X, FOUR)
    best = svm.predict_proba(NEW).argmax(1)
    assert svm.classes_.tolist() == ["a", "b", "c", "d"]
    assert (best != svm.decision_function(NEW).argmax(1)).any()
    assert_array_equal(svm.predict(NEW), svm.classes_[best])


def test_random_state_fixes_the_probabilities():
    first, again, other = (
        SVC(probability=True, random_state=seed).fit(X, BINARY).predict_proba(NEW)
        for seed in (0, np.random.RandomState(0), 1)
    )
    assert_array_equal(first, again)
    assert abs(first - other).max() > 1e-4


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("Classifier", [SVC, NuSVC])
def test_zero_weights(Classifier, class_weight, either_precision):
    weight = (FOUR != "b") & (np.arange(60) > 5)
    svm = Classifier(probability=True, class_weight=class_weight, random_state=0)
    svm.fit(X, FOUR, sample_weight=weight)
    assert_array_equal(X[svm.support_], svm.support_vectors_)
    assert weight[svm.support_].all()
    assert_array_equal(FOUR[svm.support_], np.repeat(svm.classes_, svm.n_support_))
    probabilities = svm.predict_proba(NEW)
    assert probabilities.shape == (60, 4)
    assert (probabilities.argmin(1) == 1).all()


@pytest.mark.parametrize("Classifier", [SVC, NuSVC])
def test_balanced_weights_count_a_weight_as_copies(Classifier):
    rows, y, copies = X[:30], BINARY[:30], np.where(BINARY[:30] > 0, 3, 1)
    weighted = Classifier(class_weight="balanced").fit(rows, y, sample_weight=copies)
    repeated = Classifier(class_weight="balanced").fit(rows.repeat(copies, 0), y.repeat(copies))
    assert_allclose(weighted.class_weight_, [2, 2 / 3])
    assert_allclose(weighted.decision_function(NEW), repeated.decision_function(NEW), atol=1e-6)


def test_nu_svc_uses_class_weights():
    svm = NuSVC(class_weight={1: 2}).fit(X, BINARY)
    wanted = jaxsvm.fit_nu_svc(jaxsvm.kernels.RBF(), X, BINARY, class_weight={1: 2})
    assert_array_equal(svm.decision_function(NEW), jaxsvm.decision_function(wanted, NEW))


@pytest.mark.parametrize(("y", "heavy"), [(BINARY, 1), (FOUR, "c")])
def test_class_weights_that_make_nu_infeasible_are_an_error(y, heavy):
    assert NuSVC(class_weight={heavy: 3}).fit(X, y).fit_status_ == 0  # nu = 0.5 allows three to one
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2\b"):
        NuSVC(class_weight={heavy: 9}).fit(X, y)


def test_a_nu_that_the_class_sizes_forbid_is_an_error():
    y = np.arange(60) < 6
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2\b"):
        NuSVC().fit(X, y)
    with pytest.raises(ValueError, match="nu is infeasible"):
        NuSVC(class_weight={True: 2}).fit(X, y)
    assert NuSVC(class_weight="balanced").fit(X, y).fit_status_ == 0


@pytest.mark.parametrize("ensemble", [False, True])
def test_calibrated_classifier_agrees_with_scikit_learn(ensemble):
    ours, theirs = (
        CalibratedClassifierCV(Classifier(tol=1e-8), ensemble=ensemble).fit(X, BINARY)
        for Classifier in (SVC, sklearn.svm.SVC)
    )
    assert_allclose(ours.predict_proba(NEW), theirs.predict_proba(NEW), atol=1e-5)
