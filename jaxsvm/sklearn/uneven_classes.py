"""Class weights for nu-SVC that are too uneven for its nu.

scikit-learn accepts any class_weight in NuSVC, and ignores it, so an error would break callers.
A class's factor is applied to its rows as far as nu allows, and the rest moves the intercepts.
"""

import numpy as np

from jaxsvm.model import Model


def feasible_factors(factors: np.ndarray, totals: np.ndarray, nu: float) -> np.ndarray:
    """Lower the factors that alone make nu infeasible for classes with these total weights."""
    ratio = 2 / nu - 1  # the most by which one class may outweigh another
    weighted = factors * totals
    present = weighted > 0
    if not present.any() or totals[present].max() > ratio * totals[present].min():
        return factors
    most = ratio * weighted[present].min()
    return np.divide(most, totals, out=factors.copy(), where=weighted > most)


def favour_classes(model: Model, odds: np.ndarray) -> Model:
    """Multiply each class's odds of winning, by taking a score for half of the log-odds."""
    first, second = np.triu_indices(len(odds), 1) if model.multiclass else (1, 0)
    return model.replace(intercept=model.intercept + np.log(odds[first] / odds[second]) / 2)
