"""`matvec` against the dense expression, and kernel wrappers against the same work by hand."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import OURS, Row, Settings, Table, against, isolated, once, timed

DENSE, BY_HAND = "the dense expression", "by hand"


def _times(function, *arguments) -> tuple[float, dict]:
    import jax

    first, warm, _ = timed(lambda: jax.block_until_ready(function(*arguments)))
    return warm, {"First call": measure.seconds(first), "Peak memory": measure.peak_memory()}


def _matvec(library: str, rows: int, features: int, gradient: bool) -> tuple[float, dict]:
    import jax
    import jax.numpy as jnp

    import jaxsvm

    def product(gamma, X, Z, v):
        if library == OURS:
            return jaxsvm.matvec(jaxsvm.kernels.RBF(gamma), X, Z, v)
        squared = (X * X).sum(1)[:, None] + (Z * Z).sum(1)[None] - 2 * X @ Z.T
        return jnp.exp(-gamma * squared) @ v

    rng = np.random.default_rng(0)
    given = 1 / features, *rng.normal(size=(2, rows, features)), rng.normal(size=rows)
    slopes = jax.grad(lambda *given: (product(*given) ** 2).sum(), (0, 1, 2, 3))
    return _times(jax.jit(slopes if gradient else product), *jax.device_put(given))


def _side_by_side(name: str, ours: Callable, by_hand: Callable) -> Row:
    """Calls take turns, since the two differ by less than the machine's speed does."""
    times = [[once(job)[0] for job in (ours, by_hand)] for _ in range(30)]
    return Row(name, *np.median(times, axis=0), BY_HAND)


def _deep(rows: int) -> Row:
    import jax

    import jaxsvm
    from jaxsvm.kernels import RBF, Mapped

    def network(x, layers):
        return jax.nn.tanh(x @ layers[0]) @ layers[1]

    def loss(kernel, X):
        model = jaxsvm.fit_svc(kernel, X[:rows], y[:rows])
        return jax.nn.softplus(-y[rows:] * jaxsvm.decision_function(model, X[rows:])).mean()

    rng, (X, y) = np.random.default_rng(0), cases.generated(2 * rows, 32)
    layers, y = (rng.normal(size=(32, 64)) / 6, rng.normal(size=(64, 16)) / 5), 2.0 * y - 1
    ours = jax.jit(jax.grad(lambda layers, X: loss(Mapped(RBF(0.1), network, layers), X)))
    by_hand = jax.jit(jax.grad(lambda layers, X: loss(RBF(0.1), network(X, layers))))
    jobs = (lambda f=f: jax.block_until_ready(f(layers, X)) for f in (ours, by_hand))
    return _side_by_side(f"Mapped, gradient through a fit of {rows:,} rows", *jobs)


def _columns(rows: int) -> Row:
    from jaxsvm import fit_svc, predict
    from jaxsvm.kernels import RBF, Columns

    (X, y), columns = cases.generated(rows, 40), np.arange(0, 40, 2)
    return _side_by_side(
        f"Columns, fit and prediction of {rows:,} rows",
        lambda: predict(fit_svc(Columns(RBF(), columns), X, y), X),
        lambda: predict(fit_svc(RBF(), X[:, columns], y), X[:, columns]),
    )


def run(settings: Settings) -> Iterator[Table]:
    size = 4000 if settings.quick else 20_000
    rows = [
        against(f"{d} features{', gradient' * grad}", _matvec, size, d, grad, libraries=[DENSE])
        for d in (3, 64)
        for grad in (False, True)
    ]
    yield Table(f"Warm matvec of {size:,} × {size:,} under jit", rows, each=2)
    rows = [isolated(_deep, 500), isolated(_columns, 5000)]
    yield Table("Kernel wrappers, warm", rows, each=1 / 1.2, has_peer=False)
