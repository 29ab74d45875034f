"""Parse and sort axis labels that are times of day, durations or periods."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError
from ...messages import Message
from ..request import DIMS_OPTION, ReadRequest, fold_case

MINUTES = r":\d\d(?::\d\d(?:\.\d+)?)?"
MERIDIEM = r" ?[AP]\.?M\.?"
CLOCK = rf"\d\d?(?:{MINUTES}(?:{MERIDIEM})?|{MERIDIEM})"
TWELVE_HOUR_TIME = re.compile(rf"\d\d?(?:{MINUTES})?{MERIDIEM}", re.I)
DURATION = re.compile(
    r"(?:-?\d+ days?,? \+?)?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
    r"|-?(?:\d+(?:\.\d+)? ?(?:days?|h|hr|hours?|min|minutes?|s|sec|seconds?|ms) ?)+"
)
# Quarters and weeks, in formats whose alphabetical order is chronological.
PERIOD = re.compile(r"\d{4}[- ]?(?:Q[1-4]|W\d\d)|\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d")
TIME_COLUMN_NAMES = {"month", "day", "time", "hour", "minute", "second"}
MIN_HHMM, MAX_HHMM = 100, 2400  # 01:00, the first time that needs three digits, and 24:00


def parse_durations(labels: Any) -> Any:
    """Parse durations, and times of day as durations since midnight. Other text gives NaT."""
    texts = pd.Index(labels, dtype=str)
    clock_texts = "2000-01-01 " + texts.where(texts.str.fullmatch(TWELVE_HOUR_TIME))
    times = pd.to_datetime(clock_texts, format="mixed", errors="coerce")
    # to_timedelta requires the seconds field.
    padded = texts.where(texts.str.fullmatch(DURATION)).str.replace(
        r"^([^:]+:\d\d)$", r"\1:00", regex=True
    )
    durations = pd.to_timedelta(padded, errors="coerce")
    return np.fmin(durations.to_numpy(), (times - times.normalize()).to_numpy())


def compute_sort_keys(labels: Any, name: str) -> Any:
    """Return keys that sort text `labels` chronologically, or None if they have no such order."""
    if all(map(PERIOD.fullmatch, labels)):
        return labels
    if fold_case(name) in TIME_COLUMN_NAMES and all(map(str.isdecimal, labels)):
        return np.array([*map(int, labels)])
    if all(DURATION.fullmatch(label) or TWELVE_HOUR_TIME.fullmatch(label) for label in labels):
        durations = parse_durations(labels)
        return None if np.isnat(durations).any() else durations
    return None


def parse_time_column(labels: Any, name: str, request: ReadRequest) -> Any:
    """Return the offsets that column `name` adds to a date, or None for text like "morning"."""
    if labels.dtype.kind == "M":
        return None
    texts = pd.Series(labels, dtype=str)
    numbers = pd.to_numeric(texts, errors="coerce")
    if name in ("minute", "second"):
        return pd.to_timedelta(numbers, "min" if name == "minute" else "s").to_numpy()
    if numbers.isna().all():
        return parse_durations(texts) if texts.str.match(r"\d").any() else None
    if numbers.max() >= MIN_HHMM or texts.str.fullmatch(r"\d{4}").any():
        request.notes.append(f"The numbers in column {name!r} were read as HHMM.")
        digits = texts.str.removesuffix(".0").str.zfill(4)
        offsets = parse_durations(digits.str.replace(r"^(\d\d)(\d\d)$", r"\1:\2", regex=True))
        return np.where(numbers <= MAX_HHMM, offsets, np.timedelta64("NaT", "s"))
    if name == "time":
        raise InputError(
            Message(
                f"The unit of {texts[0]} in column 'time' of {request.path} is ambiguous. Write "
                "times as HH:MM, rename the column to hour, or make it a separate axis in ",
                DIMS_OPTION,
                ".",
            )
        )
    return pd.to_timedelta(numbers, "h").to_numpy()
