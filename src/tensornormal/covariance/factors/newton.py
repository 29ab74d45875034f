"""Newton steps for the few parameters of a factor, from finite differences of its loss."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ...linalg import Array

# Keeps the Hessian invertible where a parameter has no effect.
MIN_CURVATURE = 1e-9
# The longest step in any parameter. Losses are close to quadratic over this distance.
MAX_STEP = 1.0
# `search_line` stops below this decrease of the loss, or after this many trials.
LOSS_TOLERANCE, MAX_TRIALS = 1e-13, 100
# The step of finite differences, at which round-off and truncation errors are both negligible.
DIFFERENCE_STEP = 1e-3


@cache
def build_stencil(parameter_count: int) -> Array:
    """Return the offsets at which `QuadraticModel.from_stencil` needs the loss. The first is 0."""
    axes = np.eye(parameter_count)
    rows, columns = np.triu_indices(parameter_count, 1)
    return np.concat([0 * axes[:1], axes, -axes, axes[rows] + axes[columns]])


class QuadraticModel(NamedTuple):
    """The change of a loss as a function of the step. `hessian` is positive definite."""

    gradient: Array
    hessian: Array

    @classmethod
    def from_stencil(cls, losses: Array, parameter_count: int, spacing: float) -> QuadraticModel:
        """Differentiate the `losses` at `spacing` times the stencil. Curvatures become positive."""
        changes = losses[..., 1:] - losses[..., :1]
        forward, backward, mixed = np.split(changes, [parameter_count, 2 * parameter_count], -1)
        rows, columns = np.triu_indices(parameter_count, 1)
        lower = (forward + backward)[..., None] * np.eye(parameter_count)
        lower[..., columns, rows] = mixed - forward[..., rows] - forward[..., columns]
        curvatures, directions = np.linalg.eigh(np.nan_to_num(lower / spacing**2, posinf=0))
        curvatures = np.maximum(abs(curvatures), MIN_CURVATURE)
        gradient = np.nan_to_num((forward - backward) / (2 * spacing), posinf=0, neginf=0)
        return cls(gradient, directions * curvatures[..., None, :] @ directions.mT)

    def predict_decrease(self, step: Array) -> Array:
        return -np.vecdot(step, self.gradient + np.matvec(self.hessian, step) / 2)

    def compute_step(self) -> Array:
        """Return the Newton step, shortened to `MAX_STEP`."""
        step = -np.linalg.solve(self.hessian, self.gradient[..., None])[..., 0]
        return step / np.maximum(abs(step).max(axis=-1, keepdims=True) / MAX_STEP, 1)

    def compute_bounded_step(self, lower: Array, upper: Array) -> Array:
        """Return the best step in two parameters, within `MAX_STEP` and the given bounds."""
        lower, upper = np.maximum(lower, -MAX_STEP), np.minimum(upper, MAX_STEP)
        steps = [self.compute_step()]
        # A minimum that is not interior lies on one of the four edges.
        for fixed, free in ((0, 1), (1, 0)):
            for bound in (lower, upper):
                step = np.broadcast_to(bound, self.gradient.shape).copy()
                slope = self.gradient[..., free] + self.hessian[..., 0, 1] * step[..., fixed]
                step[..., free] = -slope / self.hessian[..., free, free]
                steps.append(step)
        candidates = np.clip(steps, lower, upper)
        best = self.predict_decrease(candidates).argmax(axis=0)
        return np.take_along_axis(candidates, best[None, ..., None], 0)[0]


def search_line(
    compute_loss: Callable[[Array], Array],
    propose_step: Callable[[Array], tuple[Array, Array]],
    point: Array,
    loss: Array,
) -> tuple[Array, Array]:
    """Take steps from `point`, which has `loss`, halving those that increase the loss.

    `propose_step` returns a step and its predicted decrease. Return the last point and its loss.
    """
    step_fraction, has_moved = np.ones(np.shape(loss)), True
    for _ in range(MAX_TRIALS):
        if has_moved:
            step, decrease = propose_step(point)
        if not (decrease * step_fraction > LOSS_TOLERANCE).any():
            break
        trial = point + step * step_fraction[..., None]
        trial_loss = compute_loss(trial)
        is_better = trial_loss < loss
        point, loss = np.where(is_better[..., None], trial, point), np.fmin(trial_loss, loss)
        step_fraction, has_moved = np.where(is_better, 1, step_fraction / 2), is_better.any()
    return point, loss


def minimize_loss(compute_losses: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """Return a local minimum and its loss. `compute_losses` takes points on axis -2."""
    parameter_count = start.shape[-1]
    offsets = DIFFERENCE_STEP * build_stencil(parameter_count)

    def propose_step(point: Array) -> tuple[Array, Array]:
        losses = compute_losses(point[..., None, :] + offsets)
        model = QuadraticModel.from_stencil(losses, parameter_count, DIFFERENCE_STEP)
        step = model.compute_step()
        return step, model.predict_decrease(step)

    def compute_loss(point: Array) -> Array:
        return compute_losses(point[..., None, :])[..., 0]

    return search_line(compute_loss, propose_step, start, compute_loss(start))
