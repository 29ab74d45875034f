"""Exact conditioning under a covariance that is not separable, against dense matrices."""

from dataclasses import replace

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.nonseparable.two_terms import Nugget
from tensornormal.estimation.optimizer import OptimizerOptions
from tensornormal.estimation.problem import create_problem
from tensornormal.missing import pools
from tensornormal.missing.pattern import MissingPattern
from tensornormal.missing.results import ConditioningOutputs, ErrorScatter


def draw_data(count, shape):
    parameters = dense.build_centered_parameters(*(dense.build_ar1(size, 0.7) for size in shape))
    noise = np.random.default_rng(1).standard_normal((count, *shape))
    return dense.draw_observations(parameters, count, 0) + noise / 2


def create_start(data, structures):
    model = tn.fit(data, 0, covariance=structures).record.model
    return replace(model, covariance=Nugget.extend(model.covariance))


@pytest.mark.parametrize("max_pool_entries", [pools.MAX_POOL_ENTRIES, 50])
@pytest.mark.parametrize("first_structure", ["full", "diagonal"])
@pytest.mark.parametrize("is_singular", [False, True])
def test_outputs_match_dense_conditioning(
    first_structure, is_singular, max_pool_entries, monkeypatch
):
    monkeypatch.setattr(pools, "MAX_POOL_ENTRIES", max_pool_entries)
    data = draw_data(30, (3, 4, 2))
    data -= is_singular * data.mean(axis=2, keepdims=True)
    covariance = create_start(data, [first_structure, "full", "full"]).covariance
    data, size = data[:8], data[0].size
    mask = np.random.default_rng(2).random(data.shape) < 0.3
    mask[1], mask[2], mask[3, 0] = mask[0], False, True
    weights = np.array([1, 2, 1, 0.5, 0, 1, 3, 1])
    outputs = ConditioningOutputs(True, True, True, weights)
    result = MissingPattern(mask).condition(data, covariance, outputs)

    matrix = covariance.apply(np.eye(size).reshape(size, *covariance.shape)).reshape(size, size)
    total = np.zeros((size, size))
    for index, row in enumerate(data.reshape(len(data), -1)):
        is_observed = ~mask[index].ravel()
        block = matrix[np.ix_(is_observed, is_observed)]
        gain = matrix[:, is_observed] @ np.linalg.pinv(block, rtol=1e-10)
        conditional = matrix - gain @ matrix[is_observed]
        eigenvalues = np.linalg.eigvalsh(block)
        eigenvalues = eigenvalues[eigenvalues > 1e-10]
        assert_allclose(result.filled[index].ravel(), gain @ row[is_observed], atol=1e-9)
        assert_allclose(result.variances[index].ravel(), conditional.diagonal(), atol=1e-9)
        assert result.dimensions[index] == len(eigenvalues)
        assert result.log_dets[index] == pytest.approx(np.log(eigenvalues).sum(), abs=1e-8)
        total += weights[index] * conditional
    values, vectors = np.linalg.eigh(total)
    errors = (vectors * np.sqrt(values.clip(0))).T.reshape(size, *covariance.shape)
    expected = ErrorScatter(errors, covariance).sum_statistics(covariance.blocks)
    assert_allclose(
        np.concat(result.scatter.sum_statistics(covariance.blocks)), np.concat(expected), atol=1e-8
    )


def test_fit_with_a_probed_scatter_ends_within_its_tolerance():
    data = draw_data(60, (8, 10))
    data[np.random.default_rng(2).random(data.shape) < 0.03] = np.nan
    start, problem = create_start(data, "full"), create_problem(data)
    exact, probed = (problem.optimize(start, OptimizerOptions(tol)) for tol in (1e-9, 5e-4))
    assert 0 < exact.log_likelihood - probed.log_likelihood < 5e-4


def test_one_tensor_with_independent_slices_is_conditioned_exactly():
    covariance = create_start(draw_data(3, (400, 10, 12)), ["identity", "ar1", "ar1"]).covariance
    mask = np.random.default_rng(2).random((1, *covariance.shape)) < 0.2
    assert MissingPattern(mask, is_repeated=True).is_exact(covariance)
