"""The CP mean: a sum of outer products of vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import nan, prod
from typing import ClassVar, Self

import numpy as np

from ..components import Parameter, register
from ..covariance.base import Covariance
from ..covariance.kronecker import build_white_noise
from ..decomposition.als import Sweep
from ..decomposition.contraction import reconstruct_cp
from ..decomposition.cp import TINY_NORM, build_cp_sweep, estimate_coupling, rescale_factors
from ..decomposition.cp_starts import initialize_cp
from ..decomposition.masked_starts import MaskedSearch
from ..decomposition.rank_one import draw_random_starts, fit_rank_one
from ..decomposition.solvers import ModeSolver
from ..linalg import TINY, Array
from .base import Mean, Rows
from .counting import count_cp_parameters
from .cp_components import (
    compute_weights,
    list_component_parameters,
    move_signs,
    rotate_matrix_components,
)
from .evidence import compute_core_consistency, compute_matched_congruence
from .factorization import normalize_rows
from .low_rank import LowRankMean, label_loadings
from .results import ComponentEvidence, CPModel, MeanModel, ResultContext
from .surrogates import refit_by_surrogates
from .whitening import WhitenedAverage, whiten_factors

# Components largely cancel if a congruence is below this, or if the largest component has this
# many times the energy of their sum.
DEGENERATE_CONGRUENCE, DEGENERATE_CANCELLATION_RATIO = -0.85, 10
# Components are nearly dependent if their congruence matrix has an eigenvalue below this.
DIVERGING_EIGENVALUE = 0.01
# A remaining improvement below this fraction of the scale is round-off.
CONVERGED_IMPROVEMENT = 1e-12
# Missing cells couple the components: ALS's rate is at least the missing fraction over this.
MISSING_RATE_DIVISOR = 5
# Components with this many times the energy of their sum grow too slowly to detect, but without
# limit.
DIVERGED_CANCELLATION_RATIO = 300
# The tolerance of a start, which the optimizer refines.
EXTENDED_START_TOLERANCE = 1e-5


@register
@dataclass(eq=False)
class CPMean(LowRankMean):
    """`start` holds the user's factors, which replace the search for a start."""

    factors: list[Array]
    remaining_improvement: Array = 0.0
    misfit: Array = None
    start: list[Array] | None = None

    can_refit_observed = True

    record_kind = "cp"
    record_keys: ClassVar[tuple[str, ...]] = ("factors",)

    def __post_init__(self) -> None:
        self.name = f"CP, rank {self.ranks[0]}"

    @classmethod
    def create_zero(cls, shape: Sequence[int], rank: int) -> Self:
        return cls(build_zero_factors(shape, rank))

    def _with_factors(
        self, factors: list[Array], remaining_improvement: Array = 0.0, misfit: Array = None
    ) -> Self:
        return replace(
            self, factors=factors, remaining_improvement=remaining_improvement, misfit=misfit
        )

    @cached_property
    def _values(self) -> Array:
        if not self.ranks[0]:
            return np.zeros([factor.shape[-1] for factor in self.factors])
        return reconstruct_cp(self.factors)

    def get_values(self, rows: Rows = slice(None)) -> Array:
        return self._values

    # The steps that a constraint changes. Their factors are whitened.

    def _create_solvers(self, covariance: Covariance) -> list[ModeSolver]:
        return [ModeSolver()] * len(self.factors)

    def _search_factors(
        self, tensor: Array, solvers: Sequence[ModeSolver], rng: np.random.Generator
    ) -> list[Array]:
        """Return the best of several starts for `tensor`, scaled for sweeps."""
        return initialize_cp(tensor, self.ranks[0], rng)

    def _fit_component(self, residual: WhitenedAverage, rng: np.random.Generator) -> list[Array]:
        """Return the best rank-1 term of `residual`, in the data's coordinates."""
        units, value = fit_rank_one(residual.tensor, draw_random_starts(residual.tensor.shape, rng))
        return residual.colorize([value * units[0], *units[1:]])

    def _restore_factors(self, whitened: WhitenedAverage, factors: list[Array]) -> list[Array]:
        """Convert factors from the sweeps on `whitened` to the data's coordinates."""
        return whitened.colorize(rescale_factors(factors, for_sweeps=False))

    # Estimation

    def refit(self, data: Array, covariance: Covariance, tol: float) -> Self:
        if not covariance.is_separable:
            return refit_by_surrogates(self, data, covariance, tol)
        covariance = covariance.separable_part
        whitened = WhitenedAverage.from_data(data, covariance)
        sweep = build_cp_sweep(whitened.tensor, self._create_solvers(covariance))
        return self._optimize(whitened, sweep, covariance, tol)

    def refit_observed(
        self, data: Array, observed_fractions: Array, covariance: Covariance, tol: float
    ) -> Self:
        whitened = WhitenedAverage.from_data(data, covariance)
        solvers = self._create_solvers(covariance)
        sweep = build_cp_sweep(whitened.tensor, solvers, observed_fractions)
        if data.shape[-len(solvers) - 1] > 1:  # its sum of squares is then that of a perfect fit
            whitened = replace(
                whitened, tensor=whitened.tensor / np.sqrt(observed_fractions.clip(TINY))
            )
        min_rate = (1 - observed_fractions.mean()) / MISSING_RATE_DIVISOR
        return self._optimize(whitened, sweep, covariance, tol, min_rate)

    def _optimize(
        self,
        whitened: WhitenedAverage,
        sweep: Sweep,
        covariance: Covariance,
        tol: float,
        min_rate: float = 0.0,
    ) -> Self:
        start = rescale_factors(whitened.whiten(self.factors), for_sweeps=True)
        state, *fit_statistics = whitened.optimize_factors(
            sweep, start, covariance, tol, max(estimate_coupling(start), min_rate)
        )
        return self._with_factors(self._restore_factors(whitened, state.factors), *fit_statistics)

    def get_parameters(self) -> list[Array]:
        return self.factors

    def with_parameters(self, parameters: list[Array]) -> Self:
        return self._with_factors(parameters)

    def create_start(self, data: Array, covariance: Covariance, rng: np.random.Generator) -> Self:
        if self.start is not None and not self.factors[0].any():
            return self._with_factors(self.start)
        whitened = WhitenedAverage.from_data(data, covariance)
        factors = self._search_factors(whitened.tensor, self._create_solvers(covariance), rng)
        return replace(self._with_factors(self._restore_factors(whitened, factors)), start=None)

    def refine_masked_start(
        self,
        data: Array,
        observed_fractions: Array,
        covariance: Covariance,
        is_sparse: bool,
        rng: np.random.Generator,
    ) -> Self:
        if self.start is not None:
            return self
        if not covariance.is_uncorrelated or covariance.is_singular:
            if not is_sparse:
                return self  # this start used `covariance`, which a masked search would ignore
            covariance = build_white_noise(covariance.shape).with_scale(covariance.scale)
        whitened = WhitenedAverage.from_data(data, covariance)
        solvers = self._create_solvers(covariance)
        search = MaskedSearch(whitened.tensor, observed_fractions, solvers, rng)
        start = rescale_factors(whitened.whiten(self.factors), for_sweeps=True)
        if is_sparse:
            initialize = partial(self._search_factors, solvers=solvers, rng=rng)
            factors = search.improve_sparse_start(start, initialize)
        else:
            factors = search.improve_start(start)
        return self._with_factors(self._restore_factors(whitened, factors))

    def add_component(
        self, residual: Array, covariance: Covariance, rng: np.random.Generator
    ) -> Self:
        """Return this mean plus the best rank-1 term of the whitened `residual`."""
        component = self._fit_component(WhitenedAverage.from_data(residual, covariance), rng)
        return self._with_factors([*map(np.concat, zip(self.factors, component, strict=True))])

    def compute_weights(self) -> Array:
        return compute_weights(self.factors)

    def sort_components(self) -> Array:
        """Return the indices of the components by descending weight."""
        return np.argsort(-abs(self.compute_weights()), kind="stable")

    def _compute_gram(self, covariance: Covariance) -> Array:
        """Return the inner products of the whitened components."""
        whitened = whiten_factors(self.factors, covariance)
        return prod(rows @ rows.T for rows in whitened)

    def compute_congruences(self, covariance: Covariance) -> Array:
        """Return the cosines between the whitened components. Near -1, two of them cancel."""
        gram = self._compute_gram(covariance)
        norms = np.sqrt(gram.diagonal()) + TINY_NORM
        return gram / norms / norms[:, None]

    def compute_cancellation_ratio(self, covariance: Covariance) -> float:
        """Return the energy of the largest component divided by that of their sum."""
        gram = self._compute_gram(covariance)
        return float(gram.diagonal().max() / max(gram.sum(), TINY))

    def is_degenerate(self, covariance: Covariance) -> bool:
        """Return whether components largely cancel each other."""
        return bool(
            self.compute_congruences(covariance).min() < DEGENERATE_CONGRUENCE
            or self.compute_cancellation_ratio(covariance) > DEGENERATE_CANCELLATION_RATIO
        )

    def is_diverging(self, covariance: Covariance) -> bool:
        is_unconverged = self.remaining_improvement > CONVERGED_IMPROVEMENT * covariance.scale
        return bool(
            is_unconverged
            and np.linalg.eigvalsh(self.compute_congruences(covariance))[0] < DIVERGING_EIGENVALUE
        )

    def compute_min_component_energy(self, covariance: Covariance) -> float:
        return float(np.linalg.eigvalsh(self._compute_gram(covariance))[0])

    def count_parameters(self, covariance: Covariance) -> int:
        return count_cp_parameters(covariance.ranks, self.ranks[0])

    def build_greedy_start(
        self,
        covariance: Covariance,
        select_covariance: Callable[[Mean, Covariance, bool], Covariance],
        impute_data: Callable[[Mean, Covariance], Array],
        tol: float,
        rng: np.random.Generator,
    ) -> tuple[Mean, Covariance]:
        mean = self._with_factors(build_zero_factors(covariance.shape, 0))
        for index in range(self.ranks[0]):
            covariance = select_covariance(mean, covariance, index > 0)
            mean = mean.add_component(
                impute_data(mean, covariance) - mean.get_values(), covariance, rng
            )
            mean = mean.refit(impute_data(mean, covariance), covariance, tol)
        return self._with_factors(mean.factors), covariance

    def dominates_residual(
        self, residual: Array, covariance: Covariance, energy_ratio: float, rng: np.random.Generator
    ) -> bool:
        if self.start is not None:
            return True
        residual_energy = compute_rank_one_energy(residual, covariance, rng)
        return self.compute_min_component_energy(covariance) > energy_ratio * residual_energy

    def extend_start(
        self, null: Mean, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> Self:
        mean = self.with_parameters(
            null.factors if isinstance(null, CPMean) else build_zero_factors(data.shape[1:], 0)
        )
        while mean.ranks[0] < self.ranks[0]:
            mean = mean.add_component(data - mean.get_values(), covariance, rng)
        return mean.refit(data, covariance, EXTENDED_START_TOLERANCE)

    def has_diverged(self, covariance: Covariance) -> bool:
        return self.compute_cancellation_ratio(covariance) > DIVERGED_CANCELLATION_RATIO

    def describe_degeneracy(self, covariance: Covariance) -> list[str]:
        if not self.is_degenerate(covariance):
            return []
        congruences = self.compute_congruences(covariance)
        pair = np.unravel_index(congruences.argmin(), congruences.shape)
        first, second = sorted(self.sort_components().argsort()[list(pair)])
        return [
            f"The CP fit is degenerate: components {first} and {second} largely cancel each other "
            f"(congruence {congruences.min():.3f}), and may be diverging. Do not interpret them; a "
            "lower rank or a Tucker mean avoids this."
        ]

    def contains_model(self, null: Mean, shape: tuple[int, ...]) -> bool:
        if isinstance(null, CPMean):
            has_constraints = {*self.nonnegative_modes} <= {*null.nonnegative_modes}
            return has_constraints and null.ranks[0] <= self.ranks[0]
        return super().contains_model(null, shape)

    def list_parameters(
        self, result: MeanModel | None = None, refits: Self | None = None
    ) -> Iterator[Parameter]:
        if sum(rows.shape[-1] > 1 for rows in self.factors) < 3:
            return  # the components of a matrix are not unique
        order = self.sort_components()
        reference = [rows[order] for rows in self.factors]
        refitted = None if refits is None else refits.factors
        yield from list_component_parameters(reference, result, refitted)

    def build_result(self, context: ResultContext) -> CPModel:
        modes = context.modes
        factors, undetermined_masks = self._mask_undetermined_loadings(context.observed_mask)
        masked = CPMean(factors)
        order = masked.sort_components()
        weights = abs(masked.compute_weights())[order]
        units = [normalize_rows(rows[order]) for rows in factors]
        weights, units = self._standardize_components(weights, units)
        components = modes.select_axes([]).with_axis("component", len(weights), range(len(weights)))
        return CPModel(
            components.wrap_array(weights), label_loadings(units, modes, undetermined_masks)
        )

    def _standardize_components(
        self, weights: Array, units: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Resolve what the mean's values leave open: signs, and the rotation of a matrix."""
        weights, units = rotate_matrix_components(weights, units)
        return weights, move_signs(units, 0)

    def assess_components(
        self, data: Array, covariance: Covariance, rng: np.random.Generator
    ) -> ComponentEvidence:
        consistency = compute_core_consistency(self.factors, data, covariance)
        if consistency < 0:  # the components are rejected, and fits to halves would converge slowly
            return ComponentEvidence(
                self.compute_min_component_energy(covariance), nan, consistency
            )
        return (
            super().assess_components(data, covariance, rng)._replace(core_consistency=consistency)
        )

    def _compute_agreement(self, pairs: Sequence[Sequence[Array]]) -> float:
        """Return the lowest congruence of matched components, if the components are unique."""
        if len(self.factors) == 2:
            return super()._compute_agreement(pairs)
        return compute_matched_congruence(pairs)


def build_zero_factors(shape: Sequence[int], rank: int) -> list[Array]:
    return [np.zeros((rank, size)) for size in shape]


def compute_rank_one_energy(
    residual: Array, covariance: Covariance, rng: np.random.Generator
) -> float:
    """Return the sum of squares of the best rank-1 term of the whitened average residual."""
    component = CPMean.create_zero(covariance.shape, 0).add_component(residual, covariance, rng)
    return component.compute_min_component_energy(covariance)
