"""Features of a sparse file that lie past the width of a model's training data."""

import dataclasses

import jax
import numpy as np

from jaxsvm.backend.types import Array
from jaxsvm.kernels import Precomputed
from jaxsvm.model import Model
from jaxsvm.sparse import SparseRows
from jaxsvm.validation import Matrix


def absorb_unseen(model: Model, X: Matrix) -> tuple[Model, Matrix]:
    """A model and rows of equal width that score as if the training rows had zeros in X's excess.

    Such features add nothing to an inner product, but they do add to a distance, so they cannot be
    dropped. They count only through their length, and one more column holds that.

    Args:
        model: A fitted model.
        X: Rows with at least the model's features.

    Returns:
        The model and X as they are if their widths agree, or else both with that one more column.
    """
    width = model.n_features
    if X.shape[1] <= width:
        return model, X
    if isinstance(model.kernel, Precomputed) or any(map(np.ndim, jax.tree.leaves(model.kernel))):
        raise ValueError(f"The data has {X.shape[1]} features, but the model's kernel has {width}.")
    from scipy.sparse import csr_array, hstack  # slow to import

    X = csr_array(X)
    length = np.sqrt(X[:, width:].power(2).sum(1))
    vectors = model.support_vectors
    wider = model.replace(
        support_vectors=dataclasses.replace(vectors, width=width + 1)
        if isinstance(vectors, SparseRows)
        else _append(vectors, 0),
        exact_weights=_append(model.exact_weights, 0),
        shift=_append(model.shift, 0),
        scale=_append(model.scale, 1),
        feature_names=None,
        layout=None,
    )
    return wider, hstack([X[:, :width], csr_array(length[:, None])], format="csr")


def _append(values: Array | None, last: float) -> np.ndarray | None:
    return None if values is None else np.insert(values, values.shape[-1], last, -1)
