"""Measure the effects of the checks on held-out data, to show what a better model leaves."""

from collections.abc import Collection

import numpy as np

from ..diagnostics.design import CheckDesign
from ..diagnostics.runner import CHECKS, run_checks_with_simulations
from ..estimation.model import Model
from ..estimation.sources.complete import compute_residual
from ..inference.simulation import Simulation
from ..means.base import KnownMean
from ..missing.pattern import MissingPattern
from .folds import Fold, draw_missing_cells

# Only the average of each simulated statistic is needed, and the folds are averaged too.
SIMULATION_COUNT = 9


def measure_effects(fold: Fold, model: Model, names: Collection[str]) -> dict[str, float]:
    """Return each named check's statistic over its average under `model`, taken as known.

    A fold of cells has no observation to spare, so all its cells are checked.
    """
    known = Model(KnownMean(np.zeros(())), model.covariance, False, model.family)
    residual = compute_residual(fold.data, model.mean, fold.rows)
    residual = draw_missing_cells(residual, MissingPattern(np.isnan(residual)), known)
    design = CheckDesign(known, len(residual))
    results = run_checks_with_simulations(
        [check_type(design) for check_type in CHECKS if check_type.name in names],
        design.build_residual(known.covariance.project_orthogonally(residual)[None], known),
        Simulation(SIMULATION_COUNT, np.random.default_rng(0), job_count=1),
    )
    return {check.name: outcome.effect for check, outcome in results.outcomes.items()}
