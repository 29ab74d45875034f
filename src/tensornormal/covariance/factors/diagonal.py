"""Factors with no correlation."""

from math import sqrt
from typing import Self

import numpy as np

from ...components import register
from ...linalg import Array, broadcast_along_axis, compute_slice_products
from .base import Factor, FactorUpdate, ModeSummary


@register
class Identity(Factor):
    """Independent slices of equal variance."""

    name = record_kind = "identity"
    record_keys = ("size",)
    is_identity = True
    is_uncorrelated = True
    log_det = 0.0

    def __init__(self, size: int) -> None:
        self.size = self.rank = size

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Self:
        return cls(len(summary.positions))

    def whiten(self, x: Array, axis: int) -> Array:
        return x

    def colorize(self, z: Array, axis: int) -> Array:
        return z

    whiten_transposed = colorize

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return x

    def extend_to(self, positions: Array) -> Identity:
        return Identity(len(positions))

    def compute_variances(self) -> Array:
        return np.ones(self.size)

    compute_precisions = compute_variances


@register
class Diagonal(Factor):
    """Independent slices, each with its own variance."""

    name = record_kind = "diagonal"
    record_keys = ("deviations",)
    is_uncorrelated = True
    has_variances = True

    def __init__(self, deviations: Array) -> None:
        self.deviations = deviations
        self.size = self.rank = deviations.shape[-1]
        self.log_det = 2 * np.log(deviations).sum(axis=-1)

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Self:
        return cls(summary.deviations)

    def whiten(self, x: Array, axis: int) -> Array:
        return x * broadcast_along_axis(1 / self.deviations, axis, x)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self.whiten(z, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return z * broadcast_along_axis(self.deviations, axis, z)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return self.whiten(x, axis) if inverse else self.colorize(x, axis)

    def compute_variances(self) -> Array:
        return self.deviations**2

    def compute_precisions(self) -> Array:
        return self.deviations**-2

    @property
    def parameter_count(self) -> int:
        return self.size - 1

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        return compute_slice_products(x, axis, 0, batch)

    def compute_expected_statistic(self, counts: Array) -> Array:
        return counts * self.compute_variances()

    def compute_mean_square(self, statistic: Array) -> Array:
        return np.vecdot(statistic, self.compute_precisions()) / self.size

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        is_valid = ((statistic > 0) & (statistic < np.inf)).all(axis=-1)
        statistic = np.where(is_valid[..., None], statistic, self.compute_variances())
        factor = Diagonal(np.sqrt(statistic))
        log_det_change = (factor.log_det - self.log_det) / self.size
        return FactorUpdate(
            factor,
            1.0,
            (np.log(self.compute_mean_square(statistic)) - log_det_change) / 2,
            is_valid,
        )

    def to_vector(self, origin: Self) -> Array:
        log_ratios = np.log(self.compute_variances() * origin.compute_precisions())
        return (log_ratios - log_ratios.mean()) / sqrt(self.size)

    def from_vector(self, vector: Array) -> Diagonal:
        return Diagonal(self.deviations * np.exp(vector * sqrt(self.size) / 2))
