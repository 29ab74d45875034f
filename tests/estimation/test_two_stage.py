"""The default fit of a low-rank mean: the components first, and then the covariance."""

from dataclasses import replace
from pathlib import Path

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import tensornormal as tn
from tensornormal.covariance.factors.bounded_diagonal import MAX_VARIANCE_RATIO, BoundedDiagonal
from tensornormal.estimation.optimizer import OptimizerOptions, Status
from tensornormal.estimation.problem import BatchProblem, create_problem
from tensornormal.estimation.reweighting import repeat_fit

SHAPE = (40, 6, 8)


def draw_cp(shape, weights, rng):
    factors = [rng.standard_normal((size, len(weights))) for size in shape]
    return np.einsum("r,ir,jr,kr->ijk", weights, *factors)


def draw_underfitted_data(seed=0, missing_fraction=0.0):
    """Return two strong components, and weaker ones that a fit of rank 2 leaves as structure."""
    rng = np.random.default_rng(seed)
    data = draw_cp(SHAPE, [12, 9, 0.7, 0.6, 0.5], rng) + 0.1 * rng.standard_normal(SHAPE)
    return np.where(rng.random(SHAPE) < missing_fraction, np.nan, data)


def draw_weak_signal(covariances, seed=0):
    shape = [*map(len, covariances)]
    noise = dense.draw_observations(dense.build_centered_parameters(*covariances), 1, seed + 1)[0]
    signal = draw_cp(shape, [1, 1], np.random.default_rng(seed))
    signal *= 0.6 * noise.std() / signal.std()
    return signal + noise, signal


def compute_rms(values):
    return np.sqrt(np.nanmean(np.square(values)))


@pytest.fixture(scope="module")
def two_stage_fit():
    return tn.fit(draw_underfitted_data(), mean=tn.CP(2))


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("mean", [tn.CP(2), tn.Tucker(2)], ids=["cp", "tucker"])
def test_covariance_does_not_move_well_determined_components(mean, missing_fraction):
    data = draw_underfitted_data(missing_fraction=missing_fraction)
    fit, least_squares = (tn.fit(data, None, mean, name) for name in ("auto", "identity"))
    assert_allclose(fit.fitted, least_squares.fitted, atol=5e-3)
    assert fit.log_likelihood > least_squares.log_likelihood + data.size / 10
    assert fit.score(data) == pytest.approx(fit.log_likelihood)
    assert fit.notes[0].startswith("Components estimated by least squares")
    assert "not a joint maximum" in fit.notes[1]


def test_second_stage_is_the_maximum_given_the_mean(two_stage_fit):
    names = [factor.name for factor in two_stage_fit.record.model.covariance.factors]
    expected = tn.fit(draw_underfitted_data(), None, two_stage_fit.fitted, names)
    assert two_stage_fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


def test_named_structures_are_fitted_jointly(two_stage_fit):
    names = [factor.name for factor in two_stage_fit.record.model.covariance.factors]
    joint = tn.fit(draw_underfitted_data(), None, tn.CP(2), names)
    assert joint.record.model.mean_covariance is None
    assert joint.log_likelihood > two_stage_fit.log_likelihood + 1


def test_named_structure_weights_the_first_stage():
    data = draw_underfitted_data()
    fit = tn.fit(data, None, tn.CP(2), {2: "diagonal"})
    expected = tn.fit(data, None, tn.CP(2), ["identity", "identity", "diagonal"])
    assert_allclose(fit.fitted, expected.fitted, atol=5e-3)


@pytest.mark.parametrize(
    ("covariances", "structure"),
    [
        ([dense.build_ar1(size, 0.8) for size in (20, 15, 12)], "ar1"),
        ([np.diag([100.0] + [1] * 19), np.eye(15), np.eye(12)], "bounded diagonal"),
    ],
    ids=["ar1", "noisy slice"],
)
def test_weights_are_chosen_where_least_squares_fits_noise(covariances, structure):
    data, signal = draw_weak_signal(covariances)
    fit = tn.fit(data, mean=tn.CP(2))
    assert fit.notes[0].startswith(f"Components estimated under {structure} on mode 0")
    assert compute_rms(fit.fitted - signal) < 0.3 * compute_rms(signal)


