"""Draw each kind of plot from plain arrays on Matplotlib axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..linalg import Array
from ..results.envelopes import Bounds
from .labels import FONT_SIZE, LITERAL_TEXT_OPTIONS, Axis, set_axis_labels, set_tick_labels

# The palette of Okabe and Ito, which people with any kind of color blindness can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
MARKERS = "os^Dv*"
DEFAULT_COLOR, HIGHLIGHT_COLOR = PALETTE[0], PALETTE[-1]
BAND_COLOR, GUIDE_COLOR, MISSING_COLOR = "#d5dde5", "#6b7580", "#b4b4b4"
DIVERGING_COLORMAP, SEQUENTIAL_COLORMAP = "RdBu_r", "YlGnBu"
# With more points than these, markers and lines are drawn smaller so that they do not overlap.
MAX_MARKER_COUNT, THIN_LINE_POINT_COUNT, SMALL_MARKER_POINT_COUNT = 60, 300, 1000
# A numeric axis with more slices gets Matplotlib's ticks instead of one for each slice.
MAX_LABELED_SLICES = 12
# Values that span a larger ratio are drawn on a logarithmic axis.
LOG_SCALE_RATIO = 30
# Tick labels beyond these powers of 10 share an exponent.
POWER_LIMITS = (-3, 5)


@dataclass(frozen=True)
class ColorScale:
    """A color scale. A line is drawn across its color bar at each of `marks`."""

    name: str
    low: float
    high: float
    colormap: str = DIVERGING_COLORMAP
    marks: tuple[float, ...] = ()


def draw_heat_map(
    ax: Any, values: Array, rows: Axis, columns: Axis, color_scale: ColorScale
) -> None:
    """Draw a matrix, gray where it is NaN. An entry may represent a block of slices."""
    from matplotlib import colormaps

    image = ax.imshow(
        values,
        colormaps[color_scale.colormap].with_extremes(bad=MISSING_COLOR),
        vmin=color_scale.low,
        vmax=color_scale.high,
        aspect="auto",
        interpolation="nearest",
        origin="upper",
        extent=(-0.5, columns.size - 0.5, rows.size - 0.5, -0.5),
    )
    ax.grid(False)
    set_axis_labels(ax, columns.name, rows.name)
    label_width = set_tick_labels(ax, "y", rows, np.arange(rows.size))
    set_tick_labels(ax, "x", columns, np.arange(columns.size), label_width)
    is_below, is_above = (values < color_scale.low).any(), (values > color_scale.high).any()
    extend = ("neither", "min", "max", "both")[int(is_below) + 2 * int(is_above)]
    color_bar = ax.figure.colorbar(image, ax=ax, extend=extend, fraction=0.05, pad=0.03, aspect=24)
    color_bar.locator.set_params(nbins=5)
    color_bar.formatter.set_powerlimits(POWER_LIMITS)
    color_bar.ax.yaxis.set_offset_position("left")
    set_axis_labels(color_bar.ax, "", color_scale.name)
    for mark in color_scale.marks:
        color_bar.ax.axhline(mark, color="black", linewidth=1)


def draw_profile(
    ax: Any,
    values: Array,
    axis: Axis,
    name: str,
    band: Bounds | None = None,
    limit: float | None = None,
) -> None:
    """Draw a value for each slice, and highlight those outside `band` or above `limit`."""
    low, high = band or (-np.inf, np.inf if limit is None else limit)
    if band:
        ax.axhspan(low, high, color=BAND_COLOR, linewidth=0)
    if limit is not None:
        ax.axhline(limit, color=GUIDE_COLOR, linewidth=0.8, linestyle="--")
    draw_points(ax, axis.positions, values, (values < low) | (values > high))
    format_slice_axis(ax, axis, name)


def draw_curves(
    ax: Any, columns: Array, axis: Axis, name: str, show_legend: bool = True, first_label: int = 0
) -> None:
    """Draw a line for each of `columns`, or only markers if the slices are unordered."""
    has_few_slices, is_ordered = axis.size <= MAX_MARKER_COUNT, axis.coordinates is not None
    ax.axhline(0, color=GUIDE_COLOR, linewidth=0.6)
    for index, column in enumerate(columns.T):
        ax.plot(
            axis.positions,
            column,
            color=PALETTE[index],
            marker=MARKERS[index] if has_few_slices or not is_ordered else "",
            markersize=3.5 if has_few_slices else 2,
            linestyle=("-", "-", "-", "--", "--", "--")[index] if is_ordered else "",
            linewidth=1.2 if axis.size < THIN_LINE_POINT_COUNT else 0.7,
            label=str(first_label + index),
        )
    if show_legend:
        ax.legend(
            loc="lower center",
            bbox_to_anchor=(0.5, 0.99),
            ncols=len(PALETTE),
            frameon=False,
            fontsize=FONT_SIZE,
            borderpad=0,
            handlelength=1.4,
            handletextpad=0.3,
            columnspacing=0.8,
        )
    format_slice_axis(ax, axis, name)


def draw_quantiles(
    ax: Any, expected: Array, observed: Array, band: Bounds | None, names: tuple[str, str]
) -> None:
    """Draw a Q-Q plot, and highlight the points outside `band`."""
    low, high = band or (-np.inf, np.inf)
    if band:
        ax.fill_between(expected, low, high, color=BAND_COLOR, linewidth=0)
    ax.plot(expected[[0, -1]], expected[[0, -1]], color=GUIDE_COLOR, linewidth=0.8)
    draw_points(ax, expected, observed, (observed < low) | (observed > high))
    format_axes(ax, *names)


def draw_rank_curve(
    ax: Any, ranks: Array, values: Array, chosen_rank: int, name: str, guide: float
) -> None:
    """Draw a value for each rank, shade `chosen_rank`, and draw a line at a finite `guide`."""
    ax.axvspan(chosen_rank - 0.3, chosen_rank + 0.3, color=BAND_COLOR, linewidth=0)
    if np.isfinite(guide):
        ax.axhline(guide, color=GUIDE_COLOR, linewidth=0.8, linestyle="--")
    ax.plot(ranks, values, color=DEFAULT_COLOR, marker="o", markersize=4, linewidth=1.2)
    ax.set_xlim(ranks[0] - 0.5, ranks[-1] + 0.5)
    format_axes(ax, "rank", name)
    set_tick_labels(ax, "x", Axis("rank", len(ranks), lambda index: str(ranks[index])), ranks)
    if np.nanmin(values) > 0 and np.nanmax(values) > LOG_SCALE_RATIO * np.nanmin(values):
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()


def set_title(ax: Any, lines: list[str]) -> None:
    pad = 16 if ax.get_legend() else 8
    ax.set_title("\n".join(lines), fontsize=FONT_SIZE + 1.5, pad=pad, **LITERAL_TEXT_OPTIONS)


def choose_marker_size(point_count: int) -> float:
    if point_count <= MAX_MARKER_COUNT:
        return 4
    return 2.6 if point_count <= SMALL_MARKER_POINT_COUNT else 1.2


def draw_points(ax: Any, x_values: Array, y_values: Array, highlight_mask: Array) -> None:
    size = choose_marker_size(len(x_values))
    for mask, color, marker in (
        (~highlight_mask, DEFAULT_COLOR, "o"),
        (highlight_mask, HIGHLIGHT_COLOR, "D"),
    ):
        ax.plot(
            x_values[mask], y_values[mask], marker, color=color, markersize=size, markeredgewidth=0
        )


def format_slice_axis(ax: Any, axis: Axis, name: str) -> None:
    format_axes(ax, axis.name, name)
    if axis.kind == "geometric":
        ax.set_xscale("log")
        ax.minorticks_off()
    scale = ax.xaxis.get_transform()
    first, last = scale.transform([axis.positions.min(), axis.positions.max()])
    margin = (last - first) * max(0.03, 0.5 / axis.size) or 0.5
    ax.set_xlim(scale.inverted().transform([first - margin, last + margin]))
    if axis.kind != "number" or axis.coordinates is None or axis.size <= MAX_LABELED_SLICES:
        set_tick_labels(ax, "x", axis, axis.positions)
    elif max(abs(first), abs(last)) >= 1e4 or last - first < 0.1:  # the tick labels are wide
        ax.locator_params("x", nbins=3)


def format_axes(ax: Any, x_label: str, y_label: str) -> None:
    set_axis_labels(ax, x_label, y_label)
    ax.spines[["top", "right"]].set_visible(False)
    ax.locator_params(nbins=5, steps=[1, 2, 5, 10])
    ax.ticklabel_format(axis="y", scilimits=POWER_LIMITS, useOffset=False)
