"""Warm starts and the optimizer's status."""

import dense
import numpy as np
import pytest

import tensornormal as tn
from tensornormal.estimation.optimizer import OptimizerOptions, Status
from tensornormal.estimation.problem import create_problem
from tensornormal.estimation.reweighting import repeat_fit

COUNT, SHAPE = 36, (4, 3, 5)
COVARIANCE = ["full", "diagonal", "ar1"]
MEANS = {"free": "free", "additive": tn.Additive(), "cp": tn.CP(1)}


def draw_data(missing_fraction, seed=0):
    data = 3 + dense.draw_data(COUNT, SHAPE, seed)
    rng = np.random.default_rng(seed)
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data)


def refit_model(model, data, max_iter=1000):
    problem = create_problem(data)
    optimum = repeat_fit(problem, model, OptimizerOptions(max_iter=max_iter))
    return optimum._replace(log_likelihood=optimum.log_likelihood * problem.count_cells(model))


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("mean", MEANS)
def test_warm_start_reaches_the_maximum_of_other_data(mean, missing_fraction):
    data = draw_data(missing_fraction)
    start = tn.fit(data, 0, MEANS[mean], COVARIANCE).record.model
    optimum = refit_model(start, data[6:])
    expected = tn.fit(data[6:], 0, MEANS[mean], COVARIANCE).log_likelihood
    assert optimum.status == Status.CONVERGED
    assert optimum.log_likelihood == pytest.approx(expected, abs=1e-3)


def test_status_tells_the_iteration_limit_from_a_collapse():
    start, data = tn.fit(draw_data(0), 0, "zero", COVARIANCE).record.model, draw_data(0, seed=1)
    assert refit_model(start, data, max_iter=1).status == Status.STOPPED
    data[:, 0] = 0
    result = refit_model(start, data)
    assert (result.status, result.failure.mode) == (Status.DEGENERATE, 0)
