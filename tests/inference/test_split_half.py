"""Split-half validation of components."""

from dataclasses import replace

import matplotlib.figure
import numpy as np
import pytest
import xarray as xr

import tensornormal as tn
from tensornormal import plots
from tensornormal.means.factorization import CPFactorization


def draw_data(count=16, missing_fraction=0.0):
    rng = np.random.default_rng(0)
    factors = [rng.random((size, 3)) ** 3 for size in (count, 12, 9)]
    values = np.einsum("ir,jr,kr->ijk", *factors) + 0.005 * rng.normal(size=(count, 12, 9))
    coords = {
        "sample": [f"s{index}" for index in range(count)],
        "batch": ("sample", np.arange(count) % 4),
        "emission": 300 + 10 * np.arange(12),
    }
    values[rng.random(values.shape) < missing_fraction] = np.nan
    return xr.DataArray(values, coords, ("sample", "emission", "excitation"))


def fit_mean(data, mean, covariance="identity"):
    return tn.fit(data, mean=mean, covariance=covariance)


@pytest.fixture(scope="module")
def fit():
    return fit_mean(draw_data(), tn.CP(3))


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_congruences_match_separate_fits_of_the_halves(nonnegative, missing_fraction):
    data, mean = draw_data(16, missing_fraction), tn.CP(3, nonnegative=nonnegative)
    fit = fit_mean(data, mean)
    validation = tn.validate_split_half(fit, n_splits=1)
    models = [fit_mean(data.sel(sample=half), mean).mean_model for half in validation.splits[0]]
    for mode in "emission", "excitation":
        target = fit.mean_model.factors[mode].values
        halves = [model.factors[mode].values for model in models]
        halves = np.array([half[:, (target.T @ half).argmax(axis=1)] for half in halves])
        np.testing.assert_allclose(validation.loadings[mode][0], halves, atol=1e-3)
        expected = (halves[0] * halves[1]).sum(axis=0)
        np.testing.assert_allclose(validation.congruences.sel(mode=mode)[0], expected, atol=1e-5)
        assert not nonnegative or validation.loadings[mode].min() >= 0


@pytest.mark.parametrize("covariance", ["auto", "identity", "diagonal", "ar1"])
def test_true_components_replicate(covariance):
    validation = tn.validate_split_half(fit_mean(draw_data(), tn.CP(3), covariance), n_splits=2)
    assert validation.congruences.dims == ("split", "component", "mode")
    assert validation.congruences.shape == (2, 3, 2)
    assert validation.congruences.min() > 0.98
    assert "Every component replicates" in validation.summary()


def test_a_component_of_noise_does_not_replicate():
    validation = tn.validate_split_half(fit_mean(draw_data(), tn.CP(4)), n_splits=3)
    assert validation.congruences[:, 3].min("mode").max() < 0.95
    assert "Not every split replicates" in validation.summary()


def test_halves_that_agree_with_each_other_but_not_with_the_fit_do_not_replicate(fit):
    record = tn.validate_split_half(fit, n_splits=2).record
    assert record.count_replications().tolist() == [2, 2, 2]
    swapped = replace(record, fitted_loadings=[rows[[0, 2, 1]] for rows in record.fitted_loadings])
    assert swapped.count_replications().tolist() == [2, 0, 0]


def test_components_are_matched_in_any_order_sign_and_scale():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(3, size)) for size in (5, 6, 7)]
    changed = [rows.copy() for rows in factors]
    changed[2][0, :3] = 0
    fitted, first, second = (
        CPFactorization(np.ones(3), [rows[order] * scale for rows in source])
        for source, order, scale in [
            (factors, [0, 1, 2], 1),
            (factors, [1, 2, 0], -2),
            (changed, [2, 1, 0], 3),
        ]
    )
    expected = np.ones((3, 2))
    expected[0, 1] = np.linalg.norm(changed[2][0]) / np.linalg.norm(factors[2][0])
    np.testing.assert_allclose(fitted.compare_halves(first, second, [1, 2]).congruences, expected)


