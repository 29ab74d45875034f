"""pandas objects, and lists of labeled objects, are matched by label in every argument."""

import pickle

import dense
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score

import tensornormal as tn
from tensornormal.sklearn import TensorCovariance, TensorLDA

X = dense.draw_labeled_data().assign_coords(
    arm=("trial", list("abc") * 10), age=("trial", np.arange(30.0) ** 0.5)
)
FIT = tn.fit(X, "trial")
CHANNELS = list(X.channel.values)
TABLE = X.isel(time=0, drop=True).to_pandas()
COVARIANCE = pd.DataFrame(
    dense.build_ar1(4, 0.6) * np.outer(*[[1, 2, 3, 4]] * 2), CHANNELS, CHANNELS
)


def drop_names(table):
    return table.rename_axis(index=None, columns=None)


def permute_matrices(matrices):
    """Reorder and transpose all but every third matrix."""
    return [
        [matrix, matrix[::-1], matrix[::-1].T[::-1]][index % 3]
        for index, matrix in enumerate(matrices)
    ]


LIST_INPUTS = {
    "xarray": permute_matrices(X),
    "tuple": tuple(permute_matrices(X)),
    "pandas": permute_matrices(matrix.to_pandas() for matrix in X),
    "unnamed pandas": permute_matrices(drop_names(matrix.to_pandas()) for matrix in X),
    "mixed libraries": permute_matrices(
        matrix.to_pandas() if index % 2 else matrix.reset_coords(drop=True)
        for index, matrix in enumerate(X)
    ),
    "nested xarray": permute_matrices(X)[:1]
    + [[row[::-1] for row in matrix[::-1]] for matrix in X[1:]],
    "nested Series": [
        [row.to_series().rename(row.channel.item())[::step] for row in matrix[::step]]
        for matrix, step in zip(X, [1, -1] * 15, strict=True)
    ],
}


@pytest.mark.parametrize("kind", LIST_INPUTS)
def test_list_elements_are_aligned_in_a_fit(kind):
    fit = tn.fit(LIST_INPUTS[kind], 0)
    assert_allclose(fit.distribution.mean, X.mean("trial"))
    assert fit.log_likelihood == pytest.approx(FIT.log_likelihood)
    assert_allclose(fit.score(LIST_INPUTS[kind][::-1]), FIT.score(X)[::-1])


@pytest.mark.parametrize("kind", LIST_INPUTS)
def test_list_elements_are_aligned_with_the_model(kind):
    data = LIST_INPUTS[kind][1:]
    assert_allclose(FIT.score(data), FIT.score(X[1:]))
    assert_allclose(FIT.distribution.logpdf(data), FIT.score(X[1:]))
    assert_allclose(FIT.distribution.gradient(data).mean, FIT.distribution.gradient(X[1:]).mean)
    assert_allclose(tn.fit(X.T, "trial").score(data), FIT.score(X[1:]), rtol=1e-4)


@pytest.mark.parametrize("kind", LIST_INPUTS)
def test_list_elements_are_aligned_in_a_known_mean(kind):
    for data in X, X.T:
        fit = tn.fit(data + dense.draw_labeled_data(seed=1), "trial", LIST_INPUTS[kind])
        assert_allclose(fit.fitted, data)


def test_a_list_keeps_the_scalar_coordinates_of_its_elements():
    expected = tn.fit(X, "trial", tn.Groups("arm"))
    for groups in "arm", X.arm.to_series()[::-1], list(X.arm[::-1]):
        fit = tn.fit(LIST_INPUTS["xarray"], "trial", tn.Groups(groups))
        xr.testing.assert_allclose(fit.fitted, expected.fitted)
    assert_allclose(tn.fit(X + X[0].values, "trial", list(X[::-1])).fitted, X)


def test_lists_are_aligned_in_checks_and_rank_selection():
    actual, expected = (tn.diagnose(FIT, data[:9], 9) for data in (LIST_INPUTS["pandas"], X))
    assert_allclose(actual.table.statistic, expected.table.statistic)
    options = {"ranks": [1], "sample_dim": 0, "covariance": "identity", "n_simulations": 39}
    actual, expected = (tn.select_rank(data, **options) for data in (LIST_INPUTS["pandas"], X))
    assert_allclose(actual.fits[1].fitted, expected.fits[1].fitted)


