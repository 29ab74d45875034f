"""Standard errors of a linear mean's coefficients, by the method that the data allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions, Status
from ..estimation.problem import create_problem
from ..estimation.reweighting import repeat_fit
from ..linalg import TINY, Array, concatenate_blocks
from ..means.base import START_TOLERANCE
from ..means.results import CellDesign, LinearModel
from .bootstrap import BootstrapDesign, BootstrapSample, run_bootstrap
from .intervals import MIN_SUCCESS_FRACTION
from .sandwich import compute_incomplete_sandwich, compute_sandwich, moderate_variances
from .simulation import Simulation

# Up to this `overfit_fraction`, or above this many cells, the covariance is not refitted.
MAX_OVERFIT_FRACTION, MAX_JACKKNIFE_CELLS = 0.05, 1e7
# The first-order correction for an estimated covariance is not extrapolated beyond this fraction.
MAX_CORRECTED_FRACTION = 0.5
# More clusters than this are merged into this many folds, which bounds the number of refits.
MAX_FOLD_COUNT = 30
# The tolerances are in nats. Leaving out a fold moves a coefficient by about 1 / (2 folds) nats.
JACKKNIFE_OPTIONS = OptimizerOptions(tol=1e-4, max_iter=100)
SIMULATION_OPTIONS = OptimizerOptions(tol=0.01, max_iter=50)
# One tensor of up to this many cells is simulated, this many times.
MAX_SIMULATED_CELLS, SIMULATION_COUNT = 1e5, 99


class SamplingErrors(NamedTuple):
    """Standard errors, degrees of freedom that broadcast to them, and the name of the method."""

    standard_errors: Array
    df: Array
    method: str


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorEstimator:
    """Estimates the sampling errors of the coefficients of `model.mean`.

    Attributes:
        observed_mask: Marks the observed cells, with shape (observations, *modes).
        clusters: The cluster index of each observation, or None.
        cell_count: The number of observed cells on the support.
        residual_df: `cell_count` minus the number of parameters of the mean.
        build_result: Returns a mean's coefficients and model-based errors in NumPy, given the
            model and a mask of observed cells.
    """

    model: Model
    observed_mask: Array
    clusters: Array | None
    cell_count: int
    residual_df: int
    build_result: Callable[[Model, Array], LinearModel]

    @cached_property
    def result(self) -> LinearModel:
        return self.build_result(self.model, self.observed_mask)

    @cached_property
    def model_errors(self) -> Array:
        return np.asarray(self.result.standard_errors)

    @property
    def needs_data(self) -> bool:
        """Whether the errors come from the residuals. A known covariance is taken as true."""
        is_known = not self.model.covariance_parameter_count and self.clusters is None
        return len(self.observed_mask) > 1 and not is_known

    @property
    def overfit_fraction(self) -> float:
        """To first order, the relative error of a standard error from the estimated factors."""
        if not self.model.mean.needs_covariance:
            return 0.0
        return 2 * self.model.covariance.parameter_count / self.residual_df

    @property
    def overfit_correction(self) -> float:
        return 1 / (1 - min(self.overfit_fraction, MAX_CORRECTED_FRACTION))

    @cached_property
    def model_df(self) -> float:
        """The degrees of freedom of the model's variance of one cell."""
        variance_count = self.model.free_scale + sum(
            np.size(parameter.values) - 1
            for parameter in self.model.covariance.list_parameters()
            if parameter.name == "variance"
        )
        return self.residual_df / variance_count if variance_count else inf

    def estimate_from_data(self, data: Array, weights: Array) -> SamplingErrors:
        """Estimate from the variation between clusters. `weights` are those of the family."""
        mean, is_complete = self.model.mean, self.observed_mask.all()
        is_covariance_fixed = (
            self.overfit_fraction <= MAX_OVERFIT_FRACTION
            or self.observed_mask.size > MAX_JACKKNIFE_CELLS
        )
        if designs := mean.list_cell_designs(len(weights)):
            errors = self._estimate_by_cell(designs, data, weights)
        elif mean.is_shared and mean.can_batch and is_complete and is_covariance_fixed:
            errors = self._estimate_by_observation(data, weights)
        else:
            errors = self._run_jackknife(data)
        # Where a single observation determines a coefficient, only the model has its variance.
        fallback, is_estimated = self.correct_model_errors(), np.isfinite(errors.standard_errors)
        default = fallback.standard_errors if self.clusters is None else np.nan
        standard_errors = np.where(is_estimated, errors.standard_errors, default)
        return SamplingErrors(
            np.where(self.model_errors > 0, standard_errors, self.model_errors),
            np.where(is_estimated & (self.model_errors > 0), errors.df, fallback.df),
            errors.method if is_estimated.any() else fallback.method,
        )

    def estimate_from_model(self) -> SamplingErrors:
        """Take the form of the model as true, and allow for its estimated covariance."""
        model, mask = self.model, self.observed_mask
        if (
            not (model.mean.needs_covariance and model.covariance.parameter_count)
            or mask.size > MAX_SIMULATED_CELLS
        ):
            return self.correct_model_errors()
        units = np.where(self.model_errors > 0, self.model_errors, np.nan)

        def measure_refit(sample: BootstrapSample) -> Array:
            refit = self.build_result(sample.model, mask)
            change = np.asarray(refit.coefficients) - np.asarray(self.result.coefficients)
            return (np.array([change, np.asarray(refit.standard_errors)]) / units) ** 2

        design = BootstrapDesign(model, len(mask), ~mask, SIMULATION_OPTIONS, needs_float64=True)
        simulation = Simulation(SIMULATION_COUNT, np.random.default_rng(0), job_count=1)
        (values,), success_count, _ = run_bootstrap(design, [measure_refit], simulation)
        if success_count < MIN_SUCCESS_FRACTION * SIMULATION_COUNT:
            return self.correct_model_errors()
        squared_errors, variances = np.stack(values, axis=1)
        average = variances.mean(axis=0)
        df = 1 / (variances.var(axis=0) / (2 * average**2) + 1 / success_count)
        ratios = np.nan_to_num(squared_errors.mean(axis=0) / average, nan=1)
        return SamplingErrors(
            self.model_errors * np.sqrt(ratios), np.nan_to_num(df, nan=inf), "model"
        )

    def correct_model_errors(self) -> SamplingErrors:
        """Correct the model's errors in closed form for the estimated mean and covariance."""
        scale_ratio = self.cell_count / self.residual_df if self.model.free_scale else 1
        factor = scale_ratio**0.5 * self.overfit_correction
        return SamplingErrors(self.model_errors * factor, self.model_df, "model")

    @property
    def _weight_correction(self) -> Array:
        """The factor by which a sandwich with fixed weights understates a standard error."""
        return self.model.family.compute_mean_variance_ratio(self.model.covariance.rank)

    def _estimate_by_cell(
        self, designs: list[CellDesign], data: Array, weights: Array
    ) -> SamplingErrors:
        deviations = self.model.covariance.compute_deviations().ravel()
        deviations = np.where(deviations > 0, deviations, np.nan)
        is_complete, terms = self.observed_mask.all(), []
        for design in designs:
            rows = design.rows
            clusters = None if self.clusters is None else self.clusters[rows]
            mean, units = self.model.mean.get_values(rows), abs(design.contrasts).max(axis=1)
            scaled = design._replace(contrasts=design.contrasts / units.clip(TINY)[:, None])
            sandwich = (
                compute_sandwich(scaled, data[rows, ...], mean, weights[rows], clusters)
                if is_complete
                else compute_incomplete_sandwich(scaled, data[rows] - mean, weights[rows], clusters)
            )
            for unit, variances, model_variances, df in zip(units, *sandwich, strict=True):
                ratios = variances / model_variances.clip(TINY) / deviations**2
                ratios, moderated_df = moderate_variances(ratios, df, self.model_df)
                terms.append((unit * deviations * np.sqrt(ratios * model_variances), moderated_df))
        errors, df = np.stack(terms, axis=1).reshape(2, *self.model_errors.shape)
        return SamplingErrors(errors * self._weight_correction, df, "sandwich")

    def _estimate_by_observation(self, data: Array, weights: Array) -> SamplingErrors:
        """Use that a shared mean's coefficients average those of the single observations."""
        mean, covariance = self.model.mean, self.model.covariance

        def fit_block(block: Array, rows: slice) -> Array:
            refits = mean.refit(block[:, None].astype(np.float64), covariance, START_TOLERANCE)
            return mean.flatten_coefficients(refits)

        units = np.where(self.model_errors > 0, self.model_errors, 1)
        estimates = (concatenate_blocks(fit_block, data) - mean.flatten_coefficients(mean)) / units
        average = np.average(estimates, axis=0, weights=weights)
        design = CellDesign.from_average(len(weights))
        sandwich = compute_sandwich(design, estimates, average, weights, self.clusters)
        factor = self._weight_correction * self.overfit_correction
        errors = units * np.sqrt(sandwich.variances[0]) * factor
        return SamplingErrors(errors, sandwich.df[0], "sandwich")

    def _run_jackknife(self, data: Array) -> SamplingErrors:
        """Refit the mean and the covariance without each fold of clusters in turn.

        Under the model, a fold's squared change of a coefficient has as its expectation the
        increase of the model's variance. That gives the normalization and the degrees of freedom.
        """
        model, data = self.model, concatenate_blocks(lambda block, rows: block, data)
        clusters = np.arange(len(data)) if self.clusters is None else self.clusters
        # The permutation keeps the folds independent of any period in the design.
        folds = np.random.default_rng(0).permutation(clusters.max() + 1)[clusters] % MAX_FOLD_COUNT
        options = replace(JACKKNIFE_OPTIONS, tol=JACKKNIFE_OPTIONS.tol / self.cell_count)
        units = np.where(self.model_errors > 0, self.model_errors, np.nan)
        changes, increases = [], []
        for fold in range(folds.max() + 1):
            if model.mean.is_shared:
                subset = data[folds != fold]
            else:
                subset = data.copy()
                subset[folds == fold] = np.nan
            mask, refit = ~np.isnan(subset), repeat_fit(create_problem(subset), model, options)
            if refit.status == Status.DEGENERATE:  # too few observations remain for the covariance
                return SamplingErrors(np.full(units.shape, np.nan), np.nan, "jackknife")
            result = self.build_result(replace(model, mean=refit.model.mean), mask)
            changes.append(np.asarray(result.coefficients) - np.asarray(self.result.coefficients))
            increases.append((np.asarray(result.standard_errors) / units) ** 2 - 1)
        increases = np.maximum(increases, TINY**0.25)
        total = np.sum(increases, axis=0)
        ratios = ((np.array(changes) / units) ** 2).sum(axis=0) / total
        df = np.maximum(total**2 / np.square(increases).sum(axis=0) - 1, 1)
        return SamplingErrors(units * np.sqrt(ratios), df, "jackknife")
