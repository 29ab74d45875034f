"""The kinds of update that the optimizer can make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, sqrt

import numpy as np

from ..covariance.density import compute_log_density
from ..families.normal import MIN_SCALE_RATIO
from .acceleration import Extrapolator
from .convergence import (
    EXACT_FIT_FRACTION,
    FAST_CONVERGENCE_RATE,
    MIN_GAIN,
    check_amplification,
    estimate_remaining_gain_factor,
)
from .model import DataSource, DegenerateError, Model, Step, compute_step
from .optimizer import OptimizerState, Schedule

# The least scale, just above the smallest normal float.
MIN_SCALE = 1e-307
# Simultaneous updates without a safeguard go on for at most this many sweeps.
MAX_SIMULTANEOUS_SWEEPS = 10
# If the second of them still gains this much per cell, the start was far from the maximum.
MAX_SIMULTANEOUS_GAIN = 0.5
# The relative round-off of a log-likelihood, before whitening amplifies it.
LIKELIHOOD_ROUND_OFF = 1e-14
# An update that loses likelihood is halved at most this many times.
MAX_HALVING_COUNT = 6
# Without a likelihood, an extrapolation is rejected if its step is this many times the last.
MAX_GAIN_GROWTH = 4.0
# The shrinkage fixed point is not a stationary point of the likelihood, whose error is therefore
# O(sqrt(gain)). With `tol` up to the second number, it gets this many more sweeps.
EXTRA_SHRINKAGE_SWEEPS, MAX_EXTRA_SWEEP_TOLERANCE = 5, 1e-8


@dataclass
class CyclicUpdates(Schedule):
    """Update one block after another. That never loses likelihood, and works on a batch."""

    source: DataSource
    is_finished: Callable[[OptimizerState], bool]
    is_speculative: bool = False

    def advance(self, state: OptimizerState) -> bool:
        blocks = state.model.covariance.blocks
        index = len(state.cyclic_gains) % max(len(blocks), 1)
        step = compute_step(self.source, state.model, blocks[index : index + 1])
        state.model, state.log_likelihood = step.proposal, step.log_likelihood + step.gain
        state.is_valid = state.is_valid & step.is_valid
        state.cyclic_gains.append(step.gain)
        state.sweep_count += index == 0
        return self.is_finished(state)


@dataclass
class ScaleUpdates(Schedule):
    """Iterate the mean and solve for the scale, where the covariance has no other parameters."""

    source: DataSource

    def advance(self, state: OptimizerState) -> bool:
        statistics = self.source.compute_statistics(state.model, [])
        model, mean_square = statistics.model, statistics.mean_square
        if model.free_scale:
            scale = model.covariance.scale * max(mean_square, MIN_SCALE_RATIO)
            model, mean_square = model.with_scale(max(scale, MIN_SCALE)), 1.0
        covariance, rank = model.covariance, model.covariance.rank
        state.model, state.sweep_count = model, state.sweep_count + 1
        state.log_likelihood = compute_log_density(mean_square * rank, covariance) / rank
        state.remaining_gain = model.mean.remaining_improvement / covariance.scale / 2
        state.report_gain(state.remaining_gain)
        return bool(
            state.remaining_gain < state.options.tol
            or state.has_reached_iteration_limit
            or statistics.mean_square < EXACT_FIT_FRACTION
        )


@dataclass
class SimultaneousUpdates(Schedule):
    """Update all blocks in each pass, for as long as that converges quickly.

    Attributes:
        rate: The factor by which the last pass shrank the gain.
        has_overshot: Whether the start was so far off that the blocks corrected the same misfit.
        rejected_step: The step from the final model, if it was computed and not taken.
    """

    source: DataSource
    rate: float = 1.0
    has_overshot: bool = False
    gain: float = inf
    rejected_step: Step | None = None
    is_speculative = True

    def advance(self, state: OptimizerState) -> bool:
        if state.sweep_count >= min(state.options.max_iter - 1, MAX_SIMULTANEOUS_SWEEPS):
            return True
        step = compute_step(self.source, state.model, state.model.covariance.blocks)
        self.has_overshot = bool(state.sweep_count and step.gain > MAX_SIMULTANEOUS_GAIN)
        if self.has_overshot or step.gain > self.gain / 2:
            self.rate, self.rejected_step = 1.0, step
            return True
        rate, self.gain = step.gain / self.gain, max(step.gain, MIN_GAIN)
        self.rate = max(rate, FAST_CONVERGENCE_RATE)
        state.model, state.sweep_count = step.proposal, state.sweep_count + 1
        state.report_gain(self.gain)
        remaining = self.gain * rate * estimate_remaining_gain_factor(self.rate)
        return bool(state.sweep_count > 1 and remaining < state.options.tol)


class AcceleratedUpdates(Schedule):
    """Update all blocks in each pass and extrapolate, until the maximum is within `tol`.

    An extrapolation that loses likelihood is replaced by a sweep of cyclic updates, or by a shorter
    update where those can lose too. `rate` is the factor by which earlier sweeps shrank the gain,
    and `first_step` is the step from the current model, if `source` has already given it.
    """

    def __init__(
        self, source: DataSource, rate: float = 1.0, first_step: Step | None = None
    ) -> None:
        self.source, self.first_step = source, first_step
        self.extrapolator = Extrapolator(estimate_remaining_gain_factor(rate))
        self.best: Step | None = None
        self.extra_sweep_count = EXTRA_SHRINKAGE_SWEEPS

    def advance(self, state: OptimizerState) -> bool:
        blocks = state.model.covariance.blocks
        if self.best is None:
            self.start = state.model.covariance
            self.best = self.first_step or compute_step(self.source, state.model, blocks)
        best, covariance = self.best, self.best.model.covariance
        amplification = check_amplification(covariance, self.start) if blocks else 1.0
        extrapolated = self.extrapolator.propose_model(best)
        # The mean's own estimate of its remaining gain needs no factor.
        factor = self.extrapolator.remaining_gain_factor
        mean_gain = best.model.mean.remaining_improvement / covariance.scale / 2
        state.model, state.log_likelihood = best.model, best.log_likelihood
        state.remaining_gain = best.gain * factor - (factor - 1) * mean_gain
        is_exact = not blocks and covariance.scale < EXACT_FIT_FRACTION * self.start.scale
        if self._has_converged(state, best) or is_exact or state.has_reached_iteration_limit:
            return True
        state.sweep_count += 1
        round_off = LIKELIHOOD_ROUND_OFF * sqrt(amplification)
        self.best = self._try_model(extrapolated, best, round_off) or (
            self._sweep_safely(best)
            if covariance.has_monotone_updates
            else self._shorten_update(best, extrapolated, round_off)
        )
        state.report_gain(self.best.gain)
        return False

    def _has_converged(self, state: OptimizerState, best: Step) -> bool:
        tol = state.options.tol
        if not state.remaining_gain < tol:
            return False
        if best.model.covariance.maximizes_likelihood or tol > MAX_EXTRA_SWEEP_TOLERANCE:
            return True
        self.extra_sweep_count -= 1
        return bool(self.extra_sweep_count < 0 or best.gain <= tol**1.5)

    def _try_model(self, model: Model, best: Step, round_off: float) -> Step | None:
        """Return the step from `model`, or None if that model is worse than the best."""
        try:
            step = compute_step(self.source, model, model.covariance.blocks)
        except DegenerateError:
            return None
        objective, best_objective = (
            each.log_likelihood - each.model.covariance.penalty_per_cell for each in (step, best)
        )
        if objective >= best_objective - round_off * (1 + abs(best_objective)):
            return step
        if np.isnan(step.log_likelihood):  # the source does not compute it
            return step if step.gain < MAX_GAIN_GROWTH * best.gain else None
        # Shrinkage seeks a fixed point below the maximum, so a shorter step is progress too.
        is_progress = not model.covariance.maximizes_likelihood and step.gain < best.gain
        return step if is_progress else None

    def _sweep_safely(self, best: Step) -> Step:
        self.extrapolator.reject_extrapolation()
        blocks = best.model.covariance.blocks
        model = best.model if blocks else best.proposal
        for block in blocks:
            model = compute_step(self.source, model, [block]).proposal
        return compute_step(self.source, model, blocks)

    def _shorten_update(self, best: Step, rejected: Model, round_off: float) -> Step:
        """Halve the plain update until it gains.

        If that update itself was `rejected`, the history stays, so that the extrapolation can
        cancel the overshoot. A restart would repeat it.
        """
        model, origin = best.proposal, best.model.covariance
        if rejected is not model:
            self.extrapolator.reject_extrapolation()
        for _ in range(MAX_HALVING_COUNT):
            if model is not rejected and (step := self._try_model(model, best, round_off)):
                return step
            halfway = origin.from_vector(model.covariance.to_vector(origin) / 2)
            model = replace(model, covariance=halfway)
        return compute_step(self.source, model, origin.blocks)