def test_default_indexes_are_labels_within_a_list():
    tables = [pd.DataFrame(matrix).iloc[:: (-1) ** index] for index, matrix in enumerate(X.values)]
    assert_allclose(tn.fit(tables, 0).distribution.mean, X.mean("trial"))
    assert_allclose(tn.fit(tables[1:], 0).distribution.mean, X[1:].mean("trial")[::-1])


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (X[5].assign_coords(channel=["Fz", "Cz", "Pz", "T7"]), "index 5.*T7"),
        (X[5].assign_coords(channel=["Fz", "Cz", "Pz", "Pz"]), "repeats.*Pz"),
        (X[5, :3], "lacks.*Oz"),
        (X[5].rename(channel="sensor"), "sensor"),
        (X[5].drop_vars("channel"), "labels along 'channel'"),
        (X[5].values, "unlabeled"),
        (X[5, 0], "axes"),
    ],
)
def test_a_list_element_that_cannot_be_aligned_is_rejected(element, message):
    data = [*X[:5], element]
    with pytest.raises(tn.InputError, match=message):
        tn.fit(data, 0)
    with pytest.raises(tn.InputError, match=message):
        FIT.score(data)


@pytest.mark.parametrize("table", [TABLE, drop_names(TABLE)], ids=["named", "unnamed"])
def test_a_fit_to_a_dataframe_keeps_its_labels(table, tmp_path):
    expected = tn.fit(table.to_numpy(), 0).score(table.to_numpy())
    tn.fit(table, 0).save(tmp_path / "fit.tnfit")
    for fit in tn.fit(table, 0), tn.fit(table.T, 1), tn.load(tmp_path / "fit.tnfit"):
        for data in table.iloc[:, ::-1], table.T[::-1], xr.DataArray(TABLE)[:, ::-1]:
            assert_allclose(fit.score(data), expected)
        assert_allclose(fit.score(table.iloc[3, ::-1]), expected[3])
        assert_allclose(fit.score([table.iloc[3, ::-1], table.iloc[4]]), expected[3:5])
    with pytest.raises(tn.InputError, match="T7"):
        tn.fit(table, 0).score(table.rename(columns={"Oz": "T7"}))


def test_arguments_are_aligned_with_a_dataframe():
    table, values = drop_names(TABLE), TABLE.to_numpy()
    design = pd.DataFrame({"u": [1.0, 2, 3, 5], "v": [1.0, 0, 0, 1]}, CHANNELS)
    for labeled_mean, unlabeled_mean in [
        (table.mean()[::-1], values.mean(axis=0)),
        (table.iloc[::-1, ::-1].T / 2, values / 2),
        (tn.Linear(design[::-1]), tn.Linear(design.to_numpy())),
        (tn.Linear([design[::-1], design] * 15), tn.Linear(np.array([design] * 30))),
        (tn.Groups(X.arm.to_series()[::-1]), tn.Groups(X.arm.values)),
        (tn.Regression(X.age.to_series()[::-1]), tn.Regression(X.age.values)),
        (tn.Regression(X.age[::-1]), tn.Regression(X.age.values)),
    ]:
        fit = tn.fit(table, 0, labeled_mean, COVARIANCE.iloc[::-1, [1, 0, 3, 2]])
        expected = tn.fit(values, 0, unlabeled_mean, COVARIANCE.to_numpy())
        assert_allclose(fit.fitted, expected.fitted)
        assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert tn.fit(table, 0, tn.Linear(design)).mean_model.terms == ["u", "v"]


def test_nullable_columns_have_missing_cells():
    table = TABLE.astype("Float64").mask(TABLE > 3)
    expected = tn.fit(TABLE.mask(TABLE > 3).to_numpy(), 0)
    assert table.isna().any(axis=None)
    assert tn.fit(table, 0).log_likelihood == pytest.approx(expected.log_likelihood)


def test_multiindex_columns_are_aligned():
    table = X.stack(cell=["channel", "time"]).to_pandas().iloc[:, :7]
    fit = tn.fit(table, 0)
    assert float(fit.score(table.iloc[:, ::-1]).sum()) == pytest.approx(fit.log_likelihood)


def test_dates_keep_their_time_zone():
    table = TABLE.set_axis(pd.date_range("2020", periods=4, tz="UTC", name="day"), axis=1)
    fit = tn.fit(table, 0)
    assert fit.fitted.indexes["day"].dtype == table.columns.dtype
    assert_allclose(
        fit.score(table.iloc[:, ::-1].tz_convert("Asia/Tokyo", axis=1)), fit.score(table)
    )


