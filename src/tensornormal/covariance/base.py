"""The interface of an observation's covariance.

Arrays have the modes on their last axes. A covariance that was fitted to a batch of data sets has
parameters with a leading batch axis, and acts on arrays that have the same one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, Self

import numpy as np

from ..components import Component, Parameter
from ..errors import InputError
from ..linalg import Array, split_rows
from .factors.base import Factor


class CovarianceStatistics(NamedTuple):
    """Averaged statistics of residuals that were divided by the root of the scale.

    Attributes:
        mean_square: The mean square of the whitened residuals.
        by_block: The statistic that updates each requested block of parameters.
    """

    mean_square: Array
    by_block: Mapping[int, Array]


class CovarianceUpdate[T](NamedTuple):
    """The result of an update, which does not raise if it fails.

    Attributes:
        gain: The gain in log-likelihood per cell.
        is_valid: For each batch member, whether the update has a maximum.
        failed_block: A block that has no maximum in some member.
    """

    covariance: T
    gain: Array
    is_valid: Array = True
    failed_block: int | None = None


class Covariance(Component, ABC):
    """A frozen dataclass for Σ = L Lᵀ, with a whitener W such that W L = I.

    Its parameters form blocks, which an optimizer updates in turn or together. The defaults suit a
    covariance of full rank.

    Attributes:
        scale: A variance that multiplies the rest.
        support_tolerance: How many standard deviations data may lie outside the support.
        is_separable: Whether `separable_part` is the whole covariance. Fast paths require it.
        has_monotone_updates: Whether an update of one block never loses likelihood.
        fits_all_covariances: Whether every covariance is estimated, so that no in-sample second
            moment can reveal a misfit.
    """

    scale: Array
    support_tolerance: float = 1e-5
    is_separable = False
    has_monotone_updates = True
    fits_all_covariances = False

    @property
    @abstractmethod
    def separable_part(self) -> SeparableCovariance:
        """A product with the same support, whose factors describe the modes; not a bound on Σ."""

    @property
    @abstractmethod
    def log_det_per_cell(self) -> Array:
        """The log-determinant on the support, divided by `rank`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.separable_part.shape

    @property
    def ranks(self) -> tuple[int, ...]:
        """The shape of a whitened observation."""
        return self.separable_part.ranks

    @property
    def rank(self) -> int:
        """The dimension of the support."""
        return prod(self.ranks)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_det_per_cell)

    @property
    def is_singular(self) -> bool:
        return self.ranks != self.shape

    @property
    def is_uncorrelated(self) -> bool:
        """Whether Σ is diagonal."""
        return False

    @property
    def independent_modes(self) -> tuple[int, ...]:
        """Modes whose slices are known to be uncorrelated with each other."""
        return ()

    @property
    def direction_tolerance(self) -> float:
        """The error of a unit null direction, which grows with the rounding of the data."""
        return max(self.support_tolerance / 10, 1e-4)

    def approximate_separably(self) -> SeparableCovariance:
        """Return a Kronecker product with the same support that is close to Σ, in any structure."""
        return self.separable_part

    def list_terms(self) -> list[SeparableCovariance]:
        """Return the Kronecker products from which Σ is built."""
        return [self.separable_part]

    def describe_extensions(self) -> dict[str, str]:
        """Return, for each value of `nonseparable` in Σ, a phrase with its fitted size."""
        return {}

    def require_separable(self, operation: str) -> SeparableCovariance:
        """Return this covariance, or raise an `InputError` that names `operation`."""
        if not self.is_separable:
            raise InputError(f"{operation} needs a separable covariance.")
        return self.separable_part

    def with_device(self, device_array: Array, min_size: int = 0) -> Self:
        """Move the matrices with `min_size` rows or more to a device, or with None to NumPy.

        Products, statistics and updates then leave them there. Only vectors and scalars return.
        """
        return self

    def with_support_tolerance(self, tolerance: float) -> Self:
        return replace(self, support_tolerance=tolerance)  # type: ignore[type-var]

    def with_scale(self, scale: Array) -> Self:
        return replace(self, scale=scale)  # type: ignore[type-var]

    def transform_factors(self, mode: int, transform: Callable[[Factor], Factor]) -> Self:
        """Return this covariance on other slices of `mode`, to which `transform` maps each factor.

        Raises:
            InputError: If other parameters than those of the factors belong to single slices.
        """
        *_, name = "custom", *self.describe_extensions()
        raise InputError(
            f'The "{name}" covariance has parameters for each cell, so it does not extend to new '
            'slices. Fit a separable one, or "nugget" or "two_terms", which do.'
        )

    def diagonalize_terms(self) -> tuple[SeparableCovariance, Array]:
        """Return a product whose whitener diagonalizes every term, and Σ in that basis."""
        return self.require_separable("Prediction"), np.ones(self.ranks)

    # Products

    @abstractmethod
    def whiten(self, x: Array) -> Array:
        """Apply W, which gives the shape `ranks`. The result may be `x` itself."""

    @abstractmethod
    def colorize(self, z: Array) -> Array:
        """Apply L."""

    @abstractmethod
    def whiten_transposed(self, z: Array) -> Array:
        """Apply Wᵀ."""

    @abstractmethod
    def apply(self, x: Array) -> Array:
        """Apply Σ."""

    @abstractmethod
    def apply_symmetric_root(self, x: Array, inverse: bool) -> Array:
        """Apply a root of Σ, or its inverse, that keeps the shape and the cells' labels."""

    def solve(self, x: Array) -> Array:
        """Apply the precision Wᵀ W."""
        return self.whiten_transposed(self.whiten(x))

    def standardize(self, x: Array) -> Array:
        """Whiten for the checks: keep the shape, and depend on no arbitrary order of slices."""
        return self.apply_symmetric_root(x, inverse=True)

    def project(self, x: Array) -> Array:
        """Project on the support. The projection is oblique, so that it holds in any units."""
        return self.separable_part.project(x)

    def project_orthogonally(self, x: Array) -> Array:
        return self.separable_part.project_orthogonally(x)

    # Entries

    @abstractmethod
    def compute_deviations(self) -> Array:
        """Return the standard deviation of each cell."""

    @abstractmethod
    def compute_variance_inflations(self) -> Array:
        """Return each cell's variance over its variance given all other cells; 0 if it has none."""

    def compute_precision_column(self, cell: Sequence[int]) -> Array:
        """Return the column of the inverse correlation matrix for one cell, as a tensor."""
        deviations, unit = self.compute_deviations(), np.zeros(self.shape)
        unit[*cell] = deviations[*cell]
        return self.solve(unit) * deviations

    def compute_precision_blocks(self, cells: Array) -> Array:
        """Return the block of the precision for each row of the flat indices `cells`.

        Different rows must be uncorrelated. An index of -1 is padding, whose entries are arbitrary.
        """
        (part_count, size), cell_count = cells.shape, prod(self.shape)
        blocks = np.empty((part_count, size, size))
        for columns in split_rows((size, cell_count), self.min_block_cell_count):
            indices = cells[:, columns]
            is_used, units = indices >= 0, np.zeros((indices.shape[1], cell_count))
            units[np.nonzero(is_used)[1], indices[is_used]] = 1
            solved = self.solve(units.reshape(-1, *self.shape)).reshape(units.shape)
            blocks[:, columns] = solved.take(cells, axis=1).swapaxes(0, 1)
        return blocks

    # Estimation

    @property
    @abstractmethod
    def blocks(self) -> list[int]:
        """The blocks that have parameters. Block k, below the order, is the factor of mode k."""

    @property
    @abstractmethod
    def parameter_count(self) -> int:
        """The number of free parameters, without the scale."""

    @property
    def maximizes_likelihood(self) -> bool:
        """False if the updates seek a penalized or shrunk fixed point."""
        return True

    @property
    def penalty_per_cell(self) -> Array:
        """What the updates subtract from the log-likelihood."""
        return 0.0

    @property
    def optimized_part(self) -> Covariance:
        """The covariance that the optimizer fits. `fit_residuals` estimates any remainder."""
        return self

    def fit_residuals(self, optimized_part: Covariance, residuals: Array) -> Covariance:
        """Return this structure around a refitted `optimized_part`, given its residuals."""
        return optimized_part

    @property
    def min_block_cell_count(self) -> int:
        """The cell count from which a block of residuals is large relative to its statistics."""
        return 0

    def select_deferred_block(self, blocks: Sequence[int], dtype: str) -> int | None:
        """Return a block whose statistic is cheaper to whiten than the residuals, if any."""
        return None

    def prepare_residuals(self, x: Array, deferred: int | None = None) -> Array:
        """Apply the part of the whitening that the statistics of all blocks share."""
        return x

    @abstractmethod
    def sum_statistics(self, x: Array, blocks: Sequence[int], batch: int = 0) -> list[Array]:
        """Return the statistic of each block, from prepared residuals over the root of the scale.

        Statistics are quadratic in `x`, and are summed over all but its first `batch` axes. With
        no blocks, the only statistic is the whitened sum of squares.
        """

    @abstractmethod
    def average_statistics(
        self, means: Sequence[Array], blocks: Sequence[int], deferred: int | None = None
    ) -> CovarianceStatistics:
        """Complete the results of `sum_statistics`, given per cell of the support."""

    @abstractmethod
    def update_parameters(
        self, statistics: Mapping[int, Array], free_scale: bool
    ) -> CovarianceUpdate[Self]:
        """Maximize the likelihood in each given block, with the others held at their values."""

    @abstractmethod
    def to_vector(self, origin: Self) -> Array:
        """Return unconstrained coordinates relative to `origin`, without the scale.

        Near `origin`, a squared distance is about four times the loss in log-likelihood per cell.
        """

    @abstractmethod
    def from_vector(self, vector: Array) -> Self:
        """Invert `to_vector` with this covariance as the origin, up to the scale."""

    def compute_amplification(self, start: Self) -> tuple[Array, int | None]:
        """Return how much whitening amplifies white noise that has the cell variances of `start`.

        Also return the block that is responsible, if the amplification is uneven.
        """
        deviations = self.compute_deviations()
        ratios = start.compute_deviations() / np.where(deviations > 0, deviations, np.inf)
        axes = tuple(range(-len(self.shape), 0))
        return (self.compute_variance_inflations() * ratios**2).sum(axes) / self.rank, None

    def suits_float32(self) -> bool:
        """Return whether residuals can be whitened in float32 with a useful accuracy."""
        return False

    # Inference

    def list_parameters(self) -> Iterable[Parameter]:
        """Return the scale, followed by the estimated parameters."""
        return self.separable_part.list_parameters()

    def contains_model(self, other: Covariance) -> bool:
        """Return whether this structure has that of `other` as a special case, up to the scale."""
        return False


