"""One bootstrap serves several statistics."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensornormal as tn
from tensornormal.diagnostics.design import CheckDesign
from tensornormal.inference import bootstrap
from tensornormal.inference.bootstrap import draw_data_sets, run_bootstrap
from tensornormal.inference.intervals import ParameterErrors
from tensornormal.inference.likelihood_ratio import simulate_likelihood_ratios
from tensornormal.inference.simulation import Simulation
from tensornormal.results.envelopes import compute_energies

COUNT, SIMULATION_COUNT = 30, 300
MODEL = tn.fit(dense.draw_data(COUNT, (4, 3)), 0, "zero", "identity").record.model
DESIGN = CheckDesign(MODEL, COUNT, COUNT)


def run_statistics(statistics, job_count=1):
    simulation = Simulation(SIMULATION_COUNT, np.random.default_rng(0), job_count)
    return run_bootstrap(DESIGN.bootstrap_design, statistics, simulation)


def test_checks_plots_and_intervals_can_share_their_samples():
    statistics = [
        DESIGN.build_statistic(lambda residual: [residual.norms]),
        DESIGN.build_statistic(lambda residual: [compute_energies(residual, 1)]),
        ParameterErrors(MODEL, None),
    ]
    shared = run_statistics(statistics, job_count=2)
    assert (shared.success_count, shared.failure_count) == (SIMULATION_COUNT, 0)
    for statistic, batches in zip(statistics, shared.values, strict=True):
        for actual, expected in zip(batches, *run_statistics([statistic]).values, strict=True):
            assert_array_equal(actual, expected)


def test_error_of_the_log_scale_matches_its_chi_square_distribution():
    errors, cell_count = ParameterErrors(MODEL, None), COUNT * 12
    ((bias, deviation),) = errors.summarize(
        *run_statistics([errors]).values, SIMULATION_COUNT, COUNT
    )
    assert deviation[0] == pytest.approx(np.sqrt(2 / cell_count), rel=0.15)
    assert_allclose(bias, -1 / cell_count, atol=0.015)


def test_likelihood_ratios_refit_the_mean_of_both_models():
    data, rng = dense.draw_data(60, (4, 5)), np.random.default_rng(0)
    normal, t = (tn.fit(data, 0, family=name).record.model for name in ("normal", "t"))
    missing_mask = np.zeros(data.shape, bool)
    ratios = simulate_likelihood_ratios(normal, t, missing_mask, Simulation(19, rng, 1))
    assert abs(np.median(ratios)) < 1  # one parameter at its boundary


def test_a_member_that_fails_its_batch_costs_no_other_member(monkeypatch):
    def draw_with_nan(*arguments):
        data = draw_data_sets(*arguments)
        data[2, 0, 0, 0] = np.nan
        return data

    monkeypatch.setattr(bootstrap, "draw_data_sets", draw_with_nan)
    model = tn.fit(dense.draw_data(COUNT, (3, 4)), 0, tn.Tucker(1), "full").record.model
    simulation = Simulation(6, np.random.default_rng(0), 1)
    result = run_bootstrap(bootstrap.BootstrapDesign(model, COUNT), [], simulation)
    assert (result.success_count, result.failure_count) == (5, 1)
