"""CP with non-negative factors."""

from itertools import product

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import minimize

import tensornormal as tn
from tensornormal.decomposition.contraction import reconstruct_cp

SHAPE = (7, 6, 5)


def build_ar1(size, rho):
    return rho ** abs(np.subtract.outer(range(size), range(size)))


def build_dense(size, seed):
    root = np.random.default_rng(seed).standard_normal((size, size + 2))
    return root @ root.T / size


def draw_data(shape=SHAPE, rank=2, noise=0.1, seed=0, count=None):
    """Return data with sparse non-negative factors, so that some bounds are active."""
    rng = np.random.default_rng(seed)
    factors = [
        (rng.random((rank, size)) + 0.5) * (rng.random((rank, size)) < 0.7) for size in shape
    ]
    return reconstruct_cp(factors) + noise * rng.standard_normal(
        (count, *shape) if count else shape
    )


def hide_cells(data, fraction, seed=1):
    return np.where(np.random.default_rng(seed).random(data.shape) < fraction, np.nan, data)


def assert_feasible(fit, modes=(0, 1, 2)):
    model = fit.mean_model
    assert all(np.min(model.factors[mode]) >= 0 for mode in modes)
    assert np.all(np.diff(model.weights) <= 0)
    factors = [np.asarray(factor).T for factor in model.factors]
    values = reconstruct_cp([np.asarray(model.weights)[:, None] * factors[0], *factors[1:]])
    fitted = np.asarray(fit.fitted)
    np.testing.assert_allclose(np.broadcast_to(values, fitted.shape), fitted, atol=1e-10)


COVARIANCES = {
    "identity": "identity",
    "diagonal": "diagonal",
    "ar1": "ar1",
    "known": [build_ar1(7, 0.9), build_dense(6, 0), build_ar1(5, -0.6)],
}


@pytest.mark.parametrize("modes", [(0, 1, 2), (0, 2)])
@pytest.mark.parametrize(
    ("covariance", "missing_fraction"),
    [*product(COVARIANCES, [0, 0.15]), ("identity", 0.4), ("ar1", 0.4), ("known", 0.4)],
)
def test_generic_optimizer_cannot_improve_the_fit(covariance, modes, missing_fraction):
    data = hide_cells(draw_data(), missing_fraction)
    fit = tn.fit(data, mean=tn.CP(2, nonnegative=modes), covariance=COVARIANCES[covariance])
    assert fit.converged
    assert_feasible(fit, modes)
    is_observed = ~np.isnan(data).ravel()
    precision = np.linalg.inv(
        fit.distribution.dense_covariance(order="C")[is_observed][:, is_observed]
    )

    def compute_loss(vector):
        first, second, third = np.split(vector.reshape(-1, 2), np.cumsum(SHAPE)[:-1])
        residual = (np.einsum("ir,jr,kr->ijk", first, second, third) - data).ravel()[is_observed]
        weighted = np.zeros(data.size)
        weighted[is_observed] = precision @ residual
        weighted = weighted.reshape(SHAPE)
        gradients = [
            np.einsum("ijk,jr,kr->ir", weighted, second, third),
            np.einsum("ijk,ir,kr->jr", weighted, first, third),
            np.einsum("ijk,ir,jr->kr", weighted, first, second),
        ]
        return residual @ precision @ residual / 2, np.concat(gradients).ravel()

    model = fit.mean_model
    solution = np.concat([factor * model.weights ** (1 / 3) for factor in model.factors]).ravel()
    is_bounded = np.repeat([mode in modes for mode in range(3)], 2 * np.array(SHAPE))
    is_active = is_bounded & (solution == 0)
    loss, gradient = compute_loss(solution)
    assert is_active.any()
    assert gradient[is_active].min() > 0
    assert abs(gradient[~is_active]).max() < 2e-3 * gradient[is_active].max()
    bounds = [(0 if flag else None, None) for flag in is_bounded]
    for start in (solution, np.random.default_rng(0).random(solution.size)):
        result = minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-14)
        assert result.fun > loss - 1e-5


