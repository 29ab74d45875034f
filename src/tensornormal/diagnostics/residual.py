"""Residuals with their covariance, and the whitened forms that checks share."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..estimation.model import Model
from ..linalg import (
    Array,
    broadcast_batch_scalars,
    cast_like,
    compute_slice_products,
    get_namespace,
    sum_squares,
)
from .conditioner import GramMoments

# Cells without variance have a precision of zero. This lower bound is representable in float32.
MIN_PRECISION = 1e-30


class Residual:
    """A batch of residuals. `raw` has the shape (data sets, observations, *modes).

    `whitened` is U, which is invariant to units and to the order of unordered slices.

    The covariance of `model` is shared, or has one batch entry for each data set. Under the t
    family, each observation is first multiplied by the square root of its weight, so that the few
    largest do not dominate the statistics. If `estimate_scale`, the covariance is rescaled to each
    data set, so that a wrong scale triggers only the `norm` check.

    Arrays with a value for each cell or slice stay on the device of `raw`.

    Every cell has a value from the model's distribution. `ObservedResidual` overrides the members
    that depend on that.
    """

    # A score with at most this fraction of observed cells mainly reflects the conditional draws.
    min_observed_fraction = 0.25

    def __init__(self, raw: Array, model: Model, estimate_scale: bool) -> None:
        covariance, family = model.covariance, model.family
        self.data_set_count, self.observation_count = raw.shape[:2]
        self.covariance, self.order = covariance, raw.ndim - 2
        self.cell_count = int(self.dimensions.sum())
        self.weights, self.mean_squares = np.ones(raw.shape[:2]), np.ones(self.data_set_count)
        whitened = covariance.standardize(raw)
        if family.is_heavy_tailed:
            norms = sum_squares(whitened, 2)
            self.weights = family.compute_weights(norms, self.dimensions.astype(norms.dtype))
            roots = broadcast_batch_scalars(np.sqrt(self.weights), raw)
            raw, whitened = raw * roots, whitened * roots
        elif estimate_scale:
            self.mean_squares = sum_squares(whitened, 1) / np.float64(self.cell_count)
            ratios = np.where(self.mean_squares > 0, self.mean_squares, 1)
            ratios = (
                ratios[0] if self.data_set_count == 1 and not covariance.batch_shape else ratios
            )
            covariance = covariance.with_scale(covariance.scale * ratios)
            whitened = whitened * broadcast_batch_scalars(ratios**-0.5, whitened)
        self.raw, self.whitened, self.covariance = raw, whitened, covariance

    @property
    def dimensions(self) -> Array:
        """The degrees of freedom of each observation."""
        return np.full(self.observation_count, self.covariance.rank)

    @property
    def whitened_variances(self) -> Array:
        """The variance of each cell of U."""
        return 1.0

    @cached_property
    def squares(self) -> Array:
        return self.whitened * self.whitened

    @cached_property
    def norms(self) -> Array:
        """Q, the squared norm of U, for each observation."""
        return sum_squares(self.whitened, 2).astype(np.float64)

    @property
    def comparable_norms(self) -> Array:
        """Each observation's unweighted Q, on the scale of a complete observation."""
        return self.norms / self.weights

    @cached_property
    def precision_diagonal(self) -> Array:
        """The diagonal of the precision of the standardized cells."""
        diagonal = self.covariance.compute_variance_inflations()
        return cast_like(np.expand_dims(diagonal, -self.order - 1), self.raw)

    @cached_property
    def deviations(self) -> Array:
        """The standard deviation of each cell under the covariance."""
        return self.covariance.compute_deviations()

    @cached_property
    def precision_product(self) -> Array:
        """P r, the precision matrix times the residual, for the standardized cells."""
        deviations = np.expand_dims(self.deviations, -self.order - 1)
        return self.covariance.solve(self.raw) * cast_like(deviations, self.raw)

    @cached_property
    def conditional_z_scores(self) -> Array:
        """The z-score of each cell, conditional on all other cells."""
        precisions = get_namespace(self.raw).clip(self.precision_diagonal, min=MIN_PRECISION)
        return self.precision_product * precisions**-0.5

    def compute_slice_energies(self, mode: int) -> Array:
        """Return the mean square of U in each slice of `mode`, for each observation."""
        sums = compute_slice_products(self.whitened, mode - self.order, batch=2, on_device=True)
        return sums / self.count_slice_cells(mode)

    def count_slice_cells(self, mode: int) -> Array:
        """Return the expected sum of U² in each slice of `mode`, for each observation."""
        return self.covariance.rank / self.covariance.ranks[mode]

    def average_variances(self, axis: int | None, power: int = 1) -> Array:
        """Return the mean of `whitened_variances` ** `power` along `axis` of one data set."""
        return 1.0

    def estimate_fourth_moments(self) -> Array:
        """Return the fourth moment of the whitened cells of each data set."""
        return sum_squares(self.squares, 1) / np.float64(self.cell_count)

    def measure_neighbor_overlap(self) -> tuple[float, float]:
        """Return the multipliers of the serial correlation of U, and of its bias from the mean."""
        return 1.0, 1.0

    def get_gram_moments(self, modes: tuple[int, ...]) -> GramMoments | None:
        """Return how missing cells change U's Gram matrix over `modes`, if they do."""
        return None

    def compute_precision_column(self, observation: int, cell: Sequence[int]) -> Array:
        """Return the column for `cell` of the inverse correlation matrix of `observation`."""
        return self.covariance.compute_precision_column(cell)
