"""The route of a fit, as a value. Every choice of algorithm, engine and size is made here."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

from jaxsvm.backend.arrays import bucket
from jaxsvm.backend.devices import PRODUCTS_PER_ENTRY
from jaxsvm.backend.threads import MOST_WORKERS
from jaxsvm.backend.types import Engine
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.blocks import has_product_form
from jaxsvm.kernels.engines import choose_engine
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.precomputed import Lookup, Precomputed

AlgorithmName: TypeAlias = Literal[
    "small", "interior", "batched", "decomposition", "lagrangian", "linear", "tall"
]
Precision: TypeAlias = Literal["float32", "float64"]
AUTO = -1

TINY_ROWS = 256  # up to here the whole Gram matrix is best, whatever the kernel or the budget
_SMALL_VARIABLES = 1024  # beyond this, most of the whole Gram matrix would go unused
_FLOAT32_VARIABLES = 700  # from here, a float32 matrix saves more than its float64 check costs
_MANY = 8  # problems, from which NumPy is faster stepping them together than one at a time
_BATCHED_VARIABLES = 2600  # beyond this, shrinking saves more than a batch or a stored matrix does
_CACHE_WIDTH = 192  # with fewer features, a kernel row is cheaper to compute again than to store
_TALL_ROWS = 50_000  # below this, solving the parts takes as long as solving the whole
_LEAST_STEPS = 1000  # with a lower `max_iter`, only "linear" is sure to have a good iterate
_COPIES = 6  # of a float64 block that a factorisation holds at once
# Each size of Newton step takes a second to compile, and under a transform one must serve.
_COMPILED_NEWTON_SIZES, _TRACED_NEWTON_SIZE = (512, 1024, 1280, 1536, 2048, 2560, 3072, 4096), 1536
_REPAYS_FROM = 4.5  # seconds of NumPy, of which XLA saves more than it takes to compile


@dataclass(frozen=True)
class Plan:
    """How the binary problems of one size are solved. A plan changes the time, not the optimum.

    `jaxsvm.plan_fit` shows the plan of a fit. To choose your own, pass one such as
    `Plan("decomposition")` as the option `plan`. The fields below that you leave out are filled in.

    Attributes:
        algorithm: "small", "batched", "decomposition" or "interior" for any kernel. The linear
            kernel also has "lagrangian", "linear" and "tall".
        engine: "numpy" or "xla".
        precision: "float32" or "float64", for the kernel entries that choose the steps.
        batch: How many problems step together.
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
    threads: bool = field(default=False, repr=False)  # whether batches run side by side
    shares_gram: bool = field(default=False, repr=False)  # whether that of all rows is stored
    sharded: bool = field(default=False, repr=False)
    memory: float = field(default=0.0, repr=False)
    first_budget: float = field(default=1.0, repr=False)  # of the first call to `advance`
    round_steps: int = field(default=0, repr=False)  # SMO steps before the first Newton step
    patience: int = field(default=0, repr=False)  # SMO steps for each variable, until the fallback
    extra_accuracy: bool = field(default=False, repr=False)
    cache_batch: int = field(default=0, repr=False)  # rows that are computed at a time
    shrinks: bool = field(default=False, repr=False)
    ramps: bool = field(default=False, repr=False)  # whether a cold start admits rows gradually
    newton_sizes: tuple[int, ...] = field(default=(), repr=False)
    step_cost: float = field(default=1.0, repr=False)  # of a Newton step in SMO steps, against XLA
    admm_tries: int = field(default=6, repr=False)  # without halving the violation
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

    @property
    def is_compiled(self) -> bool:
        """Whether the work runs in XLA. "tall" leaves it to its fallback."""
        return (self.fallback or self).engine == "xla"

    @property
    def placement(self) -> tuple[bool, ...]:
        """Plans that agree in this can share their rows."""
        return self.sharded, self.padded_rows > 0, self.shares_gram

    @property
    def has_batch_axis(self) -> bool:
        return self.algorithm in ("small", "batched")


