"""Ways to solve the Newton system of an interior-point step, for K = HHᵀ + L.

The unknowns are the changes in the coefficients, the weights w and each group's bias:

    Hw + Lc + coef / scaling + bias = right,   w = Hᵀc + mismatch,   group sums of coef = sums,

where c = coef.sum(0), and coef is 0 wherever the scaling is. Every solver here finds w first and c
from it. The other order would lose w in the rounding error of Hᵀc.
"""

from collections.abc import Callable

import numpy as np

from jaxsvm import sparse
from jaxsvm.backend.arrays import diagonal_of, row_sums, slice_at
from jaxsvm.backend.engine import (
    cond,
    map_members,
    namespace,
    while_loop,
)
from jaxsvm.backend.linalg import cholesky, cholesky_solve, inverse, matmul, solve_lower
from jaxsvm.backend.types import Array
from jaxsvm.solver.interior.columns import Columns, DenseColumns, fold_tiles
from jaxsvm.solver.qp import QP, masked_sums

# (right, mismatch, sums) to (coef, w, bias). It may be inexact, and is NaN if it breaks down.
Solve = Callable[[Array, Array, Array], tuple[Array, Array, Array]]
# The same with one variable for each row and no groups: (right, mismatch) to (c, w).
RowSolve = Callable[[Array, Array], tuple[Array, Array]]

# The rounding error of a normal matrix, relative to its diagonal. Adding it keeps pivots positive.
_NORMAL_ROUNDING = 16 * 2.0**-52
_LARGEST_ERROR = 1e-2  # of a solve, relative: the next solve corrects this much
_LARGEST_SPARSE_QR = 2**36  # rows × width²: QR makes the rows dense, and this much takes seconds
_PROBES = 4  # they fall short by a factor of 100 once in 5,000 times
_CG_REDUCTION, _CG_STEPS = 1e-2, 1000  # the next interior-point step corrects what is left


def by_normal_equations(
    H: Columns, norms: Array, scaling: Array, members: Array, safeguarded: bool
) -> Solve:
    """For L = 0. Each group of `members` joins H as a column, and its bias joins w.

    `norms` bounds the squared lengths of H's rows. Unless `safeguarded`, it breaks down where only
    a QR factorisation would do.
    """
    xp = namespace(scaling)
    (rows, width), indicators = H.shape, members.astype(float)
    normal = H.normal_matrix(row_sums(scaling), (row_sums(scaling) * norms).sum())
    penalty = xp.ones(width)
    if len(members):
        cross = xp.stack([H.rmatvec(row_sums(own * scaling)) for own in indicators])
        totals = masked_sums(members, scaling)[0]
        normal = xp.vstack([xp.hstack([normal, cross.T]), xp.hstack([cross, xp.diag(totals)])])
        penalty = xp.concatenate([penalty, totals == 0])  # a group in which nothing can move
    diagonal = diagonal_of(normal) + penalty
    lower = _cholesky(normal, penalty + _NORMAL_ROUNDING * diagonal)

    def add_rows(lower: Array, tile: Array, start: Array, unseen: Array) -> Array:
        def cut(values: Array) -> Array:
            return slice_at(values, start, len(unseen), values.ndim - 1)

        roots, own = xp.sqrt(xp.where(unseen[None], cut(scaling), 0)), cut(indicators)
        sides = [xp.vstack([tile, own[:, k]]) * root[None] for k, root in enumerate(roots)]
        return _triangle(xp.hstack([lower, *sides]))

    def by_qr(lower: Array) -> Array:
        return fold_tiles(H, add_rows, xp.diag(penalty)) if safeguarded else lower * np.nan

    if isinstance(H, DenseColumns) or rows * width**2 <= _LARGEST_SPARSE_QR:
        # Large columns that are collinear on the free rows leave this factor no digits. A QR
        # factorisation is slower, but does not square the condition number.
        accurate = _NORMAL_ROUNDING * _condition(lower, diagonal) < _LARGEST_ERROR
        lower = cond(accurate, lambda lower: lower, by_qr, lower)

    def solve(right: Array, mismatch: Array, sums: Array) -> tuple[Array, Array, Array]:
        scaled = scaling * right
        total = H.rmatvec(row_sums(scaled)) + mismatch
        if len(members):
            total = xp.concatenate([total, masked_sums(members, scaled)[0] - sums])
        solved = cholesky_solve(lower, total)
        w, bias = solved[:width], solved[width:]
        shift = sum(value * own for value, own in zip(bias, indicators, strict=True))
        return scaling * (right - (H.matvec(w)[None] + shift)), w, bias

    return solve


