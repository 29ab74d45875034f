"""Read the data and the saved fit that a subcommand is given."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from math import inf
from pathlib import Path
from typing import Any

import click

from .. import Fit, load
from ..api.read import open_array
from ..data import chunked
from ..data.frame import make_unique
from ..errors import InputError
from ..results.sample_axis import DEFAULT_SAMPLE_DIM
from . import arguments
from .cluster import use_cluster
from .streams import print_note


def read_data(params: dict[str, Any], as_sample_files: bool = False) -> Any:
    """Read the data that the input options select, and print the notes on it.

    With `as_sample_files`, a single FILE is read as one sample too.
    """
    dims, value = params["dims"] and arguments.split_names(params["dims"]), params["value"]
    values = arguments.split_names(value) if value and "," in value else value
    source = [*params["files"]] if as_sample_files else _get_source(params)
    if params["scheduler"]:
        from ..io.formats import is_store  # deferred: it imports xarray

        stores = filter(is_store, params["files"] if len(params["files"]) == 1 else ())
        click.get_current_context().with_resource(use_cluster(params["scheduler"], stores))
    codes = arguments.parse_missing_codes(params["missing"])
    eager_cells = inf if params["in_memory"] else chunked.CHUNK_CELLS
    data = open_array(source, dims, values, codes, params["spelling"], eager_cells)
    for note in data.attrs["notes"]:
        print_note(note)
    return reduce(arguments.drop_slices, params["drop"], data)


def read_samples(params: dict[str, Any], mode_count: int) -> Any:
    """Read samples that have `mode_count` modes. A single FILE may hold one sample, or several.

    The axis of samples may be in --dims in either case, as a pattern can match a single file.
    """
    from ..io.samples.paths import build_sample_names, is_single_data_set  # imports xarray

    if not is_single_data_set(_get_source(params)):
        return read_data(params)
    try:
        data = read_data(params)
    except InputError as error:
        with suppress(InputError):
            return read_data(params, as_sample_files=True)
        raise error from None
    if data.ndim != mode_count:
        return data
    names = build_sample_names(params["files"])
    return data.expand_dims({make_unique(DEFAULT_SAMPLE_DIM, [*data.dims, *data.coords]): names})


def list_data_files(params: dict[str, Any]) -> list[Path]:
    """Return the files and stores that `read_data` would open."""
    from ..io.samples.paths import is_single_data_set, list_sample_files  # they import xarray

    source = _get_source(params)
    return [source] if is_single_data_set(source) else list_sample_files(source).paths


def load_model(path: Path, params: dict[str, Any]) -> Fit:
    model = load(path)
    if params["missing"] is None:
        return model
    return Fit(
        replace(model.record, missing_codes=arguments.parse_numeric_codes(params["missing"]))
    )


def _get_source(params: dict[str, Any]) -> Any:
    """Return the one FILE, or several in natural order, since a shell puts s10 before s2."""
    from ..io.samples.paths import sort_naturally  # deferred: it imports xarray

    return sort_naturally(params["files"]) if len(params["files"]) > 1 else params["files"][0]
