"""Encode text covariates as indicator columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data.covariates import read_covariate_columns
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from ..naming import format_list
from .design import match_columns


class Covariate(NamedTuple):
    """A numeric covariate has no `categories`. The first category is the reference."""

    name: str
    categories: Sequence[str] = ()

    def list_terms(self) -> list[str]:
        if not self.categories:
            return [self.name]
        return [f"{self.name}[{category}]" for category in self.categories[1:]]

    def encode_values(self, values: Array) -> Array:
        """Return the design columns of `values`, one for each term."""
        is_text = values.dtype.kind == "U"
        if not self.categories:
            if is_text:
                raise InputError(
                    f"The covariate {self.name!r} is numeric in the fit, but the new data has "
                    f"text such as {str(values[0])!r}. Pass numbers."
                )
            return values[:, None]
        if unknown := sorted(set(values.tolist()) - set(self.categories)):
            raise InputError(
                f"The covariate {self.name!r} has no category {format_list(map(repr, unknown))} in "
                f"the fit. Its categories are {format_list(map(repr, self.categories))}."
            )
        return values[:, None] == np.array(self.categories[1:], str)


def read_training_design(source: Any, data: Stack) -> tuple[Array, list[Covariate]]:
    """Return the design without its intercept, and the covariates that it encodes."""
    columns, names = read_covariate_columns(source, data)
    covariates = [
        Covariate(name, np.unique(column).tolist() if column.dtype.kind == "U" else ())
        for name, column in zip(names, columns, strict=True)
    ]
    return _encode_columns(columns, covariates, len(data.values)), covariates


def read_new_design(source: Any, data: Stack, covariates: Sequence[Covariate]) -> Array:
    """Return the design of new observations, encoded like that of the fit's `covariates`."""
    fitted_names = [covariate.name for covariate in covariates]
    columns, names = read_covariate_columns(source, data, fitted_names)
    order = match_columns(np.arange(len(columns)), names, fitted_names)
    return _encode_columns([columns[index] for index in order], covariates, len(data.values))


def _encode_columns(columns: list[Array], covariates: Sequence[Covariate], count: int) -> Array:
    # A float32 design keeps its dtype, which sets the precision of its rank.
    is_float32 = any(column.dtype == np.float32 for column in columns) and all(
        column.dtype != np.float64 for column in columns
    )
    blocks = map(Covariate.encode_values, covariates, columns, strict=True)
    return np.hstack([np.empty((count, 0), np.float32 if is_float32 else np.float64), *blocks])
