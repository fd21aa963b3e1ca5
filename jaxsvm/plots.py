"""Pictures of models and of searches. Each function draws on `ax`, or a new one, and returns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from jaxsvm.extras import require
from jaxsvm.files.columns import position_of
from jaxsvm.kernels import Precomputed
from jaxsvm.kernels.base import Parameter
from jaxsvm.model import CLASSIFIERS, DETECTORS, REGRESSORS, Model
from jaxsvm.model.scoring import binary_scores, decision_function, in_parts, predict, predict_proba
from jaxsvm.model.voting import opponents
from jaxsvm.validation import Checks, Table, Vector, as_rows, as_vector, is_scipy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.contour import QuadContourSet

    from jaxsvm.selection import GridScores

__all__ = ["plot_model", "plot_predictions", "plot_scores", "plot_search"]

matplotlib = require("matplotlib", "plot")

Fill = Literal["score", "probability", "class", "none"]
# A name, a column of heights for each line, the level to draw, and the lines' style and width.
_Contours = tuple[str, np.ndarray, float, Literal["solid", "dashed"], float]

MAX_CLASSES = 100  # more colours cannot be told apart
_MAX_RESOLUTION = 2000  # four million points to score, and more than a screen shows
_MAX_GRID_NUMBERS = 1 << 25  # a model of many features gets a coarser grid
_MARKERS = "os^Dv<>Ph"
_INK = "#222222"
_PALE = ["#8fbbe0", "#ffffff", "#eda198"]  # light enough for the points to stand out
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a label may hold $ or \


def plot_model(
    model: Model,
    X: Table | None = None,
    y: Vector | None = None,
    *,
    ax: Axes | None = None,
    fill: Fill | None = None,
    resolution: int = 250,
    legend: bool = True,
    features: Sequence[str | int] | None = None,
) -> Axes:
    """Draw a model in a plane: points, boundary, margins and ringed support vectors.

    Args:
        model: A fitted model, whose kernel is not `Precomputed()`.
        X: Points to show, in the data's own units. By default, the support vectors.
        y: Their labels or targets, which colour them.
        ax: The axes to draw on. By default, those of a new figure.
        fill: What shades the plane. By default the class if there are more than two, or else
            the score.
        resolution: The number of grid points along each axis.
        legend: False leaves out the legend and the colour bar.
        features: The names or indices of the plane's two features, if the model has more. The
            others are held at their medians in X.

    Returns:
        The axes.
    """
    fill = fill or ("class" if model.multiclass else "score")
    _check(model, fill, resolution)
    plane, vectors = _plane(model, features), _support_vectors(model)
    X = vectors if X is None else _dense(X)
    if X.shape[1] != model.n_features or len(X) + len(vectors) == 0:
        raise ValueError(
            f"X must have some rows and {model.n_features} columns, but has shape {X.shape}."
        )
    Checks().finite_rows(X)
    y = None if y is None else cast(np.ndarray, as_vector(np.asarray(y), "y", len(X)))
    centre = np.median(X if len(X) else vectors, 0)
    X, vectors = X[:, plane], vectors[:, plane]
    resolution = min(resolution, math.isqrt(_MAX_GRID_NUMBERS // model.n_features))
    mesh = np.meshgrid(*(_axis(values, resolution) for values in np.vstack([X, vectors]).T))
    grid = np.tile(centre, (resolution**2, 1))
    grid[:, plane] = np.stack(mesh, -1).reshape(-1, 2)
    ax = ax or _new_axes()

    shading = _shade(ax, model, mesh, grid, fill)
    entries = _draw_points(ax, model, X, y, shading)
    if model.task not in REGRESSORS:
        entries += _draw_lines(ax, model, mesh, grid)
    size = 3 * _marker_area(len(X))
    rings = ax.scatter(vectors[:, 0], vectors[:, 1], size, facecolors="none", edgecolors=_INK)
    rings.set(gid="support vectors", zorder=4, linewidth=size / 90)
    entries.append((rings, "support vector"))

    names = [model.feature_names[i] if model.feature_names else f"feature {i + 1}" for i in plane]
    ax.set(xlim=mesh[0][0, [0, -1]], ylim=mesh[1][[0, -1], 0])
    ax.set_xlabel(names[0], **_AS_TEXT)
    ax.set_ylabel(names[1], **_AS_TEXT)
    if legend:
        _draw_legend(ax, entries)
    if legend and shading is not None:
        ax.figure.colorbar(shading, ax=ax).set_label(_fill_name(model, fill), **_AS_TEXT)
    return ax


def plot_predictions(model: Model, X: Table, y: Vector, *, ax: Axes | None = None) -> Axes:
    """Draw a regression's predictions against the actual values.

    Args:
        model: A fitted regression.
        X: Dense or sparse rows.
        y: Their actual values.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if model.task not in REGRESSORS or y is None:
        raise ValueError(
            "Predicted against actual needs a regression, and rows with their targets."
        )
    predicted, ax = predict(model, X), ax or _new_axes()
    actual = Checks().vector(y, "y", len(predicted))
    ax.scatter(actual, predicted, _marker_area(len(actual)), alpha=0.6, linewidths=0)
    ax.axline((float(actual[0]), float(actual[0])), slope=1, color=_INK, linewidth=1)
    ax.set(xlabel="actual", ylabel="predicted")
    return ax


