"""Gradients through training, and batches of fits."""

import importlib.util
from collections.abc import Iterator

import numpy as np

from benchmarks import cases, measure
from benchmarks.measure import SKLEARN, Row, Settings, Table, against, isolated, timed

_HELD_OUT, _C, _GAMMA = 500, 1.0, 0.1


def _problem(settings: Settings, rows: int) -> tuple[np.ndarray, ...]:
    X, y = cases.first_rows(settings.data, rows + _HELD_OUT)
    return X[:rows], 2.0 * y[:rows] - 1, X[rows:], 2.0 * y[rows:] - 1


def gradient_times(settings: Settings, rows: int) -> tuple[float, float, float, dict]:
    """The fit alone, and a held-out loss with its gradient in C and gamma: first, and warm."""
    import jax

    import jaxsvm

    def fit(C, gamma, X, y):
        return jaxsvm.fit_svc(jaxsvm.kernels.RBF(gamma), X, y, C=C)

    def loss(C, gamma, X, y, X_test, y_test):
        scores = jaxsvm.decision_function(fit(C, gamma, X, y), X_test)
        return jax.nn.softplus(-y_test * scores).mean()

    with jax.enable_x64(True):
        given = jax.device_put((_C, _GAMMA, *_problem(settings, rows)))
        fitter, gradient = jax.jit(fit), jax.jit(jax.value_and_grad(loss, (0, 1)))
        alone = timed(lambda: jax.block_until_ready(fitter(*given[:4])))[1]
        first, both, (_, slopes) = timed(lambda: jax.block_until_ready(gradient(*given)))
        temporary = gradient.lower(*given).compile().memory_analysis().temp_size_in_bytes
    details = {
        "First call": measure.seconds(first),
        "Gradient": "{:.4f}, {:.4f}".format(*slopes),
        "Peak memory": measure.peak_memory(),
        "Reserved by XLA / n × n": f"{temporary / 2**20:.0f} / {8 * rows**2 / 2**20:.0f} MiB",
    }
    return alone, first, both, details


def _qpax(settings: Settings, rows: int) -> tuple[float, str]:
    import jax
    import jax.numpy as jnp
    import qpax

    import jaxsvm

    def loss(C, gamma, X, y, X_test, y_test):
        kernel, identity = jaxsvm.kernels.RBF(gamma), jnp.eye(rows)
        K = jaxsvm.gram(kernel, X)
        bounds = jnp.vstack([-identity, identity]), jnp.repeat(jnp.array([0, C]), rows)
        alpha = qpax.solve_qp_primal(
            y[:, None] * K * y, -jnp.ones(rows), y[None], jnp.zeros(1), *bounds
        )
        freedom = jax.lax.stop_gradient(jnp.minimum(alpha, C - alpha) > 1e-3 * C)
        intercept = (freedom * (y - K @ (alpha * y))).sum() / freedom.sum()
        scores = jaxsvm.gram(kernel, X_test, X) @ (alpha * y) + intercept
        return jax.nn.softplus(-y_test * scores).mean()

    with jax.enable_x64(True):
        given = jax.device_put((_C, _GAMMA, *_problem(settings, rows)))
        gradient = jax.jit(jax.value_and_grad(loss, (0, 1)))
        _, warm, (_, slopes) = timed(lambda: jax.block_until_ready(gradient(*given)))
    return warm, "{:.4f}, {:.4f}".format(*slopes)


def _batch(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    X, y = cases.first_rows(settings.data, 15_000)
    rng = np.random.default_rng(0)
    rows = np.array([rng.choice(len(X), 50, replace=False) for _ in range(1000)])
    return X[rows], y[rows]


def batch_times(settings: Settings) -> tuple[float, float, int]:
    """A `vmap` of small fits, first and warm, and how many converged."""
    import jax

    import jaxsvm

    X, y = _batch(settings)
    fit = jax.jit(jax.vmap(lambda X, y: jaxsvm.fit_svc(jaxsvm.kernels.RBF(_GAMMA), X, y)))
    first, warm, models = timed(lambda: jax.block_until_ready(fit(X, y)))
    return first, warm, int(models.info.converged.sum())


def _many_fits(library: str, settings: Settings) -> tuple[float, dict]:
    if library == SKLEARN:
        model, tasks = (
            measure.estimator(library, gamma=_GAMMA),
            list(zip(*_batch(settings), strict=True)),
        )
        return timed(lambda: [model.fit(*task) for task in tasks])[1], {}
    first, warm, converged = batch_times(settings)
    return warm, {"First call": measure.seconds(first), "Converged": f"{converged}"}


def run(settings: Settings) -> Iterator[Table]:
    ours = {
        n: isolated(gradient_times, settings, n)
        for n in ([1000] if settings.quick else [500, 1000, 3000, 15_000])
    }
    rows = [
        Row(f"{n:,} rows", both, alone, "our fit", more)
        for n, (alone, _, both, more) in ours.items()
    ]
    yield Table("Value and gradient, against the fit alone", rows, each=1 / 3, has_peer=False)
    if importlib.util.find_spec("qpax") and not settings.quick:
        elapsed, slopes = isolated(_qpax, settings, 1000)
        row = Row("1,000 rows", ours[1000][2], elapsed, "qpax", {"The peer's gradient": slopes})
        yield Table("Value and gradient, against qpax", [row], each=50)
    row = against("1,000 fits of 50 rows", _many_fits, settings, libraries=[SKLEARN])
    yield Table("vmap, against a loop", [row], each=15)
