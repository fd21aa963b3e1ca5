"""What all five estimators share."""

import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

import jaxsvm.sklearn
from jaxsvm.fit import fitting
from jaxsvm.kernels import RBF
from jaxsvm.sklearn import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from tests.problems import clouds

ESTIMATORS = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]
X, y = clouds()


def scores(svm, rows=X):
    return getattr(svm, "decision_function", svm.predict)(rows)


def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(jaxsvm.__file__).parents[1])}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("Estimator", ESTIMATORS)
def test_a_warm_start_saves_steps_and_reaches_the_same_model(Estimator):
    svm = Estimator(warm_start=True).fit(X, y)
    cold_steps, wanted = np.sum(svm.n_iter_), scores(svm)
    assert np.sum(svm.fit(X, y).n_iter_) < cold_steps / 10
    assert np.sum(Estimator().fit(X, y).fit(X, y).n_iter_) == cold_steps
    assert_allclose(scores(svm), wanted, atol=1e-6)


def test_a_warm_start_on_other_data_gives_that_data_s_model():
    svm = SVC(warm_start=True)
    for rows, labels in [(X[:40], y[:40]), (X, -y), (X[:30], y[:30]), (X, np.arange(60) % 4)]:
        assert_allclose(scores(svm.fit(rows, labels)), scores(SVC().fit(rows, labels)), atol=1e-6)


@pytest.mark.parametrize("warm_start", [False, True])
def test_an_interrupted_fit_is_kept_only_for_a_warm_start(warm_start, monkeypatch):
    partial = SVC().fit(X, y).model_

    def interrupted(*_):
        raise jaxsvm.FitInterrupted(partial)

    monkeypatch.setattr(fitting, "fit", interrupted)
    svm = SVC(warm_start=warm_start)
    with pytest.raises(KeyboardInterrupt):
        svm.fit(X, y)
    assert getattr(svm, "model_", None) is (partial if warm_start else None)


def test_a_failed_fit_leaves_the_estimator_as_it_was():
    svm = SVC().fit(X, y)
    wanted = scores(svm)
    with pytest.raises(ValueError, match="X contains NaN in row 0, column 0"):
        svm.fit(np.full((4, 7), np.nan), ["a", "b", "c", "d"])
    assert (svm.n_features_in_, svm.classes_.tolist()) == (3, [-1, 1])
    assert_array_equal(scores(svm), wanted)


@pytest.mark.parametrize("Estimator", ESTIMATORS)
def test_an_unfinished_fit_gives_one_warning_of_scikit_learn_s_kind(Estimator):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        svm = Estimator(max_iter=3).fit(X, y)
    assert [warning.category for warning in caught] == [ConvergenceWarning]
    assert "max_iter=3" in str(caught[0].message)
    assert (svm.fit_status_, np.sum(svm.n_iter_)) == (1, 3)
    with pytest.warns(jaxsvm.ConvergenceWarning):
        jaxsvm.fit_svc(RBF(), X, y, max_iter=3)


def test_other_failures_keep_their_advice():
    with pytest.warns(ConvergenceWarning, match="overlap too much"):
        NuSVC(kernel="linear", nu=0.01).fit(X, y)


