"""The stationary autoregression of any order, at a cost that is linear in its length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Self

import numpy as np

from ...components import CORRELATION_LINK, Parameter, register
from ...errors import InputError
from ...linalg import TINY, Array, as_contiguous, compute_slice_products
from ...linalg.banded import (
    apply_inverse_root,
    factorize_bands,
    multiply_bands,
    solve_bands,
    solve_factorized_bands,
)
from .absent_steps import AbsentSteps
from .ar1 import AR1
from .base import Factor, FactorUpdate, ModeSummary
from .grid import GridFactor, read_mode_positions
from .levinson import Predictors, estimate_partial_correlations
from .newton import build_stencil, minimize_loss

# An update differentiates the likelihood at a number of points that is quadratic in the order.
MAX_ORDER = 50
# The cost is linear in the length of the grid, which may have this many steps for each slice, or
# the second number of steps in total.
MAX_STEPS_PER_SLICE, MAX_SMALL_GRID_SIZE = 20, 10_000
# The likelihood has no maximum if the innovations have less than this fraction of the variance.
# Below it, the statistic also loses too many digits to cancellation.
MIN_INNOVATION_VARIANCE = 1e-11
# Extrapolation keeps the transformed partial autocorrelations within this bound.
MAX_LINKED_PARAMETER = 13.0


@dataclass(frozen=True)
class AR:
    """A stationary autoregression along a mode, for `covariance=`.

    Lags count the steps of the mode's labels, including absent ones. The likelihood is exact.

    Args:
        order: The number of previous slices on which a slice depends. `AR(1)` is `"ar1"`.
    """

    order: int

    is_dense = has_variances = False

    def __post_init__(self) -> None:
        is_integer = isinstance(self.order, Integral) and not isinstance(self.order, bool)
        if not (is_integer and 1 <= self.order <= MAX_ORDER):
            raise InputError(
                f"The order of AR must be an integer from 1 to {MAX_ORDER}, not {self.order!r}."
            )

    @property
    def name(self) -> str:
        return f"ar{self.order}"

    def create_factor(self, summary: ModeSummary, /) -> Factor:
        size = len(summary.positions)
        if self.order == 1 or size == 1:
            return AR1.create_factor(summary)
        if size <= self.order:
            raise InputError(
                f"AR({self.order}) needs more than {self.order} slices that vary, but "
                f"{summary.mode_slices.mode_name} has {size}. Choose a lower order."
            )
        positions = read_mode_positions(summary)
        template = Autoregression(np.arange(size), np.zeros(self.order), positions)
        return template.with_unsorted_coordinates(positions[summary.positions])


@register
@dataclass(frozen=True, eq=False)
class Autoregression(GridFactor):
    """The marginal, at `positions`, of an autoregression on all steps from the first to the last.

    `linked_parameters` has the inverse hyperbolic tangent of each partial autocorrelation, so any
    values give a stationary process.
    """

    positions: Array
    linked_parameters: Array
    mode_positions: Array = None

    record_kind, record_keys = "autoregression", ("positions", "linked_parameters")

    @property
    def order(self) -> int:  # type: ignore[override]
        return int(self.linked_parameters.shape[-1])

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"ar{self.order}"

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.positions)

    rank = size

    @property
    def _grid_size(self) -> int:
        return int(self.positions[-1] - self.positions[0]) + 1

    @property
    def precision_bandwidth(self) -> int:  # type: ignore[override]
        absent = self._absent_steps
        return self.order if absent is None else absent.compute_precision_bandwidth()

    @property
    def has_local_update(self) -> bool:  # type: ignore[override]
        return self._grid_size > self.size

    @property
    def working_cell_count(self) -> int:  # type: ignore[override]
        return self.order * max(len(build_stencil(self.order)), self._grid_size)

    @cached_property
    def _predictors(self) -> Predictors:
        return Predictors(self.linked_parameters)

    @cached_property
    def _whitener(self) -> Array:
        """The bands of the whitener of the whole grid."""
        return self._predictors.build_whitener(self._grid_size)

    @cached_property
    def _absent_steps(self) -> AbsentSteps | None:
        if self._grid_size == self.size:
            return None
        return AbsentSteps(self.positions - self.positions[0], self._predictors)

    @cached_property
    def log_det(self) -> Array:
        absent = self._absent_steps
        log_det = self._predictors.compute_log_det(self._grid_size)
        return log_det if absent is None else log_det + absent.compute_log_det(self._predictors)

    def with_positions(self, positions: Array) -> Self:
        size, grid_size = len(positions), positions[-1] - positions[0] + 1
        if grid_size > max(MAX_STEPS_PER_SLICE * size, MAX_SMALL_GRID_SIZE):
            raise InputError(
                f"The {size:,} slices of AR({self.order}) span {grid_size:,} steps; the limit is "
                f'{MAX_STEPS_PER_SLICE} for each slice. Use "ar1" or Matern, whose cost does not '
                "depend on the absent steps."
            )
        return replace(self, positions=positions)

    def whiten(self, x: Array, axis: int) -> Array:
        absent = self._absent_steps
        return multiply_bands(x, self._whitener, axis) if absent is None else absent.whiten(x, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        if (absent := self._absent_steps) is not None:
            return absent.whiten_transposed(z, axis)
        return multiply_bands(z, self._whitener, axis, transposed=True)

    def colorize(self, z: Array, axis: int) -> Array:
        absent = self._absent_steps
        return solve_bands(z, self._whitener, axis) if absent is None else absent.colorize(z, axis)

    def _solve_on_grid(self, x: Array, root: Array, axis: int) -> Array:
        """Apply the block, at `positions`, of the inverse of the matrix with the given `root`."""
        if (absent := self._absent_steps) is None:
            return solve_factorized_bands(x, root, axis)
        solution = solve_factorized_bands(absent.pad_present(x, axis), root, axis)
        return absent.take_present(solution, axis)

    def apply(self, x: Array, axis: int) -> Array:
        absent, whitener = self._absent_steps, self._whitener
        x = x if absent is None else absent.pad_present(x, axis)
        x = solve_bands(solve_bands(x, whitener, axis, transposed=True), whitener, axis)
        return x if absent is None else absent.take_present(x, axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        if inverse:
            return self.solve(self.apply_symmetric_root(x, axis, False), axis)
        lags, steps = np.arange(self.order + 1)[:, None], np.arange(self._grid_size)
        bands = self._predictors.compute_precision_entries(steps, lags, len(steps))
        diagonal_mask = (lags == 0) & np.isin(steps, self.positions - self.positions[0])
        return apply_inverse_root(
            lambda shift: self._solve_on_grid(
                x, factorize_bands(bands + shift * diagonal_mask), axis
            ),
            1 / self.size,
            2 * abs(bands).max(axis=-1).sum(),
        )

    def compute_variances(self) -> Array:
        return np.ones(self.size)

    def compute_precisions(self) -> Array:
        steps = self.positions - self.positions[0]
        precisions = self._predictors.compute_precision_entries(steps, 0, self._grid_size)
        absent = self._absent_steps
        return precisions if absent is None else precisions - absent.compute_precision_losses()

    def compute_correlations(self, lags: Array) -> Array:
        size = max(int(np.max(lags, initial=0)), self.order) + 1
        return solve_bands(np.eye(1, size)[0], self._predictors.build_whitener(size), -1)[lags]

    def describe(self) -> str:
        coefficients = ", ".join(f"{value:.4g}" for value in -self._predictors.polynomial[1:])
        return f"{self.name} (coefficients {coefficients})"

    @property
    def parameter_count(self) -> int:
        return self.order

    @property
    def absorbs_white_noise(self) -> bool:
        return self._grid_size <= self.order + 1

    def list_parameters(self) -> Iterator[Parameter]:
        for lag in range(1, self.order + 1):
            yield Parameter(f"coefficient_{lag}", -self._predictors.polynomial[..., [lag]])
        for lag in range(1, self.order + 1):
            values = np.tanh(self.linked_parameters[..., [lag - 1]])
            yield Parameter(f"partial_autocorrelation_{lag}", values, CORRELATION_LINK)

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        """Return the matrix of `_sum_lag_products`, with any absent steps at their means."""
        x, absent = as_contiguous(x, "float64"), self._absent_steps
        x = x if absent is None else absent.fill_grid(x, axis)
        lags = range(self.order + 1)
        return _sum_lag_products([compute_slice_products(x, axis, lag, batch) for lag in lags])

    def compute_expected_statistic(self, counts: Array) -> Array:
        lags, absent = np.arange(self.order + 1), self._absent_steps
        bands = self.compute_correlations(lags)[:, None] * np.ones(self._grid_size)
        bands = bands if absent is None else bands - absent.compute_conditional_covariance()
        return counts[0] * _sum_lag_products([bands[lag, : self._grid_size - lag] for lag in lags])

    def compute_mean_square(self, statistic: Array) -> Array:
        return self._predictors.compute_quadratic_form(statistic) / self.size

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        """Maximize the likelihood or, with absent steps, a lower bound that touches it here."""
        absent = self._absent_steps

        def compute_losses(points: Array) -> Array:
            predictors = Predictors(points)
            log_dets = predictors.compute_log_det(self._grid_size)
            if absent is not None:
                log_dets = log_dets + absent.compute_log_dets(points)
            mean_squares = predictors.compute_quadratic_form(statistic[..., None, :, :]) / self.size
            quadratic_terms = np.log(np.maximum(mean_squares, TINY)) if free_scale else mean_squares
            return np.where(mean_squares > 0, log_dets / self.size + quadratic_terms, np.inf)

        estimate = np.arctanh(estimate_partial_correlations(statistic))
        current = np.broadcast_to(self.linked_parameters, estimate.shape)
        with np.errstate(invalid="ignore"):
            losses = compute_losses(np.stack([current, estimate], axis=-2))
            start = np.where(losses[..., 1:] < losses[..., :1], estimate, current)
            point, loss = minimize_loss(compute_losses, start)
            is_valid = np.isfinite(loss) & (
                Predictors(point).log_variances[..., -1] > np.log(MIN_INNOVATION_VARIANCE)
            )
            gain = np.where(is_valid, losses[..., 0] - loss, 0)[()] / 2
        factor = replace(self, linked_parameters=np.where(is_valid[..., None], point, 0))
        return FactorUpdate(factor, factor.compute_mean_square(statistic), gain, is_valid)

    def to_vector(self, origin: Self) -> Array:
        return self.linked_parameters - origin.linked_parameters

    def from_vector(self, vector: Array) -> Self:
        point = np.clip(
            self.linked_parameters + vector, -MAX_LINKED_PARAMETER, MAX_LINKED_PARAMETER
        )
        return replace(self, linked_parameters=point)


def _sum_lag_products(products: Sequence[Array]) -> Array:
    """Return the matrix D of Box and Jenkins, given the `products` of the slices at each lag.

    D[j, j + k] sums the products at lag k, except the first j and the last j. The whitened sum of
    squares is the quadratic form of D in the normalized polynomial of the autoregression.
    """
    size = len(products)
    matrix = np.empty((*products[0].shape[:-1], size, size))
    for lag, values in enumerate(products):
        rows = np.arange(size - lag)
        ends = values[..., : len(rows) - 1] + values[..., ::-1][..., : len(rows) - 1]
        omitted = np.cumulative_sum(ends, axis=-1, include_initial=True)
        sums = values.sum(axis=-1, keepdims=True) - omitted
        matrix[..., rows, rows + lag] = matrix[..., rows + lag, rows] = sums
    return matrix
