"""The report's plots as functions that take a result and return Matplotlib axes.

Without `ax`, a function draws on a new pyplot figure. A mode is a name or an index. Where it makes
sense, the name of the sample dimension, or "observation", stands for the observations. A plot that
does not apply to the result raises `InputError` with the reason.
"""

from collections.abc import Sequence
from typing import Any

from .api.checks import Checks
from .api.result import Fit
from .api.select_rank import RankSelection
from .api.split_half import SplitHalf
from .errors import InputError
from .report import cell_plots, figure_sections, mean_plots, mode_plots
from .report.component_plots import build_loading_plots
from .report.panel import Plot
from .report.split_half_plots import build_split_half_plots
from .report.view import NO_NOISE_MESSAGE, View, build_axis
from .results.components import find_components

__all__ = [
    "correlation",
    "gaps",
    "leverage",
    "loadings",
    "qq",
    "rank_evidence",
    "residual_covariance",
    "residual_map",
    "slice_energies",
    "split_half",
]

Mode = int | str


def residual_map(
    checks: Checks, modes: Sequence[Mode] | None = None, *, whitened: bool = True, ax: Any = None
) -> Any:
    """Plot the residual over two modes, by default the last two, as its RMS over the others."""
    view = _build_view(checks)
    return _draw_plot(cell_plots.build_residual_map(view, _parse_axes(view, modes), whitened), ax)


def qq(checks: Checks, of: str = "cells", *, ax: Any = None) -> Any:
    """Draw a Q-Q plot of the whitened "cells" or "observations", with a simulated envelope."""
    builders = {"cells": cell_plots.build_cell_qq, "observations": cell_plots.build_observation_qq}
    if of not in builders:
        raise InputError(f'A Q-Q plot is of "cells" or "observations", not {of!r}.')
    return _draw_plot(builders[of](_build_view(checks)), ax)


def correlation(result: Fit | Checks, mode: Mode = 0, *, ax: Any = None) -> Any:
    """Plot the model's correlation along a mode; if it is not separable, an approximate one."""
    if not isinstance(result, Fit):
        view = _build_view(result)
        return _draw_plot(
            figure_sections.build_model_correlation_plot(view, view.context.modes.find_axis(mode)),
            ax,
        )
    modes = result.record.data.modes
    index = modes.find_axis(mode)
    factor = result.record.model.covariance.approximate_separably().factors[index]
    if result.record.is_exact:
        raise InputError(NO_NOISE_MESSAGE)
    return _draw_plot(
        mode_plots.build_correlation_plot(
            factor, build_axis(modes, index), index, result.record.unidentified
        ),
        ax,
    )


def residual_covariance(checks: Checks, mode: Mode = 0, *, ax: Any = None) -> Any:
    """Plot the whitened residual's covariance along a mode, minus I, with its envelope."""
    view = _build_view(checks)
    return _draw_plot(
        mode_plots.build_covariance_plot(view, view.context.modes.find_axis(mode)), ax
    )


def slice_energies(checks: Checks, mode: Mode | None = None, *, ax: Any = None) -> Any:
    """Plot the whitened RMS of each slice with its envelope; by default, of each observation."""
    view = _build_view(checks)
    index = view.context.nonsingleton_axes[0] if mode is None else view.find_axis(mode)
    return _draw_plot(mode_plots.build_energy_plot(view, index), ax)


def leverage(checks: Checks, mode: Mode | None = None, *, ax: Any = None) -> Any:
    """Plot the leverage of slices on a low-rank mean, or of observations on a regression."""
    view = _build_view(checks)
    index = (
        (mean_plots.list_leverage_axes(view) or view.context.nonsingleton_axes)[0]
        if mode is None
        else view.find_axis(mode)
    )
    return _draw_plot(mean_plots.build_leverage_plot(view, index), ax)


def loadings(result: Fit | Checks, mode: Mode = 0, *, ax: Any = None) -> Any:
    """Plot the components of a CP or Tucker mean, against a mode's coordinates."""
    fit = result.record if isinstance(result, Fit) else _build_view(result).checks.fit
    if fit is None or (components := find_components(fit)) is None:
        raise InputError("Only a fit with a CP or Tucker mean has loadings.")
    index = fit.data.modes.find_axis(mode) + (not fit.model.mean.is_shared)
    return _draw_plot(build_loading_plots(components, index)[0], ax)


def split_half(validation: SplitHalf, mode: Mode | None = None, *, ax: Any = None) -> Any:
    """Overlay the loadings of all halves and of the fit; by default, in the first other mode."""
    if not isinstance(validation, SplitHalf):
        raise InputError(
            f"This plot needs the result of validate_split_half, not {type(validation).__name__}."
        )
    record = validation.record
    column = 0 if mode is None else record.find_column(mode)
    return _draw_plot(build_split_half_plots(record)[column], ax)


def rank_evidence(ranks: RankSelection, column: str = "leftover", *, ax: Any = None) -> Any:
    """Plot a column by rank: error, adjusted_error, leftover, lead, stability, core_consistency."""
    if not isinstance(ranks, RankSelection):
        raise InputError(f"This plot needs the result of select_rank, not {type(ranks).__name__}.")
    if column not in mean_plots.EVIDENCE_PLOTS:
        choices = ", ".join(map(repr, mean_plots.EVIDENCE_PLOTS))
        raise InputError(f"There is no plot of {column!r}. Choose from {choices}.")
    return _draw_plot(mean_plots.build_evidence_plot(ranks.record, column), ax)


def gaps(checks: Checks, modes: Sequence[Mode] | None = None, *, ax: Any = None) -> Any:
    """Plot the fraction of missing cells over two modes, by default the last two."""
    view = _build_view(checks)
    return _draw_plot(cell_plots.build_missing_map(view, _parse_axes(view, modes)), ax)


def _build_view(checks: Any) -> View:
    if not isinstance(checks, Checks):
        raise InputError(f"This plot needs the result of diagnose, not {type(checks).__name__}.")
    return View(checks.record)


def _parse_axes(view: View, modes: Sequence[Mode] | Mode | None) -> tuple[int, ...]:
    if modes is None:
        return view.axis_pairs[0]
    axes = tuple(map(view.find_axis, [modes] if isinstance(modes, int | str) else modes))
    if len(axes) not in (1, 2) or len(set(axes)) < len(axes):
        raise InputError(f"Give one mode, or two different ones, not {modes!r}.")
    return axes


def _draw_plot(plot: Plot, ax: Any) -> Any:
    if isinstance(plot, str):
        raise InputError(plot)
    return plot.draw_with_title(ax)
