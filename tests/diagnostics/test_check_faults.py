"""Each injected fault is detected by its check, and the finding gives its location."""

import re

import dense
import numpy as np
import pytest
import xarray as xr

import tensornormal as tn

FACTORS = [dense.build_ar1(6, 0.8), dense.build_ar1(5, 0.7), dense.build_ar1(4, 0.6)]
PARAMETERS = dense.build_centered_parameters(*FACTORS)
SINGLE_TENSOR_PARAMETERS = dense.build_centered_parameters(
    dense.build_ar1(20, 0.7), dense.build_ar1(15, 0.7), dense.build_ar1(12, 0.6)
)


def add_labels(x):
    dims = ["trial", "a", "b", "c"][-x.ndim :]
    labels = {
        dim: [f"{dim}{index:02}" for index in range(size)]
        for dim, size in zip(dims, x.shape, strict=True)
    }
    return xr.DataArray(x, labels)


def fit_and_diagnose(x, mean="free", covariance="full"):
    fit = tn.fit(add_labels(x), "trial" if x.ndim == 4 else None, mean, covariance)
    return tn.diagnose(fit, n_simulations=59)


def get_finding(checks, check, phrase):
    """Assert that `check` and the verdict reject, and return the one finding with `phrase`."""
    assert checks.table.p_value[check] <= 0.05
    assert checks.p_value <= 0.05
    (text,) = (text for text in checks.findings if phrase in text)
    return text


def test_a_true_model_has_no_findings():
    checks = fit_and_diagnose(dense.draw_observations(PARAMETERS, 30))
    assert checks.p_value > 0.05
    assert checks.findings == []


def test_a_wrong_scale_is_detected():
    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS), 1.5 * dense.draw_observations(PARAMETERS, 30), 59
    )
    text = get_finding(checks, "norm", "times as large")
    assert float(re.search(r"[\d.]+(?= times)", text)[0]) == pytest.approx(1.5, rel=0.05)


def test_a_wrong_scale_is_not_reported_as_heavy_tails_or_added_noise():
    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS), 1.5 * dense.draw_observations(PARAMETERS, 30), 59
    )
    assert "times as large" in checks.findings[0]
    assert not [text for text in checks.findings if "heavy" in text or "on top" in text]


def test_an_excessive_scale_is_not_reported_as_nonseparability():
    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS), 0.3 * dense.draw_observations(PARAMETERS, 30), 59
    )
    assert not [text for text in checks.findings if "separable" in text or "not factor" in text]


def test_a_wrong_structure_is_detected():
    paired_covariance = np.eye(5)
    paired_covariance[1, 3] = paired_covariance[3, 1] = 0.9
    x = dense.draw_observations(
        dense.build_centered_parameters(FACTORS[0], paired_covariance, FACTORS[2]), 30
    )
    checks = fit_and_diagnose(x, covariance=["full", "diagonal", "full"])
    text = get_finding(checks, "mode_covariance", "does not fit")
    assert set(re.findall(r"b\d\d", text)) == {"b01", "b03"}


def test_the_contrast_in_a_finding_has_the_stated_deviations():
    paired_covariance = np.array([[4, 5.4], [5.4, 9]])
    x = dense.draw_observations(
        dense.build_centered_parameters(np.eye(6), paired_covariance, np.eye(4)), 60
    )
    checks = fit_and_diagnose(x, "zero", ["identity", "diagonal", "identity"])
    text = get_finding(checks, "mode_covariance", "does not fit")
    weights = np.zeros(2)
    for weight, index in re.findall(r"([+-][\d.]+) x \[\W?b(\d\d)", text):
        weights[int(index)] = float(weight)
    model_deviation, data_deviation = map(
        float, re.search(r"s\.d\. of (\S+); the data have (\S+)", text).groups()
    )
    fibers = dense.unfold_mode(x, 1)
    assert data_deviation == pytest.approx(np.sqrt(np.mean((weights @ fibers) ** 2)), rel=0.03)
    assert model_deviation == pytest.approx(
        np.sqrt(weights**2 @ (fibers**2).mean(axis=1)), rel=0.03
    )


@pytest.mark.parametrize(
    "parameters", [PARAMETERS, SINGLE_TENSOR_PARAMETERS], ids=["replicates", "one tensor"]
)
def test_a_second_kronecker_term_is_detected(parameters):
    observation_count = 30 if parameters is PARAMETERS else 1
    other_parameters = dense.build_centered_parameters(
        *(dense.build_ar1(len(c), -0.7) for c in parameters.covariances)
    )
    x = dense.draw_observations(parameters, observation_count) + 0.5 * dense.draw_observations(
        other_parameters, observation_count, seed=2
    )
    checks = fit_and_diagnose(x) if observation_count > 1 else fit_and_diagnose(x[0], "zero")
    assert checks.table.p_value["separability"] <= 0.05
    assert checks.p_value <= 0.05


def test_the_pair_of_modes_that_is_not_separable_is_named():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 6, 5, 4))
    x[:, :, 1, 2] = 0.9 * x[:, :, 3, 0] + 0.436 * x[:, :, 1, 2]
    text = get_finding(fit_and_diagnose(x), "separability", "not separable")
    assert re.search(r"b01\W+c02", text)
    assert re.search(r"b03\W+c00", text)


@pytest.mark.parametrize(
    "parameters", [PARAMETERS, SINGLE_TENSOR_PARAMETERS], ids=["replicates", "one tensor"]
)
def test_added_white_noise_is_detected(parameters):
    x = dense.draw_observations(parameters, 30 if parameters is PARAMETERS else 1)
    x += 0.05**0.5 * np.random.default_rng(2).standard_normal(x.shape)
    checks = (
        fit_and_diagnose(x) if parameters is PARAMETERS else fit_and_diagnose(x[0], "zero", "ar1")
    )
    assert get_finding(checks, "nugget", "independent noise")


