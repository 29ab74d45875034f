"""The fast routes for full factors make the same updates as the general one."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensornormal as tn
from tensornormal.estimation import flip_flop
from tensornormal.estimation.flip_flop import FlipFlopUpdates
from tensornormal.estimation.model import compute_step
from tensornormal.estimation.optimizer import OptimizerOptions, maximize_likelihood
from tensornormal.estimation.schedules import CyclicUpdates
from tensornormal.estimation.sources.cached import ResidualBlocks
from tensornormal.estimation.sources.complete import CompleteData
from tensornormal.estimation.sources.compressed import compress_residual


def fit_other_data(shape, covariance="full"):
    """Return a model that is far from the maximum of any other data."""
    x = np.random.default_rng(1).standard_normal((40, *shape))
    return tn.fit(x, 0, covariance=covariance).record.model


@pytest.mark.parametrize(
    ("n", "shape", "covariance"),
    [
        (30, (6,), "full"),
        (30, (5, 4), "full"),
        (200, (7, 6, 3), "full"),
        (9, (5, 4, 6), ["full", "identity", "full"]),
        (9, (5, 4, 6), [dense.build_ar1(5, 0.6), "full", "full"]),
    ],
)
def test_without_relaxation_the_updates_match_cyclic_ones(n, shape, covariance):
    x, start = dense.draw_data(n, shape), fit_other_data(shape, covariance)

    def run_schedule(create_schedule):
        gains = []

        def is_finished(state):
            gains.append(state.cyclic_gains[-1])
            return len(gains) == 5

        plan = [create_schedule(is_finished)]
        model = maximize_likelihood(lambda state: plan, start, OptimizerOptions()).model
        return gains, model.covariance.apply(x)

    residual = ResidualBlocks(x, start, "float64")
    actual = run_schedule(lambda is_finished: FlipFlopUpdates(residual, start, 10**18, is_finished))
    expected = run_schedule(lambda is_finished: CyclicUpdates(CompleteData(x, 0), is_finished))
    assert_allclose(actual[0], expected[0], atol=1e-12)
    assert_allclose(actual[1], expected[1], atol=1e-9 * abs(expected[1]).max())


@pytest.mark.parametrize(("n", "shape"), [(8, (30, 24)), (40, (40, 5)), (4, (20, 15, 3))])
def test_relaxation_reaches_the_maximum_in_fewer_sweeps(n, shape, monkeypatch):
    x = dense.draw_data(n, shape)
    relaxed = tn.fit(x, 0, covariance="full")
    monkeypatch.setattr(flip_flop, "MAX_RELAXATION", 1)
    unrelaxed = tn.fit(x, 0, covariance="full")
    assert relaxed.record.sweep_count < unrelaxed.record.sweep_count
    expected = dense.run_flip_flop(x - x.mean(axis=0), sweeps=500, tol=1e-14)[0]
    assert relaxed.log_likelihood == pytest.approx(expected, abs=1e-9 * x.size)


@pytest.mark.parametrize("covariance", ["full", ["ar1", "full", "diagonal"]])
def test_compressed_observations_give_the_same_step(covariance):
    x, model = dense.draw_data(1000, (4, 3, 2)), fit_other_data((4, 3, 2), covariance)
    observations, centered = compress_residual(x, model)
    assert observations.shape == (24, 4, 3, 2)
    actual = compute_step(CompleteData(observations, 0), centered, [0, 1, 2])
    expected = compute_step(CompleteData(x, 0), model, [0, 1, 2])
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-12)
    assert actual.gain == pytest.approx(expected.gain, rel=1e-9)


TRANSFORMS = {
    "ill-conditioned": lambda x: dense.draw_data(len(x), x.shape[1:], condition=1e7),
    "offset": lambda x: x + 1e9,
    "tiny": lambda x: x * 1e-150,
    "huge": lambda x: x * 1e150,
    "units": lambda x: x * np.geomspace(1e-6, 1e6, 4),
    "outlier": lambda x: x * np.where(np.arange(len(x)) == 151, 1e5, 1)[:, None, None],
    "constant cell": lambda x: x * (np.arange(20).reshape(5, 4) > 0),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_many_small_observations_lose_no_accuracy(transform):
    x = TRANSFORMS[transform](dense.draw_data(3000, (5, 4)))
    fit = tn.fit(x, 0)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        dense.maximize_with_full_factors(x), abs=1e-9 * x.size
    )
    assert fit.score(x).sum() == pytest.approx(fit.log_likelihood, abs=1e-11 * x.size)


@pytest.mark.parametrize(("n", "shape"), [(36, (23, 3)), (21, (2, 13)), (62, (3, 30))])
def test_an_overshoot_does_not_end_the_fit_early(n, shape):
    for seed in range(20):
        x = np.random.default_rng(seed).standard_normal((n, *shape))
        expected = dense.run_flip_flop(x - x.mean(axis=0), sweeps=100, tol=1e-14)[0]
        fit = tn.fit(x, 0, covariance="full")
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-9 * x.size)
