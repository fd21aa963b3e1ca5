"""`Mapped` and `Columns`, applied to the rows once, before any kernel value is computed.

What is left is an ordinary kernel on ordinary rows, which takes the same routes as any other.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np

from jaxsvm.backend import compiled
from jaxsvm.backend.arrays import by_rows, pad_rows, to_ambient
from jaxsvm.backend.engine import is_traced, namespace, under_transform
from jaxsvm.backend.processes import SharedRows
from jaxsvm.backend.sparse_rows import is_sparse
from jaxsvm.backend.types import Array
from jaxsvm.kernels import blocks
from jaxsvm.kernels.additive import Chi2, Periodic
from jaxsvm.kernels.base import Kernel, built_in_type
from jaxsvm.kernels.checks import as_kernel, check_parameters
from jaxsvm.kernels.closures import without_closures
from jaxsvm.kernels.inner_product import Linear
from jaxsvm.kernels.split_rows import SplitRows, rounded, split, summands
from jaxsvm.kernels.wrappers import Columns, Mapped, column_indices, is_mapped
from jaxsvm.validation import Checks, Matrix, is_scipy

_BATCH_ROWS = 1024  # that a network maps at a time, since its layers can be far wider than a row


def unwrap(
    kernel: Kernel,
    X: Matrix,
    checks: Checks,
    resolve: Callable[[Kernel, Matrix], Kernel] = lambda kernel, _: kernel,
) -> tuple[Kernel, Kernel, Matrix]:
    """The resolved kernel, and then a plain kernel and rows that have the same Gram matrix.

    A part's view is the rows that it sees, once mapped or cut to its columns. `resolve(part, view)`
    may fill in parameters such as gamma="scale". Different views are joined side by side, and each
    part of the plain kernel gets `Columns` for its own.
    """
    views: list[Matrix] = []

    def visit(part: Kernel, rows: Matrix) -> tuple[Kernel, Kernel]:
        if _is_wrapper(part):
            assert isinstance(part, Mapped | Columns)
            inner, plain = visit(as_kernel(part.kernel), _view(part, rows, checks))
            return part.replace(kernel=inner), plain
        if has_wrapper(part):
            pairs = {name: visit(inner, rows) for name, inner in part.parts().items()}
            whole, plain = (part.replace(**{n: p[k] for n, p in pairs.items()}) for k in (0, 1))
            return whole, plain
        check_rows(part, rows, checks)
        if not any(view is rows for view in views):
            views.append(rows)
        start = sum(v.shape[1] for v in itertools.takewhile(lambda v: v is not rows, views))
        part = resolve(part, rows)
        return part, Columns(part, range(start, start + rows.shape[1]))

    if not has_wrapper(kernel):
        check_rows(kernel, X, checks)
        kernel = resolve(kernel, X)
        return kernel, kernel, X
    if isinstance(X, SharedRows):
        raise ValueError("With several processes, map the rows or choose their columns beforehand.")
    kernel, plain = visit(kernel, X)
    if len(views) == 1:
        return kernel, _without_columns(plain), by_rows(views[0])
    if _is_sparse(X):  # they stay as they are, and `blocks` picks the columns
        return kernel, kernel, X
    return kernel, plain, _side_by_side(views)


def unwrap_both(
    kernel: Kernel, X: Matrix, Z: Matrix, checks: Checks
) -> tuple[Kernel, Matrix, Matrix]:
    """A plain kernel and two sets of rows with the same Gram matrix between them."""
    _, plain, right = unwrap(kernel, Z, Checks())
    left = right if X is Z else unwrap(kernel, X, Checks())[2]
    if plain is kernel or _is_sparse(X) or _is_sparse(Z):
        return kernel, X, Z
    check_parameters(plain, right.shape[1], checks)
    return plain, left, right


def has_wrapper(kernel: Kernel) -> bool:
    """Whether `unwrap` would change the kernel. It does not look into a user's own."""
    if _is_wrapper(kernel):
        return True
    return built_in_type(kernel) is not None and any(map(has_wrapper, kernel.parts().values()))


def _is_wrapper(kernel: Kernel) -> bool:
    return is_mapped(kernel) or built_in_type(kernel) is Columns


def _is_sparse(X: Matrix) -> bool:
    return is_scipy(X) or is_sparse(rounded(X))


def _without_columns(kernel: Kernel) -> Kernel:
    if isinstance(kernel, Columns):
        return kernel.kernel
    return kernel.replace(**{name: _without_columns(part) for name, part in kernel.parts().items()})


def check_rows(kernel: Kernel, X: Matrix, checks: Checks, stays_sparse: bool = True) -> None:
    """Refuse negative rows for `Chi2`, and rows that stay sparse where dense ones are needed."""
    kind = built_in_type(kernel)
    if kind in (None, Chi2, Periodic) and stays_sparse and _is_sparse(X):
        name = "A kernel of your own" if kind is None else kind.__name__
        raise TypeError(f"{name} needs dense rows: pass X.toarray().")
    if kind is Chi2:
        own = X.data if is_scipy(X) else X.local if isinstance(X, SharedRows) else X
        least = jax.tree.leaves(own)[0].min(initial=0)  # the values, in any form of rows
        checks.require(least >= 0, "Chi2's input", "must not be negative", least)
    for part in kernel.parts().values() if kind else ():
        check_rows(part, X, checks, stays_sparse)


def _view(kernel: Mapped | Columns, X: Matrix, checks: Checks) -> Matrix:
    """The rows that a wrapper's inner kernel sees."""
    if isinstance(kernel, Columns):
        if is_scipy(X):
            return X[:, column_indices(kernel, X.shape[1])]
        return blocks.columns_of(kernel, X)[0]
    check_rows(kernel, X, checks)
    bare = without_closures(kernel.replace(kernel=Linear()), X.shape[1])  # only the map matters
    if isinstance(X, SplitRows) or under_transform(bare, X):  # only a transform splits rows
        mapped = compiled.trace(_map_rows, *to_ambient((bare, rounded(X))))
    else:
        parts = np.split(X, range(_BATCH_ROWS, len(X), _BATCH_ROWS))
        mapped = np.concatenate([_map_part(bare, part) for part in parts])
    checks.finite_rows(mapped, "The mapped X")
    return mapped


def _map_part(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    """Map one batch of concrete rows in float64. Padding lets all batches share a program."""
    size = 1 if len(X) == 1 else _BATCH_ROWS
    return np.asarray(compiled.run(_map_rows, kernel, pad_rows(X, size)))[: len(X)]


def _map_rows(kernel: Mapped, X: Array) -> Array:
    kernel, X = to_ambient((kernel, X))
    with jax.default_matmul_precision("highest"):
        return jax.vmap(kernel.map)(X).astype(X.dtype)


def _side_by_side(views: list[Matrix]) -> Matrix:
    """Join the views' columns. Concrete views beside traced ones keep their digits by `split`."""
    xp = namespace(views)
    parts = [
        summands(split(v) if is_traced(views) and isinstance(v, np.ndarray) else v) for v in views
    ]
    high = xp.hstack([part[0] for part in parts])
    if all(len(part) == 1 for part in parts):
        return high
    return SplitRows(
        high, xp.hstack([p[1] if len(p) > 1 else xp.zeros(p[0].shape, high.dtype) for p in parts])
    )
