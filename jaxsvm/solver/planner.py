"""The choice of an engine and an algorithm for some problems. `sizes.py` fills in the rest."""

from jaxsvm.backend.arrays import bucket
from jaxsvm.backend.devices import ACCELERATOR_TILE_SCALE, PRODUCTS_PER_ENTRY, leaves_host
from jaxsvm.backend.forks import can_run_jax
from jaxsvm.backend.threads import MOST_WORKERS
from jaxsvm.backend.types import Engine
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import is_built_in
from jaxsvm.kernels.blocks import has_product_form
from jaxsvm.kernels.engines import choose_engine
from jaxsvm.kernels.inner_product import NormalisedKernel, Polynomial, is_linear
from jaxsvm.kernels.precomputed import is_linear_with_ridge
from jaxsvm.solver.plan import (
    ANY_PLAN,
    COPIES,
    FINEST_ACCURACY,
    MANY,
    TINY_ROWS,
    AlgorithmName,
    Plan,
    Settings,
    Shape,
)
from jaxsvm.solver.sizes import SIZES, part_size

_FLOAT32_ACCURACY = 1e-3  # of `tol`: about all that a float32 model can show
_SMALL_VARIABLES = 1024  # beyond this, most of the whole Gram matrix would go unused
_FLOAT32_VARIABLES = 700  # from here, a float32 matrix saves more than its float64 check costs
_BATCHED_VARIABLES = 2600  # beyond this, shrinking saves more than a batch or a stored matrix does
_COMPILED_STEP_VARIABLES = 6000  # the same, if the steps are compiled
_TALL_ROWS = 50_000  # below this, solving the parts takes as long as solving the whole
_MANY_SPARSE_ROWS = 10_000  # with fewer, the interior-point method is the quicker
# With more rows, or shorter ones as of categories, the dual is too near singular for "gradient".
_ROWS_FOR_EACH_COLUMN, _LEAST_ROW_LENGTH = 4, 24
_LEAST_STEPS = 1000  # with a lower `max_iter`, only "linear" is sure to have a good iterate
# From these seconds of work in NumPy, it pays to compile the whole solver, or only its SMO step.
_REPAYS_FROM, _STEPS_REPAY_FROM = 4.5, 1.0


def make_plan(kernel: Kernel, shape: Shape, settings: Settings) -> Plan:
    """The plan for these problems. It depends on no clock, and on nothing that ran before."""
    given, sharded = settings.given, settings.devices > 0 and shape.rows > TINY_ROWS
    compiles_steps = _compiles_steps(kernel, shape, settings)
    has_ridge = (
        is_linear_with_ridge(kernel)
        and not settings.traced
        and given.algorithm in ("auto", "gradient", "lagrangian")
    )
    engine = "numpy" if compiles_steps or has_ridge else _engine(kernel, shape, settings)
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
        compiles_steps=compiles_steps,
        sharded=sharded,
        memory=memory,
        accuracy=_accuracy(shape, settings),
        tile_scale=_tile_scale(kernel, shape, settings) if engine == "xla" else 1,
    )
    algorithm = "decomposition" if sharded else _algorithm(kernel, shape, settings, plan)
    if has_ridge:
        algorithm = "gradient" if _suits_gradient(shape, settings) else "lagrangian"
    if given.algorithm != "auto" and not sharded and shape.rows >= 4:
        algorithm = _checked(given.algorithm, kernel, shape, settings, engine)
    return SIZES[algorithm](plan.changed(algorithm=algorithm), kernel, shape, settings)


def _accuracy(shape: Shape, settings: Settings) -> float:
    """On tiny data further digits cost little, and make the order of the rows irrelevant."""
    if shape.all_rows > TINY_ROWS or shape.all_sets >= 4 * MANY:
        return 1.0
    return _FLOAT32_ACCURACY if settings.in_float32 else FINEST_ACCURACY


def _tile_scale(kernel: Kernel, shape: Shape, settings: Settings) -> int:
    entries = work_in_entries(kernel, shape.rows, shape.features)
    on_accelerator = (
        settings.accelerator if settings.traced else leaves_host(entries, shape.features)
    )
    return ACCELERATOR_TILE_SCALE if on_accelerator else 1


def _engine(kernel: Kernel, shape: Shape, settings: Settings) -> Engine:
    # NumPy's linear algorithms finish before XLA's have compiled and run, even on a million rows.
    problems = 0 if is_linear(kernel) else shape.row_sets * shape.sharing * shape.repeats
    entries = problems * shape.rows**2
    # The times are NumPy's on two cores. Wide products and batches gain little from XLA.
    if shape.sparse:
        seconds = entries * 1.5e-8
    elif shape.is_costly:
        seconds = 0
    else:
        # The other kernels need exp or tanh in float64, which is slow in NumPy.
        is_quick = has_product_form(kernel) or isinstance(kernel, Polynomial | NormalisedKernel)
        seconds = problems * shape.rows * 5e-6 + entries * (2.5e-10 if is_quick else 8e-9)
    repays = seconds >= _REPAYS_FROM and not _suits_batch(shape)
    chosen = settings.compile if settings.given.engine == "auto" else settings.given.engine == "xla"
    products = entries * (shape.features + PRODUCTS_PER_ENTRY)
    return choose_engine(kernel, chosen, repays, products, settings.traced or settings.devices > 0)


