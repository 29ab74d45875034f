"""Iterative conditioning, forced on problems that exact conditioning can check."""

import re

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_missing_density import (
    apply_missing_pattern,
    build_parameters,
    compute_expected_scatter,
    compute_reference,
    draw_on_support,
    mask_cells,
)

import tensornormal as tn
from tensornormal.covariance.factors.ar1 import AR1
from tensornormal.covariance.factors.exchangeable import Exchangeable
from tensornormal.covariance.factors.known import build_known_factor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.missing.pattern import MissingPattern
from tensornormal.missing.results import ConditioningOutputs
from tensornormal.naming import AxisNames


@pytest.fixture
def force_iterative(monkeypatch):
    """Return a function that disables exact conditioning."""
    return lambda: monkeypatch.setattr("tensornormal.missing.pattern.MAX_BLOCK_SIZE", 0)


def parse_standard_error(text):
    return float(re.search(r"standard error of (\d[\d.e+-]*\d|\d)", text)[1])


@pytest.mark.parametrize("pattern", [0.01, 0.3, 0.95, "fibers", "slices", "band", "mixed"])
@pytest.mark.parametrize("kind", ["full", "one diagonal", "structured", "constant slice"])
def test_the_conditional_mean_and_the_norm_stay_exact(force_iterative, kind, pattern):
    force_iterative()
    parameters = build_parameters(kind)
    x, distribution = (
        apply_missing_pattern(draw_on_support(parameters, 5), pattern),
        tn.TensorNormal(*parameters),
    )
    expected = compute_reference(parameters, x)
    assert_allclose(distribution.mahalanobis_squared(x), expected.norm, rtol=1e-8, atol=1e-8)
    assert_allclose(distribution.condition(x).mean, expected.mean, atol=1e-7)


@pytest.mark.parametrize("pattern", [0.3, 0.9, "mixed"])
def test_the_log_density_lies_within_its_stated_error(force_iterative, pattern):
    force_iterative()
    parameters = build_parameters("full")
    x = apply_missing_pattern(draw_on_support(parameters, 10), pattern)
    with pytest.warns(tn.ApproximationWarning) as caught:
        actual = tn.TensorNormal(*parameters).logpdf(x)
    error, differences = (
        parse_standard_error(str(caught[0].message)),
        actual - compute_reference(parameters, x).logpdf,
    )
    assert error / 10 < abs(differences).max() < 4 * error
    assert (actual[np.isnan(x).all(axis=(1, 2, 3))] == 0).all()


@pytest.mark.parametrize("missing_fraction", [0.1, 0.3, 0.8])
def test_log_determinants_are_unbiased_and_within_their_errors(force_iterative, missing_fraction):
    factors = build_parameters("full").covariances
    covariance = Kronecker(tuple(build_known_factor(each, 0, AxisNames()) for each in factors))
    mask = np.random.default_rng(0).random((200, *covariance.shape)) < missing_fraction
    arguments = np.zeros(mask.shape), covariance, ConditioningOutputs(log_dets=True)
    expected = MissingPattern(mask).condition(*arguments).log_dets
    force_iterative()
    actual = MissingPattern(mask).condition(*arguments)
    errors, stated_error = actual.log_dets - expected, np.linalg.norm(actual.log_det_errors)
    assert abs(errors.sum()) < 3 * stated_error
    assert 0.6 < np.linalg.norm(errors) / stated_error < 1.15


@pytest.mark.parametrize("pattern", [0.3, 0.9, "slices"])
def test_deviations_and_scatter_are_accurate_to_ten_percent(force_iterative, pattern):
    force_iterative()
    parameters = build_parameters("full")
    x, distribution = (
        apply_missing_pattern(draw_on_support(parameters, 10), pattern),
        tn.TensorNormal(*parameters),
    )
    expected, missing_mask = compute_reference(parameters, x), np.isnan(x)
    with pytest.warns(tn.ApproximationWarning):
        ratios = distribution.condition(x).std[missing_mask] / expected.std[missing_mask]
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert ratios.std() < 0.1
    with pytest.warns(tn.ApproximationWarning):
        actual = distribution.scatter(x, 2)
    scatter = compute_expected_scatter(parameters, expected, 2)
    assert np.linalg.norm(actual - scatter) < 0.1 * np.linalg.norm(scatter)


