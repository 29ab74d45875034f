"""The linear predictors of a stationary autoregression, from its partial autocorrelations."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...linalg import TINY, Array

# A preliminary estimate stays this far within the stationary region.
MAX_INITIAL_PARTIAL_CORRELATION = 0.9999


def _extend_polynomial(polynomial: Array) -> tuple[Array, Array]:
    """Return u and v such that the next order's polynomial is u - v times its last coefficient."""
    padded = np.concat([polynomial, 0 * polynomial[..., :1]], axis=-1)
    return padded, padded[..., ::-1]


def estimate_partial_correlations(statistic: Array) -> Array:
    """Minimize the quadratic form of `statistic` in one order after another."""
    polynomial, correlations = np.ones((*statistic.shape[:-2], 1)), []
    for size in range(2, statistic.shape[-1] + 1):
        forward, backward = _extend_polynomial(polynomial)
        product = np.matvec(statistic[..., :size, :size], backward)
        cross_product, square = np.vecdot(forward, product), np.vecdot(backward, product)
        divisor = np.maximum(square, abs(cross_product) / MAX_INITIAL_PARTIAL_CORRELATION + TINY)
        correlations.append(np.nan_to_num(cross_product / divisor))
        polynomial = forward - correlations[-1][..., None] * backward
    return np.stack(correlations, axis=-1)


class Predictors:
    """A process with variance 1 and the partial autocorrelations tanh(`linked_parameters`).

    Attributes:
        log_variances: For each order from 0, the log-variance of the error of its predictor.
        polynomial: 1, followed by the negated coefficients of the predictor of the highest order.
    """

    def __init__(self, linked_parameters: Array) -> None:
        self.linked_parameters, self.order = linked_parameters, linked_parameters.shape[-1]
        log_cosh = np.logaddexp(linked_parameters, -linked_parameters) - np.log(2)
        self.log_variances = np.cumulative_sum(-2 * log_cosh, axis=-1, include_initial=True)
        for polynomial in self._generate_polynomials():
            self.polynomial = polynomial

    def _generate_polynomials(self) -> Iterator[Array]:
        """Yield the polynomial of each order from 0, by the Levinson-Durbin recursion."""
        correlations = np.tanh(self.linked_parameters)
        yield (polynomial := np.ones((*correlations.shape[:-1], 1)))
        for index in range(self.order):
            forward, backward = _extend_polynomial(polynomial)
            yield (polynomial := forward - correlations[..., index, None] * backward)

    @cached_property
    def _normalized_polynomial(self) -> Array:
        return self.polynomial * np.exp(-self.log_variances[..., -1:] / 2)

    def compute_log_det(self, size: int) -> Array:
        """Return the log-determinant of the correlation matrix of `size` consecutive steps."""
        initial_terms = self.log_variances[..., :-1].sum(axis=-1)
        return initial_terms + (size - self.order) * self.log_variances[..., -1]

    def compute_quadratic_form(self, statistic: Array) -> Array:
        polynomial = self._normalized_polynomial
        return np.vecdot(polynomial, np.matvec(statistic, polynomial))

    def compute_whitener_entries(self, columns: Array, lags: Array, size: int) -> Array:
        """Return the entries (`columns` + `lags`, `columns`) of the whitener of `size` steps."""
        # Row k has the whitening filter of order k. The last column is for the longer lags.
        table = np.zeros((*self.log_variances.shape, self.order + 2))
        for order, polynomial in enumerate(self._generate_polynomials()):
            table[..., order, : order + 1] = polynomial
        table *= np.exp(-self.log_variances[..., None] / 2)
        rows = columns + lags
        lags = np.where(rows < size, np.minimum(lags, self.order + 1), self.order + 1)
        return table[..., np.minimum(rows, self.order), lags]

    def build_whitener(self, size: int) -> Array:
        """Return the bands of the whitener of `size` consecutive steps."""
        lags = np.arange(self.order + 1)[:, None]
        return self.compute_whitener_entries(np.arange(size), lags, size)

    def compute_precision_entries(self, columns: Array, lags: Array, size: int) -> Array:
        """Return the entries (`columns` + `lags`, `columns`) of the precision of `size` steps.

        By the Gohberg-Semencul formula, an entry is the polynomial's autocovariance at its lag,
        without the terms that would reach past either end of the series.
        """
        polynomial, order = self._normalized_polynomial, self.order
        padded = np.concat([polynomial, np.zeros_like(polynomial), 0 * polynomial[..., :1]], -1)
        shifted = padded[..., np.arange(order + 2)[:, None] + np.arange(order + 1)]
        partial_sums = (polynomial[..., None, :] * shifted).cumsum(axis=-1)
        remaining = size - 1 - columns - lags
        lags = np.where(remaining >= 0, np.minimum(lags, order + 1), order + 1)
        return (
            partial_sums[..., lags, np.minimum(columns, order)]
            + partial_sums[..., lags, remaining.clip(0, order)]
            - partial_sums[..., lags, order]
        )
