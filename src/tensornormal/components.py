"""What covariances, factors, means and families share: listing their parameters, and saving."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np


class Link(NamedTuple):
    """A transformation under which an estimate is nearly normal, and its inverse."""

    transform: Callable[[Any], Any]
    invert: Callable[[Any], Any]


# Keeps the transform of a correlation of exactly 1 finite.
MAX_CORRELATION = 1 - 1e-15

IDENTITY_LINK = Link(np.asarray, np.asarray)
LOG_LINK = Link(np.log, np.exp)
CORRELATION_LINK = Link(
    lambda x: np.arctanh(np.clip(x, -MAX_CORRELATION, MAX_CORRELATION)), np.tanh
)


@dataclass(frozen=True, eq=False)
class Parameter:
    """Estimates of one kind, as `Fit.confidence_intervals` lists them.

    Attributes:
        name: The entry in the column `parameter`.
        values: The estimates on the last axis, after any batch axis. NaN marks an undefined one.
        link: The scale on which their intervals are symmetric.
        mode: The mode to which they belong, if any.
        rows: For each estimate, an index along `mode` or, without a mode, a label. Empty for none.
        columns: For each estimate, a second index along `mode` if `is_matrix`, or else a label.
        error_multiplier: Multiplies the bootstrap's bias and standard error.
        is_error_proportional_to_scale: Whether the standard error grows with the noise.
        min_bias: A lower bound on the bootstrap's bias, on the scale of the link.
        min_standard_error: A lower bound on its standard error with one observation.
        is_censored: Whether estimates that would be below 0, on the scale of the link, are 0.
        is_bias_corrected: If False, an interval is centered on the estimate, and its width comes
            from the root mean square error. That suits a bias that is itself poorly estimated.
    """

    name: str
    values: Any
    link: Link = IDENTITY_LINK
    mode: int | None = None
    rows: Sequence[Any] = ()
    columns: Sequence[Any] = ()
    is_matrix: bool = False
    error_multiplier: float = 1.0
    is_error_proportional_to_scale: bool = False
    min_bias: float = -np.inf
    min_standard_error: float = 0.0
    is_censored: bool = False
    is_bias_corrected: bool = True


class Record:
    """An object that a saved fit can hold.

    Attributes:
        record_kind: Its name in the file.
        record_keys: Its keys in the file. By default each is an attribute and a constructor
            argument.
        record_attributes: The attribute for each key whose name differs.

    Kinds and keys are part of the file format: to change one, increment the format's version.
    """

    record_kind: ClassVar[str]
    record_keys: ClassVar[tuple[str, ...]] = ()
    record_attributes: ClassVar[Mapping[str, str]] = {}

    def to_record(self) -> dict[str, Any]:
        names = self.record_attributes
        return {key: getattr(self, names.get(key, key)) for key in self.record_keys}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{cls.record_attributes.get(key, key): record[key] for key in cls.record_keys})


class Component(Record):
    """A part of a model."""

    def list_parameters(self) -> Iterable[Parameter]:
        """Return the estimated parameters that get confidence intervals."""
        return ()


RECORD_TYPES: dict[str, type[Record]] = {}


def register[T: Record](record_type: type[T]) -> type[T]:
    """Class decorator that lets saved fits hold the class, under its `record_kind`."""
    if RECORD_TYPES.setdefault(record_type.record_kind, record_type) is not record_type:
        raise ValueError(f"The record kind {record_type.record_kind!r} is already registered.")
    return record_type
