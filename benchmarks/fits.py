"""Warm fits and predictions through the estimators, with `compile=True`."""

from collections.abc import Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, SKLEARN, Row, Settings, Table


def run_case(library: str, name: str, settings: Settings, dtype: str) -> dict:
    case = cases.load(name, settings.data)
    X, X_test = case.X.astype(dtype, copy=False), case.X_test.astype(dtype, copy=False)
    predictions = []

    def fit():
        return measure.compiled(library, case.estimator, **case.params).fit(X, case.y)

    measure.estimator(library, case.estimator)  # the import is not part of the first call
    first, warm, fitted = measure.timed(fit, compiles=library == OURS)
    while len(predictions) < 2 or (len(predictions) < 20 and sum(predictions[1:]) < 1):
        if library == OURS:  # time a model's first batch, with nothing prepared
            fitted.model_ = fitted.model_.replace()
        elapsed, predicted = measure.once(lambda: fitted.predict(X_test))
        predictions.append(elapsed)
        if library == SKLEARN and elapsed > 2:
            break
    if case.estimator == "OneClassSVM":
        score = np.mean(predicted == 1)
    elif case.estimator == "SVR":
        score = 1 - np.mean((predicted - case.y_test) ** 2) / np.var(case.y_test)
    else:
        score = np.mean(predicted == case.y_test)
    result = {"fit": warm, "predict": min(predictions), "score": score}
    result |= {"first fit": first, "first predict": predictions[0], "memory": measure.peak_memory()}
    if library == OURS:
        result["violation"] = measure.checked_violation(fitted, X, case.y)
        if name in cases.BINARY:  # rows × support vectors kernel entries, and little else
            result["floor"] = min(measure.once(lambda: fitted.predict(X))[0] for _ in range(4))
    return result


def run(settings: Settings) -> Iterator[Table]:
    binary, family = (cases.BINARY, cases.FAMILY) if settings.data else (cases.GENERATED, ())
    if settings.quick:
        binary, family = binary[:1] + binary[2:3], family[-2:-1]
    known: dict[tuple, dict] = {}

    def results(name: str, dtype: str) -> dict[str, dict]:
        found = {}
        for library in [OURS, *measure.peers(cases.ESTIMATORS.get(name, "SVC"))]:
            key = library, name, "float64" if library == SKLEARN else dtype  # LIBSVM converts
            if key not in known:
                known[key] = measure.isolated(run_case, library, name, settings, key[2])
            found[library] = known[key]
        return found

    def row(name: str, action: str, dtype: str = "float64") -> Row:
        found = results(name, dtype)
        ours = found.pop(OURS)
        peer = min(found, key=lambda library: found[library][action])
        details = {"First call": measure.seconds(ours[f"first {action}"])}
        if action == "fit":
            scores = f"{ours['score']:.4f} / {found[SKLEARN]['score']:.4f}"
            details |= {
                "Peak memory (ours / peer)": f"{ours['memory']} / {found[peer]['memory']}",
                "Test score (ours / scikit-learn)": scores,
                "KKT violation": ours["violation"],
            }
            if "floor" in ours and dtype == "float64":
                details["Fit / floor"] = f"{ours['fit'] / ours['floor']:.1f}"
        return Row(name, ours[action], found[peer][action], peer, details)

    yield Table("Warm binary fits, float64", [row(name, "fit") for name in binary], 5, 2)
    if not settings.quick:
        yield Table(
            "Warm binary fits, float32", [row(name, "fit", "float32") for name in binary], 3, 1.2
        )
    if family:
        yield Table(
            "Warm multiclass, SVR, nu and one-class fits", [row(n, "fit") for n in family], 4, 2
        )
    yield Table("Warm batch prediction", [row(name, "predict") for name in binary + family], 4, 1.5)
