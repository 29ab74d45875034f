"""Run the checks on the data and on simulations, and combine them into one verdict."""

from dataclasses import dataclass, field, replace
from math import nan
from typing import NamedTuple

import numpy as np

from ..inference.bootstrap import run_bootstrap
from ..inference.simulation import Simulation
from ..linalg import TINY, Array
from .check import Check
from .covariance_checks import ModeCovariance, Nugget, Separability
from .design import CheckDesign
from .mean_checks import LeftoverRank, Norm, Serial
from .outlier_checks import Cell, Observation, Slice
from .residual import Residual
from .variance_checks import CellVariance, Tails
from .verdict import LEVEL, get_min_simulation_count, is_blocked_by_failures

CHECKS: list[type[Check]] = [
    Norm,
    ModeCovariance,
    Separability,
    Nugget,
    CellVariance,
    Tails,
    Observation,
    Slice,
    Cell,
    Serial,
    LeftoverRank,
]
# A statistic that is constant in the simulations is still tested if the observed value differs by
# this multiple of the minimum s.d., which refit error cannot explain.
CONSTANT_DEPARTURE_FACTOR = 100
# With fewer simulations, a statistic could look constant by chance.
MIN_CONSTANT_SAMPLE_SIZE = 10
# Values are clipped to this many median absolute deviations, so that subtracting one square from
# the sum of squares keeps enough digits.
MAX_ROBUST_SCORE = 1e6
# The other values in a row may all be equal, and their variance is a divisor.
MIN_SCORE_VARIANCE = 1e-12
# A rejection is settled if the data's largest score is this multiple of the simulations' largest.
SETTLED_SCORE_RATIO = 2
# A pass is settled from this p-value on. With fewer simulations than the second number, the ranks
# of a dozen checks are so coarse that a significant one can still give such a p-value.
SETTLED_P_VALUE, MIN_SETTLED_PASS_COUNT = 0.5, 99


class CheckOutcome(NamedTuple):
    """One check's result.

    Attributes:
        variant: The index of the most extreme variant, to which the other values refer.
        adjusted_p_value: The p-value, adjusted for multiple testing over all checks.
        simulated: The simulated values, with one row for each variant.
    """

    statistic: float = nan
    expected: float = nan
    p_value: float = nan
    reference: str = "none"
    note: str = ""
    variant: int = 0
    adjusted_p_value: float = nan
    simulated: Array = None

    @property
    def effect(self) -> float:
        return self.statistic / self.expected if self.expected else nan


@dataclass
class CheckResults:
    """The results of all checks. The counts are of simulations, by the success of their refit.

    Attributes:
        is_settled: Whether more simulations would almost surely give the same verdict.
    """

    outcomes: dict[Check, CheckOutcome] = field(default_factory=dict)
    p_value: float = nan
    success_count: int = 0
    failure_count: int = 0
    is_settled: bool = False


def run_checks_with_simulations(
    checks: list[Check],
    residual: Residual,
    simulation: Simulation,
    exact_norm: tuple[float, int] | None = None,
) -> CheckResults:
    """Check the one data set in `residual`. `exact_norm` is Q and its degrees of freedom."""
    skipped = {check: CheckOutcome(note=check.skip_reason or "") for check in checks}
    applicable_checks = [check for check in checks if not check.skip_reason]
    if not applicable_checks:
        return CheckResults(skipped)

    def compute_all_statistics(batch: Residual) -> list[Array]:
        return [
            np.array(check.compute_statistics(batch), np.float64).T for check in applicable_checks
        ]

    design, total_count = applicable_checks[0].design, 0
    statistic = design.build_statistic(compute_all_statistics)
    batches = [compute_all_statistics(residual)]
    for count in simulation.stage_counts:
        stage, total_count = replace(simulation, count=count), total_count + count
        batches += run_bootstrap(design.bootstrap_design, [statistic], stage).values[0]
        values = [np.concat(variant_values).T for variant_values in zip(*batches, strict=True)]
        results = _evaluate_checks(applicable_checks, values, total_count, residual, exact_norm)
        if results.is_settled:
            break
    return replace(results, outcomes=skipped | results.outcomes)


def _evaluate_checks(
    checks: list[Check],
    values: list[Array],
    simulation_count: int,
    residual: Residual,
    exact_norm: tuple[float, int] | None,
) -> CheckResults:
    """`values` has an array for each check, of variants by data sets, with the observed first."""
    design, success_count = checks[0].design, values[0].shape[1] - 1
    check_results = CheckResults({}, nan, success_count, simulation_count - success_count)
    is_approximate = design.is_mean_fixed or (design.is_filled and not design.is_known)
    reference = "approximate" if is_approximate else "simulated"

    scores, exact_p_values = {}, {}
    for check, variant_values in zip(checks, values, strict=True):
        outcome, score = _evaluate_check(check, variant_values, residual, reference)
        if isinstance(check, Norm) and exact_norm:
            outcome, score = _evaluate_exact_norm(
                *exact_norm, variant_values[0, 1:], design, residual.cell_count
            )
            exact_p_values[check] = float(_compute_two_sided_p_value(*exact_norm))
        elif isinstance(check, Norm) and score is not None:
            # The logarithm makes the two tails of Q comparable.
            score = abs(_compute_leave_one_out_scores(np.log(variant_values[0].clip(TINY))))
        check_results.outcomes[check] = outcome
        if score is not None:
            scores[check] = score

    adjusted_p_values: dict[Check, float] = {}
    if scores and not is_blocked_by_failures(
        check_results.success_count, check_results.failure_count
    ):
        p_values = _compute_adjusted_p_values(score_matrix := np.array([*scores.values()]))
        check_results.is_settled = _is_settled(score_matrix, p_values.min())
        adjusted_p_values = dict(zip(scores, p_values.tolist(), strict=True))
    if check_results.success_count < get_min_simulation_count():
        # An exact test needs no simulations; the Bonferroni bound adjusts for the other checks.
        bounds = {check: len(checks) * p_value for check, p_value in exact_p_values.items()}
        adjusted_p_values |= {check: bound for check, bound in bounds.items() if bound <= LEVEL}
    check_results.p_value = min(adjusted_p_values.values(), default=nan)
    for check, p_value in adjusted_p_values.items():
        check_results.outcomes[check] = check_results.outcomes[check]._replace(
            adjusted_p_value=p_value
        )
    return check_results


