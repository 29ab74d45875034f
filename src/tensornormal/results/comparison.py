"""Decide whether two fits are comparable, and test one against the other."""

from dataclasses import replace
from math import nan
from typing import NamedTuple

import numpy as np

from ..covariance.base import Covariance
from ..data.stack import stack_for_model
from ..diagnostics.verdict import is_blocked_by_failures
from ..errors import InputError
from ..inference.likelihood_ratio import simulate_likelihood_ratios
from ..inference.simulation import Simulation, get_default_simulation_count
from .fit import FitRecord

# The largest default counts. A low-rank mean, missing cells or the t family make refits slow.
MAX_SIMULATION_COUNT = 999
MAX_SLOW_SIMULATION_COUNT = 199
# Estimated supports differ slightly, whereas one more null direction changes a projection by O(1).
SUPPORT_TOLERANCE = 1e-2


class LikelihoodRatioTest(NamedTuple):
    statistic: float = nan
    p_value: float = nan
    failure_count: int = 0


def explain_incomparability(first: FitRecord, second: FitRecord) -> str | None:
    """Return why the likelihoods of two fits cannot be compared, or None if they can."""
    if first.is_exact or second.is_exact:
        return "a mean that fits exactly has no finite likelihood"
    first.require_data()
    second.require_data()
    first_data, second_data = first.numpy_data, second.numpy_data
    try:
        second_tensor = second_data.restore_layout(second_data.values)
        second_values = stack_for_model(first_data.frame, second_tensor, "The data").values
    except InputError:
        second_values = np.empty(0)
    first_values = first_data.unstack_array(first_data.values)[None]
    if first_values.shape == second_values.shape and not np.array_equal(
        np.isnan(first_values), np.isnan(second_values)
    ):
        return "their missing cells differ. Fit both to the same observed cells"
    if not np.array_equal(first_values, second_values, equal_nan=True):
        return "they were fitted to different data"
    if first.cell_count != second.cell_count or (
        _has_same_layout(first, second)
        and not _has_same_support(first.model.covariance, second.model.covariance)
    ):
        return (
            "their supports differ, as a null direction or a constant slice was left out of one "
            "(see the notes). Drop a redundant slice from the data, and fit both again"
        )
    return None


def is_special_case(null: FitRecord, alternative: FitRecord) -> bool:
    return (
        null.parameter_count < alternative.parameter_count
        and _has_same_layout(null, alternative)
        and alternative.model.contains_model(null.model, null.observation_count)
    )


def run_likelihood_ratio_test(
    null: FitRecord, alternative: FitRecord, simulation_count: int | None, simulation: Simulation
) -> LikelihoodRatioTest:
    """Test with `simulation_count` simulations: None for the default, 0 for no p-value."""
    missing_mask, model = np.isnan(null.numpy_data.values), alternative.model
    statistic = 2 * (alternative.log_likelihood - null.log_likelihood)
    if simulation_count is None:
        is_slow = not model.mean.is_linear or missing_mask.any() or model.family.is_heavy_tailed
        simulation_count = min(
            get_default_simulation_count(model, 2 * null.observation_count),  # two refits each
            MAX_SLOW_SIMULATION_COUNT if is_slow else MAX_SIMULATION_COUNT,
        )
    # The simulation draws independent observations, so it is no reference for clustered ones.
    has_clusters = null.cluster_indices is not None or alternative.cluster_indices is not None
    if has_clusters or not simulation_count:
        return LikelihoodRatioTest(statistic)
    device_array = alternative.data.frame.device_array
    simulation = replace(simulation, count=simulation_count, device_array=device_array)
    ratios = simulate_likelihood_ratios(null.model, model, missing_mask, simulation)
    failure_count = simulation_count - len(ratios)
    if is_blocked_by_failures(len(ratios), failure_count):
        return LikelihoodRatioTest(statistic, nan, failure_count)
    p_value = (int((ratios >= statistic).sum()) + 1) / (len(ratios) + 1)
    return LikelihoodRatioTest(statistic, p_value, failure_count)


def _has_same_layout(first: FitRecord, second: FitRecord) -> bool:
    return np.array_equal(first.numpy_data.values, second.numpy_data.values, equal_nan=True)


def _has_same_support(first: Covariance, second: Covariance) -> bool:
    probe = np.random.default_rng(0).standard_normal(first.shape)
    return np.allclose(
        first.project_orthogonally(probe),
        second.project_orthogonally(probe),
        atol=SUPPORT_TOLERANCE,
    )
