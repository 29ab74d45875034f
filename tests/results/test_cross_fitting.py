"""Imputation of the training data under a core, which holds a draw in each missing cell."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.estimation.extensions.base import ExtensionTask, ResidualFolds
from tensornormal.estimation.optimizer import OptimizerOptions
from tensornormal.estimation.problem import Problem

SHAPE = (30, 8, 6, 5)


def draw_data():
    """Return data with far more cells than observations, and a copy with missing cells."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(SHAPE[0], 60)) / np.sqrt(np.arange(1, 61))
    data = rng.normal(size=SHAPE) + np.tensordot(scores, rng.normal(size=(60, *SHAPE[1:])), 1)
    is_missing = rng.random(SHAPE) < 0.1
    is_missing[:3] = False
    return data, np.where(is_missing, np.nan, data)


@pytest.mark.parametrize("family", ["normal", "t"])
def test_the_core_does_not_predict_its_own_draws(family):
    data, incomplete = draw_data()
    mask = np.isnan(incomplete)
    separable, core = (
        tn.fit(
            incomplete, 0, covariance="full", family=family, nonseparable=each, tol=1e-3
        ).impute()
        for each in (None, "core")
    )
    errors = (core.mean - data)[mask]
    assert errors.std() < 0.9 * (separable.mean - data)[mask].std()
    assert 0.9 < (errors / core.std[mask]).std() < 1.15
    draws = core.sample(2, rng=0)
    assert_allclose(((draws - core.mean)[:, mask] / core.std[mask]).std(), 1, atol=0.1)
    assert (draws[:, ~mask] == data[~mask]).all()


def test_one_cluster_gives_folds_of_observations():
    data = draw_data()[0]
    task = ExtensionTask(Problem(data), OptimizerOptions(1e-4, 9), np.zeros(len(data), int))
    folds = ResidualFolds.from_model(tn.fit(data, 0, covariance="identity").record.model, task, 5)
    assert [*map(len, folds.rows)] == [6] * 5
