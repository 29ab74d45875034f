"""Generalized least squares under any covariance, for a mean that needs a separable one."""

import numpy as np

from ..covariance.base import Covariance
from ..linalg import TINY, Array, average_observations, broadcast_batch_scalars, sum_squares
from .base import Mean

# The optimizer refits the mean in every pass, so one refit need not be complete. It ends after
# this many steps, or when a step gains less than this fraction of `tol` or of the first step.
MAX_STEP_COUNT, TOLERANCE_FRACTION, MIN_GAIN_FRACTION = 50, 0.01, 1e-4
# A step that meets a higher curvature than it assumed is repeated with that curvature times this.
CURVATURE_MARGIN = 1.2


def refit_by_surrogates[T: Mean](mean: T, data: Array, covariance: Covariance, tol: float) -> T:
    """Refit a shared `mean` by the accelerated projected gradient method.

    Its metric is a separable covariance close to `covariance`, so `mean.refit` is the projection.
    """
    order, surrogate = len(covariance.shape), covariance.approximate_separably()
    target = average_observations(data, order)
    batch = target.ndim - order
    point = values = np.broadcast_to(mean.get_values(), target.shape)
    curvature, momentum_count, first_gain = np.ones(target.shape[:batch]), 0, None

    def sum_whitened_squares(x: Array, metric: Covariance) -> Array:
        return sum_squares(metric.whiten(x), batch) / covariance.rank

    for _ in range(MAX_STEP_COUNT):
        residual = target - point
        step = surrogate.apply(covariance.solve(residual))
        step = step / broadcast_batch_scalars(curvature, step)
        # Off the support, the data determines the mean.
        shifted = point + step + (residual - covariance.project(residual))
        trial = mean.refit(np.expand_dims(shifted, batch), surrogate, tol)
        trial_values = trial.get_values()
        gain = sum_whitened_squares(trial_values - point, covariance)
        actual = gain / np.maximum(sum_whitened_squares(trial_values - point, surrogate), TINY)
        if np.any(actual > curvature * CURVATURE_MARGIN**0.5):
            curvature = np.fmax(curvature, actual * CURVATURE_MARGIN)
            continue
        mean, first_gain = trial, gain if first_gain is None else first_gain
        if not np.any(gain > np.maximum(TOLERANCE_FRACTION * tol, MIN_GAIN_FRACTION * first_gain)):
            break
        # Momentum restarts where it opposes the step.
        change, axes = trial_values - values, tuple(range(-order, 0))
        is_aligned = (surrogate.solve(trial_values - point) * change).sum(axis=axes) > 0
        momentum_count = (momentum_count + 1) * is_aligned
        momentum = np.expand_dims(momentum_count / (momentum_count + 3), axes)
        point, values = trial_values + momentum * change, trial_values
    return mean
