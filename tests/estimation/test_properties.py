"""Properties of every fit, on random combinations of data and model."""

from dataclasses import replace

import pytest
from random_models import check_properties, draw_problem

SEED_COUNT, MIN_CONVERGED_COUNT = 20, 16


# Seed 1863 is a regression case.
@pytest.mark.parametrize("first_seed", [0, 20, 40, 60, 80, 1860])
def test_random_fits_are_consistent_and_invariant(first_seed):
    converged_count = 0
    for seed in range(first_seed, first_seed + SEED_COUNT):
        print(seed, draw_problem(seed).description)
        converged_count += check_properties(seed)
    assert converged_count >= MIN_CONVERGED_COUNT


@pytest.mark.parametrize("offset", [0, 1e4, 1e6, 1e7])
def test_no_structure_is_selected_from_a_collapsed_factor(offset):
    """No fiber is complete, so the exact relation is undetected and a full factor collapses."""
    problem = draw_problem(32)
    notes = replace(problem, data=problem.data + offset).fit().notes
    assert "diagonal on mode 1" in notes[0]
    assert notes[1].startswith("The full factor of mode 1 has no maximum")
