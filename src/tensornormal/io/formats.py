"""Select the reader for a file, and convert its exceptions to `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import xarray

from ..errors import InputError
from ..messages import Message
from .candidates import load_selected_array
from .request import ReadRequest

DELIMITED_TEXT = "delimited text"
# The module, function and suffixes of each format. Modules are imported on demand, so that only
# the library for the file's format must be installed.
FORMATS = {
    "NetCDF": ("netcdf", "open_file", ".nc .nc4 .cdf .netcdf"),
    "NumPy": ("numpy_files", "open_npy", ".npy"),
    "zipped NumPy": ("numpy_files", "open_npz", ".npz"),
    "Zarr": ("zarr_store", "open_file", ".zarr"),
    "MATLAB": ("matlab", "open_file", ".mat"),
    "R": ("r_data", "open_file", ".rds .rda .rdata"),
    DELIMITED_TEXT: ("tables.delimited", "open_file", ".csv .tsv .tab .txt .csv.gz .tsv.gz"),
    "Parquet": ("tables.parquet", "open_file", ".parquet .pq"),
    "spreadsheet": ("tables.spreadsheet", "open_file", ".xlsx .xlsm .xlsb .xls .ods"),
}
FORMAT_BY_SUFFIX = {
    suffix: format_name
    for format_name, (*_, suffixes) in FORMATS.items()
    for suffix in suffixes.split()
}
SUFFIX_LIST = ", ".join(FORMAT_BY_SUFFIX)
ZARR_METADATA_NAMES = "zarr.json", ".zgroup", ".zarray"
MAX_CAUSE_LENGTH = 300  # characters; a library's error may quote a large part of the file


def read_array(request: ReadRequest) -> xarray.DataArray:
    """Read the array that `request` selects from its file."""
    format_name = _detect_format(request.path)
    module_name, function_name, _ = FORMATS[format_name]
    with _translate_errors(request.path, format_name):
        reader = getattr(import_module(f".{module_name}", __package__), function_name)
        with reader(request) as candidates:
            return load_selected_array(candidates, request)


def find_suffix(path: str | Path) -> str:
    """Return the supported suffix with which `path` ends, in lower case, or "" if it has none."""
    name = str(path).lower()
    return next(filter(name.endswith, FORMAT_BY_SUFFIX), "")


def is_store(path: Path) -> bool:
    """Return whether `path` is a directory that holds one data set, in Zarr or Parquet format."""
    has_store_suffix = FORMAT_BY_SUFFIX.get(find_suffix(path)) in ("Zarr", "Parquet")
    return (has_store_suffix and path.is_dir()) or _has_zarr_metadata(path)


def _detect_format(path: Path) -> str:
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    if _has_zarr_metadata(path):
        return "Zarr"
    if suffix := find_suffix(path):
        return FORMAT_BY_SUFFIX[suffix]
    if path.suffix.lower() == ".tnfit":
        remedy = Message(
            "Open it with tn.load.", command_text="Pass it as MODEL to check or project."
        )
        raise InputError(f"{path} is a saved fit, not a data file. " + remedy)
    raise InputError(
        f"Cannot infer the format of {path} from its suffix. Supported suffixes: {SUFFIX_LIST}."
    )


def _has_zarr_metadata(path: Path) -> bool:
    return path.is_dir() and any((path / name).exists() for name in ZARR_METADATA_NAMES)


@contextmanager
def _translate_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        extra = "matlab" if format_name == "MATLAB" else "all"
        raise InputError(
            f"Reading {path} needs the package {package}. Install it from the root of the "
            f'tensornormal checkout with: pip install ".[{extra}]"'
        ) from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory, or is corrupt.") from None
    except Exception as error:  # the libraries raise many exception types for a corrupt file
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH] or type(error).__name__
        raise InputError(f"Cannot read {path} ({format_name} format): {cause}") from error
