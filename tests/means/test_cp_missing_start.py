"""The search for a start of a CP with missing cells must not end in a local optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.decomposition.cp import compute_observed_gram

pytestmark = pytest.mark.filterwarnings("ignore::tensornormal.ConvergenceWarning")


def draw_spectra(seed):
    """Return four overlapping peaks of decreasing size with a missing corner, and their factors."""
    rng = np.random.default_rng(seed)
    emission, excitation = np.linspace(0, 1, 30)[:, None], np.linspace(0, 1, 8)[:, None]
    factors = [rng.uniform(0.5, 1.5, (20, 4)) * np.geomspace(1, 0.2, 4)]
    for grid in emission, excitation:
        factors.append(np.exp(-0.5 * ((grid - rng.random(4)) / rng.uniform(0.12, 0.3, 4)) ** 2))
    x = np.einsum("ir,jr,kr->ijk", *factors)
    x += 0.01 * x.std() * rng.standard_normal(x.shape)
    return np.where(excitation.T - emission > 0.4, np.nan, x), factors


def compute_rss(x, mean, **options):
    fit = tn.fit(x, mean=mean, covariance="identity", **options)
    return np.nansum(fit.residuals**2)


@pytest.mark.parametrize(("seed", "nonnegative"), [(8, True), (9, False), (13, False), (15, False)])
def test_search_matches_a_start_at_the_true_factors(seed, nonnegative):
    x, factors = draw_spectra(seed)
    default, expected = (
        compute_rss(x, tn.CP(4, nonnegative=nonnegative, start=start)) for start in (None, factors)
    )
    assert default < 1.01 * expected


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "nonnegative", "expected"),
    [("sugar", False, 2.4047e6), ("sugar", True, 3.5863e6), ("dorrit", True, 3.8647e7)],
)
def test_real_spectra_reach_the_best_known_optimum(real_data, name, nonnegative, expected, seed):
    rss = compute_rss(real_data(name), tn.CP(3, nonnegative=nonnegative), rng=seed)
    assert rss == pytest.approx(expected, rel=1e-4)


def test_observed_gram_matches_dense_components():
    rng, shape = np.random.default_rng(0), (5, 4, 6)
    factors, fractions = [rng.standard_normal((3, size)) for size in shape], rng.random(shape)
    components = np.einsum("ri,rj,rk->rijk", *factors).reshape(3, -1)
    expected = components * fractions.ravel() @ components.T
    assert_allclose(compute_observed_gram(fractions, factors), expected)
