"""Refit a batch of data sets that have the same missing cells, by masked least squares."""

from dataclasses import replace

import numpy as np

from ..linalg import Array, average_observations, is_on_device, sum_squares, zero_outside
from .model import Model
from .optimizer import OptimizationResult, OptimizerOptions, Status
from .problem import BatchProblem, MissingDataProblem
from .sources.complete import MEAN_TOLERANCE_FRACTION, compute_batch_residual
from .sources.incomplete import can_fit_observed_cells


def can_batch_incomplete(model: Model) -> bool:
    """Return whether `IncompleteBatchProblem` can repeat the fit of `model`.

    Diverging components are excluded, since only a separate refit stops early for them.
    """
    covariance = model.covariance
    return (
        covariance.is_separable
        and can_fit_observed_cells(model)
        and not (covariance.blocks or model.is_two_stage)
        and not model.mean.describe_degeneracy(covariance)
    )


class IncompleteBatchProblem(BatchProblem):
    """Data sets on axis 0, each with NaN in the same cells."""

    observed_mask: Array

    def __init__(self, data: Array) -> None:
        super().__init__(data)
        self.observed_mask = ~np.isnan(data[0])

    def count_cells(self, model: Model) -> Array:
        return np.count_nonzero(self.observed_mask)

    def run_optimizer(self, start: Model, options: OptimizerOptions) -> OptimizationResult:
        """Fit all means together, and then continue each one that has not converged."""
        covariance, mask, cell_count = start.covariance, self.observed_mask, self.count_cells(start)
        tol = options.tol * cell_count / mask.size  # the mean's gains are per cell, observed or not
        mean = start.mean.refit_observed(
            zero_outside(mask, self.data),
            average_observations(mask, mask.ndim - 1),
            covariance,
            MEAN_TOLERANCE_FRACTION * tol,
        )
        gains = mean.remaining_improvement / covariance.scale / 2
        statuses, parameters = np.full(len(gains), Status.CONVERGED), mean.get_parameters()
        for index in np.flatnonzero(gains > tol):
            member = replace(start, mean=mean.with_parameters([x[index] for x in parameters]))
            optimum = MissingDataProblem(self.data[index]).run_optimizer(member, options)
            gains[index], statuses[index] = optimum.remaining_gain, optimum.status
            for array, values in zip(parameters, optimum.model.mean.get_parameters(), strict=True):
                array[index] = values

        model = replace(start, mean=mean.with_parameters(parameters))
        residual = zero_outside(mask, compute_batch_residual(self.data, model.mean))
        mean_squares = sum_squares(covariance.whiten(residual), batch=1) / cell_count
        ratios = mean_squares if start.free_scale else 1.0
        log_variance = 2 * np.log(covariance.compute_deviations()).ravel() @ mask.sum(0).ravel()
        log_likelihoods = start.family.compute_log_densities(
            mean_squares / ratios, 1, log_variance / cell_count + np.log(ratios)
        )
        statuses[~np.isfinite(log_likelihoods)] = Status.DEGENERATE
        model = model.with_scale(covariance.scale * ratios)
        return OptimizationResult(model, log_likelihoods, 1, gains, statuses)


def create_batch_problem(data: Array, start: Model) -> BatchProblem:
    """NaN that no incomplete batch allows is an invalid value, which fails its data set."""
    has_nan = not is_on_device(data) and np.isnan(data[0]).any()
    is_incomplete = has_nan and can_fit_observed_cells(start)
    return IncompleteBatchProblem(data) if is_incomplete else BatchProblem(data)
