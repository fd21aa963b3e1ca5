"""Derivatives through training match finite differences of the cvxopt reference.

One compiled function for each setting gives every derivative, in both modes. Tests vary the values,
and leave rows out by their weights.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import RBF, Custom, Linear
from jaxsvm.testing import overlapping_data, regression_data
from tests.problems import KERNELS, PARAMETERS, TASKS, cauchy, clouds, data_for, fit, solve

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROWS, MANY = 24, 270
POINTS = clouds(3, seed=9)[0]
OURS = {
    "rbf": RBF,
    "linear": lambda _: Linear(),
    "custom": lambda gamma: Custom(cauchy, {"gamma": gamma}),
}


def outputs(task, name, inputs, tol):
    """The scores at POINTS, then the optimal objective."""
    inputs = dict(inputs)
    model = fit(task, OURS[name](inputs.pop("gamma")), tol=tol, **inputs)
    return jnp.append(jaxsvm.decision_function(model, POINTS), model.info.objective)


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_modes(task, name, inputs, y, direction, tol=1e-9):
    """The outputs, their derivative along `direction`, and their Jacobians by reverse mode."""
    values, forward = jax.linearize(lambda a: outputs(task, name, {"y": y, **a}, tol), inputs)
    (jacobians,) = jax.vmap(jax.linear_transpose(forward, inputs))(jnp.eye(len(values)))
    return values, forward(direction), jacobians


def expected(task, name, inputs):
    """The reference's outputs, and which rows are support vectors, and free."""
    inputs = dict(inputs)
    X, gram = inputs.pop("X"), KERNELS[name](inputs.pop("gamma"))[1]
    solution = solve(task, gram(X, X), **inputs)
    scores = gram(POINTS, X) @ solution.coef + solution.intercept
    return np.append(scores, solution.objective), (list(solution.support), list(solution.free))


def inputs_for(task, name, X, y, **changes):
    """Regression's targets are inputs too. RBF has one gamma for each feature."""
    gamma = np.array([0.3, 0.5, 0.2]) if name == "rbf" else 0.5
    weight = np.random.default_rng(0).uniform(0.5, 2, len(X))
    inputs = {"X": X, "gamma": gamma, "sample_weight": weight, **PARAMETERS[task], **changes}
    return jax.tree.map(np.asarray, {**inputs, "y": y} if task.endswith("svr") else inputs)


def along(inputs, key, seed=0):
    """A random direction in which only one input moves, and zeros stay zero."""
    value = inputs[key]
    move = np.random.default_rng(seed).normal(size=value.shape)
    move = move if key in ("X", "y") else move * value
    return {**jax.tree.map(np.zeros_like, inputs), key: np.asarray(move)}


def compare(task, name, inputs, y, direction, rtol=1e-4, same_support=None, **options):
    """Check both modes along one direction. `same_support` is told if the support set held."""
    step = 1e-5
    moved = (jax.tree.map(lambda a, d, h=h: a + h * d, inputs, direction) for h in (-step, step))
    (below, before), (above, after) = (expected(task, name, {"y": y, **a}) for a in moved)
    if same_support:
        same_support(before == after)
    slope = (above - below) / (2 * step)
    values, forward, jacobians = jax.device_get(
        both_modes(task, name, inputs, y, direction, **options)
    )
    assert all(np.isfinite(jacobian).all() for jacobian in jacobians.values())
    reverse = sum(jacobians[key].reshape(4, -1) @ np.ravel(direction[key]) for key in inputs)
    assert_allclose(values, (above + below) / 2, rtol=rtol, atol=rtol)
    for part in (slice(3), slice(3, 4)):  # scores and objective differ in size
        slack = rtol * max(abs(slope[part]).max(), 1e-3 * abs(values[part]).max())
        assert_allclose(forward[part], slope[part], rtol=0, atol=slack)
        assert_allclose(reverse[part], slope[part], rtol=0, atol=slack)


