"""Read a data file, or one file for each sample."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..data.chunked import is_large_file
from ..data.frame import Tensor
from ..data.missing_codes import parse_missing_codes, screen_values
from ..data.stack import stack_data
from ..errors import InputError
from ..io.request import ReadRequest, Spelling
from ..messages import Message
from ..report.progress import show_progress


def read(
    path: str | PathLike[str] | Iterable[str | PathLike[str]],
    dims: Sequence[str] | None = None,
    value: str | Sequence[str] | None = None,
    missing: Any = None,
    *,
    spelling: str | Sequence[str] | None = None,
) -> Tensor:
    """Read an array or a table as an `xarray.DataArray`.

    The formats are NetCDF, Zarr, `.npy`, `.npz`, MATLAB, R, CSV, TSV, Parquet and Excel. Every
    choice that was made automatically is a sentence in the result's `attrs["notes"]`.

    Args:
        path: The file. Or a directory, a pattern such as `"eem/*.csv"` or a list, with one file
            for each sample: they are aligned by label, and stacked along a new first axis.
        dims: For a table, the key columns, each of which makes an axis; `"year+month+day"` joins
            several into one. For an array, names for its axes, or its own in another order.
            For a matrix with an empty corner cell, names for its rows and its columns. For several
            files, the name of the new axis comes first.
        value: The variable or sheet to read, if the file holds several. For a table, the column
            or columns of measurements; several make one more axis, `variable`.
        missing: The code or codes that mark missing cells, which become NaN. In a table they may
            be text.
        spelling: For a table that is rejected as ambiguous: `"day-first"`, `"month-first"`,
            `"decimal-point"`, `"decimal-comma"` or a text encoding, or a list of these.
    """
    return open_array(path, dims, value, missing, spelling, eager_cells=inf)


def open_array(
    path: Any, dims: Any, value: Any, missing: Any, spelling: Any, eager_cells: float
) -> Tensor:
    """Like `read`, but an array above `eager_cells` cells stays on disk, with its codes."""
    from ..io.formats import read_array  # deferred: these import xarray
    from ..io.samples.paths import is_single_data_set, list_sample_files
    from ..io.samples.reading import read_samples

    names = _parse_names(dims, "dims")
    if len(set(names)) < len(names):
        raise InputError(_format_keyword("dims") + f" gives a name twice: {names}.")
    codes, text_codes = _split_missing_codes(missing)
    spelling_options = Spelling.from_settings(_parse_names(spelling, "spelling"))
    request = ReadRequest(
        Path(), names, _parse_names(value, "value"), text_codes, spelling_options, eager_cells
    )
    if is_single_data_set(path):
        array, subject = read_array(replace(request, path=Path(path))), f"The file {path}"
    else:
        with show_progress("Reading files") as on_progress:
            array, subject = read_samples(list_sample_files(path), request, on_progress), "The data"
    if is_large_file(array):
        return array.assign_attrs(notes=request.notes)
    stack, _ = screen_values(stack_data(array, None), codes, subject)
    return array.copy(deep=False, data=stack.values[0]).assign_attrs(notes=request.notes)


def _format_keyword(name: str) -> Message:
    return Message(f"{name}=", command_text=f"--{name}")


def _parse_names(argument: Any, option: str) -> list[str]:
    """Return one name or several as strings. Numbers are valid, as column headers can be."""
    if argument is None:
        return []
    entries = (
        [argument]
        if isinstance(argument, str) or not isinstance(argument, Iterable)
        else list(argument)
    )
    if not all(isinstance(entry, str | int | float | np.number) for entry in entries):
        raise InputError(
            _format_keyword(option) + f" takes a name or a list of names, not {argument!r}."
        )
    return [str(entry).strip() for entry in entries]


def _split_missing_codes(missing: Any) -> tuple[list[float], list[str]]:
    """Return the numeric codes and the text codes."""
    codes, entries = [], []
    for code in () if missing is None else np.ravel(np.array(missing, object)):
        try:
            codes.append(float(code) if isinstance(code, str) else code)
        except ValueError:
            entries.append(code.strip())
    return parse_missing_codes(codes) or [], entries
