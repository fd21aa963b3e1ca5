"""Bad input gets an error that names the argument and, where there is one, the row."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import jaxsvm
from jaxsvm.kernels import RBF, Linear, Polynomial, Precomputed
from tests.problems import TASKS, clouds, fit

pytestmark = pytest.mark.usefixtures("either_precision")

X, Y = clouds()


def with_entry(array, place, value, dtype=None):
    array = np.array(array, dtype)
    array[place] = value
    return array


def attempt(task="svc", **changes):
    return fit(task, **{"kernel": RBF(0.5), "X": X, "y": Y, **changes})


COMMON = {
    "X contains NaN in row 7, column 2": {"X": with_entry(X, (7, 2), np.nan)},
    "X contains infinity in row 9": {"X": sp.csr_array(with_entry(X, (9, 0), -np.inf))},
    "X has no rows": {"X": X[:0], "y": Y[:0]},
    "X has no features": {"X": X[:, :0]},
    r"X must have rows and columns.*reshape": {"X": X[:, 0]},
    "X must be an array of real numbers: it has type complex": {"X": X + 1j},
    "X must be an array of real numbers": {"X": [[1, 2], [3]]},
    r"sample_weight\[4\] is -1": {"sample_weight": with_entry(Y**2, 4, -1)},
    r"sample_weight\[5\] is nan": {"sample_weight": with_entry(Y**2, 5, np.nan)},
    "sample_weight must not be zero for every row": {"sample_weight": 0 * Y},
    "sample_weight must have one value for each of the 60 rows": {"sample_weight": [1, 2]},
    "gamma must not be negative": {"kernel": RBF(-1.0)},
    r"gamma\[1\] is nan": {"kernel": Linear() + RBF([1, np.nan, 1])},
    "gamma must be one number, or one for each of the 3 features": {"kernel": RBF([1, 2])},
    "gamma must be a number, 'scale' or 'auto'": {"kernel": RBF("sclae")},
    "degree must be a whole number": {"kernel": Polynomial(2.5)},
    "scale must not be negative": {"kernel": -1 * Linear()},
    "must be a square matrix": {"kernel": Precomputed()},
    "must be symmetric": {"kernel": Precomputed(), "X": np.triu(X @ X.T)},
    "tol must be positive": {"tol": 0},
    "memory_budget must be positive": {"memory_budget": -1},
    "max_iter must not be negative": {"max_iter": -1},
}


@pytest.mark.parametrize("message", COMMON)
def test_every_fit_refuses(message):
    for task in TASKS:
        with pytest.raises(ValueError, match=message):
            attempt(task, **COMMON[message])


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        *(("svc", {"C": C}, "C must be positive") for C in (0, -1, np.nan)),
        *(("svc", {"C": C}, "C must be one number") for C in ("1", None, [1, 2])),
        ("svc", {"y": Y**2}, "y has only one class"),
        ("svc", {"sample_weight": Y > 0}, "y has only one class with positive weight"),
        ("svc", {"y": Y[1:]}, "y must have one value for each of the 60 rows"),
        ("svc", {"y": with_entry(Y, 3, np.nan)}, r"y\[3\] is nan"),
        *(
            ("svc", {"y": with_entry(Y, 3, missing, object)}, r"missing.*y\[3\]")
            for missing in (None, float("nan"), np.float64("nan"), pd.NA)
        ),
        ("svc", {"y": with_entry(Y, 3, "one", object)}, "y must have labels of one kind"),
        ("svc", {"X": np.ones((1001, 1)), "y": np.arange(1001)}, "1001 classes.*regression"),
        ("svc", {"class_weight": {7: 1}}, r"class_weight names \[7\]"),
        ("svc", {"class_weight": {1: -1}}, "class_weight must not be negative"),
        ("svc", {"multiclass": "all"}, "multiclass must be 'ovo' or 'ovr'"),
        ("nu_svc", {"nu": 0}, "nu must be positive"),
        ("one_class", {"nu": 1.5}, "nu must be at most 1"),
        ("svr", {"epsilon": -0.1}, "epsilon must not be negative"),
        ("svr", {"y": with_entry(Y, 3, np.inf)}, r"y\[3\] is inf"),
        ("nu_svr", {"C": np.inf}, "C must be finite"),
    ],
)
def test_a_formulation_refuses(task, changes, message):
    with pytest.raises(ValueError, match=message):
        attempt(task, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be a kernel such as"),
        ({"kernel": 2 * Precomputed()}, "cannot be added or multiplied"),
        ({"warm_start": True}, "warm_start must be a Model"),
        ({"gamma": 0.5}, "gamma"),
    ],
)
def test_wrong_types_are_refused(changes, message):
    with pytest.raises(TypeError, match=message):
        attempt(**changes)


@pytest.mark.parametrize("score", [jaxsvm.decision_function, jaxsvm.predict])
def test_scoring_refuses(score):
    model = attempt()
    with pytest.raises(ValueError, match="X has 2 columns, but the model has 3 features"):
        score(model, X[:, :2])
    with pytest.raises(ValueError, match="X contains NaN in row 7"):
        score(model, with_entry(X, (7, 2), np.nan))
    with pytest.raises(TypeError, match="model must be"):
        score(X, model)
    assert score(model, X[:0]).shape == (0,)


def test_gram_refuses():
    with pytest.raises(ValueError, match="X has 3 features, but Z has 2"):
        jaxsvm.gram(Linear(), X, X[:, :2])
    with pytest.raises(MemoryError, match="1,000,000 × 1,000,000"):
        jaxsvm.gram(Linear(), np.ones((1_000_000, 1)))


def test_from_dual_refuses():
    with pytest.raises(ValueError, match="dual_coef must have one value for each"):
        jaxsvm.Model.from_dual(Linear(), X, Y[1:], 0.0)
    with pytest.raises(ValueError, match="intercept must be finite"):
        jaxsvm.Model.from_dual(Linear(), X, Y, np.nan)
