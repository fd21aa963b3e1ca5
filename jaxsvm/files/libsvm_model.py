"""LIBSVM's text models (Chang and Lin), in and out."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from jaxsvm.files.archive import ModelFileError
from jaxsvm.files.atomic import FilePath, replacing
from jaxsvm.files.dataset import Layout, ReadOptions, ZeroBased
from jaxsvm.files.model_checks import check_consistent, savable
from jaxsvm.files.sparse_data import MAX_FEATURE_INDEX, read_libsvm
from jaxsvm.kernels import RBF, Kernel, Linear, Polynomial, Precomputed, Sigmoid
from jaxsvm.labels import MAX_CLASSES, Labels
from jaxsvm.model import CLASSIFIERS, Model, in_numpy
from jaxsvm.model.voting import opponents
from jaxsvm.sparse import SparseRows
from jaxsvm.validation import Matrix

_TASKS = {
    "c_svc": "svc",
    "nu_svc": "nu_svc",
    "one_class": "one_class",
    "epsilon_svr": "svr",
    "nu_svr": "nu_svr",
}
_KERNELS: dict[str, tuple[type[Kernel], tuple[str, ...]]] = {
    "linear": (Linear, ()),
    "polynomial": (Polynomial, ("degree", "gamma", "coef0")),
    "rbf": (RBF, ("gamma",)),
    "sigmoid": (Sigmoid, ("gamma", "coef0")),
    "precomputed": (Precomputed, ()),
}
_SVM_TYPES = {task: name for name, task in _TASKS.items()} | {"quantile": "epsilon_svr"}
_KERNEL_TYPES = {kind: name for name, (kind, _) in _KERNELS.items()}

Header = dict[str, list[str]]  # the words after each key


def export_libsvm(
    model: Model,
    path: FilePath,
    *,
    zero_based: bool | None = None,
    range_file: FilePath | None = None,
) -> None:
    """Write a model that `svm-predict` reads, or say what in it that format cannot hold.

    Args:
        model: One concrete model, with one of LIBSVM's kernels.
        path: The file, which is replaced whole or not at all.
        zero_based: Whether the first feature gets the index 0 or 1. By default it gets the one
            that it had in a LIBSVM training file, and otherwise 1.
        range_file: Where to write the model's scaling. Data must then pass through
            `svm-scale -r range_file` before `svm-predict`.
    """
    from jaxsvm.files.libsvm_rounding import accurate_form  # SciPy is slow to import

    model, ranges = in_numpy(savable(model)), None
    if range_file is not None:
        ranges, model = _ranges(model), model.replace(shift=None, scale=None)
    if obstacles := _obstacles(model):
        raise ModelFileError(f"LIBSVM's format cannot hold {', or '.join(obstacles)}")
    model = accurate_form(model)
    if zero_based is None:
        zero_based = bool(model.layout) and model.layout.index_base == 0
    if ranges and zero_based:
        raise ModelFileError(
            "svm-scale counts features from 1; export with zero_based=False "
            "(--no-zero-based), and number the data's features from 1"
        )
    coef = model.dual_coef if model.multiclass else model.dual_coef[:, None]
    order = np.flatnonzero(coef.any(1))  # a fit under a transform keeps every row
    kernel_type = _KERNEL_TYPES[type(model.kernel)]
    header: dict[str, ArrayLike] = {"svm_type": _SVM_TYPES[model.task], "kernel_type": kernel_type}
    header |= {name: getattr(model.kernel, name) for name in _KERNELS[kernel_type][1]}
    header |= {"nr_class": coef.shape[1] + 1, "total_sv": len(order), "rho": -model.intercept}
    if model.task in CLASSIFIERS:
        labels = np.asarray(model.classes).astype(int)
        if model.multiclass:
            own = model.support_class[order].astype(int)
        else:  # a positive score stands for LIBSVM's first label, and for our second
            labels, own = labels[::-1], (coef[order, 0] < 0).astype(int)
        order = order[np.argsort(own, kind="stable")]
        header["label"] = labels
        if model.calibration is not None:
            header["probA"], header["probB"] = -model.calibration
        header["nr_sv"] = np.bincount(own, minlength=len(labels))
    with replacing(path) as file:
        file.writelines(f"{key} {_words(value)}\n".encode() for key, value in header.items())
        file.write(b"SV\n")
        for row, vector in zip(coef[order], _vector_texts(model, order, zero_based), strict=True):
            file.write(f"{_words(row)} {vector}\n".encode())
        if range_file is not None and ranges:
            with replacing(range_file) as second:
                second.write(ranges.encode())


def _ranges(model: Model) -> str:
    """svm-scale maps each feature's two numbers to 0 and 1, and does not clip."""
    least = np.zeros(model.n_features) + (0 if model.shift is None else model.shift)
    most = least + (1 if model.scale is None else model.scale)
    lines = map("{} {!r} {!r}\n".format, itertools.count(1), least.tolist(), most.tolist())
    return "x\n0 1\n" + "".join(lines)


