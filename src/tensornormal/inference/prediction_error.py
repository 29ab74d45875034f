"""The analytic approximation of what estimated parameters add to the error of an imputation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..estimation.model import Model
from ..linalg import Array, broadcast_along_axis, reduce_slices
from ..means.base import Mean

# The approximation diverges where a factor has a correlation for every two residual cells.
MAX_COVARIANCE_OPTIMISM = 0.75
# A t distribution with fewer degrees of freedom has no stable variance.
MIN_DF = 3.0
# A regression can extrapolate a cell's observed fraction below zero, so it is bounded below by
# this multiple of the average.
MIN_RELATIVE_OBSERVED_FRACTION = 0.25
# Extra random vectors keep the basis of a design well conditioned.
OVERSAMPLING_COUNT = 5


@dataclass(frozen=True)
class ParameterError:
    """The sampling error of a model's parameters, which depends only on where cells are observed.

    Attributes:
        leverages: The variance of the fitted mean over that of the noise. It broadcasts to the
            target observations.
        design: The target observations' rows in an orthonormal basis of the training design. It
            has no columns unless the mean is cellwise.
        scale_correction: The reciprocal of the bias of the maximum-likelihood scale.
        covariance_optimism: The fraction by which the fitted correlations reduce the conditional
            variance of a cell whose observation is otherwise complete.
        df: The degrees of freedom of a cell's estimated variance.
    """

    leverages: Array
    design: Array
    scale_correction: float
    covariance_optimism: float
    df: float

    @classmethod
    def from_model(
        cls, model: Model, observed_mask: Array, target: Mean, unidentified_count: int
    ) -> Self:
        """`model` was fitted to `observed_mask`; `target` is its mean for the imputed data."""
        mean, covariance = model.mean, model.covariance
        cell_count = np.count_nonzero(observed_mask) * covariance.rank / observed_mask[0].size
        mean_count = max(mean.count_parameters(covariance) - unidentified_count, 0)
        residual_count = max(cell_count - mean_count, 1)
        if mean.is_cellwise:
            design = _compute_orthonormal_design(mean, target, observed_mask.shape)
            fractions = _fit_observed_fractions(model, target, observed_mask)
            row_leverages = (design**2).sum(axis=1).reshape(-1, *[1] * len(covariance.shape))
            leverages = row_leverages / fractions
        else:
            design = np.zeros((1, 0))
            leverages = _approximate_leverages(mean_count, observed_mask)
        separable, variance_count = covariance.separable_part, 1
        correlation_counts = [covariance.parameter_count - separable.parameter_count]
        for factor in (separable.factors[mode] for mode in model.estimated_modes):
            factor_variance_count = (factor.rank - 1) * factor.has_variances
            variance_count += factor_variance_count
            correlation_counts.append(factor.parameter_count - factor_variance_count)
        optimisms = np.clip(
            2 * np.array(correlation_counts) / residual_count, 0, MAX_COVARIANCE_OPTIMISM
        )
        return cls(
            leverages,
            design,
            max(cell_count / residual_count, 1) if model.free_scale else 1.0,
            float(1 - np.prod(1 - optimisms)),
            max(residual_count / variance_count, MIN_DF) if model.free_scale else np.inf,
        )

    def compute_std_ratios(self, missing_mask: Array, rows: Array = slice(None)) -> Array:
        """Return the root mean square error over the conditional standard deviation.

        `missing_mask` belongs to the target observations `rows`. A regression on q cells, from v
        fibers, underestimates its residual variance by the factor 1 - q/v. The error of its
        coefficients divides the true variance by about the same factor.
        """
        leverages = self.leverages if len(self.leverages) == 1 else self.leverages[rows]
        mode_axes = tuple(range(1, missing_mask.ndim))
        observed_fractions = 1 - missing_mask.mean(axis=mode_axes, keepdims=True)
        shrinkage = 1 - self.covariance_optimism * observed_fractions
        t_variance = 1 / (1 - 2 / self.df)
        return np.sqrt(self.scale_correction * t_variance * (1 + leverages)) / shrinkage


def _compute_orthonormal_design(mean: Mean, target: Mean, shape: tuple[int, ...]) -> Array:
    """Under random parameters, each cell of a cellwise mean is a random vector in its design."""
    if mean.is_shared:
        return np.full((1, 1), shape[0] ** -0.5)
    rng, column_count = np.random.default_rng(0), mean.design_rank + OVERSAMPLING_COUNT
    training_blocks: list[Array] = []
    target_blocks: list[Array] = []
    for _ in range(0, column_count, int(np.prod(shape[1:]))):
        parameters = [rng.standard_normal(np.shape(array)) for array in mean.get_parameters()]
        for blocks, member in (training_blocks, mean), (target_blocks, target):
            values = member.with_parameters(parameters).get_values()
            blocks.append(values.reshape(len(values), -1)[:, :column_count])
    _, singular_values, directions = np.linalg.svd(np.hstack(training_blocks), full_matrices=False)
    rank = mean.design_rank
    return np.hstack(target_blocks) @ directions[:rank].T / singular_values[:rank]


def _fit_observed_fractions(model: Model, target: Mean, observed_mask: Array) -> Array:
    """Return the observed fraction of the data behind each cell's mean, such as its group's."""
    if observed_mask.all():
        return 1.0
    fitted = model.mean.shift_to_zero().refit(observed_mask.astype(float), model.covariance, 0)
    fractions = target.with_parameters(fitted.get_parameters()).get_values()
    averages = observed_mask.sum(axis=0).clip(1) / len(observed_mask)
    return fractions.clip(MIN_RELATIVE_OBSERVED_FRACTION * averages, 1)


def _approximate_leverages(parameter_count: int, observed_mask: Array) -> Array:
    """Give each slice an equal number of the mean's parameters, as a CP or additive mean does."""
    leverages = np.zeros((1, *observed_mask.shape[1:]))
    slice_parameter_count = parameter_count / sum(leverages.shape[1:])
    for mode, counts in enumerate(reduce_slices(np.add, observed_mask.sum(axis=0))):
        terms = slice_parameter_count / (counts - slice_parameter_count).clip(1)
        leverages += broadcast_along_axis(terms, mode + 1 - leverages.ndim, leverages)
    return leverages
