"""The estimators for scikit-learn."""

import pickle

import dense
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import tensornormal as tn
from tensornormal.sklearn import TensorCovariance, TensorLDA

SHAPE = (3, 4)
GROUPS = np.repeat([2, 0, 1], [40, 30, 20])
X = dense.draw_data(90, SHAPE) + np.random.default_rng(5).normal(size=(3, *SHAPE))[GROUPS]
Y, ROWS = np.array(["a", "b", "c"])[GROUPS], X.reshape(90, -1)


def test_the_covariance_matches_the_dense_gaussian():
    model = TensorCovariance().fit(X)
    parameters = dense.Parameters(model.location_, list(model.covariances_), model.scale_)
    assert_allclose(model.score(X) * len(X), dense.maximize_with_full_factors(X))
    assert_allclose(model.score_samples(X), dense.compute_log_densities(parameters, X))
    assert_allclose(
        model.transform(X), dense.whiten_observations(parameters, X).reshape(90, -1), atol=1e-10
    )
    assert_allclose(TensorCovariance(SHAPE).fit_transform(ROWS), model.transform(X))


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize(("family", "priors"), [("normal", None), ("t", [0.1, 0.2, 0.7])])
def test_the_classifier_follows_bayes_rule(family, priors, missing_fraction):
    x = np.where(np.random.default_rng(0).random(X.shape) < missing_fraction, np.nan, X)
    model = TensorLDA(family=family, priors=priors).fit(x, Y)
    matrix, expected = dense.build_covariance(dense.get_parameters(model.fit_.distribution)), []
    for row in dense.flatten_observations(x):
        observed_mask = ~np.isnan(row)
        observed_covariance = matrix[observed_mask][:, observed_mask]
        distribution = stats.multivariate_t(shape=observed_covariance, df=model.fit_.df)
        scores = distribution.logpdf(
            (row - dense.flatten_observations(model.means_))[:, observed_mask]
        )
        expected.append(
            special.softmax(scores / model.temperature_ + np.log(priors or [30, 20, 40]))
        )
    assert_allclose(model.predict_proba(x), expected, atol=1e-9)
    assert_array_equal(model.predict(x), np.array(["a", "b", "c"])[np.argmax(expected, axis=1)])


@pytest.mark.parametrize("row_count", [70, 90], ids=["two classes", "three classes"])
def test_with_one_mode_it_is_ordinary_lda(row_count):
    actual, expected = (
        model.fit(ROWS[:row_count], Y[:row_count])
        for model in (TensorLDA(calibrate=False), LinearDiscriminantAnalysis(solver="lsqr"))
    )
    assert_allclose(actual.predict_proba(ROWS), expected.predict_proba(ROWS), atol=1e-7)
    assert actual.decision_function(ROWS).shape == expected.decision_function(ROWS).shape


def test_a_null_direction_changes_no_prediction():
    extended = np.concat([X, X.sum(axis=1, keepdims=True)], axis=1)
    actual, expected = (TensorLDA().fit(x, Y).predict_proba(x) for x in (extended, X))
    assert_allclose(actual, expected, atol=1e-3)


def test_pipelines():
    pipeline = make_pipeline(TensorCovariance(), LogisticRegression())
    assert cross_val_score(pipeline, X, Y, cv=3).mean() > 0.8
    assert cross_val_score(make_pipeline(StandardScaler(), TensorLDA(SHAPE)), ROWS, Y).mean() > 0.8


def test_the_whitened_cells_have_names():
    pipeline = make_pipeline(StandardScaler(), TensorCovariance(SHAPE))
    table = pipeline.set_output(transform="pandas").fit_transform(ROWS)
    assert list(table.columns) == list(pipeline.get_feature_names_out())


def test_columns_in_another_order_are_rejected():
    table = pandas.DataFrame(ROWS).add_prefix("cell")
    with pytest.raises(ValueError, match="feature names"):
        TensorLDA(SHAPE).fit(table, Y).predict(table.iloc[:, ::-1])


def test_masked_cells_are_missing_cells():
    masked = np.ma.masked_greater(X, 3)
    actual, expected = (TensorCovariance().fit(x) for x in (masked, masked.filled(np.nan)))
    assert_allclose(actual.location_, expected.location_)


def test_a_grid_search_finds_the_structure_and_the_family():
    x = tn.TensorT(
        np.zeros(SHAPE), [dense.build_ar1(3, 0.8), dense.build_ar1(4, 0.8)], df=3
    ).sample(90, 0)
    grid = {"covariance": ["identity", "ar1"], "family": ["normal", "t"]}
    search = GridSearchCV(TensorCovariance(), grid, cv=3, error_score="raise").fit(x)
    assert search.best_params_ == {"covariance": "ar1", "family": "t"}


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (TensorCovariance(mean=tn.Additive(), covariance=["full", "ar1"]), "transform"),
        (TensorLDA(SHAPE, family="t"), "predict_proba"),
    ],
)
def test_cloning_and_pickling(model, method):
    expected = getattr(model.fit(X, Y), method)(X)
    for copy in clone(model).fit(X, Y), pickle.loads(pickle.dumps(model)):
        assert_allclose(getattr(copy, method)(X), expected)


def test_a_wrong_shape_and_wrong_priors_are_rejected():
    with pytest.raises(ValueError, match=r"shape|features"):
        TensorLDA().fit(X, Y).predict(X.transpose(0, 2, 1))
    with pytest.raises(tn.InputError, match="priors"):
        TensorLDA(priors=[0.5, 0.5]).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "check"),
    [
        pytest.param(
            model, check, id=f"{estimator_class.__name__}-{getattr(check, 'func', check).__name__}"
        )
        for estimator_class in (TensorCovariance, TensorLDA)
        for model, check in estimator_checks_generator(estimator_class())
        if "array_api" not in str(check)
    ],
)
def test_scikit_learn_estimator_checks(model, check):
    check(model)


def test_df_is_fixed_if_the_t_likelihood_has_no_maximum():
    classes = np.repeat([0, 1, 2], [2, 10, 10])
    data = tn.TensorT(np.zeros((4, 5)), [np.eye(4), np.eye(5)], df=2).sample(22, rng=1)
    with pytest.raises(tn.IllPosedError, match="unbounded"):
        tn.fit(data, 0, tn.Groups(classes), family="t")
    model = TensorLDA(family="t").fit(data, classes)
    assert model.fit_.df == pytest.approx(2 * 20 * 3 / 19)
    assert "df was fixed" in model.fit_.notes[-1]
    assert_allclose(model.predict_proba(data).sum(axis=1), 1)
