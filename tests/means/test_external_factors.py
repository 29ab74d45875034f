"""Explained variance, projection and split-half validation of external decompositions."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from tensorly.decomposition import non_negative_parafac_hals, parafac, tucker

import tensornormal as tn

# The explained variance, and the p-value and first score of the first sample.
SAVED_RESULTS = {
    "cp": (0.995854684, 0.454359975, 0.416107699),
    "tucker": (0.995910548, 0.466666667, 0.3021703),
}


def draw_data():
    rng, shape = np.random.default_rng(0), (14, 9, 7)
    factors = [(rng.random((size, 2)) - 0.25).clip(0) for size in shape]
    values = np.einsum("ir,jr,kr->ijk", *factors) + 0.005 * rng.normal(size=shape)
    dims = "sample", "emission", "excitation"
    return xr.DataArray(
        values, {dim: np.arange(size) + 100 for dim, size in zip(dims, shape, strict=True)}, dims
    )


def decompose_cp(data):
    return parafac(np.asarray(data), 2, tol=1e-13)


def decompose_nonnegative(data):
    return non_negative_parafac_hals(np.asarray(data), 2, tol=1e-13)


def decompose_tucker(data):
    return tucker(np.asarray(data), (2, 3, 2), tol=1e-13)


@pytest.mark.parametrize("sample_dim", [None, "sample"])
@pytest.mark.parametrize("decompose", [decompose_cp, decompose_nonnegative, decompose_tucker])
def test_training_samples_get_their_fitted_values(decompose, sample_dim, tmp_path):
    data = draw_data()
    fit = tn.fit(data, sample_dim, tn.External(decompose(data)), "diagonal")
    fit.save(tmp_path / "fit.tn", data=False)
    expected = 1 - float((fit.residuals**2).sum() / (data**2).sum())
    for source in fit, tn.load(tmp_path / "fit.tn"):
        projection = source.project_samples(data, "sample")
        xr.testing.assert_allclose(projection.fitted, fit.fitted, atol=1e-4)
        assert 0.3 < projection.p_values.mean() < 0.8
        assert source.explained_variance_ratio == pytest.approx(expected)
        assert float(source.component_variance_ratios.sum()) == pytest.approx(expected)


def test_labeled_factors_are_aligned_and_keep_their_order_and_scale():
    data = draw_data()
    weights, factors = decompose_cp(data)
    labeled = [
        xr.DataArray(factor, {dim: data[dim]}, (dim, "component"))[::-1]
        for dim, factor in zip(data.dims, factors, strict=True)
    ]
    fit = tn.fit(
        data, mean=tn.External((weights, [*labeled[1:], labeled[0]])), covariance="identity"
    )
    np.testing.assert_allclose(fit.project_samples(data).scores, factors[0] * weights, atol=1e-4)


@pytest.mark.parametrize("sample_dim", [None, "sample"])
def test_split_half_calls_the_refit_function_with_each_labeled_half(sample_dim):
    data, halves = draw_data().transpose("emission", "sample", ...), []

    def refit(half):
        halves.append(half)
        return decompose_cp(half)

    fit = tn.fit(data, sample_dim, tn.External(decompose_cp(data), refit), "identity")
    validation = tn.validate_split_half(fit, n_splits=1)
    for half, labels in zip(halves, validation.splits[0], strict=True):
        xr.testing.assert_equal(half, data.sel(sample=labels))
    assert validation.congruences.shape == (1, 2, 2)
    assert validation.congruences.min() > 0.99


@pytest.mark.parametrize(
    ("refit", "message"),
    [
        (None, "needs its refit function"),
        (decompose_tucker, "same form"),
        (np.asarray, "same form"),
    ],
)
def test_split_half_needs_a_refit_function_that_returns_the_same_form(refit, message):
    data = draw_data()
    fit = tn.fit(data, mean=tn.External(decompose_cp(data), refit), covariance="identity")
    with pytest.raises(tn.InputError, match=message):
        tn.validate_split_half(fit)


@pytest.mark.parametrize("name", SAVED_RESULTS)
def test_saved_factors_and_residual_references_still_open(name):
    """The fixtures were written by format version 2, and must not be regenerated."""
    fit = tn.load(Path(__file__).parents[1] / "saved" / f"version-2-external-{name}.tnfit")
    projection = fit.project_samples(draw_data()[0])
    actual = fit.explained_variance_ratio, projection.p_values, float(projection.scores[0])
    assert actual == pytest.approx(SAVED_RESULTS[name], rel=1e-6)


def test_a_fitted_array_has_a_total_but_no_components():
    data = draw_data()
    fit = tn.fit(data, mean=tn.External(0.9 * data.values), covariance="identity")
    assert fit.explained_variance_ratio == pytest.approx(0.99)
    assert fit.component_variance_ratios is None
    with pytest.raises(tn.InputError, match="needs loadings"):
        fit.project_samples(data)
