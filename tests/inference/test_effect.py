"""`Fit.test_effect` against slow loops over every permutation, and on hard inputs."""

from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tensornormal as tn
from tensornormal.inference import effect as effect_module

SHAPE = (3, 4)
GROUPS = np.repeat(["a", "b"], [12, 18])


def draw_data(count, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *shape))


def build_ar1(size, rho):
    return rho ** abs(np.subtract.outer(range(size), range(size)))


def compute_projector(design):
    return design @ np.linalg.pinv(design, rtol=1e-9)


def compute_energies(values, tested, nuisance, clusters):
    """Return each column's effect energy and sandwich variance, from dense n x n matrices."""
    reduced = compute_projector(nuisance)
    full = compute_projector(np.c_[nuisance, tested])
    form, identity = np.zeros_like(full), np.eye(len(full))
    for cluster in np.unique(clusters):
        block = (full - reduced) * np.outer(clusters == cluster, clusters == cluster)
        if (denominator := np.trace(block @ (identity - full))) > 1e-10:
            form += block * np.trace(block) / denominator
    effects, residuals = (full - reduced) @ values, values - full @ values
    scale = np.trace(full - reduced) / np.trace(form @ (identity - full))
    return (effects**2).sum(0), scale * (residuals * (form @ residuals)).sum(0)


def compute_reference_p_values(data, tested, nuisance, clusters, designs):
    """Return the largest p-values over the permuted `designs` and over all sign flips."""
    values = data.reshape(len(data), -1)
    residuals = data - (compute_projector(nuisance) @ values).reshape(data.shape)
    reduced_fit = tn.fit(residuals, 0, "zero", "full")
    whitened = reduced_fit.record.model.covariance.whiten(residuals).reshape(values.shape)

    def compute_statistics(design, signs=None):
        """With `signs`, the cells get a wild bootstrap: flipped residuals, the observed design."""
        energies, variances = compute_energies(whitened, design, nuisance, clusters)
        pair = (values, design)
        if signs is not None:
            pair = signs * residuals.reshape(values.shape), tested
        cells = np.divide(*compute_energies(*pair, nuisance, clusters))
        return np.nan_to_num(energies.sum() / variances.sum()), np.nan_to_num(cells)

    rows = tested - compute_projector(nuisance) @ tested
    flips = np.array([*product((1, -1), repeat=clusters.max() + 1)])[:, clusters, None]
    observed, observed_cells = compute_statistics(tested)
    p_values, adjusted = [], []
    for null in (
        [compute_statistics(design) for design in designs],
        [compute_statistics(rows * signs, signs) for signs in flips],
    ):
        if null:
            p_values.append(np.mean([value >= observed * (1 - 1e-7) for value, _ in null]))
            exceedances = [cells.max() >= observed_cells * (1 - 1e-7) for _, cells in null]
            adjusted.append(np.mean(exceedances, axis=0))
    return max(p_values), np.max(adjusted, axis=0).reshape(data.shape[1:])


def build_two_group_case():
    designs = [np.isin(range(8), rows)[:, None] * 1.0 for rows in combinations(range(8), 3)]
    return designs[0], np.empty((8, 0)), None, designs


def build_nuisance_case():
    tested, nuisance = np.split(draw_data(6, (2,), 1), 2, axis=1)
    rows = tested - compute_projector(np.c_[np.ones(6), nuisance]) @ tested
    return tested, nuisance, None, [rows[list(order)] for order in permutations(range(6))]


def build_unequal_cluster_case():
    clusters = np.random.default_rng(1).permutation(np.repeat(range(7), [1, 2, 3, 4, 2, 3, 5]))
    orders = sorted(set(permutations([0, 0, 0, 1, 1, 2, 2])))
    designs = [np.eye(3)[np.array(order)[clusters], 1:] for order in orders]
    return designs[0], draw_data(20, (1,), 2), clusters, designs


def build_within_cluster_case():
    orders = product(range(3), repeat=6)
    designs = [np.eye(3)[list(order)].T.reshape(-1, 1) for order in orders]
    return designs[0], np.empty((18, 0)), np.tile(range(6), 3), designs


def build_mixed_case():
    return draw_data(21, (2,), 1), draw_data(21, (1,), 2), np.arange(21) % 7, []


