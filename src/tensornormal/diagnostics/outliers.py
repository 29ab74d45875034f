"""Outliers by residual and by leverage, and data anomalies: duplicates and constant values."""

from collections import defaultdict
from collections.abc import Iterator
from math import nan
from typing import NamedTuple

import numpy as np

from ..linalg import Array, unfold_axis
from .check import DataLabels
from .design import CheckDesign
from .outlier_checks import MAX_OUTLIER_COUNT, OutlierCheck
from .residual import Residual
from .runner import CheckResults
from .verdict import LEVEL, get_min_simulation_count

# A slice with fewer cells could be flat by chance.
MIN_FLAT_CELL_COUNT = 8
# The tie probability is estimated from about this many cells, to bound the cost of sorting.
TIE_SAMPLE_SIZE = 20_011
# A sample of that size cannot establish a smaller tie probability.
MIN_TIE_PROBABILITY = 1e-6
# Duplicates and flat regions are reported only if chance would give fewer than exp(-margin).
DUPLICATE_LOG_MARGIN = 15
FLAT_LOG_MARGIN = 10


class Outlier(NamedTuple):
    """An outlying or anomalous observation, slice or cell.

    Attributes:
        kind: "observation", "slice" or "cell".
        criterion: "residual", "leverage", "duplicate", "flat" or "constant".
        location: Its labels, as text.
        size: For a cell, its departure in the data's units. Otherwise the ratio of its s.d. to
            the model's, or its leverage.
        expected_count: The expected number of equally extreme outliers under a true model.
        indices: The index along each mode, and the observation's index under the key -1.
        detail: Its size, as text.
    """

    kind: str
    criterion: str
    location: str
    size: float
    expected_count: float
    indices: dict[int, int]
    detail: str = ""


def find_outliers(
    check_results: CheckResults,
    design: CheckDesign,
    residual: Residual,
    data: Array,
    labels: DataLabels,
) -> list[Outlier]:
    return [
        *_find_residual_outliers(check_results, residual, labels),
        *(_find_leverage_outliers(design, labels) if design.is_in_sample else ()),
        *_find_duplicates(data, labels),
        *_find_constant_regions(data, residual.covariance.compute_deviations() > 0, labels),
    ]


def _find_residual_outliers(
    check_results: CheckResults, residual: Residual, labels: DataLabels
) -> Iterator[Outlier]:
    for check, outcome in check_results.outcomes.items():
        if not isinstance(check, OutlierCheck) or outcome.simulated is None:
            continue
        variant_count, simulation_count = outcome.simulated.shape
        if simulation_count < get_min_simulation_count():
            continue
        flagged = []
        for variant, maxima in enumerate(np.sort(outcome.simulated)):
            tail_count = int(LEVEL / variant_count * (simulation_count + 1))
            # With too few simulations to reach the level, require a margin above all maxima.
            cutoff = maxima[-tail_count] if tail_count else maxima[-1] + np.ptp(maxima)
            scores = check.compute_reported_scores(residual, variant, labels.observed_mask, cutoff)
            expected_counts = (
                variant_count
                * (simulation_count + 1 - np.searchsorted(maxima, scores))
                / (simulation_count + 1)
            )
            is_flagged = scores > cutoff
            descending_order = np.argsort(-scores[is_flagged], kind="stable")[:MAX_OUTLIER_COUNT]
            for index in map(tuple, np.argwhere(is_flagged)[descending_order].tolist()):
                flagged.append((-scores[index], variant, index, float(expected_counts[index])))
        for _, variant, index, expected_count in sorted(flagged)[:MAX_OUTLIER_COUNT]:
            description = check.describe_outlier(residual, variant, index, labels)
            yield Outlier(
                check.name,
                "residual",
                description.location,
                description.size,
                expected_count,
                description.indices,
                description.detail,
            )


