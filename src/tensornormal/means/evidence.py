"""Measures of whether the components of a low-rank mean are real."""

from collections.abc import Sequence
from math import nan, prod

import numpy as np

from ..covariance.base import Covariance
from ..decomposition.contraction import reconstruct_cp, reconstruct_tucker
from ..decomposition.cp import TINY_NORM
from ..linalg import Array
from .factorization import normalize_rows
from .whitening import whiten_rows


def compute_core_consistency(factors: list[Array], data: Array, covariance: Covariance) -> float:
    """Return the core consistency of CP `factors` in the whitened space; NaN for a matrix."""
    if sum(size > 1 for size in covariance.ranks) < 3:
        return nan
    whitened = whiten_rows(factors, covariance)
    norms = [np.linalg.norm(rows, axis=1, keepdims=True) + TINY_NORM for rows in whitened]
    # Each mode takes an equal factor of a component's weight.
    weights = (prod(norms) / covariance.scale**0.5) ** (1 / len(factors))
    inverses = [
        np.linalg.pinv(rows / norm * weights) for rows, norm in zip(whitened, norms, strict=True)
    ]
    # The core of the residual keeps the measure meaningful in a mode shorter than the rank.
    residual = data.mean(axis=0) - reconstruct_cp(factors)
    excess = reconstruct_tucker(covariance.whiten(residual), inverses)
    return 100 * (1 - float(np.vdot(excess, excess)) / len(factors[0]))


def compute_matched_congruence(pairs: Sequence[Sequence[Array]]) -> float:
    """Return the lowest congruence of matched components, from a pair of factors for each mode."""
    from scipy.optimize import linear_sum_assignment

    units = (map(normalize_rows, pair) for pair in pairs)
    congruences: Array = abs(prod(first @ second.T for first, second in units))
    return float(congruences[linear_sum_assignment(congruences, maximize=True)].min())


def compute_subspace_cosine(pairs: Sequence[Sequence[Array]]) -> float:
    """Return the cosine of the largest angle between the row spaces of any pair of factors."""
    bases = ([np.linalg.qr(rows.T).Q for rows in pair] for pair in pairs)
    return min(float(np.linalg.svdvals(first.T @ second)[-1]) for first, second in bases)
