"""A model and its scores, in words."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxsvm.backend.types import Array
from jaxsvm.files.dataset import Layout
from jaxsvm.kernels import Kernel
from jaxsvm.model import DETECTORS, REGRESSORS, Model
from jaxsvm.validation import Matrix

# More than these is past reading, and is in the model file.
_MOST_TERMS, _MOST_EQUATIONS, _MOST_NAMES = 200, 50, 30


def describe_score(task: str, predictions: Array, y: np.ndarray | None) -> str:
    """Accuracy, R² or the share of outliers, whichever suits the task and the labels."""
    rows = len(predictions)
    if task in REGRESSORS and y is not None:
        error, spread = np.mean((predictions - y) ** 2), np.var(y)
        explained = f"R² {1 - error / spread:.4f}, " if spread else ""
        return f"{explained}root mean squared error {np.sqrt(error):.6g}"
    if y is None or (task in DETECTORS and not np.isin(y, [-1, 1]).all()):
        outside = int((predictions < 0).sum())
        return f"outliers {outside / rows:.4f} ({outside}/{rows})"
    right = int((predictions == y).sum())
    return f"accuracy {right / rows:.4f} ({right}/{rows})"


def describe_features(layout: Layout | None, names: tuple[str, ...] | None) -> str:
    """The columns that a model uses, if they have names or were chosen."""
    if layout and layout.sources:
        used = (source for source in layout.sources if source.kind != "unused")
        names = tuple(
            s.name + f" ({len(s.categories)} categories)" * bool(s.categories) for s in used
        )
    rest = len(names or ()) - _MOST_NAMES
    return ", ".join((names or ())[:_MOST_NAMES]) + f", and {rest:,} more" * (rest > 0)


def describe_kernel(kernel: Kernel) -> str:
    """A kernel of scalar parameters, with six digits of each."""
    shown = [field.name for field in dataclasses.fields(kernel) if field.repr]
    values = ", ".join(f"{name}={getattr(kernel, name):.6g}" for name in shown)
    return f"{type(kernel).__name__}({values})"


def equations(model: Model, X: Matrix) -> Iterator[str]:
    """Each hyperplane of a linear model, in the units of its training rows, X."""
    weights = np.atleast_2d(model.weights if model.scale is None else model.weights / model.scale)
    intercepts = np.atleast_1d(model.intercept)
    if model.shift is not None:
        intercepts = intercepts - weights @ model.shift
    meanings = list(_meanings(model))
    for w, b, (before, after) in zip(weights, intercepts, meanings[:_MOST_EQUATIONS], strict=False):
        yield before + _affine(model, w, b, X) + after
    if len(meanings) > _MOST_EQUATIONS:
        yield f"and {len(meanings) - _MOST_EQUATIONS:,} more"


def _meanings(model: Model) -> Iterator[tuple[str, str]]:
    """What stands before and after each binary problem's sum."""
    if model.task in REGRESSORS:
        yield f"{model.layout.label_name or 'y'} = ", ""
    elif model.task == "one_class":
        yield "", " = 0, positive for inliers"
    elif model.multiclass == "ovo":
        for first, second in itertools.combinations(model.classes, 2):
            yield "", f" = 0, positive for {first} against {second}"
    else:
        for label in model.classes if model.multiclass else model.classes[1:]:
            yield "", f" = 0, positive for {label}"


def _affine(model: Model, w: np.ndarray, b: float, X: Matrix) -> str:
    # Terms that cancel, as with timestamps, need more digits for their sum to keep six.
    cancellation = (abs(X) @ abs(w)).max() / (np.abs(X @ w + b).max() or 1)
    digits = int(min(6 + np.log10(max(cancellation, 1)), 17))
    used = np.flatnonzero(w) if len(w) > _MOST_TERMS else np.arange(len(w))
    shown = np.sort(used[np.argsort(-np.abs(w[used]))[:_MOST_TERMS]])
    base = 0 if model.layout.index_base == 0 else 1
    names = [model.feature_names[i] if model.feature_names else f"x{i + base}" for i in shown]
    terms = [*zip(w[shown], (f" * {name}" for name in names), strict=True), (b, "")]
    text = "".join(f" {'-' if v < 0 else '+'} {abs(v):.{digits}g}{name}" for v, name in terms)
    rest = f" + {len(used) - len(shown):,} terms with smaller weights" * (len(used) > len(shown))
    return ("-" if text[1] == "-" else "") + text[3:] + rest
