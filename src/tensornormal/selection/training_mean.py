"""A mean of all observations, as the fit to a fold's training observations sees it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..covariance.base import Covariance
from ..linalg import Array
from ..means.base import Mean, Rows
from ..means.results import CellDesign

# Held-out observations enter a regression at their fitted values, with this weight. A coefficient
# that no training observation determines, such as that of a held-out group, then keeps its value.
HELD_OUT_WEIGHT = 1e-8


@dataclass(eq=False)
class TrainingMean(Mean):
    """The rows `training_rows` of `source`, which is a mean of `observation_count` observations."""

    source: Mean
    training_rows: Array
    observation_count: int

    def __post_init__(self) -> None:
        source = self.source
        self.is_shared, self.is_linear = source.is_shared, source.is_linear
        self.needs_covariance, self.design_rank = source.needs_covariance, source.design_rank
        self.remaining_improvement = source.remaining_improvement

    def _with_source(self, source: Mean) -> Self:
        return self if source is self.source else replace(self, source=source)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self.source.get_values(self.training_rows[rows])

    def count_parameters(self, covariance: Covariance) -> int:
        return self.source.count_parameters(covariance)

    def get_parameters(self) -> list[Array]:
        return self.source.get_parameters()

    def with_parameters(self, parameters: list[Array]) -> Self:
        return self._with_source(self.source.with_parameters(parameters))

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        return self.fit_weighted(data, np.ones(len(data)), covariance, tol)

    def fit_weighted(self, data: Array, weights: Array, covariance: Covariance, tol: float) -> Self:
        if not self.is_shared:
            padded_data = np.array(self.source.get_values())
            padded_weights = np.full(self.observation_count, HELD_OUT_WEIGHT)
            padded_data[self.training_rows], padded_weights[self.training_rows] = data, weights
            data, weights = padded_data, padded_weights
        return self._with_source(self.source.fit_weighted(data, weights, covariance, tol))

    def is_diverging(self, covariance: Covariance) -> bool:
        return self.source.is_diverging(covariance)

    def list_cell_designs(self, count: int) -> list[CellDesign]:
        indices = np.full(self.observation_count, -1)
        indices[self.training_rows] = np.arange(count)
        return [
            CellDesign(indices[rows][is_training], regressors[is_training], contrasts)
            for rows, regressors, contrasts in self.source.list_cell_designs(len(indices))
            if (is_training := indices[rows] >= 0).any()
        ]
