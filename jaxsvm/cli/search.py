"""`--cv` and `--tune`."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsvm.cli import metrics
from jaxsvm.cli.arguments import KERNELS
from jaxsvm.cli.messages import say, show
from jaxsvm.cli.pictures import new_axes, write_picture
from jaxsvm.fit.training import prepare
from jaxsvm.kernels import RBF, Kernel
from jaxsvm.model import REGRESSORS
from jaxsvm.selection import DEFAULT_CS, GridScores, grid_search
from jaxsvm.validation import Matrix

_FOLDS = 5  # as in scikit-learn
_C_STEP, _GAMMA_STEP = 10.0, 4.0  # the second is that of LIBSVM's grid.py
_EXTENSIONS = 6  # of a default grid, each by one value of C or of gamma
_LEAST_GAIN = 1e-3  # a search goes on only for this relative gain, since a large C is slow


def search(
    args: argparse.Namespace,
    task: str,
    kernel: Kernel,
    X: Matrix,
    y: np.ndarray | None,
    cost_unit: float,
    time_left: Callable[[], float | None],
    **settings: Any,
) -> GridScores:
    """Cross-validate the settings. With `--tune`, C and gamma vary unless they were given.

    The default values of C are multiples of `cost_unit`. With `--scale`, those of `--Cs` are too.
    """
    ax = new_axes(args.heat_map) if args.heat_map else None
    shown_unit = cost_unit if args.scale else 1.0
    free_C = args.tune and args.C is None and not args.Cs and task != "nu_svc"
    free_gamma = args.tune and KERNELS[args.kernel] and args.gamma is None and not args.gammas
    Cs = [C * cost_unit for C in DEFAULT_CS] if free_C else [settings.get("C", 1.0)]
    Cs = [C * shown_unit for C in args.Cs] if args.Cs else Cs
    gammas = args.gammas or [None]
    if free_gamma:
        usual = vars(prepare(task, RBF("scale"), X, y, None).kernel)["gamma"]
        gammas = [_rounded(usual * _GAMMA_STEP**power) for power in range(-2, 3)]
    shared = {name: value for name, value in settings.items() if name not in ("C", "probability")}
    shared |= {"seed": args.seed, "score": args.metric and metrics.scorer(args.metric)}
    folds = args.cv or _FOLDS

    def kernels(gammas: Sequence[float | None]) -> tuple[Kernel, ...]:
        return tuple(kernel if gamma is None else kernel.replace(gamma=gamma) for gamma in gammas)

    def scores_of(gammas: Sequence[float | None], Cs: list[float]) -> np.ndarray:
        return grid_search(
            kernels(gammas), X, y, Cs, folds, task=task, time_limit=time_left(), **shared
        ).scores

    scores = scores_of(gammas, Cs)
    for _ in range(_EXTENSIONS):
        mean = scores.mean(2)
        if time_left() == 0 or np.isnan(mean).all():
            break
        if free_gamma and (side := _rising_edge(np.fmax.reduce(mean, 1))):
            gammas = sorted([*gammas, new := _rounded(gammas[-(side > 0)] * _GAMMA_STEP**side)])
            scores = np.concatenate([scores, scores_of([new], Cs)][::side], 0)
        elif free_C and (side := _rising_edge(np.fmax.reduce(mean, 0))):
            Cs = sorted([*Cs, new := Cs[-(side > 0)] * _C_STEP**side])
            scores = np.concatenate([scores, scores_of(gammas, [new])][::side], 1)
        else:
            break
    grid = GridScores(kernels(gammas), tuple(Cs), scores)

    measure = args.metric or (
        "pinball" if task == "quantile" else "r2" if task in REGRESSORS else "accuracy"
    )
    sign, measure = -1 if measure in metrics.ERRORS else 1, measure.replace("r2", "R²")
    best = sign * grid.scores[grid.kernels.index(grid.best_kernel), grid.Cs.index(grid.best_C)]
    tried = f", the best of {grid.mean.size} settings" * (grid.mean.size > 1)
    digits = ".6g" if sign < 0 else ".4f"  # an error has the target's unit, which can be tiny
    spread = f"{best.mean():{digits}} ± {best.std():{digits}}"
    show("cross-validation", f"{measure} {spread}, {folds} folds{tried}")
    for name, axis in ("gamma", 1), ("C", 0):
        if _rising_edge(np.fmax.reduce(grid.mean, axis)):
            say(f"note: the best {name} is at the edge of those tried; --{name}s can go further")
    if ax is not None:
        from jaxsvm.plots import plot_search  # needs matplotlib

        shown = GridScores(grid.kernels, tuple(C / shown_unit for C in Cs), scores)
        name = f"cross-validated {'negative ' * (sign < 0)}{measure}"
        write_picture(plot_search(shown, ax=ax, name=name), args.heat_map)
    return grid


def _rounded(gamma: float) -> float:
    return float(f"{gamma:.2g}")


def _rising_edge(scores: np.ndarray) -> int:
    """1 if the last score clearly beats the others, -1 if the first does, and otherwise 0."""
    for side in (1, -1) if len(scores) > 2 else ():
        *rest, edge = scores[::side]
        if edge > np.fmax.reduce(rest) + _LEAST_GAIN * abs(edge):
            return side
    return 0