@pytest.mark.parametrize(
    ("task", "name"), [*((task, "rbf") for task in TASKS), ("svc", "linear"), ("svc", "custom")]
)
@settings(max_examples=max(8, settings().max_examples // 5))
@given(data=st.data(), seed=st.integers(0, 1000), factor=st.floats(0.3, 1.15))
def test_every_derivative_matches_finite_differences(task, name, data, seed, factor, x64):
    strategy = regression_data if task.endswith("svr") else overlapping_data
    X, y = data.draw(strategy(ROWS, scale=(0.5, 2)))
    weight = np.random.default_rng(seed).uniform(0.9, 1.1, ROWS) * (np.arange(ROWS) >= seed % 3)
    changes = {key: 0.7 * factor * value for key, value in PARAMETERS[task].items()}
    inputs = inputs_for(task, name, X - X.mean(0), y, sample_weight=weight, **changes)
    for key in inputs:
        compare(task, name, inputs, y, along(inputs, key, seed), same_support=assume)


@pytest.mark.parametrize("name", ["rbf", "linear"])
@pytest.mark.parametrize("kind", ["equal labels", "opposite labels", "constant", "all equal"])
def test_repeated_rows_and_constant_features(name, kind, x64):
    (X, y), half = clouds(ROWS), ROWS // 2
    if kind.endswith("labels"):
        X[half:], y[half:] = X[:half], y[:half] * (1 if kind == "equal labels" else -1)
    else:
        X[:, 1 if kind == "constant" else 0 :] = 0.7
    inputs = inputs_for("svc", name, X, y)
    for key in ("C", "gamma", "sample_weight"):
        compare("svc", name, inputs, y, along(inputs, key))
    if kind.endswith("labels"):  # the derivative exists if the copies move together
        direction = along(inputs, "X")
        direction["X"][half:] = direction["X"][:half]
        compare("svc", name, inputs, y, direction)


@pytest.mark.parametrize("C", [50.0, np.inf])
def test_more_vectors_on_the_margin_than_features(C, x64):
    X, y = clouds(ROWS)
    X[:, 0] = y
    inputs = inputs_for("svc", "linear", X, y, C=C)
    # A linear map keeps every row on the margin, so that the derivative exists.
    direction = {**along(inputs, "gamma"), "X": X @ np.random.default_rng(0).normal(size=(3, 3))}
    compare("svc", "linear", inputs, y, direction)


@pytest.mark.parametrize(("name", "distance"), [("rbf", 0.7), ("linear", 3)])
def test_the_hard_margin(name, distance, x64):
    X, y = clouds(ROWS, distance=distance)
    inputs = inputs_for("svc", name, X, y, C=np.inf)
    for key in ("X", "gamma", "sample_weight"):
        compare("svc", name, inputs, y, along(inputs, key))


@pytest.mark.parametrize("task", TASKS)
def test_no_free_vector(task, x64):
    X, y = data_for(task, ROWS)
    values = {"C": 1e-2, "nu": 0.5, "epsilon": 0.1}
    if task == "one_class":
        values["nu"] = 1.0
    if task == "nu_svc":
        values["nu"] = 1.0
    changes = {key: values[key] for key in PARAMETERS[task]}
    inputs = inputs_for(task, "rbf", X, y, sample_weight=np.ones(ROWS), **changes)
    assert expected(task, "rbf", {"y": y, **inputs})[1][1] == []
    for key in inputs.keys() - {"nu", "sample_weight"}:  # those would set a vector free
        compare(task, "rbf", inputs, y, along(inputs, key))


def test_a_weight_of_zero_has_the_derivative_of_adding_the_row(x64):
    X, y = clouds(ROWS)
    y[0] = -y[0]
    inputs = inputs_for("svc", "rbf", X, y)
    inputs["sample_weight"][:4] = 0
    values, _, jacobians = both_modes("svc", "rbf", inputs, y, inputs)
    assert abs(jacobians["sample_weight"][:3, :4]).max() > 0.01
    for row in range(4):
        weight = inputs["sample_weight"] + 1e-7 * np.eye(ROWS)[row]
        above = expected("svc", "rbf", {**inputs, "y": y, "sample_weight": weight})[0]
        base = expected("svc", "rbf", {**inputs, "y": y})[0]
        assert_allclose(values, base, atol=1e-8)
        assert_allclose(jacobians["sample_weight"][:, row], (above - base) / 1e-7, atol=1e-4)


@pytest.mark.parametrize(("task", "rows"), [("nu_svr", ROWS), ("svc", MANY)])
def test_float32_at_the_default_tolerance_is_within_one_percent(task, rows, early_decomposition):
    X, y = data_for(task, rows)
    inputs = inputs_for(task, "rbf", X, y)
    for key in inputs:
        compare(task, "rbf", inputs, y, along(inputs, key), rtol=1e-2, tol=1e-3)


def test_a_fit_that_fails_has_no_plausible_derivative(x64):
    X, y = clouds(ROWS)
    for changes in ({"C": np.inf}, {"C": -1.0}):
        inputs = inputs_for("svc", "linear", X, y, **changes)
        values, forward, jacobians = both_modes("svc", "linear", inputs, y, along(inputs, "X"))
        assert np.isnan(values[:3]).all() and np.isnan(forward).all()
        assert np.isnan(jacobians["X"]).all()


def test_second_derivatives(x64):
    X, y = clouds(ROWS)

    def inputs(point):
        return {"X": X, "y": y, "C": point[0], "gamma": point[1]}

    point, step = np.array([2.0, 0.5]), 1e-4
    hessian = jax.jit(jax.hessian(lambda point: outputs("svc", "rbf", inputs(point), 1e-9)))(point)
    for i, j in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        corners = [
            a
            * b
            * expected("svc", "rbf", inputs(point + step * (a * np.eye(2)[i] + b * np.eye(2)[j])))[
                0
            ]
            for a in (-1, 1)
            for b in (-1, 1)
        ]
        assert_allclose(hessian[:, i, j], sum(corners) / (4 * step**2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("task", "key"), [("svc", "gamma"), ("svr", "y"), ("one_class", "nu")])
def test_reverse_mode_by_one_input_alone(task, key):
    X, y = data_for(task, ROWS)
    inputs = {"y": y, **inputs_for(task, "rbf", X, y)}
    jacobian = jax.jacrev(lambda value: outputs(task, "rbf", {**inputs, key: value}, 1e-3))
    assert jax.eval_shape(jacobian, inputs[key]).shape == (4, *inputs[key].shape)


def test_the_objective_needs_no_linear_solve():
    X, y = clouds(ROWS)

    def program(read):
        gradient = jax.grad(lambda gamma: read(jaxsvm.fit_svc(RBF(gamma), X, y)))
        text = jax.jit(gradient).lower(0.5).as_text()
        return text.count("potrf")

    assert program(lambda model: model.info.objective) < program(lambda model: model.intercept)
