"""For each algorithm, the precision, the sizes and the fallback that complete its plan."""

from collections.abc import Callable

from jaxsvm.backend.arrays import bucket
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.blocks import has_product_form
from jaxsvm.kernels.checks import is_indefinite
from jaxsvm.kernels.inner_product import is_linear
from jaxsvm.kernels.precomputed import Lookup, Precomputed
from jaxsvm.solver.plan import AUTO, COPIES, MANY, AlgorithmName, Plan, Precision, Settings, Shape

# Each size of Newton step takes a second to compile, and under a transform one must serve.
_COMPILED_NEWTON_SIZES, _TRACED_NEWTON_SIZE = (512, 1024, 1280, 1536, 2048, 2560, 3072, 4096), 1536
# SMO steps that take about as long as the fallback of a small problem, or of a batched one.
_SMALL_PATIENCE, _BATCHED_PATIENCE = 2000, 10_000
_LINEAR_TABLE_ROWS = 4000  # with more, a table costs more than the few steps that would read it
_GRAM_ROWS = 4096  # the most whose Gram matrix a fallback factorises


def part_size(rows: int, features: int) -> int:
    """The rows of a tall problem's parts. A sample of this size leaves about as many uncertain."""
    return bucket(int((rows * features) ** (2 / 3)))


def _chosen(given: int, default: int) -> int:
    return default if given == AUTO else given


def _fallback(
    algorithm: AlgorithmName, plan: Plan, kernel: Kernel, shape: Shape, settings: Settings
) -> Plan:
    """The fallback, which solves one problem at a time on the same engine."""
    first = plan.changed(
        algorithm=algorithm, precision="float64", batch=1, sharing=1, lockstep=1, newton_rows=0
    )
    first = first.changed(shares_gram=False, compiles_steps=False)
    given = Plan(precision="float64" if plan.algorithm == algorithm else "auto")
    return SIZES[algorithm](first, kernel, shape, settings._replace(given=given))


def _precision(kernel: Kernel, settings: Settings) -> Precision:
    wanted = settings.given.precision != "float64"
    return "float32" if wanted and has_product_form(kernel) else "float64"


