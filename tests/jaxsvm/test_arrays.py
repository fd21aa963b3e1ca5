"""The helpers that have a NumPy form give what their compiled form does."""

import jax
import numpy as np
import pytest

from jaxsvm.backend import arrays

values = np.random.default_rng(0).normal(size=300)
rows = np.array([5, 299, 0], np.int32)


@pytest.mark.parametrize(
    "function",
    [
        lambda v, _: arrays.marked_first(v > 0.5),
        lambda v, _: arrays.marked_first(v > 9),
        lambda v, _: arrays.reduce_all([v, v > 0], [v]),
        lambda v, _: arrays.top(v, 7)[1][arrays.top(v, 7)[1].argsort()],
        lambda v, rows: arrays.take(v, rows + 1),
        lambda v, rows: arrays.set_at(v, rows, 2.0),
        lambda v, rows: arrays.lots(len(v), rows[0]),
    ],
)
def test_numpy_and_compiled_forms_agree(function, x64):
    before = values.copy()
    by_numpy, compiled = function(values, rows), jax.jit(function)(values, rows)
    for ours, theirs in zip(*map(jax.tree.leaves, (by_numpy, compiled)), strict=True):
        assert not isinstance(ours, jax.Array)
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    np.testing.assert_array_equal(values, before)
