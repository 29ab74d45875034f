"""Explained variance, in total and by component."""

from itertools import permutations

import dask.array
import numpy as np
import pytest
import xarray as xr

import tensornormal as tn


def draw_tensor(missing_fraction=0.0):
    rng = np.random.default_rng(0)
    factors = [rng.random((size, 3)) ** 2 for size in (9, 7, 6)]
    data = np.einsum("ir,jr,kr->ijk", *factors) + 0.01 * rng.normal(size=(9, 7, 6))
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data)


def compute_ratio(data, fitted):
    return 1 - np.nansum((data - fitted) ** 2) / np.nansum(data**2)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize(
    ("sample_dim", "mean"),
    [(None, tn.CP(2)), (None, tn.Tucker((3, 2, 2))), (1, tn.CP(1)), (0, "free"), (0, "zero")],
)
def test_ratio_matches_its_definition(sample_dim, mean, missing_fraction):
    data = draw_tensor(missing_fraction)
    fit = tn.fit(data, sample_dim, mean, "identity")
    assert fit.explained_variance_ratio == pytest.approx(compute_ratio(data, fit.fitted))
    if isinstance(mean, str):
        assert fit.component_variance_ratios is None
    else:
        assert fit.component_variance_ratios.sum() == pytest.approx(fit.explained_variance_ratio)


def test_component_ratio_is_its_average_gain_over_all_orders():
    data = draw_tensor(0.1)
    fit = tn.fit(data, mean=tn.CP(3), covariance="identity")
    terms = np.einsum("r,ir,jr,kr->rijk", fit.mean_model.weights, *fit.mean_model.factors)
    expected = np.zeros(3)
    for order in map(list, permutations(range(3))):
        ratios = [compute_ratio(data, fitted) for fitted in terms[order].cumsum(axis=0)]
        expected[order] += np.diff(ratios, prepend=0) / 6
    np.testing.assert_allclose(fit.component_variance_ratios, expected)
    for ratio in fit.explained_variance_ratio, *expected:
        assert f"{ratio:.2%}" in fit.summary()


def test_tucker_ratios_are_the_squared_core_under_least_squares():
    data = xr.DataArray(draw_tensor(), dims=["sample", "emission", "excitation"])
    fit = tn.fit(data, mean=tn.Tucker((3, 2, 2)), covariance="identity")
    expected = fit.mean_model.core**2 / (data**2).sum()
    xr.testing.assert_allclose(fit.component_variance_ratios, expected)
    assert "by component of mode 'emission'" in fit.summary()


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_ratios_do_not_depend_on_units(unit):
    fits = [tn.fit(draw_tensor() * x, mean=tn.CP(2), covariance="identity") for x in (1, unit)]
    np.testing.assert_allclose(*(fit.component_variance_ratios for fit in fits), rtol=1e-3)


def test_chunked_data_gives_the_same_ratio():
    data = draw_tensor()
    fit = tn.fit(dask.array.from_array(data, (4, 7, 6)), 0, covariance="identity")
    assert fit.explained_variance_ratio == pytest.approx(compute_ratio(data, data.mean(axis=0)))
