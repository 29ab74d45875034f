"""Passes over data with missing cells: the expectation step of EM, or masked least squares."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from ...covariance.base import Covariance
from ...covariance.density import compute_squared_norms
from ...families.normal import NORMAL
from ...linalg import (
    Array,
    add_lists,
    broadcast_batch_scalars,
    reduce_blocks,
    sum_squares,
    zero_outside,
)
from ...means.base import Mean
from ...missing.results import ConditioningOutputs, ConditioningResult
from ..incomplete_data import IncompleteData
from ..model import DegenerateError, Model, Statistics
from ..schedules import MIN_SCALE
from .complete import (
    MEAN_TOLERANCE_FRACTION,
    compute_residual,
    measure_mean_update,
    pool_statistics,
)
from .weighted import update_family


def can_fit_observed_cells(model: Model) -> bool:
    """Return whether the mean can be fitted to the observed cells directly, which beats EM."""
    is_independent = model.covariance.is_uncorrelated and not model.covariance.is_singular
    return model.mean.can_refit_observed and is_independent and not model.family.is_heavy_tailed


def _fit_observed_cells(model: Model, data: IncompleteData, tol: float) -> Model:
    mean_tol = MEAN_TOLERANCE_FRACTION * tol
    mean = model.mean.refit_observed(
        data.zero_filled, data.cell_observed_fractions, model.covariance, mean_tol
    )
    return replace(model, mean=mean)


class ObservedCells:
    """Masked least squares. Under white noise, the missing cells need no expectation."""

    def __init__(self, data: IncompleteData, tol: float) -> None:
        self.data, self.tol = data, tol

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        model = _fit_observed_cells(model, self.data, self.tol)
        data, scale = self.data, model.covariance.scale
        if len(data.values) == 1 and model.mean.misfit is not None:
            total = model.mean.misfit / scale * data.values.size
        else:
            total = sum_squares(
                (data.zero_filled - model.mean.get_values()) * data.observed_mask / sqrt(scale)
            )
        return Statistics(model, np.nan, model.mean, 0.0, total / data.observed_count, {})


class ExpectationStep:
    """Log-likelihoods are per observed cell, and NaN on the iterative route."""

    def __init__(self, data: IncompleteData, tol: float) -> None:
        self.data, self.pattern, self.tol = data, data.pattern, tol
        # Empty observations would only slow the updates, so their weight is zero.
        self.sample_weights = data.observed_slice_masks[0].astype(float)
        self._cached: tuple[Mean, Array] | None = None

    def condition(self, model: Model, outputs: ConditioningOutputs) -> ConditioningResult:
        """Return the residual given its observed cells."""
        covariance = model.covariance
        try:
            return self.pattern.condition_zero_filled(
                self._get_residual(model.mean), covariance, outputs
            )
        except np.linalg.LinAlgError:
            inflations = [factor.variance_inflation for factor in covariance.separable_part.factors]
            raise DegenerateError(covariance, int(np.argmax(inflations))) from None

    def _get_residual(self, mean: Mean) -> Array:
        """Return the zero-filled residual, which is cached for a mean that no pass changes."""
        if self._cached is not None and self._cached[0] is mean:
            return self._cached[1]
        residual = zero_outside(self.data.observed_mask, compute_residual(self.data.values, mean))
        if not mean.get_parameters():
            residual.flags.writeable = False
            self._cached = mean, residual
        return residual

    def compute_statistics(self, model: Model, blocks: Sequence[int]) -> Statistics:
        is_mean_fitted = can_fit_observed_cells(model)
        if is_mean_fitted:
            model = _fit_observed_cells(model, self.data, self.tol)
        sample_weights, family, covariance = self.sample_weights, model.family, model.covariance
        outputs = ConditioningOutputs(
            self.pattern.is_exact(covariance),
            bool(blocks),
            sample_weights=sample_weights,
            tolerance=self.tol,
        )
        result = self.condition(model, outputs)
        mean, dimensions, residual, sums = model.mean, result.dimensions, result.filled, None
        updates_mean = not is_mean_fitted and bool(mean.get_parameters())
        if updates_mean or family.is_heavy_tailed:
            norms = compute_squared_norms(residual, np.zeros(()), covariance)
        else:  # only the total of the norms matters, and the statistics contain it
            sums = _sum_statistics(residual, sample_weights, covariance, blocks)
            norms = (
                dimensions * pool_statistics(model, [sums], blocks, dimensions.sum()).mean_square
            )
        ratio = 1.0
        if not family.is_heavy_tailed:
            # The best scale needs no EM, since the conditional mean does not depend on it.
            ratio = NORMAL.update_parameters(norms, dimensions, model.free_scale).scale_ratio
            model = model.with_scale(max(covariance.scale * ratio, MIN_SCALE))
        norms, log_dets = norms / ratio, result.log_dets + dimensions * np.log(ratio)

        weights = family.compute_weights(norms, dimensions) * sample_weights
        mean_gain = mean.remaining_improvement / model.covariance.scale / 2
        if updates_mean:
            mean = self._update_mean(model, residual + mean.get_values(), weights)
            change, mean_gain = measure_mean_update(model.mean, mean, model.covariance)
            residual = residual - change
        if sums is None:
            sums = _sum_statistics(residual, weights, covariance, blocks)
        log_densities = family.compute_log_densities(norms, dimensions, log_dets)
        cell_count = sample_weights.sum() * covariance.rank
        if result.scatter is None:
            missing_sums = [cell_count - dimensions.sum()]
        else:
            missing_sums = result.scatter.sum_statistics(blocks)
        sums = [total / ratio for total in sums]
        statistics = pool_statistics(model, [sums, missing_sums], blocks, cell_count)._replace(
            log_likelihood=float(log_densities @ sample_weights / dimensions.sum()),
            mean=mean,
            mean_gain=mean_gain,
        )
        return update_family(statistics, norms, dimensions, sample_weights)

    def _update_mean(self, model: Model, imputed: Array, weights: Array) -> Mean:
        tol = MEAN_TOLERANCE_FRACTION * self.tol
        if not model.family.is_heavy_tailed:
            return model.mean.refit(imputed, model.covariance, tol)
        # An empty observation equals its mean, so any weight keeps the fixed point and its group.
        weights = np.where(self.data.observed_slice_masks[0], weights, 1)
        return model.mean.fit_weighted(imputed, weights, model.covariance, tol)


def _sum_statistics(
    residual: Array, weights: Array, covariance: Covariance, blocks: Sequence[int]
) -> list[Array]:
    roots = np.sqrt(weights / covariance.scale)

    def sum_block(block: Array, rows: slice) -> list[Array]:
        # No name holds the weighted block, so that each product frees the previous array.
        prepared = covariance.prepare_residuals(block * broadcast_batch_scalars(roots[rows], block))
        return covariance.sum_statistics(prepared, blocks)

    return reduce_blocks(sum_block, add_lists, residual, covariance.min_block_cell_count)
