"""The temperature that calibrates the probabilities of `TensorLDA`."""

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

import tensornormal as tn
from tensornormal.inference.temperature import (
    assign_stratified_folds,
    estimate_temperature,
)
from tensornormal.sklearn import TensorLDA


def test_the_temperature_undoes_a_known_overconfidence():
    rng = np.random.default_rng(0)
    classes = (rng.random(20_000) < 0.2).astype(int)
    log_densities = -(np.subtract.outer(classes + rng.normal(size=20_000), [0, 1]) ** 2) / 2
    temperature = estimate_temperature(7 * log_densities, classes, np.log([0.8, 0.2]))
    assert_allclose(temperature, 7, rtol=0.05)


def test_the_temperature_is_bounded():
    classes, log_priors = np.arange(2), np.zeros(2)
    assert estimate_temperature(np.eye(2), classes, log_priors) == 1
    # The loss 2 log(1 + exp(1 / T)) is half a nat above its infimum, 2 log 2.
    expected = 1 / np.log(2 * np.exp(0.25) - 1)
    assert_allclose(estimate_temperature(-np.eye(2), classes, log_priors), expected)


def test_no_fold_holds_a_whole_class():
    folds = assign_stratified_folds(np.repeat([0, 1, 2], [10, 1, 2]), 5)
    assert_array_equal(folds, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, -1, 2, 4])


def test_calibration_lowers_the_log_loss_of_a_wrong_covariance():
    rng, classes = np.random.default_rng(0), np.arange(1200) % 2
    data = (classes + rng.normal(size=1200))[:, None, None] + rng.normal(0, 0.1, (1200, 4, 5))
    calibrated, uncalibrated = (
        TensorLDA(covariance="identity", calibrate=calibrate).fit(data[:200], classes[:200])
        for calibrate in (True, False)
    )
    assert log_loss(classes[200:], calibrated.predict_proba(data[200:])) < 0.6
    assert log_loss(classes[200:], uncalibrated.predict_proba(data[200:])) > 2
    assert_array_equal(calibrated.predict(data), uncalibrated.predict(data))


@pytest.mark.parametrize("class_counts", [(1, 2, 20), (4, 4), (20,)])
@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("normal", "missing"),
        ("normal", "singular"),
        ("normal", "constant"),
        ("t", "complete"),
    ],
)
def test_small_classes_get_valid_probabilities(family, class_counts, case):
    classes = np.repeat(np.arange(len(class_counts)), class_counts)
    data = dense.draw_data(len(classes), (3, 4))
    if case == "missing":
        data[np.random.default_rng(0).random(data.shape) < 0.1] = np.nan
    elif case == "singular":
        data[:, 0] = data[:, 1] + data[:, 2]
    elif case == "constant":
        data[:, 0] = 0
    probabilities = TensorLDA(family=family).fit(data, classes).predict_proba(data)
    assert_allclose(probabilities.sum(axis=1), 1)


def test_the_folds_keep_the_labels_of_the_modes():
    data, classes = dense.draw_data(40, (3, 4)), np.arange(40) % 2
    data[classes == 1, 0] += 0.3
    labeled = xr.DataArray(data, dims=["sample", "site", "time"])
    actual = TensorLDA(covariance={"time": "ar1"}).fit(labeled, classes).temperature_
    assert actual > 1
    assert_allclose(actual, TensorLDA(covariance={1: "ar1"}).fit(data, classes).temperature_)


def test_a_note_says_when_no_fold_can_be_fitted():
    model = TensorLDA().fit(dense.draw_data(3, (3, 4)), [0, 0, 1])
    assert model.temperature_ == 1
    assert "not calibrated" in model.fit_.notes[-1]


def test_calibrate_must_be_boolean():
    with pytest.raises(tn.InputError, match="calibrate"):
        TensorLDA(calibrate="sigmoid").fit(dense.draw_data(10, (3, 4)), np.arange(10) % 2)
