"""The SVM tests inside the installed scikit-learn, run with our five classes in place of theirs.

Each passes, or fails just as its entry in DIFFERENCES says. One that starts to pass is an error.
"""

import functools
import importlib.util
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import sklearn.svm
import sklearn.svm.tests.test_svm  # test_sparse imports it, which must not happen under the patch

import jaxsvm.sklearn

pytestmark = pytest.mark.usefixtures("quick_compilation")

NAMES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM")
PAGE = Path(__file__).parents[3] / "docs" / "scikit-learn.md"


class Difference(NamedTuple):
    topic: str  # its row in the table of the documentation
    failure: str  # a pattern for the exception
    applies: Callable = lambda **_: True
    by_rounding: bool = False  # whether it passes depends on the machine's last digit


NEGATIVE = Difference(
    "Negative weights", "must not be negative", lambda sample_weight, **_: min(sample_weight) < 0
)
# These stop after a step or two. Breaking a tie the other way, ours is then at the optimum.
FINISHES_SOONER = Difference("Solver's path", "DID NOT WARN")
DIFFERENCES = {
    f"test_svm__test_{name}": difference
    for name, difference in {
        "svc_ovr_tie_breaking": Difference("Tied votes", "assert not"),
        "probability_raises_futurewarning": Difference("Probabilities", "DID NOT WARN"),
        "svc_nusvc_probA_probB_deprecated": Difference("Probabilities", "DID NOT WARN"),
        "negative_weights_svc_leave_just_one_label": NEGATIVE,
        "negative_weights_svc_leave_two_labels": NEGATIVE,
        "negative_weight_equal_coeffs": NEGATIVE,
        "svr_errors": Difference("Bad Gram matrix", r"has shape \(1, 1\)"),
        "svc_nonfinite_params": Difference("Error messages", "overflow"),
        "tweak_params": Difference("Private attributes", r"ACTUAL: array\(\[1\]\)"),
        "custom_kernel_not_array_input": Difference(
            "Solver's path", r"assert (\d\.\d{14})\d* == \1", by_rounding=True
        ),
        "gamma_scale": Difference("Private attributes", "'_gamma'"),
        "svc_raises_error_internal_representation": Difference(
            "Private attributes", "'_n_support'"
        ),
        "libsvm_convergence_warnings": FINISHES_SOONER,
    }.items()
} | {"test_sparse__test_timeout": FINISHES_SOONER}


@pytest.fixture
def global_random_seed():
    return 42  # scikit-learn's default


def load(module_name):
    """A private copy of a test module, in which the five names mean our classes."""
    ours = {name: getattr(jaxsvm.sklearn, name) for name in NAMES}
    spec = importlib.util.find_spec(f"sklearn.svm.tests.{module_name}")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.multiple(sklearn.svm, **ours):
        spec.loader.exec_module(module)
    module.svm = SimpleNamespace(**vars(sklearn.svm) | ours)
    return module


def expecting(difference, test):
    @functools.wraps(test)
    def run(**arguments):
        if not difference.applies(**arguments):
            return test(**arguments)
        try:
            test(**arguments)
        except (Exception, pytest.fail.Exception) as error:
            if not re.search(difference.failure, str(error)):
                raise
            pytest.xfail(f"deliberate difference: {difference.topic}")
        assert difference.by_rounding, "This listed difference no longer shows."

    return run


def borrow(module_name):
    """The module's tests that name one of the five classes."""
    for name, test in vars(load(module_name)).items():
        if not (name.startswith("test_") and inspect.isfunction(test)):
            continue
        if re.search(rf"\b({'|'.join(NAMES)})\b", inspect.getsource(test)):
            marks = getattr(test, "pytestmark", [])
            test.pytestmark = [mark for mark in marks if mark.name != "thread_unsafe"]
            name = f"{module_name}__{name}"
            yield name, expecting(DIFFERENCES[name], test) if name in DIFFERENCES else test


BORROWED = dict([*borrow("test_svm"), *borrow("test_sparse")])
globals().update(BORROWED)


def test_the_borrowed_tests_use_our_classes():
    assert len(BORROWED) >= 60
    for test in BORROWED.values():
        assert inspect.unwrap(test).__globals__["svm"].SVC is jaxsvm.sklearn.SVC
    assert sklearn.svm.tests.test_svm.SVR is sklearn.svm.SVR is not jaxsvm.sklearn.SVR


def test_each_difference_is_of_a_real_test_and_is_documented():
    assert set(DIFFERENCES) <= set(BORROWED)
    page = PAGE.read_text(encoding="utf-8")
    assert [topic for topic, *_ in DIFFERENCES.values() if f"\n| {topic} |" not in page] == []
