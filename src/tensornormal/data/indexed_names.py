"""Names that identify a slice by its index where its label repeats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..naming import AxisNames, format_label
from .frame import Frame

# The command's --drop stores each remaining slice's index in the file under this key of the
# coordinate's `encoding`, so that an index means the same before and after slices are dropped.
SOURCE_INDICES_KEY = "source_indices"


def get_source_indices(frame: Frame, axis: int) -> Sequence[int]:
    """Return the index of each slice of `axis` in the data as the user supplied it."""
    encoding = {} if frame.get_labels(axis) is None else frame.coords[frame.dims[axis]].encoding
    indices: Sequence[int] = encoding.get(SOURCE_INDICES_KEY, range(frame.shape[axis]))
    return indices


@dataclass(frozen=True)
class IndexedNames(AxisNames):
    """Formats a label that several slices have in common as "label (#index)"."""

    indices: Sequence[Sequence[int]] = ()
    _is_repeated: dict[int, list[bool]] = field(default_factory=dict)

    def format_label(self, mode: int, index: int) -> str:
        text = super().format_label(mode, index)
        if not self.dims or self.labels[mode] is None:
            return text
        if mode not in self._is_repeated:
            # Distinct labels can have the same text, as floats are rounded.
            texts = [*map(format_label, self.labels[mode])]
            counts = Counter(texts)
            self._is_repeated[mode] = [counts[label_text] > 1 for label_text in texts]
        return f"{text} (#{self.indices[mode][index]})" if self._is_repeated[mode][index] else text


def build_indexed_names(names: AxisNames, frame: Frame) -> IndexedNames:
    """Return `names` with the source indices of `frame`, which has the same axes."""
    indices = [get_source_indices(frame, axis) for axis in range(len(frame.shape))]
    return IndexedNames(names.dims, names.labels, indices)
