"""Test whether a whitened residual holds a further component."""

from functools import cached_property
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from ..decomposition.rank_one import build_largest_cell_starts, fit_rank_one
from ..inference.bootstrap import get_batch_size
from ..inference.simulation import Simulation
from ..linalg import Array

# The norm of the best rank-1 term of white noise has a standard deviation of at most 1, so this
# many draws give its mean, and none exceeds that mean by the second number.
PILOT_DRAW_COUNT, MAX_NOISE_EXCESS = 4, 6.0


class LeftoverOutcome(NamedTuple):
    """`ratio` is the energy of the best rank-1 term over that which noise gives."""

    ratio: float
    p_value: float


def compute_leftover_energy(whitened: Array) -> float:
    """Return the energy of the best rank-1 term of the observations' sum, over their number."""
    average = whitened.sum(axis=0) / sqrt(len(whitened))
    return float(_compute_norms(average.astype(np.float32), average.ndim)) ** 2


def _compute_norms(tensors: Array, order: int) -> Array:
    return fit_rank_one(tensors, build_largest_cell_starts(tensors, order))[1].astype(np.float64)


class LeftoverTest:
    """Compares energies with those of white noise of `shape`, which is drawn once for all ranks.

    A fit only removes energy from the noise, so this reference is conservative without refits.
    """

    def __init__(self, shape: tuple[int, ...], simulation: Simulation) -> None:
        self.shape, self.simulation = shape, simulation

    def evaluate_energy(self, energy: float) -> LeftoverOutcome:
        norm, count = sqrt(energy), self.simulation.count
        norms = self._pilot_norms
        if norm < norms.mean() + MAX_NOISE_EXCESS:
            norms = self._norms
        p_value = (int((norms >= norm).sum()) + 1) / (count + 1)
        return LeftoverOutcome(energy / float(np.mean(norms**2)), p_value)

    @cached_property
    def _pilot_norms(self) -> Array:
        return np.array(self._draw_norms(PILOT_DRAW_COUNT, self.simulation.rng))

    @cached_property
    def _norms(self) -> Array:
        batch_size = get_batch_size(prod(self.shape))
        return np.array(self.simulation.run_batches(self._draw_norms, batch_size))

    def _draw_norms(self, count: int, rng: np.random.Generator) -> list[float]:
        noise = rng.standard_normal((count, *self.shape), np.float32)
        return [*_compute_norms(noise, len(self.shape))]
