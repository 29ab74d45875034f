"""Format modes, slices and cells with the user's dimension names and labels, for messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

# Both apply to the weights of a linear combination, scaled so that the largest is 1. Estimated
# weights are noisy, so a description ignores smaller deviations from 1 and from 0.
EQUAL_WEIGHT_TOLERANCE = 1e-2
NEGLIGIBLE_WEIGHT = 1e-3


def format_list(items: Iterable[str], total_count: int | None = None, max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and append the number of omitted items.

    Pass `total_count`, the number of items, to avoid iterating over all of them.
    """
    items = iter(items)
    shown_items = list(islice(items, max_items))
    omitted_count = sum(1 for _ in items) if total_count is None else total_count - len(shown_items)
    return ", ".join(shown_items) + (f" and {omitted_count:,} more" if omitted_count else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: Iterable[int]) -> str:
    """Return `shape` in the form "3 x 4 x 5"."""
    return " x ".join(map(str, shape))


def format_label(label: Any) -> str:
    """Return `label` as text, without floating-point rounding digits or a time of 00:00:00."""
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    if isinstance(label, float) and (label.is_integer() or len(str(label)) > 10):
        return f"{label:.7g}" if abs(label) < 1e3 else f"{label:.13g}"
    return str(label).removesuffix(" 00:00:00")


@dataclass(frozen=True)
class AxisNames:
    """The name (`dims`) and the `labels` of each axis. Both are empty for an unlabeled array."""

    dims: Sequence[str] = ()
    labels: Sequence[Any] = ()

    def format_mode(self, mode: int) -> str:
        return f"mode {self.dims[mode]!r}" if self.dims else f"mode {mode}"

    def format_modes(self, modes: Iterable[int]) -> str:
        return format_list(map(self.format_mode, modes))

    def format_label(self, mode: int, index: int) -> str:
        if self.dims and self.labels[mode] is not None:
            return format_label(self.labels[mode][index])
        return str(index)

    def format_slices(self, mode: int, indices: Any) -> str:
        labels = format_list((self.format_label(mode, index) for index in indices), len(indices))
        return f"{'slice' if len(indices) == 1 else 'slices'} {labels} of {self.format_mode(mode)}"

    def format_cell(self, index: Iterable[int]) -> str:
        if not self.dims:
            return f"[{', '.join(map(str, index))}]"
        coordinates = (
            f"{self.dims[mode]}={self.format_label(mode, slice_index)}"
            for mode, slice_index in enumerate(index)
        )
        return f"[{', '.join(coordinates)}]"

    def format_cells(self, indices: Any) -> str:
        return format_list(map(self.format_cell, indices), len(indices))

    def format_direction(self, mode: int, weights: Any) -> str:
        """Describe the linear combination `weights` of the slices of `mode`, largest first."""
        weights = weights / weights[abs(weights).argmax()]
        if len(weights) > 2 and abs(weights - 1).max() < EQUAL_WEIGHT_TOLERANCE:
            return f"the sum over {self.format_mode(mode)}"
        order = (-abs(weights).round(3)).argsort(kind="stable")
        significant_indices = order[abs(weights[order]) > NEGLIGIBLE_WEIGHT]
        if len(significant_indices) == 1:
            return self.format_slices(mode, significant_indices)
        terms = (
            f"{weights[index]:+.3g} x [{self.format_label(mode, index)}]"
            for index in significant_indices
        )
        return (
            f"the combination {format_list(terms, len(significant_indices))} of "
            f"{self.format_mode(mode)}"
        )
