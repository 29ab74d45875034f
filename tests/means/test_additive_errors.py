"""The model's standard errors of an additive mean, against dense generalized least squares."""

import numpy as np
import pytest

import tensornormal as tn


@pytest.mark.parametrize("nonseparable", [None, "nugget", "two_terms"])
@pytest.mark.parametrize("signal", [0.1, 1.0])
def test_variances_use_the_whole_covariance(nonseparable, signal):
    rng = np.random.default_rng(0)
    data = signal * rng.normal(size=(4, 12, 9)).cumsum(1).cumsum(2) + rng.normal(size=(4, 12, 9))
    fit = tn.fit(data, 0, tn.Additive(), "ar1", nonseparable=nonseparable, tol=1e-5)
    design = np.concat(
        [
            np.ones((1, 108)),
            np.kron(np.eye(12) - 1 / 12, np.ones(9)),
            np.kron(np.ones(12), np.eye(9) - 1 / 9),
        ]
    )
    information = 4 * design @ np.linalg.solve(fit.distribution.dense_covariance("C"), design.T)
    expected = np.sqrt(np.linalg.pinv(information, rtol=1e-10).diagonal())
    model = fit.record.model
    level, effects = model.mean._compute_effect_variances(model.covariance, 4)
    ratios = np.sqrt(np.concat([[level], *effects.values()])) / expected
    assert ratios.min() > 1 - 1e-8
    assert ratios.max() < (1.01 if nonseparable else 1 + 1e-8)
