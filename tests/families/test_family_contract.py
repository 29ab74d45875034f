"""Every family's density, weights, draws and updates agree with each other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

from tensornormal.components import RECORD_TYPES
from tensornormal.families.normal import NORMAL
from tensornormal.families.student_t import StudentT

FAMILIES = {"normal": NORMAL, "t": StudentT(7.0), "estimated t": StudentT(7.0, is_estimated=True)}
DIMENSION = 4


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def draw_norms(family, count):
    rng = np.random.default_rng(0)
    return (family.scale_noise(rng.standard_normal((count, DIMENSION)), 1, rng) ** 2).sum(axis=1)


def test_density_has_unit_mass_and_the_variance_of_the_draws(family):
    def compute_moment(power):
        def integrand(x):
            return x**power * np.exp(family.compute_log_densities(np.array([x * x]), 1, 0.0)[0])

        return integrate.quad(integrand, -np.inf, np.inf)[0]

    variance = family.inflate_variances(np.ones(1), np.zeros(1), np.zeros(1))[0]
    assert compute_moment(0) == pytest.approx(1)
    assert compute_moment(2) == pytest.approx(variance)
    assert draw_norms(family, 50_000).mean() / DIMENSION == pytest.approx(variance, rel=0.03)


def test_weights_are_the_slope_of_the_log_density(family):
    norms, step = np.array([0.5, 4.0, 30.0]), 1e-5
    upper, lower = (
        family.compute_log_densities(norms + shift, DIMENSION, 0.0) for shift in (step, -step)
    )
    assert_allclose(family.compute_weights(norms, DIMENSION), (lower - upper) / step, rtol=1e-6)


def test_update_reports_its_gain_and_finds_the_scale(family):
    norms = 3 * draw_norms(family, 2000)
    updated, ratio, gain = family.update_parameters(norms, DIMENSION, True)
    after = updated.compute_log_densities(norms / ratio, DIMENSION, DIMENSION * np.log(ratio))
    assert gain == pytest.approx(
        (after - family.compute_log_densities(norms, DIMENSION, 0.0)).sum()
    )
    assert ratio == pytest.approx(3, rel=0.1)


def test_sample_weights_act_as_repetitions(family):
    norms, counts = draw_norms(family, 60), np.arange(60) % 3
    actual = family.update_parameters(norms, DIMENSION, True, counts)
    expected = family.update_parameters(norms.repeat(counts), DIMENSION, True)
    assert_allclose([actual.family.df, *actual[1:]], [expected.family.df, *expected[1:]])


def test_family_survives_its_record(family):
    restored = RECORD_TYPES[family.record_kind].from_record(family.to_record())
    assert (restored.name, restored.df, restored.is_estimated) == (
        family.name,
        family.df,
        family.is_estimated,
    )
    assert restored.contains_model(family)
