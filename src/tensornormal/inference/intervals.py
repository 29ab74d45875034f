"""Bias-corrected confidence intervals from resampled or simulated data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..components import IDENTITY_LINK, Parameter
from ..errors import IllPosedError
from ..estimation.incomplete_batch import can_batch_incomplete
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions
from ..linalg import Array, broadcast_batch_scalars
from ..means.base import KnownMean
from ..means.results import LinearModel, MeanModel
from .bootstrap import (
    BootstrapDesign,
    BootstrapSample,
    ResamplingDesign,
    get_batch_size,
    run_bootstrap,
)
from .censoring import uncensor_moments
from .error_distribution import compute_t_quantile
from .scale_corrections import compute_width_multipliers, estimate_residual_fraction
from .simulation import Simulation, get_default_simulation_count

# The largest default counts. Refits with missing cells are slower, as most are not batched.
MAX_SIMULATION_COUNT = 499
MAX_INCOMPLETE_SIMULATION_COUNT = 99
# For those refits. The tolerance is in nats, and is small beside their sampling error.
INCOMPLETE_REFIT_OPTIONS = OptimizerOptions(tol=0.05, max_iter=50)
# A smaller batch of such refits saves less than its tighter tolerance costs.
MIN_INCOMPLETE_BATCH_SIZE = 4
# With more failures, the refits that succeed are a biased sample.
MIN_SUCCESS_FRACTION = 0.8
# With fewer observations, resampling underestimates the spread, and the model is simulated.
MIN_OBSERVATION_COUNT = 30
# The limit for declared clusters is lower, because a simulation ignores their dependence.
MIN_CLUSTER_COUNT = 5


class ParameterInterval(NamedTuple):
    """The confidence intervals of one kind of parameter.

    Attributes:
        bounds: The estimates, lower bounds and upper bounds, stacked on axis 0.
        method: "bootstrap" for resampled data, or "simulation" for data drawn from the model. An
            array has one for each estimate.
    """

    parameter: Parameter
    bounds: Array
    method: str | Array


@dataclass(frozen=True)
class ParameterErrors:
    """A bootstrap statistic: the errors of the refits' parameters, on the scales of their links.

    `mean_model` is the labeled result of the mean of `model`. The coefficients of a linear mean
    are left out, as their intervals come from its standard errors.
    """

    model: Model
    mean_model: MeanModel | None

    @cached_property
    def parameters(self) -> list[Parameter]:
        return self._list_parameters(None)

    def __call__(self, sample: BootstrapSample) -> list[Array]:
        """Return for each parameter the sums of its errors and of their squares."""
        sums = []
        for true, refit in zip(self.parameters, self._list_parameters(sample.model), strict=True):
            errors = true.link.transform(refit.values) - true.link.transform(true.values)
            errors = sample.select_valid(errors, 1) / self._get_unit(true)
            sums.append(np.array([errors.sum(axis=0), (errors**2).sum(axis=0)]))
        return sums

    def summarize(
        self, sums: Sequence[list[Array]], count: int, observation_count: int
    ) -> list[tuple[Array, Array]]:
        """Return each parameter's bias and standard error, from `count` refits."""
        summaries = []
        for parameter, *terms in zip(self.parameters, *sums, strict=True):
            bias, mean_square = np.sum(terms, axis=0) / count
            deviation = np.sqrt((mean_square - bias**2).clip(0) * count / (count - 1))
            if parameter.is_censored:
                estimate = parameter.link.transform(parameter.values)
                center, deviation = uncensor_moments(estimate + bias, deviation)
                bias = center - estimate
            if not parameter.is_bias_corrected:
                bias, deviation = np.zeros_like(bias), np.sqrt(mean_square)
            factor = self._get_unit(parameter) * parameter.error_multiplier
            min_standard_error = parameter.min_standard_error / observation_count**0.5
            summaries.append(
                (
                    np.maximum(bias * factor, parameter.min_bias),
                    np.maximum(deviation * factor, min_standard_error),
                )
            )
        return summaries

    def _list_parameters(self, refit: Model | None) -> list[Parameter]:
        model = refit or self.model
        scale, *others = model.covariance.list_parameters()
        mean_parameters = (
            ()
            if isinstance(self.mean_model, LinearModel)
            else self.model.mean.list_parameters(self.mean_model, refit.mean if refit else None)
        )
        return [
            *([scale] if model.free_scale else []),
            *model.family.list_parameters(model.covariance.rank),
            *others,
            *mean_parameters,
        ]

    def _get_unit(self, parameter: Parameter) -> float:
        """Return a divisor that keeps the squares of a parameter in data units in range."""
        is_in_data_units = (
            parameter.is_error_proportional_to_scale and parameter.link is IDENTITY_LINK
        )
        return self.max_deviation if is_in_data_units and parameter.mode is None else 1.0

    @cached_property
    def max_deviation(self) -> float:
        return float(self.model.covariance.compute_deviations().max())


def choose_interval_simulation_count(model: Model, missing_mask: Array) -> int:
    is_slow = missing_mask.any() or model.excluded_observations
    max_count = MAX_INCOMPLETE_SIMULATION_COUNT if is_slow else MAX_SIMULATION_COUNT
    return min(get_default_simulation_count(model, len(missing_mask)), max_count)


