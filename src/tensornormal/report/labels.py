"""Draw the user's labels on a plot's axes, as plain text and without overlaps."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from ..linalg import Array
from .fonts import find_font_paths, measure_text_width

FONT_SIZE = 8.5
MAX_LABEL_LENGTH, MAX_NAME_LENGTH = 18, 30
# Widths in points. A label must have room for a date with its time.
MAX_LABEL_WIDTH, MAX_NAME_WIDTH = 78, 135
POINTS_PER_INCH = 72
LINE_HEIGHT = 1.2 * FONT_SIZE
# Ticks are chosen before the layout shrinks the axes for labels and a color bar, by about this.
USABLE_WIDTH_FRACTION, USABLE_HEIGHT_FRACTION = 0.85, 0.68
# In points: the width of numeric labels on the y axis, and a floor that keeps lengths positive.
DEFAULT_RESERVED_WIDTH, MIN_AXIS_LENGTH = 25, 10
# In points. Numbers and dates get more space if only some of them are labeled anyway.
LABEL_PADDING, THINNED_LABEL_PADDING, MIN_THINNED_SPACING = 6, 4, 20
# Measuring text is slow, so the widest label is estimated from this many.
MEASURED_LABEL_COUNT = 40
LITERAL_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}


@dataclass(frozen=True)
class Axis:
    """The slices of a mode, or the observations.

    Attributes:
        format_label: Returns the label of the slice at an index.
        kind: "number", "date", "text", or "geometric" for numbers on a logarithmic axis.
        coordinates: The positions of the slices, if their labels are sorted numbers or dates.
    """

    name: str
    size: int
    format_label: Callable[[int], str] = str
    kind: str = "number"
    coordinates: Array = None

    @property
    def positions(self) -> Array:
        return np.arange(self.size) if self.coordinates is None else self.coordinates

    def select_slices(self, indices: Array) -> Axis:
        """Return the axis of the slices at `indices`."""

        def format_label(index: int) -> str:
            return self.format_label(int(indices[index]))

        return Axis(self.name, len(indices), format_label, self.kind, self.positions[indices])


def make_drawable(text: str, max_length: int) -> str:
    """Escape characters that no font in `font.family` has; elide the middle beyond `max_length`."""
    from matplotlib.font_manager import get_font

    fonts = [*map(get_font, find_font_paths())]

    def escape_character(char: str) -> str:
        has_glyph = char.isprintable() and any(font.get_char_index(ord(char)) for font in fonts)
        return char if has_glyph else ascii(char)[1:-1]

    text = "".join(map(escape_character, text))
    tail_length = (max_length - 1) // 2
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length - 1 - tail_length]}…{text[-tail_length:]}"
    )


def truncate_label(
    text: str, max_length: int = MAX_LABEL_LENGTH, max_width: float = MAX_LABEL_WIDTH
) -> str:
    """Return `text` drawable, and shortened until it is at most `max_width` points wide."""
    while (
        _measure_width(truncated := make_drawable(text, max_length)) > max_width and max_length > 3
    ):
        max_length = min(max_length, len(truncated)) - 1
    return truncated


def set_axis_labels(ax: Any, x: str, y: str) -> None:
    ax.set_xlabel(
        truncate_label(x, MAX_NAME_LENGTH, MAX_NAME_WIDTH),
        fontsize=FONT_SIZE + 0.5,
        **LITERAL_TEXT_OPTIONS,
    )
    ax.set_ylabel(
        truncate_label(y, MAX_NAME_LENGTH, MAX_NAME_WIDTH),
        fontsize=FONT_SIZE + 0.5,
        **LITERAL_TEXT_OPTIONS,
    )
    ax.tick_params(labelsize=FONT_SIZE, length=2.5, width=0.6)
    for side in (ax.xaxis, ax.yaxis):
        side.get_offset_text().set_fontsize(FONT_SIZE)
    for spine in ax.spines.values():
        spine.set(linewidth=0.6, color="#8a939c")


def set_tick_labels(
    ax: Any, side: str, axis: Axis, positions: Array, reserved_width: float = DEFAULT_RESERVED_WIDTH
) -> float:
    """Label as many slices as fit, and return the labels' width. Wide text is rotated.

    `reserved_width` is the width of the labels of the y axis, in points.
    """
    bounding_box = ax.get_window_extent()
    width, height = POINTS_PER_INCH / ax.figure.dpi * bounding_box.size
    available_length = max(
        USABLE_WIDTH_FRACTION * width - reserved_width
        if side == "x"
        else USABLE_HEIGHT_FRACTION * height,
        MIN_AXIS_LENGTH,
    )
    sample = np.unique(np.linspace(0, axis.size - 1, MEASURED_LABEL_COUNT).astype(int))
    max_width = max(
        _measure_width(truncate_label(axis.format_label(int(index)))) for index in sample
    )
    is_rotated = (
        side == "x"
        and axis.kind == "text"
        and (max_width + LABEL_PADDING) * axis.size > available_length
    )
    spacing = LINE_HEIGHT if side == "y" or is_rotated else max_width + LABEL_PADDING
    if axis.kind != "text" and spacing * axis.size > available_length:
        spacing = max(spacing + THINNED_LABEL_PADDING, MIN_THINNED_SPACING)
    displayed_positions = np.arange(axis.size) if axis.kind == "geometric" else positions
    indices = _select_ticks(displayed_positions, spacing / available_length)
    labels = [truncate_label(axis.format_label(index)) for index in indices]
    getattr(ax, f"{side}axis").set_ticks(
        positions[indices],
        labels,
        rotation=90 if is_rotated else 0,
        fontsize=FONT_SIZE,
        **LITERAL_TEXT_OPTIONS,
    )
    return max_width


def _select_ticks(positions: Array, min_fraction: float) -> list[int]:
    """Return indices at a round step, at least `min_fraction` of the range of `positions` apart."""
    min_step = ceil(len(positions) * min_fraction)
    steps = (step * 10**power // 10 for power in range(12) for step in (10, 15, 20, 30, 40, 50, 80))
    step, min_distance = (
        next(step for step in steps if step >= min_step),
        min_fraction * np.ptp(positions),
    )
    indices = [0]
    for index in range(step, len(positions), step):
        if abs(positions[index] - positions[indices[-1]]) >= min_distance:
            indices.append(index)
    return indices


def _measure_width(text: str) -> float:
    return measure_text_width(text, FONT_SIZE, find_font_paths())
