"""The route of a fit, as a value, and what it is chosen from."""

import numbers
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

from jaxsvm.backend.devices import PRODUCTS_PER_ENTRY
from jaxsvm.backend.types import Engine

AlgorithmName: TypeAlias = Literal[
    "small", "interior", "batched", "decomposition", "gradient", "lagrangian", "linear", "tall"
]
Precision: TypeAlias = Literal["float32", "float64"]
AUTO = -1

TINY_ROWS = 256  # up to here the whole Gram matrix is best, whatever the kernel or the budget
MANY = 8  # problems, from which NumPy is faster stepping them together than one at a time
COPIES = 6  # of a float64 block that a factorisation holds at once
FINEST_ACCURACY = 1e-7  # of `tol`: about all that float64 can show
_CACHE_WIDTH = 192  # with fewer features, a kernel row is cheaper to compute again than to store
_TABLE_PRODUCTS = 1e11  # multiplications: three seconds, in which a fit cannot stop


@dataclass(frozen=True)
class Plan:
    """How the binary problems of one size are solved. A plan changes the time, not the optimum.

    `jaxsvm.plan_fit` shows the plan of a fit. To choose your own, pass one such as
    `Plan("decomposition")` as the option `plan`. The fields below that you leave out are filled in.

    Attributes:
        algorithm: "small", "batched", "decomposition" or "interior" for any kernel. The linear
            kernel also has "gradient", "lagrangian", "linear" and "tall".
        engine: "numpy" or "xla".
        precision: "float32" or "float64", for the kernel entries that choose the steps.
        batch: How many problems step together: pairs of classes, or members of a `vmap`.
        working_set: The variables of one round of SMO.
        cache_rows: The kernel rows that are stored.
        newton_rows: The most variables that a step may factorise.
        fallback: The plan that takes over a problem on which this one stalls. It is derived.
    """

    algorithm: AlgorithmName | Literal["auto"] = "auto"
    engine: Engine | Literal["auto"] = "auto"
    precision: Precision | Literal["auto"] = "auto"
    batch: int = AUTO
    working_set: int = AUTO
    cache_rows: int = AUTO
    newton_rows: int = AUTO
    fallback: "Plan | None" = None

    # The rest is derived too.
    padded_rows: int = field(default=0, repr=False)  # 0 if the rows stay as they are
    sharing: int = field(default=1, repr=False)  # problems on the same rows that step together
    lockstep: int = field(default=1, repr=False)  # members of a `vmap` that step together
    threads: bool = field(default=False, repr=False)  # whether batches run side by side
    shares_gram: bool = field(default=False, repr=False)  # whether all read one Gram matrix
    is_semidefinite: bool = field(default=False, repr=False)  # whether K is known to be so
    compiles_steps: bool = field(default=False, repr=False)  # whether NumPy leaves SMO to XLA
    sharded: bool = field(default=False, repr=False)
    memory: float = field(default=0.0, repr=False)  # the bytes that one batch may use
    first_budget: float = field(default=1.0, repr=False)  # of the first call to `advance`
    round_steps: int = field(default=0, repr=False)  # SMO steps before the first Newton step
    patience: int = field(default=0, repr=False)  # SMO steps for each variable, until the fallback
    least_patience: int = field(default=0, repr=False)  # steps on top of those
    accuracy: float = field(default=1.0, repr=False)  # the share of `tol` that it works to
    tile_scale: int = field(default=1, repr=False)  # of a tile's sides, against those for a CPU
    cache_batch: int = field(default=0, repr=False)  # rows that are computed at a time
    is_path: bool = field(default=False, repr=False)  # whether each start is near its solution
    is_iterative: bool = field(default=False, repr=False)  # whether it uses conjugate gradients
    shrinks: bool = field(default=False, repr=False)  # whether settled variables are set aside
    ramps: bool = field(default=False, repr=False)  # whether a cold start admits rows gradually
    newton_sizes: tuple[int, ...] = field(default=(), repr=False)
    step_cost: float = field(default=1.0, repr=False)  # of a Newton step in SMO steps, against XLA
    admm_tries: int = field(default=6, repr=False)  # that may fail to halve the violation
    certify_by_differences: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        for name, kind in (
            ("algorithm", AlgorithmName),
            ("engine", Engine),
            ("precision", Precision),
        ):
            if (value := getattr(self, name)) not in (*get_args(kind), "auto"):
                raise ValueError(f"{name} must be one of {get_args(kind)}, but is {value!r}.")
        for name in ("batch", "working_set", "cache_rows", "newton_rows"):
            if not isinstance(value := getattr(self, name), numbers.Integral) or value < AUTO:
                raise ValueError(f"{name} must be a whole number, but is {value!r}.")

    def changed(self, **changes: object) -> "Plan":
        """A changed copy. `dataclasses.replace` would take a tenth of a tiny fit's time."""
        copy = object.__new__(Plan)
        vars(copy).update(vars(self), **changes)
        return copy

    @property
    def is_compiled(self) -> bool:
        """Whether the work runs in XLA. "tall" leaves it to its fallback."""
        return (self.fallback or self).engine == "xla"

    @property
    def placement(self) -> tuple[bool, ...]:
        """Plans that agree in this can share their rows."""
        return self.sharded, self.padded_rows > 0

    @property
    def has_batch_axis(self) -> bool:
        return self.algorithm in ("small", "batched")


ANY_PLAN = Plan()


class Shape(NamedTuple):
    """All that a plan knows of the data and the formulation."""

    rows: int  # of the largest of these problems
    sides: int  # variables for each row
    features: float  # stored entries of a row
    sparse: bool
    row_sets: int  # sets of rows of about this size, as of class pairs
    sharing: int  # problems on each set, as of folds
    all_rows: int
    all_sets: int = 1  # of any size
    repeats: int = 1  # how often the call solves each, as for values of C
    is_path: bool = False  # whether each solution is a close start for the next
    columns: int = 0

    @property
    def variables(self) -> int:
        return self.rows * self.sides

    @property
    def is_costly(self) -> bool:
        """Whether a kernel value takes longer to compute again than to read from memory."""
        return self.sparse or self.features >= _CACHE_WIDTH

    @property
    def is_wide(self) -> bool:
        """Whether a matrix of features × features would be too large to factorise often."""
        return self.sparse or self.features > min(max(self.rows / 2, 128), 1024)

    def is_narrow(self, memory: float) -> bool:
        """Whether it is not wide, and a copy of the rows for each side fits in memory."""
        return not self.is_wide and 8 * self.variables * self.features <= memory

    def table_fits(self, memory: float) -> bool:
        """Whether the float32 Gram matrix of all rows leaves room for its padding and the rest."""
        products = self.all_rows**2 / 2 * (self.features + PRODUCTS_PER_ENTRY)
        return 4 * self.all_rows**2 <= memory / 2 and products <= _TABLE_PRODUCTS


class Settings(NamedTuple):
    """All that a plan knows of the options."""

    memory: float
    max_steps: float = float("inf")
    compile: bool | None = None
    traced: bool = False
    devices: int = 0  # of the mesh
    accelerator: bool = False  # whether a transform runs on one
    in_float32: bool = False  # whether a transform rounds the result
    is_warm: bool = False  # whether there is an earlier model to start from
    given: Plan = ANY_PLAN
