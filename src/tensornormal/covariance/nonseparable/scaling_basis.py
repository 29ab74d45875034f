"""The directions in which cells can be rescaled, and the Fisher information of each.

For Σ = D B D, the information of log D is I + B⁻¹ ∘ B per observation. If B is a Kronecker
product, so is the second term, and one eigendecomposition for each mode diagonalizes it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from ...linalg import Array, check_dense_size, compute_outer_product, multiply_axis
from ..base import Covariance
from ..factors.base import Factor
from ..factors.subset import pad_slices

# The number of matrices of a mode's size that a `MatrixBasis` needs.
WORKING_MATRIX_COUNT = 16


@dataclass(frozen=True, eq=False)
class ScalingBasis:
    """An orthonormal basis of tensors: the outer products of one eigenvector of each mode.

    Attributes:
        modes: The eigenvectors of each mode.
        information: The Fisher information of each tensor, per observation.
        cell_information: That of each cell by itself.
        is_free: Marks the tensors that neither the scale nor a factor's variances can imitate.
    """

    modes: list[ModeBasis]
    information: Array
    cell_information: Array
    is_free: Array

    @classmethod
    def from_covariance(cls, covariance: Covariance) -> Self:
        """The information is exact if `covariance` is separable."""
        product = covariance.approximate_separably()
        factors = product.factors
        modes = [*map(_create_mode_basis, factors)]
        sizes = [basis.eigenvalues.shape[-1] for basis in modes]
        is_free = np.ones(sizes, bool)
        for mode, factor in enumerate(covariance.separable_part.factors):
            main_effects = np.moveaxis(is_free, mode, -1)[(0,) * (len(sizes) - 1)]
            main_effects[: None if factor.has_variances else 1] = False
        rank_fraction = covariance.rank / prod(len(_find_varying_slices(each)) for each in factors)
        information = rank_fraction * (
            1 + compute_outer_product(each.eigenvalues for each in modes)
        )
        return cls(modes, information, 1 + product.compute_variance_inflations(), is_free)

    def to_coefficients(self, tensor: Array) -> Array:
        """Return the coefficients of `tensor`, with zeros for the tensors that are not free."""
        for axis, basis in enumerate(self.modes, -len(self.modes)):
            tensor = basis.to_coefficients(tensor, axis)
        return tensor * self.is_free

    def to_tensor(self, coefficients: Array) -> Array:
        for axis, basis in enumerate(self.modes, -len(self.modes)):
            coefficients = basis.to_slices(coefficients, axis)
        return coefficients


class ModeBasis(ABC):
    """The eigenvectors of C⁻¹ ∘ C for a factor C. The first is constant on the slices that vary."""

    eigenvalues: Array

    @abstractmethod
    def to_coefficients(self, x: Array, axis: int) -> Array: ...

    @abstractmethod
    def to_slices(self, coefficients: Array, axis: int) -> Array: ...


class MatrixBasis(ModeBasis):
    """The eigenvectors of any factor, in the columns of a matrix.

    Rescaling slices that obey an exact relation would break it, so such a mode has only the
    constant eigenvector.
    """

    def __init__(self, factor: Factor) -> None:
        subject = "The information of the cell variances"
        check_dense_size(factor.size, subject, "Leave them out.", WORKING_MATRIX_COUNT)
        indices = _find_varying_slices(factor)
        count = len(indices) if len(indices) == factor.rank else 1
        # The constant column is an eigenvector with the eigenvalue 1.
        basis = np.zeros((factor.size, count))
        basis[indices] = _build_contrasts(len(indices), count)
        contrasts = basis[:, 1:]
        product = factor.precision_matrix * factor.build_matrix()
        values, rotation = np.linalg.eigh(contrasts.T @ product @ contrasts)
        constant = np.broadcast_to(basis[:, :1], (*factor.batch_shape, factor.size, 1))
        self.eigenvalues = np.concat([np.ones((*factor.batch_shape, 1)), values.clip(1)], axis=-1)
        self.eigenvectors = np.concat([constant, contrasts @ rotation], axis=-1)

    def to_coefficients(self, x: Array, axis: int) -> Array:
        return multiply_axis(x, self.eigenvectors.mT, axis)

    def to_slices(self, coefficients: Array, axis: int) -> Array:
        return multiply_axis(coefficients, self.eigenvectors, axis)


class CosineBasis(ModeBasis):
    """The eigenvectors of I plus `couplings` times the Laplacian of a path. They need no matrix."""

    def __init__(self, factor: Factor, couplings: Array) -> None:
        self.indices, self.size = _find_varying_slices(factor), factor.size
        angles = np.pi * np.arange(factor.rank) / factor.rank
        self.eigenvalues = 1 + couplings * (2 - 2 * np.cos(angles))

    def to_coefficients(self, x: Array, axis: int) -> Array:
        from scipy.fft import dct

        return dct(x.take(self.indices, axis), axis=axis, norm="ortho")

    def to_slices(self, coefficients: Array, axis: int) -> Array:
        from scipy.fft import idct

        slices = idct(coefficients, axis=axis, norm="ortho")
        return pad_slices(slices, self.indices, self.size, axis)


def _create_mode_basis(factor: Factor) -> ModeBasis:
    """Uncorrelated slices and an evenly spaced Markov chain have the cosine basis."""
    inner = factor.nonconstant_factor
    if inner.is_uncorrelated or inner.precision_bandwidth == 1:
        # This is the diagonal of the weighted Laplacian, in which an end has one neighbor.
        degrees = inner.compute_precisions() * inner.compute_variances() - 1
        if np.allclose(degrees[..., 1:-1], 2 * degrees[..., :1]):
            return CosineBasis(factor, degrees[..., :1])
    return MatrixBasis(factor)


def _find_varying_slices(factor: Factor) -> Array:
    return np.flatnonzero(factor.compute_variances().reshape(-1, factor.size)[0])


def _build_contrasts(size: int, count: int) -> Array:
    """Return `count` orthonormal columns: the constant one, and then Helmert contrasts."""
    columns = np.triu(np.ones((size, count))) - np.eye(size, count) * np.arange(1, count + 1)
    columns[:, 0] = 1
    return columns / np.sqrt(np.vecdot(columns, columns, axis=0))
