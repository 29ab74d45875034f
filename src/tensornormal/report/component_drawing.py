"""Draw loadings, scores and the influence of samples from plain arrays on Matplotlib axes."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from ..linalg import Array
from ..results.components import Influence
from .coloring import Coloring
from .drawing import (
    GUIDE_COLOR,
    PALETTE,
    POWER_LIMITS,
    draw_curves,
    draw_points,
    format_axes,
    format_slice_axis,
)
from .labels import FONT_SIZE, LITERAL_TEXT_OPTIONS, Axis, truncate_label

BAND_OPACITY = 0.25
# Bands are cut off beyond the loadings' range, extended by this fraction of it at each end.
MAX_BAND_MARGIN = 0.3
# The positions that the label of a point can take, in points: beside it, and then further off.
LABEL_OFFSETS = [(dx, dy) for dy, dx in product((0, 9, -9, 18, -18, 27, -27), (6, -6))]
# The space beyond the largest residual, as a fraction of it, which keeps its label in the axes.
TOP_MARGIN = 0.12


def draw_loadings(
    ax: Any, rows: Array, bounds: Array | None, axis: Axis, first_component: int
) -> None:
    """Draw `rows` with `bounds`, (2, *rows.shape), as bands or, on unordered slices, bars."""
    for color, (lower, upper) in zip(
        PALETTE, () if bounds is None else bounds.swapaxes(0, 1), strict=False
    ):
        if axis.coordinates is None or axis.size == 1:
            ax.vlines(axis.positions, lower, upper, color=color, linewidth=1)
        else:
            ax.fill_between(
                axis.positions, lower, upper, color=color, alpha=BAND_OPACITY, linewidth=0
            )
    draw_curves(ax, rows.T, axis, "loading", first_label=first_component)
    # The band of an undetermined component would otherwise flatten all the curves.
    low, high = float(np.nanmin(rows, initial=0)), float(np.nanmax(rows, initial=0))
    if margin := MAX_BAND_MARGIN * (high - low):
        ax.set_ylim(*np.clip(ax.get_ylim(), low - margin, high + margin))


def draw_scores(
    ax: Any, scores: Array, bounds: Array | None, axis: Axis, coloring: Coloring
) -> None:
    """Draw one component's score for each sample, with a bar between its `bounds`."""
    ax.axhline(0, color=GUIDE_COLOR, linewidth=0.6)
    if bounds is not None:
        ax.vlines(axis.positions, *bounds, color=GUIDE_COLOR, linewidth=0.6)
    coloring.draw_points(ax, axis.positions, scores)
    format_slice_axis(ax, axis, "score")


def draw_score_pair(ax: Any, scores: Array, pair: tuple[int, int], coloring: Coloring) -> None:
    coloring.draw_points(ax, *scores[list(pair)])
    format_axes(ax, *(f"score {component}" for component in pair))
    ax.locator_params("x", nbins=4)
    ax.ticklabel_format(axis="x", scilimits=POWER_LIMITS, useOffset=False)


def draw_influence(ax: Any, influence: Influence, label_by_index: Mapping[int, str]) -> None:
    """Draw each sample's residual against its leverage, and label those in `label_by_index`."""
    residuals, leverages, residual_limit, leverage_limit = influence
    line_style = {"color": GUIDE_COLOR, "linewidth": 0.8, "linestyle": "--"}
    ax.axhline(residual_limit, **line_style)
    max_leverage = float(np.nanmax(leverages))
    if leverage_limit < 1:
        ax.axvline(leverage_limit, **line_style)
        max_leverage = max(max_leverage, leverage_limit)
    draw_points(
        ax, leverages, residuals, (residuals > residual_limit) | (leverages > leverage_limit)
    )
    ax.set_xlim(-0.02 * max_leverage, 1.05 * max_leverage)
    ax.set_ylim(0, (1 + TOP_MARGIN) * np.nanmax([*residuals, residual_limit]))
    format_axes(ax, "leverage", "residual RMS, data's units")
    _label_points(ax, np.column_stack([leverages, residuals]), label_by_index)


def _label_points(ax: Any, points: Array, label_by_index: Mapping[int, str]) -> None:
    """Put each label within the axes, where it covers no other label and the fewest points."""
    ax.figure.get_layout_engine().execute(ax.figure)  # the positions depend on the final layout
    pixels, occupied_boxes = ax.transData.transform(points), list[Any]()
    for index, label in label_by_index.items():
        text = ax.annotate(
            truncate_label(label),
            points[index],
            (0, 0),
            textcoords="offset points",
            va="center",
            fontsize=FONT_SIZE,
            in_layout=False,
            **LITERAL_TEXT_OPTIONS,
        )
        candidates: list[tuple[int, int, tuple[int, int], Any]] = []
        for offset in LABEL_OFFSETS:
            text.set(position=offset, ha="left" if offset[0] > 0 else "right")
            box = text.get_window_extent()
            if ax.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(
                occupied_boxes
            ):
                covered_count = box.padded(box.height / 4).count_contains(pixels)
                candidates.append((covered_count, len(candidates), offset, box))
                if not covered_count:
                    break
        if not candidates:  # the table below the plot still names the sample
            text.remove()
            continue
        _, _, offset, box = min(candidates)
        text.set(position=offset, ha="left" if offset[0] > 0 else "right")
        occupied_boxes.append(box)
        if offset[1]:
            leader = {"arrowstyle": "-", "color": GUIDE_COLOR, "linewidth": 0.5, "shrinkA": 0}
            ax.annotate(
                "", points[index], offset, textcoords="offset points", arrowprops=leader
            ).set_in_layout(False)
