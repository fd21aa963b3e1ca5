"""The fast exp, against NumPy's."""

import jax
import numpy as np
import pytest

from jaxsvm.backend.exponential import fast_exp

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.parametrize("dtype", ["f4", "f8"])]


def test_the_error_is_that_of_rounding_and_has_no_bias(dtype):
    x = np.linspace(-1, 80, 200_001).astype(dtype)
    error = (np.asarray(jax.jit(fast_exp)(-x)) / np.exp(-x.astype(float)) - 1) / np.finfo(dtype).eps
    assert (abs(error) <= 4 + abs(x)).all()
    assert abs(error[x < 1].mean()) < 0.2


def test_special_values(dtype):
    x = np.array([0, 800, 1e30, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(jax.jit(fast_exp)(-x), [1, 0, 0, 0, np.nan])
