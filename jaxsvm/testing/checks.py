"""Checks of kernels and of models. They use nothing that the solver recorded."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.gram_matrix import diag, gram
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model, in_numpy
from jaxsvm.sparse import SparseRows
from jaxsvm.validation import Checks, Matrix, Table, Vector, as_rows, is_scipy

_TILE = 2048  # rows and columns of the Gram matrix at a time: 32 MiB
_PLAIN_CALLS = 8  # pairs evaluated outside any transform, which is slow

GramFunction = Callable[[Matrix, Matrix], Array]


def check_kernel(
    kernel: Kernel, X: Table, *, semidefinite: bool = True, rtol: float = 1e-8
) -> None:
    """Raise AssertionError unless a kernel is fit for an SVM on some rows.

    Its Gram matrix must match its values pair by pair, be the same under `jit`, and be symmetric.
    Its gradient must be finite, at x = z too.

    Args:
        kernel: The kernel to check.
        X: A few dense rows. Every pair of them is evaluated.
        semidefinite: Whether the Gram matrix must also have no negative eigenvalue.
        rtol: The error allowed, relative to the largest kernel value.
    """
    X = as_rows(X).astype(float)
    K = np.asarray(gram(kernel, X, X))  # given one set, `gram` would assume symmetry
    with jax.enable_x64(True):
        values, gradients, traced = jax.device_get(_pairwise(kernel, X))
        plain = np.array([kernel(x, z) for x, z in zip(X[:_PLAIN_CALLS], X[::-1], strict=False)])
    slack = rtol * abs(K).max()
    _expect(abs(K - values).max() <= slack, "The Gram matrix differs from kernel(x, z).")
    _expect(abs(K - traced).max() <= slack, "The Gram matrix differs under jit.")
    same = abs(K[:, ::-1].diagonal()[:_PLAIN_CALLS] - plain).max() <= slack
    _expect(
        same, "kernel(x, z) differs under jit: it may read state that is not one of its fields."
    )
    _expect(abs(K - K.T).max() <= slack, "The kernel is not symmetric.")
    if semidefinite:
        least = np.linalg.eigvalsh(K)[0]
        message = f"The kernel is not positive semidefinite: it has the eigenvalue {least:.3g}."
        _expect(least >= -slack * len(K), message)
    for i, j, _ in np.argwhere(~np.isfinite(gradients))[:1]:
        raise AssertionError(f"The kernel's gradient is not finite at rows {i} and {j}.")


@jax.jit
def _pairwise(kernel: Kernel, X: Array) -> tuple[Array, Array, Array]:
    pair = jax.value_and_grad(lambda x, z: kernel(x, z))
    return *jax.vmap(lambda x: jax.vmap(lambda z: pair(x, z))(X))(X), gram(kernel, X, X)


def check_kkt(
    model: Model, X: Table, y: Vector | None = None, *, tol: float = 1e-3, **fit: Any
) -> None:
    """Raise AssertionError unless a model's KKT violation is at most 2 * tol.

    Args:
        model: A fitted model.
        X: Its training rows.
        y: Their labels or targets. One class has none.
        tol: The tolerance of the fit.
        **fit: The other arguments of `kkt_violation`.
    """
    violation = kkt_violation(model, X, y, **fit)
    faults = "break their bounds or their sum, are NaN, or have an intercept that should be 0"
    _expect(violation < np.inf, f"The coefficients {faults}.")
    _expect(violation <= 2 * tol, f"The KKT violation is {violation:.3g}, above 2 * {tol:g}.")


def kkt_violation(
    model: Model,
    X: Table,
    y: Vector | None = None,
    *,
    C: float = 1.0,
    nu: float = 0.5,
    epsilon: float = 0.1,
    quantile: float = 0.5,
    loss: str | None = None,
    fit_intercept: bool = True,
    sample_weight: Vector | None = None,
    gram_function: GramFunction | None = None,
) -> float:
    """How far a model is from optimal on its training data, in float64 and in bounded memory.

    Args:
        model: A fitted model, without `shift` or `scale`.
        X: Its training rows.
        y: Their labels or targets. One class has none.
        C, nu, epsilon, quantile, loss, fit_intercept: Those of the fit, where its task has them.
        sample_weight: That of the fit, with any class weights multiplied in.
        gram_function: Your own `gram_function(X, Z)`, to use in place of the model's kernel.

    Returns:
        LIBSVM's violation of the most violating pair, widened to take in the intercept, for the
        worst binary problem. It is infinite if the model is not feasible.
    """
    rounding = np.finfo(model.dual_coef.dtype).eps
    model, X = in_numpy(model), as_rows(X)
    if model.shift is not None or model.scale is not None:
        raise ValueError("Give the scaled rows, and model.replace(shift=None, scale=None).")
    if not (np.isfinite(model.dual_coef).all() and np.isfinite(model.intercept).all()):
        return np.inf
    weight, worst = Checks().weights(sample_weight, X.shape[0]), 0.0
    by_weights = is_linear(model.kernel) and gram_function is None
    normals = np.atleast_2d(model.weights) if by_weights else None
    for index, (rows, target, vectors, own) in enumerate(_problems(model, y, X.shape[0])):
        coef = np.zeros(X.shape[0])
        coef[model.support[vectors]] = own
        if normals is not None:
            scores = X[rows] @ normals[index].astype(float)
        else:
            scores = _expand(model, X[rows], vectors[own != 0], own[own != 0], gram_function)
        intercept = np.ravel(model.intercept)[index]
        if intercept and own.any() and not fit_intercept:
            return np.inf
        neg_gradient = target - scores - intercept
        if model.task == "svdd":
            neg_gradient += _diagonal(model.kernel, X, gram_function)
        if is_squared := loss is not None and loss.startswith("squared"):
            neg_gradient -= coef[rows] / (2 * C * np.where(weight > 0, weight, 1)[rows])
        fit = _Fit(model.task, np.inf if is_squared else C, nu, epsilon, quantile, fit_intercept)
        violation = _violation(fit, coef[rows], target, neg_gradient, weight[rows], rounding)
        worst = max(worst, violation)
    return float(worst)


def _problems(
    model: Model, y: Vector | None, n_rows: int
) -> Iterator[tuple[slice | np.ndarray, Array, np.ndarray, Array]]:
    """Each binary problem's rows and targets, and its support vectors and their coefficients."""
    rows, vectors, coef = slice(None), np.arange(len(model.dual_coef)), model.dual_coef
    if model.task not in CLASSIFIERS:
        target = Checks().vector(y, "y", n_rows) if model.task in REGRESSORS else np.zeros(n_rows)
        yield rows, target, vectors, coef
        return
    y, classes = np.ravel(np.asarray(y)), model.classes
    if model.multiclass is None:
        yield rows, np.where(y == classes[1], 1.0, -1.0), vectors, coef
    elif model.multiclass == "ovr":
        for label, column in zip(classes, coef.T, strict=True):
            yield rows, np.where(y == label, 1.0, -1.0), vectors, column
    else:
        for i, j in itertools.combinations(range(len(classes)), 2):
            pair = np.flatnonzero((y == classes[i]) | (y == classes[j]))
            vectors = np.flatnonzero(np.isin(model.support_class, (i, j)))
            column = np.where(model.support_class[vectors] == i, j - 1, i)
            yield pair, np.where(y[pair] == classes[i], 1.0, -1.0), vectors, coef[vectors, column]


