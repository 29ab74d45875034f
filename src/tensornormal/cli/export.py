"""Write the tables of --export."""

import csv
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import Fit
from ..inference.intervals import choose_interval_simulation_count
from ..io.atomic import write_atomically
from ..report.interval_section import (
    CONFIDENCE_LEVEL,
    Intervals,
    compute_intervals,
    explain_absent_loading_intervals,
)
from ..results.components import Components
from ..results.parameter_tables import (
    TABLE_NAMES,
    build_coefficient_table,
    build_component_tables,
)
from .outputs import escape_formula
from .streams import print_note


def list_export_paths(directory: Path) -> list[Path]:
    return [directory / f"{name}.csv" for name in TABLE_NAMES]


def export_parameters(
    model: Fit, components: Components | None, params: dict[str, Any]
) -> Intervals | None:
    """Write the parameters of the mean to the export directory, if `params` names one.

    Return the intervals, if the tables needed refits.
    """
    if (directory := params["export_directory"]) is None:
        return None
    tables, intervals = build_coefficient_table(model.record, CONFIDENCE_LEVEL), None
    if components:
        intervals = _compute_intervals(components, params)
        tables |= build_component_tables(components, intervals and intervals.table)
    table_by_path = {directory / f"{name}.csv": table for name, table in tables.items()}
    with ExitStack() as stack:  # no file is replaced until all are written
        for path, table in table_by_path.items():
            write_table(stack.enter_context(write_atomically(path)), table)
    if tables:
        click.echo(f"Wrote {', '.join(path.name for path in table_by_path)} to {directory}.\n")
    else:
        print_note(f"The mean ({model.record.model.mean.name}) has no parameters to export.")
    for path in list_export_paths(directory):
        if path not in table_by_path and path.exists():
            print_note(f"{path} already existed, and does not describe this fit.")
    return intervals


def write_table(path: Path, table: Any) -> None:
    """Write the DataFrame `table` as CSV in which a spreadsheet runs no text as a formula."""
    text_columns = {
        name: column.map(escape_formula)
        for name, column in table.items()
        if column.dtype.kind == "O"
    }
    text = (
        table.assign(**text_columns)
        .rename(columns=escape_formula)
        .to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    )
    # Excel decodes a file as UTF-8 only if it starts with a byte-order mark.
    path.write_text(text, "utf-8" if text.isascii() else "utf-8-sig", newline="")


def _compute_intervals(components: Components, params: dict[str, Any]) -> Intervals | None:
    """Return the intervals of the fit, or None if its kind of mean has none for the components."""
    fit = components.fit
    if reason := explain_absent_loading_intervals(fit):
        print_note(f"The intervals are empty. {reason}")
        return None
    count = params.get("simulations") or choose_interval_simulation_count(
        fit.model, np.isnan(fit.numpy_data.values)
    )
    intervals = compute_intervals(fit, count, params["seed"], components.sample_mode)
    if intervals.table is None:
        print_note("The intervals are empty. " + intervals.absence_reason)
    return intervals
