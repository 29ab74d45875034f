"""The default simulations stop at a settled verdict, and only then."""

import numpy as np
import pytest

import tensornormal as tn
from tensornormal.diagnostics import runner
from tensornormal.inference import simulation


@pytest.fixture(autouse=True)
def short_first_stage(monkeypatch):
    monkeypatch.setattr(simulation, "FIRST_STAGE_CELL_BUDGET", 0)


def fit_noise(outlier_size=0.0, seed=0):
    data = np.random.default_rng(seed).standard_normal((20, 4, 3))
    data[7, 2, 1] += outlier_size
    return tn.fit(data, 0, covariance="identity")


def test_a_clear_rejection_stops_after_the_first_stage_and_flags_the_outlier():
    checks = tn.diagnose(fit := fit_noise(12))
    assert (checks.record.success_count, checks.p_value) == (99, 0.01)
    assert "settled after 99 of 999 simulations" in " ".join(checks.notes)
    assert checks.outliers.query("kind == 'cell'")["labels"].tolist() == [{0: 7, 1: 2, 2: 1}]
    assert checks.table.equals(tn.diagnose(fit, n_simulations=99).table)


def test_an_explicit_count_is_honored():
    checks = tn.diagnose(fit_noise(12), n_simulations=299)
    assert (checks.record.success_count, checks.p_value) == (299, 1 / 300)


def test_only_a_large_p_value_stops_a_true_model_early():
    fits = [fit_noise(seed=seed) for seed in range(5, 9)]
    expected = [99 if tn.diagnose(fit, n_simulations=99).p_value >= 0.5 else 999 for fit in fits]
    assert {*expected} == {99, 999}
    assert [tn.diagnose(fit).record.success_count for fit in fits] == expected


def test_both_stages_are_independent_of_the_job_count(monkeypatch):
    monkeypatch.setattr(runner, "SETTLED_SCORE_RATIO", np.inf)
    serial, parallel = (tn.diagnose(fit_noise(12), n_jobs=count) for count in (1, 2))
    assert serial.record.success_count == 999
    assert serial.table.equals(parallel.table)
