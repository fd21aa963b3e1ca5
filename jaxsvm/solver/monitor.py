"""The time limit, Ctrl-C and the progress bar of one call, over all the problems that it solves."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

from jaxsvm.backend.threads import map_in_threads
from jaxsvm.status import Status

if TYPE_CHECKING:
    from tqdm import tqdm

# A shorter fit is over before anyone would read a bar.
_QUIET_SECONDS = 2.0
_SHORTEST_CALL, _LONGEST_CALL = 0.25, 1.5  # seconds
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Monitor:
    """`progress=None` shows a bar on standard error if it is a terminal or a notebook."""

    def __init__(
        self, problems: int = 1, progress: bool | None = None, time_limit: float | None = None
    ) -> None:
        if progress is None:
            progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self.problems, self.interrupted = problems, False
        self._progress, self._began, self._solved = progress, time.monotonic(), 0
        self._deadline = self._began + (math.inf if time_limit is None else time_limit)
        self._bar: tqdm | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def reason_to_stop(self) -> Status | None:
        if self.interrupted:
            return Status.INTERRUPTED
        return Status.TIME_LIMIT if time.monotonic() > self._deadline else None

    def seconds_per_call(self) -> float:
        """How long Ctrl-C and the bar may wait. Each call pays for fresh scratch memory."""
        now = time.monotonic()
        allowed = min((now - self._began) / 2, self._deadline - now, _LONGEST_CALL)
        return max(allowed, _SHORTEST_CALL)

    def report(self, violation: float, inner_tol: float) -> None:
        """Show the KKT violation. It falls about geometrically, from 2 or so."""
        if 0 < violation < math.inf:
            fraction = 1 - math.log(max(violation / inner_tol, 1)) / math.log(max(4 / inner_tol, 2))
            self._draw(max(fraction, 0), f"KKT violation {violation:.2g}")

    def solved(self, count: int = 1) -> None:
        with self._lock:
            self._solved += count
        self._draw(0, f"{self._solved} of {self.problems} problems")

    def map(
        self, function: Callable[[_Item], _Result], items: Sequence[_Item], threads: bool
    ) -> list[_Result]:
        """Solve independent problems, side by side if `threads`.

        After Ctrl-C, those that remain return at once with what they have.
        """
        results: dict[int, _Result] = {}

        def solve(index: int) -> None:
            if index not in results:
                results[index] = function(items[index])

        def stop() -> None:
            self.interrupted = True

        try:
            if threads:
                map_in_threads(solve, range(len(items)), on_error=stop)
            else:
                list(map(solve, range(len(items))))
        except KeyboardInterrupt:
            if self.interrupted and not threads:  # for the second time
                raise
            stop()
            list(map(solve, range(len(items))))
        return [results[index] for index in range(len(items))]

    def _draw(self, fraction: float, note: str) -> None:
        if not self._progress or time.monotonic() - self._began < _QUIET_SECONDS:
            return
        with self._lock:
            if self._bar is None:
                from tqdm import tqdm

                layout = "Fitting {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
                self._bar = tqdm(total=1.0, bar_format=layout, leave=False, miniters=0)
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(
                max(0, min((self._solved + fraction) / self.problems, 1) - self._bar.n)
            )


class Pace:
    """Adjusts the work of each call to the machine. Pauses do not change the result."""

    def __init__(self, monitor: Monitor, work: float) -> None:
        self._monitor, self._work, self._began = monitor, max(work, 1.0), 0.0

    def begin(self) -> float:
        """The work for a call that starts now."""
        self._began = time.monotonic()
        return self._work

    def end(self, done: float) -> None:
        """Learn from the work that the call did, which may be less than it was given."""
        wanted = done * self._monitor.seconds_per_call() / (time.monotonic() - self._began + 1e-6)
        self._work = max(min(wanted, 4 * self._work), self._work / 2, 1.0)
