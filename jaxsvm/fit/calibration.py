"""Probabilities for a classifier: the cross-validation whose scores its sigmoids are fitted to."""

import dataclasses
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend import compiled, failures
from jaxsvm.backend.arrays import bincount, to_ambient
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.fit import fitting
from jaxsvm.fit.fitting import Shortfall
from jaxsvm.fit.folds import assign_folds, draw_keys
from jaxsvm.fit.formulations import Formulation
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.paths import Outcome, fit_paths
from jaxsvm.fit.sigmoids import fit_sigmoids, has_small_class, sharpen
from jaxsvm.fit.training import Options, Training
from jaxsvm.kernels.checks import is_indefinite
from jaxsvm.model import Model
from jaxsvm.model.scoring import binary_scores, rows_at_a_time
from jaxsvm.status import FitInterrupted, Status
from jaxsvm.validation import Checks

_FOLDS = 5  # as in LIBSVM
# The sharpness is one number, which a sample of this size sets well. All its scores are held.
_SAMPLE_ROWS, _SAMPLE_SCORES = 2048, 1 << 21
_COSTLY_PROBLEMS = 32  # from here, coupling those rows would take as long as a fit
_SAMPLE_CLASSES = 16  # the sample has at most the rows of so many average classes, for that reason


def fit_calibrated(
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Scalar,
    options: Options,
    seed: int,
) -> tuple[Model, list[Shortfall]]:
    """`fitting.fit`, and then `calibrate`, under one time limit."""
    began = time.monotonic()
    model, shortfalls = fitting.fit(formulation, training, split, tol, options)
    if options.time_limit is not None:
        left = max(0.0, options.time_limit - (time.monotonic() - began))
        options = dataclasses.replace(options, time_limit=left)
    try:
        model, more = calibrate(model, formulation, training, split, tol, options, seed)
    except KeyboardInterrupt:
        raise FitInterrupted(model) from None
    return model, shortfalls + more


