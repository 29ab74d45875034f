"""CP and Tucker means: maxima, conventions and recovery."""

import warnings
from itertools import permutations
from math import prod
from pathlib import Path

import dense
import numpy as np
import pytest
import tensorly as tl
import xarray as xr
from numpy.testing import assert_allclose
from tensorly.decomposition import parafac, tucker

import tensornormal as tn


def draw_cp_signal(shape, rank, seed, rms=2.0):
    """Return a random CP tensor with the root mean square `rms`, and its factors."""
    rng = np.random.default_rng(seed)
    factors = [rng.standard_normal((size, rank)) for size in shape]
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    signal = tl.cp_to_tensor((None, factors))
    return signal * rms / np.sqrt((signal**2).mean()), factors


def draw_noisy_cp(shape, rank=2, observation_count=1, seed=0):
    parameters = dense.draw_parameters(shape, seed, condition=5.0)
    return dense.draw_observations(
        parameters._replace(mean=draw_cp_signal(shape, rank, seed, 3.0)[0]),
        observation_count,
        seed + 100,
    )


def reconstruct_mean(model):
    factors = [np.asarray(factor) for factor in model.factors]
    if hasattr(model, "core"):
        return tl.tucker_to_tensor((np.asarray(model.core), factors))
    return tl.cp_to_tensor((np.asarray(model.weights), factors))


def compute_tangent_vectors(model):
    """Return rows that span the tangent space of the mean at `model`."""
    factors = [np.asarray(factor) for factor in model.factors]
    is_tucker = hasattr(model, "core")
    core_or_weights = np.asarray(model.core if is_tucker else model.weights)
    build, parameter_arrays = (
        tl.tucker_to_tensor if is_tucker else tl.cp_to_tensor,
        [core_or_weights, *factors],
    )
    rows = []
    for index, array in enumerate(parameter_arrays):
        for unit in np.eye(array.size):
            perturbed = [
                *parameter_arrays[:index],
                unit.reshape(array.shape),
                *parameter_arrays[index + 1 :],
            ]
            rows.append(build((perturbed[0], perturbed[1:])))
    return dense.flatten_observations(rows)


def compute_factor_match_score(estimated, true_factors):
    """Return the mean over components of the product of cosines, for the best permutation."""
    cosines = abs(prod(np.asarray(a).T @ b for a, b in zip(estimated, true_factors, strict=True)))
    return max(cosines[list(order)].trace() for order in permutations(range(3))) / 3


STRUCTURES = ["identity", "ar1", "exchangeable", "diagonal", "full"]
CASES = [
    (shape, observation_count, structure)
    for shape, observation_count in [
        ((7, 5), 1),
        ((5, 4), 8),
        ((8, 7, 6), 1),
        ((5, 4, 3), 6),
        ((5, 4, 4, 3), 1),
    ]
    for structure in (STRUCTURES[:2] if (len(shape), observation_count) == (2, 1) else STRUCTURES)
] + [((4, 3, 3, 2), 4, "full")]


@pytest.mark.parametrize("spec", [tn.CP, tn.Tucker])
@pytest.mark.parametrize(("shape", "observation_count", "structure"), CASES)
def test_a_fit_is_stationary_in_the_dense_likelihood(spec, shape, observation_count, structure):
    x = draw_noisy_cp(shape, observation_count=observation_count)
    fit = (
        tn.fit(x, 0, spec(2), structure)
        if observation_count > 1
        else tn.fit(x[0], None, spec(2), structure)
    )
    parameters = dense.get_parameters(fit.distribution)
    assert fit.converged
    assert_allclose(reconstruct_mean(fit.mean_model), parameters.mean, atol=1e-10)
    assert fit.log_likelihood == pytest.approx(
        dense.compute_log_densities(parameters, x).sum(), abs=1e-8
    )

    root = dense.compute_matrix_power(dense.build_covariance(parameters), -0.5)
    design, whitened = (
        root @ compute_tangent_vectors(fit.mean_model).T,
        root @ dense.flatten_observations(x - parameters.mean).mean(axis=0),
    )
    step, _, rank, _ = np.linalg.lstsq(design, whitened, rcond=1e-9)
    assert observation_count * ((design @ step) ** 2).sum() / 2 < 2e-9 * x.size
    noise = tn.fit(x - parameters.mean, 0, "zero", structure, tol=1e-12)
    assert noise.log_likelihood - fit.log_likelihood < 2e-9 * x.size
    assert fit.n_parameters == rank + noise.n_parameters


