"""The report of a low-rank fit: its components, the influence of samples and the misfit's size."""

import html
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from test_report import OPENING_SECTIONS, SPECIAL_LABELS, assert_legible, list_sections

import tensornormal as tn
from tensornormal.report import interval_section
from tensornormal.report.component_drawing import draw_loadings
from tensornormal.report.labels import Axis
from tensornormal.report.panel import Panel
from tensornormal.results.components import find_components
from tensornormal.results.misfit import measure_misfit

RNG = np.random.default_rng(0)
FACTORS = [RNG.uniform(size=(size, 2)) ** 2 for size in (18, 7, 6)]
NAMES = [f"s{index}" for index in range(18)]
X = xr.DataArray(
    np.einsum("ir,jr,kr", *FACTORS) + RNG.normal(0, 0.01, (18, 7, 6)),
    [("sample", NAMES), ("emission", range(300, 307)), ("probe", list("fedcba"))],
)


@pytest.fixture
def render(tmp_path, monkeypatch):
    """Return a function from a fit to the text of its page, and its panels by title and note."""
    panels = {}
    monkeypatch.setattr(interval_section, "MAX_SIMULATION_COUNT", 19)
    monkeypatch.setattr(
        Panel,
        "render_png",
        lambda panel, _: panels.update({panel.title: panel, panel.note: panel}) or b"",
    )

    def render_fit(fit, new_data=None, **options):
        checks = tn.diagnose(fit, new_data, n_simulations=9, n_jobs=1)
        checks.to_html(tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text("utf-8"), panels

    return render_fit


def fit_cp(data=X, rank=2, **options):
    return tn.fit(data, mean=tn.CP(rank), covariance="identity", **options)


def draw_panel(panel):
    figure = panel.build_figure()
    assert_legible(figure)
    return figure.axes[0]


def test_the_components_precede_the_verdict_and_have_the_intervals_of_the_library(render):
    page, panels = render(fit := fit_cp())
    assert list_sections(page)[:6] == [*OPENING_SECTIONS, "verdict"]
    for ratio in fit.explained_variance_ratio, *fit.component_variance_ratios.values:
        assert f">{ratio:.2%}<" in page
    table = fit.confidence_intervals(n_simulations=19).query("parameter == 'loading'")
    ax = draw_panel(panels["Loadings: emission"])
    for component, rows in table[table["mode"] == "emission"].groupby("column"):
        assert_allclose(ax.lines[component + 1].get_ydata(), rows.estimate)
        outline = ax.collections[component].get_paths()[0].vertices[:, 1]
        assert_allclose(np.unique(outline), np.sort([*rows.lower, *rows.upper]))
    points = draw_panel(panels["Scores: component 1 against 0"]).collections[0].get_offsets()
    assert_allclose(points, fit.project_samples(X).scores, atol=1e-4)
    for row in tn.validate_split_half(fit, n_splits=3).record.build_table().rows:
        assert all(f">{cell}<" in page for cell in row)


def test_extreme_samples_are_named_without_overlap(render):
    data = X.copy()
    data[3] += RNG.normal(0, 0.05, (7, 6))
    data[[5, 6]] = 8 * np.outer(FACTORS[1][:, 0], FACTORS[2][:, 0]) + RNG.normal(0, 0.01, (7, 6))
    data[8], data[9, 0] = np.nan, np.nan
    fit = fit_cp(data)
    influence = find_components(fit.record).compute_influence()
    scores = fit.mean_model.factors[0].fillna(0).values
    hat_diagonal = np.diag(scores @ np.linalg.pinv(scores))
    assert_allclose(influence.leverages, np.where(np.arange(18) == 8, np.nan, hat_diagonal))
    assert_allclose(influence.residuals, (fit.residuals**2).mean(["emission", "probe"]) ** 0.5)
    assert influence.list_extreme_samples()[0] == 3
    page, panels = render(fit)
    ax = draw_panel(panels["Residual against leverage: sample"])
    boxes = {text.get_text(): text.get_window_extent() for text in ax.texts if text.get_text()}
    assert {"s3", "s5", "s6"} <= set(boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes.values(), 2))
    assert not re.search(r"\bnan\b", page)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_the_misfit_of_a_matrix_agrees_with_its_singular_values(unit):
    data, residual = X.values[:1, :, :], RNG.normal(size=(1, 7, 6)) + 1
    misfit = measure_misfit(unit * data, unit * residual)
    expected = [np.sqrt(np.mean(data**2)), np.sqrt(np.mean(residual**2)), abs(residual).max()]
    assert_allclose(np.array(misfit[:3]) / unit, expected)
    assert_allclose(misfit.pattern_ratio, np.linalg.norm(residual[0], 2) ** 2 / (data**2).sum())


