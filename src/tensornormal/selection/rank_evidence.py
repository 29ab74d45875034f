"""Compute the evidence on whether the components of a low-rank mean are real.

Only the first stage of each rank's fit is needed. A rich covariance would cost most of the time,
and could absorb the component that the test looks for.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import inf, log
from typing import NamedTuple

from ..estimation.components import ComponentEstimator, WeightChoice
from ..estimation.joint_fit import Estimate, fit_jointly
from ..estimation.model import DegenerateError
from ..estimation.optimizer import OptimizationResult, OptimizerOptions
from ..estimation.problem import Problem
from ..estimation.search import REWEIGHTING_OPTIONS
from ..inference.simulation import Simulation
from ..linalg.workers import Task
from ..means.base import Mean
from .leftover import LeftoverTest, compute_leftover_energy
from .rank import RankEvidence

# The evidence needs few digits, and ranks that are too high converge slowly.
EVIDENCE_OPTIONS = OptimizerOptions(tol=1e-5, max_iter=15)
# Each iteration of least squares makes up to a hundred sweeps.
LEAST_SQUARES_MAX_ITER = 2
# Larger data gets one such iteration, and no further trial of weights once one has failed.
MAX_THOROUGH_CELL_COUNT = 1 << 17


class RankMeasurement(NamedTuple):
    """The evidence at one rank, before the test for a further component.

    Attributes:
        leftover_energy: That of the best further component in the whitened residual.
        support_shape: The shape of that residual.
        has_rejected_weights: Whether a weighted fit was made and lost.
    """

    evidence: RankEvidence
    leftover_energy: float = 0.0
    support_shape: tuple[int, ...] = ()
    has_rejected_weights: bool = False


class RankEvaluator:
    """Evaluates several ranks on the same data, in ascending order.

    Args:
        create_estimator: Returns a new estimator and the initial mean of a rank.
    """

    def __init__(
        self,
        create_estimator: Callable[[int], tuple[ComponentEstimator, Mean]],
        cell_count: int,
        simulation: Simulation,
    ) -> None:
        self.create_estimator, self.simulation = create_estimator, simulation
        self._is_large = cell_count > MAX_THOROUGH_CELL_COUNT
        self._tries_weights = True
        self._tasks: dict[int, Task[RankMeasurement]] = {}
        self._tests: dict[tuple[int, ...], LeftoverTest] = {}

    @contextmanager
    def offer_ranks(self, ranks: Sequence[int]) -> Iterator[None]:
        """Offer `ranks` to any workers, unless one rank's fit can change that of the next."""
        if not self._is_large:
            self._tasks = {rank: Task(self._build_call(rank)) for rank in reversed(ranks)}
        yield
        for task in self._tasks.values():  # the search may have stopped early
            task.cancel_submission()

    def evaluate_rank(self, rank: int) -> RankEvidence:
        """Fit a low-rank or zero mean, measure its components, and test for a further one."""
        task = self._tasks.get(rank)
        evidence, energy, shape, has_rejected_weights = (
            task.get_result() if task else self._build_call(rank)()
        )
        if self._is_large and has_rejected_weights:
            self._tries_weights = False
        if evidence.is_exact:
            return evidence
        test = self._tests.setdefault(shape, LeftoverTest(shape, self.simulation))
        ratio, p_value = test.evaluate_energy(energy)
        return replace(evidence, leftover_ratio=ratio, p_value=p_value)

    def _build_call(self, rank: int) -> Callable[[], RankMeasurement]:
        return partial(
            _measure_rank, self.create_estimator, rank, self._is_large, self._tries_weights
        )


def _measure_rank(
    create_estimator: Callable[[int], tuple[ComponentEstimator, Mean]],
    rank: int,
    is_large: bool,
    tries_weights: bool,
) -> RankMeasurement:
    estimator, mean = create_estimator(rank)
    estimate, has_rejected_weights = _fit_components(estimator, mean, is_large, tries_weights)
    problem, model, cell_count = estimator.problem, estimate.optimum.model, estimate.cell_count
    mean, covariance = model.mean, model.covariance
    bic = model.parameter_count * log(cell_count)
    bic -= 2 * cell_count * float(estimate.optimum.log_likelihood)
    evidence = RankEvidence(mean=mean, bic=bic, cell_count=cell_count)
    if estimate.is_exact:
        return RankMeasurement(
            replace(evidence, is_exact=True, leftover_ratio=0.0, p_value=1.0, energy_ratio=inf)
        )
    residual = problem.compute_residual(model)
    energy = compute_leftover_energy(covariance.whiten(residual))
    components = mean.assess_components(residual + mean.get_values(), covariance, estimator.rng)
    evidence = replace(
        evidence,
        energy_ratio=components.min_energy * len(residual) / energy,
        stability=components.stability,
        core_consistency=components.core_consistency,
        is_degenerate=bool(mean.describe_degeneracy(covariance)),
    )
    if estimator.spec.auto_modes:
        # Weights that the components do not need may still be needed to whiten the noise.
        model = estimator.create_search(model, EVIDENCE_OPTIONS).select_structures(model)
        covariance = model.covariance
        energy = compute_leftover_energy(covariance.whiten(problem.compute_residual(model)))
    if model.free_scale:  # the fitted mean makes the estimated scale too small
        energy *= max(1 - model.mean.count_parameters(covariance) / cell_count, 0)
    return RankMeasurement(evidence, energy, covariance.ranks, has_rejected_weights)


def _fit_components(
    estimator: ComponentEstimator, mean: Mean, is_large: bool, tries_weights: bool
) -> tuple[Estimate, bool]:
    """Also return whether weights were tried and rejected."""
    problem, spec = estimator.problem, estimator.spec
    if not spec.auto_modes:
        return fit_jointly(problem, mean, spec, EVIDENCE_OPTIONS, estimator.rng), False
    needs_em = problem.observed_mask is not None and not mean.can_refit_observed
    options = EVIDENCE_OPTIONS
    if not (spec.structures or spec.family.is_heavy_tailed or needs_em):
        options = replace(options, max_iter=1 if is_large else LEAST_SQUARES_MAX_ITER)
    estimate = estimator.fit_least_squares(mean, options)
    if estimate.is_exact:
        return estimate, False
    optimum, has_rejected_weights = estimate.optimum, False
    if not mean.has_loadings:  # without components, only the likelihood can judge weights
        search = estimator.create_search(optimum.model, EVIDENCE_OPTIONS)
        with suppress(DegenerateError):
            optimum = search.find_optimum(optimum.model)
    elif tries_weights:
        optimum, _, has_rejected_weights = _select_weights(estimator, optimum)
    return replace(estimate, optimum=optimum), has_rejected_weights


def _select_weights(estimator: ComponentEstimator, unweighted: OptimizationResult) -> WeightChoice:
    """Weights are compared on completed data, which is much cheaper than EM."""
    problem, model = estimator.problem, unweighted.model
    if problem.observed_mask is not None:
        completed = problem.compute_residual(model) + model.mean.get_values()
        estimator = replace(estimator, problem=Problem(completed))
    choice = estimator.select_weights(unweighted, EVIDENCE_OPTIONS)
    if choice.optimum is unweighted or problem.observed_mask is None:
        return choice
    optimum = problem.run_optimizer(choice.optimum.model, REWEIGHTING_OPTIONS)
    return choice._replace(optimum=unweighted if optimum.failure else optimum)
