"""Keep a model's scores accurate in LIBSVM, which adds up coefficient × kernel value in float64.

The inner products of rows far from the origin are huge and nearly equal, so that sum can cancel
to noise. LIBSVM's RBF kernel subtracts the rows first, and the sigmoid is bounded.
"""

import numpy as np
from scipy.sparse import csr_array

from jaxsvm.files.archive import ModelFileError
from jaxsvm.kernels import Linear, Polynomial
from jaxsvm.model import Model
from jaxsvm.model.scoring import binary_scores
from jaxsvm.sparse import SparseRows

_EPS = np.finfo(float).eps
_PROBE_ROWS = 200  # support vectors enough to show the scores' range, and quick to score
_NEGLIGIBLE = 1e-8  # of the scores' range: LIBSVM itself writes vectors to eight digits
_TOLERABLE = 1e-3  # of the margin, or of a wider range: the default tolerance of a fit


def accurate_form(model: Model) -> Model:
    """The model, or an equal one that LIBSVM can score accurately. It is an error if none can."""
    if not isinstance(model.kernel, Linear | Polynomial) or not len(model.dual_coef):
        return model
    count = len(model.dual_coef)
    rows = model.support_vectors[np.arange(0, count, max(1, count // _PROBE_ROWS))]
    rows = rows.to_scipy() if isinstance(rows, SparseRows) else rows
    spread = np.ptp(binary_scores(model, rows), axis=0)
    # Coefficients that were rounded to float32 have already lost more than the sum will.
    stored_eps = np.finfo(np.result_type(model.dual_coef, np.float32)).eps
    size = _size_of_terms(model, rows)
    if isinstance(model.kernel, Linear) and (stored_eps * size > _NEGLIGIBLE * spread).any():
        model = _with_weights_as_vectors(model)
        size = _size_of_terms(model, rows)
    if (_EPS * size > _TOLERABLE * np.maximum(spread, 1)).any():
        raise ModelFileError(
            f"LIBSVM's scores for this model could be off by {_EPS * size.max():.2g}, because its "
            "rows lie far from the origin; centre the features and fit again"
        )
    return model


def _size_of_terms(model: Model, rows: np.ndarray | csr_array) -> np.ndarray:
    """Each binary problem's largest sum of magnitudes, to which rounding is in proportion."""
    kernel, vectors = model.kernel, model.support_vectors
    if isinstance(kernel, Polynomial):
        kernel = kernel.replace(coef0=np.abs(np.asarray(kernel.coef0)))
    is_sparse = isinstance(vectors, SparseRows)
    magnitudes = model.replace(
        kernel=kernel,
        support_vectors=SparseRows.from_scipy(abs(vectors.to_scipy()))
        if is_sparse
        else abs(vectors),
        dual_coef=abs(model.dual_coef),
        intercept=0 * model.intercept,
        exact_weights=None,
    )
    return np.asarray(binary_scores(magnitudes, abs(rows))).max(0)


def _with_weights_as_vectors(model: Model) -> Model:
    """A linear model whose vectors are the normals of its hyperplanes, each with coefficient 1."""
    weights = np.atleast_2d(model.weights).astype(float)
    coef, own = np.ones(1), None
    if model.multiclass:
        own, rival = np.triu_indices(len(model.classes), 1)
        coef = np.eye(len(model.classes) - 1)[rival - 1]
    return model.replace(
        support_vectors=weights,
        dual_coef=coef,
        support_class=None if own is None else own.astype(float),
        support_rows=None,
        exact_weights=None,
    )