class Shape(NamedTuple):
    """All that a plan knows of the data and the formulation."""

    rows: int  # of the largest of these problems
    sides: int  # variables for each row
    features: float  # stored entries of a row
    sparse: bool
    row_sets: int  # sets of rows of about this size, as of class pairs
    sharing: int  # problems on each set, as of folds
    all_rows: int
    repeats: int = 1  # how often the call solves each, as for values of C


class Settings(NamedTuple):
    """All that a plan knows of the options."""

    memory: float
    max_steps: float = float("inf")
    compile: bool | None = None
    traced: bool = False
    devices: int = 0  # of the mesh
    given: Plan = Plan()


def make_plan(kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    """The plan for these problems. It depends on no clock, and on nothing that ran before."""
    given, sharded = settings.given, settings.devices > 0 and shape.rows > TINY_ROWS
    engine = _engine(kernel, shape, settings)
    padded = engine == "xla" and not settings.traced
    shape = shape._replace(rows=bucket(shape.rows)) if padded else shape
    # Compiled code releases the interpreter, so pairs of classes can run side by side.
    threads = padded and shape.row_sets > 1 and not settings.devices
    memory = settings.memory / (MOST_WORKERS if threads else 1)
    plan = Plan(
        engine=engine,
        precision="float64",
        batch=1,
        working_set=0,
        cache_rows=0,
        newton_rows=0,
        padded_rows=shape.rows if padded else 0,
        threads=threads,
        sharded=sharded,
        memory=memory,
        # On tiny data further digits cost little, and make the order of the rows irrelevant.
        extra_accuracy=shape.all_rows <= TINY_ROWS,
    )
    if _shares_gram(kernel, shape, plan):
        plan, kernel = _with(plan, shares_gram=True), Precomputed()
        shape = shape._replace(features=1, sparse=False)
    algorithm = "decomposition" if sharded else _algorithm(kernel, shape, settings, plan)
    if given.algorithm != "auto" and not sharded and shape.rows >= 4:
        algorithm = _checked(given.algorithm, kernel, shape, settings)
    return _BUILDERS[algorithm](_with(plan, algorithm=algorithm), kernel, shape, settings)


def _engine(kernel: Kernel, shape: Shape, settings: Settings) -> Engine:
    problems, linear = shape.row_sets * shape.sharing * shape.repeats, is_linear(kernel)
    entries = problems * work_in_entries(kernel, shape.rows, shape.features)
    # The times are NumPy's on two cores. Wide products and batches are no faster in XLA.
    if linear:
        seconds = problems * shape.rows * 4e-5
    elif shape.sparse:
        seconds = entries * 2e-8
    elif shape.features >= _CACHE_WIDTH:
        seconds = 0
    else:
        seconds = problems * shape.rows * 1e-5 + entries * (
            5e-10 if has_product_form(kernel) else 3e-9
        )
    repays = seconds >= _REPAYS_FROM and not _suits_batch(shape)
    chosen = settings.compile if settings.given.engine == "auto" else settings.given.engine == "xla"
    products = entries * (shape.features + PRODUCTS_PER_ENTRY)
    return choose_engine(kernel, chosen, repays, products, settings.traced or settings.devices > 0)


def work_in_entries(kernel: Kernel, rows: int, features: float) -> float:
    """About the most kernel entries that one problem computes, or as many that take as long."""
    # The linear algorithm takes about 30 steps, each of which multiplies all pairs of features.
    return rows * (30 * features if is_linear(kernel) else rows)


def _suits_batch(shape: Shape) -> bool:
    is_narrow = not shape.sparse and shape.features < _CACHE_WIDTH
    return (
        is_narrow
        and shape.rows * shape.sides <= _BATCHED_VARIABLES
        and shape.row_sets * shape.sharing >= _MANY
    )


def _shares_gram(kernel: Kernel, shape: Shape, plan: Plan) -> bool:
    """Whether pairs of classes had better look their entries up in the matrix of all rows."""
    is_costly = (shape.sparse or shape.features >= _CACHE_WIDTH) and not is_linear(kernel)
    fits = 8 * shape.all_rows**2 <= plan.memory / 4 and shape.rows <= _BATCHED_VARIABLES
    return plan.engine == "numpy" and is_costly and fits and shape.row_sets >= 6


def _algorithm(kernel: Kernel, shape: Shape, settings: Settings, plan: Plan) -> AlgorithmName:
    variables, in_numpy = shape.rows * shape.sides, plan.engine == "numpy"
    is_small = variables <= _SMALL_VARIABLES and _COPIES * 8 * variables**2 <= plan.memory
    if in_numpy and _suits_batch(shape) and shape.all_rows > TINY_ROWS:
        return "batched"
    if shape.rows <= TINY_ROWS:
        return "small"
    if not is_linear(kernel):
        # NumPy has a cost for each round, so the whole matrix stays the quicker for longer.
        fits = variables <= _BATCHED_VARIABLES and 16 * variables**2 <= plan.memory
        is_light = not shape.sparse and shape.features < _CACHE_WIDTH
        if (
            in_numpy
            and fits
            and is_light
            and (not is_small or (has_product_form(kernel) and variables > _FLOAT32_VARIABLES))
        ):
            return "batched"
        return "small" if is_small else "decomposition"
    if settings.traced or settings.max_steps < _LEAST_STEPS:
        return "linear"
    if not shape.sparse and shape.rows >= max(
        _TALL_ROWS, 3 * part_size(shape.rows, int(shape.features))
    ):
        return "tall"
    is_narrow = (
        shape.features <= min(shape.rows / 2, 1024) and variables * shape.features <= 1 << 25
    )
    if in_numpy and not shape.sparse and is_narrow:
        return "lagrangian"
    return "small" if in_numpy and is_small else "linear"


def part_size(rows: int, features: int) -> int:
    """The rows of a tall problem's parts. A sample of this size leaves about as many uncertain."""
    return bucket(int((rows * features) ** (2 / 3)))


def _checked(
    algorithm: AlgorithmName, kernel: Kernel, shape: Shape, settings: Settings
) -> AlgorithmName:
    if algorithm in ("lagrangian", "linear", "tall") and not is_linear(kernel):
        raise ValueError(f"The algorithm {algorithm!r} needs the Linear kernel.")
    if algorithm in ("lagrangian", "tall") and shape.sparse:
        raise ValueError(f"The algorithm {algorithm!r} needs dense rows.")
    if algorithm == "tall" and settings.traced:
        raise ValueError("The algorithm 'tall' cannot run under a transform.")
    return algorithm


def _with(plan: Plan, **changes: object) -> Plan:
    """A changed copy. `dataclasses.replace` would take a tenth of a tiny fit's time."""
    copy = object.__new__(Plan)
    vars(copy).update(vars(plan), **changes)
    return copy


def _chosen(given: int, default: int) -> int:
    return default if given == AUTO else given


def _then(
    algorithm: AlgorithmName, plan: Plan, kernel: Kernel, shape: Shape, settings: Settings
) -> Plan:
    """The fallback, which solves one problem at a time on the same engine."""
    first = _with(plan, algorithm=algorithm, precision="float64", batch=1, sharing=1)
    given = Plan(precision="float64" if plan.algorithm == algorithm else "auto")
    return _BUILDERS[algorithm](first, kernel, shape, settings._replace(given=given))


def _precision(kernel: Kernel, settings: Settings) -> Precision:
    wanted = settings.given.precision != "float64"
    return "float32" if wanted and has_product_form(kernel) else "float64"


def _working_set(default: int, shape: Shape, settings: Settings) -> int:
    """It is a multiple of 8 on each device, and 3/8 of it must not exceed the rows."""
    unit = 8 * max(1, settings.devices)
    wanted = min(_chosen(settings.given.working_set, default), 2 * shape.rows)
    return max(unit, wanted // unit * unit)


def _batch_sizes(most: int, shape: Shape, settings: Settings, plan: Plan) -> dict[str, int]:
    """Up to `most` sets of rows, in batches of even size."""
    most = max(1, _chosen(settings.given.batch, most))
    if plan.engine == "xla":  # whose shapes must not depend on the number of classes or folds
        return {"batch": most if shape.row_sets > 1 else 1, "sharing": 1}
    sets = -(-shape.row_sets // -(-shape.row_sets // most))
    return {"batch": sets * shape.sharing, "sharing": shape.sharing}


def _small(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    matrix_bytes = 8 * (shape.rows * shape.sides) ** 2
    fallback = _then("linear" if is_linear(kernel) else "interior", plan, kernel, shape, settings)
    plan = _with(plan, fallback=fallback)
    if plan.engine == "xla":
        # A call costs as much as a small pair. A step is so quick that Newton steps do not pay.
        most = min(12, (1 << 24) // matrix_bytes) if shape.row_sets >= 24 else 1
        sizes = _batch_sizes(most, shape, settings, plan)
        newton_rows = _chosen(settings.given.newton_rows, 0)
        return _with(plan, **sizes, patience=100, newton_rows=newton_rows, round_steps=64)
    sizes = _batch_sizes(int(min(plan.memory / 4, 1 << 26)) // matrix_bytes, shape, settings, plan)
    together = sizes["batch"] >= 4 * _MANY  # then a step takes a tenth of the time
    # SMO finishes most problems in a step for each variable, but crawls on those of low rank.
    steps = 64 if is_linear(kernel) or plan.extra_accuracy else shape.rows * shape.sides
    return _with(
        plan,
        **sizes,
        patience=20,
        newton_rows=_chosen(settings.given.newton_rows, 256),
        round_steps=max(steps, 1000) if together else steps,
    )


def _batched(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    variables, precision = shape.rows * shape.sides, _precision(kernel, settings)
    # A batch of many is quicker in rounds, unless those would compute as many entries as its
    # matrices have. A matrix that folds share may be larger. The sizes are the quickest measured.
    is_whole = variables <= 512 * shape.sharing**0.3 or shape.row_sets < _MANY
    is_whole = _chosen(settings.given.working_set, not is_whole) == 0
    working_set = 0 if is_whole else _working_set(160 if variables < 1000 else 224, shape, settings)
    block_bytes = (4 if precision == "float32" else 8) * (working_set or variables) ** 2
    vector_bytes = 8 * 20 * variables  # the state and its temporaries
    set_bytes = (1 if is_whole else shape.sharing) * block_bytes + shape.sharing * vector_bytes
    most = int(min(plan.memory, 1 << 27)) // set_bytes  # a larger batch is no quicker
    algorithm: AlgorithmName = "linear" if is_linear(kernel) else "decomposition"
    return _with(
        plan,
        **_batch_sizes(most if plan.engine == "numpy" else min(most, 12), shape, settings, plan),
        precision=precision,
        working_set=working_set,
        patience=20 if shape.row_sets * shape.sharing >= _MANY else 5,
        fallback=_then(algorithm, plan, kernel, shape, settings),
    )


def _decomposition(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    rows, devices, precision = shape.rows, max(1, settings.devices), _precision(kernel, settings)
    own_rows, retry = -(-rows // devices), has_product_form(kernel) and precision == "float64"

    in_numpy = plan.engine == "numpy"  # where each round has a larger fixed cost

    # Sparse products are transposed, which takes twice as long if a row is a power of two long.
    fetched = 176 if shape.sparse else (128 if rows > 4096 else 64) * (2 if in_numpy else 1)
    fetched = min(fetched, rows)
    fetched = -(-fetched // (2 * devices)) * 2 * devices
    row_bytes = own_rows * (4 if precision == "float32" else 8)
    cache_rows = min(rows + 2 * fetched, int(0.9 * plan.memory) // row_bytes)
    costly = shape.sparse or shape.features >= _CACHE_WIDTH
    # A cache that would mostly miss is worse than shrinking.
    pays = costly and cache_rows >= rows // 5 and not isinstance(kernel, Lookup | Precomputed)
    cache_rows = _chosen(settings.given.cache_rows, cache_rows if pays else 0) // fetched * fetched
    cache_rows = cache_rows if cache_rows >= 2 * fetched and not retry else 0

    sizes = _COMPILED_NEWTON_SIZES if plan.engine == "xla" else tuple(range(128, 4097, 64))
    fitting = max((size for size in sizes if _COPIES * 8 * size**2 <= plan.memory), default=0)
    newton_rows = _chosen(settings.given.newton_rows, max(fitting, 512))
    newton_rows = min(newton_rows, _TRACED_NEWTON_SIZE) if settings.traced else newton_rows

    # A cached block is gathered from all over memory, and costs more than a computed one.
    working_set = 256 if rows <= 2048 or cache_rows else 512 if rows <= 5120 else 1024
    if in_numpy:
        variables = rows * shape.sides
        working_set = 512 if variables <= 2560 or cache_rows else 768 if variables <= 5120 else 1024
    plan = _with(
        plan,
        precision=precision,
        working_set=_working_set(working_set, shape, settings),
        cache_rows=cache_rows,
        cache_batch=fetched,
        shrinks=not cache_rows and own_rows > 2048,  # it saves nothing within one tile
        # Early moves are often undone. In NumPy, the extra epochs pay only with many rows.
        ramps=not cache_rows
        and own_rows > 2048
        and rows >= (4096 if plan.engine == "xla" else 20_000),
        newton_rows=newton_rows,
        newton_sizes=(*(size for size in sizes if size < newton_rows), newton_rows),
        step_cost=1.0 if plan.engine == "xla" else 0.25,
        # After float32 has failed, ADMM would seldom repay the time that it takes to compile.
        admm_tries=0 if retry and settings.traced else Plan.admm_tries,
        # NumPy subtracts one feature at a time, which on wide rows would outlast the fit.
        certify_by_differences=not shape.sparse and plan.engine == "xla",
        # Kernel entries that take a quarter of a second.
        first_budget=4e8 / (1 + min(shape.features, 2000) // 50) if plan.engine == "xla" else 1.0,
    )
    if precision == "float64":
        return plan
    return _with(plan, fallback=_then("decomposition", plan, kernel, shape, settings))


def _interior(plan: Plan, *_: object) -> Plan:
    return _with(plan, first_budget=50.0 if plan.engine == "xla" else 1.0)


def _linear(plan: Plan, _: Kernel, shape: Shape, __: Settings) -> Plan:
    steps = 2e9 // (shape.rows * (min(shape.features, 500) ** 2 + 1e3))  # in a quarter of a second
    return _with(plan, first_budget=max(steps, 1.0) if plan.engine == "xla" else 1.0)


def _lagrangian(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    steps = 1e8 // (shape.rows * (shape.features + 100))  # in a tenth of a second
    fallback = _then("linear", plan, kernel, shape, settings)
    return _with(plan, first_budget=max(steps, 1.0), fallback=fallback)


def _tall(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    """Its parts are its working sets, and its fallback solves them. NumPy does the rest."""
    rows = _chosen(settings.given.working_set, part_size(shape.all_rows, int(shape.features)))
    fallback = _then("linear", plan, kernel, shape, settings)
    return _with(
        plan,
        engine="numpy",
        padded_rows=0,
        working_set=max(2, min(rows, shape.rows // 2)),
        fallback=fallback,
    )


_BUILDERS: dict[AlgorithmName, Callable[[Plan, Kernel, Shape, Settings], Plan]] = {
    "small": _small,
    "interior": _interior,
    "batched": _batched,
    "decomposition": _decomposition,
    "lagrangian": _lagrangian,
    "linear": _linear,
    "tall": _tall,
}