class SeparableCovariance(Covariance):
    """A scale times the Kronecker product of `factors`, one for each mode."""

    factors: tuple[Factor, ...]
    is_separable = True

    @property
    def separable_part(self) -> Self:
        return self

    @property
    def has_linear_constraints(self) -> bool:
        """Whether cells that vary obey exact relations."""
        return any(
            np.count_nonzero(factor.compute_variances()) > factor.rank for factor in self.factors
        )

    def get_axis(self, mode: int) -> int:
        return mode - len(self.factors)

    def iterate_factors(self, skip: int | None = None) -> Iterator[tuple[int, Factor]]:
        """Yield each factor with its axis, except that of the mode `skip`."""
        order = len(self.factors)
        return ((mode - order, factor) for mode, factor in enumerate(self.factors) if mode != skip)

    def with_factor(self, mode: int, factor: Factor) -> Self:
        factors = (*self.factors[:mode], factor, *self.factors[mode + 1 :])
        return replace(self, factors=factors)  # type: ignore[type-var]

    def transform_factors(self, mode: int, transform: Callable[[Factor], Factor]) -> Self:
        return self.with_factor(mode, transform(self.factors[mode]))

    @abstractmethod
    def whiten(self, x: Array, skip: int | None = None) -> Array:
        """Apply W in every mode except `skip`."""

    @abstractmethod
    def sum_statistics(
        self, x: Array, blocks: Sequence[int], batch: int = 0, axes: Sequence[int] = ()
    ) -> list[Array]:
        """Return each block's statistic. `axes` locates the modes in `x`, if they are not last."""
