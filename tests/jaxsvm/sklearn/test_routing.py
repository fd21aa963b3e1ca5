"""SVCCV and SVRCV share out weights, groups and other metadata as GridSearchCV does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import clone, config_context
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import check_scoring, get_scorer, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsvm.sklearn import SVC, SVCCV, SVR, SVRCV
from tests.problems import SMALL, clouds

X, Y = clouds(distance=1)
WEIGHT, OTHER = np.random.default_rng(0).uniform(0.2, 5, (2, SMALL))
GROUPS = np.arange(SMALL) // 7


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.fixture(params=[(SVCCV, SVC), (SVRCV, SVR)], ids=["SVCCV", "SVRCV"])
def searches(request):
    """Makes our search and its peer, whose estimator requests the weights unless told otherwise."""
    Search, Estimator = request.param

    def make(cv=2, fit=None, score=None, **settings):
        ours, estimator = Search([0.3, 3.0], [0.2], cv=cv, **settings), Estimator(gamma=0.2)
        for method, alias in [("set_fit_request", fit), ("set_score_request", score)]:
            getattr(estimator, method)(sample_weight=True if alias is None else alias)
            if alias is not None:
                getattr(ours, method)(sample_weight=alias)
        return clone(ours), GridSearchCV(estimator, {"C": [0.3, 3.0]}, cv=cv, **settings)

    return make


def error_scorer(sample_weight):
    return get_scorer("neg_mean_absolute_error").set_score_request(sample_weight=sample_weight)


def assert_same_results(ours, theirs):
    for name, expected in theirs.cv_results_.items():
        if name.startswith("split"):
            assert_allclose(ours.cv_results_[name], expected, atol=1e-4, err_msg=name)
    assert_allclose(ours.best_estimator_.intercept_, theirs.best_estimator_.intercept_)


@pytest.mark.parametrize(
    ("fit", "score"), [(None, None), (False, None), (None, False), ("other", True), (True, "other")]
)
def test_the_requests_of_the_search_are_those_of_its_estimator(routing, searches, fit, score):
    given = {"sample_weight": WEIGHT} | ({"other": OTHER} if "other" in (fit, score) else {})
    assert_same_results(*(search.fit(X, Y, **given) for search in searches(fit=fit, score=score)))


def test_each_scorer_gets_what_it_requests(routing, searches):
    def cost(y, found, price, unit):
        return unit * (price * price.index * abs(y - found)).sum()

    scoring = {
        "weighted": error_scorer(True),
        "estimator": error_scorer(False),
        "aliased": error_scorer("other"),
        "cost": make_scorer(cost).set_score_request(price=True, unit=True),
    }
    given = {"sample_weight": WEIGHT, "other": list(OTHER), "price": pd.Series(OTHER), "unit": 1e-4}
    pair = searches(scoring=scoring, refit="aliased")
    assert_same_results(*(search.fit(X, Y, **given) for search in pair))


def test_score_routes_too(routing, searches):
    pair = searches(scoring=error_scorer("other"))
    ours, theirs = (search.fit(X, Y).score(X, Y, other=OTHER) for search in pair)
    assert ours == pytest.approx(theirs) and ours != pytest.approx(pair[0].score(X, Y))


def test_metadata_without_a_request_is_an_error(routing, searches):
    for search in searches(scoring=error_scorer(None)):
        with pytest.raises(UnsetMetadataPassedError, match="sample_weight"):
            search.fit(X, Y, sample_weight=WEIGHT)
        with pytest.raises(TypeError, match="groups"):
            search.fit(X, Y, groups=GROUPS)


def test_groups_and_weights_reach_a_nested_search(routing, searches):
    def nested(search):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        params = {"groups": GROUPS, "sample_weight": WEIGHT}
        outer = {"cv": GroupKFold(2), "params": params, "return_estimator": True}
        return cross_validate(make_pipeline(scaler, search), X, Y, **outer)

    ours, theirs = map(nested, searches(cv=GroupKFold(2)))
    assert_allclose(ours["test_score"], theirs["test_score"])
    assert_same_results(ours["estimator"][0][-1], theirs["estimator"][0][-1])


def test_a_splitter_may_request_groups_under_an_alias(routing, searches):
    pair = searches(cv=GroupKFold(2).set_split_request(groups="site"))
    assert_same_results(*(search.fit(X, Y, site=GROUPS) for search in pair))


def test_without_routing_requests_count_for_nothing(searches):
    with config_context(enable_metadata_routing=True):
        pair = searches(cv=GroupKFold(2), fit=False, scoring=error_scorer(False))
    assert_same_results(*(search.fit(X, Y, sample_weight=WEIGHT, groups=GROUPS) for search in pair))
    with pytest.raises(TypeError, match=r"\['other'\] only with .*enable_metadata_routing"):
        pair[0].fit(X, Y, other=OTHER)


def test_without_routing_a_scorer_that_takes_no_weights_warns():
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        SVRCV([1], [0.2], cv=2, scoring="neg_max_error").fit(X, Y, WEIGHT)


def test_one_number_may_weigh_all_rows():
    search = SVRCV([1], [0.2], cv=2)
    assert_same_results(clone(search).fit(X, Y, 3), search.fit(X, Y, np.full(SMALL, 3)))


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
def test_without_routing_a_combined_scorer_gets_the_weights():
    settings = {"cv": 2, "scoring": check_scoring(SVR(), ["r2", "neg_max_error"]), "refit": "r2"}
    pair = SVRCV([1], [0.2], **settings), GridSearchCV(SVR(gamma=0.2), {"C": [1]}, **settings)
    assert_same_results(*(search.fit(X, Y, sample_weight=WEIGHT) for search in pair))
