"""Parse option text into the library's arguments, and format its messages for the command."""

import re
from typing import Any

from .. import CP, Additive, Groups, Regression, Tucker
from ..data.frame import Frame
from ..data.indexed_names import SOURCE_INDICES_KEY, build_indexed_names
from ..errors import InputError
from ..naming import format_list
from .structures import split_entries

NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
ALL_MODES = "*"  # the value of --nonnegative without a list of modes
MAX_RANK = 10_000  # bounds the length of a mistyped range


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def parse_axis(text: str, data: Any) -> int | str:
    """Return the dimension that `text` names in any letter case, or its index."""
    matches = [dim for dim in data.dims if str(dim).casefold() == text.strip().casefold()]
    if text in data.dims or len(matches) == 1:
        return text if text in data.dims else matches[0]
    return int(text) if text.removeprefix("-").isdecimal() else text


def drop_slices(data: Any, option: str) -> Any:
    """Return `data` without the slices that a --drop `option` lists, by label or as #INDEX.

    The remaining slices keep their labels and their indices in the file.
    """
    name, _, entries = option.partition("=")
    frame = Frame.from_array(data, data.variable)
    axis = frame.find_axis(parse_axis(name, data), "dimension")
    dim, indexed_names = data.dims[axis], build_indexed_names(frame.names, frame)
    indices = indexed_names.indices[axis]
    labels = [frame.names.format_label(axis, position) for position in range(len(indices))]
    unique_labels = [indexed_names.format_label(axis, position) for position in range(len(indices))]
    # A label such as "#3" takes precedence over the index.
    index_by_entry = {f"#{index}": index for index in indices}
    index_by_entry |= zip(unique_labels, indices, strict=True)
    for entry in split_names(entries):
        if labels.count(entry) > 1:
            matches = (
                f"#{index}" for index, label in zip(indices, labels, strict=True) if label == entry
            )
            raise InputError(
                f"--drop {option}: {labels.count(entry)} slices of {dim!r} have the label "
                f"{entry!r}. Name the ones to drop by their index: "
                f"{format_list(matches, max_items=20)}."
            )
        if entry not in index_by_entry:
            raise InputError(
                f"--drop {option}: {dim!r} has no slice {entry!r}. It has "
                f"{format_list(unique_labels)}."
            )
    dropped = {index_by_entry[entry] for entry in split_names(entries)}
    retained_positions = [
        position for position, index in enumerate(indices) if index not in dropped
    ]
    result = data.assign_coords({dim: data[dim]}).isel({dim: retained_positions})
    result[dim].encoding[SOURCE_INDICES_KEY] = [
        indices[position] for position in retained_positions
    ]
    return result


def parse_nonnegative(text: str | None, data: Any) -> bool | list[int | str]:
    if text is None or text == ALL_MODES:
        return text is not None
    return [parse_axis(name, data) for name in split_names(text)]


def parse_mean(text: str, nonnegative: bool | list[int | str]) -> Any:
    kind, _, argument_text = (entry.strip() for entry in text.partition(":"))
    ranks = (
        [int(rank) for rank in split_names(argument_text)]
        if re.fullmatch(r"\d+(, *\d+)*", argument_text)
        else []
    )
    match kind.lower(), argument_text, ranks:
        case "free" | "zero" | "constant" as name, "", _:
            return name
        case "additive", _, _:
            return Additive(ranks or split_names(argument_text) if argument_text else None)
        case "groups", _, _ if argument_text:
            return Groups(argument_text)
        case "regression", _, _ if argument_text:
            return Regression(split_names(argument_text))
        case "cp", _, [rank]:
            return CP(rank, nonnegative=nonnegative)
        case "tucker", _, [rank, *other_ranks]:
            return Tucker(ranks if other_ranks else rank)
    raise InputError(
        f"Unknown mean {text!r}. Choose free, zero, constant, additive, groups:COORD, "
        "regression:COORDS, cp:3, cp:auto, tucker:3,3,2 or tucker:auto."
    )


def parse_ranks(text: str) -> list[int]:
    """Return the ranks in a list of numbers and ranges, such as "1-4,6"."""
    ranks: list[int] = []
    for entry in split_names(text):
        match = re.fullmatch(r"(\d+)(?: *- *(\d+))?", entry)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) <= MAX_RANK:
            raise ValueError(
                f"{entry!r} is not a rank up to {MAX_RANK}, or an ascending range such as 1-6."
            )
        ranks += range(int(match[1]), last + 1)
    return ranks


def parse_covariance(options: tuple[str, ...], data: Any, sample_dim: int | str | None) -> Any:
    """MODE=KIND entries override a single bare KIND. Several bare kinds are in mode order."""
    pairs = [pair for option in options for pair in split_entries(option)]
    kind_by_mode = {parse_axis(mode, data): kind for mode, kind in pairs if mode}
    positional_kinds = [kind for mode, kind in pairs if not mode]
    if not kind_by_mode:
        return positional_kinds if len(positional_kinds) > 1 else (positional_kinds or ["auto"])[0]
    if len(positional_kinds) > 1:
        raise InputError("Beside MODE=KIND entries, --covariance takes one kind for the rest.")
    is_index = isinstance(sample_dim, int) and -data.ndim <= sample_dim < data.ndim
    modes = [dim for dim in data.dims if dim != (data.dims[sample_dim] if is_index else sample_dim)]
    unindexed_modes = [
        dim for axis, dim in enumerate(modes) if not {axis, axis - len(modes)} & set(kind_by_mode)
    ]
    return {dim: kind for dim in unindexed_modes for kind in positional_kinds} | kind_by_mode


def parse_missing_codes(text: str | None) -> list[float | str] | None:
    """Return the codes: numbers, and text such as <LOD that only a table can hold."""
    if text is None:
        return None
    entries = [] if text.lower() == "none" else split_names(text)
    return [float(entry) if re.fullmatch(NUMBER_PATTERN, entry) else entry for entry in entries]


def parse_numeric_codes(text: str | None) -> list[float] | None:
    """Return the numeric codes; None if all are text, so that suspected codes still raise."""
    declared = parse_missing_codes(text)
    numbers = [code for code in declared or [] if isinstance(code, float)]
    return numbers if numbers or declared == [] else None


def parse_extension_names(options: tuple[str, ...]) -> list[str]:
    """Return the values of --nonseparable, in any letter case and with hyphens or underscores."""
    return [name.lower().replace("-", "_") for option in options for name in split_names(option)]