def _is_settled(scores: Array, p_value: float) -> bool:
    """`scores` is (checks, data sets), with the observed data first. `p_value` is their verdict."""
    if p_value <= LEVEL:
        return bool(scores[:, 0].max() >= SETTLED_SCORE_RATIO * scores[:, 1:].max())
    return bool(p_value >= SETTLED_P_VALUE and scores.shape[1] > MIN_SETTLED_PASS_COUNT)


def _evaluate_check(
    check: Check, variant_values: Array, residual: Residual, reference: str
) -> tuple[CheckOutcome, Array]:
    """Return the outcome, and a score for each data set, observed and simulated alike."""
    simulated = variant_values[:, 1:]
    if not simulated.size:
        return CheckOutcome(float(variant_values[0, 0]), note="Every simulated refit failed."), None
    expected = simulated.mean(axis=1)
    min_deviation = check.compute_min_deviation(residual, expected)
    is_varying = (simulated.std(axis=1) > min_deviation) | (
        abs(variant_values[:, 0] - expected) > CONSTANT_DEPARTURE_FACTOR * min_deviation
    )
    if simulated.shape[1] >= MIN_CONSTANT_SAMPLE_SIZE and not is_varying.any():
        return CheckOutcome(note="The fit makes this statistic constant."), None
    z_scores = _compute_leave_one_out_scores(variant_values)
    z_scores[~is_varying & is_varying.any()] = -np.inf
    variant, score = int(z_scores[:, 0].argmax()), z_scores.max(axis=0)
    p_value = float(np.mean(score >= score[0]))
    summary = float(variant_values[variant, 0]), float(simulated[variant].mean()), p_value
    return CheckOutcome(*summary, reference, variant=variant, simulated=simulated), score


def _evaluate_exact_norm(
    norm: float, df: int, simulated: Array, design: CheckDesign, cell_count: int
) -> tuple[CheckOutcome, Array]:
    """Return the upper-tail χ² test of Q, and the absolute normal score of Q in each data set."""
    from scipy.special import chdtrc, ndtri

    if df < 1:
        return CheckOutcome(note="The mean leaves no degrees of freedom."), None
    # The simulated data sets have `cell_count` cells, which includes any that a draw has filled.
    mean, covariance = design.model.mean, design.model.covariance
    simulated_df = cell_count - (mean.count_parameters(covariance) if design.is_in_sample else 0)
    p_values = np.append(
        _compute_two_sided_p_value(norm, df),
        _compute_two_sided_p_value(simulated, max(simulated_df, df)),
    )
    note = f"χ² on {df:,} degrees of freedom."
    outcome = CheckOutcome(norm, df, float(chdtrc(df, norm)), "exact", note)
    return outcome, -ndtri(p_values.clip(TINY) / 2)


def _compute_two_sided_p_value(norm: Array, df: int) -> Array:
    """Return the two-sided χ² p-value of `norm`, or NaN if `df` is below 1."""
    from scipy.special import chdtr, chdtrc

    return 2 * np.minimum(chdtr(df, norm), chdtrc(df, norm)) if df >= 1 else nan


def _compute_leave_one_out_scores(values: Array) -> Array:
    """Return the z-score of each value relative to the other values in its row."""
    count = values.shape[-1]
    centered = values - np.median(values, axis=-1, keepdims=True)
    centered = np.clip(
        centered / (np.median(abs(centered), axis=-1, keepdims=True) + TINY),
        -MAX_ROBUST_SCORE,
        MAX_ROBUST_SCORE,
    )
    other_means = (centered.sum(axis=-1, keepdims=True) - centered) / (count - 1)
    variances = ((centered**2).sum(axis=-1, keepdims=True) - centered**2) / (
        count - 1
    ) - other_means**2
    return (centered - other_means) / np.sqrt(variances.clip(MIN_SCORE_VARIANCE))


def _compute_adjusted_p_values(scores: Array) -> Array:
    """Return each check's p-value, adjusted by the maximum over all checks in each data set.

    `scores` is (checks, data sets), with the observed data first. Scores are compared by their rank
    among the data sets, and equal ranks by the score itself.
    """
    count = scores.shape[1]
    ranks = np.array([np.searchsorted(np.sort(row), row) for row in scores])
    # The arctan term lies strictly within ±0.5, so it only breaks ties.
    tie_broken_ranks = ranks + 0.5 + np.arctan(scores) / (1.01 * np.pi)
    return (tie_broken_ranks.max(axis=0) >= tie_broken_ranks[:, :1]).sum(axis=1) / count
