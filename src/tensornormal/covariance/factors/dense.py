"""Factors that are held as matrices: known, full and shrunk."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import isfinite, sqrt
from types import MappingProxyType
from typing import ClassVar, Self, cast

import numpy as np

from ...components import register
from ...linalg import (
    TINY,
    Array,
    broadcast_batch_scalars,
    cast_like,
    compute_gram,
    compute_polar_factor,
    get_diagonal,
    get_namespace,
    invert_triangle,
    is_on_device,
    move_to_device,
    multiply_axis,
    sum_row_squares,
    to_numpy,
)
from .base import Factor, FactorUpdate, ModeSummary


@lru_cache(16)
def _build_lower_mask(size: int) -> Array:
    """Return a mask of the entries below the diagonal."""
    return np.tri(size, k=-1, dtype=bool)


def compute_cholesky(matrices: Array) -> tuple[Array, Array]:
    """Return the Cholesky roots, and which matrices are positive definite. The others get I."""
    with suppress(np.linalg.LinAlgError, RuntimeError):  # PyTorch raises the second
        roots = get_namespace(matrices).linalg.cholesky(matrices)
        last_entries = roots[..., -1, -1]  # NaN anywhere reaches these
        if isfinite(last_entries if roots.ndim == 2 else to_numpy(last_entries).sum()):
            return roots, True
    if is_on_device(matrices):
        roots, is_valid = compute_cholesky(to_numpy(matrices))
        return cast_like(roots, matrices), is_valid
    if matrices.ndim == 2:
        return np.eye(len(matrices)), False
    member_roots, member_flags = zip(*map(compute_cholesky, matrices), strict=True)
    return np.stack(member_roots), np.array(member_flags)


@register
@dataclass(eq=False)
class Dense(Factor):
    """A known matrix, held as a root and its left inverse."""

    root: Array
    whitener: Array
    log_det: Array
    is_uncorrelated: bool = False

    name = "known"
    record_kind = "known factor"
    record_keys: ClassVar[tuple[str, ...]] = ("root", "whitener", "log_det", "is_uncorrelated")
    is_dense = True

    def __post_init__(self) -> None:
        self.size, self.rank = self.root.shape[-2:]

    @classmethod
    def from_correlation(cls, deviations: Array, root: Array, whitener: Array) -> Self:
        """Build a factor from the root of its correlation, which is accurate in any units."""
        scaled = deviations[:, None] * root
        if root.shape[0] == root.shape[1] and not root.T[_build_lower_mask(len(root))].any():
            half_log_det = np.log(abs(scaled.diagonal())).sum()
        elif root.shape[0] == root.shape[1]:
            half_log_det = np.log(deviations).sum() + np.linalg.slogdet(root).logabsdet
        else:
            # Householder QR is accurate for rows of very different norms if the largest come first.
            triangle: Array = np.linalg.qr(scaled[np.argsort(-deviations)], mode="r")
            half_log_det = np.log(abs(triangle.diagonal())).sum()
        return cls(scaled, whitener / deviations, 2 * float(half_log_det))

    def with_device(self, device_array: Array) -> Self:
        root, whitener = (
            move_to_device(to_numpy(x), device_array) for x in (self.root, self.whitener)
        )
        return replace(self, root=root, whitener=whitener)

    def whiten(self, x: Array, axis: int) -> Array:
        return multiply_axis(x, self.whitener, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return multiply_axis(z, self.root, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return multiply_axis(z, self.whitener.mT, axis)

    def apply(self, x: Array, axis: int) -> Array:
        return self.colorize(multiply_axis(x, self.root.mT, axis), axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return multiply_axis(x, self._symmetric_roots[inverse], axis)

    @cached_property
    def _symmetric_roots(self) -> tuple[Array, Array]:
        # Rotating W by the polar factor of L whitens exactly, however ill-conditioned C is.
        # An eigendecomposition of C would not.
        order = np.argsort(-self.compute_variances())
        root, whitener = to_numpy(self.root), to_numpy(self.whitener)
        polar = compute_polar_factor(root[order], whitener[:, order])[np.argsort(order)]
        return root @ polar.T, polar @ whitener

    def standardize(self, x: Array, axis: int) -> Array:
        return multiply_axis(x, self._standardizer, axis)

    def unstandardize(self, z: Array, axis: int) -> Array:
        return self.apply(multiply_axis(z, self._standardizer.mT, axis), axis)

    @cached_property
    def _standardizer(self) -> Array:
        """The matrix that divides by the deviations, then applies the correlation's power -1/2."""
        deviations = cast_like(np.sqrt(self.compute_variances()), self.root)
        polar = compute_polar_factor(
            self.root / deviations[..., None], self.whitener * deviations[..., None, :]
        )
        return polar @ self.whitener

    @cached_property
    def precision_matrix(self) -> Array:
        return self.whitener.mT @ self.whitener

    def compute_variances(self) -> Array:
        return self._variances.copy()

    def compute_precisions(self) -> Array:
        return self._precisions.copy()

    @cached_property
    def variance_inflation(self) -> Array:
        return super().variance_inflation

    @cached_property
    def _variances(self) -> Array:
        return to_numpy(sum_row_squares(self.root))

    @cached_property
    def _precisions(self) -> Array:
        return to_numpy(sum_row_squares(self.whitener.mT))

    def build_root_matrix(self) -> Array:
        return self.root

    def build_whitening_matrix(self) -> Array:
        return self.whitener


