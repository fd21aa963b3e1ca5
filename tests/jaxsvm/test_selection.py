import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn import svm
from sklearn.metrics import f1_score, get_scorer
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit

import jaxsvm
from jaxsvm import grid_search
from jaxsvm.kernels import RBF, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.testing import check_kkt
from tests.problems import LARGE, SMALL, clouds, data_for, fit

# Each leaves free vectors. Without any, the intercept is not unique.
CS, GAMMAS = [5.0, 1.0, 30.0], [0.2, "scale"]


def three_classes(rows=SMALL):
    X, y = clouds(rows)
    return X, np.array(["low", "mid", "top"])[(y > 0) + (X[:, 1] > 0.5) * 1]


def mean_score(model, X, y, weight):
    return np.average(np.reshape(jaxsvm.binary_scores(model, X), (len(y), -1))[:, -1], 0, weight)


@pytest.mark.parametrize(
    ("data", "estimator", "settings"),
    [
        (clouds(), svm.SVC(tol=1e-8), {}),
        (three_classes(), svm.SVC(tol=1e-8, break_ties=True), {"class_weight": "balanced"}),
        (data_for("svr"), svm.SVR(tol=1e-8), {"task": "svr"}),
        (data_for("svr"), svm.NuSVR(tol=1e-8), {"task": "nu_svr", "nu": 0.3}),
    ],
)
def test_scores_are_those_of_scikit_learn(data, estimator, settings):
    splits = list(ShuffleSplit(3, train_size=0.6, test_size=0.3, random_state=0).split(data[0]))
    ours = grid_search([RBF(gamma) for gamma in GAMMAS], *data, CS, splits, **settings)
    estimator.set_params(**{name: value for name, value in settings.items() if name != "task"})
    theirs = GridSearchCV(estimator, {"C": CS, "gamma": GAMMAS}, cv=splits).fit(*data)
    for fold in range(3):
        expected = theirs.cv_results_[f"split{fold}_test_score"].reshape(3, 2).T
        np.testing.assert_allclose(ours.scores[..., fold], expected, atol=1e-4)
    assert {"C": ours.best_C, "gamma": ours.best_kernel.gamma} == theirs.best_params_
    assert ours.best_score == pytest.approx(theirs.best_score_, abs=1e-4)


@pytest.mark.parametrize("distance", [0.7, 6.0], ids=["overlapping", "separable"])
@pytest.mark.parametrize("algorithm", ["small", "batched", "decomposition"])
def test_warm_starts_reach_the_optimum_in_fewer_steps(distance, algorithm):
    X, y = clouds(LARGE, distance=distance)
    Cs, train, models = [1.0, 1.5, 2.0, 3.0], np.arange(300), []
    plan = jaxsvm.Plan(algorithm)
    keep = lambda model, *_: models.append(model) or 0  # noqa: E731
    grid_search(RBF(0.3), X, y, Cs, [(train, np.arange(300, LARGE))], score=keep, plan=plan)
    weight = np.bincount(train, minlength=LARGE)
    for C, model in zip(Cs, models, strict=True):
        check_kkt(model, X, y, C=C, sample_weight=weight)
    cold = [jaxsvm.fit_svc(RBF(0.3), X, y, C, weight, plan=plan) for C in Cs[1:]]
    assert sum(m.info.steps for m in models[1:]) < sum(m.info.steps for m in cold)


@pytest.mark.parametrize(
    ("task", "settings"), [("svc", {"multiclass": "ovr"}), ("nu_svc", {"nu": 0.2})]
)
def test_weights_and_repeated_rows_reach_each_fit(task, settings):
    X, y = three_classes()
    rng = np.random.default_rng(1)
    weight, train, test = rng.uniform(0.5, 2, SMALL), rng.integers(0, 45, 50), np.arange(45, SMALL)
    common = {"class_weight": {"top": 2.0}, **settings}
    given = {"task": task, "sample_weight": weight, "score": mean_score, **common}
    found = grid_search(RBF(), X, y, [1], [(train, test)], **given)
    model = fit(task, RBF(), X[train], y[train], sample_weight=weight[train], **common)
    assert found.best_score == pytest.approx(mean_score(model, X[test], test, weight[test]), 1e-5)