def _find_leverage_outliers(design: CheckDesign, labels: DataLabels) -> Iterator[Outlier]:
    """Yield the slices or observations that have a high leverage on the mean."""
    from scipy.special import betaincc

    for mode, (leverages, rank, limit) in design.model.mean.compute_leverages().items():
        size = len(leverages)
        axes = tuple(axis for axis in range(labels.observed_mask.ndim) if axis != mode + 1)
        is_high = (leverages > limit) & labels.observed_mask.any(axis=axes)
        for index in sorted(np.flatnonzero(is_high).tolist(), key=lambda index: -leverages[index]):
            leverage = min(float(leverages[index]), 1.0)
            # The leverage has this beta distribution if the design's rows are normal.
            expected_count = size * float(betaincc(rank / 2, (size - rank) / 2, leverage))
            kind, location = (
                ("observation", labels.format_observation(index))
                if mode < 0
                else ("slice", labels.modes.format_slices(mode, [index]))
            )
            yield Outlier(
                kind,
                "leverage",
                location,
                leverage,
                expected_count,
                {mode: index},
                f"{leverage:.2f}",
            )


def _estimate_tie_probability(data: Array) -> float:
    """Estimate the probability that two cells are equal, which is high for quantized data."""
    values = data.flat[:: max(data.size // TIE_SAMPLE_SIZE, 1) | 1]
    counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return max(float((counts**2).sum() / max(int(counts.sum()), 1) ** 2), MIN_TIE_PROBABILITY)


def _find_duplicates(data: Array, labels: DataLabels) -> Iterator[Outlier]:
    """Yield the duplicated observations or, in a single tensor, the duplicated slices."""
    cell_information = -np.log(_estimate_tie_probability(data)) * np.mean(~np.isnan(data))
    for mode in [-1] if len(data) > 1 else range(data.ndim - 1):
        rows = unfold_axis(data, mode + 1 - data.ndim)
        if cell_information * rows.shape[1] < 2 * np.log(len(rows)) + DUPLICATE_LOG_MARGIN:
            continue
        indices_by_hash = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_hash[hash(row.tobytes())].append(index)
        for first_index, *copy_indices in indices_by_hash.values():
            for index in (
                copy_indices if copy_indices and len(np.unique(rows[first_index])) > 1 else ()
            ):
                copy, original = (
                    labels.format_observation(row_index)
                    if mode < 0
                    else labels.modes.format_slices(mode, [row_index])
                    for row_index in (index, first_index)
                )
                kind = "observation" if mode < 0 else "slice"
                yield Outlier(
                    kind, "duplicate", f"{copy} is a copy of {original}", nan, 0.0, {mode: index}
                )


def _find_constant_regions(
    data: Array, varying_mask: Array, labels: DataLabels
) -> Iterator[Outlier]:
    """Yield the observations, slices and cells that are constant within `varying_mask`."""
    data = np.where(varying_mask, data, np.nan)
    observed_mask, tie_probability = ~np.isnan(data), _estimate_tie_probability(data)

    def compute_flat_mask(axes: tuple[int, ...]) -> Array:
        is_constant = np.fmin.reduce(data, axes) == np.fmax.reduce(data, axes)
        counts = observed_mask.sum(axes)
        return (
            is_constant
            & (counts >= MIN_FLAT_CELL_COUNT)
            & (counts * np.log(tie_probability) < -np.log(is_constant.size) - FLAT_LOG_MARGIN)
        )

    flat_observation_mask = compute_flat_mask(tuple(range(1, data.ndim)))
    for observation in np.flatnonzero(flat_observation_mask)[:MAX_OUTLIER_COUNT].tolist():
        yield Outlier(
            "observation",
            "flat",
            labels.format_observation(observation),
            nan,
            0.0,
            {-1: observation},
        )
    for mode in range(data.ndim - 1):
        flat_mask = compute_flat_mask(
            tuple(axis for axis in range(1, data.ndim) if axis != mode + 1)
        )
        for observation, index in np.argwhere(flat_mask & ~flat_observation_mask[:, None])[
            :MAX_OUTLIER_COUNT
        ].tolist():
            location = labels.modes.format_slices(mode, [index]) + labels.format_observation_suffix(
                observation
            )
            yield Outlier("slice", "flat", location, nan, 0.0, {-1: observation, mode: index})
    for cell in np.argwhere(compute_flat_mask((0,)))[:MAX_OUTLIER_COUNT].tolist():
        yield Outlier(
            "cell", "constant", labels.modes.format_cell(cell), nan, 0.0, dict(enumerate(cell))
        )