def by_gram(H_transposed: Array, L: Array, scaling: Array) -> RowSolve:
    """For an explicit L, and an H of few columns or none."""
    xp = namespace(scaling)
    root = xp.sqrt(scaling)
    lower = _cholesky(root[:, None] * L * root[None, :], xp.ones(len(L)))
    if not len(H_transposed):
        return lambda right, mismatch: (
            root * cholesky_solve(lower, root * right),
            mismatch,
        )

    whitened = solve_lower(lower, (H_transposed * root[None]).T)
    normal_root = _triangle(xp.hstack([xp.eye(len(H_transposed)), whitened.T]))

    def solve(right: Array, mismatch: Array) -> tuple[Array, Array]:
        right = solve_lower(lower, root * right)
        total = sparse.rmatvec(whitened, right) + mismatch
        w = cholesky_solve(normal_root, total)
        return root * solve_lower(lower, right - sparse.matvec(whitened, w), transposed=True), w

    return solve


def by_conjugate_gradients(
    H: Columns,
    norms: Array,
    light_product: Callable[[Array], Array],
    light_diagonal: Array,
    scaling: Array,
    safeguarded: bool,
) -> RowSolve:
    """For an L known by its products. The preconditioner is the system with L's diagonal for L.

    As in Gould, Hribar and Nocedal (2001), w takes up its part of the residual at every step, so
    that H never multiplies a search direction.
    """
    xp = namespace(scaling)
    stiffness = xp.where(scaling > 0, 1 / scaling, 0)
    damped = scaling / (1 + scaling * light_diagonal)
    no_groups = xp.zeros((0, 1, len(scaling)), bool)
    precondition = by_normal_equations(H, norms, damped[None], no_groups, safeguarded)

    def iterate(carry: tuple) -> tuple:
        count, c, w, residual, mismatch, direction, w_direction, last_size, first_size = carry
        (scaled,), change, _ = precondition(residual[None], mismatch, xp.zeros(0))
        residual, mismatch = (stiffness + light_diagonal) * scaled, mismatch - change
        size = (residual * scaled).sum() + (mismatch * mismatch).sum()
        direction = scaled + size / last_size * direction
        w_direction = size / last_size * w_direction - mismatch  # Hᵀ direction
        image = light_product(direction) + stiffness * direction
        curvature = (direction * image).sum() + (w_direction * w_direction).sum()
        length = xp.where(size == 0, 0, size / curvature)
        return (
            count + 1,
            c + length * direction,
            w + change,
            residual - length * image,
            mismatch + length * w_direction,
            direction,
            w_direction,
            size,
            xp.where(count == 0, size, first_size),
        )

    def unfinished(carry: tuple) -> Array:
        count, *_, size, first_size = carry
        return (size > _CG_REDUCTION**2 * first_size) & (count < _CG_STEPS)

    def solve(right: Array, mismatch: Array) -> tuple[Array, Array]:
        c, w = xp.zeros_like(right), xp.zeros_like(mismatch)
        return while_loop(unfinished, iterate, (0, c, w, right, mismatch, c, w, 1.0, 0.0))[1:3]

    return solve


def with_groups(qp: QP, scaling: Array, solve_rows: RowSolve, width: int) -> Solve:
    """Extend a solver for `row_sums(scaling)` to both sides of each row, and to the group sums."""
    xp = namespace(scaling)
    row_scaling = row_sums(scaling)
    share = scaling / xp.where(row_scaling > 0, row_scaling, 1)

    def solve_sides(right: Array, mismatch: Array) -> tuple[Array, Array]:
        c, w = solve_rows(row_sums(share * right), mismatch)
        coef = share * c[None]
        if len(scaling) == 2:  # the two sides of a row can also move against each other
            coef += scaling * share[::-1] * (right - right[::-1])
        return coef, w

    responses, w_responses = map_members(
        lambda members: solve_sides(members, xp.zeros(width)), qp.members.astype(scaling.dtype)
    )
    schur = xp.stack(masked_sums(qp.members, *responses), axis=1)
    schur += xp.diag(xp.diagonal(schur) == 0)  # a group in which nothing can move

    def solve(right: Array, mismatch: Array, sums: Array) -> tuple[Array, Array, Array]:
        coef, w = solve_sides(right, mismatch)
        excess = masked_sums(qp.members, coef)[0] - sums
        bias = excess / schur[0] if len(sums) == 1 else matmul(inverse(schur), excess)
        coef -= row_sums(bias[:, None, None] * responses)
        return coef, w - row_sums(bias[:, None] * w_responses), bias

    return solve


def _cholesky(matrix: Array, added_diagonal: Array) -> Array:
    return cholesky(matrix + namespace(matrix).diag(added_diagonal))


def _condition(lower: Array, diagonal: Array) -> Array:
    """About the condition number of lower lowerᵀ with its `diagonal` scaled to 1, by probing."""
    xp = namespace(lower)
    probes = np.random.default_rng(0).normal(size=(len(lower), _PROBES))
    images = solve_lower(lower, xp.sqrt(diagonal)[:, None] * probes)
    return (images * images).sum() / _PROBES


def _triangle(wide: Array) -> Array:
    """A lower triangle T with TTᵀ = wide wideᵀ, by Householder reflections."""
    xp = namespace(wide)
    return xp.tril(xp.linalg.qr(wide.T, mode="raw")[0][:, : len(wide)])
