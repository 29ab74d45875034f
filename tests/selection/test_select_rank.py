"""Choosing the rank of a CP or Tucker mean."""

import json
import warnings
from functools import reduce
from importlib import import_module

import dense
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.cli import main

SHAPE = (20, 15, 12)
NOISE_FACTORS = {
    "white": [np.eye(size) for size in SHAPE],
    "ar1": [dense.build_ar1(size, 0.7) for size in SHAPE],
    "unequal": [np.diag(np.geomspace(0.3, 3, size)) for size in SHAPE],
}


def draw_cp_data(rank, noise="white", observation_count=1, seed=0):
    """Return noise plus a CP mean whose RMS is 0.8 times that of the noise."""
    rng = np.random.default_rng(seed)
    signal = np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, rank)) for size in SHAPE))
    x = dense.draw_observations(
        dense.build_centered_parameters(*NOISE_FACTORS[noise]), observation_count, seed + 100
    )
    x += signal * 0.8 * x.std() / signal.std()
    return x if observation_count > 1 else x[0]


def run_selection(x, ranks=range(1, 5), model="cp", **options):
    return tn.select_rank(x, ranks, model, **{"n_simulations": 79} | options)


@pytest.fixture(scope="module")
def selection():
    return run_selection(draw_cp_data(2, "ar1"), range(1, 4))


@pytest.mark.parametrize(("rank", "noise"), [(2, "white"), (3, "ar1"), (4, "unequal")])
def test_the_true_rank_is_found(rank, noise):
    selection = run_selection(draw_cp_data(rank, noise), range(1, rank + 2))
    assert selection.rank == rank
    assert type(selection.rank) is int
    assert "unclear" not in selection.reason
    assert selection.table.core_consistency[rank] > 90
    assert selection.table.stability[rank] > 0.8


def test_the_table_has_the_fit_and_raw_error_of_each_rank(selection):
    assert list(selection.table.index) == list(selection.fits) == [1, 2, 3]
    for rank, fit in selection.fits.items():
        assert len(fit.mean_model.weights) == rank
        tolerance = 1e-6 if rank == selection.rank else 0.02  # the other rows come from short fits
        error = np.sqrt(np.mean(fit.residuals**2))
        assert selection.table.error[rank] == pytest.approx(error, rel=tolerance)
    assert selection.table.bic[2] == pytest.approx(selection.fits[2].bic, abs=0.5)
    assert selection.reason in " ".join(str(selection).split())


def test_adjusted_errors_share_the_covariance_of_the_chosen_rank(selection):
    parameters = dense.get_parameters(selection.fits[selection.rank].distribution)
    for rank, fit in selection.fits.items():
        whitened = fit.residuals[None]
        for mode, factor in enumerate(parameters.covariances):
            whitened = dense.multiply_mode(whitened, dense.compute_matrix_power(factor, -0.5), mode)
        assert selection.table.adjusted_error[rank] == pytest.approx(
            np.sqrt(np.mean(whitened**2) / parameters.scale),
            rel=1e-6 if rank == selection.rank else 0.02,
        )
    assert selection.table.adjusted_error.is_monotonic_decreasing


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_units_and_threads_change_nothing(selection, unit):
    other = run_selection(draw_cp_data(2, "ar1") * unit, range(1, 3), n_jobs=1)
    assert other.rank == selection.rank
    assert_allclose(other.table.error / unit, selection.table.error[:2], rtol=1e-4)
    columns = ["adjusted_error", "leftover", "p_value", "stability", "core_consistency"]
    assert_allclose(other.table[columns], selection.table[columns][:2], rtol=1e-2)


def draw_tucker_data(seed):
    rng = np.random.default_rng(seed)
    bases = [rng.standard_normal((size, 3)) for size in SHAPE]
    x = np.einsum("pqr,ap,bq,cr->abc", rng.standard_normal((3, 3, 3)), *bases)
    return x / x.std() + rng.standard_normal(SHAPE)


def test_an_unstable_component_is_not_chosen_with_confidence():
    selection = run_selection(draw_tucker_data(0), model="tucker")
    assert selection.table.stability[4] < 0.5
    assert selection.rank == 3 or "unclear" in selection.reason


def test_the_true_tucker_rank_is_found():
    selection = run_selection(draw_tucker_data(1), model="tucker")
    assert selection.rank == 3
    assert selection.fits[3].mean_model.core.shape == (3, 3, 3)


def test_replicates_and_the_options_of_a_fit():
    selection = run_selection(
        draw_cp_data(2, "ar1", observation_count=3), range(1, 4), sample_dim=0, covariance="ar1"
    )
    assert selection.rank == 2
    assert_allclose(
        selection.fits[2].distribution.covariances[1], NOISE_FACTORS["ar1"][1], atol=0.03
    )


def test_cells_with_a_missing_value_code_are_excluded():
    x = draw_cp_data(2)
    missing_mask = np.random.default_rng(0).random(SHAPE) < 0.15
    selection = run_selection(
        np.where(missing_mask, -999, x), range(1, 4), missing=-999, covariance="identity"
    )
    assert selection.rank == 2
    residual = (x - selection.fits[2].fitted)[~missing_mask]
    assert selection.table.error[2] == pytest.approx(np.sqrt(np.mean(residual**2)))
    assert selection.table.adjusted_error[2] == pytest.approx(1, abs=1e-3)


def test_the_rank_of_a_matrix_is_found():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 2)) @ rng.standard_normal((2, 30)) + rng.standard_normal((40, 30))
    assert run_selection(x).rank == 2


def test_a_tensor_without_noise():
    rng = np.random.default_rng(0)
    selection = run_selection(
        np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 2)) for size in (8, 7, 6)))
    )
    assert selection.rank == 2


