"""Timing, and the tables that it goes into."""

import importlib
import importlib.util
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

OURS, SKLEARN, ONEDAL = "jaxsvm", "scikit-learn", "oneDAL"
_MODULES = {OURS: "jaxsvm.sklearn", SKLEARN: "sklearn.svm", ONEDAL: "sklearnex.svm"}
_LONG = 5.0  # seconds; a peer that takes this long has nothing to warm up, and runs once


@dataclass(frozen=True)
class Settings:
    """`data` is the folder of the public data sets. Without it, generated cases stand in."""

    data: Path | None
    quick: bool


@dataclass
class Row:
    name: str
    ours: float
    peer: float
    peer_name: str
    details: dict[str, str] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        return self.peer / self.ours


@dataclass
class Table:
    """`mean` and `each` are the least speed-ups that meet the target."""

    title: str
    rows: list[Row]
    mean: float | None = None
    each: float | None = None
    has_peer: bool = True  # or else it compares with a limit, or with another time of ours

    @property
    def geometric_mean(self) -> float:
        return statistics.geometric_mean(row.speedup for row in self.rows)

    def __str__(self) -> str:
        extra = list(dict.fromkeys(name for row in self.rows for name in row.details))
        lines = [["Case", "jaxsvm", "Peer", "Speed-up", *extra], ["---"] * (4 + len(extra))]
        for row in self.rows:
            peer = f"{seconds(row.peer)} ({row.peer_name})"
            details = [row.details.get(name, "") for name in extra]
            lines.append([row.name, seconds(row.ours), peer, f"{row.speedup:.3g}×", *details])
        least = min(row.speedup for row in self.rows)
        verdicts = [
            f"{name} {value:.3g}× (target {target:.3g}×: {'met' if value >= target else 'missed'})."
            for name, value, target in [
                ("Geometric mean", self.geometric_mean, self.mean),
                ("Least", least, self.each),
            ]
            if target
        ]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"### {self.title}\n\n{table}\n\n{' '.join(verdicts)}".rstrip() + "\n"


def median_table(runs: Sequence[Table]) -> Table:
    """Each row comes from the run with its median speed-up, or the lower of the middle two."""
    cases = zip(*(table.rows for table in runs), strict=True)
    middle = (len(runs) - 1) // 2
    return replace(runs[0], rows=[sorted(rows, key=lambda r: r.speedup)[middle] for rows in cases])


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def peers(name: str) -> list[str]:
    """The installed peers that have this estimator."""
    has_onedal = importlib.util.find_spec("sklearnex") and name != "OneClassSVM"
    return [SKLEARN, ONEDAL] if has_onedal else [SKLEARN]


def estimator(library: str, name: str = "SVC", **params: object):
    """Peers get the large cache that suits them best. Ours keeps its default budget."""
    cache = {} if library == OURS else {"cache_size": 2000}
    return getattr(importlib.import_module(_MODULES[library]), name)(**cache, **params)


def compiled(library: str, name: str = "SVC", **params: object):
    """The estimator for warm figures, where ours has `compile=True`."""
    return estimator(library, name, **params, **({"compile": True} if library == OURS else {}))


def once(function: Callable) -> tuple[float, object]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def timed(function: Callable, compiles: bool = True) -> tuple[float, float, object]:
    """The first call's seconds, the best of the warm calls', and the last result.

    Warm calls go on for 2 seconds, or 200 calls.
    """
    first, result = once(function)
    warm = [] if compiles or first < _LONG else [first]
    while sum(warm) < 2 and len(warm) < 200:
        result = None  # so that it does not count towards the next call's memory
        elapsed, result = once(function)
        warm.append(elapsed)
    return first, min(warm), result


def peak_memory() -> str:
    """Of this whole process, imports and data included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB"


def isolated(function: Callable, *args: object):
    """Call in a new process: nothing is compiled yet, and no other library's threads are awake."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def against(name: str, function: Callable, *args: object, libraries: list[str]) -> Row:
    """`function(library, *args)` gives seconds and details. The fastest of the peers counts."""
    ours, details = isolated(function, OURS, *args)
    results = {library: isolated(function, library, *args) for library in libraries}
    fastest = min(results, key=lambda library: results[library][0])
    theirs = results[fastest][1]
    details = {key: f"{v} / {theirs[key]}" if key in theirs else v for key, v in details.items()}
    return Row(name, ours, results[fastest][0], fastest, details)


def checked_violation(fitted, X, y) -> str:
    """Our estimator's KKT violation, recomputed in float64. It must be within 2 tol."""
    from jaxsvm.testing import kkt_violation

    params = {k: v for k, v in fitted.get_params().items() if k in ("C", "nu", "epsilon")}
    violation = kkt_violation(fitted.model_, X, y, **params)
    if not violation <= 2 * fitted.tol:
        raise RuntimeError(f"The KKT violation is {violation}, so this time does not count.")
    return f"{violation:.4f}"
