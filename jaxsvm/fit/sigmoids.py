"""From held-out scores to a sigmoid for each binary problem.

With enough rows, that is the sigmoid of Platt (1999). A few rows cannot place one, and their noise
would overrule a good classifier. So each is shrunk toward a sigmoid whose slope all the problems
share, and which leaves the classifier's boundary where it is.

Scores are laid out like `Model.dual_coef`: a row has one for each problem that it takes part in.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxsvm.backend.engine import map_members, namespace, recomputed
from jaxsvm.backend.types import Array
from jaxsvm.fit.logistic import Groups, Regression, cross_entropy, divide, fit_lines
from jaxsvm.model import voting
from jaxsvm.model.concrete import finished

# A problem's own sigmoid gets a share that grows with the logarithm of its smaller side: none up to
# the first number of rows, where it costs accuracy, and all from the second.
_FEW_ROWS, _ENOUGH_ROWS = 12, 25
# A gain of this much in held-out log-likelihood, or odds of 400 to 1, adds a whole share. So a rare
# class beside a large one keeps its low prior.
_STRONG_EVIDENCE = 6.0
# A prior keeps the shared slope positive. Its mode, for scores of size 1, is near certainty, and
# holds only where the data set no limit. More weight than half a row makes random labels look sure.
_PRIOR_SLOPE, _PRIOR_ROWS = 10.0, 0.5
# A boundary in the middle third between the two sides' mean scores is taken to be well placed.
_CENTRAL = 1 / 3
_CERTAIN = 30.0  # the logit of a class against one that has no weight: 1 - p is 1e-13
_CONSTANT = 64  # scores that differ by fewer roundings than this are taken to be equal
# From a little below 1, so that sigmoids that are right can stay, to what many classes need.
_SHARPNESS = 2.0 ** np.linspace(-0.25, 1.75, 9)


class _Problems(NamedTuple):
    """How the entries of a matrix of scores make up the binary problems."""

    groups: Groups
    positive: Array  # whether an entry's row is on the problem's positive side
    share: Array  # an entry's part of its problem's weight
    target: Array  # an entry's label, with Platt's smoothing
    counts: Array  # each problem's negative and positive rows that have weight, stacked

    def mean(self, values: Array) -> Array:
        return self.groups.total(self.share * values)


def has_small_class(y: Array, weight: Array) -> bool:
    """Whether any sigmoid may be shrunk, so that `fit_sigmoids` needs the training scores."""
    return bool(np.bincount(y, weight > 0).min() < _ENOUGH_ROWS)


def fit_sigmoids(
    held_out: Array,
    training_scores: Array | None,
    y: Array,
    weight: Array,
    strategy: str | None,
) -> Array:
    """Each problem's slope and intercept, stacked.

    `held_out` comes from models that did not see the row, and `training_scores` from the model that
    is being calibrated. Without the latter nothing is shrunk.
    """
    xp = namespace(held_out)
    problems = _problems(y, weight, held_out.shape[1], strategy)
    lines = _platt(held_out, problems)
    if training_scores is not None:
        shared = _shared(held_out, training_scores, weight, problems, strategy)
        trust = _trust(held_out, training_scores, lines, shared, problems)[None]
        lines = trust * lines + (1 - trust) * shared
    negatives, positives = problems.counts
    certain = xp.stack([0 * positives, _CERTAIN * xp.sign(positives - negatives)])
    return xp.where(problems.counts.min(0)[None] > 0, lines, certain)


def _problems(y: Array, weight: Array, columns: int, strategy: str | None) -> _Problems:
    xp = namespace(y, weight)
    if strategy == "ovo":
        pair, sign = voting.opponents(columns + 1)
        groups = Groups(xp.asarray(pair)[y], pair.size // 2)
        positive = xp.asarray(sign > 0)[y]
    else:
        groups = Groups()
        positive = y[:, None] == (np.arange(columns) if strategy else np.ones(1, int))[None]
    weights = xp.broadcast_to(weight[:, None], positive.shape)
    sides = ~positive, positive
    counts = xp.stack([groups.total((side & (weights > 0)).astype(weight.dtype)) for side in sides])
    target = _smoothed(positive, groups.spread(counts[0]), groups.spread(counts[1]))
    share = divide(weights, groups.spread(groups.total(weights)))
    return _Problems(groups, positive, share, target, counts)


def _smoothed(positive: Array, negatives: Array, positives: Array) -> Array:
    """Platt's targets, which keep the slope finite when the sides are separable."""
    return namespace(positives).where(positive, 1 - 1 / (positives + 2), 1 / (negatives + 2))


def _platt(scores: Array, problems: _Problems) -> Array:
    """The sigmoid that fits each problem best."""
    xp, groups = namespace(scores), problems.groups
    # Standard scores make Newton's method indifferent to their scale, which a tiny C makes tiny.
    centre = problems.mean(scores)
    centred = scores - groups.spread(centre)
    factor = _inverse_deviation(problems.mean(centred**2), centre**2)
    # A slope below 0 would reverse the model by chance: the prior serves then.
    factor = xp.where(problems.mean(centred * problems.target) > 0, factor, 0)
    regression = Regression(centred * groups.spread(factor), problems.target, problems.share)
    slope, intercept = fit_lines(regression, groups)
    return xp.stack([slope * factor, intercept - slope * factor * centre])


