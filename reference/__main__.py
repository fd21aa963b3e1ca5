"""`python -m reference`: classification problems as JSON in, their solutions as JSON out."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from reference import NotSolvedError, kernels, solve_dual, solve_hard_margin

KERNELS: dict[str, Callable[..., np.ndarray]] = {
    name: getattr(kernels, name)
    for name in ("linear", "polynomial", "rbf", "laplacian", "matern32", "matern52", "sigmoid")
}


def solve(
    X: list, y: list, kernel: str = "linear", params: dict | None = None, C: float | str = 1.0
) -> dict[str, Any]:
    """Solve one problem; the arguments are the keys of its JSON object."""
    if kernel not in KERNELS:
        raise ValueError(f"unknown kernel {kernel!r}; choose from {', '.join(KERNELS)}")
    K = KERNELS[kernel](X, X, **(params or {}))
    dual = solve_dual(K, y, float(C))
    answer = asdict(dual) | {"scores": K @ (dual.alpha * np.asarray(y)) + dual.intercept}
    if kernel == "linear" and np.isinf(float(C)):
        answer["plane"] = asdict(solve_hard_margin(X, y))
    return answer


def main() -> None:
    try:
        request = json.load(sys.stdin)
        answer = (
            [solve(**one) for one in request] if isinstance(request, list) else solve(**request)
        )
    except (ValueError, TypeError, NotSolvedError) as error:
        sys.exit(f"reference: {error}")
    print(json.dumps(answer, default=np.ndarray.tolist))


if __name__ == "__main__":
    main()
