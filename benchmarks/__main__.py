"""Run the benchmark, print its tables and draw a chart. Nothing else should be running."""

import argparse
import os
from pathlib import Path

from benchmarks import derivatives, fits, scale, variety, workloads
from benchmarks.measure import Settings, Table

SUITES = {
    "fits": fits.run,
    "variety": variety.run,
    "search": workloads.search,
    "linear": workloads.linear,
    "sparse": workloads.sparse,
    "gram": workloads.gram,
    "small": workloads.small,
    "derivatives": derivatives.run,
    "scale": scale.exact,
    "nystroem": scale.approximate,
}


def draw(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    sizes = [len(table.rows) + 0.6 for table in tables]
    figure = Figure(
        figsize=(7.5, 0.6 + 0.24 * sum(sizes) + 0.3 * len(tables)), layout="constrained"
    )
    panels = figure.subplots(len(tables), sharex=True, height_ratios=sizes, squeeze=False)[:, 0]
    for axes, table in zip(panels, tables, strict=True):
        ratios = [row.speedup for row in table.rows]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        bars = axes.barh(
            [row.name for row in table.rows], [r - 1 for r in ratios], left=1, color=colours
        )
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(table.title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
        axes.invert_yaxis()
    panels[-1].set_xlabel("The fastest peer's time divided by jaxsvm's")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the public sets (default: generate)")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    parser.add_argument("--only", nargs="+", choices=SUITES, help="default: all but the last two")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: JAX's own choice")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    if arguments.device:
        os.environ["JAX_PLATFORMS"] = arguments.device
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # first calls must really compile

    tables = []
    for name in arguments.only or list(SUITES)[:-2]:
        for table in SUITES[name](Settings(arguments.data, arguments.quick)):
            print(table, flush=True)
            tables.append(table)
    draw(tables, arguments.chart)


if __name__ == "__main__":
    main()
