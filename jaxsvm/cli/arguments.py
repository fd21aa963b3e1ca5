"""The commands and their options. Nothing here imports JAX or NumPy, so `--help` is instant."""

import argparse
import csv
import math
import unicodedata
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from jaxsvm import __version__
from jaxsvm.cli.messages import Exit

# For each task and kernel: the options that apply to it, named as its function or class has them.
_CLASSIFYING = ("class_weight", "multiclass", "probability")
TASKS = {
    "svc": ("C", "loss", "fit_intercept", *_CLASSIFYING),
    "nu-svc": ("nu", *_CLASSIFYING),
    "svr": ("C", "epsilon", "loss", "fit_intercept"),
    "nu-svr": ("C", "nu"),
    "quantile": ("C", "quantile", "fit_intercept"),
    "one-class": ("nu",),
    "svdd": ("nu",),
}
REGRESSING, DETECTING = ("svr", "nu-svr", "quantile"), ("one-class", "svdd")
_LOSSES = {
    "svc": ("hinge", "squared-hinge"),
    "svr": ("epsilon-insensitive", "squared-epsilon-insensitive"),
}
_CLASS_METRICS = ("accuracy", "balanced-accuracy", "f1", "auc")
_QUANTITY_METRICS = ("r2", "rmse", "mae")
KERNELS = {
    "rbf": ("gamma",),
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "sigmoid": ("gamma", "coef0"),
    "laplacian": ("gamma",),
    "matern32": ("gamma",),
    "matern52": ("gamma",),
    "chi2": ("gamma",),
    "cosine": (),
    "tanimoto": (),
    "precomputed": (),
}

_MODEL = "a model file, as train or import writes"
_DATA = "a table or LIBSVM data, gzipped or not"

