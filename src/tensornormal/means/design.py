"""The span of a design matrix in any units, and the matching of its columns by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..components import Record, register
from ..errors import InputError
from ..linalg import Array
from ..messages import format_option
from ..naming import format_count

# A combination is estimable if at most this fraction of its norm lies in the null space.
ESTIMABILITY_TOLERANCE = 1e-6
# A norm within this multiple of the rounding error of the stored design counts as zero.
ROUNDING_MARGIN = 4
# The round-off of a float64 SVD, relative to the largest singular value.
SVD_TOLERANCE = 1e-14


@register
@dataclass(frozen=True, eq=False)
class Span(Record):
    """An orthonormal `basis` (as rows) of a design's columns.

    Attributes:
        basis: Equal to `to_coefficients @ design.T`.
        to_coefficients: Maps coordinates in the basis to the coefficients whose standardized norm
            is smallest.
        aliased: Orthonormal rows that span the null space of the standardized design.
        lengths: The norms by which the columns were standardized.
    """

    basis: Array
    to_coefficients: Array
    aliased: Array
    lengths: Array

    record_kind, record_keys = "span", ("basis", "to_coefficients", "aliased", "lengths")

    def is_estimable(self, combinations: Array) -> Array:
        """Return whether the data determines each of these combinations (rows) of coefficients."""
        scaled = combinations / self.lengths
        aliased_norms = np.linalg.norm(scaled @ self.aliased.T, axis=-1)
        return aliased_norms <= ESTIMABILITY_TOLERANCE * np.linalg.norm(scaled, axis=-1)


def compute_span(design: Array, center: Array = 0.0) -> Span:
    """Return the span of the columns minus `center`, to the precision of their dtype."""
    rounding_errors = np.finfo(design.dtype).eps * abs(np.hypot.reduce(design.astype(np.float64)))
    centered = design - np.asarray(center, np.float64) * np.ones(design.shape[1])
    lengths = abs(np.hypot.reduce(centered))
    is_zero = lengths <= ROUNDING_MARGIN * rounding_errors
    lengths[is_zero] = 1
    left, singular_values, right = np.linalg.svd(
        np.where(is_zero, 0.0, centered / lengths), len(design) < len(lengths)
    )
    noise_floors = np.linalg.norm(
        right[: len(singular_values)] * np.where(is_zero, 0.0, rounding_errors / lengths), axis=1
    )
    thresholds = ROUNDING_MARGIN * noise_floors + SVD_TOLERANCE * singular_values[0]
    rank = int((singular_values > thresholds).cumprod().sum())
    to_coefficients = right[:rank] / singular_values[:rank, None] / lengths
    return Span(left[:, :rank].T.copy(), to_coefficients, right[rank:], lengths)


def describe_rank_deficiency(span: Span) -> list[str]:
    """Return a note if the design has aliased columns. Raise `InputError` if its rank is 0."""
    rank, aliased_count = len(span.basis), len(span.aliased)
    if not rank:
        raise InputError(
            "The design is all zero. For no mean, pass " + format_option("mean", "zero") + "."
        )
    if not aliased_count:
        return []
    return [
        f"The design has {rank + aliased_count} columns but rank {rank}. The fitted mean is "
        "unique; the coefficients that are not have NaN as their standard error."
    ]


def match_columns(array: Array, names: Sequence[Any], terms: Sequence[Any]) -> Array:
    """Reorder the last axis of `array`, labeled by `names`, to match the fit's `terms`."""
    if array.shape[-1] != len(terms):
        raise InputError(
            f"The fit has {format_count(len(terms), 'covariate')}, not {array.shape[-1]}."
        )
    names, terms = [*map(str, names)], [*map(str, terms)]
    if names != terms and sorted(names) == sorted(terms):
        if len(set(names)) < len(names):
            raise InputError(
                f"The covariates {names} repeat a name, so they cannot be matched with the fit's "
                f"{terms}. Give each a unique name."
            )
        array = array[..., [names.index(term) for term in terms]]
    elif names != terms and _has_custom_names(names) and _has_custom_names(terms):
        raise InputError(f"The fit has the covariates {terms}, and the new data has {names}.")
    return array


def _has_custom_names(terms: Sequence[Any]) -> bool:
    """Return whether `terms` differ from the default names 0, 1, ... or x0, x1, ...."""
    return any(str(term).removeprefix("x") != str(index) for index, term in enumerate(terms))
