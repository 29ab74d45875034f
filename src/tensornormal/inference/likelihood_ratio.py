"""The distribution of the likelihood ratio of two nested models, by simulation."""

from dataclasses import replace

import numpy as np

from ..estimation.model import Model
from ..estimation.optimizer import OptimizerOptions, Status
from ..estimation.problem import create_problem
from ..linalg import Array
from .bootstrap import BootstrapDesign, BootstrapSample, can_batch_on_device, run_bootstrap
from .simulation import Simulation

# The tolerance is in nats, and is small beside the sampling error of a likelihood ratio.
SEPARATE_REFIT_OPTIONS = OptimizerOptions(tol=0.01, max_iter=200)


def simulate_likelihood_ratios(
    null: Model, richer: Model, missing_mask: Array, simulation: Simulation
) -> Array:
    """Return twice the gain of `richer` on each data set from `null` whose refits succeed."""
    # The richer mean's extra components must be found anew in each data set.
    needs_search = richer.mean.needs_start_search and not null.mean.contains_model(
        richer.mean, missing_mask.shape
    )
    is_separate = missing_mask.any() or richer.family.is_heavy_tailed or needs_search
    options = SEPARATE_REFIT_OPTIONS if is_separate else None
    design = BootstrapDesign(
        null,
        len(missing_mask),
        missing_mask,
        options,
        needs_float64=True,
        needs_numpy=not can_batch_on_device(richer),
    )

    def compute_ratios(sample: BootstrapSample) -> Array:
        start = richer
        if needs_search:
            imputed = create_problem(sample.data[0]).impute_data(sample.model)
            mean = richer.mean.extend_start(
                sample.model.mean, imputed, sample.model.covariance, sample.rng
            )
            start = replace(richer, mean=mean)
        refit = design.refit(sample.data, start)
        ratios = 2 * (refit.log_likelihood - sample.log_likelihoods)
        return sample.select_valid(np.where(refit.status == Status.DEGENERATE, np.nan, ratios))

    ratios = np.concat([[], *run_bootstrap(design, [compute_ratios], simulation).values[0]])
    return ratios[~np.isnan(ratios)]
