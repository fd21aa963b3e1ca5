"""Checks of a kernel and its parameters."""

import dataclasses
import numbers

import numpy as np

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.kernels.base import Kernel, as_number, built_in_type, checked_fields, require_number
from jaxsvm.kernels.inner_product import Sigmoid
from jaxsvm.kernels.precomputed import Precomputed
from jaxsvm.kernels.wrappers import Columns, column_indices, is_mapped
from jaxsvm.validation import Checks


def as_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be a kernel such as jaxsvm.kernels.RBF(gamma=0.5), but is {kernel!r}. "
            "Wrap a function of two points in jaxsvm.kernels.Custom."
        )
    return kernel


def check_parameters(kernel: Kernel, n_features: int | None, checks: Checks) -> None:
    """Check the shape and the range of each built-in parameter, in the kernel and its parts.

    A user's code may map the rows to any width, so inside it `n_features` is None.
    """
    n_features = n_features if built_in_type(as_kernel(kernel)) else None
    if isinstance(kernel, Columns) and n_features:
        n_features = len(column_indices(kernel, n_features))
    for field in dataclasses.fields(kernel) if built_in_type(kernel) or is_mapped(kernel) else ():
        if field.type is Kernel:
            as_kernel(getattr(kernel, field.name))
    for part in kernel.parts().values():
        if isinstance(part, Precomputed):
            raise TypeError(
                "Precomputed() cannot be added or multiplied, or wrapped: do that to the matrix."
            )
        check_parameters(part, n_features, checks)
    for field in checked_fields(kernel):
        name, value = field.name, getattr(kernel, field.name)
        per_feature = field.metadata.get("per_feature")
        require_number(name, value)
        if name == "degree" and not isinstance(value, numbers.Integral):
            raise ValueError(f"degree must be a whole number, but is {value!r}.")
        width = n_features or np.size(value)
        if np.shape(value) not in ((), (width,) if per_feature else ()):
            each = f", or one for each of the {width} features" if per_feature else ""
            raise ValueError(f"{name} must be one number{each}, not shape {np.shape(value)}.")
        value = as_number(value) if is_traced(value) else np.asarray(value, float)
        checks.require(namespace(value).isfinite(value), name, "must be finite", value)
        if field.metadata["sign"] == "positive":
            checks.require(value > 0, name, "must be positive", value)
        elif field.metadata["sign"] == "not negative":
            checks.require(value >= 0, name, "must not be negative", value)


def is_indefinite(kernel: Kernel) -> bool:
    """Whether the kernel is known to allow local optima, so that a fit depends on its start."""
    negative = any(np.any(as_number(value) < 0) for _, value in kernel.parameters())
    return (
        negative or isinstance(kernel, Sigmoid) or any(map(is_indefinite, kernel.parts().values()))
    )
