"""The CP mean with non-negative factors in some or all modes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import Self

import numpy as np

from ..components import Link, Parameter, register
from ..covariance.base import Covariance
from ..covariance.kronecker import build_white_noise
from ..decomposition.constrained_starts import initialize_constrained_cp, project_components
from ..decomposition.coupled_solvers import create_nonnegative_solver, restore_zeros
from ..decomposition.solvers import ModeSolver
from ..errors import InputError
from ..linalg import Array, average_observations, compute_max_abs, sum_squares
from ..messages import format_option
from ..naming import format_count
from .additive import AdditiveMean
from .base import Mean
from .counting import count_cp_parameters
from .cp import CPMean
from .cp_components import move_signs
from .results import ComponentEvidence, MeanModel
from .whitening import WhitenedAverage, find_varying_slices

# A component has vanished if its whitened weight is below this fraction of the data's norm.
VANISHED_WEIGHT_FRACTION = 1e-13
# Zero-mean noise has half of its sum of squares in negative cells, and a signal lowers that share.
MOSTLY_NEGATIVE_FRACTION = 2 / 3
# A non-negative loading is an entry of a unit vector, so its interval lies within [0, 1].
NONNEGATIVE_LINK = Link(np.asarray, partial(np.clip, min=0, max=1))


@register
@dataclass(eq=False)
class NonnegativeCPMean(CPMean):
    """The factors of `nonnegative_modes` are non-negative in the data's coordinates."""

    nonnegative_modes: tuple[int, ...] = ()

    is_constrained = True

    record_kind, record_keys = "nonnegative cp", ("factors", "nonnegative_modes")

    def __post_init__(self) -> None:
        self.nonnegative_modes = tuple(self.nonnegative_modes)
        self.name = f"non-negative CP, rank {self.ranks[0]}"

    @property
    def _signed_modes(self) -> list[int]:
        return [mode for mode in range(len(self.factors)) if mode not in self.nonnegative_modes]

    def check_signs(self, data: Array) -> list[str]:
        """Return a note if most of `data` is out of this mean's range; raise if all of it is."""
        if self._signed_modes:
            return []
        average = average_observations(data, len(self.factors))
        root_mean_square = sqrt(sum_squares(average) / average.size)
        if -average.min() <= sqrt(MOSTLY_NEGATIVE_FRACTION) * root_mean_square:
            return []  # even the lowest value in every cell would be too little
        remedy = (
            "Change the sign of the data, undo any centering or logarithm, or leave a mode out of "
            + format_option("nonnegative")
            + "."
        )
        if average.max() <= 0:
            raise InputError(
                "The data has no positive value, so a non-negative mean is zero. " + remedy
            )
        average = average / compute_max_abs(average)
        fraction = sum_squares(np.minimum(average, 0)) / sum_squares(average)
        if fraction < MOSTLY_NEGATIVE_FRACTION:
            return []
        return [
            f"Negative cells hold {fraction:.0%} of the data's sum of squares, and a non-negative "
            "mean cannot fit them. " + remedy
        ]

    def _create_solvers(self, covariance: Covariance) -> list[ModeSolver]:
        return [
            create_nonnegative_solver(factor) if mode in self.nonnegative_modes else ModeSolver()
            for mode, factor in enumerate(covariance.separable_part.factors)
        ]

    def _search_factors(
        self, tensor: Array, solvers: Sequence[ModeSolver], rng: np.random.Generator
    ) -> list[Array]:
        return initialize_constrained_cp(tensor, self.ranks[0], solvers, rng)

    def _fit_component(self, residual: WhitenedAverage, rng: np.random.Generator) -> list[Array]:
        solvers = self._create_solvers(residual.covariance)
        factors = initialize_constrained_cp(residual.tensor, 1, solvers, rng)
        return self._restore_factors(residual, factors)

    def _restore_factors(self, whitened: WhitenedAverage, factors: list[Array]) -> list[Array]:
        """Also remove round-off, so that active bounds and vanished components are exactly zero."""
        tensor, covariance = whitened.tensor, whitened.covariance
        energy = np.expand_dims(sum_squares(tensor, tensor.ndim - len(factors)), -1)
        is_present = np.vecdot(factors[0], factors[0]) > VANISHED_WEIGHT_FRACTION**2 * energy
        first, *others = super()._restore_factors(whitened, factors)
        restored = [first * is_present[..., None], *others]
        for mode in self.nonnegative_modes:
            factor = covariance.separable_part.factors[mode]
            restored[mode] = restore_zeros(restored[mode], factor)
        return restored

    def with_parameters(self, parameters: list[Array]) -> Self:
        """Return the mean with `parameters`, whose negative entries are zero where they must be."""
        return self._with_factors(
            [
                np.maximum(rows, 0) if mode in self.nonnegative_modes else rows
                for mode, rows in enumerate(parameters)
            ]
        )

    def create_start(self, data: Array, covariance: Covariance, rng: np.random.Generator) -> Self:
        """The user's start may come from an unconstrained fit, with arbitrary signs."""
        start = super().create_start(data, covariance, rng)
        solvers = self._create_solvers(build_white_noise(covariance.shape))
        return start.with_parameters(project_components(start.factors, solvers))

    def count_parameters(self, covariance: Covariance) -> int:
        """A loading at its bound does not vary with the data, so it is not a free parameter."""
        is_present = self.compute_weights() > 0
        rank, count = int(is_present.sum()), 0
        for mode, varying_mask in enumerate(find_varying_slices(covariance)):
            rows = self.factors[mode][is_present][:, varying_mask]
            is_free = rows > 0 if mode in self.nonnegative_modes else np.ones(rows.shape, bool)
            count += int(is_free.sum(axis=1).clip(max=covariance.ranks[mode]).sum())
        scale_count = rank * (len(self.factors) - 1)
        return min(count - scale_count, count_cp_parameters(covariance.ranks, rank))

    def contains_model(self, null: Mean, shape: tuple[int, ...]) -> bool:
        if isinstance(null, AdditiveMean) and not self._signed_modes:
            return False  # a constant may be negative
        return super().contains_model(null, shape)

    def describe_degeneracy(self, covariance: Covariance) -> list[str]:
        notes = super().describe_degeneracy(covariance)
        if vanished_count := np.count_nonzero(self.compute_weights() == 0):
            notes.append(
                f"{vanished_count} of {format_count(self.ranks[0], 'component')} vanished, as the "
                "residual has no further non-negative component. Such a component has a weight and "
                "loadings of 0. Lower the rank, or constrain fewer modes."
            )
        return notes

    def list_parameters(
        self, result: MeanModel | None = None, refits: Self | None = None
    ) -> Iterator[Parameter]:
        for parameter in super().list_parameters(result, refits):
            is_bounded = parameter.mode in self.nonnegative_modes
            yield replace(parameter, link=NONNEGATIVE_LINK) if is_bounded else parameter

    def _standardize_components(
        self, weights: Array, units: list[Array]
    ) -> tuple[Array, list[Array]]:
        """A rotation would break the constraint, so a matrix keeps its components too."""
        units = [np.where(weights[:, None] > 0, unit, 0.0) for unit in units]
        return weights, move_signs(units, self._signed_modes[0]) if self._signed_modes else units

    def assess_components(
        self, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> ComponentEvidence:
        """Halves are fitted to whitened data, where only uncorrelated modes keep their signs."""
        factors = covariance.separable_part.factors
        modes = tuple(mode for mode in self.nonnegative_modes if factors[mode].is_uncorrelated)
        return CPMean.assess_components(
            replace(self, nonnegative_modes=modes), data, covariance, rng
        )
