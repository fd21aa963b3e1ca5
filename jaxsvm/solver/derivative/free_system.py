"""The linear system of the free variables, which is solved in float64.

    K_FF change + shift[group] = right,    the sum of change over each group = sums

Centring each group's rows removes the constraints. The centred block is singular when rows repeat
or outnumber the kernel's dimension, so the solution is the one of least norm.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.backend.arrays import marked_first, take
from jaxsvm.backend.engine import fori_loop, while_loop
from jaxsvm.backend.linalg import matmul
from jaxsvm.backend.precision import in_float64
from jaxsvm.backend.types import Array
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.tiles import kernel_product, tile_shape, tolerance_for, whole_gram
from jaxsvm.solver.derivative import cholesky
from jaxsvm.sparse import Rows, SparseRows

# Each size of block is compiled. The tiled factorisation skips the unused part, so it needs fewer.
_SVD_SIZES, _CHOLESKY_SIZES = (128, 384, 1280, 4096), (1200, 4096)
# Beyond this rank an SVD takes longer than the fit.
_SVD_RANK = 1024
# The tolerance is float32's. A system that needs more steps is reported as NaN.
_CG_STEPS, _CG_TOLERANCE = 5000, 1e-7


class _Groups(NamedTuple):
    """For each group, a row that marks its free variables, and a row that averages over them."""

    members: Array
    mean: Array

    @property
    def used(self) -> Array:
        return self.members.sum(0)

    def centre(self, rows: Array) -> Array:
        return (rows.T * self.used).T - matmul(self.members.T, matmul(self.mean, rows))


# From the rows of a block and how many are used: mean @ K, and the inverse of the centred block.
_Factored = tuple[Array, Callable[[Array], Array]]
_Method = Callable[[Kernel, Rows, _Groups, Array], _Factored]
_Block = tuple[int, _Method]


def solve(
    kernel: Kernel, X: Rows, group: Array, free: Array, right: tuple[Array, Array], memory: float
) -> tuple[Array, Array]:
    """(change, shift). Where there is no unknown, the right-hand side passes through."""
    function = functools.partial(_solve, blocks=_blocks(kernel, X, free.size, memory))
    # Right-hand sides alone share one factorisation.
    return in_float64(function, lambda batched: 1 if any(batched[:-1]) else sys.maxsize)(
        kernel, X, group, free, right
    )


def solve_quickly(
    kernel: Kernel, X: Rows, group: Array, free: Array, right: tuple[Array, Array], memory: float
) -> Array:
    """The change alone, if at most `quick_size` variables are free. It needs x64 to be on."""
    blocks: list[_Block] = [(min(quick_size(memory), free.size), _by_cholesky)]
    return _solve(kernel, X, group, free, right, blocks)[0]


def quick_size(memory: float) -> int:
    return min(_CHOLESKY_SIZES[0], _largest_size(memory))


def _largest_size(memory: float) -> int:
    """The largest block of which four copies fit the budget, or a mebibyte."""
    return math.isqrt(int(min(max(memory, 2**20), 2**40)) // 32)


def _solve(
    kernel: Kernel,
    X: Rows,
    group: Array,
    free: Array,
    right: tuple[Array, Array],
    blocks: list[_Block],
) -> tuple[Array, Array]:
    order, count = marked_first(free.ravel())
    values, sums = right[0].ravel().astype(float), right[1].astype(float)
    used = jnp.arange(free.size) < count
    members = used[None] & (take(group.ravel(), order)[None] == jnp.arange(len(sums))[:, None])
    sizes = members.sum(1)
    groups = _Groups(members.astype(float), members / jnp.maximum(sizes, 1)[:, None])
    given = jnp.where(used, take(values, order), 0)

    def on_first(size: int, method: _Method) -> tuple[Array, Array]:
        own = _Groups(groups.members[:, :size], groups.mean[:, :size])
        rows = take(X, jnp.where(used, order % len(X), order[0] % len(X))[:size])
        mean_rows, inverse = method(kernel, rows.astype(float), own, count)
        change = inverse(own.centre(given[:size] - matmul(sums, mean_rows)))
        change = own.centre(change) + matmul(sums, own.mean)
        return jnp.pad(change, (0, free.size - size)), matmul(mean_rows, change)

    branches = [functools.partial(on_first, *block) for block in blocks]
    index = sum((count > size).astype(int) for size, _ in blocks[:-1])
    change, mean_scores = lax.switch(index, branches)
    change = cast(jax.Array, values).at[order].set(change, unique_indices=True)
    change = jnp.where(free, change.reshape(free.shape), right[0])
    shift = jnp.where(sizes > 0, matmul(groups.mean, given) - mean_scores, sums)
    return change.astype(right[0].dtype), shift.astype(right[1].dtype)


def _blocks(kernel: Kernel, X: Rows, variables: int, memory: float) -> list[_Block]:
    """Sizes of block, the last of which holds every variable, and the method for each."""
    limit = _largest_size(memory)
    if is_linear(kernel) and not isinstance(X, SparseRows) and min(X.shape) <= _SVD_RANK:
        sizes = [size for size in _SVD_SIZES if size < min(variables, limit)]
        return [(size, _by_svd) for size in (*sizes, variables)]
    sizes = sorted({min(size, limit, variables) for size in _CHOLESKY_SIZES})
    blocks: list[_Block] = [(size, _by_cholesky) for size in sizes]
    return blocks if sizes[-1] == variables else [*blocks, (variables, _by_conjugate_residuals)]


def _by_cholesky(kernel: Kernel, X: Rows, groups: _Groups, count: Array) -> _Factored:
    n_tiles = -(-len(X) // cholesky.TILE)
    tile = -(-len(X) // n_tiles)
    size, used_tiles = n_tiles * tile, -(-count // tile)
    members, mean = (jnp.pad(part, ((0, 0), (0, size - len(X)))) for part in groups)
    used, padded = members.sum(0), take(X, jnp.arange(size))

    def part(array: Array, j: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, j * tile, tile, -1, allow_negative_indices=False)

    def add_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        block = whole_gram(kernel, padded, take(padded, j * tile + jnp.arange(tile)))
        block *= used[:, None] * part(used, j)[None]
        diagonal = jnp.diagonal(lax.dynamic_slice_in_dim(block, j * tile, tile))
        columns = jnp.vstack([matmul(mean, block), diagonal[None]])
        return (
            lax.dynamic_update_index_in_dim(carry[0], block.reshape(n_tiles, tile, tile), j, 0),
            lax.dynamic_update_slice_in_dim(carry[1], columns, j * tile, 1),
        )

    # XLA would fill a constant at the very start, and could not then reuse the solver's memory.
    zero = 0.0 * count.astype(float)
    empty = jnp.full((n_tiles, n_tiles, tile, tile), zero), jnp.zeros((len(mean) + 1, size))
    tiles, columns = fori_loop(0 * count, used_tiles, add_column, empty)
    mean_rows, diagonal = columns[:-1], columns[-1]
    # The centred block is K - members.T @ half - half.T @ members.
    half = mean_rows - matmul(matmul(mean_rows, mean.T), members) / 2
    trace, largest = (diagonal - 2 * (members * half).sum(0)).sum(), jnp.abs(diagonal).max()
    ridge = jnp.maximum(1e-11 * jnp.abs(trace) / jnp.maximum(count, 1), 1e-15 * count * largest)
    ridge += 1e-200
    # Centring leaves each group's sum with no curvature, which its rounding could make negative.
    half -= largest * mean / 2
    left, right = jnp.vstack([members, half]), jnp.vstack([half, members])

    def addend(i: Array, j: Array) -> jax.Array:
        centring = (part(left, i)[:, :, None] * part(right, j)[:, None]).sum(0)
        return jnp.where(i == j, ridge, 0) * jnp.eye(tile) - centring

    factor = cholesky.factorise(jnp.asarray(tiles), used_tiles, addend)

    def inverse(right: Array) -> Array:
        # The ridge alone would magnify the null space. Filter that out, before and after.
        def apply(turn: Array, vector: Array) -> Array:
            solved = cholesky.solve(factor, used_tiles, vector)
            return jnp.where(turn == 2, solved, vector - ridge * solved)

        return fori_loop(0, 4, apply, jnp.pad(right, (0, size - len(X))))[: len(X)]

    return mean_rows[:, : len(X)], inverse


def _by_svd(_: Kernel, X: Rows, groups: _Groups, count: Array) -> _Factored:
    """For the linear kernel. It avoids forming K, whose condition number is that of X squared."""
    assert not isinstance(X, SparseRows)
    basis, singular = jnp.linalg.svd(groups.centre(X), full_matrices=False)[:2]
    rounding = 1e-14 * jnp.linalg.norm(X * groups.used[:, None])
    gain = jnp.where(singular > rounding, 1 / singular**2, 0)
    return matmul(matmul(groups.mean, X), X.T), lambda right: matmul(
        basis, gain * matmul(right, basis)
    )


def _by_conjugate_residuals(kernel: Kernel, X: Rows, groups: _Groups, count: Array) -> _Factored:
    tiles = tile_shape(len(X), len(X), isinstance(X, SparseRows))

    def product(c: Array) -> Array:
        return kernel_product(kernel, X, X, c, tolerance_for(c), tiles, (count, count))

    def inverse(right: Array) -> Array:
        # Unlike that of conjugate gradients, this residual falls steadily even if K is singular.
        def step(carry: tuple) -> tuple:
            turn, c, residual, direction, image, last, first = carry
            curved = groups.centre(product(residual))
            energy = matmul(residual, curved)
            ratio = jnp.where(turn == 0, 0, energy / last)
            direction, image = residual + ratio * direction, curved + ratio * image
            length = jnp.where(energy == 0, 0, energy / matmul(image, image))
            c, residual = c + length * direction, residual - length * image
            return (
                turn + 1,
                c,
                residual,
                direction,
                image,
                energy,
                jnp.where(turn == 0, energy, first),
            )

        def unfinished(carry: tuple) -> Array:
            return (jnp.abs(carry[-2]) > _CG_TOLERANCE**2 * jnp.abs(carry[-1])) & (
                carry[0] < _CG_STEPS
            )

        zero = jnp.zeros_like(right)
        turns, c, *_ = while_loop(unfinished, step, (0, zero, right, zero, zero, 1.0, 0.0))
        return jnp.where(turns < _CG_STEPS, c, jnp.nan)

    return product(groups.mean.T).T, inverse
