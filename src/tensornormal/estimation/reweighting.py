"""Re-estimate the factors of a heavy-tailed model without its gross outliers.

The t family bounds an observation's influence on the factors, but that influence does not decay
with its distance. A fixed fraction of outliers therefore leaves a bias at any sample size.
"""

from dataclasses import replace

import numpy as np

from ..linalg import Array
from ..means.base import KnownMean
from ..missing.results import ConditioningOutputs
from .model import Model
from .optimizer import OptimizationResult, OptimizerOptions, Status
from .problem import Problem, create_problem
from .sources.complete import compute_residual
from .two_stage import repeat_stages

# Bounds the probability that data from a normal or a t model has a significant gap.
GAP_TEST_LEVEL = 1e-3
# The outliers' median Q per cell must be this multiple of the others': twice their distance.
# In many dimensions Q is so concentrated that a harmless difference in scale also leaves a gap.
MIN_NORM_RATIO = 4.0
# Each update of the scale and df needs only the norms. This limit is a safeguard.
MAX_FAMILY_UPDATE_COUNT = 200


def find_gross_outliers(norms: Array, dimensions: Array) -> tuple[int, ...]:
    """Return the indices of a minority of observations above a gap in log(Q / dimension).

    Observations whose norm is zero are ignored.
    """
    indices = np.flatnonzero(norms > 0)
    log_norms = np.log(norms[indices] / dimensions[indices])
    order = np.argsort(-log_norms)
    max_count, outlier_count = (len(order) - 1) // 2, 0
    while count := _count_above_gap(log_norms[order[outlier_count:]], max_count - outlier_count):
        outlier_count += count
    return tuple(sorted(indices[order[:outlier_count]].tolist()))


def _count_above_gap(log_norms: Array, max_count: int) -> int:
    """Return how many of the descending `log_norms` lie above the most significant gap, or 0.

    The k-th spacing from the top, times k, is about exponential with the inverse hazard rate as
    its mean. Under a normal or a t model log Q has a log-concave density, so that mean does not
    increase toward the top. An F test of each scaled spacing against those below it, down to the
    median of the remaining observations, is thus conservative for every df.
    """
    if max_count < 1:
        return 0
    spacings = -np.diff(log_norms) * np.arange(1, len(log_norms))
    counts = np.arange(1, max_count + 1)
    reference_counts, totals = (len(log_norms) - counts) // 2, spacings.cumsum()
    reference_sums = totals[counts - 1 + reference_counts] - totals[counts - 1]
    # Tied norms give no reference.
    ratios = spacings[:max_count] / np.where(reference_sums > 0, reference_sums, np.inf)
    log_p_values = -reference_counts * np.log1p(ratios)
    count = int(log_p_values.argmin()) + 1
    is_significant = log_p_values[count - 1] < np.log(GAP_TEST_LEVEL / max_count)
    log_ratio = np.median(log_norms[:count]) - np.median(log_norms[count:])
    return count if is_significant and log_ratio > np.log(MIN_NORM_RATIO) else 0


def exclude_gross_outliers(
    problem: Problem, optimum: OptimizationResult, options: OptimizerOptions
) -> OptimizationResult:
    """Return `optimum`, with its factors refitted without the gross outliers, if it has any."""
    model = optimum.model
    if not (model.family.is_heavy_tailed and model.covariance.blocks):
        return optimum
    result, norms = problem.condition_residual(model, ConditioningOutputs())
    outliers = find_gross_outliers(norms, result.dimensions)
    return _refit_without_outliers(problem, optimum, outliers, options) if outliers else optimum


def repeat_fit(problem: Problem, start: Model, options: OptimizerOptions) -> OptimizationResult:
    """Repeat every stage of the fit that gave `start`, on other data and from its parameters.

    The structures and the support are kept. Gross outliers are excluded only if `start` excludes
    some. A failure only sets the result's status. The log-likelihood is NaN if a part of the
    covariance is fitted to the residuals afterwards.
    """
    covariance = start.covariance.optimized_part
    optimum = repeat_stages(
        problem, replace(start, covariance=covariance, excluded_observations=()), options
    )
    if optimum.failure:
        return optimum
    if start.excluded_observations:
        optimum = exclude_gross_outliers(problem, optimum, options)
    if covariance is start.covariance:
        return optimum
    model = optimum.model
    covariance = start.covariance.fit_residuals(model.covariance, problem.compute_residual(model))
    return optimum._replace(model=replace(model, covariance=covariance), log_likelihood=np.nan)


def _refit_without_outliers(
    problem: Problem,
    optimum: OptimizationResult,
    outliers: tuple[int, ...],
    options: OptimizerOptions,
) -> OptimizationResult:
    """Refit the factors without `outliers`, and then the scale and the family to all observations.

    The mean is kept: an outlier's influence on it does decay, and its group may have no other
    member. If the factors have no maximum without the outliers, `optimum` is returned.
    """
    model = optimum.model
    residual = np.delete(compute_residual(problem.data, model.mean), outliers, axis=0)
    inlier_problem = create_problem(residual)
    start = replace(model, mean=KnownMean(np.zeros(model.covariance.shape)))
    refit = inlier_problem.run_optimizer(start, options)
    if refit.status != Status.CONVERGED:
        return optimum
    model = replace(model, covariance=refit.model.covariance, excluded_observations=outliers)
    model, log_likelihood = _fit_scale_and_family(problem, model, options.tol)
    return optimum._replace(
        model=model,
        log_likelihood=log_likelihood,
        sweep_count=optimum.sweep_count + refit.sweep_count,
    )


def _fit_scale_and_family(problem: Problem, model: Model, tol: float) -> tuple[Model, float]:
    """Return the model with its best scale and family, and its log-likelihood per cell."""
    result, norms = problem.condition_residual(model, ConditioningOutputs(log_dets=True))
    dimensions, family, scale_ratio = result.dimensions, model.family, 1.0
    weights = (dimensions > 0).astype(float)
    cell_count = dimensions @ weights
    for _ in range(MAX_FAMILY_UPDATE_COUNT):
        family, ratio, gain = family.update_parameters(
            norms / scale_ratio, dimensions, model.free_scale, weights
        )
        scale_ratio *= ratio
        if gain < tol * cell_count:
            break
    log_densities = family.compute_log_densities(
        norms / scale_ratio, dimensions, result.log_dets + dimensions * np.log(scale_ratio)
    )
    model = replace(model.with_scale(model.covariance.scale * scale_ratio), family=family)
    return model, float(log_densities @ weights / cell_count)
