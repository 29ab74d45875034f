"""A covariance with its own standard deviation for each cell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...components import register
from ...linalg import Array, cast_like, sum_squares
from ..base import CovarianceStatistics, CovarianceUpdate
from .scaling_basis import ScalingBasis
from .wrapper import CovarianceWrapper

# The block of `log_scales`. Those of the base are not negative.
CELL_BLOCK = -1
# One update changes no log-scale by more than this, as the likelihood is far from quadratic beyond.
MAX_LOG_STEP = 0.5


@register
@dataclass(frozen=True, eq=False)
class CellScaled(CovarianceWrapper):
    """D B D, for the `base` B and a diagonal D whose logarithm is penalized toward zero.

    Attributes:
        log_scales: The diagonal of log D, shaped like an observation. It has no component that B
            can imitate, so its sum is zero.
        penalty: The log-likelihood of each observation loses `penalty` / 2 times the sum of squares
            of `log_scales`.
    """

    log_scales: Array
    penalty: float

    record_kind, record_keys = "cell variance", ("base", "log_scales", "penalty")
    has_monotone_updates = False

    @property
    def log_det_per_cell(self) -> Array:
        return self.base.log_det_per_cell + np.zeros(self.log_scales.shape[: -len(self.shape)])

    def describe_extensions(self) -> dict[str, str]:
        smallest, largest = self.cell_scales.min(), self.cell_scales.max()
        description = f"standard deviations of {smallest:.3g} to {largest:.3g} times the factors'"
        return {**self.base.describe_extensions(), "cell_variance": description}

    @cached_property
    def cell_scales(self) -> Array:
        return np.exp(self.log_scales)

    @cached_property
    def basis(self) -> ScalingBasis:
        return ScalingBasis.from_covariance(self.base)

    @property
    def independent_modes(self) -> tuple[int, ...]:
        return self.base.independent_modes

    def _multiply_cells(self, x: Array, power: int) -> Array:
        """Apply D or its inverse."""
        order, scales = len(self.shape), self.cell_scales**power
        if batch := scales.ndim - order:
            scales = np.expand_dims(scales, tuple(range(batch, x.ndim - order)))
        return x * cast_like(scales, x)

    def whiten(self, x: Array) -> Array:
        return self.base.whiten(self._multiply_cells(x, -1))

    def colorize(self, z: Array) -> Array:
        return self._multiply_cells(self.base.colorize(z), 1)

    def whiten_transposed(self, z: Array) -> Array:
        return self._multiply_cells(self.base.whiten_transposed(z), -1)

    def solve(self, x: Array) -> Array:
        return self._multiply_cells(self.base.solve(self._multiply_cells(x, -1)), -1)

    def apply(self, x: Array) -> Array:
        return self._multiply_cells(self.base.apply(self._multiply_cells(x, 1)), 1)

    def apply_symmetric_root(self, x: Array, inverse: bool) -> Array:
        if inverse:
            return self.base.apply_symmetric_root(self._multiply_cells(x, -1), True)
        return self._multiply_cells(self.base.apply_symmetric_root(x, False), 1)

    def standardize(self, x: Array) -> Array:
        return self.base.standardize(self._multiply_cells(x, -1))

    def compute_deviations(self) -> Array:
        return self.base.compute_deviations() * self.cell_scales

    def compute_variance_inflations(self) -> Array:
        return self.base.compute_variance_inflations()

    def compute_precision_column(self, cell: Sequence[int]) -> Array:
        return self.base.compute_precision_column(cell)

    def compute_precision_blocks(self, cells: Array) -> Array:
        scales = self.cell_scales.take(cells)
        return self.base.compute_precision_blocks(cells) / (scales[:, :, None] * scales[:, None, :])

    @property
    def blocks(self) -> list[int]:
        return [*self.base.blocks, CELL_BLOCK]

    @property
    def parameter_count(self) -> int:
        information = self.basis.information
        leverages = information / (information + self.penalty) * self.basis.is_free
        return self.base.parameter_count + round(leverages.sum() / np.prod(self.batch_shape))

    @property
    def penalty_per_cell(self) -> Array:
        batch = self.log_scales.ndim - len(self.shape)
        return self.penalty * sum_squares(self.log_scales, batch) / (2 * self.rank)

    @property
    def min_block_cell_count(self) -> int:
        return self.base.min_block_cell_count

    def prepare_residuals(self, x: Array, deferred: int | None = None) -> Array:
        return self._multiply_cells(x, -1)

    def sum_statistics(self, x: Array, blocks: Sequence[int], batch: int = 0) -> list[Array]:
        """The statistic of the cells is y ∘ B⁻¹y and y², stacked, for y = D⁻¹x."""
        base, base_blocks = self.base, _list_base_blocks(blocks)
        sums = base.sum_statistics(base.prepare_residuals(x), base_blocks, batch)
        if CELL_BLOCK not in blocks:
            return sums
        axes = tuple(range(batch, x.ndim - len(self.shape)))
        products = [(x * y).sum(axes) for y in (base.with_scale(1.0).solve(x), x)]
        return [*sums, np.stack(products, axis=batch)]

    def average_statistics(
        self, means: Sequence[Array], blocks: Sequence[int], deferred: int | None = None
    ) -> CovarianceStatistics:
        if CELL_BLOCK not in blocks:
            return self.base.average_statistics(means, blocks)
        mean_square, by_block = self.base.average_statistics(means[:-1], _list_base_blocks(blocks))
        return CovarianceStatistics(mean_square, {**by_block, CELL_BLOCK: means[-1] * self.rank})

    def update_parameters(
        self, statistics: Mapping[int, Array], free_scale: bool
    ) -> CovarianceUpdate[Self]:
        base_statistics = {block: statistics[block] for block in _list_base_blocks(statistics)}
        base, gain, is_valid, failed_block = self.base.update_parameters(
            base_statistics, free_scale
        )
        log_scales = self.log_scales
        if CELL_BLOCK in statistics:
            step, step_gain = self._compute_scoring_step(statistics[CELL_BLOCK])
            log_scales, gain = log_scales + step, gain + step_gain
        updated = replace(self, base=base, log_scales=log_scales)
        return CovarianceUpdate(updated, gain, is_valid, failed_block)

    def _compute_scoring_step(self, statistic: Array) -> tuple[Array, Array]:
        """Return the change of `log_scales`, and its gain per cell."""
        basis, axes = self.basis, tuple(range(-len(self.shape), 0))
        products, squares = np.unstack(statistic, axis=-len(self.shape) - 1)
        gradient = basis.to_tensor(basis.to_coefficients(products - self.penalty * self.log_scales))
        damping = (self._compute_curvatures(squares) / basis.cell_information).clip(1) ** -0.5
        coefficients = basis.to_coefficients(damping * gradient)
        step = damping * basis.to_tensor(coefficients / (basis.information + self.penalty))
        step = basis.to_tensor(basis.to_coefficients(step))
        gain = (step * gradient).sum(axes) / (2 * self.rank)
        excess = (abs(step).max(axes, keepdims=True) / MAX_LOG_STEP).clip(1)
        return step / excess, gain

    def _compute_curvatures(self, squares: Array) -> Array:
        """Return the observed curvature in each cell's log-scale, from its mean square.

        It exceeds the information of the basis where a cell varies more than the model says, or
        where the base is far from separable.
        """
        variances = self.base.with_scale(1.0).compute_deviations() ** 2
        ratios = squares / np.where(variances > 0, variances, np.inf)
        return 1 + ratios * self.base.compute_variance_inflations()

    @cached_property
    def _metric(self) -> Array:
        return np.sqrt(2 * (self.basis.information + self.penalty) / self.rank)

    def to_vector(self, origin: Self) -> Array:
        change = origin.basis.to_coefficients(self.log_scales - origin.log_scales)
        return np.concat([origin._metric * change, self.base.to_vector(origin.base)], axis=None)

    def from_vector(self, vector: Array) -> Self:
        change, base_vector = np.split(vector, [self._metric.size])
        coefficients = self.basis.is_free * change.reshape(self._metric.shape) / self._metric
        return replace(
            self,
            base=self.base.from_vector(base_vector),
            log_scales=self.log_scales + self.basis.to_tensor(coefficients),
        )

    def compute_amplification(self, start: Self) -> tuple[Array, int | None]:
        return self.base.compute_amplification(start.base)


def _list_base_blocks(blocks: Iterable[int]) -> list[int]:
    return [block for block in blocks if block != CELL_BLOCK]
