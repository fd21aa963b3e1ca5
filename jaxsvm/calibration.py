"""Probabilities for a classifier: Platt's sigmoids, fitted to the scores of held-out rows."""

import dataclasses
import functools
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import fitting, voting
from jaxsvm.arrays import is_traced, namespace, pad_zeros, to_ambient
from jaxsvm.folds import checked_seed, deal, draw_lots
from jaxsvm.formulations import Formulation
from jaxsvm.model import Model
from jaxsvm.multiclass import Split
from jaxsvm.paths import Outcome, fit_paths
from jaxsvm.precision import float64
from jaxsvm.scoring import binary_scores
from jaxsvm.status import ConvergenceWarning, FitInterrupted, Status
from jaxsvm.training import Options, Training
from jaxsvm.validation import Checks

_FOLDS = 5
_CERTAIN = 30.0  # the logit of a class against one that has no weight
_NEWTON_STEPS = 100
_SHARPNESS = 2.0 ** np.linspace(-0.25, 1.75, 9)
_SAMPLE_ROWS, _SAMPLE_SCORES = 2048, 1 << 21  # of the sample that sets the sharpness
_BATCH_SCORES = 1 << 23


def fit_calibrated(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    seed: int,
) -> Model:
    """`fitting.fit`, and then `calibrate`, under one time limit."""
    checked_seed(seed)
    began, model = time.monotonic(), fitting.fit(formulation, training, split, tol, options)
    if options.time_limit is not None:
        left = max(0.0, options.time_limit - (time.monotonic() - began))
        options = dataclasses.replace(options, time_limit=left)
    try:
        return calibrate(model, formulation, training, split, tol, options, seed)
    except KeyboardInterrupt:
        raise FitInterrupted(model) from None


