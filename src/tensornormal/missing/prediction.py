"""Condition new slices on a complete residual: kriging, by one solve along each extended mode.

An extended covariance has the slices of the known one first, and then the new ones. Both may have
a batch axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

import numpy as np

from ..covariance.base import Covariance
from ..covariance.factors.base import Factor
from ..covariance.factors.subset import pad_slices
from ..covariance.kronecker import Kronecker
from ..linalg import TINY, Array, broadcast_along_axis, broadcast_batch_scalars, multiply_axis
from .pattern import MissingPattern
from .results import ConditioningOutputs

# Up to this many new slices, a product with their kriging weights is faster than a solve.
MAX_WEIGHTED_SLICE_COUNT = 32


@dataclass(frozen=True)
class Predictor(ABC):
    """`indices` has the requested slices of `extended` by mode. An absent mode keeps all."""

    known: Covariance
    extended: Covariance
    indices: Mapping[int, Array]

    @abstractmethod
    def predict_residuals(self, x: Array) -> Array:
        """Return the conditional mean of the requested cells, given the complete residual `x`."""

    @abstractmethod
    def compute_variances(self) -> Array:
        """Return their conditional variances, under the normal family."""

    def select_slices(self, x: Array) -> Array:
        """Return the requested cells of `x`, whose last axes are the extended modes."""
        for mode, indices in self.indices.items():
            x = x.take(indices, mode - len(self.known.shape))
        return x

    def select_known_slices(self, x: Array) -> Array:
        return x[..., *map(slice, self.known.shape)]

    def pad_slices(self, x: Array, value: float) -> Array:
        """Return `x` with `value` in the new slices."""
        padded = np.full((*x.shape[: -len(self.known.shape)], *self.extended.shape), value, x.dtype)
        self.select_known_slices(padded)[...] = x
        return padded


def create_predictor(
    known: Covariance, extended: Covariance, indices: Mapping[int, Array]
) -> Predictor:
    return (_ProductPredictor if known.is_separable else _SumPredictor)(known, extended, indices)


@dataclass(frozen=True)
class _ModePredictor:
    """Kriging along one mode."""

    known: Factor
    extended: Factor

    @property
    def _new_count(self) -> int:
        return self.extended.size - self.known.size

    @cached_property
    def _cross_covariance(self) -> Array:
        """A row for each new slice, and a column for each known one."""
        units = np.eye(self._new_count, self.extended.size, self.known.size)
        units = units * np.ones((*self.extended.batch_shape, 1, 1))
        return self.extended.apply(units, -1)[..., : self.known.size]

    @cached_property
    def _weights(self) -> Array:
        return self.known.solve(self._cross_covariance, -1)

    def predict_slices(self, x: Array, indices: Array, axis: int) -> Array:
        size, selected = self.known.size, x.take(indices, axis, mode="clip")
        if not self._new_count:
            return selected
        positions = np.flatnonzero(indices >= size)
        if self._new_count <= MAX_WEIGHTED_SLICE_COUNT:
            new = multiply_axis(x, self._weights[..., indices[positions] - size, :], axis)
        else:
            padded = pad_slices(
                self.known.solve(x, axis), np.arange(size), self.extended.size, axis
            )
            new = self.extended.apply(padded, axis).take(indices[positions], axis)
        selected[..., positions, *[slice(None)] * (-axis - 1)] = new
        return selected

    def compute_variances(self) -> Array:
        """Return the conditional variance of each slice, which is zero for a known one."""
        size, factor = self.known.size, self.extended
        if self._new_count > MAX_WEIGHTED_SLICE_COUNT:  # this stays linear along a Markov mode
            mask = np.arange(factor.size)[None] >= size
            result = MissingPattern(mask).condition(
                np.zeros(mask.shape), Kronecker((factor,)), ConditioningOutputs(variances=True)
            )
            return result.variances[0]
        variances = np.zeros((*factor.batch_shape, factor.size))
        if self._new_count:
            explained = (self.known.whiten(self._cross_covariance, -1) ** 2).sum(axis=-1)
            variances[..., size:] = (factor.compute_variances()[..., size:] - explained).clip(0)
        return variances


class _ProductPredictor(Predictor):
    """Under a Kronecker product, the kriging weights are a product over the modes too."""

    @cached_property
    def _modes(self) -> dict[int, _ModePredictor]:
        known, extended = self.known.separable_part.factors, self.extended.separable_part.factors
        return {mode: _ModePredictor(known[mode], extended[mode]) for mode in self.indices}

    def predict_residuals(self, x: Array) -> Array:
        shape = self.known.shape
        # The modes that shrink most come first, so that the others have less to do.
        for mode in sorted(self.indices, key=lambda k: len(self.indices[k]) / shape[k]):
            x = self._modes[mode].predict_slices(x, self.indices[mode], mode - len(shape))
        return x

    def compute_variances(self) -> Array:
        """Sum the parts that each further mode leaves unexplained, which avoids cancellation."""
        covariance = self.extended.separable_part
        explained = np.ones((*covariance.batch_shape, *[1] * len(covariance.shape)))
        explained = explained * broadcast_batch_scalars(covariance.scale, explained)
        unexplained = np.zeros(explained.shape)
        for mode, (axis, factor) in enumerate(covariance.iterate_factors()):
            totals = factor.compute_variances()
            remainders = (
                self._modes[mode].compute_variances() if mode in self._modes else 0 * totals
            )
            totals, remainders = (
                broadcast_along_axis(x[..., self.indices.get(mode, slice(None))], axis, explained)
                for x in (totals, remainders)
            )
            unexplained = unexplained * totals + explained * remainders
            explained = explained * (totals - remainders)
        return unexplained


class _SumPredictor(Predictor):
    """A sum of Kronecker products, whose precision is diagonal in a separable basis."""

    def predict_residuals(self, x: Array) -> Array:
        predicted = self.extended.apply(self.pad_slices(self.known.solve(x), 0))
        self.select_known_slices(predicted)[...] = x
        return self.select_slices(predicted)

    def compute_variances(self) -> Array:
        basis, basis_variances = self.known.diagonalize_terms()
        terms, explained = self.extended.list_terms(), 0
        # For each term and mode, the covariances of the extended slices with the basis.
        loadings = [
            [
                *map(
                    self._compute_loadings,
                    range(len(term.shape)),
                    basis.factors,
                    term.factors,
                    strict=True,
                )
            ]
            for term in terms
        ]
        for first, second in product(range(len(terms)), repeat=2):
            scale = prod(terms[index].scale for index in (first, second))
            sums = broadcast_batch_scalars(scale, basis_variances) / basis_variances
            for mode, (axis, factor) in enumerate(basis.iterate_factors()):
                products = loadings[first][mode] * loadings[second][mode]
                if mode in self.known.independent_modes:
                    inverse_deviations = factor.whiten(np.ones(factor.size), -1)
                    sums = sums * broadcast_along_axis(products * inverse_deviations, axis, sums)
                    sums = factor.colorize(sums, axis)
                    sums = pad_slices(sums, np.arange(factor.size), terms[0].shape[mode], axis)
                else:
                    sums = multiply_axis(sums, products, axis)
            explained = explained + sums
        variances = (self.extended.compute_deviations() ** 2 - explained).clip(TINY)
        self.select_known_slices(variances)[...] = 0
        return self.select_slices(variances)

    def _compute_loadings(self, mode: int, basis: Factor, factor: Factor) -> Array:
        """Return a matrix, or its diagonal if the slices are independent."""
        if mode in self.known.independent_modes:
            return basis.whiten(factor.compute_variances()[: basis.size], -1)
        matrix = factor.build_matrix()[..., : basis.size] * np.ones((*basis.batch_shape, 1, 1))
        return basis.whiten(matrix, -1)