def plot_scores(model: Model, X: Table, y: Vector | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of the scores of each class's rows.

    With several classes the score is that of the row's own class, against its closest rival in
    one-vs-one, so a row below 0 is on the wrong side of a boundary.

    Args:
        model: A classifier, or a model of outliers.
        X: Dense or sparse rows.
        y: Their labels. By default the predictions stand in.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if model.task in REGRESSORS:
        raise ValueError("A regression has no classes. Draw its predictions instead.")
    margins = in_parts(model, as_rows(X), lambda rows: _margins(model, rows))
    y = as_vector(np.asarray(predict(model, X) if y is None else y), "y", len(margins))
    labels = np.unique(y) if model.classes is None or not model.multiclass else model.classes
    if len(labels) > MAX_CLASSES:
        raise ValueError(f"A plot shows up to {MAX_CLASSES} classes, not {len(labels)}.")
    if not (known := np.isin(y, labels)).all():
        raise ValueError(f"The model has no score for the label {y[~known].tolist()[0]!r}.")
    scores = [margins[y == label, k if model.multiclass else 0] for k, label in enumerate(labels)]
    ax, edges, entries = ax or _new_axes(), np.histogram_bin_edges(np.concatenate(scores), 40), []
    for label, own, colour in zip(labels, scores, _colours(len(labels)), strict=True):
        bars = ax.stairs(np.histogram(own, edges)[0], edges, fill=True, alpha=0.5, color=colour)
        entries.append((bars, str(label)))
    ax.axvline(0, color=_INK, linewidth=1)
    ax.set(xlabel="score of the row's own class" if model.multiclass else "score", ylabel="rows")
    _draw_legend(ax, entries)
    return ax


def plot_search(grid: GridScores, *, ax: Axes | None = None, name: str = "mean score") -> Axes:
    """Draw the heat map of a search over C and gamma, and frame the best cell.

    Args:
        grid: The result of `grid_search`.
        ax: The axes to draw on. By default, those of a new figure.
        name: The label of the colour bar.

    Returns:
        The axes.
    """
    from matplotlib.patches import Rectangle

    scores = grid.mean.T
    row = grid.Cs.index(grid.best_C)
    column = [kernel is grid.best_kernel for kernel in grid.kernels].index(True)
    ax = ax or _new_axes()
    # The colours are spent on the better scores, which are the ones to tell apart.
    floor = np.nanquantile(scores, 0.25)
    floor = floor if floor < grid.best_score else np.nanmin(scores)
    image = ax.imshow(scores, origin="lower", aspect="auto", cmap="viridis", vmin=floor)
    ticks = [_short(getattr(kernel, "gamma", None)) for kernel in grid.kernels]
    by_gamma = "" not in ticks and len(set(ticks)) == len(ticks)
    ticks = ticks if by_gamma else [f"{i}: {type(k).__name__}" for i, k in enumerate(grid.kernels)]
    ax.set_xticks(range(len(ticks)), ticks, rotation=90 * (len(ticks) > 8))
    ax.set_yticks(range(len(grid.Cs)), [_short(C) for C in grid.Cs])
    ax.set(xlabel="gamma" if by_gamma else "kernel", ylabel="C")
    if max(scores.shape) <= 12:
        for (i, j), score in np.ndenumerate(scores):
            colour = "white" if np.less(image.norm(score), 0.6) else "black"
            text = f"{score:.3f}" if 0.01 <= np.nanmax(abs(scores)) < 10 else f"{score:.4g}"
            ax.text(j, i, text, ha="center", va="center", color=colour, size=8)
    corner = (column - 0.5, row - 0.5)
    ax.add_patch(Rectangle(corner, 1, 1, fill=False, color="crimson", linewidth=2, clip_on=False))
    ax.figure.colorbar(image, ax=ax, extend="min").set_label(name, **_AS_TEXT)
    return ax


def _check(model: Model, fill: str, resolution: int) -> None:
    if isinstance(model.kernel, Precomputed):
        raise ValueError("A model with a precomputed kernel has no plane to draw.")
    if model.multiclass and len(model.classes) > MAX_CLASSES:
        raise ValueError(f"A plot shows up to {MAX_CLASSES} classes, not {len(model.classes)}.")
    fills = ["none"] + ["score"] * (not model.multiclass) + ["class"] * (model.task in CLASSIFIERS)
    fills += ["probability"] * (model.calibration is not None)
    if fill not in fills:
        hint = " Fit it with probabilities." * (fill == "probability")
        raise ValueError(f"For this model, fill must be one of {fills}, not {fill!r}.{hint}")
    if not 2 <= resolution <= _MAX_RESOLUTION:
        raise ValueError(f"resolution must be from 2 to {_MAX_RESOLUTION}, but is {resolution}.")


def _plane(model: Model, features: Sequence[str | int] | None) -> list[int]:
    names, count = list(model.feature_names or ()), model.n_features
    if features is None and count != 2:
        raise ValueError(f"A plot needs 2 features, but the model has {count}. Choose two.")
    plane = [position_of(feature, names, count) for feature in features or (0, 1)]
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"A plot needs 2 different features, but was given {features}.")
    return plane


