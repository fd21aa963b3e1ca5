"""Checked training data and settings, ready for any formulation."""

import dataclasses
from dataclasses import dataclass
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxsvm import sparse
from jaxsvm.backend import devices
from jaxsvm.backend.arrays import ambient_float, bincount, by_rows
from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.failures import stand_in
from jaxsvm.backend.placement import check_mesh
from jaxsvm.backend.processes import SharedRows, joined, map_rows
from jaxsvm.backend.pytree import GAMMA_RULES
from jaxsvm.backend.sharding import replicated
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel, Precomputed
from jaxsvm.kernels.base import checked_fields
from jaxsvm.kernels.checks import as_kernel, check_parameters
from jaxsvm.kernels.closures import without_closures
from jaxsvm.kernels.gram_matrix import diag
from jaxsvm.kernels.precomputed import Augmented, Lookup
from jaxsvm.kernels.split_rows import rounded
from jaxsvm.kernels.unwrapping import has_wrapper, unwrap
from jaxsvm.labels import Labels, encode
from jaxsvm.model import CLASSIFIERS, REGRESSORS, Model
from jaxsvm.solver.plan import ANY_PLAN, Plan, Settings, Shape
from jaxsvm.validation import (
    DENSE_ENTRIES,
    Checks,
    Matrix,
    Table,
    Vector,
    as_rows,
    as_vector,
    feature_names,
    is_scipy,
    mean_row_length,
)

_DENSE_ENOUGH = 0.03  # a sparse matrix with this share of nonzero entries is quicker made dense
# How far a Gram matrix may differ from its transpose, relative to its largest entry. Float32 that
# cancels, as for rows far from the origin, loses all but two or three digits.
_ASYMMETRY, _FLOAT32_ASYMMETRY = 1e-4, 1e-2


class OptionArguments(TypedDict, total=False):
    """The keyword arguments that every fit accepts. `fit_svc` describes them."""

    memory_budget: float
    max_iter: int | None
    time_limit: float | None
    progress: bool | None
    warm_start: Model | None
    mesh: Mesh | None
    compile: bool | None
    plan: Plan | None


@dataclass(frozen=True)
class Options:
    """Settings that change how the optimum is reached, not what it is."""

    memory_budget: float = 2**30
    max_iter: int | None = None
    time_limit: float | None = None
    progress: bool | None = None
    warm_start: Model | None = None
    mesh: Mesh | None = None
    compile: bool | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        checks = Checks()
        checks.number(self.memory_budget, "memory_budget")
        for name in ("max_iter", "time_limit"):
            if getattr(self, name) is not None:
                checks.number(getattr(self, name), name, zero=True, most=np.inf)
        if not isinstance(self.warm_start, Model | None):
            raise TypeError(f"warm_start must be a Model, but is {self.warm_start!r}.")
        if not isinstance(self.plan, Plan | None):
            raise TypeError(f"plan must be a jaxsvm.Plan, but is {self.plan!r}.")

    def settings(self, rows: int, traced: bool = False) -> Settings:
        """What the plan needs to know."""
        return Settings(
            memory=float(self.memory_budget),
            max_steps=np.inf if traced else self.max_steps(rows),
            compile=self.compile,
            traced=traced,
            devices=0 if self.mesh is None else check_mesh(self.mesh).size,
            accelerator=traced and devices.platform() != "cpu",
            in_float32=traced and ambient_float() == np.float32,
            is_warm=self.warm_start is not None,
            given=self.plan or ANY_PLAN,
        )

    def max_steps(self, rows: int) -> float:
        return max(1e7, 100.0 * rows) if self.max_iter is None else 1.0 * self.max_iter


