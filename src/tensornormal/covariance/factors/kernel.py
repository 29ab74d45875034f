"""Distances between points, and the Matérn correlation as a function of distance."""

from math import inf, lgamma, log, sqrt

import numpy as np

from ...linalg import Array

EUCLIDEAN, HAVERSINE = "euclidean", "haversine"
MEAN_EARTH_RADIUS_KM = 6371.0088
# Up to this smoothness, the Matérn function of great-circle distance is positive definite
# (Gneiting, 2013). Above it only the function of chordal distance is.
MAX_GREAT_CIRCLE_NU = 0.5


def measure_distances(first: Array, second: Array, metric: str, nu: float) -> Array:
    """Return the distances between points that have their coordinates on the last axis.

    With `HAVERSINE` these are latitude and longitude in degrees, and distances are in kilometers.
    """
    if metric == EUCLIDEAN:
        return np.hypot.reduce(first - second, axis=-1, initial=0)
    first, second = np.radians(first), np.radians(second)
    haversines = np.sin((first - second) / 2) ** 2
    cosines = np.cos(first[..., 0]) * np.cos(second[..., 0])
    half_chords = np.sqrt(haversines[..., 0] + cosines * haversines[..., 1]).clip(max=1)
    half_distances = np.arcsin(half_chords) if nu <= MAX_GREAT_CIRCLE_NU else half_chords
    return 2 * MEAN_EARTH_RADIUS_KM * half_distances


def compute_matern(distances: Array, nu: float) -> Array:
    """Return the Matérn correlation of smoothness `nu` at `distances`, in units of the range."""
    if nu == inf:
        return np.exp(-(distances**2) / 2)
    z = sqrt(2 * nu) * distances
    if nu == 0.5:
        return np.exp(-z)
    if nu in (1.5, 2.5):
        return (1 + z if nu == 1.5 else 1 + z + z**2 / 3) * np.exp(-z)
    from scipy.special import kve

    with np.errstate(divide="ignore", invalid="ignore"):
        logarithm = (1 - nu) * log(2) - lgamma(nu) + nu * np.log(z) + np.log(kve(nu, z)) - z
    # The Bessel function overflows where the correlation is 1, and is NaN far into the tail.
    return np.where(z > 1, np.nan_to_num(np.exp(logarithm)), np.exp(np.fmin(logarithm, 0)))
