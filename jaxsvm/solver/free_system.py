"""The linear system of the free variables, which the derivative solves in float64.

    K_FF change + shift[group] = right,    the sum of change over each group = sums

Centring each group's rows removes the constraints. The centred block is singular when rows repeat
or outnumber the kernel's dimension, so the solution is the one of least norm.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm import blocks
from jaxsvm.arrays import marked_first, take
from jaxsvm.kernels import Kernel, is_linear
from jaxsvm.precision import in_float64
from jaxsvm.sparse import SparseRows
from jaxsvm.tiles import kernel_sums, origin_of, tile_shape, whole_gram

_SIZES = (128, 384, 1280, 4096)  # of a block that is factorised; larger ones use no matrix
_SVD_RANK = 1024
_CG_STEPS, _CG_TOLERANCE = 5000, 1e-7
_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def solve(
    kernel: Kernel, X: Any, group: Array, free: Array, right: tuple[Array, Array], memory: float
) -> tuple[Array, Array]:
    """(change, shift). Where there is no unknown, the right-hand side passes through."""
    function = functools.partial(_solve, memory=memory)
    # Right-hand sides alone share one factorisation.
    return in_float64(function, lambda batched: not any(batched[:-1]))(
        kernel, X, group, free, right
    )


def _solve(
    kernel: Kernel, X: Any, group: Array, free: Array, right: tuple[Array, Array], memory: float
) -> tuple[Array, Array]:
    order, count = marked_first(free.ravel())
    values, sums = right[0].ravel().astype(float), right[1].astype(float)

    def on_first(size: int, method: Callable) -> tuple[Array, Array]:
        chosen, used = order[:size], jnp.arange(size) < count
        members = used[None] & (group.ravel()[chosen][None] == jnp.arange(len(sums))[:, None])
        sizes = members.sum(1)
        mean = members / jnp.maximum(sizes, 1)[:, None]

        def centre(rows: Array) -> Array:
            return (rows.T * used).T - _dot(members.T.astype(float), _dot(mean, rows))

        product, inverse = method(kernel, take(X, chosen % len(X)).astype(float), centre, used)
        change = _dot(sums, mean)
        change += centre(inverse(centre(values[chosen] - product(change))))
        shift = jnp.where(sizes > 0, _dot(mean, values[chosen] - product(change)), sums)
        return values.at[chosen].set(jnp.where(used, change, values[chosen])), shift

    low_rank = is_linear(kernel) and not isinstance(X, SparseRows)
    method = _by_svd if low_rank and min(X.shape) <= _SVD_RANK else _by_cholesky
    sizes = [size for size in _SIZES if size < free.size and 32 * size * size <= max(memory, 2**20)]
    fits = free.size <= _SIZES[0] or (free.size <= _SIZES[-1] and 32 * free.size**2 <= memory)
    branches = [functools.partial(on_first, size, method) for size in sizes]
    last = method if fits or method is _by_svd else _by_conjugate_residuals
    branches.append(functools.partial(on_first, free.size, last))
    change, shift = lax.switch((count > jnp.array(sizes, int)).sum(), branches)
    return change.reshape(free.shape).astype(right[0].dtype), shift.astype(right[1].dtype)


def _by_cholesky(
    kernel: Kernel, X: Any, centre: Callable, used: Array
) -> tuple[Callable, Callable]:
    K = whole_gram(kernel, X, X)
    centred = centre(centre(K).T)
    count = jnp.maximum(used.sum(), 1)
    rounding = 1e-15 * count * jnp.where(used, jnp.abs(jnp.diagonal(K)), 0).max()
    ridge = jnp.maximum(1e-11 * jnp.abs(jnp.trace(centred)) / count, rounding) + 1e-200
    factor = jax.scipy.linalg.cho_factor(centred + ridge * jnp.eye(len(K)), lower=True)

    def inverse(right: Array) -> Array:
        # The ridge alone would magnify the null space. Filter that out, before and after.
        def apply(turn: Array, vector: Array) -> Array:
            solved = jax.scipy.linalg.cho_solve(factor, vector)
            return jnp.where(turn == 2, solved, vector - ridge * solved)

        return lax.fori_loop(0, 4, apply, right)

    return functools.partial(_dot, K), inverse


def _by_svd(_: Kernel, X: Array, centre: Callable, used: Array) -> tuple[Callable, Callable]:
    """For the linear kernel. It avoids forming K, whose condition number is that of X squared."""
    basis, singular = jnp.linalg.svd(centre(X), full_matrices=False)[:2]
    rounding = 1e-14 * jnp.linalg.norm(X * used[:, None])
    gain = jnp.where(singular > rounding, 1 / singular**2, 0)
    return lambda c: _dot(X, _dot(c, X)), lambda right: _dot(basis, gain * _dot(right, basis))


def _by_conjugate_residuals(
    kernel: Kernel, X: Any, centre: Callable, used: Array
) -> tuple[Callable, Callable]:
    origin, count = origin_of(X), used.sum()
    features, tile = blocks.features(kernel, X, origin), tile_shape(X, len(X), origin is None)

    def product(c: Array) -> Array:
        return kernel_sums(kernel, X, features, origin, c, tile, (count, count))

    def inverse(right: Array) -> Array:
        # Unlike that of conjugate gradients, this residual falls steadily even if K is singular.
        def step(carry: tuple) -> tuple:
            turn, c, residual, direction, image, last, first = carry
            curved = centre(product(residual))
            energy = _dot(residual, curved)
            ratio = jnp.where(turn == 0, 0, energy / last)
            direction, image = residual + ratio * direction, curved + ratio * image
            length = jnp.where(energy == 0, 0, energy / _dot(image, image))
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
        turns, c, *_ = lax.while_loop(unfinished, step, (0, zero, right, zero, zero, 1.0, 0.0))
        return jnp.where(turns < _CG_STEPS, c, jnp.nan)

    return product, inverse
