"""A fitted low-rank mean that is held fixed while the covariance of its residual is estimated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, cast

import numpy as np

from ..linalg import Array, reduce_slices
from .base import KnownMean, Mean
from .low_rank import LowRankMean

# With more incomplete fibers, the zeros of sparse counts pass for exact relations among slices.
# Those force a dense factor, and impute badly.
MAX_INCOMPLETE_FIBER_FRACTION = 0.5


@dataclass(eq=False)
class FixedMean(KnownMean):
    """The values of `source`, whose fit has removed degrees of freedom from the residual."""

    source: LowRankMean = field(kw_only=True)

    is_linear = False
    has_loadings = True

    def __post_init__(self) -> None:
        self.is_constrained = self.source.is_constrained

    @classmethod
    def from_mean(cls, source: Mean) -> Self:
        return cls(
            source.get_values(), source.name, source.is_shared, source=cast(LowRankMean, source)
        )

    def allows_relation_search(self, data: Array, mode: int) -> bool:
        return bool(np.isnan(data).any(axis=mode + 1).mean() <= MAX_INCOMPLETE_FIBER_FRACTION)

    def fit_fibers(self, data: Array, mode: int, complete_mask: Array | None) -> tuple[Mean, int]:
        return self.source.fit_fibers(data, mode, complete_mask)

    def find_interpolated_slices(self, observed_mask: Array, mode: int) -> Array:
        """A slice has one loading for each row of its mode's factor."""
        counts = reduce_slices(np.add, observed_mask)[mode + 1]
        return np.flatnonzero((counts > 0) & (counts <= self.source.ranks[mode]))

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int | None:
        return self.source.count_residual_fibers(shape, mode)
