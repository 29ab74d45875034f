"""Models without a unique maximum are rejected, and "auto" avoids them."""

import re
from itertools import combinations_with_replacement

import dense
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tensornormal as tn

SMALL_CASES = [
    *(
        (count, shape)
        for count in (1, 2, 3)
        for shape in combinations_with_replacement(range(1, 7), 2)
    ),
    *((1, shape) for shape in combinations_with_replacement(range(2, 6), 3)),
    *[(1, (7, 2, 3)), (1, (2, 6, 3)), (2, (2, 7, 2)), (3, (8, 3)), (1, (2, 2, 2, 2)), (4, (4,))],
]
# Two 2 x 2 matrices have a unique maximum or not by chance: if X₁⁻¹X₂ has complex eigenvalues.
SMALL_CASES.remove((2, (2, 2)))


def is_fitted(x, mean, covariance="full"):
    try:
        return tn.fit(x, 0, mean, covariance).converged
    except tn.IllPosedError:
        return False


@pytest.mark.parametrize(("replicates", "shape"), SMALL_CASES, ids=str)
def test_full_factors_are_fitted_exactly_where_the_maximum_is_unique(replicates, shape):
    x = np.random.default_rng(0).standard_normal((replicates + 1, *shape))
    is_unique = dense.has_unique_maximum(x[1:])
    assert is_fitted(x[1:], "zero") == is_unique
    assert is_fitted(x, "free") == is_unique


@pytest.mark.parametrize("shape", [(7, 5), (4, 4), (30, 2)])
def test_error_reports_the_required_observation_count(shape):
    x = dense.draw_data(30, shape)
    with pytest.raises(tn.IllPosedError, match=r"\d+ observations are required") as error_info:
        tn.fit(x[:3], 0, covariance="full")
    required_count = int(re.search(r"(\d+) observations are required", str(error_info.value))[1])
    assert is_fitted(x[:required_count], "free")
    assert not is_fitted(x[: required_count - 1], "free")


@pytest.mark.parametrize("shape", [(7, 5), (4, 4), (30, 2), (9,)])
def test_auto_shrinks_where_full_factors_fail(shape):
    x = dense.draw_data(3, shape)
    fit = tn.fit(x, 0)
    assert fit.converged
    assert any("shrunk" in note for note in fit.notes)
    assert np.linalg.cond(fit.distribution.dense_covariance()) < 1e6
    assert fit.log_likelihood == pytest.approx(
        dense.compute_log_likelihood(dense.get_parameters(fit.distribution), x)
    )


def test_duplicate_observations_do_not_create_a_maximum():
    x = np.tile(dense.draw_data(3, (7, 5)), (2, 1, 1))
    assert not is_fitted(x, "free")
    assert is_fitted(x, "free", "auto")


def test_constant_mean_costs_one_fiber():
    # The mean can make a square matrix singular, and the likelihood is then unbounded.
    assert not is_fitted(dense.draw_data(3, (3,)), "constant")
    assert is_fitted(dense.draw_data(3, (3,)), "constant", "auto")


def test_large_constant_block_is_rejected_and_a_small_one_is_reported():
    x = dense.draw_labeled_data()
    x[:, 1, 2] = 4.0
    fit = tn.fit(x, "trial")
    assert any("Cz" in note for note in fit.notes)
    assert fit.log_likelihood == pytest.approx(dense.maximize_with_full_factors(x), abs=1e-6)
    x[:, :3, :3] = 4.0
    with pytest.raises(tn.IllPosedError, match="Fz"):
        tn.fit(x, "trial", covariance="full")


@pytest.mark.parametrize("value", [0.0, 0.1])
@pytest.mark.parametrize("mean", ["free", "constant"])
@pytest.mark.parametrize("covariance", ["auto", "full", "ar1", "identity"])
def test_constant_data_raises_a_clear_error(value, mean, covariance):
    with pytest.raises(tn.IllPosedError, match=r"zero|vary"):
        tn.fit(np.full((10, 3, 4), value), 0, mean, covariance)


