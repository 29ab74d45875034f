"""`tensornormal impute`."""

from pathlib import Path
from typing import Any

import click

from ...errors import InputError
from .. import options
from ..fitting import check_model_options, fit_model
from ..inputs import load_model, read_data
from ..output_paths import prepare_outputs
from ..outputs import IMPUTED_SUFFIXES, write_imputed

SAVED_MODEL_OPTIONS = (
    "sample_dim",
    "mean",
    "ranks",
    "nonnegative",
    "covariance",
    "family",
    "nonseparable",
    "select_model",
)


@click.command("impute")
@options.add_input_options
@options.add_model_options
@click.option("--model", type=options.PATH, help="Use this saved fit, rather than fitting FILE.")
@click.option(
    "-o", "--output", type=options.PATH, required=True, help="A .nc, .csv, .tsv or .npz file."
)
def run_impute(**params: Any) -> None:
    """Fill the missing cells in FILE, and write the completed data with its uncertainty."""
    output: Path = params["output"]
    check_model_options(params)
    prepare_outputs(params)
    check_conditional_options(params)
    data = read_data(params)
    if params["model"]:
        conditional = load_model(params["model"], params).impute(data)
    else:
        conditional = fit_model(data, params)[0].impute()
    write_imputed(output, conditional)
    click.echo(f"Wrote each cell's value or conditional mean, and its s.d., to {output}.")


def check_conditional_options(params: dict[str, Any]) -> None:
    """Raise if the output has no known format, or an option contradicts a saved model."""
    if params["output"].suffix.lower() not in IMPUTED_SUFFIXES:
        raise InputError(f"The output must end in one of {', '.join(IMPUTED_SUFFIXES)}.")
    if params["model"] and any(params[name] for name in SAVED_MODEL_OPTIONS):
        raise click.UsageError("A saved --model already sets --sample-dim, the mean and the noise.")
