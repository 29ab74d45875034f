"""The checked data and its axis labels, in the form that the plots use."""

import re
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..data.coordinates import Slices
from ..data.frame import Frame
from ..estimation.coordinate_candidates import is_geometric
from ..linalg import Array
from ..results.diagnostics import DiagnosticsRecord
from .labels import Axis

NO_NOISE_MESSAGE = "The mean fits exactly, so there is no noise to show."
# Longer numbers are rounded: to 4 digits if their range is at least this fraction of their
# magnitude, so that they stay distinct, and otherwise to 12.
MAX_UNROUNDED_LENGTH, MIN_ROUNDED_RELATIVE_RANGE = 7, 0.1


class View:
    """Axis 0 holds the observations, and axis k + 1 is mode k."""

    def __init__(self, checks: DiagnosticsRecord) -> None:
        self.checks, self.context = checks, checks.context
        modes, samples = self.context.modes, self.context.evaluation.stack.samples
        has_sample_dim = len(samples.dims) == 1
        count = self.context.residual.observation_count
        self.axes = [
            build_axis(samples, 0)
            if has_sample_dim
            else Axis("observation", count, coordinates=np.arange(count)),
            *(build_axis(modes, mode) for mode in range(len(modes.shape))),
        ]

    @property
    def axis_pairs(self) -> list[tuple[int, ...]]:
        """Pairs of axes that together cover all nonsingleton axes, the last modes first."""
        axes = self.context.nonsingleton_axes
        if len(axes) <= 2:
            return [tuple(axes)]
        if len(axes) == 3:
            return [(axes[1], axes[2]), (axes[0], axes[1]), (axes[0], axes[2])]
        return [
            (axes[max(axis_index - 1, 0)], axes[max(axis_index, 1)])
            for axis_index in range(len(axes) - 1, -1, -2)
        ]

    @property
    def raw_residual(self) -> Array:
        return self.context.evaluation.residual

    @cached_property
    def whitened_residual(self) -> Array:
        return np.where(self.context.active_mask, self.context.residual.whitened[0], np.nan)

    @property
    def scaling_note(self) -> str:
        """A sentence on how the checks, and so the plots, rescale the whitened cells."""
        if self.context.design.model.family.is_heavy_tailed:
            return "Each observation is scaled by the root of its weight."
        ratio = f"{self.context.residual.mean_squares[0] ** 0.5:.3g}"
        return "" if ratio == "1" else f"Divided by {ratio}, the data's s.d. over the model's."

    def list_other_axes(self, *axes: int) -> tuple[int, ...]:
        return tuple(axis_index for axis_index in range(len(self.axes)) if axis_index not in axes)

    def describe_maximum(self, axis_index: int, values: Array) -> str:
        """Return the name of the slice or observation at which `values` is largest."""
        axis = self.axes[axis_index]
        return (
            f"{'slice' if axis_index else axis.name} {axis.format_label(int(np.nanargmax(values)))}"
        )

    def find_axis(self, key: Any) -> int:
        """Return the axis of the mode `key`, or 0 for the sample dimension or "observation"."""
        modes = self.context.modes
        is_sample_axis = isinstance(key, str) and key in ("observation", self.axes[0].name)
        return 0 if is_sample_axis and key not in modes.dims else modes.find_axis(key) + 1


def build_axis(frame: Frame, axis_index: int) -> Axis:
    """Sorted numbers and dates are plotted at their values, and other labels at their indices."""
    name = str(frame.dims[axis_index]) if frame.dims else f"mode {axis_index}"
    size, labels = frame.shape[axis_index], frame.get_labels(axis_index)
    if labels is None:
        return Axis(name, size, coordinates=np.arange(size))
    format_frame_label = partial(frame.names.format_label, axis_index)
    if labels.dtype.kind not in "iufM":
        return Axis(name, size, format_frame_label, "text")
    is_date = labels.dtype.kind == "M"
    coordinates = np.asarray(labels.asi8 if is_date else labels, np.float64)
    is_finite = not labels.hasnans and np.isfinite(coordinates).all()
    is_ordered = is_finite and abs(np.sign(np.diff(coordinates)).sum()) == size - 1
    is_roundable = (
        is_finite and np.ptp(coordinates) > MIN_ROUNDED_RELATIVE_RANGE * abs(coordinates).max()
    )

    def format_label(index: int) -> str:
        if labels.dtype.kind == "f":
            text = format_frame_label(index).removesuffix(".0")
            rounded = float(f"{coordinates[index]:.{4 if is_roundable else 12}g}")
            return text if len(text) <= MAX_UNROUNDED_LENGTH else str(rounded).removesuffix(".0")
        # Midnight, zero seconds and the time zone are omitted to save space.
        return re.sub(r"( 00:00:00|:00)?([+-]\d\d:\d\d)?$", "", format_frame_label(index), count=1)

    if is_ordered and is_geometric(Slices.from_mode(frame, axis_index)):
        return Axis(name, size, format_label, "geometric", coordinates)
    return Axis(
        name,
        size,
        format_label,
        "date" if is_date else "number",
        coordinates if is_ordered else None,
    )
