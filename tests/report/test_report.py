"""The report is complete, safe to open and readable, for every kind of result."""

import html
import re
import subprocess
import sys
from itertools import pairwise

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensornormal as tn
from tensornormal.report import document
from tensornormal.report.panel import Panel

SPECIAL_LABELS = [
    "<script>alert(1)</script>",
    "$x_1$",
    "=1+1",
    r"$\nonsense{$",
    "日本\n",
    "W" * 300,
]
TEXT_SECTIONS = {
    "verdict",
    "model",
    "checks",
    "outliers",
    "residuals",
    "gaps",
    "intervals",
    "reproduce",
}
NOISE_SECTIONS = {"quantiles", "correlations", "covariances", "energies"}
OPENING_SECTIONS = ["components", "loadings", "scores", "split-half", "influence"]
LOW_RANK_SECTIONS = {"leverage", *OPENING_SECTIONS}


def draw_noise(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def draw_rank_two():
    a, b, c = np.split(draw_noise(24, 2), [9, 17])
    return 4 * np.einsum("ir,jr,kr->ijk", a, b, c) + draw_noise(9, 8, 7)


def fit_and_diagnose(data, *args, **options):
    return tn.diagnose(tn.fit(data, *args, **options), n_simulations=19, n_jobs=1)


def diagnose_missing_cells():
    data = draw_noise(30, 5, 4)
    data[:, 1], data[:, 0, 0], data[3] = np.nan, np.nan, np.nan
    data[:15, :, 2], data[15:, :, 3] = np.nan, np.nan
    return fit_and_diagnose(data, 0)


def diagnose_singular_fit():
    data = draw_noise(30, 5, 4)
    data -= data.mean(axis=2, keepdims=True)
    data[:, 2] = 0
    return tn.diagnose(tn.fit(data, 0), draw_noise(6, 5, 4), 19)


def diagnose_special_labels():
    times = pd.date_range("2020-01-01", periods=40, freq="7h", tz="Europe/Vienna")
    coords = {"when": times, "<b>$y$": SPECIAL_LABELS, "nm": np.geomspace(9e5, 1e5, 14)}
    return fit_and_diagnose(xr.DataArray(draw_noise(40, 6, 14), coords, list(coords)), "when")


def diagnose_known_distribution():
    distribution = tn.TensorNormal(np.zeros((3, 2)), [np.ones((3, 3)), np.eye(2)])
    return tn.diagnose(
        distribution, distribution.sample(8, rng=0), 19, rng=np.random.default_rng(0)
    )


def diagnose_long_mode():
    return fit_and_diagnose(draw_noise(100_000, 2), mean="zero", covariance=["ar1", "identity"])


def diagnose_external_mean():
    return fit_and_diagnose(
        draw_rank_two(),
        mean=tn.External(draw_rank_two() - draw_noise(9, 8, 7)),
        covariance="identity",
    )


# For each kind of result, a function that creates it and its sections besides TEXT_SECTIONS.
CASES = {
    "one vector": (
        lambda: fit_and_diagnose(draw_noise(300), mean="constant", covariance="ar1"),
        NOISE_SECTIONS | {"correlograms"},
    ),
    "order five": (
        lambda: fit_and_diagnose(draw_noise(12, 2, 3, 1, 2, 2), 0, tn.Additive([1])),
        NOISE_SECTIONS,
    ),
    "single numbers": (lambda: fit_and_diagnose(draw_noise(20, 1), 0), {"quantiles", "energies"}),
    "many observations": (lambda: fit_and_diagnose(draw_noise(20_000, 3), 0), NOISE_SECTIONS),
    "long mode": (diagnose_long_mode, NOISE_SECTIONS | {"correlograms"}),
    "tiny units": (
        lambda: fit_and_diagnose(1e-100 * draw_noise(9, 4), 0, tn.Groups([0, 1, 2] * 3)),
        NOISE_SECTIONS | {"effect"},
    ),
    "regression": (
        lambda: fit_and_diagnose(draw_noise(20, 3), 0, tn.Regression(range(20))),
        NOISE_SECTIONS | {"leverage", "effect"},
    ),
    "special groups": (
        lambda: fit_and_diagnose(
            draw_noise(28, 2, 3, 230), 0, tn.Groups([*SPECIAL_LABELS, "a"] * 4)
        ),
        NOISE_SECTIONS | {"effect"},
    ),
    "tucker": (
        lambda: fit_and_diagnose(draw_rank_two(), mean=tn.Tucker((2, 2, 2))),
        NOISE_SECTIONS | LOW_RANK_SECTIONS,
    ),
    "exact": (
        lambda: fit_and_diagnose(np.outer([1.0, 2, 3], [1, 5, 2, 3]), mean=tn.CP(1)),
        LOW_RANK_SECTIONS,
    ),
    "t family": (
        lambda: fit_and_diagnose(draw_noise(40, 4, 3) ** 3, 0, family="t"),
        NOISE_SECTIONS | {"better"},
    ),
    "external": (diagnose_external_mean, NOISE_SECTIONS | {"components"}),
    "missing cells": (diagnose_missing_cells, NOISE_SECTIONS),
    "singular and held out": (diagnose_singular_fit, NOISE_SECTIONS),
    "known": (diagnose_known_distribution, NOISE_SECTIONS),
    "special labels": (diagnose_special_labels, NOISE_SECTIONS),
}


def render_page(checks, output_directory, **options):
    checks.to_html(output_directory / "report.html", **options)
    return (output_directory / "report.html").read_text("utf-8")


def list_sections(page):
    return re.findall(r'<section id="([\w-]+)"', page)


def assert_legible(figure):
    """Assert that all artists are inside `figure`, and that no tick labels overlap."""
    figure.draw_without_rendering()
    bounding_box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert (
        min(bounding_box.x0, bounding_box.y0, width - bounding_box.x1, height - bounding_box.y1)
        > -0.01
    )
    for ax in figure.axes:
        for axis in (ax.xaxis, ax.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)
            boxes = [
                label.get_window_extent() for position, label in ticks if low <= position <= high
            ]
            assert not any(first.overlaps(second) for first, second in pairwise(boxes))


@pytest.fixture
def no_images(monkeypatch):
    monkeypatch.setattr(Panel, "render_png", lambda panel, dpi: b"")


@pytest.mark.parametrize("kind", CASES)
def test_every_kind_of_result_gives_its_sections_and_legible_plots(kind, tmp_path, monkeypatch):
    create_checks, expected = CASES[kind]
    monkeypatch.setattr(
        Panel, "render_png", lambda panel, dpi: assert_legible(panel.build_figure()) or b""
    )
    page = render_page(create_checks(), tmp_path)
    assert set(list_sections(page)) == TEXT_SECTIONS | expected
    assert page.count("<figure>") == page.count("In a healthy fit") > 0
    assert not re.search(r"\bnan\b", page)


@pytest.mark.usefixtures("no_images")
def test_the_effect_section_shows_the_default_test_and_escapes_labels(tmp_path):
    fit = tn.fit(draw_noise(24, 3, 4), 0, tn.Groups(SPECIAL_LABELS * 4))
    page = render_page(tn.diagnose(fit, n_simulations=19, n_jobs=1), tmp_path)
    assert f"<dt>global p-value</dt><dd>{fit.test_effect().p_value:.3g}</dd>" in page
    assert "<h3>Estimate: &lt;script&gt;alert(1)&lt;/script&gt; minus " in page
    assert "<script" not in page


@pytest.mark.usefixtures("no_images")
def test_the_verdict_and_findings_precede_the_notes_and_the_command(tmp_path):
    data = draw_noise(40, 4, 3)
    data[7] *= 6
    fit = tn.fit(data, 0)
    checks = tn.diagnose(fit, n_simulations=39, rng=1234)
    page = html.unescape(render_page(checks, tmp_path, command="tensornormal report a.nc"))
    page_start = page[: page.index('<section id="model"')]
    assert "The checks reject the model (p = 0.025)" in page_start
    assert checks.findings
    assert all(finding in page_start for finding in checks.findings)
    assert all(note in page for note in fit.notes + checks.notes)
    assert all(name in page for name in checks.table.index)
    assert ">observation 7</td>" in page
    assert page.count("forces this matrix to the identity") == 2
    page_end = page[page.index('<section id="reproduce"') :]
    assert all(
        fragment in page_end for fragment in ("tensornormal report a.nc", "1234", np.__version__)
    )


@pytest.mark.usefixtures("no_images")
def test_too_few_simulations_to_reject_give_no_verdict(tmp_path):
    page = render_page(tn.diagnose(tn.fit(draw_noise(40, 4, 3) ** 5, 0), n_simulations=9), tmp_path)
    assert "Too few simulations for a verdict" in page


@pytest.mark.usefixtures("no_images")
def test_labels_and_the_command_stay_text(tmp_path):
    data = xr.DataArray(
        draw_noise(30, 6, 3), {"<i>": SPECIAL_LABELS}, ("<u>", "<i>", '" onload="x')
    )
    data[4, 0, 1] = 40
    page = render_page(fit_and_diagnose(data, "<u>"), tmp_path, command="</pre><script> \udcff.csv")
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in page
    assert not re.search('<script|<i>|<u>|" onload', page)


@pytest.mark.usefixtures("no_images")
def test_the_evidence_across_ranks_is_shown(tmp_path):
    selection = tn.select_rank(draw_rank_two(), [1, 2, 3], n_simulations=59, covariance="identity")
    page = render_page(tn.diagnose(selection.fits[2], n_simulations=19), tmp_path, ranks=selection)
    assert list_sections(page)[-5:] == [
        "leverage",
        "ranks",
        "gaps",
        "intervals",
        "reproduce",
    ]
    assert "2 (chosen)" in page
    assert selection.reason in html.unescape(page)


def test_the_page_is_reproducible_and_leaves_matplotlib_settings_unchanged(tmp_path):
    original_settings = dict.copy(matplotlib.rcParams)
    first, second = (
        render_page(fit_and_diagnose(draw_noise(20, 1), 0), tmp_path) for _ in range(2)
    )
    assert first == second
    assert dict.copy(matplotlib.rcParams) == original_settings


def test_the_libraries_are_imported_lazily_and_pyplot_is_not_imported(tmp_path):
    program = (
        "import sys, numpy, tensornormal as tn, tensornormal.plots\n"
        "checks = tn.diagnose(tn.fit(numpy.sin(numpy.arange(9))[:, None], 0), n_simulations=19)\n"
        "assert not {'matplotlib', 'jinja2'} & set(sys.modules)\n"
        "checks.to_html(sys.argv[1])\n"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "report.html"], check=True)


