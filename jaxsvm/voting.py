"""From the scores of binary problems to classes and probabilities. Rows come in batches."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsvm.arrays import namespace

_LEAST_PROBABILITY = 1e-7  # of one side of a pair, as in LIBSVM: it keeps the coupling regular


def opponents(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class and each other class in order: their pair's index, and 1 if it is first."""
    pair = np.zeros((n_classes, n_classes), int)
    first, second = np.triu_indices(n_classes, 1)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    others = ~np.eye(n_classes, dtype=bool)
    sign = np.sign(np.arange(n_classes)[None] - np.arange(n_classes)[:, None])
    return pair[others].reshape(n_classes, -1), sign[others].reshape(n_classes, -1)


def sum_sides(by_class: Any) -> Any:
    """Each pair's sum, from last axes that hold a term for each class against each other class."""
    pair = opponents(by_class.shape[-2])[0].ravel()
    first, second = np.argsort(pair, kind="stable").reshape(-1, 2).T
    flat = by_class.reshape(*by_class.shape[:-2], len(pair))
    return flat[..., first] + flat[..., second]


def _by_class(pair_scores: Array) -> Array:
    """Each class's score against each other class, positive where it wins."""
    pair, sign = opponents(math.isqrt(2 * pair_scores.shape[1]) + 1)
    return pair_scores[:, pair] * sign[None].astype(pair_scores.dtype)


def tally_votes(pair_scores: Any, *_: Any) -> Array:
    """Each class's votes, plus less than a third of a vote for confidence, which breaks ties."""
    duels = _by_class(pair_scores)
    confidence = duels.sum(2)
    is_first = opponents(duels.shape[1])[1][None] > 0
    votes = namespace(duels).where(is_first, duels >= 0, duels > 0).sum(2, dtype=duels.dtype)
    return votes + confidence / (3 * (abs(confidence) + 1))


def certain_winner(scores: Array, error: Array, multiclass: str | None) -> Array:
    """The index of each row's class, or -1 if an error of this size in a score could change it."""
    if multiclass is None:
        return jnp.where(jnp.abs(scores) > error, scores > 0, -1)
    if multiclass == "ovo":
        duels, error = _by_class(scores), error[:, None, None]
        least, most = (duels > error).sum(2), (~(duels < -error)).sum(2)
    else:
        least, most = scores - error[:, None], scores + error[:, None]
    winner = jnp.argmax(least, 1)
    rivals = jnp.where(jnp.arange(least.shape[1]) == winner[:, None], -jnp.inf, most)
    return jnp.where(least.max(1) > rivals.max(1), winner, -1)


def probabilities(scores: Any, calibration: Any, multiclass: str | None) -> Array:
    """Class probabilities from Platt's sigmoids."""
    xp, logits = (
        namespace(scores, calibration),
        calibration[0][None] * scores + calibration[1][None],
    )
    if multiclass is None:
        return xp.exp(_log_sigmoid(xp.stack([-logits, logits], 1)))
    if multiclass == "ovr":
        return softmax(_log_sigmoid(logits))
    wins = (1 + xp.tanh(logits / 2)) / 2
    return _couple(xp.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    odds = namespace(logits).exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _log_sigmoid(logits: Array) -> Array:
    return -namespace(logits).logaddexp(0, -logits)


def _couple(wins: Array) -> Array:
    """Pairwise coupling by the second method of Wu, Lin and Weng (2004), solved directly."""
    xp, (rows, pairs) = namespace(wins), wins.shape
    k = math.isqrt(2 * pairs) + 1
    # Each class's chance against each other: the first of a pair, the second, or 0 against itself.
    place, (first, second) = np.full((k, k), 2 * pairs), np.triu_indices(k, 1)
    place[first, second], place[second, first] = np.arange(2 * pairs).reshape(2, pairs)
    chances = xp.hstack([wins, 1 - wins, xp.zeros((rows, 1), wins.dtype)])
    beats, loses = chances[:, place], chances[:, place.T]
    identity = np.eye(k, dtype=wins.dtype)[None]
    Q = identity * (loses * loses).sum(2)[:, :, None] - beats * loses
    # Adding ones makes Q definite, and leaves the minimiser of pQp with Σp = 1 as it is.
    p = xp.maximum(xp.linalg.solve(Q + 1, xp.ones((rows, k, 1), wins.dtype))[..., 0], 0)
    return p / p.sum(1, keepdims=True)
