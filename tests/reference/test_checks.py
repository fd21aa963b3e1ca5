import pytest

import reference


class Untouchable:
    def __len__(self):
        return 100_000

    def __array__(self, *args, **kwargs):
        raise AssertionError("the data was read")


@pytest.mark.parametrize(
    "call",
    [
        reference.solve_hard_margin,
        reference.dual_qp,
        reference.solve_dual,
        reference.solve_svr,
        reference.solve_nu_svc,
        reference.solve_nu_svr,
        reference.solve_one_class,
        reference.kernels.linear,
        lambda X, Z: reference.kernels.rbf(X, Z, 1.0),
    ],
)
def test_too_many_rows_are_refused_before_they_are_read(call):
    with pytest.raises(ValueError, match=r"100,000 rows.*limit is.*74\.5 GiB.*jaxsvm\.fit_svc"):
        call(Untouchable(), Untouchable())