def _working_set(default: int, shape: Shape, settings: Settings) -> int:
    """The size of a working set: a multiple of 8 on each device, and at most twice the rows."""
    unit = 8 * max(1, settings.devices)
    wanted = min(_chosen(settings.given.working_set, default), 2 * shape.rows)
    return max(unit, wanted // unit * unit)


def _batch_sizes(most: int, shape: Shape, settings: Settings, plan: Plan) -> dict[str, int]:
    """The plan's `batch` and `sharing`, for near-equal batches of up to `most` sets of rows."""
    most = max(1, _chosen(settings.given.batch, most))
    if plan.engine == "xla":  # whose shapes must not depend on the number of classes or folds
        return {"batch": most if shape.row_sets > 1 else 1, "sharing": 1}
    sets = -(-shape.row_sets // -(-shape.row_sets // most))
    return {"batch": sets * shape.sharing, "sharing": shape.sharing}


def _small(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    matrix_bytes = 8 * shape.variables**2
    fallback = _fallback(
        "linear" if is_linear(kernel) else "interior", plan, kernel, shape, settings
    )
    plan = plan.changed(fallback=fallback, least_patience=_SMALL_PATIENCE)
    if plan.engine == "xla":
        # A call costs as much as a small pair. A step is so quick that Newton steps do not pay.
        most = min(12, (1 << 24) // matrix_bytes) if shape.row_sets >= 24 else 1
        sizes = _batch_sizes(most, shape, settings, plan)
        newton_rows = _chosen(settings.given.newton_rows, 0)
        # A CPU gains less by vectorising a `vmap` than it loses by waiting for the slowest member.
        lockstep = int(plan.memory) // (COPIES * matrix_bytes) if settings.accelerator else 1
        lockstep = max(1, _chosen(settings.given.batch, lockstep)) if settings.traced else 1
        return plan.changed(
            **sizes, lockstep=lockstep, patience=100, newton_rows=newton_rows, round_steps=64
        )
    sizes = _batch_sizes(int(min(plan.memory / 4, 1 << 26)) // matrix_bytes, shape, settings, plan)
    together = sizes["batch"] >= 4 * MANY  # then a step takes a tenth of the time
    # SMO finishes most problems in a step for each variable, but crawls on those of low rank.
    steps = 64 if is_linear(kernel) or plan.accuracy < 1 else shape.variables
    return plan.changed(
        **sizes,
        patience=20,
        newton_rows=_chosen(settings.given.newton_rows, 256),
        round_steps=max(steps, 1000) if together else steps,
    )


def _batched(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    variables = shape.variables
    shares = plan.engine == "numpy" and shape.table_fits(plan.memory)
    is_low_rank = is_linear(kernel) and plan.engine == "numpy" and shape.is_narrow(plan.memory)
    # Without a table, a batch of many is quicker in rounds, unless those would compute as many
    # entries as its matrices have. The sizes are the quickest measured.
    is_whole = variables <= 512 * shape.sharing**0.3 or shape.row_sets < MANY or shape.is_costly
    working_set = 0 if shares or is_whole else 160 if variables < 1000 else 224
    if is_low_rank and shape.all_rows > _LINEAR_TABLE_ROWS and variables > 128:
        working_set = 96
    is_whole = _chosen(settings.given.working_set, working_set) == 0
    working_set = 0 if is_whole else _working_set(working_set, shape, settings)
    shares, precision = shares and is_whole, _precision(kernel, settings)
    if is_whole and settings.given.precision != "float64":
        precision = "float32"  # stored entries are computed in float64, so any kernel will do
    pivots = int((plan.memory / 32) ** 0.5) if shape.sharing * shape.repeats >= MANY else 0
    block_rows = working_set or (0 if shares else variables)
    block_bytes = (4 if precision == "float32" else 8) * block_rows**2
    vector_bytes = 8 * 20 * variables  # the state and its temporaries
    set_bytes = (1 if is_whole else shape.sharing) * block_bytes + shape.sharing * vector_bytes
    # A batch of more than 128 MiB is no quicker.
    most = int(min(plan.memory / (5 if shares else 1), 1 << 27)) // set_bytes
    algorithm: AlgorithmName = "linear" if is_linear(kernel) else "decomposition"
    is_many = shape.all_sets * shape.sharing >= MANY
    patience = 50 if plan.compiles_steps else 20 if shape.row_sets * shape.sharing >= MANY else 5
    least_patience = _BATCHED_PATIENCE
    if is_low_rank:  # SMO can crawl, and the fallback is quick. A step costs less in a large batch.
        algorithm, patience = "lagrangian", 0
        least_patience = min(300 + 8 * shape.all_sets * shape.sharing, 3000)
    return plan.changed(
        **_batch_sizes(most if plan.engine == "numpy" else min(most, 12), shape, settings, plan),
        precision=precision,
        working_set=working_set,
        shares_gram=shares,
        is_path=shape.is_path,
        # A kernel of low rank leaves scores ten times as far off as the violation. A few problems
        # can afford that digit.
        accuracy=0.1 if is_linear(kernel) and not is_many else 1.0,
        newton_rows=_chosen(settings.given.newton_rows, pivots)
        if shares and shape.all_sets == 1
        else 0,
        is_semidefinite=plan.engine == "numpy"
        and not (isinstance(kernel, Precomputed) or is_indefinite(kernel)),
        patience=patience,
        least_patience=least_patience,
        fallback=_fallback(algorithm, plan, kernel, shape, settings),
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
    costly = shape.is_costly
    # A cache that would mostly miss is worse than shrinking.
    pays = costly and cache_rows >= rows // 5 and not isinstance(kernel, Lookup | Precomputed)
    cache_rows = _chosen(settings.given.cache_rows, cache_rows if pays else 0) // fetched * fetched
    cache_rows = cache_rows if cache_rows >= 2 * fetched and not retry else 0

    sizes = _COMPILED_NEWTON_SIZES if plan.engine == "xla" else tuple(range(128, 4097, 64))
    fitting = max((size for size in sizes if COPIES * 8 * size**2 <= plan.memory), default=0)
    newton_rows = _chosen(settings.given.newton_rows, max(fitting, 512))
    newton_rows = min(newton_rows, _TRACED_NEWTON_SIZE) if settings.traced else newton_rows

    # A cached block is gathered from all over memory, and costs more than a computed one.
    working_set = 256 if rows <= 2048 or cache_rows else 512 if rows <= 5120 else 1024
    if in_numpy:
        variables = rows * shape.sides
        working_set = 512 if variables <= 2560 or cache_rows else 768 if variables <= 5120 else 1024
    plan = plan.changed(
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
    return plan.changed(fallback=_fallback("decomposition", plan, kernel, shape, settings))


def _interior(plan: Plan, *_: object) -> Plan:
    return plan.changed(first_budget=50.0 if plan.engine == "xla" else 1.0)


def _linear(plan: Plan, _: Kernel, shape: Shape, __: Settings) -> Plan:
    steps = 2e9 // (shape.rows * (min(shape.features, 500) ** 2 + 1e3))  # in a quarter of a second
    return plan.changed(first_budget=max(steps, 1.0) if plan.engine == "xla" else 1.0)


def _lagrangian(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    steps = 1e8 // (shape.rows * (shape.features + 100))  # in a tenth of a second
    fallback = None
    if is_linear(kernel):
        fallback = _fallback("linear", plan, kernel, shape, settings)
    elif shape.rows <= _GRAM_ROWS and COPIES * 8 * shape.rows**2 <= plan.memory:  # a squared loss
        fallback = _fallback("interior", plan, kernel, shape, settings)
    is_iterative = plan.engine == "numpy" and shape.is_wide
    return plan.changed(first_budget=max(steps, 1.0), fallback=fallback, is_iterative=is_iterative)


def _gradient(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    algorithm: AlgorithmName = "linear" if is_linear(kernel) else "lagrangian"
    return plan.changed(fallback=_fallback(algorithm, plan, kernel, shape, settings))


def _tall(plan: Plan, kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    """Its parts are its working sets, and its fallback solves them. NumPy does the rest."""
    rows = _chosen(settings.given.working_set, part_size(shape.all_rows, int(shape.features)))
    fallback = _fallback("linear", plan, kernel, shape, settings)
    return plan.changed(
        engine="numpy",
        padded_rows=0,
        working_set=max(2, min(rows, shape.rows // 2)),
        fallback=fallback,
    )


SIZES: dict[AlgorithmName, Callable[[Plan, Kernel, Shape, Settings], Plan]] = {
    "small": _small,
    "interior": _interior,
    "batched": _batched,
    "decomposition": _decomposition,
    "gradient": _gradient,
    "lagrangian": _lagrangian,
    "linear": _linear,
    "tall": _tall,
}
