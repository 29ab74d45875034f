"""`tensornormal report`."""

from typing import Any

import click

from .. import options
from ..checking import check_report_options, run_checks, start_report_workers
from ..components import read_component_options
from ..export import export_parameters
from ..fitting import check_model_options, fit_model
from ..inputs import read_data
from ..output_paths import prepare_outputs
from ..subsetting import exceeds_load_limit, select_checked_subset


@click.command("report")
@options.add_input_options
@options.add_model_options
@options.add_check_options
@options.add_sample_mode_option
@options.add_export_option
def run_report(**params: Any) -> None:
    """Fit a model to FILE, check it, and say where it fails."""
    check_model_options(params)
    start_report_workers(params)
    prepare_outputs(params)
    check_report_options(params)
    model, ranks = fit_model(data := read_data(params), params)
    component_options = read_component_options(model, params)
    intervals = export_parameters(model, component_options.components, params)
    if exceeds_load_limit(data):
        model, ranks = fit_model(subset := select_checked_subset(data, model), params)
        model.notes.append(f"Fitted to only the first {subset.size / data.size:.1%} of the file.")
        component_options, intervals = read_component_options(model, params), None
    run_checks(model, None, ranks, component_options, intervals, params)
