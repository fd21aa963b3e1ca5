"""SVDD, quantiles, squared losses and fits without an intercept, against the reference."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsvm
import reference
from jaxsvm import decision_function
from jaxsvm.kernels import RBF, Linear, Precomputed, Sigmoid
from jaxsvm.testing import check_kkt, overlapping_data, regression_data
from tests.problems import KERNELS, clouds, data_for
from tests.routes import fit, plan_for

pytestmark = pytest.mark.filterwarnings("error::jaxsvm.ConvergenceWarning")
VARIANTS = {
    "svdd": ("svdd", {"nu": 0.3}),
    "quantile": ("quantile", {"C": 2.0, "quantile": 0.8}),
    "quantile through 0": ("quantile", {"C": 2.0, "quantile": 0.3, "fit_intercept": False}),
    "squared hinge": ("svc", {"C": 2.0, "loss": "squared_hinge"}),
    "hinge through 0": ("svc", {"C": 2.0, "fit_intercept": False}),
    "squared hinge through 0": ("svc", {"C": 2.0, "loss": "squared_hinge", "fit_intercept": False}),
    "squared tube": ("svr", {"C": 2.0, "epsilon": 0.1, "loss": "squared_epsilon_insensitive"}),
    "tube through 0": ("svr", {"C": 2.0, "epsilon": 0.1, "fit_intercept": False}),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def fitted(task, kernel, X, y, **settings):
    return fit(task, kernel, *(X, y)[: 1 if task == "svdd" else 2], **settings)


def data(task, rows=60):
    return data_for("svr" if task == "quantile" else task, rows)


def expected_scores(task, gram, X, y, points, **settings):
    given = (gram(X, X), y)[: 1 if task == "svdd" else 2]
    solution = getattr(reference, f"solve_{task}")(*given, **settings)
    own = np.diag(gram(points, points)) if task == "svdd" else 0
    return gram(points, X) @ solution.coef + solution.intercept - own


@each_variant
@pytest.mark.parametrize("name", ["rbf", "linear", "polynomial"])
@given(draws=st.data())
def test_agreement_with_the_reference(variant, name, draws):
    task, settings = VARIANTS[variant]
    X, y = draws.draw(
        (overlapping_data if task == "svc" else regression_data)((4, 50), scale=(0.1, 3))
    )
    weight = np.random.default_rng(len(X)).uniform(0.2, 3, len(X))
    settings = settings | {"sample_weight": weight * (np.arange(len(X)) != 5)}
    settings |= {"C": 10 ** draws.draw(st.floats(-2, 1.5))} if "C" in settings else {}
    (kernel, gram), points = KERNELS[name](0.3 / X.var()), np.vstack([X, X / 2])
    model = fitted(task, kernel, X, y, tol=1e-6, **settings)
    check_kkt(model, X, y, tol=1e-6, gram_function=gram, **settings)
    expected = expected_scores(task, gram, X, y, points, **settings)
    assert_allclose(decision_function(model, points), expected, atol=1e-3)


@each_variant
@pytest.mark.parametrize("name", ["rbf", "linear"])
@pytest.mark.parametrize(
    "route", ["default", "interior", "batched", "decomposition", "cached"], indirect=True
)
def test_every_algorithm_and_a_warm_start(variant, name, route, tmp_path):
    (task, settings), kernel = VARIANTS[variant], KERNELS[name](0.5)[0]
    X, y = data(task, 300)
    algorithm = getattr(plan_for(kernel, X), "algorithm", None)
    if "loss" in settings and algorithm in ("linear", "tall"):
        with pytest.raises(ValueError, match="needs the Linear kernel"):
            fitted(task, kernel, X, y, **settings)
        return
    model = fitted(task, kernel, X, y, **settings)
    check_kkt(model, X, y, **settings)
    jaxsvm.save(model, tmp_path / "model")
    again = fitted(task, kernel, X, y, warm_start=jaxsvm.load(tmp_path / "model"), **settings)
    assert_allclose(decision_function(again, X), decision_function(model, X), atol=0.02)
    cannot_resume = name == "linear" or algorithm == "interior"
    assert cannot_resume or again.info.steps < model.info.steps / 4


@each_variant
@pytest.mark.parametrize("kernel", [RBF(0.5), Linear()], ids=repr)
@pytest.mark.parametrize("rows", [100, 1100])
def test_sparse_rows(variant, kernel, rows):
    task, settings = VARIANTS[variant]
    (X, y), rng = data(task, rows), np.random.default_rng(0)
    words = scipy.sparse.random_array((rows, 20_000), density=5e-4, random_state=rng) / 3
    X = scipy.sparse.hstack([X, words]).tocsr()
    check_kkt(fitted(task, kernel, X, y, **settings), X, y, **settings)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("svdd", "polynomial"),
        ("quantile", "rbf"),
        ("squared tube", "rbf"),
        ("squared hinge through 0", "linear"),
        ("hinge through 0", "linear"),
    ],
)
def test_derivatives_match_finite_differences(variant, name, x64, quick_compilation):
    task, settings = VARIANTS[variant]
    (X, y), rng = data(task, 24), np.random.default_rng(0)
    numbers = {key: value for key, value in settings.items() if isinstance(value, float)}
    point = 0.5, X, rng.uniform(0.5, 2, 24) * (np.arange(24) > 1), numbers

    def loss(gamma, X, weight, numbers):
        kernel = KERNELS[name](gamma)[0]
        model = fitted(task, kernel, X, y, sample_weight=weight, tol=1e-10, **settings | numbers)
        return (decision_function(model, X / 2) ** 2).sum()

    move = jax.tree.map(lambda leaf: rng.uniform(size=np.shape(leaf)), point)
    values = [loss(*jax.tree.map(lambda a, b, h=h: a + h * b, point, move)) for h in (0, 1e-6)]
    value, gradient = jax.jit(jax.value_and_grad(loss, range(4)))(*point)
    slope = sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), gradient, move)))
    assert (value, slope) == pytest.approx((values[0], (values[1] - values[0]) / 1e-6), rel=1e-3)


def test_a_float32_batch_of_squared_fits_without_an_intercept(quick_compilation):
    (X, y), settings = clouds(), {"loss": "squared_hinge", "fit_intercept": False}

    def scores(C):
        return decision_function(jaxsvm.fit_svc(RBF(0.5), X + 1e6, y, C=C, **settings), X + 1e6)

    found = jax.vmap(scores)(np.array([0.1, 10, -1]))
    assert_allclose(found[:2], [scores(0.1), scores(10)], atol=1e-3)
    assert np.isnan(found[2]).all()


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("kernel", [RBF(0.5), Linear(), Precomputed()], ids=repr)
def test_classes_probabilities_and_searches(kernel, multiclass):
    X = clouds(90)[0]
    labels, X = np.digitize(X[:, 0], [-1, 0, 1]), X @ X.T if kernel == Precomputed() else X
    settings = {"loss": "squared_hinge", "fit_intercept": False}
    svc = functools.partial(jaxsvm.fit_svc, kernel, X, labels, multiclass=multiclass, **settings)
    check_kkt(svc(probability=True), X, labels, **settings)
    train = np.arange(90) < 60
    grid = jaxsvm.grid_search(
        kernel, X, labels, [0.1, 5], [(train, ~train)], multiclass=multiclass, **settings
    )
    expected = [(jaxsvm.predict(svc(C, train), X) == labels)[~train].mean() for C in (0.1, 5)]
    assert_allclose(grid.scores.ravel(), expected)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("kernel", [RBF(0.5), Linear(), Precomputed()], ids=repr)
@pytest.mark.parametrize("variant", [name for name in VARIANTS if "hinge" in name])
def test_classes_without_weight_change_nothing(variant, kernel, multiclass):
    X, settings = clouds(90)[0], VARIANTS[variant][1] | {"multiclass": multiclass, "tol": 1e-8}
    labels, kept = np.arange(90) % 4, np.arange(90) % 4 > 1
    points = rows = X[kept]
    if kernel == Precomputed():
        points, rows, X = rows @ X.T, rows @ rows.T, X @ X.T
    model = jaxsvm.fit_svc(kernel, X, labels, sample_weight=kept, **settings)
    alone = jaxsvm.fit_svc(kernel, rows, labels[kept], **settings)
    assert (jaxsvm.predict(model, points) == jaxsvm.predict(alone, rows)).all()


def test_a_traced_class_without_weight_loses(quick_compilation):
    X, labels = clouds(24)[0], np.arange(24) % 3
    settings = {"loss": "squared_hinge", "fit_intercept": False}
    svc = functools.partial(jaxsvm.fit_svc, RBF(0.5), X, labels, **settings)
    model = jax.jit(lambda weight: svc(sample_weight=weight))(1.0 * (labels > 0))
    assert_allclose(model.intercept, [-1, -1, 0], atol=1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_squared_loss_without_an_optimum_does_not_converge(fit_intercept):
    X, y = clouds()
    with pytest.warns(jaxsvm.ConvergenceWarning):
        jaxsvm.fit_svc(Sigmoid(2.0), X, y, 10, loss="squared_hinge", fit_intercept=fit_intercept)


def test_the_check_notices_an_intercept():
    X, y = clouds()
    with pytest.raises(AssertionError, match="intercept"):
        check_kkt(jaxsvm.fit_svc(RBF(), X, y), X, y, fit_intercept=False)


def test_what_the_parameters_mean():
    X, y = data("quantile", 500)
    for quantile in (0.1, 0.9):
        below = y < decision_function(jaxsvm.fit_quantile(Linear(), X, y, quantile=quantile), X)
        assert below.mean() == pytest.approx(quantile, abs=0.01)
    # The smallest circle around an obtuse triangle has its longest side as a diameter.
    circle = jaxsvm.fit_svdd(Linear(), [[1, 5], [5, 5], [3, 6]], nu=0.1)
    assert_allclose(decision_function(circle, [[3, 5], [3, 8]]), [4, 4 - 9], atol=1e-6)
    assert (jaxsvm.predict(jaxsvm.fit_svdd(RBF(), X, nu=0.1), X) < 0).mean() <= 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: jaxsvm.fit_svc(RBF(), X, y, loss="log"), "loss must be one of"),
        (lambda X, y: jaxsvm.fit_svc(RBF(), X, y, np.inf, fit_intercept=False), "C must be finite"),
        (lambda X, y: jaxsvm.fit_quantile(RBF(), X, y, quantile=1), "quantile must be below 1"),
        (lambda X, y: jaxsvm.fit_svdd(Precomputed(), X @ X.T), "Precomputed"),
        (lambda X, y: jaxsvm.fit_nystroem(jaxsvm.fit_svdd, RBF(), X), "fit_one_class"),
        (
            lambda X, y: jaxsvm.fit_nystroem(functools.partial(jaxsvm.fit_svdd), RBF(), X),
            "fit_one_class",
        ),
        (
            lambda X, y: jaxsvm.fit_nystroem(
                functools.partial(jaxsvm.fit_svc), RBF(), X, y + (X[:, 0] > 0)
            ),
            "only multiclass='ovr'",
        ),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*clouds())


@pytest.mark.parametrize("task", ["nu_svc", "nu_svr"])
def test_nu_fits_of_wide_rows_have_a_gradient(task, x64, quick_compilation):
    X, y = clouds(30, features=20)

    def intercept(gamma):
        return fit(task, RBF(gamma), X, y, tol=1e-9).intercept

    difference = (intercept(0.05 + 1e-6) - intercept(0.05 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(intercept))(0.05) == pytest.approx(difference, rel=1e-3)
