"""Assemble the HTML report, and the overview figure of its main plots."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..messages import format_option
from ..results.components import Components, find_components
from ..results.diagnostics import DiagnosticsRecord
from ..results.fit import FitRecord
from ..results.rank import RankRecord
from . import cell_plots, mean_plots, mode_plots, text_sections
from .coloring import Coloring, UniformColoring, build_coloring
from .component_sections import build_component_sections, build_variance_section
from .document import Section, render_page, submit_section
from .effect_section import build_effect_sections
from .figure_sections import (
    build_figure_sections,
    build_model_correlation_plot,
    build_overview_section,
)
from .images import ImageRenderer
from .interval_section import Intervals, build_interval_section, compute_report_intervals
from .model_section import build_better_model_sections
from .panel import Panel, draw_grid, import_optional
from .view import View

MAX_OVERVIEW_PANELS = 9


def require_libraries() -> None:
    for library in ("matplotlib", "jinja2"):
        import_optional(library)


@dataclass(frozen=True)
class ComponentOptions:
    """How the components of a low-rank fit are shown. `components` is None for other fits."""

    components: Components | None
    coloring: Coloring


def parse_component_options(
    fit: FitRecord | None, sample_mode: Any, color_by: Any
) -> ComponentOptions:
    """Validate the arguments of `Checks.to_html`."""
    components = find_components(fit, sample_mode)
    for name, value in ("sample_mode", sample_mode), ("color_by", color_by):
        if components is None and value is not None:
            raise InputError(
                format_option(name) + " applies to the components of a CP or Tucker mean, and "
                "this model has none. Leave it out."
            )
    if components is None or color_by is None:
        return ComponentOptions(components, UniformColoring(""))
    return ComponentOptions(components, build_coloring(*components.read_sample_values(color_by)))


class Report:
    """The page of `checks`. Any workers start at once on the plots that need only the checks."""

    def __init__(self, checks: DiagnosticsRecord, ranks: RankRecord | None) -> None:
        self.view, self.renderer = View(checks), ImageRenderer()
        self.figure_sections = self._submit_sections(build_figure_sections(self.view, ranks))

    def _submit_sections(self, sections: Iterable[Section]) -> list[Section]:
        """Give each section to the renderer before the next is computed."""
        submitted = []
        for section in sections:
            submit_section(section, self.renderer)
            submitted.append(section)
        return submitted

    def render_html(
        self,
        command: str | None,
        options: ComponentOptions,
        intervals: Intervals | None = None,
        convert_text: Callable[[str], str] = str,
    ) -> bytes:
        """Return the page.

        Args:
            intervals: Those of the fit, if they have been computed already.
            convert_text: Gives each `Message` the wording of the interface.
        """
        view, fit, components = self.view, self.view.checks.fit, options.components
        intervals = intervals or compute_report_intervals(
            fit, components and components.sample_mode
        )
        mean_sections = []
        if fit is not None and (components or not fit.model.mean.is_linear):
            mean_sections.append(build_variance_section(fit, components))
        if components:
            mean_sections += self._submit_sections(
                build_component_sections(components, intervals, options.coloring)
            )
        effect_sections = self._submit_sections(build_effect_sections(view))
        # The findings come first, as in the command, since the search starts from their fits.
        verdict = text_sections.build_verdict_section(
            view, build_overview_section(self.figure_sections)
        )
        # The reader of a check on new data came for the verdict, and knows the components.
        is_in_sample = view.context.design.is_in_sample
        sections = [
            *build_better_model_sections(view, convert_text),
            text_sections.build_model_section(view),
            text_sections.build_checks_section(view),
            text_sections.build_outliers_section(view),
            *effect_sections,
            *self.figure_sections,
            *(() if is_in_sample else mean_sections),
            build_interval_section(intervals),
            text_sections.build_reproduce_section(view, command),
        ]
        return render_page(
            text_sections.format_title(view),
            mean_sections if is_in_sample else (),
            verdict,
            sections,
            self.renderer,
        )


def draw_overview(checks: DiagnosticsRecord) -> Any:
    """Return one pyplot figure with the most informative plots."""
    import_optional("matplotlib")
    view = View(checks)
    plots = [
        *(
            cell_plots.build_residual_map(view, view.axis_pairs[0], whitened)
            for whitened in (False, True)
        ),
        cell_plots.build_cell_qq(view),
        *(mode_plots.build_energy_plot(view, axis) for axis in view.context.nonsingleton_axes[:3]),
        *(mode_plots.build_covariance_plot(view, mode) for mode in view.context.nonsingleton_modes),
        cell_plots.build_observation_qq(view),
        *(
            mean_plots.build_leverage_plot(view, axis)
            for axis in mean_plots.list_leverage_axes(view)
        ),
        *(build_model_correlation_plot(view, mode) for mode in view.context.nonsingleton_modes),
    ]
    return draw_grid([plot for plot in plots if isinstance(plot, Panel)][:MAX_OVERVIEW_PANELS])
