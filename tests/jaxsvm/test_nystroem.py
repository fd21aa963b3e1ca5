import jax
import numpy as np
import pytest

import jaxsvm
from jaxsvm.kernels import RBF, Precomputed, Sigmoid

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = np.where(X[:, 0] * X[:, 1] > 0, "same", "mixed")


@pytest.mark.parametrize(
    ("fit", "targets"),
    [(jaxsvm.fit_svc, [y]), (jaxsvm.fit_svr, [np.sin(X[:, 0])]), (jaxsvm.fit_one_class, [])],
)
def test_every_row_as_a_landmark_gives_the_exact_model(fit, targets):
    model = jaxsvm.fit_nystroem(fit, RBF(), X, *targets, landmarks=100)
    exact = jaxsvm.decision_function(fit(RBF(), X, *targets), X + 0.1)
    np.testing.assert_allclose(jaxsvm.decision_function(model, X + 0.1), exact, atol=1e-4)


def test_the_model_is_an_ordinary_one(tmp_path):
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    model = jaxsvm.fit_nystroem(jaxsvm.fit_svc, RBF(0.1), X, labels, landmarks=20, C=100.0)
    np.testing.assert_array_equal(model.support_vectors, X[model.support])
    assert len(model.support) == 20
    assert (jaxsvm.predict(model, X) == labels).mean() > 0.9

    jaxsvm.save(model, tmp_path / "model")
    scores = jaxsvm.decision_function(model, X)
    np.testing.assert_array_equal(
        jaxsvm.decision_function(jaxsvm.load(tmp_path / "model"), X), scores
    )

    steps = 1e-5 * np.eye(3)
    ahead, behind = (jaxsvm.decision_function(model, X[0] + sign * steps) for sign in (1, -1))
    with jax.enable_x64(True):
        slope = jax.jacrev(lambda x: jaxsvm.decision_function(model, x))(X[0])
    np.testing.assert_allclose(slope, (ahead - behind).T / 2e-5, rtol=1e-4, atol=1e-5)


def test_landmarks_follow_the_seed_and_skip_rows_without_weight():
    def landmarks(seed):
        settings = {"landmarks": 20, "seed": seed, "sample_weight": np.arange(60) % 2}
        return jaxsvm.fit_nystroem(jaxsvm.fit_svc, RBF(), X, y, **settings).support

    assert (landmarks(0) % 2 == 1).all()
    assert landmarks(0).tolist() == landmarks(0).tolist() != landmarks(1).tolist()


@pytest.mark.parametrize(
    ("kernel", "settings", "message"),
    [
        (RBF(), {"landmarks": 0}, "landmarks must be from 1"),
        (RBF(), {"multiclass": "ovo"}, "only multiclass='ovr'"),
        (Precomputed(), {}, "needs rows"),
        (Sigmoid(1.0, -1.0), {}, "positive semidefinite"),
    ],
)
def test_refusals(kernel, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxsvm.fit_nystroem(jaxsvm.fit_svc, kernel, X, y, **settings)
