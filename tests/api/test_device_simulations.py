"""Simulations on a device, against the same draws in NumPy."""

import dense
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.inference import bootstrap
from tensornormal.linalg import draw_standard_normal, is_on_device, move_to_device

STRUCTURES = [
    *["full", "shrunk", "diagonal", "ar1", "exchangeable", "identity"],
    [tn.AR(2), "full", "diagonal"],
    [tn.Matern(), "identity", tn.Matern(nu=1.5)],
]


@pytest.fixture
def draws(monkeypatch):
    """Give every library the same float64 draws, and record whether each is on a device."""
    flags = []

    def draw_with_numpy(shape, rng, device_array):
        flags.append(is_on_device(device_array))
        return move_to_device(rng.standard_normal(shape), device_array)

    monkeypatch.setattr(bootstrap, "draw_standard_normal", draw_with_numpy)
    monkeypatch.setattr(bootstrap, "BATCH_CELL_COUNT", bootstrap.DEVICE_BATCH_CELL_COUNT)
    return flags


def assert_same_checks(run_checks, data, device, draws):
    actual = run_checks(device.to_device(data)).table
    assert set(draws) == {True}
    pd.testing.assert_frame_equal(actual, run_checks(data).table, rtol=1e-3)


@pytest.mark.parametrize("covariance", STRUCTURES, ids=str)
def test_the_checks_of_each_structure_match_numpy(device, draws, covariance):
    def run_checks(data):
        return tn.diagnose(tn.fit(data, 0, covariance=covariance), n_simulations=19)

    assert_same_checks(run_checks, dense.draw_data(12, (45, 4, 3)), device, draws)


@pytest.mark.parametrize("mean", ["zero", "constant", tn.Additive()], ids=str)
@pytest.mark.parametrize("sample_dim", [0, None])
def test_the_checks_of_each_mean_match_numpy(device, draws, mean, sample_dim):
    def run_checks(data):
        return tn.diagnose(tn.fit(data, sample_dim, mean, "ar1"), n_simulations=19)

    assert_same_checks(run_checks, dense.draw_data(20, (18, 5)), device, draws)


def test_the_checks_on_a_support_match_numpy(device, draws):
    data = dense.draw_data(40, (6, 5))
    data -= data.mean(axis=1, keepdims=True)
    data[:, :, 2] = 0

    def run_checks(values):
        return tn.diagnose(tn.fit(values, 0, covariance="full"), n_simulations=19)

    assert_same_checks(run_checks, data, device, draws)


@pytest.mark.parametrize("is_known", [False, True])
def test_the_checks_of_new_data_match_numpy(device, draws, is_known):
    data = dense.draw_data(40, (6, 5))
    fit = tn.fit(data[:30], 0)
    model = fit.distribution if is_known else fit

    def run_checks(values):
        return tn.diagnose(model, values, 19, statistics={"maximum": np.max})

    assert_same_checks(run_checks, data[30:], device, draws)


@pytest.mark.parametrize("count", [20, 40], ids=["simulated", "resampled"])
@pytest.mark.parametrize("mean", ["free", tn.Additive()], ids=str)
def test_intervals_match_numpy(device, draws, count, mean, monkeypatch):
    data, refit_batch, flags = dense.draw_data(count, (5, 4)), bootstrap._refit_batch, []

    def record_refit(batch, start):
        flags.append(is_on_device(batch))
        return refit_batch(batch, start)

    monkeypatch.setattr(bootstrap, "_refit_batch", record_refit)
    actual, expected = (
        tn.fit(values, 0, mean, ["full", "ar1"]).confidence_intervals(n_simulations=30)
        for values in (device.to_device(data), data)
    )
    assert flags == [True, False]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "is_on_host"),
    [({"covariance": "full"}, False), ({"mean": tn.Groups([0, 1] * 10)}, True)],
)
def test_likelihood_ratios_match_numpy(device, draws, options, is_on_host):
    data = np.random.default_rng(0).standard_normal((20, 4, 3))

    def compare_fits(values):
        richer = tn.fit(values, 0, **{"covariance": "diagonal"} | options)
        return tn.compare({"null": tn.fit(values, 0, covariance="diagonal"), "richer": richer}, 99)

    actual = compare_fits(device.to_device(data))
    assert set(draws) == {not is_on_host}
    assert 0.05 < actual.loc["richer", "p_value"] == compare_fits(data).loc["richer", "p_value"]


@pytest.mark.parametrize("covariance", ["full", "shrunk", [tn.AR(2), "full", "diagonal"]], ids=str)
@pytest.mark.parametrize("mean", ["free", "zero"])
def test_no_simulated_data_set_is_copied_to_numpy(device, covariance, mean, monkeypatch):
    count, shape = 20, (14, 12, 10)
    data = np.random.default_rng(0).standard_normal((count, *shape))
    fit = tn.fit(device.to_device(data), 0, mean, covariance)
    tn.diagnose(fit, n_simulations=1)  # this caches the one copy of the fit's own data
    sizes, from_dlpack = [], np.from_dlpack

    def record_transfer(array, **options):
        sizes.append((values := from_dlpack(array, **options)).size)
        return values

    monkeypatch.setattr(np, "from_dlpack", record_transfer)
    checks = tn.diagnose(fit, n_simulations=19)
    assert checks.p_value > 0.05
    # Not even one observation of each data set, such as its mean.
    assert 0 < sum(sizes) < 19 * np.prod(shape)


def test_the_draws_of_a_device_are_standard_normal_and_follow_the_seed(device):
    first, repeated, other = (
        device.to_numpy(draw_standard_normal((200, 100), rng, device.to_device(0.0)))
        for rng in map(np.random.default_rng, (0, 0, 1))
    )
    assert first.dtype == np.float64
    assert np.array_equal(first, repeated)
    assert_allclose([first.mean(), (first * other).mean()], 0, atol=0.03)
    assert_allclose([(first**2).mean(), (first**4).mean() / 3], 1, atol=0.08)


def test_a_failed_member_does_not_change_the_others(device):
    data = dense.draw_data(15, (4, 3))
    model = tn.fit(data, 0, covariance="full").record.model
    batch = np.array([data, data, 2 * data])
    batch[1, :, 0] = 0
    actual, expected = (
        bootstrap.BootstrapDesign(model, 15).refit(values, model)
        for values in (device.to_device(batch), batch)
    )
    assert actual.status.tolist() == expected.status.tolist() == [0, 2, 0]
    assert_allclose(actual.log_likelihood[::2], expected.log_likelihood[::2])
