"""The interior-point method on an explicit K, judged by optimality conditions computed here."""

import jax
import numpy as np
import pytest

from jaxsvm.solver.interior.gram import solve_gram
from jaxsvm.solver.interior.method import MAX_ITERATIONS
from jaxsvm.solver.qp import QP

ROWS = 120
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4))
Y = np.sign(X[:, 0] + 0.7 * RNG.normal(size=ROWS))
LINEAR = X @ X.T
RBF = np.exp(-0.5 * ((X[:, None] - X[None]) ** 2).sum(2))
TWICE = np.arange(ROWS) // 2
KERNELS = {
    "rbf": RBF,
    "linear": LINEAR,
    "duplicates": RBF[TWICE][:, TWICE],
    "ones": np.ones_like(RBF),
    "zeros": np.zeros_like(RBF),
}
compiled = jax.jit(solve_gram)


def solve(K, qp, tol):
    with jax.enable_x64(True):
        return jax.device_get(compiled(K, qp, tol))


def classification(C, y=Y):
    lower, upper = np.where(y > 0, 0.0, -C), np.where(y > 0, C, 0.0)
    return QP(y[None], lower[None], upper[None], np.zeros((1, ROWS), int), np.zeros(1))


def one_class(nu):
    qp = classification(0.1, np.ones(ROWS))
    return qp._replace(linear_term=0 * qp.linear_term, total=np.array([nu * 0.1 * ROWS]))


def violation(K, qp, coef):
    """The KKT violation of a point, after checking that it is feasible."""
    assert ((qp.lower <= coef) & (coef <= qp.upper)).all()
    neg_gradient, worst = qp.linear_term - (K @ coef.sum(0))[None], -np.inf
    for group, total in enumerate(qp.total):
        members = qp.group == group
        assert abs(coef[members].sum() - total) <= 1e-14 * np.abs(coef).sum()
        least = neg_gradient[members & (coef < qp.upper)].max(initial=-np.inf)
        worst = max(worst, least - neg_gradient[members & (coef > qp.lower)].min(initial=np.inf))
    return worst


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("C", "tol"), [(1e-8, 1e-12), (1.0, 1e-9), (1e4, 1e-7), (1e8, 1e-3)])
def test_any_C_and_singular_kernels(kernel, C, tol):
    coef, iterations, unbounded = solve(KERNELS[kernel], classification(C), tol)
    assert violation(KERNELS[kernel], classification(C), coef) <= tol
    assert iterations <= 30
    assert not unbounded


def test_only_the_free_variables_are_off_their_bounds():
    coef = solve(LINEAR, classification(1.0), 1e-3)[0]
    assert ((coef != 0) & (np.abs(coef) != 1)).sum() <= X.shape[1] + 1


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_hard_margin_at_any_scale(scale):
    qp = classification(np.inf)
    coef, _, unbounded = solve(scale * RBF, qp, 1e-8)
    assert violation(scale * RBF, qp, coef) <= 1e-8
    assert not unbounded


@pytest.mark.parametrize("kernel", ["linear", "duplicates", "ones", "zeros"])
def test_inseparable_hard_margin_is_reported_promptly(kernel):
    coef, iterations, unbounded = solve(KERNELS[kernel], classification(np.inf), 1e-3)
    assert unbounded
    assert iterations <= 30
    assert np.isfinite(coef).all()


@pytest.mark.parametrize("C", [10.0, np.inf])
def test_working_set_with_fixed_variables_and_a_total(C):
    qp = classification(C)
    fixed = np.arange(ROWS) % 5 == 0
    qp = qp._replace(
        linear_term=3 * qp.linear_term + X[None, :, 1],
        lower=np.where(fixed, 0.3, qp.lower),
        upper=np.where(fixed, 0.3, qp.upper),
        total=np.array([-17.0]),
    )
    assert violation(RBF, qp, solve(RBF, qp, 1e-8)[0]) <= 1e-8


@pytest.mark.parametrize("nu", [0.0, 1e-6, 0.3, 1.0])
def test_one_class_with_and_without_an_interior(nu):
    assert violation(RBF, one_class(nu), solve(RBF, one_class(nu), 1e-10)[0]) <= 1e-10


def test_nothing_takes_part():
    coef, iterations, unbounded = solve(RBF, classification(0.0), 1e-3)
    assert (np.abs(coef).max(), iterations, unbounded) == (0, 0, False)


def test_indefinite_kernel_ends_at_a_feasible_point():
    K, qp = np.tanh(LINEAR), classification(100.0)
    coef, iterations, _ = solve(K, qp, 1e-3)
    assert np.isfinite(violation(K, qp, coef))
    assert iterations < MAX_ITERATIONS


def test_unreachable_tolerance_ends_with_the_best_point():
    coef, iterations, _ = solve(RBF, classification(1.0), 0.0)
    assert violation(RBF, classification(1.0), coef) <= 1e-12
    assert iterations <= 40


def test_two_sides_and_two_groups_under_vmap():
    side = np.arange(2)[:, None] * np.ones(ROWS, int)
    linear_term = np.sin(X[:, 0]) * np.ones((2, 1))
    problems = [
        QP(linear_term, -5.0 * side, 5.0 - 5 * side, side, np.array(total) * ROWS)
        for total in ([1.0, -1.0], [0.01, -0.01], [5.0, -1.0])  # the last pins one group
    ]
    with jax.enable_x64(True):
        batch = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
        coefs = jax.device_get(jax.vmap(compiled, (None, 0, None))(RBF, batch, 1e-8)[0])
    for qp, coef in zip(problems, coefs, strict=True):
        assert violation(RBF, qp, coef) <= 1e-8
