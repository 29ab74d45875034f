"""Local coordinates for one factor of a `FactorPair`, by the kind of its structure.

Matrices are in the joint basis, scaled so that the current factor is I. A step is a vector of
variables, and for a dense factor also a matrix of off-diagonal entries.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from ...linalg import Array, sum_row_squares
from ..factors.base import Factor
from ..factors.dense import Dense, Shrunk
from ..factors.diagonal import Diagonal
from .pair import FactorPair

# The least share of the variance that a term has in any direction. It stands for zero: it changes
# no likelihood by more than this per cell, and is still resolved in float64.
MIN_SHARE = 1e-12
# A direction with a smaller share is on the boundary of the positive definite matrices.
BOUNDARY_SHARE = 1e-9
# A shrunk estimate is at least its weight times its diagonal. Steps are bounded at this fraction of
# that, so that the bound is inactive at the estimate.
SHRINKAGE_BOUND_FRACTION = 0.5
# The step of the central differences, and the longest scoring step, in `Factor.to_vector` units.
DIFFERENCE_STEP, MAX_PARAMETER_STEP = 1e-5, 1.0
# The products of pairs of basis vectors are formed in batches of about this many cells.
MAX_PRODUCT_CELLS = 1 << 20


class Chart(ABC):
    """The neighborhood of the factor of `term` in `pair`, within its structure.

    Attributes:
        shares: For each basis vector, the root mean square of the term's share of the variance.
        has_scale: Whether the variables can rescale the factor.
        has_free_entries: Whether each off-diagonal entry is free, apart from the variables.
    """

    has_scale = True
    has_free_entries = False

    def __init__(self, pair: FactorPair, term: int, shares: Array) -> None:
        self.pair, self.term, self.shares = pair, term, shares
        self.factor, self.rank = pair.factors[term], shares.shape[-1]

    @property
    @abstractmethod
    def diagonal_map(self) -> Array:
        """The derivative of the diagonal, with one column for each variable."""

    @cached_property
    def variable_shares(self) -> Array:
        return np.vecmat(self.shares, self.diagonal_map)

    @cached_property
    def scale_weights(self) -> Array:
        """The weights that average relative variances to the scale of the factor."""
        return self.variable_shares / self.variable_shares.sum(axis=-1, keepdims=True)

    def compute_bounds(self) -> tuple[Array, Array]:
        """Return the lower and upper bound of each variable."""
        lower = MIN_SHARE / self.variable_shares - 1
        return lower, np.full(lower.shape, np.inf)

    def contract(self, matrices: Array) -> Array:
        """Return the inner products of a stack of matrices with each variable's derivative."""
        raise NotImplementedError

    def expand(self, variables: Array) -> Array:
        """Return the first-order change of the factor."""
        raise NotImplementedError

    def compute_information(self, weights: Array, other: Chart) -> Array:
        """Return the inner products of the derivatives of both charts, with entrywise `weights`."""
        raise NotImplementedError

    @abstractmethod
    def move(self, variables: Array, entries: Array) -> tuple[Factor, Array]:
        """Return the nearest valid factor after a step, as a normalized factor and its scale."""

    @abstractmethod
    def to_vector(self, factor: Factor) -> tuple[Array, Array]:
        """Return the coordinates of the normalized `factor`, and its scale."""

    @abstractmethod
    def from_vector(self, vector: Array) -> Factor:
        """Invert `to_vector`."""

    @property
    @abstractmethod
    def vector_size(self) -> int: ...


