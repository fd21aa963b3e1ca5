"""C and a kernel's parameters, learned by descending the gradient of a cross-validated loss."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from jaxsvm.backend import compiled
from jaxsvm.backend.arrays import take
from jaxsvm.backend.engine import under_transform
from jaxsvm.backend.precision import float64
from jaxsvm.backend.types import Array, Tree
from jaxsvm.fit import fit_svc, fit_svr
from jaxsvm.fit.training import Training
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import checked_fields
from jaxsvm.model import Model
from jaxsvm.model.scoring import binary_scores
from jaxsvm.model.voting import opponents
from jaxsvm.selection.cross_validation import CrossValidation, Folds
from jaxsvm.solver.monitor import Monitor
from jaxsvm.sparse import SparseRows
from jaxsvm.validation import Checks, Table, Vector, is_scipy

_REACH = 12.0  # a positive parameter stays within a factor exp(12) of its start
_NEVER_NEGATIVE = object()


@dataclass(frozen=True)
class Tuned:
    """The learned kernel and C, and the model that they give on all rows.

    `losses` is the cross-validated loss at the start and after each step, without the penalty.
    """

    kernel: Kernel
    C: float
    model: Model
    losses: np.ndarray


def tune(
    kernel: Kernel,
    X: Table,
    y: Vector,
    C: float = 1.0,
    folds: Folds = 5,
    *,
    task: str = "svc",
    epsilon: float = 0.1,
    sample_weight: Vector | None = None,
    class_weight: dict | str | None = None,
    spread: float = 2.0,
    steps: int = 40,
    seed: int = 0,
    progress: bool | None = None,
    compile: bool | None = None,
) -> Tuned:
    """Learn C and every parameter of the kernel, by L-BFGS on a cross-validated loss.

    A classifier's loss is the log-loss of a sigmoid of its held-out scores, and a regression's is
    the logarithm of its held-out root mean square error. A parameter that starts positive is
    learned as its logarithm.

    Args:
        kernel: The kernel to start from.
        X: Dense or sparse rows.
        y: A label or target for each row.
        C: The C to start from.
        folds: A number of shuffled, stratified folds, or pairs of (train, test) indices.
        task: "svc" or "svr".
        epsilon: That of "svr". It is not learned.
        spread: How far a parameter, or its logarithm, is expected to move. It sets a Gaussian
            penalty, which keeps many parameters from overfitting the folds. `inf` turns it off.
        steps: The most steps of L-BFGS.
        seed: Chooses the folds.
        sample_weight, class_weight, progress: As for `fit_svc`.
        compile: As for `fit_svc`, in the fits on all rows. The gradient is always compiled.

    Returns:
        `Tuned`: the kernel, C, the model that they give on all rows, and the losses on the way.
    """
    if under_transform(kernel, X, y, C, sample_weight):
        raise TypeError("tune needs concrete arrays. Under a transform, differentiate fit_svc.")
    if task not in ("svc", "svr"):
        raise ValueError(f"task must be 'svc' or 'svr', but is {task!r}.")
    checks = Checks()
    C, spread = checks.number(C, "C"), checks.number(spread, "spread", most=np.inf)
    steps = int(checks.number(steps, "steps"))
    validation = CrossValidation(task, kernel, X, y, sample_weight, class_weight, folds, seed)
    whole = validation.whole
    if is_scipy(whole.X) and any(np.ndim(value) for _, value in whole.kernel.parameters()):
        raise ValueError("A gamma for each feature is learned on dense rows: pass X.toarray().")
    splits, trainings = validation.splits, validation.trainings([whole.kernel])

    def fit(kernel: Kernel, C: float) -> Model:
        if task == "svr":
            return fit_svr(kernel, X, y, C, epsilon, sample_weight, compile=compile)
        return fit_svc(kernel, X, y, C, sample_weight, class_weight=class_weight, compile=compile)

    fit(whole.kernel, C)  # it can say what is wrong with the start, which a traced fit cannot
    rows = SparseRows.from_scipy(whole.X) if is_scipy(whole.X) else whole.X
    n_classes = None if whole.labels is None else whole.n_classes
    with float64(), Monitor(steps, progress) as monitor:
        # The slope is that of the sigmoid. At 2, a row on its margin has probability 0.88.
        start = {"kernel": whole.kernel, "C": C, "slope": 2.0}
        data = jax.device_put((rows, whole.y, float(epsilon), _stack(whole, trainings, splits)))

        def loss(moves: Tree) -> tuple[Array, Tree]:
            return compiled.trace(_loss_and_gradient, moves, start, data, n_classes=n_classes)

        penalty = 1 / (spread**2 * np.count_nonzero(whole.weight))
        moves, losses = _descend(loss, start, penalty, steps, monitor)
        best = jax.tree.map(lambda value: np.asarray(value)[()], _moved(start, moves))
    kernel, C = best["kernel"], float(best["C"])
    return Tuned(kernel, C, fit(kernel, C), losses)


def _stack(whole: Training, trainings: list[Training], splits: list) -> tuple[np.ndarray, ...]:
    """Each fold's training weights, test rows and test weights. The last sum to 1 over all."""
    test_rows = np.zeros((len(splits), max(len(test) for _, test in splits)), np.int32)
    shares = np.zeros(test_rows.shape)
    for fold, (_, test) in enumerate(splits):
        test_rows[fold, : len(test)], shares[fold, : len(test)] = test, whole.weight[test]
    if not shares.any():
        raise ValueError("The test rows of the folds have no weight.")
    return np.stack([training.weight for training in trainings]), test_rows, shares / shares.sum()