def _expand(
    model: Model, X: Matrix, vectors: np.ndarray, coef: Array, function: GramFunction | None
) -> np.ndarray:
    """Σ coef k(x, support vector) for each row, one tile of the Gram matrix at a time."""
    Z, scores = model.support_vectors[vectors], np.zeros(X.shape[0])
    if isinstance(model.kernel, Precomputed):
        function = lambda K, columns: K[:, columns[:, 0].astype(int)]  # noqa: E731
    function = function or functools.partial(gram, model.kernel)
    Z = Z.to_scipy() if isinstance(Z, SparseRows) else Z
    for i, j in itertools.product(range(0, len(scores), _TILE), range(0, len(coef), _TILE)):
        rows = X[i : i + _TILE]
        rows = rows.toarray() if is_scipy(rows) and not is_scipy(Z) else rows
        block = function(rows, Z[j : j + _TILE])
        scores[i : i + _TILE] += block @ coef[j : j + _TILE].astype(float)
    return scores


def _diagonal(kernel: Kernel, X: Matrix, function: GramFunction | None) -> Array:
    if function is None:
        return diag(kernel, X)
    tiles = (X[i : i + _TILE] for i in range(0, X.shape[0], _TILE))
    return np.concatenate([np.diagonal(function(rows, rows)) for rows in tiles])


