"""The parameters and labels of a distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from math import prod
from typing import Any, Literal

import numpy as np

from ..covariance.base import Covariance
from ..covariance.kronecker import build_differentiable_covariance
from ..data.chunked import load_values
from ..data.frame import Frame
from ..data.stack import Stack, stack_for_model
from ..errors import InputError
from ..estimation.identifiability import UnidentifiedParameters
from ..families.base import Family
from ..families.normal import NORMAL
from ..linalg import Array, check_dense_size, is_on_device, move_to_device
from ..missing.evaluation import Evaluation


@dataclass(frozen=True, eq=False)
class DistributionRecord:
    """The state of a `TensorNormal` or a `TensorT`.

    Attributes:
        modes: The labels and the device of the results.
        input_modes: The labels that input is matched with. These are `modes`, plus the labels of
            the factors for the modes that have none.
        input_factors: The matrices or variances that the user passed. If None, the factors are
            presented normalized, each with its trace equal to its size.
        differentiable_parameters: The mean, the scale and the factors as PyTorch tensors, if any
            of them requires a gradient.
        unlinked_slices: By mode, the slices outside the largest linked block of observed cells.
            Their entries in the factor are arbitrary, although the product of the factors is not.
    """

    mean: Array
    covariance: Covariance
    modes: Frame
    input_modes: Frame
    family: Family = NORMAL
    unidentified: UnidentifiedParameters = field(default_factory=UnidentifiedParameters)
    input_factors: Sequence[Array] | None = None
    differentiable_parameters: Sequence[Array] = ()
    unlinked_slices: Mapping[int, Array] = field(default_factory=dict)

    @cached_property
    def factor_multipliers(self) -> list[float]:
        """By mode, the presented factor divided by the stored one."""
        if self.input_factors is not None:
            return [1.0] * len(self.input_factors)
        return [
            1 / float(factor.compute_variances().mean(where=~self._get_unknown_slices(mode)))
            for mode, factor in enumerate(self.covariance.separable_part.factors)
        ]

    def _get_unknown_slices(self, mode: int) -> Array:
        return self.unidentified.slices.get(mode, np.False_) | self.unlinked_slices.get(
            mode, np.False_
        )

    @property
    def scale(self) -> float:
        """The scale that goes with the presented factors."""
        return float(self.covariance.separable_part.scale) / prod(self.factor_multipliers)

    @cached_property
    def masked_mean(self) -> Array:
        """The mean, with NaN also at the cells whose noise is unidentified."""
        if self.input_factors is not None:
            return self.mean
        return np.where(
            self.unidentified.build_unknown_variance_mask(self.modes.shape), np.nan, self.mean
        )

    def build_factor_matrix(self, mode: int) -> Array:
        """Return the presented factor of `mode` as a dense matrix, NaN where it is unidentified."""
        if self.input_factors is not None:
            factor = self.input_factors[mode].astype(np.float64)
            if factor.ndim == 2:
                return factor
            check_dense_size(len(factor), "This factor", "Use the variances that were given.")
            return np.diag(factor)
        slice_mask = self._get_unknown_slices(mode)
        pair_mask = self.unidentified.pairs.get(mode, False)
        matrix = (
            self.covariance.separable_part.factors[mode].build_matrix()
            * self.factor_multipliers[mode]
        )
        return np.where(pair_mask | np.logical_or.outer(slice_mask, slice_mask), np.nan, matrix)

    def compute_variances(self) -> Array:
        """Return the diagonal of the covariance, NaN where it is unidentified."""
        is_unknown = self.unidentified.build_unknown_variance_mask(self.modes.shape)
        return np.where(is_unknown, np.nan, self.covariance.compute_deviations() ** 2)

    def build_dense_covariance(self, order: Literal["F", "C"]) -> Array:
        """Return the covariance of the cells in `order`, NaN where a factor is unidentified."""
        shape, size = self.modes.shape, prod(self.modes.shape)
        modes = range(len(shape))
        first, *remaining = map(self.build_factor_matrix, modes if order == "C" else modes[::-1])
        product = reduce(np.kron, remaining, first * self.scale)
        if self.covariance.is_separable:
            return product
        dense = self.covariance.apply(np.eye(size).reshape(size, *shape)).reshape(size, size)
        indices = np.arange(size).reshape(shape).ravel(order)
        dense = dense[np.ix_(indices, indices)]
        return np.where(np.isnan(product), np.nan, (dense + dense.T) / 2)

    def stack_input(self, data: Any, argument_name: str) -> Stack:
        """Stack `data`. Results go to its device or, if it has none, to that of the parameters."""
        stack = stack_for_model(self.input_modes, data, argument_name)
        return (
            stack.with_device(self.modes.device_array)
            if stack.frame.device_array is None
            else stack
        )

    def evaluate_data(self, data: Any) -> Evaluation:
        return Evaluation(
            self.stack_input(data, "x"),
            self.masked_mean,
            self.covariance,
            self.modes.names,
            self.unidentified.pairs,
            self.family,
        )

    def evaluate_differentiably(self, data: Any) -> Evaluation:
        """Like `evaluate_data`, but keep the results in the parameters' PyTorch graph."""
        evaluation = self.evaluate_data(data)
        if not self.differentiable_parameters:
            return evaluation
        stack, (mean, scale, *factors) = evaluation.stack, self.differentiable_parameters
        if stack.frame.is_labeled:
            raise InputError(
                "A labeled result cannot be differentiated. Pass x as a plain array, or "
                "detach the parameters."
            )
        values = stack.values
        if not is_on_device(values):
            values = load_values(values, "Differentiating")
        matrices = [
            factor if factor.ndim == 2 else factor * move_to_device(np.eye(size), mean)
            for factor, size in zip(factors, self.modes.shape, strict=True)
        ]
        covariance = build_differentiable_covariance(
            self.covariance.require_separable("PyTorch"), matrices, scale
        )
        return replace(
            evaluation,
            stack=replace(stack, values=move_to_device(values, mean)),
            differentiable_parameters=(mean, covariance),
        )