@pytest.mark.parametrize("model", ["cp", "tucker"])
@pytest.mark.parametrize("noise", NOISE_FACTORS)
def test_pure_noise_has_rank_zero(noise, model):
    x = dense.draw_observations(dense.build_centered_parameters(*NOISE_FACTORS[noise]), 1)[0]
    selection = run_selection(x, [1, 2], model)
    assert selection.rank == 0
    assert list(selection.table.index) == list(selection.fits) == [0, 1, 2]
    assert not selection.fits[0].fitted.any()
    assert selection.table.error[0] == pytest.approx(np.sqrt(np.mean(x**2)))
    assert selection.table.adjusted_error[0] == pytest.approx(1, abs=1e-3)
    assert "No component" in selection.reason


def test_rank_zero_can_be_listed():
    selection = run_selection(draw_cp_data(2), range(3))
    assert selection.rank == 2
    assert list(selection.table.index) == list(selection.fits) == [0, 1, 2]
    assert selection.table.p_value[0] <= 0.025


def test_rank_zero_alone_is_unclear_if_the_data_has_a_component():
    selection = run_selection(draw_cp_data(2), [0], covariance="identity")
    assert selection.rank == 0
    assert "unclear" in selection.reason


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("shape", "true_rank", "strength"),
    [((20, 15), 0, 1), ((60, 5), 1, 1.2), ((60, 8), 4, 10), ((12, 10, 8), 1, 30)],
    ids=["offset", "matrix", "above the ranks tried", "tensor"],
)
def test_a_component_that_the_covariance_can_absorb_rules_out_rank_zero(
    shape, true_rank, strength, seed
):
    rng = np.random.default_rng(seed)
    terms = (reduce(np.multiply.outer, map(rng.standard_normal, shape)) for _ in range(true_rank))
    signal = sum(terms) if true_rank else np.ones(shape)
    x = strength * signal / np.sqrt(np.mean(signal**2)) + rng.standard_normal(shape)
    assert run_selection(x, range(3), n_simulations=39).rank > 0


def test_the_command_reports_rank_zero(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).standard_normal((12, 4, 3)))
    command_line = "report x.npy --simulations 19 -o report.html --json results.json"
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert "Rank 0." in result.stdout
    assert "0 (chosen)" in (tmp_path / "report.html").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["ranks"]["rank"], results["fit"]["mean"]) == (0, "zero")


def test_unconverged_fits_give_no_warning_and_leave_the_filters_unchanged(monkeypatch):
    x = draw_cp_data(2, "ar1")
    run_selection(x, [1], n_simulations=39, max_iter=1)  # first imports may add filters
    filters, snapshots = list(warnings.filters), []
    fit_module = import_module("tensornormal.api.fit_request")
    original_fit_model = fit_module.fit_model

    def record_filters(*arguments):
        snapshots.append(list(warnings.filters))
        return original_fit_model(*arguments)

    monkeypatch.setattr(fit_module, "fit_model", record_filters)
    with warnings.catch_warnings(record=True) as caught_warnings:
        selection = run_selection(x, [3], n_simulations=39, max_iter=1, tol=1e-14)
    assert not selection.fits[3].converged
    assert not caught_warnings
    assert snapshots[0] == filters


def test_fits_are_those_of_fit_whenever_they_are_read():
    x = draw_cp_data(2, "unequal")
    expected = tn.fit(x, mean=tn.CP(1))
    selection = run_selection(x, [1, 2])
    x[:] = 0
    assert selection.fits[1] is selection.fits[1]
    assert selection.fits[1].log_likelihood == expected.log_likelihood
    assert 3 not in selection.fits


@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_scatter_ridge_is_not_a_component(nonnegative):
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 24)[:, None]
    peaks = np.exp(-(((grid - [0.3, 0.7]) / 0.2) ** 2))
    x = np.einsum("ir,jr,kr->ijk", rng.uniform(size=(8, 2)), peaks, peaks[::2, ::-1])
    x += 0.05 * np.exp(-(((grid - grid[::2].T) / 0.04) ** 2)) + 0.003 * rng.normal(size=x.shape)
    selection = run_selection(x, [1, 2, 3], nonnegative=nonnegative)
    assert selection.rank == 2
    assert selection.table.p_value[2] <= 0.025
    assert bool(selection.fits[2].record.model.mean.nonnegative_modes) == nonnegative


def test_ranks_that_are_all_too_low_leave_the_evidence_unclear():
    selection = run_selection(draw_cp_data(4), [1, 2])
    assert selection.rank in (1, 2)
    assert "unclear" in selection.reason


def test_ranks_that_are_all_too_high_leave_the_evidence_unclear():
    assert "unclear" in run_selection(draw_cp_data(1), [2, 3]).reason


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": []},
        {"ranks": 3},
        {"ranks": [1.5]},
        {"ranks": [-1]},
        {"model": "pca"},
        {"mean": "free"},
        {"model": "tucker", "nonnegative": True},
        {"nonnegative": ["depth"]},
    ],
    ids=str,
)
def test_bad_arguments_are_rejected(options):
    with pytest.raises(tn.InputError):
        tn.select_rank(draw_cp_data(1), **options)


@pytest.mark.parametrize("option", ["--mean cp:auto", ""])
def test_the_command_chooses_the_rank(option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x = np.einsum("ar,br,cr->abc", *(rng.standard_normal((size, 2)) for size in (8, 7, 6)))
    np.save("x.npy", x + 0.2 * rng.standard_normal(x.shape))
    command_line = f"report x.npy --covariance identity --simulations 19 {option}"
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0
    assert "Rank 2." in result.stdout
    assert "leftover_rank" in result.stdout
