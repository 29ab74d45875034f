"""Starting points for a CP with missing cells, which are compared on the observed cells.

The error of an imputation can look like a component, so the best start for the imputed tensor may
lead to a local optimum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from ..linalg import TINY, Array, compute_gram, sum_squares
from .als import ALSState, Sweep, run_als
from .contraction import reconstruct_cp
from .cp import build_cp_sweep, compute_observed_gram, rescale_factors
from .cp_starts import SEARCH_TOLERANCE, bound_lower_rank_distances, build_convergence_test
from .solvers import ModeSolver

# A start is accepted if each component has this many times the energy of any in the residual.
MIN_COMPONENT_ENERGY_RATIO = 4
# Each round has a number of starts, which are the best of the round before, and a number of sweeps.
ROUNDS = ((12, 10), (3, 20))
# With few observed cells, this many imputations are tried before a batch of starts.
SPARSE_ATTEMPT_COUNT, SWEEPS_PER_ATTEMPT = 3, 2
SPARSE_START_COUNT = 4
# The penalty on those starts shrinks by this factor in each stage.
PENALTY_DECAY, PENALTY_STAGE_COUNT, SWEEPS_PER_STAGE = 0.3, 5, 6


@dataclass(frozen=True)
class MaskedSearch:
    """A search on `tensor`, which is zero where `observed_fractions` is."""

    tensor: Array
    observed_fractions: Array
    solvers: Sequence[ModeSolver]
    rng: np.random.Generator

    def improve_start(self, start: list[Array]) -> list[Array]:
        """Sweep from `start`. Unless it dominates the residual, compare it with random starts.

        Those are positive, which needs far fewer sweeps if the components are collinear.
        """
        sweep = self._build_sweep()
        total = float(np.vdot(self.tensor, self.tensor / self.observed_fractions.clip(TINY)))
        start_count, sweep_count = ROUNDS[0]
        state = run_als(sweep, start, build_convergence_test(SEARCH_TOLERANCE, total), sweep_count)
        if self._dominates_residual(state.factors, total - state.explained):
            return state.factors
        factors = self._add_random_starts(state.factors, start_count, self.rng.random)
        for start_count, sweep_count in ROUNDS:
            state = _run_sweeps(sweep, [rows[:start_count] for rows in factors], sweep_count)
            factors = [rows[np.argsort(-state.explained)] for rows in state.factors]
        return [rows[0] for rows in factors]

    def _dominates_residual(self, factors: list[Array], residual_energy: float) -> bool:
        """Return whether the observed cells determine the components' subspace in every mode."""
        rank, units = len(factors[0]), rescale_factors(factors, for_sweeps=False)
        distances = bound_lower_rank_distances(factors)[np.greater_equal(self.tensor.shape, rank)]
        if not len(distances):
            return False
        # The eigenvalues are the observed fractions of the energy of combinations of components.
        inverse_gram = np.linalg.pinv(prod(rows @ rows.T for rows in units), hermitian=True)
        ratios = inverse_gram @ compute_observed_gram(self.observed_fractions, units)
        energy = distances.min() * np.linalg.eigvals(ratios).real.min()
        max_energy = energy * self.observed_fractions.mean() / MIN_COMPONENT_ENERGY_RATIO
        return bool(
            residual_energy < max_energy
            or _bound_rank_one_energy(self.tensor - reconstruct_cp(units) * self.observed_fractions)
            < max_energy
        )

    def improve_sparse_start(
        self, start: list[Array], initialize: Callable[[Array], list[Array]]
    ) -> list[Array]:
        """Like `improve_start`, for few observed cells. A penalty keeps the random starts bounded.

        `initialize` returns a start for a complete tensor.
        """
        sweep, candidate = self._build_sweep(), start
        observed_fraction = self.observed_fractions.mean()
        for remaining_attempts in reversed(range(SPARSE_ATTEMPT_COUNT)):
            candidate = _run_sweeps(sweep, candidate, SWEEPS_PER_ATTEMPT).factors
            fitted = reconstruct_cp(rescale_factors(candidate, for_sweeps=False))
            observed_fit = fitted * self.observed_fractions
            if 2 * np.vdot(observed_fit, fitted) < observed_fraction * sum_squares(fitted):
                break  # the fit is larger in the missing cells than in the observed ones
            residual = np.subtract(self.tensor, observed_fit, out=observed_fit)
            energy = observed_fraction**2 * bound_lower_rank_distances(candidate).max()
            if energy > MIN_COMPONENT_ENERGY_RATIO * _bound_rank_one_energy(residual):
                return candidate
            if remaining_attempts:  # imputing the fitted values makes weak components detectable
                completed = fitted + residual / observed_fraction
                candidate = rescale_factors(initialize(completed), for_sweeps=True)
        factors = self._add_random_starts(start, SPARSE_START_COUNT, self.rng.standard_normal)
        for penalty in observed_fraction * PENALTY_DECAY ** np.arange(1, PENALTY_STAGE_COUNT + 1):
            state = _run_sweeps(self._build_sweep(penalty), factors, SWEEPS_PER_STAGE)
            factors = state.factors
        return [rows[state.explained.argmax()] for rows in factors]

    def _build_sweep(self, penalty: float = 0.0) -> Sweep:
        return build_cp_sweep(self.tensor, self.solvers, self.observed_fractions, penalty)

    def _add_random_starts(
        self, start: list[Array], start_count: int, draw: Callable[[tuple[int, ...]], Array]
    ) -> list[Array]:
        """Return a batch of `start_count` starts, of which `start` is the first."""
        return [
            np.concat([rows[None], solver.project(draw((start_count - 1, *rows.shape)))])
            for rows, solver in zip(start, self.solvers, strict=True)
        ]


def _run_sweeps(sweep: Sweep, factors: list[Array], sweep_count: int) -> ALSState:
    return run_als(sweep, factors, lambda state: False, sweep_count)


def _bound_rank_one_energy(tensor: Array) -> float:
    """Return an upper bound on the energy of a rank-1 term: the top eigenvalue of one mode."""
    return float(
        np.linalg.eigvalsh(compute_gram(tensor, int(np.argmin(tensor.shape)) - tensor.ndim))[-1]
    )
