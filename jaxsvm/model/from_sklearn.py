"""A fitted `sklearn.svm` estimator as a `Model`, through its public interface alone."""

import copy
import warnings

import numpy as np
import scipy.sparse
from scipy.optimize import least_squares
from sklearn import svm
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.metrics.pairwise import euclidean_distances, linear_kernel
from sklearn.utils.validation import check_is_fitted

from jaxsvm.kernels import RBF, Kernel, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.labels import Labels
from jaxsvm.model import Model, combine
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.validation import Matrix

_TASKS = {
    svm.SVC: "svc",
    svm.NuSVC: "nu_svc",
    svm.SVR: "svr",
    svm.NuSVR: "nu_svr",
    svm.OneClassSVM: "one_class",
    svm.LinearSVC: "svc",
    svm.LinearSVR: "svr",
}
_PROBES = 12  # points whose scores decide gamma
# The candidates for log(gamma / guess), where the guess is "scale" of a few support vectors.
_SEARCHED = np.arange(-30, 30, 0.25)


def convert(estimator: BaseEstimator, probability: bool) -> Model:
    if isinstance(model := getattr(estimator, "model_", None), Model):
        return model
    task = next((task for kind, task in _TASKS.items() if isinstance(estimator, kind)), None)
    if task is None:
        raise TypeError(
            f"estimator must be a fitted one of sklearn.svm, but is a {type(estimator).__name__}. "
            "For a Pipeline pass pipeline[-1], and for a search its best_estimator_."
        )
    check_is_fitted(estimator)
    is_primal = isinstance(estimator, svm.LinearSVC | svm.LinearSVR)
    model = (
        Model.from_weights(estimator.coef_, estimator.intercept_)
        if is_primal
        else _from_dual(estimator)
    )
    names = getattr(estimator, "feature_names_in_", None)
    model = model.replace(
        task=task,
        labels=Labels.of(estimator.classes_) if is_classifier(estimator) else None,
        feature_names=None if names is None else tuple(names),
        calibration=_calibration(estimator) if probability else None,
    )
    if getattr(model.kernel, "gamma", None) == "scale":
        return model.replace(kernel=model.kernel.replace(gamma=_scale_gamma(estimator, model)))
    return model


def _dense(matrix: Matrix) -> np.ndarray:
    return np.array(matrix.toarray() if scipy.sparse.issparse(matrix) else matrix, float)


def _from_dual(estimator: BaseEstimator) -> Model:
    kernel, rows, vectors = _kernel(estimator), estimator.support_, estimator.support_vectors_
    stored: Rows
    if isinstance(kernel, Precomputed):
        stored = rows[:, None].astype(float)
    else:
        is_sparse = scipy.sparse.issparse(vectors)
        stored = SparseRows.from_scipy(vectors) if is_sparse else _dense(vectors)
    coef, intercept = _dense(estimator.dual_coef_).T, _dense(estimator.intercept_)
    model = Model(
        kernel,
        stored,
        coef[:, 0],
        intercept[0],
        support_rows=rows.astype(float),
        n_training_rows=int(estimator.shape_fit_[0]) if isinstance(kernel, Precomputed) else None,
    )
    if len(intercept) == 1:
        return model
    own = np.repeat(np.arange(len(estimator.classes_), dtype=float), estimator.n_support_)
    return model.replace(dual_coef=coef, intercept=intercept, support_class=own)


def _kernel(estimator: BaseEstimator) -> Kernel:
    if callable(estimator.kernel) or estimator.kernel == "precomputed":
        return Precomputed()
    gamma = 1 / estimator.shape_fit_[1] if estimator.gamma == "auto" else estimator.gamma
    return {
        "linear": Linear(),
        "poly": Polynomial(estimator.degree, gamma, float(estimator.coef0)),
        "rbf": RBF(gamma),
        "sigmoid": Sigmoid(gamma, float(estimator.coef0)),
    }[estimator.kernel]


def _calibration(estimator: BaseEstimator) -> np.ndarray:
    if not hasattr(estimator, "predict_proba"):
        raise ValueError("This estimator was not fitted with probability=True.")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        a, b = estimator.probA_, estimator.probB_
    # LIBSVM's sigmoid is 1 / (1 + exp(a score + b)), for the first class of a pair.
    return -np.stack([a, b]) if len(a) > 1 else np.array([-a[0], b[0]])


@np.errstate(all="ignore")
def _scale_gamma(estimator: BaseEstimator, model: Model) -> float:
    """The number behind gamma="scale". It is private, so it is fitted to the estimator's scores."""
    vectors, kernel = estimator.support_vectors_, model.kernel
    count, width = vectors.shape
    if count == 0:
        return 1.0
    assert isinstance(kernel, RBF | Polynomial | Sigmoid)
    chosen = _dense(vectors[np.linspace(0, count - 1, 2 * _PROBES).astype(int)])
    spread = chosen.var() or 1.0
    probes = 0.8 * chosen[::2] + 0.2 * chosen[::-2] + spread**0.5 * np.eye(_PROBES, width)
    wanted = _own_scores(estimator, probes)
    if isinstance(kernel, RBF):
        centre = 0 if scipy.sparse.issparse(vectors) else chosen[0]
        base, shift = euclidean_distances(vectors - centre, probes - centre, squared=True), 0.0
    else:
        base, shift = linear_kernel(vectors, probes), float(estimator.coef0)

    def errors(logarithm: np.ndarray) -> np.ndarray:
        values = kernel.profile(np.exp(logarithm) / (width * spread) * base + shift)
        scores = combine(model, values, model.dual_coef).T + model.intercept
        return np.nan_to_num(scores.ravel() - wanted) / (abs(wanted).max() or 1)

    sizes = np.array([abs(errors(logarithm)).max() for logarithm in _SEARCHED])
    is_dip = (sizes <= np.roll(sizes, 1)) & (sizes <= np.roll(sizes, -1))
    starts = _SEARCHED[np.argsort(np.where(is_dip, sizes, np.inf))[:4]]
    fits = (least_squares(errors, start, method="lm", xtol=1e-15, ftol=1e-15) for start in starts)
    best = min(fits, key=lambda fit: fit.cost)
    if abs(best.fun).max() > 1e-5:
        raise ValueError("No gamma gives this estimator's scores. Fit it with a number for gamma.")
    return float(np.exp(best.x[0]) / (width * spread))


def _own_scores(estimator: BaseEstimator, X: np.ndarray) -> np.ndarray:
    if is_classifier(estimator):
        estimator = copy.copy(estimator).set_params(decision_function_shape="ovo")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # X has no column names
        score = estimator.predict if is_regressor(estimator) else estimator.decision_function
        return score(X).ravel()
