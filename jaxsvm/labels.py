"""Class labels of any kind, and their indices."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxsvm.arrays import is_traced
from jaxsvm.validation import Checks, as_vector

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Labels:
    """Sorted class labels in hashable form. The type keeps (0, 1) apart from (False, True)."""

    values: tuple
    dtype: str

    @classmethod
    def of(cls, classes: Any) -> Self:
        classes = np.asarray(classes)
        return cls(tuple(classes.tolist()), classes.dtype.str)

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, self.dtype)


def encode(y: Any, rows: int, n_classes: int | None, checks: Checks) -> tuple[Any, Labels | None]:
    """Each row's class index, and the classes. Two traced classes have no known labels."""
    if not is_traced(y):
        y = as_vector(np.asarray(y), "y", rows)
        present = np.isfinite(y) if y.dtype.kind == "f" else True
        if y.dtype.kind == "O":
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
        y = y.astype(float)
        checks.require((y == y.max()) | (y == y.min()), "y", "must have two classes")
        return (y > 0).astype(np.int32), None

    try:
        classes, index = np.unique(y, return_inverse=True)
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


def _is_present(label: Any) -> bool:
    same = label == label  # false for NaN, and not a truth value at all for pandas.NA
    return label is not None and isinstance(same, bool | np.bool_) and bool(same)
