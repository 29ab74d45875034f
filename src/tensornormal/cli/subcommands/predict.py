"""`tensornormal predict`."""

from typing import Any

import click

from ...data.frame import Frame
from ...data.new_slices import SliceRequest
from ...data.stack import stack_data
from .. import options
from ..arguments import parse_axis
from ..fitting import check_model_options, fit_model
from ..inputs import load_model, read_data
from ..output_paths import prepare_outputs
from ..outputs import write_imputed
from ..targets import read_targets
from .impute import check_conditional_options


@click.command("predict")
@options.build_input_options(is_file_required=False)
@options.add_model_options
@click.option(
    "--model",
    type=options.PATH,
    help="Use this saved fit. FILE is then optional, and holds later slices or other observations.",
)
@click.option(
    "--at",
    multiple=True,
    metavar="NAME=A,B",
    help="The labels to predict, or another coordinate of them. May be repeated.",
)
@click.option(
    "--ahead", multiple=True, metavar="DIM=N", help="Predict the N steps after the last label."
)
@click.option(
    "--at-file",
    "at_files",
    multiple=True,
    type=options.PATH,
    metavar="TABLE.csv",
    help="A row for each slice to predict, with its label and coordinates.",
)
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    show_default=True,
    help="The coverage of the intervals.",
)
@click.option(
    "-o", "--output", type=options.PATH, required=True, help="A .nc, .csv, .tsv or .npz file."
)
def run_predict(**params: Any) -> None:
    """Predict at new dates or sites, from a fit to FILE or a saved --model.

    The default mean has an effect for each slice of the modes that get no new labels.
    """
    if not (params["files"] or params["model"]):
        raise click.UsageError("Give the data in FILE, or a saved --model.")
    if not (params["at"] or params["ahead"] or params["at_files"]):
        raise click.UsageError("Say what to predict with --at, --ahead or --at-file.")
    check_model_options(params | {"mean": params["mean"] or "constant"})
    prepare_outputs(params)
    check_conditional_options(params)
    data: Any = read_data(params) if params["files"] else None
    if params["model"]:
        model = load_model(params["model"], params)
        frame = model.record.data.frame if data is None else Frame.from_array(data, data.variable)
        coords = read_targets(params, frame)
        conditional = model.predict(coords, data)
    else:
        coords = read_targets(params, Frame.from_array(data, data.variable))
        mean = params["mean"] or _choose_mean(data, coords, params)
        conditional = fit_model(data, params | {"mean": mean})[0].predict(coords)
    write_imputed(params["output"], conditional, params["level"])
    click.echo(
        f"Wrote each cell's prediction, its s.d. and its {100 * params['level']:g}% interval to "
        f"{params['output']}."
    )


def _choose_mean(data: Any, coords: Any, params: dict[str, Any]) -> str:
    """Return the richest additive mean that extends to `coords`."""
    sample_dim = params["sample_dim"] and parse_axis(params["sample_dim"], data)
    modes = stack_data(data, sample_dim).modes
    extended_modes = SliceRequest.from_coords(modes, coords).extended_modes
    others = [str(mode) for mode in range(len(modes.shape)) if mode not in extended_modes]
    return f"additive:{','.join(others)}" if others else "constant"
