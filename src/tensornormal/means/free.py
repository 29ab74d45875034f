"""The free mean, with a parameter for each cell."""

from dataclasses import dataclass, replace
from math import prod
from operator import and_
from typing import Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..linalg import (
    Array,
    average_observations,
    get_namespace,
    is_chunked,
    reduce_blocks,
    to_numpy,
    zero_outside,
)
from .base import Rows
from .cellwise import CellwiseMean
from .results import CellDesign, LinearModel, ResultContext, compute_average_errors

# The first observations usually show that no cell is constant, which saves a pass over the data.
LEADING_CELLS = 1 << 14


@register
@dataclass(eq=False)
class FreeMean(CellwiseMean):
    """The estimate is the average observation under any covariance."""

    array: Array

    name = "free"
    parameter_names = ("array",)
    can_stream = True
    design_rank = 1

    record_kind, record_keys = "free", ("array",)

    @classmethod
    def from_data(cls, data: Array) -> Self:
        average = average_observations(data, data.ndim - 1)
        # Round-off in the sum would give constant cells a nonzero residual.
        constant_mask = find_constant_cells(data)
        if constant_mask.any():
            average[constant_mask] = to_numpy(data[0, ...])[constant_mask]
        return cls(average)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self.array

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        return replace(self, array=average_observations(data, len(covariance.shape)))

    def fit_observed_cells(self, data: Array, observed_mask: Array) -> Self:
        totals = zero_outside(observed_mask, data - self.array).sum(axis=0)
        return replace(self, array=self.array + totals / observed_mask.sum(axis=0).clip(1))

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        unobserved_mask = ~observed_mask.any(axis=0)
        return unobserved_mask, int((unobserved_mask & (covariance.compute_deviations() > 0)).sum())

    def count_parameters(self, covariance: Covariance) -> int:
        return covariance.rank

    def list_cell_designs(self, count: int) -> list[CellDesign]:
        return [CellDesign.from_average(count)]

    def build_result(self, context: ResultContext) -> LinearModel:
        counts = context.observed_mask.sum(axis=0)
        average, errors = compute_average_errors(self.array, counts, context.compute_deviations())
        return LinearModel(context.modes.wrap_array(average), context.modes.wrap_array(errors))


def find_constant_cells(data: Array) -> Array:
    """Return a mask of the cells that have the same value in every observation."""
    leading = data[: min(data.shape[0], 2 + LEADING_CELLS // prod(data.shape[1:])), ...]
    leading = to_numpy(leading) if is_chunked(data) else leading
    xp, first = get_namespace(leading), leading[0, ...]

    def compare_block(block: Array, rows: slice) -> Array:
        return get_namespace(block).all(block == first, axis=0)

    if not xp.any(compare_block(leading, slice(None))):
        return np.zeros(data.shape[1:], bool)
    return to_numpy(reduce_blocks(compare_block, and_, data, on_device=True))