def select_refit_options(model: Model, missing_mask: Array) -> OptimizerOptions | None:
    """Return `separate_options` for data sets that all have the cells of `missing_mask` missing."""
    is_small = get_batch_size(missing_mask.size) >= MIN_INCOMPLETE_BATCH_SIZE
    is_separate = missing_mask.any() and not (is_small and can_batch_incomplete(model))
    return INCOMPLETE_REFIT_OPTIONS if is_separate else None


def compute_intervals(
    errors: ParameterErrors, missing_mask: Array, level: float, simulation: Simulation
) -> list[ParameterInterval]:
    """Return intervals with coverage `level`, from data sets that are drawn from the model."""
    options = select_refit_options(errors.model, missing_mask)
    design = BootstrapDesign(errors.model, len(missing_mask), missing_mask, options)
    (sums,), success_count, failure_count = run_bootstrap(design, [errors], simulation)
    if success_count < MIN_SUCCESS_FRACTION * simulation.count:
        raise IllPosedError(
            f"{failure_count} of {simulation.count} simulated refits failed, so the fit is too "
            "unstable for intervals. Choose a simpler model."
        )
    summaries = errors.summarize(sums, success_count, len(missing_mask))
    # A fitted mean absorbs some noise, so the scale and the errors derived from it are too small.
    inflation = float(np.exp(-summaries[0][0][0] / 2)) if errors.model.free_scale else 1.0
    quantile, intervals = compute_quantile(level, success_count), []
    for parameter, (bias, deviation) in zip(errors.parameters, summaries, strict=True):
        multiplier = quantile * (inflation if parameter.is_error_proportional_to_scale else 1)
        bounds = compute_bounds(parameter, bias, deviation, multiplier)
        intervals.append(ParameterInterval(parameter, bounds, "simulation"))
    return intervals


def compute_resampled_intervals(
    errors: ParameterErrors,
    data: Array,
    weights: Array,
    clusters: Array | None,
    residual_fraction: float,
    level: float,
    simulation: Simulation,
) -> list[ParameterInterval] | None:
    """Return intervals from resampled clusters; None if they are too few, or the refits fail.

    Args:
        weights: The family's weight of each observation.
        residual_fraction: The fraction of the degrees of freedom that the fitted mean leaves.
    """
    indices = np.arange(len(data)) if clusters is None else clusters
    members = np.split(np.argsort(indices, kind="stable"), np.bincount(indices).cumsum()[:-1])
    if len(members) < (MIN_OBSERVATION_COUNT if clusters is None else MIN_CLUSTER_COUNT):
        return None
    model, mean = errors.model, errors.model.mean
    residuals = data - mean.get_values()
    weighted = residuals * broadcast_batch_scalars(np.sqrt(weights) / errors.max_deviation, data)
    if mean.is_shared and not mean.is_cellwise:
        residual_fraction = 1.0  # the refits estimate the mean, so their bias includes its effect
    else:
        data, model = residuals, replace(model, mean=KnownMean(np.zeros(model.covariance.shape)))
        errors = ParameterErrors(model, None)
        if clusters is not None:
            clustered_fraction = estimate_residual_fraction(mean, weighted, clusters)
            residual_fraction = min(residual_fraction, clustered_fraction)
    is_separate = np.isnan(data).any() or model.excluded_observations  # a batch excludes none
    options = INCOMPLETE_REFIT_OPTIONS if is_separate else None
    design = ResamplingDesign(model, len(data), False, options, data=data, members=members)
    (sums,), success_count, _ = run_bootstrap(design, [errors], simulation)
    if success_count < MIN_SUCCESS_FRACTION * simulation.count:
        return None
    inflation = min(residual_fraction, 1 - 1 / len(members)) ** -0.5
    quantile, intervals = compute_quantile(level, success_count, len(members) - 1), []
    summaries = errors.summarize(sums, success_count, len(data))
    for parameter, (bias, deviation) in zip(errors.parameters, summaries, strict=True):
        multipliers = quantile * inflation
        if parameter.name == "scale":
            bias += np.log(residual_fraction)
            widths = compute_width_multipliers(weighted, indices, level, simulation.rng)
            multipliers *= widths[:, None]
        bounds = compute_bounds(parameter, bias, deviation, multipliers)
        intervals.append(ParameterInterval(parameter, bounds, "bootstrap"))
    return intervals


def compute_quantile(level: float, refit_count: int, data_df: Array = np.inf) -> Array:
    """Return Student's quantile for a bias and a standard error from `refit_count` refits."""
    df = 1 / (1 / (refit_count - 1) + 1 / data_df)
    return compute_t_quantile(level, df) * (1 + 1 / refit_count) ** 0.5


def compute_bounds(
    parameter: Parameter, bias: Array, deviation: Array, multipliers: Array
) -> Array:
    """Return `ParameterInterval.bounds`. A column of two `multipliers` has one for each bound."""
    estimate = parameter.link.transform(parameter.values)
    bounds = estimate - bias + np.array([[-1], [1]]) * multipliers * deviation
    return np.array([*map(parameter.link.invert, (estimate, *bounds))])
