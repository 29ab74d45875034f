"""The Matérn correlation plus white noise, on the coordinates of a mode."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from ...components import LOG_LINK, Link, Parameter, register
from ...data.coordinates import Slices
from ...errors import InputError
from ...linalg import TINY, Array, as_contiguous, check_dense_size, sum_squares
from .ar1 import AR1
from .base import CorrelationFunction, Factor, FactorUpdate, PrecisionBand
from .kernel import compute_matern, measure_distances
from .newton import QuadraticModel, build_stencil
from .parametric import WORKING_MATRIX_COUNT, ParametricFactor
from .points import read_named_points
from .state_space import ExponentialProcess
from .subset import sort_slices

# The bounds of the share of white noise. The lower one keeps the matrix positive definite in
# float64, for a smooth kernel or repeated coordinates.
MIN_NOISE_SHARE, MAX_NOISE_SHARE = 1e-9, 1 - 1e-6
MIN_NOISE_RATIO = MIN_NOISE_SHARE / (1 - MIN_NOISE_SHARE)
# A step may overshoot to a negative ratio of noise to signal. Its link needs a ratio above -1.
MIN_TRIAL_NOISE_RATIO = -0.5
# The bounds of the range, as multiples of the least and of the greatest distance. Beyond them it
# has almost no effect on the likelihood that the noise and the scale do not have.
MIN_RANGE_RATIO, MAX_RANGE_RATIO = 0.2, 1e3
# Points that are closer than this fraction of the greatest distance differ only by round-off.
ROUND_OFF_DISTANCE_RATIO = 1e-12
# The likelihood is flat where neighbors are uncorrelated, so estimation starts where they are
# correlated: with this multiple of the median distance to the nearest point, and this share.
INITIAL_RANGE_RATIO, INITIAL_NOISE_SHARE = 2.0, 0.2
# Up to this size a dense exponential factor is as fast as the recursion, and has exact updates.
MAX_DENSE_EXPONENTIAL_SIZE = 64
# The step of finite differences, at which round-off and truncation errors are both negligible.
STENCIL_SPACING = 2e-4

# Linear near a share of 0, where estimates often lie, and logarithmic near 1.
NOISE_LINK = Link(lambda share: -np.log1p(-share), lambda x: -np.expm1(-np.maximum(x, 0)))


def _transform_parameters(parameters: Array) -> Array:
    return np.stack([np.log(parameters[..., 0]), NOISE_LINK.transform(parameters[..., 1])], -1)


def _invert_parameters(point: Array) -> Array:
    # Finite differences need shares just below 0, which `NOISE_LINK` would clip.
    return np.stack([np.exp(point[..., 0]), -np.expm1(-point[..., 1])], -1)


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class MaternFactor(ParametricFactor):
    """(1 - noise share) times the Matérn correlation, plus the noise share times I.

    Attributes:
        coordinates: A row for each slice.
        mode_coordinates: A row for every slice of the mode, including the excluded ones.
        coordinate_names: Their names; empty for the labels, and None if they were an array.
        unit: The unit of the range, if it is not that of the coordinates.
    """

    nu: float
    metric: str
    mode_coordinates: Array
    coordinate_names: tuple[Hashable, ...] | None
    unit: str

    name = record_kind = "matern"
    parameter_names = ("range", "noise_share")
    link = Link(_transform_parameters, _invert_parameters)

    def with_unsorted_coordinates(self, points: Array) -> Factor:
        """Return the fastest factor on `points` that has these parameters, or else initial ones."""
        record = self.to_record()

        def build_factor(factor_type: type[MaternFactor], coordinates: Array) -> Factor:
            factor = factor_type(**record | {"coordinates": coordinates})
            if factor.linked_parameters is not None:
                return factor
            point = self.link.transform(factor.initialize_parameters(coordinates))
            return replace(factor, linked_parameters=point)

        if self.nu == 0.5 and points.shape[1] == 1 and len(points) > MAX_DENSE_EXPONENTIAL_SIZE:
            return sort_slices(
                points[:, 0], lambda order: build_factor(MarkovMatern, points[order])
            )
        remedy = "Only nu=0.5 on one coordinate has a cost that is linear in the mode's length."
        check_dense_size(len(points), "This Matern factor", remedy, 2 * WORKING_MATRIX_COUNT)
        return build_factor(MaternFactor, points)

    def _measure_distances(self, first: Array, second: Array) -> Array:
        points = self.coordinates
        return measure_distances(points[first], points[second], self.metric, self.nu)

    @cached_property
    def _distances(self) -> Array:
        return self._measure_distances(np.arange(self.size)[:, None], np.arange(self.size))

    def _measure_spacings(self) -> tuple[Array, float]:
        """Return the distance from each point to its nearest other one, and the greatest of all."""
        distances, extent = self._distances, float(self._distances.max())
        is_distinct = distances > ROUND_OFF_DISTANCE_RATIO * extent
        return distances.min(axis=1, where=is_distinct, initial=extent), extent

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The least and the greatest `linked_parameters`."""
        spacings, extent = self._measure_spacings()
        if not extent:  # a single slice, which has no parameters
            spacings, extent = np.ones(1), 1.0
        lower = MIN_RANGE_RATIO * spacings.min(), MIN_NOISE_SHARE
        upper = MAX_RANGE_RATIO * extent, MAX_NOISE_SHARE
        return self.link.transform(np.array(lower)), self.link.transform(np.array(upper))

    @cached_property
    def _typical_spacing(self) -> float:
        spacings, extent = self._measure_spacings()
        return float(np.median(spacings)) if extent else 1.0

    def initialize_parameters(self, coordinates: Array) -> Array:
        return np.array([INITIAL_RANGE_RATIO * self._typical_spacing, INITIAL_NOISE_SHARE])

    def compute_matrix(self, parameters: Array) -> Array:
        ranges, shares = parameters[..., :1, None], parameters[..., 1:, None]
        signal = compute_matern(self._distances / ranges, self.nu)
        return (1 - shares) * signal + shares * np.eye(self.size)

    def _choose_step(self, point: Array, model: QuadraticModel) -> Array:
        lower, upper = self._bounds
        return model.compute_bounded_step(lower - point, upper - point)

    @property
    def _has_repeated_points(self) -> bool:
        return bool(np.count_nonzero(self._distances == 0) > self.size)

    def _check_noise(self, update: FactorUpdate) -> FactorUpdate:
        """Equal data at repeated points keeps the noise at its bound, and has no maximum."""
        noises = (
            self.linked_parameters[..., 1],
            cast(Self, update.factor).linked_parameters[..., 1],
        )
        is_at_bound = np.maximum(*noises) < 2 * MIN_NOISE_SHARE
        if not (is_at_bound.any() and self._has_repeated_points):
            return update
        return update._replace(is_valid=update.is_valid & ~is_at_bound)

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        return self._check_noise(super().update_parameters(statistic, free_scale))

    @cached_property
    def _noise_resolution(self) -> Array:
        """The increase of the noise-to-signal ratio that doubles a conditional variance."""
        variance = np.mean(self.compute_precisions() ** 2, axis=-1) ** -0.5
        return variance * np.exp(self.linked_parameters[..., 1])

    def _compute_innovation_ratio(self, log_range_change: Array) -> Array:
        """Return the factor by which a new range multiplies the signal's local variation."""
        distance = self._typical_spacing * np.exp(-self.linked_parameters[..., 0])
        old, new = (
            np.maximum(1 - compute_matern(each, self.nu), MIN_NOISE_SHARE)
            for each in (distance, distance * np.exp(-log_range_change))
        )
        return new / old

    def _move_point(self, step: Array) -> Array:
        """Return `linked_parameters` after a `step`, in coordinates with a nearly quadratic loss.

        The first is the log-range, at a fixed ratio of the noise to the signal's local variation,
        which the data determines far better than either. The second is the logarithm of a slice's
        variance given the others, as only the noise changes.
        """
        log_range, linked_noise = np.moveaxis(self.linked_parameters, -1, 0)
        noise = np.expm1(linked_noise) - MIN_NOISE_RATIO
        noise = noise + self._noise_resolution * np.expm1(step[..., 1])
        noise = noise * self._compute_innovation_ratio(step[..., 0]) + MIN_NOISE_RATIO
        return np.stack([log_range + step[..., 0], np.log1p(noise.clip(MIN_TRIAL_NOISE_RATIO))], -1)

    def _find_step(self, point: Array, holds_range: bool = False) -> Array:
        """Invert `_move_point`, or with `holds_range` each coordinate on its own."""
        log_range_change = point[..., 0] - self.linked_parameters[..., 0]
        old, new = (np.expm1(each[..., 1]) for each in (self.linked_parameters, point))
        ratio = 1 if holds_range else self._compute_innovation_ratio(log_range_change)
        change = (new - MIN_NOISE_RATIO) / ratio - (old - MIN_NOISE_RATIO)
        noise_step = np.log(np.maximum(1 + change / self._noise_resolution, TINY))
        return np.stack([log_range_change, noise_step], axis=-1)

    def to_vector(self, origin: Self) -> Array:
        return origin._find_step(self.linked_parameters)

    def from_vector(self, vector: Array) -> Self:
        return replace(self, linked_parameters=np.clip(self._move_point(vector), *self._bounds))

    @property
    def parameter_count(self) -> int:
        return 2 if self.size > 1 else 0

    def describe(self) -> str:
        if not self.parameter_count:
            return self.name
        length, share = self.link.invert(self.linked_parameters)
        details = f"nu {self.nu:g}, range {length:.4g} {self.unit}".strip()
        return f"{self.name} ({details}, noise share {share:.3g})"

    def list_parameters(self) -> Iterator[Parameter]:
        values = self.link.invert(self.linked_parameters)
        if self.parameter_count:
            yield Parameter("range", values[..., :1], LOG_LINK)
            yield Parameter("noise_share", values[..., 1:], NOISE_LINK, is_censored=True)

    def extend_to(self, positions: Array) -> Factor | None:
        return (
            self.with_unsorted_coordinates(self.mode_coordinates[positions])
            if self.size > 1
            else None
        )

    def append_slices(self, slices: Slices) -> Factor:
        if self.coordinate_names is None:
            raise InputError(
                f"The Matern factor of {slices.mode_name} was given its coordinates as an array, "
                "so new slices have none. Add them to the data, and pass their names to Matern."
            )
        if self.size == 1:
            raise InputError(f"The one slice of {slices.mode_name} determines no range.")
        return self.with_unsorted_coordinates(
            read_named_points(slices, self.coordinate_names, self.metric).values
        )

    def get_correlation_function(self) -> CorrelationFunction:
        length, share = self.link.invert(self.linked_parameters)
        return CorrelationFunction(
            np.arange(self.size),
            self._measure_distances,
            lambda distances: (1 - share) * compute_matern(np.divide(distances, length), self.nu),
            self.unit,
        )

    def has_same_structure(self, other: Factor) -> bool:
        return (
            isinstance(other, MaternFactor)
            and (other.nu, other.metric) == (self.nu, self.metric)
            and np.array_equal(other.coordinates, self.coordinates)
        )

    def contains_model(self, other: Factor) -> bool:
        """Also accept an AR(1) factor with a positive correlation and proportional lags."""
        if not (isinstance(other, AR1) and self.nu == 0.5 and self.coordinates.shape[1] == 1):
            return super().contains_model(other)
        steps = np.diff(self.coordinates[:, 0]) / np.diff(other.positions)
        return bool(other.rho >= 0 and np.allclose(steps, steps[:1], atol=0))


