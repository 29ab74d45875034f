"""The covariance of a whole observation: a scale times one factor for each mode."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from types import MappingProxyType
from typing import Self

import numpy as np

from ..components import LOG_LINK, Parameter, register
from ..linalg import (
    Array,
    broadcast_batch_scalars,
    cast_like,
    compute_outer_product,
    get_namespace,
    multiply_axis,
    sum_squares,
)
from ..linalg.banded import multiply_banded_matrix
from .base import Covariance, CovarianceStatistics, CovarianceUpdate, SeparableCovariance
from .factors.base import Factor
from .factors.dense import Dense
from .factors.diagonal import Identity

# Below this variance inflation, a dense mode that is updated alone has its Gram matrix whitened,
# rather than the residuals. The round-off of that method grows with the inflation.
MAX_DEFERRED_INFLATION = {"float64": 1e3, "float32": 30.0}
# A block of residuals has this many times the cells of the largest Gram matrix.
BLOCK_TO_GRAM_RATIO = 8
# Whitening in float32 needs variances within this range, and an amplification below the second.
MAX_FLOAT32_VARIANCE_RANGE, MAX_FLOAT32_AMPLIFICATION = 1e24, 1e8
# A mode is responsible for an amplification if its unevenness, in nats, exceeds this.
MIN_RESPONSIBLE_UNEVENNESS = 5.0
# `solve` builds a factor's precision matrix up to this size, for this many cells per entry.
MAX_PRECISION_MATRIX_SIZE, MIN_CELLS_PER_PRECISION_ENTRY = 200, 20


@register
@dataclass(frozen=True, eq=False)
class Kronecker(SeparableCovariance):
    """Each factor is one block of parameters."""

    factors: tuple[Factor, ...]
    scale: Array = 1.0
    support_tolerance: float = Covariance.support_tolerance

    record_kind, record_keys = "kronecker", ("factors", "scale", "slack")
    record_attributes = MappingProxyType({"slack": "support_tolerance"})

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.size for factor in self.factors)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(factor.rank for factor in self.factors)

    @cached_property
    def rank(self) -> int:
        """The dimension of the support."""
        return prod(self.ranks)

    @cached_property
    def batch_shape(self) -> tuple[int, ...]:
        return max(
            [np.shape(self.scale), *(factor.batch_shape for factor in self.factors)], key=len
        )

    @cached_property
    def log_det_per_cell(self) -> Array:
        return np.log(self.scale) + sum(factor.log_det / factor.rank for factor in self.factors)

    @cached_property
    def is_singular(self) -> bool:
        return self.ranks != self.shape

    @property
    def is_uncorrelated(self) -> bool:
        return all(factor.is_uncorrelated for factor in self.factors)

    @property
    def independent_modes(self) -> tuple[int, ...]:
        return tuple(mode for mode, factor in enumerate(self.factors) if factor.is_uncorrelated)

    def with_device(self, device_array: Array, min_size: int = 0) -> Self:
        factors = (
            factor.with_device(device_array) if factor.size >= min_size else factor
            for factor in self.factors
        )
        return replace(self, factors=tuple(factors))

    def with_scale(self, scale: Array) -> Self:
        return self._with_parameters(self.factors, scale)

    def _with_parameters(self, factors: tuple[Factor, ...], scale: Array) -> Self:
        """`factors` have the same structures, so each update need not recompute the sizes."""
        updated = type(self)(factors, scale, self.support_tolerance)
        vars(updated).update(shape=self.shape, ranks=self.ranks, rank=self.rank, blocks=self.blocks)
        return updated

    def whiten(self, x: Array, skip: int | None = None) -> Array:
        """Apply W in every mode except `skip`. White noise is returned without a copy."""
        z = self._apply_scale(x, -0.5)
        for axis, factor in self.iterate_factors(skip):
            z = factor.whiten(z, axis)
        return z

    def colorize(self, z: Array) -> Array:
        """Apply L, the inverse of `whiten`."""
        for axis, factor in self.iterate_factors():
            z = factor.colorize(z, axis)
        return self._apply_scale(z, 0.5)

    def whiten_transposed(self, z: Array) -> Array:
        for axis, factor in self.iterate_factors():
            z = factor.whiten_transposed(z, axis)
        return self._apply_scale(z, -0.5)

    def solve(self, x: Array) -> Array:
        """Apply the precision."""
        for axis, factor in self.iterate_factors():
            uses_matrix = (
                factor.size <= MAX_PRECISION_MATRIX_SIZE
                and prod(x.shape)
                > MIN_CELLS_PER_PRECISION_ENTRY * factor.size**2 * prod(factor.batch_shape)
                and not factor.is_uncorrelated
            )
            x = (
                multiply_banded_matrix(x, factor.precision_matrix, factor.precision_bandwidth, axis)
                if uses_matrix
                else factor.solve(x, axis)
            )
        return self._apply_scale(x, -1)

    def apply(self, x: Array) -> Array:
        """Apply the covariance."""
        for axis, factor in self.iterate_factors():
            x = factor.apply(x, axis)
        return self._apply_scale(x, 1)

    def apply_symmetric_root(self, x: Array, inverse: bool) -> Array:
        """Apply the factors' symmetric roots, or their inverses, which keep the shape."""
        x = x * float(self.scale ** (-0.5 if inverse else 0.5))
        for axis, factor in self.iterate_factors():
            x = factor.apply_symmetric_root(x, axis, inverse)
        return x

    def standardize(self, x: Array) -> Array:
        """Whiten, keeping the shape, independently of units and of an arbitrary slice order."""
        z = self._apply_scale(x, -0.5)
        for axis, factor in self.iterate_factors():
            z = factor.standardize(z, axis)
        return z

    def project(self, x: Array) -> Array:
        """Remove the component outside the support."""
        for axis, factor in self.iterate_factors():
            x = factor.project(x, axis)
        return x

    def project_orthogonally(self, x: Array) -> Array:
        """Project orthogonally on the support. `project` is oblique, to hold in any units."""
        for axis, factor in self.iterate_factors():
            if (inner := factor.nonconstant_factor).rank == inner.size:  # whole slices are null
                x = factor.project(x, axis)
            elif (basis := factor.support_basis) is not None:
                x = multiply_axis(multiply_axis(x, basis.T, axis), basis, axis)
        return x

    def compute_deviations(self) -> Array:
        """Return the standard deviation of each cell."""
        deviations = compute_outer_product(
            np.sqrt(factor.compute_variances()) for factor in self.factors
        )
        return self._apply_scale(
            np.broadcast_to(deviations, self.batch_shape + self.shape).copy(), 0.5
        )

    def compute_variance_inflations(self) -> Array:
        return compute_outer_product(
            factor.compute_precisions() * factor.compute_variances() for factor in self.factors
        )

    def compute_precision_column(self, cell: Sequence[int]) -> Array:
        columns = []
        for factor, index in zip(self.factors, cell, strict=True):
            deviations = np.sqrt(factor.compute_variances())
            columns.append(
                factor.solve((np.arange(factor.size) == index) * deviations, -1) * deviations
            )
        return compute_outer_product(columns)

    def compute_precision_blocks(self, cells: Array) -> Array:
        if any(size > cells.shape[1] for size in self.shape):
            return super().compute_precision_blocks(cells)
        blocks = np.full((*cells.shape, cells.shape[1]), 1 / self.scale)
        indices = np.unravel_index(cells.clip(0), self.shape)
        for factor, mode_indices in zip(self.factors, indices, strict=True):
            for block, rows in zip(blocks, mode_indices, strict=True):
                block *= factor.precision_matrix.take(rows, 1).take(rows, 0)
        return blocks

    @cached_property
    def blocks(self) -> list[int]:
        return [mode for mode, factor in enumerate(self.factors) if factor.parameter_count]

    @property
    def parameter_count(self) -> int:
        return sum(factor.parameter_count for factor in self.factors)

    @property
    def maximizes_likelihood(self) -> bool:
        return all(factor.maximizes_likelihood for factor in self.factors)

    @property
    def min_block_cell_count(self) -> int:
        dense_ranks = (factor.rank for factor in self.factors if factor.is_dense)
        return BLOCK_TO_GRAM_RATIO * max(dense_ranks, default=0) ** 2

    def select_deferred_block(self, blocks: Sequence[int], dtype: str) -> int | None:
        if len(blocks) != 1 or not (factor := self.factors[blocks[0]]).is_dense:
            return None
        return (
            blocks[0] if np.all(factor.variance_inflation < MAX_DEFERRED_INFLATION[dtype]) else None
        )

    def prepare_residuals(self, x: Array, deferred: int | None = None) -> Array:
        """Whiten the modes that have dense factors."""
        for axis, factor in self.iterate_factors(deferred):
            if factor.is_dense:
                x = factor.whiten(x, axis)
        return x

    def sum_statistics(
        self, x: Array, blocks: Sequence[int], batch: int = 0, axes: Sequence[int] = ()
    ) -> list[Array]:
        axes = axes or range(-len(self.factors), 0)

        def whiten_structured(y: Array, modes: Iterable[int]) -> Array:
            for mode in modes:
                if not self.factors[mode].is_dense:
                    y = self.factors[mode].whiten(y, axes[mode])
            return y

        def sum_by_halves(y: Array, modes: Sequence[int]) -> list[Array]:
            """Each mode's statistic needs all other modes whitened, so halves share that work."""
            if len(modes) == 1:
                return [self.factors[modes[0]].compute_statistic(y, axes[modes[0]], batch)]
            first, second = modes[: len(modes) // 2], modes[len(modes) // 2 :]
            statistics = sum_by_halves(whiten_structured(y, second), first)
            return statistics + sum_by_halves(whiten_structured(y, first), second)

        x = whiten_structured(x, (mode for mode in range(len(self.factors)) if mode not in blocks))
        return sum_by_halves(x, blocks) if blocks else [np.asarray(sum_squares(x, batch))]

    def average_statistics(
        self, means: Sequence[Array], blocks: Sequence[int], deferred: int | None = None
    ) -> CovarianceStatistics:
        """Return the statistic of an average fiber for each mode in `blocks`."""
        if not blocks:
            return CovarianceStatistics(means[0], {})
        by_mode = {mode: mean * self.ranks[mode] for mode, mean in zip(blocks, means, strict=True)}
        if deferred is not None:
            factor = self.factors[deferred]
            by_mode[deferred] = factor.whiten(factor.whiten(by_mode[deferred], -1), -2)
        mean_square = self.factors[blocks[0]].compute_mean_square(by_mode[blocks[0]])
        return CovarianceStatistics(mean_square, by_mode)

    def update_parameters(
        self, statistics: Mapping[int, Array], free_scale: bool
    ) -> CovarianceUpdate[Self]:
        factors, scale, gain = list(self.factors), self.scale, 0.0
        is_valid, failed_mode = np.True_, None
        for mode, statistic in statistics.items():
            update = factors[mode].update_parameters(statistic, free_scale)
            factors[mode], gain, ratio = update.factor, gain + update.gain, update.mean_square
            if update.is_valid is not True and not np.all(update.is_valid):
                failed_mode = mode if failed_mode is None else failed_mode
                is_valid, ratio = is_valid & update.is_valid, np.where(update.is_valid, ratio, 1)
            scale = scale * ratio if free_scale else scale
        updated = self._with_parameters(tuple(factors), scale)
        return CovarianceUpdate(updated, gain, is_valid, failed_mode)

    def to_vector(self, origin: Self) -> Array:
        pairs = zip(self.factors, origin.factors, strict=True)
        return np.concat([factor.to_vector(start) for factor, start in pairs])

    @cached_property
    def _vector_boundaries(self) -> Array:
        return np.cumsum([len(factor.to_vector(factor)) for factor in self.factors])[:-1]

    def from_vector(self, vector: Array) -> Self:
        pairs = zip(self.factors, np.split(vector, self._vector_boundaries), strict=True)
        return replace(
            self, factors=tuple(factor.from_vector(segment) for factor, segment in pairs)
        )

    def compute_amplification(self, start: Self) -> tuple[Array, int | None]:
        pairs = list(zip(self.factors, start.factors, strict=True))
        by_mode = [
            np.vecdot(new.compute_precisions(), old.compute_variances()) / new.rank
            for new, old in pairs
        ]
        with np.errstate(over="ignore", divide="ignore"):
            total = prod(by_mode) * np.divide(start.scale, self.scale)
        if np.ndim(total):
            return total, None
        # Scale moves freely between the factors, so compare their scale-free unevenness.
        unevenness = [
            np.log(amplification) + (new.log_det - old.log_det) / new.rank
            for amplification, (new, old) in zip(by_mode, pairs, strict=True)
        ]
        is_uneven = max(unevenness) > MIN_RESPONSIBLE_UNEVENNESS
        return float(total), unevenness.index(max(unevenness)) if is_uneven else None

    def suits_float32(self) -> bool:
        variances = [factor.compute_variances() for factor in self.factors]
        ranges = (float(max(values.max(), 1 / values[values > 0].min())) for values in variances)
        amplification = prod(float(factor.variance_inflation) for factor in self.factors)
        return (
            prod(ranges) < MAX_FLOAT32_VARIANCE_RANGE and amplification < MAX_FLOAT32_AMPLIFICATION
        )

    def list_parameters(self) -> Iterator[Parameter]:
        scale = self.scale * prod(factor.compute_average_variance() for factor in self.factors)
        error_multiplier = 1 / (1 - max(factor.shrinkage for factor in self.factors))
        yield Parameter(
            "scale", np.expand_dims(scale, -1), LOG_LINK, error_multiplier=error_multiplier
        )
        for mode in self.blocks:
            yield from (
                replace(parameter, mode=mode) for parameter in self.factors[mode].list_parameters()
            )

    def contains_model(self, other: Covariance) -> bool:
        pairs = zip(self.factors, other.separable_part.factors, strict=True)
        return other.is_separable and all(
            factor.contains_model(other_factor) for factor, other_factor in pairs
        )

    def _apply_scale(self, x: Array, power: float) -> Array:
        """Multiply `x` by the scale raised to `power`."""
        if isinstance(self.scale, float) and self.scale == 1:
            return x
        return x * broadcast_batch_scalars(self.scale**power, x)


def build_white_noise(shape: Iterable[int]) -> Kronecker:
    return Kronecker(tuple(map(Identity, shape)))


def build_differentiable_covariance(
    covariance: SeparableCovariance, matrices: Iterable[Array], scale: Array
) -> Kronecker:
    """Rebuild `covariance` from its factor `matrices` and `scale`, in differentiable steps."""
    factors: list[Factor] = []
    for factor, matrix in zip(covariance.factors, matrices, strict=True):
        # The whitened matrix is near I, for any units and rank.
        xp = get_namespace(matrix)
        whitener = cast_like(factor.whiten(np.eye(factor.size), -2), matrix)
        whitened = whitener @ matrix @ whitener.mT * (1 if factors else scale)
        root = xp.linalg.cholesky((whitened + whitened.mT) / 2)
        log_det = 2 * xp.sum(xp.log(xp.linalg.diagonal(root))) + factor.log_det
        factors.append(Dense(factor.build_root_matrix(), xp.linalg.solve(root, whitener), log_det))
    return Kronecker(tuple(factors))
