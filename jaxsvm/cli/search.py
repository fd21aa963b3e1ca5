"""`--cv` and `--tune`."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsvm.cli.arguments import KERNELS
from jaxsvm.cli.messages import say, show
from jaxsvm.cli.pictures import new_axes, write_picture
from jaxsvm.fit.training import prepare
from jaxsvm.kernels import RBF, Kernel
from jaxsvm.model import REGRESSORS
from jaxsvm.selection import GridScores, grid_search
from jaxsvm.validation import Matrix

_FOLDS = 5  # as in scikit-learn
_GAMMA_FACTORS = 4.0 ** np.arange(-2, 3)  # of "scale", in the steps of LIBSVM's grid.py


def search(
    args: argparse.Namespace,
    task: str,
    kernel: Kernel,
    X: Matrix,
    y: np.ndarray | None,
    **settings: Any,
) -> GridScores:
    """Cross-validate the settings. With `--tune`, C and gamma vary unless they were given."""
    ax = new_axes(args.heat_map) if args.heat_map else None
    Cs = args.Cs if args.tune and args.C is None else [args.C or 1.0]
    gammas = args.gammas
    if args.tune and KERNELS[args.kernel] and args.gamma is None and not gammas:
        usual = vars(prepare(task, RBF("scale"), X, y, None).kernel)["gamma"]
        gammas = [float(f"{usual * factor:.2g}") for factor in _GAMMA_FACTORS]
    kernels = [kernel.replace(gamma=gamma) for gamma in gammas] if gammas else [kernel]
    shared = {name: value for name, value in settings.items() if name not in ("C", "probability")}
    folds = args.cv or _FOLDS
    grid = grid_search(kernels, X, y, Cs, folds, task=task, **shared | {"seed": args.seed})

    measure = "R²" if task in REGRESSORS else "accuracy"
    best = grid.scores[kernels.index(grid.best_kernel), grid.Cs.index(grid.best_C)]
    tried = f", the best of {grid.mean.size} settings" * (grid.mean.size > 1)
    show(
        "cross-validation", f"{measure} {best.mean():.4f} ± {best.std():.4f}, {folds} folds{tried}"
    )
    _note_edge("C", grid.best_C, grid.Cs)
    _note_edge("gamma", getattr(grid.best_kernel, "gamma", None), gammas or ())
    if ax is not None:
        from jaxsvm.plots import plot_search  # needs matplotlib

        write_picture(plot_search(grid, ax=ax, name=f"cross-validated {measure}"), args.heat_map)
    return grid


def _note_edge(name: str, best: float | None, tried: Sequence[float]) -> None:
    if len(tried) > 2 and best in (tried[0], tried[-1]):
        say(f"note: the best {name} is at the edge of those tried; --{name}s can go further")
