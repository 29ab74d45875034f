"""The report's sections of figures, each with the pattern expected of a correct model."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..estimation.identifiability import UnidentifiedParameters
from ..naming import format_count
from ..results.envelopes import COVERAGE
from ..results.rank import RankRecord
from . import cell_plots, mean_plots, mode_plots
from .correlogram import build_correlogram_sections
from .document import Section
from .panel import Plot
from .text_sections import build_rank_table
from .view import NO_NOISE_MESSAGE, View

ENVELOPE_DEFINITION = f"where {COVERAGE:.0%} of a true model's values lie"
# By section: the first whitened map, the Q-Q plot of cells, and the energy along the first axis.
OVERVIEW_PLOT_INDICES = {"residuals": 1, "quantiles": 0, "energies": 0}


def build_figure_sections(view: View, ranks: RankRecord | None) -> Iterator[Section]:
    yield _build_residual_section(view)
    if not view.checks.is_exact:
        yield _build_quantile_section(view)
        if view.context.nonsingleton_modes:
            yield _build_correlation_section(view)
            yield from build_correlogram_sections(view)
            yield _build_covariance_section(view)
        yield _build_energy_section(view)
    if axes := mean_plots.list_leverage_axes(view):
        yield _build_leverage_section([mean_plots.build_leverage_plot(view, axis) for axis in axes])
    if ranks is not None:
        yield _build_rank_section(ranks)
    yield _build_missing_section(view)


def build_overview_section(figure_sections: Iterable[Section]) -> Section:
    """Return the plots that accompany the verdict, which `figure_sections` repeat."""
    return Section(
        "glance",
        "At a glance",
        plots=[
            section.plots[OVERVIEW_PLOT_INDICES[section.anchor]]
            for section in figure_sections
            if section.anchor in OVERVIEW_PLOT_INDICES
        ],
        expected_pattern="the whitened residual has no pattern, and nearly all points lie in the "
        "bands.",
    )


def build_model_correlation_plot(view: View, mode: int) -> Plot:
    """Plot the correlation of the unmodified model, not of its refit to the filled data."""
    if view.checks.is_exact:
        return NO_NOISE_MESSAGE
    fit, product = view.checks.fit, view.context.evaluation.covariance.approximate_separably()
    factor = product.factors[mode]
    unidentified = UnidentifiedParameters() if fit is None else fit.unidentified
    return mode_plots.build_correlation_plot(factor, view.axes[mode + 1], mode, unidentified)


def _build_residual_section(view: View) -> Section:
    return Section(
        "residuals",
        "Residual maps",
        plots=[
            cell_plots.build_residual_map(view, axes, whitened)
            for axes in view.axis_pairs
            for whitened in (False, True)
        ],
        caption="The data less the mean: raw, and whitened by the model's covariance. RMS is the "
        "root mean square over all cells behind a point. Gray marks where nothing was observed, or "
        "nothing varies.",
        expected_pattern="the whitened residual has no stripes, ridges or blocks, and its RMS is "
        "near 1 (pale). The raw one may have a pattern. Look at it too: a flexible covariance can "
        "absorb a defect.",
        column_count=2,
    )


def _build_quantile_section(view: View) -> Section:
    return Section(
        "quantiles",
        "Q-Q plots",
        plots=[cell_plots.build_cell_qq(view)]
        + (
            [cell_plots.build_observation_qq(view)]
            if view.context.residual.observation_count > 1
            else []
        ),
        caption="Sorted whitened residuals against what is expected of them. At each point the "
        f"gray envelope is {ENVELOPE_DEFINITION}, with the model estimated as it was here. "
        "Points outside it are orange.",
        expected_pattern="nearly all points stay in the envelope. Ends that bend away from it mean "
        "heavy tails; a few stray points are outliers.",
    )


def _build_correlation_section(view: View) -> Section:
    return Section(
        "correlations",
        "Correlation along each mode",
        ""
        if view.context.evaluation.covariance.is_separable
        else "The covariance is not separable. These are of a Kronecker product that is near it.",
        plots=[
            build_model_correlation_plot(view, mode) for mode in view.context.nonsingleton_modes
        ],
        caption="How the model's noise in one slice goes with that in another. Gray entries are "
        "undetermined, or belong to a slice that does not vary.",
        expected_pattern="any pattern may appear, but it should make sense for the subject. Values "
        "near 1 throughout can be signal that the mean has missed.",
    )


def _build_covariance_section(view: View) -> Section:
    return Section(
        "covariances",
        "Covariance left after whitening",
        plots=[
            mode_plots.build_covariance_plot(view, mode) for mode in view.context.nonsingleton_modes
        ],
        caption="The covariance of the whitened residual along a mode, minus the identity. It "
        "averages over fibers, the lines of cells along that mode, so few fibers make it noisy. "
        f"Two lines on the color bar mark the chance range: {ENVELOPE_DEFINITION} off the "
        "diagonal.",
        expected_pattern="the map is a pale speckle within the chance range. Bands or blocks are "
        "correlation that the factor's structure misses.",
    )


def _build_energy_section(view: View) -> Section:
    replicate_note = ""
    if view.context.residual.observation_count > 1:
        replicate_note = " A slice is shown in the observation where it is largest."
    return Section(
        "energies",
        "Energy of each slice",
        plots=[mode_plots.build_energy_plot(view, axis) for axis in view.context.nonsingleton_axes],
        caption="The root mean square (RMS) of the residual in each slice."
        + replicate_note
        + f" A gray band is the chance range: {ENVELOPE_DEFINITION}. Points outside it are orange.",
        expected_pattern="there is no trend, and nearly all points lie in any band. A point far "
        "above the others is a slice to look into.",
    )


def _build_leverage_section(plots: list[Plot]) -> Section:
    return Section(
        "leverage",
        "Leverage",
        plots=plots,
        caption="How far each slice decides its own fitted values, from 0 to 1. The dashed line "
        "lies at twice the average, or at 0.2 if that is higher.",
        expected_pattern="no sample stands alone above the line; one that does dominates the mean, "
        "and its residuals hide that. The peaks of a spectrum are high by nature.",
    )


def _build_rank_section(ranks: RankRecord) -> Section:
    return Section(
        "ranks",
        "Evidence across ranks",
        introduction=f"Rank {ranks.rank} was chosen. {ranks.reason}",
        plots=[
            mean_plots.build_evidence_plot(ranks, column) for column in mean_plots.EVIDENCE_PLOTS
        ],
        caption="The chosen rank is shaded. The residual tends to shrink with every added "
        "component, so its size alone cannot choose one. A flexible covariance can absorb a "
        "missing component, and so make what is left look small at too low a rank.",
        expected_pattern="the component left in the residual falls to the dashed line at the "
        "chosen rank, while lead, agreement and core consistency are still above theirs.",
        table=build_rank_table(ranks),
    )


def _build_missing_section(view: View) -> Section:
    missing_mask = np.isnan(view.context.evaluation.stack.values)
    introduction = f"The data has {format_count(int(missing_mask.sum()), 'missing cell')}: "
    introduction += f"{100 * missing_mask.mean():.3g}% of cells."
    return Section(
        "gaps",
        "Missing cells",
        introduction=introduction if missing_mask.any() else "",
        plots=[cell_plots.build_missing_map(view, axes) for axes in view.axis_pairs],
        caption="The fraction of the cells behind each point that is missing.",
        expected_pattern="missing cells may have any pattern, unless a cell is missing because of "
        "its own value, as below a detection limit. Where most cells are missing, the fit depends "
        "on the model.",
    )
