"""Plots along one mode: fitted correlation, whitened covariance, and energy by slice."""

from functools import partial

import numpy as np

from ..covariance.factors.base import Factor
from ..estimation.identifiability import UnidentifiedParameters
from ..linalg import Array
from ..naming import format_count
from ..results.envelopes import (
    COVERAGE,
    MAX_PLOTTED_SLICES,
    WINDOW_SIZE,
    compute_energies,
    compute_window_covariance,
    select_window,
)
from .cell_plots import compute_rms
from .drawing import ColorScale, draw_curves, draw_heat_map, draw_profile
from .labels import Axis
from .panel import Panel, Plot
from .view import NO_NOISE_MESSAGE, View

# The color scale covers this fraction of the entries, and this multiple of the envelope, so that
# sampling noise is drawn pale.
UNSATURATED_PAIR_FRACTION, COLOR_LIMIT_RATIO = 0.99, 3


def build_correlation_plot(
    factor: Factor, axis: Axis, mode: int, unidentified: UnidentifiedParameters
) -> Plot:
    """Plot the correlation matrix or, for a long mode, a subset that needs no dense matrix."""
    factor = factor.restore_unobserved_slices()
    if factor.is_uncorrelated or factor.size == 1:
        return f"The model has no correlation along {axis.name}: its factor is {factor.name}."
    title, deviations = f"Fitted correlation: {axis.name}", np.sqrt(factor.compute_variances())
    is_known = (deviations > 0) & np.logical_not(unidentified.slices.get(mode, False))
    deviations = np.where(is_known, deviations, np.nan)
    note = f"Factor: {factor.describe()}."
    if factor.size > MAX_PLOTTED_SLICES and not factor.is_dense:
        return _build_correlation_curve(factor, deviations, axis, title, note)
    indices = (
        np.linspace(0, factor.size - 1, min(factor.size, MAX_PLOTTED_SLICES)).round().astype(int)
    )
    root = factor.build_root_matrix()[indices] / deviations[indices, None]
    matrix = (root @ root.T).clip(-1, 1)
    if mode in unidentified.pairs:
        matrix[unidentified.pairs[mode][np.ix_(indices, indices)]] = np.nan
    if len(indices) < factor.size:
        note += f" {len(indices)} of {factor.size:,} slices, evenly spaced."
    return _build_matrix_panel(
        title, matrix, axis.select_slices(indices), ColorScale("correlation", -1, 1), note
    )


def build_covariance_plot(view: View, mode: int) -> Plot:
    axis, residual = view.axes[mode + 1], view.context.residual
    if view.checks.is_exact:
        return NO_NOISE_MESSAGE
    if residual.covariance.ranks[mode] == 1:
        return f"Left out for {axis.name}, which varies in one direction only."
    if view.context.design.fits_correlations(mode):
        return (
            f"Left out for {axis.name}: its factor was fitted to this data with no structure, "
            "which forces this matrix to the identity, or near it, whatever the data."
        )
    indices = select_window(axis.size)
    active_mask = view.context.active_mask.any(axis=view.list_other_axes(mode + 1))[indices]
    pair_mask = active_mask & active_mask[:, None]
    matrix = np.where(pair_mask, compute_window_covariance(residual, mode)[0], np.nan)
    upper_mask = np.triu(pair_mask, 1)
    note = f"{format_count(residual.cell_count // residual.covariance.ranks[mode], 'fiber')}."
    limit = (
        np.quantile(abs(matrix[pair_mask]), UNSATURATED_PAIR_FRACTION) if pair_mask.any() else 1.0
    )
    if band := view.checks.envelopes.compute_pooled_bounds(("covariance", mode), upper_mask):
        low, high = band
        outside_fraction = np.mean((matrix[upper_mask] < low) | (matrix[upper_mask] > high))
        limit = max(limit, COLOR_LIMIT_RATIO * max(abs(low), abs(high)))
        note += (
            f" Chance range {low:.2g} to {high:.2g}; {outside_fraction:.0%} of pairs lie "
            f"outside, against {1 - COVERAGE:.0%} by chance."
        )
    if len(indices) < axis.size:
        note += f" The first {len(indices)} of {axis.size:,} slices."
    color_scale = ColorScale("covariance less identity", -limit, limit, marks=band or ())
    return _build_matrix_panel(
        f"Whitened covariance: {axis.name}", matrix, axis.select_slices(indices), color_scale, note
    )


def build_energy_plot(view: View, axis_index: int) -> Plot:
    """Plot the RMS of the residual in each observation (axis 0), or in each slice of a mode."""
    axis, is_single_tensor = view.axes[axis_index], view.context.residual.observation_count == 1
    if view.checks.is_exact:
        return NO_NOISE_MESSAGE
    if axis.size == 1:
        return f"There is only one slice along {axis.name}."
    if axis_index and is_single_tensor and view.context.design.fits_variances(axis_index - 1):
        values = compute_rms(view.raw_residual, view.list_other_axes(axis_index))
        return Panel(
            f"Raw energy: {axis.name}",
            partial(draw_profile, values=values, axis=axis, name="RMS, data's units"),
            f"Highest at {view.describe_maximum(axis_index, values)}. Raw, and so with no band, "
            "as a fitted variance for each slice evens out the whitened energy.",
        )
    active_mask = view.context.active_mask.any(axis=view.list_other_axes(axis_index))
    values = np.where(active_mask, compute_energies(view.context.residual, axis_index)[0], np.nan)
    band, note = (
        view.checks.envelopes.compute_pooled_bounds(("energy", axis_index), active_mask),
        "",
    )
    if band:
        band = max(band[0], 0), band[1]
        exceedance_count = int((values > band[1]).sum())
        note = f"{exceedance_count:,} of {active_mask.sum():,} above the chance range"
        note += (
            f", led by {view.describe_maximum(axis_index, values)}." if exceedance_count else "."
        )
    name = "largest whitened RMS" if axis_index and not is_single_tensor else "whitened RMS"
    draw = partial(draw_profile, values=values, axis=axis, name=name, band=band)
    return Panel(f"Energy: {axis.name}", draw, note)


def _build_matrix_panel(
    title: str, matrix: Array, axis: Axis, color_scale: ColorScale, note: str
) -> Panel:
    draw = partial(draw_heat_map, values=matrix, rows=axis, columns=axis, color_scale=color_scale)
    return Panel(title, draw, note)


def _build_correlation_curve(
    factor: Factor, deviations: Array, axis: Axis, title: str, note: str
) -> Panel:
    known_indices = np.flatnonzero(~np.isnan(deviations))
    middle = int(known_indices[len(known_indices) // 2])
    column = factor.apply(np.eye(1, factor.size, middle).T, -2) / deviations[:, None]
    neighbor_indices = np.arange(
        max(middle - WINDOW_SIZE // 2, 0), min(middle + WINDOW_SIZE // 2 + 1, factor.size)
    )
    columns = column[neighbor_indices] / deviations[middle]
    draw = partial(
        draw_curves,
        columns=columns,
        axis=axis.select_slices(neighbor_indices),
        name="correlation",
        show_legend=False,
    )
    return Panel(
        title, draw, f"{note} Between slice {axis.format_label(middle)} and its neighbors."
    )