def _new_axes() -> Axes:
    return require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _dense(X: Table) -> np.ndarray:
    X = as_rows(X)
    return np.asarray(X.toarray() if is_scipy(X) else X, float)


def _support_vectors(model: Model) -> np.ndarray:
    """In the data's own units. A fit under a transform also keeps rows that play no part."""
    coef = np.asarray(model.dual_coef)
    vectors = _dense(model.support_vectors)[coef.any(1) if model.multiclass else coef != 0]
    vectors = vectors if model.scale is None else vectors * np.asarray(model.scale)
    return vectors if model.shift is None else vectors + np.asarray(model.shift)


def _axis(values: np.ndarray, resolution: int) -> np.ndarray:
    border = 0.1 * (np.ptp(values) or max(abs(values[0]), 10))
    return np.linspace(values.min() - border, values.max() + border, resolution)


def _colours(count: int) -> np.ndarray:
    if count == 2:
        return matplotlib.colors.to_rgba_array(["#2166ac", "#b2182b"])
    if count <= 10:
        return matplotlib.colormaps["tab10"](np.arange(count))
    return matplotlib.colormaps["turbo"](np.linspace(0, 1, count))


def _marker_area(count: int) -> float:
    return float(np.clip(9000 / max(count, 1), 4, 28))


def _short(value: Parameter | None) -> str:
    if value is None or np.ndim(value):
        return ""
    return value if isinstance(value, str) else f"{float(f'{value:.3g}'):g}"


def _fill_name(model: Model, fill: Fill) -> str:
    if fill == "probability":
        return f"probability of {model.classes[1]}"
    return "prediction" if model.task in REGRESSORS else "score"


def _shade(
    ax: Axes, model: Model, mesh: Sequence[np.ndarray], grid: np.ndarray, fill: Fill
) -> QuadContourSet | None:
    """Fill the plane, and return what a colour bar should describe, if anything."""
    if fill == "none":
        return None
    if fill == "class" or model.multiclass:
        colours = _colours(len(model.classes))
        if fill == "class":
            image = colours[np.searchsorted(model.classes, predict(model, grid))]
            image[:, 3] = 0.2
        else:
            chances = predict_proba(model, grid)
            image = colours[chances.argmax(1)]
            image[:, 3] = 0.55 * np.maximum(chances.max(1) - 1 / len(colours), 0)
        extent = (mesh[0].min(), mesh[0].max(), mesh[1].min(), mesh[1].max())
        ax.imshow(image.reshape(*mesh[0].shape, 4), origin="lower", extent=extent, aspect="auto")
        return None

    style: dict[str, Any] = {"cmap": matplotlib.colors.LinearSegmentedColormap.from_list("", _PALE)}
    if fill == "probability":
        values, style["levels"] = predict_proba(model, grid)[:, 1], np.linspace(0, 1, 11)
    elif model.task in REGRESSORS:
        values, style = predict(model, grid), {"cmap": "viridis", "levels": 14}
    else:
        # Far from the boundary a score can be huge, and would wash out what happens near it.
        values = decision_function(model, grid)
        reach = min(np.abs(values).max(), 4 if model.task in CLASSIFIERS else np.inf) or 1
        levels = matplotlib.ticker.MaxNLocator(16, symmetric=True).tick_values(-reach, reach)
        style |= {"levels": levels, "extend": "both"}
    return ax.contourf(*mesh, values.reshape(mesh[0].shape), **style)


