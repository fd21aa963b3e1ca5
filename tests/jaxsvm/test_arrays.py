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
        lambda v, rows: arrays.set_entries(v, rows + 1, 2.0),
        lambda v, rows: arrays.add_entries(v, rows // 6 * 60, v[:3]),
        lambda v, rows: arrays.take_entries(v.reshape(3, -1), rows[:, None]),
        lambda v, rows: arrays.set_entries(v.reshape(3, -1), rows[:, None], v[:3, None]),
        lambda v, _: arrays.largest(v.reshape(3, -1)),
        lambda v, _: arrays.integer_power(v, 7),
        lambda v, _: arrays.bits_of(v),
        lambda v, _: arrays.diagonal_of(v.reshape(3, 10, 10)),
        lambda v, rows: arrays.random_keys(len(v), rows[0]),
    ],
)
def test_numpy_and_compiled_forms_agree(function, x64):
    before = values.copy()
    by_numpy, compiled = function(values, rows), jax.jit(function)(values, rows)
    for ours, theirs in zip(*map(jax.tree.leaves, (by_numpy, compiled)), strict=True):
        assert not isinstance(ours, jax.Array)
        assert ours.dtype == theirs.dtype or ours.dtype.kind == theirs.dtype.kind == "i"
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    np.testing.assert_array_equal(values, before)
