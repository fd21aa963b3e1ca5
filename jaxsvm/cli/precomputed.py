"""LIBSVM's precomputed training data: `label 0:i 1:K(xi,x1) ... L:K(xi,xL)`.

The rows may be any subset of the L, in any order. The serial number i says which each one is.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxsvm.files.data import Dataset
from jaxsvm.model import Model

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PROBE_ROWS = 50  # ordinary features are not symmetric on so many by chance


def looks_precomputed(data: Dataset) -> bool:
    """Whether feature 0 holds serial numbers under which the other features are symmetric."""
    if data.layout.index_base != 0 or not _are_serials(serials := _serials(data), data).all():
        return False
    columns = serials[:_PROBE_ROWS].astype(int)
    K = _dense(data.X[:_PROBE_ROWS][:, columns])
    # A few digits are all that some files keep.
    return len(set(columns)) > 2 and bool(abs(K - K.T).max() < 1e-3 * abs(K).max())


def without_serials(data: Dataset, path: str) -> tuple[Dataset, np.ndarray]:
    """The kernel values alone, and the column of them that belongs to each row."""
    X, y, layout = data
    if layout.index_base is None:  # a table is the square matrix itself
        return data, np.arange(X.shape[1])
    serials = _serials(data) if layout.index_base == 0 else np.zeros(X.shape[0])
    if not (valid := _are_serials(serials, data)).all():
        raise ValueError(
            f"{path}: row {valid.argmin() + 1} must start with 0:N for a precomputed kernel, "
            "where N is the index, from 1, of the row's kernel value with itself"
        )
    width = layout.width - 1
    position = None if y is None else width
    layout = dataclasses.replace(layout, width=width, label_position=position, index_base=1)
    return Dataset(_dense(X[:, 1:]), y, layout), serials.astype(int) - 1


def renumber(model: Model, columns: np.ndarray, width: int) -> Model:
    """A model of the matrix `X[:, columns]`, as one that scores rows of X."""
    own = columns[model.support_vectors.astype(int)]
    return model.replace(support_vectors=own.astype(float), n_training_rows=width)


def _dense(X: np.ndarray | csr_array) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()


def _serials(data: Dataset) -> np.ndarray:
    return _dense(data.X[:, :1]).ravel()


def _are_serials(values: np.ndarray, data: Dataset) -> np.ndarray:
    return (values >= 1) & (values < data.layout.width) & (values == np.floor(values))