def calibrate(
    model: Model,
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    seed: int,
) -> Model:
    """The model, which was fitted with these arguments, with probabilities if time allows."""
    lots = draw_lots(training.weight, seed)
    fold = deal(training.y, lots, _FOLDS)
    size = min(_SAMPLE_ROWS, _SAMPLE_SCORES // split.n_problems) if split.strategy else 0
    sample = namespace(lots).argsort(lots)[:size]
    options = dataclasses.replace(options, warm_start=None)
    given = formulation, training, split, tol, options, fold, sample
    if is_traced(model.intercept):
        calibration, failure = _traced(*given)
        model = _with_failure(model, failure)
    elif (calibration := _on_host(*given)) is None:
        return model
    return model.replace(calibration=calibration if split.strategy else calibration[:, 0])


def _fold_weights(training: Training, fold: Any) -> Any:
    """The weights of each fold's fit. A class of one row is never left out.

    Each class keeps its total weight, so C means what it does in the whole fit, and nu is feasible.
    """
    xp, y, weight = namespace(fold, training.weight), training.y, training.weight
    length = {"minlength" if xp is np else "length": training.n_classes}
    totals = xp.bincount(y, weight, **length)[y]

    def without(index: int) -> Any:
        kept = xp.where(fold == index, 0, weight)
        left = xp.bincount(y, kept, **length)[y]
        return xp.where(left > 0, kept * (totals / xp.where(left > 0, left, 1)), weight)

    return xp.stack([without(index) for index in range(_FOLDS)])


def _on_host(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    fold: np.ndarray,
    sample: np.ndarray,
) -> np.ndarray | None:
    X, y, weight = training.X, training.y, training.weight
    own = _own_scores(split, np.zeros((1, split.n_problems)), y[:1]).repeat(len(y), 0)
    sampled = np.zeros((len(sample), split.n_problems))

    def score_fold(index: int, _: int, model: Model) -> None:
        held, step = np.flatnonzero(fold == index), _BATCH_SCORES // split.n_problems
        for rows in np.split(held, range(step, len(held), step)):
            scores = binary_scores(model, X[rows]).reshape(len(rows), split.n_problems)
            own[rows] = _own_scores(split, scores, y[rows])
            places, found = np.intersect1d(sample, rows, return_indices=True)[1:]
            sampled[places] = scores[found]

    trainings = [training.replace(weight=kept) for kept in _fold_weights(training, fold)]
    formulations = [formulation.checked(Checks())]
    if not _usable(fit_paths(formulations, trainings, split, float(tol), options, score_fold)):
        return None

    def padded(*arrays: np.ndarray, rows: int) -> list[np.ndarray]:
        return [pad_zeros(array.T, max(256, 1 << (rows - 1).bit_length())).T for array in arrays]

    members = split.rows(y) or [np.arange(len(y))] * split.n_problems
    most = max(map(len, members))
    with float64():
        sigmoids = [
            _sigmoid(*padded(*_problem(split, index, own[rows], y[rows], weight[rows]), rows=most))
            for index, rows in enumerate(members)
        ]
        calibration = np.stack(sigmoids, 1)
        if split.strategy is None:
            return calibration
        given = padded(sampled, y[sample], weight[sample], rows=len(sample))
        return np.asarray(_sharpened(calibration, *given, split.strategy))


def _usable(outcomes: list[list[Outcome]]) -> bool:
    """Report how the folds' fits ended. Those that time cut short may not have begun."""
    context = "While fitting probabilities: "
    for (outcome,) in outcomes:
        if outcome.error:
            raise ValueError(context + outcome.error)
    failures = dict(warning for (outcome,) in outcomes for warning in outcome.warnings)
    if late := Status.TIME_LIMIT in failures:
        failures, context = {Status.TIME_LIMIT: "the time limit came first."}, "No probabilities: "
    for status, message in failures.items():
        if handler := fitting.warn_instead.get():
            handler(status, context + message)
        else:
            warnings.warn(context + message, ConvergenceWarning, stacklevel=7)
    return not late


def _traced(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    fold: Any,
    sample: Any,
) -> tuple[Any, Array]:
    """The calibration, and for each problem the status of a fold that failed, or 0."""
    y, weight, fold = to_ambient((training.y, training.weight, fold))

    def add_fold(scores: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        part = training.replace(weight=item[1], checks=Checks())
        model: Any = fitting.fit(formulation, part, split, tol, options)
        fresh = binary_scores(model, training.X).reshape(scores.shape)
        failure = jnp.where(jnp.isnan(model.intercept), model.info.code, 0)
        return jnp.where((fold == item[0])[:, None], fresh, scores), failure

    folds = jnp.arange(_FOLDS), to_ambient(_fold_weights(training, fold))
    scores, failures = lax.scan(add_fold, jnp.zeros((len(y), split.n_problems)), folds)
    own = _own_scores(split, scores, y)
    calibration = lax.map(
        lambda index: _sigmoid(*_problem(split, index, own, y, weight)),
        jnp.arange(split.n_problems),
    ).T
    if split.strategy:
        given = scores[sample], y[sample], weight[sample]
        calibration = _sharpened(calibration, *given, split.strategy)
    return calibration, failures.max(0)


def _with_failure(model: Any, failure: Array) -> Model:
    """Let a fold's failure show as the model's own would: in `info`, and as NaN."""
    news = (failure > 0) & ~jnp.isnan(model.intercept)
    info = model.info.replace(code=jnp.where(news, failure, model.info.code))
    return model.replace(info=info, intercept=model.intercept * jnp.where(news, jnp.nan, 1))


def _own_scores(split: Split, scores: Any, y: Any) -> Any:
    """Each row's scores in the problems that it takes part in, laid out like `Model.dual_coef`."""
    return split.dual_coef(scores.T, y) if split.strategy else scores


def _problem(split: Split, index: Any, own: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
    return own[np.arange(len(y)), split.column(index, y)], *split.problem(index, y, weight)


@jax.jit
def _sigmoid(scores: Array, sign: Array, weight: Array) -> Array:
    """The slope and intercept that fit best, with the smoothed targets of Platt (1999)."""
    counts = jnp.stack([sign < 0, sign > 0]) & (weight > 0)[None]
    negatives, positives = counts.sum(1, dtype=scores.dtype)
    both = (negatives > 0) & (positives > 0)
    target = jnp.where(sign > 0, 1 - 1 / (positives + 2), 1 / (negatives + 2))
    share = jnp.where(both, weight, 1)
    share /= share.sum()

    # Standard scores make Newton's method indifferent to their scale, which a tiny C makes tiny.
    centre = (share * scores).sum()
    variance = (share * (scores - centre) ** 2).sum()
    varies = variance > (64 * jnp.finfo(scores.dtype).eps * centre) ** 2
    spread = jnp.sqrt(jnp.where(varies, variance, 1))
    standard = jnp.where(varies, scores - centre, 0) / spread
    # A slope below 0 would reverse the model on the strength of noise: the prior serves then.
    standard *= (share * standard * target).sum() > 0

    slope, offset = _logistic_fit(standard, target, share)
    fitted = jnp.stack([slope / spread, offset - slope * centre / spread])
    certain = jnp.stack([0 * centre, _CERTAIN * jnp.sign(positives - negatives)])
    return jnp.where(both, fitted, certain)


def _logistic_fit(x: Array, target: Array, share: Array) -> Array:
    """Minimise the cross-entropy of sigmoid(line[0] * x + line[1]) by damped Newton steps."""
    eps = jnp.finfo(x.dtype).eps

    def loss(line: Array) -> Array:
        logits = line[0] * x + line[1]
        idle = ~x.any() * line[0] ** 2  # holds at 0 a slope that has no effect
        return (share * (jax.nn.softplus(logits) - target * logits)).sum() + idle

    def divide(matrix: Array, vector: Array) -> Array:
        (a, b), (c, d) = matrix
        top = jnp.stack([d * vector[0] - b * vector[1], a * vector[1] - c * vector[0]])
        return top / (a * d - b * c)

    def newton(state: tuple) -> tuple:
        line, _, count = state
        value, gradient = jax.value_and_grad(loss)(line)
        step = divide(jax.hessian(loss)(line), gradient)
        step = lax.while_loop(
            lambda step: loss(line - step) > value * (1 + 64 * eps), lambda step: step / 2, step
        )
        return line - step, (step * gradient).sum() > 64 * eps * value, count + 1

    def solve(_: Any, line: Array) -> Array:
        start = line, jnp.asarray(True), 0
        return lax.while_loop(lambda s: s[1] & (s[2] < _NEWTON_STEPS), newton, start)[0]

    def solve_linear(function: Any, vector: Array) -> Array:
        return divide(jax.jacfwd(function)(vector), vector)

    return lax.custom_root(jax.grad(loss), jnp.zeros(2, x.dtype), solve, solve_linear)


@functools.partial(jax.jit, static_argnames="strategy")
def _sharpened(calibration: Array, scores: Array, y: Array, weight: Array, strategy: str) -> Array:
    """Scale all logits by one factor, since combining many smoothed sigmoids is too timid.

    The factor is a mean weighted by held-out likelihood, which stays finite on separable classes.
    """
    counts = weight * (weight > 0).sum(dtype=weight.dtype) / weight.sum()

    def log_likelihood(factor: Array) -> Array:
        p = voting.probabilities(scores, factor * calibration, strategy)[jnp.arange(len(y)), y]
        return (counts * jnp.log(jnp.maximum(p, 1e-12))).sum()

    factors = jnp.asarray(_SHARPNESS, scores.dtype)
    belief = jax.nn.softmax(lax.map(jax.checkpoint(log_likelihood), factors))
    return calibration * (belief * factors).sum()
