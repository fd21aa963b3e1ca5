"""`jaxsvm train`."""

import argparse
import shlex
import time
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

import jaxsvm
from jaxsvm import kernels
from jaxsvm.cli.arguments import DETECTING, KERNELS, REGRESSING, TASKS
from jaxsvm.cli.messages import Exit, note, say, show
from jaxsvm.cli.paths import check_output
from jaxsvm.cli.precomputed import looks_precomputed, renumber, without_serials
from jaxsvm.cli.scaling import range_ratio, scale_rows
from jaxsvm.cli.summary import describe_features, describe_kernel, describe_score, equations
from jaxsvm.files.cells import (
    has_trailing_zero,
    listing,
    looks_numeric,
    parse_labels,
    type_of_labels,
)
from jaxsvm.files.data import read_file
from jaxsvm.files.dataset import Dataset, ReadOptions
from jaxsvm.files.encoding import GAPS_IN_TEXT
from jaxsvm.fit import FORMULATIONS, train
from jaxsvm.model import Model
from jaxsvm.status import FitInterrupted, Status
from jaxsvm.validation import DENSE_ENTRIES, Matrix

_WIDELY_DIFFERENT = 50  # a feature so much narrower adds under 0.1% to a squared distance
_MANY_CLASSES = 50  # more distinct whole numbers than this are more likely a quantity
_LISTED_CLASSES = 10  # about a line's worth
_DEFAULTS = {"C": 1.0, "epsilon": 0.1, "tol": 1e-3}
_PARAMETERS = ("C", "nu", "epsilon", "quantile")
_CLASSIFYING = (None, "svc", "nu-svc")


def run(args: argparse.Namespace) -> Exit:
    """Fit a model to `args.data`, save it and report on it. Returns the exit status."""
    began = time.monotonic()
    check_output(args.output, args.data)
    if args.heat_map:
        check_output(args.heat_map, args.data)
    data, is_table = _read(args)
    args.kernel = args.kernel or ("precomputed" if looks_precomputed(data) else "rbf")
    X, shift, scale, columns = data.X, None, None, None
    if args.kernel == "precomputed":
        if args.scale:
            raise ValueError("--scale is for features, and a precomputed kernel has none")
        data, columns = without_serials(data, args.data)
        X = data.X[:, columns]
    elif args.scale:  # these two kernels are for counts, which centring would make negative
        centres = is_table and args.kernel not in ("chi2", "tanimoto")
        X, shift, scale = scale_rows(data.X, centres, data.layout.sources or ())
    elif (ratio := range_ratio(X, is_table)) > _WIDELY_DIFFERENT:
        say(f"note: the features' ranges differ by a factor of {ratio:,.0f}; consider --scale")
    _show_data(data, args)

    task = (args.task or "svc").replace("-", "_")
    kind = getattr(kernels, "RBF" if args.kernel == "rbf" else args.kernel.title())
    kernel = kind(**_given(args, KERNELS[args.kernel]))
    settings, units = _settings(args, data), _units(args, data.y)
    for name, unit in units.items():  # as if the target were divided by its deviation
        if args.scale or name not in settings:
            settings[name] = unit * settings.get(name, _DEFAULTS[name])
    start = _earlier_model(args.resume, task, data) if args.resume else None

    def time_left() -> float | None:
        return args.time_limit and max(0, began + args.time_limit - time.monotonic())

    search_was_cut = False
    if args.tune or args.cv:
        from jaxsvm.cli.search import search  # a plain fit is spared its imports

        grid = search(args, task, kernel, X, data.y, units.get("C", 1.0), time_left, **settings)
        kernel, search_was_cut = grid.best_kernel, time_left() == 0
        settings |= {"C": grid.best_C} if task != "nu_svc" else {}
    model, ending = _fit(
        task, kernel, X, data.y, warm_start=start, time_limit=time_left(), **settings
    )
    ending = ending or (Status.TIME_LIMIT if search_was_cut else ending)
    if columns is not None:
        model = renumber(model, columns, data.layout.width)
    model = model.replace(
        shift=shift, scale=scale, layout=data.layout, feature_names=data.layout.feature_names
    )
    # An unfinished model never takes the place of a good one.
    path = f"{args.output}.unfinished" if ending else args.output
    jaxsvm.save(model, path)

    _report(model, data, settings, ending, units if args.scale else {})
    show("time", f"{time.monotonic() - began:.2f} s")
    show("saved", path)
    if not ending:
        return Exit.OK
    say(f"error: {_advice(ending, path)}")
    return Exit.INTERRUPTED if ending == Status.INTERRUPTED else Exit.NOT_CONVERGED


