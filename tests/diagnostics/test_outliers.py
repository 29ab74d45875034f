"""Outliers by residual and by leverage, duplicates and flat slices."""

import dense
import numpy as np
import pytest

import tensornormal as tn


def find_outliers(model, data=None, **options):
    return tn.diagnose(model, data, 99, **options).outliers


def get_outlier_labels(table, kind, criterion="residual"):
    return list(table.labels[(table.kind == kind) & (table.by == criterion)])


def test_clean_data_has_no_outliers():
    table = find_outliers(tn.fit(dense.draw_labeled_data(seed=1), "trial"))
    assert table.empty
    assert {"kind", "by", "where", "size", "expected_by_chance", "labels"} <= {*table}


@pytest.mark.parametrize("unit", [1, -1e-150, 1e150])
def test_an_outlying_cell_has_labels_a_size_and_an_expected_count(unit):
    parameters = dense.draw_parameters((4, 5))
    x = dense.draw_labeled_data()
    x.loc[107, "Pz", 1.5] += 12
    precision = np.linalg.inv(dense.build_covariance(parameters))
    flat_index = 2 + 4 * 3
    departure = (
        precision[flat_index]
        @ dense.flatten_observations(x.values - parameters.mean)[7]
        / precision[flat_index, flat_index]
    )
    distribution = tn.TensorNormal(
        x[0].drop_vars("trial").copy(data=parameters.mean * unit),
        parameters.covariances,
        parameters.scale * unit**2,
    )
    cell = find_outliers(distribution, x * unit).query("kind == 'cell'").iloc[0]
    assert cell.labels == {"trial": 107, "channel": "Pz", "time": 1.5}
    assert cell["size"] == pytest.approx(departure * unit, rel=1e-6, abs=0)
    assert cell.expected_by_chance <= 0.05
    assert all(word in cell["where"] for word in ("107", "Pz", "1.5"))


def test_the_neighbors_of_an_outlying_cell_are_not_reported():
    parameters = dense.build_centered_parameters(dense.build_ar1(6, 0.8), dense.build_ar1(5, 0.8))
    x = dense.draw_observations(parameters, 30)
    x[7, 2, 3] += 8
    assert get_outlier_labels(find_outliers(tn.TensorNormal(*parameters), x), "cell") == [
        {0: 7, 1: 2, 2: 3}
    ]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unlabeled_data_is_indexed_by_its_original_axes(axis):
    x = dense.draw_data(30, (4, 5))
    x[7, 2, 3] += 15
    cell_index = [2, 3]
    cell_index.insert(axis, 7)
    table = find_outliers(tn.fit(np.moveaxis(x, 0, axis), axis))
    assert get_outlier_labels(table, "cell")[0] == dict(enumerate(cell_index))


def test_new_data_in_another_order_keeps_its_labels():
    x = dense.draw_labeled_data(60)
    new_data = x[50:].isel(channel=[3, 0, 1, 2], time=slice(None, None, -1)).transpose().copy()
    new_data.loc[0.5, "Oz", 153] += 20
    table = find_outliers(tn.fit(x[:50], "trial"), new_data)
    assert get_outlier_labels(table, "cell")[0] == {"trial": 153, "channel": "Oz", "time": 0.5}
    assert all(word in table.query("kind == 'cell'")["where"].iloc[0] for word in ("153", "Oz"))


def test_unobserved_slices_do_not_shift_labels():
    x = dense.draw_labeled_data(40)
    x.loc[103], x.loc[:, "Cz"] = np.nan, np.nan
    x.loc[120, "Oz", 1.0] += 15
    table = find_outliers(tn.fit(x, "trial"))
    assert get_outlier_labels(table, "cell")[0] == {"trial": 120, "channel": "Oz", "time": 1.0}
    assert not [labels for labels in table.labels if labels.get("trial") == 103]
    assert not [labels for labels in table.labels if labels.get("channel") == "Cz"]


def test_date_labels_remain_dates():
    days = np.arange("2020-01-01", "2020-01-31", dtype="datetime64[D]").astype("datetime64[ns]")
    x = dense.draw_labeled_data().assign_coords(trial=days)
    x[9] *= 5
    (labels,) = get_outlier_labels(find_outliers(tn.fit(x, "trial")), "observation")
    assert "2020-01-10" in str(labels["trial"])


