"""Parse the entries of --covariance, some of which have arguments."""

import re
from typing import Any

from .. import AR, Matern
from ..covariance.factors.kernel import EUCLIDEAN, HAVERSINE
from ..errors import InputError

# A comma between parentheses separates arguments, and not entries.
ENTRY_SEPARATOR = re.compile(r",(?![^()]*\))")
ENTRY_PATTERN = re.compile(r"(?:(.*?)=)??\s*((?:matern|ar)\s*[(:].*|[^=]*)", re.I | re.S)
AR_PATTERN = re.compile(r"ar\s*[(:]?\s*(?:order\s*=\s*)?(\d+)\s*\)?", re.I)
MATERN_PATTERN = re.compile(r"mat[eé]rn\s*(?:\((.*)\)|:(.*))?", re.I)
# Python's keywords, brackets and quotes are accepted, but the values alone are unambiguous.
MATERN_SYNTAX = re.compile(r"""\b(?:nu|coordinates|metric)\s*=|[\[\]"']""")


def split_entries(option: str) -> list[tuple[str, Any]]:
    """Return the mode, which may be empty, and the structure of each entry of `option`."""
    matches = (ENTRY_PATTERN.fullmatch(entry.strip()) for entry in ENTRY_SEPARATOR.split(option))
    return [(match[1] or "", parse_structure(match[2])) for match in matches if match]


def parse_structure(text: str) -> Any:
    if match := AR_PATTERN.fullmatch(text):
        return AR(int(match[1]))
    if re.match(r"ar\s*($|[(:])", text, re.I):
        raise InputError(f"--covariance {text}: give the order as an integer, as in AR(2) or ar2.")
    if match := MATERN_PATTERN.fullmatch(text):
        return _parse_matern(text, MATERN_SYNTAX.sub("", match[1] or match[2] or ""))
    return text.lower()


def _parse_matern(text: str, arguments: str) -> Matern:
    """A number is `nu`, the name of a metric is `metric`, and other names are `coordinates`."""
    options: dict[str, Any] = {}
    names = []
    for argument in filter(None, map(str.strip, re.split("[,:]", arguments))):
        value: Any = argument.lower()
        if value in (EUCLIDEAN, HAVERSINE):
            key = "metric"
        elif re.fullmatch(r"-?(\d+\.?\d*|\.\d+|inf)", value):
            key, value = "nu", float(value)
        else:
            names.append(argument)
            continue
        if key in options:
            raise InputError(f"--covariance {text} gives {key} twice.")
        options[key] = value
    return Matern(coordinates=names or None, **options)
