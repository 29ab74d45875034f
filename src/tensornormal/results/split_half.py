"""The record of a split-half validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.frame import Frame
from ..errors import IllPosedError, InputError
from ..inference.split_half import Split, fit_half
from ..inference.subsets import find_usable_samples
from ..linalg import Array
from ..means.factorization import HalfComparison, normalize_rows
from ..naming import format_count, format_list
from .fit import FitRecord
from .sample_axis import find_sample_axis, split_frame
from .splits import check_half_sizes, parse_splits
from .summary import Summary, Table

# The customary congruence above which two loadings count as equal.
MIN_CONGRUENCE = 0.95


@dataclass(frozen=True, eq=False)
class SplitHalfRecord:
    """The state of a `SplitHalf`.

    Attributes:
        samples: The frame of the axis that was split.
        fitted_modes: The frame of all modes of the fit.
        mode_indices: The modes that are compared.
        congruences: Of shape (splits, components, modes). NaN for a split whose refit failed.
        loadings: For each of `modes`, unit rows of shape (splits, 2, rank, size).
        fitted_loadings: For each of `modes`, the unit rows of the fit.
        compares_subspaces: Whether the congruences are the cosines of principal angles.
    """

    samples: Frame
    fitted_modes: Frame
    mode_indices: Sequence[int]
    splits: Sequence[Split]
    congruences: Array
    loadings: Sequence[Array]
    fitted_loadings: Sequence[Array]
    compares_subspaces: bool
    notes: list[str]

    @property
    def modes(self) -> Frame:
        return self.fitted_modes.select_axes(self.mode_indices)

    @property
    def mode_names(self) -> Sequence[Any]:
        return self.modes.dims or self.mode_indices

    def find_column(self, key: Any) -> int:
        """Return the position of the fit's mode `key` among the modes that are compared."""
        names = self.fitted_modes.names
        if (mode := self.fitted_modes.find_axis(key)) not in self.mode_indices:
            raise InputError(
                f"The halves share no slice of {names.format_mode(mode)}. Choose from "
                f"{names.format_modes(self.mode_indices)}."
            )
        return self.mode_indices.index(mode)

    def count_replications(self) -> Array:
        """Return for each component the number of splits in which the halves agree on it."""
        lowest = np.fmin.reduce(self.congruences, axis=2)
        if not self.compares_subspaces:  # the halves can agree on a component that the fit lacks
            for halves, fitted in zip(self.loadings, self.fitted_loadings, strict=True):
                fitted = normalize_rows(np.where(np.isnan(halves), np.nan, fitted))
                lowest = np.minimum(lowest, np.nansum(halves * fitted, axis=-1).min(axis=1))
        return (lowest >= MIN_CONGRUENCE).sum(axis=0)

    @property
    def _successful_congruences(self) -> Array:
        return self.congruences[~np.isnan(self.congruences).all(axis=(1, 2))]

    @property
    def _row_noun(self) -> str:
        return "dimension" if self.compares_subspaces else "component"

    def build_table(self) -> Table:
        congruences = self._successful_congruences
        lowest, medians = congruences.min(axis=0), np.median(congruences, axis=0)
        counts = self.count_replications()
        rows = [
            (
                str(component),
                *(
                    "" if np.isnan(low) else f"{median:.3f} ({low:.3f})"
                    for median, low in zip(medians[component], lowest[component], strict=True)
                ),
                f"{count} of {len(congruences)}",
            )
            for component, count in enumerate(counts)
        ]
        names = [name if self.modes.dims else f"mode {name}" for name in self.mode_names]
        return Table(rows, (self._row_noun, *map(str, names), "replicated"))

    def describe_table(self) -> tuple[str, str]:
        """Return the conclusion from `build_table`, and the meaning of its entries."""
        noun, counts = self._row_noun, self.count_replications()
        measure = "cosine of a principal angle" if self.compares_subspaces else "congruence"
        verdict = f"Every {noun} replicates in every split."
        if len(unstable := np.flatnonzero(counts < len(self._successful_congruences))):
            verdict = (
                f"Not every split replicates {noun} {format_list(map(str, unstable))}. The rank "
                "may be too high, or few samples determine it, such as outliers."
            )
        legend = (
            f"Each entry is the median {measure} over the splits, with the lowest in parentheses. "
            f"A split replicates a {noun} if all its values are at least {MIN_CONGRUENCE}"
            + ("." if self.compares_subspaces else ", and so are those of each half with the fit.")
        )
        return verdict, legend

    def build_summary(self) -> Summary:
        title = (
            f"Split-half validation: {format_count(len(self.splits), 'split')} of "
            f"{format_count(self.samples.shape[0], 'sample')}"
        )
        sentences = [*self.describe_table(), *self.notes]
        return Summary.from_sections(title, [self.build_table(), sentences])


def build_split_half_record(
    fit: FitRecord, mode: Any, option: Any, split_count: int, rng: np.random.Generator
) -> SplitHalfRecord:
    """Validate `fit` on halves of `mode`. `option` is the user's `splits` argument."""
    factorization, is_shared = (
        fit.require_factorization("validate_split_half"),
        fit.model.mean.is_shared,
    )
    fit.require_data()
    data = fit.numpy_data
    axis = find_sample_axis(data, is_shared, mode)
    samples, _ = split_frame(data, axis)
    split_mode = axis - is_shared  # -1 for observations that share the mean
    compared = [other for other in range(len(factorization.factors)) if other != split_mode]
    clusters = None if axis else fit.cluster_indices
    usable = find_usable_samples(data.values, axis)
    splits = parse_splits(option, samples, usable, clusters, split_count, rng)
    check_half_sizes(splits, factorization.min_slice_counts[split_mode] if split_mode >= 0 else 1)

    comparisons: dict[int, HalfComparison] = {}
    unconverged_count = 0
    for index, split in enumerate(splits):
        (first, second), converged = zip(
            *(fit_half(data, fit.refit_start, axis, half, rng) for half in split), strict=True
        )
        if first and second:
            comparisons[index] = factorization.compare_halves(first, second, compared)
            unconverged_count += 0 if fit.is_exact else converged.count(False)
    if not comparisons:
        raise IllPosedError(
            "The model has no maximum on half of the samples, in any split. Fit a simpler "
            'covariance, such as "identity", or a lower rank.'
        )

    notes = _describe_refits(len(splits) - len(comparisons), unconverged_count)
    min_size = min(len(half) for split in splits for half in split)
    if split_mode >= 0 and min_size < factorization.ranks[split_mode]:
        notes.append(
            "A half has fewer samples than components, so even true components may not replicate."
        )

    def stack_splits(arrays: list[Array]) -> Array:
        stacked = np.full((len(splits), *arrays[0].shape), np.nan)
        stacked[[*comparisons]] = arrays
        return stacked

    return SplitHalfRecord(
        samples,
        data.modes,
        [other - (not is_shared) for other in compared],
        splits,
        stack_splits([comparison.congruences for comparison in comparisons.values()]),
        [
            stack_splits([comparison.loadings[column] for comparison in comparisons.values()])
            for column in range(len(compared))
        ],
        [normalize_rows(factorization.factors[other]) for other in compared],
        factorization.core.ndim > 1,
        notes,
    )


def _describe_refits(failed_count: int, unconverged_count: int) -> list[str]:
    notes = []
    if failed_count:
        notes.append(
            f"In {format_count(failed_count, 'split')} the model has no maximum on one half, so "
            "the congruences are NaN."
        )
    if unconverged_count:
        notes.append(
            f"Refits that did not converge: {unconverged_count}. That is typical of a rank that "
            "is too high for half of the samples."
        )
    return notes
