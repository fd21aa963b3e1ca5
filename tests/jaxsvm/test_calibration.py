import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from sklearn import datasets, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss

import jaxsvm
from jaxsvm import fit_nu_svc, fit_svc, predict, predict_proba
from jaxsvm.fit import calibration
from jaxsvm.fit.sigmoids import fit_sigmoids
from jaxsvm.kernels import RBF, Linear, Polynomial
from tests.problems import LARGE, SMALL, clouds

pytestmark = pytest.mark.usefixtures("quick_compilation")

KERNEL = RBF(0.3)
POINTS = clouds(8, seed=9)[0]


def three_classes(rows=SMALL, seed=0):
    X, _ = clouds(rows, seed, distance=0)
    y = np.arange(rows) % 3
    return X + 1.5 * np.eye(3)[y], y


def probabilities(X, y, fit=fit_svc, **settings):
    return predict_proba(fit(KERNEL, X, y, probability=True, **settings), POINTS)


def digits():
    X, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return (X[order[:280]], y[order[:280]]), (X[order[280:]], y[order[280:]])


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (lambda: (clouds(LARGE), clouds(4000, 1)), {}),
        (lambda: (clouds(LARGE), clouds(4000, 1)), {"C": 1e-4}),
        (digits, {}),
    ],
)
def test_log_loss_is_as_good_as_scikit_learn(data, settings):
    training, (X, y) = data()
    model = fit_svc(RBF(), *training, probability=True, **settings)
    peer = CalibratedClassifierCV(svm.SVC(**settings), ensemble=False).fit(*training)
    p = predict_proba(model, X)
    assert log_loss(y, p) <= 1.02 * log_loss(y, peer.predict_proba(X))
    np.testing.assert_array_equal(predict(model, X), model.classes[p.argmax(1)])


def test_the_rows_that_calibrate_are_held_out():
    # A narrow kernel learns random labels by heart, and must not be believed.
    X, y = clouds(distance=0)
    model = fit_svc(RBF(3.0), X, y, C=1e3, probability=True)
    assert (np.sign(jaxsvm.decision_function(model, X)) == y).all()
    assert abs(predict_proba(model, X) - 0.5).max() < 0.25


def test_the_seed_fixes_the_result():
    np.testing.assert_array_equal(*(probabilities(*three_classes(), seed=3) for _ in range(2)))
    assert not np.allclose(probabilities(*three_classes(), seed=3), probabilities(*three_classes()))
    with pytest.raises(ValueError, match="seed must be a whole number"):
        probabilities(*clouds(), seed=None)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_weights(multiclass):
    X, y = three_classes()
    kept, common = np.arange(SMALL) % 7 > 0, {"multiclass": multiclass}
    without = probabilities(X[kept], y[kept], **common)
    np.testing.assert_allclose(probabilities(X, y, sample_weight=kept, **common), without, 1e-5)

    by_class = probabilities(X, y, class_weight={2: 5}, **common)
    by_row = probabilities(X, y, sample_weight=np.where(y == 2, 5, 1), **common)
    np.testing.assert_allclose(by_class, by_row)
    assert by_class[:, 2].mean() > 1.3 * probabilities(X, y, **common)[:, 2].mean()

    # Only the product of C and the weights counts, in the folds as in the whole fit.
    scaled = probabilities(X, y, C=100.0, sample_weight=np.full(SMALL, 0.01), **common)
    np.testing.assert_allclose(scaled, probabilities(X, y, **common), 1e-5)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_a_class_without_weight_keeps_its_column(multiclass):
    X, y = three_classes()
    p = probabilities(X, y, sample_weight=y != 1, multiclass=multiclass)
    assert p.shape == (len(POINTS), 3) and p[:, 1].max() < 1e-5
    np.testing.assert_allclose(p.sum(1), 1)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (3, 3), (1, 1, 1), (2, 2, 2), (1, 2, 20)])