def test_the_verdict_has_the_size_of_the_residual_on_observed_cells(render):
    page, _ = render(fit := fit_cp(X.where(X.emission + (X.probe == "a") != 301)))
    ratio = float(re.search(r"is ([\d.]+)% of the data in root mean square", page)[1]) / 100
    assert ratio == pytest.approx((1 - fit.explained_variance_ratio) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    ("values", "legend"),
    [
        (["b", "a", None] * 6, ["b", "a", "missing"]),
        ([1, 0] * 9, ["0", "1"]),
        ([True, False] * 9, ["False", "True"]),
        (NAMES, [*NAMES[:12], "other"]),
        (["_a", *SPECIAL_LABELS[:2]] * 6, ["_a", None, "$x_1$"]),
        ([*np.linspace(0, 1, 17), np.nan], None),
        (pd.date_range("2020-01-01", periods=18), None),
    ],
)
def test_scores_are_colored_by_categories_or_numbers(render, values, legend):
    _, panels = render(fit_cp(X.assign_coords(kind=("sample", values))), color_by="kind")
    figure = draw_panel(panels["Scores: component 0"]).figure
    assert sum(len(points.get_offsets()) for points in figure.axes[0].collections[1:]) == 18
    if legend is None:
        assert figure.axes[1].get_ylabel() == "kind"
    else:
        assert not figure.legends[0].get_window_extent().overlaps(figure.axes[0].bbox)
        for text, expected in zip(figure.legends[0].get_texts(), legend, strict=True):
            assert expected in (None, text.get_text())


def test_values_for_the_colors_are_aligned_by_label():
    components = find_components(fit_cp().record)
    name, values = components.read_sample_values(pd.Series(range(18), NAMES, name="dose")[::-1])
    assert (name, list(values)) == ("dose", list(range(18)))
    assert list(components.read_sample_values(np.arange(18))[1]) == list(range(18))


@pytest.mark.parametrize(
    ("fit_options", "options", "message"),
    [
        ({"mean": tn.CP(1)}, {"color_by": "emission"}, "along mode 'sample', which has 'sample'"),
        ({"mean": tn.CP(1)}, {"color_by": [1, 2]}, "each of the 18 samples"),
        ({"mean": tn.CP(1)}, {"sample_mode": "time"}, "no mode 'time'"),
        ({"mean": tn.CP(1), "sample_dim": 0}, {"color_by": "sample"}, "no scores"),
        ({"mean": "constant"}, {"color_by": "sample"}, "this model has none"),
    ],
)
def test_invalid_options_are_refused(render, fit_options, options, message):
    with pytest.raises(tn.InputError, match=message):
        render(tn.fit(X, covariance="identity", **fit_options), **options)


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (("Emission", "Excitation", "file"), 2),
        (("antigen", "Subjects", "time"), 1),
        (("sample_time", "subject", "sample"), 2),
        (("ligand", "time", "dose"), 0),
        (("emission", "excitation", "time"), 0),
    ],
)
def test_the_default_mode_of_the_samples_follows_the_names(dims, expected):
    assert (
        find_components(fit_cp(xr.DataArray(X.values, dims=dims), 1).record).score_mode == expected
    )


def test_the_mode_of_the_samples_can_be_named(render):
    fit = fit_cp(X.values.transpose(1, 2, 0))
    assert "taken to lie along mode 0" in render(fit)[0]
    page, panels = render(fit, sample_mode=2)
    assert "taken to lie" not in page
    assert "come from the variation between samples" in page
    assert "Residual against leverage: mode 2" in panels


