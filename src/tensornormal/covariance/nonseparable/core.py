"""Core shrinkage: a covariance times a shrunk sample covariance of the data that it whitens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ...components import register
from ...linalg import Array, cast_like, reshape_array, split_into_blocks, sum_squares
from ..base import Covariance, CovarianceStatistics, CovarianceUpdate
from .wrapper import CovarianceWrapper

# Below this fraction of the largest eigenvalue of a Gram matrix, an eigenvector is round-off.
MIN_EIGENVALUE_FRACTION = 1e-10


class Spectrum(NamedTuple):
    """The eigenvalues of a sample covariance, and its eigenvectors in rows. Some may be zero."""

    eigenvalues: Array
    eigenvectors: Array

    @classmethod
    def from_rows(cls, rows: Array) -> Self:
        """Decompose `rows`ᵀ `rows` through the smaller of its two Gram matrices."""
        is_wide = rows.shape[-2] < rows.shape[-1]
        eigenvalues, vectors = np.linalg.eigh(rows @ rows.mT if is_wide else rows.mT @ rows)
        is_nonzero = eigenvalues > MIN_EIGENVALUE_FRACTION * eigenvalues[..., -1:]
        vectors = vectors.mT * is_nonzero[..., None]
        if is_wide:
            vectors = (vectors / np.sqrt(np.where(is_nonzero, eigenvalues, 1))[..., None]) @ rows
        return cls(eigenvalues * is_nonzero, vectors)


def whiten_rows(residuals: Array, covariance: Covariance) -> Array:
    """Return each whitened observation as a row of a new array. `residuals` may be a batch."""
    leading_shape = residuals.shape[: -len(covariance.shape)]
    whitened = np.empty((*leading_shape, *covariance.ranks))
    # A batch of covariances needs its whole batch of data, in which a failed refit is not finite.
    for rows in [slice(None)] if len(leading_shape) > 1 else split_into_blocks(residuals):
        whitened[rows] = np.nan_to_num(covariance.whiten(residuals[rows]), posinf=0, neginf=0)
    return whitened.reshape(*leading_shape, -1)


@register
@dataclass(frozen=True, eq=False)
class CoreShrinkage(CovarianceWrapper):
    """L C Lᵀ, for a root L of the `base`. The optimizer fits the base, as if C were I.

    The core C has the eigenvectors of the whitened sample covariance. Its eigenvalue for a sample
    eigenvalue s is `floor` + `slope` s ** `exponent`.

    Attributes:
        eigenvalues: The sample eigenvalues s.
        eigenvectors: One whitened, flattened observation in each row.
    """

    floor: float
    slope: float
    exponent: float
    eigenvalues: Array
    eigenvectors: Array

    record_kind = "core"
    record_keys = ("base", "floor", "slope", "exponent", "eigenvalues", "eigenvectors")
    fits_all_covariances = True

    @cached_property
    def _ratios(self) -> Array:
        """The eigenvalues of C over `floor`."""
        return 1 + self.slope / self.floor * self.eigenvalues**self.exponent

    @property
    def log_det_per_cell(self) -> Array:
        core_log_det = np.log(self.floor) + np.log(self._ratios).sum(axis=-1) / self.rank
        return self.base.log_det_per_cell + core_log_det

    def describe_extensions(self) -> dict[str, str]:
        largest = self.floor * self._ratios.max()
        description = f"variances of {self.floor:.3g} to {largest:.3g} times the factors'"
        return {**self.base.describe_extensions(), "core": description}

    def _apply_core(self, z: Array, power: float) -> Array:
        """Apply a power of C to whitened data."""
        vectors = cast_like(self.eigenvectors, z)
        rows = reshape_array(z, *z.shape[: vectors.ndim - 2], -1, self.rank)
        changes = cast_like(self._ratios[..., None, :] ** power - 1, z)
        rows = rows + (rows @ vectors.mT * changes) @ vectors
        return reshape_array(rows * self.floor**power, *z.shape)

    def whiten(self, x: Array) -> Array:
        return self._apply_core(self.base.whiten(x), -0.5)

    def colorize(self, z: Array) -> Array:
        return self.base.colorize(self._apply_core(z, 0.5))

    def whiten_transposed(self, z: Array) -> Array:
        return self.base.whiten_transposed(self._apply_core(z, -0.5))

    def solve(self, x: Array) -> Array:
        return self.base.whiten_transposed(self._apply_core(self.base.whiten(x), -1))

    def apply(self, x: Array) -> Array:
        base = self.base
        return base.colorize(self._apply_core(base.whiten(base.apply(x)), 1))

    def apply_symmetric_root(self, x: Array, inverse: bool) -> Array:
        base = self.base
        if inverse:
            return base.apply_symmetric_root(base.colorize(self.whiten(x)), True)
        return self.colorize(base.whiten(base.apply_symmetric_root(x, False)))

    def standardize(self, x: Array) -> Array:
        return self.base.standardize(self.base.colorize(self.whiten(x)))

    def _sum_direction_squares(self, directions: Array, weights: Array) -> Array:
        """Return the weighted sum of the squares of tensors, one for each eigenvector."""
        squares = directions.reshape(*weights.shape, -1) ** 2
        return np.vecmat(weights, squares).reshape(*weights.shape[:-1], *self.shape)

    @property
    def _eigentensors(self) -> Array:
        return self.eigenvectors.reshape(*self.eigenvalues.shape, *self.ranks)

    @cached_property
    def _variance_ratios(self) -> Array:
        """Each cell's variance over that of the base, and over `floor`."""
        variances = self.base.compute_deviations() ** 2
        excess = self._sum_direction_squares(
            self.base.colorize(self._eigentensors), self._ratios - 1
        )
        return 1 + excess / np.where(variances > 0, variances, 1)

    def compute_deviations(self) -> Array:
        return self.base.compute_deviations() * np.sqrt(self.floor * self._variance_ratios)

    def compute_variance_inflations(self) -> Array:
        base = self.base
        deficits = self._sum_direction_squares(
            base.whiten_transposed(self._eigentensors), 1 - 1 / self._ratios
        )
        inflations = base.compute_variance_inflations() - deficits * base.compute_deviations() ** 2
        return inflations * self._variance_ratios

    @property
    def optimized_part(self) -> Covariance:
        return self.base

    def fit_residuals(self, optimized_part: Covariance, residuals: Array) -> Self:
        """Keep the map of the eigenvalues, and estimate the sample covariance again."""
        rows = whiten_rows(residuals, optimized_part)
        rows /= np.sqrt(rows.shape[-2])
        eigenvalues, eigenvectors = Spectrum.from_rows(rows)
        return replace(
            self, base=optimized_part, eigenvalues=eigenvalues, eigenvectors=eigenvectors
        )

    @property
    def parameter_count(self) -> int:
        """Each pair of eigenvectors counts by the fraction of their sample variance that C keeps.

        That is the divergence of the estimate, as for the degrees of freedom of a smoother.
        """
        nonzero = self.eigenvalues[self.eigenvalues > 0]
        excess = self.slope * nonzero**self.exponent
        fractions = (excess / nonzero).clip(max=1)
        null_count = self.rank - len(nonzero)
        differences = np.subtract.outer(nonzero, nonzero)
        slopes = np.subtract.outer(excess, excess) / np.where(differences, differences, np.inf)
        count = (slopes.clip(max=1).sum() + fractions.sum()) / 2 + null_count * fractions.sum()
        return min(self.base.parameter_count + round(count), self.rank * (self.rank + 1) // 2 - 1)

    # To the optimizer, this covariance is known up to its scale.

    @property
    def blocks(self) -> list[int]:
        return []

    def sum_statistics(self, x: Array, blocks: Sequence[int], batch: int = 0) -> list[Array]:
        return [np.asarray(sum_squares(self.with_scale(1.0).whiten(x), batch))]

    def average_statistics(
        self, means: Sequence[Array], blocks: Sequence[int], deferred: int | None = None
    ) -> CovarianceStatistics:
        return CovarianceStatistics(means[0], {})

    def update_parameters(
        self, statistics: Mapping[int, Array], free_scale: bool
    ) -> CovarianceUpdate[Self]:
        return CovarianceUpdate(self, 0.0)

    def to_vector(self, origin: Self) -> Array:
        return np.empty(0)

    def from_vector(self, vector: Array) -> Self:
        return self
