"""A CP or Tucker decomposition as plain arrays, whichever software fitted it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from ..components import Record, register
from ..data.frame import Frame
from ..decomposition.contraction import (
    compute_khatri_rao,
    generate_contractions,
    reconstruct_tucker,
)
from ..linalg import TINY, Array
from .counting import count_cp_parameters, count_tucker_parameters


@dataclass(frozen=True, eq=False)
class Factorization(Record, ABC):
    """A core, and for each mode a matrix with a row for each component.

    Attributes:
        core: The weights of a CP decomposition, or the core of a Tucker decomposition.
        factors: NaN in the slices whose loadings the observed cells do not determine.
    """

    core: Array
    factors: Sequence[Array]

    record_keys = ("core", "factors")

    @property
    def ranks(self) -> list[int]:
        return [len(rows) for rows in self.factors]

    def fill_undetermined(self) -> Self:
        """Return this factorization with zeros in place of NaN."""
        return replace(self, factors=[*map(np.nan_to_num, self.factors)])

    @property
    def min_slice_counts(self) -> list[int]:
        """For each mode, the number of slices that a refit needs."""
        return self.ranks

    @abstractmethod
    def permute_modes(self, modes: Sequence[int]) -> Self:
        """Return the factorization of the tensor transposed to the order `modes`."""

    @abstractmethod
    def count_parameters(self, shape: Sequence[int]) -> int:
        """Return the number of free parameters of a tensor of `shape` with these ranks."""

    @abstractmethod
    def compute_inner_products(self, tensor: Array) -> Array:
        """Return the inner product of `tensor` with the term of each entry of `core`."""

    @abstractmethod
    def build_core_frame(self, modes: Frame) -> Frame:
        """Return the frame of `core`, given that of the tensor."""

    @abstractmethod
    def split_mode(self, mode: int) -> tuple[Array, Array]:
        """Return the scores, (slices, rank), and the basis, (rank, *other modes), of `mode`.

        Their product is the tensor, with `mode` on axis 0.
        """

    @abstractmethod
    def compare_halves(self, first: Self, second: Self, modes: Sequence[int]) -> HalfComparison:
        """Compare the loadings in `modes` of two factorizations that have the ranks of this one."""


@dataclass(frozen=True, eq=False)
class HalfComparison:
    """The agreement of two factorizations, in the component order of a third.

    Attributes:
        congruences: Of shape (components, modes). NaN beyond a mode's rank.
        loadings: For each mode an array (2, rank, size) of unit rows, aligned with the third.
    """

    congruences: Array
    loadings: Sequence[Array]


@register
class CPFactorization(Factorization):
    record_kind = "cp factorization"

    @property
    def min_slice_counts(self) -> list[int]:
        """Two slices can determine any number of components, unless the tensor is a matrix."""
        return self.ranks if len(self.factors) == 2 else [min(rank, 2) for rank in self.ranks]

    def permute_modes(self, modes: Sequence[int]) -> Self:
        return replace(self, factors=[self.factors[mode] for mode in modes])

    def count_parameters(self, shape: Sequence[int]) -> int:
        return count_cp_parameters(shape, len(self.core))

    def compute_inner_products(self, tensor: Array) -> Array:
        mode, contraction = next(generate_contractions(tensor, [*self.factors]))
        return self.core * np.vecdot(contraction, self.factors[mode])

    def build_core_frame(self, modes: Frame) -> Frame:
        return modes.select_axes([]).with_axis("component", len(self.core), range(len(self.core)))

    def split_mode(self, mode: int) -> tuple[Array, Array]:
        others = [*self.factors[:mode], *self.factors[mode + 1 :]]
        basis = compute_khatri_rao(others).reshape(-1, *(rows.shape[1] for rows in others))
        return self.factors[mode].T * self.core, basis

    def compare_halves(self, first: Self, second: Self, modes: Sequence[int]) -> HalfComparison:
        """Pair the components of the halves, and then assign each pair to a component of this."""
        from scipy.optimize import linear_sum_assignment

        def compute_similarities(left: Self, right: Self) -> Array:
            return abs(prod(_compute_cosines(left.factors[k], right.factors[k]) for k in modes))

        _, partners = linear_sum_assignment(compute_similarities(first, second), maximize=True)
        similarities = (
            compute_similarities(self, first) + compute_similarities(self, second)[:, partners]
        )
        _, order = linear_sum_assignment(similarities, maximize=True)
        congruences, loadings = [], []
        for mode in modes:
            left = _align_signs(first.factors[mode][order], self.factors[mode])
            right = _align_signs(second.factors[mode][partners[order]], left)
            congruences.append(_compute_cosines(left, right).diagonal())
            loadings.append(normalize_rows(np.stack([left, right])))
        return HalfComparison(np.stack(congruences, axis=1), loadings)


@register
class TuckerFactorization(Factorization):
    record_kind = "tucker factorization"

    def permute_modes(self, modes: Sequence[int]) -> Self:
        return type(self)(self.core.transpose(modes), [self.factors[mode] for mode in modes])

    def count_parameters(self, shape: Sequence[int]) -> int:
        return count_tucker_parameters(shape, self.ranks)

    def compute_inner_products(self, tensor: Array) -> Array:
        return self.core * reconstruct_tucker(tensor, [rows.T for rows in self.factors])

    def build_core_frame(self, modes: Frame) -> Frame:
        frame = modes.select_axes([])
        for mode, rank in enumerate(self.ranks):
            name = f"{modes.dims[mode]}_component" if modes.dims else ""
            frame = frame.with_axis(name, rank, range(rank), prepend=False)
        return frame

    def split_mode(self, mode: int) -> tuple[Array, Array]:
        others = [*self.factors[:mode], *self.factors[mode + 1 :]]
        core = np.moveaxis(self.core, mode, 0)
        # The norms of the core's slices have the role of the weights of CP.
        weights = np.hypot.reduce(abs(core).reshape(len(core), -1), axis=1).clip(TINY)
        return self.factors[mode].T * weights, reconstruct_tucker((core.T / weights).T, others)

    def compare_halves(self, first: Self, second: Self, modes: Sequence[int]) -> HalfComparison:
        """Use the cosines of the principal angles, because only the subspaces are unique."""
        congruences = np.full((max(self.ranks[mode] for mode in modes), len(modes)), np.nan)
        loadings = []
        for column, mode in enumerate(modes):
            pair = np.stack([first.factors[mode], second.factors[mode]])
            is_undetermined = np.isnan(pair).any(axis=(0, 1))
            bases = np.linalg.qr(np.where(is_undetermined, 0, pair).mT).Q.mT
            cosines = np.linalg.svdvals(bases[0] @ bases[1].T)
            congruences[: len(cosines), column] = cosines.clip(max=1)
            # The orthogonal Procrustes rotation of each basis to the loadings of this one.
            targets = np.nan_to_num(normalize_rows(self.factors[mode]))
            left, _, right = np.linalg.svd(targets @ bases.mT, full_matrices=False)
            loadings.append(np.where(is_undetermined, np.nan, left @ right @ bases))
        return HalfComparison(congruences, loadings)


def build_factorization(core: Array, factors: Sequence[Array]) -> Factorization:
    """Return a CP factorization if `core` is a vector, and otherwise a Tucker factorization."""
    return (CPFactorization if core.ndim == 1 else TuckerFactorization)(core, factors)


def normalize_rows(rows: Array) -> Array:
    """Scale each row to unit norm over its entries that are not NaN."""
    return rows / np.hypot.reduce(abs(np.nan_to_num(rows)), axis=-1, keepdims=True).clip(TINY)


def _compute_cosines(left: Array, right: Array) -> Array:
    """Return the cosine of each pair of rows, over the slices that both matrices determine."""
    is_undetermined = np.isnan(left).any(axis=0) | np.isnan(right).any(axis=0)
    left, right = (normalize_rows(np.where(is_undetermined, 0, rows)) for rows in (left, right))
    return (left @ right.T).clip(-1, 1)


def _align_signs(rows: Array, targets: Array) -> Array:
    return rows * np.where(_compute_cosines(rows, targets).diagonal() < 0, -1, 1)[:, None]