@dataclass(frozen=True)
class Training:
    """`y` holds class indices, targets or SVDD's k(x, x). `weight` includes the class weights.

    `kernel` and `X` are what the model is made of. The solver sees `plain_kernel` and `plain_X`, to
    which `Mapped` and `Columns` have been applied.
    """

    kernel: Kernel
    X: Matrix
    plain_kernel: Kernel
    plain_X: Matrix
    y: Array
    weight: Array
    labels: Labels | None
    traced_labels: Array | None
    feature_names: tuple[str, ...] | None
    checks: Checks

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def n_classes(self) -> int:
        return 2 if self.labels is None else len(self.labels.values)

    def shape(
        self, sides: int, rows: int, row_sets: int = 1, sharing: int = 1, repeats: int = 1
    ) -> Shape:
        """What the plan needs to know of some problems on these rows."""
        X, has_rows = self.plain_X, not isinstance(self.kernel, Precomputed)
        X = rounded(self.plain_kernel.X) if isinstance(self.plain_kernel, Augmented) else X
        is_sparse = has_rows and (is_scipy(X) or isinstance(X, sparse.SparseRows))
        features = mean_row_length(X) if has_rows else 1
        shape = Shape(rows, sides, features, is_sparse, row_sets, sharing, self.n_rows)
        return shape._replace(repeats=repeats, columns=X.shape[1])

    def solver_input(self) -> tuple[Kernel, sparse.Rows | SharedRows]:
        if isinstance(self.kernel, Precomputed):
            matrix = self.X.toarray() if is_scipy(self.X) else self.X
            return Lookup(matrix), np.arange(float(self.n_rows))[:, None]
        X = self.plain_X
        return self.plain_kernel, sparse.SparseRows.from_scipy(X) if is_scipy(X) else X

    def replace(self, **changes: object) -> "Training":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def prepare(
    task: str,
    kernel: Kernel,
    X: Table,
    y: Vector,
    sample_weight: Vector | None,
    class_weight: object = None,
    n_classes: int | None = None,
    mesh: Mesh | None = None,
) -> Training:
    """Check the data, encode the labels, and work out gamma if it is "scale" or "auto".

    If `mesh` spans processes, the data is this process's share.
    """
    checks, names = Checks(), feature_names(X)
    X, y, sample_weight = (
        replicated(part) if isinstance(part, jax.Array) else part
        for part in (by_rows(as_rows(X)), y, sample_weight)
    )
    if getattr(mesh, "is_multi_process", False):
        X, y, sample_weight = _with_other_processes(X, y, sample_weight)
    rows, width = X.shape
    if rows == 0 or width == 0:
        raise ValueError(f"X has no {'features' if rows else 'rows'}: its shape is {X.shape}.")
    if is_scipy(X) and (X.nnz >= _DENSE_ENOUGH * rows * width or rows * width <= DENSE_ENTRIES):
        X = X.toarray()
    squares, weight = map_rows(checks.finite_rows, X), checks.weights(sample_weight, rows)
    if is_traced(X) and any(
        value == "scale" for _, value in as_kernel(kernel).parameters() if isinstance(value, str)
    ):
        checks.require(jnp.isfinite(sparse.squared_norms(X).sum()), "X", "must have a variance")
    weight = stand_in(weight, checks.valid)

    def resolve(part: Kernel, own: Matrix) -> Kernel:
        known = squares if own is X else checks.finite_rows(own) if is_scipy(own) else None
        finite = stand_in(rounded(own), checks.valid)
        part = part.map_parts(lambda inner: _resolve_gamma(inner, finite, weight, known))
        check_parameters(part, own.shape[1], checks)
        return without_closures(part.map_parts(_plain_numbers), own.shape[1])

    kernel, plain, plain_X = unwrap(as_kernel(kernel), X, checks, resolve)
    if has_wrapper(kernel):
        check_parameters(kernel, width, checks)
        kernel = without_closures(kernel, width)
    if isinstance(kernel, Precomputed):
        _check_gram(X)

    labels = traced_labels = None
    if task in CLASSIFIERS:
        given, (y, labels) = y, encode(y, rows, n_classes, checks)
        if labels is None:
            xp = namespace(given)
            traced_labels = xp.sort(xp.ravel(given) * 1.0)[np.array([0, -1])]
        weight = _weigh_classes(y, labels, weight, class_weight, checks)
    elif task == "svdd":
        if isinstance(kernel, Precomputed):
            raise TypeError("SVDD needs k(x, x) of each new row, which Precomputed() cannot give.")
        y = map_rows(lambda rows: diag(plain, rounded(rows)), plain_X)
    else:
        y = checks.vector(y, "y", rows) if task in REGRESSORS else np.ones(rows)
    return Training(kernel, X, plain, plain_X, y, weight, labels, traced_labels, names, checks)


def _with_other_processes(
    X: Matrix, y: Vector | None, weight: Vector | None
) -> tuple[SharedRows, np.ndarray | None, np.ndarray]:
    """Every process gets all labels and weights, and keeps only its own rows of X."""
    if not isinstance(X, np.ndarray) or len(X) == 0:
        raise ValueError("With a mesh of several processes, each needs some dense, concrete rows.")
    y = None if y is None else joined(as_vector(np.asarray(y), "y", len(X)))
    # The values are checked once they are joined, so that all processes raise the same error.
    weight = np.asarray(1.0 if weight is None else weight, float)
    weight = as_vector(weight, "sample_weight", len(X)) if weight.ndim else np.full(len(X), weight)
    return SharedRows(X), y, joined(weight)


def _plain_numbers(kernel: Kernel) -> Kernel:
    """JAX would compile again for each type of number: 2, 2.0 and NumPy's."""
    names = {field.name for field in checked_fields(kernel)} - {"degree"}
    changes = {
        name: float(value)
        for name, value in vars(kernel).items()
        if name in names and isinstance(value, int | np.number)
    }
    return kernel.replace(**changes) if changes else kernel


