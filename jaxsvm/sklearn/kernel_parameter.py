"""The estimators' `kernel` parameter: a name, one of our kernels, or a function of two matrices."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeGuard

from jaxsvm.backend.types import Tree
from jaxsvm.kernels import RBF, Kernel, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.kernels.base import Parameter
from jaxsvm.validation import Matrix, Table, as_rows

MatrixFunction: TypeAlias = Callable[[Table, Table], Table]
KernelParameter: TypeAlias = str | Kernel | MatrixFunction


class HasKernel(Protocol):
    """The parameters of an estimator that describe its kernel."""

    kernel: KernelParameter
    degree: int
    gamma: Parameter
    coef0: float


_NAMED: dict[str, Callable[[HasKernel], Kernel]] = {
    "linear": lambda _: Linear(),
    "poly": lambda svm: Polynomial(svm.degree, svm.gamma, svm.coef0),
    "rbf": lambda svm: RBF(svm.gamma),
    "sigmoid": lambda svm: Sigmoid(svm.gamma, svm.coef0),
    "precomputed": lambda _: Precomputed(),
}


def kernel_of(estimator: HasKernel) -> Kernel:
    """The kernel that an estimator's parameters describe."""
    kernel = estimator.kernel
    if isinstance(kernel, Kernel):
        return kernel
    if is_matrix_function(kernel):
        return Precomputed()
    if isinstance(kernel, str) and kernel in _NAMED:
        return _NAMED[kernel](estimator)
    raise ValueError(
        f"kernel must be one of {list(_NAMED)}, a kernel such as jaxsvm.kernels.RBF(gamma=0.5), "
        f"or a function of two matrices, but is {kernel!r}."
    )


def is_matrix_function(kernel: object) -> TypeGuard[MatrixFunction]:
    return callable(kernel) and not isinstance(kernel, Kernel | type)


def is_precomputed(kernel: object) -> bool:
    return kernel == "precomputed" if isinstance(kernel, str) else isinstance(kernel, Precomputed)


def count_rows(X: Table) -> int:
    """The length of anything that a function of two matrices may take, such as a list of texts."""
    return X.shape[0] if hasattr(X, "shape") else len(X)


def call_matrix_function(function: MatrixFunction, X: Table, Z: Table) -> Matrix:
    """`function(X, Z)`, checked to be a matrix of the right shape."""
    gram, expected = as_rows(function(X, Z), "kernel(X, Z)"), (count_rows(X), count_rows(Z))
    if gram.shape != expected:
        raise ValueError(
            f"kernel(X, Z) must have a row for each row of X and a column for each row of Z, which "
            f"is the shape {expected}, but has shape {gram.shape}."
        )
    return gram


def nested_parameters(value: Tree, name: str) -> dict[str, Tree]:
    """Everything inside a kernel, under names such as kernel__left__gamma."""
    found = {}
    for key, inner in _contents(value).items():
        found[f"{name}__{key}"] = inner
        found.update(nested_parameters(inner, f"{name}__{key}"))
    return found


def with_parameter(value: Tree, name: str, new: Tree, depth: int = 1) -> Tree:
    """A copy of a kernel in which one of its `nested_parameters` is `new`."""
    path, contents = name.split("__"), _contents(value)
    if depth == len(path):
        return new
    key = path[depth]
    if key not in contents:
        valid = list(nested_parameters(value, "__".join(path[:depth])))
        raise ValueError(f"Invalid parameter {name!r}: those of {value!r} are {valid}.")
    change = {key: with_parameter(contents[key], name, new, depth + 1)}
    return value | change if isinstance(value, dict) else value.replace(**change)


def _contents(value: Tree) -> dict[str, Tree]:
    if isinstance(value, Kernel):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.repr}
    return value if isinstance(value, dict) else {}  # a dict is the params of a Custom kernel