def test_sparse_slices_do_not_take_over_a_component():
    rng = np.random.default_rng(1)
    rates = np.exp(rng.normal(6, 0.4, (5, 3, 30)))
    rare = rng.poisson(30, (5, 9, 30)) * (rng.random((5, 9, 30)) < np.geomspace(0.6, 0.002, 30))
    data = np.log1p(np.concat([rng.poisson(rates), rare], axis=1))
    fit, least_squares = (tn.fit(data, None, tn.CP(2), name) for name in ("auto", "identity"))
    assert compute_rms(fit.residuals) < 1.1 * compute_rms(least_squares.residuals)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_refit_repeats_both_stages(two_stage_fit, missing_fraction):
    data = draw_underfitted_data(missing_fraction=missing_fraction)
    data += 0.3 * np.random.default_rng(5).standard_normal(SHAPE)
    start = two_stage_fit.record.model
    refit = repeat_fit(create_problem(data[None]), start, OptimizerOptions())
    components = tn.fit(data, None, tn.CP(2), "identity").fitted
    noise = tn.fit(data, None, components, [factor.name for factor in start.covariance.factors])
    assert refit.status == Status.CONVERGED
    assert refit.model.is_two_stage
    assert_allclose(refit.model.mean.get_values(), components, atol=5e-3)
    log_likelihood = refit.log_likelihood * noise.record.cell_count
    assert log_likelihood == pytest.approx(noise.log_likelihood, abs=0.1)


def test_batch_repeats_both_stages(two_stage_fit):
    start, options = two_stage_fit.record.model, OptimizerOptions(tol=1e-8)
    batch = two_stage_fit.distribution.sample(3, 0)[:, None]
    refits = repeat_fit(BatchProblem(batch), start, options)
    for index, data in enumerate(batch):
        expected = repeat_fit(create_problem(data), start, options)
        values = refits.model.mean.get_values()[index]
        assert_allclose(values, expected.model.mean.get_values(), atol=5e-3)
        assert refits.log_likelihood[index] == pytest.approx(expected.log_likelihood, abs=1e-3)


def test_richer_covariance_in_a_refit_changes_only_the_second_stage():
    rng = np.random.default_rng(0)
    data = draw_cp(SHAPE, [2, 1], rng) + rng.standard_normal(SHAPE)
    start = tn.fit(data, mean=tn.CP(2)).record.model
    assert not start.is_two_stage
    richer = tn.fit(data, None, "zero", ["identity", "full", "full"]).record.model.covariance
    problem = create_problem(data[None])
    refit = repeat_fit(problem, replace(start, covariance=richer), OptimizerOptions())
    assert_allclose(refit.model.mean.get_values(), start.mean.get_values(), atol=1e-3)


def test_saved_fit_keeps_both_stages(tmp_path):
    data, _ = draw_weak_signal([np.diag([100.0] + [1] * 19), np.eye(15), np.eye(12)])
    fit = tn.fit(data, mean=tn.CP(2))
    fit.save(tmp_path / "fit.tnfit")
    loaded = tn.load(tmp_path / "fit.tnfit")
    assert loaded.record.model.is_two_stage
    first, second = (tn.diagnose(each, n_simulations=19).table.expected for each in (fit, loaded))
    assert_allclose(first, second)


def test_saved_weights_of_the_first_stage_still_open():
    """The fixture was written by format version 2, and must not be regenerated."""
    fit = tn.load(Path(__file__).parents[1] / "saved" / "version-2-weights.tnfit")
    assert fit.score(fit.fitted + fit.residuals) == pytest.approx(-5473.18566368)
    assert fit.record.model.mean_covariance.factors[0].compute_variances().argmax() == 0


