"""Evaluate a model on observations, which may have missing cells."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, starmap
from math import isfinite
from pathlib import Path

import numpy as np

from ..covariance.base import Covariance
from ..covariance.density import compute_squared_norms
from ..covariance.support import SupportViolation, find_support_violations
from ..data.missing_codes import check_no_infinity, is_finite
from ..data.stack import Stack
from ..errors import ApproximationWarning, InputError, SupportWarning
from ..families.base import Family
from ..families.normal import NORMAL
from ..linalg import (
    Array,
    apply_blockwise,
    concatenate_blocks,
    detach,
    is_chunked,
    is_on_device,
    move_to_device,
    requires_gradient,
    subtract_float64,
    to_numpy,
)
from ..naming import AxisNames, format_count
from .pattern import MissingPattern
from .results import ConditioningOutputs, ConditioningResult

# Conditional draws are computed in batches of at most this many cells, which bounds the memory.
MAX_DRAW_BATCH_CELLS = 1 << 22
ZERO_MEAN = np.zeros(())
CONDITIONAL_MEAN_ONLY = ConditioningOutputs()
# A warning is attributed to the first caller outside this package and `cached_property`.
INTERNAL_FILE_PREFIXES = (str(Path(__file__).parents[1]), functools.__file__.removesuffix(".py"))


@dataclass(eq=False)
class Evaluation:
    """Observations and the model that they are evaluated under.

    Only `compute_squared_norms` and `compute_log_densities` accept chunked data. Call
    `load_into_memory` before any other method.

    Attributes:
        mean: NaN at the cells that the model does not determine, which count as missing.
        unidentified_pairs: By mode, a mask of the pairs of slices whose covariance is unknown.
        differentiable_parameters: The mean and the covariance as PyTorch tensors, if any
            parameter requires a gradient.
    """

    stack: Stack
    mean: Array
    covariance: Covariance
    names: AxisNames
    unidentified_pairs: dict[int, Array] = field(default_factory=dict)
    family: Family = NORMAL
    differentiable_parameters: tuple[Array, Covariance] | None = None

    def convert_to_numpy(self, operation: str) -> Evaluation:
        """Return the evaluation with NumPy data. Errors name `operation`."""
        if isinstance(self.stack.values, np.ndarray):
            return self
        return replace(
            self, stack=self.stack.load_values(operation), differentiable_parameters=None
        )

    def load_into_memory(self, operation: str) -> Evaluation:
        """Return the evaluation with unchunked data. Complete data stays on its device."""
        values = self.stack.values
        if is_on_device(values) and is_finite(values) and is_finite(self.mean):
            return replace(self, stack=replace(self.stack, values=detach(values)))
        return self.convert_to_numpy(operation)

    @cached_property
    def residual(self) -> Array:
        if not self._is_complete:
            check_no_infinity(self.stack, "The data")
        return self._unchecked_residual

    @cached_property
    def _unchecked_residual(self) -> Array:
        mean, is_shared = self.mean, self.mean.ndim < self.stack.values.ndim
        with np.errstate(invalid="ignore"):
            return apply_blockwise(
                lambda block, rows: subtract_float64(block, mean if is_shared else mean[rows]),
                self.stack.values,
            )

    @cached_property
    def _is_complete(self) -> bool:
        """Whether every residual is finite. Data stays on a device only in that case."""
        return is_on_device(self.stack.values) or is_finite(self._unchecked_residual)

    @cached_property
    def missing_pattern(self) -> MissingPattern:
        return MissingPattern(np.isnan(self.residual))

    def find_unidentified_cells(self) -> Array:
        """Return a mask of the cells whose covariance with some observed cell is unknown."""
        mask, order = np.zeros(self.residual.shape, bool), self.residual.ndim - 1
        for mode, pair_mask in self.unidentified_pairs.items():
            other_axes = tuple(axis + 1 for axis in range(order) if axis != mode)
            observed_slices = ~self.missing_pattern.mask.all(axis=other_axes)
            mask |= np.expand_dims(observed_slices @ pair_mask, other_axes)
        return mask

    def condition_residual(
        self, outputs: ConditioningOutputs = CONDITIONAL_MEAN_ONLY
    ) -> ConditioningResult:
        """Condition the residual on its observed cells. Warn if `outputs` are approximated."""
        if self._is_complete and not (outputs.log_dets or outputs.variances):
            return ConditioningResult(
                self.residual, np.full(self.residual.shape[0], self.covariance.rank)
            )
        result = self.missing_pattern.condition(self.residual, self.covariance, outputs)
        needs_covariance = outputs.log_dets or outputs.scatter or outputs.variances
        if needs_covariance and not self.missing_pattern.is_exact(self.covariance):
            standard_error = np.max(result.log_det_errors) / 2
            accuracy = (
                f"The log-density has a standard error of {standard_error:.2g}."
                if outputs.log_dets
                else "The contribution of the missing cells is accurate to about 10%."
            )
            warnings.warn(
                f"Exact conditioning with {self.missing_pattern.mask.sum():,} missing cells "
                f"exceeds the cost limit, so the result is estimated from seeded draws. {accuracy}",
                ApproximationWarning,
                skip_file_prefixes=INTERNAL_FILE_PREFIXES,
            )
        return result

    def draw_residuals(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """Yield `count` residuals, each with a conditional draw in its missing cells."""
        batch_size = max(MAX_DRAW_BATCH_CELLS // self.residual.size, 1)
        for start in range(0, count, batch_size):
            copies = np.concat([self.residual] * min(batch_size, count - start))
            draws = MissingPattern(np.isnan(copies)).draw_missing_cells(
                copies, self.covariance, rng, self.family
            )
            yield from draws.reshape(-1, *self.residual.shape)

    def compute_squared_norms(self) -> Array:
        """Return each observation's squared Mahalanobis norm; infinite outside the support."""
        return self._evaluate_observations(lambda norms, _: norms, Evaluation._compute_masked_norms)

    def compute_log_densities(self) -> Array:
        def convert_norms(norms: Array, covariance: Covariance) -> Array:
            rank = covariance.rank
            return self.family.compute_log_densities(
                norms, rank, rank * covariance.log_det_per_cell
            )

        return self._evaluate_observations(convert_norms, Evaluation._compute_masked_log_densities)

    def _compute_masked_norms(self) -> Array:
        return self._compute_norms(self.condition_residual().filled)

    def _compute_masked_log_densities(self) -> Array:
        result = self.condition_residual(ConditioningOutputs(log_dets=True))
        norms = self._compute_norms(result.filled)
        log_densities = self.family.compute_log_densities(norms, result.dimensions, result.log_dets)
        if self.unidentified_pairs:
            unidentified_mask = self.find_unidentified_cells() & ~self.missing_pattern.mask
            log_densities[unidentified_mask.reshape(len(log_densities), -1).any(axis=1)] = np.nan
        return log_densities

    def _evaluate_observations(
        self,
        convert_norms: Callable[[Array, Covariance], Array],
        evaluate_masked: Callable[[Evaluation], Array],
    ) -> Array:
        """Return one value for each observation.

        Complete observations on the support use `convert_norms` on their squared norms, and the
        others use `evaluate_masked`. A missing cell makes the norm NaN, so complete data needs no
        separate pass to look for missing cells.
        """
        values = self.stack.values
        mean, covariance = self.differentiable_parameters or (self.mean, self.covariance)
        is_restricted = self.covariance.is_singular or bool(self.unidentified_pairs)
        if is_restricted and isinstance(values, np.ndarray):
            return evaluate_masked(self)
        norms = compute_squared_norms(values, mean, covariance)
        if is_restricted:
            is_irregular = concatenate_blocks(
                partial(_find_irregular_observations, self.mean, self.covariance), values
            )
            norms = norms + move_to_device(
                np.where(is_irregular | bool(self.unidentified_pairs), np.nan, 0), norms
            )
        if isfinite(to_numpy(norms).sum()):
            return convert_norms(norms, covariance)
        if requires_gradient(norms):
            raise InputError(
                "PyTorch can differentiate only complete, finite data on the support. Use "
                "gradient(x), which allows missing cells, or detach the tensors."
            )
        if not is_chunked(values):
            return evaluate_masked(self.convert_to_numpy("x"))
        check_no_infinity(self.stack, "The data")
        results = convert_norms(norms, covariance)
        for rows in starmap(slice, pairwise(accumulate(values.chunks[0], initial=0))):
            if not np.isfinite(norms[rows]).all():
                chunk = replace(self.stack, values=to_numpy(values[rows]))
                chunk_mean = self.mean[rows] if self.mean.ndim == values.ndim else self.mean
                results[rows] = evaluate_masked(replace(self, stack=chunk, mean=chunk_mean))
        return results

    def compute_variances(self, result: ConditioningResult) -> Array:
        """Return the conditional variances under `family`, from the normal ones of `result`."""
        if not self.family.is_heavy_tailed:  # the norms would warn outside the support
            return result.variances
        norms = self._compute_norms(result.filled)
        return self.family.inflate_variances(result.variances, norms, result.dimensions)

    def compute_weights(self) -> Array:
        """Return the expected weight of each observation."""
        result = self.condition_residual()
        return self.family.compute_weights(self._compute_norms(result.filled), result.dimensions)

    def find_support_violations(self, filled: Array) -> list[SupportViolation]:
        """Return the directions in which the completed residual `filled` leaves the support."""
        if not self.covariance.is_singular:
            return []
        mean = np.nan_to_num(self.mean)
        data = np.where(self.missing_pattern.mask, filled + mean, self.stack.values)
        return find_support_violations(data.astype(self.stack.values.dtype), mean, self.covariance)

    def _compute_norms(self, filled: Array) -> Array:
        norms = compute_squared_norms(filled, ZERO_MEAN, self.covariance)
        for mode, observation_mask, direction in self.find_support_violations(filled):
            norms[observation_mask] = np.inf
            warnings.warn(
                "The density is zero for "
                f"{format_count(int(observation_mask.sum()), 'observation')}: the "
                f"model allows no variation in {self.names.format_direction(mode, direction)}.",
                SupportWarning,
                skip_file_prefixes=INTERNAL_FILE_PREFIXES,
            )
        return norms


def _find_irregular_observations(
    mean: Array, covariance: Covariance, block: Array, rows: slice
) -> Array:
    """Return a mask of the observations that leave the support or have a non-finite residual."""
    mean = mean[rows] if mean.ndim == block.ndim else mean
    with np.errstate(invalid="ignore"):
        mask = ~np.isfinite(block - mean).reshape(len(block), -1).all(axis=1)
        for violation in find_support_violations(block, mean, covariance):
            mask |= violation.observations
    return mask
