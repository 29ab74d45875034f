"""Undo the effect of a parameter's lower bound on the moments of its estimates."""

import numpy as np

from ..linalg import TINY, Array

# The distances from the bound to the mean, in standard deviations, between which to interpolate.
# Above the last the bound has no effect. Below the first, too few estimates exceed it to tell.
STANDARDIZED_MEANS = np.linspace(-1, 6, 141)


def uncensor_moments(mean: Array, deviation: Array) -> tuple[Array, Array]:
    """Return the mean and the deviation of a normal X, given those of max(X, 0)."""
    from scipy.special import ndtr

    z = STANDARDIZED_MEANS
    probabilities, densities = ndtr(z), np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    means = z * probabilities + densities
    deviations = np.sqrt(z * means + probabilities - means**2)
    ratio = mean / np.maximum(deviation, TINY)
    unit = deviation / np.interp(ratio, means / deviations, deviations)
    return mean - unit * np.interp(ratio, means / deviations, means - z), unit