def test_two_stage_fit_gets_no_likelihood_ratio_test(two_stage_fit):
    data = draw_underfitted_data()
    fits = {
        "least squares": tn.fit(data, None, tn.CP(2), "identity"),
        "default": two_stage_fit,
        "joint": tn.fit(data, None, tn.CP(3), ["diagonal", "full", "full"]),
    }
    tested_against = tn.compare(fits, n_simulations=0).tested_against
    assert tested_against.isna()["default"]
    assert tested_against["joint"] == "least squares"


@pytest.mark.parametrize("missing_fraction", [0, 0.01])
def test_exact_relation_among_slices_is_kept(missing_fraction):
    complete = draw_underfitted_data()
    complete += 0.5 * np.random.default_rng(2).standard_normal(SHAPE)
    complete -= complete.mean(axis=1, keepdims=True)
    missing_mask = np.random.default_rng(1).random(SHAPE) < missing_fraction
    missing_mask &= missing_mask.sum(axis=1, keepdims=True) == 1
    fit = tn.fit(np.where(missing_mask, np.nan, complete), mean=tn.CP(2))
    assert fit.record.model.covariance.ranks == (40, 5, 8)
    assert_allclose(fit.fitted.sum(axis=1), 0, atol=1e-9)
    assert_allclose(fit.impute().mean, complete, atol=1e-6)


def test_slice_that_the_mean_interpolates_keeps_its_variance():
    rng = np.random.default_rng(0)
    signal = draw_cp(SHAPE, [4, 3], rng)
    complete = signal + np.geomspace(0.1, 1, 40)[:, None, None] * rng.standard_normal(SHAPE)
    data = complete.copy()
    data[20].flat[2:] = np.nan  # two cells for two loadings
    variances = tn.fit(data, mean=tn.CP(2)).distribution.covariances[0].diagonal()
    assert variances[20] > 1e-3 * variances.max()


@pytest.mark.parametrize("spread", [0.5, 3, 30])
def test_bounded_variances_maximize_the_likelihood(spread):
    mean_squares = np.exp(spread * np.random.default_rng(0).standard_normal((4, 9)))
    mean_squares[-1, 0] = 0
    update = BoundedDiagonal(np.ones(9)).update_parameters(mean_squares, True)
    for row, variances in zip(mean_squares, update.factor.compute_variances(), strict=True):

        def compute_loss(values, row=row):
            return np.sum(np.log(values) + row / values)

        best = minimize_scalar(
            lambda x, row=row: compute_loss(row.clip(np.exp(x), MAX_VARIANCE_RATIO * np.exp(x))),
            bounds=(-100, 100),
        )
        assert variances.max() <= MAX_VARIANCE_RATIO * variances.min() * (1 + 1e-12)
        assert compute_loss(variances) <= best.fun + 1e-9


@pytest.mark.parametrize(("name", "rank"), [("amino", 3), ("covid_serology", 2)])
def test_default_explains_and_imputes_real_data(real_data, name, rank):
    data = real_data(name)
    hidden_mask = np.random.default_rng(0).random(data.shape) < 0.1
    training = data.where(~hidden_mask)
    fit, least_squares = (tn.fit(training, None, tn.CP(rank), key) for key in ("auto", "identity"))
    assert compute_rms(fit.residuals) < 1.1 * compute_rms(least_squares.residuals)
    errors = [
        (filled - data).values[hidden_mask] for filled in (fit.impute().mean, least_squares.fitted)
    ]
    assert compute_rms(errors[0]) < 0.8 * compute_rms(errors[1])


def test_components_that_all_vanish_give_a_zero_mean():
    data = np.random.default_rng(0).normal(size=(12, 5, 4, 3))
    data -= data.mean(axis=-1, keepdims=True)  # no non-negative mean but zero has this relation
    fit = tn.fit(data, 0, tn.CP(1, nonnegative=True))
    assert_allclose(fit.fitted, 0, atol=1e-9)
    assert fit.score(data).sum() == pytest.approx(fit.log_likelihood)
