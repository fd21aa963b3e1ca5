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
_CLASS_METRICS, _QUANTITY_METRICS = (
    ("accuracy", "balanced-accuracy", "f1", "auc"),
    ("r2", "rmse", "mae"),
)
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

    demo = command("demo", "demo", "solve textbook and real problems, and compare with cvxopt")
    demo.add_argument(
        "-o",
        "--output",
        default="jaxsvm-demo",
        metavar="FOLDER",
        help="for the pictures (%(default)s)",
    )
    train = command("train", "train", "fit a model to a data file")
    _train(train)
    _predict(command("predict", "predict", "print a prediction for each row of a data file"))
    _evaluate(command("evaluate", "evaluate", "compare a model's predictions with a file's labels"))
    command("info", "info", "describe a model file").add_argument("model", metavar="MODEL")
    _plot(command("plot", "plot", "draw a model's boundary, its predictions or its scores"))
    export = command("export", "convert", "write a model in ONNX or in LIBSVM's format")
    export.add_argument("model", metavar="MODEL")
    export.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="ONNX if it ends in .onnx"
    )
    export.add_argument("--float64", action="store_true", help="ONNX takes float64 rows (float32)")
    _zero_based(export.add_argument)
    adopt = command("import", "convert", "read a model in LIBSVM's format")
    adopt.add_argument("model", metavar="LIBSVM_MODEL")
    adopt.add_argument("-o", "--output", required=True, metavar="MODEL")
    adopt.add_argument(
        "--features", type=_whole(1), metavar="N", help="the data's width (the highest index used)"
    )
    _zero_based(adopt.add_argument)

    args = parser.parse_args(argv)
    if args.command == "train" and (problem := _conflict(args)):
        train.error(problem)
    return args


