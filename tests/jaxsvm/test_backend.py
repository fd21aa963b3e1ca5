"""The pool of threads, products in pieces, and the bound on compiled programs."""

import gc
import os
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm.backend import compiled, linalg, threads
from jaxsvm.kernels import RBF, Linear
from tests.problems import clouds

RANDOM = np.random.default_rng(0)


def test_nested_calls_finish_in_order():
    def inner(i):
        return threads.map_in_threads(lambda j: 10 * i + j, range(5))

    assert np.ravel(threads.map_in_threads(inner, range(7))).tolist() == [
        10 * i + j for i in range(7) for j in range(5)
    ]


def test_an_error_on_any_thread_reaches_the_caller():
    for bad in range(6):
        with pytest.raises(ZeroDivisionError):
            threads.map_in_threads(lambda i, bad=bad: 1 / (i - bad), range(6))


def test_tasks_keep_the_callers_device_and_error_settings():
    if threads.n_workers() < 2:
        pytest.skip("there is one core")
    device, both_began = jax.devices("cpu")[-1], threading.Barrier(2, timeout=60)

    def settings(_):
        both_began.wait()
        return jax.config.jax_default_device, np.geterr()["over"]

    with jax.default_device(device), np.errstate(over="ignore"):
        assert threads.map_in_threads(settings, [0, 1]) == [(device, "ignore")] * 2


def test_the_pool_respects_joblibs_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert set(threads.map_in_threads(lambda _: threading.get_ident(), range(99))) == {
        threading.get_ident()
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_the_pool_respects_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert threads.n_workers() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("kernel", "rows", "classes"), [(RBF(), 4000, 2), (RBF(), 2000, 9), (Linear(), 3000, 2)]
)
def test_neither_threads_nor_earlier_calls_change_a_bit(kernel, rows, classes, monkeypatch):
    X = clouds(rows, features=12)[0]
    y = (X[:, 0] * classes / 2 + X[:, 1]).astype(int) % classes

    def scores():
        return jaxsvm.binary_scores(jaxsvm.fit_svc(kernel, X, y), X)

    first = scores()
    assert_array_equal(scores(), first)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(scores(), first)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1001, 60), (60, 130)),
        ((3, 301, 20), (3, 20, 200)),
        ((40, 5003), (5003, 30)),
        ((9, 4), (4,)),
    ],
)
def test_a_product_in_pieces_is_the_product(left, right):
    A, B = RANDOM.normal(size=left), RANDOM.normal(size=right)
    assert_allclose(linalg.matmul(A, B), A @ B, atol=1e-11)
    assert_allclose(linalg.matmul(np.asfortranarray(A), B), A @ B, atol=1e-11)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "xla"])
def test_the_inverse_cholesky_factor(run, x64):
    root = RANDOM.normal(size=(150, 20))
    W = np.asarray(run(linalg.inverse_cholesky)(root @ root.T, 0.5))
    assert_allclose(W.T @ W @ (root @ root.T + 0.5 * np.eye(150)), np.eye(150), atol=1e-10)
    assert np.isnan(run(linalg.inverse_cholesky)(-root @ root.T, 0.5)).any()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its memory maps")
def test_memory_maps_level_off_over_many_shapes():
    def total(values):
        return jax.lax.reduce_sum(values * values, (0,))

    def maps_after(sizes):
        for size in sizes:
            assert float(compiled.run(total, np.ones(size))) == size
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    most = compiled.MOST_PROGRAMS
    full = maps_after(range(100, 100 + most))
    assert maps_after(range(200, 232)) < full + 32  # each would keep several
