"""The low-rank form of a shrunk factor agrees with the dense form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.covariance.factors.base import ModeSummary
from tensornormal.covariance.factors.dense import Shrunk
from tensornormal.covariance.factors.low_rank_shrunk import LowRankShrunk
from tensornormal.diagnostics import structure
from tensornormal.diagnostics.observed import restrict_to_observed_cells

SIZE, FIBER_COUNT = 13, 4
UNITS = np.geomspace(1e-3, 1e4, SIZE)


def draw_fibers(seed, *batch_shape):
    shape = (*batch_shape, SIZE, FIBER_COUNT)
    return UNITS[:, None] * np.random.default_rng(seed).standard_normal(shape)


def update_factor(factor, fibers):
    prepared = factor.whiten(fibers, -2) if factor.is_dense else fibers
    statistic = factor.compute_statistic(prepared, -2, fibers.ndim - 2) / FIBER_COUNT
    return factor.compute_mean_square(statistic), factor.update_parameters(statistic, True)


@pytest.fixture
def factors():
    start = Shrunk.create_factor(ModeSummary(np.arange(SIZE), UNITS, FIBER_COUNT))
    dense = update_factor(start, draw_fibers(0))[1].factor
    return LowRankShrunk.from_dense(dense, FIBER_COUNT), dense


def test_the_products_and_diagonals_agree(factors):
    (actual, expected), x = factors, draw_fibers(1)
    for name in "apply", "solve", "standardize", "unstandardize":
        assert_allclose(getattr(actual, name)(x, -2), getattr(expected, name)(x, -2), rtol=1e-8)
    assert_allclose(*(each.apply_symmetric_root(x, -2, True) for each in factors), rtol=1e-6)
    assert_allclose(actual.compute_variances(), expected.compute_variances())
    assert_allclose(actual.compute_precisions(), expected.compute_precisions())
    assert_allclose(actual.log_det, expected.log_det)
    assert actual.parameter_count == expected.parameter_count


def test_the_update_of_a_batch_with_unequal_ranks_agrees(factors):
    fibers = draw_fibers(2, 3)
    fibers[1, :, 0] = fibers[1, :, 1]
    (mean_square, actual), (expected_mean_square, expected) = (
        update_factor(each, fibers) for each in factors
    )
    assert_allclose(mean_square, expected_mean_square)
    assert_allclose(actual.gain, expected.gain)
    assert_allclose(actual.factor.build_matrix(), expected.factor.build_matrix())
    assert_allclose(actual.factor.log_det, expected.factor.log_det)


def test_a_member_with_nan_fails_alone(factors):
    fibers = draw_fibers(3, 2)
    fibers[0, 5] = np.nan
    update = update_factor(factors[0], fibers)[1]
    assert update.is_valid.tolist() == [False, True]
    assert np.isfinite(update.factor.build_matrix()).all()


@pytest.mark.parametrize(
    ("missing_fraction", "expected_type"), [(0, LowRankShrunk), (0.03, Shrunk)]
)
def test_refits_of_the_same_simulations_agree(monkeypatch, missing_fraction, expected_type):
    rng = np.random.default_rng(0)
    shared = (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 12))).reshape(40, 3, 4)
    data = shared + rng.standard_normal(shared.shape)
    data[rng.random(data.shape) < missing_fraction], data[7] = np.nan, 0
    context = tn.fit(data, mean="zero").record.build_training_context(rng)
    simulated, residuals = context.design.bootstrap_design.draw(3, rng), {}
    for min_size in 0, 1000:
        monkeypatch.setattr(structure, "MIN_LOW_RANK_SIZE", min_size)
        model, _ = structure.generalize_factors(
            context.compute_data(),
            context.design,
            range(3),
            lambda model: context.replace_model(model).residual,
        )
        design = restrict_to_observed_cells(context.replace_model(model), model).design
        if design.bootstrap_design.is_refitted:
            model = design.bootstrap_design.refit(simulated, model).model
        factor_type = type(model.covariance.factors[0].nonconstant_factor)
        residuals[factor_type] = design.build_residual(simulated, model).whitened
    assert_allclose(residuals[expected_type], residuals[Shrunk], atol=0.01)
