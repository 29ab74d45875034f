"""A factor on some of a mode's slices. The others have no variance."""

from collections.abc import Callable, Iterator
from functools import cached_property
from types import MappingProxyType
from typing import Self

import numpy as np

from ...components import Parameter, register
from ...data.coordinates import Slices
from ...linalg import Array, broadcast_along_axis, cast_like, get_namespace, take_slices
from .base import CorrelationFunction, Factor, FactorUpdate, PrecisionBand, UniformPrecision


def pad_slices(x: Array, indices: Array, size: int, axis: int) -> Array:
    """Return `size` slices along `axis`: those of `x` at `indices`, and zeros elsewhere."""
    source_indices = np.full(size, len(indices))
    source_indices[indices] = np.arange(len(indices))
    zero = cast_like(np.zeros((*x.shape[:axis], 1, *x.shape[axis:][1:])), x)
    return take_slices(get_namespace(x).concat([x, zero], axis=axis), source_indices, axis)


def sort_slices(keys: Array, build_factor: Callable[[Array], Factor]) -> Factor:
    """Return a factor on slices with the `keys`, given `build_factor` of the sorting order."""
    order = np.argsort(keys, kind="stable")
    return embed_factor(build_factor(order), order, len(order))


def embed_factor(
    inner: Factor, active_indices: Array, size: int, unobserved_mask: Array = False
) -> Factor:
    """Embed `inner` at `active_indices`, which may have any order, in a mode of `size` slices."""
    if len(active_indices) < size:
        return SubsetFactor(inner, active_indices, size, unobserved_mask)
    is_sorted = (np.diff(active_indices) > 0).all()
    return inner if is_sorted else PermutedFactor(inner, active_indices, size, False)


