"""The distribution of requested cells, some of which lie in new slices, given the data."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from ..covariance.density import draw_noise
from ..data.new_slices import SliceRequest
from ..errors import ApproximationWarning, InputError
from ..inference.error_distribution import ErrorDistribution
from ..inference.held_out_slices import (
    Pattern,
    SliceCalibration,
    SliceGeometry,
    find_observed_slices,
)
from ..inference.prediction_error import MIN_DF
from ..inference.slice_parameter_error import MeanError, SliceParameterError
from ..linalg import Array
from ..means.new_slices import find_varying_mode
from ..messages import format_option
from ..missing.evaluation import (
    CONDITIONAL_MEAN_ONLY,
    INTERNAL_FILE_PREFIXES,
    MAX_DRAW_BATCH_CELLS,
    Evaluation,
)
from ..missing.iterative import VARIANCE_DRAW_COUNT
from ..missing.pattern import MissingPattern
from ..missing.results import ConditioningOutputs
from .continuation import build_given_data, find_continuation
from .extended_model import ExtendedModel
from .fit import FitRecord, cache_per_fit


class CalibratedCells(NamedTuple):
    """The held-out errors that apply to the requested cells in `mask`."""

    mask: Array
    distribution: ErrorDistribution


@dataclass(frozen=True, eq=False)
class PredictionRecord:
    """The state of a `Conditional` from `predict`. Its arrays have the observations on axis 0.

    A missing cell in the slices of the data has the results of `impute`.
    """

    model: ExtendedModel

    @cached_property
    def evaluation(self) -> Evaluation:
        """The requested cells and their mean, from which the results get their layout."""
        return replace(self._given, stack=self.model.stack, mean=self.model.mean_values)

    @property
    def _fit(self) -> FitRecord:
        return self.model.given.fit

    @property
    def _given(self) -> Evaluation:
        return self.model.given.conditional.evaluation

    @cached_property
    def missing_mask(self) -> Array:
        return np.isnan(self.model.stack.values)

    @cached_property
    def _predicted_mask(self) -> Array:
        """The cells of new slices that the model determines."""
        return self.model.request.find_new_cells() & ~np.isnan(self.model.mean_values)

    @cached_property
    def _center(self) -> Array:
        return self.model.predictor.predict_residuals(self._given.condition_residual().filled)

    def compute_mean(self) -> Array:
        return self.fill_missing_cells(self._center)

    def fill_missing_cells(self, residual: Array) -> Array:
        model = self.model
        return np.where(self.missing_mask, model.mean_values + residual, model.stack.values)

    def compute_deviations(self) -> Array:
        return self._calibrate_deviations(None)

    def compute_half_widths(self, level: float) -> Array:
        return self._calibrate_deviations(level)

    def _calibrate_deviations(self, level: float | None) -> Array:
        """Return the half-widths at `level`, or the standard deviations if it is None."""
        conditional, values = self.model.given.conditional, np.zeros(self.missing_mask.shape)
        if self._predicted_mask.any():
            modes, df = self.model.request.extended_modes, self._df
            ratio = _get_parameter_error(self._fit).compute_std_ratio(modes)
            for mask, distribution in self._calibrations:
                quantile = 1 if level is None else distribution.compute_quantile(level, df)
                # A cell that is new in several modes gets the widest of their calibrations.
                values[mask] = np.maximum(values[mask], quantile * distribution.multipliers)
            values *= np.where(self._predicted_mask, ratio * self._model_deviations, 0)
        if (imputed_mask := self.missing_mask & ~self.model.request.find_new_cells()).any():
            imputed = (
                conditional.compute_deviations()
                if level is None
                else conditional.compute_half_widths(level)
            )
            values[imputed_mask] = self.model.request.repeat_slices(imputed)[imputed_mask]
        return np.where(self.missing_mask & np.isnan(self.model.mean_values), np.nan, values)

    def draw_residuals(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """Yield the prediction plus the error that it makes on a draw from the model."""
        evaluation, predictor = self._given, self.model.predictor
        is_random = self.missing_mask & (self._model_deviations > 0)
        ratios = self.compute_deviations() / np.where(is_random, self._model_deviations, np.inf)
        norms, dimensions = 0, 0
        if evaluation.family.is_heavy_tailed:
            norms = evaluation.compute_squared_norms()
            dimensions = evaluation.condition_residual().dimensions
        for batch in batched(range(count), self._batch_size, strict=False):
            noise = draw_noise(len(batch) * len(ratios), predictor.extended, rng)
            noise = noise.reshape(len(batch), -1, *noise.shape[1:])
            noise = evaluation.family.scale_noise(noise, 2, rng, norms, dimensions)
            errors = predictor.select_slices(noise)
            errors = errors - self._predict_batch(predictor.select_known_slices(noise))
            if len(self._mean_error.directions):
                draws = self._mean_error.draw_errors(len(batch), rng)
                errors += np.concat([*self._iterate_mean_errors(draws)])
            yield from self._center + ratios * errors

    @property
    def _batch_size(self) -> int:
        cell_count = len(self.missing_mask) * int(np.prod(self.model.covariance.shape))
        return max(MAX_DRAW_BATCH_CELLS // cell_count, 1)

    def _fill_batch(self, residuals: Array) -> Array:
        """Impute the cells that the data lacks, in each of the `residuals` on axis 0."""
        evaluation, stacked = self._given, residuals.reshape(-1, *residuals.shape[2:])
        if not (mask := evaluation.missing_pattern.mask).any():
            return stacked
        pattern = MissingPattern(np.concat([mask] * len(residuals)))
        return pattern.condition(stacked, evaluation.covariance, CONDITIONAL_MEAN_ONLY).filled

    def _predict_batch(self, residuals: Array) -> Array:
        predicted = self.model.predictor.predict_residuals(self._fill_batch(residuals))
        return predicted.reshape(len(residuals), -1, *predicted.shape[1:])

    @cached_property
    def _mean_error(self) -> MeanError:
        """Without a new slice there is none to add, as `impute` includes it."""
        if self.model.request.extended_modes:
            return _get_parameter_error(self._fit).mean
        return MeanError(self._fit.model.mean, np.zeros((0, 0)))

    def _iterate_mean_errors(self, error: MeanError) -> Iterator[Array]:
        """Yield batches of the error that each direction leaves after kriging."""
        model, shape = self.model, self._given.residual.shape

        def stack_values(arrays: Iterable[Array], shape: tuple[int, ...]) -> Array:
            return np.array([np.broadcast_to(values, shape) for values in arrays])

        for start in range(0, len(error.directions), self._batch_size):
            batch = replace(error, directions=error.directions[start : start + self._batch_size])
            given = stack_values(batch.iterate_values(model.given.map_mean), shape)
            requested = stack_values(batch.iterate_values(model.map_mean), self.missing_mask.shape)
            yield requested - self._predict_batch(given)

    @cached_property
    def _model_deviations(self) -> Array:
        """The standard deviations under the fitted covariance, with the error of the mean."""
        variances = np.broadcast_to(self._compute_normal_variances(), self.missing_mask.shape)
        if self._given.family.is_heavy_tailed:
            result = replace(self._given.condition_residual(), variances=variances)
            variances = self._given.compute_variances(result)
        for errors in self._iterate_mean_errors(self._mean_error):
            variances = variances + (errors**2).sum(axis=0)
        return np.sqrt(variances)

    def _compute_normal_variances(self) -> Array:
        predictor, mask = self.model.predictor, self._given.missing_pattern.mask
        if not mask.any():
            return predictor.compute_variances()
        pattern = MissingPattern(predictor.pad_slices(mask, True))
        if pattern.is_exact(predictor.extended):
            outputs = ConditioningOutputs(variances=True)
            result = pattern.condition(np.zeros(pattern.mask.shape), predictor.extended, outputs)
            return predictor.select_slices(result.variances)
        warnings.warn(
            f"Exact conditioning with {pattern.mask.sum():,} missing and new cells exceeds the "
            "cost limit, so the part of `std` that is due to the missing cells is estimated from "
            "seeded draws. It is accurate to about 10%.",
            ApproximationWarning,
            skip_file_prefixes=INTERNAL_FILE_PREFIXES,
        )
        rng, variances = np.random.default_rng(0), predictor.compute_variances()
        for _ in range(VARIANCE_DRAW_COUNT):
            noise = draw_noise(len(mask), predictor.known, rng)
            errors = predictor.predict_residuals(noise - self._fill_batch(noise[None]))
            variances = variances + errors**2 / VARIANCE_DRAW_COUNT
        return variances

    @property
    def _df(self) -> float:
        """The degrees of freedom of the errors under the model."""
        observed_mask = ~self._given.missing_pattern.mask
        counts = observed_mask.reshape(len(observed_mask), -1).sum(axis=1)
        family_df = max(float(self._given.family.df + np.median(counts)), MIN_DF)
        return min(_get_parameter_error(self._fit).covariance.df, family_df)

    @cached_property
    def _calibrations(self) -> list[CalibratedCells]:
        request, calibrations = self.model.request, []
        order = len(request.shape)
        for mode in request.extended_modes:
            for pattern, members in self._group_slices(mode):
                is_member = np.isin(request.indices[mode], members)
                mask = self._predicted_mask & is_member.reshape(-1, *[1] * (order - mode - 1))
                categories = np.array(np.nonzero(mask)[1:])
                for requested_mode, indices in request.indices.items():
                    categories[requested_mode] = indices[categories[requested_mode]]
                categories[mode] = 0
                if mask.any():
                    folds = (
                        _get_calibration(self._fit).get_errors(pattern) if self._has_noise else []
                    )
                    distribution = ErrorDistribution.from_folds(folds, categories)
                    calibrations.append(CalibratedCells(mask, distribution))
        return calibrations

    @property
    def _has_noise(self) -> bool:
        """Whether the fit has training errors on which to calibrate."""
        return self._fit.has_data and not self._fit.is_exact

    def _group_slices(self, mode: int) -> Iterable[tuple[Pattern, Array]]:
        factor = self.model.covariance.separable_part.factors[mode]
        new_indices = np.arange(self.model.request.shape[mode], factor.size)
        if not self._has_noise:
            return [(Pattern(mode), new_indices)]
        geometry = SliceGeometry(factor, find_observed_slices(self._given, mode))
        return _get_calibration(self._fit).group_slices(mode, geometry, new_indices)


def build_prediction_record(
    fit: FitRecord, coords: Any, new_data: Any, covariates: Any
) -> PredictionRecord:
    """Validate the arguments of `Fit.predict`."""
    _check_no_sample_dim(fit, coords)
    if continuation := find_continuation(fit, new_data, covariates):
        given = continuation.joined_data
        request = SliceRequest.from_coords(given.modes, coords)
    else:
        request = SliceRequest.from_coords(fit.data.modes, coords)
        is_varying = find_varying_mode(fit.model.mean, request) is not None
        given = build_given_data(fit, new_data, None if is_varying else covariates)
    return PredictionRecord(ExtendedModel.from_request(given, request, covariates))


def _check_no_sample_dim(fit: FitRecord, coords: Any) -> None:
    for dim in fit.data.samples.dims:
        if isinstance(coords, dict) and dim in coords:
            raise InputError(
                f"{dim!r} indexes independent observations, which say nothing about new ones. To "
                "predict along it, fit without "
                + format_option("sample_dim")
                + ", and give it an AR or Matern factor."
            )


@cache_per_fit
def _get_parameter_error(fit: FitRecord) -> SliceParameterError:
    """Return the sampling error of a model that extends to new slices."""
    return SliceParameterError.from_model(fit.model, np.isnan(fit.numpy_data.values))


@cache_per_fit
def _get_calibration(fit: FitRecord) -> SliceCalibration:
    """Return the held-out errors that calibrate predictions. All calls share their refits."""
    return SliceCalibration(fit.model, fit.evaluate_training_data(), _get_parameter_error(fit))
