"""The design that all cells share, as a test of its terms needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..linalg import Array
from ..naming import format_label, format_list


@dataclass(frozen=True, eq=False)
class EffectDesign:
    """The columns of a design after its intercept.

    Attributes:
        columns: One for each term after the first, with norms of at most 1.
        terms: The label of each column.
        covariate_names: For each column, the name of the covariate that it encodes, or None.
        is_relative: Whether a term's effect is its coefficient minus the first coefficient.
    """

    columns: Array
    terms: Sequence[Any]
    covariate_names: Sequence[str | None]
    is_relative: bool = False

    def select_terms(self, term: Any) -> Array:
        """Return a mask of the columns that `term` names: one name, a list, or None for all."""
        if not self.terms:
            raise InputError(
                "The mean has one group or no covariate, so there is no effect to test."
            )
        if term is None:
            return np.ones(len(self.terms), bool)
        names = list(term) if isinstance(term, list | np.ndarray) else [term]
        if isinstance(term, tuple) and term not in self.terms:
            names = list(term)
        if not names:
            raise InputError("term is empty. Pass a name, a list of names, or None for all terms.")
        return np.any([self._match_name(name) for name in names], axis=0)

    def _match_name(self, name: Any) -> Array:
        for labels in self.terms, self.covariate_names:
            if any(matches := [label == name for label in labels]):
                return np.array(matches)
        choices = dict.fromkeys([*filter(None, self.covariate_names), *self.terms])
        reference = " Each group is compared with the first." if self.is_relative else ""
        raise InputError(
            f"term={name!r} cannot be tested. Choose from "
            f"{format_list(map(format_label, choices))}, or None for all.{reference}"
        )

    def compute_effects(self, coefficients: Array) -> Array:
        """Return the effect of each term, from the coefficients of the mean's result."""
        return coefficients[1:] - coefficients[0] if self.is_relative else coefficients[1:]
