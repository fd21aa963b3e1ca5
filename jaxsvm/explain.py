"""Why a model says what it says. These take concrete arrays, and work in float64.

With two classes, one class or a regression, the score that they explain is `decision_function`.
With more classes it is the lead of one class over another: of `classes=(a, b)` if that is given,
and otherwise of the predicted class over its closest rival.
"""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm.backend.engine import under_transform
from jaxsvm.backend.precision import float64
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.model import REGRESSORS, Model
from jaxsvm.model.scoring import binary_scores, check_columns, checked_model, in_parts, predict
from jaxsvm.model.voting import opponents
from jaxsvm.sparse import SparseRows
from jaxsvm.status import FitInfo, Status
from jaxsvm.validation import Checks, Table, Vector, as_rows, is_scipy

_STARTS = 16  # the search is local, and a batch of this size scores about as fast as one point
_RAYS = 4  # starts that are kept for the gradients towards rival classes
_CANDIDATES = 256  # support vectors that are made dense at a time, to bound the memory
_PROBES = 512  # random directions: few enough to score in one batch
_TURNS = 200  # a limit for boundaries with corners, where the direction never settles
_SETTLED = 1e-4  # radians; the distance is then within about its square of the least
_HALVINGS = 34  # they find the boundary to ten digits, well within _PAST
_PAST = 1 + 1e-6  # so that rounding cannot bring the point back across


def saliency(model: Model, X: Table, classes: tuple | None = None) -> np.ndarray:
    """How the score changes with each feature: its gradient.

    Args:
        model: A fitted model, whose kernel is not `Precomputed()`.
        X: One point, or rows.
        classes: Two classes (a, b), to explain the lead of a over b. With several classes, the
            default is the predicted one and its closest rival.

    Returns:
        An array of the shape of X.
    """
    _require_features("saliency", model, X)
    check_columns(model, X)
    rows = _dense(X)

    def of_part(part: np.ndarray) -> np.ndarray:
        contrast = _contrast(model, part, classes)
        with float64():
            return np.asarray(_gradient(part, _bare(model), contrast)) if len(part) else part

    return in_parts(model, np.atleast_2d(rows), of_part).reshape(rows.shape)


def nearest_across(model: Model, x: Vector, scale: float | Vector = 1.0) -> np.ndarray:
    """Find the nearest point to x for which `predict` gives another answer.

    The search is local, from several starts: the point is always across, and usually the nearest.

    Args:
        model: A classifier or a one-class model, whose kernel is not `Precomputed()`.
        x: One point.
        scale: The unit of distance, or one for each feature. A feature with scale 0 cannot change.

    Returns:
        A point just past the boundary.
    """
    _require_features("nearest_across", model, x)
    if model.task in REGRESSORS:
        raise ValueError("A regression has no boundary to cross.")
    own, x = predict(model, x), _dense(x)
    if x.ndim != 1:
        raise ValueError(f"x must be one point, but has shape {x.shape}.")
    checks = Checks()
    scale = np.full(len(x), scale) if np.ndim(scale) == 0 else scale
    scale = cast(np.ndarray, checks.vector(scale, "scale", len(x)))
    checks.require(scale >= 0, "scale", "must not be negative", scale)
    # A multiclass saliency favours the class at the point, which lies across already.
    sign = -1 if not model.multiclass and own == _positive_label(model) else 1

    def is_across(steps: np.ndarray) -> np.ndarray:
        return np.asarray(predict(model, x + scale * steps) != own)

    def outward(steps: np.ndarray) -> np.ndarray:
        return _unit(sign * scale * saliency(model, x + scale * steps))

    rivals = [(label, own) for label in model.classes if label != own] if model.multiclass else []
    gradients = [sign * scale * saliency(model, x, pair) for pair in rivals or (None,)]
    steps = _starts(_to_support_vectors(model, x, scale, is_across), gradients, is_across)
    # At the nearest point the step is normal to the boundary, so turn each step that way.
    rate = np.ones((len(steps), 1))
    for _ in range(_TURNS):
        turn = rate * (outward(steps) - _unit(steps))
        if _length(turn).max() < _SETTLED:
            break
        turned = _unit(_unit(steps) + turn) * _length(steps)
        better = is_across(turned)
        rate *= np.where(better, 1.2, 0.4)[:, None]
        steps[better] = _shorten(is_across, turned[better])
    step = steps[_length(steps).argmin()]
    return x + scale * (step * _PAST if is_across(step * _PAST) else step)