def test_tiny_classes_are_not_reversed(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = 3 * np.eye(3)[y] + 0.1 * np.random.default_rng(0).normal(size=(len(y), 3))
    np.testing.assert_array_equal(predict(fit_svc(KERNEL, X, y, probability=True), X), y)


def few_rows(sizes, seed, distance=5.0):
    """Training rows of these class sizes, and 50 test rows of each class."""
    rng = np.random.default_rng(seed)
    centres = distance * np.linalg.qr(rng.normal(size=(24, 24)))[0][: len(sizes)]
    labels = [np.repeat(np.arange(len(sizes)), counts) for counts in (sizes, 50)]
    return [(centres[y] + rng.normal(size=(len(y), 24)), y) for y in labels]


def accuracies(kernel, sizes, seed, **settings):
    """The test accuracy without probabilities, and with them."""
    training, (X, y) = few_rows(sizes, seed)
    model = fit_svc(kernel, *training, probability=True, seed=seed, **settings)
    return [(predict(one, X) == y).mean() for one in (model.replace(calibration=None), model)]


@pytest.mark.parametrize(("kernel", "C"), [(Linear(), 1.0), (RBF(), 1.0), (RBF(), 100.0)])
@pytest.mark.parametrize(
    ("sizes", "multiclass"),
    [
        ((2, 2), "ovo"),
        ((2, 9), "ovo"),
        ((2,) * 6, "ovo"),
        ((1, 2, 3, 4, 7, 10), "ovo"),
        ((1, 2, 3, 4, 7, 10), "ovr"),
    ],
)
def test_probabilities_cost_no_accuracy_on_few_rows(sizes, multiclass, kernel, C):
    for seed in range(4):
        plain, calibrated = accuracies(kernel, sizes, seed, C=C, multiclass=multiclass)
        assert calibrated >= plain - 0.02


def test_probabilities_mend_a_boundary_that_a_small_C_leaves_lopsided():
    plain, calibrated = accuracies(RBF(), (4, 7), 0, C=0.01)
    assert plain == 0.5 and calibrated > 0.9


def test_scores_far_beyond_the_margin_do_not_move_the_boundary():
    X = np.r_[-np.geomspace(1, 30, 9), 1, 1.1, 1.2][:, None]
    model = fit_svc(Polynomial(), X, X[:, 0] > 0, C=1e6, probability=True)
    assert predict(model, np.array([[-1.0], [1.0]])).tolist() == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_that_cannot_be_told_apart_keeps_its_low_prior(seed):
    X, y = clouds(LARGE, seed, distance=0)[0], np.arange(LARGE) < 3
    p = probabilities(X, y)[:, 1]
    assert p.max() < 0.1 and p.mean() == pytest.approx(3 / LARGE, abs=0.01)


def test_large_classes_get_the_sigmoid_of_platt():
    rng = np.random.default_rng(0)
    y = (np.arange(90) < 30).astype(int)
    scores = 1e-4 * (y + rng.normal(size=90))[:, None] - 1
    slope, intercept = fit_sigmoids(scores, scores, y, np.ones(90), None)
    error = expit(slope * scores + intercept)[:, 0] - np.where(y, 31 / 32, 1 / 62)
    np.testing.assert_allclose([error.sum(), error @ (scores[:, 0] + 1) * 1e4], 0, atol=1e-8)


@pytest.mark.parametrize("strategy", [None, "ovo", "ovr"])
def test_shrunken_sigmoids_and_their_derivatives_under_jit(strategy):
    rng = np.random.default_rng(1)
    y = np.repeat([0, 1, 2], [3, 16, 20] if strategy else [14, 20, 0])
    side = {None: y[:, None] == 1, "ovo": y[:, None] <= [0, 1], "ovr": y[:, None] == [0, 1, 2]}
    fitted = 0.3 * side[strategy] - 0.5 + 0.05 * rng.normal(size=side[strategy].shape)
    point = fitted + 0.1 * rng.normal(size=fitted.shape), fitted, rng.uniform(1, 2, len(y))
    direction = tuple(0.1 * rng.normal(size=part.shape) for part in point)

    def lines(t):
        held_out, fitted, weight = (a + t * b for a, b in zip(point, direction, strict=True))
        return fit_sigmoids(held_out, fitted, y, weight, strategy)

    value, slope = jax.jit(lambda t: (lines(t), jax.jacrev(lines)(t)))(0.0)
    np.testing.assert_allclose(value, lines(0.0), rtol=1e-4)
    np.testing.assert_allclose(slope, (lines(1e-6) - lines(-1e-6)) / 2e-6, rtol=1e-3, atol=1e-4)


def test_equal_rows_give_the_prior():
    p = probabilities(np.ones((SMALL, 3)), np.arange(SMALL) < 15)
    np.testing.assert_allclose(p[:, 1], 0.25, atol=0.01)


def test_the_largest_feasible_nu_is_feasible_in_every_fold():
    X, _ = clouds()
    y = X[:, 0] > np.sort(X[:, 0])[-14]
    model = fit_nu_svc(KERNEL, X, y, nu=2 * 13 / SMALL, probability=True)
    assert (predict(model, X) == y).mean() > 0.85


def test_a_time_limit_leaves_the_model_without_probabilities():
    with pytest.warns(jaxsvm.ConvergenceWarning) as caught:
        model = fit_svc(KERNEL, *clouds(LARGE), probability=True, time_limit=0)
    assert model.calibration is None and "No probabilities" in str(caught[-1].message)


def test_an_interrupt_in_the_folds_keeps_the_finished_model(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(calibration, "binary_scores", interrupt)
    with pytest.raises(jaxsvm.FitInterrupted) as caught:
        probabilities(*clouds())
    expected = fit_svc(KERNEL, *clouds()).dual_coef
    np.testing.assert_array_equal(caught.value.model.dual_coef, expected)


def test_jit_and_vmap_give_the_concrete_probabilities():
    X, y = clouds()

    def fit(C, y):
        model = fit_svc(KERNEL, X, y, C, probability=True)
        return predict_proba(model, POINTS), model.info.code

    batch, codes = jax.jit(jax.vmap(fit, (0, None)))(np.array([0.5, 2.0, -1.0]), y)
    np.testing.assert_allclose(batch[:2], [fit(C, y)[0] for C in (0.5, 2.0)], atol=1e-4)
    assert np.isnan(batch[2]).all() and codes.tolist() == [0, 0, jaxsvm.Status.INVALID_INPUT]


def test_the_derivative_passes_through_the_calibration(x64):
    X, y = three_classes()

    def loss(C):
        return jnp.log(probabilities(X, y, C=C)[:, 0]).sum()

    value, slope = jax.jit(lambda C: jax.jvp(loss, (C,), (1.0,)))(2.0)
    assert value == pytest.approx(float(loss(2.0)), 1e-6)
    assert slope == pytest.approx(float(loss(2.001) - loss(1.999)) / 0.002, 1e-3)


def test_traced_one_vs_rest_on_few_rows_gives_the_concrete_probabilities():
    (X, y), (points, _) = few_rows((1, 2, 3, 7), 0)

    def fit(y):
        model = fit_svc(RBF(0.02), X, y, probability=True, n_classes=4, multiclass="ovr")
        return predict_proba(model, points)

    np.testing.assert_allclose(jax.jit(fit)(y), fit(y), atol=1e-3)
