"""`tensornormal fit`."""

from typing import Any

import click

from .. import options
from ..components import read_component_options
from ..export import export_parameters
from ..fitting import check_model_options, fit_model
from ..inputs import read_data
from ..output_paths import prepare_outputs
from ..subsetting import exceeds_load_limit


@click.command("fit")
@options.add_input_options
@options.add_model_options
@click.option("-o", "--output", type=options.PATH, metavar="MODEL.tnfit", help="Save the fit here.")
@click.option("--no-data", is_flag=True, help="Leave the data's values out of the saved fit.")
@options.add_sample_mode_option
@options.add_export_option
def run_fit(**params: Any) -> None:
    """Fit a model to FILE, and save or export it. The saved fit holds the data, unless --no-data
    or the data is too large to load.
    """
    if not (params["output"] or params["export_directory"]):
        raise click.UsageError("Missing option '-o' / '--output', or '--export'.")
    check_model_options(params)
    prepare_outputs(params)
    model, _ = fit_model(data := read_data(params), params)
    if output := params["output"]:
        include_data = not params["no_data"] and not exceeds_load_limit(data)
        model.save(output, include_data)
        preposition = "with" if include_data else "without"
        click.echo(f"Saved the fit to {output}, {preposition} a copy of the data.")
    export_parameters(model, read_component_options(model, params).components, params)
