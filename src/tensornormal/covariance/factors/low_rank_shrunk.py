"""A shrunk factor of a mode that has fewer fibers than slices."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...linalg import (
    TINY,
    Array,
    broadcast_along_axis,
    cast_like,
    convert_to_float64,
    multiply_axis,
    sum_row_squares,
    to_numpy,
    unfold_axis,
)
from .base import Factor, FactorUpdate
from .dense import Shrunk

# These keep the products with the probes well conditioned. The result does not depend on the seed.
EXTRA_PROBE_COUNT, PROBE_SEED = 8, 0
# A smaller eigenvalue of the probed scatter, relative to the largest, is round-off.
MIN_RELATIVE_EIGENVALUE = 1e-13


@dataclass(eq=False)
class LowRankShrunk(Factor):
    """The estimator of `Shrunk`, with the correlation held as `shrinkage` I + V Λ Vᵀ.

    With k fibers, an update costs O(size k²) instead of O(size³). It needs a scatter of rank k at
    most, so no cell may be missing. It cannot be extrapolated, so it serves only the cyclic updates
    of a batch.

    Attributes:
        basis: V, which has orthonormal columns.
        eigenvalues: The diagonal of Λ.
        probes: More than k random columns. Their product with the scatter determines it.
    """

    deviations: Array
    basis: Array
    eigenvalues: Array
    probes: Array
    shrinkage: float

    name = Shrunk.name
    has_variances = True
    maximizes_likelihood = False

    def __post_init__(self) -> None:
        self.size = self.rank = self.deviations.shape[-1]
        self.log_det = (
            2 * np.log(self.deviations).sum(axis=-1)
            + self.size * np.log(self.shrinkage)
            + np.log1p(self.eigenvalues / self.shrinkage).sum(axis=-1)
        )

    @classmethod
    def from_dense(cls, factor: Factor, fiber_count: int) -> Self:
        """Convert a `Shrunk` factor that was fitted to `fiber_count` complete fibers."""
        deviations = np.sqrt(factor.compute_variances())
        root = factor.build_root_matrix() / deviations[:, None]
        eigenvalues, basis = np.linalg.eigh(root @ root.T)
        excess = (eigenvalues[-fiber_count:] - factor.shrinkage).clip(0)
        probe_shape = factor.size, fiber_count + EXTRA_PROBE_COUNT
        probes = np.random.default_rng(PROBE_SEED).standard_normal(probe_shape)
        return cls(deviations, basis[:, -fiber_count:].copy(), excess, probes, factor.shrinkage)

    def _compute_power_excess(self, power: float) -> Array:
        """Return the eigenvalues of the low-rank term of the correlation to this `power`."""
        return (self.shrinkage + self.eigenvalues) ** power - self.shrinkage**power

    def _apply_correlation(self, x: Array, axis: int, power: float) -> Array:
        scaled_basis = self.basis * self._compute_power_excess(power)[..., None, :]
        low_rank_term = multiply_axis(multiply_axis(x, self.basis.mT, axis), scaled_basis, axis)
        return x * self.shrinkage**power + low_rank_term

    def _apply_deviations(self, x: Array, axis: int, power: int) -> Array:
        return x * broadcast_along_axis(self.deviations**power, axis, x)

    def whiten(self, x: Array, axis: int) -> Array:
        return self._apply_correlation(self._apply_deviations(x, axis, -1), axis, -0.5)

    def colorize(self, z: Array, axis: int) -> Array:
        return self._apply_deviations(self._apply_correlation(z, axis, 0.5), axis, 1)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self._apply_deviations(self._apply_correlation(z, axis, -0.5), axis, -1)

    def apply(self, x: Array, axis: int) -> Array:
        product = self._apply_correlation(self._apply_deviations(x, axis, 1), axis, 1)
        return self._apply_deviations(product, axis, 1)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return self._dense.apply_symmetric_root(x, axis, inverse)

    @cached_property
    def _dense(self) -> Shrunk:
        whitener = self.whiten(np.eye(self.size), -2)
        return Shrunk(self.build_root_matrix(), whitener, self.log_det, weight=self.shrinkage)

    def _compute_correlation_diagonal(self, power: float) -> Array:
        return self.shrinkage**power + np.matvec(self.basis**2, self._compute_power_excess(power))

    def compute_variances(self) -> Array:
        return self._compute_correlation_diagonal(1) * self.deviations**2

    def compute_precisions(self) -> Array:
        return self._compute_correlation_diagonal(-1) / self.deviations**2

    @property
    def parameter_count(self) -> int:
        return self.size - 1 + round((1 - self.shrinkage) * self.size * (self.size - 1) / 2)

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        """Return as columns S times the probes, the diagonal of S, and that of the whitened S.

        S is the scatter of `x` over the deviations. Round-off in float32 would raise its rank.
        """
        fibers = self._apply_deviations(convert_to_float64(unfold_axis(x, axis, batch)), -2, -1)
        products = fibers @ (fibers.mT @ cast_like(self.probes, fibers))
        whitened_squares = sum_row_squares(self._apply_correlation(fibers, -2, -0.5))
        columns = products, sum_row_squares(fibers)[..., None], whitened_squares[..., None]
        return np.concat([*map(to_numpy, columns)], axis=-1)

    def compute_mean_square(self, statistic: Array) -> Array:
        return statistic[..., -1].mean(axis=-1)

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        weight = self.shrinkage
        is_valid = (statistic[..., -2] > 0).all(axis=-1) & np.isfinite(statistic).all(axis=(-2, -1))
        if not is_valid.all():
            arbitrary = self.compute_statistic(
                self.deviations[..., None], -2, len(self.batch_shape)
            )
            statistic = np.where(is_valid[..., None, None], statistic, arbitrary)
        ratios = np.sqrt(statistic[..., -2])
        root = _recover_root(statistic[..., :-2], self.probes) / ratios[..., None]
        eigenvalues, rotation = np.linalg.eigh(root.mT @ root)
        eigenvalues, basis = eigenvalues.clip(0), root @ rotation
        basis /= np.sqrt(sum_row_squares(basis.mT))[..., None, :] + TINY
        deviations = self.deviations * ratios
        factor = type(self)(deviations, basis, (1 - weight) * eigenvalues, self.probes, weight)
        target_mean_square = np.vecdot(deviations**2, self.compute_precisions()) / self.size
        old_mean_square = (1 - weight) * self.compute_mean_square(
            statistic
        ) + weight * target_mean_square
        gain = (np.log(old_mean_square) - (factor.log_det - self.log_det) / self.size) / 2
        mean_square = (eigenvalues / (weight + factor.eigenvalues)).sum(axis=-1) / self.size
        # Absorbing the scale here keeps it from drifting between the factors.
        scaled = replace(factor, deviations=deviations * np.sqrt(mean_square)[..., None])
        return FactorUpdate(scaled, 1.0, gain, is_valid)


def _recover_root(products: Array, probes: Array) -> Array:
    """Return a root of S from S `probes`, by the Nyström formula. It is exact at a low rank."""
    eigenvalues, eigenvectors = np.linalg.eigh(probes.T @ products)
    eigenvalues, eigenvectors = (
        eigenvalues[..., EXTRA_PROBE_COUNT:],
        eigenvectors[..., EXTRA_PROBE_COUNT:],
    )
    is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[..., -1:]
    return products @ (
        eigenvectors / np.sqrt(np.where(is_nonzero, eigenvalues, np.inf))[..., None, :]
    )
