"""Whether a model can go into a file, and whether what came out of one is a model."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsvm.backend import export
from jaxsvm.backend.engine import is_traced
from jaxsvm.files.archive import ModelFileError
from jaxsvm.files.dataset import Layout
from jaxsvm.files.encoding import feature_names
from jaxsvm.kernels import Precomputed
from jaxsvm.kernels.checks import check_parameters
from jaxsvm.kernels.unwrapping import has_wrapper
from jaxsvm.labels import MAX_CLASSES
from jaxsvm.model import CLASSIFIERS, TASKS, Model
from jaxsvm.sparse import SparseRows
from jaxsvm.status import Status
from jaxsvm.validation import Checks

export.record(Layout)  # a model from a file has one


def savable(given: object) -> Model:
    """A model, or an estimator's. Refuse what could be written but not read back."""
    if getattr(given, "_matrix_function", None):
        raise TypeError(
            "This estimator's kernel is code. Pass its .model_, which scores Gram matrices."
        )
    model = getattr(given, "model_", given)
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a jaxsvm.Model, but is a {type(model).__name__}. Pass the .model_ of a "
            "fitted jaxsvm estimator, or Model.from_sklearn of one of scikit-learn's."
        )
    if is_traced(model):
        raise ModelFileError("a model cannot be saved inside a JAX transform; return it first")
    if np.ndim(model.dual_coef) > (2 if model.multiclass else 1):
        raise ModelFileError(
            "this is a batch of models from vmap; save each jax.tree.map(lambda a: a[i], models)"
        )
    check_consistent(model)
    return model


def check_consistent(model: Model) -> None:
    """JAX clamps an index that is out of range, so parts that disagree could score in silence."""
    _require(model.task in TASKS, "task")
    classes = model.classes
    _require((classes is not None) == (model.task in CLASSIFIERS), "labels")
    _require(classes is None or (classes.ndim == 1 and 2 <= len(classes) <= MAX_CLASSES), "labels")
    _require(getattr(model.support_vectors, "ndim", 0) == 2, "support_vectors")
    count, width = model.support_vectors.shape[0], model.n_features
    _require(isinstance(width, int) and 0 < width < 2**31, "number of features")
    check_parameters(model.kernel, width, Checks())

    problems: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    if model.multiclass:
        k, in_pairs = len(classes), model.multiclass == "ovo"
        problems, columns = ((k * (k - 1) // 2,), (k - 1,)) if in_pairs else ((k,), (k,))
    # `Columns` or `Mapped` around a linear kernel has weights for the features that it sees.
    weights = (
        getattr(model.exact_weights, "shape", ())[-1:] if has_wrapper(model.kernel) else (width,)
    )
    shapes = {
        "dual_coef": (count, *columns),
        "intercept": problems,
        "info": problems,
        "support_rows": (count,),
        "support_class": (count,),
        "exact_weights": (*problems, *weights),
        "calibration": (2, *problems),
        "shift": (width,),
        "scale": (width,),
        "traced_labels": (2,),
    }
    for name, shape in shapes.items():
        for leaf in map(np.asarray, jax.tree.leaves(getattr(model, name))):
            _require(leaf.shape == shape and leaf.dtype.kind in "iuf", name)
    _require(model.support_vectors.dtype.kind in "iuf", "support_vectors")
    _require(_are_indices(model.support_rows, 2**53), "support_rows")
    _require(_are_indices(model.support_class, 0 if classes is None else len(classes)), "classes")
    _require(model.info is None or _are_indices(model.info.code, len(Status)), "status")
    _require(isinstance(model.kernel, Precomputed) == bool(model.n_training_rows), "kernel")
    if model.n_training_rows:
        _require(_are_indices(model.support_vectors, width), "support_vectors")
    for names in (model.feature_names, model.layout and model.layout.feature_names):
        _require(names is None or [isinstance(n, str) for n in names].count(True) == width, "names")
    if layout := model.layout:
        _require(layout.sources is None or len(feature_names(layout.sources)) == width, "columns")
        places = layout.label_position, layout.index_base
        _require(
            layout.width == width
            and all(_are_indices(p, max(width, len(layout.sources or ())) + 1) for p in places),
            "layout",
        )


def _are_indices(values: ArrayLike | SparseRows | None, limit: int) -> bool:
    if values is None:
        return True
    values = np.asarray(values)
    return bool(((values >= 0) & (values < limit) & (values == np.floor(values))).all())


def _require(holds: bool, part: str) -> None:
    if not holds:
        raise ModelFileError(f"the model is damaged: its parts disagree about its {part}")
