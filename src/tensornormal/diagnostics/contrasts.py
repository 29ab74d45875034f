"""Find the contrast with the largest variance misfit, and describe it with the data's labels."""

from math import prod, sqrt

import numpy as np

from ..linalg import Array, compute_outer_product, multiply_axis, permute_axes, reshape_array
from ..naming import AxisNames, format_list
from .design import CheckDesign
from .residual import Residual

# Larger matrices are skipped, because the cost of an eigendecomposition is cubic in the size.
MAX_CONTRAST_SIZE = 2000
# Rounding can make an eigenvalue negative, and its square root is a divisor.
MIN_EIGENVALUE = 1e-30
# Above this noise radius, the smallest eigenvalue is too close to zero by chance to show a misfit.
MAX_NOISE_RADIUS = 0.5
# For readability, terms below this fraction of the largest one are omitted from the description.
MIN_TERM_FRACTION = 0.2
# A contrast whose s.d. is this close to that of noise does not explain a rejection.
MIN_RELATIVE_MISFIT = 0.05


def unfold_modes(whitened: Array, modes: tuple[int, ...]) -> Array:
    """Return a matrix for each data set, with a row for each combination of slices of `modes`."""
    axes = [mode + 2 for mode in modes]
    other_axes = [axis for axis in range(1, whitened.ndim) if axis not in axes]
    row_count = prod(whitened.shape[axis] for axis in axes)
    transposed = permute_axes(whitened, [0, *axes, *other_axes])
    return reshape_array(transposed, whitened.shape[0], row_count, -1)


def find_worst_contrast(
    residual: Residual, modes: tuple[int, ...], names: AxisNames, design: CheckDesign
) -> tuple[float, str]:
    """Return the size of the worst misfit of a contrast over `modes`, and a sentence about it.

    The size is the ratio of the data's s.d. to the one that noise would give, or its inverse.
    """
    covariance = residual.covariance
    factors = [covariance.separable_part.factors[mode] for mode in modes]
    fibers = unfold_modes(residual.whitened, modes)[0]
    if (
        max(factor.size for factor in factors) > MAX_CONTRAST_SIZE
        or min(fibers.shape) > MAX_CONTRAST_SIZE
    ):
        return 1.0, ""
    joint_rank = prod(factor.rank for factor in factors)
    fiber_count = residual.cell_count / joint_rank
    noise_radius = sqrt(joint_rank / fiber_count)
    if moments := residual.get_gram_moments(modes):
        eigenvalues, eigenvectors = np.linalg.eigh(fibers @ fibers.T + moments.missing_gram)
        observed_fraction = residual.cell_count / (residual.observation_count * covariance.rank)
        fiber_count /= observed_fraction
        noise_radius *= observed_fraction**1.5
    elif len(fibers) <= fibers.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(fibers @ fibers.T)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(fibers.T @ fibers)
        eigenvectors = fibers @ eigenvectors[:, -1:] / sqrt(eigenvalues[-1])
    ratios = np.sqrt(eigenvalues[-joint_rank:].clip(MIN_EIGENVALUE) / fiber_count)
    # For pure noise, the extreme ratios are about 1 ± `noise_radius` (Marchenko-Pastur).
    is_minimum = noise_radius < MAX_NOISE_RADIUS and (1 - noise_radius) / ratios[0] > ratios[-1] / (
        1 + noise_radius
    )
    if design.is_in_sample and design.observation_count == 1 and design.model.mean.get_parameters():
        is_minimum = False  # the fitted mean removes all variance from some contrasts
    ratio, noise_ratio = (
        (ratios[0], 1 - noise_radius) if is_minimum else (ratios[-1], 1 + noise_radius)
    )
    if not covariance.is_separable:  # its whitener does not act on these modes alone
        return max(ratio / noise_ratio, noise_ratio / ratio), ""
    weights = eigenvectors[:, -joint_rank if is_minimum else -1].reshape(
        [factor.size for factor in factors]
    )
    for axis, factor in enumerate(factors, -len(factors)):
        weights = multiply_axis(weights, factor.standardize(np.eye(factor.size), -2).T, axis)

    contributions = weights * compute_outer_product(
        np.sqrt(factor.compute_variances()) for factor in factors
    )
    term_indices = np.argsort(-abs(contributions), axis=None)
    term_indices = term_indices[
        abs(contributions.flat[term_indices]) > MIN_TERM_FRACTION * abs(contributions).max()
    ]
    leading_weight = weights.flat[term_indices[0]]
    other_factors = (
        factor for mode, factor in enumerate(covariance.separable_part.factors) if mode not in modes
    )
    other_deviation = sqrt(
        covariance.scale * prod(factor.compute_variances().mean() for factor in other_factors)
    )
    deviation = other_deviation / abs(leading_weight)

    def format_term(flat_index: int) -> str:
        labels = map(
            names.format_label,
            modes,
            map(int, np.unravel_index(flat_index, weights.shape)),
            strict=True,
        )
        return f"{weights.flat[flat_index] / leading_weight:+.2g} x [{', '.join(labels)}]"

    if (ratio > noise_ratio) == is_minimum or abs(ratio / noise_ratio - 1) < MIN_RELATIVE_MISFIT:
        return 1.0, " No single contrast stands out; the misfit is spread over many."
    terms = format_list(map(format_term, term_indices), len(term_indices))
    return max(ratio / noise_ratio, noise_ratio / ratio), (
        f" The model gives the contrast {terms} an s.d. of "
        f"{deviation:.3g}; the data have {deviation * ratio:.3g} (chance alone would give "
        f"{deviation * noise_ratio:.3g})."
    )
