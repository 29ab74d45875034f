"""Read the coordinates that the options of `predict` request."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import click

from ..data.coordinates import convert_to_numbers
from ..data.frame import Frame
from ..errors import InputError
from ..naming import format_list
from .arguments import parse_axis, split_names
from .streams import print_note

# Bounds the memory that a mistyped count takes.
MAX_STEP_COUNT = 1_000_000
# pandas infers a frequency from this many dates or more.
MIN_FREQUENCY_DATE_COUNT = 3


def read_targets(params: dict[str, Any], frame: Frame) -> dict[Hashable, Any]:
    """Return the `coords` of `Fit.predict`, for data with the axes `frame`."""
    entries: list[tuple[Hashable, Any]] = []
    for option in params["at"]:
        name, labels = _split_option("--at", option, frame)
        entries.append((name, split_names(labels)))
    for option in params["ahead"]:
        name, count = _split_option("--ahead", option, frame)
        if not (count.isdecimal() and 0 < int(count) <= MAX_STEP_COUNT):
            raise click.UsageError(f"--ahead {option}: N must be from 1 to {MAX_STEP_COUNT:,}.")
        entries.append((name, _list_next_labels(frame, frame.find_axis(name), int(count))))
    for path in params["at_files"]:
        entries += _read_columns(path, frame)
    if len(coords := dict(entries)) < len(entries):
        raise click.UsageError("--at, --ahead and --at-file may give each coordinate only once.")
    return coords


def _split_option(flag: str, option: str, frame: Frame) -> tuple[Hashable, str]:
    name, separator, value = option.partition("=")
    if not (separator and value.strip()):
        raise click.UsageError(f"{flag} {option}: give a name, then =, then a value.")
    key = parse_axis(name, frame)
    is_index = isinstance(key, int) and frame.dims
    return frame.dims[frame.find_axis(key)] if is_index else key, value.strip()


def _list_next_labels(frame: Frame, axis: int, count: int) -> Any:
    """Continue the labels at their frequency, or else at their least spacing."""
    import pandas

    if (labels := frame.get_labels(axis)) is None:
        return range(frame.shape[axis], frame.shape[axis] + count)
    labels = labels.unique()
    if len(labels) < 2 or labels.dtype == object or convert_to_numbers(labels) is None:
        raise InputError(
            f"--ahead needs numbers or dates along {frame.names.format_mode(axis)}. List the new "
            "labels with --at."
        )
    labels = labels.sort_values()
    if labels.dtype.kind == "M" and len(labels) >= MIN_FREQUENCY_DATE_COUNT:
        recent = labels[-MIN_FREQUENCY_DATE_COUNT:]
        with pandas.option_context("future.infer_freq_returns_offset", True):
            frequency = pandas.infer_freq(labels) or pandas.infer_freq(recent)
        if frequency:
            return pandas.date_range(labels[-1], periods=count + 1, freq=frequency)[1:]
    return labels[-1] + (labels[1:] - labels[:-1]).min() * pandas.RangeIndex(1, count + 1)


def _read_columns(path: Path, frame: Frame) -> list[tuple[Hashable, Any]]:
    """Return the columns of a table that are dimensions or coordinates of `frame`, as text."""
    import pandas

    try:
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
        table = pandas.read_csv(
            path, sep=separator, dtype=str, keep_default_na=False, na_values="", index_col=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read --at-file {path}: {error}") from None
    names = {
        str(name): name for name in (*frame.dims, *(frame.coords.coords if frame.dims else ()))
    }
    columns = [(names[name], column.str.strip()) for name, column in table.items() if name in names]
    if not columns:
        raise InputError(
            f"--at-file {path} has the columns {format_list(map(repr, table))}, but needs some of "
            f"{format_list(map(repr, names))}."
        )
    if unused := [name for name in table if name not in names]:
        print_note(f"The columns {format_list(map(repr, unused))} of {path} are not used.")
    return columns