def import_libsvm(
    path: FilePath, n_features: int | None = None, *, zero_based: ZeroBased = None
) -> Model:
    """Read a model that `svm-train` wrote, or raise `ModelFileError`.

    Args:
        path: The model file.
        n_features: The data's width, which the format does not record. By default it is the highest
            feature of any support vector. A precomputed kernel needs the number of training rows.
        zero_based: Whether the first feature has the index 0 or 1. "auto" means 0 if a support
            vector has that index. So does the default, but it refuses a model that fits
            `n_features` both ways.

    Returns:
        A `Model` with its classes sorted, and without `info`.
    """
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            if file.read(8) != "svm_type":
                raise ValueError("this is not a LIBSVM model")
            lines = ("svm_type" + file.read()).split("\n")
        model = _parse(lines, n_features, zero_based)
        check_consistent(model)
        return model
    except ValueError as error:
        raise ModelFileError(f"{os.fspath(path)}: {error}") from None


def _obstacles(model: Model) -> list[str]:
    kernel, labels = model.kernel, [] if model.classes is None else model.classes.tolist()
    whole = (isinstance(v, int | float) and v % 1 == 0 and abs(v) < 2**31 for v in labels)
    found = {
        f"a {type(kernel).__name__} kernel": type(kernel) not in _KERNEL_TYPES,
        "the task svdd": model.task == "svdd",
        "a gamma for each feature": np.ndim(getattr(kernel, "gamma", 0)) > 0,
        "feature scaling, unless it goes to a range_file": model.shift is not None
        or model.scale is not None,
        "one-vs-rest classes": model.multiclass == "ovr",
        "labels other than 32-bit whole numbers": not all(whole),
        "the NaN coefficients of a failed fit": np.isnan(model.intercept).any(),
    }
    return [obstacle for obstacle, present in found.items() if present]


def _words(values: ArrayLike) -> str:
    return " ".join(map(str, np.ravel(values).tolist()))


def _vector_texts(model: Model, order: np.ndarray, zero_based: bool) -> list[str]:
    from scipy.sparse import csr_array  # slow to import

    vectors = model.support_vectors[order]
    if isinstance(model.kernel, Precomputed):
        return [f"0:{int(row) + 1}" for row in vectors[:, 0]]
    rows = vectors.to_scipy() if isinstance(vectors, SparseRows) else csr_array(vectors)
    rows.sort_indices()  # LIBSVM walks along two rows at once
    base = 0 if zero_based else 1
    pairs = list(map("{}:{}".format, (rows.indices + base).tolist(), rows.data.tolist()))
    texts = [pairs[start:end] for start, end in itertools.pairwise(rows.indptr)]
    # An explicit zero records the base and the width, for which the format has no other place.
    if texts and zero_based and 0 not in rows.indices:
        texts[0].insert(0, "0:0")
    if texts and (last := rows.shape[1] - 1) not in rows.indices and last + base > 0:
        texts[0].append(f"{last + base}:0")
    return list(map(" ".join, texts))


