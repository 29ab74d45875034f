"""Each plot draws the expected values on the axes passed as `ax`."""

import re

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure

import tensornormal as tn
from tensornormal import plots

LABELS = ["<script>", "$x_1$", "=1+1", r"$\nonsense{$", "\U0010fffd"]
WAVELENGTHS = np.geomspace(200, 900, 20)


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def data():
    values = np.random.default_rng(0).standard_normal((60, 5, 8))
    return xr.DataArray(values, {"probe": LABELS}, ("trial", "probe", "time"))


@pytest.fixture(scope="module")
def fit(data):
    return tn.fit(data, "trial", covariance={"probe": "full", "time": "ar1"})


@pytest.fixture(scope="module")
def checks(fit):
    return tn.diagnose(fit, n_simulations=99)


@pytest.fixture(scope="module")
def selection():
    rng = np.random.default_rng(0)
    signal = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((size, 2)) for size in (9, 20, 6)))
    data = xr.DataArray(
        3 * signal + rng.standard_normal(signal.shape), {"nm": WAVELENGTHS}, ("sample", "nm", "k")
    )
    return tn.select_rank(data, [1, 2], n_simulations=39, covariance="identity")


def get_image(ax):
    return ax.images[0].get_array().filled(np.nan)


def get_points(ax):
    """Return the y values of the points in the envelope, and the x values of the outliers."""
    return ax.lines[-2].get_ydata(), ax.lines[-1].get_xdata()


def test_a_map_is_the_rms_over_the_other_axes_in_the_requested_order(fit, checks, ax):
    assert plots.residual_map(checks, ("time", "trial"), whitened=False, ax=ax) is ax
    expected = np.sqrt((fit.residuals**2).mean("probe")).transpose("time", "trial")
    np.testing.assert_allclose(get_image(ax), expected)
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("time", "trial")


def test_a_matrix_shows_its_cells_and_masks_the_missing_cells(ax):
    data = np.random.default_rng(0).standard_normal((7, 9))
    data[2, 3] = np.nan
    distribution = tn.TensorNormal(np.zeros((7, 9)), [np.eye(7), np.eye(9)], scale=4)
    checks = tn.diagnose(distribution, data, 19)
    ratios = data / get_image(plots.residual_map(checks, ax=ax))
    np.testing.assert_array_equal(np.isnan(ratios), np.isnan(data))
    np.testing.assert_allclose(ratios[~np.isnan(data)], ratios[0, 0])
    assert f"Divided by {ratios[0, 0] / 2:.3g}," in ax.get_title()
    missing_axes = plots.gaps(checks, ax=Figure().add_subplot())
    np.testing.assert_array_equal(get_image(missing_axes), 100 * np.isnan(data))
    inlier_values, outlier_positions = get_points(plots.qq(checks, ax=Figure().add_subplot()))
    assert len(inlier_values) + len(outlier_positions) == 62


@pytest.mark.parametrize("mode", ["probe", "time"])
def test_the_correlation_is_that_of_the_fitted_factor(fit, mode, ax):
    covariance = fit.distribution.covariances[mode].values
    deviations = np.sqrt(covariance.diagonal())
    expected = covariance / deviations / deviations[:, None]
    np.testing.assert_allclose(get_image(plots.correlation(fit, mode, ax=ax)), expected, atol=1e-12)


def test_a_long_mode_shows_the_correlation_with_one_slice(ax):
    steps = np.random.default_rng(0).standard_normal(100_001)
    fit = tn.fit(steps[1:] + steps[:-1], mean="zero", covariance="ar1")
    x, y = plots.correlation(fit, ax=ax).lines[-1].get_data()
    np.testing.assert_allclose(y, 0.5 ** abs(x - 50_000), atol=0.01)


def test_the_residual_covariance_title_gives_the_fiber_count_and_the_theoretical_range(ax):
    distribution = tn.TensorNormal(np.zeros((12, 4)), [np.eye(12), np.eye(4)])
    checks = tn.diagnose(distribution, distribution.sample(100, rng=0), 99)
    plots.residual_covariance(checks, 0, ax=ax)
    covariance = checks.mode_covariances[0]
    expected = covariance / covariance.diagonal().mean() - np.eye(12)
    np.testing.assert_allclose(get_image(ax), expected, atol=1e-12)
    match = re.search(r"400 fibers. Chance range (\S+) to (\S+);", " ".join(ax.get_title().split()))
    np.testing.assert_allclose([*map(float, match.groups())], [-0.129, 0.129], atol=0.015)


