"""Forked processes, and the memory that many classes take."""

import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import RBF, Linear, Precomputed
from jaxsvm.labels import Labels
from jaxsvm.plots import plot_model

FORKING = """
import multiprocessing, jax, numpy as np
X = np.random.default_rng(0).normal(size=(60, 3))

def work():
    import jaxsvm
    try:
        return jaxsvm.fit_svc(jaxsvm.kernels.Custom(jax.numpy.dot), X, X[:, 0] > 0).info.converged
    except RuntimeError as error:
        return error

def fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(work).get(100))

fork()
jax.numpy.ones(3).block_until_ready()
fork()
import jaxsvm
fork()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_forked_child_works_until_jax_has_started_and_then_names_spawn():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    before, imported_later, imported_before = done.stdout.splitlines()
    assert before == "True" and "'spawn'" in imported_later and "'spawn'" in imported_before


IN_A_CHILD = """
import multiprocessing, jax, numpy as np, scipy.sparse, jaxsvm
from jaxsvm.kernels import RBF, Laplacian, Linear, Polynomial
X = np.random.default_rng(0).normal(size=(1500, 3))
y = X[:, 0] * X[:, 1] > 0
rows = scipy.sparse.random_array((1500, 900), density=0.01, random_state=0)

def work():
    cases = [(RBF(), X), (Laplacian() + Polynomial(), X), (Linear(), X), (RBF(), rows)]
    return [jaxsvm.decision_function(jaxsvm.fit_svc(k, Z, y), Z) for k, Z in cases]

expected = work()  # which starts the pool
jax.numpy.ones(3).block_until_ready()
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_array_equal(pool.apply_async(work).get(100), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_built_in_kernels_work_in_a_forked_child_after_jax_has_started():
    subprocess.run([sys.executable, "-c", IN_A_CHILD], check=True)


CLASSES, PAIRS = 100, 4950


def one_vs_one(kernel, vectors, features=2):
    rng = np.random.default_rng(0)
    rows = np.arange(vectors)[:, None] * 1.0
    precomputed = isinstance(kernel, Precomputed)
    return jaxsvm.Model(
        kernel,
        rows if precomputed else rng.normal(size=(vectors, features)),
        rng.normal(size=(vectors, CLASSES - 1)),
        rng.normal(size=PAIRS),
        support_class=rows[:, 0] % CLASSES,
        labels=Labels.of(np.arange(CLASSES)),
        n_training_rows=vectors if precomputed else None,
    )


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kernel", [RBF(0.5), Linear()])
def test_scoring_does_not_hold_every_pair_for_every_row(kernel):
    model, X = one_vs_one(kernel, 200), np.random.default_rng(1).normal(size=(20_000, 2))
    scores, peak = peak_bytes(lambda: jaxsvm.decision_function(model, X))
    assert peak < 8 * len(X) * PAIRS / 3
    assert_allclose(scores[-3:], jaxsvm.decision_function(model, X[-3:]), atol=1e-9)


def test_nor_does_traced_scoring():
    model, X = one_vs_one(RBF(0.5), 200), jax.ShapeDtypeStruct((100_000, 2), np.float32)
    compiled = jax.jit(jaxsvm.decision_function).lower(model, X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * X.shape[0] * PAIRS / 3


def test_nor_does_saliency():
    model, X = one_vs_one(Linear(), 200), np.random.default_rng(1).normal(size=(20_000, 2))
    slopes, peak = peak_bytes(lambda: jaxsvm.saliency(model, X))
    assert peak < 8 * len(X) * PAIRS / 3
    assert_allclose(slopes[-1], jaxsvm.saliency(model, X[-1]))


def test_nor_does_a_plot():
    from matplotlib.figure import Figure

    model, ax = one_vs_one(Linear(), 200), Figure().subplots()
    peak = peak_bytes(lambda: plot_model(model, ax=ax, resolution=160, fill="none"))[1]
    assert peak < 8 * 160**2 * PAIRS / 3


def test_weights_and_precomputed_scores_do_not_hold_every_pair_for_every_vector():
    linear, precomputed = one_vs_one(Linear(), 3000), one_vs_one(Precomputed(), 3000)
    K = np.random.default_rng(1).normal(size=(2, 3000))
    found, peak = peak_bytes(lambda: (linear.weights, jaxsvm.binary_scores(precomputed, K)))
    assert peak < 8 * 3000 * PAIRS / 10
    assert_allclose(found[0], linear.problem_coef.T @ linear.support_vectors, atol=1e-10)
    assert_allclose(found[1], K @ precomputed.problem_coef + precomputed.intercept, atol=1e-10)
    assert_allclose(jax.jit(lambda model: model.weights)(linear), found[0], atol=1e-4)


def test_probabilities_of_many_rows_and_classes_compile_nothing(compilations):
    """Compiled, their batched solves ran in two threads at once, and could wait for each other."""
    model = one_vs_one(Linear(), 200).replace(calibration=np.ones((2, PAIRS)))
    X = np.random.default_rng(1).normal(size=(500, 2))
    found = jaxsvm.predict_proba(model, X)
    assert not compilations
    assert_allclose(found[:2], jax.jit(jaxsvm.predict_proba)(model, X[:2]), atol=1e-4)
