"""The interface of a covariance factor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from ...components import CORRELATION_LINK, LOG_LINK, Component, Parameter
from ...data.coordinates import Slices
from ...data.frame import Frame
from ...errors import InputError
from ...linalg import Array, check_dense_size, sum_squares, to_numpy

# A dense factor of a larger size gets intervals for its variances only.
MAX_INTERVAL_MATRIX_SIZE = 300
# Two matrices with a trace of 1 are equal if they differ by less than this divided by `size`.
EQUALITY_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ModeSummary:
    """Preliminary statistics of one mode, from which an estimated factor is initialized.

    Attributes:
        positions: The indices of the slices along the mode. Excluded slices are skipped.
        deviations: A preliminary standard deviation for each slice.
        fiber_count: The number of independent fibers along the mode.
        root: A root of the preliminary correlation matrix, with a column per varying direction.
        whitener: The left inverse of `root`.
        observed_fraction: The fraction of the fibers that is observed, and in `fiber_count`.
        unobserved_mask: Marks the slices that are never observed.
        frame: The axes of an observation, of which this is `mode`.
        mode: The index of the mode.
    """

    positions: Array
    deviations: Array
    fiber_count: float
    root: Array | None = None
    whitener: Array | None = None
    observed_fraction: float = 1.0
    unobserved_mask: Array = False
    frame: Frame | None = None
    mode: int = 0

    @property
    def mode_slices(self) -> Slices:
        """All slices of the mode, including the excluded ones."""
        if self.frame is None:
            return Slices.from_mode(Frame((int(self.positions.max()) + 1,)), 0)
        return Slices.from_mode(self.frame, self.mode)

    def get_coordinate(self, name: Hashable = None) -> Array:
        """Return a coordinate at `positions`: by default the mode's labels, or else its indices."""
        index = self.mode_slices.select_slices(self.positions).get_index(name)
        return self.positions if index is None else index.to_numpy()


@runtime_checkable
class FactorSpec(Protocol):
    """A structure to estimate. A `Factor` class that needs no arguments satisfies this."""

    @property
    def name(self) -> str: ...

    @property
    def is_dense(self) -> bool: ...

    @property
    def has_variances(self) -> bool: ...

    def create_factor(self, summary: ModeSummary, /) -> Factor:
        """Return the factor from which estimation starts."""


class FactorUpdate(NamedTuple):
    """A factor after one update.

    Attributes:
        factor: The new factor.
        mean_square: The mean square of the residual when it is whitened by the new factor.
        gain: The size of the update, in log-likelihood per cell.
        is_valid: For each batch member, whether the structure has a maximum. Where it has none,
            the factor is still positive definite, but arbitrary.
    """

    factor: Factor
    mean_square: Array
    gain: Array
    is_valid: Array = True


class PrecisionBand(NamedTuple):
    """The precision of the slices at `indices`, in that order, is zero beyond the lag `width`.

    The factor's statistic must depend only on the same band of the scatter.
    """

    indices: Array
    width: int


class UniformPrecision(NamedTuple):
    """The precision of the slices at `indices` is `diagonal` I + `constant` 11ᵀ.

    The factor's statistic must depend only on the trace and the sum of the scatter.
    """

    indices: Array
    diagonal: float
    constant: float


class CorrelationFunction(NamedTuple):
    """The correlation of two different slices as a function of their distance or lag.

    Attributes:
        indices: The slices to which it applies.
        measure_distances: Maps two arrays of positions in `indices`, which broadcast, to distances.
        compute_correlations: Maps distances to correlations.
        unit: "steps" for integer lags, "days", "km", or empty for the unit of the coordinates.
    """

    indices: Array
    measure_distances: Callable[[Array, Array], Array]
    compute_correlations: Callable[[Array], Array]
    unit: str


