"""The section of empirical correlations against distance or lag, under the fitted curves."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..results.correlogram import Correlogram, compute_correlogram
from .document import Section
from .drawing import DEFAULT_COLOR, GUIDE_COLOR, HIGHLIGHT_COLOR, format_axes
from .panel import Panel
from .view import View


def build_correlogram_sections(view: View) -> Iterator[Section]:
    """Yield the section, if some mode's correlation is a function of distance."""
    panels = [
        Panel(
            f"Empirical and fitted correlation: {view.axes[mode + 1].name}",
            partial(_draw_correlogram, correlogram=correlogram),
            "The largest difference from the curve is "
            f"{correlogram.measure_largest_difference():.2f}.",
        )
        for mode in view.context.nonsingleton_modes
        if (correlogram := compute_correlogram(view.context, mode))
    ]
    if panels:
        yield Section(
            "correlograms",
            "Correlation against distance or lag",
            plots=[*panels],
            caption="Each point is the correlation of the residual in the observed pairs of slices "
            "at about one distance. The line is the model's. A line that starts below 1 "
            "at distance 0 has white noise.",
            expected_pattern="the points scatter about the line. Neighboring points err together, "
            "and an estimated mean lowers them all a little. Waves suggest a season that the mean "
            "lacks; a slower decay, a trend or a higher order.",
        )


def _draw_correlogram(ax: Any, correlogram: Correlogram) -> None:
    distances, correlations, curve_distances, curve, unit = correlogram
    ax.axhline(0, color=GUIDE_COLOR, linewidth=0.6)
    ax.plot(distances, correlations, "o", color=DEFAULT_COLOR, markersize=4, markeredgewidth=0)
    ax.plot(curve_distances, curve, color=HIGHLIGHT_COLOR, linewidth=1.2)
    ax.set_xlim(left=0)
    ax.set_ylim(top=1.02)
    name = "lag" if unit == "steps" else "distance"
    format_axes(ax, f"{name} ({unit})" if unit else name, "correlation")
