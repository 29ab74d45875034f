"""The findings report known features of the public data sets in TENSORNORMAL_DATA."""

import xarray as xr

import tensornormal as tn


def get_outlier_labels(checks, criterion):
    return list(checks.outliers.labels[checks.outliers.by == criterion])


def has_finding(checks, *phrases):
    return any(all(phrase in text for phrase in phrases) for text in checks.findings)


def test_leverage_finds_the_excluded_samples_of_dorrit(real_data):
    x = real_data("dorrit")
    checks = tn.diagnose(tn.fit(x, mean=tn.CP(4), covariance="identity"), n_simulations=19)
    excluded = set(x["sample"].values[x.owner_excluded == 1])
    assert {
        labels["sample"] for labels in get_outlier_labels(checks, "leverage") if "sample" in labels
    } == excluded
    assert has_finding(checks, "leverage", *excluded)


def test_the_duplicated_trial_and_the_flat_channel_of_eeg_are_reported(real_data):
    checks = tn.diagnose(tn.fit(real_data("eeg"), "trial"), n_simulations=19)
    assert get_outlier_labels(checks, "duplicate") == [{"trial": 1}]
    assert get_outlier_labels(checks, "flat") == [
        {"trial": trial, "channel": "CZ"} for trial in (10, 11, 12)
    ]
    assert has_finding(checks, "trial 1 ", "copy", "trial 0")
    assert has_finding(checks, "Flat", "CZ")


def test_the_constant_cell_of_sonnblick_is_reported(real_data):
    checks = tn.diagnose(tn.fit(real_data("sonnblick"), "year"), n_simulations=39)
    assert get_outlier_labels(checks, "constant") == [{"variable": "SP", "month": "Dec"}]
    assert has_finding(checks, "Constant", "SP", "Dec")


def test_amino_has_three_analytes(real_data):
    assert tn.select_rank(real_data("amino"), range(2, 5), n_simulations=39).rank == 3


def test_the_scatter_band_of_amino_is_reported(real_data):
    checks = tn.diagnose(tn.fit(real_data("amino"), mean=tn.CP(3)), n_simulations=19)
    assert has_finding(checks, "band", "emission", "excitation")


def test_irish_wind_is_not_separable(real_data):
    x = real_data("irish_wind")
    weeks = x.values[: len(x) // 7 * 7].reshape(-1, 7, 12) ** 0.5
    weeks = xr.DataArray(weeks, {"station": x.station.values}, ("week", "day", "station"))
    checks = tn.diagnose(tn.fit(weeks, "week"), n_simulations=39)
    assert checks.table.p_value["separability"] == 1 / 40
    assert has_finding(checks, "not separable", "day", "station")
