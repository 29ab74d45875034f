"""The Tucker mean: a core tensor multiplied by a basis in each mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..components import register
from ..covariance.base import Covariance
from ..decomposition.contraction import reconstruct_tucker
from ..decomposition.tucker import build_tucker_sweep, compute_leading_subspaces, restore_core
from ..linalg import Array, unfold_axis
from .base import Mean, Rows
from .counting import count_tucker_parameters
from .cp import CPMean, compute_rank_one_energy
from .low_rank import LowRankMean, compute_hosvd, label_loadings
from .results import ResultContext, TuckerModel
from .surrogates import refit_by_surrogates
from .whitening import WhitenedAverage, whiten_factors


@register
@dataclass(eq=False)
class TuckerMean(LowRankMean):
    core: Array
    factors: list[Array]
    remaining_improvement: Array = 0.0
    misfit: Array = None

    record_kind, record_keys = "tucker", ("core", "factors")

    def __post_init__(self) -> None:
        self.name = f"Tucker, ranks {', '.join(map(str, self.ranks))}"

    @classmethod
    def create_zero(cls, shape: Sequence[int], ranks: Sequence[int]) -> Self:
        return cls(np.zeros(ranks), [np.zeros(pair) for pair in zip(ranks, shape, strict=True)])

    @cached_property
    def _values(self) -> Array:
        return reconstruct_tucker(self.core, self.factors)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self._values

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        if not covariance.is_separable:
            return refit_by_surrogates(self, data, covariance, tol)
        covariance = covariance.separable_part
        whitened = WhitenedAverage.from_data(data, covariance)
        sweep = build_tucker_sweep(whitened.tensor, len(self.factors))
        state, *fit_statistics = whitened.optimize_factors(
            sweep, whitened.whiten(self.factors), covariance, tol, 0
        )
        *bases, core = state.factors
        return type(self)(
            restore_core(core, state.explained, self.ranks),
            whitened.colorize(bases),
            *fit_statistics,
        )

    def create_start(self, data: Array, covariance: Covariance, rng: np.random.Generator) -> Self:
        whitened = WhitenedAverage.from_data(data, covariance)
        bases, core = compute_leading_subspaces(whitened.tensor, self.ranks, rng)
        return type(self)(core, whitened.colorize(bases))

    def get_parameters(self) -> list[Array]:
        return [self.core, *self.factors]

    def with_parameters(self, parameters: list[Array]) -> Self:
        return type(self)(parameters[0], parameters[1:])

    def compute_min_component_energy(self, covariance: Covariance) -> float:
        roots = [np.linalg.qr(rows.T).R.T for rows in whiten_factors(self.factors, covariance)]
        core = reconstruct_tucker(self.core, roots)
        min_singular_values = (
            np.linalg.svdvals(unfold_axis(core, axis))[-1] for axis in range(-core.ndim, 0)
        )
        return float(min(min_singular_values)) ** 2

    def count_parameters(self, covariance: Covariance) -> int:
        return count_tucker_parameters(covariance.ranks, self.ranks)

    def build_greedy_start(
        self,
        covariance: Covariance,
        select_covariance: Callable[[Mean, Covariance, bool], Covariance],
        impute_data: Callable[[Mean, Covariance], Array],
        tol: float,
        rng: np.random.Generator,
    ) -> tuple[Mean, Covariance]:
        components, covariance = CPMean.create_zero(
            covariance.shape, max(self.ranks)
        ).build_greedy_start(covariance, select_covariance, impute_data, tol, rng)
        start = self.create_start(
            components.get_values()[None], covariance, np.random.default_rng(0)
        )
        return start, covariance

    def dominates_residual(
        self, residual: Array, covariance: Covariance, energy_ratio: float, rng: np.random.Generator
    ) -> bool:
        residual_energy = compute_rank_one_energy(residual, covariance, rng)
        return self.compute_min_component_energy(covariance) > energy_ratio * residual_energy

    def contains_model(self, null: Mean, shape: tuple[int, ...]) -> bool:
        if isinstance(null, LowRankMean):
            return all(np.less_equal(np.minimum(null.ranks, shape[1:]), self.ranks))
        return super().contains_model(null, shape)

    def build_result(self, context: ResultContext) -> TuckerModel:
        factors, undetermined_masks = self._mask_undetermined_loadings(context.observed_mask)
        core, factors = compute_hosvd(self.core, factors)
        modes, frame = context.modes, context.modes.select_axes([])
        for mode, rank in enumerate(core.shape):
            name = f"{modes.dims[mode]}_component" if modes.dims else ""
            frame = frame.with_axis(name, rank, range(rank), prepend=False)
        return TuckerModel(
            frame.wrap_array(core), label_loadings(factors, modes, undetermined_masks)
        )

    def _can_fit_slices(self, mode: int, slice_count: int) -> bool:
        return self.ranks[mode] <= slice_count