def _read(args: argparse.Namespace) -> tuple[Dataset, bool]:
    options = ReadOptions(
        label=args.label,
        labelled=args.task not in DETECTING or args.label is not None,
        label_type="number" if args.task in REGRESSING else args.label_type,
        header=args.header,
        decimal=args.decimal,
        delimiter=args.delimiter,
        zero_based=args.zero_based,
        classes=args.task in _CLASSIFYING,
        dense_entries=DENSE_ENTRIES,
        label_gaps=GAPS_IN_TEXT if args.missing and not args.label_type else frozenset([""]),
        encodes=args.kernel != "precomputed",
        use=tuple(args.use or ()),
        drop=tuple(args.drop or ()),
        missing=args.missing,
        note=note,
    )
    return read_file(args.data, options)


def _show_data(data: Dataset, args: argparse.Namespace) -> None:
    X, y, layout = data
    if y is None:
        label = "none"
    elif layout.index_base is not None:
        label = "the start of each line"
    else:
        name = f" ({layout.label_name!r})" if layout.label_name else ""
        label = f"column {(layout.label_position or 0) + 1}{name}"
    show("data", f"{X.shape[0]:,} rows, {X.shape[1]:,} feature{'s' * (X.shape[1] > 1)}")
    if names := describe_features(layout, layout.feature_names):
        show("features", names)
    show("label", label)
    if y is not None and args.task in _CLASSIFYING:
        texts = [source.name for source in layout.sources or () if source.kind == "text"]
        if texts and args.label is None:
            note(f"the label is the last column; for another, such as {texts[0]!r}, give --label")
        _show_classes(y, certain=args.task is not None or args.label_type == "text")


def _show_classes(y: np.ndarray, certain: bool) -> None:
    """List the classes, so that a misspelt label or the wrong column shows."""
    classes, sizes = np.unique(y, return_counts=True)
    many = len(classes) > max(_MANY_CLASSES, len(y) / 10)
    is_quantity = y.dtype.kind == "f" or (y.dtype.kind == "i" and many)
    if y.dtype.kind == "U":  # such as prices, which were kept as written in case they are classes
        is_quantity = all(map(looks_numeric, classes)) and any(map(has_trailing_zero, classes))
    if not certain and len(classes) > 2 and is_quantity:
        raise ValueError(
            f"the labels are {len(classes):,} different numbers; give --task svr for a quantity, "
            "--task svc for classes, or another column with --label"
        )
    pairs = zip(classes[:_LISTED_CLASSES].tolist(), sizes, strict=False)
    rest = f", and {len(classes) - _LISTED_CLASSES:,} more" * (len(classes) > _LISTED_CLASSES)
    show("classes", ", ".join(f"{label!r} ({size:,})" for label, size in pairs) + rest)
    if sizes.min() == 1 and sizes.max() >= 10:
        say(f"warning: only one row has the label {classes[sizes.argmin()].item()!r}")
    if y.dtype.kind == "U":
        folded = Counter(label.casefold() for label in classes.tolist())
        if alike := [label for label in classes.tolist() if folded[label.casefold()] > 1]:
            say(f"warning: labels that differ only in letter case stay apart: {listing(alike)}")


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The options that the user set. The library has the defaults of the others."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _settings(args: argparse.Namespace, data: Dataset) -> dict[str, Any]:
    settings = _given(args, (*TASKS[args.task or "svc"], "tol", "max_iter", "progress"))
    settings["memory_budget"] = args.memory * 2**20
    if args.loss:
        settings["loss"] = args.loss.replace("-", "_")
    if args.class_weight:
        settings["class_weight"] = _class_weight(args.class_weight, data)
    if args.probability:
        settings["seed"] = args.seed
    return settings