def _descend(
    loss: Callable[[Tree], tuple[Array, Tree]],
    start: Tree,
    penalty: float,
    steps: int,
    monitor: Monitor,
) -> tuple[Tree, np.ndarray]:
    """The best moves from `start`, and the loss on the way."""
    origin, unravel = ravel_pytree(jax.tree.map(lambda value: np.zeros(np.shape(value)), start))
    seen: dict[bytes, float] = {}

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        held_out, tree = loss(unravel(jnp.asarray(point)))
        value, gradient = float(held_out), np.asarray(ravel_pytree(tree)[0])
        if not np.isfinite(value + gradient.sum()):
            if not seen:
                raise ValueError(
                    "The loss or its gradient is not finite at the start. Scale the features, "
                    "lower C, or check that the kernel has a derivative between equal points."
                )
            return max(seen.values()) + 1, 0 * point  # a fit failed: the line search backs off
        seen[point.tobytes()] = value
        return value + penalty * (point @ point) / 2, gradient + penalty * point

    def record(point: np.ndarray) -> None:
        if point.tobytes() in seen:
            path.append(point.copy())
        monitor.solved()

    path = [np.asarray(origin)]
    # Each evaluation fits every fold, and a change of 1e-4 in the loss is within the folds' noise.
    limits = {"maxiter": steps, "maxfun": 3 * steps, "maxls": 8, "ftol": 1e-4}
    minimize(objective, path[0], jac=True, method="L-BFGS-B", callback=record, options=limits)
    return unravel(jnp.asarray(path[-1])), np.array([seen[point.tobytes()] for point in path])


def _moved(start: Tree, moves: Tree) -> Tree:
    def move(value: Array, step: Array, mark: Array) -> Array:
        known = mark is _NEVER_NEGATIVE
        if not known and not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return value
        factor = jnp.exp(_REACH * jnp.tanh(step / _REACH))
        return jnp.where(known | jnp.all(value > 0), value * factor, value + step)

    return jax.tree.map(move, start, moves, start | {"kernel": start["kernel"].map_parts(_marked)})


def _marked(kernel: Kernel) -> Kernel:
    """The kernel with a mark in place of each parameter that must not become negative."""
    fields = (f for f in checked_fields(kernel) if f.metadata["sign"] != "any")
    return kernel.replace(**{f.name: _NEVER_NEGATIVE for f in fields if f.name != "degree"})


@jax.value_and_grad
def _loss_and_gradient(moves: Tree, start: Tree, data: tuple, n_classes: int | None) -> Array:
    X, y, epsilon, folds = data
    kernel, C, slope = (_moved(start, moves)[name] for name in ("kernel", "C", "slope"))

    def fold_loss(fold: tuple[Array, Array, Array]) -> Array:
        weight, test, share = fold
        if n_classes is None:
            model = fit_svr(kernel, X, y, C, epsilon, weight)
            return (share * (binary_scores(model, take(X, test)) - y[test]) ** 2).sum()
        model = fit_svc(kernel, X, y, C, weight, n_classes=n_classes)
        logits = slope * _margins(binary_scores(model, take(X, test)), y[test], n_classes)
        smoothing = 1 / (len(y) + 2)  # as in Platt's targets: it keeps the slope finite
        return (share * (jax.nn.softplus(-logits) + smoothing * logits).mean(1)).sum()

    total = lax.map(fold_loss, folds).sum()
    return total if n_classes else jnp.log(total + 1e-300) / 2


def _margins(scores: Array, y: Array, n_classes: int) -> Array:
    """The score of each row's own class against each other class."""
    if n_classes == 2:
        return jnp.where(y > 0, scores, -scores)[:, None]
    pair, sign = (jnp.asarray(table)[y] for table in opponents(n_classes))
    return jnp.take_along_axis(scores, pair, 1) * sign