@pytest.mark.parametrize(
    "build_case",
    [
        build_two_group_case,
        build_nuisance_case,
        build_unequal_cluster_case,
        build_within_cluster_case,
        build_mixed_case,
    ],
)
def test_p_values_match_a_loop_over_all_designs(build_case, monkeypatch):
    monkeypatch.setattr(effect_module, "BLOCK_ELEMENT_COUNT", 700)  # several blocks of cells
    tested, nuisance, clusters, designs = build_case()
    count = len(tested)
    data = draw_data(count, seed=3) @ build_ar1(4, 0.6)
    data[:, 0, 1] += 2 * tested[:, 0]
    fit = tn.fit(data, 0, tn.Regression(np.c_[tested, nuisance]), "full", clusters=clusters)
    effect = fit.test_effect([f"x{index}" for index in range(tested.shape[1])])
    clusters = np.arange(count) if clusters is None else clusters
    with np.errstate(invalid="ignore", divide="ignore"):
        expected, expected_adjusted = compute_reference_p_values(
            data, tested, np.c_[np.ones(count), nuisance], clusters, designs
        )
    assert effect.p_value == pytest.approx(expected)
    assert_allclose(effect.adjusted_p_values, expected_adjusted)


def test_adjusted_p_values_of_two_groups_are_those_of_the_largest_welch_statistic():
    data = draw_data(5)
    effect = tn.fit(data, 0, tn.Groups([0, 0, 1, 1, 1]), "identity").test_effect()
    masks = [np.isin(range(5), rows) for rows in combinations(range(5), 2)]
    null = [abs(stats.ttest_ind(data[mask], data[~mask], equal_var=False)[0]) for mask in masks]
    assert_allclose(effect.adjusted_p_values, np.mean([t.max() >= null[0] for t in null], axis=0))
    assert "all 10 permutations" in repr(effect)
    assert "no p-value below 0.1" in repr(effect)


def test_results_are_labeled_like_the_data_and_reproducible(tmp_path):
    values = draw_data(30)
    values[12:, 1, 2] += 3
    coords = {"arm": ("trial", GROUPS), "channel": list("xyz"), "time": [0.1, 0.2, 0.3, 0.4]}
    data = xr.DataArray(values, coords, ("trial", "channel", "time"))
    fit = tn.fit(data.transpose("channel", "trial", "time"), "trial", tn.Groups("arm"))
    effect = fit.test_effect()
    assert isinstance(effect, tn.Effect)
    assert effect.p_value <= 0.01
    assert effect.estimates.dims == ("term", "channel", "time")
    assert_allclose(effect.estimates.sel(term="b"), values[12:].mean(0) - values[:12].mean(0))
    assert effect.adjusted_p_values.sel(channel="y", time=0.3) == 0.001
    assert "1 of 12 cells" in repr(effect)
    fit.save(tmp_path / "fit.tnfit")
    for other in fit.test_effect("b"), tn.load(tmp_path / "fit.tnfit").test_effect("arm"):
        xr.testing.assert_equal(other.adjusted_p_values, effect.adjusted_p_values)
    assert not fit.test_effect(rng=1).adjusted_p_values.equals(effect.adjusted_p_values)


def test_a_categorical_covariate_is_tested_as_a_whole():
    labels, data = np.tile(["u", "v", "w"], 10), draw_data(30)
    expected = tn.fit(data, 0, tn.Groups(labels)).test_effect()
    effect = tn.fit(data, 0, tn.Regression(pd.DataFrame({"site": labels}))).test_effect("site")
    assert effect.terms == ["site[v]", "site[w]"]
    assert effect.p_value == expected.p_value
    assert_allclose(effect.estimates, expected.estimates)
    assert_array_equal(effect.adjusted_p_values, expected.adjusted_p_values)