@pytest.mark.parametrize("unit", ["cells", "observations"])
def test_the_envelope_covers_a_true_model_and_not_heavy_tails(data, checks, unit, ax):
    inlier_values, outlier_positions = get_points(plots.qq(checks, unit, ax=ax))
    assert len(outlier_positions) < 0.1 * len(inlier_values)
    heavy_tailed_checks = tn.diagnose(tn.fit(data**3, "trial"), n_simulations=39)
    inlier_values, outlier_positions = get_points(
        plots.qq(heavy_tailed_checks, unit, ax=Figure().add_subplot())
    )
    assert len(outlier_positions) > len(inlier_values)


def test_a_noisy_slice_of_one_observation_is_flagged(data, ax):
    corrupted = data.copy()
    corrupted[17, 3] = [4, -4] * 4
    checks = tn.diagnose(tn.fit(corrupted, "trial"), n_simulations=39)
    assert 3 in get_points(plots.slice_energies(checks, "probe", ax=ax))[1]
    assert r"1 of 5 above the chance range, led by slice $\nonsense{$" in ax.get_title()
    assert 17 in get_points(plots.slice_energies(checks, ax=Figure().add_subplot()))[1]


def test_the_weights_of_the_t_family_do_not_hide_an_outlying_observation(data, ax):
    corrupted = data.copy()
    corrupted[17] *= 30
    checks = tn.diagnose(tn.fit(corrupted, "trial", family="t"), n_simulations=19)
    assert 17 in get_points(plots.slice_energies(checks, "trial", ax=ax))[1]


def test_loadings_are_plotted_against_their_coordinates(selection, ax):
    plots.loadings(selection.fits[2], "nm", ax=ax)
    for line, column in zip(
        ax.lines[1:], selection.fits[2].mean_model.factors["nm"].T, strict=True
    ):
        np.testing.assert_array_equal(line.get_data(), [WAVELENGTHS, column])


def test_leverage_is_the_diagonal_of_the_hat_matrix(selection, ax):
    scores = selection.fits[2].mean_model.factors["sample"].values
    plots.leverage(tn.diagnose(selection.fits[2], n_simulations=19), "sample", ax=ax)
    plotted_points = np.concat([line.get_xydata() for line in ax.lines[-2:]])
    expected = (scores @ np.linalg.pinv(scores)).diagonal()
    np.testing.assert_allclose(plotted_points[plotted_points[:, 0].argsort(), 1], expected)


def test_rank_evidence_draws_a_column_of_the_table(selection, ax):
    line = plots.rank_evidence(selection, "error", ax=ax).lines[-1]
    np.testing.assert_array_equal(line.get_data(), [[1, 2], selection.table["error"]])


def test_labels_are_drawn_as_text_and_unknown_glyphs_are_escaped(checks, ax):
    plots.correlation(checks, "probe", ax=ax).figure.draw_without_rendering()
    labels = ax.get_yticklabels()
    assert [label.get_text() for label in labels] == [*LABELS[:4], r"\U0010fffd"]
    assert not any(label.get_parse_math() for label in [*labels, ax.title, ax.xaxis.label])


def test_without_axes_pyplot_gets_a_figure(checks):
    pyplot.switch_backend("agg")
    figures = [plots.qq(checks).figure, checks.plot()]
    assert [figure.number for figure in figures] == pyplot.get_fignums()[-2:]
    assert sum(bool(ax.get_title()) for ax in figures[1].axes) == 9
    figures[1].draw_without_rendering()
    pyplot.close("all")


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.residual_covariance, ["probe"], "forces this matrix to the identity"),
        (plots.residual_map, [("time", "time")], "two different"),
        (plots.slice_energies, ["depth"], "no mode 'depth'"),
        (plots.qq, ["rows"], "cells"),
        (plots.leverage, [], "no leverage"),
        (plots.loadings, [], "CP or Tucker"),
        (plots.gaps, [], "no missing cells"),
        (plots.rank_evidence, [], "result of select_rank"),
    ],
)
def test_a_plot_that_does_not_apply_raises_an_error_with_the_reason(
    checks, plot, arguments, message
):
    with pytest.raises(tn.InputError, match=message):
        plot(checks, *arguments)
