"""Cholesky factorisation in tiles, whose cost follows a size that is known only at run time.

A matrix is stored as `tiles[j, i]`, the block in row i and column j. Only the first `count` rows
and columns of tiles take part.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.backend.engine import cond, fori_loop
from jaxsvm.backend.linalg import cholesky_solve, matmul, solve_lower
from jaxsvm.backend.types import Array

# From 128 rows, or with several right-hand sides, OpenBLAS wakes threads that then spin for a tenth
# of a second.
TILE = 120


def factorise(tiles: jax.Array, count: Array, addend: Callable[[Array, Array], jax.Array]) -> Array:
    """The lower factor of the matrix whose block (i, j) is `tiles[j, i] + addend(i, j)`."""
    if len(tiles) == 1:  # which compiles sooner without the loops
        return lax.linalg.cholesky(tiles + addend(0 * count, 0 * count), symmetrize_input=False)
    identity = jnp.eye(tiles.shape[-1], dtype=tiles.dtype)

    def on_diagonal(block: jax.Array) -> tuple[Array, Array]:
        lower = lax.linalg.cholesky(block, symmetrize_input=False)
        return lower, lax.map(lambda unit: solve_lower(lower, unit), identity)

    def column(j: Array, tiles: Array) -> Array:
        def row(i: Array, carry: tuple[Array, tuple[Array, Array]]) -> tuple:
            tiles, pivot = carry
            block = fori_loop(
                0,
                j,
                lambda k, block: block - matmul(_at(tiles, k, i), _at(tiles, k, j).T),
                _at(tiles, j, i) + addend(i, j),
            )
            lower, inverse = pivot = cond(i == j, on_diagonal, lambda _: pivot, block)
            # An explicit inverse needs one step of refinement to be as stable as substitution.
            part = matmul(block, inverse)
            part += matmul(block - matmul(part, lower.T), inverse)
            part = jnp.where(i == j, lower, part)[None, None]
            return lax.dynamic_update_slice(tiles, part, (j, i, 0 * i, 0 * i)), pivot

        return fori_loop(j, count, row, (tiles, (identity, identity)))[0]

    return fori_loop(0 * count, count, column, tiles)


def solve(factor: Array, count: Array, right: Array) -> Array:
    """Solve with the result of `factorise`. `right` is 0 past the tiles that take part."""
    if len(factor) == 1:
        return cholesky_solve(factor[0, 0], right)
    index = jnp.arange(len(factor))[:, None]

    def forward(j: Array, x: Array) -> Array:
        own = solve_lower(_at(factor, j, j), _at(x, j))
        below = jnp.where((j < index) & (index < count), matmul(_at(factor, j), own), 0)
        return jnp.where(index == j, own, x - below)

    def backward(turn: Array, x: Array) -> Array:
        j = count - 1 - turn
        known = jnp.where(index > j, x, 0).ravel()
        own = _at(x, j) - matmul(known, _at(factor, j).reshape(len(known), -1))
        own = solve_lower(_at(factor, j, j), own, transposed=True)
        return jnp.where(index == j, own, x)

    x = fori_loop(0 * count, count, forward, right.reshape(len(factor), -1))
    return fori_loop(0 * count, count, backward, x).ravel()


def _at(array: Array, *index: Array) -> Array:
    """`array[index]` as one slice, without the arithmetic for negative indices."""
    rest = array.shape[len(index) :]
    starts = (*index, *[jnp.zeros_like(index[0])] * len(rest))
    sizes = (*[1] * len(index), *rest)
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False).reshape(rest)
