"""Find and describe the parameters that data with missing cells does not identify."""

from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np

from ..components import Record, register
from ..linalg import Array, broadcast_along_axis, compute_gram, reduce_slices
from ..means.base import Mean
from ..means.linking import Linkage, analyze_linkage
from ..naming import AxisNames, format_count, format_list
from .model import Model


@register
@dataclass(frozen=True)
class UnidentifiedParameters(Record):
    """The unidentified parameters. The model has arbitrary values for them; results show NaN.

    Attributes:
        mean_mask: Marks the cells whose mean is unknown; shaped like the mean's values.
        slices: For some modes, marks the slices whose variance is unknown.
        pairs: For some modes, marks the unknown entries of the factor.
        parameter_count: The number of unidentified parameters.
    """

    mean_mask: Array = False
    slices: dict[int, Array] = field(default_factory=dict)
    pairs: dict[int, Array] = field(default_factory=dict)
    parameter_count: int = 0

    record_kind, record_keys = "unknowns", ("mean", "slices", "pairs", "parameters")
    record_attributes = MappingProxyType({"mean": "mean_mask", "parameters": "parameter_count"})

    def build_unknown_variance_mask(self, shape: tuple[int, ...]) -> Array:
        """Return the mask of the cells whose variance is unknown."""
        cell_mask = np.zeros(shape, bool)
        for mode, slice_mask in self.slices.items():
            cell_mask |= broadcast_along_axis(slice_mask, mode - len(shape), cell_mask)
        return cell_mask


def analyze_variance_linkage(model: Model, observed_mask: Array) -> Linkage | None:
    """Return the linkage of the slices' variances, if the observed cells form unlinked blocks."""
    factors = model.covariance.separable_part.factors
    modes = [mode for mode, factor in enumerate(factors) if factor.has_variances]
    linkage = analyze_linkage(observed_mask.any(axis=0), modes) if len(modes) > 1 else None
    return linkage if linkage and linkage.nullity else None


def find_undetermined_cells(model: Model, observed_mask: Array, mean: Mean) -> tuple[Array, int]:
    """Mark the cells of `mean` whose mean or variance is undetermined; count the lost parameters.

    `mean` is that of the model, or the same for new observations.
    """
    cell_mask, unidentified_count = model.mean.find_undetermined_cells(
        observed_mask, model.covariance, mean
    )
    if linkage := analyze_variance_linkage(model, observed_mask):
        cell_mask = np.broadcast_to(cell_mask | linkage.cell_mask, mean.get_values().shape)
        return cell_mask, unidentified_count + linkage.nullity
    return cell_mask, unidentified_count


def find_unidentified_parameters(model: Model, observed_mask: Array) -> UnidentifiedParameters:
    mean_mask, unidentified_count = find_undetermined_cells(model, observed_mask, model.mean)
    slices, pairs = {}, {}
    for mode, (axis, factor) in enumerate(model.covariance.separable_part.iterate_factors()):
        # A slice that was dropped because the mean fits its only values has an unknown variance.
        is_kept = factor.compute_variances() > 0
        if not is_kept.all():
            max_observed_counts = reduce_slices(np.maximum, observed_mask.sum(axis=0))[mode]
            if (rare_mask := (max_observed_counts <= model.mean.design_rank) & ~is_kept).any():
                slices[mode] = rare_mask
        if factor.is_dense and factor.has_variances:
            is_slice_observed = (
                np.moveaxis(observed_mask, axis, 1)
                .reshape(len(observed_mask), factor.size, -1)
                .any(axis=2)
            )
            pair_mask = (
                (compute_gram(is_slice_observed / 1.0, -1) == 0) & is_kept & is_kept[:, None]
            )
            if pair_mask.any():
                pairs[mode] = pair_mask
                parameters_per_entry = factor.parameter_count / max(
                    factor.rank * (factor.rank + 1) // 2 - 1, 1
                )
                unidentified_count += round(parameters_per_entry * np.tril(pair_mask).sum())
    return UnidentifiedParameters(mean_mask, slices, pairs, unidentified_count)


def describe_unidentified_parameters(
    unidentified: UnidentifiedParameters,
    observed_mask: Array,
    names: AxisNames,
    sample_names: AxisNames,
) -> list[str]:
    notes, cell_mask = [], observed_mask.any(axis=0)
    is_observation_used, *observed_slice_masks = reduce_slices(np.logical_or, observed_mask)
    empty_indices = np.flatnonzero(~is_observation_used)
    if len(empty_indices):
        labels = format_list(
            (sample_names.format_label(0, int(index)) for index in empty_indices),
            len(empty_indices),
        )
        notes.append(f"Left out, because all their cells are missing: observations {labels}.")
    in_observed_slices = np.ones(cell_mask.shape, bool)
    is_unknown = unidentified.mean_mask | unidentified.build_unknown_variance_mask(cell_mask.shape)
    is_determined = ~is_unknown.reshape(-1, *cell_mask.shape).all(axis=0)
    for mode, is_observed in enumerate(observed_slice_masks):
        if not is_observed.all():
            in_observed_slices &= broadcast_along_axis(
                is_observed, mode - cell_mask.ndim, cell_mask
            )
            is_predicted = reduce_slices(np.logical_or, is_determined)[mode]
            for outcome, mask in ("and left out", ~is_predicted), ("but predicted", is_predicted):
                if len(indices := np.flatnonzero(mask & ~is_observed)):
                    slices = names.format_slices(mode, indices)
                    notes.append(f"Never observed, {outcome}: {slices}.")
        if (rare_mask := unidentified.slices.get(mode, False) & is_observed).any():
            rare_slices = names.format_slices(mode, np.flatnonzero(rare_mask))
            notes.append(f"Observed too rarely to estimate their variance: {rare_slices}.")
        if mode in unidentified.pairs:
            index_pairs = np.argwhere(np.triu(unidentified.pairs[mode])).tolist()
            pair_labels = (
                f"{names.format_label(mode, row)} and {names.format_label(mode, column)}"
                for row, column in index_pairs
            )
            notes.append(
                f"Never observed together in {names.format_mode(mode)}, so their covariance is "
                f"unknown (NaN): {format_list(pair_labels, len(index_pairs))}."
            )
    is_unidentified = np.reshape(
        unidentified.mean_mask | ~in_observed_slices, (-1, *cell_mask.shape)
    ).any(axis=0)
    if len(observed_mask) > 1 and (unobserved_mask := ~is_unidentified & ~cell_mask).any():
        notes.append(
            f"Never observed: the cells {names.format_cells(np.argwhere(unobserved_mask))}."
        )
    if np.any(unidentified.mean_mask):
        cell_indices = np.argwhere(unidentified.mean_mask.reshape(-1, *cell_mask.shape).any(axis=0))
        scope = " in some observations" if unidentified.mean_mask.ndim == observed_mask.ndim else ""
        notes.append(
            "Too little is observed to determine the mean or the variance of "
            f"{format_count(len(cell_indices), 'cell')}{scope}, so the mean is NaN there: "
            f"{names.format_cells(cell_indices)}."
        )
    return notes


def describe_unlinked_slices(linkage: Linkage, names: AxisNames) -> str:
    masks = ((mode, mask) for mode, mask in linkage.slice_masks.items() if mask.any())
    slices = "; ".join(names.format_slices(mode, np.flatnonzero(mask)) for mode, mask in masks)
    return (
        "The observed cells form unlinked blocks, so the factors are NaN outside the largest "
        f"block: {slices}."
    )
