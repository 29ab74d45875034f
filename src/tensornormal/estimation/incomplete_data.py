"""Data with NaN in its missing cells, and cached arrays derived from it."""

from functools import cached_property, reduce
from math import prod

import numpy as np

from ..linalg import Array, average_observations, reduce_slices, zero_outside
from ..missing.pattern import MissingPattern


class IncompleteData:
    """Observations stacked on axis 0, with their pattern of missing cells."""

    def __init__(self, values: Array) -> None:
        self.values = np.ascontiguousarray(values)  # another order would slow every pass
        self.pattern = MissingPattern(np.isnan(self.values), is_repeated=True)
        self.observed_mask = ~self.pattern.mask
        self.observed_count = int(np.count_nonzero(self.observed_mask))
        # For the observations and then each mode, which slices have an observed cell.
        self.observed_slice_masks = reduce_slices(np.logical_or, self.observed_mask)
        # Slices and observations without one are excluded from the fraction.
        self.observed_fraction = self.observed_count / max(
            prod(map(np.count_nonzero, self.observed_slice_masks)), 1
        )

    @cached_property
    def observation_ranks(self) -> Array:
        """A sort rank for each observation that depends on neither order nor units.

        Seeded draws are assigned by it, so that reordering the data changes no result.
        """
        rows, observed = (
            array.reshape(len(array), -1) for array in (self.values, self.observed_mask)
        )
        first_values = np.take_along_axis(rows, observed.argmax(axis=1)[:, None], axis=1)
        return np.argsort(np.lexsort((first_values[:, 0], self.pattern.pattern_indices)))

    @cached_property
    def zero_filled(self) -> Array:
        return zero_outside(self.observed_mask, self.values)

    @cached_property
    def cell_observed_fractions(self) -> Array:
        """For each cell, the fraction of the observations in which it is observed."""
        return average_observations(self.observed_mask, self.observed_mask.ndim - 1)

    @cached_property
    def filled(self) -> Array:
        """The data, imputed by each cell's average or, if it has none, by its slices' effects."""
        if len(self.values) == 1:
            return _impute_slice_effects(self.zero_filled[0], self.cell_observed_fractions)[None]
        # Subtracting one of the cell's values keeps a constant cell exact.
        origin, counts = (
            np.fmax.reduce(self.values, axis=0, dtype=float),
            self.observed_mask.sum(axis=0),
        )
        shift = zero_outside(self.observed_mask, self.values - origin).sum(axis=0) / counts.clip(1)
        averages = _impute_slice_effects(
            zero_outside(counts > 0, origin + shift), counts.clip(0, 1)
        )
        return np.where(self.observed_mask, self.values, averages)


def _impute_slice_effects(zero_filled: Array, observed_mask: Array) -> Array:
    """Impute the missing cells of one tensor by the sum of their slices' effects."""
    sums, counts = reduce_slices(np.add, zero_filled), reduce_slices(np.add, observed_mask)
    grand_mean = sums[0].sum() / counts[0].sum()
    first_effect, *other_effects = (
        (total - grand_mean * count) / count.clip(1)
        for total, count in zip(sums, counts, strict=True)
    )
    filled = reduce(np.add.outer, other_effects, first_effect + grand_mean)
    filled *= observed_mask == 0
    filled += zero_filled
    return filled
