"""Save and load models. docs/model-files.md describes the format."""

import dataclasses
import os
from collections.abc import Callable

import numpy as np

from jaxsvm import __version__
from jaxsvm.backend.types import Array
from jaxsvm.files.archive import Arrays, Json, ModelFileError, read_archive, write_archive
from jaxsvm.files.atomic import FilePath
from jaxsvm.files.dataset import Layout
from jaxsvm.files.kernel_codec import decode_kernel, encode_kernel, own_parts
from jaxsvm.files.model_checks import check_consistent, savable
from jaxsvm.kernels import Custom, Kernel
from jaxsvm.kernels.gram_matrix import gram
from jaxsvm.labels import Labels
from jaxsvm.model import Model, in_numpy
from jaxsvm.sparse import Rows, SparseRows
from jaxsvm.status import FitInfo

_ARRAYS = (
    "dual_coef",
    "intercept",
    "support_rows",
    "support_class",
    "exact_weights",
    "calibration",
    "shift",
    "scale",
    "traced_labels",
)
_INFO = ("code", "steps", "objective", "kkt_violation", "duality_gap")
_CSR = ("data", "indices", "indptr")
_PROBE_ROWS = 8  # their 64 kernel values tell two kernels apart, and add little to a file


def save(model: Model, path: FilePath) -> None:
    """Write a model to a file, or raise `ModelFileError` if no file can hold it.

    Args:
        model: One concrete model, or a fitted estimator of this package. Of a kernel of your own,
            only the parameters are stored.
        path: The file, which is replaced whole or not at all.
    """
    model = savable(model)
    model = model if model.support_remainders is None else in_numpy(model)
    arrays = {name: getattr(model, name) for name in _ARRAYS if getattr(model, name) is not None}
    if model.info is not None:
        arrays |= {f"info/{name}": getattr(model.info, name) for name in _INFO}
    document = {
        "written_by": f"jaxsvm {__version__}",
        "task": model.task,
        "kernel": encode_kernel(model.kernel, arrays),
        "sparse_width": _encode_vectors(model.support_vectors, arrays),
        "object_labels": _encode_labels(model.labels, arrays),
        "n_training_rows": model.n_training_rows,
        "feature_names": model.feature_names,
        "layout": model.layout and dataclasses.asdict(model.layout),
    }
    if (probe := _probe(model)) is not None:
        arrays["probe"] = probe
    write_archive(path, document, arrays)


def load(path: FilePath, kernel: Kernel | Callable[..., Array] | None = None) -> Model:
    """Read a model, or raise `ModelFileError`. No code in the file is ever run.

    Args:
        path: A file that `save` wrote.
        kernel: If the model has a kernel of your own, that kernel again, or the function of a
            `Custom`. It supplies the code, and the file supplies the parameters.

    Returns:
        The `Model`, with NumPy arrays.
    """
    if kernel is not None and (isinstance(kernel, type) or not callable(kernel)):
        raise TypeError(f"kernel must be a kernel object or a function, but is {kernel!r}.")
    if kernel is not None and not isinstance(kernel, Kernel):
        kernel = Custom(kernel)
    try:
        document, arrays = read_archive(path)
        model = _decode(document, arrays, kernel)
        if "probe" in arrays and not _agree(_probe(model), arrays["probe"]):
            raise ModelFileError("the kernel given has other values than the one that was saved")
        return model
    except ModelFileError as error:
        raise ModelFileError(f"{os.fspath(path)}: {error}") from None


def _decode(document: dict[str, Json], arrays: Arrays, kernel: Kernel | None) -> Model:
    given = iter(() if kernel is None else own_parts(kernel))
    try:
        names, layout = document["feature_names"], document["layout"]
        info = [arrays[f"info/{name}"][()] for name in _INFO if "info/code" in arrays]
        model = Model(
            kernel=decode_kernel(document["kernel"], arrays, given),
            support_vectors=_decode_vectors(document["sparse_width"], arrays),
            info=FitInfo(*info) if info else None,
            task=document["task"],
            labels=_decode_labels(document["object_labels"], arrays),
            n_training_rows=document["n_training_rows"],
            feature_names=None if names is None else tuple(names),
            layout=None if layout is None else Layout(**layout),
            **{name: arrays[name][()] for name in _ARRAYS if name in arrays},
        )
        check_consistent(model)
    except ModelFileError:
        raise
    except KeyError as error:
        raise ModelFileError(f"the file is damaged: it lacks {error}") from None
    except (
        AttributeError,
        IndexError,
        OverflowError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelFileError(f"the file is damaged: {error}") from None
    if next(given, None) is not None:
        raise ModelFileError("a kernel of your own was given, which the model has no place for")
    return model


def _encode_vectors(vectors: Rows, arrays: Arrays) -> int | None:
    if not isinstance(vectors, SparseRows):
        arrays["support_vectors"] = np.asarray(vectors)
        return None
    matrix = vectors.to_scipy()
    arrays |= {f"support_vectors/{part}": getattr(matrix, part) for part in _CSR}
    return int(vectors.width)


def _decode_vectors(sparse_width: int | None, arrays: Arrays) -> Rows:
    if sparse_width is None:
        return arrays["support_vectors"]
    from scipy.sparse import csr_array  # slow to import, and dense models have no need of it

    parts = tuple(arrays[f"support_vectors/{part}"] for part in _CSR)
    matrix = csr_array(parts, shape=(len(parts[-1]) - 1, sparse_width))
    matrix.check_format()
    if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this check if the last entry is 0
        raise ValueError("the sparse rows overlap")
    return SparseRows.from_scipy(matrix)


def _encode_labels(labels: Labels | None, arrays: Arrays) -> list | None:
    if labels is None:
        return None
    if np.dtype(labels.dtype).kind != "O":
        arrays["labels"] = labels.array
        return None
    values = [value.item() if isinstance(value, np.generic) else value for value in labels.values]
    for value in values:
        if not isinstance(value, str | int | float):
            raise ModelFileError(
                f"labels of type {type(value).__name__} cannot be saved; use text or numbers"
            )
    return values


def _decode_labels(objects: list | None, arrays: Arrays) -> Labels | None:
    if objects is not None:
        return Labels.of(np.array(objects, object))
    return Labels.of(arrays["labels"]) if "labels" in arrays else None


def _probe(model: Model) -> np.ndarray | None:
    """Some values of a user's own kernel, by which `load` knows it again."""
    if next(own_parts(model.kernel), None) is None or len(model.dual_coef) == 0:
        return None
    rows = np.linspace(0, len(model.dual_coef) - 1, _PROBE_ROWS).astype(int)
    return np.asarray(gram(model.kernel, model.support_vectors[rows]))


def _agree(found: np.ndarray | None, saved: np.ndarray) -> bool:
    if found is None or found.shape != saved.shape:
        return False
    # Loose enough for one process to have float64 and the other not.
    return np.allclose(found, saved, rtol=0, atol=1e-3 * np.abs(saved).max())
