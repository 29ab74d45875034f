"""Compute the statistics of the checks on the observed cells only.

Each missing cell holds its conditional mean, so that a linear or quadratic statistic of the
residual is the score of the observed cells' likelihood. The simulations have the same pattern.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ..covariance.base import Covariance
from ..estimation.model import Model
from ..estimation.sources.complete import compute_batch_residual
from ..inference.bootstrap import BootstrapDesign, BootstrapSample, draw_data_sets
from ..linalg import Array, sum_squares
from .conditioner import Conditioner, GramMoments, can_condition
from .context import DiagnosticContext
from .design import CheckDesign
from .matching import FitMatcher
from .residual import Residual

# With a smaller fraction of missing cells, a conditional draw loses under 2% of the information
# about a fault, and its simulations are faster.
MIN_MISSING_FRACTION = 0.01
# Successive observations may share no observed cell, and their overlap is a divisor.
MIN_NEIGHBOR_OVERLAP = 0.01
# Any seed will do, unless it also generated the data, so this one is unlike a usual choice.
FILL_SEED = 0x5EED_F111_CE11


class ObservedResidual(Residual):
    """A batch of residuals that `conditioner` has filled with their conditional means."""

    min_observed_fraction = 0.0

    def __init__(self, filled: Array, model: Model, conditioner: Conditioner) -> None:
        self.conditioner = conditioner
        super().__init__(filled, model, estimate_scale=True)

    @property
    def dimensions(self) -> Array:
        return self.conditioner.dimensions

    @cached_property
    def whitened_variances(self) -> Array:
        return self.conditioner.whitened_variances.astype(self.raw.dtype)

    @property
    def comparable_norms(self) -> Array:
        """Q at the same quantile of χ², by the Wilson-Hilferty approximation."""
        rank, dimensions = self.covariance.rank, self.dimensions
        counts = dimensions.clip(1)
        deviations = np.cbrt(self.norms / self.weights / counts) - 1 + 2 / (9 * counts)
        return rank * (1 - 2 / (9 * rank) + deviations * np.sqrt(dimensions / rank)) ** 3

    @cached_property
    def precision_diagonal(self) -> Array:
        return self.conditioner.precision_diagonal.astype(self.raw.dtype)

    @cached_property
    def precision_product(self) -> Array:
        return super().precision_product * self.conditioner.observed_mask

    def count_slice_cells(self, mode: int) -> Array:
        axes = tuple(axis + 1 for axis in range(self.order) if axis != mode)
        return self.whitened_variances.sum(axis=axes).clip(1)

    def average_variances(self, axis: int | None, power: int = 1) -> Array:
        return (self.whitened_variances**power).mean(axis=axis)

    def estimate_fourth_moments(self) -> Array:
        """A cell of variance h keeps h⁴ of the fourth cumulant, which He₄ estimates."""
        variances = self.whitened_variances
        squared_variances = variances * variances
        weighted_squares = self.squares.reshape(self.data_set_count, -1) @ variances.ravel()
        cumulants = (
            sum_squares(self.squares, 1)
            - 6 * weighted_squares
            + 3 * squared_variances.sum(dtype=np.float64)
        )
        return 3 + cumulants / sum_squares(squared_variances)

    def measure_neighbor_overlap(self) -> tuple[float, float]:
        variances, count = self.conditioner.whitened_variances, self.observation_count
        pair_counts, counts = (variances[1:] * variances[:-1]).sum(axis=0), variances.sum(axis=0)
        overlap = pair_counts.sum() / counts.sum() * count / (count - 1)
        # The mean of k values gives each pair a covariance of -1 / k, and leaves k - 1 of variance.
        bias = (pair_counts / counts.clip(1)).sum() / max((counts - 1).clip(0).sum(), 1)
        return max(float(overlap), MIN_NEIGHBOR_OVERLAP), float(bias * count)

    def get_gram_moments(self, modes: tuple[int, ...]) -> GramMoments | None:
        return self.conditioner.gram_moments.get(modes)

    def compute_precision_column(self, observation: int, cell: Sequence[int]) -> Array:
        covariance = self.conditioner.covariance
        deviations, unit = covariance.compute_deviations(), np.zeros(covariance.shape)
        unit[*cell] = deviations[*cell]
        product = covariance.solve(self.conditioner.fill_observation(observation, unit))
        return product * deviations * self.conditioner.observed_mask[observation]


@dataclass(frozen=True, kw_only=True)
class ObservedCellDesign(CheckDesign):
    """A design whose simulations hide the cells that are missing in the checked data."""

    conditioner: Conditioner

    @property
    def bootstrap_design(self) -> BootstrapDesign:
        """For training data, `build_residual` replaces the refit."""
        design = super().bootstrap_design
        return replace(
            design,
            is_refitted=design.is_refitted and not self.is_in_sample,
            needs_float64=self.conditioner.needs_float64,
            needs_numpy=True,
        )

    def build_residual(self, raw: Array, model: Model) -> Residual:
        conditioner, covariance = self.conditioner, self.model.covariance
        if conditioner.needs_float64:
            raw = raw.astype(np.float64, copy=False)
        if self.is_in_sample and not self.is_known:
            matcher = FitMatcher(model, conditioner)
            filled = matcher.match_fit(raw)
            return ObservedResidual(filled, matcher.model, conditioner)
        if model.covariance is not covariance:
            # Keep the error of the refit, but relative to the covariance that is factorized.
            raw = covariance.colorize(model.covariance.whiten(raw))
        filled = conditioner.fill_missing_cells(raw)
        return ObservedResidual(filled, replace(model, covariance=covariance), conditioner)


@dataclass(frozen=True, kw_only=True)
class IncompleteTrainingDesign(CheckDesign):
    """A design for held-out data, whose simulations hide the missing cells of the training data.

    Attributes:
        conditioner: That of the training data.
        scoring: The design that builds the residuals of the held-out data.
    """

    conditioner: Conditioner
    scoring: CheckDesign

    @property
    def bootstrap_design(self) -> BootstrapDesign:
        design, needs_float64 = super().bootstrap_design, self.conditioner.needs_float64
        return replace(design, is_refitted=False, needs_float64=needs_float64, needs_numpy=True)

    def build_statistic(
        self, compute_statistics: Callable[[Residual], Sequence[Array]]
    ) -> Callable[[BootstrapSample], list[Array]]:
        model = self.bootstrap_design.model
        mean = (self.held_out_mean or self.model.mean).shift_to_zero()

        def compute_sample_statistics(sample: BootstrapSample) -> list[Array]:
            data = draw_data_sets(model, mean, len(sample.data), self.observation_count, sample.rng)
            held_out = compute_batch_residual(data, mean).astype(sample.data.dtype, copy=False)
            matcher = FitMatcher(model, self.conditioner, held_out, mean)
            matcher.match_fit(compute_batch_residual(sample.data, model.mean))
            return [
                *compute_statistics(self.scoring.build_residual(matcher.held_out, matcher.model))
            ]

        return compute_sample_statistics


def create_fill_generator() -> np.random.Generator:
    """Return the generator of the conditional draws, so that no statistic depends on `rng`."""
    return np.random.default_rng(FILL_SEED)


def restrict_to_observed_cells(
    context: DiagnosticContext, model: Model, training_mask: Array | None = None
) -> DiagnosticContext:
    """Return the context of the observed cells under `model`, which was fitted like its own.

    Missing cells keep their conditional draw if there are few, if there are too many to condition
    on in every simulation, or if `FitMatcher` cannot repeat the fit. For held-out data,
    `training_mask` marks the missing cells of the fit.
    """
    design, mean, covariance = context.design, model.mean, model.covariance
    is_fitted_by_em = covariance.optimized_part is covariance and not model.is_two_stage
    can_match = is_fitted_by_em and (mean.can_batch or design.is_mean_fixed)
    if design.is_in_sample and not can_match:
        return context
    varying_mask, training_conditioner = covariance.compute_deviations() > 0, None
    if design.is_filled and not (design.is_in_sample or design.is_known):
        # Complete training sets would understate the error of the fit, which these statistics see.
        if training_mask is None:
            return context
        if _has_many_missing_cells(training_mask := training_mask & varying_mask, covariance):
            if not (can_match and can_condition(training_mask, covariance)):
                return context
            training_conditioner = Conditioner(training_mask, covariance)

    settings = {field.name: getattr(design, field.name) for field in fields(CheckDesign)}
    settings["model"], mask = model, ~context.labels.observed_mask & varying_mask
    if _has_many_missing_cells(mask, covariance) and can_condition(mask, covariance):
        conditioner = Conditioner(mask, covariance)
        design = ObservedCellDesign(**settings, conditioner=conditioner)
        raw = context.compute_data() - (design.held_out_mean or mean).get_values()
        residual = design.build_residual(np.where(conditioner.observed_mask, raw, 0)[None], model)
        context = replace(context, residual=residual)
    if training_conditioner:
        settings["training_count"] = len(training_conditioner.dimensions)
        design = IncompleteTrainingDesign(
            **settings, conditioner=training_conditioner, scoring=design
        )
    return replace(context, design=design)


def _has_many_missing_cells(missing_mask: Array, covariance: Covariance) -> bool:
    return bool(missing_mask.sum() >= MIN_MISSING_FRACTION * len(missing_mask) * covariance.rank)
