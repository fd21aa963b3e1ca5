"""A fitted SVM of any kind."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.failures import shield, spoil
from jaxsvm.backend.precision import standard_promotion
from jaxsvm.backend.pytree import PyTree, brief, static
from jaxsvm.backend.types import Array, Scalar, Tree
from jaxsvm.extras import require
from jaxsvm.kernels import Kernel, Linear, Precomputed
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.split_rows import SplitRows
from jaxsvm.labels import Labels
from jaxsvm.model.voting import sum_sides
from jaxsvm.sparse import Rows, SparseRows, rmatvec
from jaxsvm.status import FitInfo, is_concrete
from jaxsvm.validation import Checks, Matrix, Table, Vector, as_rows, is_scipy

CLASSIFIERS = ("svc", "nu_svc")
REGRESSORS = ("svr", "nu_svr", "quantile")
DETECTORS = ("one_class", "svdd")  # of outliers
TASKS = (*CLASSIFIERS, *REGRESSORS, *DETECTORS)

# None, for a part that only some kinds of model lack. As in typeshed, type checkers then allow
# `model.info.converged` without a test for None.
MaybeNone: TypeAlias = Any
# A sum can be wrong by this many rounding errors of its terms' magnitudes, with room to spare.
_ROUNDING_ERRORS = 64


class Model(PyTree):
    """score(x) = Σ dual_coef[i] kernel(x, support_vectors[i]) + intercept.

    For the task "svdd", the score also subtracts kernel(x, x).

    With k > 2 classes, `intercept` has one entry for each binary problem. One-vs-rest has a column
    of `dual_coef` for each. One-vs-one has LIBSVM's k - 1 columns: those of a vector of class c
    face the other classes in order, and a positive score favours the first class of a pair.

    Every dense leaf is a float, indices too, so that `jax.grad` and optax accept a whole model.
    """

    kernel: Kernel
    support_vectors: Matrix  # an array, or `SparseRows` if the training rows stayed sparse
    dual_coef: Array
    intercept: Array
    info: FitInfo | MaybeNone = None  # None if no fit made the model
    support_rows: Array | MaybeNone = None  # each support vector's place in the training data
    support_class: Array | MaybeNone = None  # one-vs-one only: each support vector's class index
    exact_weights: Array | None = None  # see `weights`
    # (a, b), stacked: the probability is sigmoid(a * score + b).
    calibration: Array | None = None
    shift: Array | None = None  # rows become (x - shift) / scale before they meet the kernel
    scale: Array | None = None
    traced_labels: Array | None = None  # the two labels, if the fit could not see their values
    # What a float32 transform has rounded off the support vectors.
    support_remainders: Array | None = None
    task: str = static(default="svc")
    labels: Labels | None = static(default=None)
    n_training_rows: int | None = static(default=None)  # precomputed kernels only
    feature_names: tuple[str, ...] | None = static(default=None)
    layout: Any = static(default=None)  # the training file's `Layout`, from a later layer

    @classmethod
    def from_dual(
        cls, kernel: Kernel, X: Table, dual_coef: Vector, intercept: Scalar, task: str = "svc"
    ) -> Self:
        """Make a model from any solver's solution of the dual problem.

        Args:
            kernel: The kernel of that problem.
            X: Its training rows, or their Gram matrix if the kernel is `Precomputed()`.
            dual_coef: A signed coefficient for each row, such as y * alpha.
            intercept: The constant in the score.
            task: "svc", "nu_svc", "svr", "nu_svr", "quantile", "one_class" or "svdd".

        Returns:
            A model without `info`. A classifier's labels are ±1.
        """
        if task not in TASKS:
            raise ValueError(f"task must be one of {TASKS}, but is {task!r}.")
        if task == "svdd" and isinstance(kernel, Precomputed):
            raise TypeError("SVDD needs k(x, x) of each new row, which Precomputed() cannot give.")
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

    @classmethod
    def from_weights(cls, weights: Table, intercept: Vector) -> Self:
        """Make a linear model from its hyperplanes, whose normals become its support vectors.

        Args:
            weights: A number for each feature, which makes a regression. Three or more rows of them
                make a one-vs-rest classifier, whose labels count from 0.
            intercept: The constant in each score.

        Returns:
            A model without `info`.
        """
        normals = np.atleast_2d(weights.toarray() if is_scipy(weights) else weights).astype(float)
        constants = np.zeros(len(normals)) + intercept
        if len(normals) == 1:
            return cls(Linear(), normals, np.ones(1), constants[0], task="svr")
        if len(normals) == 2:
            raise ValueError(
                "Two classes have one row of weights: subtract the first from the second."
            )
        labels = Labels.of(np.arange(len(normals)))
        return cls(Linear(), normals, np.eye(len(normals)), constants, labels=labels)

    @staticmethod
    def from_sklearn(estimator: object, *, probability: bool = False) -> "Model":
        """Make a model with the scores of a fitted `sklearn.svm` estimator.

        Args:
            estimator: A fitted SVC, NuSVC, SVR, NuSVR, OneClassSVM, LinearSVC or LinearSVR. If its
                kernel is a function, the model scores the matrix that the function gives between
                new rows and the training rows.
            probability: Whether to take its probabilities too. `predict` then gives the most
                probable class, which near the boundary can differ from the estimator's.

        Returns:
            A model without `info`. An estimator of `jaxsvm.sklearn` gives its own `model_`.
        """
        require("sklearn", "sklearn")
        from jaxsvm.model.from_sklearn import convert

        return convert(estimator, probability)

    @property
    def support(self) -> Array:
        """The training rows that the model keeps: all of them after a fit under a transform."""
        if self.support_rows is None:
            raise AttributeError("This model does not record which training rows it came from.")
        return self.support_rows.astype(int)

    @property
    def classes(self) -> Array | MaybeNone:
        """The sorted labels of a classifier, or None."""
        return self.traced_labels if self.labels is None else self.labels.array

    @property
    def n_features(self) -> int:
        """The width of the rows that the model scores."""
        return self.n_training_rows or self.support_vectors.shape[-1]

    @property
    def multiclass(self) -> str | None:
        """With more than two classes, "ovo" or "ovr". Otherwise None."""
        if self.labels is None or len(self.labels.values) == 2:
            return None
        return "ovr" if self.support_class is None else "ovo"

    @property
    @standard_promotion
    def problem_coef(self) -> Array:
        """`dual_coef` with one column for each binary problem, whatever the layout."""
        if self.multiclass != "ovo":
            return self.dual_coef
        first, second = np.triu_indices(len(self.classes), 1)
        own = self.support_class[:, None]
        as_first = self.dual_coef[:, second - 1] * (own == first[None])
        return as_first + self.dual_coef[:, first] * (own == second[None])

    @property
    @standard_promotion
    def weights(self) -> Array:
        """The normal of the hyperplane, or one row for each binary problem. Linear kernel only."""
        if not is_linear(self.kernel):
            name = type(self.kernel).__name__
            raise AttributeError(f"Only a Linear kernel has weights, and this model's is {name}.")
        if is_traced(self.intercept):
            return by_problem(lambda model: normals(model).T, self).T
        return normals(self)

    @functools.cached_property
    def prepared(self) -> dict[Hashable, Tree]:
        """What scoring has worked out from a concrete model, kept for its next call."""
        return {}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "prepared"}

    def __repr__(self) -> str:
        parts = [self.task, repr(self.kernel), *_sizes(self)]
        if self.labels is not None:
            scheme = f" ({self.multiclass})" if self.multiclass else ""
            parts.append(f"{len(self.labels.values)} classes{scheme}")
        if self.calibration is not None:
            parts.append("probabilities")
        if is_traced(self):
            parts.append("traced")
        elif is_concrete(self.info):
            parts.append(self.info.status.name)
        return f"Model({', '.join(parts)})"


def _sizes(model: Model) -> list[str]:
    """For a repr. `vmap` puts batch axes first, and `jax.tree.map` can put anything in a leaf."""
    shape, axes = getattr(model.dual_coef, "shape", ()), 2 if model.multiclass else 1
    if len(shape) < axes:
        return [f"dual_coef={brief(model.dual_coef)}"]
    vectors = model.support_vectors
    widths = [vectors.width] if isinstance(vectors, SparseRows) else getattr(vectors, "shape", ())
    sizes = [f"batch of {'×'.join(map(str, shape[:-axes]))}"] if len(shape) > axes else []
    sizes.append(_counted(shape[-axes], "support vector"))
    return sizes + [_counted(model.n_training_rows or width, "feature") for width in widths[-1:]]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def in_numpy(model: Model) -> Model:
    """The model with NumPy leaves and whole support vectors, if it came out of a transform."""
    model = jax.tree.map(np.asarray, model)
    if model.support_remainders is None:
        return model
    vectors = SplitRows(model.support_vectors, model.support_remainders).astype(float)
    return model.replace(support_vectors=vectors, support_remainders=None)


def by_problem(function: Callable[..., Array], model: Model, *rows: Tree) -> Array:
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


def support_vectors_of(kernel: Kernel, X: Matrix, rows: np.ndarray) -> Rows:
    """Rows of X in the form that a model keeps."""
    if isinstance(kernel, Precomputed):
        return rows.astype(float)[:, None]
    if is_scipy(X):
        return SparseRows.from_scipy(X[rows])
    return X if is_traced(X) and len(rows) == len(X) else X[rows]


def normals(model: Model) -> Array:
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
    sizes = combine(model, _absolute(X), _absolute(coef))
    correction = model.exact_weights - summed
    agree = abs(correction) <= _ROUNDING_ERRORS * xp.finfo(coef.dtype).eps * sizes
    if xp is np:
        return np.where(agree, model.exact_weights, summed)
    value = lax.stop_gradient(jnp.where(agree, model.exact_weights, summed))
    return value + (summed - lax.stop_gradient(summed))


def combine(model: Model, rows: Matrix, coef: Array) -> Array:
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


def _weighted_rows(X: Matrix, coef: Array) -> Array:
    """coef.T @ X."""
    if not is_traced(X, coef):
        return ((X if is_scipy(X) else np.asarray(X, float)).T @ np.asarray(coef)).T
    if isinstance(X, SparseRows):
        return rmatvec(X, coef) if coef.ndim == 1 else lax.map(lambda c: rmatvec(X, c), coef.T)
    return jnp.matmul(coef.T, X, precision=lax.Precision.HIGHEST)


def _absolute(X: Matrix) -> Matrix:
    if isinstance(X, SparseRows):
        return dataclasses.replace(X, values=_absolute(X.values))
    return abs(X)
