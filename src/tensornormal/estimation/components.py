"""The first stage of a low-rank fit: the components, by least squares with or without weights.

Weights help if the residual is noise, and harm if it is structure that the mean cannot fit. The
likelihood prefers them in both cases, so they are judged by how well the components replicate.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..covariance.factors.ar1 import AR1
from ..covariance.factors.base import Factor, FactorSpec, ModeSummary
from ..covariance.factors.bounded_diagonal import BoundedDiagonal
from ..covariance.factors.diagonal import Identity
from ..covariance.factors.subset import embed_factor
from ..data.coordinates import Slices
from ..linalg import TINY, broadcast_along_axis, sum_squares
from ..means.base import Mean
from ..missing.results import ConditioningOutputs
from .candidates import MIN_RESIDUAL_FIBERS_PER_SLICE
from .coordinate_candidates import IndexAR1, is_geometric
from .criteria import BayesianInformation
from .joint_fit import Estimate, fit_jointly
from .model import DegenerateError, Model
from .optimizer import OptimizationResult, OptimizerOptions, Status
from .problem import Problem
from .search import Search, coarsen_options
from .specification import ModelSpec

# Least squares is kept without a trial of weights if the variance of its estimate is below this
# fraction of the weakest component's energy. Weights could add at most half of it to a congruence.
NEGLIGIBLE_FRACTION = 0.01
# On more cells, the weighted fit starts from least squares alone, to bound its cost. That is unless
# the variance exceeds the given fraction, which suggests that a component is noise.
MAX_SEARCHED_CELL_COUNT, UNSTABLE_FRACTION = 1 << 15, 0.1
# Weights must divide that variance by this factor, times the square of the factor by which they
# raise the residual sum of squares. A smaller gain is within the error of its estimate.
MIN_VARIANCE_REDUCTION = 1.5
# The tolerance of the refits that measure the variance, which needs about two digits.
REPLICATION_TOLERANCE = 1e-4


class WeightTrial(NamedTuple):
    """A weighted fit, and how it compares with least squares.

    Attributes:
        variance_reduction: The variance of the least-squares mean over that of the weighted one.
        residual_ratio: Its residual sum of squares over that of least squares.
    """

    optimum: OptimizationResult
    variance_reduction: float
    residual_ratio: float

    @property
    def is_better(self) -> bool:
        return self.variance_reduction > MIN_VARIANCE_REDUCTION * max(self.residual_ratio, 1) ** 2


class WeightChoice(NamedTuple):
    """The chosen fit, the reason, and whether a weighted fit was made and lost."""

    optimum: OptimizationResult
    note: str
    has_rejected_weights: bool = False


@dataclass(frozen=True)
class ComponentEstimator:
    """Fits a low-rank mean with identity, AR(1) or bounded diagonal factors on the "auto" modes."""

    problem: Problem
    spec: ModelSpec
    rng: np.random.Generator

    def estimate_components(self, mean: Mean, options: OptimizerOptions) -> Estimate:
        """Return a fit of the form of `mean`, with a note on the choice of weights."""
        coarse_options = coarsen_options(options)
        estimate = self.fit_least_squares(mean, coarse_options)
        if estimate.is_exact:
            return estimate
        optimum, note, _ = self.select_weights(estimate.optimum, coarse_options)
        refined = self.problem.run_optimizer(optimum.model, options)
        optimum = optimum._replace(status=Status.STOPPED) if refined.failure else refined
        return replace(estimate, optimum=optimum, notes=[note])

    def fit_least_squares(self, mean: Mean, options: OptimizerOptions) -> Estimate:
        """Fit `mean` with the identity on the "auto" modes, and the user's factors elsewhere."""
        structures = dict.fromkeys(self.spec.auto_modes, Identity) | dict(self.spec.structures)
        spec = replace(self.spec, structures=structures)
        return fit_jointly(self.problem, mean, spec, options, self.rng)

    def select_weights(
        self, unweighted: OptimizationResult, options: OptimizerOptions
    ) -> WeightChoice:
        """Return the least-squares fit `unweighted` or a weighted one."""
        model, prefix = unweighted.model, "Components estimated by least squares"
        variance = self._estimate_variance(model, model.covariance)
        energy = max(model.mean.compute_min_component_energy(model.covariance), TINY)
        if variance <= NEGLIGIBLE_FRACTION * energy:
            return WeightChoice(
                unweighted,
                f"{prefix}: halves of the data differ by {variance / energy:.1%} of the weakest "
                "component, so weights have little to improve.",
            )
        is_large = self.problem.data.size > MAX_SEARCHED_CELL_COUNT
        is_local = is_large and variance < UNSTABLE_FRACTION * energy
        trial = self._try_weights(model, variance, is_local, options)
        if trial is None:
            return WeightChoice(
                unweighted, f"{prefix}: no slice variances or AR(1) correlations improve the fit."
            )
        factors = trial.optimum.model.covariance.separable_part.factors
        weights = ", ".join(
            f"{factors[mode].name} on {self.spec.names.format_mode(mode)}"
            for mode in self.spec.auto_modes
            if not factors[mode].is_identity
        )
        comparison = (
            f"halves of the data differ {1 / trial.variance_reduction:.2g} times as much, and the "
            f"residual sum of squares is {trial.residual_ratio:.2f} times as large"
        )
        if trial.is_better:
            return WeightChoice(
                trial.optimum,
                f"Components estimated under {weights}. Compared with least squares, {comparison}.",
            )
        note = f"{prefix}. Weights gain too little: under {weights}, {comparison}."
        return WeightChoice(unweighted, note, has_rejected_weights=True)

    def _try_weights(
        self,
        unweighted: Model,
        unweighted_variance: float,
        is_local: bool,
        options: OptimizerOptions,
    ) -> WeightTrial | None:
        """Return the weighted fit with the lowest BIC; None if it has no weights or no maximum."""
        modes = self.spec.auto_modes
        search = self.create_search(unweighted, options)
        try:
            optimum = (
                search.reweight_mean(unweighted) if is_local else search.find_optimum(unweighted)
            )
        except DegenerateError:
            return None
        model = optimum.model
        if all(model.covariance.separable_part.factors[mode].is_identity for mode in modes):
            return None
        return WeightTrial(
            optimum,
            unweighted_variance / (self._estimate_variance(model, unweighted.covariance) + TINY),
            self._sum_residual_squares(replace(unweighted, mean=model.mean))
            / self._sum_residual_squares(unweighted),
        )

    def create_search(self, model: Model, options: OptimizerOptions) -> Search:
        """Return the search among the weights, on the support of `model`."""
        candidates = {mode: self._list_factors(model, mode) for mode in self.spec.auto_modes}
        return Search(self.problem, candidates, BayesianInformation(), options, self.rng)

    def _list_factors(self, model: Model, mode: int) -> list[Factor]:
        """Return an initial factor of each candidate structure, on the support of `model`."""
        covariance = model.covariance.separable_part
        structures: list[FactorSpec] = [Identity]
        if self.spec.is_ordered[mode]:
            is_log_spaced = is_geometric(Slices.from_mode(self.spec.modes, mode))
            structures.append(IndexAR1() if is_log_spaced else AR1)
        fiber_count = model.mean.count_residual_fibers(covariance.ranks, mode)
        can_fit_slice = fiber_count is not None and fiber_count < MIN_RESIDUAL_FIBERS_PER_SLICE
        if model.free_scale and (len(self.problem.data) > 1 or not can_fit_slice):
            structures.append(BoundedDiagonal)
        factor = covariance.factors[mode]
        indices = np.flatnonzero(factor.compute_variances())
        summary = ModeSummary(
            indices,
            np.ones(len(indices)),
            covariance.rank / factor.rank,
            frame=self.spec.modes,
            mode=mode,
        )
        factors = (structure.create_factor(summary) for structure in structures)
        return [
            embed_factor(each, indices, factor.size, factor.unobserved_mask) for each in factors
        ]

    def _estimate_variance(self, model: Model, metric: Covariance) -> float:
        """Return the variance of the fitted mean, summed over cells that `metric` whitens.

        The mean is refitted with the residual negated in the second half of one mode. To first
        order, it changes by half the difference between fits to the two halves.
        """
        mean, covariance = model.mean, model.covariance
        values, whitened = (
            mean.get_values(),
            covariance.whiten(self.problem.compute_residual(model)),
        )
        changes = []
        for axis, size in enumerate(covariance.ranks, -len(covariance.ranks)):
            if size > 1:
                signs = np.where(np.arange(size) < size / 2, 1.0, -1.0)
                residual = covariance.colorize(
                    whitened * broadcast_along_axis(signs, axis, whitened)
                )
                refit = mean.refit(values + residual, covariance, REPLICATION_TOLERANCE)
                changes.append(sum_squares(metric.whiten(refit.get_values() - values)))
        # The draws in missing cells count as data, so the changes are those of complete data.
        return float(np.mean(changes)) / self.problem.observed_fraction

    def _sum_residual_squares(self, model: Model) -> float:
        return float(self.problem.condition_residual(model, ConditioningOutputs())[1].sum())