def test_tucker_congruences_are_the_cosines_of_principal_angles():
    from scipy.linalg import subspace_angles

    data, mean = draw_data(), tn.Tucker((3, 4, 3))
    validation = tn.validate_split_half(fit_mean(data, mean), n_splits=1)
    models = [fit_mean(data.sel(sample=half), mean).mean_model for half in validation.splits[0]]
    for mode, rank in ("emission", 4), ("excitation", 3):
        expected = np.cos(subspace_angles(*(model.factors[mode] for model in models)))[::-1]
        actual = validation.congruences.sel(mode=mode)[0]
        np.testing.assert_allclose(actual[:rank], expected, atol=5e-3)
        assert np.isnan(actual[rank:]).all()
    assert "replicates dimension 3" in validation.summary()


def test_random_splits_are_seeded_distinct_and_disjoint(fit):
    first, second = (tn.validate_split_half(fit, rng=1) for _ in range(2))
    xr.testing.assert_equal(first.congruences, second.congruences)
    assert len({frozenset(half) for split in first.splits for half in split}) == 10
    for left, right in first.splits:
        assert len(left) == len(right) == len({*left, *right}) / 2


def test_a_coordinate_keeps_its_groups_together(fit):
    splits = tn.validate_split_half(fit, splits="batch").splits
    batches = [set(draw_data().batch.sel(sample=first).values) for first, _ in splits]
    assert batches == [{0, 1}, {0, 2}, {0, 3}]


def test_given_splits_agree_in_every_form(fit):
    labels, mask = draw_data().sample, np.arange(16) < 7
    expected = tn.validate_split_half(fit, splits=(range(7), range(7, 16))).congruences
    shuffled_mask = labels.copy(data=mask)[::-1]
    for splits in [
        (labels[:7], list(labels.values[7:])),
        [(mask, ~mask)],
        [[slice(7), slice(7, None)]],
        (shuffled_mask, ~shuffled_mask),
    ]:
        xr.testing.assert_equal(tn.validate_split_half(fit, splits=splits).congruences, expected)


def test_integers_are_labels_if_the_labels_are_numbers(fit):
    split = [300, 320, 340, 360], [310, 330, 350]
    validation = tn.validate_split_half(fit, "emission", [split, split[::-1]])
    assert tuple(map(list, validation.splits[0])) == split
    assert list(validation.congruences.mode.values) == ["sample", "excitation"]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ("site", "no coordinate 'site'"),
        (3, "pair of halves"),
        ([0, 1, 2], "pair of halves"),
        (([0, 1, 2], [2, 3]), "Both halves of a split have the samples s2"),
        ((["s0", "x"], ["s1", "s2"]), "unknown samples x"),
        (([0, 1], [2, 16]), "unknown samples 16"),
        (([0], [1, 2]), "1 sample with data, but this model needs 2"),
        (([True], [False]), "1 values for 16 samples"),
    ],
)
def test_invalid_splits_are_refused(fit, splits, message):
    with pytest.raises(tn.InputError, match=message):
        tn.validate_split_half(fit, splits=splits)


def test_observations_are_split_by_cluster_and_all_modes_are_compared(fit):
    noise = 0.005 * np.random.default_rng(0).normal(size=(4, *fit.fitted.shape))
    replicated = tn.fit(fit.fitted.values + noise, 0, tn.CP(3), "identity", clusters=[0, 1, 1, 0])
    validation = tn.validate_split_half(replicated, "observation")
    assert [tuple(map(list, split)) for split in validation.splits] == [([0, 3], [1, 2])]
    assert validation.congruences.shape == (1, 3, 3)
    assert validation.congruences.min() > 0.99


def test_a_fit_without_its_data_is_refused(fit, tmp_path):
    fit.save(tmp_path / "fit.tn", data=False)
    with pytest.raises(tn.InputError, match="saved without its data"):
        tn.validate_split_half(tn.load(tmp_path / "fit.tn"))


def test_the_plot_has_a_line_for_each_half_and_component(fit):
    validation = tn.validate_split_half(fit, n_splits=2)
    ax = plots.split_half(validation, "emission", ax=matplotlib.figure.Figure().add_subplot())
    curves = [line.get_ydata() for line in ax.lines if len(line.get_ydata()) == 12]
    assert len(curves) == (4 + 1) * 3
    np.testing.assert_array_equal(curves[0], validation.loadings["emission"][0, 0, :, 0])
    with pytest.raises(tn.InputError, match="share no slice of mode 'sample'"):
        plots.split_half(validation, "sample")
