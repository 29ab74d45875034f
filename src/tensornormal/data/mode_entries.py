"""Read an option that has one entry for each mode."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..naming import format_count
from .frame import Frame
from .labels import get_axis_names, get_indexes, is_default_index


def assign_to_modes(option: Any, modes: Frame, default: Any = None) -> list[Any]:
    """Return one entry for each mode, from a dict or a sequence.

    A labeled matrix belongs to the mode that it names. A mode with no entry gets `default`.
    """
    order = len(modes.shape)
    if getattr(option, "ndim", None) == 2:
        raise InputError("Give a list with one entry for each mode, not a single matrix.")
    indexes = get_indexes(option)
    if len(indexes) == 1 and indexes[0] is not None and not is_default_index(indexes[0]):
        option = dict(zip(indexes[0], option.values, strict=True))
    if isinstance(option, Mapping):
        pairs = [(modes.find_axis(key), entry) for key, entry in option.items()]
    else:
        try:
            entries = list(option)
        except TypeError:
            raise InputError(f"Give one entry for each mode, not {option!r}.") from None
        if len(entries) != order:
            raise InputError(
                f"An observation of shape {modes.shape} has {format_count(order, 'mode')}, but "
                f"{len(entries)} entries were given. Give one for each mode."
            )
        pairs = [
            (find_named_mode(entry, modes, position), entry)
            for position, entry in enumerate(entries)
        ]
    entry_by_mode: dict[int, Any] = {}
    for mode, entry in pairs:
        if mode in entry_by_mode:
            raise InputError(
                f"There are two entries for {modes.names.format_mode(mode)}. Give one."
            )
        entry_by_mode[mode] = entry
    return [entry_by_mode.get(mode, default) for mode in range(order)]


def find_named_mode(entry: Any, modes: Frame, position: int) -> int:
    """Return the mode that an axis of `entry` names, or else `position`."""
    named_dims = [dim for dim in get_axis_names(entry) if dim in modes.dims]
    return modes.dims.index(named_dims[0]) if named_dims else position
