"""The one optimization loop, for a single data set or a batch.

The loop owns the state, the handling of failures and each member's status. A plan (`plans.py`)
gives it a sequence of schedules (`schedules.py`), and each schedule makes one kind of update.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf, nan
from typing import NamedTuple

import numpy as np

from ..linalg import Array
from .model import DegenerateError, Model

# A diverging mean makes many inner sweeps in each of ours, so it gets this fraction of `max_iter`.
DIVERGING_ITERATION_FRACTION = 1 / 50


@dataclass(frozen=True)
class OptimizerOptions:
    """When to stop.

    Attributes:
        tol: How far the log-likelihood may end below its maximum, per cell.
        max_iter: The maximum number of sweeps.
        on_sweep: Receives the gain per cell of each sweep.
        needs_log_likelihood: If False, a log-likelihood that needs further passes is NaN.
    """

    tol: float = 1e-9
    max_iter: int = 1000
    on_sweep: Callable[[float], None] | None = None
    needs_log_likelihood: bool = True


class Status(IntEnum):
    CONVERGED = 0
    STOPPED = 1  # at the iteration limit
    DEGENERATE = 2  # no usable maximum was reached, and the parameters are arbitrary


class OptimizationResult(NamedTuple):
    """Where an optimization ended. For a batch, the arrays have an entry for each member.

    Attributes:
        log_likelihood: Per cell.
        remaining_gain: The estimated distance to the maximum, per cell.
        status: A `Status`.
        failure: Why all members are degenerate, if they are.
    """

    model: Model
    log_likelihood: Array
    sweep_count: int
    remaining_gain: Array
    status: Array = Status.CONVERGED
    failure: DegenerateError | None = None


@dataclass
class OptimizerState:
    """What the schedules update.

    Attributes:
        cyclic_gains: The gain of each update of a single block.
        overshoots: For each over-relaxed update, the gain that it left in its own block.
    """

    start: Model
    options: OptimizerOptions
    model: Model = field(init=False)

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.model, self.sweep_count = self.start, 0
        self.log_likelihood: Array = nan
        self.remaining_gain: Array = inf
        self.is_valid: Array = np.True_
        self.cyclic_gains: list[Array] = []
        self.overshoots: list[float] = []

    @property
    def has_reached_iteration_limit(self) -> bool:
        max_iter, model = self.options.max_iter, self.model
        return self.sweep_count >= max_iter or (
            self.sweep_count >= DIVERGING_ITERATION_FRACTION * max_iter
            and model.mean.is_diverging(model.covariance)
        )

    def report_gain(self, gain: float) -> None:
        if self.options.on_sweep:
            self.options.on_sweep(gain)


class Schedule(ABC):
    """One kind of update, with its stopping rule.

    Attributes:
        is_speculative: Whether a failure only restarts the optimization, as for updates in float32.
        has_failed: Whether that has happened.
    """

    is_speculative = False
    has_failed = False

    @abstractmethod
    def advance(self, state: OptimizerState) -> bool:
        """Make one update of `state`. Return whether the schedule has finished."""


# Yields schedules, and may read the state that each has left before it chooses the next.
Plan = Callable[[OptimizerState], Iterable[Schedule]]


def maximize_likelihood(plan: Plan, start: Model, options: OptimizerOptions) -> OptimizationResult:
    """Run the schedules of `plan` from `start`. A failure sets the status and does not raise."""
    state, failure = OptimizerState(start, options), None
    for schedule in plan(state):
        try:
            while not schedule.advance(state):
                pass
        except DegenerateError as error:
            if not schedule.is_speculative:
                state.is_valid, failure = np.False_, error
                break
            schedule.has_failed = True
            state.restart()
    status = np.where(state.remaining_gain < options.tol, Status.CONVERGED, Status.STOPPED)
    status = np.where(state.is_valid, status, Status.DEGENERATE)[()]
    return OptimizationResult(
        state.model, state.log_likelihood, state.sweep_count, state.remaining_gain, status, failure
    )
