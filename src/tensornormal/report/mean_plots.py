"""Plots of the mean: leverage, and the evidence across ranks."""

from functools import partial
from math import nan

import numpy as np

from ..results.rank import RankRecord
from ..selection.rank import MIN_CORE_CONSISTENCY, MIN_ENERGY_RATIO, MIN_STABILITY
from .drawing import draw_profile, draw_rank_curve
from .panel import Panel, Plot
from .view import View

# By column of the table of ranks: a title, the name of the axis, and the value of the dashed line.
EVIDENCE_PLOTS = {
    "error": ("Residual size", "RMS, data's units", nan),
    "adjusted_error": ("Residual under one covariance", "whitened RMS", nan),
    "leftover": ("Best component left in the residual", "energy over that of noise", 1.0),
    "lead": ("Lead of the weakest component", "energy over the next", MIN_ENERGY_RATIO),
    "stability": ("Agreement between halves of the data", "stability", MIN_STABILITY),
    "core_consistency": ("Core consistency", "core consistency", MIN_CORE_CONSISTENCY),
}


def list_leverage_axes(view: View) -> list[int]:
    """Return the axes along which single slices of this data have leverage on the mean."""
    context = view.context
    if not context.design.is_in_sample:
        return []
    modes = context.design.model.mean.compute_leverages()
    return [mode + 1 for mode in modes if mode < 0 or mode in context.nonsingleton_modes]


def build_leverage_plot(view: View, axis_index: int) -> Plot:
    mean, axis = view.context.design.model.mean, view.axes[axis_index]
    if axis_index not in list_leverage_axes(view):
        return (
            f"There is no leverage along {axis.name}. It belongs to the modes of a CP or Tucker "
            "mean and to the observations of a regression, on the data of the fit."
        )
    observed_mask = view.context.labels.observed_mask.any(axis=view.list_other_axes(axis_index))
    values, _, limit = mean.compute_leverages()[axis_index - 1]
    values = np.where(observed_mask, values, nan)
    note = f"Highest at {view.describe_maximum(axis_index, values)}: {np.nanmax(values):.2g}."
    if limit >= 1:
        note += " There are too few slices to draw a limit."
    draw = partial(
        draw_profile, values=values, axis=axis, name="leverage", limit=limit if limit < 1 else None
    )
    return Panel(f"Leverage: {axis.name}", draw, note)


def build_evidence_plot(ranks: RankRecord, column: str) -> Plot:
    title, name, guide = EVIDENCE_PLOTS[column]
    values, note = ranks.table[column].to_numpy(float), ""
    values = np.where(np.isfinite(values), values, nan)
    if np.isnan(values).all():
        return f"{title} is not defined for these fits."
    if column == "core_consistency" and (values < 0).any():
        values, note = values.clip(0), "Values below 0 are drawn at 0."
    rank_values = ranks.table.index.to_numpy()
    draw = partial(
        draw_rank_curve,
        ranks=rank_values,
        values=values,
        chosen_rank=ranks.rank,
        name=name,
        guide=guide,
    )
    return Panel(title, draw, note)
