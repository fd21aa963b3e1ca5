"""With a GPU, small concrete work stays on the CPU. These tests need one, and skip without."""

import jax
import pytest
from numpy.testing import assert_array_equal

import jaxsvm
from jaxsvm.backend import devices
from jaxsvm.kernels import RBF
from jaxsvm.testing import check_kkt
from tests.problems import clouds


@pytest.fixture(autouse=True)
def gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    with jax.default_device(None):
        yield jax.devices()[0]


def platform(entries):
    with devices.placed(entries, features=10):
        return jax.numpy.zeros(1).device.platform


def test_only_large_work_goes_to_the_gpu_unless_the_user_chooses_it(gpu):
    assert (platform(1e6), platform(1e10)) == ("cpu", "gpu")
    with jax.default_device(gpu):
        assert platform(1e6) == "gpu"


@pytest.mark.parametrize("features", [8, 300])
def test_a_large_fit_is_optimal_and_repeats_its_bits(features):
    X, y = clouds(20_000, features=features)
    first, second = (jaxsvm.fit_svc(RBF(), X, y, compile=True) for _ in range(2))
    check_kkt(first, X, y)
    assert_array_equal(first.dual_coef, second.dual_coef)
