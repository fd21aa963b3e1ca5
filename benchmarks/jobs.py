"""Everyday scikit-learn scripts with one import changed, each whole and in a new process."""

import importlib
import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks import cases
from benchmarks.measure import OURS, SKLEARN, Settings, Table, against, once

_ROWS = 4000


def _data(name: str, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    from sklearn import datasets, preprocessing

    rows = _ROWS // (4 if settings.quick else 1)
    if name == "cancer":
        X, y = datasets.load_breast_cancer(return_X_y=True)
    elif settings.data:
        case = cases.load(name, settings.data)
        X, y = np.vstack([case.X, case.X_test]), np.append(case.y, case.y_test)
    else:
        case = cases.classes({"spam": 2, "letter": 26, "housing": 5}[name], rows, 16)
        X, y = case.X, case.y
    return preprocessing.scale(X[:rows]), y[:rows]


def _scripts(svm) -> dict:
    """For each job, its data and a function of X and y that returns a score."""
    from sklearn import ensemble, feature_selection, inspection, model_selection, multiclass
    from sklearn.pipeline import make_pipeline

    def held_out(model):
        def job(X, y):
            X, X_test, y, y_test = model_selection.train_test_split(X, y, random_state=0)
            return model.fit(X, y).score(X_test, y_test)

        return job

    def folds(model):
        return lambda X, y: model_selection.cross_val_score(model, X, y).mean()

    def searched(model, grid, n_jobs=None):
        search = model_selection.GridSearchCV(model, grid, cv=3, n_jobs=n_jobs)
        return lambda X, y: search.fit(X, y).best_score_

    def eliminated(X, y):
        return feature_selection.RFECV(svm.SVC(kernel="linear")).fit(X, y).score(X, y)

    def selected(X, y):
        widths = {"selectkbest__k": np.linspace(2, X.shape[1], 8, dtype=int)}
        return searched(make_pipeline(feature_selection.SelectKBest(), svm.SVC()), widths)(X, y)

    def curve(X, y):
        tests = model_selection.learning_curve(svm.SVC(), X, y, shuffle=True, random_state=0)[2]
        return tests[-1].mean()

    def permuted(X, y):
        model, settings = svm.SVC().fit(X, y), {"n_repeats": 2, "random_state": 0}
        found = inspection.permutation_importance(model, X[:800], y[:800], **settings)
        return found.importances_mean.max()

    three = [(name, svm.SVC(kernel=name, coef0=1)) for name in ("rbf", "linear", "poly")]
    bagged = ensemble.BaggingClassifier(svm.SVC(), 20, max_samples=0.5, random_state=0)
    grid = {"C": np.logspace(-1, 2, 4), "gamma": [0.003, 0.01, 0.1]}
    return {
        "One fit and its test score": ("spam", held_out(svm.SVC())),
        "cross_val_score on 569 rows": ("cancer", folds(svm.SVC())),
        "26 classes": ("letter", held_out(svm.SVC(C=10))),
        "26 classes with probabilities": (
            "letter",
            held_out(svm.SVC(probability=True, random_state=0)),
        ),
        "cross_val_score of SVR": ("housing", folds(svm.SVR())),
        "RFECV on 569 rows": ("cancer", eliminated),
        "A search over SelectKBest": ("spam", selected),
        "learning_curve": ("spam", curve),
        "GridSearchCV with two jobs": ("spam", searched(svm.SVC(), grid, 2)),
        "BaggingClassifier": ("spam", held_out(bagged)),
        "StackingClassifier": ("spam", held_out(ensemble.StackingClassifier(three))),
        "OneVsRestClassifier": ("letter", held_out(multiclass.OneVsRestClassifier(svm.SVC()))),
        "permutation_importance": ("spam", permuted),
    }


def _job(library: str, name: str, settings: Settings) -> tuple[float, dict]:
    from joblib.externals.loky import get_reusable_executor

    svm = importlib.import_module("jaxsvm.sklearn" if library == OURS else "sklearn.svm")
    source, script = _scripts(svm)[name]
    X, y = _data(source, settings)
    warnings.simplefilter("ignore", FutureWarning)  # scikit-learn's, about `probability`
    elapsed, score = once(lambda: script(X, y))
    get_reusable_executor().shutdown()  # or this process would wait for its idle workers
    return elapsed, {"Score": f"{score:.4f}"}


def run(settings: Settings) -> Iterator[Table]:
    names = _scripts(importlib.import_module("sklearn.svm"))
    rows = [against(name, _job, name, settings, libraries=[SKLEARN]) for name in names]
    yield Table("Whole scripts", rows, 2, 0.8)
