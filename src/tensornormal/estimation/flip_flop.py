"""Cyclic updates of full factors, which build the model only when they have finished."""

from collections.abc import Callable
from dataclasses import replace
from math import log, sqrt
from typing import cast

import numpy as np

from ..covariance.factors.dense import Full, compute_cholesky
from ..covariance.kronecker import Kronecker
from ..linalg import Array, add_arrays, cast_like, get_diagonal, invert_triangle
from .convergence import check_amplification
from .model import DegenerateError, Model
from .optimizer import OptimizerState, Schedule
from .sources.cached import ResidualBlocks

# The largest factor by which a step is lengthened. Below 2, the updates converge near a maximum.
MAX_RELAXATION = 1.8
# A step is lengthened only where the likelihood is about quadratic: if it gains less than this per
# cell, and multiplies no conditional standard deviation by less than the second number.
MAX_RELAXED_GAIN, MIN_RELAXED_DEVIATION_RATIO = 0.25, 0.5


def suits_flip_flop(model: Model) -> bool:
    """Return whether every factor is a full one, a known matrix or the identity."""
    return model.free_scale and all(
        type(factor) is Full
        if factor.parameter_count
        else factor.is_dense or (factor.is_identity and factor.rank == factor.size)
        for factor in model.covariance.separable_part.factors
    )


class FlipFlopUpdates(Schedule):
    """Over-relaxed cyclic updates, at the cost of one Cholesky root and its inverse for each.

    Other factors with p parameters, fitted to c cells, absorb on average the fraction 2p / c of a
    factor's error. Its step is that much too short, and is lengthened to make up for it.

    The updates compute no likelihood, so another schedule must follow.

    Attributes:
        cell_count: The number of independent cells in the residual.
        pending: By mode, the whitening that `residual` still lacks.
        triangles: By mode, the product of the Cholesky roots so far.
        mean_squares: By mode, the part of `triangles` that belongs to the scale.
    """

    is_speculative = True

    def __init__(
        self,
        residual: ResidualBlocks,
        start: Model,
        cell_count: int,
        is_finished: Callable[[OptimizerState], bool],
    ) -> None:
        self.residual, self.cell_count, self.is_finished = residual, cell_count, is_finished
        self.start = start.covariance.separable_part
        self.pending = {
            mode: factor.build_whitening_matrix()
            for mode, factor in enumerate(self.start.factors)
            if factor.is_dense
        }
        self.triangles: dict[int, Array] = {}
        self.mean_squares = dict.fromkeys(self.start.blocks, 1.0)

    def advance(self, state: OptimizerState) -> bool:
        index = len(state.cyclic_gains) % len(self.start.blocks)
        gain, relaxation = self._update_factor(self.start.blocks[index])
        state.cyclic_gains.append(gain)
        state.overshoots.append((relaxation - 1) ** 2 * gain)
        state.sweep_count += index == 0
        if not self.is_finished(state):
            return False
        state.model = self._build_model(state.model)
        check_amplification(state.model.covariance, self.start)
        return True

    def _update_factor(self, mode: int) -> tuple[float, float]:
        """Update the factor of `mode`. Return the plain step's gain, and its multiplier."""
        start, residual = self.start, self.residual
        factor, axis = start.factors[mode], residual.axes[mode]
        is_deferred = (
            not self.triangles and start.select_deferred_block([mode], residual.dtype) is not None
        )
        whitener = self.pending.pop(mode) if is_deferred else None
        grams = residual.transform_and_map(
            self.pending, lambda block: factor.compute_statistic(block, axis)
        )
        statistic = add_arrays(grams) * (factor.rank / (residual.observation_count * start.rank))
        if is_deferred:
            statistic = factor.whiten(factor.whiten(statistic, -1), -2)
        triangle, is_valid = compute_cholesky(statistic)
        if not is_valid:
            raise DegenerateError(start, mode)
        mean_square = float(factor.compute_mean_square(statistic))
        deviation, diagonal = sqrt(mean_square), get_diagonal(triangle)
        log_det_change = 2 * float(np.log(diagonal).sum()) / factor.rank
        is_quadratic = (
            log(mean_square) - log_det_change < 2 * MAX_RELAXED_GAIN
            and diagonal.min() > MIN_RELAXED_DEVIATION_RATIO * deviation
        )
        relaxation = self._compute_relaxation(mode) if is_quadratic else 1.0
        if relaxation > 1:
            excess = cast_like(np.eye(factor.rank) * ((relaxation - 1) * deviation), triangle)
            triangle = relaxation * triangle - excess
        inverse = invert_triangle(triangle)
        self.pending = {mode: inverse @ whitener if is_deferred else inverse}
        previous = self.triangles.get(mode)
        self.triangles[mode] = triangle if previous is None else previous @ triangle
        self.mean_squares[mode] *= mean_square
        return (mean_square - 1 - log_det_change) / 2, relaxation

    def _compute_relaxation(self, mode: int) -> float:
        fitted_factors = (self.start.factors[other] for other in self.triangles if other != mode)
        fraction = 2 * sum(factor.parameter_count for factor in fitted_factors) / self.cell_count
        return 1 / max(1 - fraction, 1 / MAX_RELAXATION)

    def _build_model(self, model: Model) -> Model:
        factors, scale = list(self.start.factors), self.start.scale
        for mode, triangle in self.triangles.items():
            mean_square = self.mean_squares[mode]
            factors[mode] = cast(Full, factors[mode]).multiply_root(triangle / sqrt(mean_square))
            scale = scale * mean_square
        covariance = Kronecker(tuple(factors), scale, self.start.support_tolerance)
        return replace(model, covariance=covariance)
