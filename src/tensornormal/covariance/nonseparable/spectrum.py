"""The eigenvalues of a sum of two Kronecker products, in the joint basis of its factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

import numpy as np

from ...linalg import Array, compute_outer_product
from .charts import Chart, create_chart
from .pair import FactorPair

TERMS = (0, 1)
# The likelihood is unbounded where the variance in some direction falls below this fraction of
# its average, in the coordinates of the reference factors.
MIN_VARIANCE_RATIO = 1e-9


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The sum of two terms. Each is its entry of `weights` times the product of its factors."""

    pairs: tuple[FactorPair, ...]
    weights: tuple[Array, ...]

    @cached_property
    def order(self) -> int:
        return len(self.pairs)

    @cached_property
    def term_values(self) -> list[Array]:
        """The eigenvalues of each term, as a tensor."""
        tensors = []
        for term, weight in enumerate(self.weights):
            first, *others = (pair.basis.eigenvalues[term] for pair in self.pairs)
            tensors.append(compute_outer_product([first * np.asarray(weight)[..., None], *others]))
        return tensors

    @cached_property
    def values(self) -> Array:
        return self.term_values[0] + self.term_values[1]

    @cached_property
    def shares(self) -> list[Array]:
        """Each term's share of each eigenvalue."""
        return [values / self.values for values in self.term_values]

    @cached_property
    def gradient_multipliers(self) -> list[Array]:
        """For each term, what multiplies the residuals whose Gram matrices give its gradients."""
        return [np.sqrt(values) / self.values for values in self.term_values]

    @cached_property
    def log_det_per_cell(self) -> Array:
        return self.average(np.log(self.values)) + sum(
            pair.basis.factor.log_det / pair.reference.rank for pair in self.pairs
        )

    def is_positive_definite(self) -> Array:
        """Return whether no direction has lost its variance in both terms."""
        units = compute_outer_product(pair.compute_squared_norms() for pair in self.pairs)
        variances = self.values / units
        minimum = variances.min(axis=tuple(range(-self.order, 0)))
        is_valid = minimum > MIN_VARIANCE_RATIO * self.average(variances)
        for pair in self.pairs:
            is_valid = is_valid & pair.basis.is_valid
        return is_valid

    def fit_product(self) -> list[Array]:
        """Return a vector for each mode, whose outer product best fits `values` in logarithms."""
        log_values = np.log(self.values)
        offset = np.expand_dims(self.average(log_values), -1) * (1 - 1 / self.order)
        return [
            np.exp(pair.reference.rank * self.average(log_values, [mode]) - offset)
            for mode, pair in enumerate(self.pairs)
        ]

    def average(self, tensor: Array, modes: Sequence[int] = ()) -> Array:
        """Sum `tensor` over all but `modes`, and divide by its number of cells."""
        return np.add.reduce(tensor, _list_other_axes(self.order, *modes)) / self._cell_count

    @cached_property
    def _cell_count(self) -> int:
        return prod(pair.reference.rank for pair in self.pairs)

    @cached_property
    def _squared_shares(self) -> list[Array]:
        return [share * share for share in self.shares]

    @cached_property
    def term_shares(self) -> list[Array]:
        """The root mean square of each term's shares."""
        return [np.sqrt(self.average(squares)) for squares in self._squared_shares]

    @cached_property
    def charts(self) -> dict[tuple[int, int], Chart]:
        """The chart of each estimated factor, by mode and term."""
        return {
            (mode, term): create_chart(
                pair,
                term,
                np.sqrt(self.average(self._squared_shares[term], [mode]) * pair.reference.rank),
            )
            for mode, pair in enumerate(self.pairs)
            for term in TERMS
            if pair.factors[term].parameter_count
        }


@cache
def _list_other_axes(order: int, *modes: int) -> tuple[int, ...]:
    return tuple(mode - order for mode in range(order) if mode not in modes)
