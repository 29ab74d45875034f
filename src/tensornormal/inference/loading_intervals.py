"""Intervals for the loadings of one tensor whose slices along one mode are independent samples.

A weighted bootstrap multiplies each sample by the root of a random weight. That keeps the missing
cells and any covariance within a sample. Unlike random signs on the residuals, it also keeps the
lack of fit that the samples share, which holds loadings at their bounds and adds curvature to the
likelihood. It gives no error for a sample's own scores.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..covariance.factors.known_diagonal import build_known_diagonal
from ..estimation.model import Model
from ..estimation.optimizer import OptimizationResult
from ..linalg import Array
from ..means.results import CellDesign, Leverages
from ..naming import AxisNames
from .bootstrap import BootstrapDesign, run_bootstrap
from .intervals import (
    MIN_CLUSTER_COUNT,
    MIN_SUCCESS_FRACTION,
    ParameterErrors,
    ParameterInterval,
    compute_bounds,
    compute_quantile,
    select_refit_options,
)
from .sandwich import compute_sandwich
from .simulation import Simulation

# A weight is 1 plus or minus this, and the errors of the refits are divided by it. Unbounded
# weights would now and then let one outlying sample take over a component, and set every width.
WEIGHT_DEVIATION = 0.5
# The deviation grows with a sample's leverage, up to this one, so that every weight is positive.
MAX_LEVERAGE = 0.7
# With fewer degrees of freedom, a component rests on so few samples that it fits most of their
# noise. The simulated interval is then a lower bound on the width.
MIN_COMPONENT_DF = 2.0


@dataclass(frozen=True, kw_only=True)
class WeightedDesign(BootstrapDesign):
    """Gives `data`'s slices along `axis` weights of 1 plus or minus `weight_deviations`."""

    data: Array
    axis: int
    weight_deviations: Array

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        deviations, shape = self.weight_deviations, [size, *[1] * self.data.ndim]
        shape[self.axis] = len(deviations)
        weights = 1 + rng.choice((-1.0, 1.0), (size, len(deviations))) * deviations
        return self.data * np.sqrt(weights).reshape(shape)

    def refit(self, data: Array, start: Model) -> OptimizationResult:
        """Start from scores that are scaled like the samples, to stay at the same local optimum."""
        magnitudes = self._measure_samples(self.data[None])
        roots = self._measure_samples(data) / np.where(magnitudes > 0, magnitudes, 1)
        batch_shape = () if self.separate_options else (len(data),)
        factors = [
            np.broadcast_to(rows, batch_shape + rows.shape) for rows in start.mean.get_parameters()
        ]
        factors[self.axis] = factors[self.axis] * roots.reshape(*batch_shape, 1, -1)
        return super().refit(data, replace(start, mean=start.mean.with_parameters(factors)))

    def _measure_samples(self, data: Array) -> Array:
        """Return the sum of the absolute values of each sample in each data set."""
        axes = tuple(axis for axis in range(1 - data.ndim, 0) if axis != self.axis)
        return np.nansum(abs(data), axes)


def resample_loading_intervals(
    intervals: list[ParameterInterval],
    errors: ParameterErrors,
    data: Array,
    sample_mode: int,
    level: float,
    simulation: Simulation,
) -> list[ParameterInterval]:
    """Return `intervals`, with bootstrap intervals for the loadings of the other modes.

    Those of `intervals` remain if the samples are too few or correlated, or if the refits fail.
    """
    # The loadings do not depend on a covariance that is fitted after them.
    model, axis = errors.model.first_stage, sample_mode + 1 - data.ndim
    if sample_mode not in model.covariance.independent_modes:
        return intervals
    model = _fix_sample_variances(model, sample_mode)
    errors = replace(errors, model=model)
    loadings = {each.mode: each for each in errors.parameters if each.name == "loading"}
    scores = np.nan_to_num(loadings[sample_mode].values).reshape(-1, data.shape[axis]).T
    if len(scores) - scores.shape[1] < MIN_CLUSTER_COUNT:
        return intervals
    deviations = np.moveaxis(model.covariance.compute_deviations(), axis, 0)
    deviations = deviations.reshape(len(scores), -1).max(axis=1) / deviations.max()
    leverages, df = _analyze_scores(scores / np.where(deviations > 0, deviations, np.inf)[:, None])
    # To first order, this gives the HC2 sandwich.
    weight_deviations = WEIGHT_DEVIATION * (1 - leverages.clip(max=MAX_LEVERAGE)) ** -0.5
    options = select_refit_options(model, np.isnan(data))
    design = WeightedDesign(
        model, 1, False, options, data=data, axis=axis, weight_deviations=weight_deviations
    )
    (sums,), success_count, _ = run_bootstrap(design, [errors], simulation)
    if success_count < MIN_SUCCESS_FRACTION * simulation.count:
        return intervals
    pairs = zip(errors.parameters, errors.summarize(sums, success_count, 1), strict=True)
    summaries = {each.mode: summary for each, summary in pairs if each.name == "loading"}

    def replace_bounds(interval: ParameterInterval) -> ParameterInterval:
        parameter = interval.parameter
        if parameter.name != "loading" or parameter.mode == sample_mode:
            return interval
        loading_df = df[list(parameter.columns)]
        bias, deviation = summaries[parameter.mode]
        quantiles = compute_quantile(level, success_count, loading_df)
        bounds = compute_bounds(parameter, bias, deviation / WEIGHT_DEVIATION, quantiles)
        is_wider = bounds[2] - bounds[1] > interval.bounds[2] - interval.bounds[1]
        is_resampled = (loading_df >= MIN_COMPONENT_DF) | is_wider
        return ParameterInterval(
            parameter,
            np.where(is_resampled, bounds, interval.bounds),
            np.where(is_resampled, "bootstrap", interval.method),
        )

    return [*map(replace_bounds, intervals)]


def _fix_sample_variances(model: Model, mode: int) -> Model:
    """Make the variances of `mode` known, since estimating them again would undo the weights."""
    if mode not in model.estimated_modes:
        return model
    covariance = model.covariance.approximate_separably()
    factor = build_known_diagonal(covariance.factors[mode].compute_variances(), mode, AxisNames())
    return replace(model, covariance=covariance.with_factor(mode, factor))


def _analyze_scores(scores: Array) -> tuple[Array, Array]:
    """Return the samples' leverages and the components' df, in a regression on `scores`."""
    count, rank = scores.shape
    design = CellDesign(slice(None), scores, np.eye(rank))
    sandwich = compute_sandwich(design, np.zeros((count, 1)), np.zeros(1), np.ones(count), None)
    return Leverages.from_columns(scores).values, np.fmax(sandwich.df[:, 0], 1)
