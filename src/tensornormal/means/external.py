"""A mean that other software fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..data.covariates import align_to_data
from ..data.frame import is_labeled
from ..data.stack import Stack
from ..errors import InputError
from ..linalg import Array
from .base import KnownMean
from .counting import count_low_rank_residual_fibers
from .decompositions import Reconstruction, reconstruct_decomposition
from .factorization import Factorization

REFIT_DESCRIPTION = "The result of refit"


@register
@dataclass(eq=False)
class ExternalMean(KnownMean):
    """A mean that other software fitted to this data.

    Attributes:
        count: The number of parameters, or 0 if it is unknown.
        refit_function: Maps stacked data to its fitted array, if the user gave a refit function.
        ranks: The rank of each mode, if it is known.
        factorization: The CP or Tucker factors of `array`, if they are known.
    """

    count: int = 0
    refit_function: RefitFunction | None = None
    ranks: Sequence[int] = ()
    factorization: Factorization | None = None

    is_linear = False
    maximizes_likelihood = False
    can_batch = False  # a failure of the user's function would repeat its calls for the batch

    record_kind = "external"
    record_keys = ("array", "name", "is_shared", "count", "ranks", "factorization")

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        if self.refit_function is None:
            return self
        is_batch = data.ndim > len(covariance.shape) + 1
        array = (
            np.stack([*map(self.refit_function, data)]) if is_batch else self.refit_function(data)
        )
        return replace(self, array=array, factorization=None)

    def count_parameters(self, covariance: Covariance) -> int:
        return self.count

    def count_residual_fibers(self, shape: Sequence[int], mode: int) -> int | None:
        return (
            count_low_rank_residual_fibers(shape, self.ranks, mode)
            if len(self.ranks) == len(shape)
            else None
        )

    def can_refit(self, is_weighted: bool) -> bool:
        return self.refit_function is not None and not is_weighted

    def with_refit_function(self, refit: Callable[[Any], Any], data: Stack) -> Self:
        return replace(self, refit_function=wrap_refit_function(refit, data))


@dataclass(frozen=True, eq=False)
class RefitFunction:
    """The user's `function`, adapted to stacked arrays that have the axes of `layout`."""

    function: Callable[[Any], Any]
    layout: Stack

    def __call__(self, values: Array) -> Array:
        tensor = self.decompose_values(values).tensor
        return align_to_data(tensor, self.layout, REFIT_DESCRIPTION)[0]

    def decompose_values(self, values: Array) -> Reconstruction:
        result = self.function(self.layout.restore_layout(values.astype(np.float64)))
        return reconstruct_decomposition(result, self.layout)


def wrap_refit_function(refit: Callable[[Any], Any], data: Stack) -> RefitFunction:
    """Adapt the user's function `refit` to take and return stacked arrays."""
    if not callable(refit):
        raise InputError(f"refit must be a function from data to its decomposition: {refit!r}")
    return RefitFunction(refit, replace(data, values=np.broadcast_to(0.0, data.values.shape)))


def align_factorization(
    factorization: Factorization | None, tensor: Any, data: Stack
) -> Factorization | None:
    """Reorder the modes and slices of `factorization` as `align_to_data` reorders its `tensor`."""
    if factorization is None:
        return None
    indices = np.arange(tensor.size).reshape(tensor.shape)
    source = tensor.copy(data=indices) if is_labeled(tensor) else indices
    indices = align_to_data(source, data, "The external decomposition")[0].astype(int)
    modes, slice_orders = {}, []
    for axis in range(indices.ndim):
        # Along a fiber, only the index of the corresponding mode of `tensor` varies.
        fiber = np.moveaxis(indices, axis, -1)[(0,) * (indices.ndim - 1)]
        cells = np.array(np.unravel_index(fiber, tensor.shape))
        if len(fiber) > 1:
            modes[axis] = int(np.ptp(cells, axis=1).argmax())
        slice_orders.append(cells[modes[axis]] if axis in modes else [0])
    singletons = (mode for mode, size in enumerate(tensor.shape) if size == 1)
    permuted = factorization.permute_modes(
        [modes[axis] if axis in modes else next(singletons) for axis in range(indices.ndim)]
    )
    pairs = zip(permuted.factors, slice_orders, strict=True)
    return replace(permuted, factors=[rows[:, order].astype(np.float64) for rows, order in pairs])
