"""Marginalize an autoregression over the steps of its grid that have no slice."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from ...linalg import Array, take_slices
from ...linalg.banded import (
    compute_inverse_bands,
    factorize_bands,
    multiply_bands,
    reverse_bands,
    solve_bands,
    solve_factorized_bands,
)
from .levinson import Predictors
from .subset import pad_slices


class AbsentSteps:
    """The products of the correlation matrix at the steps `present`, by banded solves only.

    Let W be the whitener of the whole grid, P = Wᵀ W, and a the absent steps. Filling those with
    their conditional means and applying W gives a vector z with the right norm, but with an entry
    for each step. A block Householder reflection moves z into the present entries. It amounts to
    subtracting (R + W_aa)⁻¹ z_a from the filled steps, for the lower-triangular R with Rᵀ R = P_aa.
    """

    def __init__(self, present: Array, predictors: Predictors) -> None:
        self.present, self.predictors, self.order = present, predictors, predictors.order
        self.grid_size = int(present[-1]) + 1
        self.absent = np.delete(np.arange(self.grid_size), present)

    def _compute_lags(self, width: int) -> Array:
        """Return the lag of each entry in the `width` bands of a matrix on the absent steps."""
        rows = np.arange(width + 1)[:, None] + np.arange(len(self.absent))
        return np.append(self.absent, self.grid_size)[rows.clip(max=len(self.absent))] - self.absent

    @cached_property
    def _lags(self) -> Array:
        return self._compute_lags(self.order)

    def _build_precision(self, predictors: Predictors) -> Array:
        return predictors.compute_precision_entries(self.absent, self._lags, self.grid_size)

    @cached_property
    def _root(self) -> Array:
        return factorize_bands(self._build_precision(self.predictors))

    @cached_property
    def _whitener(self) -> Array:
        return self.predictors.build_whitener(self.grid_size)

    @cached_property
    def _reflector(self) -> Array:
        """The bands of R + W_aa."""
        root = reverse_bands(factorize_bands(reverse_bands(self._build_precision(self.predictors))))
        return root + self.predictors.compute_whitener_entries(
            self.absent, self._lags, self.grid_size
        )

    def compute_log_det(self, predictors: Predictors) -> Array:
        """Return the log-determinant of P_aa under `predictors`."""
        return 2 * np.log(factorize_bands(self._build_precision(predictors))[..., 0, :]).sum(-1)

    def compute_log_dets(self, points: Array) -> Array:
        """Apply `compute_log_det` to each of the `points` on axis -2. A failure gives infinity."""
        log_dets = np.full(points.shape[:-1], np.inf)
        for index in range(points.shape[-2]):
            with suppress(np.linalg.LinAlgError):
                log_dets[..., index] = self.compute_log_det(Predictors(points[..., index, :]))
        return log_dets

    def take_present(self, x: Array, axis: int) -> Array:
        return take_slices(x, self.present, axis)

    def pad_present(self, x: Array, axis: int) -> Array:
        return pad_slices(x, self.present, self.grid_size, axis)

    def _pad_absent(self, x: Array, axis: int) -> Array:
        return pad_slices(x, self.absent, self.grid_size, axis)

    def _apply_precision(self, x: Array, axis: int) -> Array:
        whitened = multiply_bands(x, self._whitener, axis)
        return multiply_bands(whitened, self._whitener, axis, transposed=True)

    def _solve_absent(self, x: Array, axis: int) -> Array:
        """Apply the inverse of P_aa to the absent steps of `x`, and set the others to zero."""
        solution = solve_factorized_bands(take_slices(x, self.absent, axis), self._root, axis)
        return self._pad_absent(solution, axis)

    def fill_grid(self, x: Array, axis: int) -> Array:
        """Return `x` on the whole grid, with the conditional means at the absent steps."""
        padded = self.pad_present(x, axis)
        return padded - self._solve_absent(self._apply_precision(padded, axis), axis)

    def whiten(self, x: Array, axis: int) -> Array:
        z = multiply_bands(self.fill_grid(x, axis), self._whitener, axis)
        shift = solve_bands(take_slices(z, self.absent, axis), self._reflector, axis)
        z = z - multiply_bands(self._pad_absent(shift, axis), self._whitener, axis)
        return self.take_present(z, axis)

    def _reflect_transposed(self, z: Array, axis: int) -> Array:
        """Apply the transpose of the map by which `whiten` removes the absent entries."""
        padded = self.pad_present(z, axis)
        product = multiply_bands(padded, self._whitener, axis, transposed=True)
        shift = solve_bands(take_slices(product, self.absent, axis), self._reflector, axis, True)
        return padded - self._pad_absent(shift, axis)

    def colorize(self, z: Array, axis: int) -> Array:
        x = solve_bands(self._reflect_transposed(z, axis), self._whitener, axis)
        return self.take_present(x, axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        x = multiply_bands(self._reflect_transposed(z, axis), self._whitener, axis, transposed=True)
        return self.take_present(x - self._apply_precision(self._solve_absent(x, axis), axis), axis)

    def compute_conditional_covariance(self) -> Array:
        """Return the bands, on the whole grid, of the covariance given the present steps."""
        bands = np.zeros((self.order + 1, self.grid_size))
        is_in_band = (self._lags <= self.order) & (self.absent + self._lags < self.grid_size)
        columns = np.broadcast_to(self.absent, self._lags.shape)[is_in_band]
        bands[self._lags[is_in_band], columns] = compute_inverse_bands(self._root)[is_in_band]
        return bands

    def compute_precision_losses(self) -> Array:
        """Return the diagonal of P_pa P_aa⁻¹ P_ap, for the present steps p."""
        # A present step is coupled to at most this many absent ones, which are consecutive.
        count = min(2 * self.order, len(self.absent))
        first = np.searchsorted(self.absent, self.present - self.order)
        indices = first.clip(max=len(self.absent) - count) + np.arange(count)[:, None]
        neighbors = self.absent[indices]
        couplings = self.predictors.compute_precision_entries(
            np.minimum(neighbors, self.present), abs(neighbors - self.present), self.grid_size
        )
        inverse = compute_inverse_bands(
            np.concat([self._root, np.zeros_like(self._root[..., 1:, :])], axis=-2)
        )
        return sum(
            (2 if lag else 1)
            * (
                couplings[..., lag:, :]
                * couplings[..., : count - lag, :]
                * inverse[..., lag, :][..., indices[: count - lag]]
            ).sum(axis=-2)
            for lag in range(count)
        )

    def compute_precision_bandwidth(self) -> int:
        """Return the bandwidth of the marginal precision.

        Absent steps within `order` of each other form a chain, which couples all its neighbors.
        """
        breaks = np.flatnonzero(np.diff(self.absent) > self.order)
        starts, ends = self.absent[np.append(0, breaks + 1)], self.absent[np.append(breaks, -1)]
        first = np.searchsorted(self.present, starts - self.order)
        stop = np.searchsorted(self.present, ends + self.order, "right")
        return max(int((stop - first).max()) - 1, self.order)
