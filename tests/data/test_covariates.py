"""Groups, covariates and designs: their labels, and their use on new data."""

import pickle

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tensornormal as tn


def draw_trials(trial_count=18, seed=0):
    rng = np.random.default_rng(seed)
    return dense.draw_labeled_data(trial_count, seed).assign_coords(
        arm=("trial", np.resize(["placebo", "drug", "both"], trial_count)),
        age=("trial", rng.uniform(20, 80, trial_count)),
        dose=("trial", rng.uniform(0, 1, trial_count)),
    )


def draw_design(x):
    values = np.random.default_rng(x.size).standard_normal((*x.shape, 2))
    return xr.DataArray(values, {**{dim: x[dim].values for dim in x.dims}, "term": ["u", "v"]})


def stack_covariates(x):
    return np.transpose([x.age, x.dose])


def compute_log_densities(fit, new_data, mean):
    return dense.compute_log_densities(
        dense.get_parameters(fit.distribution), np.asarray(new_data) - np.asarray(mean)
    )


X, NEW_DATA = draw_trials(), draw_trials(5, seed=1)


@pytest.mark.parametrize(
    "covariates", ["arm", X.arm, X.arm.values, list(X.arm.values), X.arm[::-1]]
)
def test_groups_are_fitted_by_their_averages(covariates):
    fit = tn.fit(X, "trial", tn.Groups(covariates))
    for arm, members in X.groupby("arm"):
        assert_allclose(fit.mean_model.coefficients.sel(group=arm), members.mean("trial"))
    assert fit.fitted.coords.identical(X.coords)
    assert not np.any(fit.distribution.mean.values)


def test_new_observations_are_scored_by_their_groups():
    fit = tn.fit(X, "trial", tn.Groups("arm"))
    expected = compute_log_densities(
        fit, NEW_DATA, X.groupby("arm").mean().sel(arm=NEW_DATA.arm.values)
    )
    assert_allclose(fit.score(NEW_DATA), expected)
    assert_allclose(fit.score(NEW_DATA.transpose("time", "trial", "channel")[..., ::-1]), expected)
    assert_allclose(fit.score(NEW_DATA.values, covariates=NEW_DATA.arm.values), expected)
    assert_allclose(fit.score(NEW_DATA.rename(arm="other"), covariates="other"), expected)
    assert_allclose(fit.score(NEW_DATA, covariates=NEW_DATA.arm.to_series()[::-1]), expected)
    assert_allclose(fit.score(NEW_DATA[1]), expected[1])
    assert_allclose(fit.score(NEW_DATA.values[1], covariates=["drug"]), expected[1])
    assert_allclose(pickle.loads(pickle.dumps(fit)).score(NEW_DATA), expected)


@pytest.mark.parametrize(("origin", "dtype"), [(2000, "f8"), (100, "f4")])
def test_one_covariate_in_two_units_counts_once(origin, dtype):
    celsius = origin + 0.37 * np.arange(18)
    two_units = np.transpose([celsius, 1.8 * celsius + 32]).astype(dtype)
    fit, single_unit_fit = (
        tn.fit(X, "trial", tn.Regression(covariates)) for covariates in (two_units, celsius)
    )
    assert fit.n_parameters == single_unit_fit.n_parameters


def test_new_observations_are_scored_by_their_covariates():
    fit = tn.fit(X, "trial", tn.Regression(["age", "dose"]))
    slopes = np.linalg.lstsq(np.insert(stack_covariates(X), 0, 1, 1), X.values.reshape(18, -1))[0]
    assert_allclose(fit.mean_model.coefficients.sel(term="dose"), slopes[2].reshape(4, 5))
    mean = (np.insert(stack_covariates(NEW_DATA), 0, 1, 1) @ slopes).reshape(NEW_DATA.shape)
    expected = compute_log_densities(fit, NEW_DATA, mean)
    table = pd.DataFrame({"dose": NEW_DATA.dose, "age": NEW_DATA.age}, index=NEW_DATA.trial.values)
    for covariates in (
        None,
        ["dose", "age"],
        stack_covariates(NEW_DATA),
        table,
        table[::-1],
        xr.DataArray(table),
    ):
        assert_allclose(fit.score(NEW_DATA, covariates=covariates), expected)
    assert_allclose(fit.score(NEW_DATA[2]), expected[2])
    assert_allclose(
        fit.score(NEW_DATA.values[2], covariates=stack_covariates(NEW_DATA)[2]), expected[2]
    )


