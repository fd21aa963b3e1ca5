"""Features of a sparse file that lie past the width of a model's training data."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsvm.kernels import Precomputed
from jaxsvm.model import Model
from jaxsvm.sparse import SparseRows


def absorb_unseen(model: Model, X: Any) -> tuple[Model, Any]:
    """A model and rows of equal width that score as if the training rows had zeros in X's excess.

    Such features add nothing to an inner product, but they do add to a distance, so they cannot be
    dropped. They count only through their length, and one more column holds that.
    """
    width = model.n_features
    if X.shape[1] <= width:
        return model, X
    if isinstance(model.kernel, Precomputed) or any(map(np.ndim, jax.tree.leaves(model.kernel))):
        raise ValueError(f"The data has {X.shape[1]} features, but the model's kernel has {width}.")
    from scipy.sparse import csr_array, hstack  # slow to import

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


def _append(values: Any, last: float) -> Any:
    return None if values is None else np.insert(values, values.shape[-1], last, -1)
