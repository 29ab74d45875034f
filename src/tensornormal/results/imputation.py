"""The distribution of the missing cells under a fit, whose parameters and model are uncertain."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np

from ..covariance.density import draw_noise
from ..errors import InputError
from ..inference.error_distribution import ErrorDistribution, compute_unit_quantile
from ..inference.held_out_errors import categorize_cells, compute_held_out_errors
from ..inference.prediction_error import MIN_DF, ParameterError
from ..linalg import Array, broadcast_batch_scalars
from ..means.base import Mean
from ..missing.evaluation import CONDITIONAL_MEAN_ONLY, MAX_DRAW_BATCH_CELLS, Evaluation
from ..missing.pattern import MissingPattern
from .conditional import ConditionalRecord
from .cross_fitting import CrossFittedEvaluation
from .fit import FitRecord


@dataclass(frozen=True, eq=False)
class ImputationRecord(ConditionalRecord):
    """Rescales the errors about the conditional mean.

    Attributes:
        target: The fitted mean, applied to the imputed observations.
        is_new: Whether those are outside the training data.
    """

    fit: FitRecord
    target: Mean
    is_new: bool

    @cached_property
    def conditioner(self) -> Evaluation:
        covariance = self.evaluation.covariance
        if self.is_new or covariance.optimized_part is covariance:
            return self.evaluation
        return CrossFittedEvaluation.from_evaluation(self.evaluation, self.fit.model)

    def compute_deviations(self) -> Array:
        return super().compute_deviations() * self._std_ratios

    def compute_half_widths(self, level: float) -> Array:
        half_widths = super().compute_half_widths(level)
        if not self._imputed_mask.any():
            return half_widths
        # `half_widths` has the family's shape, which the shape of the errors replaces.
        family_df = max(float(np.median(self.conditional_df)), MIN_DF)
        quantile = self._error_distribution.compute_quantile(
            level, min(family_df, self._parameter_error.df)
        )
        half_widths[self._imputed_mask] *= quantile / compute_unit_quantile(level, family_df)
        return half_widths * self._std_ratios

    def draw_residuals(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """The error of a cellwise mean is drawn once for all the observations that share it."""
        if not self._imputed_mask.any():
            yield from super().draw_residuals(count, rng)
            return
        center, design = self.conditioned.filled, self._parameter_error.design
        leverages = np.broadcast_to((design**2).sum(axis=1), len(center))
        ratios = self._std_ratios / broadcast_batch_scalars(np.sqrt(1 + leverages), center)
        batch_size = max(MAX_DRAW_BATCH_CELLS // center.size, 1)
        for draws in batched(super().draw_residuals(count, rng), batch_size, strict=False):
            errors = np.array(draws) - center
            if design.size:
                errors += self._draw_mean_errors(len(draws), rng)
            yield from center + ratios * errors

    def _draw_mean_errors(self, count: int, rng: np.random.Generator) -> Array:
        """Draw the error of the mean, less the part that the observed cells reveal."""
        covariance, design = self.evaluation.covariance, self._parameter_error.design
        mask = self.evaluation.missing_pattern.mask
        noise = draw_noise(count * design.shape[1], covariance, rng)
        errors = design @ noise.reshape(count, design.shape[1], -1)
        errors = np.broadcast_to(errors, (count, len(mask), mask[0].size))
        errors = errors.reshape(-1, *covariance.shape)
        pattern = MissingPattern(np.concat([mask] * count))
        errors = errors - pattern.condition(errors, covariance, CONDITIONAL_MEAN_ONLY).filled
        return errors.reshape(count, *mask.shape) * self.scale_ratios

    @cached_property
    def _imputed_mask(self) -> Array:
        return self.missing_mask & ~self.unidentified_mask

    @cached_property
    def _training_data(self) -> Array | None:
        """Placeholder values without `has_data`; None for chunked data that cannot be loaded."""
        with suppress(InputError):
            return self.fit.numpy_data.values
        return None

    @cached_property
    def _parameter_error(self) -> ParameterError:
        fit, data = self.fit, self._training_data
        observed_mask = np.broadcast_to(
            True if data is None else ~np.isnan(data), fit.data.values.shape
        )
        return ParameterError.from_model(
            fit.model, observed_mask, self.target, fit.unidentified.parameter_count
        )

    @cached_property
    def _error_distribution(self) -> ErrorDistribution:
        fit, mask, folds = self.fit, self._imputed_mask, []
        if fit.has_data and not fit.is_exact and self._training_data is not None:
            patterns = self.missing_mask[mask.reshape(len(mask), -1).any(axis=1)]
            folds = compute_held_out_errors(
                self._training_data, fit.model, patterns, fit.cluster_indices, self.is_new
            )
        deviations = np.sqrt(self.conditioned.variances)
        return ErrorDistribution.from_folds(
            folds, categorize_cells(mask, deviations, fit.model.covariance)
        )

    @cached_property
    def _std_ratios(self) -> Array:
        """Each cell's root mean square error over its standard deviation under the fitted model."""
        ratios, mask = np.ones(self.missing_mask.shape), self._imputed_mask
        if mask.any():
            ratios *= self._parameter_error.compute_std_ratios(self.missing_mask)
            ratios[mask] *= self._error_distribution.multipliers
        return ratios