_Number = TypeVar("_Number", int, float)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(Exit.USAGE, f"jaxsvm: error: {message} (see {self.prog} --help)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The command and its options. A wrong one ends the process with `Exit.USAGE`."""
    parser = _Parser(prog="jaxsvm", description="Support vector machines, from a data file.")
    parser.add_argument("--version", action="version", version=f"jaxsvm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    no_cache = "ignore JAX_COMPILATION_CACHE_DIR, JAX's cache of compiled code"
    parser.add_argument("--no-cache", action="store_true", help=no_cache)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.add_argument(
            "--no-cache", action="store_true", default=argparse.SUPPRESS, help=no_cache
        )
        own.set_defaults(module=module)
        return own

    _demo(command("demo", "demo", "solve textbook and real problems, and compare with cvxopt"))
    _train(command("train", "train", "fit a model to a data file"))
    _predict(command("predict", "predict", "print a prediction for each row of a data file"))
    _evaluate(command("evaluate", "evaluate", "compare a model's predictions with a file's labels"))
    info = command("info", "info", "describe a model file")
    info.add_argument("model", metavar="MODEL", help=_MODEL)
    _plot(command("plot", "plot", "draw a model's boundary, its predictions or its scores"))
    _export(command("export", "convert", "write a model in ONNX or in LIBSVM's format"))
    _import(command("import", "convert", "read a model in LIBSVM's format"))

    args = parser.parse_args(argv)
    if problem := _conflict(args):
        commands.choices[args.command].error(problem)
    return args


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        default="jaxsvm-demo",
        metavar="FOLDER",
        help="where to put the pictures (default: %(default)s)",
    )


def _train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA)
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    add = _reading(parser).add_argument
    add(
        "--label",
        type=_column,
        metavar="COLUMN",
        help="the column to predict, by name or by number from 1 (default: the last)",
    )
    add(
        "--label-type",
        choices=["number", "text"],
        help="how to read the labels (default: as numbers, if every label is one)",
    )
    add(
        "--use",
        type=_columns,
        action="extend",
        metavar="A,B,...",
        help="the only columns to use as features (default: all but the label and row numbers)",
    )
    add("--drop", type=_columns, action="extend", metavar="A,B,...", help="columns to leave out")
    add(
        "--missing",
        choices=["drop", "fill"],
        help="drop the rows that have a gap, or fill it with its column's median or commonest "
        "value (default: a gap is an error)",
    )
    add(
        "--scale",
        action="store_true",
        help="bring the features, and a regression's target, to one scale, which the model keeps",
    )

    add = parser.add_argument_group(
        "model",
        "In a regression, the defaults of -C, --epsilon and --tol are multiplied by the target's "
        "standard deviation. With --scale, so are the values that you give.",
    ).add_argument
    add(
        "--task",
        choices=TASKS,
        help="svc and nu-svc classify; svr, nu-svr and quantile regress; one-class and svdd find "
        "outliers (default: svc)",
    )
    add(
        "--kernel",
        choices=KERNELS,
        type=_kernel_name,
        help="the similarity of two rows (default: rbf, unless DATA is a precomputed kernel)",
    )
    add(
        "--gamma",
        type=_gamma,
        help="the kernel's coefficient: a number, scale or auto (default: scale, but 1 for "
        "polynomial and chi2)",
    )
    add("--degree", type=_whole(1), help="the polynomial kernel's power (default: 3)")
    add(
        "--coef0",
        type=float,
        help="the kernel's constant term (default: 1 for polynomial, 0 for sigmoid)",
    )
    add("-C", "--C", type=_positive, help="the cost of a training error (default: 1)")
    add("--hard-margin", action="store_true", help="allow no row inside the margin, in place of -C")
    add(
        "--nu",
        type=_positive,
        help="the largest share of margin errors or of outliers (default: 0.5)",
    )
    add("--epsilon", type=float, help="the largest error that costs svr nothing (default: 0.1)")
    add(
        "--quantile",
        type=_positive,
        help="the share of targets that --task quantile leaves below its fit (default: 0.5)",
    )
    add(
        "--loss",
        type=_dashed,
        choices=sum(_LOSSES.values(), ()),
        metavar="NAME",
        help="hinge or squared-hinge for svc, and epsilon-insensitive or "
        "squared-epsilon-insensitive for svr (default: not squared)",
    )
    add(
        "--no-intercept",
        dest="fit_intercept",
        action="store_false",
        default=None,
        help="hold the intercept at 0",
    )
    add(
        "--class-weight",
        action="append",
        metavar="LABEL=W",
        help="multiply a class's cost by W, repeated for each; or balanced, to weigh classes alike",
    )
    add(
        "--multiclass",
        choices=["ovo", "ovr"],
        help="fit many classes one-vs-one or one-vs-rest (default: ovo)",
    )
    add(
        "--probability",
        "--probabilities",
        action="store_true",
        default=None,
        help="also learn class probabilities",
    )

    add = parser.add_argument_group("cross-validation").add_argument
    add("--cv", type=_whole(2), metavar="FOLDS", help="also score on so many held-out folds")
    add("--tune", action="store_true", help="choose C and gamma, on 5 folds unless --cv is given")
    add(
        "--metric",
        type=_dashed,
        choices=_CLASS_METRICS + _QUANTITY_METRICS,
        help="what --cv reports and --tune optimises (default: accuracy, r2, or for quantiles "
        "the pinball loss)",
    )
    add(
        "--Cs",
        type=_grid,
        metavar="A,B,...",
        help="the values of C to try (default: 0.1,1,10,100, and further if the score rises)",
    )
    add(
        "--gammas",
        type=_grid,
        metavar="A,B,...",
        help="the values of gamma to try (default: 1/16 to 16 times scale, and further likewise)",
    )
    add("--heat-map", metavar="PICTURE", help="draw the scores of the search")
    add(
        "--seed",
        type=_whole(0),
        default=0,
        help="the seed that assigns rows to folds (default: %(default)s)",
    )

    add = parser.add_argument_group("solver").add_argument
    add("--tol", type=_positive, help="the KKT violation at which to stop (default: 0.001)")
    add(
        "--time-limit",
        type=_positive,
        metavar="SECONDS",
        help="stop after this time, and save MODEL.unfinished",
    )
    add(
        "--max-iter",
        type=_whole(0),
        metavar="STEPS",
        help="stop after so many steps, and save MODEL.unfinished",
    )
    add("--resume", metavar="UNFINISHED", help="start from a model of the same data")
    add(
        "--memory",
        type=_positive,
        default=1024,
        metavar="MIB",
        help="the memory for the solver's caches (default: %(default)s)",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar during a long fit (default: in a terminal)",
    )


