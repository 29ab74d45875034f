"""Repeat a sweep of alternating least squares until it converges, with Anderson acceleration."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..linalg import TINY, Array

# Maps factors to improved factors, the sum of squares that those explain, and its increase.
Sweep = Callable[[list[Array]], tuple[list[Array], Array, Array]]

# The number of differences that an extrapolation uses.
HISTORY_LENGTH = 6
# Below this ratio of successive gains, the remaining gain is estimated as a geometric series.
FAST_CONVERGENCE_RATE = 0.1
# Safety factors on the remaining gain. They are larger while the rate is still unknown.
FIRST_SWEEP_MARGIN, SECOND_SWEEP_MARGIN, GAIN_MARGIN = 1e4, 100, 4
# The trust region bounds an extrapolation's length relative to that of the plain update. It grows
# after an accepted step and shrinks after a rejected one.
INITIAL_STEP_RATIO, MAX_STEP_RATIO = 4.0, 1e4
STEP_GROWTH, STEP_REDUCTION = 2, 8
# A relative decrease of the explained sum of squares up to this is round-off.
ROUND_OFF = 4e-15
# The relative ridge that keeps nearly dependent differences solvable.
RIDGE = 1e-9
# A difference with a smaller squared norm is an unused entry of the history.
MIN_SQUARED_NORM = 1e-290


class ALSState(NamedTuple):
    """Factors, the sum of squares that they explain, and an estimate of its remaining increase."""

    factors: list[Array]
    explained: Array
    remaining_improvement: Array


def run_als(
    sweep: Sweep,
    factors: Sequence[Array],
    is_done: Callable[[ALSState], bool],
    max_sweeps: int,
    min_rate: float = 1.0,
) -> ALSState:
    """Sweep until `is_done`. An extrapolation that explains less is rejected.

    `min_rate` is a lower bound on the expected ratio of one sweep's gain to that of the previous.
    """
    factors, explained, gain = sweep(list(factors))
    batch, previous_gain = explained.shape, gain
    shapes = [factor.shape for factor in factors]
    offsets = [0, *accumulate(shape[-2] * shape[-1] for shape in shapes)]
    spans = [*zip(pairwise(offsets), shapes, strict=True)]

    def pack_factors(arrays: Sequence[Array]) -> Array:
        return np.concat([array.reshape(*batch, -1) for array in arrays], axis=-1)

    def unpack_factors(vector: Array) -> list[Array]:
        return [vector[..., start:stop].reshape(shape) for (start, stop), shape in spans]

    point = best = pack_factors(factors)
    state = ALSState(factors, explained, FIRST_SWEEP_MARGIN * gain)
    result_differences, update_differences = np.zeros((2, *batch, HISTORY_LENGTH, offsets[-1]))
    gain_factors = np.ones((2 * HISTORY_LENGTH, *batch))
    max_step_ratio = np.full(batch, INITIAL_STEP_RATIO)
    update = np.zeros_like(point)
    is_unaccelerated = np.ones(batch, bool)[()]
    for iteration in range(max_sweeps - 1):
        if is_done(state):
            break
        new_factors, explained, gain = sweep(unpack_factors(point))
        is_accepted = is_unaccelerated | (
            explained >= state.explained - ROUND_OFF * abs(state.explained)
        )
        # If each sweep gains a small fraction of the previous gain, little gain remains.
        rate = np.maximum(gain / (previous_gain + TINY), min_rate)
        are_all_accepted = _is_all(is_accepted)
        if are_all_accepted and _is_all(rate < FAST_CONVERGENCE_RATE):
            fast_state = ALSState(new_factors, explained, GAIN_MARGIN * gain * rate)
            if is_done(fast_state):
                return fast_state
        previous_gain = gain
        result = pack_factors(new_factors)
        new_update = result - point
        if iteration:
            result_differences[..., iteration % HISTORY_LENGTH, :] = result - best
            update_differences[..., iteration % HISTORY_LENGTH, :] = new_update - update
        new_ratio = np.minimum(STEP_GROWTH * max_step_ratio, MAX_STEP_RATIO)
        if not are_all_accepted:
            result_differences[~is_accepted] = update_differences[~is_accepted] = 0
            result = np.where(is_accepted[..., None], result, best)
            new_factors = unpack_factors(result)
            new_update = np.where(is_accepted[..., None], new_update, update)
            explained = np.where(is_accepted, explained, state.explained)[()]
            reduced_ratio = np.maximum(max_step_ratio / STEP_REDUCTION, 1)
            new_ratio = np.where(is_accepted, new_ratio, reduced_ratio)
        best, update, max_step_ratio = result, new_update, new_ratio

        point, step_ratio = best, np.zeros(batch)[()]
        if iteration:
            extrapolation = _compute_extrapolation(result_differences, update_differences, update)
            update_energy = np.vecdot(update, update) + TINY
            step_ratio = (np.vecdot(extrapolation, extrapolation) / update_energy) ** 0.5
            shrinkage = np.minimum(1, max_step_ratio / (step_ratio + TINY))
            # A step that opposes the update leads to a saddle point, so it is reversed.
            signs = 1 - 2 * (np.vecdot(extrapolation, update) < -update_energy)
            point = best + extrapolation * (signs * shrinkage)[..., None]
        is_unaccelerated = step_ratio == 0
        gain_factors[iteration % len(gain_factors)] = 1 + step_ratio
        margin = GAIN_MARGIN if iteration else SECOND_SWEEP_MARGIN
        remaining = margin * gain * gain_factors.max(axis=0)
        if not are_all_accepted:
            remaining = np.where(is_accepted, remaining, state.remaining_improvement)
        state = ALSState(new_factors, explained, remaining)
    return state


def _is_all(mask: Array) -> bool:
    """Like `mask.all()`, whose overhead on a scalar is a large part of a small sweep."""
    return bool(mask.all() if mask.ndim else mask)


def _compute_extrapolation(
    result_differences: Array, update_differences: Array, update: Array
) -> Array:
    """Return the step to the point where the stored differences predict a zero update."""
    gram = update_differences @ update_differences.mT
    diagonal = gram.reshape(*gram.shape[:-2], -1)[..., :: HISTORY_LENGTH + 1]
    diagonal += np.where(diagonal < MIN_SQUARED_NORM, 1.0, RIDGE * diagonal)
    weights = np.linalg.solve(gram, update_differences @ update[..., None])
    return (-weights.mT @ result_differences)[..., 0, :]