def test_image_resolution_decreases_until_the_page_is_small_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(Panel, "render_png", lambda panel, dpi: bytes(30 * dpi**2))
    assert (
        1e6
        < len(render_page(fit_and_diagnose(draw_noise(20, 3), 0), tmp_path))
        <= document.MAX_PAGE_BYTES
    )


@pytest.mark.parametrize("library", ["matplotlib", "jinja2"])
def test_a_missing_library_is_named_with_its_remedy(library, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(tn.InputError, match=rf'{library}.*pip install "\.\[all\]"'):
        render_page(fit_and_diagnose(draw_noise(20, 3), 0), tmp_path)


def test_a_failure_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_interrupt(panel, dpi):
        raise KeyboardInterrupt

    checks, path = fit_and_diagnose(draw_noise(20, 3), 0), tmp_path / "report.html"
    path.write_text("old")
    monkeypatch.setattr(Panel, "render_png", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        checks.to_html(path)
    with pytest.raises(tn.InputError, match="result of select_rank"):
        checks.to_html(path, ranks=3)
    with pytest.raises(tn.InputError, match="Cannot write"):
        checks.to_html(tmp_path / "absent" / "report.html")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_real_data_with_missing_cells_gives_a_small_page(real_data, tmp_path):
    page = render_page(fit_and_diagnose(real_data("sonnblick"), "year"), tmp_path)
    assert len(page) < 2e6
    assert "The data has 101 missing cells" in page
    assert "variable=SP, month=Dec" in page
