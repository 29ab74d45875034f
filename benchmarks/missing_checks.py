"""Measure the power of the checks when 30% of the cells are missing at random.

Replicate i has seed i, and every test is at the 5% level. Each fault has the size at which its
check has a power of about 98% on 70% of the observations, complete.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

import tensornormal as tn
from tensornormal.diagnostics.observed import restrict_to_observed_cells
from tensornormal.diagnostics.runner import CHECKS, run_checks_with_simulations
from tensornormal.inference.simulation import Simulation

from . import baselines
from .calibration import LEVEL, format_rate
from .harness import build_ar1, print_header, print_row
from .scenarios import SMALL_SHAPE

REPLICATE_COUNT, SIMULATION_COUNT = 400, 39
OBSERVATION_COUNT, RETAINED_COUNT, MISSING_FRACTION = 30, 21, 0.3
FACTORS = [build_ar1(size, 0.6) for size in SMALL_SHAPE]
# The outliers are at this cell, which is neither dropped nor missing.
OUTLIER_INDEX = 3, 2, 2, 1
# The fits end within 0.03 nats of their maximum, which is far below their sampling error.
FIT_TOLERANCE = 1e-5


class Fault(NamedTuple):
    """`perturb_noise(noise, size, rng)` adds the fault that `check` should detect."""

    check: str
    description: str
    size: float
    perturb_noise: Callable
    mean: str = "free"


def add_mode_average(noise, size, rng):
    return noise + size * noise.mean(axis=1, keepdims=True)


def add_kronecker_term(noise, size, rng):
    factors = [build_ar1(mode_size, -0.6) for mode_size in SMALL_SHAPE]
    return noise + size * baselines.draw(len(noise), factors, rng)


def add_white_noise(noise, size, rng):
    return noise + size * rng.standard_normal(noise.shape)


def scale_cells(noise, size, rng):
    return noise * np.exp(size * rng.standard_normal(SMALL_SHAPE))


def draw_t_cells(noise, size, rng):
    roots = [*map(np.linalg.cholesky, FACTORS)]
    return baselines.multiply_modes(rng.standard_t(size, noise.shape), roots)


def scale_observation(noise, size, rng):
    noise[OUTLIER_INDEX[:1]] *= size
    return noise


def scale_slice(noise, size, rng):
    noise[OUTLIER_INDEX[:2]] *= size
    return noise


def shift_cell(noise, size, rng):
    noise[OUTLIER_INDEX] += size
    return noise


def correlate_observations(noise, size, rng):
    return np.tensordot(np.linalg.cholesky(build_ar1(len(noise), size)), noise, 1)


def add_component(noise, size, rng):
    term = np.einsum("i,j,k->ijk", *map(rng.standard_normal, SMALL_SHAPE))
    return noise + size * term / np.sqrt(np.mean(term**2))


FAULTS = [
    Fault("mode_covariance", "{} of the average along a mode added", 1.15, add_mode_average),
    Fault("separability", "a second Kronecker term, {} of the s.d.", 0.108, add_kronecker_term),
    Fault("nugget", "white noise, {} of the s.d.", 0.18, add_white_noise),
    Fault("cell_variance", "each cell's log s.d. off by {}", 0.125, scale_cells),
    Fault("tails", "t({}) cells", 14, draw_t_cells),
    Fault("observation", "one observation times {}", 1.43, scale_observation),
    Fault("slice", "one slice times {}", 2.22, scale_slice),
    Fault("cell", "one cell moved by {} s.d.", 2.15, shift_cell),
    Fault("serial", "AR(1) {} across observations", 0.09, correlate_observations),
    Fault("leftover_rank", "a missed component, {} of the s.d.", 0.095, add_component, "zero"),
]


def run_check(context, name, rng):
    """Return the p-value of the check `name`."""
    (check,) = (check_type(context.design) for check_type in CHECKS if check_type.name == name)
    simulation = Simulation(SIMULATION_COUNT, rng, job_count=1)
    return (
        run_checks_with_simulations([check], context.residual, simulation).outcomes[check].p_value
    )


def build_contexts(fault, rng):
    """Return the contexts with whole observations dropped, and with scattered cells missing."""
    data = fault.perturb_noise(baselines.draw(OBSERVATION_COUNT, FACTORS, rng), fault.size, rng)
    missing_mask = rng.random(data.shape) < MISSING_FRACTION
    missing_mask[OUTLIER_INDEX] = False
    dropped, masked = (
        tn.fit(x, 0, fault.mean, "ar1", tol=FIT_TOLERANCE).record
        for x in (data[:RETAINED_COUNT], np.where(missing_mask, np.nan, data))
    )
    drawn = masked.build_training_context(rng)
    observed = restrict_to_observed_cells(drawn, masked.model)
    return dropped.build_training_context(rng), observed


def compute_p_values(fault, seed):
    rng = np.random.default_rng(seed)
    contexts = build_contexts(fault, rng)
    return [run_check(context, fault.check, rng) for context in contexts]


def print_power(replicate_count=REPLICATE_COUNT):
    title = f"Faults detected in {replicate_count} data sets of 30 x (6, 5, 4)"
    print_header(title, "Check", "Fault", "30% of observations dropped", "30% of cells missing")
    for fault in FAULTS:
        p_values = np.array(
            Parallel(-1)(delayed(compute_p_values)(fault, seed) for seed in range(replicate_count))
        )
        rates = map(format_rate, p_values.T <= LEVEL)
        print_row(f"`{fault.check}`", fault.description.format(fault.size), *rates)


def main():
    print_power()
