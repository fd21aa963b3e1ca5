import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import datasets, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss

import jaxsvm
from jaxsvm import calibration, fit_nu_svc, fit_svc, predict, predict_proba
from jaxsvm.kernels import RBF
from tests.problems import LARGE, SMALL, clouds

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
    def interrupt(*_):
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
