"""On messy data, every way to fit and to score agrees with plain float64 mathematics.

Each new combination of task, kernel and shape compiles, so the default profile takes a sample of
them, with all the small concrete ones, which share their programs. The `thorough` profile takes
many more.
"""

import functools
import itertools
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import event, given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import jaxsvm
from jaxsvm import Status, kernels, testing
from tests.problems import TASKS, fit

TOL, FEATURES = 1e-3, 4
THOROUGH = settings().max_examples > 100
EXAMPLES = settings(max_examples=30 if THOROUGH else 6)
# Rows and all columns. The sparse shapes are just large enough not to be made dense.
SHAPES = {
    "small": (60, FEATURES),
    "wide": (60, 24),
    "large": (1100, FEATURES),
    "sparse": (60, 20_000),
    "large sparse": (1100, 1000),
}


def distance_kernel(profile):
    return lambda X, Z, gamma: profile(np.sqrt(gamma * cdist(X, Z, "sqeuclidean")))


def matern52(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)


def cauchy(x, z, gamma):
    return 1 / (1 + gamma * ((x - z) ** 2).sum())


# From a gamma to a kernel, and its Gram matrix by exact differences.
KERNELS = {
    "rbf": (kernels.RBF, distance_kernel(lambda r: np.exp(-(r**2)))),
    "laplacian": (kernels.Laplacian, distance_kernel(lambda r: np.exp(-r))),
    "matern32": (
        kernels.Matern32,
        distance_kernel(lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
    ),
    "matern52": (kernels.Matern52, distance_kernel(matern52)),
    "mixture": (
        lambda gamma: 3.0 * kernels.RBF(gamma) + kernels.Matern52(gamma) * kernels.RBF(gamma / 4),
        distance_kernel(lambda r: 3 * np.exp(-(r**2)) + matern52(r) * np.exp(-(r**2) / 4)),
    ),
    "custom": (
        functools.partial(kernels.Custom, cauchy),
        distance_kernel(lambda r: 1 / (1 + r**2)),
    ),
    "linear": (lambda _: kernels.Linear(), lambda X, Z, _: X @ Z.T),
    "polynomial": (
        functools.partial(kernels.Polynomial, 2),
        lambda X, Z, gamma: (gamma * X @ Z.T + 1) ** 2,
    ),
    "sigmoid": (kernels.Sigmoid, lambda X, Z, gamma: np.tanh(gamma * X @ Z.T)),
}
BY_DISTANCE = list(KERNELS)[:6]


def combinations(shape, count, names=KERNELS):
    """`count` pairs of task and kernel, which differ from one shape to the next."""
    names = [name for name in names if name != "custom" or "sparse" not in shape]
    first = 4 * list(SHAPES).index(shape)
    pairs = zip(itertools.cycle(TASKS), itertools.cycle(names))
    return [(shape, *pair) for pair in itertools.islice(pairs, first, first + count)]


@st.composite
def problems(draw, shape, task, name, float32=False):
    rows, width = SHAPES[shape]
    clean = testing.regression_data if task.endswith("svr") else testing.overlapping_data
    X, y = draw(testing.messy(clean(rows, FEATURES if "sparse" in shape else width, (0.5, 2))))
    if "sparse" in shape:  # two categories, whose columns lie apart
        columns = np.random.default_rng(0).integers(1, 20, (rows, 2)) * [1, 40] + FEATURES
        X = np.pad(X, ((0, 0), (0, width - FEATURES)))
        X[np.arange(rows)[:, None], columns] = 1
    weight = draw(st.just(np.ones(rows)) | testing.wide_weights(rows))
    gamma = 10 ** draw(st.floats(-1.5, 0.5))
    if name not in BY_DISTANCE:
        gamma /= (X * X).sum(1).mean()
    parameters = {"sample_weight": weight}
    if task in ("svc", "svr", "nu_svr"):
        parameters["C"] = 10 ** draw(st.floats(-2, 3))
    if task in ("nu_svc", "nu_svr", "one_class"):
        most = 2 * min(weight[y > 0].sum(), weight[y < 0].sum()) / weight.sum()
        parameters["nu"] = draw(st.floats(0.1, 0.9)) * (most if task == "nu_svc" else 1)
    given = X, y, gamma, parameters
    return jax.tree.map(lambda a: np.float32(a).astype(float), given) if float32 else given


def as_given(shape, X):
    return scipy.sparse.csr_array(X) if "sparse" in shape else X


def exact_gram(name, gamma):
    def function(X, Z):
        X, Z = (scipy.sparse.csr_array(rows).toarray().astype(float) for rows in (X, Z))
        used = X.any(0) | Z.any(0)
        return KERNELS[name][1](X[:, used], Z[:, used], gamma)

    return function


def exact_scores(name, gamma, model, X):
    """The scores, and the sum of the sizes of their terms, which rounding is in proportion to."""
    if name == "linear":
        K, coef = X, np.asarray(model.weights, float)
    else:
        K, coef = exact_gram(name, gamma)(X, X[model.support]), np.asarray(model.dual_coef, float)
    return K @ coef + float(model.intercept), abs(K) @ abs(coef) + abs(float(model.intercept))


def check_fit(name, gamma, model, X, y, parameters):
    """A fit that says that it converged did. Where float64 is ample, it must say so."""
    status = model.info.status
    event(f"status {status.name}")
    if status == Status.CONVERGED:
        gram = None if name == "linear" else exact_gram(name, gamma)
        testing.check_kkt(model, X, y, tol=TOL, gram_function=gram, **parameters)
    elif name in BY_DISTANCE and model.task != "nu_svc":
        assert status in (Status.ROUNDED, Status.NEEDS_FLOAT64)


CONCRETE = [("small", task, name) for task in TASKS for name in KERNELS]
for shape, few, many in ("wide", 2, 9), ("large", 1, 14), ("sparse", 1, 8), ("large sparse", 0, 4):
    CONCRETE += combinations(shape, many if THOROUGH else few)


@pytest.mark.parametrize(("shape", "task", "name"), CONCRETE)
@EXAMPLES
@given(data=st.data())
def test_concrete_fits_and_scores(shape, task, name, data):
    X, y, gamma, parameters = data.draw(problems(shape, task, name))
    with warnings.catch_warnings(action="ignore", category=jaxsvm.ConvergenceWarning):
        model = fit(task, KERNELS[name][0](gamma), as_given(shape, X), y, **parameters)
    check_fit(name, gamma, model, X, y, parameters)
    expected, size = exact_scores(name, gamma, model, X)
    error = abs(jaxsvm.decision_function(model, as_given(shape, X)) - expected)
    assert (error <= 1e-7 + 1e-13 * size).all()
    if task.endswith("svc"):
        clear = abs(expected) > 1e-7 + 1e-13 * size
        assert (jaxsvm.predict(model, as_given(shape, X)) == np.sign(expected))[clear].all()


@functools.cache
def traced_fit(task):
    @jax.jit
    def fit_and_score(kernel, X, y, parameters):
        model = fit(task, kernel, X, y, **parameters)
        return model, jaxsvm.decision_function(model, X)

    return fit_and_score


TRACED = combinations("small", 18 if THOROUGH else 2) + combinations("wide", 9 if THOROUGH else 1)
TRACED += combinations("sparse", 5 if THOROUGH else 1, ["rbf", "linear", "laplacian"])
TRACED += THOROUGH * (combinations("large", 4) + combinations("large sparse", 1))


@pytest.mark.parametrize(("shape", "task", "name"), TRACED)
@pytest.mark.parametrize("x64", [False, True] if THOROUGH else [False])
@EXAMPLES
@given(data=st.data())
def test_traced_fits_and_scores(shape, task, name, x64, data):
    X, y, gamma, parameters = data.draw(problems(shape, task, name, float32=not x64))
    rows = jaxsvm.Model.from_dual(
        kernels.Linear(), as_given(shape, X), y * 0 + 1, 0
    ).support_vectors
    with jax.enable_x64(x64):
        model, scores = jax.device_get(
            traced_fit(task)(KERNELS[name][0](gamma), rows, y, parameters)
        )
    check_fit(name, gamma, model, X, y, parameters)
    if model.info.status not in (Status.CONVERGED, Status.ROUNDED):
        assert np.isnan(scores).all()
        return
    expected, size = exact_scores(name, gamma, model, X)
    assert (abs(scores - expected) <= 1e-7 + 64 * np.finfo(scores.dtype).eps * size).all()


@jax.jit
def value_and_slopes(model, x):
    def score(kernel, x):
        return jaxsvm.decision_function(model.replace(kernel=kernel), x)

    value, slopes = jax.value_and_grad(score, (0, 1))(model.kernel, x)
    return value, *slopes


SLOPES = [("small", "rbf"), ("wide", "laplacian"), ("sparse", "rbf")]
if THOROUGH:
    SLOPES = [(shape, name) for shape in list(SHAPES)[:4] for name in BY_DISTANCE[:4]]


@pytest.mark.parametrize(("shape", "name"), SLOPES)
@EXAMPLES
@given(data=st.data())
def test_gram_matrices_and_derivatives(shape, name, data, either_precision):
    X, y, gamma, _ = data.draw(problems(shape, "svc", name, float32=not either_precision))
    kernel, rows = KERNELS[name][0](gamma), as_given(shape, X)
    np.testing.assert_allclose(jaxsvm.gram(kernel, rows), exact_gram(name, gamma)(X, X), atol=1e-10)

    x = X[data.draw(st.integers(0, len(X) - 1))].copy()
    x[:FEATURES] = np.float32(x[:FEATURES] + 0.25)
    value, by_kernel, by_x = value_and_slopes(jaxsvm.Model.from_dual(kernel, rows, y, 0.0), x)
    step, squared = 1e-6, ((x - X) ** 2).sum(1)
    above, at, below = (
        exact_gram(name, gamma * factor)(x[None], X)[0] for factor in (1 + step, 1, 1 - step)
    )
    by_gamma = y * (above - below) / (2 * step * gamma)
    terms = (2 * gamma * by_gamma / np.where(squared > 0, squared, 1))[:, None] * (x - X)
    rtol = 1e-7 if either_precision else 1e-5
    assert abs(value - y @ at) <= rtol * (1 + at.sum())
    assert abs(by_kernel.gamma - by_gamma.sum()) <= rtol * (1 / gamma + abs(by_gamma).sum())
    assert abs(by_x - terms.sum(0)).max() <= rtol * (1 + abs(terms).sum())