def _draw_points(
    ax: Axes, model: Model, X: np.ndarray, y: np.ndarray | None, shading: QuadContourSet | None
) -> list:
    size = _marker_area(len(X))
    style: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": size / 60, "zorder": 3}
    if y is None or model.task in DETECTORS:
        ax.scatter(*X.T, color="#555555", **style)
        return []
    if model.task in REGRESSORS:
        style["norm"] = shading and shading.norm
        ax.scatter(X[:, 0], X[:, 1], c=y, cmap="viridis", **style)
        return []
    entries, known = [], np.zeros(len(X), bool)
    for index, colour in enumerate(_colours(len(model.classes))):
        own, marker = y == model.classes[index], _MARKERS[index % len(_MARKERS)]
        points = ax.scatter(*X[own].T, color=colour, marker=marker, **style)
        entries.append((points, str(model.classes[index])))
        known |= own
    if not known.all():
        entries.append((ax.scatter(*X[~known].T, color=_INK, marker="X", **style), "other label"))
    return entries


def _margins(model: Model, points: np.ndarray) -> np.ndarray:
    """A score for each class. For one-vs-one it is the class's least against any other class."""
    scores = np.asarray(binary_scores(model, points))
    if model.multiclass == "ovo":
        pairs, sides = opponents(len(model.classes))
        return (scores[:, pairs] * sides).min(2)
    return scores if model.multiclass else np.stack([scores, -scores], 1)


def _draw_lines(ax: Axes, model: Model, mesh: Sequence[np.ndarray], grid: np.ndarray) -> list:
    """Lines are contours, not graphs over the first axis, so they can be vertical or closed."""
    from matplotlib.lines import Line2D

    leads = margins = in_parts(model, grid, lambda points: _margins(model, points))
    if model.calibration is not None:
        leads = np.asarray(predict_proba(model, grid))
    elif model.multiclass == "ovo":
        # Votes jump. Where a class wins every pair, its least score gives that line smoothly.
        winner = decision_function(model, grid).argmax(1)
        leads = np.abs(margins) * np.where(winner[:, None] == np.arange(margins.shape[1]), 1, -1)
    if model.calibration is not None or model.multiclass == "ovr":
        second, best = np.sort(leads, 1)[:, -2:].T
        leads = leads - np.where(leads == best[:, None], second[:, None], best[:, None])

    lines: list[_Contours] = [
        ("boundary", leads if model.multiclass else leads[:, :1], 0, "solid", 1.6)
    ]
    lines += [("margin", margins, 1, "dashed", 0.9)] * (model.task in CLASSIFIERS)
    entries = []
    for name, fields, level, dashes, width in lines:
        for field in fields.T:
            if field.min() < level < field.max():
                heights = field.reshape(mesh[0].shape)
                style: dict[str, Any] = {"colors": _INK, "linestyles": dashes, "linewidths": width}
                ax.contour(*mesh, heights, [level], **style).set_gid(name)
        entries.append((Line2D([], [], color=_INK, linestyle=dashes, linewidth=width), name))
    return entries


def _draw_legend(ax: Axes, entries: list) -> None:
    handles, labels = zip(*entries, strict=True)
    # Labels go in afterwards: given here, one that starts with _ could be left out.
    legend = ax.legend(
        handles,
        ["?"] * len(labels),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=len(labels) if sum(len(label) + 6 for label in labels) < 82 else 4,
        frameon=False,
        fontsize="small",
        columnspacing=1.0,
        handletextpad=0.3,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **_AS_TEXT)
