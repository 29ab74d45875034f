"""Saving and loading fits."""

import json
import re
import zipfile
from pathlib import Path

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import tensornormal as tn
from tensornormal.components import RECORD_TYPES

X, NEW_DATA = dense.draw_labeled_data(), dense.draw_labeled_data()[:6] + 0.3
X = X.assign_coords(arm=("trial", list("abc") * 10), age=("trial", np.arange(30.0) ** 0.5))
NEW_DATA = NEW_DATA.assign_coords(arm=("trial", list("cab") * 2), age=("trial", np.arange(6.0)))
DESIGN = np.random.default_rng(0).standard_normal((4, 5, 2))
MEANS = {
    "free": "free",
    "zero": "zero",
    "constant": "constant",
    "known": DESIGN[..., 0],
    "linear": tn.Linear(DESIGN),
    "additive": tn.Additive(["time"]),
    "groups": tn.Groups("arm"),
    "regression": tn.Regression(["age"]),
    "cp": tn.CP(1),
    "tucker": tn.Tucker(2),
    "external": tn.External(DESIGN[..., 1]),
}

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
# By format version and name, what the writer computed: the log-likelihood, the parameter count,
# and the scores of the first three observations plus 0.25.
SAVED_RESULTS = {
    "1-additive": (-442.51057346, 29, [-38.62614241, -41.85577314, -40.37106951]),
    "1-cp": (-399.39209046, 12, [-31.46646672, -32.76319517, -36.15259868]),
    "1-external": (-514.52252245, 11, [-41.14359084, -42.7645735, -45.37811573]),
    "1-free": (-430.17608286, 31, [-36.66514095, -41.17511483, -38.02023806]),
    "1-groups": (-385.53915837, 71, [-36.01861613, -38.13099672, -36.83588586]),
    "1-known": (-484.33435936, 5, [-37.99468726, -38.9738658, -45.36449022]),
    "1-linear": (-517.06788071, 5, [-40.05563377, -39.06929865, -43.66087915]),
    "1-regression": (-423.25226351, 55, [-29.58627419, -40.79419121, -35.23142419]),
    "1-tucker": (-438.42621033, 24, [-37.77512653, -36.05008241, -38.77309446]),
    "1-variances": (-501.62841838, 22, [-40.09945667, -40.6811007, -43.43139517]),
    "2-nugget": (-619.77579202, 33, [-24.18156553, -19.93593953, -23.29988242]),
    "2-two-terms": (-564.93624504, 55, [-20.81048555, -18.9543425, -20.73467347]),
    "2-two-stage": (-1667.99537797, 117, [-63.79402076, -56.64136574, -62.15665432]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tnfit"


def save_and_load(fit, path, **options):
    fit.save(path, **options)
    return tn.load(path)


def assert_same_fit(first, second):
    assert repr(first) == repr(second)
    xr.testing.assert_identical(first.score(NEW_DATA), second.score(NEW_DATA))
    xr.testing.assert_identical(first.residuals, second.residuals)
    for new_data in (None, NEW_DATA):
        actual, expected = (tn.diagnose(fit, new_data, n_simulations=9) for fit in (first, second))
        pd.testing.assert_frame_equal(actual.table, expected.table)


@pytest.mark.parametrize("has_missing_cells", [False, True])
@pytest.mark.parametrize("mean", MEANS)
def test_every_mean_round_trips(path, mean, has_missing_cells):
    x = X.where(np.random.default_rng(1).random(X.shape) > (0.1 if has_missing_cells else 0))
    fit = tn.fit(x, "trial", MEANS[mean])
    assert_same_fit(fit, save_and_load(fit, path))


@pytest.mark.parametrize(
    "structure",
    [
        "full",
        "shrunk",
        "diagonal",
        "ar1",
        "exchangeable",
        "identity",
        np.diag([1, 2, 3, 4]),
        [1, 2, 3, 4],
    ],
)
def test_every_structure_round_trips(path, structure):
    x = X.copy()
    x[:, :, 2] = np.nan
    fit = tn.fit(x, "trial", covariance={"channel": structure})
    assert_same_fit(fit, save_and_load(fit, path))


def test_a_rounded_null_direction_keeps_its_support(path):
    x = (100 * (X - X.mean("channel"))).round(1)
    fit = tn.fit(x, "trial")
    assert_allclose(save_and_load(fit, path).score(x).sum(), fit.log_likelihood, rtol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-01-01", periods=5),
        pd.date_range("2020-01-01", periods=5, tz="UTC"),
        xr.date_range("2000-01-01", periods=5, calendar="360_day", use_cftime=True),
        pd.MultiIndex.from_arrays([list("aabbb"), [1, 2, 1, 2, 3]], names=["site", "visit"]),
        np.array(["<b>", "=1+1", 3, 4.5, "é"], object),
    ],
    ids=["dates", "zoned", "calendar", "stacked", "mixed"],
)
def test_labels_round_trip(path, labels):
    is_stacked = isinstance(labels, pd.MultiIndex)
    x = X.assign_coords(
        xr.Coordinates.from_pandas_multiindex(labels, "time") if is_stacked else {"time": labels}
    )
    fit = tn.fit(x.T, "trial")
    restored = save_and_load(fit, path)
    assert list(restored.fitted.indexes["time"]) == list(labels)
    assert_allclose(restored.score(x[..., ::-1]), fit.score(x))


def test_one_unlabeled_tensor_round_trips(path):
    fit = tn.fit(X.values.astype("f4"), mean=tn.CP(2), covariance="ar1")
    restored = save_and_load(fit, path)
    assert_array_equal(restored.residuals, fit.residuals)
    assert_array_equal(restored.mean_model.factors[0], fit.mean_model.factors[0])


def test_a_fit_saved_without_data_can_check_new_data(path):
    x = X.where(X.trial + X.time != 3)
    fit = tn.fit(x, "trial")
    restored = save_and_load(fit, path, data=False)
    assert x.values[1, 0, 0].tobytes() not in path.read_bytes()
    assert repr(tn.diagnose(restored, NEW_DATA, 9)) == repr(tn.diagnose(fit, NEW_DATA, 9))
    for operation in (
        tn.diagnose,
        tn.Fit.impute,
        lambda fit: fit.residuals,
        lambda fit: tn.compare({"a": fit}),
    ):
        with pytest.raises(tn.InputError, match="without its data"):
            operation(restored)


def test_a_refit_function_is_passed_to_load(path):
    def refit(data):
        return data.mean("trial")

    fit = tn.fit(X, "trial", tn.External(refit(X), refit))
    fit.save(path)
    assert_same_fit(fit, tn.load(path, refit=refit))


def test_a_failed_save_leaves_the_old_file(path):
    tn.fit(X, "trial").save(path)
    original_bytes = path.read_bytes()
    with pytest.raises(tn.InputError, match="Cannot save the label"):
        tn.fit(X.assign_coords(time=pd.interval_range(0, 5)), "trial").save(path)
    assert path.read_bytes() == original_bytes
    assert list(path.parent.iterdir()) == [path]


def test_corruption_at_any_offset_is_reported_or_harmless(path):
    fit = tn.fit(X, "trial")
    fit.save(path)
    content, rejected_count = path.read_bytes(), 0
    for offset in range(0, len(content), 97):
        for damaged in (
            content[:offset],
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                xr.testing.assert_identical(tn.load(path).residuals, fit.residuals)
            except tn.InputError:
                rejected_count += 1
    assert rejected_count > 1.8 * len(content) / 97


def test_a_newer_version_is_rejected(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("fit.json", json.dumps({"format": "tensornormal fit", "version": 99}))
    with pytest.raises(tn.InputError, match=r"version 99.*Upgrade"):
        tn.load(path)


@pytest.mark.parametrize("name", SAVED_RESULTS)
def test_fits_of_every_format_version_still_open(name):
    """The fixtures were written by their format version, and must not be regenerated."""
    log_likelihood, parameter_count, scores = SAVED_RESULTS[name]
    fit = tn.load(SAVED_DIRECTORY / f"version-{name}.tnfit")
    data = fit.fitted + fit.residuals
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-7)
    assert fit.n_parameters == parameter_count
    assert_allclose(fit.score(data + 0.25)[:3], scores)
    assert_allclose(fit.score(data).sum(), fit.log_likelihood)
    assert fit.distribution.mean.dims == ("channel", "time")
    assert 0 < tn.diagnose(fit, n_simulations=9).p_value <= 1


def test_every_record_kind_has_a_fixture():
    kinds = set()
    for fixture in SAVED_DIRECTORY.glob("*.tnfit"):
        record = zipfile.Path(fixture, "fit.json").read_text()
        kinds.update(re.findall(r'"kind": "(.*?)"', record))
    built_in = {
        kind for kind, cls in RECORD_TYPES.items() if cls.__module__.startswith("tensornormal")
    }
    assert built_in <= kinds
