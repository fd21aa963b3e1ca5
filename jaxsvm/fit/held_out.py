"""The scores of held-out rows along a path of C, from one pass over their kernel values."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxsvm.fit import fitting
from jaxsvm.fit.formulations import Fitted, Formulation
from jaxsvm.fit.multiclass import Split
from jaxsvm.fit.training import Training
from jaxsvm.kernels import Precomputed
from jaxsvm.model import Model, support_vectors_of
from jaxsvm.model.concrete import Scorer
from jaxsvm.status import Status
from jaxsvm.validation import Matrix


def stand_ins(
    formulation: Formulation,
    training: Training,
    split: Split,
    path: Sequence[Fitted],
    X: Matrix,
    compile: bool | None,
) -> Iterator[tuple[Model, np.ndarray]]:
    """For each fit, a model and rows that give its scores of X, without its support vectors.

    The rows are the binary scores themselves, and the model passes them on. It is not for
    one-vs-one, whose coefficients have no column for each problem.
    """
    count = split.n_problems
    scores = _scores(training, path, X, compile).reshape(X.shape[0], len(path), count)
    identity = training.replace(kernel=Precomputed(), X=np.eye(count), feature_names=None)
    for j, fitted in enumerate(path):
        passes_on = Fitted(np.eye(count), np.zeros(count), None, fitted.info)
        yield fitting.assemble(formulation, identity, split, passes_on), scores[:, j]


def _scores(
    training: Training, path: Sequence[Fitted], X: Matrix, compile: bool | None
) -> np.ndarray:
    """Those of one model that has a column of coefficients for each problem of each fit."""
    overflowed = np.hstack([fitted.info.code for fitted in path]) == Status.OVERFLOW.value
    coef = np.where(overflowed[None], 0, np.hstack([fitted.coef for fitted in path]))
    intercept = np.where(overflowed, 0, np.hstack([fitted.intercept for fitted in path]))
    weights = [fitted.weights for fitted in path if fitted.weights is not None]
    support = np.flatnonzero(coef.any(1))
    model = Model(
        training.kernel,
        support_vectors_of(training.kernel, training.X, support),
        coef[support],
        intercept,
        exact_weights=np.vstack(weights) if weights else None,
    )
    return np.asarray(Scorer.of(model, X, compile, None).scores(X))