@np.errstate(over="ignore", invalid="ignore")
def _resolve_gamma(kernel: Kernel, X: Matrix, weight: Array, squares: Array | None) -> Kernel:
    rule = getattr(kernel, "gamma", None)
    if not isinstance(rule, str):
        return kernel
    if rule not in GAMMA_RULES:
        raise ValueError(f"gamma must be a number, 'scale' or 'auto', but is {rule!r}.")
    if rule == "auto":
        return kernel.replace(gamma=1 / X.shape[1])
    spread = _variance(X, weight, squares) * X.shape[1]
    xp = namespace(spread)
    if xp is np and not np.isfinite(spread):
        raise ValueError("gamma='scale' overflowed: the variance of X is too large. Scale X.")
    spread = xp.where(xp.isfinite(spread), xp.where(spread > 0, spread, 1.0), np.nan)
    return kernel.replace(gamma=1 / spread[()])


def _variance(X: Matrix, weight: Array, squares: Array | None) -> Array:
    """The variance of all entries, in which a row of weight k counts k times."""
    share, width = weight / weight.sum() / X.shape[1], X.shape[1]
    if isinstance(X, sparse.SparseRows):
        sums, squares = sparse.matvec(X, jnp.ones(width, X.dtype)), sparse.squared_norms(X)
    else:
        sums = map_rows(lambda X: X.sum(1), X)
    mean = (share * sums).sum()
    if squares is not None:
        variance = (share * squares).sum() - mean**2
        is_sparse = isinstance(X, sparse.SparseRows) or is_scipy(X)
        if is_sparse or (not is_traced(variance) and 1e-2 * mean**2 < variance < np.inf):
            return variance
    # Equal entries must give exactly 0, whatever the rows of no weight hold.
    xp = namespace(X, weight)

    def moments(X: Array) -> Array:
        spread = X.astype(float) - X[:, :1]
        return xp.stack([X[:, 0], spread.mean(1), spread.var(1)], axis=1)

    first, rest, within = xp.where(weight[:, None] > 0, map_rows(moments, X), 0).T
    means = xp.where(weight > 0, first - first[weight.argmax()] + rest, 0)
    return width * (share * (within + (means - width * (share * means).sum()) ** 2)).sum()


def _check_gram(K: Matrix) -> None:
    if K.shape[0] != K.shape[1]:
        raise ValueError(
            f"A precomputed matrix must be a square matrix, but X has shape {K.shape}."
        )
    if is_traced(K):
        return
    rows = np.unique(np.linspace(0, K.shape[0] - 1, 64).astype(int))
    sample, mirror = (part.toarray() if is_scipy(K) else part for part in (K[rows], K[:, rows].T))
    with np.errstate(over="ignore"):
        limit = _FLOAT32_ASYMMETRY if (sample == sample.astype(np.float32)).all() else _ASYMMETRY
    i, j = np.unravel_index(abs(sample - mirror).argmax(), sample.shape)
    if (gap := abs(sample[i, j] - mirror[i, j])) > limit * abs(sample).max():
        raise ValueError(
            f"A precomputed matrix must be symmetric, but X[{rows[i]}, {j}] and X[{j}, {rows[i]}] "
            f"differ by {gap:.3g}, where entries reach {abs(sample).max():.3g}. Pass the kernel "
            "between the training rows and themselves. If the difference is only rounding error, "
            "compute the matrix in float64, or pass (X + X.T) / 2."
        )


def _weigh_classes(
    y: Array, labels: Labels | None, weight: Array, class_weight: object, checks: Checks
) -> Array:
    xp = namespace(y, weight, class_weight)
    classes = (-1, 1) if labels is None else labels.values
    if isinstance(class_weight, dict):
        if labels is None:
            class_weight = {-1 if label == 0 else label: v for label, v in class_weight.items()}
        if unknown := [label for label in class_weight if label not in classes]:
            raise ValueError(f"class_weight names {unknown}, but the classes are {list(classes)}.")
        given = (class_weight.get(label, 1.0) for label in classes)
        factors = [checks.number(value, "class_weight", zero=True) for value in given]
        weight = weight * xp.asarray(stand_in(factors, checks.valid))[y]
    elif isinstance(class_weight, str) and class_weight == "balanced":
        totals = bincount(y, weight, len(classes))
        weight = weight * (totals.sum() / (totals > 0).sum() / xp.where(totals > 0, totals, 1))[y]
    elif class_weight is not None:
        raise ValueError(f"class_weight must be a dict or 'balanced', but is {class_weight!r}.")
    present = (bincount(y, weight, len(classes)) > 0).sum()
    rule = "has only one class" + " with positive weight" * (len(classes) > 1)
    checks.require(present >= 2, "y", f"{rule}, and a classifier needs two or more")
    return weight
