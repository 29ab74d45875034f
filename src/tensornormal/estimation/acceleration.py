"""Anderson acceleration: extrapolate the fixed point from the last few updates."""

from collections import deque
from dataclasses import replace
from functools import lru_cache
from math import exp, prod, sqrt

import numpy as np

from ..linalg import Array
from .model import Model, Step

# The history has up to this many differences of steps, and fewer if their values exceed the limit.
MAX_HISTORY_LENGTH, MAX_HISTORY_VALUES = 12, 1 << 24
# Extrapolation needs a few differences, however large the model is.
MIN_HISTORY_LENGTH = 3
# Beyond this distance from the origin, distances no longer approximate changes of the likelihood.
MAX_ORIGIN_DISTANCE = 2.0
# The trust radius limits the length of an extrapolation. It grows by the first factor after each
# extrapolation, and shrinks by the second after a rejected one.
INITIAL_TRUST_RADIUS, MAX_TRUST_RADIUS = MAX_ORIGIN_DISTANCE / 4, MAX_ORIGIN_DISTANCE / 2
TRUST_RADIUS_GROWTH, TRUST_RADIUS_REDUCTION = 1.5, 4
# While each update gains less than this fraction of the last, extrapolation is not worth its cost,
# and the remaining gain is at most the given multiple of the last gain.
FAST_GAIN_RATIO, MAX_FAST_REMAINING_GAIN_FACTOR = 0.05, 16
# Fast directions hide slow ones until they have converged, so a measured factor is multiplied by
# a safety margin. A single measurement is the least reliable.
SAFETY_MARGIN, SINGLE_MEASUREMENT_SAFETY_MARGIN = 8, 64
# Keeps the normal equations solvable if the differences of the updates are collinear.
RIDGE = 1e-10
# The mean's values serve only as a metric, so they are compressed to this many coordinates.
SKETCH_SIZE = 1 << 14


