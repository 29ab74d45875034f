"""Adjust simulated data sets until their observed cells have the same fit as the real data.

A refit would need a new factorization for each observation, sweep and simulation. Instead, the
parameters stay fixed, and the inverse of each EM update is applied to the data. At the fixed point
the observed cells have a zero score, as the real data has at its estimate.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from ..covariance.base import Covariance
from ..estimation.model import Model
from ..estimation.sources.complete import pool_statistics
from ..linalg import TINY, Array, add_lists, broadcast_batch_scalars, sum_squares
from ..means.base import Mean
from .conditioner import Conditioner

# The score's remaining χ² may be this fraction of its initial value, the parameter count. It is
# also limited to this multiple of the root of the cell count, which is how far it biases the
# z-score of a statistic that averages over the cells.
REMAINING_FRACTION, MAX_SCORE_BIAS = 0.05, 0.05
# The error of a fit is largest where the score is least sensitive to it, so held-out data needs
# this multiple of that tolerance.
HELD_OUT_TOLERANCE_RATIO = 0.1
# A data set that is not matched after this many iterations is used as it is.
MAX_ITERATION_COUNT = 12
# The limits of a step, in multiples of the EM update. Larger steps can diverge.
MIN_STEP_SIZE, MAX_INITIAL_STEP_SIZE, MAX_STEP_SIZE = 0.25, 2.0, 4.0
# The score of a linear mean is linear, so its step sizes converge without a tight limit.
MAX_LINEAR_STEP_SIZE = 20.0
# The tolerance of a mean that is refitted iteratively, in nats for each data set.
MEAN_TOLERANCE = 0.005


@dataclass
class _StepControl:
    """The Barzilai-Borwein step size of one group of parameters, and its convergence test.

    Attributes:
        distance: The average χ² of the score before the current step.
        rate: The factor by which the previous step reduced `distance`.
    """

    size: float
    max_size: float
    tolerance: float
    distance: float = 0.0
    rate: float = 1.0
    previous: tuple[Array, float] | None = None

    def record_update(self, update: Array, dual: Array, weight: float) -> None:
        """`weight` times the inner product of `update` and `dual` is the update's χ²."""
        squared_norm = float(np.vdot(update, dual))
        if self.previous:
            previous_update, previous_norm = self.previous
            decrease = 1 - float(np.vdot(previous_update, dual)) / (previous_norm + TINY)
            self.size = min(max(self.size / max(decrease, TINY), MIN_STEP_SIZE), self.max_size)
            self.rate = min(squared_norm / (previous_norm + TINY), 1)
        self.previous, self.distance = (update, squared_norm), weight * squared_norm * self.size