def test_datasets_are_rejected():
    with pytest.raises(tn.InputError, match="Dataset"):
        tn.fit([matrix.to_dataset(name="value") for matrix in X], 0)
    with pytest.raises(tn.InputError, match="Dataset"):
        tn.fit(X, "trial", tn.Regression(X[:, 0, 0].to_dataset(name="value")))


def test_an_ambiguous_default_index_is_rejected():
    data = X.assign_coords(trial=np.arange(30)[::-1])
    with pytest.raises(tn.InputError, match="labels or positions"):
        tn.fit(data, "trial", tn.Regression(pd.Series(X.age.values)))


def test_the_covariates_of_one_observation_are_matched_by_name():
    table = pd.DataFrame({"age": X.age, "dose": np.sin(X.age)}, X.trial.values)
    fit = tn.fit(X, "trial", tn.Regression(table))
    expected = fit.score(X, table)
    assert_allclose(fit.score(X[3], table.iloc[3, ::-1]), expected[3])
    assert_allclose(fit.score(X[3:5], [table.iloc[4, ::-1], table.iloc[3]]), expected[3:5])
    assert_allclose(fit.score(X, xr.DataArray(table[::-1])), expected)


def test_repeated_covariate_names_are_rejected():
    table = pd.DataFrame(X.values[:, 0, :3], columns=list("aab"))
    fit = tn.fit(X[:, 1:], "trial", tn.Regression(table))
    with pytest.raises(tn.InputError, match="repeat"):
        fit.score(X[:, 1:], table.iloc[:, ::-1])


def test_a_labeled_mean_of_unlabeled_new_data_is_aligned_with_the_model():
    mean = dense.draw_labeled_data(seed=1)
    fit = tn.fit(X, "trial", mean)
    for new_data in X.values, X.drop_vars("channel"):
        assert_allclose(fit.score(new_data, mean[:, ::-1].T), fit.score(X, mean))


def test_a_labeled_mean_of_unlabeled_data_has_the_axis_order_of_the_data():
    mean = dense.draw_labeled_data(seed=1).T
    assert_allclose(tn.fit(X.values.T, -1, mean).fitted, mean)


def test_a_labeled_design_of_unlabeled_data_keeps_its_terms():
    design = xr.DataArray(dense.draw_data(30, (4, 5, 2)), {"term": ["u", "v"]}, [*X.dims, "term"])
    fit = tn.fit(X.values, 0, tn.Linear(design))
    assert fit.score(X.values, design[..., ::-1]).sum() == pytest.approx(fit.log_likelihood)


def test_options_in_a_series_are_matched_by_mode():
    fit = tn.fit(X, "trial", covariance=pd.Series({"time": "ar1", "channel": "full"}))
    assert repr(fit) == repr(tn.fit(X, "trial", covariance=["full", "ar1"]))
    fit = tn.fit(X, mean=tn.Tucker(pd.Series({"time": 1, "channel": 2, "trial": 2})))
    assert fit.mean_model.core.shape == (2, 2, 1)


def test_named_pandas_factors_are_matched_by_mode():
    variances = pd.Series([1.0, 2, 3, 4, 5], X.indexes["time"])
    factors = [variances[::-1], COVARIANCE.rename_axis("channel")[::-1]]
    expected = tn.fit(X.values, 0, covariance=[COVARIANCE.to_numpy(), np.diag(variances)])
    fit = tn.fit(X, "trial", covariance=factors)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    with pytest.raises(tn.InputError, match="unknown labels"):
        tn.fit(X, "trial", covariance={"time": variances.rename({0.5: 9.0})})


@pytest.mark.parametrize("mean", [TABLE.mean()[::-1], np.zeros(4)], ids=["Series", "plain"])
@pytest.mark.parametrize("factor", [COVARIANCE.iloc[:, ::-1], COVARIANCE["Fz"]])
def test_a_distribution_from_pandas_objects_keeps_their_labels(mean, factor):
    distribution = tn.TensorNormal(mean, [factor])
    unlabeled_mean = TABLE.mean().to_numpy() if isinstance(mean, pd.Series) else mean
    matrix = COVARIANCE.to_numpy() if factor.ndim == 2 else np.diag(factor)
    expected = tn.TensorNormal(unlabeled_mean, [matrix]).logpdf(TABLE.to_numpy())
    for data in TABLE, TABLE.iloc[:, ::-1], xr.DataArray(TABLE)[:, ::-1]:
        assert_allclose(distribution.logpdf(data), expected)
        assert_allclose(distribution.normalized().logpdf(data), expected)
    other = tn.TensorNormal(unlabeled_mean[::-1], [pd.DataFrame(matrix, CHANNELS, CHANNELS)[::-1]])
    assert distribution.kl_divergence(other) == pytest.approx(0, abs=1e-10)
    assert isinstance(distribution.sample(rng=0), np.ndarray) == isinstance(mean, np.ndarray)


