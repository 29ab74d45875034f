"""The display of progress."""

import io
import sys

from tensornormal.report import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_count_displays_the_time_remaining(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", iter([100, 130]).__next__)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with progress.show_progress("Simulating") as on_progress:
        on_progress("20 of 100")
    assert "20 of 100 (30 s elapsed, about 2 min 0 s remaining)" in terminal.getvalue()


def test_a_second_run_is_timed_from_the_end_of_the_first():
    estimator = progress.RemainingTimeEstimator()
    assert estimator.estimate_seconds(10, 10, elapsed=50) == 0
    assert estimator.estimate_seconds(2, 10, elapsed=52) == 8