def test_exact_and_iterative_draws_are_equal(force_iterative):
    parameters = build_parameters("full")
    x, distribution = mask_cells(draw_on_support(parameters, 3), 0.4), tn.TensorNormal(*parameters)
    expected = distribution.condition(x).sample(4, rng=0)
    force_iterative()
    assert_allclose(distribution.condition(x).sample(4, rng=0), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("mean", "covariance", "missing_fraction"),
    [
        ("free", "full", 0.3),
        ("free", ["diagonal", "ar1"], 0.3),
        ("constant", ["exchangeable", "ar1"], 0.6),
        ("zero", "ar1", 0.8),
        (tn.CP(1), "ar1", 0.3),
    ],
)
def test_a_fit_is_near_the_maximum_and_states_its_error(
    force_iterative, mean, covariance, missing_fraction
):
    parameters = dense.Parameters(
        np.full((5, 6), 2.0 * (mean != "zero")), [dense.build_ar1(size, 0.7) for size in (5, 6)], 1
    )
    x = mask_cells(dense.draw_observations(parameters, 80), missing_fraction)
    exact = tn.fit(x, 0, mean, covariance)
    force_iterative()
    fit = tn.fit(x, 0, mean, covariance, max_iter=100)
    true_log_likelihood = compute_reference(dense.get_parameters(fit.distribution), x).logpdf.sum()
    assert fit.converged
    # Sampling error alone costs half a unit for each parameter; the draws add a fraction of that.
    odds = missing_fraction / (1 - missing_fraction)
    assert -1e-4 < exact.log_likelihood - true_log_likelihood < 0.5 + 0.3 * odds * fit.n_parameters
    assert abs(fit.log_likelihood - true_log_likelihood) < 4 * parse_standard_error(
        " ".join(fit.notes)
    )
    assert not any("standard error" in note for note in exact.notes)


def test_the_stated_fraction_of_the_standard_error_holds_with_most_cells_missing(force_iterative):
    parameters = dense.build_centered_parameters(dense.build_ar1(5, 0.7), dense.build_ar1(6, 0.7))
    data_sets = [
        mask_cells(dense.draw_observations(parameters, 80, seed), 0.8, seed) for seed in range(6)
    ]
    max_log_likelihoods = [tn.fit(x, 0, "zero", "ar1").log_likelihood for x in data_sets]
    force_iterative()
    fits = [tn.fit(x, 0, "zero", "ar1", max_iter=100) for x in data_sets]
    fitted_parameters = [dense.get_parameters(fit.distribution) for fit in fits]
    true_log_likelihood = [
        actual.logpdf.sum()
        for actual in map(compute_reference, fitted_parameters, data_sets, strict=True)
    ]
    # An error of s standard errors in each of three parameters costs 3 s² / 2.
    error_ratio = np.sqrt(np.mean(np.subtract(max_log_likelihoods, true_log_likelihood)) * 2 / 3)
    stated_ratio = float(re.search(r"(\d+)% of their", " ".join(fits[0].notes))[1]) / 100
    assert error_ratio < 1.4 * stated_ratio


def test_a_fit_is_unbiased_and_repeatable(force_iterative):
    force_iterative()
    parameters = dense.build_centered_parameters(
        *(dense.build_ar1(size, 0.7) for size in (30, 25, 20))
    )
    x = mask_cells(dense.draw_observations(parameters, 1)[0], 0.3)
    fit, repeated_fit = (tn.fit(x, mean="zero", covariance="ar1", max_iter=100) for _ in range(2))
    assert_allclose([matrix[0, 1] for matrix in fit.distribution.covariances], 0.7, atol=0.02)
    assert fit.log_likelihood == repeated_fit.log_likelihood
    assert_array_equal(fit.impute().mean, repeated_fit.impute().mean)


