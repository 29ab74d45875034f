"""Checks of the covariance of the whitened residual."""

from itertools import combinations
from math import prod, sqrt

import numpy as np

from ..linalg import (
    Array,
    compute_gram,
    convert_to_float64,
    get_diagonal,
    get_namespace,
    permute_axes,
    reshape_array,
    sum_squares,
    take_slices,
    to_numpy,
)
from ..naming import AxisNames
from .advice import offer_transformation, suggest_structure
from .check import Check, DataLabels, Finding
from .conditioner import GramMoments
from .contrasts import find_worst_contrast, unfold_modes
from .design import is_unstructured
from .residual import Residual

# To bound the cost, observations are omitted so that a Gram matrix has about this size at most.
MAX_GRAM_SIZE = 600
# To bound the cost, the separability check of one tensor uses this many slices of each mode.
MAX_SLICE_COUNT = 16


def measure_identity_distance(residual: Residual, modes: tuple[int, ...]) -> Array:
    """Return ‖M - I‖² for the covariance M over `modes`, divided by its mean for white noise."""
    if moments := residual.get_gram_moments(modes):
        return _measure_scaled_distance(residual, modes, moments)
    size = prod(residual.covariance.ranks[mode] for mode in modes)
    fibers_per_observation = residual.covariance.rank // size
    observation_count = residual.observation_count
    if size > MAX_GRAM_SIZE:
        observation_count = min(max(MAX_GRAM_SIZE // fibers_per_observation, 1), observation_count)
    whitened = residual.whitened[:, :observation_count, ...]
    has_many_fibers = size <= observation_count * fibers_per_observation
    if len(modes) == 1 and has_many_fibers:
        products = compute_gram(whitened, modes[0] - residual.order, batch=1, on_device=True)
    else:
        fibers = unfold_modes(whitened, modes)
        products = fibers @ fibers.mT if has_many_fibers else fibers.mT @ fibers
    # With missing cells but no `moments`, M is scaled by the average variance of U.
    variance = residual.cell_count / (residual.observation_count * residual.covariance.rank)
    products = convert_to_float64(products) / (
        observation_count * fibers_per_observation * variance
    )
    distance = sum_squares(products, 1) - 2 * get_diagonal(products).sum(axis=-1) + size
    return distance * observation_count * fibers_per_observation / (size * (size + 1))


def _measure_scaled_distance(
    residual: Residual, modes: tuple[int, ...], moments: GramMoments
) -> Array:
    """Return `measure_identity_distance` for M, centered and scaled by its expectation."""
    scaler, expected = moments.scaler.astype(residual.whitened.dtype), moments.scaled_diagonal
    fibers = unfold_modes(residual.whitened, modes)
    fiber_count = residual.cell_count / prod(residual.covariance.ranks[mode] for mode in modes)
    if len(scaler) <= fibers.shape[-1]:
        gram = scaler @ (fibers @ fibers.mT) @ scaler.T
        diagonal = gram.diagonal(0, -2, -1)
    else:
        fibers = scaler @ fibers
        gram, diagonal = fibers.mT @ fibers, np.vecdot(fibers, fibers)
    distance = sum_squares(gram.astype(np.float64), 1) + (expected - 2 * diagonal) @ expected
    size = residual.cell_count / fiber_count
    return distance * fiber_count / (size * (size + 1))


class ModeCovariance(Check):
    """The distance from I of each whitened mode covariance that the fit does not determine."""

    name = "mode_covariance"
    tests_covariance = True

    @property
    def modes(self) -> list[int]:
        return [
            mode
            for mode in self.design.nonsingleton_modes
            if not self.design.fits_correlations(mode)
        ]

    def compute_statistics(self, residual: Residual) -> list[Array]:
        return [measure_identity_distance(residual, (mode,)) for mode in self.modes]

    def get_skip_reason(self) -> str | None:
        if not self.design.nonsingleton_modes:
            return "No mode has two slices to compare."
        if not self.modes:
            return (
                "Every factor was fitted to this data with no structure, which sets each whitened "
                "mode covariance (to I, for a full factor) whatever the data."
            )
        return None

    def format_variant(self, variant: int, names: AxisNames) -> str:
        return names.format_mode(self.modes[variant])

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        mode = self.modes[variant]
        size, contrast = find_worst_contrast(residual, (mode,), labels.modes, self.design)
        factor = residual.covariance.separable_part.factors[mode]
        advice = (
            "A refit would adapt to it."
            if is_unstructured(factor)
            else suggest_structure(self.design, mode)
        )
        return Finding(
            size,
            f"The {factor.name} factor of {labels.modes.format_mode(mode)} does not fit.{contrast} "
            f"{advice}",
        )


class Separability(Check):
    """The difference between the covariance over two modes and a Kronecker product."""

    name = "separability"
    tests_covariance = True
    is_secondary = True

    @property
    def pairs(self) -> list[tuple[int, ...]]:
        modes, ranks = self.design.nonsingleton_modes, self.design.model.covariance.ranks
        if self.design.observation_count > 1:
            return list(combinations(modes, 2))
        return [tuple(sorted(sorted(modes, key=ranks.__getitem__)[:2]))]

    def compute_statistics(self, residual: Residual) -> list[Array]:
        if self.design.observation_count > 1:
            return [measure_identity_distance(residual, pair) for pair in self.pairs]
        return [self._compute_transpose_overlap(residual, self.pairs[0])]

    def _compute_transpose_overlap(self, residual: Residual, pair: tuple[int, ...]) -> Array:
        """Return the inner product of the covariance over `pair` with its partial transpose.

        Most of the noise cancels in this product.
        """
        xp, data_set_count = get_namespace(residual.whitened), residual.data_set_count
        sizes = [residual.covariance.shape[mode] for mode in pair]
        whitened = reshape_array(unfold_modes(residual.whitened, pair), data_set_count, *sizes, -1)
        gram_indices = np.arange(prod(sizes)).reshape(1, *sizes, 1)
        for axis in (1, 2):
            if whitened.shape[axis] > MAX_SLICE_COUNT:
                # Select by value, to be invariant to the order of the slices.
                fourth_powers = xp.square(xp.square(whitened))
                totals = xp.sum(fourth_powers, axis=(3 - axis, 3), keepdims=True)
                order = xp.argsort(-totals, axis=axis)
                selected_indices = take_slices(order, np.arange(MAX_SLICE_COUNT), axis)
                whitened = xp.take_along_axis(whitened, selected_indices, axis=axis)
                gram_indices = np.take_along_axis(gram_indices, to_numpy(selected_indices), axis)
        _, first_size, second_size, fiber_count = whitened.shape
        rows = reshape_array(whitened, data_set_count, first_size * second_size, fiber_count)
        gram = rows @ rows.mT
        if moments := residual.get_gram_moments(pair):
            gram_indices = gram_indices.reshape(len(gram_indices), -1, 1)
            gram += moments.missing_gram[gram_indices, gram_indices.mT]
        products = reshape_array(gram / fiber_count, data_set_count, *[first_size, second_size] * 2)
        overlaps = products * permute_axes(products, (0, 1, 4, 3, 2))
        overlap = xp.sum(overlaps, axis=(1, 2, 3, 4), dtype=xp.float64)
        return to_numpy(overlap) / (first_size * second_size)

    def get_skip_reason(self) -> str | None:
        if len(self.design.nonsingleton_modes) < 2 + (self.design.observation_count == 1):
            return "It needs two modes, and three in a single tensor."
        return None

    def format_variant(self, variant: int, names: AxisNames) -> str:
        return " and ".join(map(names.format_mode, self.pairs[variant]))

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        size, contrast = find_worst_contrast(
            residual, self.pairs[variant], labels.modes, self.design
        )
        return Finding(
            size,
            f"The covariance is not separable over {self.format_variant(variant, labels.modes)}: "
            f"how one varies depends on the other.{contrast} Deal with any outliers, tails or "
            "serial dependence first, as they cause this too"
            + offer_transformation(self.design, "; then try the two modes stacked into one")
            + ".",
        )


class Nugget(Check):
    """‖P r‖² divided by its expectation: large if white noise is added to the correlated noise."""

    name = "nugget"
    tests_covariance = True
    is_secondary = True

    def compute_statistics(self, residual: Residual) -> list[Array]:
        xp, axes = get_namespace(residual.raw), tuple(range(-residual.order, 0))
        traces = xp.sum(residual.precision_diagonal, axis=axes, dtype=xp.float64)
        trace = to_numpy(traces).mean(axis=-1)
        return [sum_squares(residual.precision_product, 1) / (residual.observation_count * trace)]

    def get_skip_reason(self) -> str | None:
        design, factors = self.design, self.design.model.covariance.separable_part.factors
        correlated_factors = [
            factors[mode] for mode in design.nonsingleton_modes if not factors[mode].is_uncorrelated
        ]
        if not correlated_factors:
            return "No mode is correlated, so added white noise would look like the rest."
        first_factor, *other_factors = correlated_factors
        if design.is_in_sample and not other_factors and first_factor.absorbs_white_noise:
            return "The one correlated factor was fitted to this data, and absorbs white noise."
        return None

    def build_finding(
        self, residual: Residual, variant: int, effect: float, labels: DataLabels
    ) -> Finding:
        return Finding(
            sqrt(effect),
            f"Cells deviate {sqrt(effect) - 1:.1%} more from what their neighbours predict than "
            "the model says, as if independent noise lay on top of the correlated noise. The "
            "correlations are then underestimated.",
        )
