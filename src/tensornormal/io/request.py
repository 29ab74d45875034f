"""The options of one read, the notes on automatic choices, and name matching."""

import codecs
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ..errors import InputError
from ..messages import Message
from ..naming import format_list

MAX_LISTED_CHOICES = 30  # enough to show every column of most tables

DIMS_OPTION, VALUE_OPTION, MISSING_OPTION, SPELLING_OPTION = (
    Message(f"{name}=", command_text=f"--{name}")
    for name in ("dims", "value", "missing", "spelling")
)


@dataclass(frozen=True)
class Spelling:
    """The `spelling` option: text conventions of a table. None means infer from the cells."""

    decimal: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"

    @classmethod
    def from_settings(cls, settings: Iterable[str]) -> Self:
        decimal, day_first, encoding = None, None, "utf-8"
        for setting in (item.strip().lower() for entry in settings for item in entry.split(",")):
            if setting in ("decimal-point", "decimal-comma"):
                decimal = "." if setting == "decimal-point" else ","
            elif setting in ("day-first", "month-first"):
                day_first = setting == "day-first"
            else:
                try:
                    encoding = codecs.lookup(setting).name
                except LookupError:
                    raise InputError(
                        Message(
                            SPELLING_OPTION,
                            " takes day-first, month-first, decimal-point, decimal-comma or an "
                            f"encoding such as cp1252, not {setting!r}.",
                        )
                    ) from None
        return cls(decimal, day_first, encoding)


@dataclass
class ReadRequest:
    """The arguments of one read. `dims` and `values` are empty if the user omitted them.

    `missing_strings` are the missing-value codes that are text. An array of more than
    `max_eager_cells` cells is loaded lazily if its format allows. Readers append to `notes`, and
    to `positional_dims` each name in `dims` that the file does not contain.
    """

    path: Path
    dims: list[str]
    values: list[str]
    missing_strings: list[str]
    spelling: Spelling
    max_eager_cells: float
    notes: list[str] = field(default_factory=list)
    positional_dims: list[str] = field(default_factory=list)


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC form, without NUL characters or redundant whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def fold_case(text: str) -> str:
    """Return `text` normalized for case-insensitive comparison."""
    return normalize_text(text).casefold()


def find_name_indices(query: str, names: Sequence[str]) -> list[int]:
    """Return the indices of `query` in `names`, ignoring case only if no match is exact."""
    exact_indices = [index for index, name in enumerate(names) if name == query]
    return exact_indices or [
        index for index, name in enumerate(names) if fold_case(name) == fold_case(query)
    ]


def format_choices(names: Iterable[str]) -> str:
    """Join up to `MAX_LISTED_CHOICES` names for a message, and count the rest."""
    return format_list(names, None, MAX_LISTED_CHOICES)
