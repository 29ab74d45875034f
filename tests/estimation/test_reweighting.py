"""The t family estimates its factors without gross outliers."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tensornormal as tn
from tensornormal.estimation.reweighting import find_gross_outliers

SHAPE = (6, 5)
FACTORS = [dense.build_ar1(size, 0.7) for size in SHAPE]


def draw_contaminated_data(count, missing_fraction=0.0):
    """The first tenth of the observations are gross outliers."""
    rng = np.random.default_rng(0)
    data = tn.TensorNormal(np.zeros(SHAPE), FACTORS).sample(count, rng)
    data[: count // 10] += rng.normal(0, 10, (count // 10, *SHAPE))
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data)


@pytest.mark.parametrize("df", [0.5, 3, 1e6])
@pytest.mark.parametrize(("count", "dimension"), [(3, 4), (12, 1), (50, 30), (2000, 500)])
def test_norms_from_the_model_have_no_outliers(df, count, dimension):
    norms = dimension * np.random.default_rng(0).f(dimension, df, (400, count))
    assert sum(bool(find_gross_outliers(row, np.full(count, dimension))) for row in norms) <= 2


def test_outliers_are_found_on_several_levels_and_zero_norms_are_ignored():
    dimensions = np.resize([30, 300], 300)
    norms = np.random.default_rng(0).chisquare(dimensions)
    norms[:5] *= 1e6
    norms[5:40] *= 30
    norms[-3:] = dimensions[-3:] = 0
    assert find_gross_outliers(norms, dimensions) == tuple(range(40))


@pytest.mark.parametrize(
    "norms", [np.ones(50), np.zeros(50), np.repeat([1.0, 2.0], [40, 10]) + np.arange(50) / 1e4]
)
def test_tied_norms_and_a_small_gap_give_no_outliers(norms):
    assert find_gross_outliers(norms, np.ones(50)) == ()


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_factors_are_those_of_the_inliers_and_the_rest_fits_all_observations(missing_fraction):
    data = draw_contaminated_data(200, missing_fraction)
    fit = tn.fit(data, 0, "zero", "full", family="t")
    inlier_fit = tn.fit(data[20:], 0, "zero", "full", family="t")
    factors = list(fit.distribution.covariances)
    for actual, expected in zip(factors, inlier_fit.distribution.covariances, strict=True):
        assert_allclose(actual, expected, atol=1e-3)
    known_fit = tn.fit(data, 0, "zero", factors, family="t")
    assert_allclose(
        [fit.df, fit.distribution.scale], [known_fit.df, known_fit.distribution.scale], rtol=1e-3
    )
    assert_allclose(fit.log_likelihood, fit.score(data).sum())
    assert any("without 20 gross outliers: 0, 1, 2" in note for note in fit.notes)


def test_the_log_likelihood_matches_the_dense_density_with_a_given_scale_and_df():
    data = draw_contaminated_data(100)
    fit = tn.fit(data, 0, "zero", "ar1", family="t", df=4, scale=1.5)
    assert fit.record.model.excluded_observations == tuple(range(10))
    assert_allclose([fit.df, fit.distribution.scale], [4, 1.5])
    matrix = dense.build_covariance(dense.get_parameters(fit.distribution))
    log_densities = stats.multivariate_t(shape=matrix, df=4).logpdf(
        dense.flatten_observations(data)
    )
    assert_allclose(fit.log_likelihood, log_densities.sum())


@pytest.mark.parametrize("missing_fraction", [0, 0.02])
def test_the_interval_of_rho_contains_the_truth(missing_fraction):
    fit = tn.fit(draw_contaminated_data(1000, missing_fraction), 0, covariance="ar1", family="t")
    table = fit.confidence_intervals(n_simulations=19).set_index("parameter")
    rho = table.loc["rho"]
    assert ((rho.lower < 0.7) & (rho.upper > 0.7) & (rho.upper - rho.lower < 0.03)).all()
    for name in "df", "scale":
        assert table.lower[name] < table.estimate[name] < table.upper[name] < 3


def test_a_group_may_consist_of_outliers():
    groups = (np.arange(100) < 10).astype(int)
    fit = tn.fit(draw_contaminated_data(100), 0, tn.Groups(groups), family="t")
    assert fit.record.model.excluded_observations == tuple(range(10))
    assert np.isfinite(fit.mean_model.coefficients).all()


def test_the_maximum_is_kept_if_the_inliers_have_none():
    data = draw_contaminated_data(100)
    data[10:, 0] = 0
    fit = tn.fit(data, 0, "zero", ["diagonal", "identity"], family="t", df=1000)
    assert fit.converged
    assert fit.record.model.excluded_observations == ()


def test_a_fit_that_excludes_outliers_is_tested_but_is_no_null_model():
    data = draw_contaminated_data(100)
    fits = {
        "normal": tn.fit(data, 0, covariance="ar1"),
        "ar1": tn.fit(data, 0, covariance="ar1", family="t"),
        "full": tn.fit(data, 0, covariance="full", family="t"),
    }
    table = tn.compare(fits, n_simulations=0)
    assert table.tested_against.tolist()[1:] == ["normal", "normal"]


def test_the_checks_use_the_maximum_like_their_simulations():
    data = draw_contaminated_data(100)
    fit = tn.fit(data, 0, family="t")
    context = fit.record.build_training_context(np.random.default_rng(0))
    whitened = context.design.model.covariance.whiten(context.residual.raw[0])
    scatter = np.einsum("nij,nkj->ik", whitened, whitened)
    assert_allclose(scatter / scatter[0, 0], np.eye(6), atol=5e-3)


def test_saving_keeps_the_excluded_observations(tmp_path):
    fit = tn.fit(draw_contaminated_data(100), 0, family="t")
    fit.save(tmp_path / "fit.tnfit", data=False)
    assert tn.load(tmp_path / "fit.tnfit").record.model.excluded_observations == tuple(range(10))
