"""A fitted SVM of any kind."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.failures import shield, spoil
from jaxsvm.backend.pytree import PyTree, static
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.split_rows import SplitRows
from jaxsvm.labels import Labels
from jaxsvm.model.voting import sum_sides
from jaxsvm.sparse import SparseRows, rmatvec
from jaxsvm.status import FitInfo
from jaxsvm.validation import Checks, as_rows, is_scipy

CLASSIFIERS = ("svc", "nu_svc")
REGRESSORS = ("svr", "nu_svr")
TASKS = (*CLASSIFIERS, *REGRESSORS, "one_class")


class Model(PyTree):
    """score(x) = Σ dual_coef[i] kernel(x, support_vectors[i]) + intercept.

    With k > 2 classes, `intercept` has one entry for each binary problem. One-vs-rest has a column
    of `dual_coef` for each. One-vs-one has LIBSVM's k - 1 columns: those of a vector of class c
    face the other classes in order, and a positive score favours the first class of a pair.

    Every dense leaf is a float, indices too, so that `jax.grad` and optax accept a whole model.
    """

    kernel: Kernel
    support_vectors: Any
    dual_coef: Any
    intercept: Any
    info: FitInfo | None = None
    support_rows: Any = None  # each support vector's place in the training data
    support_class: Any = None  # one-vs-one only: each support vector's class index
    exact_weights: Any = None  # see `weights`
    calibration: Any = None  # (a, b), stacked: the probability is sigmoid(a * score + b)
    shift: Any = None  # rows become (x - shift) / scale before they meet the kernel
    scale: Any = None
    traced_labels: Any = None  # the two labels, if the fit could not see their values
    support_remainders: Any = None  # what a float32 transform has rounded off the support vectors
    task: str = static("svc")
    labels: Labels | None = static(None)
    n_training_rows: int | None = static(None)  # precomputed kernels only
    feature_names: tuple[str, ...] | None = static(None)
    layout: Any = static(None)  # of the data file that it was trained on

    @classmethod
    def from_dual(
        cls, kernel: Kernel, X: Any, dual_coef: Any, intercept: Any, task: str = "svc"
    ) -> Self:
        """A model from any solver's signed coefficients, such as y * alpha. Its labels are ±1."""
        if task not in TASKS:
            raise ValueError(f"task must be one of {TASKS}, but is {task!r}.")
        checks, X = Checks(), as_rows(X)
        checks.finite_rows(X)
        check_parameters(kernel, X.shape[1], checks)
        dual_coef = checks.vector(dual_coef, "dual_coef", X.shape[0])
        intercept = checks.vector(namespace(intercept).reshape(intercept, -1), "intercept", 1)[0]
        rows = np.arange(X.shape[0]) if is_traced(dual_coef) else np.flatnonzero(dual_coef)
        return cls(
            kernel,
            support_vectors_of(kernel, X, rows),
            dual_coef[rows],
            intercept,
            support_rows=rows.astype(float),
            task=task,
            labels=Labels.of([-1, 1]) if task in CLASSIFIERS else None,
            n_training_rows=X.shape[0] if isinstance(kernel, Precomputed) else None,
        )

    @property
    def support(self) -> Any:
        """The training rows that the model keeps: all of them after a fit under a transform."""
        if self.support_rows is None:
            raise AttributeError("This model does not record which training rows it came from.")
        return self.support_rows.astype(int)

    @property
    def classes(self) -> Any:
        """The sorted labels of a classifier, or None."""
        return self.traced_labels if self.labels is None else self.labels.array

    @property
    def n_features(self) -> int:
        return self.n_training_rows or self.support_vectors.shape[-1]

    @property
    def multiclass(self) -> str | None:
        """ "ovo" or "ovr" if there are more than two classes."""
        if self.labels is None or len(self.labels.values) == 2:
            return None
        return "ovr" if self.support_class is None else "ovo"

    @property
    def problem_coef(self) -> Any:
        """`dual_coef` with one column for each binary problem, whatever the layout."""
        if self.multiclass != "ovo":
            return self.dual_coef
        first, second = np.triu_indices(len(self.classes), 1)
        own = self.support_class[:, None]
        return self.dual_coef[:, second - 1] * (own == first[None]) + self.dual_coef[:, first] * (
            own == second[None]
        )

    @property
    def weights(self) -> Any:
        """The normal of the hyperplane, or one row for each binary problem. Linear kernel only."""
        if not is_linear(self.kernel):
            name = type(self.kernel).__name__
            raise AttributeError(f"Only a Linear kernel has weights, and this model's is {name}.")
        if is_traced(self.intercept):
            return by_problem(lambda model: normals(model).T, self).T
        return normals(self)

    @functools.cached_property
    def prepared(self) -> dict[Hashable, Any]:
        """What scoring has worked out from a concrete model, kept for its next call."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prepared"}


def in_numpy(model: Model) -> Model:
    """The model with NumPy leaves and whole support vectors, if it came out of a transform."""
    model = jax.tree.map(np.asarray, model)
    if model.support_remainders is None:
        return model
    vectors = SplitRows(model.support_vectors, model.support_remainders).astype(float)
    return model.replace(support_vectors=vectors, support_remainders=None)


def by_problem(function: Callable[..., Array], model: Model, *rows: Any) -> Array:
    """`function(model, *rows)`, whose last axis has the binary problems. Failed ones are NaN."""
    failed = jnp.isnan(model.intercept)
    solution = model.dual_coef, model.intercept, model.exact_weights
    coef, intercept, weights = jax.tree.map(
        lambda part: jnp.where(failed.any() & jnp.isnan(part), 0, part), solution
    )
    geometry = model.kernel, model.support_vectors, rows
    kernel, vectors, rows = shield(geometry, failed.all())
    sound = model.replace(
        kernel=kernel,
        support_vectors=vectors,
        dual_coef=coef,
        intercept=intercept,
        exact_weights=weights,
    )
    result = function(sound, *rows)
    return spoil(result, (geometry, solution), jnp.broadcast_to(failed, result.shape))


def support_vectors_of(kernel: Kernel, X: Any, rows: np.ndarray) -> Any:
    """Rows of X in the form that a model keeps."""
    if isinstance(kernel, Precomputed):
        return rows.astype(float)[:, None]
    if is_scipy(X):
        return SparseRows.from_scipy(X[rows])
    return X if is_traced(X) and len(rows) == len(X) else X[rows]


def normals(model: Model) -> Any:
    """A linear model's weights.

    Σ dual_coef x can cancel badly, so the solver's own sum stands in for it, as long as the two
    agree to within rounding: a model whose coefficients were changed still scores right.
    """
    X, coef = model.support_vectors, model.dual_coef
    X = X.to_scipy() if isinstance(X, SparseRows) and not is_traced(X, coef) else X
    summed = combine(model, X, coef)
    if model.exact_weights is None:
        return summed
    xp = namespace(summed, model.exact_weights)
    sizes = combine(model, _absolute(X), abs(coef))
    correction = model.exact_weights - summed
    agree = abs(correction) <= 64 * xp.finfo(coef.dtype).eps * sizes
    if xp is np:
        return np.where(agree, model.exact_weights, summed)
    value = lax.stop_gradient(jnp.where(agree, model.exact_weights, summed))
    return value + (summed - lax.stop_gradient(summed))


def combine(model: Model, rows: Any, coef: Any) -> Any:
    """For each binary problem, Σ coef × row, given a row for each of the model's support vectors.

    `coef` is laid out like `dual_coef`. A column for each pair of classes would be mostly zeros.
    """
    if model.multiclass != "ovo":
        return _weighted_rows(rows, coef)
    own, classes = model.support_class, np.arange(len(model.classes))
    if is_traced(rows, coef):
        sums = lax.map(
            lambda c: _weighted_rows(rows, jnp.where(own[:, None] == c, coef, 0)), classes
        )
    else:
        members = (np.flatnonzero(np.asarray(own) == c) for c in classes)
        sums = np.stack([_weighted_rows(rows[index], np.asarray(coef)[index]) for index in members])
    return sum_sides(sums.transpose(2, 0, 1)).T


def _weighted_rows(X: Any, coef: Any) -> Any:
    """coef.T @ X."""
    if not is_traced(X, coef):
        return ((X if is_scipy(X) else np.asarray(X, float)).T @ np.asarray(coef)).T
    if isinstance(X, SparseRows):
        return rmatvec(X, coef) if coef.ndim == 1 else lax.map(lambda c: rmatvec(X, c), coef.T)
    return jnp.matmul(coef.T, X, precision=lax.Precision.HIGHEST)


def _absolute(X: Any) -> Any:
    return dataclasses.replace(X, values=abs(X.values)) if isinstance(X, SparseRows) else abs(X)
