"""Estimate the distance to the maximum from the gains of updates, and detect a collapse."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Self

from ..covariance.base import Covariance
from .model import DegenerateError

# When whitening amplifies the variance of round-off this much, only round-off is left.
MAX_AMPLIFICATION = 1e27
# A mean that leaves less than this fraction of the variance fits exactly.
EXACT_FIT_FRACTION = 1e-22
# The remaining gain as a multiple of the last one, until the rate has been measured.
DEFAULT_REMAINING_GAIN_FACTOR = 1e4
# At a rate of convergence below this, any slower direction would already have appeared.
FAST_CONVERGENCE_RATE = 0.1
# Safety margins on the estimates of the remaining gain.
RATE_MARGIN, CYCLIC_MARGIN = 1.5, 2.0
# Gains are floored, so that their ratios exist.
MIN_GAIN = 1e-30


def estimate_remaining_gain_factor(rate: float) -> float:
    """Return 1 / (1 - r) for simultaneous updates, given the `rate` of the gains of sweeps."""
    # The rate of a cyclic sweep is the fourth power of the coupling r between two blocks.
    return RATE_MARGIN / max(1 - rate**0.25, RATE_MARGIN / DEFAULT_REMAINING_GAIN_FACTOR)


class CyclicProgress(NamedTuple):
    """The gains of the last sweep of cyclic updates, and the factor by which they shrank."""

    gains: list[float]
    block_count: int
    rate: float

    @classmethod
    def from_gains(cls, gains: Sequence[float], block_count: int) -> Self:
        floored = [max(float(gain), MIN_GAIN) for gain in gains[-2 * block_count :]]
        ratios = [new / old for old, new in zip(floored, floored[block_count:], strict=False)]
        rate = min(max(ratios[1 - block_count :], default=1.0), 1.0)
        return cls(floored[-block_count:], block_count, rate)

    def estimate_remaining_gain(self, update_count: int = 0) -> float:
        """Return the gain that is left after `update_count` more updates."""
        if len(self.gains) < self.block_count:
            return inf
        # The block that was updated last has nothing to gain until the others have moved.
        total = sum(self.gains[update_count : update_count + self.block_count - 1])
        return CYCLIC_MARGIN * estimate_remaining_gain_factor(self.rate) * self.rate * total


def check_amplification(covariance: Covariance, start: Covariance) -> float:
    """Return how much whitening amplifies white noise that has the cell variances of `start`.

    Raises:
        DegenerateError: If that exceeds `MAX_AMPLIFICATION`.
    """
    amplification, block = covariance.compute_amplification(start)
    if not amplification < MAX_AMPLIFICATION:
        raise DegenerateError(covariance, block)
    return float(amplification)
