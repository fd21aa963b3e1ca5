import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsvm
from jaxsvm import tune
from jaxsvm.kernels import RBF, Custom
from tests.problems import SMALL, clouds

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = clouds(distance=0)[0]
FOLDS = [(np.arange(SMALL) % 3 != i, np.arange(SMALL) % 3 == i) for i in range(3)]
THREE = np.array(["a", "b", "c"])[np.digitize(X[:, 1], [-0.4, 0.4])]
WAVE = np.sin(2 * X[:, 1])
START = RBF(np.full(3, 0.3))


def cauchy(x, z, params):
    return 1 / (1 + jnp.sum(params["scales"] * (x - z) ** 2)) ** params["power"]


OWN = Custom(cauchy, {"scales": np.full(3, 0.3), "power": 2})


def test_classifier_finds_the_feature_that_matters():
    tuned = tune(START, X, THREE, folds=FOLDS)
    gamma = tuned.kernel.gamma
    assert gamma[1] > 5 * max(gamma[0], gamma[2]) > 0
    assert tuned.losses[-1] < tuned.losses[0] / 2
    refitted = jaxsvm.fit_svc(tuned.kernel, X, THREE, tuned.C)
    np.testing.assert_array_equal(tuned.model.dual_coef, refitted.dual_coef)


def test_an_offset_changes_nothing_and_compiles_nothing(compilations):
    near = tune(START, X, THREE, folds=FOLDS, steps=3)
    compilations.clear()
    far = tune(START, X + np.array([0, 1e9, 0]), THREE, folds=FOLDS, steps=3)
    np.testing.assert_allclose(far.kernel.gamma, near.kernel.gamma, 1e-3)
    assert len(far.losses) == 4 and not compilations


def test_a_small_spread_holds_the_parameters():
    tuned = tune(START, X, THREE, folds=FOLDS, spread=0.01)
    np.testing.assert_allclose([*tuned.kernel.gamma, tuned.C], [0.3, 0.3, 0.3, 1], 0.01)


def test_regression_minimises_the_weighted_held_out_error_of_a_custom_kernel():
    weight = np.random.default_rng(0).uniform(0.5, 2, SMALL)

    def loss(kernel, C):
        errors = np.zeros(SMALL)
        for train, test in FOLDS:
            model = jaxsvm.fit_svr(kernel, X[train], WAVE[train], C, 0.05, weight[train])
            errors[test] = jaxsvm.predict(model, X[test]) - WAVE[test]
        return np.log(np.average(errors**2, weights=weight)) / 2

    tuned = tune(OWN, X, WAVE, folds=FOLDS, task="svr", epsilon=0.05, sample_weight=weight)
    expected = [loss(OWN, 1.0), loss(tuned.kernel, tuned.C)]
    np.testing.assert_allclose(tuned.losses[[0, -1]], expected, atol=1e-5)
    assert expected[1] < expected[0] - 1
    assert tuned.kernel.params["scales"].argmax() == 1 and tuned.kernel.params["power"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "one_class"}, "task must be"),
        ({"C": np.inf}, "C must be finite"),
        ({"spread": 0}, "spread must be positive"),
        ({"steps": 0}, "steps must be positive"),
        ({"folds": 1}, "folds must be"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        tune(START, X, THREE, **settings)


def test_sparse_rows_refuse_a_gamma_for_each_feature():
    wide = scipy.sparse.random_array((SMALL, 20_000), density=1e-3, random_state=0)
    with pytest.raises(ValueError, match="dense rows"):
        tune(RBF(np.ones(20_000)), wide, THREE)


def test_transforms_are_refused():
    with pytest.raises(TypeError, match="concrete arrays"):
        jax.grad(lambda C: tune(START, X, THREE, C).C)(1.0)
