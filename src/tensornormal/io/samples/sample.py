"""The contents of one sample file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray


@dataclass(frozen=True)
class Sample:
    """A file's values, and their labels.

    Attributes:
        layout: An array with the file's dimensions and coordinates. Files with the same template
            share it, so its values may be those of another file.
        has_named_axes: False if `dims` named the axes by position, as for a matrix.
    """

    path: Path
    values: Any
    layout: xarray.DataArray
    has_named_axes: bool
    notes: list[str]
