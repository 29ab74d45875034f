"""Adjust the checks for the covariance structures that "auto" selected.

BIC prefers a simple factor until the evidence against it is strong. What that factor leaves in the
residual also triggers the checks of separability, of the tails and of the mean. So when the checks
reject a fit, they run again on a refit in which each contradicted factor is a more general one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from ..covariance.factors.base import Factor, ModeSummary
from ..covariance.factors.dense import Full, Shrunk
from ..covariance.factors.diagonal import Diagonal
from ..covariance.factors.low_rank_shrunk import LowRankShrunk
from ..covariance.factors.subset import embed_factor
from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions
from ..estimation.problem import Problem
from ..estimation.reweighting import repeat_fit
from ..linalg import Array
from .advice import suggest_structure
from .check import DataLabels
from .contrasts import find_worst_contrast
from .covariance_checks import MAX_GRAM_SIZE, ModeCovariance, measure_identity_distance
from .design import CheckDesign, is_unstructured
from .residual import Residual
from .runner import CheckResults
from .verdict import LEVEL

# A factor is replaced below this p-value. The level is liberal, because a misfit that is not
# significant in its own mode can still make another check reject.
REFIT_LEVEL = 0.1
# Below this p-value, the selected factor is also reported as a finding.
FINDING_LEVEL = 0.001
# With fewer residual fibers for each slice, refits of a factor with variances often degenerate.
MIN_FIBER_RATIO = 3
REFIT_OPTIONS = OptimizerOptions(tol=1e-6, max_iter=200)
# Dense factors make refits slow, so the second run is limited to about this many multiplications
# in one sweep over all its simulations, but has at least this many simulations.
SWEEP_BUDGET = 1e9
MIN_SIMULATION_COUNT = 39
# A shrunk factor refits faster in low-rank form if it has at least this many slices, and the second
# number of slices for each fiber.
MIN_LOW_RANK_SIZE, MIN_SLICES_PER_FIBER = 100, 2


class FactorTest(NamedTuple):
    """A score test of the factor of `mode`. `slice_index` is set if one slice is the evidence."""

    p_value: float
    mode: int
    slice_index: int | None = None


class Generalization(NamedTuple):
    """The refitted `model`, and the test that led to each factor that was replaced."""

    model: Model
    tests: list[FactorTest]


def generalize_factors(
    data: Array,
    design: CheckDesign,
    selected_modes: Sequence[int],
    compute_residual: Callable[[Model], Residual],
) -> Generalization:
    """Refit `design.model` to the complete `data`, replacing each contradicted factor.

    `compute_residual` gives the residual of the checked data, which may be held out from `data`.
    One mode's misfit distorts the tests of the others, so they are repeated after each refit.
    """
    model, tests = design.model, list[FactorTest]()
    # A factor with variances would absorb a given scale.
    modes = {
        mode for mode in selected_modes if model.free_scale and mode in design.nonsingleton_modes
    }
    modes -= {mode for mode in modes if model.covariance.separable_part.factors[mode].is_dense}
    flagged_modes = set[int]()
    while modes:
        residual = compute_residual(model)
        current_tests = [_test_factor(residual, mode) for mode in sorted(modes)]
        # A mode stays flagged, because a dense factor on another can hide its misfit.
        flagged_modes |= {test.mode for test in current_tests if test.p_value <= REFIT_LEVEL}
        candidates = [test for test in current_tests if test.mode in flagged_modes]
        if not candidates:
            break
        test = min(candidates, key=lambda test: test.p_value)
        modes.remove(test.mode)
        for factor in _generate_starts(model, test.mode, design):
            start = replace(
                model, covariance=model.covariance.separable_part.with_factor(test.mode, factor)
            )
            with suppress(np.linalg.LinAlgError):
                refit = repeat_fit(Problem(data), start, REFIT_OPTIONS)
                if not refit.failure:
                    model = refit.model
                    tests.append(test)
                    break
    if model.is_two_stage or not design.is_filled:  # otherwise the simulations have missing cells
        for test in tests:
            model = _compress_shrunk_factor(model, test.mode, len(data))
    return Generalization(model, tests)


def _compress_shrunk_factor(model: Model, mode: int, observation_count: int) -> Model:
    """Return the same model, with a shrunk factor of few fibers on `mode` in low-rank form."""
    covariance = model.covariance.separable_part
    factor = covariance.factors[mode]
    fiber_count = observation_count * covariance.rank // factor.rank
    min_size = max(MIN_LOW_RANK_SIZE, MIN_SLICES_PER_FIBER * fiber_count)
    if not factor.shrinkage or factor.rank < min_size:
        return model
    compressed = embed_factor(
        LowRankShrunk.from_dense(factor.nonconstant_factor, fiber_count),
        np.flatnonzero(factor.compute_variances()),
        factor.size,
        factor.unobserved_mask,
    )
    return replace(model, covariance=covariance.with_factor(mode, compressed))


def _test_factor(residual: Residual, mode: int) -> FactorTest:
    """Test the whitened covariance of `mode` against I, as a whole and by its slices' variances."""
    from scipy.special import chdtr, chdtrc

    factor = residual.covariance.separable_part.factors[mode]
    entry_count = factor.rank * (factor.rank + 1) / 2
    fiber_count = residual.cell_count / factor.rank
    distance = float(measure_identity_distance(residual, (mode,))[0]) * entry_count
    p_value = float(chdtrc(max(entry_count - 1 - factor.parameter_count, 1), distance))
    if factor.has_variances:
        return FactorTest(p_value, mode)
    indices = np.flatnonzero(factor.compute_variances())
    energies = residual.compute_slice_energies(mode)[0].mean(axis=0)[indices].astype(np.float64)
    energies *= fiber_count / energies.mean()
    dispersion = ((energies - fiber_count) ** 2).sum() / (2 * fiber_count)
    tail_probabilities = np.minimum(chdtr(fiber_count, energies), chdtrc(fiber_count, energies))
    p_value = min(p_value, float(chdtrc(factor.rank - 1, dispersion)))
    slice_p_value = 2 * factor.rank * float(tail_probabilities.min())
    if slice_p_value <= max(p_value, FINDING_LEVEL):
        return FactorTest(
            min(p_value, slice_p_value), mode, int(indices[tail_probabilities.argmin()])
        )
    return FactorTest(p_value, mode)


