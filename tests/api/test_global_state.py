"""Results do not depend on threads or on other libraries' settings, and leave them unchanged."""

import io
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from threading import Event

import dense
import joblib
import matplotlib
import pytest
from matplotlib import pyplot, style
from pandas.testing import assert_frame_equal
from threadpoolctl import threadpool_info, threadpool_limits

import tensornormal as tn
from tensornormal.linalg import limit_blas_threads, parallel
from tensornormal.report.labels import set_axis_labels
from tensornormal.report.panel import Panel
from tensornormal.report.progress import show_progress

TIMEOUT_SECONDS = 60
CUSTOM_SETTINGS = {
    "text.usetex": True,
    "font.size": 40,
    "figure.dpi": 20,
    "figure.autolayout": True,
    "savefig.bbox": "tight",
    "savefig.transparent": True,
    "image.origin": "lower",
    "axes.grid": True,
}


@pytest.fixture(scope="module")
def checks():
    return tn.diagnose(tn.fit(dense.draw_labeled_data(), "trial"), n_simulations=19)


@pytest.fixture
def blas_with_two_threads():
    """Set two BLAS threads and release the limit's lock, so that other threads can change it."""
    libraries = parallel._get_blas_controller()
    if not libraries.lib_controllers:
        pytest.skip("threadpoolctl cannot control this BLAS")
    original = libraries.limit(limits=2)
    with libraries.limit():
        pass
    yield
    with original:
        pass


def get_thread_counts():
    return {library.num_threads for library in parallel._get_blas_controller().lib_controllers}


def render_page(checks, path):
    checks.to_html(path)
    return path.read_bytes()


@pytest.mark.usefixtures("blas_with_two_threads")
def test_blas_limit_is_restored_when_the_first_caller_leaves_first():
    entered, released = Event(), Event()

    def hold_limit():
        with limit_blas_threads():
            entered.set()
            assert released.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            second_caller = pool.submit(hold_limit)
            assert entered.wait(TIMEOUT_SECONDS)
            assert get_thread_counts() == {1}
        released.set()
        second_caller.result()
        assert get_thread_counts() == {2}


@pytest.mark.usefixtures("blas_with_two_threads")
def test_another_thread_can_limit_blas_after_a_fit():
    def limit_blas():
        with threadpool_limits(1):
            return get_thread_counts()

    tn.fit(dense.draw_labeled_data(), "trial")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limit_blas).result() == {1}


def test_concurrent_calls_match_sequential_calls():
    def fit_and_diagnose(seed):
        fit = tn.fit(dense.draw_labeled_data(30 + 20 * seed, seed), "trial")
        return fit.log_likelihood, tn.diagnose(fit, n_simulations=299).p_value

    expected = [*map(fit_and_diagnose, range(4))]
    state = list(warnings.filters), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(fit_and_diagnose, range(4))]
    assert results == [pytest.approx(result, rel=1e-9) for result in expected]
    assert (list(warnings.filters), threadpool_info()) == state


@pytest.mark.parametrize("backend", ["multiprocessing", "loky", "threading", "sequential"])
def test_joblib_backend_does_not_change_results(backend):
    fit, calls = tn.fit(dense.draw_labeled_data(), "trial"), []

    def find_largest(whitened):
        calls.append(None)
        return float(whitened.max())

    def compute_table():
        calls.clear()
        statistics = {"largest": find_largest}
        return tn.diagnose(fit, n_simulations=299, statistics=statistics, n_jobs=2).table

    expected = compute_table()
    with joblib.parallel_config(backend):
        assert_frame_equal(compute_table(), expected, check_exact=True)
    assert len(calls) >= 300  # the statistic ran in this process


def test_page_ignores_matplotlib_settings_in_concurrent_calls(checks, tmp_path):
    expected = render_page(checks, tmp_path / "default.html")
    with style.context(["dark_background", CUSTOM_SETTINGS]), ThreadPoolExecutor(2) as pool:
        state = dict.copy(matplotlib.rcParams)
        pages = pool.map(render_page, [checks] * 2, [tmp_path / "a.html", tmp_path / "b.html"])
        assert [page == expected for page in pages] == [True, True]
        assert dict.copy(matplotlib.rcParams) == state


def test_page_images_use_the_font_family():
    panel = Panel("title", lambda ax: set_axis_labels(ax, "x", "y"))
    default_image = panel.render_png(50)
    with matplotlib.rc_context({"font.family": ["DejaVu Serif"]}):
        assert panel.render_png(50) != default_image


@pytest.mark.parametrize("name", ["dark_background", "classic"])
def test_overview_follows_the_style_and_leaves_it_unchanged(checks, name):
    pyplot.close(pyplot.figure())  # resolves the backend
    with style.context(name):
        state = dict.copy(matplotlib.rcParams)
        figure = checks.plot()
        assert figure.get_facecolor() == matplotlib.colors.to_rgba(state["figure.facecolor"])
        assert dict.copy(matplotlib.rcParams) == state
    pyplot.close(figure)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_leaves_the_standard_streams_unchanged(monkeypatch):
    monkeypatch.setattr(import_module("tensornormal.report.progress"), "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    stdout = sys.stdout
    with show_progress("Background") as report_background, ThreadPoolExecutor(1) as pool:
        with show_progress("Testing [/model]") as report:
            report("1 of 2")
            pool.submit(report_background, "1 of 2").result()
            assert sys.stdout is stdout
        assert sys.stderr is terminal
    assert "Testing [/model]: 1 of 2" in terminal.getvalue()
    terminal.close()
    with show_progress("Closed") as report:
        report("1 of 2")
