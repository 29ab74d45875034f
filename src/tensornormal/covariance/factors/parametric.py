"""A correlation matrix that is any smooth function of a few parameters and a mode's coordinates."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from ...components import LOG_LINK, Link, Parameter
from ...linalg import TINY, Array, check_dense_size, compute_gram, invert_triangle
from .base import Factor, FactorUpdate, ModeSummary
from .dense import Dense, compute_cholesky
from .newton import QuadraticModel, search_line

# The step of the central differences, on the scale of the link.
DIFFERENCE_STEP = 1e-5
# Keeps the information invertible where a parameter has no effect.
RIDGE = 1e-12
# The number of matrices of the mode's size that scoring holds for each parameter.
WORKING_MATRIX_COUNT = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class ParametricFactor(Factor):
    """Supplies the products, Fisher scoring, intervals and saving, given `compute_matrix`.

    A subclass is a frozen dataclass whose own fields are the user's arguments. An instance without
    parameters is the specification to pass as `covariance=`.

    Attributes:
        parameter_names: The name of each parameter in the summary and the intervals.
        link: Maps each parameter to the real line.
        coordinates: The coordinates of the mode's slices.
        linked_parameters: The parameters on the scale of the link, after any batch axis.
    """

    parameter_names: ClassVar[tuple[str, ...]]
    link: ClassVar[Link] = LOG_LINK

    coordinates: Array = None
    linked_parameters: Array = None

    @abstractmethod
    def compute_matrix(self, parameters: Array) -> Array:
        """Return the correlation matrices for `parameters` of shape (..., parameter count)."""

    @abstractmethod
    def initialize_parameters(self, coordinates: Array) -> Array:
        """Return the parameters from which estimation starts."""

    def read_coordinates(self, summary: ModeSummary) -> Array:
        """Return the coordinates that `compute_matrix` needs: by default the mode's labels."""
        return summary.get_coordinate()

    def create_factor(self, summary: ModeSummary) -> Self:  # type: ignore[override]
        copy_count = WORKING_MATRIX_COUNT * len(self.parameter_names)
        remedy = 'Use "ar1", "diagonal" or "exchangeable" for it.'
        check_dense_size(len(summary.positions), f"A {self.name} factor", remedy, copy_count)
        coordinates = self.read_coordinates(summary)
        parameters = np.asarray(self.initialize_parameters(coordinates), float)
        return replace(
            self, coordinates=coordinates, linked_parameters=self.link.transform(parameters)
        )

    def to_record(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{field.name: record[field.name] for field in fields(cls)})

    @cached_property
    def _dense(self) -> Dense:
        root = compute_cholesky(self._build_correlation(self.linked_parameters))[0]
        return Dense(root, invert_triangle(root), 2 * np.log(root.diagonal(0, -2, -1)).sum(axis=-1))

    def _build_correlation(self, linked_parameters: Array) -> Array:
        return self.compute_matrix(self.link.invert(linked_parameters))

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.coordinates)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.size

    @property
    def working_cell_count(self) -> int:  # type: ignore[override]
        return self.size**2

    @property
    def log_det(self) -> Array:
        return self._dense.log_det

    def whiten(self, x: Array, axis: int) -> Array:
        return self._dense.whiten(x, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return self._dense.colorize(z, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self._dense.whiten_transposed(z, axis)

    def apply(self, x: Array, axis: int) -> Array:
        return self._dense.apply(x, axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return self.standardize(x, axis) if inverse else self.unstandardize(x, axis)

    def standardize(self, x: Array, axis: int) -> Array:
        return self._dense.standardize(x, axis)

    def unstandardize(self, z: Array, axis: int) -> Array:
        return self._dense.unstandardize(z, axis)

    def compute_variances(self) -> Array:
        return np.ones(self.size)

    def compute_precisions(self) -> Array:
        return self._dense.compute_precisions()

    def describe(self) -> str:
        pairs = zip(self.parameter_names, self.link.invert(self.linked_parameters), strict=True)
        return f"{self.name} ({', '.join(f'{name} {value:.4g}' for name, value in pairs)})"

    @property
    def parameter_count(self) -> int:
        return len(self.parameter_names) if self.size > 1 else 0

    def list_parameters(self) -> Iterator[Parameter]:
        for index, name in enumerate(self.parameter_names[: self.parameter_count]):
            yield Parameter(name, self.link.invert(self.linked_parameters[..., [index]]), self.link)

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        return compute_gram(x, axis, batch)

    def compute_expected_statistic(self, counts: Array) -> Array:
        return counts[0] * self.build_matrix()

    def compute_mean_square(self, statistic: Array) -> Array:
        return (self.precision_matrix * statistic).sum(axis=(-2, -1)) / self.size

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        """Take scoring steps, halving those that lose likelihood, in each batch member."""
        shape = (*statistic.shape[:-2], len(self.parameter_names))
        point = np.broadcast_to(self.linked_parameters, shape)
        initial_loss = loss = self._compute_loss(point, statistic, free_scale)
        if self.parameter_count:
            point, loss = search_line(
                lambda trial: self._compute_loss(trial, statistic, free_scale),
                lambda trial: self._compute_scoring_step(trial, statistic, free_scale),
                point,
                loss,
            )
        factor = replace(self, linked_parameters=point)
        gain = (initial_loss - loss) / 2
        return FactorUpdate(factor, factor.compute_mean_square(statistic), gain, np.isfinite(gain))

    def _whiten_statistic(self, point: Array, statistic: Array) -> tuple[Array, Array, Array]:
        """Return the whitener at `point`, the whitened statistic, and whether they exist."""
        root, is_valid = compute_cholesky(self._build_correlation(point))
        whitener = invert_triangle(root)
        return whitener, whitener @ statistic @ whitener.mT, is_valid

    def _compute_loss(self, point: Array, statistic: Array, free_scale: bool) -> Array:
        """Return -2 times the log-likelihood per cell. A free scale is profiled out."""
        whitener, whitened, is_valid = self._whiten_statistic(point, statistic)
        mean_square = whitened.trace(0, -2, -1) / self.size
        log_det = -2 * np.log(whitener.diagonal(0, -2, -1)).mean(axis=-1)
        quadratic_term = np.log(np.maximum(mean_square, TINY)) if free_scale else mean_square
        return np.where(is_valid, log_det + quadratic_term, np.inf)

    def _compute_scoring_step(
        self, point: Array, statistic: Array, free_scale: bool
    ) -> tuple[Array, Array]:
        """Return the step, and the decrease of the loss that the information predicts."""
        whitener, whitened, _ = self._whiten_statistic(point, statistic)
        shifts, identity = DIFFERENCE_STEP * np.eye(point.shape[-1]), np.eye(self.size)
        upper, lower = (
            self._build_correlation(point[..., None, :] + sign * shifts) for sign in (1, -1)
        )
        whitener = whitener[..., None, :, :]
        derivatives = whitener @ (upper - lower) @ whitener.mT / (2 * DIFFERENCE_STEP)
        if free_scale:
            whitened = whitened * self.size / whitened.trace(0, -2, -1)[..., None, None]
            derivatives = (
                derivatives - identity * derivatives.trace(0, -2, -1)[..., None, None] / self.size
            )
        score = np.einsum("...pij,...ij->...p", derivatives, whitened - identity) / self.size
        information = np.einsum("...pij,...qij->...pq", derivatives, derivatives) / self.size
        model = QuadraticModel(-np.nan_to_num(score), information + RIDGE * np.eye(len(shifts)))
        step = self._choose_step(point, model)
        return step, model.predict_decrease(step)

    def _choose_step(self, point: Array, model: QuadraticModel) -> Array:
        """Return the step from `point`. A subclass may keep it within bounds."""
        return model.compute_step()

    def to_vector(self, origin: Self) -> Array:
        return self.linked_parameters - origin.linked_parameters

    def from_vector(self, vector: Array) -> Self:
        return replace(self, linked_parameters=self.linked_parameters + vector)

    def has_same_structure(self, other: Factor) -> bool:
        """Compare the names and the user's arguments, which are part of the structure."""
        record, other_record = self.to_record(), other.to_record()
        keys = record.keys() - {"linked_parameters"}
        return other.name == self.name and all(
            np.array_equal(record[key], other_record.get(key, ())) for key in keys
        )
