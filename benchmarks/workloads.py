"""The linear kernel, sparse data, Gram matrices and small problems."""

from collections.abc import Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, SKLEARN, Row, Settings, Table, against, isolated, timed


def _fit(library: str, name: str, settings: Settings, kernel: str) -> tuple[float, dict]:
    case = cases.load(name, settings.data)
    if library == "LinearSVC":
        from sklearn.svm import LinearSVC

        model = LinearSVC(loss="hinge", max_iter=10**7, random_state=0)
    else:
        model = measure.estimator(library, kernel=kernel)
    if library == OURS:
        first = measure.once(lambda: model.fit(case.X, case.y))[0]
        model.set_params(compile=True)
    warm = timed(lambda: model.fit(case.X, case.y), compiles=library == OURS)[1]
    details = {"Peak memory": measure.peak_memory()}
    details["Test score"] = f"{model.score(case.X_test, case.y_test):.4f}"
    if library == OURS:
        details["First call"] = measure.seconds(first)
        details["KKT violation"] = measure.checked_violation(model, case.X, case.y)
    return warm, details


def _tall(rows: int) -> float:
    X, y = cases.generated(rows, 50)
    model = measure.compiled(OURS, kernel="linear")
    warm = timed(lambda: model.fit(X, y))[1]
    measure.checked_violation(model, X, y)
    return warm


def linear(settings: Settings) -> Iterator[Table]:
    names = (
        ["magic", "adult"][: 1 if settings.quick else 2] if settings.data else cases.GENERATED[:1]
    )
    for libraries, target in [(measure.peers("SVC"), 10), (["LinearSVC"], 1)]:
        rows = [
            against(name, _fit, name, settings, "linear", libraries=libraries) for name in names
        ]
        peer = "LinearSVC(loss='hinge')" if target == 1 else "SVC"
        yield Table(f"Linear kernel, against {peer}", rows, each=target)
    if not settings.quick:
        small, large = (isolated(_tall, rows) for rows in (100_000, 1_000_000))
        row = Row("1,000,000 × 50", large, 15 * small, "15 times our 100,000 × 50")
        yield Table("Linear kernel, growth with the rows", [row], each=1, has_peer=False)


def sparse(settings: Settings) -> Iterator[Table]:
    name = "text-small" if settings.quick else "text"
    # scikit-learn takes minutes here, so it runs only if oneDAL is missing.
    libraries = measure.peers("SVC")[-1:]
    rows = [against(k, _fit, name, settings, k, libraries=libraries) for k in ("linear", "rbf")]
    yield Table("Sparse text-like data", rows, each=2)


def _gram(library: str, rows: int, features: int) -> tuple[float, dict]:
    X = np.random.default_rng(0).normal(size=(rows, features))
    if library == OURS:
        import jaxsvm

        return timed(lambda: jaxsvm.gram(jaxsvm.kernels.RBF(1 / features), X, compile=True))[1], {}
    from sklearn.metrics.pairwise import rbf_kernel

    return timed(lambda: rbf_kernel(X))[1], {}


def gram(settings: Settings) -> Iterator[Table]:
    rows = 3000 if settings.quick else 10_000
    for features, target in [(10, 2), (784, 1)]:
        row = against(f"{rows:,} × {features}", _gram, rows, features, libraries=[SKLEARN])
        yield Table(
            f"RBF Gram matrix of {features} features, against rbf_kernel", [row], each=target
        )


def _small(library: str, settings: Settings, rows: int, action: str) -> tuple[float, dict]:
    X, y = cases.first_rows(settings.data, rows)
    model = measure.compiled(library).fit(X, y)
    return timed(lambda: model.fit(X, y) if action == "fit" else model.predict(X[:1]))[1], {}


def small(settings: Settings) -> Iterator[Table]:
    for title, action, target in [
        ("Warm small fits", "fit", 0.5),
        ("Prediction of one row", "predict", 1),
    ]:
        rows = [
            against(f"{n:,} training rows", _small, settings, n, action, libraries=[SKLEARN])
            for n in (100, 1000, 5000)
        ]
        yield Table(title, rows, each=target)
