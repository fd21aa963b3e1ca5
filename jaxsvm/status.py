"""How a fit ended."""

import enum
from typing import Any

import numpy as np

from jaxsvm.backend.engine import is_traced, namespace
from jaxsvm.backend.pytree import PyTree, brief
from jaxsvm.backend.types import Array


class Status(enum.IntEnum):
    """Why the solver stopped. `message` suggests the fix."""

    CONVERGED = 0
    ITERATION_LIMIT = 1
    TIME_LIMIT = 2
    INTERRUPTED = 3
    STALLED = 4
    NOT_SEPARABLE = 5
    OVERFLOW = 6
    NO_MARGIN = 7
    INVALID_INPUT = 8
    ROUNDED = 9
    NEEDS_FLOAT64 = 10

    @property
    def message(self) -> str:
        """What happened, and what to do about it."""
        return _MESSAGES[self]


_RESUME = "Pass the model as warm_start to go on"
_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.ITERATION_LIMIT: (
        "The fit did not converge within max_iter steps. Unscaled features and a large C make it "
        f"slow: scale the features or lower C. {_RESUME}."
    ),
    Status.TIME_LIMIT: f"The fit did not converge within its time limit. {_RESUME}.",
    Status.INTERRUPTED: f"The fit was interrupted. {_RESUME}.",
    Status.STALLED: (
        "The fit did not converge: the problem is too ill-conditioned for float64 at this tol. "
        "Scale the features, or lower C, gamma or the degree. A squared loss also needs a positive "
        "semidefinite kernel."
    ),
    Status.NOT_SEPARABLE: (
        "This kernel cannot separate the classes, or keep every target within epsilon, so there is "
        "no hard margin. Use a finite C."
    ),
    Status.OVERFLOW: (
        "The kernel overflowed, or gave NaN. Scale the features, or lower gamma or the degree."
    ),
    Status.NO_MARGIN: (
        "The fit did not converge: the classes overlap too much to leave a margin at this nu. "
        "Raise nu, or use a more flexible kernel."
    ),
    Status.INVALID_INPUT: (
        "The input is invalid. Call the function outside the JAX transform to learn why."
    ),
    Status.ROUNDED: (
        "The problem was solved, but a float32 model cannot hold the solution to this tol. "
        "Scale the features, raise tol, or turn on jax_enable_x64."
    ),
    Status.NEEDS_FLOAT64: (
        "The model would overflow float32, or lose its accuracy in it. Scale the features, or turn "
        "on jax_enable_x64."
    ),
}


class FitInfo(PyTree):
    """Diagnostics of a fit, with one entry for each binary problem if there are several.

    Every field is a float, so that `jax.grad` accepts a whole model.

    Attributes:
        code: The value of the `Status`.
        steps: The count that `iterations` gives as an integer.
        objective: The dual objective, which is maximised. It is differentiable.
        kkt_violation: That of the most violating pair, which `tol` limits.
        duality_gap: The primal objective less the dual one.
    """

    code: Array
    steps: Array
    objective: Array
    kkt_violation: Array
    duality_gap: Array

    @property
    def converged(self) -> Array:
        """Whether the KKT violation is certain to be at most 2 * tol."""
        return self.code == Status.CONVERGED.value

    @property
    def usable(self) -> Array:
        """Whether the problem was solved, even if a float32 model holds it to less than tol."""
        return self.converged | (self.code == Status.ROUNDED.value)

    @property
    def iterations(self) -> Array:
        """SMO steps, plus interior-point iterations."""
        return namespace(self.steps).asarray(self.steps).astype(int)[()]

    @property
    def status(self) -> Status:
        """The first failure, or CONVERGED. Under a transform, compare `code` with a Status."""
        failures = [code for code in np.ravel(self.code) if code]
        return Status(int(failures[0])) if failures else Status.CONVERGED

    def __repr__(self) -> str:
        if not is_concrete(self):
            fields = ", ".join(f"{name}={brief(value)}" for name, value in vars(self).items())
            return f"FitInfo({fields})"
        if np.ndim(self.code):
            solved = np.count_nonzero(self.converged)
            detail = f"{solved} of {np.size(self.code)} problems converged"
        else:
            detail = f"objective={self.objective:.6g}"
        return (
            f"FitInfo({self.status.name}, {detail}, iterations={np.sum(self.steps):.0f}, "
            f"kkt_violation={np.max(self.kkt_violation):.2g})"
        )


def is_concrete(info: object) -> bool:
    """Whether this is a `FitInfo` of numbers, not of tracers or what `jax.tree.map` put there."""
    if not isinstance(info, FitInfo) or is_traced(info):
        return False
    for value in vars(info).values():
        is_numeric = isinstance(value, Array | np.generic | float)
        if not is_numeric or np.asarray(value).dtype.kind != "f":
            return False
    return np.size(info.code) > 0 and bool(np.isin(info.code, list(Status)).all())


class ConvergenceWarning(UserWarning):
    """A fit returned a model that is not optimal to within `tol`."""


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. `model` holds the work so far, to pass as `warm_start`."""

    def __init__(self, model: Any) -> None:  # a `Model`, which is defined in a later layer
        super().__init__("The fit was interrupted; this exception's .model holds its work.")
        self.model = model
