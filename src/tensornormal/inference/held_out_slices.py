"""Cross-validate prediction: hide whole slices from a refit, and predict each from its neighbors.

A slice beyond an end of a line, such as a later date, is calibrated by forecasts at the same
horizon, from refits to the earlier slices. Any other is calibrated by leaving out random slices.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..covariance.factors.base import Factor
from ..covariance.factors.dense import Dense
from ..errors import IllPosedError, InputError
from ..estimation.model import Model
from ..estimation.problem import MissingDataProblem
from ..estimation.reweighting import repeat_fit
from ..linalg import Array, broadcast_along_axis, invert_triangle, reduce_slices
from ..missing.evaluation import Evaluation
from ..missing.prediction import Predictor, create_predictor
from .held_out_errors import FOLD_COUNT, MIN_STD_RATIO, REFIT_OPTIONS, HeldOutErrors
from .slice_parameter_error import SliceParameterError, get_mean_values

# A held-out slice is predicted from this many others. Its standard deviation allows for that.
NEIGHBOR_COUNT = 32
# Fewer observed slices leave a refit too little to estimate a correlation.
MIN_SLICE_COUNT = 4
# A fold evaluates enough slices for this many cells with their neighbors, within these counts.
WINDOW_CELL_BUDGET, MIN_WINDOW_COUNT, MAX_WINDOW_COUNT = 1 << 18, 4, 200
# Observations are subsampled, so that a slice of all of them has about this many cells.
MAX_SLICE_CELL_COUNT = 1 << 14
# Forecasts are evaluated on this last fraction of the series, up to this fraction of it ahead.
EVALUATED_FRACTION, MAX_HORIZON_FRACTION = 0.5, 0.25
# Folds skip their refits if the model has fewer parameters than this for each observed cell, and
# the mode's factor for each observed slice. They leave too little to overfit.
MIN_PARAMETERS_PER_CELL, MIN_PARAMETERS_PER_SLICE = 0.002, 0.05
# Points lie on a line if their distances add up within this fraction of its length.
COLLINEARITY_TOLERANCE = 1e-9
# One of two terms may be singular on a window. This gives its correlations a Cholesky root.
WINDOW_RIDGE = 1e-12


class Pattern(NamedTuple):
    """Where a new slice of `mode` lies: about `horizon` slices beyond the slice `end`, if any."""

    mode: int
    end: int | None = None
    horizon: int = 1


class Fold(NamedTuple):
    """A refit to `training_fraction` of the slices, which lacks the slices `held_out`."""

    model: Model
    held_out: Array
    training_fraction: float


class SliceGeometry:
    """The distances between the slices of `factor`, of which those at `observed` have data."""

    def __init__(self, factor: Factor, observed: Array) -> None:
        self.function, self.observed = factor.get_correlation_function(), observed
        self._positions = np.zeros(factor.size, int)
        if self.function is not None:
            self._positions[self.function.indices] = np.arange(len(self.function.indices))

    def measure_distances(self, first: Array, second: Array) -> Array:
        """Without a correlation function, any two slices are at the distance 1."""
        if self.function is None:
            return np.not_equal(first, second) / 1.0
        return self.function.measure_distances(self._positions[first], self._positions[second])

    def sort_by_distance(self, index: int) -> Array:
        """Return the observed slices, from the nearest to the slice `index` to the farthest."""
        return self.observed[np.argsort(self.measure_distances(index, self.observed), stable=True)]

    @cached_property
    def ends(self) -> tuple[int, ...]:
        """The two outermost observed slices if all lie on a line, and otherwise none."""
        first = int(self.sort_by_distance(self.observed[0])[-1])
        last = int(self.sort_by_distance(first)[-1])
        sums = sum(self.measure_distances(end, self.observed) for end in (first, last))
        is_line = np.allclose(sums, self.measure_distances(first, last), COLLINEARITY_TOLERANCE, 0)
        return (first, last) if is_line and self.function else ()


def find_observed_slices(evaluation: Evaluation, mode: int) -> Array:
    """Return the slices of `mode` that have a variance and an observed cell."""
    is_observed = reduce_slices(np.logical_or, ~evaluation.missing_pattern.mask)[mode + 1]
    variances = evaluation.covariance.separable_part.factors[mode].compute_variances()
    return np.flatnonzero(is_observed & (variances > 0))


@dataclass(eq=False)
class SliceCalibration:
    """The held-out errors of `model`, whose training data has `evaluation`. Results are cached."""

    model: Model
    evaluation: Evaluation
    parameter_error: SliceParameterError
    _geometries: dict[int, SliceGeometry] = field(default_factory=dict)
    _folds: dict[tuple[int, int | None], list[Fold]] = field(default_factory=dict)
    _errors: dict[Pattern, list[HeldOutErrors]] = field(default_factory=dict)

    def _get_geometry(self, mode: int) -> SliceGeometry:
        if mode not in self._geometries:
            factor = self.model.covariance.separable_part.factors[mode]
            observed = find_observed_slices(self.evaluation, mode)
            self._geometries[mode] = SliceGeometry(factor, observed)
        return self._geometries[mode]

    def group_slices(
        self, mode: int, geometry: SliceGeometry, new_indices: Array
    ) -> Iterator[tuple[Pattern, Array]]:
        """Yield each pattern of the slices `new_indices` of an extended mode, with its slices."""
        training, is_inside = self._get_geometry(mode), np.ones(len(new_indices), bool)
        ends = geometry.ends if training.ends and len(geometry.observed) else ()
        for end, opposite in zip(ends, ends[::-1], strict=True):
            length = geometry.measure_distances(end, opposite)
            distances = geometry.measure_distances(end, new_indices)
            is_beyond = (geometry.measure_distances(opposite, new_indices) > length) & (
                distances < geometry.measure_distances(opposite, new_indices)
            )
            training_end = min(training.ends, key=partial(geometry.measure_distances, end))
            spacing = training.measure_distances(*training.ends) / (len(training.observed) - 1)
            max_horizon = max(MAX_HORIZON_FRACTION * len(training.observed), 1)
            octaves = np.log2((distances / spacing).clip(1)).round()
            horizons = 2 ** octaves.clip(max=np.floor(np.log2(max_horizon))).astype(int)
            for horizon in np.unique(horizons[is_beyond]).tolist():
                members = new_indices[is_beyond & (horizons == horizon)]
                yield Pattern(mode, training_end, horizon), members
            is_inside &= ~is_beyond
        if is_inside.any():
            yield Pattern(mode), new_indices[is_inside]

    def get_errors(self, pattern: Pattern) -> list[HeldOutErrors]:
        """Return the errors of each fold. The categories are the slices of the other modes."""
        if pattern not in self._errors:
            self._errors[pattern] = [*self._cross_validate(pattern)]
        return self._errors[pattern]

    @cached_property
    def _completed_data(self) -> Array:
        """With a conditional draw in each missing cell, the data is like a complete set."""
        evaluation, rng = self.evaluation, np.random.default_rng(0)
        if not evaluation.missing_pattern.mask.any():
            return evaluation.stack.values
        return next(evaluation.draw_residuals(1, rng)) + self.model.mean.get_values()

    def _get_folds(self, mode: int, end: int | None) -> list[Fold]:
        if (mode, end) not in self._folds:
            folds = self._folds[mode, end] = []
            for training, held_out in self._split_slices(self._get_geometry(mode), end):
                with suppress(IllPosedError, InputError, np.linalg.LinAlgError):
                    fraction = len(training) / len(self._get_geometry(mode).observed)
                    folds.append(Fold(self._refit_model(mode, training), held_out, fraction))
        return self._folds[mode, end]

    @staticmethod
    def _split_slices(geometry: SliceGeometry, end: int | None) -> Iterator[tuple[Array, Array]]:
        """Yield the training slices and the held-out slices of each fold."""
        if (count := len(geometry.observed)) < MIN_SLICE_COUNT:
            return
        if end is None:
            order, start = np.random.default_rng(0).permutation(geometry.observed), 0
        else:
            order, start = geometry.sort_by_distance(end)[::-1], int(EVALUATED_FRACTION * count)
        for block in np.array_split(np.arange(start, count), min(FOLD_COUNT, count - start)):
            yield np.delete(order, block) if end is None else order[: block[0]], order[block]

    def _refit_model(self, mode: int, training: Array) -> Model:
        data, covariance = self._completed_data, self.model.covariance
        cell_count = np.count_nonzero(~self.evaluation.missing_pattern.mask)
        slice_count = len(self._get_geometry(mode).observed)
        if (
            self.model.parameter_count < MIN_PARAMETERS_PER_CELL * cell_count
            and covariance.separable_part.factors[mode].parameter_count
            < MIN_PARAMETERS_PER_SLICE * slice_count
        ):
            return self.model
        is_kept = np.isin(np.arange(covariance.shape[mode]), training)
        is_kept = broadcast_along_axis(is_kept, mode + 1 - data.ndim, data)
        problem = MissingDataProblem(np.where(is_kept, data, np.nan))
        # Data that is too large for an exact refit leaves the parameters little to overfit.
        if not problem.pattern.is_exact(covariance):
            return self.model
        optimum = repeat_fit(problem, self.model, REFIT_OPTIONS)
        if optimum.failure:
            raise IllPosedError("The likelihood of the fold has no maximum.")
        # The errors calibrate the fit, whose scale already reflects any drift of the variance.
        refit = optimum.model.covariance
        ratio = np.exp(covariance.log_det_per_cell - refit.log_det_per_cell)
        return optimum.model.with_scale(refit.scale * ratio)

    @cached_property
    def _variance_ratios(self) -> Array:
        """Each observation's conditional variance over that under the normal family."""
        result = self.evaluation.condition_residual()
        ones = np.ones((len(result.filled), *[1] * (result.filled.ndim - 1)))
        return self.evaluation.compute_variances(replace(result, variances=ones))

    def _select_rows(self, mode: int) -> tuple[Array, int]:
        """Return the observations to evaluate, and the number of cells in a slice of them all."""
        count, *shape = self._completed_data.shape
        slice_size = prod(shape) // shape[mode]
        rows = np.random.default_rng(0).permutation(count)
        rows = np.sort(rows[: max(MAX_SLICE_CELL_COUNT // slice_size, 1)])
        return rows, len(rows) * slice_size

    def _gather_windows(self, x: Array, mode: int, windows: Array) -> Array:
        """Return the slices of each window, with the windows on a new first axis."""
        x = np.broadcast_to(x, self._completed_data.shape)[:, *[slice(None)] * mode, windows]
        return np.ascontiguousarray(np.moveaxis(x[self._select_rows(mode)[0]], mode + 1, 0), float)

    def _cross_validate(self, pattern: Pattern) -> Iterator[HeldOutErrors]:
        mode, rng, mean_variances = pattern.mode, np.random.default_rng(0), None
        window_size = min(NEIGHBOR_COUNT + 1, self.model.covariance.shape[mode])
        count = WINDOW_CELL_BUDGET // (self._select_rows(mode)[1] * window_size)
        count = np.clip(count, MIN_WINDOW_COUNT, MAX_WINDOW_COUNT)
        for fold in self._get_folds(mode, pattern.end):
            windows, blocks = self._build_windows(pattern, rng.permutation(fold.held_out)[:count])
            with suppress(InputError, np.linalg.LinAlgError):
                if mean_variances is None:  # they hardly differ between windows
                    mean_variances = self._compute_mean_variances(mode, windows[:1])
                errors = self._evaluate_fold(fold, mode, windows, blocks, mean_variances)
                if len(errors.values):
                    yield errors

    def _compute_mean_variances(self, mode: int, windows: Array) -> Array:
        """Return the variance that the error of the mean adds to the held-out errors."""
        predictor = _create_window_predictor(self.model.covariance, mode, windows)
        return sum(
            _compute_errors(predictor, self._gather_windows(values, mode, windows)) ** 2
            for values in self.parameter_error.mean.iterate_values(get_mean_values)
        )

    def _evaluate_fold(
        self, fold: Fold, mode: int, windows: Array, blocks: Array, mean_variances: Array
    ) -> HeldOutErrors:
        data, observed_mask = self._completed_data, ~self.evaluation.missing_pattern.mask
        predictor = _create_window_predictor(fold.model.covariance, mode, windows)
        residuals = self._gather_windows(data, mode, windows)
        residuals -= self._gather_windows(fold.model.mean.get_values(), mode, windows)
        rows, variances = self._select_rows(mode)[0], predictor.compute_variances()[:, None]
        marginal = predictor.select_slices(predictor.extended.compute_deviations())[:, None]
        is_used = self._gather_windows(observed_mask, mode, windows[:, -1:]) > 0
        is_used &= variances > (MIN_STD_RATIO * marginal) ** 2
        variances = (
            variances * self._variance_ratios[rows] + mean_variances / fold.training_fraction
        )
        deviations = np.sqrt(variances) * self.parameter_error.compute_std_ratio([mode])
        is_used &= np.isfinite(deviations)
        window_indices, row_indices, *categories = np.nonzero(is_used)
        cells = [rows[row_indices], *categories]
        cells[mode + 1] = blocks[window_indices]
        return HeldOutErrors(
            abs(_compute_errors(predictor, residuals)[is_used]) / deviations[is_used],
            np.ravel_multi_index(cells, data.shape),
            np.array(categories),
        )

    def _build_windows(self, pattern: Pattern, held_out: Array) -> tuple[Array, Array]:
        """Return a row for each held-out slice, which lists its neighbors and then itself.

        Also return a block for each. Forecasts that overlap share one, and count as one cell.
        """
        geometry = self._get_geometry(pattern.mode)
        if pattern.end is None:
            orders = map(geometry.sort_by_distance, held_out)
            pairs = zip(orders, held_out, strict=True)
            neighbors = [order[order != index][:NEIGHBOR_COUNT] for order, index in pairs]
            return np.column_stack([neighbors, held_out]), held_out
        order = geometry.sort_by_distance(pattern.end)[::-1]
        positions = np.flatnonzero(np.isin(order, held_out))
        origins = positions - pattern.horizon
        lags = np.arange(min(NEIGHBOR_COUNT, int(origins[0]) + 1))
        windows = order[np.column_stack([origins[:, None] - lags, positions])]
        return windows, positions // pattern.horizon


def _create_window_predictor(covariance: Covariance, mode: int, windows: Array) -> Predictor:
    """Return a batch that predicts the last slice of each window from the others."""
    known, extended = (
        covariance.transform_factors(mode, partial(_select_slices, indices=indices))
        for indices in (windows[:, :-1], windows)
    )
    return create_predictor(known, extended, {mode: np.array([windows.shape[1] - 1])})


def _compute_errors(predictor: Predictor, x: Array) -> Array:
    known = np.ascontiguousarray(predictor.select_known_slices(x))
    return predictor.select_slices(x) - predictor.predict_residuals(known)


def _select_slices(factor: Factor, indices: Array) -> Factor:
    """Return a batch of factors: one on the slices in each row of `indices`."""
    geometry, size = SliceGeometry(factor, indices), indices.shape[1]
    if geometry.function is not None:
        distances = geometry.measure_distances(indices[:, :, None], indices[:, None])
        # On an even grid, all windows have the same matrix.
        distances = distances[:1] if (distances == distances[0]).all() else distances
        matrices = np.where(np.eye(size), 1, geometry.function.compute_correlations(distances))
    elif selected := factor.nonconstant_factor.extend_to(np.arange(size)):
        matrices = selected.build_matrix()[None]
    else:
        raise InputError(f"The {factor.name} factor does not extend to other slices.")
    root = np.linalg.cholesky(matrices + WINDOW_RIDGE * np.eye(size))
    arrays = root, invert_triangle(root), 2 * np.log(root.diagonal(0, -2, -1)).sum(axis=-1)
    root, whitener, log_det = (np.broadcast_to(x, (len(indices), *x.shape[1:])) for x in arrays)
    return Dense(root, whitener, log_det)