class DenseChart(Chart):
    """Any positive semi-definite matrix. The variables are its diagonal."""

    has_free_entries = True

    @cached_property
    def diagonal_map(self) -> Array:
        return np.eye(self.rank)

    @cached_property
    def variable_shares(self) -> Array:
        return self.shares

    @cached_property
    def boundary_mask(self) -> Array:
        """Marks the entries within the factor's null space."""
        is_null = self.shares < BOUNDARY_SHARE
        return is_null[..., :, None] & is_null[..., None, :]

    @cached_property
    def _entry_shares(self) -> Array:
        """In units of these, the information is of the same order for all entries."""
        return np.sqrt(self.shares[..., :, None] * self.shares[..., None, :])

    def compute_bounds(self) -> tuple[Array, Array]:
        lower, upper = super().compute_bounds()
        return lower, np.where(self.shares < BOUNDARY_SHARE, lower, upper)

    def leave_boundary(self, gradient: Array) -> Array:
        """Return the projected gradient step within the null space. Scoring holds that fixed."""
        values, vectors = np.linalg.eigh(self.boundary_mask * gradient / self._entry_shares)
        step = vectors * (-self.rank * values.clip(max=0))[..., None, :] @ vectors.mT
        return self.boundary_mask * step / self._entry_shares

    def move(self, variables: Array, entries: Array) -> tuple[Factor, Array]:
        matrix = entries + (1 + variables)[..., None] * self.diagonal_map
        return self._build_factor(matrix * self._entry_shares)

    def _build_factor(self, weighted_matrix: Array) -> tuple[Factor, Array]:
        values, vectors = np.linalg.eigh(weighted_matrix)
        values = np.maximum(values, MIN_SHARE)
        scale = values.sum(axis=-1) / self._total_share
        return self._replace_root(vectors, values / scale[..., None]), scale

    @cached_property
    def _total_share(self) -> Array:
        return self.shares.sum(axis=-1)

    @cached_property
    def _origin(self) -> Dense:
        """The factor that is I in the units of a weighted matrix."""
        basis = cast(Dense, self.pair.basis.factor)
        variances = self.pair.basis.eigenvalues[self.term] / self.shares
        units = np.sqrt(variances)
        return Dense(
            basis.root * units[..., None, :],
            basis.whitener / units[..., None],
            basis.log_det + np.log(variances).sum(axis=-1),
        )

    def _replace_root(self, vectors: Array, values: Array) -> Factor:
        origin, deviations = self._origin, np.sqrt(values)[..., None, :]
        return replace(
            cast(Dense, self.factor),
            root=origin.root @ (vectors * deviations),
            whitener=(vectors / deviations).mT @ origin.whitener,
            log_det=origin.log_det + np.log(values).sum(axis=-1),
        )

    @property
    def vector_size(self) -> int:
        return self.rank**2

    @cached_property
    def _share_matrix(self) -> Array:
        return np.diag(self.shares)

    def to_vector(self, factor: Factor) -> tuple[Array, Array]:
        root = self._origin.whitener @ factor.build_root_matrix()
        weighted = root @ root.T
        scale = weighted.trace() / self._total_share
        return (weighted / scale - self._share_matrix).ravel() / self.rank**0.5, scale

    def from_vector(self, vector: Array) -> Factor:
        change = vector.reshape(self.rank, self.rank) * self.rank**0.5
        return self._build_factor(self._share_matrix + change)[0]


class ShrunkChart(DenseChart):
    """A dense matrix that exceeds a multiple of its diagonal, as every shrunk estimate does.

    Without that bound a step can make it singular, where the gradient of the shrinkage is infinite.
    """

    factor: Shrunk

    def _build_factor(self, weighted_matrix: Array) -> tuple[Factor, Array]:
        """Shrink the matrix toward its diagonal, as far as the bound requires."""
        values, vectors = np.linalg.eigh(weighted_matrix)
        deviations, origin = np.sqrt(np.maximum(values, MIN_SHARE))[..., None, :], self._origin
        root = vectors * deviations
        target_root = origin.whitener * np.sqrt(sum_row_squares(origin.root @ root))[..., None, :]
        whitened = (vectors / deviations).mT @ target_root
        bound = SHRINKAGE_BOUND_FRACTION * self.factor.shrinkage * self.factor.observed_fraction
        ratio = np.minimum(1 / np.linalg.eigvalsh(whitened @ whitened.mT)[..., -1:, None], bound)
        weight = (bound - ratio) / (1 - ratio)
        return super()._build_factor(
            (1 - weight) * root @ root.mT + weight * target_root @ target_root.mT
        )

    def compute_shrinkage_gradient(self, gradient: Array) -> Array:
        """Return the gradient's counterpart that vanishes where EM with shrinkage converges."""
        identity, factor = np.eye(self.rank), self._replace_root(self.diagonal_map, self.shares)
        update = factor.update_parameters(identity - self.rank * gradient, True)
        root = self.pair.transform_root(update.factor, self.term)
        shrunk = (identity - root @ root.mT) / (self.rank * (1 - factor.shrinkage))
        # Shrinkage does not apply to the scale.
        return (
            shrunk + identity * ((gradient - shrunk).trace(0, -2, -1) / self.rank)[..., None, None]
        )

    def compute_shrinkage_information(self) -> Array:
        """Return the derivative of the shrinkage's gradient in each entry.

        It is large in a direction whose variance is far below that of the factor's diagonal.
        """
        target = Diagonal(np.sqrt(self.factor.compute_variances()))
        ratios = sum_row_squares(self.pair.transform_root(target, self.term))
        multipliers = np.maximum(ratios[..., :, None] + ratios[..., None, :] - 1, 1)
        return multipliers * self.factor.shrinkage / (1 - self.factor.shrinkage) / self.rank