def _generate_starts(model: Model, mode: int, design: CheckDesign) -> Iterator[Factor]:
    """Yield an initial factor for each structure that the data supports, most general first."""
    covariance, factor = model.covariance, model.covariance.separable_part.factors[mode]
    fiber_count = design.replicate_count * covariance.rank // factor.rank
    residual_fiber_count = (
        model.mean.count_residual_fibers(covariance.ranks, mode)
        if design.observation_count == 1
        else None
    )
    residual_fiber_count = fiber_count if residual_fiber_count is None else residual_fiber_count
    if residual_fiber_count < MIN_FIBER_RATIO:
        return
    is_affordable = factor.rank <= MAX_GRAM_SIZE
    # With a low-rank mean, full factors overfit so much that the checks are miscalibrated.
    allows_full = model.mean.is_linear and residual_fiber_count >= MIN_FIBER_RATIO * factor.rank
    is_supported: dict[type[Factor], bool] = {
        Full: is_affordable and allows_full,
        Shrunk: is_affordable,
        Diagonal: factor.is_identity,
    }
    indices = np.flatnonzero(factor.compute_variances())
    summary = ModeSummary(indices, np.sqrt(factor.compute_variances()[indices]), fiber_count)
    for structure in filter(is_supported.get, is_supported):
        yield embed_factor(
            structure.create_factor(summary), indices, factor.size, factor.unobserved_mask
        )


def limit_simulation_count(design: CheckDesign, requested_count: int) -> int:
    """Return `requested_count`, reduced so that the refits of `design` fit `SWEEP_BUDGET`."""
    covariance = design.model.covariance
    ranks = [factor.rank for factor in covariance.separable_part.factors if is_unstructured(factor)]
    cell_count = max(design.observation_count, design.training_count) * covariance.rank
    cost = cell_count * max(sum(ranks), 1) + sum(rank**3 for rank in ranks)  # with factorizations
    return min(requested_count, max(int(SWEEP_BUDGET / cost), MIN_SIMULATION_COUNT))


def discard_explained_faults(
    check_results: CheckResults, refit_results: CheckResults
) -> CheckResults | None:
    """Return `check_results` without the findings of the checks that pass in `refit_results`.

    Return None if the refit is not rejected, or no significant check remains. `mode_covariance` is
    kept, since a factor that is too simple is exactly its fault.
    """
    passed_names = {
        check.name
        for check, outcome in refit_results.outcomes.items()
        if outcome.p_value > LEVEL and not isinstance(check, ModeCovariance)
    }
    outcomes = {
        check: outcome._replace(adjusted_p_value=nan) if check.name in passed_names else outcome
        for check, outcome in check_results.outcomes.items()
    }
    has_fault = any(outcome.adjusted_p_value <= LEVEL for outcome in outcomes.values())
    return (
        replace(check_results, outcomes=outcomes)
        if has_fault and refit_results.p_value <= LEVEL
        else None
    )


def describe_refit(generalization: Generalization, original: Model, labels: DataLabels) -> str:
    """Return a phrase that lists the replaced factors of the `original` model."""
    return "a refit with " + ", ".join(
        f"{generalization.model.covariance.separable_part.factors[mode].name} in place of "
        f"{original.covariance.separable_part.factors[mode].name} on "
        f"{labels.modes.format_mode(mode)}"
        for mode in sorted(test.mode for test in generalization.tests)
    )


def describe_simple_factors(
    generalization: Generalization, design: CheckDesign, residual: Residual, labels: DataLabels
) -> Iterator[str]:
    """Yield a finding for each replaced factor that the original fit's `residual` rejects."""
    for p_value, mode, index in generalization.tests:
        if p_value > FINDING_LEVEL:
            continue
        if index is None:
            detail = find_worst_contrast(residual, (mode,), labels.modes, design)[1]
        else:
            ratio = sqrt(residual.compute_slice_energies(mode)[0, :, index].mean())
            detail = (
                f" In {labels.modes.format_slices(mode, [index])}, the whitened residual has "
                f"{ratio:.2g} "
                "times the model's s.d.; check that slice at the source."
            )
        general_name = generalization.model.covariance.separable_part.factors[mode].name
        yield (
            f'The {residual.covariance.separable_part.factors[mode].name} factor that "auto" '
            "chose for "
            f"{labels.modes.format_mode(mode)} is too simple.{detail} "
            + suggest_structure(design, mode, [general_name])
        )
