"""Merge the labels that several files have along one axis."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from ...errors import InputError
from ...naming import format_label, format_list
from ..request import fold_case
from ..tables.times import compute_sort_keys

# Two numbers are one label if they differ by no more than both of these fractions, of their
# magnitude (the rounding error of float32) and of the step between labels.
ROUNDING_TOLERANCE, STEP_TOLERANCE = 1e-6, 1e-3
# A file has a finer step if it adds labels within this fraction of the steps that it spans.
MIN_SUBDIVIDED_FRACTION = 0.5
GRID_REMEDY = "Round or interpolate the files to one grid, or leave that file out."


@dataclass
class MergedAxis:
    """The union of the labels that have been added along `dim`.

    Attributes:
        sources: For each label, the first file that has it.
        respelled_paths: The files in which a text label matched one in another spelling.
    """

    dim: str
    labels: pd.Index
    sources: list[Path]
    respelled_paths: list[Path] = field(default_factory=list)

    @classmethod
    def from_labels(cls, dim: str, labels: pd.Index, path: Path) -> Self:
        return cls(dim, labels, [path] * len(labels))

    def add_labels(self, labels: pd.Index, path: Path) -> Any:
        """Add the `labels` of the file `path`, and return their indices in `self.labels`."""
        if labels.equals(self.labels):
            return np.arange(len(labels))
        for index, source in (labels, path), (self.labels, self.sources[0]):
            if not index.is_unique:
                raise InputError(
                    f"{source} repeats the label {format_label(index[index.duplicated()][0])} "
                    f"along {self.dim}, so it cannot be aligned with files that have other labels."
                )
        if _is_numeric(labels) != _is_numeric(self.labels):
            labels = self._parse_numbers(labels, path, self.sources[0])
            self.labels = self._parse_numbers(self.labels, self.sources[0], path)
        indices = self.labels.get_indexer(labels)
        if (indices < 0).any():
            if _is_numeric(labels) or labels.dtype.kind == self.labels.dtype.kind == "M":
                self._match_numbers(labels, indices, path)
            else:
                self._match_texts(labels, indices, path)
        if (is_new := indices < 0).all():
            raise InputError(
                f"{path} shares no label along {self.dim} with {self.sources[0]}: it has "
                f"{describe_labels(labels)}, not {describe_labels(self.labels)}. {GRID_REMEDY}"
            )
        indices[is_new] = len(self.labels) + np.arange(is_new.sum())
        if is_new.any():
            self.labels = self.labels.append(labels[is_new])
            self.sources += [path] * is_new.sum()
        return indices

    def compute_order(self, initial_count: int) -> Any:
        """Return the indices that sort the labels in the direction of the `initial_count` first."""
        keys: Any = self.labels
        if keys.dtype.kind not in "fiumM":
            keys = compute_sort_keys(np.array([*map(str, keys)], object), self.dim)
        if keys is None or len(keys) == initial_count:
            return np.arange(len(self.labels))
        order = np.argsort(np.asarray(keys), kind="stable")
        return order[::-1] if keys[initial_count - 1] < keys[0] else order

    def _parse_numbers(self, labels: pd.Index, path: Path, numeric_path: Path) -> pd.Index:
        if _is_numeric(labels):
            return labels
        numbers = pd.Index(pd.to_numeric(labels.to_numpy(str), errors="coerce"))
        if (is_invalid := numbers.isna() | numbers.duplicated()).any():
            raise InputError(
                f"The labels along {self.dim} are distinct numbers in {numeric_path}, but {path} "
                f"has {format_list(repr(str(label)) for label in labels[is_invalid])}. Correct "
                "those labels."
            )
        return numbers

    def _match_numbers(self, labels: pd.Index, indices: Any, path: Path) -> None:
        """Set the `indices` of labels that differ by rounding. Raise if the grids interleave."""
        known, numbers = _convert_to_floats(self.labels), _convert_to_floats(labels)
        for values, source in (numbers, path), (known, self.sources[0]):
            if not np.isfinite(values).all():
                raise InputError(
                    f"{source} has the label {values[~np.isfinite(values)][0]} along {self.dim}, "
                    "so it cannot be aligned with files that have other labels. Correct that label."
                )
        new_indices = np.flatnonzero(indices < 0)
        order = np.argsort(known)
        midpoints = (known[order][1:] + known[order][:-1]) / 2
        nearest = order[np.searchsorted(midpoints, numbers[new_indices])]
        distances = abs(numbers[new_indices] - known[nearest])
        steps = np.minimum(_compute_steps(known)[nearest], _compute_steps(numbers)[new_indices])
        tolerances = np.minimum(ROUNDING_TOLERANCE * abs(known).max(), STEP_TOLERANCE * steps)
        is_equal = distances <= tolerances
        indices[new_indices[is_equal]] = nearest[is_equal]
        is_shifted = (
            ~is_equal & (distances < (1 - STEP_TOLERANCE) * steps) & ~np.isin(nearest, indices)
        )
        for new_index, index in zip(new_indices[is_shifted], nearest[is_shifted], strict=True):
            raise InputError(
                f"The grids along {self.dim} differ: {path} has {format_label(labels[new_index])} "
                f"where {self.sources[index]} has {format_label(self.labels[index])}. Merging them "
                f"would leave missing cells in both. {GRID_REMEDY}"
            )
        inner_count = ((indices < 0) & (known.min() < numbers) & (numbers < known.max())).sum()
        if inner_count > max(MIN_SUBDIVIDED_FRACTION * (indices >= 0).sum(), 1):
            raise InputError(
                f"The grids along {self.dim} differ: {path} has {describe_labels(labels)}, a finer "
                f"step than {self.sources[0]} with {describe_labels(self.labels)}. {GRID_REMEDY}"
            )

    def _match_texts(self, labels: pd.Index, indices: Any, path: Path) -> None:
        """Set the `indices` of labels that differ from an unmatched one only in spelling."""
        unmatched_indices = np.setdiff1d(np.arange(len(self.labels)), indices)
        index_by_key = {
            _canonicalize_label(self.labels[index]): index for index in unmatched_indices
        }
        new_indices = np.flatnonzero(indices < 0)
        indices[new_indices] = [
            index_by_key.pop(_canonicalize_label(label), -1) for label in labels[new_indices]
        ]
        if (indices[new_indices] >= 0).any():
            self.respelled_paths.append(path)


def count_shared_labels(first: pd.Index, second: pd.Index) -> int:
    return len({*map(_canonicalize_label, first)} & {*map(_canonicalize_label, second)})


def describe_labels(labels: Sequence[Any] | pd.Index) -> str:
    """Return a few `labels`, or their count with the first two and the last."""
    texts = [format_label(labels[index]) for index in (0, 1, -1)] if len(labels) > 4 else None
    if texts is None:
        return format_list(map(format_label, labels))
    return f"{len(labels):,} labels ({texts[0]}, {texts[1]}, ..., {texts[2]})"


def _is_numeric(labels: pd.Index) -> bool:
    return labels.dtype.kind in "fiu"


def _convert_to_floats(labels: Any) -> Any:
    return np.asarray(labels.as_unit("us").asi8 if labels.dtype.kind == "M" else labels, float)


def _compute_steps(numbers: Any) -> Any:
    """Return the distance from each of `numbers` to the nearest other one."""
    order, steps = np.argsort(numbers), np.empty(len(numbers))
    gaps = np.diff(numbers[order], prepend=-np.inf, append=np.inf)
    steps[order] = np.minimum(gaps[:-1], gaps[1:])
    return steps


def _canonicalize_label(label: Any) -> str | float:
    """Return a key that is equal for "Cz" and "CZ", and for 250 and "250.0"."""
    text = fold_case(str(label))
    with suppress(ValueError):
        return float(text)
    return text