def _parse(lines: list[str], n_features: int | None, zero_based: ZeroBased) -> Model:
    start = next((i + 1 for i, line in enumerate(lines) if line.strip() == "SV"), None)
    if start is None or lines[-1].strip():
        raise ValueError("the file is truncated")
    header = {words[0]: words[1:] for words in map(str.split, lines[:start]) if words}
    task = _TASKS[_choice(header, "svm_type", _TASKS)]
    kind, names = _KERNELS[_choice(header, "kernel_type", _KERNELS)]
    kernel = kind(
        **{n: _numbers(header, n, 1, int if n == "degree" else float).item() for n in names}
    )
    k, count = (_numbers(header, key, 1, int).item() for key in ("nr_class", "total_sv"))
    if not 2 <= k <= (most := MAX_CLASSES if task in CLASSIFIERS else 2):
        raise ValueError(f"nr_class is {k}, and must be from 2 to {most}")
    body = lines[start:]
    while body and not body[-1].strip():
        body.pop()
    if len(body) != count:
        raise ValueError(f"total_sv is {count:,}, but the file has {len(body):,} support vectors")

    options = ReadOptions(labelled=False, zero_based=True if kind is Precomputed else zero_based)
    coef, vectors, base = _read_vectors(body, start, k - 1, options)
    if kind is Precomputed:
        base = 1  # index 0 holds a serial number
    elif zero_based is None and base == 1 and vectors.nnz and (n_features or 0) > vectors.shape[1]:
        raise ValueError(
            f"no support vector has index 0 or index {n_features}, so the first feature could be "
            "either 0 or 1; pass zero_based=False if the data's indices start at 1, as is usual "
            "for LIBSVM, or zero_based=True if at 0, as scikit-learn writes them"
        )
    vectors, width = _fit_to_width(vectors, kernel, n_features)
    intercept = -_numbers(header, "rho", k * (k - 1) // 2)
    model = Model(
        kernel,
        vectors,
        coef[:, 0],
        intercept[0],
        task=task,
        n_training_rows=width if kind is Precomputed else None,
        layout=Layout(width, label_position=width, label_type="number", index_base=base),
    )
    if task in CLASSIFIERS:
        return _with_classes(model, header, coef, intercept)
    if "probA" in header or "prob_density_marks" in header:
        warnings.warn("the probabilities of a model without classes are left out", stacklevel=3)
    return model


def _choice(header: Header, key: str, known: Collection[str]) -> str:
    if (name := " ".join(header.get(key, []))) not in known:
        raise ValueError(f"{key} is {name[:40]!r}, and must be one of {', '.join(known)}")
    return name


def _numbers(header: Header, key: str, count: int, kind: type = float) -> np.ndarray:
    with contextlib.suppress(ValueError, OverflowError):
        values: np.ndarray = np.array([kind(word) for word in header.get(key, [])], kind)
        if len(values) == count and np.isfinite(values).all():
            return values
    sort = "whole" if kind is int else "finite"
    raise ValueError(f"{key} must have {count} {sort} number{'s' * (count > 1)}")


def _read_vectors(
    body: list[str], start: int, columns: int, options: ReadOptions
) -> tuple[np.ndarray, Matrix, int | None]:
    """The coefficients, the vectors as a SciPy matrix, and the index of their first feature."""
    coef, data_lines = [], [""] * start  # blank lines keep the line numbers in messages right
    for number, line in enumerate(body, start + 1):
        words = line.split(None, columns)
        coef.append(_numbers({f"line {number}": words[:columns]}, f"line {number}", columns))
        data_lines.append(" ".join(["0", *words[columns:]]))
    vectors, _, layout = read_libsvm(data_lines, options)
    return np.reshape(coef, (len(body), columns)), vectors, layout.index_base


def _fit_to_width(vectors: Matrix, kernel: Kernel, n_features: int | None) -> tuple[Matrix, int]:
    count, least = vectors.shape
    if isinstance(kernel, Precomputed):
        if n_features is None:
            raise ValueError(
                "a precomputed kernel needs n_features (--features), the number of training rows"
            )
        vectors = vectors[:, :1].toarray() - 1
        least = int(vectors.max(initial=0)) + 1
    width = least if n_features is None else int(n_features)
    if not least <= width <= MAX_FEATURE_INDEX + 1:
        raise ValueError(f"n_features must be from {least} to {MAX_FEATURE_INDEX:,}, not {width}")
    if isinstance(kernel, Precomputed):
        return vectors, width
    vectors.resize(count, width)
    # The bounds near which a fit, too, makes sparse rows dense.
    is_dense = count * width <= max(32 * vectors.nnz, 1 << 20)
    return vectors.toarray() if is_dense else SparseRows.from_scipy(vectors), width


def _with_classes(model: Model, header: Header, coef: np.ndarray, intercept: np.ndarray) -> Model:
    """LIBSVM orders classes as it met them, and a model has them sorted."""
    k = coef.shape[1] + 1
    labels, sizes = _numbers(header, "label", k, int), _numbers(header, "nr_sv", k, int)
    if len(set(labels)) < k:
        raise ValueError("label has a class twice")
    if sizes.min() < 0 or sum(sizes.tolist()) != len(coef):
        raise ValueError("nr_sv does not add up to total_sv")
    place = np.argsort(labels)  # of each sorted class in the file
    own = np.repeat(np.argsort(place), sizes)

    # For each sorted class and each of its rivals: where the file has that pair, and its sign.
    pair, side = opponents(k)
    rivals = place[np.nonzero(~np.eye(k, dtype=bool))[1].reshape(k, -1)]
    column = rivals - (rivals > place[:, None])
    flip = side * side[place[:, None], column] * (-1 if k == 2 else 1)
    source, sign = pair[place[:, None], column][side > 0], flip[side > 0]

    coef = np.take_along_axis(coef, column[own], 1) * flip[own]
    problems = slice(None) if k > 2 else 0
    calibration = None
    if "probA" in header:
        a, b = (-_numbers(header, key, len(source))[source] for key in ("probA", "probB"))
        calibration = np.stack([a, sign * b])[:, problems]
    return model.replace(
        dual_coef=coef[:, problems],
        intercept=(sign * intercept[source])[problems],
        support_class=own.astype(float) if k > 2 else None,
        calibration=calibration,
        labels=Labels.of(labels[place]),
    )
