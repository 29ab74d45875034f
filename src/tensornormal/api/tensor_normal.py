"""The tensor-normal distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from typing import Any

import numpy as np

from ..covariance.density import compute_entropy, compute_squared_norms
from ..covariance.divergence import compute_kl_divergence
from ..covariance.factors.subset import embed_factor
from ..covariance.gradient import compute_factor_gradient, compute_scatter
from ..covariance.kronecker import Kronecker
from ..data.frame import Frame, PerModeArrays, Tensor
from ..data.stack import stack_for_model
from ..errors import InputError
from ..linalg import Array, get_namespace, to_numpy
from ..missing.results import ConditioningOutputs, ConditioningResult
from .distribution import EllipticalDistribution


@dataclass(frozen=True)
class Gradient:
    """The gradient of a summed log-density.

    Attributes:
        mean: Shaped like the mean.
        covariances: For each mode a symmetric G: a symmetric change dC adds `(G * dC).sum()`.
        scale: The derivative in the scale.
    """

    mean: Tensor
    covariances: Sequence[Tensor]
    scale: float


class TensorNormal(EllipticalDistribution):
    """A Gaussian tensor whose covariance is a scale times one factor for each mode.

    Methods take `x` of shape `(..., *shape)`. Labeled input is matched by name and coordinate.
    NaN or a mask marks a cell as unobserved.

    Args:
        mean: One observation's mean. If it is labeled, so are the results.
        covariances: A factor for each axis of the mean, as a sequence, or as a dict by mode. A
            factor is a positive semi-definite matrix, a vector of variances or one variance.
        scale: A variance that multiplies the product of the factors.
    """

    def scatter(self, x: Any, mode: int | str) -> Tensor:
        """Sum y yᵀ over the fibers y of `mode`, whitened by the scale and every other factor.

        With missing cells, return the conditional expectation of that sum.
        """
        mode_index = self.record.modes.find_axis(mode)
        result, modes = self._condition_residual(x)
        scatter = self._compute_scatter(result, mode_index)
        return modes.build_matrix_frame(mode_index).wrap_array(
            scatter * self.record.factor_multipliers[mode_index]
        )

    def gradient(self, x: Any) -> Gradient:
        """Return the gradient of `logpdf(x).sum()` in the mean, each factor and the scale."""
        result, modes = self._condition_residual(x)
        covariance = self.record.covariance.require_separable("The gradient")

        def compute_mode_gradient(mode: int) -> Tensor:
            factor, scatter = covariance.factors[mode], self._compute_scatter(result, mode)
            fiber_count = len(result.dimensions) * covariance.rank / factor.rank
            gradient = compute_factor_gradient(factor, scatter, fiber_count)
            return modes.build_matrix_frame(mode).wrap_array(
                gradient / self.record.factor_multipliers[mode]
            )

        norms = to_numpy(compute_squared_norms(result.filled, np.zeros(()), covariance))
        residual_sum = get_namespace(result.filled).sum(result.filled, axis=0)
        return Gradient(
            mean=modes.wrap_array(covariance.solve(residual_sum)),
            covariances=PerModeArrays(self.record.modes, compute_mode_gradient),
            scale=float((norms - result.dimensions).sum()) / (2 * self.scale),
        )

    def entropy(self) -> float:
        """Return the differential entropy in nats, on the support."""
        return nan if self.record.unidentified.slices else compute_entropy(self.record.covariance)

    def kl_divergence(self, other: TensorNormal) -> float:
        """Return KL(self ‖ other) in nats; infinite if the supports differ."""
        if not isinstance(other, TensorNormal) or len(other.shape) != len(self.shape):
            raise InputError(f"The other must be a TensorNormal of shape {self.shape}: {other!r}.")
        record, other_record = self.record, other.record
        other_mean = other_record.input_modes.with_device(None).wrap_array(other_record.mean)
        stack = stack_for_model(record.input_modes, other_mean, "The other distribution")
        first, second = (
            each.covariance.require_separable("The divergence") for each in (record, other_record)
        )
        factors = [second.factors[axis] for axis in stack.mode_axes]
        for mode, indices in stack.slice_orders.items():
            factors[mode] = embed_factor(factors[mode], np.argsort(indices), len(indices))
        aligned = Kronecker(tuple(factors), second.scale, second.support_tolerance)
        return compute_kl_divergence(record.mean - stack.values[0], first, aligned)

    def _condition_residual(self, x: Any) -> tuple[ConditioningResult, Frame]:
        """Return the residual of `x` given its observed cells, and the modes on its device."""
        evaluation = self.record.evaluate_data(x).load_into_memory("The scatter or the gradient")
        modes = self.record.modes.with_device(evaluation.stack.frame.device_array)
        return evaluation.condition_residual(ConditioningOutputs(scatter=True)), modes

    def _compute_scatter(self, result: ConditioningResult, mode: int) -> Array:
        scatter = compute_scatter(
            result.filled, self.record.covariance.require_separable("The scatter"), mode
        )
        if result.scatter is None:
            return scatter
        return scatter + result.scatter.compute_mode_scatter(mode)