@pytest.mark.parametrize("case", ["in-sample", "held-out", "known"])
def test_a_filled_cell_is_never_reported(case):
    parameters = dense.build_centered_parameters(dense.build_ar1(6, 0.9), dense.build_ar1(5, 0.9))
    x, rng = dense.draw_observations(parameters, 40), np.random.default_rng(0)
    x[:4] += 5 * rng.standard_normal((4, 6, 5))
    x[rng.random(x.shape) < 0.2] = np.nan
    if case == "in-sample":
        table = find_outliers(tn.fit(x, 0))
    else:
        table = find_outliers(
            tn.TensorNormal(*parameters) if case == "known" else tn.fit(x[4:], 0), x[:8]
        )
    cells = [tuple(labels.values()) for labels in get_outlier_labels(table, "cell")]
    assert cells
    assert np.isfinite([x[cell] for cell in cells]).all()


def test_an_influential_sample_is_found_by_leverage():
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, 2)) for size in (25, 14, 12)]
    factors[0][:, 1] *= 0.05
    factors[0][9, 1] = 4
    x = np.einsum("ar,br,cr->abc", *factors) + 0.3 * rng.standard_normal((25, 14, 12))
    fit = tn.fit(x, mean=tn.CP(2), covariance="identity")
    checks = tn.diagnose(fit, n_simulations=39)
    scores = fit.mean_model.factors[0]
    top_outlier = checks.outliers.query("by == 'leverage'").iloc[0]
    assert top_outlier.labels == {0: 9}
    assert top_outlier["size"] == pytest.approx((scores @ np.linalg.pinv(scores))[9, 9])
    assert {0: 9} not in get_outlier_labels(checks.outliers, "slice")
    assert any("leverage" in text for text in checks.findings)


def test_an_extreme_covariate_is_found_by_leverage():
    ages = np.random.default_rng(0).standard_normal(30)
    ages[12] = 15
    table = find_outliers(tn.fit(dense.draw_labeled_data(), "trial", tn.Regression(ages)))
    design = np.column_stack([np.ones(30), ages])
    assert get_outlier_labels(table, "observation", "leverage") == [{"trial": 112}]
    assert table.query("by == 'leverage'")["size"].item() == pytest.approx(
        (design @ np.linalg.pinv(design))[12, 12]
    )


@pytest.mark.parametrize("has_missing_cells", [False, True])
def test_a_duplicated_observation_is_named(has_missing_cells):
    x = dense.draw_labeled_data()
    if has_missing_cells:
        x[4, 1, 2] = np.nan
    x[21] = x[4].values
    checks = tn.diagnose(tn.fit(x, "trial"), n_simulations=19)
    assert get_outlier_labels(checks.outliers, "observation", "duplicate") == [{"trial": 121}]
    assert any("121" in text and "104" in text for text in checks.findings)


def test_a_duplicated_sample_in_one_tensor_is_named():
    x = dense.draw_data(1, (12, 9, 8))[0] + 5
    x[7] = x[2]
    table = find_outliers(tn.fit(x, mean=tn.CP(1), covariance="identity"))
    assert list(table.labels[table.by == "duplicate"]) == [{0: 7}]


def test_quantized_values_that_repeat_at_random_are_not_duplicates():
    x = np.random.default_rng(0).integers(3, size=(300, 2, 3))
    assert "duplicate" not in set(find_outliers(tn.fit(x, 0)).by)


def test_a_flat_slice_and_a_constant_cell_are_named():
    x = dense.draw_data(30, (4, 10))
    x[5, 2], x[:, 0, 7] = 0.25, 1.5
    table = find_outliers(tn.fit(x, 0))
    assert get_outlier_labels(table, "slice", "flat") == [{0: 5, 1: 2}]
    assert get_outlier_labels(table, "cell", "constant") == [{1: 0, 2: 7}]


def test_one_observation_of_zeros_is_named():
    x = dense.draw_data(30, (4, 5))
    x[5] = 0
    table = find_outliers(tn.fit(x, 0))
    assert {labels[0] for labels in table.labels[table.by == "flat"]} == {5}
