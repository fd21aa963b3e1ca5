"""Ways to solve the Newton system of an interior-point step, for K = HHᵀ + L.

The unknowns are the changes in the coefficients, the weights w and each group's offset:

    Hw + Lc + coef / scaling + offset = right,   w = Hᵀc + mismatch,   group sums of coef = sums,

where c = coef.sum(0), and coef is 0 wherever the scaling is. Every solver here finds w first and c
from it. The other order would lose w in the rounding error of Hᵀc.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import sparse
from jaxsvm.arrays import diagonal_of, row_sums
from jaxsvm.solver.columns import Columns, DenseColumns, fold_tiles
from jaxsvm.solver.qp import QP, masked_sums

# (right, mismatch, sums) to (coef, w, offset). It may be inexact, and is NaN if it breaks down.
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
    """For L = 0. Each group of `members` joins H as a column, and its offset joins w.

    `norms` bounds the squared lengths of H's rows. Unless `safeguarded`, it breaks down where only
    a QR factorisation would do.
    """
    (rows, width), indicators = H.shape, members.astype(float)
    normal = H.normal_matrix(row_sums(scaling), (row_sums(scaling) * norms).sum())
    penalty = jnp.ones(width)
    if len(members):
        cross = jnp.stack([H.rmatvec(row_sums(own * scaling)) for own in indicators])
        totals = masked_sums(members, scaling)[0]
        normal = jnp.block([[normal, cross.T], [cross, jnp.diag(totals)]])
        penalty = jnp.concatenate([penalty, totals == 0])  # a group in which nothing can move
    diagonal = diagonal_of(normal) + penalty
    lower = _cholesky(normal, penalty + _NORMAL_ROUNDING * diagonal)

    def add_rows(lower: Array, tile: Array, start: Array, unseen: Array) -> Array:
        def cut(values: Array) -> Array:
            return lax.dynamic_slice_in_dim(values, start, len(unseen), values.ndim - 1)

        roots, own = jnp.sqrt(jnp.where(unseen[None], cut(scaling), 0)), cut(indicators)
        sides = [jnp.vstack([tile, own[:, k]]) * root[None] for k, root in enumerate(roots)]
        return _triangle(jnp.hstack([lower, *sides]))

    def by_qr(lower: Array) -> Array:
        return fold_tiles(H, add_rows, jnp.diag(penalty)) if safeguarded else lower * jnp.nan

    if isinstance(H, DenseColumns) or rows * width**2 <= _LARGEST_SPARSE_QR:
        # Large columns that are collinear on the free rows leave this factor no digits. A QR
        # factorisation is slower, but does not square the condition number.
        accurate = _NORMAL_ROUNDING * _condition(lower, diagonal) < _LARGEST_ERROR
        lower = lax.cond(accurate, lambda lower: lower, by_qr, lower)

    def solve(right: Array, mismatch: Array, sums: Array) -> tuple[Array, Array, Array]:
        scaled = scaling * right
        total = H.rmatvec(row_sums(scaled)) + mismatch
        if len(members):
            total = jnp.concatenate([total, masked_sums(members, scaled)[0] - sums])
        w, offset = jnp.split(jax.scipy.linalg.cho_solve((lower, True), total), [width])
        shift = sum(value * own for value, own in zip(offset, indicators, strict=True))
        return scaling * (right - (H.matvec(w)[None] + shift)), w, offset

    return solve


def by_gram(H_transposed: Array, L: Array, scaling: Array) -> RowSolve:
    """For an explicit L, and an H of few columns or none."""
    root = jnp.sqrt(scaling)
    lower = _cholesky(root[:, None] * L * root[None, :], jnp.ones(len(L)))
    if not len(H_transposed):
        return lambda right, mismatch: (
            root * jax.scipy.linalg.cho_solve((lower, True), root * right),
            mismatch,
        )

    def substitute(right: Array, trans: int = 0) -> Array:
        return jax.scipy.linalg.solve_triangular(lower, right, trans, lower=True)

    whitened = substitute((H_transposed * root[None]).T)
    normal_root = _triangle(jnp.hstack([jnp.eye(len(H_transposed)), whitened.T]))

    def solve(right: Array, mismatch: Array) -> tuple[Array, Array]:
        right = substitute(root * right)
        total = sparse.rmatvec(whitened, right) + mismatch
        w = jax.scipy.linalg.cho_solve((normal_root, True), total)
        return root * substitute(right - sparse.matvec(whitened, w), 1), w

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
    stiffness = jnp.where(scaling > 0, 1 / scaling, 0)
    damped = scaling / (1 + scaling * light_diagonal)
    no_groups = jnp.zeros((0, 1, len(scaling)), bool)
    precondition = by_normal_equations(H, norms, damped[None], no_groups, safeguarded)

    def iterate(carry: tuple) -> tuple:
        count, c, w, residual, mismatch, direction, w_direction, last_size, first_size = carry
        (scaled,), change, _ = precondition(residual[None], mismatch, jnp.zeros(0))
        residual, mismatch = (stiffness + light_diagonal) * scaled, mismatch - change
        size = (residual * scaled).sum() + (mismatch * mismatch).sum()
        direction = scaled + size / last_size * direction
        w_direction = size / last_size * w_direction - mismatch  # Hᵀ direction
        image = light_product(direction) + stiffness * direction
        curvature = (direction * image).sum() + (w_direction * w_direction).sum()
        length = jnp.where(size == 0, 0, size / curvature)
        return (
            count + 1,
            c + length * direction,
            w + change,
            residual - length * image,
            mismatch + length * w_direction,
            direction,
            w_direction,
            size,
            jnp.where(count == 0, size, first_size),
        )

    def unfinished(carry: tuple) -> Array:
        count, *_, size, first_size = carry
        return (size > _CG_REDUCTION**2 * first_size) & (count < _CG_STEPS)

    def solve(right: Array, mismatch: Array) -> tuple[Array, Array]:
        c, w = jnp.zeros_like(right), jnp.zeros_like(mismatch)
        return lax.while_loop(unfinished, iterate, (0, c, w, right, mismatch, c, w, 1.0, 0.0))[1:3]

    return solve


def with_groups(qp: QP, scaling: Array, solve_rows: RowSolve, width: int) -> Solve:
    """Extend a solver for `row_sums(scaling)` to both sides of each row, and to the group sums."""
    row_scaling = row_sums(scaling)
    share = scaling / jnp.where(row_scaling > 0, row_scaling, 1)

    def solve_sides(right: Array, mismatch: Array) -> tuple[Array, Array]:
        c, w = solve_rows(row_sums(share * right), mismatch)
        coef = share * c[None]
        if len(scaling) == 2:  # the two sides of a row can also move against each other
            coef += scaling * share[::-1] * (right - right[::-1])
        return coef, w

    responses, w_responses = lax.map(
        lambda members: solve_sides(members, jnp.zeros(width)), qp.members.astype(scaling.dtype)
    )
    schur = jnp.stack(masked_sums(qp.members, *responses), axis=1)
    schur += jnp.diag(jnp.diagonal(schur) == 0)  # a group in which nothing can move

    def solve(right: Array, mismatch: Array, sums: Array) -> tuple[Array, Array, Array]:
        coef, w = solve_sides(right, mismatch)
        excess = masked_sums(qp.members, coef)[0] - sums
        offset = excess / schur[0] if len(sums) == 1 else jnp.linalg.solve(schur, excess)
        coef -= row_sums(offset[:, None, None] * responses)
        return coef, w - row_sums(offset[:, None] * w_responses), offset

    return solve


def _cholesky(matrix: Array, added_diagonal: Array) -> Array:
    # The transpose spares a copy, because LAPACK stores by column.
    return lax.linalg.cholesky((matrix + jnp.diag(added_diagonal)).T, symmetrize_input=False)


def _condition(lower: Array, diagonal: Array) -> Array:
    """About the condition number of lower lowerᵀ with its `diagonal` scaled to 1, by probing."""
    probes = np.random.default_rng(0).normal(size=(len(lower), _PROBES))
    images = jax.scipy.linalg.solve_triangular(
        lower, jnp.sqrt(diagonal)[:, None] * probes, lower=True
    )
    return (images * images).sum() / _PROBES


def _triangle(wide: Array) -> Array:
    """A lower triangle T with TTᵀ = wide wideᵀ, by Householder reflections."""
    return jnp.tril(jnp.linalg.qr(wide.T, mode="raw")[0][:, : len(wide)])
