"""Conditioning along an exchangeable mode, against the dense blocks."""

import tracemalloc

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.factors.diagonal import Diagonal
from tensornormal.covariance.factors.exchangeable import Exchangeable
from tensornormal.covariance.factors.subset import embed_factor
from tensornormal.covariance.kronecker import Kronecker
from tensornormal.missing import pattern
from tensornormal.missing.results import ConditioningOutputs


def build_full_factors(shape):
    fit = tn.fit(dense.draw_data(30, shape), 0, covariance="full")
    return fit.record.model.covariance.factors


def build_covariance(layout, unconstrained_rho):
    exchangeable = Exchangeable(7, unconstrained_rho)
    first, second = build_full_factors((3, 4))
    factors = {
        "alone": (exchangeable,),
        "first": (exchangeable, first, second),
        "middle": (first, exchangeable, second),
        "beside a diagonal factor": (Diagonal(np.array([1, 2, 0.5])), second, exchangeable),
        "with constant slices": (
            embed_factor(exchangeable, np.array([1, 2, 3, 5, 6, 7, 8]), 9),
            embed_factor(first, np.array([0, 2, 3]), 4),
        ),
    }
    return Kronecker(factors[layout], 1.7)


@pytest.mark.parametrize("unconstrained_rho", [-0.8, 0.0, 1.0, 5.0])
@pytest.mark.parametrize(
    "layout", ["alone", "first", "middle", "beside a diagonal factor", "with constant slices"]
)
@pytest.mark.parametrize("is_last_mode_uniform", [False, True])
def test_the_results_match_the_dense_blocks(
    layout, unconstrained_rho, is_last_mode_uniform, monkeypatch
):
    covariance, rng = build_covariance(layout, unconstrained_rho), np.random.default_rng(0)
    data = covariance.colorize(rng.standard_normal((4, *covariance.ranks)))
    mask = rng.random(data.shape) < np.reshape([0, 0.2, 0.8, 1], (4, *[1] * (data.ndim - 1)))
    if is_last_mode_uniform and covariance.factors[-1].is_dense:
        mask = np.broadcast_to(mask[..., :1], data.shape)
    outputs = ConditioningOutputs(True, True, True, np.array([1, 2.5, 0.5, 1]))
    monkeypatch.setattr(pattern, "FIXED_OPERATIONS", 0)

    def condition_with_cost(cost):
        monkeypatch.setattr(pattern.ExchangeableLayout, "operation_count", cost)
        return pattern.MissingPattern(mask).condition(data, covariance, outputs)

    expected, actual = results = condition_with_cost(np.inf), condition_with_cost(0)
    assert isinstance(actual.scatter, pattern.PartialScatter)
    assert not isinstance(expected.scatter, pattern.PartialScatter)
    for field in ("filled", "dimensions", "log_dets", "variances"):
        assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-8)
    for mode in range(len(covariance.shape)):
        statistics = (each.scatter.sum_statistics([mode])[0] for each in results)
        assert_allclose(*statistics, atol=1e-7, rtol=1e-8)


def test_a_long_mode_is_fitted_exactly_in_linear_memory():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((12, 4000, 3)) + rng.standard_normal((12, 1, 3))
    data[rng.random(data.shape) < 0.05] = np.nan
    tracemalloc.start()
    fit = tn.fit(data, 0, "zero", ["exchangeable", "full"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.converged
    assert len(fit.notes) == 1  # the count of missing cells, and no error of an approximation
    assert peak < 20 * data.nbytes
    assert fit.record.model.covariance.factors[0].rho == pytest.approx(0.5, abs=0.15)
