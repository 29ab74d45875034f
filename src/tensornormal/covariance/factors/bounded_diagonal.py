"""Variances by slice whose ratio is bounded, so that no slice gets all of the weight."""

import numpy as np

from ...components import register
from ...linalg import Array
from .base import FactorUpdate
from .diagonal import Diagonal

# Standard deviations may differ tenfold. Without a bound, a low-rank mean raises the likelihood
# without limit by fitting one slice ever more closely.
MAX_VARIANCE_RATIO = 100.0


@register
class BoundedDiagonal(Diagonal):
    """Independent slices, whose variances differ at most by the factor `MAX_VARIANCE_RATIO`."""

    name = record_kind = "bounded diagonal"

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        is_valid = (statistic < np.inf).all(axis=-1) & (statistic > 0).any(axis=-1)
        statistic = np.where(is_valid[..., None], statistic, self.compute_variances())
        factor = BoundedDiagonal(np.sqrt(_clip_variances(statistic)))
        log_det_change = (factor.log_det - self.log_det) / self.size
        gain = (np.log(self.compute_mean_square(statistic)) - log_det_change) / 2
        return FactorUpdate(factor, 1.0, np.maximum(gain, 0), is_valid)

    def from_vector(self, vector: Array) -> BoundedDiagonal:
        variances = super().from_vector(vector).compute_variances()
        return BoundedDiagonal(np.sqrt(_clip_variances(variances)))


def _clip_variances(mean_squares: Array) -> Array:
    """Return the most likely variances within the bound, for `mean_squares` s on the last axis.

    They are s clipped to [t, B t], where B is the bound and t the root of the increasing,
    piecewise linear function g(t) = Σ max(t - s, 0) - Σ max(s / B - t, 0).
    """
    size = mean_squares.shape[-1]
    knots = np.concat([mean_squares, mean_squares / MAX_VARIANCE_RATIO], axis=-1)
    order = np.argsort(knots, axis=-1)
    knots, signs = np.take_along_axis(knots, order, -1), np.where(order < size, 1, -1)
    # Separate sums of the two terms keep their precision if s spans many orders of magnitude.
    low_sums = np.where(signs > 0, knots, 0).cumsum(axis=-1)
    high_sums = np.flip(np.flip(np.where(signs < 0, knots, 0), -1).cumsum(axis=-1), -1)
    # Below each knot and above the previous one, g(t) = slope * t - offset.
    slopes = size + signs.cumsum(axis=-1) - signs
    offsets = low_sums - np.where(signs > 0, knots, 0) + high_sums
    index = (slopes * knots >= offsets).argmax(axis=-1, keepdims=True)
    lower = np.take_along_axis(offsets / slopes.clip(1), index, -1)
    return mean_squares.clip(lower, MAX_VARIANCE_RATIO * lower)