@pytest.mark.parametrize("spec", [tn.CP, tn.Tucker])
def test_a_known_covariance_is_least_squares_on_whitened_data(spec):
    x, parameters = (
        draw_noisy_cp((6, 5, 4)),
        dense.draw_parameters((6, 5, 4))._replace(mean=np.zeros((6, 5, 4))),
    )
    fit = tn.fit(x[0], mean=spec(2), covariance=parameters.covariances, scale=parameters.scale)
    whitened = tn.fit(
        dense.whiten_observations(parameters, x)[0], mean=spec(2), covariance="identity"
    )
    assert_allclose(
        dense.whiten_observations(parameters, fit.fitted[None])[0], whitened.fitted, atol=1e-3
    )
    row = tn.diagnose(fit, n_simulations=19).table.loc["norm"]
    assert row.reference == "simulated"
    assert row.statistic == pytest.approx((whitened.residuals**2).sum())


def test_the_reference_fit_is_matched():
    with np.load(Path(__file__).parents[1] / "reference" / "k3_cp_rank2.npz") as file:
        x, mean, log_likelihood = file["x"], file["mean"], file["loglik"]
    fit = tn.fit(x, 0, tn.CP(2), "full")
    assert fit.log_likelihood >= log_likelihood - 1e-9 * x.size
    assert_allclose(fit.distribution.mean, mean, atol=1e-3)
    assert any("sample_dim" in note for note in fit.notes)


@pytest.mark.parametrize("shape", [(9, 7), (9, 8, 7), (40, 3, 30), (6, 5, 4, 5)])
def test_white_noise_gives_an_error_no_larger_than_tensorly(shape):
    x = draw_noisy_cp(shape, rank=3)[0]
    ranks = [3] * (len(shape) - 1) + [3 if len(shape) == 2 else 2]
    comparisons = [
        (tn.CP(3), parafac(x, 3, n_iter_max=300, tol=1e-12, random_state=0)),
        (tn.Tucker(ranks), tucker(x, ranks, tol=1e-12, random_state=0)),
    ]
    for mean, tensorly_result in comparisons:
        error = (tn.fit(x, mean=mean, covariance="identity").residuals ** 2).sum()
        assert error <= ((x - tensorly_result.to_tensor()) ** 2).sum() * (1 + 1e-8)


@pytest.mark.parametrize("shape", [(7, 6), (7, 1, 6), (7, 6, 5), (1, 7, 6, 5), (5, 4, 4, 3)])
def test_cp_components_have_a_fixed_order_and_sign(shape):
    x = draw_noisy_cp(shape, rank=3, seed=2)[0]
    fits = [tn.fit(x, None, tn.CP(3), "identity", rng, tol=1e-13) for rng in (0, 1)]
    model, other = (fit.mean_model for fit in fits)
    assert (model.weights > 0).all()
    assert (np.diff(model.weights) <= 0).all()
    assert_allclose(reconstruct_mean(model), fits[0].fitted, atol=1e-10)
    for mode, factor in enumerate(model.factors):
        assert factor.shape == (shape[mode], 3)
        assert_allclose(np.linalg.norm(factor, axis=0), 1)
        assert mode == 0 or (factor.sum(axis=0) >= 0).all()
        assert_allclose(factor, other.factors[mode], atol=1e-4)


def test_tucker_factors_are_principal_axes():
    x = draw_noisy_cp((8, 7, 6), rank=3)[0]
    model = tn.fit(x, mean=tn.Tucker([3, 2, 2]), covariance="ar1").mean_model
    assert model.core.shape == (3, 2, 2)
    for mode, factor in enumerate(model.factors):
        assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-12)
        assert (factor.sum(axis=0) >= 0).all()
        slices = tl.unfold(model.core, mode)
        energies = np.sort((slices**2).sum(axis=1))[::-1]
        assert_allclose(slices @ slices.T, np.diag(energies), atol=1e-8)


