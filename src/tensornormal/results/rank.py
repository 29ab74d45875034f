"""The record of a rank selection."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isnan, sqrt
from typing import Any, Self

import numpy as np

from ..linalg import sum_squares
from ..means.base import Mean
from ..missing.evaluation import Evaluation
from ..selection.rank import RankChoice
from .fit import FitRecord
from .summary import Summary, Table

BIC_NOTE = "Each bic is that of the first stage, before the covariance of the residual is fitted."


class LazyMapping[Value](Mapping[int, Value]):
    """Computes the value of each of `keys` when it is first read."""

    def __init__(self, keys: Iterable[int], compute_value: Callable[[int], Value]) -> None:
        self._keys, self._compute_value = list(keys), compute_value
        self._values: dict[int, Value] = {}

    def __getitem__(self, key: int) -> Value:
        if key not in self._keys:
            raise KeyError(key)
        if key not in self._values:
            self._values[key] = self._compute_value(key)
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<mapping with the keys {self._keys}>"


@dataclass(frozen=True, eq=False, repr=False)
class RankRecord:
    """The state of a `RankSelection`, which documents the other fields.

    Attributes:
        mean: The `mean` argument of `fit` for the chosen rank.
    """

    rank: int
    mean: Any
    reason: str
    table: Any
    fits: Mapping[int, FitRecord]

    @classmethod
    def from_choice(cls, choice: RankChoice, mean: Any, fits: Mapping[int, FitRecord]) -> Self:
        import pandas

        fit = fits[choice.rank]
        means = {rank: row.mean for rank, row in choice.evidence.items()}
        means[choice.rank] = fit.model.mean
        rows = [
            {
                "error": _compute_residual_rms(fit, means[rank]),
                "adjusted_error": _compute_whitened_rms(fit, means[rank]),
                "leftover": evidence.leftover_ratio,
                "p_value": evidence.p_value,
                "lead": evidence.energy_ratio,
                "stability": evidence.stability,
                "core_consistency": evidence.core_consistency,
                "degenerate": evidence.is_degenerate,
                "bic": evidence.bic,
            }
            for rank, evidence in choice.evidence.items()
        ]
        table = pandas.DataFrame(rows, pandas.Index(list(choice.evidence), name="rank"))
        return cls(choice.rank, mean, choice.reason, table, fits)

    def build_summary(self) -> Summary:
        rows = [(str(rank), *map(_format_value, row)) for rank, *row in self.table.itertuples()]
        table = Table(rows, ("rank", *self.table))
        notes = [BIC_NOTE] if self.fits[self.rank].model.is_two_stage else []
        return Summary.from_sections(f"Rank {self.rank}. {self.reason}", [table, notes])


def _compute_residual_rms(fit: FitRecord, mean: Mean) -> float:
    residuals = fit.numpy_data.values - mean.get_values()
    magnitude = np.nanmax(abs(residuals)) or 1  # keeps the squares from overflowing
    return magnitude * sqrt(np.nanmean((residuals / magnitude) ** 2))


def _compute_whitened_rms(fit: FitRecord, mean: Mean) -> float:
    """Return the RMS of the residual about `mean`, whitened by the covariance of `fit`."""
    stack, covariance = fit.numpy_data, fit.model.covariance
    result = Evaluation(
        stack, mean.get_values(), covariance, stack.modes.names
    ).condition_residual()
    return sqrt(sum_squares(covariance.whiten(result.filled)) / result.dimensions.sum())


def _format_value(value: float) -> str:
    if isinstance(value, bool):
        return str(value)
    return "-" if isnan(value) else f"{value:.4g}"
