"""Plots that overlay the loadings of the halves of a split-half validation."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..linalg import Array
from ..results.split_half import SplitHalfRecord
from .drawing import MARKERS, PALETTE, draw_curves
from .labels import Axis
from .panel import Panel
from .view import build_axis


def build_split_half_plots(record: SplitHalfRecord) -> list[Panel]:
    """Return a panel for each mode that was compared."""
    panels, max_count = [], len(PALETTE)
    for mode, name in enumerate(record.mode_names):
        axis, fitted = build_axis(record.modes, mode), record.fitted_loadings[mode]
        axis = axis if record.modes.dims else replace(axis, name=f"mode {name}")
        halves = record.loadings[mode].reshape(-1, *fitted.shape)
        note = (
            f"Thin: each of {len(halves)} halves. Bold: all samples. Lowest congruence: "
            f"{np.nanmin(record.congruences[..., mode]):.3f}."
        )
        if len(fitted) > max_count:
            note += f" The first {max_count} of {len(fitted)} components."
        draw = partial(
            _draw_overlay, fitted=fitted[:max_count], halves=halves[:, :max_count], axis=axis
        )
        panels.append(Panel(f"Split-half loadings: {axis.name}", draw, note))
    return panels


def _draw_overlay(ax: Any, fitted: Array, halves: Array, axis: Axis) -> None:
    is_ordered = axis.coordinates is not None
    for component in range(len(fitted)):
        ax.plot(
            axis.positions,
            halves[:, component].T,
            color=PALETTE[component],
            linestyle="-" if is_ordered else "",
            linewidth=0.6,
            marker="" if is_ordered else MARKERS[component],
            markersize=2,
            alpha=0.5,
        )
    draw_curves(ax, fitted.T, axis, "loading")
