"""Rows shared over four virtual devices, and over two processes that talk over loopback."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm.kernels import RBF, Precomputed
from jaxsvm.testing import check_kkt
from tests.jaxsvm.mesh_worker import WIDE, WIDE_LABELS, X, y

PATIENCE = 300


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.jaxsvm.mesh_worker", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stderr=subprocess.PIPE,
        text=True,
    )


def assert_same_optimum(model, X, y):
    alone = jaxsvm.fit_svc(RBF(), X, y)
    check_kkt(model, X, y)
    np.testing.assert_array_equal(model.support_vectors, X[model.support])
    np.testing.assert_allclose(model.kernel.gamma, alone.kernel.gamma, rtol=1e-12)
    np.testing.assert_allclose(model.info.objective, alone.info.objective, rtol=1e-6)
    scores = [jaxsvm.binary_scores(fitted, X) for fitted in (model, alone)]
    np.testing.assert_allclose(*scores, atol=0.01)


def test_four_devices_match_one(tmp_path):
    worker = start(tmp_path / "result")
    errors = worker.communicate(timeout=PATIENCE)[1]
    assert worker.returncode == 0, errors
    result = pickle.loads((tmp_path / "result").read_bytes())
    assert_same_optimum(result["model"], X, y)
    assert_same_optimum(result["wide"], WIDE, WIDE_LABELS)
    scores = jaxsvm.decision_function(result["model"], X)
    np.testing.assert_allclose(result["scores"], scores, atol=1e-10)
    np.testing.assert_array_equal(result["labels"], np.sign(scores))
    for name, rows in [("scores", len(X)), ("cache", len(WIDE))]:
        assert len(result["shards"][name]) == 4
        assert max(result["shards"][name]) < rows / 2


def test_two_processes_match_one_and_a_death_ends_the_other(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [start(tmp_path / str(rank), port, rank) for rank in range(2)]
    try:
        errors = workers[1].communicate(timeout=PATIENCE)[1]
        assert workers[1].returncode == 9, errors
        errors = workers[0].communicate(timeout=90)[1]
    finally:
        for worker in workers:
            worker.kill()
    assert workers[0].returncode != 0
    assert "error" in errors.lower()
    first, second = (pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(2))
    np.testing.assert_array_equal(first.dual_coef, second.dual_coef)
    assert_same_optimum(first, X, y)


@pytest.mark.parametrize(
    ("kernel", "rows", "message"),
    [
        (RBF(), scipy.sparse.eye_array(2000), "dense rows"),
        (Precomputed(), np.eye(2000), "cannot be sharded"),
    ],
)
def test_what_a_mesh_refuses(kernel, rows, message):
    with pytest.raises(ValueError, match=message):
        jaxsvm.fit_svc(kernel, rows, y[:2000], mesh=jax.make_mesh((1,), ("rows",)))
