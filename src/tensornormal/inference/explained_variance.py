"""The fraction of the data's sum of squares that a mean explains, on the observed cells."""

from functools import partial
from math import nan
from typing import NamedTuple

import numpy as np

from ..linalg import Array, compute_max_abs, reduce_blocks, subtract_float64, sum_squares
from ..means.base import Mean
from ..means.factorization import Factorization


class ExplainedVariance(NamedTuple):
    """Ratios to the data's sum of squares.

    Attributes:
        total: One minus the ratio of the residual's sum of squares.
        by_component: Shaped like the factorization's core, and summing to `total`; None if the
            mean has no factorization.
    """

    total: float = nan
    by_component: Array | None = None


def compute_explained_variance(
    data: Array, mean: Mean, factorization: Factorization | None
) -> ExplainedVariance:
    """Return the ratios for stacked `data`, which may be chunked if there is no `factorization`.

    The term T of a component gets <T, 2 X - M> / <X, X>, for the data X and the mean M. That is
    its gain in explained variance, averaged over all orders of adding the components.
    """
    norms: Array = reduce_blocks(partial(_compute_norms, mean), np.hypot, data)
    data_norm, residual_norm = norms
    if not data_norm:
        return ExplainedVariance()
    total = float(1 - (residual_norm / data_norm) ** 2)
    if factorization is None:
        return ExplainedVariance(total)
    tensor = np.nan_to_num(subtract_float64(data, mean.get_values() / 2), copy=False)
    tensor = (tensor.sum(axis=0) if mean.is_shared else tensor) * (2 / data_norm)
    products = factorization.fill_undetermined().compute_inner_products(tensor)
    return ExplainedVariance(total, products / data_norm)


def _compute_norms(mean: Mean, block: Array, rows: slice) -> Array:
    """Return the norms of `block` and of its residual, without overflow of their squares."""
    norms = []
    for offset in 0.0, mean.get_values(rows):
        values = np.nan_to_num(subtract_float64(block, offset), copy=False)
        unit = compute_max_abs(values) or 1.0
        norms.append(unit * sum_squares(values / unit) ** 0.5)
    return np.array(norms)
