"""Check a fit, and write the outputs that the check options name."""

import sys
from typing import Any

import click

from .. import Fit, RankSelection, diagnose
from ..diagnostics.verdict import LEVEL, is_blocked_by_failures
from ..errors import InputError
from ..io.atomic import write_atomically
from ..linalg.workers import start_workers
from ..messages import get_command_text
from ..report.images import preload_image_libraries
from ..report.interval_section import Intervals
from ..report.page import ComponentOptions, Report, require_libraries
from ..results.effect import get_report_effect
from .outputs import write_json

EXIT_REJECTED = 3


def start_report_workers(params: dict[str, Any]) -> None:
    """Call this first, so that the workers are ready in time to help choose a rank."""
    if params["output"]:
        click.get_current_context().with_resource(start_workers(-1))  # --jobs limits this


def check_report_options(params: dict[str, Any]) -> None:
    if params["output"]:
        require_libraries()
    elif params["color_by"]:
        raise click.UsageError("--color-by applies to the report. Name its file with -o.")


def run_checks(
    model: Fit,
    new_data: Any,
    ranks: RankSelection | None,
    component_options: ComponentOptions,
    intervals: Intervals | None,
    params: dict[str, Any],
) -> None:
    """`intervals` are those of the exported tables, if any, which the report then shows."""
    preload_image_libraries()
    effect = get_report_effect(model.record) if new_data is None else None
    if effect:
        click.echo(f"{effect if isinstance(effect, str) else effect.build_summary()}\n")
    checks = diagnose(model, new_data, params["simulations"], params["seed"])
    # The workers draw while the remedies of the findings are cross-validated.
    rank_record = None if ranks is None else ranks.record
    report = Report(checks.record, rank_record) if params["output"] else None
    checks.findings = [*map(get_command_text, checks.findings)]
    checks.notes = [*map(get_command_text, checks.notes)]
    click.echo(checks)
    if params["json_path"]:
        scores = None if new_data is None else model.score(new_data)
        write_json(params["json_path"], model, checks, ranks, scores, effect)
    if report:
        command = click.get_current_context().meta["command"]
        page = report.render_html(command, component_options, intervals, get_command_text)
        with write_atomically(params["output"]) as temporary_path:
            temporary_path.write_bytes(page)
        click.echo(f"\nWrote the report to {params['output']}.")
    if params["strict"] and checks.p_value <= LEVEL:
        sys.exit(EXIT_REJECTED)
    if params["strict"] and is_blocked_by_failures(
        checks.record.success_count, checks.record.failure_count
    ):
        raise InputError(f"{checks.record.verdict.headline}.")
