"""The options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from .arguments import ALL_MODES, parse_ranks
from .threads import limit_threads

PATH = click.Path(path_type=Path)


def _combine_options(*options: Any) -> Callable[[Any], Any]:
    return lambda command: reduce(
        lambda decorated, option: option(decorated), options[::-1], command
    )


def _refuse_file_as_modes(context: click.Context, _: click.Parameter, modes: str | None) -> Any:
    """An option whose value is optional takes the next argument, even if that is FILE."""
    if modes and Path(modes).exists() and (Path(modes).suffix or "/" in modes):
        raise click.BadParameter(f"{modes!r} is a path, not a list of modes. Put FILE first.")
    return modes


_add_reading_options = _combine_options(
    click.option(
        "--dims",
        metavar="A,B,C",
        help="A table's key columns, or names for the axes. With one file for each sample (several "
        "files, a directory or a pattern), the name of the axis of samples comes first.",
    ),
    click.option("--value", metavar="NAME", help="The column or variable, if there are several."),
    click.option("--missing", metavar="CODES", help="Missing-cell codes, such as -999, or none."),
    click.option(
        "--drop",
        multiple=True,
        metavar="DIM=A,B",
        help="Leave these slices out, by label, or by index as #3 where labels repeat. "
        "May be repeated.",
    ),
    click.option(
        "--spelling",
        metavar="HOW",
        help="For an ambiguous table: day-first, month-first, decimal-point, decimal-comma, or "
        "an encoding.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=0,
        show_default=True,
        help="For random starts and simulations.",
    ),
    click.option(
        "--jobs",
        type=int,
        default=-1,
        metavar="N",
        callback=limit_threads,
        expose_value=False,
        help="The most threads for fits and simulations. By default -1, one for each core.",
    ),
    click.option("--in-memory", is_flag=True, help="Load a large FILE whole, not in chunks."),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="A Dask scheduler, for the chunks and the simulations.",
    ),
)


def build_input_options(is_file_required: bool) -> Callable[[Any], Any]:
    metavar = "FILE..." if is_file_required else "[FILE]..."
    files = click.argument("files", metavar=metavar, type=PATH, nargs=-1, required=is_file_required)
    return _combine_options(files, _add_reading_options)


add_input_options = build_input_options(is_file_required=True)

add_model_options = _combine_options(
    click.option("--sample-dim", metavar="D", help="Name or index of the axis of observations."),
    click.option(
        "--mean",
        metavar="MODEL",
        help="free, zero, constant, additive, additive:MODES, groups:COORD, regression:COORDS, "
        "cp:R, cp:auto, tucker:R1,R2,R3 or tucker:auto. By default free with --sample-dim, and "
        "cp:auto without.",
    ),
    click.option(
        "--ranks",
        type=parse_ranks,
        metavar="RANKS",
        help="The ranks that cp:auto and tucker:auto try, such as 1-10 or 2,4,6. By default 1-6.",
    ),
    click.option(
        "--nonnegative",
        is_flag=False,
        flag_value=ALL_MODES,
        metavar="[MODES]",
        callback=_refuse_file_as_modes,
        help="Constrain the CP loadings of all modes, or of those listed, to be non-negative.",
    ),
    click.option(
        "--covariance",
        multiple=True,
        metavar="[MODE=]KIND",
        help="auto, full, shrunk, diagonal, exchangeable, identity, ar1, ar2, ..., or matern with "
        "any coordinates, nu and metric, as in matern:lat:lon:haversine. May be repeated.",
    ),
    click.option(
        "--nonseparable",
        multiple=True,
        metavar="KINDS",
        help="Extend the covariance by nugget, two_terms, cell_variance or core. May be repeated.",
    ),
    click.option(
        "--select-model",
        is_flag=True,
        help="Choose the family, the structures and the extensions by cross-validation. "
        "--nonseparable then limits the extensions that are tried.",
    ),
    click.option("--clusters", metavar="COORD", help="Labels of dependent observations."),
    click.option("--family", help="normal (the default), or t to weight each observation."),
    click.option("--df", type=float, help="The t family's degrees of freedom, if they are known."),
    click.option(
        "--max-iter", default=1000, show_default=True, help="The maximum number of sweeps."
    ),
)

add_sample_mode_option = click.option(
    "--sample-mode",
    metavar="MODE",
    help="The mode of a CP or Tucker mean that holds the samples. By default it is chosen by "
    "name, or is the first.",
)

add_export_option = click.option(
    "--export",
    "export_directory",
    type=PATH,
    metavar="DIRECTORY",
    help="Write scores, loadings and coefficients here as CSV, with their intervals.",
)

add_json_option = click.option(
    "--json", "json_path", type=PATH, metavar="FILE", help="Write the results here."
)

add_check_options = _combine_options(
    click.option("-o", "--output", type=PATH, metavar="PAGE.html", help="Write the report here."),
    click.option("--color-by", metavar="COORD", help="Color the report's scores by a coordinate."),
    add_json_option,
    click.option(
        "--simulations",
        type=click.IntRange(19),
        help="By default 999, or fewer for very large data.",
    ),
    click.option(
        "--strict",
        is_flag=True,
        help="Exit with 3 if the checks reject the model, and with 1 if too many refits fail.",
    ),
)