def test_a_matrix_distribution_from_a_dataframe_keeps_its_labels():
    source = FIT.distribution
    factors = [factor.to_pandas()[::-1] for factor in source.covariances]
    distribution = tn.TensorT(drop_names(source.mean.to_pandas()), factors, source.scale, df=4)
    expected = tn.TensorT(source.mean, source.covariances, source.scale, df=4).logpdf(X)
    for data in X[:, ::-1], LIST_INPUTS["pandas"]:
        assert_allclose(distribution.logpdf(data), expected)


@pytest.mark.parametrize("data", [X, LIST_INPUTS["xarray"], LIST_INPUTS["pandas"]])
def test_estimator_arguments_are_aligned(data):
    mean = X.mean("trial")
    model = TensorCovariance(mean=mean[::-1].T, covariance={"channel": COVARIANCE[::-1]}).fit(data)
    expected = TensorCovariance(mean=mean.values, covariance={0: COVARIANCE.to_numpy()})
    expected.fit(X.values)
    assert type(model.location_) is type(model.covariances_[0]) is np.ndarray
    assert_allclose(model.location_, mean)
    for new_data in X[:, ::-1].T, LIST_INPUTS["unnamed pandas"], X.values:
        assert type(model.transform(new_data)) is type(model.score_samples(new_data)) is np.ndarray
        assert_allclose(model.transform(new_data), expected.transform(X.values))
    assert_allclose(model.fit_.score(X[:, ::-1]), expected.score_samples(X.values))
    assert_allclose(pickle.loads(pickle.dumps(model)).covariances_[0], expected.covariances_[0])


def test_estimator_arguments_are_aligned_with_dataframe_columns():
    model = TensorCovariance(mean=TABLE.mean()[::-1]).fit(TABLE)
    assert_allclose(model.location_, TABLE.mean())
    integer_labeled = TABLE.set_axis([3, 5, 7, 9], axis=1)
    model = TensorCovariance().fit(integer_labeled)
    assert_allclose(
        model.transform(integer_labeled.iloc[:, ::-1]), model.transform(integer_labeled)
    )


def test_labeled_rows_are_aligned_before_they_are_reshaped():
    rows = xr.DataArray(X.values.reshape(30, 20), {"cell": np.arange(20)}, ["trial", "cell"])
    model = TensorCovariance(shape=(4, 5)).fit(rows)
    assert_allclose(model.score_samples(rows[:, ::-1]), FIT.score(X))


@pytest.mark.parametrize("data", [X, LIST_INPUTS["xarray"], TABLE])
@pytest.mark.parametrize("targets", [X.arm.to_series()[::-1], X.arm[::-1]])
def test_targets_are_aligned_with_the_observations(data, targets):
    expected = TensorLDA().fit(data, X.arm.values)
    assert_allclose(TensorLDA().fit(data, targets).means_, expected.means_)
    with pytest.raises(tn.InputError, match="unknown labels"):
        TensorLDA().fit(data, X.arm.to_series().rename({100: 99}))


def test_targets_with_a_default_index_are_positional_in_cross_validation():
    expected = cross_val_score(TensorLDA(), X.values, X.arm.values, cv=3)
    actual = cross_val_score(TensorLDA(), X, pd.Series(X.arm.values), cv=3, error_score="raise")
    assert_array_equal(actual, expected)
    with pytest.raises(tn.InputError, match="labels or positions"):
        TensorLDA().fit(TABLE.reset_index(drop=True), pd.Series(X.arm.values)[::-1])


@pytest.mark.parametrize("convert", [dict, pd.Series, lambda d: xr.DataArray(pd.Series(d))])
def test_priors_are_matched_by_class(convert):
    model = TensorLDA(priors=convert({"c": 0.7, "a": 0.1, "b": 0.2})).fit(X.values, X.arm.values)
    assert_allclose(model.priors_, [0.1, 0.2, 0.7])
    with pytest.raises(tn.InputError, match=r"priors.*unknown labels d"):
        TensorLDA(priors=convert({"d": 0.7, "a": 0.1, "b": 0.2})).fit(X.values, X.arm.values)
