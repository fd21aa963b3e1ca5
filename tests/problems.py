"""Data, kernels and formulations that the tests share, each with its twin in the reference.

JAX compiles once for each shape, so tests keep to these sizes and vary the values.
"""

import functools
import pickle

import jax.numpy as jnp
import numpy as np

import reference
from jaxsvm import kernels
from tests import routes

FEATURES = 3
SMALL = 60  # rows: the solver that holds the whole Gram matrix
LARGE = 400  # rows: three working sets of the solver that `early_decomposition` selects
TASKS = ("svc", "nu_svc", "svr", "nu_svr", "one_class")
PARAMETERS = {
    "svc": {"C": 2.0},
    "nu_svc": {"nu": 0.5},
    "svr": {"C": 2.0, "epsilon": 0.1},
    "nu_svr": {"C": 2.0, "nu": 0.4},
    "one_class": {"nu": 0.3},
}


def clouds(rows=SMALL, seed=0, features=FEATURES, distance=0.7):
    """Two overlapping classes of equal size, labelled ±1."""
    rng = np.random.default_rng(seed)
    y = np.where(np.arange(rows) % 2, 1.0, -1.0)
    X = rng.normal(size=(rows, features))
    X[:, 0] += distance * y
    return X, y


def data_for(task, rows=SMALL, seed=0):
    X, y = clouds(rows, seed)
    if task.endswith("svr"):
        y = np.sin(2 * X[:, 1]) + 0.3 * y
    return X, y


def cauchy(x, z, params):
    return 1 / (1 + params["gamma"] * jnp.sum((x - z) ** 2))


def _cauchy_gram(X, Z, gamma):
    return 1 / (1 + reference.kernels.squared_distances(X, Z, gamma))


def _twin(ours, theirs):
    return lambda gamma: (ours(gamma), functools.partial(theirs, gamma=gamma))


def _per_feature(gamma):
    return gamma * np.array([0.5, 1.0, 2.0])


_of = reference.kernels
# From a gamma to a kernel, and to the reference's function for its Gram matrix.
KERNELS = {
    "linear": lambda _: (kernels.Linear(), _of.linear),
    "polynomial": _twin(
        functools.partial(kernels.Polynomial, 2), functools.partial(_of.polynomial, degree=2)
    ),
    "sigmoid": _twin(
        functools.partial(kernels.Sigmoid, coef0=-0.3), functools.partial(_of.sigmoid, coef0=-0.3)
    ),
    "rbf": _twin(kernels.RBF, _of.rbf),
    "per-feature": lambda gamma: KERNELS["rbf"](_per_feature(gamma)),
    "laplacian": _twin(kernels.Laplacian, _of.laplacian),
    "matern32": _twin(kernels.Matern32, _of.matern32),
    "matern52": _twin(kernels.Matern52, _of.matern52),
    "combined": lambda gamma: (
        2.0 * kernels.RBF(gamma) + kernels.Matern52(gamma) * kernels.Polynomial(1, gamma),
        lambda X, Z: (
            2 * _of.rbf(X, Z, gamma) + _of.matern52(X, Z, gamma) * _of.polynomial(X, Z, 1, gamma)
        ),
    ),
    "custom": _twin(lambda gamma: kernels.Custom(cauchy, {"gamma": gamma}), _cauchy_gram),
}
SEMIDEFINITE = [name for name in KERNELS if name != "sigmoid"]


def fit(task, kernel, X, y, **settings):
    data = (X,) if task == "one_class" else (X, y)
    return routes.fit(task, kernel, *data, **settings)


def solve(task, K, y, **settings):
    """The reference's solution, whose scores are K @ coef + intercept."""
    return _solve(pickle.dumps((task, K, y, settings)))


@functools.lru_cache(256)  # each route asks for the same problems
def _solve(pickled):
    task, K, y, settings = pickle.loads(pickled)
    if task == "svc":
        dual = reference.solve_dual(K, y, **settings)
        fields = dual.intercept, dual.objective, dual.support, dual.free
        return reference.Solution(y * dual.alpha, *fields)
    data = (K,) if task == "one_class" else (K, y)
    return getattr(reference, f"solve_{task}")(*data, **settings)