class DiagonalChart(Chart):
    """A diagonal matrix. The variables are the relative changes of its variances."""

    @cached_property
    def _root(self) -> Array:
        return self.pair.transform_root(self.factor, self.term)

    @cached_property
    def diagonal_map(self) -> Array:
        return np.eye(self.rank) if self.pair.is_uncorrelated else self._root**2

    def contract(self, matrices: Array) -> Array:
        root = self._root[..., None, :, :]
        return np.vecdot(root, matrices @ root, axis=-2)

    def expand(self, variables: Array) -> Array:
        return self._root * variables[..., None, :] @ self._root.mT

    def compute_information(self, weights: Array, other: Chart) -> Array:
        root, total = self._root, 0.0
        rows, columns = np.triu_indices(self.rank, 1)
        batch_size = max(MAX_PRODUCT_CELLS * self.rank // root.size, 1)
        for start in range(0, max(len(rows), 1), batch_size):
            row, column = rows[start : start + batch_size], columns[start : start + batch_size]
            products = root[..., row, :] * root[..., column, :]
            products = products * np.sqrt(2 * weights[..., row, column, None].clip(0))
            total = total + products.mT @ products
        return total

    def move(self, variables: Array, entries: Array) -> tuple[Factor, Array]:
        ratios = np.maximum(1 + variables, MIN_SHARE / self.variable_shares)
        scale = np.vecdot(ratios, self.scale_weights)
        return Diagonal(np.sqrt(self.factor.compute_variances() * ratios / scale[..., None])), scale

    @property
    def vector_size(self) -> int:
        return self.factor.size

    def to_vector(self, factor: Factor) -> tuple[Array, Array]:
        ratios = factor.compute_variances() / self.factor.compute_variances()
        scale = ratios @ self.scale_weights
        return (ratios / scale - 1) * self.variable_shares / self.rank**0.5, scale

    def from_vector(self, vector: Array) -> Factor:
        return self.move(vector * self.rank**0.5 / self.variable_shares, None)[0]


class ParameterChart(Chart):
    """A correlation matrix with a few parameters, in the coordinates of `Factor.to_vector`."""

    has_scale = False

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The longest steps in each parameter. A factor may clip them at limits of its own."""
        factor, shape = self.factor, (*self.factor.batch_shape, self.vector_size)
        lower, upper = (
            np.stack(
                [
                    factor.from_vector(step).to_vector(factor).reshape(shape)[..., index]
                    for index, step in enumerate(length * np.eye(self.vector_size))
                ],
                axis=-1,
            )
            for length in (-MAX_PARAMETER_STEP, MAX_PARAMETER_STEP)
        )
        return lower.clip(max=0), upper.clip(0)

    @cached_property
    def _derivatives(self) -> Array:
        def build_matrix(vector: Array) -> Array:
            root = self.pair.transform_root(self.factor.from_vector(vector), self.term)
            return root @ root.mT

        shifts = DIFFERENCE_STEP * np.eye(self.vector_size)
        differences = [build_matrix(shift) - build_matrix(-shift) for shift in shifts]
        lower, upper = self._bounds
        widths = upper.clip(max=DIFFERENCE_STEP) - lower.clip(-DIFFERENCE_STEP)
        return np.stack(differences, axis=-3) / np.maximum(widths, DIFFERENCE_STEP)[..., None, None]

    @cached_property
    def diagonal_map(self) -> Array:
        return self._derivatives.diagonal(0, -2, -1).mT

    def compute_bounds(self) -> tuple[Array, Array]:
        return self._bounds

    def contract(self, matrices: Array) -> Array:
        return np.einsum("...qij,...pij->...qp", matrices, self._derivatives)

    def expand(self, variables: Array) -> Array:
        return np.einsum("...p,...pij->...ij", variables, self._derivatives)

    def compute_information(self, weights: Array, other: Chart) -> Array:
        return other.contract(weights[..., None, :, :] * self._derivatives)

    def move(self, variables: Array, entries: Array) -> tuple[Factor, Array]:
        return self.factor.from_vector(variables), 1.0

    @property
    def vector_size(self) -> int:
        return self.factor.parameter_count

    @cached_property
    def _unit(self) -> float:
        return float(np.sqrt(sum_row_squares(self.shares) / self.rank))

    def to_vector(self, factor: Factor) -> tuple[Array, Array]:
        return factor.to_vector(self.factor) * self._unit, 1.0

    def from_vector(self, vector: Array) -> Factor:
        return self.factor.from_vector(vector / self._unit)


def create_chart(pair: FactorPair, term: int, shares: Array) -> Chart:
    """Return the chart that suits the structure of an estimated factor."""
    factor = pair.factors[term]
    if not factor.has_variances:
        return ParameterChart(pair, term, shares)
    if factor.shrinkage:
        return ShrunkChart(pair, term, shares)
    return (DenseChart if factor.is_dense else DiagonalChart)(pair, term, shares)