def test_the_effect_of_another_covariate_changes_no_p_value():
    covariates, data = draw_data(30, (2,), 1) @ build_ar1(2, 0.6), draw_data(30)
    shifted = data + 50 * covariates[:, 1, None, None] * draw_data(1, seed=2)
    first, second = (
        tn.fit(values, 0, tn.Regression(covariates * [1e6, 1e-6]), "full").test_effect("x0")
        for values in (data, shifted * 1e9)
    )
    assert first.p_value == second.p_value > 0.05
    assert_array_equal(first.adjusted_p_values, second.adjusted_p_values)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_an_effect_does_not_spread_to_correlated_cells(missing_fraction):
    rng = np.random.default_rng(0)
    data = tn.TensorNormal(np.zeros(SHAPE), [build_ar1(3, 0.9), build_ar1(4, 0.9)]).sample(200, rng)
    data[100:, 1, 2] += 5
    data[rng.random(data.shape) < missing_fraction] = np.nan
    effect = tn.fit(data, 0, tn.Groups(np.arange(200) // 100)).test_effect()
    assert effect.p_value == 0.001
    assert np.argwhere(effect.adjusted_p_values <= 0.05).tolist() == [[1, 2]]


def test_cells_that_are_constant_or_missing_in_a_group_have_no_p_value():
    data = draw_data(30)
    data[:, 0], data[:12, 1, 1], data[:, 2, 3] = 0.1, np.nan, np.nan
    effect = tn.fit(data, 0, tn.Groups(GROUPS)).test_effect()
    expected = [[0, 0], [0, 1], [0, 2], [0, 3], [1, 1], [2, 3]]
    assert np.argwhere(np.isnan(effect.adjusted_p_values)).tolist() == expected
    assert effect.p_value > 0.05


def test_a_redundant_slice_leaves_the_global_p_value_unchanged():
    data = draw_data(30)
    redundant = np.concat([data, -data.sum(axis=1, keepdims=True)], axis=1)
    fits = [tn.fit(values, 0, tn.Groups(GROUPS), "full") for values in (data, redundant)]
    assert fits[0].test_effect().p_value == fits[1].test_effect().p_value


@pytest.mark.parametrize("slices", [0, slice(None)], ids=["one slice", "exact fit"])
def test_an_effect_without_noise_is_detected(slices):
    data = draw_data(30)
    data[:, slices] = 0
    data[12:, 0] = 1
    options = {} if slices == 0 else {"covariance": "identity", "scale": 1}
    effect = tn.fit(data, 0, tn.Groups(GROUPS), **options).test_effect()
    assert effect.p_value == 0.001
    assert_array_equal(effect.adjusted_p_values[0], 0.001)


def test_the_t_family_detects_an_effect_despite_outliers():
    data = draw_data(30)
    data[12:, 0] += 2
    data[[0, 20]] *= 100
    robust, normal = (
        tn.fit(data, 0, tn.Groups(GROUPS), "identity", family=family).test_effect()
        for family in ("t", "normal")
    )
    assert robust.p_value <= 0.01 < normal.p_value
    assert robust.adjusted_p_values[0].max() <= 0.05 < robust.adjusted_p_values[1:].min()


def test_a_small_group_with_a_large_variance_is_rarely_significant():
    deviations, rejections = np.repeat([4, 1], [8, 32])[:, None, None], []
    for seed in range(100):
        data = draw_data(40, (6, 5), seed) * deviations
        effect = tn.fit(data, 0, tn.Groups(deviations.ravel()), "identity").test_effect(None, 99)
        rejections.append([effect.p_value <= 0.05, effect.adjusted_p_values.min() <= 0.05])
    assert np.mean(rejections, axis=0).max() <= 0.08


def test_observations_of_unequal_variance_do_not_hide_an_effect_in_many_cells():
    data = draw_data(20, (40, 50)) * np.exp(0.4 * draw_data(20, (1, 1), 1))
    data[10:] += 0.2
    assert tn.fit(data, 0, tn.Groups(np.arange(20) // 10), "identity").test_effect().p_value <= 0.01


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"mean": "free"}, {}, "group or regression mean"),
        ({"mean": tn.CP(1)}, {}, "group or regression mean"),
        ({"mean": tn.Groups(["a"] * 30)}, {}, "one group"),
        ({"mean": tn.Groups(GROUPS)}, {"term": "c"}, "Choose from b"),
        ({"mean": tn.Groups(GROUPS)}, {"term": []}, "empty"),
        ({"mean": tn.Groups(GROUPS)}, {"n_permutations": 0}, "n_permutations"),
        ({"mean": tn.Groups(GROUPS), "clusters": GROUPS}, {}, "each of the 2"),
        ({"mean": tn.Regression(range(30))}, {"term": "intercept"}, "Choose from x0"),
        ({"mean": tn.Regression(np.outer(range(30), [1, 3]))}, {"term": "x0"}, "combination"),
    ],
)
def test_an_impossible_test_is_rejected(options, arguments, message):
    fit = tn.fit(draw_data(30) + 5, 0, **options)
    with pytest.raises(tn.InputError, match=message):
        fit.test_effect(**arguments)


def test_a_fit_without_data_is_rejected(tmp_path):
    tn.fit(draw_data(30), 0, tn.Groups(GROUPS)).save(tmp_path / "fit.tnfit", data=False)
    with pytest.raises(tn.InputError, match="saved without its data"):
        tn.load(tmp_path / "fit.tnfit").test_effect()


def test_status_has_an_effect_on_serology(real_data):
    effect = tn.fit(real_data("covid_serology"), "sample", tn.Groups("status")).test_effect()
    assert effect.p_value <= 0.01


def test_terms_are_python_scalars():
    data = np.random.default_rng(0).standard_normal((10, 3, 2))
    effect = tn.fit(data, 0, tn.Groups(np.array(["a", "b"] * 5))).test_effect(n_permutations=19)
    assert repr(effect.terms) == "['b']"


def test_too_many_terms_are_refused():
    data = np.random.default_rng(0).standard_normal((1004, 2, 2))
    fit = tn.fit(data, 0, tn.Groups(np.arange(1004) // 2))
    with pytest.raises(tn.InputError, match="501 terms"):
        fit.test_effect()