def _compiles_steps(kernel: Kernel, shape: Shape, settings: Settings) -> bool:
    """Whether many problems on one stored matrix repay the compiling of their SMO steps alone."""
    variables, problems = shape.variables, shape.sharing * shape.repeats
    is_free = settings.compile is None and settings.given == ANY_PLAN and not settings.devices
    suits = shape.all_sets == 1 and not is_linear(kernel) and shape.table_fits(settings.memory)
    # With more variables, shrinking pays, unless that computes costly kernel values again, or
    # active-set steps leave little for SMO to do.
    suits = suits and (variables <= _COMPILED_STEP_VARIABLES or shape.is_costly or shape.is_path)
    seconds = problems * variables * (6e-6 + 1.4e-9 * variables)  # at a step for each variable
    suits = suits and is_free and not settings.traced and is_built_in(kernel) and problems >= MANY
    return suits and seconds >= _STEPS_REPAY_FROM and can_run_jax()


def _suits_batch(shape: Shape) -> bool:
    is_many = shape.all_sets * shape.sharing >= MANY
    return is_many and shape.variables <= _BATCHED_VARIABLES


def _suits_gradient(shape: Shape, settings: Settings) -> bool:
    is_wide = shape.sparse and shape.rows <= _ROWS_FOR_EACH_COLUMN * shape.columns
    is_text = is_wide and shape.features >= _LEAST_ROW_LENGTH
    return is_text and shape.rows > TINY_ROWS and settings.max_steps >= _LEAST_STEPS


def _algorithm(kernel: Kernel, shape: Shape, settings: Settings, plan: Plan) -> AlgorithmName:
    variables, in_numpy = shape.variables, plan.engine == "numpy"
    is_small = variables <= _SMALL_VARIABLES and COPIES * 8 * variables**2 <= plan.memory
    if plan.compiles_steps:
        return "batched"
    can_store = is_small or shape.table_fits(plan.memory)
    if (
        in_numpy
        and _suits_batch(shape)
        and plan.accuracy == 1
        and (can_store or not shape.is_costly)
    ):
        return "batched"
    if shape.rows <= TINY_ROWS:
        return "small"
    if not is_linear(kernel):
        # NumPy has a cost for each round, so the whole matrix stays the quicker for longer.
        fits = variables <= _BATCHED_VARIABLES and 16 * variables**2 <= plan.memory
        is_quicker = not is_small or variables > _FLOAT32_VARIABLES or shape.all_sets > 1
        if in_numpy and fits and is_quicker and (shape.all_sets > 1 or not shape.is_costly):
            return "batched"
        return "small" if is_small else "decomposition"
    if settings.traced or settings.max_steps < _LEAST_STEPS:
        return "linear"
    if in_numpy and _suits_gradient(shape, settings):
        return "gradient"
    if in_numpy and settings.is_warm:  # the interior-point methods cannot start from a model
        return "lagrangian"
    if not shape.sparse and shape.rows >= max(
        _TALL_ROWS, 3 * part_size(shape.rows, int(shape.features))
    ):
        return "tall"
    is_long = shape.sparse and shape.rows >= _MANY_SPARSE_ROWS
    if in_numpy and (shape.is_narrow(plan.memory) or is_long):
        return "lagrangian"
    return "small" if in_numpy and is_small else "linear"


def _checked(
    algorithm: AlgorithmName, kernel: Kernel, shape: Shape, settings: Settings, engine: Engine
) -> AlgorithmName:
    takes_ridge = algorithm in ("gradient", "lagrangian") and not settings.traced
    is_suited = is_linear(kernel) or (takes_ridge and is_linear_with_ridge(kernel))
    if algorithm in ("gradient", "lagrangian", "linear", "tall") and not is_suited:
        squared = " with a loss that is not squared" if is_linear_with_ridge(kernel) else ""
        where = " under a transform" if squared and algorithm in ("gradient", "lagrangian") else ""
        raise ValueError(f"The algorithm {algorithm!r} needs the Linear kernel{squared}{where}.")
    if algorithm == "gradient" and engine == "xla":
        raise ValueError("The algorithm 'gradient' cannot be compiled.")
    if shape.sparse and algorithm == "tall":
        raise ValueError("The algorithm 'tall' needs dense rows.")
    if shape.sparse and algorithm == "lagrangian" and engine == "xla":
        raise ValueError("The algorithm 'lagrangian' needs dense rows when it is compiled.")
    if algorithm == "tall" and settings.traced:
        raise ValueError("The algorithm 'tall' cannot run under a transform.")
    return algorithm


def work_in_entries(kernel: Kernel, rows: int, features: float) -> float:
    """About the most kernel entries that one problem computes, or as many that take as long."""
    # The linear algorithm takes about 30 steps, each of which multiplies all pairs of features.
    return rows * (30 * features if is_linear(kernel) else rows)
