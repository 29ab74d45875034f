"""The file format of a saved fit: a ZIP of one JSON record and plain `.npy` arrays.

Each `Record` declares its kind and keys. To change one, raise `VERSION` and add a migration.
"""

import json
import zipfile
from collections.abc import Callable
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..components import RECORD_TYPES, Record
from ..errors import InputError
from ..messages import Message
from .atomic import write_atomically
from .migrations import MIGRATIONS

FORMAT, VERSION, RECORD_FILENAME = "tensornormal fit", 2, "fit.json"
CFTIME_UNITS = "microseconds since 1970-01-01"
# `write_fit` does not compress, so a file that expands by more than this may be a ZIP bomb.
MAX_COMPRESSION_RATIO = 100


def write_fit(path: str | PathLike[str], contents: dict[str, Any]) -> None:
    """Write `contents` to `path` atomically."""
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        record = {key: _encode_value(value, archive) for key, value in contents.items()}
        text = json.dumps(
            {"format": FORMAT, "version": VERSION} | record, allow_nan=False, indent=1
        )
        archive.writestr(RECORD_FILENAME, text)


def read_fit(path: str | PathLike[str], build: Callable[[dict[str, Any]], Any]) -> Any:
    """Return `build(contents)`. Report an error in decoding or in `build` as a damaged file."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if (
                sum(entry.file_size for entry in archive.infolist())
                > MAX_COMPRESSION_RATIO * Path(path).stat().st_size
            ):
                raise ValueError(f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size")
            record = json.loads(archive.read(RECORD_FILENAME))
            if record["format"] != FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            if record["version"] > VERSION:
                raise InputError(
                    f"{path} has format version {record['version']}, and this tensornormal reads "
                    f"up to {VERSION}. Upgrade to a newer version."
                )
            for migrate in MIGRATIONS[record["version"] - 1 :]:
                record = migrate(record)
            return build({key: _decode_value(value, archive) for key, value in record.items()})
    except InputError:
        raise
    except Exception as error:  # corrupt bytes can cause any exception in any step
        from .formats import find_suffix  # deferred: it imports xarray

        if suffix := find_suffix(Path(path)):
            raise InputError(
                f"{path} is not a saved fit, and its suffix {suffix} is that of a data file. "
                + Message("Read it with tn.read.", command_text="MODEL comes before FILE.")
            ) from error
        raise InputError(f"{path} is damaged, or is not a saved fit: {error}.") from error


def _encode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    """Return JSON values unchanged, and others as objects with a `kind`. Arrays go to `archive`."""

    def encode_items(values: Any) -> list[Any]:
        return [_encode_value(item, archive) for item in values]

    match value:
        case Record():
            kind = getattr(value, "record_kind", None)
            # A subclass that inherits a kind would be loaded as its parent.
            if kind not in RECORD_TYPES or "record_kind" not in vars(type(value)):
                raise InputError(
                    f"Cannot save a {type(value).__name__}, as the class is not registered."
                )
            fields = value.to_record().items()
            return {"kind": kind} | {key: _encode_value(field, archive) for key, field in fields}
        case np.ndarray() if value.dtype.kind in "OT":
            return {"kind": "labels", "shape": value.shape, "items": encode_items(value.flat)}
        case np.ndarray() | np.datetime64() | np.timedelta64():
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)
            return {"kind": "array" if isinstance(value, np.ndarray) else "scalar", "file": name}
        case np.generic():
            return _encode_value(value.item(), archive)
        case float() if not np.isfinite(value):
            return {"kind": "float", "text": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list() | range():
            return encode_items(value)
        case tuple():
            return {"kind": "tuple", "items": encode_items(value)}
        case dict():
            return {"kind": "dict", "items": [encode_items(pair) for pair in value.items()]}
        case date():
            return {
                "kind": "datetime" if isinstance(value, datetime) else "date",
                "text": value.isoformat(),
            }
    if type(value).__module__.startswith("cftime"):
        from cftime import date2num

        return {
            "kind": "cftime",
            "calendar": value.calendar,
            "microseconds": int(date2num(value, CFTIME_UNITS)),
        }
    raise InputError(f"Cannot save the label {value!r}. Turn such labels into text, and fit again.")


def _decode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    """Invert `_encode_value`."""
    if isinstance(value, list):
        return [_decode_value(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    kind, items = value["kind"], _decode_value(value.get("items"), archive)
    match kind:
        case "array" | "scalar":
            with archive.open(value["file"]) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
                file.read()  # zipfile verifies the checksum at the end of the entry
            return array if kind == "array" else array[()]
        case "labels":
            return np.fromiter(items, object, len(items)).reshape(value["shape"])
        case "float":
            return float(value["text"])
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(items)
        case "date" | "datetime":
            return (date if kind == "date" else datetime).fromisoformat(value["text"])
        case "cftime":
            from cftime import num2date

            return num2date(value["microseconds"], CFTIME_UNITS, value["calendar"])
    if kind not in RECORD_TYPES:
        raise ValueError(f"it holds a {kind!r}, and no imported class is registered for that kind")
    return RECORD_TYPES[kind].from_record(
        {key: _decode_value(field, archive) for key, field in value.items()}
    )
