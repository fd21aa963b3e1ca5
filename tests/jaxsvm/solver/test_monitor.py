"""The pace of compiled calls, on a clock that the test moves."""

import pytest

from jaxsvm.solver import monitor

RATE = 1000  # work in a second


@pytest.mark.parametrize(("time_limit", "longest"), [(None, 1.5), (1.0, 0.25)])
def test_calls_that_end_early_do_not_lengthen_later_ones(monkeypatch, time_limit, longest):
    now = 0.0
    monkeypatch.setattr(monitor.time, "monotonic", lambda: now)
    pace = monitor.Pace(monitor.Monitor(progress=False, time_limit=time_limit), 10)
    for most in [5] * 30 + [10**9] * 20:
        done = min(pace.begin(), most)
        assert done / RATE <= 1.5
        now += done / RATE
        pace.end(done)
    assert pace.begin() / RATE == pytest.approx(longest, rel=1e-3)
