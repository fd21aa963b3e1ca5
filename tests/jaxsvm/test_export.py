"""`jax.export`, and JAX's strict settings."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax import export
from numpy.testing import assert_allclose

import jaxsvm
from jaxsvm.kernels import RBF, Chi2, Columns, Linear, Mapped, Periodic, Polynomial, Tanimoto
from tests.problems import KERNELS, PARAMETERS, TASKS, data_for, fit

pytestmark = pytest.mark.usefixtures("quick_compilation")
X, Y = map(np.float32, data_for("svc", 24))
THREE = np.arange(24, dtype=np.int32) % 3


def round_trip(function, *arguments):
    return export.deserialize(export.export(jax.jit(function))(*arguments).serialize()).call


@pytest.mark.parametrize(
    ("kernel", "y", "score"),
    [
        (KERNELS["combined"](0.5)[0], Y, jaxsvm.decision_function),
        (Linear(), THREE, jaxsvm.predict),
        (RBF(), THREE, jaxsvm.predict_proba),
        (Mapped(Chi2(), jax.nn.softplus) + Columns(RBF(), [0]), Y, jaxsvm.binary_scores),
    ],
)
def test_scores_export_with_a_symbolic_batch(kernel, y, score):
    model = jaxsvm.fit_svc(kernel, X, y, probability=score is jaxsvm.predict_proba)
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), np.float32)
    exported = round_trip(lambda rows: score(model, rows), batch)
    for rows in (X[:1], np.tile(X, (11, 1))):
        assert_allclose(exported(rows), score(model, rows), atol=1e-4)


def test_a_symbolic_number_of_fits_returns_models():
    def fits(Cs):
        table = pd.DataFrame(X, columns=list("abc"))
        return jax.vmap(lambda C: jaxsvm.fit_svc(kernel, table, labels, C=C))(Cs)

    kernel, labels = Columns(RBF(), [0, 2]) ** 2, np.array(list("xyz"))[THREE]
    Cs = np.float32([0.5, 2, 8])
    models = round_trip(fits, export.symbolic_args_specs(Cs, "n"))(Cs)
    last, expected = jax.tree.map(lambda a: a[-1], models), jaxsvm.fit_svc(kernel, X, labels, C=8)
    assert (last.labels, last.feature_names) == (expected.labels, ("a", "b", "c"))
    assert_allclose(jaxsvm.binary_scores(last, X), jaxsvm.binary_scores(expected, X), atol=1e-3)


def test_a_sparse_model_is_an_argument():
    model = jaxsvm.Model.from_dual(RBF(0.5), scipy.sparse.csr_array(X), Y, 0.1)
    found = round_trip(jaxsvm.decision_function, model, X)(model, X)
    assert_allclose(found, jaxsvm.decision_function(model, X), atol=1e-5)


def test_a_numpy_integer_can_be_stored():
    kernel = Polynomial(np.int64(2))
    assert round_trip(lambda kernel: kernel, kernel)(kernel).degree == 2


def test_code_cannot_be_stored():
    with pytest.raises(TypeError, match="Close over the model"):
        round_trip(lambda kernel: kernel, KERNELS["custom"](0.5)[0])


def _classes(X, weight):
    settings = {"n_classes": 3, "probability": True, "class_weight": "balanced"}
    model = jaxsvm.fit_svc(RBF(), X, jax.numpy.asarray(THREE), 1, weight, **settings)
    return jaxsvm.predict_proba(model, X).sum() + jaxsvm.predict(model, X).sum()


def _products(X, weight):
    kernel = Periodic(weight[0]) + Tanimoto() * Mapped(Chi2(), jax.nn.softplus) + 1
    return (jaxsvm.matvec(kernel, X, X, THREE) + jaxsvm.diag(kernel, X) + kernel(X[0], X[1])).sum()


STRICT = {
    "classes": _classes,
    "products": _products,
    "weights": lambda X, weight: jaxsvm.fit_svc(Linear(), X, THREE, 1, weight).weights.sum(),
    "nystroem": lambda X, _: (
        jaxsvm.fit_nystroem(jaxsvm.fit_svr, RBF(), X, THREE, landmarks=4).intercept
    ),
} | {
    task: lambda X, weight, task=task: (
        fit(task, RBF(), X, Y.astype(int), sample_weight=weight, **PARAMETERS[task]).intercept
    )
    for task in TASKS[1:]
}


@pytest.mark.parametrize("name", STRICT)
def test_strict_promotion_traces_the_same_program(name):
    def primitives():
        traced = jax.make_jaxpr(jax.value_and_grad(STRICT[name], (0, 1)))(X, abs(X[:, 0]))
        return [equation.primitive.name for equation in traced.eqns], traced.out_avals

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = primitives()
    assert strict == primitives()
