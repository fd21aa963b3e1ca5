"""A fit under `jit` and `vmap` is the concrete fit, and fails in its status and as NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import Status, decision_function, fit_nu_svr, fit_svc, predict
from jaxsvm.kernels import RBF, Sigmoid
from jaxsvm.testing import check_kkt
from tests.problems import SMALL, clouds, data_for

X, Y = clouds()
ONES = np.ones(SMALL)


@jax.jit
def run(X, y, C, gamma, weight, max_iter):
    """The model, its predictions, and the derivatives of its intercept by C and by gamma."""

    def intercept(C, gamma):
        model = fit_svc(RBF(gamma), X, y, C, weight, max_iter=max_iter)
        return model.intercept, model

    (by_C, by_gamma), model = jax.grad(intercept, (0, 1), has_aux=True)(C, gamma)
    return model, predict(model, X), by_C, by_gamma


def call(**changes):
    given = {"X": X, "y": Y, "C": 1.0, "gamma": 0.5, "weight": ONES, "max_iter": 1e6}
    return run(**{**given, **changes})


@pytest.mark.parametrize("y", [Y, (Y + 1) / 2], ids=["signs", "bits"])
def test_a_traced_fit_keeps_every_row_and_equals_the_concrete_fit(y):
    (model, labels, *_), concrete = call(y=y), fit_svc(RBF(0.5), X, y)
    assert model.support_vectors.shape == X.shape and model.info.converged
    assert_allclose(decision_function(model, X), decision_function(concrete, X), atol=1e-5)
    assert_array_equal(labels, predict(concrete, X))
    assert_array_equal(predict(model, X), labels)
    check_kkt(model, X, y)


def test_new_values_do_not_compile_again(compilations):
    call(), predict(fit_svc(RBF(0.5), X, Y), X)
    compilations.clear()
    other, labels = clouds(seed=1)
    call(X=other, y=-labels, C=3.0, gamma=0.1)
    predict(fit_svc(RBF(2), other[:50], labels[:50] > 0, C=np.float32(7), tol=1e-4), other)
    assert compilations == []


def test_vmap_equals_a_loop():
    rng = np.random.default_rng(0)
    batch = {
        "X": np.stack([clouds(seed=seed)[0] for seed in range(4)]),
        "y": np.stack([Y, -Y, Y**2, rng.permutation(Y)]),  # the third member is invalid
        "C": np.array([0.1, 10, 1, np.inf]),
        "gamma": np.array([0.1, 0.5, 1, 2]),
        "weight": rng.integers(0, 3, (4, SMALL)) * 1.0,
        "max_iter": np.full(4, 1e6),
    }
    together = jax.vmap(run)(**batch)
    assert_array_equal(together[0].info.converged, [True, True, False, True])
    for member in range(4):
        model, *rest = call(
            **{
                key: values[member].tolist() if values.ndim == 1 else values[member]
                for key, values in batch.items()
            }
        )
        alone = model.dual_coef, model.intercept, *rest
        batched = together[0].dual_coef, together[0].intercept, *together[1:]
        for one, many in zip(alone, batched, strict=True):
            assert_allclose(np.asarray(many)[member], one, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="batch of models"):
        decision_function(together[0], X)


def test_grad_of_a_vmap_over_C_alone_under_strict_promotion():
    Cs = np.array([0.5, 4.0])

    def total(Cs):
        return jax.vmap(lambda C: fit_svc(RBF(0.5), X, Y, C).intercept)(Cs).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        slopes = jax.jit(jax.grad(total))(Cs)
    assert_allclose(slopes, [call(C=C)[2] for C in Cs.tolist()], rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"max_iter": 3.0}, Status.ITERATION_LIMIT),
        ({"X": 0 * X, "C": np.inf}, Status.NOT_SEPARABLE),
        ({"X": np.where(X > 2, np.nan, X)}, Status.INVALID_INPUT),
        ({"y": Y**2}, Status.INVALID_INPUT),
        ({"y": np.arange(SMALL) % 3.0}, Status.INVALID_INPUT),
        ({"C": 0.0}, Status.INVALID_INPUT),
        ({"gamma": -1.0}, Status.INVALID_INPUT),
        ({"weight": Y}, Status.INVALID_INPUT),
        ({"gamma": 1e-4, "C": 1e7}, Status.NEEDS_FLOAT64),
    ],
)
def test_a_failure_is_never_a_plausible_number(changes, status):
    model, labels, by_C, by_gamma = call(**changes)
    assert model.info.status == status and not model.info.converged
    assert jnp.isnan(labels).all() and jnp.isnan(by_gamma) and jnp.isnan(model.intercept)
    assert jnp.isnan(by_C) or changes["C"] == np.inf  # nothing depends on an infinite C
    with pytest.raises(ValueError, match="not finite") as caught:
        predict(model, X)
    assert status.message in str(caught.value)


def test_a_time_limit_cannot_be_traced():
    with pytest.raises(ValueError, match="time_limit"):
        jax.jit(lambda C: fit_svc(RBF(0.5), X, Y, C, time_limit=1))(1.0)


def test_a_total_that_float32_rounds_leaves_no_sliver_of_a_coefficient():
    """nu × rows is whole but for rounding, and so flat a kernel leaves no vector free."""
    rows, targets = (np.float32(part) for part in data_for("nu_svr"))
    fitter = jax.jit(lambda nu: fit_nu_svr(Sigmoid(1e-3), rows, targets, 0.7, nu))
    for nu in (0.1, 0.2, 0.3):
        assert fitter(nu).info.converged
        check_kkt(fitter(nu), rows, targets, C=0.7, nu=nu)
