"""Probabilities for a classifier: the cross-validation whose scores its sigmoids are fitted to."""

import dataclasses
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import failures, fitting
from jaxsvm.arrays import is_traced, namespace, to_ambient
from jaxsvm.folds import checked_seed, deal, draw_lots
from jaxsvm.formulations import Formulation
from jaxsvm.model import Model
from jaxsvm.multiclass import Split
from jaxsvm.paths import Outcome, fit_paths
from jaxsvm.scoring import binary_scores, rows_at_a_time
from jaxsvm.sigmoids import fit_sigmoids, has_small_class, sharpen
from jaxsvm.status import ConvergenceWarning, FitInterrupted, Status
from jaxsvm.training import Options, Training
from jaxsvm.validation import Checks

_FOLDS = 5  # as in LIBSVM
# The sharpness is one number, which a sample of this size sets well. All its scores are held.
_SAMPLE_ROWS, _SAMPLE_SCORES = 2048, 1 << 21

_compiled_sigmoids = jax.jit(fit_sigmoids, static_argnames="strategy")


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
    given = model, formulation, training, split, tol, options, fold, sample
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
    model: Model,
    formulation: Formulation,
    training: Training,
    split: Split,
    tol: Any,
    options: Options,
    fold: np.ndarray,
    sample: np.ndarray,
) -> np.ndarray | None:
    y, weight = training.y, training.weight
    held_out = _own_scores(split, np.zeros((1, split.n_problems)), y[:1]).repeat(len(y), 0)
    sampled = np.zeros((len(sample), split.n_problems))

    def score_fold(index: int, _: int, fold_model: Model) -> None:
        for rows, scores in _score_batches(fold_model, training, np.flatnonzero(fold == index)):
            held_out[rows] = _own_scores(split, scores, y[rows])
            places, found = np.intersect1d(sample, rows, return_indices=True)[1:]
            sampled[places] = scores[found]

    trainings = [training.replace(weight=kept) for kept in _fold_weights(training, fold)]
    formulations = [formulation.checked(Checks())]
    if not _usable(fit_paths(formulations, trainings, split, float(tol), options, score_fold)):
        return None

    training_scores = None
    if has_small_class(y, weight):
        batches = _score_batches(model, training, np.arange(len(y)))
        training_scores = np.vstack([_own_scores(split, part, y[rows]) for rows, part in batches])
    calibration = np.asarray(fit_sigmoids(held_out, training_scores, y, weight, split.strategy))
    if split.strategy is None:
        return calibration
    return np.asarray(sharpen(calibration, sampled, y[sample], weight[sample], split.strategy))


def _score_batches(
    model: Model, training: Training, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of these training rows, each with its scores in every problem."""
    n_problems = np.size(model.intercept)
    step = rows_at_a_time(model)
    for batch in np.split(rows, range(step, len(rows), step)):
        yield batch, binary_scores(model, training.X[batch]).reshape(len(batch), n_problems)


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
    model: Model,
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

    def score(model: Model) -> Array:
        return binary_scores(model, training.X).reshape(len(y), split.n_problems)

    def add_fold(scores: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        part = training.replace(weight=item[1], checks=Checks())
        fold_model: Any = fitting.fit(formulation, part, split, tol, options)
        failure = jnp.where(jnp.isnan(fold_model.intercept), fold_model.info.code, 0)
        return jnp.where((fold == item[0])[:, None], score(fold_model), scores), failure

    folds = jnp.arange(_FOLDS), to_ambient(_fold_weights(training, fold))
    scores, codes = lax.scan(add_fold, jnp.zeros((len(y), split.n_problems)), folds)
    inputs = scores, score(model), weight, y
    failed = jnp.isnan(model.intercept).any() | (codes > 0).any()
    scores, final, weight, y = failures.shield(inputs, failed)
    held_out, training_scores = _own_scores(split, scores, y), _own_scores(split, final, y)
    calibration = _compiled_sigmoids(held_out, training_scores, y, weight, split.strategy)
    if split.strategy:
        calibration = sharpen(
            calibration, scores[sample], y[sample], weight[sample], split.strategy
        )
    return failures.spoil(calibration, inputs, failed), codes.max(0)


def _with_failure(model: Any, failure: Array) -> Model:
    """Let a fold's failure show as the model's own would: in `info`, and as NaN."""
    news = (failure > 0) & ~jnp.isnan(model.intercept)
    info = model.info.replace(code=jnp.where(news, failure, model.info.code))
    intercept = failures.spoil(model.intercept, model.intercept, news)
    return model.replace(info=info, intercept=intercept)


def _own_scores(split: Split, scores: Any, y: Any) -> Any:
    """Each row's scores in the problems that it takes part in, laid out like `Model.dual_coef`."""
    return split.dual_coef(scores.T, y) if split.strategy else scores
