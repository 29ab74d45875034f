"""A batch of data sets with the same missing cells, against a separate refit of each."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.estimation.incomplete_batch import can_batch_incomplete, create_batch_problem
from tensornormal.estimation.optimizer import OptimizerOptions, Status
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit

SHAPE = (7, 6, 5)


def draw_data_sets(observation_count):
    rng = np.random.default_rng(0)
    signal = np.einsum("ir,jr,kr->ijk", *(rng.exponential(2, (size, 2)) for size in SHAPE))
    data = signal + rng.normal(size=(4, observation_count, *SHAPE))
    return np.where(rng.random(data.shape[1:]) < 0.2, np.nan, data)


@pytest.mark.parametrize("max_sweeps", [3, 100])
@pytest.mark.parametrize(
    ("observation_count", "nonnegative", "options"),
    [
        (1, False, {"covariance": "identity"}),
        (1, True, {"covariance": "identity", "scale": 1.5}),
        (3, False, {"covariance": [np.arange(1.0, 8), "identity", "identity"]}),
    ],
)
def test_a_batch_reaches_the_separate_maxima(
    monkeypatch, observation_count, nonnegative, options, max_sweeps
):
    first, *data = draw_data_sets(observation_count)
    start = tn.fit(first, 0, tn.CP(2, nonnegative=nonnegative), **options).record.model
    assert can_batch_incomplete(start)
    expected = [repeat_fit(create_problem(x), start, OptimizerOptions()) for x in data]
    monkeypatch.setattr("tensornormal.means.whitening.MAX_SWEEPS", max_sweeps)
    actual = repeat_fit(create_batch_problem(np.array(data), start), start, OptimizerOptions())
    assert (actual.status == Status.CONVERGED).all()
    assert_allclose(actual.log_likelihood, [each.log_likelihood for each in expected], atol=1e-7)
    assert_allclose(
        actual.model.covariance.scale, [each.model.covariance.scale for each in expected], 1e-6
    )
    assert_allclose(
        actual.model.mean.get_values(),
        [each.model.mean.get_values() for each in expected],
        atol=0.01,
    )


def test_other_models_are_refitted_separately():
    data = draw_data_sets(3)[0]
    model = tn.fit(data, 0, tn.CP(2), "identity").record.model
    weighted = tn.fit(data, 0, tn.CP(2), ["diagonal", "identity", "identity"]).record.model
    assert not can_batch_incomplete(weighted)
    assert not can_batch_incomplete(replace(model, mean_covariance=weighted.covariance))
    assert not can_batch_incomplete(tn.fit(data, 0, tn.Tucker(2), "identity").record.model)
