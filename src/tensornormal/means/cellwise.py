"""The base class of the free, group and regression means."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..linalg import Array
from .base import Mean


class CellwiseMean(Mean):
    """A mean that fits the same design across the observations to each cell."""

    is_cellwise = True
    needs_covariance = False

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int | None:
        return None

    def fit_fibers(self, data: Array, mode: int, complete_mask: Array | None) -> tuple[Mean, int]:
        if complete_mask is None:
            return self, self.design_rank * prod(data.shape[1:]) // data.shape[mode + 1]
        used_count = int(complete_mask.sum(axis=0).clip(max=self.design_rank).sum())
        return self.fit_observed_cells(data, complete_mask & ~np.isnan(data)), used_count
