"""The folds of a cross-validation: whole observations, or scattered cells if those are too few."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, log
from typing import NamedTuple, cast

import numpy as np

from ..covariance.density import LOG_2PI, compute_squared_norms
from ..errors import IllPosedError
from ..estimation.extensions.base import ExtensionTask
from ..estimation.model import Model
from ..estimation.optimizer import OptimizationResult, OptimizerOptions
from ..estimation.problem import Problem
from ..estimation.reweighting import repeat_fit
from ..estimation.sources.complete import compute_residual
from ..linalg import Array
from ..missing.pattern import MissingPattern
from ..missing.results import ConditioningOutputs
from .training_mean import TrainingMean

OBSERVATION_FOLD_COUNT = 5
# With fewer observations, a fold would remove too much of the data, so cells are held out.
MIN_OBSERVATION_COUNT = 10
# Each fold holds out this fraction of the cells. Folds are added until they have the given number
# of cells in all, as more would not change a choice.
CELL_FOLD_FRACTION, MIN_CELL_FOLD_COUNT, SCORED_CELL_COUNT = 0.1, 2, 10_000
# A reduced cross-validation fits about this many cells in all, but at least this many folds of
# observations. Its folds of cells hold out a total within the last two counts, if the data allows.
REDUCED_CELL_BUDGET, MIN_REDUCED_FOLD_COUNT = 1e6, 2
MIN_REDUCED_SCORED_CELL_COUNT, MAX_REDUCED_SCORED_CELL_COUNT = 1000, 5000
# The error of a fold's fit is well below any gain that decides a choice.
FOLD_OPTIONS = OptimizerOptions(tol=1e-4, max_iter=40)
# A fit that only provides the next draws or a start moves further than this afterwards.
FOLD_START_TOLERANCE = 1e-3
# Missing cells are drawn again until the model of the first draw has about this much influence.
MAX_START_INFLUENCE = 0.05
# With correlated neighbors, missing cells remove about twice their fraction of the information.
MISSING_INFORMATION_RATIO, MAX_MISSING_INFORMATION = 2.0, 0.7
# A cell with a smaller ratio of conditional to marginal variance is determined by the others.
MIN_VARIANCE_RATIO = 1e-12


class Scores(NamedTuple):
    """The held-out log-density and the number of cells of each independent unit."""

    log_densities: Array
    cell_counts: Array


def draw_missing_cells(data: Array, pattern: MissingPattern, model: Model) -> Array:
    """Return `data` with a conditional draw in the cells of `pattern`."""
    if not pattern.mask.any():
        return data
    mean, rng = model.mean.get_values(), np.random.default_rng(0)
    residual = pattern.draw_missing_cells(data - mean, model.covariance, rng, model.family)
    return np.where(pattern.mask, residual + mean, data)


# Fits a model to the data of a task, from the given start.
type FitFunction = Callable[[Model, ExtensionTask], OptimizationResult]


@dataclass(frozen=True, eq=False)
class Fold(ABC):
    """One split of `data`.

    Attributes:
        rows: The observations that have held-out cells.
        training_rows: The observations that the fold's fits get.
        pattern: The cells of those observations that the fits do not see.
    """

    data: Array
    cluster_indices: Array | None
    rows: Array
    training_rows: Array
    pattern: MissingPattern

    holds_out_cells = False

    @abstractmethod
    def score_model(self, model: Model) -> Scores:
        """Return the scores of the held-out data."""

    def fit_model(self, start: Model, fit: FitFunction, redraws: bool = True) -> OptimizationResult:
        """Apply `fit` to the training data, with missing cells drawn under `start`.

        With `redraws`, they are then drawn under the result, which is refitted. This is stochastic
        EM. Its fits are to complete data, and so much faster than exact EM.
        """
        self.pattern.discard_solutions()  # a worker process would not have them
        model = start
        for remaining_count in reversed(range(self._count_draws() if redraws else 1)):
            task = self._create_task(model)
            optimum = fit(model, task.loosen_tolerance() if remaining_count else task)
            if optimum.failure:
                raise IllPosedError("The likelihood has no maximum without one of the folds.")
            model, fit = optimum.model, repeat_task_fit
        return optimum

    def _count_draws(self) -> int:
        information = MISSING_INFORMATION_RATIO * self.pattern.mask.mean()
        information = min(max(information, MAX_START_INFLUENCE), MAX_MISSING_INFORMATION)
        return ceil(log(MAX_START_INFLUENCE) / log(information))

    def _create_task(self, model: Model) -> ExtensionTask:
        # A core would draw cells that confirm it.
        model = replace(model, covariance=model.covariance.optimized_part)
        data = draw_missing_cells(self.data[self.training_rows], self.pattern, model)
        clusters = self.cluster_indices
        if clusters is not None:
            clusters = np.unique(clusters[self.training_rows], return_inverse=True)[1]
        held_out_count = len(self.data) - len(data)
        return ExtensionTask(
            Problem(data), FOLD_OPTIONS, clusters, FOLD_START_TOLERANCE, held_out_count
        )


def repeat_task_fit(model: Model, task: ExtensionTask) -> OptimizationResult:
    return repeat_fit(task.problem, model, task.options)


class ObservationFold(Fold):
    """Holds out the observations `rows`, which are whole clusters."""

    def fit_model(self, start: Model, fit: FitFunction, redraws: bool = True) -> OptimizationResult:
        mean = TrainingMean(start.mean, self.training_rows, len(self.data))
        optimum = super().fit_model(replace(start, mean=mean), fit, redraws)
        source = cast(TrainingMean, optimum.model.mean).source
        return optimum._replace(model=replace(optimum.model, mean=source))

    @cached_property
    def _held_out_pattern(self) -> MissingPattern:
        return MissingPattern(np.isnan(self.data[self.rows]))

    def score_model(self, model: Model) -> Scores:
        residual, covariance = compute_residual(self.data, model.mean, self.rows), model.covariance
        dimensions = np.full(len(residual), covariance.rank)
        log_dets = dimensions * covariance.log_det_per_cell
        if self._held_out_pattern.mask.any():
            outputs = ConditioningOutputs(log_dets=True)
            result = self._held_out_pattern.condition(residual, covariance, outputs)
            residual, dimensions, log_dets = result.filled, result.dimensions, result.log_dets
        norms = compute_squared_norms(residual, np.zeros(()), covariance)
        log_densities = model.family.compute_log_densities(norms, dimensions, log_dets)
        if self.cluster_indices is None:
            return Scores(log_densities, dimensions)
        units = np.unique(self.cluster_indices[self.rows], return_inverse=True)[1]
        return Scores(np.bincount(units, log_densities), np.bincount(units, dimensions))


@dataclass(frozen=True, eq=False)
class CellFold(Fold):
    """Holds out the cells of `held_out_mask`, and scores each given all training cells."""

    held_out_mask: Array

    holds_out_cells = True

    def score_model(self, model: Model) -> Scores:
        residual, covariance = compute_residual(self.data, model.mean), model.covariance
        pattern = MissingPattern(self.pattern.mask)  # exact variances justify a larger budget
        result = pattern.condition(residual, covariance, ConditioningOutputs(variances=True))
        norms = compute_squared_norms(result.filled, np.zeros(()), covariance)
        variances = model.family.inflate_variances(result.variances, norms, result.dimensions)
        is_scored = variances > MIN_VARIANCE_RATIO * covariance.compute_deviations() ** 2
        variances = np.where(is_scored, variances, 1)
        deviances = LOG_2PI + np.log(variances) + (residual - result.filled) ** 2 / variances
        mask = self.held_out_mask
        return Scores(-deviances[mask] * is_scored[mask] / 2, is_scored[mask])


def create_folds(
    data: Array, cluster_indices: Array | None, rng: np.random.Generator, is_reduced: bool = False
) -> list[Fold]:
    """Return contiguous folds of whole clusters, which expose drift as new data would.

    With `is_reduced`, less data is held out, by a rule that depends only on the size of `data`.
    """
    missing_mask, count = np.isnan(data), len(data)
    if count < MIN_OBSERVATION_COUNT:
        return _create_cell_folds(data, missing_mask, rng, is_reduced)
    clusters = np.arange(count) if cluster_indices is None else cluster_indices
    labels = np.unique(clusters)
    parts = np.array_split(labels, min(OBSERVATION_FOLD_COUNT, len(labels)))
    reduced_count = max(int(REDUCED_CELL_BUDGET / data.size), MIN_REDUCED_FOLD_COUNT)
    if is_reduced and reduced_count < len(parts):
        parts = [parts[int((i + 0.5) * len(parts) / reduced_count)] for i in range(reduced_count)]

    def create_pattern(row_mask: Array) -> MissingPattern:
        mask = missing_mask[row_mask]  # the masks of complete data need no memory
        return MissingPattern(mask if mask.any() else np.broadcast_to(False, mask.shape))

    return [
        ObservationFold(
            data,
            cluster_indices,
            np.flatnonzero(mask),
            np.flatnonzero(~mask),
            create_pattern(~mask),
        )
        for mask in (np.isin(clusters, part) for part in parts)
    ]


def _create_cell_folds(
    data: Array, missing_mask: Array, rng: np.random.Generator, is_reduced: bool
) -> list[Fold]:
    cells = rng.permutation(np.flatnonzero(~missing_mask))
    parts = np.array_split(cells, min(round(1 / CELL_FOLD_FRACTION), len(cells)))
    fold_count = max(ceil(SCORED_CELL_COUNT / len(parts[0])), MIN_CELL_FOLD_COUNT)
    if is_reduced:
        fold_count = max(round(MIN_REDUCED_SCORED_CELL_COUNT / len(parts[0])), 1)
        parts = [part[:MAX_REDUCED_SCORED_CELL_COUNT] for part in parts]
    folds: list[Fold] = []
    rows = np.arange(len(data))
    for part in parts[:fold_count]:
        mask = np.zeros(data.shape, bool)
        mask.flat[part] = True
        pattern = MissingPattern(mask | missing_mask, is_repeated=True)
        folds.append(CellFold(data, None, rows, rows, pattern, mask))
    return folds
