"""CP and Tucker means on ill-conditioned and degenerate data."""

import warnings

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from test_low_rank import compute_tangent_vectors, draw_cp_signal, draw_noisy_cp, reconstruct_mean

import tensornormal as tn

SHAPE = (8, 7, 6)
X = draw_noisy_cp(SHAPE)[0]
for_cp_and_tucker = pytest.mark.parametrize("spec", [tn.CP, tn.Tucker])


def fit_and_check_warning(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", tn.ConvergenceWarning)
        fit = tn.fit(*arguments, **options)
    assert bool(caught_warnings) != fit.converged
    return fit


@for_cp_and_tucker
@pytest.mark.parametrize("covariance", ["auto", "identity", "ar1", "full"])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_tensor_without_noise_is_fitted_exactly(spec, covariance, rank):
    x = draw_cp_signal(SHAPE, 2, seed=1)[0]
    fit = tn.fit(x, mean=spec(rank), covariance=covariance)
    assert_allclose(fit.fitted, x, atol=1e-7)
    assert_allclose(reconstruct_mean(fit.mean_model), x, atol=1e-7)
    assert any("noise is zero" in note for note in fit.notes)
    assert not np.isnan(fit.log_likelihood)


@for_cp_and_tucker
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_equal_cells_give_a_message_or_an_exact_fit(spec, value):
    x = np.full(SHAPE, value)
    try:
        fit = tn.fit(x, mean=spec(2))
    except (tn.InputError, tn.IllPosedError) as error:
        message = str(error)
    else:
        message = " ".join(fit.notes)
        assert_allclose(reconstruct_mean(fit.mean_model), x, atol=1e-9)
    assert "zero" in message or "vary" in message


@for_cp_and_tucker
@pytest.mark.parametrize("noise", [1e-4, 1e-7])
def test_very_small_noise_is_still_estimated(spec, noise):
    parameters = dense.Parameters(
        draw_cp_signal(SHAPE, 2, 1)[0], [dense.build_ar1(size, 0.6) for size in SHAPE], noise**2
    )
    x = dense.draw_observations(parameters, 1)
    fit = tn.fit(x[0], mean=spec(2), covariance="ar1")
    assert fit.converged
    assert fit.log_likelihood > dense.compute_log_likelihood(parameters, x)
    assert fit.distribution.scale == pytest.approx(noise**2, rel=0.5, abs=0)


@for_cp_and_tucker
@pytest.mark.parametrize("unit", [1e-150, 1e150])
@pytest.mark.parametrize("covariance", ["identity", "auto"])
def test_extreme_units_scale_the_fit(spec, unit, covariance):
    baseline, scaled = (tn.fit(X * value, None, spec(2), covariance) for value in (1, unit))
    assert_allclose(reconstruct_mean(scaled.mean_model) / unit, baseline.fitted, atol=1e-3)
    assert scaled.log_likelihood + X.size * np.log(unit) == pytest.approx(baseline.log_likelihood)


@for_cp_and_tucker
@pytest.mark.parametrize("structure", ["diagonal", "full"])
def test_slices_in_different_units_scale_the_fit(spec, structure):
    units = np.geomspace(1e-6, 1e6, 8)[:, None, None]
    options = {"mean": spec(2), "covariance": [structure, "identity", "ar1"]}
    baseline, scaled = tn.fit(X, **options), tn.fit(X * units, **options)
    assert scaled.log_likelihood == pytest.approx(baseline.log_likelihood, abs=1e-4)
    assert_allclose(reconstruct_mean(scaled.mean_model) / units, baseline.fitted, atol=1e-2)


@for_cp_and_tucker
def test_the_same_call_gives_the_same_numbers_in_any_layout(spec):
    read_only = np.asfortranarray(X)
    read_only.flags.writeable = False
    first = tn.fit(X, mean=spec(2)).fitted
    assert_array_equal(tn.fit(X, mean=spec(2)).fitted, first)
    for x in read_only, np.repeat(X, 2, axis=1)[:, ::2], X.astype(np.float32):
        assert_allclose(tn.fit(x, mean=spec(2)).fitted, first, atol=1e-3)


@for_cp_and_tucker
def test_small_integers_fit_like_their_float_copy(spec):
    x = np.round((X - X.min()) / np.ptp(X) * 255).astype(np.uint8)
    integer_fit, float_fit = (
        tn.fit(value, None, spec(3), "identity") for value in (x, x.astype(float))
    )
    assert integer_fit.log_likelihood == pytest.approx(float_fit.log_likelihood, abs=1e-5)


@for_cp_and_tucker
def test_slices_that_sum_to_zero_are_fitted_in_their_subspace(spec):
    x = draw_noisy_cp((4, 4, 3), observation_count=10)
    padded = dense.multiply_mode(x, linalg.null_space(np.ones((1, 5))), 0)
    fit, subspace_fit = tn.fit(padded, 0, spec(2), "full"), tn.fit(x, 0, spec(2), "full")
    assert fit.log_likelihood == pytest.approx(subspace_fit.log_likelihood, abs=1e-5)
    assert fit.n_parameters == subspace_fit.n_parameters


@for_cp_and_tucker
@pytest.mark.parametrize("covariance", ["auto", "diagonal"])
def test_a_slice_of_zeros_is_excluded(spec, covariance):
    x = np.insert(X, 3, 0, axis=1)
    fit = tn.fit(x, mean=spec(2), covariance=["identity", covariance, "identity"])
    assert fit.converged
    assert_allclose(fit.fitted[:, 3], 0, atol=1e-9)
    assert fit.residuals.std() < 1.2 * tn.fit(X, None, spec(2), "identity").residuals.std()


@for_cp_and_tucker
@pytest.mark.parametrize("rho", [-0.5, 0.999])
def test_extreme_serial_correlation_is_recovered(spec, rho):
    signal = draw_cp_signal((60, 7, 6), 2, seed=3)[0]
    x = dense.draw_observations(
        dense.Parameters(signal, [dense.build_ar1(60, rho), np.eye(7), np.eye(6)], 1.0), 1
    )[0]
    fit = tn.fit(x, mean=spec(2), covariance=["ar1", "identity", "identity"])
    assert 1 - fit.distribution.covariances[0][0, 1] == pytest.approx(1 - rho, rel=0.6)


@for_cp_and_tucker
def test_a_very_noisy_slice_is_down_weighted(spec):
    signal = draw_cp_signal(SHAPE, 2, seed=4)[0]
    noise = np.random.default_rng(0).standard_normal(SHAPE)
    noise[2] *= 10
    weighted = tn.fit(signal + noise, None, spec(2), ["diagonal", "identity", "identity"])
    baseline = tn.fit(signal + noise, None, spec(2), "identity")
    assert weighted.distribution.covariances[0].diagonal().argmax() == 2
    errors = [np.delete(fit.fitted - signal, 2, axis=0).std() for fit in (weighted, baseline)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("seed", range(3))
def test_collinear_components_converge_only_at_a_stationary_point(seed):
    rng = np.random.default_rng(seed)
    mixing = np.linalg.cholesky(dense.build_exchangeable(3, 0.95)).T
    factors = [np.linalg.qr(rng.standard_normal((size, 3))).Q @ mixing for size in SHAPE]
    signal = np.einsum("ir,jr,kr->ijk", *factors)
    x = signal + 1e-4 * rng.standard_normal(SHAPE)
    fit = tn.fit(x, mean=tn.CP(3), covariance="identity")
    design, residual = compute_tangent_vectors(fit.mean_model).T, fit.residuals.ravel(order="F")
    explained_squares = ((design @ np.linalg.lstsq(design, residual, rcond=1e-10)[0]) ** 2).sum()
    assert fit.converged
    assert explained_squares < 1e-7 * (residual**2).sum()
    assert (residual**2).sum() < ((x - signal) ** 2).sum()


@pytest.mark.parametrize("covariance", ["identity", "ar1"])
def test_diverging_components_are_flagged(covariance):
    """This rank-3 tensor is a limit of rank-2 tensors, and has no best rank-2 approximation."""
    rng = np.random.default_rng(0)
    core = np.zeros((2, 2, 2))
    core[1, 0, 0] = core[0, 1, 0] = core[0, 0, 1] = 1
    core[1, 1, 1] = -0.1
    bases = [np.linalg.qr(rng.standard_normal((size, 2))).Q for size in SHAPE]
    x = np.einsum("abc,ia,jb,kc->ijk", core, *bases) + 1e-3 * rng.standard_normal(SHAPE)
    fit = fit_and_check_warning(x, mean=tn.CP(2), covariance=covariance)
    assert not fit.converged
    assert any("cancel" in note for note in fit.notes)


@for_cp_and_tucker
@pytest.mark.parametrize(("offset", "covariance"), [(1e4, "auto"), (1e6, "identity")])
def test_a_large_baseline_takes_one_more_component(spec, offset, covariance):
    fit = tn.fit(X + offset, mean=spec(3), covariance=covariance)
    assert fit.residuals.std() < 1.05 * tn.fit(X, None, spec(2), "identity").residuals.std()


def test_auto_does_not_select_a_correlation_at_its_boundary():
    fit = tn.fit(draw_noisy_cp((3, 5, 3), seed=187)[0], mean=tn.Tucker(2), max_iter=40)
    assert fit.converged
    assert max(map(np.linalg.cond, fit.distribution.covariances)) < 1e4


def test_reaching_max_iter_warns():
    with pytest.warns(tn.ConvergenceWarning):
        fit = tn.fit(X, mean=tn.CP(2), covariance="full", max_iter=1)
    assert not fit.converged


@for_cp_and_tucker
@pytest.mark.parametrize(
    ("shape", "covariance"), [((9, 7), "diagonal"), ((9, 7), "full"), ((4, 4, 5), "full")]
)
def test_factors_that_the_mean_makes_singular_are_rejected(spec, shape, covariance):
    x = draw_noisy_cp(shape)[0]
    with pytest.raises(tn.IllPosedError):
        tn.fit(x, mean=spec(2), covariance=covariance)
    assert tn.fit(x, mean=spec(2)).residuals.std() > 0.3


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([2, 8, 4], r"time.*7"),
        ({"time": 8}, r"time.*7"),
        ([5, 2, 2], r"site.*4"),
        ([2, 2], "3"),
        ([2, 0, 2], "rank"),
        (2.5, "rank"),
        ({"depth": 2}, "depth"),
    ],
)
def test_impossible_tucker_ranks_are_rejected(ranks, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(xr.DataArray(X, dims=["site", "time", "kind"]), mean=tn.Tucker(ranks))


@pytest.mark.parametrize("rank", [0, -1, 2.5, "3", None, [2, 2, 2], 43])
def test_impossible_cp_ranks_are_rejected(rank):
    with pytest.raises(tn.InputError, match="rank"):
        tn.fit(X, mean=tn.CP(rank))


@for_cp_and_tucker
def test_one_mode_has_no_low_rank_mean(spec):
    with pytest.raises(tn.InputError, match="two modes"):
        tn.fit(X[0], 0, spec(1))


def test_a_rank_above_the_size_of_a_mode_is_allowed_for_cp():
    signal = draw_cp_signal((12, 10, 2), 3, seed=0)[0]
    x = signal + 0.01 * np.random.default_rng(1).standard_normal(signal.shape)
    assert tn.fit(x, mean=tn.CP(3), covariance="identity").residuals.std() < 0.01


def test_full_tucker_ranks_are_the_free_mean():
    x = dense.draw_data(12, (4, 3, 2))
    fit, free = tn.fit(x, 0, tn.Tucker([4, 3, 2]), "full"), tn.fit(x, 0, "free", "full")
    assert fit.log_likelihood == pytest.approx(free.log_likelihood)
    assert fit.n_parameters == free.n_parameters


@pytest.mark.parametrize("seed", [54, 351, 553, 860, 1137])
def test_least_squares_loses_no_component_to_others_that_cancel(seed):
    # With these seeds the algebraic start converges to three components that model only two.
    rng = np.random.default_rng(seed)
    factors = [np.linalg.qr(rng.standard_normal((7, 5))).Q for _ in range(3)]
    noise = rng.normal(0, 0.5, (7, 7, 7))
    x = np.einsum("ir,jr,kr,r", *factors, np.linspace(450, 300, 5)) + noise
    fit = tn.fit(x, mean=tn.CP(5), covariance="identity")
    assert np.sum(fit.residuals**2) < np.sum(noise**2)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.4, 0.7])
