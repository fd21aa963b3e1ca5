"""Run the benchmark, print its tables and draw a chart. Nothing else should be running."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    chart,
    derivatives,
    first_calls,
    fits,
    gpu,
    jobs,
    linear,
    many,
    scale,
    toolkit,
    workloads,
)
from benchmarks.measure import Settings, median_table

FIRST_CALLS = {
    "jobs": jobs.run,
    "first": first_calls.run,
    "first-small": first_calls.small,
    "classes": many.classes,
    "search": many.searches,
    "liblinear": linear.run,
}
SUITES = FIRST_CALLS | {
    "scale": scale.exact,
    "nystroem": scale.approximate,
    "widths": first_calls.widths,
    # The rest time warm calls too.
    "fits": fits.run,
    "linear": workloads.linear,
    "sparse": workloads.sparse,
    "gram": workloads.gram,
    "small": workloads.small,
    "derivatives": derivatives.run,
    "toolkit": toolkit.run,
    "gpu": gpu.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the public sets (default: generate)")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    parser.add_argument("--only", nargs="+", choices=SUITES, help="default: the first six")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of so many runs")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: JAX's own choice")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.device:
        os.environ["JAX_PLATFORMS"] = arguments.device
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # first calls must really compile

    tables, settings = [], Settings(arguments.data, arguments.quick)
    for name in arguments.only or FIRST_CALLS:
        runs = [SUITES[name](settings) for _ in range(arguments.repeats)]
        for table in map(median_table, zip(*runs, strict=True)):
            if arguments.quick:  # the targets are set for the full sizes
                table.mean = table.each = None
            print(table, flush=True)
            tables.append(table)
    if any(table.has_peer for table in tables):
        chart.draw(tables, arguments.chart)


if __name__ == "__main__":
    main()
