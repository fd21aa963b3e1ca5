"""Cases beside the main ones: other pairs, sizes, parameters, imbalance and noise."""

from collections.abc import Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, Settings, Table, against, timed

# The data set, what is done to it, its rows, and the estimator with its parameters.
VARIANTS = {
    "magic, gamma=1": ("magic", None, 12_000, "SVC", {"gamma": 1.0}),
    "magic, C=1000": ("magic", None, 6000, "SVC", {"C": 1000.0}),
    "magic, C=0.01": ("magic", None, 12_000, "SVC", {"C": 0.01}),
    "magic, 20% flipped": ("magic", "flip", 12_000, "SVC", {"C": 10.0}),
    "magic, sorted by label": ("magic", "sort", 12_000, "SVC", {}),
    "magic, cubic": ("magic", None, 12_000, "SVC", {"kernel": "poly", "coef0": 1.0}),
    "letter, one against the rest": ("letter", "rare", 12_000, "SVC", {"C": 10.0}),
    "letter, A-M against N-Z": ("letter", "halves", 12_000, "SVC", {"C": 10.0}),
    "adult, C=30": ("adult", None, 6000, "SVC", {"C": 30.0}),
    "fashion, odd against even": ("fashion-10k", "parity", 6000, "SVC", {}),
    "digits, 45 small pairs": ("digits", None, 1797, "SVC", {}),
    "generated, 60 classes": ("classes-60", None, 6000, "SVC", {}),
    "generated, 100 classes": ("classes-100", None, 2000, "SVC", {}),
    "housing, C=30": ("housing", None, 6000, "SVR", {"C": 30.0}),
    "housing, nu-SVR": ("housing", None, 6000, "NuSVR", {}),
}


def _fit(library: str, name: str, settings: Settings) -> tuple[float, dict]:
    source, change, rows, kind, params = VARIANTS[name]
    case = cases.load(source, settings.data)
    X, y = case.X[:rows], case.y[:rows]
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
    model = measure.estimator(library, kind, **params)
    first, warm, _ = timed(lambda: model.fit(X, y), compiles=library == OURS)
    if library != OURS:
        return warm, {}
    violation = measure.checked_violation(model, X, y)
    return warm, {
        "Rows": f"{rows:,}",
        "First call": measure.seconds(first),
        "KKT violation": violation,
    }


def run(settings: Settings) -> Iterator[Table]:
    if settings.data and not settings.quick:
        rows = [
            against(name, _fit, name, settings, libraries=measure.peers("SVC")) for name in VARIANTS
        ]
        yield Table("Other data and parameters", rows)
