"""Many problems on shared rows: classes, probabilities and searches. Each is a first call."""

import importlib.util
import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, SKLEARN, Row, Settings, Table, against, isolated, once

TORCHKM = "TorchKM"
# Classes, rows, features and kernel.
MULTICLASS = [
    (3, 2000, 10, "rbf"),
    (5, 6000, 20, "rbf"),
    (10, 10_000, 20, "rbf"),
    (30, 6000, 20, "rbf"),
    (10, 3000, 500, "rbf"),
    (20, 8000, 300, "rbf"),
    (4, 5000, 20, "poly"),
    (8, 4000, 400, "poly"),
]
# The rows of each class, the features, and whether there are probabilities.
TINY_CLASSES = {
    "100 classes of 20 rows": ([20] * 100, 20, False),
    "one class of 800 rows and 70 of 12": ([800] + [12] * 70, 20, False),
    "120 classes of 1 to 3 rows, with probabilities": ([1, 2, 3] * 40, 128, True),
    "1,000 classes of 10 rows": ([10] * 1000, 20, False),
}
GRID = {"C": [0.1, 0.3, 1, 3, 10, 30], "gamma": [0.03, 0.1, 0.3]}
PATH, PATH_FOLDS = np.logspace(-3, 3, 50), 10


def _multiclass(library: str, classes: int, rows: int, features: int, kernel: str) -> list[float]:
    case, model = cases.classes(classes, rows, features), measure.estimator(library, kernel=kernel)
    times = [
        once(lambda: model.fit(case.X, case.y))[0],
        once(lambda: model.predict(case.X_test))[0],
    ]
    if library == OURS:
        measure.checked_violation(model, case.X, case.y)
    return times


def _fit(library: str, X: np.ndarray, y: np.ndarray, params: dict) -> tuple[float, dict]:
    model = measure.estimator(library, **params)
    warnings.simplefilter("ignore")  # scikit-learn's, about `probability` and so many classes
    elapsed = once(lambda: model.fit(X, y))[0]
    return elapsed, {"Peak memory": measure.peak_memory()}


def classes(settings: Settings) -> Iterator[Table]:
    tables = Table("First multiclass fit", [], 3), Table("First multiclass prediction", [], 3)
    for shape in MULTICLASS[: 2 if settings.quick else None]:
        ours = isolated(_multiclass, OURS, *shape)
        peers = {peer: isolated(_multiclass, peer, *shape) for peer in measure.peers("SVC")}
        for step, table in enumerate(tables):
            fastest = min((times[step], peer) for peer, times in peers.items())
            table.rows.append(Row("{} classes, {:,} × {}, {}".format(*shape), ours[step], *fastest))
    yield from tables

    jobs = {
        name: (*cases.blobs(sizes, features), {"probability": True} if probability else {})
        for name, (sizes, features, probability) in TINY_CLASSES.items()
        if not settings.quick or len(sizes) < 1000
    }
    rows = [against(name, _fit, *job, libraries=[SKLEARN]) for name, job in jobs.items()]
    yield Table("First fit of many small classes", rows, each=1)

    from sklearn.datasets import load_digits

    jobs = {"digits": (*load_digits(return_X_y=True), {"probability": True})}
    if settings.data and not settings.quick:
        letter = cases.load("letter", settings.data)
        jobs["letter"] = letter.X, letter.y, letter.params | {"probability": True}
    rows = [against(name, _fit, *job, libraries=[SKLEARN]) for name, job in jobs.items()]
    yield Table("First fit with probabilities", rows, each=3)


def _search(library: str, X: np.ndarray, y: np.ndarray, grid: dict, cv: int) -> tuple[float, dict]:
    from joblib.externals.loky import get_reusable_executor
    from sklearn.model_selection import GridSearchCV

    if library == TORCHKM:
        from torchkm.estimators import TorchKMSVC

        # Its kernel is exp(-2 sigma r²), and PyTorch refuses a reversed view.
        Cs, sigma = grid["C"][::-1].copy(), grid["gamma"][0] / 2
        search = TorchKMSVC(Cs=Cs, cv=cv, rbf_sigma=sigma, device="cpu")
        return once(lambda: search.fit(X, y))[0], {}
    if library == OURS:
        from jaxsvm.sklearn import SVCCV

        search = SVCCV(grid["C"], grid["gamma"], cv=cv)
    else:
        search = GridSearchCV(measure.estimator(library), grid, cv=cv, n_jobs=2)
    elapsed = once(lambda: search.fit(X, y))[0]
    get_reusable_executor().shutdown()  # or this process would wait for its idle workers
    return elapsed, {"Best score": f"{search.best_score_:.4f}"}


def _path(rows: int, features: int, peer: str) -> Row:
    grid = {"C": PATH, "gamma": [1 / features]}
    job = *cases.mixture(rows, features), grid, PATH_FOLDS
    return against(f"50 values of C, {rows:,} × {features:,}", _search, *job, libraries=[peer])


def searches(settings: Settings) -> Iterator[Table]:
    X, y = cases.first_rows(settings.data, 1500 if settings.quick else 5000)
    rows = [against("18-point grid", _search, X, y, GRID, 5, libraries=[SKLEARN])]
    shapes = [(500, 10)] if settings.quick else [(2000, 10), (2000, 1000)]
    rows += [_path(*shape, SKLEARN) for shape in shapes]
    yield Table("First SVCCV, against GridSearchCV", rows, each=8)
    if importlib.util.find_spec("torchkm"):
        shapes += [] if settings.quick else [(10_000, 10), (10_000, 1000)]
        yield Table("First SVCCV, against TorchKM", [_path(*s, TORCHKM) for s in shapes], each=2)