def test_wide_sparse_and_precomputed_data_agree():
    X, y = clouds(features=200)
    kernels = [RBF(0.004), RBF(0.008), RBF(0.004)]
    dense = grid_search(kernels, X, y, CS, 3, score=mean_score).scores
    sparse = grid_search(kernels, scipy.sparse.csr_array(X), y, CS, 3, score=mean_score).scores
    np.testing.assert_allclose(sparse, dense, atol=1e-6)
    for kernel, expected in zip(kernels, dense, strict=True):
        found = grid_search(Precomputed(), jaxsvm.gram(kernel, X), y, CS, 3, score=mean_score)
        np.testing.assert_allclose(found.scores[0], expected, atol=1e-6)


def test_counted_folds_are_stratified_and_follow_the_seed():
    X, y = clouds()

    def scores(score, seed):
        return grid_search(RBF(), X, y, [1], score=score, seed=seed).scores.ravel().tolist()

    assert scores(lambda _, X, y, weight: (y > 0).sum(), 0) == [6] * 5
    assert scores(mean_score, 1) == scores(mean_score, 1) != scores(mean_score, 2)


def test_a_class_missing_from_a_fold_is_never_predicted():
    X, y = three_classes()
    split = np.flatnonzero(y != "mid"), np.flatnonzero(y == "mid")
    assert grid_search(RBF(), X, y, [1], [split]).best_score == 0


def test_a_fit_without_a_solution_scores_nan_and_the_rest_go_on():
    X, y = clouds()
    with pytest.warns(jaxsvm.ConvergenceWarning, match="3 of 6 fits failed.*finite C"):
        found = grid_search(Linear(), X, y, [np.inf, 1], 3)
    assert np.isnan(found.mean[0, 0]) and found.best_C == 1
    with pytest.raises(ValueError, match=r"All 3 fits failed.*overflowed"):
        grid_search(Polynomial(300, 100.0), X, y, [1], 3)


def test_limits_warn_once():
    X, y = clouds(LARGE)
    with pytest.warns(jaxsvm.ConvergenceWarning, match="In 4 of 4 fits.*max_iter") as caught:
        assert np.isfinite(grid_search(RBF(), X, y, [1, 2], 2, max_iter=5).scores).all()
    assert len(caught) == 1
    with pytest.warns(jaxsvm.ConvergenceWarning, match="time limit"):
        assert np.isnan(grid_search(RBF(), X, y, [1, 2], 2, time_limit=0).scores).all()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_one_score_stops_the_search(error):
    calls = []

    def score(*_):
        calls.append(1)
        raise error

    with pytest.raises(error):
        grid_search(RBF(), *clouds(), CS, 30, score=score)
    assert len(calls) < 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Cs": []}, "Cs must be a list"),
        ({"Cs": [1, -1]}, "C must be positive"),
        ({"kernels": []}, "kernels is empty"),
        ({"folds": 1}, "folds must be a whole number from 2"),
        ({"folds": 2.5}, "folds must be a whole number from 2"),
        ({"folds": iter([])}, "folds is empty"),
        ({"folds": KFold()}, r"pass its split\(X, y\)"),
        ({"folds": [([0, 1], [60])]}, "Fold 0 must be a pair"),
        ({"folds": [([0, 1], [2]), ([0, 2], [1])]}, "In fold 1: y has only one class"),
        ({"task": "one_class"}, "task must be one of"),
        ({"task": "nu_svc", "Cs": [1, 2]}, "no C to vary"),
        ({"task": "nu_svc", "nu": 0.9, "folds": [([0, 1, 2], [3])]}, "largest feasible nu"),
        ({"task": "svr", "class_weight": "balanced"}, "class_weight is for classifiers"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_is_named(changes, message):
    X, y = clouds()
    with pytest.raises(ValueError, match=message):
        grid_search(**{"kernels": RBF(), "X": X, "y": y} | changes)


@pytest.mark.parametrize("score", ["f1", f1_score, get_scorer("f1")])
def test_a_score_of_another_kind_is_named(score):
    with pytest.raises(TypeError, match=r"score must be a function of \(model"):
        grid_search(RBF(), *clouds(), score=score)


@pytest.mark.parametrize("kernel", [Sigmoid(1.0), Polynomial(gamma=1.0, coef0=-2.0)])
def test_an_indefinite_kernel_scores_the_same_in_any_grid(kernel):
    alone, among = (grid_search(kernel, *clouds(), Cs, score=mean_score) for Cs in ([9], [1, 9]))
    np.testing.assert_array_equal(alone.scores[:, -1], among.scores[:, -1])


def test_transforms_are_refused():
    X, y = clouds()
    with pytest.raises(TypeError, match="concrete arrays"):
        jax.jit(lambda X: grid_search(RBF(), X, y).scores)(X)
