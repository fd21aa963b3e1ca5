"""One-vs-one and one-vs-rest are their binary problems, put together."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import binary_scores, decision_function, predict
from jaxsvm.kernels import RBF, Linear, Matern52
from jaxsvm.testing import check_kkt
from tests.problems import KERNELS, PARAMETERS, SMALL, fit, solve
from tests.routes import fit_nu_svc, fit_svc

pytestmark = [
    pytest.mark.usefixtures("early_decomposition"),
    pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning"),
]


def blobs(classes, rows=SMALL, spread=1.5):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(rows) % classes)
    return rng.normal(size=(rows, 3)) + spread * rng.normal(size=(classes, 3))[y], y


def reference_scores(task, K, y, strategy, **arguments):
    classes = range(y.max() + 1)
    sides = [(y == c, y != c) for c in classes]
    if strategy == "ovo":
        sides = [(y == i, y == j) for i, j in itertools.combinations(classes, 2)]
    columns = []
    for first, second in sides:
        rows = first | second
        solution = solve(task, K[rows][:, rows], np.where(first[rows], 1, -1), **arguments)
        columns.append(K[:, rows] @ solution.coef + solution.intercept)
    return np.column_stack(columns)


@pytest.mark.parametrize("strategy", ["ovo", "ovr"])
@pytest.mark.parametrize(
    ("task", "name", "rows"),
    [
        ("svc", "rbf", SMALL),
        ("svc", "linear", SMALL),
        ("nu_svc", "rbf", SMALL),
        ("svc", "rbf", 520),
    ],
)
def test_each_binary_problem_matches_the_reference(task, name, rows, strategy):
    (X, y), (kernel, gram) = blobs(4, rows), KERNELS[name](0.5)
    arguments = {"nu": 0.3} if task == "nu_svc" else PARAMETERS[task]
    names = np.array(["ash", "elm", "oak", "yew"])
    model = fit(task, kernel, X, names[y], multiclass=strategy, **arguments)
    expected = reference_scores(task, gram(X, X), y, strategy, **arguments)
    assert_allclose(binary_scores(model, X), expected, atol=5e-3)
    assert_array_equal(predict(model, X), names[decision_function(model, X).argmax(1)])
    assert_array_equal(model.support, np.unique(model.support))
    check_kkt(model, X, names[y], **arguments)
    with pytest.raises(AssertionError):
        broken = model.intercept + 0.01 * (np.arange(len(model.intercept)) == 3)
        check_kkt(model.replace(intercept=broken), X, names[y], **arguments)


def test_tied_votes_go_to_the_largest_decision_value(either_precision):
    X, y = blobs(4, spread=0.2)
    model = fit_svc(RBF(0.5), X, y, C=10)
    points = np.random.default_rng(1).normal(size=(20_000, 3))
    first, second = np.triu_indices(4, 1)
    winners = np.where(binary_scores(model, points) >= 0, first, second)
    votes = (winners[:, :, None] == np.arange(4)).sum(1)
    assert ((votes == votes.max(1, keepdims=True)).sum(1) > 1).sum() > 100
    values = decision_function(model, points)
    assert_array_equal(values.round(), votes)
    assert_array_equal(predict(model, points), values.argmax(1))


@pytest.mark.parametrize("strategy", ["ovo", "ovr"])
def test_more_classes_compile_no_more(strategy, compilations):
    def count(classes):
        X, y = blobs(classes)
        compilations.clear()
        predict(fit_svc(Fresh(0.5), X, y, multiclass=strategy), X)
        return len(compilations)

    class Fresh(Matern52):
        """Nothing is compiled for it yet."""

    fit_svc, predict = (
        functools.partial(f, compile=True) for f in (jaxsvm.fit_svc, jaxsvm.predict)
    )

    first = count(3)
    assert first > 0 and first >= count(12)
    compilations.clear()
    fit_svc(Fresh(0.1), *blobs(20), multiclass=strategy)
    assert compilations == []


@pytest.mark.parametrize("strategy", ["ovo", "ovr"])
@pytest.mark.parametrize("task", ["svc", "nu_svc"])
def test_a_class_with_no_weight_keeps_its_column_and_never_wins(task, strategy):
    X, y = blobs(4)
    arguments = {"multiclass": strategy, **({"nu": 0.3} if task == "nu_svc" else {})}
    model = fit(task, RBF(0.5), X, y, sample_weight=y != 1, **arguments)
    without = fit(task, RBF(0.5), X[y != 1], y[y != 1], **arguments)
    assert decision_function(model, X).shape == (SMALL, 4)
    assert_array_equal(predict(model, X), predict(without, X))


def test_the_largest_feasible_nu_suits_every_pair():
    X, y = blobs(3)[0], np.repeat([0, 1, 2], [10, 20, 30])
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.5\."):
        fit_nu_svc(RBF(0.5), X, y, nu=0.9)


@pytest.mark.parametrize(("strategy", "kernel"), [("ovo", RBF(0.5)), ("ovr", Linear())])
def test_traced_labels_with_n_classes(strategy, kernel):
    X, y = blobs(3)

    @jax.jit
    def run(y, C):
        def scores(C):
            model = fit_svc(kernel, X, y, C, multiclass=strategy, n_classes=3)
            return binary_scores(model, X), model

        values, slopes, model = jax.jvp(scores, (C,), (1.0,), has_aux=True)
        return values, slopes, predict(model, X), model

    def on_host(C):
        return fit_svc(kernel, X, y, C, multiclass=strategy)

    values, slopes, labels, model = run(y, 2.0)
    below, at, above = (binary_scores(on_host(2 + h), X) for h in (-1e-4, 0, 1e-4))
    assert_allclose(values, at, atol=1e-4)
    assert_allclose(slopes, (above - below) / 2e-4, atol=1e-3)
    assert_array_equal(labels, predict(on_host(2.0), X))
    assert_array_equal(labels, predict(model, X))
    check_kkt(model, X, y, C=2.0)

    values, _, labels, model = run(y + 1, 2.0)
    assert model.info.status == jaxsvm.Status.INVALID_INPUT
    assert np.isnan(values).all() and np.isnan(labels).all()
