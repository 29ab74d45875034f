"""Whitening of a low-rank mean, one mode at a time. CP and Tucker keep their form under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..covariance.base import Covariance
from ..decomposition.als import ALSState, Sweep, run_als
from ..linalg import TINY, Array, average_observations, broadcast_batch_scalars, sum_squares

# Within this range of the scale, products of sums of squares neither overflow nor underflow.
MAX_LOG10_SCALE = 30
# The residual energy is a difference, so below this fraction of the total it is round-off.
ENERGY_RESOLUTION = 1e-14
# The fraction that is assumed in that case, so that an exact fit converges to full precision.
EXACT_FIT_ENERGY = 1e-19
# Below this fraction of the total, the difference has too few digits to serve as `misfit`.
MIN_MISFIT_FRACTION = 1e-4
# The maximum number of sweeps for one covariance. The outer optimizer calls again if necessary.
MAX_SWEEPS = 100


def whiten_rows(factors: Sequence[Array], covariance: Covariance) -> list[Array]:
    """Whiten each mode's rows by that mode's covariance factor, without the scale."""
    pairs = zip(covariance.separable_part.factors, factors, strict=True)
    return [factor.whiten(rows, -1) for factor, rows in pairs]


def whiten_factors(factors: Sequence[Array], covariance: Covariance) -> list[Array]:
    """Return the factors of the whitened tensor. The first factor absorbs the scale."""
    first, *others = whiten_rows(factors, covariance)
    return [first / broadcast_batch_scalars(covariance.scale**0.5, first), *others]


def colorize_factors(factors: Sequence[Array], covariance: Covariance) -> list[Array]:
    """Invert `whiten_factors`."""
    pairs = zip(covariance.separable_part.factors, factors, strict=True)
    first, *others = (factor.colorize(rows, -1) for factor, rows in pairs)
    return [first * broadcast_batch_scalars(covariance.scale**0.5, first), *others]


def find_varying_slices(covariance: Covariance) -> list[Array]:
    """Return for each mode a mask of the slices with a positive variance."""
    return [factor.compute_variances() > 0 for factor in covariance.separable_part.factors]


@dataclass(eq=False)
class WhitenedAverage:
    """The average observation `tensor`, whitened by `covariance`."""

    tensor: Array
    covariance: Covariance

    @classmethod
    def from_data(cls, data: Array, covariance: Covariance) -> Self:
        # Omitting a moderate scale saves least squares a copy of the data.
        is_moderate = np.all(abs(np.log10(covariance.scale)) < MAX_LOG10_SCALE)
        whitening = covariance.separable_part
        whitening = whitening.with_scale(1.0) if is_moderate else whitening
        return cls(whitening.whiten(average_observations(data, len(covariance.shape))), whitening)

    def optimize_factors(
        self,
        sweep: Sweep,
        start: Sequence[Array],
        covariance: Covariance,
        tol: float,
        min_rate: float = 1.0,
    ) -> tuple[ALSState, Array, Array]:
        """Run ALS; return its state, and the mean's `remaining_improvement` and `misfit`."""
        total_energy = sum_squares(self.tensor, self.tensor.ndim - len(start))
        noise_energy = covariance.rank * covariance.scale / self.covariance.scale

        def is_done(state: ALSState) -> bool:
            residual_energy = total_energy - state.explained
            residual_energy = np.where(
                residual_energy > ENERGY_RESOLUTION * total_energy,
                residual_energy,
                EXACT_FIT_ENERGY * total_energy,
            )
            reference = np.minimum(residual_energy, noise_energy) + TINY
            return bool(np.mean(state.remaining_improvement / reference) <= tol)

        state = run_als(sweep, start, is_done, MAX_SWEEPS, min_rate)
        residual_energy = total_energy - state.explained
        cell_variance = self.covariance.scale / covariance.rank
        is_accurate = np.all(residual_energy > MIN_MISFIT_FRACTION * total_energy)
        misfit = residual_energy * cell_variance if is_accurate else None
        return state, state.remaining_improvement * cell_variance, misfit

    def whiten(self, factors: Sequence[Array]) -> list[Array]:
        """Whiten the factors of a tensor, and broadcast them to the batch."""
        if batch := self.tensor.shape[: -len(factors)]:
            factors = [np.broadcast_to(rows, batch + rows.shape[-2:]) for rows in factors]
        return whiten_factors(factors, self.covariance)

    def colorize(self, factors: Sequence[Array]) -> list[Array]:
        return colorize_factors(factors, self.covariance)
