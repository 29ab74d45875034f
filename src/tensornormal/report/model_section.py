"""The report's section on the models that predict better than a rejected fit."""

from collections.abc import Callable, Iterator

from ..diagnostics.verdict import LEVEL
from ..errors import IllPosedError, InputError
from ..results.remedies import REMEDIES, SELECT_MODEL_OPTION, TOO_LARGE_NOTE
from ..results.summary import Table
from ..selection.models import BASELINE
from .document import Section
from .progress import show_progress
from .view import View

ANCHOR, TITLE = "better", "What fits better"
INTRODUCTION = "Changes to this fit, the baseline, were compared on held-out data. "
EFFECT_NOTE = (
    "An effect is a check's statistic over its expected value, so near 1 or below, no misfit "
    "remains. On held-out data it includes the error of the estimates."
)
SELECT_MODEL_NOTE = (
    SELECT_MODEL_OPTION + " also tries other structures, scores more folds of large data or of one "
    "tensor, and fits the best model."
)
FAILURE_INTRODUCTION = "This fit cannot be cross-validated with a part of its data held out. "


def build_better_model_sections(
    view: View, convert_text: Callable[[str], str]
) -> Iterator[Section]:
    """Yield one section if the checks find a fault that some option models, and otherwise none."""
    checks, remedies = view.checks, view.checks.remedies
    names = [name for name, row in checks.rows.items() if name in REMEDIES and row.p_value <= LEVEL]
    if not (remedies and names and checks.p_value <= LEVEL):
        return
    if remedies.is_too_large:
        yield Section(ANCHOR, TITLE, convert_text(TOO_LARGE_NOTE))
        return
    try:
        with show_progress("Cross-validating") as on_progress:
            selection = remedies.select_model(on_progress)
    except (IllPosedError, InputError) as error:
        yield Section(ANCHOR, TITLE, convert_text(FAILURE_INTRODUCTION + error.args[0]))
        return
    effect_table, notes = None, selection.list_notes()
    if selection.best != BASELINE:
        subject = "effect" if selection.holds_out_cells else "held-out effect"
        effects = remedies.measure_misfits(selection.best, names)
        effect_table = Table(
            [(name, f"{before:.3g}", f"{after:.3g}") for name, (before, after) in effects.items()],
            ("check", f"{subject}, baseline", f"{subject}, selected model"),
        )
        notes.append(EFFECT_NOTE)
    yield Section(
        ANCHOR,
        TITLE,
        convert_text(INTRODUCTION + selection.reason),
        table=selection.build_text_table(convert_text),
        second_table=effect_table,
        notes=[*map(convert_text, [*notes, SELECT_MODEL_NOTE])],
    )
