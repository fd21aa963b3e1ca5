"""Every form of the same data gives the same model, and is left as it was."""

import copy
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import decision_function, predict
from jaxsvm.kernels import RBF, Linear, Precomputed, Sigmoid
from jaxsvm.testing import check_kkt
from tests.problems import KERNELS, LARGE, PARAMETERS, SMALL, TASKS, clouds, data_for, fit
from tests.routes import fit_svc, fit_svr

pytestmark = [
    pytest.mark.usefixtures("early_decomposition"),
    pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning"),
]

X, Y = clouds()
KERNEL, GRAM = KERNELS["rbf"](0.5)


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def untidy_sparse(X):
    """64-bit indices, in falling order, with each entry stored as two halves."""
    rows, width = X.shape
    columns = np.tile(np.arange(width, dtype=np.int64)[::-1], 2 * rows)
    halves = np.tile(X[:, ::-1] / 2, 2).ravel()
    return sp.csr_array((halves, columns, 2 * width * np.arange(rows + 1)), shape=X.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "int8": lambda X: X.astype(np.int8),
    "bool": lambda X: X.astype(bool),
    "float16": lambda X: X.astype(np.float16),
    "float32": lambda X: X.astype(np.float32),
    "big-endian": lambda X: X.astype(">f8"),
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, 1)[:, ::2],
    "jax": jnp.asarray,
    "frame": lambda X: pd.DataFrame(X).astype({0: bool, 1: "Int64"}),
    "coo_matrix": sp.coo_matrix,
    "untidy sparse": untidy_sparse,
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_any_form(form, either_precision):
    plain = (X > 0) * 1.0
    given = FORMS[form](plain)
    before = copy.deepcopy(given)
    expected = decision_function(fit_svc(RBF(), plain, Y), plain)
    assert_allclose(decision_function(fit_svc(RBF(), given, Y), given), expected, atol=1e-6)
    for part in ("data", "indices") if form == "untidy sparse" else ():
        assert_array_equal(getattr(given, part), getattr(before, part))
    assert_array_equal(*(A.toarray() if sp.issparse(A) else A for A in (given, before)))


def test_a_model_does_not_share_memory_with_its_input():
    rows, gamma = X.copy(), np.ones(3)
    model = fit_svc(RBF(gamma), rows, Y, C=1e-3)
    rows[:], gamma[:] = 0, 0
    assert_array_equal(model.support_vectors, X)
    assert_array_equal(model.kernel.gamma, np.ones(3))


@pytest.mark.parametrize(
    "labels", [(False, True), (0, 1), (3, 7), (-2.5, 0.5), ("cat", "dog"), (2**60, 2**60 + 1)]
)
@pytest.mark.parametrize("form", [np.array, pd.Series, pd.Categorical])
def test_any_two_labels(labels, form, either_precision):
    model = fit_svc(KERNEL, X, form([labels[int(sign > 0)] for sign in Y]))
    scores = decision_function(fit_svc(KERNEL, X, Y), X)
    assert_array_equal(decision_function(model, X), scores)
    assert predict(model, X).tolist() == [labels[int(score > 0)] for score in scores]


def test_a_data_frame_must_keep_its_columns():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = fit_svc(KERNEL, frame, Y)
    assert model.feature_names == ("a", "b", "c")
    assert_array_equal(predict(model, frame), predict(model, X))
    assert predict(model, frame.iloc[0]) == predict(model, X[0])
    for swapped in (frame[["b", "a", "c"]], frame[["b", "a", "c"]].iloc[0]):
        with pytest.raises(ValueError, match="X has the columns"):
            predict(model, swapped)


def test_rules_for_gamma():
    assert fit_svc(RBF("auto"), X, Y).kernel.gamma == pytest.approx(1 / 3)
    assert fit_svc(RBF(), 1e9 + X, Y).kernel.gamma == pytest.approx(1 / (3 * X.var()))
    assert fit_svc(Sigmoid(), X, Y).kernel.gamma == pytest.approx(1 / (3 * X.var()))
    equal = np.vstack([[1e200, 3, 4], np.full((SMALL - 1, 3), 0.1)])
    assert fit_svc(RBF(), equal, Y, sample_weight=np.arange(SMALL)).kernel.gamma == 1


def test_class_weights_multiply_sample_weights():
    weight = np.arange(SMALL) % 4.0
    totals = np.where(Y > 0, weight[Y > 0].sum(), weight[Y < 0].sum())
    for rule, factor in [({1: 3}, 2 + Y), ("balanced", weight.sum() / 2 / totals)]:
        model = fit_svc(KERNEL, X, Y, sample_weight=weight, class_weight=rule)
        check_kkt(model, X, Y, sample_weight=weight * factor, tol=1e-7)


@pytest.mark.parametrize(("task", "rows"), [*((task, SMALL) for task in TASKS), ("svc", LARGE)])
def test_a_precomputed_matrix_gives_the_model_of_its_kernel(task, rows):
    (X, y), new = data_for(task, rows), clouds(10, seed=1)[0]
    model = fit(task, Precomputed(), GRAM(X, X), y, **PARAMETERS[task])
    check_kkt(model, GRAM(X, X), y, **PARAMETERS[task])
    expected = decision_function(fit(task, KERNEL, X, y, **PARAMETERS[task]), new)
    assert_allclose(decision_function(model, GRAM(new, X)), expected, atol=5e-3)
    with pytest.raises(ValueError, match=f"has {rows} training rows"):
        decision_function(model, GRAM(new, new))


def test_regression_with_an_infinite_C_keeps_every_target_in_the_tube():
    X, y = data_for("svr")
    model = fit_svr(RBF(2.0), X, y, C=np.inf, epsilon=0.1)
    assert abs(predict(model, X) - y).max() == pytest.approx(0.1)
    check_kkt(model, X, y, C=np.inf, epsilon=0.1)
    with pytest.raises(ValueError, match="within epsilon"):
        fit_svr(Linear(), X, y, C=np.inf)


@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_wide_sparse_rows_are_never_made_dense(name):
    narrow, y = clouds(LARGE, features=20)
    narrow[abs(narrow) < 1] = 0
    rows, columns = narrow.nonzero()
    wide = sp.csr_array((narrow[rows, columns], (rows, 5000 * columns)), shape=(LARGE, 100_000))
    kernel, gram = KERNELS[name](0.05)
    tracemalloc.start()
    model = fit_svc(kernel, wide, y)
    scores = decision_function(model, wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * LARGE * 100_000 / 4
    expected = gram(narrow, narrow[model.support]) @ model.dual_coef + model.intercept
    assert_allclose(scores, expected, atol=1e-6)
    assert_allclose(decision_function(model, wide[:2].toarray()), expected[:2], atol=1e-6)
    assert_allclose(jax.jit(lambda: decision_function(model, wide))(), expected, atol=1e-4)
    check_kkt(model, wide, y)
