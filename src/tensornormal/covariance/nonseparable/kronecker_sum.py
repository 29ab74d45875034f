"""The sum of two Kronecker products, which one basis for each mode diagonalizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Self

import numpy as np

from ...linalg import (
    Array,
    cast_like,
    compute_gram,
    compute_slice_products,
    multiply_axis,
    reshape_array,
    sum_squares,
)
from ..base import Covariance, CovarianceStatistics, CovarianceUpdate, SeparableCovariance
from ..factors.base import Factor
from ..kronecker import BLOCK_TO_GRAM_RATIO, Kronecker
from .charts import MIN_SHARE
from .pair import FactorPair
from .precision_blocks import compute_blocks
from .scoring import ScoringStep
from .spectrum import TERMS, Spectrum


@dataclass(frozen=True, eq=False)
class KroneckerSum(Covariance):
    """`scale` times the sum of two terms: an entry of `weights` times a factor of each pair.

    Block k holds both factors of mode k, and the weights. If no factor has parameters, the only
    block holds the weights.
    """

    pairs: tuple[FactorPair, ...]
    weights: tuple[Array, ...]
    scale: Array = 1.0
    support_tolerance: float = Covariance.support_tolerance

    has_monotone_updates = False
    record_keys = ("pairs", "weights", "scale", "support_tolerance")

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.pairs, self.weights)

    def _with_spectrum(self, spectrum: Spectrum, scale: Array) -> Self:
        updated = type(self)(spectrum.pairs, spectrum.weights, scale, self.support_tolerance)
        vars(updated).update(
            spectrum=spectrum, shape=self.shape, ranks=self.ranks, blocks=self.blocks
        )
        return updated

    def with_scale(self, scale: Array) -> Self:
        return self._with_spectrum(self.spectrum, scale)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(pair.reference.size for pair in self.pairs)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(pair.reference.rank for pair in self.pairs)

    @cached_property
    def separable_part(self) -> SeparableCovariance:
        """The first term, which may be nearly singular."""
        return self._build_term(0)

    def list_terms(self) -> list[SeparableCovariance]:
        return [self._build_term(term) for term in TERMS]

    def _build_term(self, term: int) -> Kronecker:
        factors = tuple(pair.embed(pair.project_factor(term)) for pair in self.pairs)
        return Kronecker(factors, self.scale * self.weights[term], self.support_tolerance)

    def approximate_separably(self) -> SeparableCovariance:
        pairs = zip(self.pairs, self.spectrum.fit_product(), strict=True)
        factors = tuple(pair.embed(pair.build_factor(values)) for pair, values in pairs)
        return Kronecker(factors, self.scale, self.support_tolerance)

    def transform_factors(self, mode: int, transform: Callable[[Factor], Factor]) -> Self:
        pair, pairs = self.pairs[mode], list(self.pairs)
        reference = transform(pair.reference)
        factors = (transform(pair.embed(factor)).nonconstant_factor for factor in pair.factors)
        pairs[mode] = FactorPair(reference, tuple(factors))
        return replace(self, pairs=tuple(pairs))

    def diagonalize_terms(self) -> tuple[SeparableCovariance, Array]:
        return self._basis, self._deviations**2

    @cached_property
    def _basis(self) -> Kronecker:
        """Its whitener maps an observation to the joint basis."""
        return Kronecker(tuple(pair.embed(pair.basis.factor) for pair in self.pairs))

    @cached_property
    def _reference(self) -> Kronecker:
        return Kronecker(tuple(pair.reference for pair in self.pairs))

    @property
    def independent_modes(self) -> tuple[int, ...]:
        return tuple(mode for mode, pair in enumerate(self.pairs) if pair.is_uncorrelated)

    @cached_property
    def _mode_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.pairs), 0))

    @cached_property
    def log_det_per_cell(self) -> Array:
        return np.log(self.scale) + self.spectrum.log_det_per_cell

    # Products

    def _multiply_cells(self, x: Array, tensor: Array) -> Array:
        """Multiply each observation by `tensor`, which may have a batch axis."""
        batch_shape = tensor.shape[: -len(self.pairs)]
        padding = [1] * (x.ndim - tensor.ndim) if batch_shape else []
        return x * cast_like(tensor.reshape(*batch_shape, *padding, *self.ranks), x)

    @cached_property
    def _deviations(self) -> Array:
        """The standard deviations in the joint basis."""
        deviation = np.sqrt(self.scale)
        return np.sqrt(self.spectrum.values) * np.expand_dims(deviation, self._mode_axes)

    def whiten(self, x: Array) -> Array:
        return self._multiply_cells(self._basis.whiten(x), 1 / self._deviations)

    def colorize(self, z: Array) -> Array:
        return self._basis.colorize(self._multiply_cells(z, self._deviations))

    def whiten_transposed(self, z: Array) -> Array:
        return self._basis.whiten_transposed(self._multiply_cells(z, 1 / self._deviations))

    def solve(self, x: Array) -> Array:
        basis = self._basis
        return basis.whiten_transposed(self._multiply_cells(basis.whiten(x), self._deviations**-2))

    def apply(self, x: Array) -> Array:
        for axis, factor in self._basis.iterate_factors():
            x = factor.whiten(factor.apply(x, axis), axis)
        return self._basis.colorize(self._multiply_cells(x, self._deviations**2))

    def _rotate(self, z: Array, inverse: bool = False) -> Array:
        """Rotate whitened values from the joint basis to that of the reference factors."""
        for axis, pair in zip(self._mode_axes, self.pairs, strict=True):
            if not pair.is_uncorrelated:
                z = multiply_axis(z, pair.rotation.mT if inverse else pair.rotation, axis)
        return z

    def apply_symmetric_root(self, x: Array, inverse: bool) -> Array:
        """The root is symmetric only if the covariance equals that of the reference factors."""
        reference = self._reference
        if inverse:
            return reference.apply_symmetric_root(
                reference.colorize(self._rotate(self.whiten(x))), True
            )
        return self.colorize(
            self._rotate(reference.whiten(reference.apply_symmetric_root(x, False)), True)
        )

    def standardize(self, x: Array) -> Array:
        z = self.whiten(x)
        for axis, pair in zip(self._mode_axes, self.pairs, strict=True):
            reference = pair.reference
            if pair.is_uncorrelated:
                z = reference.standardize(reference.colorize(z, axis), axis)
            else:
                matrix = reference.standardize(reference.colorize(pair.rotation, -2), -2)
                z = multiply_axis(z, matrix, axis)
        return z

    def project(self, x: Array) -> Array:
        return self._reference.project(x)

    def project_orthogonally(self, x: Array) -> Array:
        return self._reference.project_orthogonally(x)

    # Entries

    def _compute_diagonal(self, inverse: bool) -> Array:
        """Return the diagonal of the covariance or of the precision, without the scale."""
        diagonal = 1 / self.spectrum.values if inverse else self.spectrum.values
        for axis, pair, factor in zip(
            self._mode_axes, self.pairs, self._basis.factors, strict=True
        ):
            operator = factor.whiten_transposed if inverse else factor.colorize
            if pair.is_uncorrelated:
                multipliers = operator(np.ones(factor.rank), -1).reshape(-1, *[1] * (-axis - 1))
                diagonal = operator(diagonal, axis) * multipliers
            else:
                identity = np.eye(factor.rank) * np.ones((*factor.batch_shape, 1, 1))
                diagonal = multiply_axis(diagonal, operator(identity, -2) ** 2, axis)
        return diagonal

    @cached_property
    def _unscaled_variances(self) -> Array:
        return self._compute_diagonal(False)

    def compute_deviations(self) -> Array:
        deviation = np.expand_dims(np.sqrt(self.scale), self._mode_axes)
        return np.sqrt(self._unscaled_variances) * deviation

    def compute_variance_inflations(self) -> Array:
        return self._unscaled_variances * self._compute_diagonal(True)

    def compute_precision_blocks(self, cells: Array) -> Array:
        blocks = compute_blocks(self._basis, self._deviations**-2, cells)
        return super().compute_precision_blocks(cells) if blocks is None else blocks

    # Estimation

    @cached_property
    def blocks(self) -> list[int]:
        modes = [mode for mode, pair in enumerate(self.pairs) if pair.parameter_count]
        return modes or [len(self.pairs)]

    @property
    def parameter_count(self) -> int:
        return 1 + sum(pair.parameter_count for pair in self.pairs) - self.redundancy_count

    @property
    def redundancy_count(self) -> int:
        """The dimension of the changes of the terms that keep their sum, apart from scales.

        If they differ on two modes only, A ⊗ B + C ⊗ D equals (A + tC) ⊗ B + C ⊗ (D - tB).
        """
        pairs = [pair for pair in self.pairs if not pair.is_shared]
        if len(pairs) != len(TERMS):
            return 0
        return sum(pairs[0].can_absorb(term) and pairs[1].can_absorb(1 - term) for term in TERMS)

    @property
    def maximizes_likelihood(self) -> bool:
        return all(factor.maximizes_likelihood for pair in self.pairs for factor in pair.factors)

    @property
    def min_block_cell_count(self) -> int:
        gram_sizes = (self.ranks[mode] ** 2 for mode in self._list_correlated_modes(self.blocks))
        return BLOCK_TO_GRAM_RATIO * max([self.rank, *gram_sizes])

    def _list_correlated_modes(self, blocks: Sequence[int]) -> list[int]:
        return [
            mode
            for mode, pair in enumerate(self.pairs)
            if mode in blocks and not pair.is_uncorrelated
        ]

    def prepare_residuals(self, x: Array, deferred: int | None = None) -> Array:
        return self._basis.whiten(x)

    def sum_statistics(self, x: Array, blocks: Sequence[int], batch: int = 0) -> list[Array]:
        """A block has each term's Gram matrix, flattened. The first starts with the squares."""
        spectrum, batch_shape = self.spectrum, x.shape[:batch]
        if not blocks:
            return [np.asarray(sum_squares(self._multiply_cells(x, spectrum.values**-0.5), batch))]
        rows = reshape_array(x, *batch_shape, -1, self.rank)
        segments: dict[int, list[Array]] = {
            block: [np.empty((*batch_shape, 0))] for block in blocks
        }
        segments[blocks[0]].append(compute_slice_products(rows, -1, batch=batch))
        if modes := self._list_correlated_modes(blocks):
            for multipliers in spectrum.gradient_multipliers:
                weighted = self._multiply_cells(x, multipliers)
                for mode in modes:
                    gram = compute_gram(weighted, self._mode_axes[mode], batch)
                    segments[mode].append(gram.reshape(*batch_shape, -1))
        return [np.concat(segments[block], axis=-1) for block in blocks]

    def _read_squares(self, statistic: Array) -> Array:
        return self.rank * statistic[..., : self.rank].reshape(*statistic.shape[:-1], *self.ranks)

    def average_statistics(
        self, means: Sequence[Array], blocks: Sequence[int], deferred: int | None = None
    ) -> CovarianceStatistics:
        if not blocks:
            return CovarianceStatistics(means[0], {})
        mean_square = self.spectrum.average(self._read_squares(means[0]) / self.spectrum.values)
        return CovarianceStatistics(mean_square, dict(zip(blocks, means, strict=True)))

    def update_parameters(
        self, statistics: Mapping[int, Array], free_scale: bool
    ) -> CovarianceUpdate[Self]:
        """Take one step of Fisher scoring in the given blocks together."""
        if not statistics:
            return CovarianceUpdate(self, 0.0)
        blocks = list(statistics)
        is_valid = np.isfinite(sum(statistic.sum(axis=-1) for statistic in statistics.values()))
        if not np.all(is_valid):
            statistics = {
                block: np.where(np.expand_dims(is_valid, -1), statistic, 0)
                for block, statistic in statistics.items()
            }
        grams = {}
        for mode in self._list_correlated_modes(blocks):
            shape = len(TERMS), self.ranks[mode], self.ranks[mode]
            flat = statistics[mode][..., -prod(shape) :]
            matrices = flat.reshape(*flat.shape[:-1], *shape)
            grams[mode] = [matrices[..., term, :, :] for term in TERMS]
        squares = self._read_squares(statistics[blocks[0]])
        is_weight_free = free_scale or any(pair.factors[0].has_variances for pair in self.pairs)
        step = ScoringStep(self.spectrum, blocks, squares, grams, is_weight_free)
        updated = self._with_spectrum(step.search_line(), self.scale)
        is_valid = is_valid & updated.spectrum.is_positive_definite()
        failed_block = None if np.all(is_valid) else blocks[0]
        return CovarianceUpdate(updated, step.gain[()], is_valid, failed_block)

    def suits_float32(self) -> bool:
        return self._reference.suits_float32()

    def to_vector(self, origin: Self) -> Array:
        """The coordinates are linear in each factor, so that they extend to the boundary."""
        ratios = np.divide(self.weights, origin.weights) * (self.scale / origin.scale)
        segments = []
        for (mode, term), chart in origin.spectrum.charts.items():
            segment, factor_scale = chart.to_vector(self.pairs[mode].factors[term])
            ratios[term] *= factor_scale
            segments.append(segment)
        return np.concat([(ratios - 1) * origin.spectrum.term_shares, *segments])

    def from_vector(self, vector: Array) -> Self:
        spectrum, pairs = self.spectrum, list(self.pairs)
        shares = np.array(spectrum.term_shares)
        ratios = np.maximum(shares + vector[: len(TERMS)], MIN_SHARE) / shares
        offsets = accumulate(
            (chart.vector_size for chart in spectrum.charts.values()), initial=len(TERMS)
        )
        for ((mode, term), chart), span in zip(
            spectrum.charts.items(), pairwise(offsets), strict=True
        ):
            pairs[mode] = pairs[mode].with_factor(term, chart.from_vector(vector[slice(*span)]))
        weights = tuple((ratios * self.weights).tolist())
        return self._with_spectrum(Spectrum(tuple(pairs), weights), self.scale)