class Extrapolator:
    """Proposes the next model, and estimates `remaining_gain_factor`, or 1 / (1 - rate)."""

    def __init__(self, remaining_gain_factor: float) -> None:
        self.remaining_gain_factor = remaining_gain_factor
        self._measured_factors: deque[float] = deque(maxlen=2 * MAX_HISTORY_LENGTH)
        self._trust_radius, self._previous_gain = INITIAL_TRUST_RADIUS, 0.0
        self._first_step: Step | None = None
        self._history: deque[tuple[Array, Array]] = deque()

    def reject_extrapolation(self) -> None:
        """Clear the history and reduce the trust radius, after a rejected extrapolation."""
        self._trust_radius /= TRUST_RADIUS_REDUCTION
        self._first_step = None

    def propose_model(self, step: Step) -> Model:
        """Return the model to evaluate after `step`."""
        is_fast, self._previous_gain = step.gain < FAST_GAIN_RATIO * self._previous_gain, step.gain
        if is_fast and self._first_step is not None and not self._measured_factors:
            self._first_step = step
            self.remaining_gain_factor = min(
                self.remaining_gain_factor, MAX_FAST_REMAINING_GAIN_FACTOR
            )
            return step.proposal
        if self._first_step is None:
            self._first_step = step
            self._history.clear()
            return step.proposal
        if not self._history:
            # A mean that is fitted exactly at every pass needs no extrapolation.
            self._coordinates = _LocalCoordinates(
                self._first_step.model, step.proposal.mean is not step.model.mean
            )
            self._record_step(self._first_step)
        point, update = self._record_step(step)
        point_differences, update_differences = (
            np.diff(vectors, axis=0) for vectors in zip(*self._history, strict=True)
        )
        metric_slice = self._coordinates.metric_slice
        difference_norms = np.linalg.norm(update_differences[:, metric_slice], axis=1)
        update_norm = float(np.linalg.norm(update[metric_slice]))
        if (
            not difference_norms.all()
            or not update_norm
            or np.linalg.norm(point[metric_slice]) > MAX_ORIGIN_DISTANCE
        ):
            self._first_step = None
            return self.propose_model(step)

        directions = update_differences[:, metric_slice] / difference_norms[:, None]
        gram = directions @ directions.T + RIDGE * np.eye(len(difference_norms))
        weights = np.linalg.solve(gram, directions @ update[metric_slice]) / difference_norms
        extrapolation = -weights @ (point_differences + update_differences)
        extrapolation_norm = float(np.linalg.norm(extrapolation[metric_slice]))
        secant_factor = float(
            np.linalg.norm(point_differences[-1, metric_slice]) / difference_norms[-1]
        )
        self._measured_factors.append(max(secant_factor, 1 + extrapolation_norm / update_norm))
        margin = (
            SAFETY_MARGIN if len(self._measured_factors) > 1 else SINGLE_MEASUREMENT_SAFETY_MARGIN
        )
        self.remaining_gain_factor = max(self._measured_factors) * margin
        if (extrapolation + update)[metric_slice] @ update[metric_slice] < 0:
            # The extrapolation points to a saddle or a minimum, so follow the update instead.
            extrapolation = update * (extrapolation_norm / update_norm)
        if extrapolation_norm > self._trust_radius:
            extrapolation *= self._trust_radius / extrapolation_norm
        self._trust_radius = min(TRUST_RADIUS_GROWTH * self._trust_radius, MAX_TRUST_RADIUS)
        return self._coordinates.to_model(point + update + extrapolation, step.proposal)

    def _record_step(self, step: Step) -> tuple[Array, Array]:
        point = self._coordinates.to_coordinates(step.model)
        update = self._coordinates.to_coordinates(step.proposal) - point
        if len(self._history) > max(
            MIN_HISTORY_LENGTH, min(MAX_HISTORY_LENGTH, MAX_HISTORY_VALUES // len(point))
        ):
            self._history.popleft()
        self._history.append((point, update))
        return point, update


class _LocalCoordinates:
    """Coordinates about `origin`. Distances in `metric_slice` approximate likelihood changes.

    With `includes_mean`, that slice also has the whitened values of the mean, and the parameters of
    the mean come after it.
    """

    def __init__(self, origin: Model, includes_mean: bool) -> None:
        self.origin, self.includes_mean = origin, includes_mean
        self.mean_shapes = [*map(np.shape, origin.mean.get_parameters())] if includes_mean else []
        self.metric_slice = slice(-sum(map(prod, self.mean_shapes)) or None)
        self.covariance_size = len(origin.covariance.to_vector(origin.covariance))

    def to_coordinates(self, model: Model) -> Array:
        covariance, origin_covariance = model.covariance, self.origin.covariance
        log_det_change = (
            covariance.log_det_per_cell - origin_covariance.log_det_per_cell
            if model.free_scale
            else 0.0
        )
        segments = [log_det_change, covariance.to_vector(origin_covariance)]
        if self.includes_mean:
            shift = origin_covariance.whiten(
                model.mean.get_values() - self.origin.mean.get_values()
            ).ravel()
            shift = _sketch_vector(shift * sqrt(2 / shift.size))
            segments += [shift, *model.mean.get_parameters()]
        return np.concat(segments, axis=None)

    def to_model(self, coordinates: Array, latest_model: Model) -> Model:
        origin_covariance, mean = self.origin.covariance, latest_model.mean
        covariance = origin_covariance.from_vector(coordinates[1 : 1 + self.covariance_size])
        if latest_model.free_scale:
            log_scale_change = (
                coordinates[0] + origin_covariance.log_det_per_cell - covariance.log_det_per_cell
            )
            covariance = covariance.with_scale(covariance.scale * exp(log_scale_change))
        if self.mean_shapes:
            segments = np.split(
                coordinates[self.metric_slice.stop :], np.cumsum([*map(prod, self.mean_shapes)])
            )
            mean = mean.with_parameters(
                [*map(np.reshape, segments[:-1], self.mean_shapes, strict=True)]
            )
        return replace(latest_model, mean=mean, covariance=covariance)


def _sketch_vector(vector: Array) -> Array:
    """Return a random linear map of a long `vector` that about preserves inner products."""
    if len(vector) <= 2 * SKETCH_SIZE:
        return vector
    signed = np.pad(vector * _draw_signs(len(vector)), (0, -len(vector) % SKETCH_SIZE))
    return signed.reshape(-1, SKETCH_SIZE).sum(axis=0)


@lru_cache(1)
def _draw_signs(count: int) -> Array:
    return np.random.default_rng(0).integers(2, size=count, dtype=np.int8) * 2 - 1