@pytest.mark.parametrize(
    "bad",
    [
        {"C": 0},
        {"kernel": "gaussian"},
        {"kernel": RBF},
        {"gamma": "large"},
        {"gamma": -1},
        {"tol": 0},
        {"cache_size": 0},
        {"max_iter": -2},
        {"max_iter": 1.5},
        {"shrinking": "no"},
        {"probability": "yes"},
        {"break_ties": None},
        {"decision_function_shape": "all"},
        {"class_weight": "even"},
        {"class_weight": {1: -1}},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(ValueError, match=rf"\b{next(iter(bad))}\b"):
        SVC(**bad).fit(X, y)


@pytest.mark.parametrize("Estimator", ESTIMATORS)
def test_a_negative_weight_is_refused_with_its_row(Estimator):
    with pytest.raises(ValueError, match=r"sample_weight\[7\] is -1"):
        Estimator().fit(X, y, sample_weight=np.where(np.arange(60) == 7, -1, 1))


@pytest.mark.parametrize("cache_size", [50, 200, 4000])
def test_cache_size_sets_the_memory_budget(cache_size, monkeypatch):
    budgets, fit = [], fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda *a: budgets.append(a[4].memory_budget) or fit(*a))
    SVR(cache_size=cache_size).fit(X, y)
    assert budgets == [cache_size * 2**20]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_the_wrapper_does_not_copy_X(wrap, dtype, monkeypatch):
    model = SVC().fit(X, y).model_
    monkeypatch.setattr("jaxsvm.sklearn.base.train", lambda *_, **__: (model, []))
    big = wrap(np.zeros((2000, 1000), dtype))
    tracemalloc.start()
    try:
        SVC().fit(big, np.arange(2000) % 2)
        assert tracemalloc.get_traced_memory()[1] < big.size  # bytes: less than even a mask
    finally:
        tracemalloc.stop()


def test_attributes_are_read_only_and_follow_a_new_fit():
    svm = SVC()
    with pytest.raises(NotFittedError):
        _ = svm.dual_coef_
    first = svm.fit(X, y).dual_coef_
    assert svm.dual_coef_ is first
    with pytest.raises(ValueError, match="read-only"):
        first[0, 0] = 0
    assert_allclose(abs(svm.set_params(C=0.01).fit(X, y).dual_coef_).max(), 0.01)


def test_the_model_works_under_jax(x64):
    svm = SVC().fit(X, np.where(y > 0, "yes", "no"))
    assert_array_equal(jaxsvm.predict(svm.model_, X), svm.predict(X))
    gradient = jax.grad(lambda x: jaxsvm.decision_function(svm.model_, x))(X[0])
    steps = 1e-5 * np.eye(3)
    assert_allclose(gradient, (scores(svm, X[0] + steps) - scores(svm, X[0] - steps)) / 2e-5, 1e-6)


@pytest.mark.parametrize("Estimator", ESTIMATORS)
def test_feature_names(Estimator):
    check_dataframe_column_names_consistency(Estimator.__name__, Estimator())
    svm = Estimator().fit(pd.DataFrame(X, columns=["a", "b", "c"]), y)
    assert svm.model_.feature_names == ("a", "b", "c")
    assert not hasattr(svm.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("Estimator", ESTIMATORS)
def test_reordered_polars_columns_are_refused(Estimator):
    frame = pl.DataFrame(X, schema=["a", "b", "c"])
    svm = Estimator().fit(frame, y)
    assert_array_equal(scores(svm, frame), scores(Estimator().fit(X, y)))
    with pytest.raises(ValueError, match="must be in the same order"):
        svm.predict(frame.select("c", "a", "b"))


class NamedRows:
    """A table whose column names scikit-learn does not read."""

    columns = ()

    def __init__(self, columns):
        self.columns = columns

    def __array__(self, dtype=None, copy=None):
        return np.array(X, dtype)


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM", "LinearSVC", "SVCCV"])
def test_reordered_columns_that_scikit_learn_misses_are_refused(name):
    svm = getattr(jaxsvm.sklearn, name)().fit(NamedRows(["a", "b", "c"]), y)
    assert_array_equal(svm.predict(NamedRows(["a", "b", "c"])), svm.predict(X))
    with pytest.raises(ValueError, match="must be in the same order"):
        svm.predict(NamedRows(["c", "a", "b"]))
    assert len(svm.fit(X, y).predict(NamedRows(["c", "a", "b"]))) == len(X)


def test_sparse_data_that_stays_sparse():
    rng = np.random.default_rng(0)
    wide = scipy.sparse.random_array((60, 50_000), density=1e-3, format="csr", random_state=rng)
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    svm = SVC(kernel="linear").fit(wide, y)
    assert (svm.support_vectors_ != wide[svm.support_]).nnz == 0
    assert abs(svm.coef_ - svm.dual_coef_ @ svm.support_vectors_).max() < 1e-12
    assert_allclose(scores(svm, wide), (wide @ svm.coef_.T).toarray()[:, 0] + svm.intercept_)


def test_threads_fit_and_score_independently():
    settings = [Estimator(gamma=gamma) for Estimator in ESTIMATORS for gamma in (0.2, 0.5, 2.0)]
    wanted = [scores(clone(svm).fit(X, y)) for svm in settings]
    shared = SVC(gamma=0.2).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(lambda svm: scores(svm.fit(X, y)), settings)), wanted)
        assert_array_equal(list(pool.map(scores, [shared] * 8)), wanted[:1] * 8)


def test_a_grid_search_in_two_processes():
    grid = {"C": [0.1, 10.0], "kernel__gamma": [0.1, 10.0]}
    serial, parallel = (
        GridSearchCV(SVC(kernel=RBF()), grid, cv=3, n_jobs=jobs, error_score="raise").fit(X, y)
        for jobs in (1, 2)
    )
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))


def test_a_pickle_scores_identically_in_a_new_process(tmp_path):
    fitted = [Estimator(gamma=1 / 3).fit(X, y) for Estimator in ESTIMATORS]
    size = len(pickle.dumps(fitted))
    wanted = [(scores(svm), svm.support_vectors_) for svm in fitted]
    assert len(pickle.dumps(fitted)) == size  # what was worked out on demand stays out
    path = tmp_path / "estimators.pkl"
    path.write_bytes(pickle.dumps((fitted, X)))
    code = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
fitted, X = pickle.loads(path.read_bytes())
got = [(getattr(s, "decision_function", s.predict)(X), s.support_vectors_) for s in fitted]
path.write_bytes(pickle.dumps(got))
"""
    result = python(code, str(path))
    assert result.returncode == 0, result.stderr
    np.testing.assert_equal(pickle.loads(path.read_bytes()), wanted)


def test_a_missing_scikit_learn_names_its_install_command():
    result = python("import sys; sys.modules['sklearn'] = None; import jaxsvm.sklearn")
    assert result.stderr.strip().endswith('pip install ".[sklearn]"')
