"""The report's maps of the effect of groups or covariates."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..linalg import Array
from ..naming import format_label
from ..results.effect import (
    REPORT_PERMUTATION_COUNT,
    SIGNIFICANCE_LEVEL,
    EffectRecord,
    get_report_effect,
)
from .cell_plots import MAX_MAP_SIZE
from .document import Section
from .drawing import SEQUENTIAL_COLORMAP, ColorScale, draw_heat_map, draw_profile
from .panel import Panel
from .view import View

MAX_ESTIMATE_MAPS = 5


def build_effect_sections(view: View) -> Iterator[Section]:
    """Yield one section for a group or regression mean that has its data, and otherwise none."""
    fit, title = view.checks.fit, "Effect of the groups or covariates"
    if fit is None or (effect := get_report_effect(fit)) is None:
        return
    if isinstance(effect, str):
        yield Section("effect", title, effect)
        return
    introduction = f"A permutation test of {effect.describe_terms()}, on the data of the fit. "
    if fit.cluster_indices is None:
        introduction += "It takes the observations as independent, as no clusters were declared. "
    if len(effect.terms) > MAX_ESTIMATE_MAPS:
        introduction += f"The first {MAX_ESTIMATE_MAPS} of {len(effect.terms)} terms are shown. "
    yield Section(
        "effect",
        title,
        introduction + "In Python, fit.test_effect() gives the values, and tests single terms.",
        facts=effect.list_facts(),
        plots=[_build_p_value_panel(view, effect), *_build_estimate_panels(view, effect)],
        caption="Where the mean differs, and by how much. The p-values are adjusted for testing "
        f"every cell; the line on their scale marks {SIGNIFICANCE_LEVEL}. Gray cells are constant "
        "or have no estimate.",
        expected_pattern="any pattern may appear. Cells beyond the line have an effect; elsewhere "
        "the estimates may be noise.",
        notes=effect.list_notes(),
    )


def _build_p_value_panel(view: View, effect: EffectRecord) -> Panel:
    limit, name = float(-np.log10(SIGNIFICANCE_LEVEL)), "-log10 adjusted p"
    scale = ColorScale(
        name, 0, np.log10(REPORT_PERMUTATION_COUNT + 1), SEQUENTIAL_COLORMAP, (limit,)
    )
    return _build_panel(view, "Adjusted p-values", -np.log10(effect.adjusted_p_values), scale)


def _build_estimate_panels(view: View, effect: EffectRecord) -> Iterator[Panel]:
    suffix = "" if effect.reference is None else f" minus {format_label(effect.reference)}"
    for term, estimates in zip(effect.terms[:MAX_ESTIMATE_MAPS], effect.estimates, strict=False):
        limit = float(abs(np.nan_to_num(estimates)).max()) or 1.0
        title = f"Estimate: {format_label(term)}{suffix}"
        yield _build_panel(view, title, estimates, ColorScale("effect", -limit, limit))


def _build_panel(view: View, title: str, values: Array, scale: ColorScale) -> Panel:
    """Plot `values`, shaped like one observation, over its last two nonsingleton modes."""
    modes = list(view.context.nonsingleton_modes)[-2:] or [0]
    other_modes = tuple(mode for mode in range(values.ndim) if mode not in modes)
    # Pooling keeps the extreme value, so that a single significant cell stays visible.
    high, low = (function.reduce(values, other_modes) for function in (np.fmax, np.fmin))
    for axis, size in enumerate(high.shape if len(modes) == 2 else ()):
        starts = np.linspace(0, size, min(size, MAX_MAP_SIZE), endpoint=False).round().astype(int)
        high, low = np.fmax.reduceat(high, starts, axis), np.fmin.reduceat(low, starts, axis)
    extremes, axes = np.where(high >= -low, high, low), [view.axes[mode + 1] for mode in modes]
    note = "Each point is the most extreme of several cells." if high.size < values.size else ""
    if len(axes) == 1:
        limit = next(iter(scale.marks), None)
        draw = partial(draw_profile, values=extremes, axis=axes[0], name=scale.name, limit=limit)
    else:
        draw = partial(
            draw_heat_map, values=extremes, rows=axes[0], columns=axes[1], color_scale=scale
        )
    return Panel(title, draw, note)