def test_auto_gives_replicates_full_factors():
    x = dense.draw_data(10, (3, 4, 2))
    assert tn.fit(x, 0).log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-6
    )


@pytest.mark.parametrize("seed", range(3))
def test_auto_finds_the_structures_of_one_tensor(seed):
    true_factors = {
        "ar1": dense.build_ar1(20, 0.7),
        "diagonal": np.diag(np.geomspace(1, 30, 9)),
        "exchangeable": dense.build_exchangeable(8, 0.5),
        "full": dense.draw_factor(4, np.random.default_rng(1), 100),
        "identity": np.eye(3),
    }
    x = dense.draw_observations(dense.build_centered_parameters(*true_factors.values()), 1, seed)[0]
    fit, explicit_fit = (
        tn.fit(x, mean="zero"),
        tn.fit(x, mean="zero", covariance=list(true_factors)),
    )
    assert fit.n_parameters == explicit_fit.n_parameters
    assert fit.log_likelihood == pytest.approx(explicit_fit.log_likelihood, abs=2e-9 * x.size)
    assert any("BIC" in note for note in fit.notes)


def draw_series(labels):
    x = dense.draw_observations(
        dense.build_centered_parameters(dense.build_ar1(12, 0.8), np.eye(40)), 1
    )[0]
    return xr.DataArray(x, {"step": labels}, ["step", "site"])


def is_autoregressive(fit):
    factor = np.asarray(fit.distribution.covariances[0])
    return factor[0, 1] > 0.5 and np.allclose(factor, dense.build_ar1(12, factor[0, 1]))


@pytest.mark.parametrize(
    ("labels", "is_ordered"),
    [
        (np.arange(12.0), True),
        (np.arange(12, dtype="u1")[::-1], True),
        (np.arange("2020-01", "2021-01", dtype="M8[M]").astype("M8[ns]"), True),
        (np.roll(np.arange(12), 3), False),
        (list("abcdefghijkl"), False),
    ],
)
def test_auto_considers_ar1_only_on_ordered_coordinates(labels, is_ordered):
    assert is_autoregressive(tn.fit(draw_series(labels), mean="zero")) == is_ordered
    assert is_autoregressive(tn.fit(draw_series(labels), mean="zero", covariance={"step": "ar1"}))


def test_uneven_spacing_is_noted_and_lags_count_positions():
    even, uneven = (tn.fit(draw_series(np.arange(12) ** power), mean="zero") for power in (1, 1.5))
    assert_allclose(uneven.distribution.covariances[0], even.distribution.covariances[0])
    assert any("uneven" in note for note in uneven.notes)
    assert not any("uneven" in note for note in even.notes)


def test_auto_fits_a_slice_that_varies_in_one_observation_only():
    # Its one fiber leaves 4 of 5 directions constant, and 1/4 + 4/5 > 1.
    x = dense.draw_data(50, (4, 5))
    x[1:, 2] = 0
    assert not is_fitted(x, "free")
    assert is_fitted(x, "free", "shrunk")
    assert is_fitted(x, "free", "auto")


@pytest.mark.parametrize("other_structure", ["diagonal", "ar1", "exchangeable"])
def test_full_factor_with_as_many_fibers_as_slices_leaves_other_factors_unidentified(
    other_structure,
):
    x = dense.draw_data(3, (8, 4))
    low, high = (tn.fit(x, 0, covariance=["full", dense.build_ar1(4, rho)]) for rho in (-0.9, 0.9))
    assert low.log_likelihood == pytest.approx(high.log_likelihood)
    assert not is_fitted(x, "free", ["full", other_structure])


@pytest.mark.parametrize(("seed", "shape"), [(42, (9, 8)), (255, (10, 11))])
def test_auto_converges_where_a_constant_mean_leaves_full_factors_no_maximum(seed, shape):
    fit = tn.fit(dense.draw_data(2, shape, seed), 0, "constant")
    assert fit.converged
    assert fit.distribution.scale < 100
