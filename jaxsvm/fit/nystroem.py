"""The Nyström approximation (Williams and Seeger 2001), for more rows than exact fits can take."""

import numbers
from collections.abc import Callable

import numpy as np

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.types import Array
from jaxsvm.fit import fit_nu_svc, fit_svc, fit_svdd
from jaxsvm.fit.training import prepare
from jaxsvm.kernels import Kernel, Linear, Precomputed
from jaxsvm.kernels.engines import compile_option
from jaxsvm.kernels.gram_matrix import gram, refuse_if_too_large
from jaxsvm.model import Model, support_vectors_of
from jaxsvm.status import FitInterrupted
from jaxsvm.validation import Matrix, Table, Vector

MAX_LANDMARKS = 4096  # each step of the linear solver takes rows × landmarks² operations
_BATCH_ENTRIES = 1 << 23  # 64 MiB of float64 kernel values at a time


@standard_promotion
def fit_nystroem(
    fit: Callable[..., Model],
    kernel: Kernel,
    X: Table,
    *y: Vector,
    landmarks: int = 256,
    seed: int = 0,
    **arguments: object,
) -> Model:
    """Fit among the models whose support vectors are a few rows, drawn at random.

    Args:
        fit: The fit to approximate, such as `fit_svc`.
        kernel: A positive semidefinite kernel, and not `Precomputed()`.
        X: Dense or sparse rows.
        *y: The labels or targets, unless `fit` takes none.
        landmarks: How many rows to draw, up to 4,096.
        seed: Chooses those rows.
        **arguments: Those of `fit`. Several classes are fitted one against the rest.

    Returns:
        A `Model` whose `info` describes the restricted problem, not the exact one.
    """
    if not isinstance(landmarks, numbers.Integral) or not 1 <= landmarks <= MAX_LANDMARKS:
        raise ValueError(f"landmarks must be from 1 to {MAX_LANDMARKS}, but is {landmarks!r}.")
    if isinstance(kernel, Precomputed):
        raise TypeError("The Nyström approximation needs rows, not a precomputed Gram matrix.")
    if fit in (fit_svc, fit_nu_svc):
        arguments.setdefault("multiclass", "ovr")
    _require_supported(fit is fit_svdd, arguments.get("multiclass"))
    compile = arguments["compile"] = compile_option(arguments.get("compile"), X)
    training = prepare("one_class", kernel, X, None, arguments.get("sample_weight"))
    kernel, X = training.kernel, training.X
    eligible = np.arange(X.shape[0]) if is_traced(training.weight) else training.weight.nonzero()[0]
    rows = np.sort(np.random.default_rng(seed).permutation(eligible)[:landmarks])
    whitening = _whitening(gram(kernel, X[rows], compile=compile))

    def expand(linear: Model) -> Model:
        _require_supported(linear.task == "svdd", linear.multiclass)  # `fit` may be a wrapper
        weights = linear.weights if is_traced(linear) else linear.exact_weights
        return linear.replace(
            kernel=kernel,
            support_vectors=support_vectors_of(kernel, X, rows),
            dual_coef=matmul(whitening, (linear.weights if weights is None else weights).T),
            support_rows=rows.astype(float),
            exact_weights=None,
            feature_names=training.feature_names,
        )

    try:
        return expand(
            fit(Linear(), _features(kernel, X, X[rows], whitening, compile), *y, **arguments)
        )
    except FitInterrupted as interruption:
        raise FitInterrupted(expand(interruption.model)) from None


def _require_supported(is_svdd: bool, multiclass: object) -> None:
    if is_svdd:
        raise ValueError("The Nyström approximation changes k(x, x). Use fit_one_class with it.")
    if multiclass == "ovo":
        raise ValueError("The Nyström approximation supports only multiclass='ovr'.")


def _whitening(K: Array) -> Array:
    """W with Wᵀ K W = I, but for a ridge that lets landmarks coincide."""
    xp = namespace(K)
    # Well above the rounding error of a Cholesky factor, and far below the eigenvalues that matter.
    ridge = xp.finfo(K.dtype).eps ** 0.7 * xp.trace(K)
    try:
        return xp.linalg.inv(xp.linalg.cholesky(K + ridge * xp.eye(len(K)))).T
    except np.linalg.LinAlgError:
        raise ValueError(
            "The Nyström approximation needs a positive semidefinite kernel."
        ) from None


def _features(
    kernel: Kernel, X: Matrix, Z: Matrix, whitening: Array, compile: bool | None
) -> Array:
    """Rows whose inner products approximate the kernel. Concrete ones are stored in float32."""
    if is_traced(X, whitening):
        return matmul(gram(kernel, X, Z), whitening)
    refuse_if_too_large(X.shape[0], len(whitening), "Use fewer landmarks.")
    features = np.empty((X.shape[0], len(whitening)), np.float32)
    batch = _BATCH_ENTRIES // len(whitening)
    for start in range(0, len(features), batch):
        features[start : start + batch] = (
            gram(kernel, X[start : start + batch], Z, compile=compile) @ whitening
        )
    return features
