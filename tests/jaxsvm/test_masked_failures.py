"""A fit that fails is NaN where it is used, and adds nothing to a derivative where it is masked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm import Status
from jaxsvm.kernels import RBF, Linear, Polynomial
from tests.problems import clouds

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, Y = clouds(20)
SHARED = {"shift": np.zeros(3), "gamma": 0.5, "C": 1.0, "weight": np.ones(20), "test": X[:4] / 2}
SOUND = {"X": X, "y": Y, "gamma": 1.0, "C": 1.0, "weight": np.ones(20), "max_iter": 1e6}
FAILURES = {
    "labels": {"y": np.r_[7, Y[1:]]},
    "NaN rows": {"X": np.where(X > 1, np.nan, X)},
    "infinite rows": {"X": np.where(X > 1, np.inf, X)},
    "NaN weight": {"weight": np.r_[np.nan, np.ones(19)]},
    "no weight": {"weight": np.zeros(20)},
    "NaN C": {"C": np.nan},
    "not separable": {"X": 0 * X, "C": np.inf},
    "iteration limit": {"max_iter": 2.0},
    "infinite gamma": {"gamma": np.inf},
    "overflow": {"X": 1e30 * X},
}
KERNELS = {
    "linear": lambda _: Linear(),
    "polynomial": lambda gamma: Polynomial(3, gamma),
    "scale": lambda gamma: gamma * RBF("scale"),
}


def results(name, shared, own):
    """Every differentiable result of one fit, and whether it can be used."""
    model = jaxsvm.fit_svc(
        KERNELS[name](shared["gamma"] + (own["gamma"] - 1)),
        own["X"] + shared["shift"],
        own["y"],
        shared["C"] + (own["C"] - 1),
        shared["weight"] + (own["weight"] - 1),
        max_iter=own["max_iter"],
        class_weight="balanced",
        probability=name == "scale",
    )
    parts = [jaxsvm.decision_function(model, shared["test"]), model.info.objective[None]]
    if name == "linear":
        parts.append(model.weights)
    if name == "scale":
        parts += [jaxsvm.predict_proba(model, shared["test"])[:, 0], model.calibration]
    return jnp.concatenate(parts), ~jnp.isnan(model.intercept)


@functools.partial(jax.jit, static_argnums=0)
def pulled_back(name, members, cotangent):
    batch = jax.vmap(functools.partial(results, name), (None, 0))
    values, pull_back, sound = jax.vjp(lambda a: batch(a, members), SHARED, has_aux=True)
    return values, sound, pull_back(cotangent[:, : values.shape[1]])[0]


def stacked(*members):
    return jax.tree.map(lambda *parts: np.stack(parts), *members)


@pytest.mark.parametrize("name", KERNELS)
def test_a_failure_reaches_a_shared_gradient_only_if_it_is_used(name):
    first = np.stack([np.linspace(1, 2, 11), np.zeros(11)])
    expected = pulled_back(name, stacked(SOUND, SOUND), first)[2]
    assert abs(expected["test"]).max() > 0.01
    for kind, change in FAILURES.items():
        if (name, kind) in [("linear", "infinite gamma"), ("linear", "overflow")]:
            continue  # these fits succeed
        broken = {**SOUND, **change}
        values, sound, gradient = pulled_back(name, stacked(broken, SOUND), first[::-1])
        assert sound.tolist() == [False, True] and np.isnan(values[0]).all(), kind
        for key in SHARED:
            assert_allclose(gradient[key], expected[key], rtol=1e-4, atol=1e-5, err_msg=kind)
        nothing = pulled_back(name, stacked(broken, broken), 0 * first)[2]
        assert not any(np.any(part) for part in nothing.values()), kind
        for place in range(values.shape[1]):
            used = np.stack([np.eye(11)[place], np.zeros(11)])
            gradient = pulled_back(name, stacked(broken, SOUND), used)[2]
            # Nothing depends on the bounds of a hard margin.
            keys = ["shift"] if kind == "not separable" else ["shift", "C", "weight"]
            assert all(np.isnan(gradient[key]).all() for key in keys), kind


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_masked_batch(outer):
    def total(point, rows, used):
        def score(rows):
            model = jaxsvm.fit_nu_svc(RBF(point[0]), rows * 1.0 + point[1], Y)
            return jaxsvm.decision_function(model, X[0])

        return jnp.where(used, jax.vmap(score)(rows), 0).sum()

    hessian = functools.partial(jax.jit(outer(jax.grad(total))), np.array([0.5, 0.1]))
    rows, first = np.stack([X, FAILURES["NaN rows"]["X"]]), np.array([True, False])
    expected = hessian(np.stack([X, X]), first)
    assert abs(expected).min() > 1e-3
    assert_allclose(hessian(rows, first), expected, rtol=1e-4)
    assert np.isnan(hessian(rows, ~first)).all()


def test_the_other_pairs_of_classes_outlive_one_that_fails():
    y = np.arange(20) % 3
    rows = X + 10.0 * (y == 2)[:, None]  # only the first pair cannot be separated

    def sound_pairs(scale):
        model = jaxsvm.fit_svc(Linear(), scale * rows, y, C=np.inf)
        return jaxsvm.binary_scores(model, X[0])[1:].sum() + model.weights[1:].sum(), model.info

    def alone(scale, label):
        own = (y == label) | (y == 2)
        model = jaxsvm.fit_svc(Linear(), scale * rows[own], y[own] == label, C=np.inf)
        return jaxsvm.decision_function(model, X[0]) + model.weights.sum()

    slope, info = jax.jit(jax.grad(sound_pairs, has_aux=True))(1.0)
    assert info.code.tolist() == [Status.NOT_SEPARABLE, 0, 0]
    difference = sum(alone(1.001, label) - alone(0.999, label) for label in (0, 1)) / 0.002
    assert slope == pytest.approx(difference, rel=1e-3)
