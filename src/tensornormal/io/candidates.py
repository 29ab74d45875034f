"""Select one of the arrays or tables in a file, and name its axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod

import xarray

from ..errors import InputError
from ..messages import Message
from ..naming import format_shape
from .request import DIMS_OPTION, VALUE_OPTION, ReadRequest, find_name_indices, format_choices

MAX_CELLS = 2_000_000_000  # 16 GB as float64; bounds the allocation that a file can request
NUMERIC_KINDS = "fiubc"  # values of `dtype.kind`


@dataclass(frozen=True)
class ArrayCandidate:
    """An array in a file, loaded only if it is selected.

    `lazy_array` is the array before loading, if it can be read in slices. `is_internal` marks a
    member of an object such as a fitted model, which is rarely the user's data.
    """

    shape: tuple[int, ...]
    is_numeric: bool
    load: Callable[[], xarray.DataArray]
    lazy_array: xarray.DataArray | None = None
    is_internal: bool = False

    @classmethod
    def from_array(cls, array: xarray.DataArray) -> ArrayCandidate:
        return cls(array.shape, array.dtype.kind in NUMERIC_KINDS, array.load, array)


@dataclass(frozen=True)
class TableCandidate:
    """A table in a file. `load` pivots it to an array."""

    columns: Sequence[str]
    load: Callable[[ReadRequest], xarray.DataArray]
    is_internal: bool = False


@dataclass(frozen=True)
class UnsupportedCandidate:
    """An object that may hold the data but cannot be read.

    No array with `axis_count` axes or fewer is selected by default instead of it.
    """

    description: str
    remedy: str
    axis_count: int = 1


class _Priority(IntEnum):
    """The preference among candidates with the same number of axes, in increasing order."""

    INTERNAL_TABLE = 0
    INTERNAL_ARRAY = 1
    TABLE = 2
    ARRAY = 3


type Candidate = ArrayCandidate | TableCandidate | UnsupportedCandidate
Candidates = dict[str, Candidate]


def resolve_dim_names(names: Sequence[str]) -> list[str]:
    """Return `names`, with "dim_N" instead of each empty or repeated name."""
    return [
        name if name and names.count(name) == 1 else f"dim_{axis}"
        for axis, name in enumerate(names)
    ]


def split_key_names(dim: str, columns: Sequence[str]) -> list[str]:
    """Return the key column names in `dim`, which may join several with "+"."""
    return [dim] if find_name_indices(dim, columns) else [part.strip() for part in dim.split("+")]


def match_key_columns(dims: Sequence[str], columns: Sequence[str]) -> list[bool]:
    """Return, for each key column that `dims` names, whether it is in `columns`."""
    return [
        bool(find_name_indices(key_name, columns))
        for dim in dims
        for key_name in split_key_names(dim, columns)
    ]


def load_selected_array(candidates: Candidates, request: ReadRequest) -> xarray.DataArray:
    """Load the candidate that `request` selects, and apply `request.dims` to it."""
    name, values = _find_named_candidate(candidates, request) or (
        _select_default_candidate(candidates, request),
        request.values,
    )
    candidate = candidates[name]
    if isinstance(candidate, UnsupportedCandidate):
        raise InputError(_explain_unsupported(name, candidate, request))
    if isinstance(candidate, TableCandidate):
        return candidate.load(replace(request, values=values))
    cell_count = prod(candidate.shape)
    if candidate.lazy_array is not None and cell_count > request.max_eager_cells:
        array = candidate.lazy_array
    elif cell_count > MAX_CELLS:
        raise InputError(f"{request.path} holds {cell_count:,} cells; the limit is {MAX_CELLS:,}.")
    else:
        array = candidate.load()
    stored_dims = [*map(str, array.dims)]
    request.positional_dims += [
        dim for dim in request.dims if not find_name_indices(dim, stored_dims)
    ]
    array = _apply_dims(array, request.dims) if request.dims else array
    return _assign_label_vectors(array, name, candidates, request)


def _filter_tables(candidates: Candidates) -> dict[str, TableCandidate]:
    return {name: table for name, table in candidates.items() if isinstance(table, TableCandidate)}


def _find_named_candidate(
    candidates: Candidates, request: ReadRequest
) -> tuple[str, list[str]] | None:
    """Return the name of the candidate that `request.values` selects, and its column names.

    The first value is "name" or "table/column". Return None if it names no candidate.
    """
    if not request.values:
        return None
    names, (first_value, *other_values) = list(candidates), request.values
    tables = _filter_tables(candidates)
    tables_with_column = [
        name for name, table in tables.items() if find_name_indices(first_value, table.columns)
    ]
    if len(indices := find_name_indices(first_value, names)) == 1:
        name = names[indices[0]]
        if name not in tables and other_values:
            raise InputError(
                Message(
                    VALUE_OPTION,
                    f" takes one array of {request.path}, not {len(other_values) + 1}.",
                )
            )
        # If a table and one of its columns share the name, the value selects the column.
        if name not in tables or name not in tables_with_column:
            return name, other_values
    for name in tables:
        prefix = f"{name}/"
        if not tables_with_column and first_value.casefold().startswith(prefix.casefold()):
            return name, [
                first_value[len(prefix) :],
                *(value.removeprefix(prefix) for value in other_values),
            ]
    return None


def _select_default_candidate(candidates: Candidates, request: ReadRequest) -> str:
    """Select the only table with the key columns, or else the numeric array with most axes."""
    tables = _filter_tables(candidates)
    names = [
        name
        for name, table in tables.items()
        if request.dims and all(match_key_columns(request.dims, table.columns))
    ]
    if request.values and len(names) > 1:
        names = [
            name for name in names if find_name_indices(request.values[0], tables[name].columns)
        ]
    names = [name for name in names if not tables[name].is_internal] or names
    if not names and not request.values:
        names = _select_arrays(candidates)
    if len(candidates) == 1 and (tables or not request.values):
        return next(iter(candidates))
    if not candidates:
        raise InputError(f"{request.path} holds no array or table that can be read.")
    if len(names) != 1:
        descriptions = format_choices(
            f"{name} ({_describe_candidate(candidate)})" for name, candidate in candidates.items()
        )
        hint = ' For a column of a table write "table/column", and name its key columns with '
        explanations = [
            f" {_explain_unsupported(name, candidate, request)}"
            for name in names
            if isinstance(candidate := candidates[name], UnsupportedCandidate)
        ]
        raise InputError(
            Message(
                f"{request.path} holds {descriptions}. Choose one with ",
                VALUE_OPTION,
                ".",
                Message(hint, DIMS_OPTION, ".") if tables else "",
                explanations[0] if explanations else "",
            )
        )
    other_names = format_choices(name for name in candidates if name != names[0])
    request.notes.append(
        Message(
            f"Read {names[0]}; the file also holds {other_names}. ",
            VALUE_OPTION,
            " selects another.",
        )
    )
    return names[0]


def _select_arrays(candidates: Candidates) -> list[str]:
    """Return the arrays with the most axes, or none if a table has a higher priority."""
    scores: dict[str, tuple[int, _Priority]] = {}
    for name, candidate in candidates.items():
        if isinstance(candidate, UnsupportedCandidate):
            scores[name] = candidate.axis_count, _Priority.ARRAY
        elif isinstance(candidate, TableCandidate):
            scores[name] = 2, _Priority.INTERNAL_TABLE if candidate.is_internal else _Priority.TABLE
        elif candidate.is_numeric:
            scores[name] = (
                len(candidate.shape),
                _Priority.INTERNAL_ARRAY if candidate.is_internal else _Priority.ARRAY,
            )
    best_score = max(scores.values(), default=None)
    return [
        name
        for name, score in scores.items()
        if score == best_score and not isinstance(candidates[name], TableCandidate)
    ]


def _explain_unsupported(name: str, candidate: UnsupportedCandidate, request: ReadRequest) -> str:
    return (
        f"{name} in {request.path} is {candidate.description}, which cannot be read. "
        f"{candidate.remedy}"
    )


def _describe_candidate(candidate: Candidate) -> str:
    if isinstance(candidate, UnsupportedCandidate):
        return candidate.description
    if isinstance(candidate, TableCandidate):
        return f"columns {format_choices(candidate.columns)}"
    return format_shape(candidate.shape) or "one value"


def _apply_dims(array: xarray.DataArray, dims: list[str]) -> xarray.DataArray:
    """Transpose `array` by the stored names in `dims`; other names rename axes by position."""
    stored_dims = [*map(str, array.dims)]
    if len(dims) != len(stored_dims):
        raise InputError(
            Message(
                f"The data has {len(stored_dims)} axes ({', '.join(stored_dims)}; "
                f"{format_shape(array.shape)}), and ",
                DIMS_OPTION,
                f" needs as many names, not {dims}.",
            )
        )
    matching_indices = [find_name_indices(dim, stored_dims) for dim in dims]
    order = [indices[0] if indices else axis for axis, indices in enumerate(matching_indices)]
    if len(set(order)) < len(order):
        raise InputError(
            Message(
                DIMS_OPTION,
                f" mixes new names with the file's dimension names ({', '.join(stored_dims)}) at "
                "different positions. Pass the file's names in any order, or new names in the "
                "file's order.",
            )
        )
    new_names = {
        array.dims[axis]: dim
        for axis, dim in zip(order, dims, strict=True)
        if stored_dims[axis] != dim
    }
    return array.rename(new_names).transpose(*dims)


def _assign_label_vectors(
    array: xarray.DataArray, array_name: str, candidates: Candidates, request: ReadRequest
) -> xarray.DataArray:
    """Label each axis that has no coordinate with the vector of the same name and length."""
    for scope in _list_label_scopes(array_name, candidates) if array.ndim > 1 else ():
        for dim, size in array.sizes.items():
            vectors = [(name, vector) for name, vector in scope.items() if vector.shape == (size,)]
            indices = find_name_indices(str(dim), [name.rpartition("/")[2] for name, _ in vectors])
            if len(indices) == 1 and dim not in array.coords:
                name, vector = vectors[indices[0]]
                array = array.assign_coords({dim: vector.load().values})
                request.notes.append(f"Labeled the axis {dim} with the vector {name}.")
    return array


def _list_label_scopes(array_name: str, candidates: Candidates) -> list[dict[str, ArrayCandidate]]:
    """Return the arrays in the struct, list or group of `array_name`, then in each enclosing one.

    An enclosing scope is skipped if it holds a multiway array, because its vectors label that
    array.
    """
    path_components = array_name.split("/")
    innermost, *enclosing = (
        {
            name: candidate
            for name, candidate in candidates.items()
            if isinstance(candidate, ArrayCandidate)
            and name.split("/")[:-1] == path_components[:depth]
        }
        for depth in reversed(range(len(path_components)))
    )
    usable_scopes = [
        scope
        for scope in enclosing
        if all(len(candidate.shape) < 2 for candidate in scope.values())
    ]
    return [innermost, *usable_scopes]
