"""Plots of the cells: maps of the residuals and of the missing cells, and Q-Q plots."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..linalg import Array
from ..results.envelopes import (
    compute_cell_quantiles,
    compute_observation_quantiles,
    select_quantile_ranks,
)
from .drawing import (
    SEQUENTIAL_COLORMAP,
    ColorScale,
    draw_curves,
    draw_heat_map,
    draw_profile,
    draw_quantiles,
)
from .panel import Panel, Plot
from .view import NO_NOISE_MESSAGE, View

# A map has at most this many rows and columns; more would be thinner than a pixel.
MAX_MAP_SIZE = 220
# In standard deviations: a true model rarely exceeds the first, and its RMS is half the second.
WHITENED_COLOR_LIMIT, WHITENED_RMS_COLOR_LIMIT = 4.0, 2
# The color scale of raw residuals covers this fraction, so that outliers do not set it.
UNSATURATED_FRACTION = 0.995


def build_residual_map(view: View, axes: tuple[int, ...], whitened: bool) -> Plot:
    if whitened and view.checks.is_exact:
        return NO_NOISE_MESSAGE
    panel = _build_residual_panel(view, axes, whitened)
    return replace(panel, note=f"{panel.note} {view.scaling_note}".strip()) if whitened else panel


def _build_residual_panel(view: View, axes: tuple[int, ...], whitened: bool) -> Panel:
    """Plot the cells themselves if `axes` can show them all, and otherwise their RMS."""
    values, plot_axes = (
        view.whitened_residual if whitened else view.raw_residual,
        [view.axes[axis_index] for axis_index in axes],
    )
    title = f"{'Whitened' if whitened else 'Raw'} residual: {_join_axis_names(view, axes)}"
    name = "model's s.d." if whitened else "data's units"
    covers_all_cells = set(axes) >= set(view.context.nonsingleton_axes)
    if len(axes) == 1:
        slice_values = (
            values.ravel() if covers_all_cells else compute_rms(values, view.list_other_axes(*axes))
        )
        name = name if covers_all_cells else f"RMS, {name}"
        if covers_all_cells and slice_values.size > MAX_MAP_SIZE:
            return Panel(
                title,
                partial(
                    draw_curves,
                    columns=slice_values[:, None],
                    axis=plot_axes[0],
                    name=name,
                    show_legend=False,
                ),
            )
        return Panel(
            title, partial(draw_profile, values=slice_values, axis=plot_axes[0], name=name)
        )
    if covers_all_cells and max(values.shape) <= MAX_MAP_SIZE:
        matrix = values.sum(axis=view.list_other_axes(*axes))
        limit = WHITENED_COLOR_LIMIT if whitened else _compute_magnitude(matrix)
        color_scale = ColorScale(name, -limit, limit)
    else:
        magnitude = _compute_magnitude(values, 1)
        matrix = magnitude * np.sqrt(
            _compute_block_means((values / magnitude) ** 2, view.list_other_axes(*axes))
        )
        scale = (
            (0, WHITENED_RMS_COLOR_LIMIT)
            if whitened
            else (0, _compute_magnitude(matrix), SEQUENTIAL_COLORMAP)
        )
        color_scale = ColorScale(f"RMS, {name}", *scale)
    return _build_map_panel(view, title, matrix, axes, color_scale)


def build_missing_map(view: View, axes: tuple[int, ...]) -> Plot:
    missing_mask = np.isnan(view.context.evaluation.stack.values)
    if not missing_mask.any():
        return "The data has no missing cells."
    title, name = f"Missing cells: {_join_axis_names(view, axes)}", "% missing"
    if len(axes) == 1:
        percentages = 100 * missing_mask.mean(axis=view.list_other_axes(*axes))
        return Panel(
            title, partial(draw_profile, values=percentages, axis=view.axes[axes[0]], name=name)
        )
    percentages = 100 * _compute_block_means(missing_mask, view.list_other_axes(*axes))
    return _build_map_panel(
        view, title, percentages, axes, ColorScale(name, 0, percentages.max(), "Blues")
    )


def build_cell_qq(view: View) -> Plot:
    from scipy.special import ndtri

    if view.checks.is_exact or not (count := int(view.context.active_mask.sum())):
        return NO_NOISE_MESSAGE
    draw = partial(
        draw_quantiles,
        expected=ndtri((select_quantile_ranks(count) + 0.5) / count),
        observed=compute_cell_quantiles(view.context.residual, view.context.active_mask)[0],
        band=view.checks.envelopes.compute_pointwise_bounds("cells"),
        names=("normal quantile", "whitened residual"),
    )
    return Panel(
        "Whitened cells", draw, f"{count:,} cells. {_describe_envelope(view)} {view.scaling_note}"
    )


def build_observation_qq(view: View) -> Plot:
    if view.checks.is_exact:
        return NO_NOISE_MESSAGE
    observed = compute_observation_quantiles(view.context.residual, view.context.active_mask)[0]
    if len(observed) < 3:
        return "A Q-Q plot of whole observations needs at least three of them."
    if (band := view.checks.envelopes.compute_pointwise_bounds("observations")) is None:
        return "The simulated refits failed, so the observations have nothing to be compared with."
    draw = partial(
        draw_quantiles,
        expected=np.median(view.checks.envelopes.draws["observations"], axis=0),
        observed=observed,
        band=(band[0].clip(0), band[1]),
        names=("RMS under a true model", "whitened RMS"),
    )
    return Panel("Whole observations", draw, _describe_envelope(view))


def compute_rms(values: Array, axes: tuple[int, ...]) -> Array:
    """Return the root mean square over `axes`, ignoring NaN and avoiding overflow."""
    magnitude, counts = _compute_magnitude(values, 1), (~np.isnan(values)).sum(axis=axes)
    sums = np.nansum((values / magnitude) ** 2, axis=axes)
    return magnitude * np.sqrt(sums / np.where(counts, counts, np.nan))


def _describe_envelope(view: View) -> str:
    count = view.checks.envelopes.simulation_count
    return f"Envelope from {count} simulations." if count > 1 else "The simulated refits failed."


def _join_axis_names(view: View, axes: tuple[int, ...]) -> str:
    return " by ".join(view.axes[axis_index].name for axis_index in axes)


def _build_map_panel(
    view: View, title: str, matrix: Array, axes: tuple[int, ...], color_scale: ColorScale
) -> Panel:
    """`matrix` has its axes in the order of the data."""
    rows, columns = (view.axes[axis_index] for axis_index in axes)
    matrix = matrix if axes[0] < axes[1] else matrix.T
    pooled_names = " and ".join(axis.name for axis in (rows, columns) if axis.size > MAX_MAP_SIZE)
    draw = partial(
        draw_heat_map, values=matrix, rows=rows, columns=columns, color_scale=color_scale
    )
    return Panel(title, draw, f"Neighbors along {pooled_names} are pooled." if pooled_names else "")


def _compute_block_means(values: Array, other_axes: tuple[int, ...]) -> Array:
    """Return a matrix of means over `other_axes` and over adjacent slices, ignoring NaN."""
    sums, counts = np.nansum(values, axis=other_axes), (~np.isnan(values)).sum(axis=other_axes)
    for axis, size in enumerate(sums.shape):
        starts = np.linspace(0, size, min(size, MAX_MAP_SIZE), endpoint=False).round().astype(int)
        sums, counts = (np.add.reduceat(totals, starts, axis) for totals in (sums, counts))
    return sums / np.where(counts, counts, np.nan)


def _compute_magnitude(values: Array, fraction: float = UNSATURATED_FRACTION) -> float:
    """Return a positive bound on the absolute value of this `fraction` of `values`."""
    magnitudes = abs(values[np.isfinite(values)])
    if not magnitudes.any():
        return 1.0
    quantile = np.quantile(magnitudes, fraction) if fraction < 1 else 0
    return float(quantile or magnitudes.max())