class FitMatcher:
    """Adjusts a batch of residuals so that `model` is the fit of each one's observed cells.

    Attributes:
        model: After `match_fit`, it has the family that each data set estimates.
        held_out: Optional residuals of other observations about `held_out_mean`. They get the
            same adjustments, and so acquire the estimation error of the fit.
    """

    def __init__(
        self,
        model: Model,
        conditioner: Conditioner,
        held_out: Array = None,
        held_out_mean: Mean | None = None,
    ) -> None:
        self.model, self.conditioner = model, conditioner
        self.held_out, self.held_out_mean = held_out, held_out_mean
        covariance, observed_count = model.covariance, int(conditioner.dimensions.sum())
        fraction = observed_count / (len(conditioner.dimensions) * covariance.rank)
        multiplier = 1.0 if held_out is None else HELD_OUT_TOLERANCE_RATIO
        # An EM update understates the score of a parameter whose cells are seldom observed.
        cell_fractions = conditioner.observed_mask.mean(axis=0)
        multiplier *= min(2 * cell_fractions[cell_fractions > 0].min() / fraction, 1)
        # The observed cells have about these fractions of the information of complete data.
        self._mean_control, self._covariance_control = (
            _StepControl(
                min(1 / information_fraction, MAX_INITIAL_STEP_SIZE),
                max_size,
                multiplier * min(REMAINING_FRACTION * count, MAX_SCORE_BIAS * sqrt(observed_count)),
            )
            for information_fraction, max_size, count in (
                (
                    fraction,
                    MAX_LINEAR_STEP_SIZE if model.mean.is_linear else MAX_STEP_SIZE,
                    model.mean.count_parameters(covariance),
                ),
                (fraction**2, MAX_STEP_SIZE, covariance.parameter_count),
            )
        )

    @np.errstate(all="ignore")  # an update that fails is not applied
    def match_fit(self, residuals: Array) -> Array:
        """Return the adjusted `residuals`, with the conditional mean in their missing cells."""
        covariance = self.model.covariance
        for iteration in range(MAX_ITERATION_COUNT + 1):
            products = covariance.solve(residuals)
            filled, weights = self.conditioner.fill_missing_cells(residuals, products), None
            if self.model.family.is_heavy_tailed:
                weights, ratios = self._fit_family(filled)
                residuals, products, filled = self._rescale(ratios, residuals, products, filled)
            if iteration == MAX_ITERATION_COUNT or (iteration and self._has_converged()):
                break
            centered, adjusted, held_out = filled, residuals, self.held_out
            if self.model.mean.get_parameters():
                update = self._update_mean(filled, weights)
                centered, adjusted = filled - update, residuals - self._mean_control.size * update
            if covariance.blocks:
                if weights is not None:
                    centered = centered * broadcast_batch_scalars(np.sqrt(weights), centered)
                update, ratios = self._update_covariance(centered, residuals, products, held_out)
                (adjusted,) = self._rescale(ratios, adjusted + update)
            if not iteration and self.held_out is None and self._has_converged():
                break  # the real data has its own fit already
            residuals = adjusted
        if self.held_out is not None and not self.model.family.is_heavy_tailed:
            (filled,) = self._rescale(self._fit_family(filled)[1], filled)
        return filled

    def _has_converged(self) -> bool:
        controls = self._mean_control, self._covariance_control
        return all(control.distance * control.rate <= control.tolerance for control in controls)

    def _rescale(self, ratios: Array, *batches: Array) -> list[Array]:
        """Divide the variance of `batches` and of `held_out` by `ratios`."""
        multipliers = broadcast_batch_scalars(ratios**-0.5, batches[0])
        if self.held_out is not None:
            self.held_out = self.held_out * multipliers
        return [batch * multipliers for batch in batches]

    def _fit_family(self, filled: Array) -> tuple[Array, Array]:
        """Update the family. Return the observations' weights and the scale's multipliers."""
        model, dimensions = self.model, self.conditioner.dimensions
        norms = sum_squares(model.covariance.whiten(filled), 2)
        family, ratios, _ = model.family.update_parameters(norms, dimensions, model.free_scale)
        self.model = replace(model, family=family)
        return family.compute_weights(norms / np.expand_dims(ratios, -1), dimensions), ratios

    def _update_mean(self, filled: Array, weights: Array | None) -> Array:
        """Return the change of the mean in an EM step."""
        mean, covariance = self.model.mean, self.model.covariance
        values, tol = mean.get_values(), MEAN_TOLERANCE / filled[0].size
        data = filled + values if values.any() else filled
        refit = (
            mean.refit(data, covariance, tol)
            if weights is None
            else mean.fit_weighted(data, weights, covariance, tol)
        )
        update = _subtract_means(refit, mean, filled)
        weight = filled[0].size / update.size
        self._mean_control.record_update(update, covariance.solve(update), weight)
        if self.held_out_mean is not None:
            refit = self.held_out_mean.with_parameters(refit.get_parameters())
            held_out_update = _subtract_means(refit, self.held_out_mean, self.held_out)
            self.held_out = self.held_out - self._mean_control.size * held_out_update
        return update

    def _update_covariance(
        self, filled: Array, residuals: Array, products: Array, held_out: Array
    ) -> tuple[Array, Array]:
        """Return the change of `residuals` for an EM step, and the multipliers of the scale.

        To first order, adding (Σ Σ₁⁻¹ - I) r / 2 to r multiplies its covariance by Σ Σ₁⁻¹.
        `residuals` and `held_out` are the values before this iteration's update of the mean.
        """
        covariance, control = self.model.covariance, self._covariance_control
        updated, ratios, is_valid = _estimate_covariance(filled, self.model, self.conditioner)

        def compute_dual(batch: Array, batch_products: Array) -> Array:
            dual = updated.solve(batch) - batch_products
            dual[~is_valid] = 0
            return dual

        dual = compute_dual(residuals, products)
        update = covariance.apply(dual)
        control.record_update(update, dual, 0.5 / len(filled))
        if self.held_out is not None:
            dual = compute_dual(held_out, covariance.solve(held_out))
            self.held_out = self.held_out + control.size / 2 * covariance.apply(dual)
        return control.size / 2 * update, ratios


def _subtract_means(refit: Mean, mean: Mean, batch: Array) -> Array:
    """Return the difference of the means' values, shaped to broadcast against `batch`."""
    difference = (refit.get_values() - mean.get_values()).astype(batch.dtype)
    return difference[:, None] if difference.ndim < batch.ndim else difference


def _estimate_covariance(
    filled: Array, model: Model, conditioner: Conditioner
) -> tuple[Covariance, Array, Array]:
    """Make an EM step, after dividing each data set's variance by its best multiplier of the scale.

    Return the covariances, those multipliers, and a mask of the steps that succeeded.
    """
    covariance, blocks = model.covariance, model.covariance.blocks
    prepared = covariance.prepare_residuals(filled * float(covariance.scale) ** -0.5)
    sums = covariance.sum_statistics(prepared, blocks, batch=1)
    ratios = np.ones(len(filled))
    if model.free_scale and not model.family.is_heavy_tailed:
        observed_count = float(conditioner.dimensions.sum())
        ratios = pool_statistics(model, [sums], blocks, observed_count).mean_square
        sums = [total / broadcast_batch_scalars(ratios, total) for total in sums]
    totals = add_lists(sums, conditioner.missing_statistics)
    cell_count = float(filled.shape[1] * covariance.rank)
    statistics = pool_statistics(model, [totals], blocks, cell_count)
    update = covariance.update_parameters(statistics.by_block, model.free_scale)
    return update.covariance, ratios, np.broadcast_to(update.is_valid, len(filled))
