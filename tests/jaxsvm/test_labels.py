"""Labels and column names come back as they went in, or are refused by name."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxsvm
from jaxsvm import fit_svc, predict
from jaxsvm.kernels import RBF
from jaxsvm.sklearn import SVC, SVCCV
from tests.problems import clouds

X, Y = clouds()


def labelled(labels):
    return fit_svc(RBF(0.5), X, np.asarray(labels)[(Y > 0) * 1])


@pytest.mark.parametrize(
    "labels",
    [
        (20240101, 20240103),
        (20240101.0, 20240103.0),
        (-(2**31), 2**31 - 1),
        np.array([1, 2**32 - 1], np.uint32),
        np.array([3, 20240101], object),
    ],
)
def test_large_labels_keep_their_value_under_jit(labels, either_precision):
    model = labelled(labels)
    assert jax.jit(predict)(model, X).tolist() == predict(model, X).tolist()
    failed = jax.jit(predict)(model.replace(intercept=np.nan), X)
    assert not set(failed.tolist()) & set(model.classes.tolist())


@pytest.mark.parametrize("labels", [(7, 5_000_000_001), (0.5, 20240101.0), (0.1, 0.1 + 1e-12)])
def test_labels_beyond_32_bits_need_x64_under_jit(labels):
    model = labelled(labels)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(predict)(model, X)
    with jax.enable_x64():
        assert jax.jit(predict)(model, X).tolist() == predict(model, X).tolist()


def test_a_traced_label_that_a_float_would_change_is_invalid():
    fit = jax.jit(lambda y: fit_svc(RBF(0.5), X, y).info.code)
    assert fit(np.where(Y > 0, 20240101, 0)) == jaxsvm.Status.INVALID_INPUT
    assert fit(np.where(Y > 0, 1, 0)) == jaxsvm.Status.CONVERGED


def test_variable_width_text_labels(tmp_path):
    labels = np.array(["no", "yes, ünï"], np.dtypes.StringDType())
    jaxsvm.save(labelled(labels), tmp_path / "model")
    expected = labels[(predict(labelled([0, 1]), X))]
    assert (predict(jaxsvm.load(tmp_path / "model"), X) == expected).all()
    y = labels[(Y > 0) * 1]
    for estimator in SVC(gamma=0.5), SVCCV(Cs=[1], gammas=[0.5]):
        assert estimator.fit(X, y).score(X, y) == (expected == y).mean()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array(["2024-01-01", "NaT"], "datetime64[D]"),
    ],
)
def test_missing_labels_of_newer_types(labels):
    with pytest.raises(ValueError, match=r"missing.*y\[1\]"):
        labelled(labels)


@pytest.mark.parametrize("first", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("second", [pd.DataFrame, pl.DataFrame])
def test_reordered_columns_are_refused(first, second):
    columns = dict(zip("abc", X.T, strict=True))
    model, reordered = fit_svc(RBF(0.5), first(columns), Y), second(columns)[["c", "b", "a"]]
    assert_array_equal(predict(model, second(columns)), predict(model, X))
    for use in (predict, jaxsvm.saliency, lambda _, Z: jaxsvm.gram(RBF(1), first(columns), Z)):
        with pytest.raises(ValueError, match="has the columns"):
            use(model, reordered)


@pytest.mark.parametrize("labels", [(0, 1), (0.0, 1.0)])
def test_a_score_of_nan_gives_no_label(labels):
    model, rows = labelled(labels), X.copy()
    rows[0, 0] = np.nan
    found = jax.jit(lambda rows: predict(model, rows))(rows)
    assert found[0] not in labels and found.dtype.kind == model.classes.dtype.kind
    assert_array_equal(found[1:], predict(model, X[1:]))
    assert np.isnan(jax.jit(lambda g: predict(model.replace(kernel=RBF(g)), X))(-0.1)).all()
