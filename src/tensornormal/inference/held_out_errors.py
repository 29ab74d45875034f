"""Cross-validate imputation: hide observed cells from a refit, in the patterns of missing cells."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..data.stack import stack_data
from ..errors import IllPosedError, InputError
from ..estimation.identifiability import find_undetermined_cells
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions
from ..estimation.problem import create_problem
from ..estimation.reweighting import repeat_fit
from ..linalg import TINY, Array
from ..means.base import KnownMean
from ..missing.evaluation import Evaluation
from ..missing.results import ConditioningOutputs
from .prediction_error import ParameterError

FOLD_COUNT = 5
# Up to this many observations or clusters, each is its own fold, so that a refit loses little.
MAX_LEAVE_ONE_OUT_COUNT = 8
# Observations are held out if every refit keeps this many beyond the rank of the mean's design.
MIN_RESIDUAL_OBSERVATION_COUNT = 2
# A refit starts from a model that has seen the hidden cells. This tolerance removes their effect
# wherever it is large enough to matter.
REFIT_OPTIONS = OptimizerOptions(tol=1e-4, max_iter=30)
# The number of pairs of a held-out observation and a pattern: enough for this many cells in all,
# within these bounds, and at most `MAX_PATTERNS_PER_OBSERVATION` for each observation.
EVALUATED_CELL_COUNT, MIN_PAIR_COUNT, MAX_PAIR_COUNT = 1 << 19, 40, 2000
MAX_PATTERNS_PER_OBSERVATION = 20
# A fold that holds out cells hides about this many, within these fractions of the data. More would
# slow the refit and make it unlike the fit.
HIDDEN_CELL_COUNT, MIN_HIDDEN_FRACTION, MAX_HIDDEN_FRACTION = 400, 0.02, 0.1
MAX_COPY_COUNT = 200
# A cell with a smaller ratio of conditional to marginal standard deviation is determined exactly.
MIN_STD_RATIO = 1e-6
# The ratio is binned at this many bins for each factor of 2.
BINS_PER_OCTAVE = 2


class HeldOutErrors(NamedTuple):
    """The imputation errors of one fold.

    Attributes:
        values: Each absolute error over its standard deviation, which includes `ParameterError`.
        cell_indices: The flat index of each cell in the training data. Cells can repeat.
        categories: The result of `categorize_cells`.
    """

    values: Array
    cell_indices: Array
    categories: Array


def categorize_cells(mask: Array, deviations: Array, covariance: Covariance) -> Array:
    """Return a column for each cell of `mask`: its slice in each mode, and a bin.

    The bin is that of the conditional standard deviation `deviations` over the marginal one. It
    separates a cell with observed neighbors from one inside a large gap.
    """
    slice_indices = np.nonzero(mask)[1:]
    ratios = deviations[mask] / covariance.compute_deviations()[slice_indices].clip(TINY)
    bins = np.rint(-BINS_PER_OCTAVE * np.log2(ratios.clip(MIN_STD_RATIO, 1)))
    return np.stack([*slice_indices, bins.astype(int)])


def compute_held_out_errors(
    data: Array, model: Model, patterns: Array, cluster_indices: Array | None, is_new: bool
) -> list[HeldOutErrors]:
    """Return the errors of each fold whose refit has a maximum.

    Args:
        data: The training data of `model`.
        patterns: The missing masks of the observations to impute.
        cluster_indices: The cluster of each training observation, or None.
        is_new: Whether the observations to impute are outside the training data.
    """
    rng, mean = np.random.default_rng(0), model.mean
    if not mean.maximizes_likelihood:  # other software fitted it, so it stays fixed
        model = replace(model, mean=KnownMean(mean.get_values(), is_shared=mean.is_shared))
    # Contiguous folds expose a drift that new data would have. A training observation has its
    # neighbors in the fit, and a contiguous fold could remove a whole group from a group mean.
    folds = _split_observations(len(data), cluster_indices, is_new and mean.is_shared, rng)
    residual_count = len(data) - max(map(len, folds)) - mean.design_rank
    # One of a few training observations shapes the covariance, so holding it out would overstate
    # its errors.
    is_influential = not is_new and len(data) <= MAX_LEAVE_ONE_OUT_COUNT
    if residual_count >= MIN_RESIDUAL_OBSERVATION_COUNT and not is_influential:
        splits = _hold_out_observations(data, folds, patterns, mean.is_shared, rng)
    else:
        splits = _hold_out_cells(data, patterns, rng)
    results = []
    for training_data, rows, hidden_mask in splits:
        with suppress(IllPosedError, InputError, np.linalg.LinAlgError):
            results.append(_evaluate_fold(data, model, training_data, rows, hidden_mask))
    return [result for result in results if len(result.values)]


def _split_observations(
    count: int, cluster_indices: Array | None, is_contiguous: bool, rng: np.random.Generator
) -> list[Array]:
    """Return the rows of each fold, which consists of whole clusters."""
    clusters = np.arange(count) if cluster_indices is None else cluster_indices
    labels = clusters[np.sort(np.unique(clusters, return_index=True)[1])]
    if len(labels) <= MAX_LEAVE_ONE_OUT_COUNT:
        return [np.flatnonzero(clusters == label) for label in labels]
    parts = np.array_split(labels if is_contiguous else rng.permutation(labels), FOLD_COUNT)
    return [np.flatnonzero(np.isin(clusters, part)) for part in parts]


def _hold_out_observations(
    data: Array, folds: list[Array], patterns: Array, is_shared: bool, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each fold's training data, the rows to evaluate, and the cells to hide in them."""
    pair_count = min(
        np.clip(EVALUATED_CELL_COUNT // data[0].size, MIN_PAIR_COUNT, MAX_PAIR_COUNT),
        len(data) * min(len(patterns), MAX_PATTERNS_PER_OBSERVATION),
    )
    for fold in folds:
        if is_shared:
            training_data = np.delete(data, fold, axis=0)
        else:  # the mean's design needs every row
            training_data = data.copy()
            training_data[fold] = np.nan
        count = -(-pair_count * len(fold) // len(data))
        rows = np.sort(np.resize(rng.permutation(fold), count))
        yield training_data, rows, patterns[np.resize(rng.permutation(len(patterns)), count)]


def _hold_out_cells(
    data: Array, patterns: Array, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, Array]]:
    """Like `_hold_out_observations`. Cyclic shifts of `patterns` keep their fibers and blocks."""
    fraction = np.clip(HIDDEN_CELL_COUNT / data.size, MIN_HIDDEN_FRACTION, MAX_HIDDEN_FRACTION)
    for index in range(FOLD_COUNT):
        pattern = patterns[rng.integers(len(patterns), size=len(data))]
        copy_count = fraction / pattern.mean()
        if copy_count < 1:  # keep some slices of the axis along which the gaps are shortest
            axis = np.argmax([np.diff(pattern, axis=axis).sum() for axis in range(data.ndim)])
            slices = np.moveaxis(pattern, axis, 0)
            indices = rng.permutation(np.flatnonzero(slices.reshape(len(slices), -1).any(axis=1)))
            slices[indices[max(round(copy_count * len(indices)), 1) :]] = False
        hidden_mask, cells = np.zeros(data.shape, bool), np.argwhere(pattern)
        copy_count = np.clip(round(copy_count), 1, MAX_COPY_COUNT)
        shifts = rng.integers(data.shape, size=(copy_count, data.ndim))
        if len(data) > 1 and index % 2 == 0:  # another observation has the same cells
            shifts[0] = 0
        for shift in shifts:
            hidden_mask[*((cells + shift) % data.shape).T] = True
        yield np.where(hidden_mask, np.nan, data), np.arange(len(data)), hidden_mask


def _evaluate_fold(
    data: Array, start: Model, training_data: Array, rows: Array, hidden_mask: Array
) -> HeldOutErrors:
    observed_mask = ~np.isnan(training_data)
    if not observed_mask.any():
        raise IllPosedError("The fold has no observed cell.")
    optimum = repeat_fit(create_problem(training_data), start, REFIT_OPTIONS)
    if optimum.failure:
        raise IllPosedError("The likelihood of the fold has no maximum.")
    model, covariance = optimum.model, optimum.model.covariance
    undetermined_mask, undetermined_count = find_undetermined_cells(
        model, observed_mask, model.mean
    )
    mean = np.where(undetermined_mask, np.nan, model.mean.get_values())
    mean = np.broadcast_to(mean, data.shape)[rows]
    stack, residual = stack_data(np.where(hidden_mask, np.nan, data[rows]), 0), data[rows] - mean
    evaluation = Evaluation(stack, mean, covariance, stack.modes.names, family=model.family)
    pattern = evaluation.missing_pattern  # unlike `evaluation`, it does not warn of approximations
    result = pattern.condition(evaluation.residual, covariance, ConditioningOutputs(variances=True))
    error = ParameterError.from_model(model, observed_mask, model.mean, undetermined_count)
    ratios = error.compute_std_ratios(pattern.mask, rows)
    predicted = np.sqrt(evaluation.compute_variances(result)) * ratios
    deviations = np.sqrt(result.variances)
    mask = hidden_mask & np.isfinite(residual) & np.isfinite(predicted)
    mask &= deviations > MIN_STD_RATIO * covariance.compute_deviations()
    positions, *slice_indices = np.nonzero(mask)
    return HeldOutErrors(
        abs(residual - result.filled)[mask] / predicted[mask],
        np.ravel_multi_index((rows[positions], *slice_indices), data.shape),
        categorize_cells(mask, deviations, covariance),
    )
