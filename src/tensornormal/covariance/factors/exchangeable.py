"""The same correlation between every pair of slices."""

from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ...components import register
from ...linalg import Array, broadcast_batch_scalars, get_namespace, sum_squares
from .base import ModeSummary, UniformPrecision
from .one_parameter import LossTerms, OneParameterFactor


@register
class Exchangeable(OneParameterFactor):
    """A factor with one eigenvalue for the slices' average, and one for all their contrasts."""

    name = record_kind = "exchangeable"
    record_keys = ("size", "coordinate")
    record_attributes = MappingProxyType({"coordinate": "unconstrained_rho"})

    def __init__(self, size: int, unconstrained_rho: Array = 0.0) -> None:
        self.size = self.rank = size
        self.unconstrained_rho = unconstrained_rho
        self._average_eigenvalue, self._contrast_eigenvalue = self._compute_eigenvalues(
            unconstrained_rho
        )
        self.rho = 1 - self._contrast_eigenvalue
        self.log_det = np.log(self._average_eigenvalue) + (size - 1) * np.log(
            self._contrast_eigenvalue
        )

    def _compute_eigenvalues(self, unconstrained_rho: Any) -> tuple[Any, Any]:
        ratio = np.exp(2 * unconstrained_rho)
        contrast = self.size / (ratio + (self.size - 1))
        return ratio * contrast, contrast

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Self:
        return cls(len(summary.positions))

    def with_unconstrained_rho(self, unconstrained_rho: Array) -> Self:
        return type(self)(self.size, unconstrained_rho)

    def extend_to(self, positions: Array) -> Exchangeable | None:
        size = len(positions)
        ratio = (1 + (size - 1) * self.rho) / self._contrast_eigenvalue
        is_determined = np.all(ratio > 0) and self.size > 1
        return Exchangeable(size, np.log(ratio) / 2) if is_determined else None

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        power = -0.5 if inverse else 0.5
        average = get_namespace(x).mean(x, axis=axis, keepdims=True)
        contrasts = (x - average) * broadcast_batch_scalars(self._contrast_eigenvalue**power, x)
        return contrasts + average * broadcast_batch_scalars(self._average_eigenvalue**power, x)

    def whiten(self, x: Array, axis: int) -> Array:
        return self.apply_symmetric_root(x, axis, inverse=True)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self.whiten(z, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return self.apply_symmetric_root(z, axis, inverse=False)

    def compute_precisions(self) -> Array:
        precision = (
            1 / self._average_eigenvalue + (self.size - 1) / self._contrast_eigenvalue
        ) / self.size
        return np.multiply.outer(precision, np.ones(self.size))

    def get_uniform_precision(self) -> UniformPrecision | None:
        diagonal = 1 / self._contrast_eigenvalue
        constant = (1 / self._average_eigenvalue - diagonal) / self.size
        return UniformPrecision(np.arange(self.size), diagonal, constant) if self.size > 1 else None

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        average = get_namespace(x).mean(x, axis=axis, keepdims=True)
        sums_of_squares = self.size * sum_squares(average, batch), sum_squares(x - average, batch)
        return np.stack(sums_of_squares, axis=-1)

    def compute_expected_statistic(self, counts: Array) -> Array:
        return counts[0] * np.array(
            [self._average_eigenvalue, (self.size - 1) * self._contrast_eigenvalue]
        )

    def build_loss_terms(self, statistic: Array) -> LossTerms:
        def compute_terms(candidates: Array) -> tuple[Array, Array]:
            average, contrast = self._compute_eigenvalues(candidates)
            return (
                (np.log(average) + (self.size - 1) * np.log(contrast)) / self.size,
                (statistic[..., :1] / average + statistic[..., 1:] / contrast) / self.size,
            )

        return compute_terms
