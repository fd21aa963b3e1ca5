"""Tools for property tests: Hypothesis strategies for data, and checks of kernels and of models.

Only the strategies need Hypothesis.
"""

from jaxsvm.testing.checks import check_kernel, check_kkt, kkt_violation
from jaxsvm.testing.quirks import (
    messy,
    wide_weights,
    with_distant_groups,
    with_duplicates,
    with_heavy_tails,
    with_missing_codes,
    with_offset,
    with_one_hot_columns,
    with_weak_signal,
)
from jaxsvm.testing.strategies import overlapping_data, regression_data, separable_data

__all__ = [
    "check_kernel",
    "check_kkt",
    "kkt_violation",
    "messy",
    "overlapping_data",
    "regression_data",
    "separable_data",
    "wide_weights",
    "with_distant_groups",
    "with_duplicates",
    "with_heavy_tails",
    "with_missing_codes",
    "with_offset",
    "with_one_hot_columns",
    "with_weak_signal",
]
