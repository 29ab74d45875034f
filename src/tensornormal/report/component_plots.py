"""Plots of a low-rank fit's components: loadings, scores and the influence of the samples."""

from functools import partial
from typing import Any

import numpy as np

from ..linalg import Array
from ..results.components import Components, Influence
from .coloring import Coloring
from .component_drawing import draw_influence, draw_loadings, draw_score_pair, draw_scores
from .drawing import PALETTE
from .panel import Panel
from .view import build_axis

# Further components would make the page long; the exported tables have them all.
MAX_PLOTTED_COMPONENTS = 2 * len(PALETTE)
# More labels would cover each other.
MAX_NAMED_SAMPLES = 10


def build_loading_plots(components: Components, mode: int, intervals: Any = None) -> list[Panel]:
    """Return the loadings of `mode`, in as many panels as the palette needs.

    Args:
        intervals: The table of `Fit.confidence_intervals`, or None.
    """
    rows, axis = components.factorization.factors[mode], build_axis(components.frame, mode)
    bounds, rank, panels = _select_bounds(components, mode, intervals), len(rows), []
    for start in range(0, min(rank, MAX_PLOTTED_COMPONENTS), len(PALETTE)):
        stop, notes = min(start + len(PALETTE), rank), []
        if rank > len(PALETTE):
            notes.append(f"Components {start} to {stop - 1}, of {rank}.")
        group_bounds = None if bounds is None else bounds[:, start:stop]
        if group_bounds is not None:
            half_width = np.nanmax(np.diff(group_bounds, axis=0), initial=0) / 2
            notes.append(f"The widest interval is \N{PLUS-MINUS SIGN}{half_width:.2g}.")
        draw = partial(
            draw_loadings,
            rows=rows[start:stop],
            bounds=group_bounds,
            axis=axis,
            first_component=start,
        )
        panels.append(Panel(f"Loadings: {axis.name}", draw, " ".join(notes)))
    return panels


def build_score_plots(
    components: Components, mode: int, intervals: Any, coloring: Coloring
) -> list[Panel]:
    """Return the scores by sample for each component, and then those of successive pairs."""
    scores, axis = components.scores[:MAX_PLOTTED_COMPONENTS], build_axis(components.frame, mode)
    bounds, panels = _select_bounds(components, mode, intervals), []
    weights = components.factorization.core  # only a CP mean has bounds
    for component, values in enumerate(scores):
        draw = partial(
            draw_scores,
            scores=values,
            bounds=None if bounds is None else weights[component] * bounds[:, component],
            axis=axis,
            coloring=coloring,
        )
        panels.append(Panel(f"Scores: component {component}", draw))
    for start in range(0, len(scores) if len(scores) > 1 else 0, 2):
        first = min(start, len(scores) - 2)
        draw = partial(draw_score_pair, scores=scores, pair=(first, first + 1), coloring=coloring)
        panels.append(Panel(f"Scores: component {first + 1} against {first}", draw))
    return panels


def list_named_samples(influence: Influence) -> list[int]:
    """Return the samples with the largest residual and leverage, and the most extreme others.

    If the samples are few, return all that have an observed cell.
    """
    maxima = [int(np.nanargmax(values)) for values in (influence.residuals, influence.leverages)]
    extremes = influence.list_extreme_samples()[: MAX_NAMED_SAMPLES - len(maxima)]
    observed = np.flatnonzero(~np.isnan(influence.residuals)).tolist()
    others = observed if len(observed) <= MAX_NAMED_SAMPLES else []
    return [*dict.fromkeys(extremes + maxima + others)]


def build_influence_plot(components: Components, mode: int, influence: Influence) -> Panel:
    axis = build_axis(components.frame, mode)
    labels = {index: axis.format_label(index) for index in list_named_samples(influence)}
    note = f"{len(influence.list_extreme_samples()):,} of {axis.size:,} beyond a line."
    if influence.leverage_limit >= 1:
        note += " There are too few samples for a limit on the leverage."
    draw = partial(draw_influence, influence=influence, label_by_index=labels)
    return Panel(f"Residual against leverage: {axis.name}", draw, note)


def _select_bounds(components: Components, mode: int, intervals: Any) -> Array | None:
    """Return the lower and upper bounds of the loadings of `mode`, as (2, rank, size)."""
    if intervals is None or (rows := components.select_loading_intervals(intervals, mode)).empty:
        return None
    shape = components.factorization.factors[mode].shape
    return rows[["lower", "upper"]].to_numpy(float).T.reshape(2, *shape)
