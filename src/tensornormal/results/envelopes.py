"""Simulate the ranges of the plotted statistics under a true model."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np

from ..diagnostics.context import DiagnosticContext
from ..diagnostics.design import CheckDesign
from ..diagnostics.residual import Residual
from ..inference.bootstrap import run_bootstrap
from ..inference.simulation import Simulation
from ..linalg import Array, compute_gram

# A fixed seed makes the plots of one result identical on every run.
ENVELOPE_SEED = 0
COVERAGE = 0.99
# To keep plots quick, about this many cells are simulated, within these counts of data sets.
ENVELOPE_CELL_BUDGET = 1.2e7
MIN_SIMULATION_COUNT, MAX_SIMULATION_COUNT = 7, 99
# The cost of a refit with a nonlinear mean, relative to one with a linear mean.
NONLINEAR_COST_RATIO = 4
# Fewer draws than this do not reach the tails at `COVERAGE`.
MIN_EMPIRICAL_QUANTILE_DRAWS = 1000
# A Q-Q plot shows this many quantiles, plus this many order statistics at each end.
QUANTILE_COUNT, TAIL_COUNT = 150, 10
# A matrix with more rows would have less than a pixel for each, so only a window is plotted.
MAX_PLOTTED_SLICES, WINDOW_SIZE = 220, 100

type Bounds = tuple[Array, Array]


@dataclass(frozen=True)
class Envelopes:
    """The plotted statistics of simulated data sets.

    Attributes:
        draws: By statistic, its values with the data sets on axis 0.
        log_scale_keys: The skewed statistics, whose bounds are computed from their logarithms.
    """

    simulation_count: int
    draws: dict[Hashable, Array]
    log_scale_keys: tuple[Hashable, ...]

    def compute_pointwise_bounds(self, key: Hashable) -> Bounds | None:
        """Return bounds for each entry of the statistic `key`."""
        return self._compute_bounds(key, self.draws[key]) if self.simulation_count > 1 else None

    def compute_pooled_bounds(self, key: Hashable, mask: Array) -> Bounds | None:
        """Return one pair of bounds for all the entries in `mask`."""
        if self.simulation_count < 2 or not mask.any():
            return None
        return self._compute_bounds(key, self.draws[key][:, mask].ravel())

    def _compute_bounds(self, key: Hashable, draws: Array) -> Bounds:
        if key not in self.log_scale_keys:
            return _compute_prediction_interval(draws)
        lower, upper = _compute_prediction_interval(np.log(draws))
        return np.exp(lower), np.exp(upper)


def simulate_envelopes(
    context: DiagnosticContext, check_simulation_count: int, job_count: int
) -> Envelopes:
    design = context.design
    keys = [*_compute_statistics(context, context.residual)]
    statistic = design.build_statistic(
        lambda residual: [*_compute_statistics(context, residual).values()]
    )
    count = _choose_simulation_count(design, check_simulation_count)
    simulation = Simulation(count, np.random.default_rng(ENVELOPE_SEED), job_count)
    (batches,) = run_bootstrap(design.bootstrap_design, [statistic], simulation).values
    draws = {
        key: np.concat([batch[index] for batch in batches])
        for index, key in enumerate(keys)
        if batches
    }
    log_scale_keys = ("observations", ("energy", 0)) if design.model.family.is_heavy_tailed else ()
    return Envelopes(len(draws.get("cells", ())), draws, log_scale_keys)


def select_quantile_ranks(count: int) -> Array:
    """Return the ranks to plot of `count` sorted values: even in normal score, plus both tails."""
    from scipy.special import ndtr, ndtri

    if count <= QUANTILE_COUNT:
        return np.arange(count)
    min_score = ndtri(0.5 / count)
    ranks = (ndtr(np.linspace(min_score, -min_score, QUANTILE_COUNT)) * count).astype(int)
    lower_tail, upper_tail = np.arange(TAIL_COUNT), np.arange(count - TAIL_COUNT, count)
    return np.unique(np.concat([lower_tail, ranks, upper_tail]))


def compute_cell_quantiles(residual: Residual, active_mask: Array) -> Array:
    return _compute_quantiles(residual.whitened[:, active_mask])


def compute_observation_quantiles(residual: Residual, active_mask: Array) -> Array:
    is_active = active_mask.any(axis=tuple(range(1, active_mask.ndim)))
    return _compute_quantiles(compute_energies(residual, 0)[:, is_active])


def compute_energies(residual: Residual, axis: int) -> Array:
    """Return the whitened RMS of each observation (axis 0), or each slice's largest one."""
    if axis == 0:
        return np.sqrt(residual.norms / residual.weights / residual.covariance.rank)
    return np.sqrt(residual.compute_slice_energies(axis - 1).max(axis=1))


def select_window(size: int) -> Array:
    """Return the indices of the slices whose covariance is plotted."""
    return np.arange(size if size <= MAX_PLOTTED_SLICES else WINDOW_SIZE)


def compute_window_covariance(residual: Residual, mode: int) -> Array:
    """Return the whitened covariance of the window of `mode`, minus its expected value."""
    factor, axis = residual.covariance.approximate_separably().factors[mode], mode - residual.order
    indices = select_window(factor.size)
    gram = compute_gram(residual.whitened.take(indices, axis), axis, batch=1)
    expected = np.eye(len(indices))
    if factor.is_dense and factor.rank < factor.size:  # the identity on the support is a projection
        basis = factor.standardize(factor.build_root_matrix(), -2)[..., indices, :]
        expected = basis @ basis.mT
    return gram * (factor.rank / residual.cell_count) - expected


def _compute_statistics(context: DiagnosticContext, residual: Residual) -> dict[Hashable, Array]:
    """Return each plotted statistic for every data set in `residual`."""
    statistics: dict[Hashable, Array] = {
        "cells": compute_cell_quantiles(residual, context.active_mask),
        "observations": compute_observation_quantiles(residual, context.active_mask),
    }
    for axis in context.nonsingleton_axes:
        statistics["energy", axis] = compute_energies(residual, axis)
    for mode in context.nonsingleton_modes:
        if not context.design.fits_correlations(mode):
            statistics["covariance", mode] = compute_window_covariance(residual, mode)
    return statistics


def _compute_quantiles(rows: Array) -> Array:
    return np.sort(rows, axis=1)[:, select_quantile_ranks(rows.shape[1])]


def _choose_simulation_count(design: CheckDesign, check_simulation_count: int) -> int:
    cell_count = max(design.observation_count, design.training_count) * prod(
        design.model.covariance.shape
    )
    cost_ratio = 1 if design.model.mean.is_linear else NONLINEAR_COST_RATIO
    budget_count = int(ENVELOPE_CELL_BUDGET / cell_count / cost_ratio)
    count = min(budget_count, check_simulation_count, MAX_SIMULATION_COUNT)
    return max(count, MIN_SIMULATION_COUNT)


def _compute_prediction_interval(draws: Array) -> Bounds:
    """Return bounds for one more draw: empirical quantiles or, with few draws, a t interval."""
    from scipy.special import stdtrit

    count, probability = len(draws), (1 + COVERAGE) / 2
    if count >= MIN_EMPIRICAL_QUANTILE_DRAWS:
        return np.quantile(draws, 1 - probability, axis=0), np.quantile(draws, probability, axis=0)
    half_width = stdtrit(count - 1, probability) * sqrt(1 + 1 / count) * draws.std(axis=0, ddof=1)
    return draws.mean(axis=0) - half_width, draws.mean(axis=0) + half_width
