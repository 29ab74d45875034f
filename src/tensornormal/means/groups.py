"""A free mean for each group of observations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..data.covariates import read_group_labels
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array, zero_outside
from ..naming import format_list
from .base import MeanPlan, Rows
from .cellwise import CellwiseMean
from .effect_design import EffectDesign
from .results import (
    CellDesign,
    LinearModel,
    ResultContext,
    build_linear_result,
    compute_average_errors,
)


@register
@dataclass(eq=False)
class GroupMean(CellwiseMean):
    """Every cell has the same design, so ordinary least squares is optimal under any covariance.

    Attributes:
        averages: One tensor for each group.
        groups: The group index of each observation.
        order: The number of modes.
    """

    averages: Array
    groups: Array
    order: int

    name = "groups"
    parameter_names = ("averages",)
    is_shared = False

    record_kind, record_keys = "groups", ("averages", "groups", "order")

    def __post_init__(self) -> None:
        self.design_rank = self.averages.shape[-self.order - 1]

    @classmethod
    def from_data(cls, data: Array, groups: Array) -> Self:
        # Averaging differences from one member keeps a constant cell exact.
        first_members = data[np.unique(groups, return_index=True)[1]].astype(np.float64)
        return cls(first_members, groups, data.ndim - 1).fit_unweighted(data)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self.averages.take(self.groups[rows], axis=-self.order - 1)

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        return self.fit_unweighted(data)

    def fit_unweighted(self, data: Array) -> Self:
        return self._fit_with_weights(data, np.ones(len(self.groups)))

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        return self._fit_with_weights(data, weights)

    def _fit_with_weights(self, data: Array, weights: Array) -> Self:
        normalized_weights = weights / self._sum_by_group(weights.T).T[..., self.groups]
        residual = (data - self.get_values()) * normalized_weights.reshape(
            *normalized_weights.shape, *[1] * self.order
        )
        axis = -self.order - 1
        change = np.moveaxis(self._sum_by_group(np.moveaxis(residual, axis, 0)), 0, axis)
        return replace(self, averages=self.averages + change)

    def fit_observed_cells(self, data: Array, observed_mask: Array) -> Self:
        totals = self._sum_by_group(zero_outside(observed_mask, data - self.get_values()))
        return replace(
            self, averages=self.averages + totals / self._sum_by_group(observed_mask).clip(1)
        )

    def _sum_by_group(self, array: Array) -> Array:
        """Return the sum over each group, along axis 0."""
        from scipy.sparse import csr_array

        indicators = csr_array((np.ones(len(array)), (self.groups, np.arange(len(array)))))
        return (indicators @ array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])

    def find_undetermined_cells(
        self, observed_mask: Array, covariance: Covariance, target: Self
    ) -> tuple[Array, int]:
        unobserved_mask = self._sum_by_group(observed_mask) == 0
        return unobserved_mask[target.groups], int(
            (unobserved_mask & (covariance.compute_deviations() > 0)).sum()
        )

    def compute_neighbor_leverage(self, count: int) -> float:
        return float(
            ((self.groups[1:] == self.groups[:-1]) / self._count_members()[self.groups[1:]]).sum()
        )

    def _count_members(self) -> Array:
        return np.bincount(self.groups)

    def count_parameters(self, covariance: Covariance) -> int:
        return self.design_rank * covariance.rank

    def build_effect_design(self, plan: MeanPlan) -> EffectDesign:
        columns = (
            self.groups[:, None] == np.arange(self.design_rank)
        ) / self._count_members() ** 0.5
        names = [plan.coordinates] * (self.design_rank - 1)
        return EffectDesign(columns[:, 1:], plan.terms[1:], names, is_relative=True)

    def with_covariates(self, covariates: Any, new_data: Stack, terms: Sequence[Any]) -> Self:
        labels = read_group_labels(covariates, new_data)
        index_by_label = {label: index for index, label in enumerate(terms)}
        if unknown := dict.fromkeys(str(label) for label in labels if label not in index_by_label):
            known = format_list(map(str, terms))
            raise InputError(
                f"The fit has no group {format_list(unknown)}. Its groups are {known}."
            )
        return replace(self, groups=np.array([index_by_label[label] for label in labels]))

    def list_cell_designs(self, count: int) -> list[CellDesign]:
        members = (np.flatnonzero(self.groups == group) for group in range(self.design_rank))
        return [CellDesign.from_average(len(rows), rows) for rows in members]

    def build_result(self, context: ResultContext) -> LinearModel:
        counts, deviations = self._sum_by_group(context.observed_mask), context.compute_deviations()
        averages, errors = compute_average_errors(self.averages, counts, deviations)
        return build_linear_result(averages, errors, context.modes, "group", context.terms)