@pytest.mark.parametrize("factor", [3, 0.05])
def test_a_cell_with_a_different_variance_is_detected(factor):
    x = np.random.default_rng(0).standard_normal((200, 6, 5, 4))
    x[:, 2, 3, 1] *= factor
    text = get_finding(fit_and_diagnose(x), "cell_variance", "do not factor")
    assert re.search(r"At \W*a=\W?a02\W+b=\W?b03\W+c=\W?c01", text)
    data_deviation = float(re.search(r"the data have ([\d.]+\d)", text)[1])
    assert data_deviation == pytest.approx(x[:, 2, 3, 1].std(), rel=0.02)


def test_a_noisy_fiber_in_one_tensor_is_detected():
    x = np.random.default_rng(0).standard_normal((20, 15, 12))
    x[:, 7, 3] *= 3
    text = get_finding(fit_and_diagnose(x, "zero", "identity"), "cell_variance", "do not factor")
    assert re.search(r"b07\W+c=\W?c03", text)


def test_heavy_tails_are_detected():
    x = np.random.default_rng(0).standard_t(5, (30, 6, 5, 4))
    assert get_finding(fit_and_diagnose(x), "tails", "heavy")


def test_a_scaled_observation_is_detected():
    x = dense.draw_observations(PARAMETERS, 30)
    x[17] *= 2
    checks = fit_and_diagnose(x)
    assert "trial17" in get_finding(checks, "observation", "outlying observation")
    assert list(checks.outliers.query("kind == 'observation'").labels) == [{"trial": "trial17"}]


def test_a_scaled_slice_is_detected():
    x = dense.draw_observations(PARAMETERS, 30)
    x[11, :, 2] *= 3
    checks = fit_and_diagnose(x)
    assert re.search("b02.*trial11", get_finding(checks, "slice", "outlying slice"))
    assert checks.outliers.query("kind == 'slice'").labels.iloc[0] == {
        "trial": "trial11",
        "b": "b02",
    }


def test_a_shifted_cell_is_detected():
    x = dense.draw_observations(PARAMETERS, 30)
    x[4, 3, 2, 1] -= 2
    text = get_finding(fit_and_diagnose(x), "cell", "outlying cell")
    assert re.search("a03.*b02.*c01.*trial04.*below", text)


@pytest.mark.parametrize("rho", [0.3, -0.3])
def test_serial_correlation_is_detected(rho):
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(30, rho), *FACTORS), 1
    )[0]
    text = get_finding(fit_and_diagnose(x), "serial", "not independent")
    assert float(re.search(r"correlate (-?\d\.\d+)", text)[1]) == pytest.approx(rho, abs=0.06)


@pytest.mark.parametrize("observation_count", [1, 4])
def test_a_missing_component_is_detected(observation_count):
    loadings = [
        np.exp(-((np.arange(size) - center) ** 2) / 4)
        for size, center in [(20, 13), (15, 4), (12, 8)]
    ]
    x = (
        dense.draw_observations(SINGLE_TENSOR_PARAMETERS, observation_count)
        + 50
        + 16 * np.einsum("a,b,c->abc", *loadings)
    )
    checks = fit_and_diagnose(x if observation_count > 1 else x[0], tn.CP(1), "ar1")
    text = get_finding(checks, "leftover_rank", "misses a component")
    assert re.search("a13.*b04.*c08", text)
    assert "rank" in text


def test_outliers_are_reported_before_the_lack_of_separability_that_they_cause():
    x = dense.draw_observations(PARAMETERS, 30)
    x[3] *= 4
    findings = fit_and_diagnose(x).findings
    finding_indices = [
        [phrase in text for text in findings].index(True)
        for phrase in ("outlying obs", "not separable")
    ]
    assert finding_indices == sorted(finding_indices)


def test_a_shifted_mean_in_held_out_data_is_detected():
    fit = tn.fit(dense.draw_observations(PARAMETERS, 30), 0)
    new_data = dense.draw_observations(PARAMETERS, 10, seed=2)
    assert tn.diagnose(fit, new_data, 59).p_value > 0.05
    assert get_finding(tn.diagnose(fit, new_data + 3, 59), "leftover_rank", "misses a component")


def test_a_shifted_mean_is_not_reported_as_serial_dependence():
    checks = tn.diagnose(
        tn.TensorNormal(*PARAMETERS), dense.draw_observations(PARAMETERS, 10) + 3, 59
    )
    assert checks.p_value <= 0.05
    assert not [text for text in checks.findings if "not independent" in text]


def test_an_extreme_cell_is_not_masked_by_the_fit():
    x = dense.draw_observations(PARAMETERS, 30)
    x[4, 3, 2, 1] += 1e4
    checks = fit_and_diagnose(x)
    assert checks.p_value <= 0.05
    top_labels = checks.outliers.query("kind == 'cell'").labels.iloc[0]
    assert top_labels == {"trial": "trial04", "a": "a03", "b": "b02", "c": "c01"}


def test_a_contrast_that_the_mean_removes_is_not_reported():
    x = tn.TensorNormal(np.zeros((400, 6)), [np.eye(400), dense.build_ar1(6, 0.8)]).sample(1, 0)[0]
    checks = tn.diagnose(tn.fit(x, mean=tn.Additive(), covariance="identity"), n_simulations=99)
    match = re.search(r"s\.d\. of (\S+); the data have (\S+) ", " ".join(checks.findings))
    assert float(match[2]) > float(match[1])