@register
class SubsetFactor(Factor):
    """Applies `inner` to the slices at `active_indices`, and returns zeros for the others.

    The slices in `unobserved_mask` were dropped for lack of data, so any value in them is within
    the support.
    """

    record_kind, record_keys = "sliced", ("inner", "kept", "size", "unseen")
    record_attributes = MappingProxyType({"kept": "active_indices", "unseen": "unobserved_mask"})

    def __init__(
        self, inner: Factor, active_indices: Array, size: int, unobserved_mask: Array
    ) -> None:
        self.unobserved_mask = np.broadcast_to(unobserved_mask, size)
        self.inner, self.active_indices, self.size = inner, active_indices, size
        self.name, self.rank, self.log_det = inner.name, inner.rank, inner.log_det
        self.is_dense, self.has_variances = inner.is_dense, inner.has_variances
        self.maximizes_likelihood = inner.maximizes_likelihood
        self.is_uncorrelated, self.is_identity = inner.is_uncorrelated, inner.is_identity
        self.uses_slice_indices, self.shrinkage = inner.uses_slice_indices, inner.shrinkage
        self.has_local_update = inner.has_local_update
        self.working_cell_count = inner.working_cell_count

    def _with_inner(self, inner: Factor) -> Self:
        return type(self)(inner, self.active_indices, self.size, self.unobserved_mask)

    def _select_active(self, x: Array, axis: int) -> Array:
        return take_slices(x, self.active_indices, axis)

    def _pad_inactive(self, x: Array, axis: int) -> Array:
        return pad_slices(x, self.active_indices, self.size, axis)

    def whiten(self, x: Array, axis: int) -> Array:
        return self.inner.whiten(self._select_active(x, axis), axis)

    def colorize(self, z: Array, axis: int) -> Array:
        return self._pad_inactive(self.inner.colorize(z, axis), axis)

    def whiten_transposed(self, z: Array, axis: int) -> Array:
        return self._pad_inactive(self.inner.whiten_transposed(z, axis), axis)

    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        return self._pad_inactive(
            self.inner.apply_symmetric_root(self._select_active(x, axis), axis, inverse), axis
        )

    def apply(self, x: Array, axis: int) -> Array:
        return self._pad_inactive(self.inner.apply(self._select_active(x, axis), axis), axis)

    def standardize(self, x: Array, axis: int) -> Array:
        return self._pad_inactive(self.inner.standardize(self._select_active(x, axis), axis), axis)

    def unstandardize(self, z: Array, axis: int) -> Array:
        return self._pad_inactive(
            self.inner.unstandardize(self._select_active(z, axis), axis), axis
        )

    def compute_variances(self) -> Array:
        return self._pad_inactive(self.inner.compute_variances(), -1)

    def compute_precisions(self) -> Array:
        return self._pad_inactive(self.inner.compute_precisions(), -1)

    @cached_property
    def precision_matrix(self) -> Array:
        return self._pad_inactive(self._pad_inactive(self.inner.precision_matrix, -1), -2)

    def build_root_matrix(self) -> Array:
        return self._pad_inactive(self.inner.build_root_matrix(), -2)

    def with_device(self, device_array: Array) -> Self:
        return self._with_inner(self.inner.with_device(device_array))

    def project(self, x: Array, axis: int) -> Array:
        return super().project(x, axis) + x * broadcast_along_axis(self.unobserved_mask, axis, x)

    @cached_property
    def support_basis(self) -> Array | None:
        if self.rank + np.count_nonzero(self.unobserved_mask) == self.size:
            return None
        unobserved_basis = np.arange(self.size)[:, None] == np.flatnonzero(self.unobserved_mask)
        unobserved_basis = np.broadcast_to(
            unobserved_basis, self.batch_shape + unobserved_basis.shape
        )
        return np.concat([np.linalg.qr(self.build_root_matrix()).Q, unobserved_basis], axis=-1)

    def get_precision_band(self) -> PrecisionBand | None:
        band = self.inner.get_precision_band()
        return band and band._replace(indices=self.active_indices[band.indices])

    def get_uniform_precision(self) -> UniformPrecision | None:
        precision = self.inner.get_uniform_precision()
        return precision and precision._replace(indices=self.active_indices[precision.indices])

    def get_correlation_function(self) -> CorrelationFunction | None:
        function = self.inner.get_correlation_function()
        return function and function._replace(indices=self.active_indices[function.indices])

    def append_slices(self, slices: Slices) -> Factor:
        size = len(slices.indices)
        indices = np.concat([self.active_indices, np.arange(self.size, size)])
        inner = self.inner.append_slices(slices.select_slices(indices))
        unobserved_mask = np.pad(self.unobserved_mask, (0, size - self.size))
        return embed_factor(inner, indices, size, unobserved_mask)

    def restore_unobserved_slices(self) -> Factor:
        positions = np.union1d(self.active_indices, np.flatnonzero(self.unobserved_mask))
        inner = self.inner.extend_to(positions) if self.unobserved_mask.any() else None
        return self if inner is None else embed_factor(inner, positions, self.size)

    def describe(self) -> str:
        return self.inner.describe()

    @property
    def parameter_count(self) -> int:
        return self.inner.parameter_count

    @property
    def absorbs_white_noise(self) -> bool:
        return self.inner.absorbs_white_noise

    def list_parameters(self) -> Iterator[Parameter]:
        return super().list_parameters() if self.has_variances else self.inner.list_parameters()

    def contains_model(self, other: Factor) -> bool:
        """Compare the active parts. Both factors must have the same support."""
        return self.inner.contains_model(other.nonconstant_factor)

    @property
    def nonconstant_factor(self) -> Factor:
        return self.inner

    def count_effective_parameters(self) -> float:
        return self.inner.count_effective_parameters()

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        return self.inner.compute_statistic(
            x if self.is_dense else self._select_active(x, axis), axis, batch
        )

    def compute_expected_statistic(self, counts: Array) -> Array:
        return self.inner.compute_expected_statistic(counts)

    def compute_mean_square(self, statistic: Array) -> Array:
        return self.inner.compute_mean_square(statistic)

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        update = self.inner.update_parameters(statistic, free_scale)
        return update._replace(factor=self._with_inner(update.factor))

    def to_vector(self, origin: Self) -> Array:
        return self.inner.to_vector(origin.inner)

    def from_vector(self, vector: Array) -> Self:
        return self._with_inner(self.inner.from_vector(vector))


@register
class PermutedFactor(SubsetFactor):
    """Applies `inner` to all slices, in the order `active_indices`."""

    record_kind = "permuted"

    def extend_to(self, positions: Array) -> Factor | None:
        return self.inner.extend_to(positions)

    def contains_model(self, other: Factor) -> bool:
        if isinstance(other, PermutedFactor):
            has_same_order = np.array_equal(self.active_indices, other.active_indices)
            return has_same_order and self.inner.contains_model(other.inner)
        # The order of the slices matters to every other structure that has parameters.
        return other.is_identity and self.inner.contains_model(other)

    @property
    def nonconstant_factor(self) -> Factor:
        return self
