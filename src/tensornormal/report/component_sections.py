"""The sections on a low-rank mean: what it explains, its components, and how stable they are."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..errors import IllPosedError, InputError
from ..inference.explained_variance import ExplainedVariance
from ..linalg import Array, limit_blas_threads_for, reduce_slices
from ..naming import format_count, format_list
from ..results.components import Components
from ..results.fit import FitRecord
from ..results.split_half import MIN_CONGRUENCE, SplitHalfRecord, build_split_half_record
from ..results.summary import Table
from . import component_plots
from .coloring import Coloring
from .document import Section
from .interval_section import (
    CONFIDENCE_LEVEL,
    INCOMPLETE_COST_RATIO,
    Intervals,
    explain_absent_loading_intervals,
)
from .progress import show_progress
from .split_half_plots import build_split_half_plots
from .text_sections import UNCONVERGED_WARNING, format_number
from .view import build_axis

# Each split costs about one fit, so data with more cells than this gets only one. With missing
# cells, the search for a start is slower, the more so for each further component.
SPLIT_COUNT, MAX_RESPLIT_CELL_COUNT = 3, 1e6
SPLIT_SEED = 0
MORE_SPLITS_NOTE = "In Python, tn.validate_split_half makes more splits."
NO_DATA_NOTE = "This needs the data of the fit, which was saved without it."
NO_FACTORS_NOTE = (
    "The mean was given as an array, so there are no loadings, scores, split-half validation or "
    "leverage. To get them, pass the CP or Tucker decomposition itself to tn.External."
)


def build_variance_section(fit: FitRecord, components: Components | None) -> Section:
    """Return the explained variance, in all and by component."""
    total = fit.explained_variance.total
    facts = [("Mean", fit.model.mean.name), ("Explained variance", _format_variance(total))]
    introduction = (
        "The explained variance is one minus the residual's sum of squares over that of the data, "
        "which is not centered."
    )
    if not fit.converged:
        introduction = f"{UNCONVERGED_WARNING} {introduction}"
    if components is None:
        return Section(
            "components", "Components", introduction, facts=facts, notes=[NO_FACTORS_NOTE]
        )
    notes = []
    if components.score_mode is not None:
        axis = build_axis(components.frame, components.score_mode)
        facts.append(("Samples", f"{axis.size:,}, along {axis.name}"))
        if components.sample_mode is None and components.sample_axis and axis.name != "sample":
            notes.append(
                f"The samples were taken to lie along {axis.name}. To name another mode, pass "
                "sample_mode= to to_html, or --sample-mode to the command."
            )
    return Section(
        "components",
        "Components",
        f"{introduction} The parts of the components sum to it"
        + ("." if components.is_cp else " in each mode."),
        facts=facts,
        table=_build_variance_table(components, fit.explained_variance),
        notes=notes,
    )


def build_component_sections(
    components: Components, intervals: Intervals, coloring: Coloring
) -> Iterator[Section]:
    """Yield the loadings, the scores, the split-half validation and the influence of samples."""
    yield _build_loading_section(components, intervals)
    if (mode := components.score_mode) is not None:
        yield _build_score_section(components, mode, intervals, coloring)
    yield _build_split_half_section(components)
    if mode is not None:
        yield _build_influence_section(components, mode)


def _format_variance(ratio: float) -> str:
    return "-" if np.isnan(ratio) else f"{ratio:.2%}"


def _list_loading_modes(components: Components) -> list[int]:
    sizes = enumerate(components.frame.shape)
    return [mode for mode, size in sizes if size > 1 and mode != components.score_mode]


def _build_variance_table(components: Components, variance: ExplainedVariance) -> Table | None:
    if (ratios := variance.by_component) is None:
        return None
    if not components.is_cp:
        rows = [
            (
                build_axis(components.frame, mode).name,
                format_list(
                    map(_format_variance, sums), None, component_plots.MAX_PLOTTED_COMPONENTS
                ),
            )
            for mode, sums in enumerate(reduce_slices(np.add, ratios))
        ]
        return Table(rows, ("mode", "explained variance by component"))
    axes = {mode: build_axis(components.frame, mode) for mode in _list_loading_modes(components)}

    def format_peak(mode: int, component: int) -> str:
        magnitudes = abs(np.nan_to_num(components.factorization.factors[mode][component]))
        return axes[mode].format_label(int(magnitudes.argmax())) if magnitudes.any() else "-"

    return Table(
        [
            (str(index), _format_variance(ratio), *(format_peak(mode, index) for mode in axes))
            for index, ratio in enumerate(ratios)
        ],
        ("component", "explained variance", *(f"peak in {axis.name}" for axis in axes.values())),
    )


def _describe_intervals(components: Components, intervals: Intervals, modes: list[int]) -> str:
    """Return what the intervals of the loadings of `modes` assume, or why there are none."""
    if reason := explain_absent_loading_intervals(components.fit) or intervals.absence_reason:
        return f"There are no intervals. {reason}"
    methods = {
        method
        for mode in modes
        for method in components.select_loading_intervals(intervals.table, mode).method
    }
    source = "The intervals come from the variation between samples"
    if "simulation" in methods:
        source = f"{'Some' if len(methods) > 1 else 'The'} intervals hold only if the model does"
    return (
        f"Each point has its own {CONFIDENCE_LEVEL:.0%} interval, from {intervals.refit_count} "
        f"refits; a narrow one is hidden. {source}."
    )


def _build_loading_section(components: Components, intervals: Intervals) -> Section:
    modes = _list_loading_modes(components)
    scaling = "scaled to length 1 and numbered from 0, the largest weight first"
    if not components.fit.model.mean.has_loadings:
        scaling = "with the order and the scale of the external decomposition"
    expected_pattern = (
        "each component has a shape of its own that makes sense for the subject. Twins, mirror "
        "images and single spikes point to too high a rank, or to an outlier."
    )
    if not components.is_cp or len(components.frame.shape) < 3:
        expected_pattern = (
            "no component is a single spike or mere noise. Any rotation of these loadings fits "
            "equally well, so they need not look like the spectra of pure substances."
        )
    return Section(
        "loadings",
        "Loadings",
        plots=[
            panel
            for mode in modes
            for panel in component_plots.build_loading_plots(components, mode, intervals.table)
        ],
        caption=f"The components along each mode, {scaling}. "
        + _describe_intervals(components, intervals, modes),
        expected_pattern=expected_pattern,
        is_full_size=True,
    )


def _build_score_section(
    components: Components, mode: int, intervals: Intervals, coloring: Coloring
) -> Section:
    caption = "The amount of each component in each sample, with the weights folded in"
    caption += f", colored by {coloring.name}. " if coloring.name else ". "
    if len(components.scores) > (max_count := component_plots.MAX_PLOTTED_COMPONENTS):
        caption += f"The first {max_count} of {len(components.scores)} components are shown. "
    return Section(
        "scores",
        "Scores",
        plots=component_plots.build_score_plots(components, mode, intervals.table, coloring),
        caption=caption + _describe_intervals(components, intervals, [mode]),
        expected_pattern="each component is present in several samples. Two whose scores lie on a "
        "line are hard to tell apart.",
    )


def _build_split_half_section(components: Components) -> Section:
    anchor, title = "split-half", "Split-half validation"
    record = _validate_halves(components)
    if isinstance(record, str):
        return Section(anchor, title, f"It cannot be computed. {record}")
    table, (conclusion, legend) = record.build_table(), record.describe_table()
    panels = zip(build_split_half_plots(record), record.modes.shape, strict=True)
    return Section(
        anchor,
        title,
        f"The components were fitted anew to each half of the samples, in "
        f"{format_count(len(record.splits), 'random split')}. {conclusion}",
        plots=[panel for panel, size in panels if size > 1],
        expected_pattern="the thin lines of the halves follow the bold ones, and every value in "
        f"the table is at least {MIN_CONGRUENCE}.",
        table=table,
        notes=[legend, *record.notes, *([MORE_SPLITS_NOTE] if len(record.splits) == 1 else [])],
        is_full_size=True,
    )


def _validate_halves(components: Components) -> SplitHalfRecord | str:
    """Return the validation, or the reason why there is none."""
    fit = components.fit
    if not fit.has_data:
        return NO_DATA_NOTE
    cost = (values := fit.numpy_data.values).size
    if np.isnan(values).any():
        cost *= INCOMPLETE_COST_RATIO * len(components.factorization.factors[0])
    count = SPLIT_COUNT if cost <= MAX_RESPLIT_CELL_COUNT else 1
    mode = components.sample_axis - 1 if components.sample_axis else "observation"
    try:
        with show_progress("Validating") as on_progress, limit_blas_threads_for(values):
            on_progress("halves of the samples")
            rng = np.random.default_rng(SPLIT_SEED)
            return build_split_half_record(fit, mode, None, count, rng)
    except (InputError, IllPosedError) as error:
        return str(error)


def _build_influence_section(components: Components, mode: int) -> Section:
    section = Section("influence", "Residual against leverage")
    if not components.fit.has_data:
        return replace(section, introduction=NO_DATA_NOTE)
    if components.fit.is_exact:
        return replace(section, introduction="The mean fits exactly, so there is no residual.")
    influence, axis = components.compute_influence(), build_axis(components.frame, mode)

    def format_value(values: Array, index: int, limit: float) -> str:
        return format_number(values[index], 3) + (" (high)" if values[index] > limit else "")

    rows = [
        (
            axis.format_label(index),
            format_value(influence.residuals, index, influence.residual_limit),
            format_value(influence.leverages, index, influence.leverage_limit),
        )
        for index in component_plots.list_named_samples(influence)
    ]
    return replace(
        section,
        plots=[component_plots.build_influence_plot(components, mode, influence)],
        caption="Each sample's residual, and how far it decides its own fit, from 0 to 1. The "
        "dashed lines mark values that are high among these samples; they are guides, not tests. "
        "The most extreme samples are named.",
        expected_pattern="no sample stands alone. One far up does not fit the components. One far "
        "to the right determines them, which hides its own misfit: see what a refit without it "
        "changes.",
        table=Table(rows, (axis.name, "residual RMS", "leverage")),
        is_full_size=True,
    )