def influence(
    fit: Callable[..., Model],
    kernel: Kernel,
    *data: Table,
    at: Table,
    classes: tuple | None = None,
    sample_weight: Vector | None = None,
    **settings: object,
) -> np.ndarray:
    """The derivative of the score at some points in the weight of each training row.

    `influence(fit_svc, kernel, X, y, at=x, C=10)` explains `fit_svc(kernel, X, y, C=10)`.

    Args:
        fit: One of the fits, such as `fit_svc`.
        kernel: Its kernel. A gamma of "scale" is held at its value.
        *data: Its X and, if it takes one, its y.
        at: One point, or rows.
        classes: As for `saliency`.
        sample_weight: The weights at which to differentiate. By default they are 1.
        **settings: The other arguments of `fit`.

    Returns:
        A number for each training row. Several points give a row of the result each.
    """
    _require_concrete("influence", kernel, data, at, sample_weight, settings)
    model = fit(kernel, *data, sample_weight=sample_weight, **settings)
    contrast, points = _contrast(model, at, classes), as_rows(at, "at", point_allowed=True)
    weight = Checks().weights(sample_weight, np.shape(data[0])[0])
    settings = {name: value for name, value in settings.items() if name != "probability"}

    def scores(weight: Array) -> tuple[Array, FitInfo]:
        traced = fit(model.kernel, *data, sample_weight=weight, **settings)
        by_problem = binary_scores(traced, points).reshape(contrast.shape)
        return (by_problem * contrast).sum(1), traced.info

    with float64():
        values, pull_back, info = jax.vjp(scores, jnp.asarray(weight), has_aux=True)
        if info.status != Status.CONVERGED:
            raise ValueError(f"Only a converged fit has a derivative. {info.status.message}")
        rows = [pull_back((np.arange(len(values)) == i) * 1.0)[0] for i in range(len(values))]
    return np.array(rows).reshape(*points.shape[:-1], len(weight))


def _require_concrete(name: str, *values: object) -> None:
    if under_transform(*values):
        raise TypeError(f"{name} needs concrete arrays. Under a transform, use jax.grad.")


def _require_features(name: str, model: Model, X: Table) -> None:
    _require_concrete(name, model, X)
    if isinstance(checked_model(model).kernel, Precomputed):
        raise TypeError(f"{name} needs features, and a precomputed kernel has none.")


def _dense(X: Table) -> np.ndarray:
    X = as_rows(X, point_allowed=True)
    return np.asarray(X.toarray() if is_scipy(X) else X, float)


def _bare(model: Model) -> Model:
    """The model in float64, without what its scores do not depend on."""
    model = model.replace(info=None, calibration=None, feature_names=None, layout=None)
    return jax.tree.map(lambda a: a.astype(float) if np.result_type(a) == np.float32 else a, model)


def _positive_label(model: Model) -> object:
    return 1 if model.classes is None else model.classes[1]


def _contrast(model: Model, X: Table, classes: tuple | None) -> np.ndarray:
    """For each point, the factor of each binary problem in the score that is explained."""
    scores = np.reshape(binary_scores(model, X), (-1, np.size(model.intercept)))
    if classes is None and not model.multiclass:
        return np.ones_like(scores)
    labels = [] if model.classes is None else np.asarray(model.classes).tolist()
    rows, k = np.arange(len(scores)), len(labels)
    if classes is None:
        first = np.searchsorted(model.classes, np.ravel(predict(model, X)))
    elif len(classes) != 2 or classes[0] == classes[1] or any(c not in labels for c in classes):
        raise ValueError(f"classes must be two of the model's classes {labels}, but is {classes}.")
    else:
        first, second = (np.full(len(rows), labels.index(label)) for label in classes)

    contrast = np.zeros_like(scores)
    if model.multiclass == "ovr":
        if classes is None:
            second = np.where(np.arange(k) == first[:, None], -np.inf, scores).argmax(1)
        contrast[rows, first], contrast[rows, second] = 1, -1
        return contrast
    pair, sign = (table[first] for table in opponents(k))
    if classes is None:
        rival = (np.take_along_axis(scores, pair, 1) * sign).argmin(1)
    else:
        rival = second - (second > first)
    contrast[rows, pair[rows, rival]] = sign[rows, rival]
    return contrast if model.multiclass else -contrast  # two classes' score favours the second


