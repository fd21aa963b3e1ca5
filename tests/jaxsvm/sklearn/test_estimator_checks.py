"""scikit-learn's checks of an estimator."""

import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm.sklearn import (
    SVC,
    SVDD,
    SVR,
    LinearSVC,
    LinearSVR,
    NuSVC,
    NuSVR,
    OneClassSVM,
    QuantileSVR,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


def expected_failures(estimator):
    """scikit-learn's NuSVC fails this check too."""
    reason = "class weights of 1000 and 0.0001 make nu infeasible"
    return {"check_class_weight_classifiers": reason} if isinstance(estimator, NuSVC) else {}


@parametrize_with_checks(
    [
        SVC(),
        NuSVC(),
        SVR(),
        NuSVR(),
        OneClassSVM(),
        SVDD(),
        QuantileSVR(),
        LinearSVC(),
        LinearSVC(loss="hinge"),
        LinearSVR(),
    ],
    expected_failed_checks=expected_failures,
    xfail_strict=True,
)
def test_estimator_check(estimator, check):
    if isinstance(estimator, NuSVC) and "sample_weight_equivalence" in check.func.__name__:
        # These checks' classes have 3 and 14 rows, for which no nu above 6 / 17 is feasible.
        estimator = clone(estimator).set_params(nu=0.3)
    check(estimator)
