"""The one bootstrap: draw data sets from a model or from the data, refit and measure them.

The checks, the plots' envelopes, the intervals and the likelihood-ratio tests are all statistics
of its samples, and one run can serve several of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from ..estimation.incomplete_batch import create_batch_problem
from ..estimation.model import Model
from ..estimation.optimizer import OptimizationResult, OptimizerOptions, Status
from ..estimation.problem import create_problem
from ..estimation.reweighting import repeat_fit
from ..linalg import (
    Array,
    cast_like,
    convert_to_float64,
    draw_standard_normal,
    is_on_device,
    move_to_device,
    reshape_array,
    take_slices,
)
from ..means.base import Mean
from .simulation import Simulation

# A batch has about this many cells, which fits a cache, and at most this many data sets.
BATCH_CELL_COUNT, MAX_BATCH_SIZE = 1 << 18, 250
# Each call to a device has a high fixed cost. About ten arrays of this size exist at a time.
DEVICE_BATCH_CELL_COUNT = 1 << 25
# A refit need only be within this many nats of its maximum, as its sampling error is half a nat
# for each parameter.
BATCH_TOLERANCE = 0.005
# The sweep limits of a batch, by whether each sweep also iterates the mean, or the family too.
MAX_SWEEPS, MAX_SWEEPS_WITH_MEAN, MAX_SWEEPS_WITH_FAMILY = 200, 20, 60
# The limit for each of two stages. Only the first iterates the mean, under a simple covariance.
MAX_SWEEPS_PER_STAGE = 60
# Within this range of the scale, squares of float32 draws neither overflow nor underflow.
MAX_FLOAT32_SCALE = 1e12


@dataclass(frozen=True)
class BootstrapDesign:
    """How data sets are drawn from `model` and refitted.

    Attributes:
        missing_mask: Marks the cells that are missing in each data set.
        separate_options: If set, each data set is refitted by itself, with `tol` in nats. Missing
            cells need that, unless `can_batch_incomplete`.
        is_refitted: If False, the samples keep `model`, as for known parameters.
        statistic_cell_count: The cells that a statistic draws for each data set.
        needs_float64: Whether to draw in float64 even where float32 would do.
        needs_numpy: Whether a statistic cannot run on a device.
        device_array: An array on the device of the batches; None for NumPy.
    """

    model: Model
    observation_count: int
    missing_mask: Array = False
    separate_options: OptimizerOptions | None = None
    is_refitted: bool = True
    statistic_cell_count: int = 0
    needs_float64: bool = False
    needs_numpy: bool = False
    device_array: Array = None

    def with_device(self, device_array: Array) -> Self:
        """Return this design on the device of `device_array`, if its batches can run there."""
        needs_numpy = self.needs_numpy or self.separate_options or np.any(self.missing_mask)
        if needs_numpy or not can_batch_on_device(self.model):
            return self
        return replace(self, device_array=device_array)

    @property
    def batch_size(self) -> int:
        model = self.model
        is_refitted_externally = not model.mean.can_batch and model.mean.can_refit(
            model.family.is_heavy_tailed
        )
        if self.separate_options or is_refitted_externally:
            return 1
        cell_count = self.observation_count * prod(model.covariance.shape)
        factors = model.covariance.separable_part.factors
        cell_count += sum(factor.working_cell_count for factor in factors)
        return get_batch_size(max(cell_count, self.statistic_cell_count), self.device_array)

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` data sets on axis 0."""
        model, count = self.model, self.observation_count
        data = draw_data_sets(model, model.mean, size, count, rng, self.device_array)
        if self.needs_float64:
            data = convert_to_float64(data)
        return np.where(self.missing_mask, np.nan, data) if np.any(self.missing_mask) else data

    def refit(self, data: Array, start: Model) -> OptimizationResult:
        """Refit the data sets on axis 0. The log-likelihoods are totals, not per cell."""
        try:
            if self.separate_options:
                return _refit_separately(data[0], start, self.separate_options)
            return _refit_batch(data, start)
        except np.linalg.LinAlgError:  # from a mean, such as the user's refit function
            return OptimizationResult(start, np.nan, 0, np.inf, Status.DEGENERATE)


def can_batch_on_device(model: Model) -> bool:
    """Return whether the refits of `model` can keep a batch of data sets on a device."""
    is_normal = not model.family.is_heavy_tailed
    return model.mean.can_stream and model.covariance.is_separable and is_normal


def _refit_separately(data: Array, start: Model, options: OptimizerOptions) -> OptimizationResult:
    problem = create_problem(data)
    cell_count = problem.count_cells(start)
    result = repeat_fit(problem, start, replace(options, tol=options.tol / cell_count))
    return result._replace(log_likelihood=result.log_likelihood * cell_count)


