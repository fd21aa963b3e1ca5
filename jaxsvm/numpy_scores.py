"""Scores of a dense RBF model in NumPy, for work that compiled code would not repay."""

from typing import Any

import numpy as np

from jaxsvm.arrays import bucket
from jaxsvm.distances import centred_points, product_error
from jaxsvm.kernels import RBF, built_in_type
from jaxsvm.model import Model
from jaxsvm.tiles import origin_of, tolerance_for

# Numbers of multiplications that take
_CALL_PRODUCTS = 1 << 18  # as long as starting compiled code
_COMPILE_PRODUCTS = 1 << 33  # as long as compiling it
_EXP, _VOTE = 100, 1000  # as long as the rest of a kernel entry, and as counting a vote

_TILE_ENTRIES = 1 << 16

_shapes_seen: set[tuple] = set()


def beats_a_call(model: Model, X: Any) -> bool:
    """Whether NumPy would be done in the time that it takes to start compiled code."""
    products = X.shape[0] * len(model.dual_coef) * (X.shape[1] + np.size(model.intercept))
    return products <= _CALL_PRODUCTS and _is_dense_rbf(model, X)


def beats_compiling(model: Model, X: Any, mesh: Any) -> bool:
    """Whether work of this shape is new and small. Most programs predict once; others compile."""
    (rows, width), count, problems = X.shape, len(model.dual_coef), np.size(model.intercept)
    # However few the rows, the vectors and their coefficients are copied.
    products = max(rows, 1024) * (count * (width + problems + _EXP) + problems * _VOTE)
    shape = width, problems, bucket(min(rows, 2048)), count.bit_length()
    is_small = mesh is None and products <= _COMPILE_PRODUCTS
    if shape in _shapes_seen or not is_small or not _is_dense_rbf(model, X):
        return False
    _shapes_seen.add(shape)
    return True


def _is_dense_rbf(model: Model, X: Any) -> bool:
    dense = isinstance(X, np.ndarray) and isinstance(model.support_vectors, np.ndarray)
    return dense and built_in_type(model.kernel) is RBF


@np.errstate(all="ignore")
def prepare(model: Model) -> tuple | None:
    """What `scores` needs, or None if the vectors are too far apart for the product form."""
    kernel: Any = model.kernel
    origin = origin_of(model.support_vectors).astype(float)
    Z = centred_points(model.support_vectors, origin, kernel.gamma)
    if not product_error(Z, RBF.lipschitz) <= tolerance_for(model.dual_coef):
        return None
    columns = (2 * np.asarray(kernel.gamma) * Z.centred).T
    return origin, kernel.gamma, columns, Z.norms, model.problem_coef.astype(float)


@np.errstate(all="ignore")
def scores(model: Model, prepared: tuple, X: np.ndarray) -> np.ndarray:
    origin, gamma, columns, column_norms, coef = prepared
    height, sums = max(64, _TILE_ENTRIES // len(coef)), np.empty((len(X), *coef.shape[1:]))
    for start in range(0, len(X), height):
        rows = centred_points(X[start : start + height], origin, gamma)
        block = rows.centred @ columns
        block -= rows.norms[:, None]
        block -= column_norms
        sums[start : start + height] = np.exp(block, out=block) @ coef
    return sums + model.intercept
