"""Parse the covariance option of a fit or a distribution: structure names and known factors."""

from numbers import Real
from typing import Any

import numpy as np

from ..covariance.base import Covariance
from ..covariance.factors.base import Factor, FactorSpec
from ..covariance.factors.known import build_known_factor
from ..covariance.factors.known_diagonal import build_known_diagonal
from ..covariance.structures import AR, STRUCTURES, Matern
from ..data.coordinates import Slices, convert_to_numbers, is_monotonic
from ..data.frame import Frame, match_labels
from ..data.labels import (
    convert_labeled,
    get_indexes,
    has_same_labels,
    is_default_index,
    resolve_index,
)
from ..data.mode_entries import assign_to_modes, find_named_mode
from ..data.validation import parse_positive_number, read_finite_numbers
from ..errors import InputError
from ..estimation.specification import ModelSpec
from ..families.base import Family
from ..linalg import Array
from ..naming import format_count


def read_factor(entry: Any, modes: Frame, mode: int) -> Array:
    """Return a copy of `entry` in the label order of `mode`, as a square matrix or its diagonal."""
    description, size = f"The covariance of {modes.names.format_mode(mode)}", modes.shape[mode]
    if entry is None:
        raise InputError(f"{description} is not given. Every mode needs one.")
    if isinstance(entry, list | tuple):
        entry = convert_labeled(entry, description)
    values, _ = read_finite_numbers(entry, description)
    if isinstance(entry, bool) or values.shape not in ((), (size,), (size, size)):
        raise InputError(
            f"{description} must be {size} x {size}, {format_count(size, 'variance')} or one "
            f"variance, but is a {type(entry).__name__} of shape {values.shape}."
        )
    if (named_mode := find_named_mode(entry, modes, mode)) != mode:
        raise InputError(
            f"{description} is labeled as that of {modes.names.format_mode(named_mode)}."
        )
    indexes = get_indexes(entry)
    # A matrix that is labeled on one side only has the same order on both.
    labels = get_factor_labels(entry)
    for axis, index in enumerate(indexes):
        index = labels if index is None else resolve_index(index, labels, description)
        order = modes.match_labels(
            mode, resolve_index(index, modes.get_labels(mode), description), description
        )
        values = values if order is None else values.take(order, axis)
    if modes.get_labels(mode) is None:
        values = _align_columns(values, indexes, description)
    return values.copy() if values.ndim else np.full(size, values)


def _align_columns(values: Array, indexes: list[Any], description: str) -> Array:
    """Sort a matrix's columns like its rows, if both have the same labels."""
    if len(indexes) < 2 or not has_same_labels(*indexes):
        return values
    order = match_labels(indexes[0], indexes[1], "columns", description, description)
    return values if order is None else values[:, order]


def get_factor_labels(entry: Any) -> Any:
    """Return the first index of `entry` that is not a default index, or None."""
    indexes = (index for index in get_indexes(entry) if index is not None)
    return next((index for index in indexes if not is_default_index(index)), None)


def build_factor(values: Array, modes: Frame, mode: int) -> Factor:
    """Build the factor for a result of `read_factor`."""
    build = build_known_factor if values.ndim == 2 else build_known_diagonal
    return build(values, mode, modes.names)


def _is_single_entry(covariance: Any, order: int) -> bool:
    """Return whether `covariance` is one entry for all modes, rather than one for each."""
    if isinstance(covariance, list):
        if all(isinstance(item, Real) for item in covariance):
            return order == 1 < len(covariance)
        size = len(covariance)
        return all(
            isinstance(row, list) and len(row) == size and not np.ndim(row[0]) for row in covariance
        )
    if not hasattr(covariance, "ndim"):
        return isinstance(covariance, Real)
    is_text_or_objects = getattr(getattr(covariance, "dtype", None), "kind", "f") in "OUT"
    return bool(covariance.ndim == 2 or (covariance.ndim < 2 and not is_text_or_objects))


def parse_model_spec(covariance: Any, scale: Any, modes: Frame, family: Family) -> ModelSpec:
    """Validate the `covariance` and `scale` options of a fit, and return the specification."""
    order = len(modes.shape)
    if isinstance(covariance, str | FactorSpec) or _is_single_entry(covariance, order):
        entries = [covariance] * order
    else:
        entries = assign_to_modes(covariance, modes, default="auto")
    structures, known_factors = {}, {}
    for mode, entry in enumerate(entries):
        if not isinstance(entry, str | FactorSpec):
            known_factors[mode] = build_factor(read_factor(entry, modes, mode), modes, mode)
        elif entry != "auto":
            structures[mode] = _get_structure(entry, modes.names.format_mode(mode))
    return ModelSpec(
        modes,
        structures,
        known_factors,
        None if scale is None else parse_positive_number(scale, "scale"),
        [_is_ordered(modes, mode) for mode in range(order)],
        family,
    )


def _get_structure(entry: str | FactorSpec, mode_name: str) -> FactorSpec:
    if isinstance(entry, type) and issubclass(entry, AR | Matern):
        raise InputError(
            f"The covariance of {mode_name} is a class. Call it, as in AR(2) or Matern(nu=0.5)."
        )
    if not isinstance(entry, str):
        return entry
    if entry not in STRUCTURES:
        raise InputError(
            f"Unknown covariance {entry!r} for {mode_name}. Choose from "
            f"{', '.join(['auto', *STRUCTURES])}, or pass AR, Matern, a matrix or variances."
        )
    return STRUCTURES[entry]


def _is_ordered(modes: Frame, mode: int) -> bool:
    """Return whether `mode` has no labels, or monotonic numbers or dates."""
    if (labels := modes.get_labels(mode)) is None:
        return True
    coordinate = convert_to_numbers(labels)
    return coordinate is not None and is_monotonic(coordinate.values)


def describe_uneven_spacing(covariance: Covariance, modes: Frame) -> list[str]:
    """Return a note for each autoregression whose lags ignore its mode's numbers or dates."""
    notes = []
    for mode, factor in enumerate(covariance.separable_part.factors):
        if not factor.uses_slice_indices or modes.get_labels(mode) is None:
            continue
        slices = Slices.from_mode(modes, mode)
        coordinate = slices.read_labels()
        if coordinate is None:
            continue
        if slices.count_steps() is None:
            fault = "unevenly spaced or repeated, and are not multiples of one step"
        elif not coordinate.unit and not is_monotonic(coordinate.values):
            fault = "not monotonic"
        else:
            continue
        notes.append(
            f"The coordinates of {slices.mode_name} are {fault}; AR lags count positions, not "
            "distance. Matern uses distance."
        )
    return notes
