"""The `Mean` interface: its defaults for a user's subclass, and the contract of every mean."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import tensornormal as tn
from tensornormal.covariance.kronecker import build_white_noise
from tensornormal.data.stack import stack_data
from tensornormal.means.base import Mean
from tensornormal.means.results import ResultContext
from tensornormal.means.specs import parse_mean

SHAPE, OBSERVATION_COUNT = (5, 4, 3), 30
DESIGN = np.random.default_rng(0).standard_normal((*SHAPE, 2)) * [1, 100]
REGRESSORS = np.moveaxis(DESIGN, -1, 0)
WHITE_NOISE = build_white_noise(SHAPE)
SPECS = {
    "free": "free",
    "zero": "zero",
    "constant": "constant",
    "additive": tn.Additive(),
    "linear": tn.Linear(DESIGN),
    "groups": tn.Groups(np.arange(OBSERVATION_COUNT) % 3),
    "regression": tn.Regression(np.arange(OBSERVATION_COUNT)),
    "cp": tn.CP(2),
    "tucker": tn.Tucker(2),
}


@dataclass(eq=False)
class PatternMean(Mean):
    """A minimal subclass, equivalent to `tn.Linear(DESIGN)`."""

    amplitudes: np.ndarray

    parameter_names = ("amplitudes",)

    def get_values(self, rows=slice(None)):
        return np.tensordot(self.amplitudes, REGRESSORS, 1)

    def refit(self, data, covariance, tol):
        average = data.mean(axis=-4)
        batch = average.shape[:-3]
        regressors = np.broadcast_to(REGRESSORS, batch + REGRESSORS.shape)
        design = covariance.whiten(regressors).reshape(*batch, 2, -1)
        response = covariance.whiten(average).reshape(*batch, -1, 1)
        return replace(self, amplitudes=(np.linalg.pinv(design.mT) @ response)[..., 0])

    def count_parameters(self, covariance):
        return 2


def draw_data(missing_fraction=0.0):
    rng = np.random.default_rng(1)
    data = DESIGN @ [2, 0.03] + rng.standard_normal((OBSERVATION_COUNT, *SHAPE))
    return np.where(rng.random(data.shape) < missing_fraction, np.nan, data)


def fit_mean(name):
    """Return a least-squares mean and its result."""
    stack = stack_data(draw_data(), 0)
    plan = parse_mean(SPECS[name]).create_mean(stack)
    start = plan.start.create_start(stack.values, WHITE_NOISE, np.random.default_rng(2))
    mean = start.refit(stack.values, WHITE_NOISE, 1e-9)
    observed_mask = np.ones(stack.values.shape, bool)
    context = ResultContext(WHITE_NOISE, observed_mask, stack.modes, plan.terms, False, None)
    return mean, mean.build_result(context)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_minimal_subclass_matches_linear_mean(missing_fraction):
    data = draw_data(missing_fraction)
    actual, expected = (
        tn.fit(data, 0, mean, "full") for mean in (PatternMean(np.zeros(2)), tn.Linear(DESIGN))
    )
    assert actual.bic == pytest.approx(expected.bic)
    for field in ("coefficients", "standard_errors"):
        expected_values = getattr(expected.mean_model, field)
        assert getattr(actual.mean_model, field) == pytest.approx(expected_values, rel=1e-4)


def test_minimal_subclass_has_fiber_regression_and_parameters():
    data, (linear, result) = draw_data(), fit_mean("linear")
    mean = PatternMean(np.zeros(2)).refit(data, WHITE_NOISE, 0)
    (actual, rank), (expected, expected_rank) = (
        model.fit_fibers(data, 2, None) for model in (mean, linear)
    )
    assert rank == expected_rank
    assert actual.get_values() == pytest.approx(expected.get_values())
    (parameter,) = mean.list_parameters()
    assert parameter.values == pytest.approx(result.coefficients)
    assert mean.contains_model(linear, data.shape)


def test_subclass_of_wrong_shape_raises_input_error():
    with pytest.raises(tn.InputError, match=r"needs shape \(5, 4, 2\)"):
        tn.fit(draw_data()[..., :2], 0, PatternMean(np.zeros(2)))


@pytest.mark.parametrize("name", SPECS)
def test_batch_of_refits_lists_the_parameters_of_the_fit(name):
    mean, result = fit_mean(name)
    refits = mean.refit(np.stack([draw_data()] * 3), WHITE_NOISE, 1e-9)
    pairs = list(
        zip(mean.list_parameters(result), mean.list_parameters(result, refits), strict=True)
    )
    assert len(pairs) == {"constant": 1, "additive": 1, "linear": 1, "cp": 4}.get(name, 0)
    for single, batch in pairs:
        assert batch.values == pytest.approx(np.stack([single.values] * 3), abs=1e-3)
        assert len(single.rows or single.columns) == len(single.values)


def test_cp_parameters_have_the_order_and_signs_of_the_result():
    mean, result = fit_mean("cp")
    weights, *loadings = mean.list_parameters(result)
    assert weights.values == pytest.approx(result.weights)
    for parameter, factor in zip(loadings, result.factors, strict=True):
        assert parameter.values == pytest.approx(factor[parameter.rows, parameter.columns])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zero", {"zero"}),
        ("additive", {"zero", "constant", "additive"}),
        ("free", SPECS.keys() - {"groups", "regression"}),
        ("cp", {"zero", "constant", "cp"}),
        ("tucker", {"zero", "constant", "cp", "tucker"}),
    ],
)
def test_contains_model_finds_nested_means(name, expected):
    means = {key: fit_mean(key)[0] for key in SPECS}
    nested = {
        key for key in SPECS if means[name].contains_model(means[key], (OBSERVATION_COUNT, *SHAPE))
    }
    assert nested == expected
