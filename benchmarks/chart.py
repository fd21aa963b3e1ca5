"""The speed-ups as one picture."""

from pathlib import Path

import numpy as np

from benchmarks.measure import Table

_TITLE_ROWS = 1.4  # the height of a title, in bars
_ONE_COLUMN = 30  # bars


def draw(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = [table for table in tables if table.has_peer]
    ends = np.cumsum([len(table.rows) + _TITLE_ROWS for table in tables])
    half = 1 + np.abs(ends - ends[-1] / 2).argmin() if ends[-1] > _ONE_COLUMN else len(tables)
    columns = [part for part in (tables[:half], tables[half:]) if part]
    height = 1 + 0.24 * max(ends[half - 1], ends[-1] - ends[half - 1])
    figure = Figure(figsize=(7 * len(columns), height), layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        _draw_column(axes, column)
    figure.savefig(path, dpi=90)


def _draw_column(axes, tables: list[Table]) -> None:
    places, names, top = [], [], 0.0
    for table in tables:
        axes.text(1, top, f" {table.title}", fontsize=9, fontweight="bold", va="center")
        own, ratios = top + 1 + np.arange(len(table.rows)), [row.speedup for row in table.rows]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        bars = axes.barh(own, np.subtract(ratios, 1), left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3)
        places += list(own)
        names += [row.name for row in table.rows]
        top = own[-1] + _TITLE_ROWS
    axes.set(xscale="log", xlabel="The fastest peer's time divided by jaxsvm's", ylim=(top, -1))
    axes.set_yticks(places, names)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.18)
