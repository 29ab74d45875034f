"""Parse axis labels that are dates."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError
from ...messages import Message, format_option
from ..request import SPELLING_OPTION, ReadRequest
from .times import CLOCK, parse_time_column

MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\.?"
)
YEAR = r"(?:\d\d){1,2}"
YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(?:0[1-9]|1[0-2])$"
YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
WITH_MONTH_NAME = rf"\d\d?\.?[-/ ]?{MONTH}[-/ ,]*{YEAR}|{MONTH}(?: \d\d?,?[- ]{YEAR}|[- ]\d{{4}})"
ZONE = r" ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)"
DATE = re.compile(
    rf"(?P<day>{YEAR_FIRST}|{YEAR_LAST}|{WITH_MONTH_NAME})"
    rf"(?:(?:T|,? )(?P<time>{CLOCK}(?P<zone>{ZONE})?))?",
    re.I,
)
# The formats apply to a date's fields joined by spaces. %y means 1969 to 2068, whereas
# format="mixed" takes the century from the current date.
UNAMBIGUOUS_FORMATS = "%Y %m %d", "%Y %m", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%b %Y"
DAY_FIRST_FORMATS, MONTH_FIRST_FORMATS = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
DATE_FIELD = re.compile(r"\d+|(?<![a-z])[a-z]{3}", re.I)
# Spreadsheets count days from this date; the range is that of the years 1982 to 2064.
SERIAL_ORIGIN, SERIAL_RANGE = "1899-12-30", (30_000, 60_000)
DATE_COLUMN_NAME = re.compile(r"(?<![a-z])date(?:time)?(?![a-z])", re.I)
DAY_COMPONENTS = ["year", "month", "day"]
TIME_COMPONENT_SETS = ["time"], ["hour"], ["hour", "minute"], ["hour", "minute", "second"]
MIN_YYYYMMDD = 10**7  # the smallest number with eight digits
MAX_TWO_DIGIT_YEAR = 99


def is_date(label: str) -> bool:
    return DATE.fullmatch(label) is not None


def parse_dates(labels: list[str], name: str, request: ReadRequest) -> Any:
    """Parse `labels`, all of which match `DATE`. `name` describes their column in messages."""
    date_matches = [match for label in labels if (match := DATE.fullmatch(label))]
    dates = pd.to_datetime(labels, format="ISO8601", errors="coerce", utc=True)
    if dates.hasnans:
        codes, days = pd.factorize(pd.Index([match["day"] for match in date_matches]))
        iso_days = _parse_days(days, name, request).astype("M8[D]").astype(str)[codes]
        texts = [
            f"{day} {match['time'] or ''}"
            for day, match in zip(iso_days, date_matches, strict=True)
        ]
        dates = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    if dates.hasnans:
        raise InputError(f"{labels[dates.isna().argmax()]!r} in {name} is not a valid date.")
    if any(match["zone"] for match in date_matches):
        request.notes.append(f"The times in {name} were converted to UTC.")
    return dates.tz_localize(None).to_numpy()


def _parse_days(days: Any, name: str, request: ReadRequest) -> Any:
    """Parse dates without a time, all in one order of day and month. Invalid dates give NaT."""
    texts = [" ".join(DATE_FIELD.findall(day)) for day in days]
    day_first, month_first = (
        np.fmin.reduce(
            [pd.to_datetime(texts, format=date_format, errors="coerce") for date_format in formats]
        )
        for formats in (
            UNAMBIGUOUS_FORMATS + DAY_FIRST_FORMATS,
            UNAMBIGUOUS_FORMATS + MONTH_FIRST_FORMATS,
        )
    )
    only_day_first = days[np.isnat(month_first) & ~np.isnat(day_first)]
    only_month_first = days[np.isnat(day_first) & ~np.isnat(month_first)]
    if (is_day_first := request.spelling.day_first) is not None:
        if len(conflicts := only_month_first if is_day_first else only_day_first):
            raise InputError(
                Message(
                    f"{conflicts[0]!r} in {name} has a month above 12. Check ", SPELLING_OPTION, "."
                )
            )
        return day_first if is_day_first else month_first
    if len(only_day_first) and len(only_month_first):
        raise InputError(
            f"{name} mixes dates like {only_day_first[0]!r} with dates like "
            f"{only_month_first[0]!r}. Write all in one order of day and month."
        )
    ambiguous = days[(day_first != month_first) & ~np.isnat(day_first)]
    if len(ambiguous) and not (len(only_day_first) or len(only_month_first)):
        raise InputError(
            Message(
                f"The date {ambiguous[0]!r} in {name} of {request.path} is ambiguous. Pass ",
                format_option("spelling", "day-first"),
                " or ",
                format_option("spelling", "month-first"),
                ".",
            )
        )
    return month_first if len(only_month_first) else day_first


def convert_serial_dates(numbers: Any, name: str, request: ReadRequest) -> Any:
    """Convert `numbers` to dates if `name` says date and all are in `SERIAL_RANGE`."""
    low, high = SERIAL_RANGE
    if not DATE_COLUMN_NAME.search(name) or numbers.min() < low or numbers.max() > high:
        return numbers
    request.notes.append(f"The numbers in {name} were read as spreadsheet serial dates.")
    return pd.to_datetime(numbers, unit="D", origin=SERIAL_ORIGIN).round("s").to_numpy()


def combine_date_columns(components: dict[str, Any], name: str, request: ReadRequest) -> Any:
    """Combine year, month, day and time columns into dates. Return None for other columns."""
    time_names = sorted(components.keys() & {"time", "hour", "minute", "second"})
    day_components = {
        component: labels for component, labels in components.items() if component not in time_names
    }
    if not day_components or (time_names and time_names not in TIME_COMPONENT_SETS):
        return None
    first_values = next(iter(day_components.values()))
    if len(day_components) == 1 and first_values.dtype.kind == "M":
        dates = first_values
    elif (
        list(day_components) == ["date"]
        and first_values.dtype.kind == "i"
        and first_values.min() >= MIN_YYYYMMDD
    ):
        dates = pd.to_datetime(
            first_values.astype(str), format="%Y%m%d", errors="coerce"
        ).to_numpy()
    elif day_components.keys() == set(
        DAY_COMPONENTS if time_names else DAY_COMPONENTS[: len(day_components)]
    ):
        frame = pd.DataFrame({"day": 1} | day_components)
        numbers = frame.apply(pd.to_numeric, errors="coerce")
        if numbers["month"].hasnans:
            months = frame["month"].astype(str).str[:3]
            numbers["month"] = pd.to_datetime(months, format="%b", errors="coerce").dt.month
        if numbers["year"].min() <= MAX_TWO_DIGIT_YEAR:
            texts = numbers["year"].map("{:02.0f}".format)
            years = pd.to_datetime(texts, format="%y", errors="coerce").dt.year
            numbers["year"] = years.fillna(numbers["year"])
        dates = pd.to_datetime(numbers, errors="coerce").to_numpy()
    else:
        return None
    for component in time_names:
        codes, times = pd.factorize(components[component])
        if (offsets := parse_time_column(times, component, request)) is None:
            return None
        dates = dates + offsets[codes]
    if np.isnat(dates).any():
        row = np.isnat(dates).argmax()
        description = ", ".join(
            f"{component}={labels[row]}" for component, labels in components.items()
        )
        raise InputError(
            f"{description} in {name} is not a valid date. Correct it; write times as HH:MM."
        )
    return dates
