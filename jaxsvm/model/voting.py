"""From the scores of binary problems to classes and probabilities. Rows come in batches."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxsvm.backend.arrays import absolute
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.linalg import squared_lengths
from jaxsvm.backend.types import Array, Tree

# From binary scores, a calibration or None, and a multiclass strategy to a result for each class.
Finish: TypeAlias = Callable[[Array, Tree, str | None], Array]

LEAST_PROBABILITY = 1e-7  # of one side of a pair, as in LIBSVM: it keeps the coupling regular
_SURE = 30.0  # a logit beyond that probability, whose exp cannot overflow


@functools.lru_cache(8)
def pairs(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second class of each pair."""
    # JAX remembers the type that it gave a constant, so a cached one must suit x64 on and off.
    first, second = np.array(np.triu_indices(n_classes, 1), np.int32)
    return first, second


@functools.lru_cache(8)
def opponents(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class and each other class in order: their pair's index, and 1 if it is first."""
    pair = np.zeros((n_classes, n_classes), np.int32)
    first, second = pairs(n_classes)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    others = ~np.eye(n_classes, dtype=bool)
    sign = np.sign(np.arange(n_classes)[None] - np.arange(n_classes)[:, None]).astype(np.int32)
    return pair[others].reshape(n_classes, -1), sign[others].reshape(n_classes, -1)


def sum_sides(by_class: Array) -> Array:
    """Each pair's sum, from last axes that hold a term for each class against each other class."""
    first, second = pairs(by_class.shape[-2])
    return by_class[..., first, second - 1] + by_class[..., second, first]


def _by_class(pair_scores: Array) -> Array:
    """Each class's score against each other class, positive where it wins."""
    pair, sign = opponents(math.isqrt(2 * pair_scores.shape[1]) + 1)
    return pair_scores[:, pair] * sign[None].astype(pair_scores.dtype)


def count_votes(pair_scores: Array, *_: object) -> Array:
    """Each class's votes, plus less than a third of a vote for confidence, which breaks ties."""
    pairwise = _by_class(pair_scores)
    confidence = pairwise.sum(2)
    is_first = opponents(pairwise.shape[1])[1][None] > 0
    votes = ((pairwise > 0) | (is_first & (pairwise == 0))).sum(2).astype(pairwise.dtype)
    return votes + confidence / (3 * (abs(confidence) + 1))


def certain_winner(scores: Array, error: Array, multiclass: str | None) -> Array:
    """The index of each row's class, or -1 if an error of this size in a score could change it."""
    xp = namespace(scores)
    if multiclass is None:
        return xp.where(absolute(scores) > error, scores > 0, -1)
    if multiclass == "ovo":
        pairwise, error = _by_class(scores), error[:, None, None]
        least, most = (pairwise > error).sum(2), (~(pairwise < -error)).sum(2)
    else:
        least, most = scores - error[:, None], scores + error[:, None]
    winner = xp.argmax(least, 1)
    rivals = xp.where(xp.arange(least.shape[1]) == winner[:, None], -np.inf, most)
    return xp.where(least.max(1) > rivals.max(1), winner, -1)


def probabilities(scores: Array, calibration: Array, multiclass: str | None) -> Array:
    """Class probabilities from Platt's sigmoids."""
    xp, logits = (
        namespace(scores, calibration),
        calibration[0][None] * scores + calibration[1][None],
    )
    if multiclass is None:
        return xp.exp(_log_sigmoid(xp.stack([-logits, logits], 1)))
    if multiclass == "ovr":
        return softmax(_log_sigmoid(logits))
    wins = 1 / (1 + xp.exp(-xp.clip(logits, -_SURE, _SURE)))
    return _couple(xp.clip(wins, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    odds = namespace(logits).exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _log_sigmoid(logits: Array) -> Array:
    return -namespace(logits).logaddexp(0, -logits)


def _couple(wins: Array) -> Array:
    """Pairwise coupling by the second method of Wu, Lin and Weng (2004), solved directly."""
    xp, (rows, count) = namespace(wins), wins.shape
    k = math.isqrt(2 * count) + 1
    # Each class's chance against each other: the first of a pair, the second, or 0 against itself.
    place, (first, second) = np.full((k, k), 2 * count), pairs(k)
    place[first, second], place[second, first] = np.arange(2 * count).reshape(2, count)
    chances = xp.hstack([wins, 1 - wins, xp.zeros((rows, 1), wins.dtype)])
    diagonal = squared_lengths(chances.take(place.T, 1))
    # Adding ones makes Q definite, and leaves the minimiser of pQp with Σp = 1 as it is.
    place = np.where(place == 2 * count, count + np.arange(k)[None], np.minimum(place, place.T))
    Q = 1 + xp.hstack([wins * (wins - 1), diagonal]).take(place, 1)
    p = xp.maximum(xp.linalg.solve(Q, xp.ones((rows, k, 1), wins.dtype))[..., 0], 0)
    return p / p.sum(1, keepdims=True)
