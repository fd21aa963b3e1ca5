"""Estimators that 0.1.0 pickled still open, and answer as they did then."""

import pickle
import warnings
from pathlib import Path

import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

# For each case: the estimator, five rows, and what each of its methods returned for them.
with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
    SAVED = pickle.loads((Path(__file__).parent / "saved/estimators-0.1.0.pickle").read_bytes())


@pytest.mark.parametrize("name", SAVED)
def test_an_old_pickle_gives_its_old_answers(name):
    estimator, X, answers = SAVED[name]
    if name == "sparse":
        X = scipy.sparse.csr_array(X, shape=(5, estimator.n_features_in_))
    for method, expected in answers.items():
        found = getattr(estimator, method)(X)
        if expected.dtype.kind == "f":
            assert_allclose(found, expected, atol=1e-7)
        else:
            assert_array_equal(found, expected)
    assert repr(clone(estimator)) == repr(estimator)
