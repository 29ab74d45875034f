"""The base class of the distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, Literal, Self

import numpy as np

from ..covariance.density import draw_noise
from ..covariance.kronecker import Kronecker
from ..data.frame import Frame, PerModeArrays, Tensor
from ..data.labels import get_axis_names
from ..data.missing_codes import check_cells, is_finite
from ..data.mode_entries import assign_to_modes
from ..data.validation import (
    as_read_only,
    parse_generator,
    parse_integer,
    parse_positive_number,
    read_finite_numbers,
    stack_device_arrays,
)
from ..errors import InputError
from ..linalg import (
    Array,
    apply_blockwise,
    as_contiguous,
    check_dense_size,
    detach,
    get_namespace,
    is_on_device,
    move_to_device,
    requires_gradient,
    subtract_float64,
)
from ..naming import format_shape
from ..results.conditional import ConditionalRecord
from ..results.distribution import DistributionRecord
from ..results.summary import escape_control_characters
from .conditional import Conditional
from .covariances import build_factor, get_factor_labels, read_factor


class EllipticalDistribution:
    """The methods that the tensor-normal and the tensor-t distributions share."""

    def __init__(
        self, mean: Any, covariances: Sequence[Any] | Mapping[Any, Any], scale: float = 1.0
    ) -> None:
        # `from_record` passes a record, whose parameters are already validated, as `mean`.
        is_record = isinstance(mean, DistributionRecord)
        self.record: DistributionRecord = (
            mean if is_record else _parse_parameters(mean, covariances, scale)
        )

    @classmethod
    def from_record(cls, record: DistributionRecord) -> Self:
        return cls(record, ())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self.record.modes.shape

    @property
    def mean(self) -> Tensor:
        """The mean of one observation."""
        return self.record.modes.wrap_array(self.record.mean)

    @property
    def covariances(self) -> Sequence[Tensor]:
        """The factors in mode order, each built as a dense matrix when it is accessed.

        Raises:
            InputError: If the covariance is not separable. `terms` then has the factors.
        """
        record, modes = self.record, self.record.modes
        if self.nonseparable:
            raise InputError(
                f"This covariance is not one Kronecker product ({', '.join(self.nonseparable)}), "
                "so no factors describe it. Use terms[0].covariances for those of its first "
                "product, variances for its diagonal, or dense_covariance() for all of it."
            )
        return PerModeArrays(
            modes,
            lambda mode: modes.build_matrix_frame(mode).wrap_array(
                record.build_factor_matrix(mode)
            ),
        )

    @property
    def scale(self) -> float:
        """The variance that multiplies the product of the factors, in the first of `terms`."""
        return self.record.scale

    @property
    def nonseparable(self) -> tuple[str, ...]:
        """The extensions of the covariance beyond one Kronecker product."""
        return tuple(self.record.covariance.describe_extensions())

    @property
    def terms(self) -> list[Self]:
        """The Kronecker products from which the covariance is built, each with a zero mean.

        A nugget or a second term gives two. Cell variances and a core transform their sum.
        """
        record = replace(self.record, mean=as_read_only(np.zeros(self.shape)))
        terms = record.covariance.list_terms()
        return [self.from_record(replace(record, covariance=term)) for term in terms]

    @property
    def variances(self) -> Tensor:
        """The diagonal of the covariance, shaped like one observation."""
        return self.record.modes.wrap_array(self.record.compute_variances())

    def logpdf(self, x: Any) -> Tensor:
        """Return the log-density of each observation's observed cells.

        Outside the support it is minus infinity, with a warning. PyTorch can differentiate it.
        """
        evaluation = self.record.evaluate_differentiably(x)
        return evaluation.stack.wrap_observation_values(evaluation.compute_log_densities())

    def mahalanobis_squared(self, x: Any) -> Tensor:
        """Return the squared norm Q of each whitened observation; infinite outside the support."""
        evaluation = self.record.evaluate_differentiably(x)
        return evaluation.stack.wrap_observation_values(evaluation.compute_squared_norms())

    def condition(self, x: Any) -> Conditional:
        """Return the distribution of the missing cells of `x`, given its observed cells."""
        return Conditional(ConditionalRecord.from_user_data(self.record.evaluate_data(x)))

    def sample(self, n: int = 1, rng: Any = None) -> Tensor:
        """Draw `n` observations, stacked on a new first axis. `rng` is a seed or a Generator."""
        record, count, generator = self.record, parse_integer(n, "n", 0), parse_generator(rng)
        draws = draw_noise(count, record.covariance, generator)
        draws = record.family.scale_noise(draws, 1, generator)
        draws += record.masked_mean
        return record.modes.with_axis("draw", count).wrap_array(draws)

    def whiten(self, x: Any) -> Tensor:
        """Subtract the mean, and apply each factor's symmetric inverse root.

        Missing cells are first set to their conditional mean. The squared norm is then Q, but the
        cells are not independent.
        """
        evaluation = self.record.evaluate_data(x).load_into_memory("Whitening")
        apply_root = self.record.covariance.apply_symmetric_root
        filled = evaluation.condition_residual().filled
        return evaluation.stack.restore_layout(
            apply_blockwise(lambda block, rows: apply_root(block, True), filled, filled)
        )

    def colorize(self, z: Any) -> Tensor:
        """Apply the inverse of `whiten`."""
        record, stack = self.record, self.record.stack_input(z, "z")
        stack = stack if is_on_device(stack.values) else stack.load_values("Colorizing")
        if not is_finite(stack.values):
            check_cells(stack, lambda z: ~np.isfinite(z), "z", "Whitened values must be finite.")

        def colorize_block(block: Array, rows: slice) -> Array:
            noise = record.covariance.apply_symmetric_root(as_contiguous(block, "float64"), False)
            return subtract_float64(noise, -record.masked_mean)

        return stack.restore_layout(apply_blockwise(colorize_block, detach(stack.values)))

    def normalized(self) -> Self:
        """Return the same distribution, with the trace of each factor equal to its size."""
        return self.from_record(replace(self.record, input_factors=None))

    def dense_covariance(self, order: Literal["F", "C"] = "F") -> Array:
        """Return the covariance of `x.ravel(order)`. With "F" the first mode varies fastest."""
        if order not in ("F", "C"):
            raise InputError(f'order must be "F" or "C", not {order!r}.')
        check_dense_size(prod(self.shape), "The dense covariance", "Work with the factors instead.")
        dense = self.record.build_dense_covariance(order)
        return move_to_device(dense, self.record.modes.device_array)

    def __repr__(self) -> str:
        modes, family = self.record.modes, self.record.family
        structures = ", ".join(
            factor.describe() for factor in self.record.covariance.separable_part.factors
        )
        dims = f" ({', '.join(modes.names.dims)})" if modes.dims else ""
        shape = format_shape(self.shape)
        df = f"; df {family.df:.4g}" if family.is_heavy_tailed else ""
        structures = " + ".join([structures, *self.nonseparable])
        return escape_control_characters(
            f"<{type(self).__name__} {shape}{dims}: {structures}; scale {self.scale:.4g}{df}>"
        )


def _parse_parameters(mean: Any, covariances: Any, scale: float) -> DistributionRecord:
    mean_values, modes = read_finite_numbers(mean, "The mean")
    if not mean_values.ndim:
        raise InputError("The mean is a single number. Give it the shape of one observation.")
    entries = assign_to_modes(covariances, modes)
    matrices = [read_factor(entry, modes, mode) for mode, entry in enumerate(entries)]
    parameters = [*map(stack_device_arrays, (mean, scale, *entries))]
    if device_arrays := [*filter(is_on_device, parameters)]:
        modes = modes.with_device(Frame.from_array(device_arrays[0], device_arrays[0]).device_array)
    differentiable_parameters = []
    if any(map(requires_gradient, parameters)):
        differentiable_parameters = [
            _copy_to_device(parameter if requires_gradient(parameter) else values, modes)
            for parameter, values in zip(parameters, [mean_values, scale, *matrices], strict=True)
        ]
    factors = [build_factor(matrix, modes, mode) for mode, matrix in enumerate(matrices)]
    return DistributionRecord(
        mean=as_read_only(mean_values.astype(np.float64, order="C")),
        covariance=Kronecker(tuple(factors), parse_positive_number(scale, "scale")),
        modes=modes,
        input_modes=_add_factor_labels(modes, entries),
        input_factors=matrices,
        differentiable_parameters=differentiable_parameters,
    )


def _add_factor_labels(modes: Frame, factors: Sequence[Any]) -> Frame:
    """Return `modes`, with the labels of `factors` on the modes that have none."""
    sources = {
        mode: (get_axis_names(factor)[0], labels)
        for mode, factor in enumerate(factors)
        if modes.get_labels(mode) is None and (labels := get_factor_labels(factor)) is not None
    }
    return modes.fill_labels(sources) if sources else modes


def _copy_to_device(parameter: Any, modes: Frame) -> Array:
    """Return a float64 copy on the device of `modes`, independent of changes to `parameter`."""
    xp = get_namespace(modes.device_array)
    return xp.astype(
        move_to_device(parameter, modes.device_array, xp.float64), xp.float64, copy=True
    )
