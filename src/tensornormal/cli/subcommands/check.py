"""`tensornormal check`."""

from typing import Any

import click

from .. import options
from ..checking import check_report_options, run_checks, start_report_workers
from ..components import read_component_options
from ..export import export_parameters
from ..inputs import load_model, read_data
from ..output_paths import prepare_outputs
from ..subsetting import exceeds_load_limit, select_checked_subset


@click.command("check")
@click.argument("model", type=options.PATH)
@options.add_input_options
@options.add_check_options
@options.add_sample_mode_option
@options.add_export_option
def run_check(**params: Any) -> None:
    """Check the new data in FILE against a saved MODEL."""
    start_report_workers(params)
    prepare_outputs(params)
    check_report_options(params)
    model, data = load_model(params["model"], params), read_data(params)
    component_options = read_component_options(model, params)
    intervals = export_parameters(model, component_options.components, params)
    data = select_checked_subset(data, model) if exceeds_load_limit(data) else data
    run_checks(model, data, None, component_options, intervals, params)