@jax.jit
def _gradient(X: Array, model: Model, contrast: Array) -> Array:
    @jax.grad
    def gradient(X: Array, contrast: Array) -> Array:
        return (binary_scores(model, X).reshape(contrast.shape) * contrast).sum()

    if isinstance(model.support_vectors, SparseRows):  # reverse mode takes one row at a time there
        return jax.lax.map(lambda row: gradient(*row), (X, contrast))
    return gradient(X, contrast)


def _length(steps: np.ndarray) -> np.ndarray:
    return np.linalg.norm(steps, axis=-1, keepdims=True)


def _unit(steps: np.ndarray) -> np.ndarray:
    return steps / np.where(_length(steps) > 0, _length(steps), 1)


def _to_support_vectors(
    model: Model, x: np.ndarray, scale: np.ndarray, is_across: Callable
) -> np.ndarray:
    """The shortest steps to support vectors on the other side."""
    vectors, found = model.support_vectors, np.zeros((0, len(x)))
    for first in range(0, len(vectors), _CANDIDATES):
        Z = vectors[np.arange(first, min(first + _CANDIDATES, len(vectors)))]
        Z = Z.to_scipy().toarray() if isinstance(Z, SparseRows) else np.asarray(Z, float)
        Z = Z * (1 if model.scale is None else model.scale)
        Z = Z + (0 if model.shift is None else model.shift)
        steps = np.divide(Z - x, scale, out=np.zeros_like(Z), where=scale > 0)
        found = _shortest(np.concatenate([found, steps[is_across(steps)]]), 4 * _STARTS)
    return found


def _starts(known: np.ndarray, gradients: list[np.ndarray], is_across: Callable) -> np.ndarray:
    """Steps to the boundary: up each rival class's gradient, and along those `known` to cross."""
    # Far past a known crossing, a ray cannot win.
    reach = 4 * _length(known[0]) if len(known) else 2.0**20
    lengths = reach * 2.0 ** np.arange(-40, 0, 0.25)[:, None]
    lines = (lengths * _unit(gradient) for gradient in gradients)
    rays = np.concatenate([line[is_across(line)][:1] for line in lines])
    starts = np.concatenate([_shortest(rays, _RAYS), known])
    if len(starts) == 0:
        raise ValueError("No point was found for which the model predicts something else.")
    n_rays, starts = min(len(rays), _RAYS), _shorten(is_across, starts)
    # The boundary may come nearer where there is no data and no gradient leads, so look all around.
    probes = np.random.default_rng(0).normal(size=(_PROBES, starts.shape[1]))
    probes = _unit(probes * starts.any(0)) * _length(starts).min()
    probes = _shorten(is_across, probes[is_across(probes)][:_STARTS])
    others = _shortest(np.concatenate([starts[n_rays:], probes]), _STARTS)
    starts = np.concatenate([starts[:n_rays], others])
    return starts[np.arange(_STARTS) % len(starts)]  # one shape, which compiles once


def _shortest(steps: np.ndarray, count: int) -> np.ndarray:
    return steps[np.argsort(_length(steps)[:, 0])[:count]]


def _shorten(is_across: Callable, steps: np.ndarray) -> np.ndarray:
    """Cut steps that cross to where they only just do, by bisection."""
    short, long = np.zeros((len(steps), 1)), np.ones((len(steps), 1))
    for _ in range(_HALVINGS if len(steps) else 0):
        middle = (short + long) / 2
        across = is_across(middle * steps)[:, None]
        short, long = np.where(across, short, middle), np.where(across, middle, long)
    return long * steps