def test_covariates_with_other_names_are_rejected():
    fit = tn.fit(X, "trial", tn.Regression(["age", "dose"]))
    with pytest.raises(tn.InputError, match=r"weight|dose"):
        fit.score(NEW_DATA, covariates=pd.DataFrame({"weight": NEW_DATA.dose, "age": NEW_DATA.age}))


def test_a_table_with_a_filtered_index_is_matched_by_position_for_unlabeled_data():
    table = pd.DataFrame(
        stack_covariates(X), index=np.arange(18)[::-1] ** 2, columns=["age", "dose"]
    )
    fit = tn.fit(X.values, 0, tn.Regression(table))
    assert list(fit.mean_model.terms) == ["intercept", "age", "dose"]
    assert_allclose(fit.fitted, tn.fit(X.values, 0, tn.Regression(stack_covariates(X))).fitted)


def test_a_reversed_series_is_matched_by_its_index():
    x = X.assign_coords(trial=np.arange(18))
    fit = tn.fit(x, "trial", tn.Regression(pd.Series(x.age.values)[::-1]))
    assert_allclose(fit.fitted, tn.fit(x, "trial", tn.Regression("age")).fitted)


def test_dates_are_covariates():
    days = np.arange(18) ** 2
    x = X.assign_coords(date=("trial", np.datetime64("2020-01-01", "ns") + days.astype("m8[D]")))
    fit = tn.fit(x, "trial", tn.Regression("date"))
    assert_allclose(fit.fitted, tn.fit(x, "trial", tn.Regression(days)).fitted, atol=1e-9)
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood)


def test_a_labeled_design_is_matched_by_name_and_label():
    design = draw_design(X)
    baseline = tn.fit(X.values, 0, tn.Linear(design.values))
    fit = tn.fit(X, "trial", tn.Linear(design.transpose(..., "trial", "channel")[::-1, :, ::-1]))
    coefficients = fit.mean_model.coefficients
    assert_allclose(coefficients.sel(term=["u", "v"]), baseline.mean_model.coefficients)
    new_design = draw_design(NEW_DATA)
    expected = compute_log_densities(fit, NEW_DATA, new_design.values @ coefficients.values)
    for covariates in new_design, new_design.values, new_design[::-1, ::-1, :, ::-1].T:
        assert_allclose(fit.score(NEW_DATA, covariates=covariates), expected)
    assert_allclose(fit.score(NEW_DATA[3], covariates=new_design[3]), expected[3])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_observations_may_lie_on_any_axis(axis):
    x, design = np.moveaxis(X.values, 0, axis), draw_design(X).values
    for spec, covariates in (
        (tn.Groups, X.arm.values),
        (tn.Regression, stack_covariates(X)),
        (tn.Linear, design),
    ):
        fit, reference_fit = (
            tn.fit(x, axis, spec(covariates)),
            tn.fit(X.values, 0, spec(covariates)),
        )
        assert_allclose(fit.fitted, np.moveaxis(reference_fit.fitted, 0, axis))
        assert fit.score(x, covariates=covariates).sum() == pytest.approx(fit.log_likelihood)


def test_shared_linear_means_score_without_covariates():
    for mean in "constant", tn.Additive("time"), tn.Linear(draw_design(X[0])):
        fit = tn.fit(X, "trial", mean)
        assert_allclose(
            fit.score(NEW_DATA),
            dense.compute_log_densities(dense.get_parameters(fit.distribution), NEW_DATA.values),
        )