class Factor(Component, ABC):
    """The covariance C = L Lᵀ along one mode. L is `size` x `rank`, and W L = I.

    Factors are immutable, and axes are counted from the end. The estimation methods below are
    those of a known factor; a structure with parameters overrides them.

    Refitting to the statistics of a batch of data sets gives a batch of factors, which then acts
    on arrays with that axis in front.
    """

    name: str
    is_dense = False  # whitening is a matrix product, which must precede `compute_statistic`
    has_variances = False  # estimates a variance for each slice, and so absorbs any scale
    maximizes_likelihood = True
    is_uncorrelated = False  # whitening only rescales each slice
    is_identity = False
    uses_slice_indices = False  # correlations depend on lags, which count slices or steps
    has_local_update = False  # an update only approaches the best parameters for its fibers
    precision_bandwidth: int | None = None  # the superdiagonals of Wᵀ W, if it is banded
    working_cell_count = 0  # the size of an update's arrays, if it can exceed that of the data
    shrinkage = 0.0  # the fraction by which the estimated correlations are reduced
    unobserved_mask: Array = np.False_  # marks the slices that were dropped for lack of data

    size: int
    rank: int
    log_det: Array  # in an orthonormal basis of the support

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_det)

    @abstractmethod
    def whiten(self, x: Array, axis: int) -> Array:
        """Apply W."""

    @abstractmethod
    def colorize(self, z: Array, axis: int) -> Array:
        """Apply L."""

    @abstractmethod
    def whiten_transposed(self, z: Array, axis: int) -> Array:
        """Apply Wᵀ."""

    @abstractmethod
    def apply_symmetric_root(self, x: Array, axis: int, inverse: bool) -> Array:
        """Apply the symmetric root of C, or of its inverse on the support."""

    @abstractmethod
    def compute_variances(self) -> Array:
        """Return the diagonal of C."""

    @abstractmethod
    def compute_precisions(self) -> Array:
        """Return the diagonal of Wᵀ W."""

    @property
    def variance_inflation(self) -> Array:
        """The average of a slice's variance over its variance given the others: 1 or more."""
        return np.vecdot(self.compute_precisions(), self.compute_variances()) / self.rank

    def solve(self, x: Array, axis: int) -> Array:
        """Apply the precision Wᵀ W."""
        return self.whiten_transposed(self.whiten(x, axis), axis)

    @cached_property
    def precision_matrix(self) -> Array:
        """Wᵀ W, cached so that applying it is one matrix product."""
        return self.solve(np.eye(self.size) * np.ones((*self.batch_shape, 1, 1)), -2)

    def standardize(self, x: Array, axis: int) -> Array:
        """Whiten, keeping the shape, independently of units and of an arbitrary slice order."""
        return self.whiten(x, axis)

    def unstandardize(self, z: Array, axis: int) -> Array:
        return self.colorize(z, axis)

    def apply(self, x: Array, axis: int) -> Array:
        """Apply C."""
        return self.apply_symmetric_root(self.apply_symmetric_root(x, axis, False), axis, False)

    def project(self, x: Array, axis: int) -> Array:
        """Remove the component outside the support."""
        return x if self.rank == self.size else self.colorize(self.whiten(x, axis), axis)

    @cached_property
    def support_basis(self) -> Array | None:
        """Orthonormal columns that span the support; None if the factor has full rank."""
        return (
            None if self.rank == self.size else np.linalg.qr(to_numpy(self.build_root_matrix())).Q
        )

    def build_root_matrix(self) -> Array:
        """Return L as a dense matrix."""
        check_dense_size(self.size, "This factor", "Its parameters are in the fit's summary.")
        return self.colorize(np.eye(self.rank) * np.ones((*self.batch_shape, 1, 1)), -2)

    def build_whitening_matrix(self) -> Array:
        """Return W as a dense matrix."""
        return self.whiten(np.eye(self.size), -2)

    def build_matrix(self) -> Array:
        """Return C as a dense matrix."""
        root = self.build_root_matrix()
        return root @ root.mT

    def with_device(self, device_array: Array) -> Factor:
        """Return this factor with any matrices on the device of `device_array`; None for NumPy."""
        return self

    def get_precision_band(self) -> PrecisionBand | None:
        """Return the band outside which the precision is zero to round-off, if there is one."""
        width = self.precision_bandwidth
        return None if width is None else PrecisionBand(np.arange(self.size), width)

    def get_uniform_precision(self) -> UniformPrecision | None:
        """Return the precision, if it is the same for all pairs of two or more slices."""
        return None

    def get_correlation_function(self) -> CorrelationFunction | None:
        """Return the correlation against distance or lag; None if it is not a function of one."""
        return None

    def append_slices(self, slices: Slices) -> Factor:
        """Return the factor with the same parameters on `slices`: its own, and then new ones.

        Its leading block is this factor's matrix. The new slices may have any order, and a factor
        whose cost is linear in its length stays so. A batch of factors gives a batch.

        Raises:
            InputError: If the structure or the new coordinates do not determine the new entries.
        """
        if (factor := self.extend_to(np.arange(len(slices.indices)))) is None:
            raise InputError(
                f"The {self.name} factor of {slices.mode_name} does not determine the covariance "
                'of new slices. Fit Matern, AR or "identity" there, which do.'
            )
        return factor

    def extend_to(self, positions: Array) -> Factor | None:
        """Return the factor with the same parameters on these slices of its mode, if determined."""
        return None

    def restore_unobserved_slices(self) -> Factor:
        """Return this factor extended to its unobserved slices, if it determines them."""
        return self

    def describe(self) -> str:
        """Return the name of the structure, with its parameters if they are few."""
        return self.name

    @classmethod
    def create_factor(cls, summary: ModeSummary) -> Factor:
        """Return the factor from which estimation starts."""
        raise NotImplementedError

    @property
    def parameter_count(self) -> int:
        """The number of free parameters, not counting a common scale."""
        return 0

    @property
    def absorbs_white_noise(self) -> bool:
        """Whether the structure is closed under adding white noise."""
        return bool(self.parameter_count)

    def compute_average_variance(self) -> Array:
        """Return the divisor that normalizes the factor."""
        return self.compute_variances().mean(axis=-1, where=~self.unobserved_mask)

    def list_parameters(self) -> Iterator[Parameter]:
        """Yield the entries of the normalized factor, if it has a variance for each slice."""
        if not (self.has_variances and self.parameter_count):
            return
        average = self.compute_average_variance()[..., None]
        variances, indices = self.compute_variances() / average, range(self.size)
        variances = np.where(variances > 0, variances, np.nan)
        yield Parameter("variance", variances, LOG_LINK, None, indices, indices, is_matrix=True)
        if self.is_dense and self.size <= MAX_INTERVAL_MATRIX_SIZE:
            rows, columns = np.triu_indices(self.size, 1)
            covariances = to_numpy(self.build_matrix())[..., rows, columns] / average
            correlations = covariances / np.sqrt(variances[..., rows] * variances[..., columns])
            # The true correlations are stronger than those of a shrunk factor.
            options: Any = {
                "rows": rows,
                "columns": columns,
                "is_matrix": True,
                "error_multiplier": 1 / (1 - self.shrinkage),
            }
            yield Parameter("covariance", covariances, **options)
            yield Parameter("correlation", correlations, CORRELATION_LINK, **options)

    @property
    def nonconstant_factor(self) -> Factor:
        """The factor on the slices that vary."""
        return self

    def has_same_structure(self, other: Factor) -> bool:
        return other.name == self.name

    def contains_model(self, other: Factor) -> bool:
        """Return whether this structure has that of `other` as a special case, up to the scale."""
        if other.size == 1:
            return True
        if other.parameter_count:
            return self.has_same_structure(other)
        if other.is_identity and self.parameter_count:
            return True
        # A known matrix has this structure if fitting the structure to it returns it.
        root = other.build_root_matrix()
        statistic = self.compute_statistic(self.whiten(root, -2) if self.is_dense else root, -2)
        update = self.update_parameters(statistic, True)
        fitted, known = update.factor.build_matrix(), other.build_matrix()
        tolerance = EQUALITY_TOLERANCE / self.size
        return bool(update.is_valid) and np.allclose(
            fitted / fitted.trace(), known / known.trace(), atol=tolerance
        )

    def count_effective_parameters(self) -> float:
        """Return the degrees of freedom that the estimate uses, counting a scale it absorbs."""
        return self.parameter_count + self.has_variances

    def compute_statistic(self, x: Array, axis: int, batch: int = 0) -> Array:
        """Return the part of the scatter that `update_parameters` needs.

        `x` is whitened in every other mode, and also in this one if `is_dense`.
        """
        return np.asarray(sum_squares(x if self.is_dense else self.whiten(x, axis), batch))

    def compute_expected_statistic(self, counts: Array) -> Array:
        """Return the statistic of L diag(`counts`) Lᵀ. Correlated slices have equal counts."""
        return counts.sum()

    def compute_mean_square(self, statistic: Array) -> Array:
        """Return the whitened residual's mean square, from the statistic of an average fiber."""
        return statistic / self.rank

    def update_parameters(self, statistic: Array, free_scale: bool) -> FactorUpdate:
        """Return the best factor of this structure, given the statistic of an average fiber."""
        return FactorUpdate(self, self.compute_mean_square(statistic), 0.0)

    def to_vector(self, origin: Self) -> Array:
        """Return unconstrained coordinates relative to `origin`, which can be extrapolated.

        Near `origin`, a squared distance is about four times the loss in log-likelihood per cell.
        """
        return np.empty(0)

    def from_vector(self, vector: Array) -> Factor:
        """Invert `to_vector` with this factor as the origin, up to a scale."""
        return self
