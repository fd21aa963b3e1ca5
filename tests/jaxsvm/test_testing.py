"""The public checks pass what is right, and catch what is broken on purpose."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jaxsvm
import reference
from jaxsvm import testing
from jaxsvm.kernels import RBF, Custom, Linear, Sigmoid
from tests.problems import KERNELS, PARAMETERS, TASKS, clouds, data_for, solve

KERNEL, GRAM = KERNELS["rbf"](0.5)


def optimal(task, **settings):
    X, y = data_for(task)
    solution = solve(task, GRAM(X, X), y, **settings)
    return jaxsvm.Model.from_dual(KERNEL, X, solution.coef, solution.intercept, task), X, y


@pytest.mark.parametrize("task", TASKS)
def test_the_reference_has_no_violation(task):
    settings = {**PARAMETERS[task], "sample_weight": np.arange(60) // 2 % 3}
    model, X, y = optimal(task, **settings)
    assert testing.kkt_violation(model, X, y, **settings) < 1e-9
    assert testing.kkt_violation(model, X, y, gram_function=GRAM, **settings) < 1e-9


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("error", [-0.01, 0.01])
def test_a_broken_intercept_is_caught_and_measured(task, error):
    model, X, y = optimal(task, **PARAMETERS[task])
    broken = model.replace(intercept=model.intercept + error)
    assert testing.kkt_violation(broken, X, y, **PARAMETERS[task]) == pytest.approx(0.01)
    with pytest.raises(AssertionError, match=r"KKT violation is 0\.01"):
        testing.check_kkt(broken, X, y, **PARAMETERS[task])


@pytest.mark.parametrize("task", TASKS)
def test_the_optimum_of_another_problem_is_caught(task):
    settings = PARAMETERS[task]
    model, X, y = optimal(task, **settings)
    with pytest.raises(AssertionError, match="KKT violation"):
        testing.check_kkt(model.replace(kernel=RBF(0.55)), X, y, **settings)
    for name, value in settings.items():
        for factor in (0.9, 1.1):
            with pytest.raises(AssertionError):
                testing.check_kkt(model, X, y, **{**settings, name: factor * value})


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("factor", [0.5, np.nan])
def test_infeasible_coefficients_are_caught(task, factor):
    model, X, y = optimal(task, **PARAMETERS[task])
    model.dual_coef[0] *= factor
    with pytest.raises(AssertionError, match="bounds or their sum"):
        testing.check_kkt(model, X, y, **PARAMETERS[task])


def test_the_check_never_holds_the_gram_matrix():
    X, y = clouds(8192)
    model = jaxsvm.Model.from_dual(Linear(), X, y, 0.0)
    tracemalloc.start()
    by_tiles = testing.kkt_violation(model, X, y, gram_function=reference.kernels.linear)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(X) ** 2 / 4
    assert by_tiles == pytest.approx(testing.kkt_violation(model, X, y))


class Fickle(RBF):
    """Its formula depends on whether its parameter is traced."""

    def __call__(self, x, z):
        return super().__call__(x, z) * (1 if isinstance(self.gamma, float) else 2)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (Fickle(0.5), "differs under jit"),
        (Custom(lambda x, z: x @ z + x[0]), "not symmetric"),
        (Sigmoid(2.0, -1.0), "not positive semidefinite"),
        (Custom(lambda x, z: jnp.exp(-jnp.linalg.norm(x - z))), "not finite at rows 0 and 0"),
    ],
)
def test_a_broken_kernel_is_caught(kernel, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_kernel(kernel, clouds()[0])


@given(testing.separable_data(features=(1, 5), scale=3.0))
def test_separable_data_has_its_gap(data):
    assert 2 / np.linalg.norm(reference.solve_hard_margin(*data).weights) >= 0.4 * 3


@given(testing.overlapping_data(features=(1, 5)))
def test_overlapping_data_cannot_be_separated(data):
    with pytest.raises(reference.NotSeparableError):
        reference.solve_hard_margin(*data)


def test_strategies_refuse_too_few_rows():
    with pytest.raises(ValueError, match="4 rows or more"):
        testing.regression_data(rows=(1, 10))