class _Fit(NamedTuple):
    task: str
    C: float
    nu: float
    epsilon: float
    quantile: float
    has_intercept: bool


def _violation(
    fit: _Fit,
    coef: np.ndarray,
    target: Array,
    neg_gradient: np.ndarray,
    weight: Array,
    rounding: float,
) -> float:
    """The violation of one binary problem. `neg_gradient` is its target less its score."""
    task, C, nu, epsilon, quantile, has_intercept = fit
    size, budget, slack = abs(coef).sum(), nu * weight.sum(), max(16 * rounding, 1e-9)
    # A nu-SVC, once divided by its margin, is the C-SVC with this C.
    C = {"nu_svc": size / (budget or 1), "one_class": 1.0, "svdd": 2 / (budget or 1)}.get(task, C)
    bound = np.where(weight > 0, C, 0) * weight
    upper = np.where(target > 0, bound, 0) if task in CLASSIFIERS else bound
    lower = -bound if task in REGRESSORS else np.where(target < 0, -bound, 0)
    if task == "quantile":
        lower, upper = (quantile - 1) * bound, quantile * bound
    total = {"one_class": budget, "svdd": 2.0}.get(task, 0.0) if has_intercept else coef.sum()
    if (
        ((coef > upper * (1 + slack)) | (coef < lower * (1 + slack))).any()
        or abs(coef.sum() - total) > slack * size
        or (task == "nu_svr" and size > C * budget * (1 + slack))
    ):
        return np.inf
    # The sets of coefficients that can rise, and that can fall.
    up, low = coef < upper * (1 - slack), coef > lower * (1 - slack)

    def violation(of_up: np.ndarray, of_low: np.ndarray) -> float:
        return of_up.max(initial=0) - of_low.min(initial=0)

    if task == "nu_svc":  # each class has its own sum, so only pairs within a class can move
        classes = target > 0, target < 0
        return max(violation(neg_gradient[up & own], neg_gradient[low & own]) for own in classes)
    if task not in ("svr", "nu_svr"):
        return violation(neg_gradient[up], neg_gradient[low])

    above = neg_gradient[up], neg_gradient[coef > 0]  # rows that press on the tube's upper edge
    below = neg_gradient[coef < 0], neg_gradient[low]
    if task == "svr":
        return violation(
            *(np.append(a - epsilon, b + epsilon) for a, b in zip(above, below, strict=True))
        )
    # nu-SVR finds its own tube, which has no width unless the coefficients use up their budget.
    edges = [0.0, above[0].max(initial=0), -below[1].min(initial=0)]
    edges += [rows.min() for rows in (above[1], -below[0]) if len(rows)]
    widths = [(a + b) / 2 for a in edges for b in edges if a + b >= 0]
    return min(
        max(violation(above[0] - w, above[1] - w), violation(below[0] + w, below[1] + w))
        for w in (widths if size >= C * budget * (1 - slack) else [0.0])
    )


def _expect(holds: bool | np.bool_, message: str) -> None:
    if not holds:  # not `assert`, which python -O removes
        raise AssertionError(message)