def _refit_batch(data: Array, start: Model) -> OptimizationResult:
    """A batch excludes no outliers, and a heavy-tailed family's log-likelihood is NaN in it."""
    problem, is_weighted = create_batch_problem(data, start), start.family.is_heavy_tailed
    cell_count = problem.count_cells(start)
    max_iter = MAX_SWEEPS_WITH_MEAN if start.mean.needs_covariance else MAX_SWEEPS
    if is_weighted or start.is_two_stage:
        max_iter = MAX_SWEEPS_WITH_FAMILY if is_weighted else MAX_SWEEPS_PER_STAGE
    options = OptimizerOptions(BATCH_TOLERANCE / cell_count, max_iter)
    result = repeat_fit(problem, replace(start, excluded_observations=()), options)
    return result._replace(
        log_likelihood=np.nan if is_weighted else result.log_likelihood * cell_count
    )


@dataclass(frozen=True, kw_only=True)
class ResamplingDesign(BootstrapDesign):
    """Draws whole clusters of `data` with replacement. The mean of `model` must be shared.

    Attributes:
        members: The indices of the observations of each cluster.
    """

    data: Array
    members: Sequence[Array]

    def with_device(self, device_array: Array) -> Self:
        design = super().with_device(device_array)
        return replace(design, data=move_to_device(self.data, design.device_array))

    @property
    def batch_size(self) -> int:
        has_equal_sizes = len(set(map(len, self.members))) == 1
        return super().batch_size if has_equal_sizes else 1

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        draws = rng.integers(len(self.members), size=size * len(self.members))
        rows = np.concat([self.members[cluster] for cluster in draws.tolist()])
        data = convert_to_float64(take_slices(self.data, rows, 0))
        return reshape_array(data, size, -1, *data.shape[1:])


class BootstrapSample(NamedTuple):
    """A batch of simulated data sets on axis 0, with their refits.

    Attributes:
        is_valid: Marks the data sets whose refit succeeded. The others have arbitrary parameters.
        rng: The batch's generator, for any further draws.
    """

    data: Array
    model: Model
    log_likelihoods: Array
    is_valid: Array
    rng: np.random.Generator

    def select_valid(self, values: Array, ndim: int = 0) -> Array:
        """Return the valid members of `values`, which has `ndim` axes after any batch axis."""
        shape = (len(self.is_valid), *np.shape(values)[np.ndim(values) - ndim :])
        return np.broadcast_to(values, shape)[self.is_valid]


class BootstrapResult(NamedTuple):
    """`values` has, for each statistic, its result for each batch in which a refit succeeded."""

    values: list[list[Any]]
    success_count: int
    failure_count: int


def run_bootstrap(
    design: BootstrapDesign,
    statistics: Sequence[Callable[[BootstrapSample], Any]],
    simulation: Simulation,
) -> BootstrapResult:
    """Apply each of `statistics` to the same samples."""
    design = design.with_device(simulation.device_array)
    if is_on_device(design.device_array):  # it parallelizes internally, and its memory is shared
        simulation = replace(simulation, job_count=1)

    def run_batch(size: int, rng: np.random.Generator) -> list[tuple[int, list[Any]]]:
        return measure_batch(design.draw(size, rng), rng)

    def measure_batch(data: Array, rng: np.random.Generator) -> list[tuple[int, list[Any]]]:
        result = OptimizationResult(design.model, np.nan, 0, 0.0)
        if design.is_refitted:
            result = design.refit(data, design.model)
        size = data.shape[0]
        is_valid = np.broadcast_to(result.status != Status.DEGENERATE, size)
        if not is_valid.any():  # one member can fail a decomposition of the whole batch
            halves = [data[: size // 2, ...], data[size // 2 :, ...]] if size > 1 else []
            return [batch for half in halves for batch in measure_batch(half, rng)]
        sample = BootstrapSample(data, result.model, result.log_likelihood, is_valid, rng)
        with np.errstate() if is_valid.all() else np.errstate(all="ignore"):
            return [(int(is_valid.sum()), [statistic(sample) for statistic in statistics])]

    batches = simulation.run_batches(run_batch, design.batch_size)
    success_count = sum(count for count, _ in batches)
    values = [[results[index] for _, results in batches] for index in range(len(statistics))]
    return BootstrapResult(values, success_count, simulation.count - success_count)


def get_batch_size(cell_count: int, device_array: Array = None) -> int:
    """Return how many data sets of `cell_count` cells make a batch."""
    batch_cell_count = DEVICE_BATCH_CELL_COUNT if is_on_device(device_array) else BATCH_CELL_COUNT
    return min(max(batch_cell_count // cell_count, 1), MAX_BATCH_SIZE)


def draw_data_sets(
    model: Model,
    mean: Mean,
    set_count: int,
    observation_count: int,
    rng: np.random.Generator,
    device_array: Array = None,
) -> Array:
    """Draw data sets about `mean`; on the host in float32, where that loses nothing."""
    covariance, values = model.covariance, mean.get_values()
    shape = (set_count, observation_count, *covariance.ranks)
    noise = model.family.scale_noise(draw_standard_normal(shape, rng, device_array), 2, rng)
    is_moderate = 1 / MAX_FLOAT32_SCALE < covariance.scale < MAX_FLOAT32_SCALE
    if is_moderate and covariance.suits_float32() and not values.any():
        return covariance.colorize(noise)
    data = covariance.colorize(convert_to_float64(noise))
    return data + cast_like(values, data)
