"""What estimated parameters add to the error of a prediction at new slices."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from ..covariance.density import draw_noise
from ..estimation.model import Model
from ..linalg import Array
from ..means.base import Mean
from ..means.least_squares import INFORMATION_RANK_TOLERANCE
from ..means.new_slices import MeanMap
from ..missing.evaluation import CONDITIONAL_MEAN_ONLY
from ..missing.pattern import MissingPattern
from .prediction_error import ParameterError

# Each direction costs a pass over the data. They have about this many cells in all, within these
# counts. A mean with no more coefficients than that has an exact error; any other has seeded draws.
CELL_BUDGET, MIN_DIRECTION_COUNT, MAX_DIRECTION_COUNT = 1 << 23, 16, 256
# The refit to a draw of noise needs far less accuracy than the draws have.
REFIT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class MeanError:
    """The covariance of the coefficients of `mean` is the Gram matrix of the rows `directions`."""

    mean: Mean
    directions: Array

    @classmethod
    def from_model(cls, model: Model, missing_mask: Array) -> Self:
        """`model` was fitted to data with this mask."""
        mean = model.mean
        coefficient_count = sum(map(np.size, mean.get_parameters()))
        if not coefficient_count:
            return cls(mean, np.zeros((0, 0)))
        variance = model.family.compute_mean_variance_ratio(model.covariance.rank)
        if mean.is_shared and not missing_mask.any():
            missing_mask, variance = missing_mask[:1], variance / len(missing_mask)
        count = np.clip(CELL_BUDGET // missing_mask.size, MIN_DIRECTION_COUNT, MAX_DIRECTION_COUNT)
        # Outside a singular support the data fixes the mean, which only `refit` knows.
        if coefficient_count <= count and not model.covariance.is_singular:
            units = cls(mean, np.eye(coefficient_count))
            directions = units._invert_information(model, missing_mask)
        else:
            directions = _draw_directions(model, missing_mask, count)
        return cls(mean, directions * np.sqrt(variance))

    def _invert_information(self, model: Model, missing_mask: Array) -> Array:
        covariance, pattern = model.covariance, MissingPattern(missing_mask)
        rows = np.empty((len(self.directions), len(missing_mask) * covariance.rank))
        for row, values in zip(rows, self.iterate_values(get_mean_values), strict=True):
            values = np.broadcast_to(values, missing_mask.shape)
            if missing_mask.any():
                values = pattern.condition(values, covariance, CONDITIONAL_MEAN_ONLY).filled
            row[:] = covariance.whiten(values).ravel()
        information = rows @ rows.T
        norms = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), np.inf))
        eigenvalues, eigenvectors = np.linalg.eigh(information / norms / norms[:, None])
        is_determined = eigenvalues > INFORMATION_RANK_TOLERANCE * len(rows) * eigenvalues[-1]
        return (eigenvectors[:, is_determined] / np.sqrt(eigenvalues[is_determined])).T / norms

    def draw_errors(self, count: int, rng: np.random.Generator) -> MeanError:
        """Return `count` draws of the error, each as one direction."""
        weights = rng.standard_normal((count, len(self.directions)))
        return MeanError(self.mean, weights @ self.directions)

    def iterate_values(self, map_mean: MeanMap) -> Iterator[Array]:
        """Yield the change that each direction makes in the cells of `map_mean`."""
        offset = map_mean(self._build_mean(np.zeros(self.directions.shape[1])))
        return (map_mean(self._build_mean(direction)) - offset for direction in self.directions)

    def _build_mean(self, coefficients: Array) -> Mean:
        shapes = [*map(np.shape, self.mean.get_parameters())]
        segments = np.split(coefficients, np.cumsum([*map(prod, shapes)], dtype=int))[:-1]
        return self.mean.with_parameters([*map(np.reshape, segments, shapes, strict=True)])


@dataclass(frozen=True)
class SliceParameterError:
    """The error of the linear `mean` of `model`, and the approximation for its `covariance`."""

    model: Model
    mean: MeanError
    covariance: ParameterError
    observed_count: int

    @classmethod
    def from_model(cls, model: Model, missing_mask: Array) -> Self:
        return cls(
            model,
            MeanError.from_model(model, missing_mask),
            ParameterError.from_model(model, ~missing_mask, model.mean, 0),
            int(np.count_nonzero(~missing_mask)),
        )

    def compute_std_ratio(self, modes: list[int]) -> float:
        """Return the factor by which the covariance's error inflates a prediction along `modes`."""
        error, factors = self.covariance, self.model.covariance.separable_part.factors
        # Under a Kronecker product, the kriging weights depend on no other mode's parameters.
        count = sum(factors[mode].parameter_count for mode in modes)
        shrinkage = 1 - min(2 * count / self.observed_count, error.covariance_optimism)
        return float(np.sqrt(error.scale_correction / (1 - 2 / error.df)) / shrinkage)


def get_mean_values(mean: Mean) -> Array:
    return mean.get_values()


def _draw_directions(model: Model, missing_mask: Array, count: int) -> Array:
    """Refit the mean to complete draws. Missing cells count as a loss of observations."""
    covariance, rng = model.covariance, np.random.default_rng(0)
    zero = model.mean.with_parameters([*map(np.zeros_like, model.mean.get_parameters())])
    directions = []
    for _ in range(count):
        data = zero.get_values() + draw_noise(len(missing_mask), covariance, rng)
        parameters = zero.refit(data, covariance, REFIT_TOLERANCE).get_parameters()
        directions.append(np.concat([*map(np.ravel, parameters)]))
    return np.array(directions) / np.sqrt(count * (1 - missing_mask.mean()))
