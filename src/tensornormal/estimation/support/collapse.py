"""Detect a fit that converged only because a variance fell to the rounding error of the data."""

from math import prod

import numpy as np

from ...covariance.factors.base import Factor
from ...linalg import (
    Array,
    compute_max_abs,
    compute_outer_product,
    concatenate_blocks,
    to_numpy,
    unfold_axis,
)
from ..initialization import InitialEstimate
from ..model import DegenerateError, Model
from ..null_directions import Spectrum
from .resolution import Resolution

# A cell has collapsed if its conditional standard deviation is this fraction of its mean.
ROUND_OFF = 8 * np.finfo(np.float64).eps
# If the fit rescaled the slices' deviations by factors whose ratio exceeds this number, its inverse
# replaces ROUND_OFF, because an iterative mean stalls well above round-off.
MAX_RESCALING_RATIO = 1e6
# A constant slice with fewer observed cells may be so by chance.
MIN_CONSTANT_CELL_COUNT = 4
# A factor has collapsed if its slices predict each other to 1e-6 of their standard deviations.
MAX_VARIANCE_INFLATION = 1e12
# It has also collapsed if rounding explains a direction with a spectral gap of this ratio. A factor
# that is estimated from few fibers has smaller spectral gaps by chance.
MIN_COLLAPSE_GAP = 100.0
# The spectrum of a longer structured factor would cost more than its fit.
MAX_STRUCTURED_SIZE = 300


def check_collapse(data: Array, model: Model, initial: InitialEstimate) -> None:
    """Raise `DegenerateError` if the likelihood of `model` is set by rounding errors."""
    covariance = model.covariance
    for mode in model.estimated_modes:
        if _has_collapsed(covariance.separable_part.factors[mode], data, initial, mode):
            raise DegenerateError(covariance, mode)
    roots = [np.sqrt(factor.compute_precisions()) for factor in covariance.separable_part.factors]
    rescaling_ratios = {
        mode: _compute_rescaling_ratio(roots[mode], initial, mode)
        for mode in model.estimated_modes
        if covariance.separable_part.factors[mode].has_variances
    }
    fraction = (
        1 / MAX_RESCALING_RATIO
        if max(rescaling_ratios.values(), default=1) > MAX_RESCALING_RATIO
        else ROUND_OFF
    )
    values, limit = model.mean.get_values(), np.sqrt(covariance.scale) / fraction
    if not model.free_scale or compute_max_abs(values) * prod(root.max() for root in roots) < limit:
        return
    if (abs(values) * compute_outer_product(roots) >= limit).any():
        raise DegenerateError(
            covariance, max(rescaling_ratios, key=rescaling_ratios.__getitem__, default=None)
        )


def find_constant_slices(data: Array, mode: int, slices: Array) -> Array:
    """Return those of `slices` that have one value in all their observed cells."""
    axis = mode + 1 - data.ndim
    corners = (
        to_numpy(data[(*[index] * (mode + 1), slice(None), *[index] * (-axis - 1))])
        for index in (0, -1)
    )
    slices = slices[~(abs(np.subtract(*corners, dtype=float)) > 0)[slices]]
    if not len(slices):
        return slices

    def summarize_block(block: Array, rows: slice) -> Array:
        values = unfold_axis(block.take(slices, axis), axis)
        extremes = np.fmax.reduce(values, axis=1), -np.fmin.reduce(values, axis=1)
        return np.array([[*extremes, (~np.isnan(values)).sum(axis=1)]])

    summaries = concatenate_blocks(summarize_block, data)
    is_constant = np.fmax.reduce(summaries[:, :2]).sum(axis=0) == 0
    return slices[is_constant & (summaries[:, 2].sum(axis=0) >= MIN_CONSTANT_CELL_COUNT)]


def _compute_rescaling_ratio(
    inverse_deviations: Array, initial: InitialEstimate, mode: int
) -> float:
    """Return the ratio of the largest to the least change of a slice's deviation in the fit."""
    summary = initial.mode_summaries[mode]
    changes = inverse_deviations[summary.positions] * summary.deviations
    return float(changes.max() / changes.min())


def _has_collapsed(factor: Factor, data: Array, initial: InitialEstimate, mode: int) -> bool:
    # The inverse variances of all directions sum to `inflation * rank`.
    inflation = float(factor.variance_inflation)
    if (inflation - 1) * factor.rank < MIN_COLLAPSE_GAP**2 / 2:
        return False
    summary = initial.mode_summaries[mode]
    fiber_weights = initial.compute_fiber_weights(mode, data.shape[1:]).ravel()
    resolution = Resolution(data, mode, summary.positions, 1 / summary.deviations, fiber_weights)
    if inflation > MAX_VARIANCE_INFLATION:
        inflations = (factor.compute_precisions() * factor.compute_variances())[summary.positions]
        if (
            np.mean(inflations * resolution.bound_deviations().clip(max=1) ** 2)
            > MAX_VARIANCE_INFLATION
        ):
            return True
    if not factor.is_dense and factor.size > MAX_STRUCTURED_SIZE:
        return False
    root = factor.build_root_matrix()[summary.positions]
    directions, deviations, _ = np.linalg.svd(root / np.hypot.reduce(root, 1)[:, None], False)
    spectrum = Spectrum(deviations, directions.T)
    return any(
        (spectrum.deviations[rank:] <= resolution.bound_rounding(spectrum.directions[rank:])).all()
        for rank in np.flatnonzero(spectrum.spectral_gaps >= MIN_COLLAPSE_GAP) + 1
    )
