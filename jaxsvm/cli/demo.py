"""`jaxsvm demo`: problems solved by this library and by cvxopt, side by side."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import jax
import numpy as np

import jaxsvm
from jaxsvm.backend.types import Array
from jaxsvm.cli.messages import Exit, say
from jaxsvm.cli.paths import check_folder
from jaxsvm.cli.pictures import new_axes, write_picture
from jaxsvm.cli.scaling import scale_rows
from jaxsvm.extras import require
from jaxsvm.kernels import RBF, Kernel, Linear, Polynomial
from jaxsvm.labels import Labels
from jaxsvm.model import Model
from jaxsvm.plots import plot_model

_TOL = 1e-8  # far below the agreement asked for
_AGREEMENT = 1e-5  # cvxopt's interior point stops a little short of the bounds


class Problem(NamedTuple):
    """`y` is ±1, and `classes` names the two. With `test` rows, those are the ones scored."""

    name: str
    title: str
    kernel: Kernel
    C: float
    X: np.ndarray
    y: np.ndarray
    classes: tuple[str, str] = ("-1", "+1")
    features: tuple[str, ...] | None = None
    test: tuple[np.ndarray, np.ndarray] | None = None
    differentiate: bool = False


class Answer(TypedDict):
    """The reference's solution of a problem. `scores` are those of the training rows."""

    alpha: list[float]
    intercept: float
    objective: float
    scores: list[float]
    plane: NotRequired[dict[str, list[float]]]


def run(args: argparse.Namespace) -> Exit:
    """Solve each problem both ways, print the solutions and draw them. Returns the exit status."""
    folder = Path(args.output)
    problems = _problems()
    folder.mkdir(parents=True, exist_ok=True)
    check_folder(folder)
    agreements = []
    for problem, answer in zip(problems, _solve_by_cvxopt(problems), strict=True):
        model = jaxsvm.fit_svc(problem.kernel, problem.X, problem.y, problem.C, tol=_TOL)
        agrees = _compare(problem, model, answer)
        if problem.differentiate:
            agrees &= _compare_derivative(problem, answer)
        agreements.append(agrees)
        if model.n_features == 2:
            _draw(problem, model, folder / f"{problem.name}.png")
    print(f"The pictures are in {folder}.")
    if not all(agreements):
        say(f"error: jaxsvm and cvxopt disagree on {agreements.count(False)} of the problems")
        return Exit.ERROR
    print(f"jaxsvm and cvxopt agree to {_AGREEMENT:g} on all {len(problems)} problems.")
    return Exit.OK


def _problems() -> list[Problem]:
    datasets = require("sklearn.datasets", "all")
    iris, cancer = datasets.load_iris(), datasets.load_breast_cancer()
    X, y = datasets.make_classification(100, 2, n_redundant=0, flip_y=0, random_state=5)
    clusters = X, 2 * y - 1
    train, test = np.split(np.random.default_rng(0).permutation(len(cancer.data)), [400])
    scaled, shift, scale = scale_rows(cancer.data[train])
    benign = 2 * cancer.target - 1
    return [
        Problem(
            "iris",
            "Iris: linear kernel, hard margin",
            Linear(),
            math.inf,
            iris.data[:100, [0, 2]],
            2 * iris.target[:100] - 1,
            ("setosa", "versicolor"),
            ("sepal length (cm)", "petal length (cm)"),
        ),
        Problem("linear", "Two classes: linear kernel, C=100", Linear(), 100, *clusters),
        Problem("polynomial", "Two classes: (1 + x.z)^5, C=0.01", Polynomial(5), 0.01, *clusters),
        Problem(
            "gaussian", "Two classes: Gaussian, sigma=5, C=0.01", RBF.from_sigma(5), 0.01, *clusters
        ),
        Problem(
            "cancer",
            "Wisconsin breast cancer, 400 rows of 30 features: Gaussian, gamma=1/30, C=1",
            RBF(1 / 30),
            1,
            scaled,
            benign[train],
            test=((cancer.data[test] - shift) / scale, benign[test]),
            differentiate=True,
        ),
    ]


