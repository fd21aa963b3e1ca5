"""Checks of the caller's input. Each error names the argument and, where there is one, the row.

Values that belong to a JAX transform cannot raise. For those, `Checks` gathers a flag instead.
"""

import numbers
import sys
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.row_blocks import squared_row_lengths
from jaxsvm.backend.types import Array, Condition, Scalar
from jaxsvm.sparse import SparseRows

DENSE_ENTRIES = 1 << 20  # a sparse matrix of this size is quicker made dense, however empty

# Rows as a user gives them: an array, nested lists, a data frame or a sparse matrix. Those
# libraries share no type, and most of them are optional.
Table: TypeAlias = Any
# The same once checked: an array of floats or a SciPy CSR array, which has no type hints.
Matrix: TypeAlias = Any
# A value for each row: an array, a list or a series.
Vector: TypeAlias = Any


class Checks:
    """Raises for concrete values, and keeps in `valid` whether the traced ones pass."""

    def __init__(self) -> None:
        self.valid: Array | bool = True

    def require(self, holds: Condition, name: str, rule: str, values: Vector = None) -> None:
        """`holds` is one truth value, or one for each row of `values`."""
        if is_traced(holds):
            self.valid = self.valid & jnp.all(holds)
        elif holds is not True and not np.all(holds):
            found = "" if values is None else f", but is {values}"
            if np.ndim(holds):
                row = int(np.argmin(holds))
                found = f", but {name}[{row}] is {values[row]}"
            raise ValueError(f"{name} {rule}{found}.")

    @overload
    def number(
        self, value: float, name: str, *, zero: bool = ..., most: float | None = ...
    ) -> float: ...
    @overload
    def number(
        self, value: Array, name: str, *, zero: bool = ..., most: float | None = ...
    ) -> Scalar: ...
    def number(
        self, value: Scalar, name: str, *, zero: bool = False, most: float | None = None
    ) -> Scalar:
        """One positive number, or 0 too if `zero`. It is finite unless `most` is infinite."""
        if not is_traced(value):
            if (
                isinstance(value, str)
                or np.ndim(value)
                or np.asarray(value).dtype.kind not in "fiub"
            ):
                raise ValueError(f"{name} must be one number, but is {value!r}.")
            value = float(value)
        elif shape := np.shape(value):
            raise ValueError(f"{name} must be one number, but has shape {shape}: use vmap.")
        sign = "must not be negative" if zero else "must be positive"
        self.require(value >= 0 if zero else value > 0, name, sign, value)
        limit = "must be finite" if most is None else f"must be at most {most:g}"
        self.require(value < np.inf if most is None else value <= most, name, limit, value)
        return value

    def vector(self, values: Vector, name: str, rows: int) -> Array:
        """One finite number for each row."""
        values = as_vector(_as_floats(values, name), name, rows)
        values = values if is_traced(values) else values.astype(float)
        self.require(namespace(values).isfinite(values), name, "must be finite", values)
        return values

    def weights(self, values: Vector | None, rows: int) -> Array:
        if values is None:
            return np.ones(rows)
        if isinstance(values, numbers.Real):
            values = np.full(rows, values)
        values = self.vector(values, "sample_weight", rows)
        self.require(values >= 0, "sample_weight", "must not be negative", values)
        self.require(values.sum() > 0, "sample_weight", "must not be zero for every row")
        return values

    def finite_rows(self, X: Matrix, name: str = "X") -> np.ndarray | None:
        """Each row's squared length, which costs one pass and shows any NaN or infinity."""
        if is_traced(X):
            values = X.values if isinstance(X, SparseRows) else X
            self.require(jnp.isfinite(values).all(), name, "must be finite")
            return None
        squares = squared_row_lengths(X) if is_scipy(X) else np.einsum("ij,ij->i", X, X)
        if squares.max(initial=0) < np.inf:
            return squares
        for row in np.flatnonzero(~np.isfinite(squares)):
            values = X[[row]].toarray()[0] if is_scipy(X) else X[row]
            for column in np.flatnonzero(~np.isfinite(values)):
                what = "NaN" if np.isnan(values[column]) else "infinity"
                raise ValueError(f"{name} contains {what} in row {row}, column {column}.")
        return squares


def is_scipy(X: Table) -> bool:
    """Whether X is a SciPy sparse matrix, without the cost of importing SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(X)


def mean_row_length(X: Matrix) -> float:
    """The entries that are stored for each row. Traced sparse rows count their padding."""
    if isinstance(X, SparseRows):
        return X.values.size / max(len(X), 1)
    return X.nnz / max(X.shape[0], 1) if is_scipy(X) else X.shape[1]


def column_names(X: Table) -> tuple | None:
    """Those of a pandas, polars or Arrow table, or of one row of a pandas one."""
    for attribute in ("column_names", "columns"):  # Arrow's `columns` are the data
        if hasattr(type(X), attribute):
            return tuple(getattr(X, attribute))
    return tuple(X.index) if hasattr(X, "iloc") else None


def feature_names(X: Table) -> tuple[str, ...] | None:
    """The column names, unless they only number the columns."""
    names = column_names(X)
    return names if names and all(isinstance(name, str) for name in names) else None


def check_same_columns(names: tuple | None, fitted: tuple | None) -> None:
    """Refuse names other than those of the fit, if both are known."""
    if names and fitted and names != fitted:
        raise ValueError(
            f"X has the columns {list(names)}, not {list(fitted)}. "
            "They must be in the same order as in the fit."
        )


def as_rows(X: Table, name: str = "X", point_allowed: bool = False) -> Matrix:
    """A NumPy or traced matrix of floats, a SciPy CSR array, or traced sparse rows."""
    if isinstance(X, SparseRows):
        return X if is_traced(X) else X.to_scipy().astype(float)
    if is_scipy(X):
        _as_floats(np.zeros(0, X.dtype), name)
        X = sys.modules["scipy.sparse"].csr_array(X, dtype=float, copy=True)
        if X.ndim == 2:
            X.sum_duplicates()
            return X
        X = X.toarray()
    X = _as_floats(X, name)
    if X.ndim != 2 and not (point_allowed and X.ndim == 1):
        hint = f" For one feature, use {name}.reshape(-1, 1)." if X.ndim == 1 else ""
        raise ValueError(f"{name} must have rows and columns, but has shape {X.shape}.{hint}")
    return X


def as_vector(values: Array, name: str, rows: int) -> Array:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.shape != (rows,):
        raise ValueError(
            f"{name} must have one value for each of the {rows} rows of X, but has shape "
            f"{values.shape}."
        )
    return values


def _as_floats(values: Table | Vector, name: str) -> Array:
    if isinstance(values, jax.core.Tracer) or (
        isinstance(values, list | tuple) and is_traced(values)
    ):
        values = jnp.asarray(values)
        return values if jnp.issubdtype(values.dtype, jnp.floating) else values.astype(float)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it has type {array.dtype}")
        return array if array.dtype == np.float32 else array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
