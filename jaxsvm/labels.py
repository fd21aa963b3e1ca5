"""Class labels of any kind, and their indices."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsvm.backend import export
from jaxsvm.backend.engine import is_traced
from jaxsvm.backend.types import Array
from jaxsvm.validation import Checks, Vector, as_vector

MAX_CLASSES = 1000  # one-vs-one then has half a million problems


@export.record
@dataclass(frozen=True)
class Labels:
    """Sorted class labels in hashable form. The type keeps (0, 1) apart from (False, True)."""

    values: tuple
    dtype: str

    @classmethod
    def of(cls, classes: ArrayLike) -> Self:
        """The labels in an array or list, which must be sorted and distinct."""
        array = np.asarray(classes)
        return cls(tuple(array.tolist()), array.dtype.str)

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, self.dtype)


def encode(
    y: Vector, rows: int, n_classes: int | None, checks: Checks
) -> tuple[Array, Labels | None]:
    """Turn labels into class indices.

    Args:
        y: A label for each row, concrete or traced.
        rows: The number of rows.
        n_classes: The number of classes, if the caller gave it.
        checks: Gathers the checks of traced labels.

    Returns:
        Each row's class index, and the classes. Those are None for two traced classes.
    """
    if not is_traced(y):
        y = as_vector(plain_labels(np.asarray(y)), "y", rows)
        present = np.isfinite(y) if y.dtype.kind in "fmM" else True
        if y.dtype.kind == "O" and not is_text(y):
            present = np.array([_is_present(label) for label in y], bool)
        checks.require(present, "y", "must not have missing or infinite labels", y)
    else:
        y = as_vector(jnp.asarray(y), "y", rows)

    if n_classes is not None and (n_classes != 2 or not is_traced(y)):
        if not 2 <= n_classes <= MAX_CLASSES:
            raise ValueError(f"n_classes must be from 2 to {MAX_CLASSES}, but is {n_classes}.")
        if is_traced(y) or (n_classes > 2 and y.dtype.kind in "iuf"):
            in_range = (y >= 0) & (y < n_classes) & (y % 1 == 0)
            checks.require(in_range, "y", f"must hold the classes 0 to {n_classes - 1}", y)
            return y.astype(np.int32), Labels.of(np.arange(n_classes))
    if is_traced(y):
        # Three classes without n_classes must not pass for two.
        checks.require(y.astype(float).astype(y.dtype) == y, "y", "must have small labels")
        y = y.astype(float)
        checks.require((y == y.max()) | (y == y.min()), "y", "must have two classes")
        return (y > 0).astype(np.int32), None

    try:
        classes, index = _unique(y)
    except TypeError as error:
        raise ValueError(f"y must have labels of one kind, with none missing: {error}") from error
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes)} classes, and the limit is {MAX_CLASSES}. "
            "If it is a quantity, use regression."
        )
    if n_classes not in (None, len(classes)):
        raise ValueError(f"n_classes is {n_classes}, but y has {len(classes)} classes.")
    return index, Labels.of(classes)


def is_text(y: np.ndarray) -> bool:
    """Whether these are Python strings alone, as a data frame's labels often are."""
    return y.dtype.kind == "O" and set(map(type, y)) == {str}


def _unique(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes and each row's index. Sorting every string would rival a small fit."""
    if not is_text(y):
        return np.unique(y, return_inverse=True)
    places = {label: place for place, label in enumerate(sorted(set(y)))}
    return np.array([*places], object), np.fromiter(map(places.__getitem__, y), np.intp, len(y))


def plain_labels(y: Vector) -> Vector:
    """NumPy's variable-width text as Python's, which files and scikit-learn can handle."""
    return y.astype(object) if isinstance(y, np.ndarray) and y.dtype.kind == "T" else y


def traced_array(classes: Array) -> jax.Array:
    """The classes in a type that JAX allows, and that keeps whole numbers as they are."""
    if is_traced(classes):
        return jnp.asarray(classes)
    classes = np.asarray(classes)
    numbers = np.array(classes.tolist()) if classes.dtype.kind == "O" else classes
    if numbers.dtype.kind not in "biuf":
        raise TypeError(
            "Text labels cannot pass through a JAX transform: use decision_function there."
        )
    own, integer = (jax.dtypes.canonicalize_dtype(kind) for kind in (numbers.dtype, np.int64))
    for dtype in (own, integer):
        if survives(numbers, dtype):
            return jnp.asarray(numbers.astype(dtype))
    # Fractions such as 0.1 round as they would in any other JAX array, but must stay apart.
    with np.errstate(over="ignore"):
        rounded = numbers.astype(own)
    if survives(numbers[numbers % 1 == 0], own) and len(np.unique(rounded)) == len(numbers):
        return jnp.asarray(rounded)
    raise TypeError(
        f"The labels {numbers[numbers != rounded].tolist()} do not fit JAX's 32-bit types. Turn on "
        "jax_enable_x64, or use decision_function under the transform and model.classes after it."
    )


@np.errstate(over="ignore", invalid="ignore")
def survives(numbers: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` holds each number exactly. Python compares integers with floats exactly."""
    return numbers.astype(dtype).tolist() == numbers.tolist()


def unused_integer(classes: np.ndarray, dtype: np.dtype) -> np.integer:
    """The greatest integer of a type that is not one of the classes."""
    candidates = range(np.iinfo(dtype).max, 0, -1)
    return dtype.type(next(number for number in candidates if number not in classes.tolist()))


def _is_present(label: object) -> bool:
    same = label == label  # false for NaN, and not a truth value at all for pandas.NA
    return label is not None and isinstance(same, bool | np.bool_) and bool(same)
