"""The interior-point method on a whole Gram matrix, which ill-conditioning does not slow."""

import math

from jaxsvm.backend.arrays import absolute, diagonal_of, row_sums
from jaxsvm.backend.engine import namespace
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver import small
from jaxsvm.solver.interior import method
from jaxsvm.solver.interior.kkt_system import Solve, by_gram, with_groups
from jaxsvm.solver.interior.method import Algebra, State
from jaxsvm.solver.problem import Problem, Progress, Start
from jaxsvm.solver.qp import QP
from jaxsvm.solver.result import Solution
from jaxsvm.solver.small import prepare as prepare
from jaxsvm.status import Status

_EXTRA_ACCURACY = 1e-3  # of the tolerance, which takes one more step


def init(problem: Problem, _: Start) -> State:
    """An interior-point method chooses its own start."""
    return method.init(_algebra(problem.data[0]), problem.qp)


def progress(problem: Problem, state: State) -> Progress:
    done = state.done | (state.iterations >= problem.goal.max_steps)
    return Progress(done, state.best.violation, state.work)


def advance(problem: Problem, state: State, budget: Scalar, _stage: int | None) -> State:
    goal, algebra = problem.goal, _algebra(problem.data[0])
    last = namespace(state.iterations).minimum(state.iterations + budget, goal.max_steps)
    return method.advance(
        algebra,
        problem.qp,
        state,
        lambda bias: _EXTRA_ACCURACY * goal.inner_tol * goal.unit(bias),
        last,
    )


def finish(problem: Problem, state: State) -> Solution:
    coef, failure = method.finish(state, problem.goal.tol)
    return small.judge(problem, coef, state.iterations, failure)


def solve_gram(K: Array, qp: QP, tol: Scalar) -> tuple[Array, Array, Array]:
    """Solve the QP for an explicit symmetric K, as one step of another algorithm.

    Returns the coefficients, the number of factorisations, and whether the QP is unbounded. The
    coefficients are always feasible; they may miss `tol` if K is indefinite or float64 too coarse.
    """
    algebra = _algebra(K)
    state = method.advance(algebra, qp, method.init(algebra, qp), lambda _: tol, math.inf)
    coef, failure = method.finish(state, tol)
    return coef, state.iterations, failure == Status.NOT_SEPARABLE.value


def _algebra(K: Array) -> Algebra:
    none, diagonal = namespace(K).zeros(0), diagonal_of(K)

    def factor(qp: QP, scaling: Array) -> Solve:
        return with_groups(qp, scaling, by_gram(K[:0], K, row_sums(scaling)), 0)

    return Algebra(
        diagonal=diagonal,
        light_diagonal=absolute(diagonal),
        base_weights=none,
        weights=lambda _: none,
        rounding=lambda _: none,
        scores=lambda c, _: matmul(K, c),
        factor=factor,
        correctors=2,
    )