def calibrate(
    model: Model,
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Scalar,
    options: Options,
    seed: int,
) -> tuple[Model, list[Shortfall]]:
    """The model, which was fitted with these arguments, with probabilities if time allows."""
    keys = draw_keys(training.weight, seed)
    fold = assign_folds(training.y, keys, _FOLDS)
    size = _SAMPLE_ROWS // (4 if split.n_problems >= _COSTLY_PROBLEMS else 1)
    size = min(size, _SAMPLE_CLASSES * training.n_rows // split.n_classes)
    size = min(size, _SAMPLE_SCORES // split.n_problems) if split.strategy else 0
    sample = namespace(keys).argsort(keys)[:size]
    options = dataclasses.replace(options, warm_start=None)
    given = model, formulation, training, split, tol, options, fold, sample
    calibration: Array | None
    shortfalls: list[Shortfall]
    if is_traced(model.intercept):
        calibration, failure = _traced(*given)
        model, shortfalls = _with_failure(model, failure), []
    else:
        calibration, shortfalls = _on_host(*given)
    if calibration is not None and not split.strategy:
        calibration = calibration[:, 0]
    return model.replace(calibration=calibration), shortfalls


def _fold_weights(training: Training, fold: Array) -> Array:
    """The weights of each fold's fit. A class of one row is never left out.

    Each class keeps its total weight, so C means what it does in the whole fit, and nu is feasible.
    """
    xp, y, weight = namespace(fold, training.weight), training.y, training.weight
    totals = bincount(y, weight, training.n_classes)[y]

    def without(index: int) -> Array:
        kept = xp.where(fold == index, 0, weight)
        left = bincount(y, kept, training.n_classes)[y]
        return xp.where(left > 0, kept * (totals / xp.where(left > 0, left, 1)), weight)

    return xp.stack([without(index) for index in range(_FOLDS)])


def _on_host(
    model: Model,
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Scalar,
    options: Options,
    fold: Array,
    sample: np.ndarray,
) -> tuple[Array | None, list[Shortfall]]:
    y, weight = training.y, training.weight
    held_out = _own_scores(split, np.zeros((1, split.n_problems)), y[:1]).repeat(len(y), 0)
    sampled = np.zeros((len(sample), split.n_problems))

    def score_fold(index: int, _: int, fold_model: Model, *__: object) -> None:
        for rows, scores in _score_batches(
            fold_model, training, np.flatnonzero(fold == index), options
        ):
            held_out[rows] = _own_scores(split, scores, y[rows])
            places, found = np.intersect1d(sample, rows, return_indices=True)[1:]
            sampled[places] = scores[found]

    trainings = [training.replace(weight=kept) for kept in _fold_weights(training, fold)]
    formulations = [formulation.checked(Checks())]
    # Each fold's optimum is near that of all rows, if there is only one.
    start = (
        None if is_indefinite(training.kernel) else fitting.coefficients_of(model, training, split)
    )
    shortfalls = _shortfalls(
        fit_paths(
            formulations, trainings, split, float(tol), options, None, score_fold, start=start
        )
    )
    if any(status == Status.TIME_LIMIT for status, _ in shortfalls):  # some fits may not have begun
        return None, [Shortfall(Status.TIME_LIMIT, "No probabilities: the time limit came first.")]

    training_scores = None
    if has_small_class(y, weight):
        batches = _score_batches(model, training, np.arange(len(y)), options)
        training_scores = np.vstack([_own_scores(split, part, y[rows]) for rows, part in batches])
    calibration = np.asarray(fit_sigmoids(held_out, training_scores, y, weight, split.strategy))
    if split.strategy is None:
        return calibration, shortfalls
    return sharpen(calibration, sampled, y[sample], weight[sample], split.strategy), shortfalls


def _score_batches(
    model: Model, training: Training, rows: np.ndarray, options: Options
) -> Iterator[tuple[np.ndarray, Array]]:
    """Batches of these training rows, each with its scores in every problem."""
    n_problems = np.size(model.intercept)
    step = rows_at_a_time(model)
    for batch in np.split(rows, range(step, len(rows), step)):
        scores = binary_scores(model, training.X[batch], compile=options.compile)
        yield batch, scores.reshape(len(batch), n_problems)


def _shortfalls(outcomes: list[list[Outcome]]) -> list[Shortfall]:
    """How the folds' fits fell short, once for each status."""
    context = "While fitting probabilities: "
    for (outcome,) in outcomes:
        if outcome.error:
            raise ValueError(context + outcome.error)
    found = dict(shortfall for (outcome,) in outcomes for shortfall in outcome.shortfalls)
    return [Shortfall(status, context + message) for status, message in found.items()]


def _traced(
    model: Model,
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Scalar,
    options: Options,
    fold: Array,
    sample: Array,
) -> tuple[Array, Array]:
    """The calibration, and for each problem the status of a fold that failed, or 0."""
    y, weight, fold = to_ambient((training.y, training.weight, fold))

    def score(model: Model) -> Array:
        return binary_scores(model, training.X).reshape(len(y), split.n_problems)

    def add_fold(scores: jax.Array, item: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
        part = training.replace(weight=item[1], checks=Checks())
        fold_model = fitting.fit(formulation, part, split, tol, options)[0]
        failure = jnp.where(jnp.isnan(fold_model.intercept), fold_model.info.code, 0)
        return jnp.where((fold == item[0])[:, None], score(fold_model), scores), failure

    final = score(model)
    folds = jnp.arange(_FOLDS), to_ambient(_fold_weights(training, fold))
    scores, codes = lax.scan(add_fold, jnp.zeros_like(final), folds)
    inputs = scores, final, weight, y
    failed = jnp.isnan(model.intercept).any() | (codes > 0).any()
    scores, final, weight, y = failures.shield(inputs, failed)
    held_out, training_scores = _own_scores(split, scores, y), _own_scores(split, final, y)
    calibration = compiled.trace(
        fit_sigmoids, held_out, training_scores, y, weight, strategy=split.strategy
    )
    if split.strategy:
        calibration = sharpen(
            calibration, scores[sample], y[sample], weight[sample], split.strategy
        )
    return failures.spoil(calibration, inputs, failed), codes.max(0)


def _with_failure(model: Model, failure: Array) -> Model:
    """Let a fold's failure show as the model's own would: in `info`, and as NaN."""
    news = (failure > 0) & ~jnp.isnan(model.intercept)
    info = model.info.replace(code=jnp.where(news, failure, model.info.code))
    intercept = failures.spoil(model.intercept, model.intercept, news)
    return model.replace(info=info, intercept=intercept)


def _own_scores(split: Split, scores: Array, y: Array) -> Array:
    """Each row's scores in the problems that it takes part in, laid out like `Model.dual_coef`."""
    return split.dual_coef(scores.T, y) if split.strategy else scores
