"""The `start` option of CP."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from tensorly.cp_tensor import CPTensor

import tensornormal as tn

DIMS, SHAPE = ("sample", "emission", "excitation"), (6, 5, 4)


@pytest.fixture
def data():
    """Two disjoint blocks, each of which is a local optimum of rank 1. The first is the best."""
    values = 0.01 * np.random.default_rng(0).standard_normal(SHAPE)
    values[:3, :3, :2] += 1
    values[3:, 3:, 2:] += 1
    labels = {dim: [f"{dim}{i}" for i in range(n)] for dim, n in zip(DIMS, SHAPE, strict=True)}
    return xr.DataArray(values, labels, DIMS)


def build_factors():
    """Return read-only factors near the second block."""
    factors = [np.where(np.arange(size) < size - 2, 0.01, 1.0)[:, None] for size in SHAPE]
    for factor in factors:
        factor.flags.writeable = False
    return factors


def build_frames(data):
    pairs = zip(DIMS, build_factors(), strict=True)
    return [pd.DataFrame(factor, data.indexes[dim]).iloc[::-1] for dim, factor in pairs]


FORMS = {
    "list": lambda data: build_factors(),
    "dict": lambda data: dict(zip(DIMS, build_factors(), strict=True)),
    "pair": lambda data: (None, build_factors()),
    "tensorly": lambda data: CPTensor((np.array([2.0]), build_factors())),
    "tensorly with errors": lambda data: (CPTensor((np.array([2.0]), build_factors())), [0.1]),
    "opposite signs": lambda data: (np.array([-1.0]), [-factor for factor in build_factors()]),
    "reordered frames": lambda data: build_frames(data)[::-1],
    "transposed arrays": lambda data: [xr.DataArray(frame).T for frame in build_frames(data)],
    "mean model": lambda data: (
        (
            tn.fit(data[::-1].T, mean=tn.CP(1, start=build_frames(data)), covariance="identity")
        ).mean_model
    ),
}


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_start_selects_a_local_optimum(data, form, nonnegative):
    mean = tn.CP(1, nonnegative=nonnegative, start=FORMS[form](data))
    fit = tn.fit(data, mean=mean, covariance="identity")
    np.testing.assert_allclose(fit.fitted[3:, 3:, 2:], 1, atol=0.05)


def test_search_without_a_start_finds_the_best_optimum(data):
    fit = tn.fit(data, mean=tn.CP(1), covariance="identity")
    np.testing.assert_allclose(fit.fitted[:3, :3, :2], 1, atol=0.05)


def test_start_replaces_the_search_under_an_estimated_covariance(data):
    covariance = ["identity", "identity", "diagonal"]
    fit = tn.fit(data, mean=tn.CP(1, start=build_factors()), covariance=covariance)
    np.testing.assert_allclose(fit.fitted[3:, 3:, 2:], 1, atol=0.05)


def test_start_replaces_the_search_with_missing_cells(data):
    data = data.where(np.random.default_rng(0).random(SHAPE) > 0.35)
    fit = tn.fit(data, mean=tn.CP(1, start=build_factors()), covariance="identity")
    assert fit.fitted[3:, 3:, 2:].mean() > 0.7


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (build_factors()[:2], "3 modes, but 2 entries"),
        (build_factors()[::-1], r"has shape \(4, 1\), but must have shape \(6, 1\)"),
        ([np.ones((size, 2)) for size in SHAPE], "rank 1"),
        ([np.ones(size) for size in SHAPE], "no matrix"),
        ([np.zeros((size, 1)) for size in SHAPE], "Component 0 of start is zero"),
        ([np.full((size, 1), np.nan) for size in SHAPE], "finite"),
        ((np.ones((1, 1, 1)), build_factors()), "Pass a CP decomposition"),
        ([pd.DataFrame(1.0, [*"abcdef"], [0]), *build_factors()[1:]], "unknown labels"),
        (np.ones(SHAPE), "cannot be a"),
        ("svd", "cannot be a"),
    ],
)
def test_invalid_start_is_refused(data, start, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(data, mean=tn.CP(1, start=start))