def _predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("data", metavar="DATA", help=f"{_DATA}; labels are optional")
    add("-o", "--output", metavar="FILE", help="the file to write (default: standard output)")
    add("--scores", action="store_true", help="write CSV, with the decision function")
    add(
        "--probabilities",
        "--probability",
        action="store_true",
        help="write CSV, with each class's probability",
    )
    add("--csv", action="store_true", help="write CSV with a header, safe to open in a spreadsheet")
    add("--id", type=_column, metavar="COLUMN", help="write CSV, starting with this column of DATA")
    _reading(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("data", metavar="DATA", help=f"{_DATA}, with the true labels")
    add(
        "--label",
        type=_column,
        metavar="COLUMN",
        help="the column of true labels, by name or by number from 1 (default: as in training)",
    )
    add(
        "--outlier",
        metavar="LABEL",
        help="the label that marks true outliers (default: -1, or the rarer of two labels)",
    )
    _reading(parser)


def _plot(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("data", metavar="DATA", nargs="?", help="the rows to show (default: the support vectors)")
    add(
        "-o",
        "--output",
        required=True,
        metavar="PICTURE",
        help="the file to write, such as a .png, .svg or .pdf",
    )
    add(
        "--kind",
        choices=["boundary", "predicted", "scores"],
        help="draw the model in a plane, predicted against actual values, or each class's scores "
        "(default: boundary for two features, and otherwise whichever suits the task)",
    )
    add(
        "--features",
        type=_columns,
        action="extend",
        metavar="A,B",
        help="the plane's two features, by name or by number from 1; the rest are at their medians",
    )
    add(
        "--fill",
        choices=["score", "probability", "class", "none"],
        help="what shades the plane (default: score, or class if there are more than two)",
    )
    _reading(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the file to write: ONNX if it ends in .onnx, and otherwise a LIBSVM model, with any "
        "scaling in FILE.range",
    )
    add("--float64", action="store_true", help="make the ONNX graph take float64, not float32")
    _zero_based(add, "as in the training file, or else at 1")


def _import(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="LIBSVM_MODEL", help="a model that svm-train wrote")
    add("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    add(
        "--features",
        type=_whole(1),
        metavar="N",
        help="the number of features in the data (default: up to the model's highest index)",
    )
    _zero_based(add, "at 0 if the model has that index")


def _reading(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("data")
    add = group.add_argument
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row names the columns (default: judged from that row)",
    )
    add(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, a point or a comma (default: judged from the numbers)",
    )
    add(
        "--delimiter",
        type=_delimiter,
        metavar="MARK",
        help="what separates cells: a character, tab or space (default: judged from the rows)",
    )
    _zero_based(add, "judged from the file and any model")
    return group


def _zero_based(add: Callable[..., argparse.Action], default: str) -> None:
    add(
        "--zero-based",
        action=argparse.BooleanOptionalAction,
        help=f"whether LIBSVM's feature indices start at 0 or at 1 (default: {default})",
    )


def _conflict(args: argparse.Namespace) -> str | None:
    """Why an option would have no effect, if one would."""
    if args.command == "export":
        if not args.output.lower().endswith(".onnx"):
            return "--float64 is for an output that ends in .onnx" if args.float64 else None
        return None if args.zero_based is None else "--zero-based is for LIBSVM's format, not ONNX"
    if args.command == "plot" and args.kind in ("predicted", "scores"):
        return (
            "--features and --fill are for --kind boundary" if args.features or args.fill else None
        )
    return _training_conflict(args) if args.command == "train" else None


def _training_conflict(args: argparse.Namespace) -> str | None:
    """`_conflict` for `train`. Options that others imply are filled in."""
    task, kernel = args.task or "svc", args.kernel or "rbf"
    if args.hard_margin:
        if args.C is not None or task != "svc":
            return "--hard-margin is for --task svc, and takes the place of -C"
        args.C = math.inf
    for option, choice, table in (("task", task, TASKS), ("kernel", kernel, KERNELS)):
        for name in sorted(set().union(*table.values()) - set(table[choice])):
            if any(getattr(args, given, None) is not None for given in (name, f"{name}s")):
                lacking = "--no-intercept" if name == "fit_intercept" else name.replace("_", " ")
                return f"--{option} {choice} has no {lacking}"
    for name in ("C", "gamma"):
        if getattr(args, name) is not None and getattr(args, f"{name}s"):
            return f"give one {name} or --{name}s, not both"
    args.tune = bool(args.tune or args.Cs or args.gammas)
    if args.heat_map and not (args.tune and "C" in TASKS[task] and KERNELS[kernel]):
        return "--heat-map needs --tune, a task with a C and a kernel with a gamma"
    if args.gamma is not None or args.gammas or args.heat_map:
        args.kernel = kernel
    if task in DETECTING and (args.tune or args.cv):
        return f"--task {task} has no labels to cross-validate with"
    if args.loss and args.loss not in _LOSSES[task]:
        return f"--task {task} has the losses {' and '.join(_LOSSES[task])}"
    if args.metric and not (args.tune or args.cv):
        return "--metric needs --cv or --tune"
    if args.metric and args.metric not in (
        metrics := _QUANTITY_METRICS if task in REGRESSING else _CLASS_METRICS
    ):
        return f"--task {task} has the metrics {', '.join(metrics)}"
    if task == "svdd" and kernel == "precomputed":
        return "--task svdd needs features, not a precomputed kernel"
    if kernel == "precomputed" and (args.use or args.drop or args.missing):
        return "--use, --drop and --missing are for features, and a precomputed kernel has none"
    if task in REGRESSING and args.label_type == "text":
        return f"--task {task} needs labels that are numbers"
    if args.tune and args.resume:
        return "a search cannot be resumed: in place of --tune, give the C and gamma that it chose"
    return None


def _number(text: str, kind: type[_Number], valid: Callable[[_Number], bool], rule: str) -> _Number:
    try:
        if valid(value := kind(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not {rule}")


def _whole(least: int) -> Callable[[str], int]:
    return lambda text: _number(text, int, lambda n: n >= least, f"a whole number from {least}")


def _positive(text: str) -> float:
    return _number(text, float, lambda value: value > 0, "a positive number")


def _gamma(text: str) -> float | str:
    return text if text in ("scale", "auto") else _positive(text)


def _grid(text: str) -> list[float]:
    return sorted({_positive(word) for word in text.split(",")})


def _delimiter(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character, tab or space")
    return mark


def _kernel_name(text: str) -> str:
    return {"poly": "polynomial", "gaussian": "rbf"}.get(text.lower(), text.lower())


def _dashed(text: str) -> str:
    return text.lower().replace("_", "-")


def _columns(text: str) -> list[str | int]:
    return [_column(name.strip()) for name in next(csv.reader([text], skipinitialspace=True))]


def _column(text: str) -> str | int:
    """A name, or an index from 0. Users count columns from 1, as the reader's messages do."""
    if not text.removeprefix("-").isdecimal():
        return unicodedata.normalize("NFC", text)
    number = _number(text, int, bool, "a column: they count from 1")
    return number - (number > 0)
