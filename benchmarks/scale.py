"""Hundreds of thousands of rows exactly, and millions by approximation. Each is a first call."""

from collections.abc import Iterator

from benchmarks import cases, measure
from benchmarks.measure import OURS, SKLEARN, Settings, Table, against, once

_FEATURES, _TEST_ROWS = 8, 10_000


def data(name: int | str) -> tuple:
    if name == "fashion":
        (X, y), (X_test, y_test) = cases.fashion(), cases.fashion("t10k")
        return X / 255, y, X_test / 255, y_test
    return *cases.ball(name, _FEATURES), *cases.ball(_TEST_ROWS, _FEATURES, seed=1)


def _report(model, X_test, y_test) -> dict:
    return {
        "Test score": f"{model.score(X_test, y_test):.4f}",
        "Peak memory": measure.peak_memory(),
    }


def _exact(library: str, name: int | str) -> tuple[float, dict]:
    X, y, *test = data(name)
    model = measure.estimator(library, C=10.0 if name == "fashion" else 1.0)
    elapsed, _ = once(lambda: model.fit(X, y))
    details = _report(model, *test)
    if library == OURS:
        vectors = len(model.support_)
        model.set_params(compile=True)
        warm = [once(lambda: model.fit(X, y))[0] for _ in range(2)][1] if elapsed < 15 else None
        details |= {
            "Support vectors": f"{vectors:,}",
            "Warm": measure.seconds(warm) if warm else "",
        }
        details["ns for each row × support vector"] = (
            f"{1e9 * (warm or elapsed) / len(X) / vectors:.2f}"
        )
        details["KKT violation"] = measure.checked_violation(model, X, y)
    return elapsed, details


def _predict(library: str, rows: int, share: int) -> tuple[float, dict]:
    model = measure.estimator(library).fit(*cases.ball(10_000, _FEATURES))
    X = cases.ball(rows // (1 if library == OURS else share), _FEATURES, seed=1)[0]
    elapsed, _ = once(lambda: model.predict(X))
    return elapsed * rows / len(X), {"Peak memory": measure.peak_memory()}


def _approximate(library: str, rows: int, landmarks: int) -> tuple[float, dict]:
    X, y, X_test, y_test = data(rows)
    if library == SKLEARN:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.pipeline import make_pipeline
        from sklearn.svm import LinearSVC

        features = Nystroem(gamma=1 / _FEATURES, n_components=landmarks, random_state=0)
        model = make_pipeline(features, LinearSVC())
        return once(lambda: model.fit(X, y))[0], _report(model, X_test, y_test)
    import jaxsvm

    kernel = jaxsvm.kernels.RBF(1 / _FEATURES)
    elapsed, model = once(
        lambda: jaxsvm.fit_nystroem(jaxsvm.fit_svc, kernel, X, y, landmarks=landmarks)
    )
    if not model.info.converged:
        raise RuntimeError(model.info.status.message)
    score = (jaxsvm.predict(model, X_test) == y_test).mean()
    return elapsed, {"Test score": f"{score:.4f}", "Peak memory": measure.peak_memory()}


def exact(settings: Settings) -> Iterator[Table]:
    peer = measure.peers("SVC")[-1:]
    sizes = [10_000, 30_000] if settings.quick else [10_000, 30_000, 100_000, 300_000]
    yield Table("Growth", [against(f"{n:,} × 8", _exact, n, libraries=peer) for n in sizes])
    if cases.FASHION.exists() and not settings.quick:
        yield Table(
            "All of Fashion-MNIST",
            [against("60,000 × 784", _exact, "fashion", libraries=peer)],
            each=3,
        )
    rows = 500_000 if settings.quick else 5_000_000
    row = against(f"{rows:,} rows", _predict, rows, 20, libraries=peer)
    yield Table("Prediction; the peer's time is 20 times that for a twentieth of the rows", [row])


def approximate(settings: Settings) -> Iterator[Table]:
    sizes = (
        [(30_000, 128)] if settings.quick else [(100_000, 128), (100_000, 512), (2_000_000, 128)]
    )
    rows = [
        against(f"{n:,} rows, {m} landmarks", _approximate, n, m, libraries=[SKLEARN])
        for n, m in sizes
    ]
    yield Table("Nyström, against Nystroem with LinearSVC", rows)