def _units(args: argparse.Namespace, y: np.ndarray | None) -> dict[str, float]:
    """The target's standard deviation, for each setting of a regression that has its unit.

    C has none with a squared loss, which grows with the target as the penalty does.
    """
    if args.task not in REGRESSING or y is None:
        return {}
    names = {"tol", *TASKS[args.task]} - ({"C"} if "squared" in (args.loss or "") else set())
    return {name: float(np.ptp(y) and np.std(y)) or 1.0 for name in _DEFAULTS if name in names}


def _class_weight(items: list[str], data: Dataset) -> dict[str | float, float] | str:
    if items == ["balanced"]:
        return "balanced"
    weights = {}
    for item in items:
        label, _, weight = unicodedata.normalize("NFC", item).rpartition("=")
        try:
            key = parse_labels([label], type_of_labels(data.y), ".", str).item()
            weights[key] = float(weight)
        except ValueError:
            raise ValueError(
                f"--class-weight takes LABEL=WEIGHT, or balanced alone, not {item!r}"
            ) from None
    return weights


def _earlier_model(path: str, task: str, data: Dataset) -> Model:
    model = jaxsvm.load(path)
    if model.task != task or model.n_features != data.layout.width:
        raise ValueError(f"{path} is a model of another task or of other data")
    return model


def _fit(
    task: str, kernel: kernels.Kernel, X: Matrix, y: np.ndarray | None, **settings: Any
) -> tuple[Model, Status]:
    """The model, finished or not, and why the fit ended."""
    parameters = {
        name: settings.pop(name)
        for name in (*_PARAMETERS, "loss", "fit_intercept")
        if name in settings
    }
    try:
        model, shortfalls = train(
            FORMULATIONS[task].replace(**parameters), kernel, X, y, **settings
        )
    except FitInterrupted as interruption:
        return interruption.model, Status.INTERRUPTED
    # The inner fits of --probability can fail when the model's own did not.
    return model, shortfalls[0].status if shortfalls else Status.CONVERGED


def _report(
    model: Model, data: Dataset, settings: dict[str, Any], ending: Status, units: dict[str, float]
) -> None:
    """Each number is divided by its unit, if it has one, so it reads as its option is given."""
    shown = {name: settings[name] / units.get(name, 1) for name in _PARAMETERS if name in settings}
    chosen = (f", {name}={value:.6g}" for name, value in shown.items())
    show(
        "model", f"{model.task.replace('_', '-')}, {describe_kernel(model.kernel)}{''.join(chosen)}"
    )
    violation = np.max(model.info.kkt_violation) / units.get("tol", 1)
    detail = f", KKT violation {violation:.2g}" if np.isfinite(violation) else ""
    state = ending.name.lower().replace("_", " ")
    state = f"not converged ({state})" if ending else state
    show("status", f"{state}, {np.sum(model.info.iterations):,} iterations{detail}")
    show("support vectors", f"{len(model.dual_coef):,}")
    if ending in (Status.INTERRUPTED, Status.TIME_LIMIT):
        return  # scoring takes time that the user has refused
    show("training score", describe_score(model.task, jaxsvm.predict(model, data.X), data.y))
    if isinstance(model.kernel, kernels.Linear) and model.task != "svdd":
        for equation in equations(model, data.X):
            show("hyperplane", equation)


def _advice(ending: Status, path: str) -> str:
    cause, resumable, _ = ending.message.partition("Pass the model as warm_start")
    return cause + f"To go on, add --resume {shlex.quote(path)}" * bool(resumable)