@pytest.mark.parametrize("mean", [tn.CP(2), tn.Tucker({"c": 2, "a": 2, "b": 3})])
def test_components_are_labeled_and_convert_to_tensorly(mean):
    coords = {"a": list("uvwxyz"), "b": 10.0 * np.arange(5), "c": np.arange(4)}
    x = xr.DataArray(draw_noisy_cp((6, 5, 4))[0], coords)
    fit = tn.fit(x, mean=mean, covariance="ar1")
    for factor, dim in zip(fit.mean_model.factors, x.dims, strict=True):
        assert factor.dims[0] == dim
        assert factor[dim].equals(x[dim])
    assert fit.fitted.coords.identical(x.coords)
    converted = fit.mean_model.to_tensorly()
    assert_allclose(converted.to_tensor(), fit.fitted, atol=1e-12)
    converted.factors[0][:] = 0
    assert_allclose(reconstruct_mean(fit.mean_model), fit.fitted, atol=1e-12)
    assert fit.score(x.T) == pytest.approx(fit.log_likelihood)


def draw_weak_signal(noise, seed, shape=(20, 15, 12)):
    signal, factors = draw_cp_signal(shape, 3, seed, rms=0.7)
    variance_vectors = [np.geomspace(1, 20, size) for size in shape]
    covariances = {
        "ar1": [dense.build_ar1(size, 0.8) for size in shape],
        "diagonal": [np.diag(variances / variances.mean()) for variances in variance_vectors],
        "identity": [np.eye(size) for size in shape],
    }[noise]
    x = dense.draw_observations(dense.Parameters(signal, covariances, 1.0), 1, seed + 100)
    return x[0], factors


@pytest.mark.parametrize("noise", ["ar1", "diagonal", "identity"])
@pytest.mark.parametrize("seed", range(3))
def test_the_default_fit_finds_the_noise_and_the_factors(noise, seed):
    x, factors = draw_weak_signal(noise, seed)
    fit = tn.fit(x, mean=tn.CP(3))
    score = compute_factor_match_score(fit.mean_model.factors, factors)
    assert score > 0.95
    # One mode in a few dozen gets a slight correlation by chance.
    assert any(note.count(noise) >= (2 if noise == "identity" else 3) for note in fit.notes)
    # Under correlated noise, least squares may have no minimum.
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        least_squares_fit = tn.fit(x, mean=tn.CP(3), covariance="identity")
    assert score > compute_factor_match_score(least_squares_fit.mean_model.factors, factors) - 0.02


@pytest.mark.parametrize("seed", range(3))
def test_tucker_finds_the_subspaces_under_correlated_noise(seed):
    x, factors = draw_weak_signal("ar1", seed)
    for estimated, true_factors in zip(
        tn.fit(x, mean=tn.Tucker(3)).mean_model.factors, factors, strict=True
    ):
        assert np.linalg.norm(estimated.T @ true_factors, axis=0).min() > 0.95


@pytest.mark.parametrize("spec", [tn.CP, tn.Tucker])
def test_training_error_decreases_with_the_rank_while_the_norm_is_constant(spec):
    x = draw_noisy_cp((8, 7, 6))[0]
    fits = [tn.fit(x, mean=spec(rank), covariance="identity") for rank in (1, 2, 3)]
    assert (np.diff([(fit.residuals**2).sum() for fit in fits]) < 0).all()
    for fit in fits:
        assert fit.distribution.mahalanobis_squared(x) == pytest.approx(x.size)
        assert tn.diagnose(fit, n_simulations=19).table.loc["norm"].reference == "none"


def test_under_one_covariance_the_adjusted_error_drops_until_the_true_rank():
    x, _ = draw_weak_signal("ar1", 0)
    common_covariance = [dense.build_ar1(size, 0.8) for size in x.shape]
    fits = [
        tn.fit(x, mean=tn.CP(rank), covariance=common_covariance, scale=1.0)
        for rank in (1, 2, 3, 4)
    ]
    decreases = -np.diff([fit.distribution.mahalanobis_squared(x) for fit in fits])
    assert decreases[:2].min() > 10 * decreases[2] > 0


def test_a_full_factor_does_not_absorb_a_component_that_the_mean_missed():
    x, _ = draw_weak_signal("ar1", 16)
    assert tn.fit(x, mean=tn.CP(3)).bic < tn.fit(x, mean=tn.CP(3), covariance="ar1").bic + 1e-3