def _shared(
    held_out: Array,
    training_scores: Array,
    weight: Array,
    problems: _Problems,
    strategy: str | None,
) -> Array:
    """Sigmoids of one positive slope, fitted to the scores of all problems together.

    One-vs-rest shares an intercept too, so that the classes keep their order at every point.
    """
    xp, groups = namespace(held_out), problems.groups
    two_sided = groups.spread(problems.counts.min(0) > 0)
    share = xp.where(two_sided, xp.broadcast_to(weight[:, None], held_out.shape), 0)
    share = divide(share, share.sum())
    target = problems.target
    if strategy == "ovo":
        # Smoothing by a pair's own few rows would make the coupling too flat to follow the votes.
        half = (weight > 0).sum(dtype=weight.dtype) / 2
        target = _smoothed(problems.positive, half, half)
    if strategy == "ovr":
        centre = xp.full_like(problems.counts[0], (share * held_out).sum())
    else:
        centre = _boundary(held_out, training_scores, problems)

    # Held-out scores alone can be near 0, far below those that the model will give.
    centred = held_out - groups.spread(centre)
    square = (centred**2 + (training_scores - groups.spread(centre)) ** 2) / 2
    factor = _inverse_deviation((share * square).sum(), (share * held_out**2).sum())
    prior_weight = _PRIOR_ROWS * ((weight / weight.sum()) ** 2).sum()
    x, target, share = (values.reshape(-1, 1) for values in (centred * factor, target, share))
    regression = Regression(x, target, share, prior_weight, _PRIOR_SLOPE)
    slope, intercept = fit_lines(regression, Groups(), fit_intercept=strategy == "ovr")[:, 0]
    return xp.stack([xp.full_like(centre, slope * factor), intercept - slope * factor * centre])


def _boundary(held_out: Array, training_scores: Array, problems: _Problems) -> Array:
    """The score at which each problem's two sides are equally likely: 0, unless that is lopsided.

    With a small C and uneven sides, the training rows may all score as the larger side and yet be
    well ordered. The boundary then moves to the nearer end of the central range between the sides.
    """
    xp, groups, positive = namespace(held_out), problems.groups, problems.positive
    sides = [side.astype(held_out.dtype) for side in (~positive, positive)]
    shares = xp.stack([problems.mean(side) for side in sides])

    def side_means(scores: Array) -> Array:
        return divide(xp.stack([problems.mean(side * scores) for side in sides]), shares)

    # Rows far beyond the margin say nothing about the boundary.
    held_out, training_scores = xp.clip(held_out, -1, 1), xp.clip(training_scores, -1, 1)
    low, high = side_means(training_scores)
    middle, reach = (low + high) / 2, _CENTRAL * xp.abs(high - low) / 2
    moved = middle - xp.clip(middle, -reach, reach)

    # Where held-out rows overlap, the larger side should win. Move back by as much as linear
    # discriminant analysis would, but not past 0.
    low, high = side_means(held_out)
    own_mean = xp.where(positive, groups.spread(high), groups.spread(low))
    variance = problems.mean((held_out - own_mean) ** 2)
    log_shares = xp.log(xp.where(shares > 0, shares, 1))
    back = divide(variance * (log_shares[0] - log_shares[1]), high - low)
    boundary = xp.clip(moved + back, xp.minimum(moved, 0), xp.maximum(moved, 0))
    return xp.where(high - low > _CONSTANT * xp.finfo(low.dtype).eps * xp.abs(low), boundary, 0)


def _trust(
    held_out: Array, training_scores: Array, own: Array, shared: Array, problems: _Problems
) -> Array:
    """The share, from 0 to 1, that each problem's own sigmoid gets."""
    xp, groups = namespace(held_out), problems.groups

    def gain(scores: Array) -> Array:
        regression = Regression(scores, problems.target, problems.share)
        return cross_entropy(regression, groups, shared) - cross_entropy(regression, groups, own)

    # On a few rows the folds' models can be unlike the final one, so a gain must show in both.
    least = xp.maximum(xp.minimum(gain(held_out), gain(training_scores)), 0)
    evidence = divide(least, problems.mean(problems.share))  # times Kish's effective number of rows
    rows = xp.maximum(problems.counts.min(0), 1)
    by_size = xp.log(rows / _FEW_ROWS) / math.log(_ENOUGH_ROWS / _FEW_ROWS)
    return xp.clip(by_size + evidence / _STRONG_EVIDENCE, 0, 1)


def _inverse_deviation(variance: Array, square: Array) -> Array:
    """1 / sqrt(variance), or 0 if that variance is mere rounding in values of this mean square."""
    xp = namespace(variance)
    varies = variance > (_CONSTANT * xp.finfo(variance.dtype).eps) ** 2 * square
    return xp.where(varies, 1 / xp.sqrt(xp.where(varies, variance, 1)), 0)


def sharpen(calibration: Array, scores: Array, y: Array, weight: Array, strategy: str) -> Array:
    """Scale all logits by one factor, since combining many smoothed sigmoids is underconfident.

    These scores have a column for every problem. The factor is a mean weighted by held-out
    likelihood, which stays finite on separable classes.
    """
    xp = namespace(calibration, scores)
    counts = weight * (weight > 0).sum(dtype=weight.dtype) / weight.sum()

    def log_likelihood(factor: Array) -> Array:
        p = finished(voting.probabilities, scores, factor * calibration, strategy)[
            np.arange(len(y)), y
        ]
        return (counts * xp.log(xp.maximum(p, 1e-12))).sum()

    factors = xp.asarray(_SHARPNESS, scores.dtype)
    known = map_members(lambda factor: recomputed(log_likelihood, factor), factors[::2])
    # The likelihood is smooth, so a polynomial through every other factor gives the rest.
    powers = np.vander(np.linspace(-1, 1, len(factors)), len(known))
    between = xp.asarray(powers @ np.linalg.inv(powers[::2]), scores.dtype)
    likelihoods = (between * (known - known.max())[None]).sum(1)
    return calibration * (voting.softmax(likelihoods) * factors).sum()