def test_inactive_constraint_gives_the_unconstrained_fit():
    rng = np.random.default_rng(0)
    data = reconstruct_cp([rng.random((2, size)) ** 2 + 0.1 for size in SHAPE])
    data += 1e-3 * rng.standard_normal(SHAPE)
    free, bounded = (
        tn.fit(data, mean=tn.CP(2, nonnegative=flag), covariance="ar1") for flag in (False, True)
    )
    np.testing.assert_allclose(bounded.fitted, free.fitted, atol=1e-6)
    assert bounded.record.parameter_count == free.record.parameter_count


def test_signs_move_to_a_mode_without_a_constraint():
    data = xr.DataArray(-draw_data(), dims=["sample", "emission", "excitation"])
    fit = tn.fit(data, mean=tn.CP(2, nonnegative=["sample", "excitation"]), covariance="identity")
    assert_feasible(fit, (0, 2))
    assert (fit.mean_model.factors["emission"].sum("emission") < 0).all()
    assert fit.residuals.std() < 0.1


def test_matrix_keeps_nonnegative_components():
    fit = tn.fit(draw_data((12, 9), 3), mean=tn.CP(3, nonnegative=True), covariance="identity")
    assert_feasible(fit, (0, 1))
    assert fit.residuals.std() < 0.1