def _solve_by_cvxopt(problems: list[Problem]) -> list[Answer]:
    """The reference runs in a process of its own: the two packages never import each other."""
    requests = [
        {
            "X": problem.X.tolist(),
            "y": problem.y.tolist(),
            "kernel": type(problem.kernel).__name__.lower(),
            "params": dict(problem.kernel.parameters()),
            "C": str(problem.C),
        }
        for problem in problems
    ]
    done = subprocess.run(
        [sys.executable, "-m", "reference"],
        input=json.dumps(requests),
        capture_output=True,
        text=True,
        cwd=Path(jaxsvm.__file__).parents[1],  # the user's folder may have a "reference" of its own
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(f"the cvxopt reference failed: {last_line}")
    return json.loads(done.stdout)


def _compare(problem: Problem, ours: Model, answer: Answer) -> bool:
    """Print both solutions, and return whether they agree."""
    theirs = Model.from_dual(
        problem.kernel, problem.X, problem.y * answer["alpha"], answer["intercept"]
    )
    X, y = problem.test or (problem.X, problem.y)
    both = ours, theirs
    rows = {
        "dual objective": [f"{v:.7g}" for v in (ours.info.objective, answer["objective"])],
        "intercept": [f"{model.intercept:.6f}" for model in both],
        "support vectors": [str(len(model.dual_coef)) for model in both],
        f"{'test' if problem.test else 'training'} accuracy": [
            f"{(jaxsvm.predict(model, X) == y).sum()}/{len(y)}" for model in both
        ],
    }
    if isinstance(problem.kernel, Linear):
        weights = ours.weights, answer["plane"]["weights"] if "plane" in answer else theirs.weights
        rows["weights"] = [" ".join(f"{value:z.5f}" for value in w) for w in weights]
    error = np.abs(jaxsvm.decision_function(ours, X) - jaxsvm.decision_function(theirs, X)).max()
    _print_table(problem.title, rows)
    print(f"  scores differ by at most {error:.1e}\n", flush=True)
    same_objective = math.isclose(ours.info.objective, answer["objective"], rel_tol=_AGREEMENT)
    return bool(same_objective and error <= _AGREEMENT)


def _compare_derivative(problem: Problem, answer: Answer) -> bool:
    """Print the dual objective and its derivative in C, and return whether both sides agree."""

    def objective(C: jax.Array) -> Array:
        return jaxsvm.fit_svc(problem.kernel, problem.X, problem.y, C, tol=_TOL).info.objective

    with jax.enable_x64(True):
        value, derivative = map(float, jax.jit(jax.value_and_grad(objective))(float(problem.C)))
    # The optimum equals ½‖w‖² + C Σ hinge loss, so by the envelope theorem this is its derivative.
    hinge_loss = np.maximum(0, 1 - problem.y * np.array(answer["scores"])).sum()
    pairs = {
        "dual objective": (value, answer["objective"]),
        "derivative in C": (derivative, hinge_loss),
    }
    rows = {name: [f"{number:.7g}" for number in pair] for name, pair in pairs.items()}
    _print_table("The same fit under jax.jit, differentiated by jax.grad", rows)
    print("  cvxopt's derivative is the sum of its hinge losses\n", flush=True)
    return all(math.isclose(*pair, rel_tol=_AGREEMENT) for pair in pairs.values())


def _print_table(title: str, rows: dict[str, list[str]]) -> None:
    print(title)
    for name, (left, right) in {"": ["jaxsvm", "cvxopt"], **rows}.items():
        print(f"  {name:<18}{left:>18}{right:>18}")


def _draw(problem: Problem, model: Model, path: Path) -> None:
    named = model.replace(labels=Labels.of(problem.classes), feature_names=problem.features)
    y = np.where(problem.y > 0, problem.classes[1], problem.classes[0])
    ax = plot_model(named, problem.X, y, ax=new_axes(path))
    ax.set_title(problem.title, pad=26)
    write_picture(ax, path)
