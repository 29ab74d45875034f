"""Find data that varies where a singular covariance allows no variation."""

from typing import NamedTuple

import numpy as np

from ..linalg import Array, cast_like, get_namespace, unfold_axis
from .base import Covariance

# Round-off may move a value out of the support by this many machine epsilons of its magnitude.
ROUND_OFF_EPSILONS = 32


class SupportViolation(NamedTuple):
    """A mask of the observations outside the support along `mode`, and the worst direction."""

    mode: int
    observations: Array
    direction: Array


def find_support_violations(
    x: Array, mean: Array, covariance: Covariance
) -> list[SupportViolation]:
    """Return, by mode, the observations of `x` that leave the support by more than round-off."""
    if not covariance.is_singular:
        return []
    epsilon = np.finfo(x.dtype if x.dtype.kind == "f" else np.float64).eps
    residual = x - mean
    deviations = covariance.compute_deviations()
    # In cells of zero variance, the largest entry of `mean` bounds the round-off.
    magnitudes = np.maximum(abs(x), (deviations == 0) * abs(mean).max())
    scores = abs(residual) / np.where(deviations > 0, deviations, np.inf)
    violations = []
    for mode, (axis, factor) in enumerate(covariance.separable_part.iterate_factors()):
        if factor.rank == factor.size:
            continue
        # Rounding to significant digits grows with the largest value in a fiber.
        tolerances = covariance.support_tolerance * scores.max(axis, keepdims=True).clip(1)
        max_departure = tolerances * deviations + ROUND_OFF_EPSILONS * epsilon * magnitudes
        departure = residual - factor.project(residual, axis)
        departure = np.where(abs(departure) > max_departure, departure, 0)
        observation_mask = departure.reshape(len(x), -1).any(axis=1)
        if observation_mask.any():
            fibers = unfold_axis(departure, axis)
            worst_fiber = fibers[:, abs(fibers).max(axis=0).argmax()]
            # The departure is the null direction multiplied by the variances.
            variances = factor.compute_variances()
            direction = worst_fiber / np.where(variances > 0, variances, variances.max())
            violations.append(SupportViolation(mode, observation_mask, direction))
    return violations


def measure_support_distance(residual: Array, covariance: Covariance) -> float:
    """Return the largest distance of `residual` from the support, in cell standard deviations."""
    deviations = covariance.compute_deviations()
    units = cast_like(np.where(deviations > 0, deviations, np.inf), residual)
    xp = get_namespace(residual)
    distances = [
        float(xp.max(abs(residual - factor.project(residual, axis)) / units))
        for axis, factor in covariance.separable_part.iterate_factors()
        if factor.rank < factor.size
    ]
    return max(distances, default=0.0)
