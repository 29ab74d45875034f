"""The verdict with failed refits, with an excessive covariance, and with untested findings."""

from itertools import count

import dense
import numpy as np
import pytest

import tensornormal as tn
from tensornormal.estimation.optimizer import Status
from tensornormal.inference.bootstrap import BootstrapDesign

SHAPE = (4, 5)


def build_distribution(scale=1.0):
    return tn.TensorNormal(np.zeros(SHAPE), [np.eye(size) for size in SHAPE], scale)


def draw_noise(observation_count=30, seed=0):
    return np.random.default_rng(seed).standard_normal((observation_count, *SHAPE))


def render_report(checks, directory):
    checks.to_html(directory / "report.html")
    return (directory / "report.html").read_text()


def limit_successful_refits(monkeypatch, success_count):
    """Make all but the first `success_count` refits of each batch fail."""
    refit = BootstrapDesign.refit

    def refit_first_data_sets(design, data, start):
        result = refit(design, data, start)
        is_successful = np.arange(len(data)) < success_count
        return result._replace(status=np.where(is_successful, result.status, Status.DEGENERATE))

    monkeypatch.setattr(BootstrapDesign, "refit", refit_first_data_sets)


def test_a_failing_refit_function_gives_no_verdict(tmp_path):
    data, call_counter = np.random.default_rng(0).standard_t(1.5, (12, 8, 6)), count()

    def refit_mean(values):
        if next(call_counter) >= 5:
            raise np.linalg.LinAlgError
        return np.zeros_like(values)

    fit = tn.fit(data, mean=tn.External(np.zeros_like(data), refit_mean), covariance="identity")
    checks = tn.diagnose(fit, n_simulations=99, n_jobs=1)
    assert np.isnan(checks.p_value)
    report = render_report(checks, tmp_path)
    for text in str(checks).splitlines()[0], " ".join(checks.notes), report:
        assert "of 99 refits failed" in text
        assert "no misfit" not in text
    assert "n_simulations=99" in report


@pytest.mark.parametrize("success_count", [0, 1, 18, 19])
def test_a_verdict_and_outliers_need_19_successful_refits(monkeypatch, success_count):
    limit_successful_refits(monkeypatch, success_count)
    data = draw_noise()
    data[3, 2, 1] += 20
    checks = tn.diagnose(tn.fit(data, 0), n_simulations=99)
    expected = 0.05 if success_count == 19 else np.nan
    assert checks.p_value == pytest.approx(expected, nan_ok=True)
    assert checks.outliers.empty == (success_count < 19)


@pytest.mark.parametrize("success_count", [0, 5])
@pytest.mark.parametrize("scale", [0.1, 1, 10])
def test_an_exact_check_rejects_without_refits(monkeypatch, scale, success_count):
    limit_successful_refits(monkeypatch, success_count)
    checks = tn.diagnose(tn.fit(draw_noise(), 0, covariance="identity", scale=scale), None, 99)
    if scale == 1:
        assert np.isnan(checks.p_value)
    else:
        assert checks.p_value < 1e-10
        assert "times as large" in checks.findings[0]


@pytest.mark.parametrize(("success_count", "expected"), [(0, np.nan), (18, np.nan), (19, 0.05)])
def test_compare_counts_only_successful_refits(monkeypatch, success_count, expected):
    limit_successful_refits(monkeypatch, success_count)
    data = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(4, 0.8), dense.build_ar1(5, 0.8)), 30
    )
    fits = {name: tn.fit(data, 0, covariance=name) for name in ("identity", "ar1")}
    table = tn.compare(fits, 99)
    assert table.p_value["ar1"] == pytest.approx(expected, nan_ok=True)
    assert list(table.failed_refits) == [0, 99 - success_count]


@pytest.mark.parametrize("scale", [1.5, 100, 1e12])
@pytest.mark.parametrize("kind", ["known", "missing cells", "given scale", "held-out", "t"])
def test_an_excessive_covariance_is_rejected(kind, scale):
    data, model = draw_noise(), build_distribution(scale)
    if kind == "missing cells":
        data[np.random.default_rng(1).random(data.shape) < 0.2] = np.nan
    elif kind == "given scale":
        model, data = tn.fit(data, 0, covariance="identity", scale=scale), None
    elif kind == "held-out":
        model = tn.fit(scale**0.5 * draw_noise(100, seed=1), 0)
    elif kind == "t":
        model = tn.TensorT(np.zeros(SHAPE), [np.eye(4), np.eye(5)], scale=scale, df=30)
    checks = tn.diagnose(model, data, 199)
    assert checks.p_value <= 0.05
    assert checks.table.p_value["norm"] > 0.99
    assert "too large" in checks.findings[0]


def test_the_two_sided_verdict_keeps_its_level_and_agrees_with_the_findings():
    results = [
        tn.diagnose(build_distribution(), draw_noise(2, seed), 39, seed + 1000, n_jobs=1)
        for seed in range(300)
    ]
    assert 0.02 <= np.mean([checks.p_value <= 0.05 for checks in results]) <= 0.08
    assert not any(checks.findings for checks in results if checks.p_value > 0.05)


def test_the_headline_is_qualified_by_a_finding_that_no_test_gives(tmp_path):
    data = draw_noise(200)
    assert "no misfit" in str(tn.diagnose(tn.fit(data, 0), n_simulations=39))
    data[100] = data[4]
    checks = tn.diagnose(tn.fit(data, 0), n_simulations=39)
    assert checks.p_value > 0.05
    for text in str(checks), render_report(checks, tmp_path):
        assert "but see 1 finding" in text
        assert "no misfit" not in text
