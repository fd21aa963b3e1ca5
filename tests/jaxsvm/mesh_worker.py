"""The processes of test_mesh.py. The number of devices must be set before JAX starts."""

import os
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import jaxsvm
from jaxsvm.backend import placement
from jaxsvm.kernels import RBF
from tests.problems import clouds

X, y = clouds(9001)
WIDE = clouds(701, features=200)[0]
WIDE_LABELS = np.array(["a", "bb", "ccc"])[np.digitize(WIDE[:, 0], [-0.5, 0.5])]


def virtual_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, shards, run = jax.make_mesh((2, 2), ("a", "b")), {}, placement.OnMesh.run

    def spy(*args, **settings):
        result = run(*args, **settings)
        state, cache = result[:2] if type(result) is tuple else (result, None)
        if hasattr(cache, "stamp"):
            shards["cache"] = [shard.data.shape[-1] for shard in cache.rows.addressable_shards]
        elif hasattr(state, "pending"):
            shards.setdefault("scores", [s.data.shape[-1] for s in state.scores.addressable_shards])
        return result

    placement.OnMesh.run = spy
    model = jaxsvm.fit_svc(RBF(), X, y, mesh=mesh)
    return {
        "model": model,
        "scores": jaxsvm.decision_function(model, X, mesh=mesh),
        "labels": jaxsvm.predict(model, X, mesh=mesh),
        "wide": jaxsvm.fit_svc(RBF(), WIDE, WIDE_LABELS, mesh=mesh),
        "shards": shards,
    }


def one_of_two(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, heartbeat_timeout_seconds=30
    )
    mesh, own = jax.make_mesh((2,), ("rows",)), slice(4000) if rank == 0 else slice(4000, None)
    yield jaxsvm.fit_svc(RBF(), X[own], y[own], mesh=mesh)

    if rank == 1:  # die in the middle of a second fit
        calls, run = iter(range(4)), placement.OnMesh.run
        placement.OnMesh.run = lambda *a, **k: (
            os._exit(9) if next(calls, None) is None else run(*a, **k)
        )
    yield jaxsvm.fit_svc(RBF(), X[own], y[own], tol=1e-9, mesh=mesh)


if __name__ == "__main__":
    output, *job = sys.argv[1:]
    for result in one_of_two(*map(int, job)) if job else [virtual_devices()]:
        Path(output).write_bytes(pickle.dumps(result))