@register
class MarkovMatern(MaternFactor):
    """The factor for nu = 0.5 on one sorted coordinate, at a cost that is linear in its length.

    It has no sufficient statistic of linear size. Its statistic is the whitened sum of squares at
    a stencil of parameters around its own, and an update is one Newton step.
    """

    record_kind = "markov matern"
    has_local_update = True
    working_cell_count = 0

    @cached_property
    def _spacings(self) -> Array:
        return np.diff(self.coordinates[:, 0])

    def _measure_spacings(self) -> tuple[Array, float]:
        extent = float(self._spacings.sum())
        return self._spacings[self._spacings > ROUND_OFF_DISTANCE_RATIO * extent], extent

    @property
    def _has_repeated_points(self) -> bool:
        return not self._spacings.all()

    def _build_process(self, point: Array) -> ExponentialProcess:
        parameters = self.link.invert(point)
        return ExponentialProcess(self._spacings / parameters[..., :1], parameters[..., 1:])

    @cached_property
    def _process(self) -> ExponentialProcess:
        return self._build_process(self.linked_parameters)

    @property
    def log_det(self) -> Array:
        return self._process.log_det

    def whiten(self, x: Array, axis: int) -> Array:
        return self._process.whiten(x, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return self._process.colorize(z, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self._process.whiten_transposed(z, axis)

    standardize, unstandardize = whiten, colorize

    def apply(self, x: Array, axis: int) -> Array:
        return self._process.apply(x, axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        whitened = self._process.apply_inverse_root(x, axis)
        return whitened if inverse else self.apply(whitened, axis)

    def compute_precisions(self) -> Array:
        return self._process.precisions

    def get_precision_band(self) -> PrecisionBand:
        return PrecisionBand(np.arange(self.size), self._process.compute_precision_bandwidth())

    @cached_property
    def _stencil(self) -> list[ExponentialProcess]:
        offsets = STENCIL_SPACING * build_stencil(2)[1:]
        return [self._process, *map(self._build_process, map(self._move_point, offsets))]

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        x = as_contiguous(x, "float64")
        return np.stack([sum_squares(each.whiten(x, axis), batch) for each in self._stencil], -1)

    def compute_expected_statistic(self, counts: Array) -> Array:
        squares = [each.compute_expected_square(self._process) for each in self._stencil]
        return counts[0] * np.array(squares)

    def compute_mean_square(self, statistic: Array) -> Array:
        return statistic[..., 0][()] / self.size

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        """The gain and the mean square are those that the quadratic model predicts."""
        mean_squares = statistic / self.size
        losses = np.stack([each.log_det for each in self._stencil], -1) / self.size
        losses = losses + (np.log(np.maximum(mean_squares, TINY)) if free_scale else mean_squares)
        model = QuadraticModel.from_stencil(losses, 2, STENCIL_SPACING)
        step = model.compute_bounded_step(*(self._find_step(each, True) for each in self._bounds))
        factor = self.from_vector(step)
        decrease = np.maximum(model.predict_decrease(step), 0)
        remainder = losses[..., 0] - decrease - factor.log_det / self.size
        mean_square = np.exp(remainder) if free_scale else remainder
        update = FactorUpdate(factor, mean_square, decrease / 2, np.isfinite(remainder))
        return self._check_noise(update)
