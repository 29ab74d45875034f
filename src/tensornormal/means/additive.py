"""A level plus one effect for each slice of some modes, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..covariance.factors.base import Factor
from ..covariance.kronecker import build_white_noise
from ..linalg import (
    Array,
    average_observations,
    broadcast_along_axis,
    compute_outer_product,
    multiply_axis,
    to_numpy,
    unfold_axis,
)
from .base import KnownMean, Mean, Rows
from .least_squares import average_complete_fibers
from .linking import analyze_linkage
from .results import AdditiveModel, ResultContext, build_linear_result
from .surrogates import refit_by_surrogates
from .whitening import find_varying_slices

# Backfitting converges in one sweep on complete data, and linearly with missing fibers.
MAX_BACKFITTING_SWEEPS, BACKFITTING_TOLERANCE = 200, 1e-10


@register
@dataclass(eq=False)
class AdditiveMean(Mean):
    """Each mode's effects sum to zero. With no effects this is the constant mean."""

    level: Array
    effects: dict[int, Array]
    shape: tuple[int, ...]

    can_stream = True

    record_kind, record_keys = "additive", ("level", "effects", "shape")

    def __post_init__(self) -> None:
        self.name = "additive" if self.effects else "constant"

    @classmethod
    def from_data(cls, data: Array, modes: Sequence[int]) -> Self:
        shape = data.shape[1:]
        effects = {mode: np.zeros(shape[mode]) for mode in modes}
        first_cell = np.float64(to_numpy(data[(0,) * data.ndim]))
        return cls(first_cell, effects, shape).refit(data, build_white_noise(shape), 0)

    @cached_property
    def _values(self) -> Array:
        order = len(self.shape)
        total = np.multiply.outer(self.level, np.ones(self.shape))
        for mode, effect in self.effects.items():
            total += broadcast_along_axis(effect, mode - order, total)
        return total

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self._values

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        if not covariance.is_separable:
            return refit_by_surrogates(self, data, covariance, tol)
        covariance = covariance.separable_part
        order = len(self.shape)
        residual = to_numpy(average_observations(data, order)) - self._values
        weights = [_compute_averaging_weights(factor, covariance) for factor in covariance.factors]

        def compute_average(retained_mode: int | None) -> Array:
            average = residual
            for mode in range(order):
                if mode != retained_mode:
                    average = multiply_axis(average, weights[mode][..., None, :], mode - order)
            return average.reshape(*average.shape[:-order], -1)

        grand_average = compute_average(None)
        level, effects = self.level + grand_average[..., 0], dict(self.effects)
        for mode in self.effects:
            change = compute_average(mode) - grand_average
            level = level + change.mean(axis=-1)
            effects[mode] = effects[mode] + change - change.mean(axis=-1, keepdims=True)
        return replace(self, level=level, effects=effects)

    def fit_fibers(self, data: Array, mode: int, complete_mask: Array | None) -> tuple[Mean, int]:
        residual, counts = average_complete_fibers(data, self._values, mode, complete_mask)
        fitted, other_modes = self._values + residual, [key for key in self.effects if key != mode]
        # Each term is constant along these axes.
        terms = [tuple({*range(counts.ndim)} - {mode, other}) for other in other_modes or [mode]]
        tolerance = BACKFITTING_TOLERANCE * abs(residual).max()
        for _ in range(1 if complete_mask is None else MAX_BACKFITTING_SWEEPS):
            for axes in terms:
                totals = (residual * counts).sum(axes, keepdims=True)
                change = totals / counts.sum(axes, keepdims=True).clip(1)
                residual = residual - change
            if abs(change).max() <= tolerance:
                break
        return KnownMean(fitted - residual), 1 + sum(self.shape[other] - 1 for other in other_modes)

    def _find_free_modes(self, constrained_modes: list[int]) -> list[int]:
        """Return the modes whose effects are free: all other supports must contain a constant."""
        return [mode for mode in self.effects if constrained_modes in ([], [mode])]

    def count_parameters(self, covariance: Covariance) -> int:
        constrained_modes = _find_constrained_modes(covariance)
        level_count = int(not constrained_modes)
        return level_count + sum(
            covariance.ranks[mode] - level_count
            for mode in self._find_free_modes(constrained_modes)
        )

    def get_parameters(self) -> list[Array]:
        return [self.level, *self.effects.values()]

    def with_parameters(self, parameters: list[Array]) -> Self:
        level, *effects = parameters
        return replace(self, level=level, effects=dict(zip(self.effects, effects, strict=True)))

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        if not self.effects:
            return False, 0
        cell_mask = observed_mask.any(axis=0)
        linkage = analyze_linkage(cell_mask, list(self.effects))
        varying_masks = find_varying_slices(covariance)
        unobserved_count = sum(
            (~unfold_axis(cell_mask, mode - cell_mask.ndim).any(axis=1) & varying_masks[mode]).sum()
            for mode in self.effects
        )
        return linkage.cell_mask, int(unobserved_count) + linkage.nullity

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int:
        other_modes = [other for other in range(len(shape)) if other != mode]
        effect_count = sum(shape[other] - 1 for other in other_modes if other in self.effects)
        return prod(shape[other] for other in other_modes) - 1 - effect_count

    def _compute_effect_variances(
        self, covariance: Covariance, observation_count: int
    ) -> tuple[float, dict[int, Array]]:
        """Return the sampling variances of the level and of each mode's effects.

        They are those of the best weighted averages under a separable covariance, which are exact
        if `covariance` is one, and slightly too large otherwise.
        """
        surrogate = covariance.approximate_separably()
        weights = [_compute_averaging_weights(factor, surrogate) for factor in surrogate.factors]
        constrained_modes = _find_constrained_modes(surrogate)
        free_modes = self._find_free_modes(constrained_modes)
        effect_variances = {mode: np.zeros(self.shape[mode]) for mode in self.effects}
        if constrained_modes and not free_modes:
            return 0.0, effect_variances
        grand_weights = compute_outer_product(weights)
        level_weights = grand_weights.copy()
        for mode in free_modes:
            uniform = np.full(self.shape[mode], 1 / self.shape[mode])
            vectors = [*weights[:mode], uniform, *weights[mode + 1 :]]
            level_weights += compute_outer_product(vectors) - grand_weights
            for term in covariance.list_terms():
                factor, covariances = term.factors[mode], term.factors[mode].apply(uniform, -1)
                variances = factor.compute_variances() - 2 * covariances + covariances.mean()
                effect_variances[mode] += variances * prod(
                    (
                        weights[axis] @ other.apply(weights[axis], -1)
                        for axis, other in term.iterate_factors(skip=mode)
                    ),
                    start=term.scale / observation_count,
                )
        level_variance = np.vdot(level_weights, covariance.apply(level_weights))
        return float(level_variance) / observation_count, effect_variances

    def build_result(self, context: ResultContext) -> AdditiveModel:
        observed_mask, modes = context.observed_mask, context.modes
        level_variance, effect_variances = self._compute_effect_variances(
            context.covariance, len(observed_mask)
        )
        level, variances = float(self.level), [[level_variance / observed_mask.mean()]]
        undetermined_masks = (
            analyze_linkage(observed_mask.any(axis=0), list(self.effects)).slice_masks
            if self.effects
            else {}
        )
        keys, terms = modes.dims or range(len(modes.shape)), ["level"]
        centered_effects, labeled_effects = [], {}
        for mode, effect in self.effects.items():
            observed_fractions = unfold_axis(observed_mask, mode - len(self.shape)).mean(axis=1)
            observed_fractions[undetermined_masks[mode]] = np.nan
            effect = np.where(undetermined_masks[mode], np.nan, effect)
            level += np.nanmean(effect)
            centered_effects.append(effect - np.nanmean(effect))
            labeled_effects[keys[mode]] = modes.select_axes([mode]).wrap_array(centered_effects[-1])
            variances.append(effect_variances[mode] / observed_fractions)
            terms += [
                f"{keys[mode]}={modes.names.format_label(mode, index)}"
                for index in range(len(effect))
            ]
        coefficients = np.concat([[level], *centered_effects])
        errors = np.sqrt(np.concat(variances).clip(0))
        result = build_linear_result(coefficients, errors, modes.select_axes([]), "term", terms)
        return AdditiveModel(**vars(result), level=level, effects=labeled_effects)


def _compute_averaging_weights(factor: Factor, covariance: Covariance) -> Array:
    """Return the weights of the minimum-variance average of a mode's slices."""
    weights = _compute_null_space_weights(factor, covariance)
    if weights is None:
        weights = factor.solve(np.ones((*factor.batch_shape, factor.size)), -1)
    return weights / weights.sum(axis=-1, keepdims=True)


def _compute_null_space_weights(factor: Factor, covariance: Covariance) -> Array | None:
    """Return the part of a constant vector off the support, or None if it is round-off."""
    if (basis := factor.support_basis) is None:
        return None
    null_component = 1 - np.vecdot(basis, basis.sum(axis=-2, keepdims=True))
    return null_component if abs(null_component).max() > covariance.direction_tolerance else None


def _find_constrained_modes(covariance: Covariance) -> list[int]:
    """Return the modes whose support lacks the constant vector, so that the data fixes it."""
    pairs = enumerate(covariance.separable_part.factors)
    return [
        mode
        for mode, factor in pairs
        if _compute_null_space_weights(factor, covariance) is not None
    ]