def test_least_squares_with_missing_cells_is_no_worse_than_the_truth(missing_fraction):
    rng = np.random.default_rng(0)
    for _ in range(10):
        factors = [np.linalg.qr(rng.standard_normal((20, 5))).Q for _ in range(3)]
        noise = np.where(
            rng.random((20,) * 3) < missing_fraction, np.nan, rng.normal(0, 0.1, (20,) * 3)
        )
        x = np.einsum("ir,jr,kr,r", *factors, np.linspace(45, 30, 5)) + noise
        fit = tn.fit(x, mean=tn.CP(5), covariance="identity")
        assert np.nansum(fit.residuals**2) < np.nansum(noise**2)


@for_cp_and_tucker
@pytest.mark.parametrize("seed", range(3))
def test_the_strongest_component_is_found_even_if_it_lies_in_one_fiber(spec, seed):
    rng, shape = np.random.default_rng(seed), (40, 70, 60)
    dense_component = np.einsum("i,j,k->ijk", *(rng.normal(size=size) for size in shape))
    fiber_component = np.zeros(shape)
    fiber_component[:, 11, 23] = rng.normal(size=40)
    x = 2 * fiber_component / linalg.norm(fiber_component) + dense_component / linalg.norm(
        dense_component
    )
    fit = tn.fit(x + 1e-4 * rng.normal(size=shape), mean=spec(1), covariance="identity")
    assert linalg.norm(fit.residuals) < 1.01