def test_auto_selects_the_same_size_with_exact_and_iterative_conditioning(force_iterative):
    parameters = dense.build_centered_parameters(
        dense.build_ar1(12, 0.7), np.diag(np.geomspace(1, 30, 8)), np.eye(6)
    )
    x = mask_cells(dense.draw_observations(parameters, 1)[0], 0.3)
    expected = tn.fit(x, mean="zero").n_parameters
    force_iterative()
    assert tn.fit(x, mean="zero", max_iter=100).n_parameters == expected


def test_exact_relations_are_rejected_with_a_remedy(force_iterative):
    force_iterative()
    parameters = build_parameters("sums to zero")
    with pytest.raises(tn.InputError, match="Leave out one slice"):
        tn.TensorNormal(*parameters).logpdf(mask_cells(draw_on_support(parameters, 2), 0.3))


@pytest.mark.parametrize("structure", ["full", "ar1"])
@pytest.mark.parametrize("unit", [1.0, 1e-60])
def test_inexact_float32_solves_reach_the_same_fit(force_iterative, monkeypatch, structure, unit):
    force_iterative()
    x = unit * apply_missing_pattern(draw_on_support(build_parameters("full"), 30), 0.3)
    actual = tn.fit(x, 0, covariance=structure)
    monkeypatch.setattr("tensornormal.missing.iterative.RESUMED_ERROR_FRACTION", 0)
    monkeypatch.setattr("tensornormal.missing.iterative.MAX_FLOAT32_INFLATION", 0)
    expected = tn.fit(x, 0, covariance=structure)
    assert expected.distribution.kl_divergence(actual.distribution) < 1e-6 * x[0].size


def test_blocks_of_observations_reach_the_same_fit(force_iterative, monkeypatch):
    force_iterative()
    x = apply_missing_pattern(draw_on_support(build_parameters("full"), 30), 0.3)
    expected = tn.fit(x, 0, covariance="ar1")
    monkeypatch.setattr("tensornormal.linalg.parallel.BLOCK_CELLS", 1)
    monkeypatch.setattr("tensornormal.missing.iterative.BLOCK_CELLS", x.size // 4)
    actual = tn.fit(x, 0, covariance="ar1")
    assert expected.distribution.kl_divergence(actual.distribution) < 1e-6 * x[0].size
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4 * x.size)


def test_a_fit_avoids_the_cubic_scatter_of_a_long_structured_mode(monkeypatch):
    monkeypatch.setattr(Exchangeable, "get_uniform_precision", lambda factor: None)
    mask = np.random.default_rng(0).random((12, 4000, 3)) < 0.05
    covariance = Kronecker((Exchangeable(4000, 0.3), Exchangeable(3, 0.3)))
    assert MissingPattern(mask).is_exact(covariance)
    assert not MissingPattern(mask, is_repeated=True).is_exact(covariance)


def test_the_estimated_log_determinant_is_smooth_in_the_parameters(force_iterative):
    force_iterative()
    mask = np.random.default_rng(2).random((40, 20, 15)) < 0.3

    def estimate_log_det(rho):
        factors = AR1(np.arange(20), np.arctanh(rho)), AR1(np.arange(15), np.arctanh(0.5))
        result = MissingPattern(mask, is_repeated=True).condition(
            np.zeros(mask.shape), Kronecker(factors), ConditioningOutputs(log_dets=True)
        )
        return result.log_dets.sum()

    curvatures = np.diff([*map(estimate_log_det, np.linspace(0.73, 0.76, 16))], 2)
    assert np.ptp(curvatures) < 0.5