def _train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a table or LIBSVM data, gzipped or not")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    add = _reading(parser).add_argument
    add("--label", type=_column, metavar="COLUMN", help="a name, or a number from 1 (the last)")
    add("--label-type", choices=["number", "text"], help="(number, if every label is one)")
    add(
        "--use", type=_columns, action="extend", metavar="A,B,...", help="the feature columns (all)"
    )
    add("--drop", type=_columns, action="extend", metavar="A,B,...", help="columns to leave out")
    add(
        "--missing", choices=["drop", "fill"], help="drop rows with gaps, or fill the gaps (refuse)"
    )
    add("--scale", action="store_true", help="standardise the features, and a regression's target")

    add = parser.add_argument_group("model").add_argument
    add("--task", choices=TASKS, help="svc classifies and svr regresses (svc)")
    add("--kernel", choices=KERNELS, type=_kernel_name, help="(rbf, unless DATA is precomputed)")
    add("--gamma", type=_gamma, help="a number, scale or auto (scale; for polynomial, 1)")
    add("--degree", type=_whole(1), help="of a polynomial (3)")
    add("--coef0", type=float, help="(1 for polynomial, 0 for sigmoid)")
    add("-C", "--C", type=_positive, help="the cost of an error (1; times the target's deviation)")
    add("--hard-margin", action="store_true", help="allow no margin error")
    add("--nu", type=_positive, help="the largest fraction of margin errors (0.5)")
    add("--epsilon", type=float, help="the regression error that costs nothing (0.1 deviations)")
    add("--quantile", type=_positive, help="the share of targets below a quantile's fit (0.5)")
    add(
        "--loss",
        type=_dashed,
        choices=sum(_LOSSES.values(), ()),
        metavar="NAME",
        help="squared-hinge or squared-epsilon-insensitive (not squared)",
    )
    add(
        "--no-intercept",
        dest="fit_intercept",
        action="store_false",
        default=None,
        help="hold the intercept at 0",
    )
    add("--class-weight", action="append", metavar="LABEL=W", help="repeatable; or balanced")
    add("--multiclass", choices=["ovo", "ovr"], help="one-vs-one or one-vs-rest (ovo)")
    add(
        "--probability",
        "--probabilities",
        action="store_true",
        default=None,
        help="also learn class probabilities",
    )

    add = parser.add_argument_group("cross-validation").add_argument
    add("--cv", type=_whole(2), metavar="FOLDS", help="also score on held-out folds")
    add("--tune", action="store_true", help="choose C and gamma, on 5 folds unless --cv is given")
    add(
        "--metric",
        type=_dashed,
        choices=_CLASS_METRICS + _QUANTITY_METRICS,
        help="what to report and to optimise (accuracy or r2)",
    )
    add("--Cs", type=_grid, metavar="A,B,...", help="values of C to try (0.1,1,10,100)")
    add("--gammas", type=_grid, metavar="A,B,...", help="values of gamma to try (around scale)")
    add("--heat-map", metavar="PICTURE", help="draw the scores of the search")
    add("--seed", type=_whole(0), default=0, help="chooses the folds (%(default)s)")

    add = parser.add_argument_group("solver").add_argument
    add("--tol", type=_positive, help="the KKT violation to reach (0.001)")
    add("--time-limit", type=_positive, metavar="SECONDS", help="then save MODEL.unfinished")
    add("--max-iter", type=_whole(0), metavar="STEPS", help="the same, after so many steps")
    add("--resume", metavar="UNFINISHED", help="start from a model of the same data")
    add("--memory", type=_positive, default=1024, metavar="MIB", help="for caches (%(default)s)")
    add("--progress", action=argparse.BooleanOptionalAction, help="(in a terminal)")


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA", help="labels are optional")
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="(standard output)")
    add("--scores", action="store_true", help="CSV, with the decision function")
    add("--probabilities", "--probability", action="store_true", help="CSV, with probabilities")
    add("--csv", action="store_true", help="CSV with a header, safe to open in a spreadsheet")
    add("--id", type=_column, metavar="COLUMN", help="CSV, starting with this column of DATA")
    _reading(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("data", metavar="DATA", help="rows with their true labels")
    add("--label", type=_column, metavar="COLUMN", help="the true labels (as in training)")
    add("--outlier", metavar="LABEL", help="the label of true outliers (-1, or the rarer of two)")
    _reading(parser)


def _plot(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("data", metavar="DATA", nargs="?", help="points to show (the support vectors)")
    add("-o", "--output", required=True, metavar="PICTURE", help="such as a .png, .svg or .pdf")
    add(
        "--kind",
        choices=["boundary", "predicted", "scores"],
        help="(boundary, if there are two features)",
    )
    add(
        "--features",
        type=_columns,
        action="extend",
        metavar="A,B",
        help="the two features of the plane",
    )
    add("--fill", choices=["score", "probability", "class", "none"], help="(score, or class)")
    _reading(parser)


def _reading(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("data")
    add = group.add_argument
    add("--header", action=argparse.BooleanOptionalAction, help="(judged from the first row)")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , (judged from the numbers)")
    add("--delimiter", type=_delimiter, metavar="MARK", help="a character, tab or space (judged)")
    _zero_based(add)
    return group


def _zero_based(add: Callable[..., argparse.Action]) -> None:
    add("--zero-based", action=argparse.BooleanOptionalAction, help="LIBSVM indices start at 0")


def _conflict(args: argparse.Namespace) -> str | None:
    """An option that would have no effect is refused. Those that imply others are filled in."""
    task, kernel = args.task or "svc", args.kernel or "rbf"
    if args.hard_margin:
        if args.C is not None or task != "svc":
            return "--hard-margin is for --task svc, and takes the place of -C"
        args.C = math.inf
    for option, choice, table in (("task", task, TASKS), ("kernel", kernel, KERNELS)):
        for name in sorted(set().union(*table.values()) - set(table[choice])):
            if any(getattr(args, given, None) is not None for given in (name, f"{name}s")):
                return f"--{option} {choice} has no {name.replace('_', ' ')}"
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
    return [
        _column(unicodedata.normalize("NFC", name.strip())) for name in next(csv.reader([text]))
    ]


def _column(text: str) -> str | int:
    """A name, or an index from 0. Users count columns from 1, as the reader's messages do."""
    if not text.removeprefix("-").isdecimal():
        return text
    number = _number(text, int, bool, "a column: they count from 1")
    return number - (number > 0)