def test_effects_are_labeled_and_rebuild_the_mean():
    fit = tn.fit(X, "trial", tn.Additive(["time", "channel"]))
    model = fit.mean_model
    total = model.level + model.effects["channel"] + model.effects["time"]
    xr.testing.assert_allclose(total, fit.distribution.mean)
    assert model.effects["channel"].sum() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("name", ["group", "term", "component"])
def test_a_mode_may_have_the_name_of_an_axis_of_the_result(name):
    x = X.rename(channel=name)
    for mean in tn.Groups("arm"), tn.Regression("age"):
        coefficients = tn.fit(x, "trial", mean).mean_model.coefficients
        assert len(set(coefficients.dims)) == 3
        assert list(coefficients[name].values) == list(x[name].values)
    assert len(set(tn.fit(x, "trial", tn.CP(2)).mean_model.factors[0].dims)) == 2


def test_changing_the_arguments_later_changes_no_fit():
    for spec, covariates in (
        (tn.Regression, stack_covariates(X)),
        (tn.Linear, draw_design(X).values),
    ):
        fit = tn.fit(X.values, 0, spec(covariates))
        original_fitted = fit.fitted.copy()
        covariates[...] = 0
        assert_allclose(fit.fitted, original_fitted)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (tn.Groups("site"), "arm"),
        (tn.Groups("channel"), "channel"),
        (tn.Groups([0, 1]), "18"),
        (tn.Groups([None] + ["a"] * 17), "label"),
        (tn.Groups(X.arm.assign_coords(trial=np.arange(18))), "trial"),
        (tn.Regression(["a", 1.5] * 9), "has text such as 'a', but 1.5"),
        (tn.Regression(["age", "height"]), "height"),
        (tn.Regression(np.ones((17, 2))), "18"),
        (tn.Regression(np.full(18, np.inf)), "inf"),
        (tn.Regression(np.ones((18, 2, 2))), "shape"),
        (tn.Linear(np.ones((4, 5))), "shape"),
        (tn.Linear(np.ones((5, 4, 2))), "shape"),
        (tn.Linear(np.ones((4, 5, 0))), r"empty|shape"),
        (tn.Linear(np.zeros((4, 5, 2))), "zero"),
        (tn.Additive("subject"), "subject"),
        (tn.Additive([2]), "2"),
        (tn.Additive, "Additive"),
    ],
)
def test_a_mean_that_is_incompatible_with_the_data_is_rejected(mean, message):
    with pytest.raises(tn.InputError, match=message):
        tn.fit(X, "trial", mean)


@pytest.mark.parametrize(
    ("mean", "covariates", "message"),
    [
        (tn.Groups(X.arm.values), None, "covariates"),
        (tn.Groups("arm"), ["drug"] * 4 + ["herbs"], "herbs"),
        (tn.Groups("arm"), ["drug"] * 4, "5"),
        (tn.Regression("age"), np.ones((5, 2)), "1 covariate"),
        (tn.Linear(draw_design(X)), None, "covariates"),
        ("free", np.ones(5), "covariates"),
    ],
)
def test_wrong_covariates_for_new_data_are_rejected(mean, covariates, message):
    fit = tn.fit(X, "trial", mean)
    with pytest.raises(tn.InputError, match=message):
        fit.score(NEW_DATA, covariates=covariates)


@pytest.mark.parametrize("mean", [tn.Groups(np.arange(18)), tn.Regression(np.eye(18)[:, 1:])])
def test_a_mean_that_uses_every_observation_is_ill_posed(mean):
    with pytest.raises(tn.IllPosedError):
        tn.fit(X, "trial", mean)


def test_each_group_reduces_the_effective_sample_size_by_one():
    x = dense.draw_data(6, (7, 5))
    assert tn.fit(x, 0, tn.Groups([0, 0, 0, 1, 1, 1]), "full").converged
    with pytest.raises(tn.IllPosedError):
        tn.fit(x, 0, tn.Groups([0, 0, 1, 1, 2, 3]), "full")
