"""Which schedules the optimizer runs on which data source: the fastest sequence that is safe."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from ..covariance.base import Covariance
from ..linalg import TINY, Array, get_namespace, is_chunked, is_on_device
from .convergence import FAST_CONVERGENCE_RATE, CyclicProgress, check_amplification
from .flip_flop import FlipFlopUpdates, suits_flip_flop
from .model import DataSource
from .optimizer import OptimizerState, Schedule
from .schedules import AcceleratedUpdates, CyclicUpdates, ScaleUpdates, SimultaneousUpdates
from .sources.batch import BatchData
from .sources.cached import ResidualBlocks, WhitenedResidual
from .sources.complete import CompleteData
from .sources.compressed import compress_residual
from .sources.weighted import WeightedData

# Below this many cells, float32 saves no time.
MIN_FLOAT32_CELL_COUNT = 1 << 15
# The error of a log-likelihood per cell from a cached residual, before whitening amplifies it.
CACHE_ROUND_OFF = {"float32": 1e-14, "float64": 1e-30}
# That error may be this fraction of `tol` for the fit to end without an accelerated pass.
MAX_ROUND_OFF_FRACTION = 0.1
# The scatter of the cells has float64 round-off times their variance inflation, so it stands in for
# the data in the final updates only below this inflation.
MAX_COMPRESSED_INFLATION = 1e3
# The tolerances of cyclic updates about a mean that will still move, and after an overshoot.
FIXED_MEAN_TOLERANCE, OVERSHOOT_TOLERANCE = 1e-4, 1e-3
# Cyclic updates end after this many sweeps, or after the second number if their rate is above
# the third, since acceleration is then faster.
MAX_CYCLIC_SWEEPS, MIN_CYCLIC_SWEEPS, MAX_CYCLIC_RATE = 30, 5, 0.4
# The large gains of the first sweep make the rate look better than it is, by up to this factor.
EARLY_RATE_MARGIN = 4.0
# The number of float64 updates that may establish convergence without acceleration.
MAX_FINAL_UPDATE_COUNT = 2
# A batch member whose last sweep gained this multiple of `tol` has failed to converge.
MAX_BATCH_GAIN_RATIO = 200.0
# Bounds the measured rate of a batch, so that the remaining gain is finite.
MAX_BATCH_RATE = 0.99
# Other covariances converge at rates of 0.5 to 0.9, which the large first gain hides.
MIN_NONSEPARABLE_RATE = 0.8


def plan_complete_data(data: Array, state: OptimizerState) -> Iterator[Schedule]:
    """Approach the maximum in float32 where that is faster, and establish it in float64."""
    model, tol = state.model, state.options.tol
    covariance = model.covariance
    if model.family.is_heavy_tailed:
        yield from _plan_passes(lambda dtype: WeightedData(data, tol, dtype), data, state)
    elif not covariance.is_separable:
        yield from _plan_passes(lambda dtype: CompleteData(data, tol, dtype), data, state)
    elif not covariance.blocks:
        yield ScaleUpdates(CompleteData(data, tol))
    elif not any(covariance.separable_part.factors[mode].is_dense for mode in covariance.blocks):
        yield AcceleratedUpdates(CompleteData(data, tol))
    elif is_chunked(data):
        yield from _plan_passes(lambda dtype: CompleteData(data, tol, dtype), data, state)
    else:
        yield from _plan_cached_residual(data, state)


def plan_batch(data: Array, state: OptimizerState) -> Iterator[Schedule]:
    """Refit a batch of complete data sets, each on axis 0, from a model near their maxima."""
    yield CyclicUpdates(BatchData(data, state.options.tol), _has_batch_converged)
    covariance = state.model.covariance
    max_amplification = get_namespace(data).finfo(data.dtype).eps ** -1.5
    is_valid = state.is_valid & (
        covariance.compute_amplification(covariance)[0] <= max_amplification
    )
    state.is_valid = is_valid & np.isfinite(state.log_likelihood)


def _plan_cached_residual(data: Array, state: OptimizerState) -> Iterator[Schedule]:
    start, tol = state.model, state.options.tol
    compressed = compress_residual(data, start)
    values, origin = compressed or (data, start)
    dtype = "float64" if compressed else _select_dtype(data, start.covariance)
    cyclic_tol = max(tol, FIXED_MEAN_TOLERANCE) if start.mean.needs_covariance else tol
    is_finished = partial(_is_near_maximum, tol=cyclic_tol)
    flip_flop = None
    if suits_flip_flop(start):
        cell_count = max(data.shape[0] - start.mean.design_rank, 1) * start.covariance.rank
        flip_flop = FlipFlopUpdates(
            ResidualBlocks(values, origin, dtype), start, cell_count, is_finished
        )
        yield flip_flop
    if flip_flop is None or flip_flop.has_failed:
        yield CyclicUpdates(
            WhitenedResidual(ResidualBlocks(values, origin, dtype)),
            is_finished,
            is_speculative=dtype == "float32" or compressed is not None,
        )
    del flip_flop  # frees its residual
    if start.mean.needs_covariance:
        yield AcceleratedUpdates(CompleteData(data, tol))
        return
    covariance = state.model.covariance
    round_off = CACHE_ROUND_OFF[dtype] * covariance.compute_amplification(start.covariance)[0]
    progress = _measure_progress(state)
    is_accurate = covariance.maximizes_likelihood and round_off < MAX_ROUND_OFF_FRACTION * tol
    if compressed and covariance.compute_amplification(covariance)[0] > MAX_COMPRESSED_INFLATION:
        is_accurate = False
    exact = WhitenedResidual(ResidualBlocks(values, origin, "float64", is_cached=False))
    for _ in range(MAX_FINAL_UPDATE_COUNT if is_accurate else 0):
        if progress.estimate_remaining_gain(1) > tol or state.has_reached_iteration_limit:
            break
        yield CyclicUpdates(exact, lambda state: True)
        progress = _measure_progress(state)
        remaining = progress.estimate_remaining_gain()
        if remaining < tol and (progress.rate < FAST_CONVERGENCE_RATE or not remaining):
            state.remaining_gain = remaining
            return
    yield AcceleratedUpdates(CompleteData(data, tol), progress.rate)


def _plan_passes(
    create_source: Callable[[str], DataSource], data: Array, state: OptimizerState
) -> Iterator[Schedule]:
    """Make few passes, for data whose residual cannot be cached."""
    exact, dtype = create_source("float64"), _select_dtype(data, state.model.covariance)
    simultaneous = SimultaneousUpdates(create_source(dtype))
    yield simultaneous
    if not (simultaneous.has_failed or simultaneous.has_overshot):
        first_step = simultaneous.rejected_step if dtype == "float64" else None
        yield AcceleratedUpdates(exact, simultaneous.rate, first_step)
        return
    if state.model.covariance.blocks:
        state.restart()
        yield CyclicUpdates(exact, lambda state: _is_near_maximum(state, OVERSHOOT_TOLERANCE))
    yield AcceleratedUpdates(exact)


def _select_dtype(data: Array, covariance: Covariance) -> str:
    # PyTorch's settings can make a float32 product far coarser than float32 (TF32, autocast).
    is_faster = prod(data.shape) >= MIN_FLOAT32_CELL_COUNT and not is_on_device(data)
    return "float32" if is_faster and covariance.suits_float32() else "float64"


def _measure_progress(state: OptimizerState) -> CyclicProgress:
    return CyclicProgress.from_gains(state.cyclic_gains, len(state.model.covariance.blocks))


def _is_near_maximum(state: OptimizerState, tol: float) -> bool:
    """Return whether one more cyclic update should reach `tol`, or acceleration would be faster."""
    progress = _measure_progress(state)
    sweep_count = len(state.cyclic_gains) / progress.block_count
    if sweep_count.is_integer():
        state.report_gain(sum(progress.gains))
    if sweep_count > 1 and progress.rate > FAST_CONVERGENCE_RATE and state.model is not state.start:
        check_amplification(state.model.covariance, state.start.covariance)
    margin = EARLY_RATE_MARGIN if sweep_count <= 2 else 1
    # Whether the other blocks cancel an overshoot shows only in the next update of its own.
    overshoot = sum(state.overshoots[-progress.block_count :][1:])
    return (
        max(progress.estimate_remaining_gain(1) * margin, overshoot) < tol
        or (sweep_count > MIN_CYCLIC_SWEEPS and progress.rate > MAX_CYCLIC_RATE)
        or sweep_count >= min(state.options.max_iter, MAX_CYCLIC_SWEEPS)
    )


def _has_batch_converged(state: OptimizerState) -> bool:
    """Judge whole sweeps by the average gain of the valid members, and set their status."""
    model, gains, tol = state.model, state.cyclic_gains, state.options.tol
    block_count = max(len(model.covariance.blocks), 1)
    if len(gains) % block_count:
        return False
    last_gains = sum(gains[-block_count:])
    is_valid = state.is_valid = state.is_valid & np.isfinite(last_gains)
    if not (is_valid.any() and (model.covariance.blocks or model.family.is_heavy_tailed)):
        state.remaining_gain = 0.0
        return True
    is_slow = is_valid & (last_gains >= MAX_BATCH_GAIN_RATIO * tol)
    if state.sweep_count > 1:
        previous_gains = sum(gains[-2 * block_count : -block_count])
        last, previous = (np.mean(each, where=is_valid) for each in (last_gains, previous_gains))
        min_rate = 0.0 if model.covariance.is_separable else MIN_NONSEPARABLE_RATE
        rate = np.clip(last / (previous + TINY), min_rate, MAX_BATCH_RATE)
        state.remaining_gain = last_gains * rate / (1 - rate)
        if last * rate / (1 - rate) < tol / 2 and not is_slow.any():
            return True
    if state.sweep_count >= state.options.max_iter:
        state.is_valid = is_valid & ~is_slow
        return True
    return False
