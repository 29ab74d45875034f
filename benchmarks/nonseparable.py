"""The checks and `select_model` on data from each covariance that is not separable."""

import warnings

import numpy as np
from joblib import Parallel, delayed

import tensornormal as tn

from . import baselines
from .harness import build_ar1, print_header, print_row
from .scenarios import SMALL_SHAPE, add_kronecker_term, add_nugget, scale_cells

CHECK_COUNT, SELECTION_COUNT, SIMULATION_COUNT, LEVEL = 100, 40, 19, 0.05
OBSERVATION_COUNT, FACTORS = 60, [build_ar1(size, 0.6) for size in SMALL_SHAPE]


def add_directions(noise, rng, draw_noise):
    """Add random scores on two tensors that are drawn like the noise."""
    directions = draw_noise(FACTORS)[:2]
    return noise + 0.4 * np.tensordot(rng.standard_normal((len(noise), 2)), directions, 1)


PERTURBATIONS = {
    "nugget": add_nugget,
    "two_terms": add_kronecker_term,
    "cell_variance": scale_cells,
    "core": add_directions,
}
# The extensions that contain each one, apart from itself.
CONTAINING_EXTENSIONS = {"nugget": {"two_terms"}}


def draw_data(extension, seed):
    """Return 60 x (6, 5, 4) observations; separable ones if `extension` is None."""
    rng = np.random.default_rng([seed, len(extension or "")])
    noise = baselines.draw(OBSERVATION_COUNT, FACTORS, rng)
    if extension is None:
        return noise
    return PERTURBATIONS[extension](
        noise, rng, lambda others: baselines.draw(len(noise), others, rng)
    )


def compute_p_values(extension, seed):
    """Return the verdict's p-value for the separable fit and for the extended one."""
    data = draw_data(extension, seed)
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        fits = [tn.fit(data, 0, nonseparable=each, tol=1e-6) for each in (None, extension)]
    return [tn.diagnose(fit, None, SIMULATION_COUNT, seed, n_jobs=1).p_value for fit in fits]


def print_checks(count=CHECK_COUNT):
    print_header("Verdicts", "Data", "Separable fit rejected", "Its own model rejected")
    for extension in PERTURBATIONS:
        p_values = Parallel(-1)(delayed(compute_p_values)(extension, seed) for seed in range(count))
        print_row(
            f"`{extension}`", *(f"{x:.1%}" for x in np.mean(np.less_equal(p_values, LEVEL), 0))
        )


def select_extensions(extension, seed):
    with warnings.catch_warnings(action="ignore", category=tn.ConvergenceWarning):
        selection = tn.select_model(draw_data(extension, seed), 0, n_jobs=1, tol=1e-4)
    return {*selection.best.distribution.nonseparable}


def print_selections(count=SELECTION_COUNT):
    print_header("Choices", "Data", "Exactly its model", "That or one that contains it")
    for extension in (None, *PERTURBATIONS):
        choices = Parallel(-1)(delayed(select_extensions)(extension, seed) for seed in range(count))
        expected = {extension} - {None}
        accepted = expected | CONTAINING_EXTENSIONS.get(extension, set())
        exact = np.mean([choice == expected for choice in choices])
        containing = np.mean([bool(choice & accepted) for choice in choices])
        name = f"`{extension}`" if extension else "separable"
        print_row(name, f"{exact:.1%}", f"{containing:.1%}" if extension else "-")


def main():
    print_checks()
    print_selections()
