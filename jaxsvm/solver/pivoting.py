"""A primal-dual active-set method, for a point that has most of its bounds right.

Each iteration solves for the free variables. Then all that have crossed a bound are fixed there,
and all that are pulled off theirs are freed. Along a path of C that settles in about five
iterations, where SMO can take a hundred steps for each free variable.

Its sizes depend on the data, so it is for NumPy alone. SMO finishes what it leaves.
"""

import numpy as np

from jaxsvm.backend.tiling import Tiling, map_tiles
from jaxsvm.backend.types import Array, Scalar
from jaxsvm.solver.matrices import Matrices
from jaxsvm.solver.qp import QP, restore_sums

_LEAST_FREE = 300  # with fewer, SMO is as quick
_ITERATIONS = 10
# A flip frees or fixes a variable. The method gives up if the first iteration flips over this share
# of the free variables, or a later one flips over this share of the last count and more than a few.
_FIRST_FLIPS, _FLIP_DECAY, _FEW_FLIPS = 0.5, 0.7, 8
_RIDGE = 4e-8  # times the root of the size and the diagonal: above a float32 factor's rounding
_TILE_ENTRIES = 1 << 17


def improve(
    K: Matrices, qp: QP, coef: np.ndarray, neg_gradient: Array, tol: Scalar, most_free: int
) -> np.ndarray:
    """Better coefficients for one problem on all the rows of a table, or else the same."""
    free = np.asarray(qp.free(coef)).ravel()
    if not _LEAST_FREE <= free.sum() <= most_free:
        return coef
    lower, upper = np.ravel(qp.lower), np.ravel(qp.upper)
    groups = np.asarray(qp.members, float).reshape(qp.n_groups, -1)
    system, values, slopes = _System(K, free.copy(), groups), coef.ravel(), np.ravel(neg_gradient)
    most_flips = _FIRST_FLIPS * free.sum()
    for _ in range(_ITERATIONS if system.is_definite else 0):
        step, bias = system.solve(free, slopes, np.asarray(qp.total) - groups @ values)
        target, slopes = values + step, slopes - system.times(step)
        values, excess = np.clip(target, lower, upper), slopes - bias @ groups
        is_pulled = np.where(excess > 0, values < upper, values > lower) & (abs(excess) > tol / 2)
        crossed = np.flatnonzero(values != target)
        if len(crossed):
            slopes -= np.einsum("i,ij->j", (values - target)[crossed], K.rows(crossed))
        elif not is_pulled.any():
            # The point may be worse, or NaN, if the block is too ill-conditioned.
            gain = ((values - coef.ravel()) * (neg_gradient.ravel() + slopes)).sum()
            return np.asarray(restore_sums(qp, values.reshape(coef.shape))) if gain > 0 else coef
        flips = np.where(free, values != target, is_pulled)
        free, count = free ^ flips, flips.sum()
        if count > most_flips:
            break
        most_flips = max(_FLIP_DECAY * count, _FEW_FLIPS)
    return coef


class _System:
    """The KKT equations of the free variables, with one factorisation of those `in_block`.

    Each group's sum, and each variable that has since been fixed or freed, borders that block by a
    column. SciPy's BLAS does all the large products, since NumPy's would compete for the cores.
    """

    def __init__(self, K: Matrices, in_block: np.ndarray, groups: np.ndarray) -> None:
        from scipy import linalg  # slow to import

        self.in_block, self._K, self._groups, self._linalg = in_block, K, groups, linalg
        self._own = own = np.flatnonzero(in_block)
        block = self._entries(own, own)
        block.flat[:: len(own) + 1] += _RIDGE * len(own) ** 0.5 * block.diagonal().max()
        potrf = linalg.get_lapack_funcs("potrf", [block])
        self._factor, failed = potrf(block.T, lower=True, overwrite_a=True, clean=False)
        self.is_definite = not failed
        self._syrk, self._symv = linalg.get_blas_funcs(("syrk", "symv"), [block])
        self._border, self._bordering = np.zeros((0, len(own)), block.dtype), np.zeros(0, int)

    def solve(
        self, free: np.ndarray, slopes: np.ndarray, deficit: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step of the free variables that adds `deficit` to the sums, and each group's bias."""
        count, is_changed = len(deficit), free != self.in_block
        self._extend(np.setdiff1d(np.flatnonzero(is_changed), self._bordering))
        used = np.flatnonzero(is_changed[self._bordering])
        is_freed = free[self._bordering[used]]
        freed, places = self._bordering[used[is_freed]], count + np.flatnonzero(is_freed)
        V, u = self._border[np.r_[:count, count + used]], self._divide(slopes[self._own])

        # The Schur complement, in its upper triangle.
        schur, right = -self._syrk(1, V.T, trans=True).astype(float), -np.einsum("ij,j->i", V, u)
        schur[np.ix_(places, places)] += self._entries(freed, freed)
        schur[:count, places] += self._groups[:, freed]
        right[:count] += deficit
        right[places] += slopes[freed]
        unknowns = self._linalg.lapack.dgesv(np.triu(schur) + np.triu(schur, 1).T, right)[2]

        step, rest = np.zeros(len(free)), np.einsum("i,ij->j", unknowns.astype(V.dtype), V)
        step[self._own], step[freed] = self._divide(u - rest, "T"), unknowns[places]
        return step * free, unknowns[:count]

    def times(self, change: np.ndarray) -> np.ndarray:
        """K @ change, in the table's precision."""
        table = self._K.table
        by_side = change.reshape(-1, len(table))
        return np.tile(self._symv(1, table.T, by_side.sum(0).astype(table.dtype)), len(by_side))

    def _extend(self, new: np.ndarray) -> None:
        """Border the block with these variables, after the groups."""
        is_fixed = self.in_block[new, None]
        columns = np.where(is_fixed, new[:, None] == self._own, self._entries(new, self._own))
        columns = columns if len(self._border) else np.vstack([self._groups[:, self._own], columns])
        if len(columns):
            self._border = np.vstack([self._border, self._divide(columns.T).T])
            self._bordering = np.concatenate([self._bordering, new])

    def _divide(self, right: np.ndarray, trans: str = "N") -> np.ndarray:
        right = right.astype(self._factor.dtype, copy=False)
        return self._linalg.solve_triangular(self._factor, right, trans, True, check_finite=False)

    def _entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        K = self._K
        if not len(rows):
            return np.zeros((0, len(columns)), K.table.dtype)
        tiles = Tiling(_TILE_ENTRIES // K.starts.shape[-1] + 1, 0)
        return np.asarray(map_tiles(lambda own: K.rows(own).take(columns, 1), rows, tiles))