@register
class Full(Dense):
    """Any covariance matrix. Updates are made in whitened coordinates, for good conditioning."""

    name = record_kind = "full"
    record_keys: ClassVar[tuple[str, ...]] = ("root", "whitener", "log_det")
    has_variances = True

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Self:
        root, whitener = summary.root, summary.whitener
        if root is None or whitener is None:
            root = whitener = np.eye(len(summary.deviations))
        return cls.from_correlation(summary.deviations, root, whitener)

    @property
    def parameter_count(self) -> int:
        return self.rank * (self.rank + 1) // 2 - 1

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        return compute_gram(x, axis, batch, on_device=is_on_device(self.root))

    def compute_expected_statistic(self, counts: Array) -> Array:
        return np.diag(counts)

    def compute_mean_square(self, statistic: Array) -> Array:
        return np.add.reduce(get_diagonal(statistic), -1) / self.rank

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        triangle, is_valid = compute_cholesky(statistic)
        factor = self.multiply_root(triangle)
        log_det_change = (factor.log_det - self.log_det) / self.rank
        mean_square = np.maximum(self.compute_mean_square(statistic), TINY)
        return FactorUpdate(factor, 1.0, (np.log(mean_square) - log_det_change) / 2, is_valid)

    def contains_model(self, other: Factor) -> bool:
        return True

    def multiply_root(self, triangle: Array) -> Self:
        """Return the factor whose root is this one times the lower-triangular `triangle`."""
        return replace(
            self,
            root=self.root @ triangle,
            whitener=invert_triangle(triangle) @ self.whitener,
            log_det=self.log_det + 2 * np.log(get_diagonal(triangle)).sum(axis=-1),
        )

    def to_vector(self, origin: Self) -> Array:
        # Every update multiplies the root by a lower triangular matrix, so this product is one too.
        triangle = to_numpy(origin.whiten(self.root, -2))
        log_diagonal = np.log(triangle.diagonal())
        lower_entries = (triangle / triangle.diagonal())[_build_lower_mask(self.rank)]
        return np.concat(
            [2 * (log_diagonal - log_diagonal.mean()), sqrt(2) * lower_entries]
        ) / sqrt(self.rank)

    def from_vector(self, vector: Array) -> Self:
        scaled = vector * sqrt(self.rank)
        log_diagonal, lower_entries = scaled[: self.rank], scaled[self.rank :]
        triangle = np.eye(self.rank)
        triangle[_build_lower_mask(self.rank)] = lower_entries / sqrt(2)
        return self.multiply_root(cast_like(triangle * np.exp(log_diagonal / 2), self.root))


@register
@dataclass(eq=False)
class Shrunk(Full):
    """A full factor whose correlations are multiplied by 1 - `weight`."""

    weight: float = 0.0
    observed_fraction: float = 1.0  # of the scatter that comes from observed cells

    name = record_kind = "shrunk"
    record_keys = (*Full.record_keys, "weight", "share")
    record_attributes = MappingProxyType({"share": "observed_fraction"})
    maximizes_likelihood = False

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Self:
        # The preliminary correlation may be nearly singular, so only its support is used.
        root = summary.root
        if root is None or root.shape[0] == root.shape[1]:
            factor = super().create_factor(replace(summary, root=None))
        else:
            basis = np.linalg.qr(root).Q
            factor = cls.from_correlation(summary.deviations, basis, basis.T)
        return replace(
            factor,
            weight=factor.rank / (factor.rank + summary.fiber_count),
            observed_fraction=summary.observed_fraction,
        )

    @property
    def shrinkage(self) -> float:  # type: ignore[override]
        return self.weight

    def describe(self) -> str:
        return f"shrunk (weight {self.weight:.3g})"

    @property
    def parameter_count(self) -> int:
        return self.rank - 1 + round((1 - self.weight) * self.rank * (self.rank - 1) / 2)

    def count_effective_parameters(self) -> float:
        # The mean leverage of the sample covariance S in C = (1 - weight) S + weight diag S.
        leverage = max(1 - self.weight * float(self.variance_inflation), 0.0)
        return self.rank * (1 + leverage * (self.rank - 1) / 2)

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        xp = get_namespace(statistic)
        variances = xp.vecdot(self.root @ statistic, self.root)
        target = (self.whitener * variances[..., None, :]) @ self.whitener.mT
        # The contribution of the missing cells to the scatter is already shrunk.
        weight = (
            self.weight * self.observed_fraction / (1 - self.weight * (1 - self.observed_fraction))
        )
        shrunk = (1 - weight) * statistic + weight * target
        factor, _, gain, is_valid = Full.update_parameters(self, shrunk, free_scale)
        factor = cast(Self, factor)
        # The new factor whitens `shrunk`, so the mean square of `statistic` follows from that of
        # `target`, which is diagonal in the data's coordinates.
        target_mean_square = np.vecdot(to_numpy(variances), factor.compute_precisions()) / self.rank
        mean_square = (1 - weight * target_mean_square) / (1 - weight)
        mean_square = mean_square if np.all(is_valid) else np.where(is_valid, mean_square, 1)[()]
        # Absorbing the scale here keeps it from drifting between the factors.
        deviation = broadcast_batch_scalars(np.sqrt(mean_square), factor.root)
        scaled = replace(
            factor,
            root=factor.root * deviation,
            whitener=factor.whitener / deviation,
            log_det=factor.log_det + self.rank * np.log(mean_square),
        )
        return FactorUpdate(scaled, 1.0, gain, is_valid)
