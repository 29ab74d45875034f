"""The report in a real browser."""

import os
import shutil

import numpy as np
import pytest
import xarray as xr

import tensornormal as tn

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
SECTIONS = [
    *("components", "loadings", "scores", "split-half", "influence"),
    *("verdict", "better", "model", "checks", "outliers", "residuals", "quantiles", "correlations"),
    *(
        "correlograms",
        "covariances",
        "energies",
        "leverage",
        "ranks",
        "gaps",
        "intervals",
        "reproduce",
    ),
]
SCRIPT_LABEL = "<script>console.error('ran')</script>"


@pytest.fixture
def browser():
    """Launch Chromium from the PATH. With CI_BROWSER set, its absence is a failure."""
    fail_or_skip = pytest.fail if os.environ.get("CI_BROWSER") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        fail_or_skip("Playwright is not installed")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        fail_or_skip("There is no chromium on the PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


def test_the_report_opens_offline_and_fits_any_screen(browser, tmp_path):
    rng = np.random.default_rng(0)
    signal = np.einsum("i,j,k->ijk", *(rng.uniform(1, 3, size) for size in (4, 12, 8)))
    data = xr.DataArray(
        signal + 0.1 * rng.standard_normal(signal.shape),
        {"sample": [SCRIPT_LABEL, "$x_1$", "=1+1", "W" * 200]},
        ("sample", "time", "probe"),
    )
    data[0, 0, 0], data[3, 5, 5], data[1, 2, 3] = data[0, 0, 0] + 2, data[3, 5, 5] + 2, np.nan
    selection = tn.select_rank(data, [1], n_simulations=39, covariance="ar1")
    path = tmp_path / "report.html"
    tn.diagnose(selection.fits[1], n_simulations=39).to_html(path, selection)

    page, requests, console_messages = browser.new_context(offline=True).new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("pageerror", console_messages.append)
    page.goto(path.as_uri())

    assert page.locator("section").evaluate_all("nodes => nodes.map(node => node.id)") == SECTIONS
    links = page.locator("nav a").evaluate_all("nodes => nodes.map(node => node.hash)")
    assert links == [f"#{name}" for name in SECTIONS]
    assert page.locator("img").count() > 20
    assert page.locator("img").evaluate_all(
        "nodes => nodes.every(img => img.naturalWidth && img.alt)"
    )
    assert SCRIPT_LABEL in page.inner_text("#outliers")
    assert page.locator("script").count() == 0
    for width in (1280, 880, 700, 340):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert console_messages == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
