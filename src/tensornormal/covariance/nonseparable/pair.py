"""The two factors that a sum of two Kronecker products has on one mode."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from ...components import Record, register
from ...linalg import Array, invert_triangle, sum_row_squares
from ..factors.base import Factor
from ..factors.dense import Dense, Full, compute_cholesky
from ..factors.diagonal import Diagonal
from ..factors.subset import embed_factor


class JointBasis(NamedTuple):
    """A basis in which both factors of a pair are diagonal.

    Attributes:
        factor: Its whitener maps the active slices to the basis.
        eigenvalues: The diagonal of each factor in the basis.
        is_valid: For each batch member, whether the sum of the factors is positive definite.
    """

    factor: Factor
    eigenvalues: tuple[Array, ...]
    is_valid: Array = True


@register
@dataclass(frozen=True, eq=False)
class FactorPair(Record):
    """The factor of each term on one mode. Either may be nearly singular, but not their sum.

    Attributes:
        reference: A fixed factor that defines the support, and well-conditioned coordinates on it.
        factors: The factor of each term on the slices that vary, before it is projected on the
            support.
    """

    reference: Factor
    factors: tuple[Factor, ...]

    record_kind, record_keys = "factor pair", ("reference", "factors")

    @cached_property
    def is_uncorrelated(self) -> bool:
        return all(factor.is_uncorrelated for factor in self.factors)

    @cached_property
    def parameter_count(self) -> int:
        return sum(factor.parameter_count for factor in self.factors)

    @cached_property
    def is_shared(self) -> bool:
        """Whether both terms have the same known factor."""
        if self.parameter_count:
            return False
        ratios = np.divide(*self.basis.eigenvalues)
        return bool(np.allclose(ratios / ratios.mean(), 1))

    def can_absorb(self, term: int) -> bool:
        """Return whether the factor of `term` keeps its structure if the other is added to it."""
        factor, other = self.factors[term], self.factors[1 - term]
        # With one parameter, a structure that absorbs white noise is a linear space.
        is_linear = factor.has_variances or factor.parameter_count == 1
        return (
            factor.absorbs_white_noise
            and (is_linear or other.is_identity)
            and factor.contains_model(other)
        )

    def with_factor(self, term: int, factor: Factor) -> FactorPair:
        return FactorPair(self.reference, (*self.factors[:term], factor, *self.factors[term + 1 :]))

    def embed(self, factor: Factor) -> Factor:
        """Extend a factor on the slices that vary to the whole mode."""
        reference = self.reference
        if reference.nonconstant_factor is reference:
            return factor
        active_indices = np.flatnonzero(reference.compute_variances())
        return embed_factor(factor, active_indices, reference.size, reference.unobserved_mask)

    @cached_property
    def basis(self) -> JointBasis:
        reference = self.reference.nonconstant_factor
        if self.is_uncorrelated:
            precisions = reference.compute_precisions()
            return JointBasis(
                reference, tuple(factor.compute_variances() * precisions for factor in self.factors)
            )
        roots = [reference.whiten(factor.build_root_matrix(), -2) for factor in self.factors]
        grams = [root @ root.mT for root in roots]
        first, second = (
            gram * (reference.rank / 2 / gram.trace(0, -2, -1))[..., None, None] for gram in grams
        )
        triangle, is_valid = compute_cholesky(first + second)
        inverse = invert_triangle(triangle)
        eigenvectors = np.linalg.eigh(inverse @ first @ inverse.mT).eigenvectors
        transform = eigenvectors.mT @ inverse
        factor = Dense(
            reference.colorize(triangle @ eigenvectors, -2),
            reference.whiten_transposed(transform, -1),
            reference.log_det + 2 * np.log(triangle.diagonal(0, -2, -1)).sum(axis=-1),
        )
        # Sums of squares keep the eigenvalues positive, however small they are.
        eigenvalues = tuple(sum_row_squares(transform @ root) for root in roots)
        return JointBasis(factor, eigenvalues, is_valid)

    def transform_root(self, factor: Factor, term: int | None = None) -> Array:
        """Return a root of `factor` in the basis, scaled so that any factor of `term` gives I."""
        root = self._whitener @ factor.build_root_matrix()
        return root if term is None else root / np.sqrt(self.basis.eigenvalues[term])[..., None]

    @cached_property
    def _whitener(self) -> Array:
        basis = self.basis.factor
        if self.is_uncorrelated:
            return basis.whiten(np.eye(basis.size), -2)
        return cast(Dense, basis).whitener

    def compute_squared_norms(self) -> Array:
        """Return the variance that `reference` has in each direction of the basis."""
        if self.is_uncorrelated:
            return np.ones(self.reference.rank)
        return sum_row_squares(self.transform_root(self.reference.nonconstant_factor))

    def build_factor(self, variances: Array) -> Factor:
        """Return the factor that is diagonal in the basis, with these `variances`."""
        basis = self.basis.factor
        if self.is_uncorrelated:
            return Diagonal(np.sqrt(basis.compute_variances() * variances))
        deviations = np.sqrt(variances)[..., None, :]
        return Full(
            basis.build_root_matrix() * deviations,
            basis.whiten_transposed(np.eye(basis.rank) / deviations, -1),
            basis.log_det + np.log(variances).sum(axis=-1),
        )

    def project_factor(self, term: int) -> Factor:
        """Return the factor of `term` after its projection on the support."""
        factor = self.factors[term]
        if factor.rank == self.reference.rank:
            return factor
        return self.build_factor(self.basis.eigenvalues[term])

    @cached_property
    def rotation(self) -> Array:
        """The orthogonal matrix nearest to the map from the basis to the whitened `reference`."""
        root = self.reference.nonconstant_factor.whiten(self.basis.factor.build_root_matrix(), -2)
        left, _, right = np.linalg.svd(root)
        return left @ right
