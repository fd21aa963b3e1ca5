import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import clone, svm
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import f1_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsvm.kernels import RBF
from jaxsvm.sklearn import SVC, SVCCV, SVR, SVRCV
from tests.problems import SMALL, clouds, data_for

CS, GAMMAS = [0.3, 3.0], [0.2, "scale"]
GRID = {"C": CS, "gamma": GAMMAS}
X, Y = clouds()
THREE = np.array(["a", "b", "c"])[(Y > 0) + (X[:, 1] > 0.5) * 1]
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, SMALL)


def assert_same_search(ours, theirs):
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for name, expected in theirs.cv_results_.items():
        if "_test_" in name:
            np.testing.assert_allclose(ours.cv_results_[name], expected, atol=1e-4, err_msg=name)
        elif name.startswith("param_"):
            assert ours.cv_results_[name].tolist() == expected.tolist()
    for name in ("best_params_", "best_index_", "n_splits_", "multimetric_"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize(
    ("y", "search", "given"),
    [
        (Y, {"scoring": "roc_auc", "cv": GroupKFold(3)}, {"groups": np.arange(SMALL) // 7}),
        (THREE, {"cv": 3}, {}),
        (THREE, {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}, {}),
        (Y, {"scoring": lambda svc, X, y: (y * svc.decision_function(X)).mean()}, {}),
    ],
)
def test_classifier_matches_scikit_learn(y, search, given):
    ours = SVCCV(CS, GAMMAS, class_weight="balanced", **search).fit(X, y, **given)
    peer = svm.SVC(tol=1e-8, class_weight="balanced", break_ties=True)
    theirs = GridSearchCV(peer, GRID, **search).fit(X, y, **given)
    assert_same_search(ours, theirs)
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=1e-4)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-4)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


def test_regressor_matches_scikit_learn():
    search = {"cv": TimeSeriesSplit(3), "scoring": "neg_mean_absolute_error"}
    ours = SVRCV(CS, GAMMAS, epsilon=0.2, **search).fit(*data_for("svr"))
    theirs = GridSearchCV(svm.SVR(epsilon=0.2, tol=1e-8), GRID, **search).fit(*data_for("svr"))
    assert_same_search(ours, theirs)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error", "neg_max_error"])
def test_weights_reach_the_fits_and_the_scorers_that_take_them(scoring):
    data = data_for("svr")
    ours = SVRCV(CS, GAMMAS, scoring=scoring).fit(*data, sample_weight=WEIGHT)
    theirs = GridSearchCV(SVR(), GRID, scoring=scoring).fit(*data, sample_weight=WEIGHT)
    assert_same_search(ours, theirs)


def test_probabilities_can_be_scored():
    settings, search = {"probability": True, "random_state": 0}, {"scoring": "neg_log_loss"}
    ours = SVCCV(CS, [0.2], cv=2, **settings, **search).fit(X, Y)
    theirs = GridSearchCV(SVC(**settings), {"C": CS, "gamma": [0.2]}, cv=2, **search).fit(X, Y)
    assert_same_search(ours, theirs)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))
    assert not hasattr(SVCCV(), "predict_proba")


def test_every_kind_of_kernel_gives_the_same_scores():
    def scores(X, **settings):
        search = SVCCV(CS, scoring="roc_auc", **settings).fit(X, Y)
        return search.cv_results_["mean_test_score"]

    expected = scores(X, gammas=[0.2])
    np.testing.assert_allclose(scores(X, kernel=RBF(9.0), gammas=[0.2]), expected)
    np.testing.assert_allclose(scores(rbf_kernel(X, gamma=0.2), kernel="precomputed"), expected)
    np.testing.assert_allclose(scores(X, kernel=lambda A, B: rbf_kernel(A, B, 0.2)), expected)


def test_default_gammas_follow_the_scale_of_the_data():
    plain, stretched = SVCCV(cv=2).fit(X, Y), SVCCV(cv=2).fit(100 * X, Y)
    assert stretched.best_params_["gamma"] == pytest.approx(plain.best_params_["gamma"] / 1e4)
    assert list(SVCCV(CS, kernel="linear", cv=2).fit(X, Y).best_params_) == ["C"]