@pytest.mark.parametrize("covariance", ["identity", "ar1"])
@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_units_do_not_change_the_factors(unit, covariance):
    first, second = (
        tn.fit(draw_data() * each, mean=tn.CP(2, nonnegative=True), covariance=covariance)
        for each in (1, unit)
    )
    for expected, actual in zip(first.mean_model.factors, second.mean_model.factors, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        np.testing.assert_array_equal(actual == 0, expected == 0)


def test_exact_data_is_fitted_exactly():
    data = draw_data(noise=0)
    fit = tn.fit(data, mean=tn.CP(2, nonnegative=True))
    np.testing.assert_allclose(fit.fitted, data, atol=1e-8)


@pytest.mark.parametrize("family", ["normal", "t"])
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_replicates(family, missing_fraction):
    data = hide_cells(draw_data(count=12), missing_fraction)
    fit = tn.fit(data, sample_dim=0, mean=tn.CP(2, nonnegative=True), family=family)
    assert fit.converged
    assert_feasible(fit)
    assert abs(fit.fitted[0] - draw_data(noise=0)).max() < 0.1


def test_null_direction_keeps_the_mean_on_the_support():
    data = draw_data(count=12)
    data[..., -1] = data[..., :-1].sum(axis=-1)
    fit = tn.fit(data, sample_dim=0, mean=tn.CP(2, nonnegative=True), covariance="full")
    assert_feasible(fit)
    np.testing.assert_allclose(fit.score(data).sum(), fit.log_likelihood)
    assert abs(fit.fitted[0] - data.mean(axis=0)).max() < 0.3


def test_search_separates_overlapping_peaks_in_a_large_tensor():
    rng, positions = np.random.default_rng(0), np.linspace(-2, 4, 40)
    truth = [rng.random((3, 15))]
    truth += [np.exp(-((positions[::step] - rng.permutation(3)[:, None]) ** 2)) for step in (1, 2)]
    data = reconstruct_cp(truth) + 0.1 * rng.standard_normal((15, 40, 20))
    searched, started = (
        tn.fit(data, mean=tn.CP(3, nonnegative=True, start=start), covariance="identity")
        for start in (None, [rows.T for rows in truth])
    )
    np.testing.assert_allclose(searched.fitted, started.fitted, atol=1e-4)


def test_active_bounds_are_not_parameters():
    fit = tn.fit(draw_data(), mean=tn.CP(2, nonnegative=True), covariance="identity")
    positive_count = sum(map(np.count_nonzero, fit.mean_model.factors))
    assert positive_count < 2 * sum(SHAPE)
    assert fit.record.parameter_count == positive_count - 2 * 2 + 1


def test_nesting():
    def create_mean(option):
        return tn.fit(draw_data(), mean=option, covariance="identity").record.model.mean

    options = {
        "zero": "zero",
        "constant": "constant",
        "all, 1": tn.CP(1, nonnegative=True),
        "all, 2": tn.CP(2, nonnegative=True),
        "first, 2": tn.CP(2, nonnegative=0),
        "none, 1": tn.CP(1),
        "none, 2": tn.CP(2),
    }
    means = {name: create_mean(option) for name, option in options.items()}
    expected_nulls = {
        "all, 2": {"zero", "all, 1", "all, 2"},
        "first, 2": {"zero", "constant", "all, 1", "all, 2", "first, 2"},
        "none, 2": {*options},
    }
    for name, expected in expected_nulls.items():
        contains = means[name].contains_model
        assert {null for null in means if contains(means[null], (1, *SHAPE))} == expected


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_added_component_keeps_the_constraint(covariance):
    data = draw_data(rank=3)
    lower, higher = (
        tn.fit(data, mean=tn.CP(rank, nonnegative=True), covariance=COVARIANCES[covariance])
        for rank in (2, 3)
    )
    model, rng = higher.record.model, np.random.default_rng(0)
    mean = model.mean.extend_start(lower.record.model.mean, data[None], model.covariance, rng)
    assert mean.nonnegative_modes == (0, 1, 2)
    assert min(map(np.min, mean.factors)) == 0
    np.testing.assert_allclose(mean.get_values(), higher.fitted, atol=0.01)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_batched_refit_equals_separate_refits(covariance):
    option = tn.CP(2, nonnegative=True)
    model = tn.fit(draw_data(), mean=option, covariance=COVARIANCES[covariance]).record.model
    batch = model.mean.get_values() + 0.1 * np.random.default_rng(1).normal(size=(3, 1, *SHAPE))
    expected = [model.mean.refit(data, model.covariance, 1e-12).get_values() for data in batch]
    refits = model.mean.refit(batch, model.covariance, 1e-12)
    np.testing.assert_allclose(refits.get_values(), expected, atol=1e-6)
    assert min(map(np.min, refits.factors)) == 0


@pytest.mark.parametrize("covariance", ["identity", "ar1"])
def test_checks_and_intervals(covariance):
    fit = tn.fit(draw_data(), mean=tn.CP(2, nonnegative=True), covariance=covariance)
    assert tn.diagnose(fit, n_simulations=39).table["p_value"].notna().any()
    table = fit.confidence_intervals(n_simulations=39)
    loadings = table[table["parameter"] == "loading"]
    assert len(loadings) == 2 * sum(SHAPE)
    assert (loadings["upper"] - loadings["lower"]).between(0, 0.2).all()
    assert loadings["lower"].min() == 0


def test_saved_fit_keeps_the_constraint(tmp_path):
    fit = tn.fit(draw_data(), mean=tn.CP(2, nonnegative=[0, 2]), covariance="identity")
    fit.save(tmp_path / "fit.npz")
    loaded = tn.load(tmp_path / "fit.npz")
    assert loaded.record.model.mean.nonnegative_modes == (0, 2)
    assert loaded.bic == fit.bic
    np.testing.assert_array_equal(loaded.fitted, fit.fitted)


def test_data_without_a_positive_value_is_refused():
    with pytest.raises(tn.InputError, match="no positive value"):
        tn.fit(-abs(draw_data()), mean=tn.CP(2, nonnegative=True))


@pytest.mark.parametrize("covariance", ["identity", "auto"])
def test_vanished_component_of_mostly_negative_data(covariance):
    data = -1 - abs(draw_data())
    data[1, 2, 3] = 5
    fit = tn.fit(data, mean=tn.CP(2, nonnegative=True), covariance=covariance)
    assert_feasible(fit)
    assert any("Negative cells hold" in note for note in fit.notes)
    if covariance == "identity":
        np.testing.assert_allclose(fit.mean_model.weights, [5, 0])
        assert not any(factor[:, 1].any() for factor in fit.mean_model.factors)
        assert any("1 of 2 components vanished" in note for note in fit.notes)


@pytest.mark.parametrize("option", ["time", [3], [True, False, True], 0.5])
def test_unknown_mode_is_refused(option):
    with pytest.raises(tn.InputError, match="There is no mode"):
        tn.fit(draw_data(), mean=tn.CP(2, nonnegative=option))
