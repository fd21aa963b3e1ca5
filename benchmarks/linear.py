"""`LinearSVC` and `LinearSVR` against scikit-learn's, from the first call."""

import importlib
import warnings
from collections.abc import Iterator

import numpy as np

from benchmarks import cases
from benchmarks.measure import OURS, SKLEARN, Settings, Table, against, once


def _fit(library: str, name: str | int, params: dict, settings: Settings) -> tuple[float, dict]:
    case = cases.text_like(name) if isinstance(name, int) else cases.load(name, settings.data)
    module = importlib.import_module("jaxsvm.sklearn" if library == OURS else "sklearn.svm")
    model = getattr(module, "LinearSVR" if name == "housing" else "LinearSVC")(**params)
    warnings.simplefilter("ignore" if library == SKLEARN else "error")  # ours must converge
    elapsed = once(lambda: model.fit(case.X, case.y))[0]
    if name == "housing":
        errors = abs(case.y - model.predict(case.X))
    else:
        errors = np.maximum(1 - np.where(case.y > 0, 1, -1) * model.decision_function(case.X), 0)
    penalty = ((model.coef_**2).sum() + model.intercept_[0] ** 2) / 2
    objective = penalty + model.C * (errors ** (2 if "squared" in model.loss else 1)).sum()
    return elapsed, {"Objective": f"{objective:.8g}"}


def _label(name: str | int, params: dict) -> str:
    data = f"{name:,} rows" if isinstance(name, int) else name
    return ", ".join([data, *(f"{key}={value}" for key, value in params.items())])


def run(settings: Settings) -> Iterator[Table]:
    hinge, dense = {"loss": "hinge"}, ["magic", "adult"] if settings.data else cases.GENERATED[:1]
    jobs = [(name, params) for name in dense for params in ({}, hinge)]
    jobs += [("housing", {})] if settings.data else []
    sizes = [4000] if settings.quick else [4000, 100_000]
    text = [(rows, params) for rows in sizes for params in ({}, hinge)] + [(4000, {"C": 100})]
    for title, target, own in [("dense rows", 2, jobs), ("tf-idf rows", 1, text)]:
        rows = [against(_label(*job), _fit, *job, settings, libraries=[SKLEARN]) for job in own]
        yield Table(f"First LinearSVC or LinearSVR, {title}", rows, each=target)