def test_frames_pipelines_clones_and_pickles():
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(SMALL)[::-1])
    search = clone(SVCCV(CS, GAMMAS, cv=2)).fit(frame, pd.Series(THREE))
    assert list(search.feature_names_in_) == list(search.classes_) == list("abc")
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.decision_function(frame), search.decision_function(frame))
    assert make_pipeline(StandardScaler(), SVCCV(CS, cv=2)).fit(X, THREE).score(X, THREE) > 0.7


def test_refit_may_be_off_or_a_function():
    search = SVCCV(CS, GAMMAS, cv=2, refit=lambda results: 2).fit(X, Y)
    assert (search.best_estimator_.C, search.best_estimator_.gamma) == (3.0, 0.2)
    assert search.set_params(refit=False).fit(X, Y).best_params_["C"] in CS
    with pytest.raises(AttributeError, match="refit=False"):
        search.predict(X)
    with pytest.raises(NotFittedError):
        SVCCV().predict(X)


def test_score_uses_the_refit_metric_beside_one_named_score():
    search = SVCCV(CS, GAMMAS, scoring={"score": "accuracy", "f1": "f1"}, refit="f1").fit(X, Y)
    assert search.score(X, Y) == f1_score(Y, search.predict(X)) != np.mean(search.predict(X) == Y)


def test_scorers_get_the_targets_as_given():
    y = pd.Series(Y, index=np.arange(SMALL) + 100)
    scoring = make_scorer(lambda true, found: np.average(true == found, weights=true.index))
    theirs = GridSearchCV(SVC(), GRID, scoring=scoring).fit(X, y)
    assert_same_search(SVCCV(CS, GAMMAS, scoring=scoring).fit(X, y), theirs)


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_scorer_that_fails_at_times_scores_nan():
    def fussy(estimator, X, y):
        return 1 / int(estimator.C)

    settings = {"scoring": {"fussy": fussy, "right": "accuracy"}, "refit": "fussy"}
    with pytest.warns(UserWarning, match="Scoring failed for 10 of 20 fits.*ZeroDivision"):
        ours = SVCCV(CS, GAMMAS, **settings).fit(X, Y)
    with pytest.warns(UserWarning, match="Scoring failed"):
        assert_same_search(ours, GridSearchCV(SVC(), GRID, **settings).fit(X, Y))
    with pytest.raises(ZeroDivisionError, match="in fussy"):
        SVCCV([0.1], GAMMAS, **settings).fit(X, Y)
    ours.best_estimator_.C = 0.1
    with pytest.raises(ZeroDivisionError):
        ours.score(X, Y)


def test_failed_fits_rank_last():
    with pytest.warns(FitFailedWarning, match="2 of 4 fits failed"):
        search = SVCCV([np.inf, 1], kernel="linear", cv=2).fit(X, Y)
    assert search.cv_results_["rank_test_score"].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Cs": 3}, "Cs must be a list"),
        ({"gammas": "scale"}, "gammas must be a list"),
        ({"gammas": [-1]}, "gamma must not be negative"),
        ({"scoring": "nonsense"}, "scoring"),
        ({"scoring": ["accuracy", "f1"]}, "refit must be one of"),
    ],
)
def test_a_bad_parameter_is_named_and_the_last_fit_kept(settings, message):
    search = SVCCV(CS, GAMMAS, cv=2).fit(X, Y)
    before = search.decision_function(X)
    with pytest.raises(ValueError, match=message):
        search.set_params(**settings).fit(X, Y)
    np.testing.assert_array_equal(search.decision_function(X), before)


@pytest.mark.parametrize("verbose", [True, False])
def test_verbose_shows_progress(verbose, capsys, monkeypatch):
    monkeypatch.setattr("jaxsvm.solver.monitor._QUIET_SECONDS", 0)
    SVCCV(CS, GAMMAS, cv=2, refit=False, verbose=verbose).fit(X, Y)
    assert ("Fitting" in capsys.readouterr().err) == verbose
