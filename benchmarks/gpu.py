"""The same jobs with a GPU and with only the CPU of one machine."""

import os
from collections.abc import Callable, Iterator

from benchmarks import cases, derivatives, measure, scale
from benchmarks.measure import OURS, Row, Settings, Table, isolated, once


def _on(platforms: str, function: Callable, *args: object):
    os.environ["JAX_PLATFORMS"] = platforms
    return function(*args)


def _has_gpu() -> bool:
    import jax

    return jax.default_backend() == "gpu"


def _fit_and_predict(name: str, settings: Settings) -> tuple[float, float, dict]:
    if name == "all of Fashion-MNIST":
        case = cases.Case(*scale.data("fashion"), params={"C": 10.0})
    else:
        case = cases.load(name, settings.data)
    model = measure.compiled(OURS, case.estimator, **case.params)
    times = [once(lambda: model.fit(case.X, case.y).predict(case.X_test))[0] for _ in range(3)]
    on_gpu = "cuda" in os.environ["JAX_PLATFORMS"]
    details = {"KKT violation": measure.checked_violation(model, case.X, case.y)} if on_gpu else {}
    return times[0], min(times[1:]), details


def _gradient(rows: int, settings: Settings) -> tuple[float, float, dict]:
    return *derivatives.gradient_times(settings, rows)[1:3], {}


def _batch(settings: Settings) -> tuple[float, float, dict]:
    return *derivatives.batch_times(settings)[:2], {}


def run(settings: Settings) -> Iterator[Table]:
    if not isolated(_on, "cuda,cpu", _has_gpu):  # JAX would quietly use the CPU
        raise SystemExit("This suite needs a GPU, and JAX finds none.")
    names, sizes = cases.GENERATED[:1], [1000]
    if settings.data and not settings.quick:
        sizes.append(15_000)
        names = (*cases.BINARY, *cases.FAMILY, "all of Fashion-MNIST")
    jobs = {name: (_fit_and_predict, name) for name in names}
    jobs |= {f"gradient, {rows:,} rows": (_gradient, rows) for rows in sizes}
    jobs["vmap of 1,000 fits"] = (_batch,)
    rows = []
    for name, job in jobs.items():
        first, warm, details = isolated(_on, "cuda,cpu", *job, settings)
        cpu_first, cpu_warm, _ = isolated(_on, "cpu", *job, settings)
        times = {"Warm, GPU / CPU": f"{measure.seconds(warm)} / {measure.seconds(cpu_warm)}"}
        rows.append(Row(name, first, cpu_first, "CPU", times | details))
    yield Table("First calls with a GPU, against the same machine's CPU", rows, has_peer=False)
