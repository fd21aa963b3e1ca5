"""The augmented Lagrangian method on a squared loss."""

import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm.kernels import Linear
from jaxsvm.solver import lagrangian
from jaxsvm.solver.monitor import Pace
from jaxsvm.testing import check_kkt

X = np.random.default_rng(0).normal(size=(1000, 10))
Y = X.sum(1) / 3 + np.random.default_rng(1).normal(size=len(X)) / 2
LOSS = "squared_epsilon_insensitive"


def test_the_bits_do_not_depend_on_where_the_driver_pauses(monkeypatch):
    coefficients = []
    for steps in (1.0, np.inf):
        monkeypatch.setattr(Pace, "begin", lambda _, steps=steps: steps)
        coefficients.append(jaxsvm.fit_svc(Linear(), X, Y > 0, loss="squared_hinge").dual_coef)
    np.testing.assert_array_equal(*coefficients)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("size", [1e7, 1e8, 1e9])
@pytest.mark.parametrize("where", [0, slice(None)], ids=["one entry", "a whole column"])
def test_large_entries_converge(where, size, fit_intercept):
    rows, settings = X.copy(), {"loss": LOSS, "fit_intercept": fit_intercept}
    rows[where, 2] *= size
    model = jaxsvm.fit_svr(Linear(), rows, Y, **settings)
    assert model.info.converged
    check_kkt(model, rows, Y, **settings)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_wide_rows_of_uneven_scales_go_on_with_the_gram_matrix(form, fit_intercept, monkeypatch):
    monkeypatch.setattr(lagrangian, "_MOST_STEPS", 1)  # which only brings the stall forward
    rows, y = form(X.reshape(50, 200) * np.logspace(-2, 4, 200)), Y[:50]
    settings = {"loss": LOSS, "fit_intercept": fit_intercept}
    model = jaxsvm.fit_svr(Linear(), rows, y, **settings)
    assert model.info.converged
    check_kkt(model, rows, y, **settings)