def refit_all_samples(data):
    if len(data) < 18:
        raise ValueError("the mask has 18 rows")
    return np.ones(2), FACTORS


@pytest.mark.parametrize(
    ("refit", "sample_dim", "message"),
    [
        (None, None, "needs its refit function"),
        (None, "sample", "needs its refit function"),
        (refit_all_samples, None, "refit raised ValueError: the mask has 18 rows"),
        (lambda data: fit_cp(data).mean_model.to_tensorly(), None, "replicates in every split"),
    ],
)
def test_an_external_decomposition_gets_the_same_sections(render, refit, sample_dim, message):
    mean = tn.External((np.ones(2), FACTORS), refit=refit)
    page, panels = render(tn.fit(X, sample_dim, mean, "identity"))
    assert list_sections(page)[:5] == OPENING_SECTIONS
    assert message in html.unescape(page)
    assert "There are no intervals. They need a CP mean" in page
    assert_allclose(draw_panel(panels["Loadings: emission"]).lines[2].get_ydata(), FACTORS[1][:, 1])
    assert "Residual against leverage: sample" in panels


def test_observations_that_share_the_mean_have_loadings_and_no_scores(render):
    page, panels = render(fit_cp(rank=1, sample_dim="sample"))
    assert list_sections(page)[:4] == ["components", "loadings", "split-half", "verdict"]
    assert {"Loadings: emission", "Split-half loadings: emission"} <= set(panels)


def test_a_check_of_new_data_opens_with_the_verdict(render, tmp_path):
    fit_cp().save(tmp_path / "fit.tnfit", data=False)
    page, _ = render(tn.load(tmp_path / "fit.tnfit"), X + RNG.normal(0, 0.01, X.shape))
    assert list_sections(page)[0] == "verdict"
    assert set(OPENING_SECTIONS) < set(list_sections(page))
    assert page.count("saved without it") == 2


def test_more_components_than_colors_get_a_second_panel(render):
    factors = [RNG.normal(size=(size, 13)) for size in X.shape]
    fit = tn.fit(X, mean=tn.External((np.ones(13), factors)), covariance="identity")
    page, panels = render(fit)
    assert "Components 0 to 5, of 13." in page
    legend = draw_panel(panels["Components 6 to 11, of 13."]).get_legend()
    assert [int(text.get_text()) for text in legend.get_texts()] == list(range(6, 12))


def test_the_bands_of_nonnegative_loadings_stay_within_those_of_a_unit_vector():
    spike = np.einsum("i,j,k", np.ones(6), np.eye(5)[0], np.ones(4))
    data = spike + np.random.default_rng(0).normal(0, 0.5, spike.shape)
    fit = tn.fit(data, mean=tn.CP(1, nonnegative=True), covariance="identity")
    table = fit.confidence_intervals(n_simulations=19).query("parameter == 'loading'")
    assert (table.lower.min(), table.upper.max()) == (0, 1)


def test_a_wide_band_does_not_flatten_the_loadings():
    rows, axis = np.array([[0.0, 0.1, 0.2]]), Axis("time", 3, coordinates=np.arange(3))
    bounds = np.array([rows - 0.01, rows + 1])
    ax = draw_panel(Panel("", lambda ax: draw_loadings(ax, rows, bounds, axis, 0)))
    assert_allclose(ax.get_ylim(), [-0.06, 0.26])


def test_a_dilution_series_is_evenly_spaced_and_labeled_by_value(render):
    _, panels = render(fit_cp(X.assign_coords(emission=10.0 ** np.arange(-3, 4))))
    ax = draw_panel(panels["Loadings: emission"])
    assert ax.get_xscale() == "log"
    assert_allclose(np.log10(ax.get_xlim()), [-3 - 3 / 7, 3 + 3 / 7])
    assert [label.get_text() for label in ax.get_xticklabels()][:3] == ["0.001", "0.01", "0.1"]
