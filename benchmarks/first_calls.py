"""What a user meets: the first fit and prediction in a new process, with default settings."""

import functools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, SKLEARN, Row, Settings, Table, against, isolated, once

# The data set, what is done to it, its rows, and the estimator with its parameters.
VARIANTS = {
    "spam, 2,000 rows": ("spam", None, 2000, "SVC", {}),
    "magic, gamma=1": ("magic", None, 12_000, "SVC", {"gamma": 1.0}),
    "magic, C=1000": ("magic", None, 6000, "SVC", {"C": 1000.0}),
    "magic, C=0.01": ("magic", None, 12_000, "SVC", {"C": 0.01}),
    "magic, 20% flipped": ("magic", "flip", 12_000, "SVC", {"C": 10.0}),
    "magic, sorted by label": ("magic", "sort", 12_000, "SVC", {}),
    "magic, cubic": ("magic", None, 12_000, "SVC", {"kernel": "poly", "coef0": 1.0}),
    "letter, one against the rest": ("letter", "rare", 12_000, "SVC", {"C": 10.0}),
    "letter, A-M against N-Z": ("letter", "halves", 12_000, "SVC", {"C": 10.0}),
    "letter, five classes": ("letter", "five", 3000, "SVC", {}),
    "letter, linear": ("letter", None, 6000, "SVC", {"kernel": "linear"}),
    "adult, C=30": ("adult", None, 6000, "SVC", {"C": 30.0}),
    "fashion, odd against even": ("fashion-10k", "parity", 6000, "SVC", {}),
    "fashion, 2,000 rows": ("fashion-10k", None, 2000, "SVC", {}),
    "generated, 6 classes": ("classes-6", None, 4000, "SVC", {}),
    "generated, 60 classes": ("classes-60", None, 6000, "SVC", {}),
    "generated, 100 classes": ("classes-100", None, 2000, "SVC", {}),
    "housing, C=30": ("housing", None, 6000, "SVR", {"C": 30.0}),
    "housing, nu-SVR": ("housing", None, 6000, "NuSVR", {}),
}
BUNDLED = ("iris", "wine", "breast_cancer", "diabetes", "digits")


def _timed(library: str, case: cases.Case) -> tuple[float, dict]:
    model = measure.estimator(library, case.estimator, **case.params)
    warnings.simplefilter("ignore", FutureWarning)  # scikit-learn's, about `probability`
    elapsed, _ = once(lambda: model.fit(case.X, case.y).predict(case.X_test))
    details = {"Peak memory": measure.peak_memory()}
    if library == OURS:
        details["KKT violation"] = measure.checked_violation(model, case.X, case.y)
    return elapsed, details


def _real(library: str, name: str, settings: Settings) -> tuple[float, dict]:
    return _timed(library, cases.load(name, settings.data))


def _variant(library: str, name: str, settings: Settings) -> tuple[float, dict]:
    source, change, rows, kind, params = VARIANTS[name]
    case = cases.load(source, settings.data)
    kept = case.y < 5 if change == "five" else slice(None)
    X, y = case.X[kept][:rows], case.y[kept][:rows]
    match change:
        case "flip":
            y = y ^ (np.random.default_rng(0).random(rows) < 0.2)
        case "sort":
            X, y = X[y.argsort()], np.sort(y)
        case "rare":
            y = 1 * (y == 7)
        case "halves":
            y = y // 13
        case "parity":
            y = y % 2
    elapsed, details = _timed(library, cases.Case(X, y, case.X_test[: rows // 4], y, kind, params))
    return elapsed, details | ({"Rows": f"{rows:,}"} if library == OURS else {})


def _bundled(library: str, name: str, params: dict) -> float:
    from sklearn import datasets, model_selection, preprocessing

    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X, X_test, y, y_test = model_selection.train_test_split(
        preprocessing.scale(X), y, random_state=0
    )
    kind = "SVR" if name == "diabetes" else "SVC"
    return _timed(library, cases.Case(X, y, X_test, y_test, kind, params))[0]


def _slowest_setting(name: str) -> Row:
    """The kernel, with or without probabilities, that comes nearest to the limit."""
    rows = []
    for kernel in ("rbf", "linear", "poly", "sigmoid"):
        for extra in ({}, {"probability": True})[: 1 if name == "diabetes" else 2]:
            params = {"kernel": kernel, **extra}
            ours, peer = (isolated(_bundled, library, name, params) for library in (OURS, SKLEARN))
            title = f"{name}, {kernel}" + " with probabilities" * bool(extra)
            details = {SKLEARN: measure.seconds(peer)}
            rows.append(Row(title, ours, 1.5 * peer + 0.02, "the limit", details))
    return min(rows, key=lambda row: row.speedup)


def run(settings: Settings) -> Iterator[Table]:
    names = (*cases.BINARY, *cases.FAMILY) if settings.data else cases.GENERATED
    rows = [
        against(
            name, _real, name, settings, libraries=measure.peers(cases.ESTIMATORS.get(name, "SVC"))
        )
        for name in names[: 2 if settings.quick else None]
    ]
    yield Table("First fit and prediction", rows, 3, 1.2)
    if settings.data and not settings.quick:
        rows = [
            against(name, _variant, name, settings, libraries=measure.peers("SVC"))
            for name in VARIANTS
        ]
        yield Table("First fit and prediction on other data", rows, 2, 1)


def small(settings: Settings) -> Iterator[Table]:
    rows = [_slowest_setting(name) for name in BUNDLED[: 1 if settings.quick else None]]
    title = "First calls on small sets, against 1.5 times scikit-learn's time plus 20 ms"
    yield Table(title, rows, each=1, has_peer=False)


def _many_widths(count: int, compile: bool | None) -> tuple[float, dict]:
    rng, maps, seen = np.random.default_rng(0), Path("/proc/self/maps"), []
    model = measure.estimator(OURS, compile=compile)

    def loop() -> None:
        for width in range(1, count + 1):
            X = rng.normal(size=(200, width))
            model.fit(X, X[:, 0] > 0).predict(X)
            if width % (count // 3) == 0:
                seen.append((str(maps.read_bytes().count(b"\n")), measure.peak_memory()))

    elapsed = once(loop)[0]
    return elapsed, dict(
        zip(("Memory maps", "Peak memory"), map(", ".join, zip(*seen, strict=True)), strict=True)
    )


def widths(settings: Settings) -> Iterator[Table]:
    """Linux only. The figures are those after each third of the fits."""
    count = 30 if settings.quick else 300
    default, compiled = (isolated(_many_widths, count, flag) for flag in (None, True))
    row = functools.partial(Row, peer=default[0], peer_name="our default")
    rows = [
        row("default", default[0], details=default[1]),
        row("compile=True", compiled[0], details=compiled[1]),
    ]
    yield Table(f"{count} fits of different widths in one process", rows, has_peer=False)
