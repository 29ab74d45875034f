"""The confidence intervals of the report and the export, and the report's table of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import IllPosedError
from ..inference.simulation import Simulation, estimate_refit_cost
from ..missing.pattern import MissingPattern
from ..naming import format_label
from ..results.envelopes import ENVELOPE_SEED
from ..results.fit import FitRecord
from ..results.intervals import build_interval_table
from ..results.summary import Table
from .document import Section
from .progress import show_progress
from .text_sections import format_number

CONFIDENCE_LEVEL = 0.95
MAX_ROWS_PER_PARAMETER = 4
# To keep the report quick, about this many cells are simulated, within these counts of data sets.
INTERVAL_CELL_BUDGET = 2e7
MIN_SIMULATION_COUNT, MAX_SIMULATION_COUNT = 19, 99
# A refit with missing cells costs this multiple, and then this many cells as it is not batched.
INCOMPLETE_COST_RATIO, UNBATCHED_COST = 10, 2e5
FULL_TABLE_HINT = "In Python, fit.confidence_intervals() gives them all."


@dataclass(frozen=True)
class Intervals:
    """The table of `Fit.confidence_intervals` at `CONFIDENCE_LEVEL`, or why there is none."""

    table: Any = None
    refit_count: int = 0
    absence_reason: str = ""


def compute_intervals(fit: FitRecord, count: int, seed: int, sample_mode: Any) -> Intervals:
    """Return the intervals from `count` refits. `sample_mode` is the user's mode of samples."""
    if not (fit.has_data and fit.observation_count == 1) or explain_absent_loading_intervals(fit):
        sample_mode = None  # no loadings are bootstrapped over it
    try:
        with show_progress("Simulating") as on_progress:
            simulation = Simulation(count, np.random.default_rng(seed), -1, on_progress)
            table = build_interval_table(fit, CONFIDENCE_LEVEL, simulation, sample_mode)
    except IllPosedError as error:
        return Intervals(absence_reason=error.args[0])
    return Intervals(table, count)


def compute_report_intervals(fit: FitRecord | None, sample_mode: Any) -> Intervals:
    """Return the intervals from as many refits as `INTERVAL_CELL_BUDGET` allows."""
    if fit is None:
        return Intervals(absence_reason="All parameters were given.")
    missing_mask = np.isnan(fit.numpy_data.values)
    if missing_mask.any() and not MissingPattern(missing_mask, is_repeated=True).is_exact(
        fit.model.covariance
    ):
        return Intervals(
            absence_reason=f"With so many missing cells they are slow to compute. {FULL_TABLE_HINT}"
        )
    cost: float = estimate_refit_cost(fit.model, len(missing_mask))
    if missing_mask.any():
        cost = INCOMPLETE_COST_RATIO * cost + UNBATCHED_COST
    count = int(np.clip(INTERVAL_CELL_BUDGET / cost, MIN_SIMULATION_COUNT, MAX_SIMULATION_COUNT))
    return compute_intervals(fit, count, ENVELOPE_SEED, sample_mode)


def explain_absent_loading_intervals(fit: FitRecord) -> str:
    """Return why no number of refits gives intervals for the loadings; empty if they do."""
    if any(fit.model.mean.list_parameters()):
        return ""
    return "They need a CP mean of three or more modes that tensornormal has fitted."


def build_interval_section(intervals: Intervals) -> Section:
    title = "Confidence intervals"
    if intervals.table is None:
        return Section("intervals", title, intervals.absence_reason)
    table = intervals.table.dropna(subset="upper")
    table = table[table.parameter != "covariance"]
    sorted_table = table.iloc[np.argsort(-abs(table.estimate.to_numpy(float)), kind="stable")]
    top_rows = sorted_table.groupby(["parameter", "mode"], dropna=False, sort=False).head(
        MAX_ROWS_PER_PARAMETER
    )
    rows = [
        (
            row.parameter,
            _format_location(row),
            *map(format_number, (row.estimate, row.lower, row.upper)),
        )
        for row in top_rows.sort_index().itertuples()
    ]
    return Section(
        "intervals",
        title,
        introduction=f"{CONFIDENCE_LEVEL:.0%} intervals for the largest parameters of each kind, "
        f"from {intervals.refit_count} refits. They allow for the estimate's bias, so they need "
        f"not contain it. {_describe_assumptions(table)} {FULL_TABLE_HINT}",
        table=Table(rows, ("parameter", "where", "estimate", "lower", "upper")) if rows else None,
    )


def _describe_assumptions(table: Any) -> str:
    names = table.parameter[table.method.isin(["simulation", "information"])].unique()
    if not len(names):
        return "They come from the variation between observations, and do not assume the model."
    return f"These hold only if the model does: {', '.join(names)}."


def _format_location(row: Any) -> str:
    labels = [row.row] if row.parameter == "variance" else [row.row, row.column]
    label_texts = [format_label(label) for label in labels if label is not None]
    if row.parameter in ("weight", "loading"):
        label_texts[-1] = f"component {label_texts[-1]}"
    mode = f"mode {row.mode}" if isinstance(row.mode, int) else str(row.mode)
    return (
        ": ".join(filter(None, ["" if row.mode is None else mode, ", ".join(label_texts)])) or "-"
    )
