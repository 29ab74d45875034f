"""Among replicates, "auto" chooses by predictive quality and cost."""

import tracemalloc

import dense
import numpy as np
import pytest

import tensornormal as tn

FACTORS = {
    "identity": lambda size: np.eye(size),
    "ar1": lambda size: dense.build_ar1(size, 0.7),
    "unstructured": lambda size: dense.draw_factor(size, np.random.default_rng(size), 100),
}


@pytest.mark.parametrize("truth", FACTORS)
@pytest.mark.parametrize(
    ("count", "shape"), [(10, (64, 8)), (20, (64, 8)), (5, (30, 28)), (45, (40,))]
)
def test_auto_predicts_about_as_well_as_the_best_structure(count, shape, truth):
    x = dense.draw_observations(
        dense.build_centered_parameters(*map(FACTORS[truth], shape)), count + 100
    )
    scores = {
        name: tn.fit(x[:count], 0, covariance=name).score(x[count:]).mean() / np.prod(shape)
        for name in ("auto", "full", "shrunk", "diagonal", "ar1", "identity")
    }
    assert scores["auto"] > max(scores.values()) - 0.03


def test_auto_reports_its_selection_and_criterion():
    notes = tn.fit(np.random.default_rng(0).normal(size=(10, 64, 8)), 0).notes
    assert any("held-out likelihood" in note and "mode 0" in note for note in notes)


def test_well_determined_factors_stay_full():
    x = np.random.default_rng(0).normal(size=(60, 64, 8))
    assert tn.fit(x, 0).log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-4
    )


def test_long_mode_with_few_fibers_needs_no_dense_factor():
    x = np.random.default_rng(0).normal(size=(20, 4, 2000))
    tracemalloc.start()
    try:
        tn.fit(x, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2000**2
